"""The command and the documented examples, run as users run them."""

import json
import re
import subprocess
import sys

import pytest
from click.testing import CliRunner

import tokenway as tw
from tests.conftest import GPT2, ROOT, SMOLLM
from tokenway.cli.main import app


def run(*arguments, code=0, cwd=ROOT):
    result = subprocess.run(
        [sys.executable, "-m", "tokenway", *map(str, arguments)], capture_output=True, text=True, cwd=cwd
    )
    assert result.returncode == code, result.stderr
    return result.stderr if code else result.stdout


def test_prepare_show_and_load(tmp_path):
    assert "Wrote 12 rows" in run("prepare", "examples/chats.jsonl", "--out", tmp_path, "--tokenizer", SMOLLM)
    shown = run("show", tmp_path, 10)
    assert "examples/chats.jsonl:11" in shown and "assistant\n⟦Mercury.<|im_end|>⟧" in shown
    assert re.search(r" 2 +2  '<\|im_end\|>'", run("show", tmp_path, 10, "--tokens"))
    assert "there is no row 12" in run("show", tmp_path, 12, code=1)
    assert subprocess.check_output([sys.executable, ROOT / "examples/load_batches.py", tmp_path]).count(b"rows") == 3


def test_data_cannot_drive_the_terminal(tmp_path, gpt2):
    tw.prepare([{"text": "a\x1b[2J\x9b\r\u202e⟧[bold]"}], tmp_path, gpt2)
    assert r"⟦a\x1b[2J\x9b\r\u202e\u27e7[bold]<|endoftext|>⟧" in run("show", tmp_path)


def test_stats_as_text_json_and_a_page_in_which_markup_stays_text(tmp_path, gpt2):
    store, page = (
        tw.prepare([{"text": "<script>a</script>", "label": "<b>"}], tmp_path / "store", gpt2).path,
        tmp_path / "a.html",
    )
    assert re.search(r"Classes\n<b> +1 █", run("stats", store, "--html", page))
    assert (
        json.loads(run("stats", store, "--json", "--length", 14, "--html", page))["at_length"]["padding_waste"] == 0.5
    )
    assert "&lt;script&gt;a" in page.read_text() and "<script" not in page.read_text()
    assert "is not a page of stats" in run("stats", store, "--html", store / "tokenway.json", code=1)
    assert "is sound" in run("verify", store)


def test_without_torch_every_name_is_there_and_a_missing_extra_is_one_line():
    code = "import sys; sys.modules['torch'] = None; from tokenway import *; Loader([], pin_memory=True)"
    error = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    assert error.endswith('DataError: pin_memory needs torch. Run: pip install "tokenway[torch]"\n')


@pytest.mark.parametrize(
    ("mistake", "remedy"),
    [
        (lambda: tw.Store("folder"), "Store.open"),
        (lambda: tw.Tokenizer(GPT2), "Tokenizer.load"),
        (lambda: tw.Detokenizer(GPT2).add([5, 6]), "a whole number"),
        (lambda: tw.sample([[0.0]], temperature=0.5), "params=SamplingParams"),
        (lambda: tw.SamplingParams(max_tokens=5), "arguments of generate"),
    ],
)
def test_a_newcomers_mistake_names_the_right_call(mistake, remedy):
    with pytest.raises(tw.DataError, match=remedy):
        mistake()


def test_a_mistake_is_one_line(tmp_path):
    error = run("prepare", "examples/chats.jsonl", "--out", tmp_path / "store", "--tokenizer", GPT2, code=1)
    assert error.startswith("error: ") and "no chat template" in error and error.count("\n") == 1
    assert not (tmp_path / "store").exists()


def test_generate():
    question = "What is the capital of France?"
    assert run("generate", SMOLLM, question) == "The capital of France is Paris.\n"
    lines = run(
        "generate", SMOLLM, "Tell a story.", "-n", 2, "--top-p", 0.99, "--seed", 0, "--max-new-tokens", 9, "--json"
    )
    first, second = map(json.loads, lines.splitlines())
    assert first["text"] != second["text"] and max(len(first["token_ids"]), len(second["token_ids"])) == 9


def test_ctrl_c_has_a_status_of_its_own(monkeypatch):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    monkeypatch.setattr(tw.Store, "open", interrupt)
    assert CliRunner().invoke(app, ["show", "store"]).exit_code == 130
