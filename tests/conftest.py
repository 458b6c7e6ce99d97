import functools
import json
import os
from pathlib import Path

import pytest
from click.testing import CliRunner

import tokenway as tw
from tokenway.cli.main import app

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
GPT2 = "openai-community/gpt2"
ROOT = Path(__file__).parent.parent

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"  # trl's trainers would report each use.

load_tokenizer = functools.cache(tw.Tokenizer.load)


def pytest_make_parametrize_id(val, argname):
    """Archives hold the time of day, and parallel workers must agree on each test's name."""
    return argname if isinstance(val, bytes) else None


@pytest.fixture(scope="session")
def shared():
    """The folder with `data/` and `golden/`: real files, which are not part of the project."""
    folder = Path(os.environ.get("TOKENWAY_TEST_DATA", ROOT.parent / "shared"))
    if not (folder / "data").is_dir():
        pytest.skip(f"there are no real data files in {folder}; set TOKENWAY_TEST_DATA")
    return folder


@pytest.fixture(scope="session")
def golden():
    """Small files that other tools wrote."""
    return ROOT / "tests/fixtures/other-tools"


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


@pytest.fixture(scope="session")
def s3_server():
    from tests.s3_server import serving

    with serving() as server:
        yield server


@pytest.fixture
def s3(s3_server, monkeypatch, tmp_path_factory):
    """The S3 server on loopback, with a new bucket at `s3.url`, no faults and no requests counted."""
    monkeypatch.setattr("tokenway.core.files.retries.FIRST_PAUSE", 0.001)
    cache = tmp_path_factory.mktemp("cache")
    monkeypatch.setattr("tokenway.store.remote.cache._default_folder", lambda: cache)
    s3_server.start_afresh()
    return s3_server


@pytest.fixture(scope="session")
def gpt2():
    return load_tokenizer(GPT2)


@pytest.fixture(scope="session")
def toy():
    """A tokenizer that takes no time to load or to copy."""
    return load_tokenizer(ROOT / "tests/fixtures/format-1/chat/tokenizer-1e7455bcc6d2")


@pytest.fixture(scope="session")
def smollm():
    return load_tokenizer(SMOLLM)


@pytest.fixture(scope="session")
def smollm_model():
    import torch
    import transformers

    return transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype=torch.float32)
