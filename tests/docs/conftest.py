import pytest

from tests.conftest import ROOT


@pytest.fixture(autouse=True)
def _in_a_clone(tmp_path, monkeypatch):
    """The pages read examples/, and write beside it."""
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    monkeypatch.chdir(tmp_path)
