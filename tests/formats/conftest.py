import json

import pytest
from typer.testing import CliRunner

from tokenway.cli.main import app


@pytest.fixture(scope="session")
def golden(shared):
    return shared / "golden"


@pytest.fixture(scope="session")
def expected(golden):
    return json.loads((golden / "expected.json").read_text())


@pytest.fixture(scope="session")
def command():
    """Runs the command in this process, and gives what it printed. A `DataError` comes through."""

    def run(*arguments):
        result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.output

    return run
