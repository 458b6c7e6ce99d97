import datetime
import gzip
import json
import re
import signal
import subprocess
import sys

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

import tokenway as tw
from tests.language_models import GREEDY, tiny_model
from tests.text.chat.conversation.answers import TOOLS, calling
from tests.text.chats import chat
from tokenway.integrations.transformers.engine.forward import Forward

RANDOM = tw.SamplingParams(top_k=50)
QUESTIONS = ["Why?", "Why not, then?", "Who is there, at the door?"]
MANY = [{"id": index, "prompt": "word " * (index % 7) + str(index)} for index in range(60)]
ADDED = ["generated_text", "finish_reason", "prompt_tokens", "generated_tokens"]


@pytest.fixture(scope="module")
def model():
    return tiny_model("gpt2")


@pytest.fixture(scope="module")
def folder(model, gpt2, tmp_path_factory):
    """The model as the command loads it."""
    folder = tmp_path_factory.mktemp("model")
    model.save_pretrained(folder)
    (folder / "tokenizer.json").write_bytes(gpt2.files["tokenizer.json"])
    return folder


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.jsonl"


def write(path, records):
    path.write_text("".join(f"{json.dumps(record)}\n" for record in records))
    return path


def read(path):
    return list(map(json.loads, path.read_text().splitlines()))


def test_results_are_those_of_generate_in_the_inputs_order(model, gpt2, tmp_path, out, capsys):
    options = {"params": RANDOM, "max_new_tokens": 3, "seed": 5, "n": 2, "logprobs": 1}
    summary = tw.generate_file(
        model, gpt2, write(tmp_path / "in.jsonl", MANY[:20]), out, max_batch_tokens=40, **options
    )
    results = tw.generate(model, gpt2, [record["prompt"] for record in MANY[:20]], **options)
    for index, (line, result) in enumerate(zip(read(out), results, strict=True)):
        assert line.pop("logprobs") == pytest.approx(result.logprobs, abs=1e-4)
        assert [list(map(int, best)) for best in line.pop("top_logprobs")] == list(map(list, result.top_logprobs))
        added = dict(zip(ADDED, (result.text, "length", len(result.prompt_ids), 3), strict=True))
        ids = {"prompt_ids": result.prompt_ids, "token_ids": result.token_ids}
        assert line == MANY[index // 2] | added | ids | {"sample": index % 2}
    assert summary[1:6] == (40, 0, 120, {"length": 40}, 5)
    assert "40 of 40 results" in capsys.readouterr().err


def test_no_field_is_changed_overwritten_or_refused(model, gpt2, tmp_path, out):
    record = {
        "question": "Why?",
        "background": "It rained all day, and so the match was called off.",
        "choices": ["a", "b"],
    }
    record |= {"image": "x.png", "loss": False, "id": 10**30 + 1, "odd": "\ud800\u2028", "nested": {"a": [None, 1.0]}}
    records = [record, record | {"finish_reason": "mine", "generated_text_2": "mine too"}]
    summary = tw.generate_file(model, gpt2, write(tmp_path / "in.jsonl", records), out, GREEDY, 1)
    for line, own in zip(read(out), records, strict=True):
        assert list(line) == [*own, *(f"{name}_3" for name in ADDED)] and own.items() <= line.items()
    assert "end in _3" in str(summary) and "Used: question\n" in str(summary)


def test_every_kind_of_input(model, smollm, tmp_path, out):
    rows = [{"id": index, "question": question} for index, question in enumerate(QUESTIONS)]
    expected = [result.prompt_ids for result in tw.generate(model, smollm, QUESTIONS, GREEDY, 1, chat=True)]
    (tmp_path / "a.csv").write_text("id;Question\r\n" + "".join(f"{row['id']};{row['question']}\r\n" for row in rows))
    (tmp_path / "a.txt").write_text("\n\n".join(QUESTIONS))
    (tmp_path / "a.json.gz").write_bytes(gzip.compress(json.dumps({"data": rows}).encode()))
    store = tw.prepare(rows, tmp_path / "store", smollm, task="prompts", keep="id", quiet=True)
    for inputs, options, own in [
        (tmp_path / "a.csv", {}, {"id": "2"}),
        (tmp_path / "a.txt", {}, {"text": QUESTIONS[2]}),
        (tmp_path / "a.json.gz", {}, rows[2]),
        (iter(rows), {}, rows[2]),
        (datasets.Dataset.from_list(rows), {}, rows[2]),
        ([row | {"context": "Secret."} for row in rows], {"ignore": ["context"]}, {"context": "Secret."}),
        (
            [{"messages": chat(question), "input": "Raw."} for question in QUESTIONS],
            {},
            {"messages": chat(QUESTIONS[2])},
        ),
        ([{"a": {"b": question}} for question in QUESTIONS], {"fields": {"prompt": "a.b"}}, {}),
        ([{"prompt": smollm.decode(ids)} for ids in expected], {"rendered": True}, {}),
        ([{"input_ids": ids} for ids in expected], {}, {}),
        (tmp_path / "store", {}, {"id": 2}),
        (tw.subset(store, [0, 1, 2]), {}, {"id": 2}),
    ]:
        tw.generate_file(model, smollm, inputs, out, GREEDY, 1, ids=True, overwrite=True, **options)
        assert [line["prompt_ids"] for line in read(out)] == expected and own.items() <= read(out)[2].items()


def test_a_file_or_a_store_in_a_bucket(model, gpt2, s3, tmp_path, out):
    path = write(tmp_path / "in.jsonl", MANY[:3])
    tw.prepare(path, tmp_path / "store", gpt2, task="prompts", keep="id", quiet=True)
    for url in (s3.put("in.jsonl", path.read_bytes()), s3.upload(tmp_path / "store", "store")):
        tw.generate_file(model, gpt2, url, out, GREEDY, 1, overwrite=True)
        assert [(line["id"], line["prompt_tokens"]) for line in read(out)] == [(0, 1), (1, 2), (2, 3)]


def test_every_column_of_a_table_is_kept(model, gpt2, tmp_path, out):
    row = {"prompt": "Hi", "id": 7, "url": "a.org", "day": datetime.date(2020, 1, 2), "hash": b"\xff"}
    pq.write_table(pa.Table.from_pylist([row] * 3), tmp_path / "a.parquet", row_group_size=2)
    tw.generate_file(model, gpt2, tmp_path / "a.parquet", out, GREEDY, 1)
    assert [list(line.values())[:5] for line in read(out)] == [["Hi", 7, "a.org", "2020-01-02", "/w=="]] * 3


def test_an_answer_at_the_end_has_two_readings(model, smollm, out):
    records, options = [{"messages": chat("Why?", "Because")}], {"ids": True, "overwrite": True, "system": "Hi."}
    with pytest.raises(tw.DataError, match=r"record 1: the conversation ends in an answer.*--last-answer"):
        tw.generate_file(model, smollm, records, out, GREEDY, 1)
    for how, end in [("continue", "assistant\nBecause"), ("replace", "Why?<|im_end|>\n<|im_start|>assistant\n")]:
        tw.generate_file(model, smollm, records, out, GREEDY, 1, last_answer=how, **options)
        text = smollm.decode(read(out)[0]["prompt_ids"])
        assert text.startswith("<|im_start|>system\nHi.") and text.endswith(end)


def test_a_records_own_grammar_comes_before_the_jobs(model, gpt2, out):
    records = [{"prompt": "a", "options": ["yes"]}, {"prompt": "b"}, {"prompt": "c", "options": '["no"]'}]
    tw.generate_file(model, gpt2, records, out, fields={"choices": "options"}, regex="other")
    assert [line["generated_text"] for line in read(out)] == ["yes", "other", "no"]
    with pytest.raises(tw.DataError, match="no record has a value for 'option'"):
        tw.generate_file(model, gpt2, records, out, fields={"choices": "option"}, overwrite=True)


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (json.dumps({"prompt": "word " * 70}), "leaves no room"),
        ('{"prompt": " "}', "the prompt is empty"),
        ('{"prompt": "<|endoftext|>Hi"}', "rendered=True"),
        ('{"prompt": "Hi", "form": {"type": "strin"}}', "json_schema can't be used"),
        ('{"prompt": null, "text": "Hi"}', "no value for a prompt"),
        ('{"prompt": "Hi', "not valid JSON"),
        ("[1]", "is not a record"),
    ],
)
def test_a_bad_record_is_named_before_any_work_or_skipped(model, gpt2, tmp_path, out, bad, cause):
    good, path = json.dumps({"prompt": "Hi", "form": {"const": 1}}), tmp_path / "in.jsonl"
    path.write_text(f"{good}\n\n{bad}\n{good}\n")
    options = {"max_new_tokens": 1, "fields": {"json_schema": "form"}}
    passes = []
    with (
        model.register_forward_hook(lambda *_: passes.append(1)),
        pytest.raises(tw.DataError, match=f"in.jsonl:3: .*{cause}"),
    ):
        tw.generate_file(model, gpt2, path, out, **options)
    assert not passes and list(tmp_path.iterdir()) == [path]
    summary = tw.generate_file(model, gpt2, path, out, on_error="skip", **options)
    (rejected,) = read(tmp_path / "out.rejects.jsonl")
    assert (summary.results, summary.skipped, len(read(out))) == (2, 1, 2) and "Skipped 1" in str(summary)
    assert rejected["place"].endswith("in.jsonl:3") and cause in rejected["reason"]


def test_a_chat_with_tools_gets_its_parsed_message(gpt2, out):
    call = '<tool_call>\n{"name": "run", "arguments": {"count": 3}}\n</tool_call>'
    records = [
        {"prompt": "Go.", "tools": TOOLS},
        {"messages": chat("Go."), "tools": json.dumps(TOOLS)},
        {"prompt": "Go."},
    ]
    tw.generate_file(tiny_model(), tw.Tokenizer.load(gpt2, "chatml"), records, out, choices=[call], seed=0)
    assert [line["message"] for line in read(out)] == [calling(("run", {"count": 3}))] * 2 + [None]


@pytest.mark.parametrize(
    ("kind", "options"),
    [("llama", {"logprobs": 1}), ("llama", {"draft": "prompt"}), ("llama", {"num_beams": 2}), ("mamba", {})],
    ids=str,
)
def test_nan_logits_stop_the_job_or_end_only_their_own_result(gpt2, out, kind, options):
    model, records = tiny_model(kind), [{"input_ids": [5, 6] * (9 - index) + [index]} for index in range(8)]
    options = options | {"params": GREEDY, "max_new_tokens": 3, "max_batch_tokens": 90, "ids": True, "overwrite": True}
    tw.generate_file(model, gpt2, records, out, **options)
    expected = [(line["finish_reason"], line["token_ids"]) for line in read(out)]
    records[1], expected[1] = {"input_ids": [77] * 17}, ("error", [])
    model.get_input_embeddings().register_forward_hook(
        lambda _, ids, vectors: vectors.masked_fill(ids[0][..., None] == 77, torch.nan)
    )
    with pytest.raises(tw.DataError, match=r"record 2: .*NaN"):
        tw.generate_file(model, gpt2, records, out, **options)
    summary = tw.generate_file(model, gpt2, records, out, on_error="skip", **options)
    assert [(line["finish_reason"], line["token_ids"]) for line in read(out)] == expected
    assert "1 results broke off" in str(summary) and "NaN" not in out.read_text()


def run_until(model, passes, *arguments, **options):
    """Interrupts the job at that forward pass. It gives how many were made."""
    made = []

    def count(*_):
        made.append(1)
        if len(made) == passes:
            raise KeyboardInterrupt

    with model.register_forward_hook(count):
        if passes is None:
            tw.generate_file(model, *arguments, **options)
        else:
            with pytest.raises(KeyboardInterrupt):
                tw.generate_file(model, *arguments, **options)
    return len(made)


JOB = {"params": RANDOM, "max_new_tokens": 3, "logprobs": 1, "max_batch_tokens": 40}


def test_a_stopped_job_goes_on_to_the_same_bytes(model, gpt2, tmp_path, out, capsys):
    whole = run_until(model, None, gpt2, MANY, tmp_path / "whole.jsonl", seed=1, **JOB)
    run_until(model, whole * 3 // 4, gpt2, MANY, out, seed=1, **JOB)
    assert not out.exists()
    assert run_until(model, None, gpt2, MANY, out, **JOB) < whole * 3 // 4
    assert out.read_bytes() == (tmp_path / "whole.jsonl").read_bytes() and "Going on after" in capsys.readouterr().err
    assert run_until(model, None, gpt2, MANY, out, **JOB) == 0
    assert not list(tmp_path.glob("*partial"))


def test_a_job_writes_to_a_bucket_and_goes_on_there(model, gpt2, s3, tmp_path, out, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    records, url, options = [*MANY[:30], {"prompt": ""}], f"{s3.url}/a/out.jsonl", JOB | {"on_error": "skip", "seed": 1}
    whole = run_until(model, None, gpt2, records, out, **options)
    run_until(model, whole * 3 // 4, gpt2, records, url, **options)
    assert "a/out.jsonl" not in s3.keys("a/")
    assert run_until(model, None, gpt2, records, url, **options) < whole
    assert s3.get("a/out.jsonl") == out.read_bytes() and b"is empty" in s3.get("a/out.rejects.jsonl")
    assert run_until(model, None, gpt2, records, url, **options) == 0 and not list(tmp_path.glob("tokenway-jobs*/*"))
    for inputs, target, message in [
        (MANY[:1], url, "a job has finished here"),
        (url, url, "among the inputs"),
        (MANY[:1], s3.put("mine.jsonl", b"{}"), "this file exists"),
        (MANY[:1], f"{s3.url}-missing/out.jsonl", "no such bucket"),
    ]:
        with pytest.raises(tw.DataError, match=message):
            run_until(model, None, gpt2, inputs, target, **options)


def test_the_default_size_of_a_batch_is_saved_too(model, gpt2, out, monkeypatch):
    options = JOB | {"max_batch_tokens": None, "seed": 1}
    monkeypatch.setattr(Forward, "default_budget", lambda _: 40)
    run_until(model, 20, gpt2, MANY[:30], out, **options)
    monkeypatch.setattr(Forward, "default_budget", lambda _: 4000)
    batches = []
    with model.register_forward_hook(lambda _, __, output: batches.append(len(output.logits))):
        tw.generate_file(model, gpt2, MANY[:30], out, **options)
    assert max(batches) <= 10 and len(read(out)) == 30


def test_a_change_since_the_stop_is_noticed(model, gpt2, out):
    run_until(model, 30, gpt2, MANY, out, seed=1, **JOB)
    trained = tiny_model("gpt2")
    with torch.no_grad():
        trained.transformer.ln_f.weight += 1e-3
    job = {"model": model, "tok": gpt2, "inputs": MANY, "out": out, **JOB}
    for change, name in [
        ({"inputs": [*MANY[:-1], MANY[-1] | {"id": 0}]}, "the input"),
        ({"params": GREEDY}, "the controls"),
        ({"seed": 2}, "seed"),
        ({"stop": "."}, "stop"),
        ({"regex": "a+"}, "the grammar"),
        ({"model": trained}, "the model"),
    ]:
        with pytest.raises(tw.DataError, match=f"a job has stopped here, but with other settings: {name}"):
            tw.generate_file(**job | change)
    assert tw.generate_file(**job | {"inputs": MANY[:2]}, overwrite=True).results == 2
    with pytest.raises(tw.DataError, match="a job has finished here"):
        tw.generate_file(**job)


def test_damaged_lines_are_made_again(model, gpt2, tmp_path, out):
    run_until(model, 30, gpt2, MANY[:30], out, **JOB)
    (lines,) = tmp_path.glob("*partial/lines.jsonl")
    start = lines.read_bytes()
    lines.write_bytes(b"\0" + start[1:])
    assert tw.generate_file(model, gpt2, MANY[:30], out, **JOB).tokens == 90 and out.read_bytes().startswith(start)


def test_no_file_of_the_callers_is_lost(model, gpt2, tmp_path, out):
    write(out, MANY[:1])
    for target, options, message in [
        (out, {}, "this file exists"),
        (out, {"overwrite": True}, "the output is among the inputs"),
        (tmp_path, {}, "not a file"),
        (tmp_path / "a.parquet", {}, "plain JSON Lines"),
        (tmp_path / "b.jsonl", {"on_eror": "skip"}, "Did you mean 'on_error'"),
    ]:
        with pytest.raises(tw.DataError, match=message):
            tw.generate_file(model, gpt2, out, target, **options)
    assert read(out) == MANY[:1]


KILLED = """
import os, signal, sys
from tokenway.cli.main import main
from tokenway.jobs.generate.resume import Output
write, lines = Output.write, []
def write_and_die(self, line):
    lines.append(write(self, line if len(lines) < 20 else line[:9]))
    if len(lines) > 20:
        os.kill(os.getpid(), signal.SIGKILL)
Output.write = write_and_die
main()
"""


def test_the_command_goes_on_after_a_kill_with_the_seed_that_it_saved(command, folder, tmp_path, out):
    arguments = ["generate", folder, "--input", write(tmp_path / "in.jsonl", MANY[:40]), "--top-k", 50, "--logprobs", 0]
    arguments += ["--max-new-tokens", 3, "--max-batch-tokens", 40]
    killed = subprocess.run([sys.executable, "-c", KILLED, *map(str, arguments), "--out", out], capture_output=True)
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    seed = killed.stderr.decode().partition("with seed ")[2].split()[0]
    assert "Going on after" in command(*arguments, "--out", out)
    assert "40 results (40 length), 120 new tokens" in command(
        *arguments, "--out", tmp_path / "b.jsonl", "--seed", seed
    )
    assert out.read_bytes() == (tmp_path / "b.jsonl").read_bytes()


def test_the_commands_grammars_logprobs_beams_and_drafts(command, folder, model, gpt2, tmp_path):
    def text_of(*flags):
        return command("generate", folder, "a b a b", "--max-new-tokens", 6, *flags)

    with pytest.raises(tw.DataError, match=r"schema\.json: No such file.*--json-schema"):
        text_of("--json-schema", tmp_path / "schema.json")
    (tmp_path / "schema.json").write_text('{"const": [1,2]}')
    assert text_of("--json-schema", tmp_path / "schema.json").rstrip().endswith("[1, 2]")
    assert text_of("--choices", '["a, b"]').rstrip().endswith("a, b")
    assert "cut short" in text_of("--regex", "(ab ){99}")
    (beam,) = tw.generate(model, gpt2, "a b a b", max_new_tokens=6, num_beams=2)
    assert beam.text in text_of("--num-beams", 2, "--length-penalty", 1, "--early-stopping", "never")
    (plain,) = tw.generate(model, gpt2, "a b a b", max_new_tokens=6, logprobs=0)
    result = json.loads(re.search("{.*}", text_of("--draft", "prompt", "--draft-tokens", 2, "--logprobs", 0))[0])
    assert result["prompt_ids"] == plain.prompt_ids and result["logprobs"] == pytest.approx(plain.logprobs, abs=1e-4)


def test_a_files_name_is_no_prompt(command, gpt2, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "my prompts", MANY)
    tw.prepare(MANY, "store", gpt2, task="prompts", quiet=True)
    for name in ("my prompts", "store", str(tmp_path), "misspelt.jsonl", "s3://bucket/a.csv.gz"):
        with pytest.raises(tw.DataError, match=r"is the name of a file.*--input"):
            command("generate", "model", name)
        with pytest.raises(tw.DataError, match="call generate_file"):
            tw.generate("model", gpt2, name)
    for arguments, message in [
        (["Hi", "--out", "a.jsonl"], "--out is for --input"),
        (["--input", "store"], "without --out"),
        (["Hi", "--input", "store"], "both prompts and --input"),
        ([], "there is no prompt"),
    ]:
        with pytest.raises(tw.DataError, match=message):
            command("generate", "model", *arguments)


def test_generate_and_generate_file_have_one_default_length(gpt2, tmp_path):
    model, endless = tiny_model(), {"min_new_tokens": 999, "temperature": 0}
    (result,) = tw.generate(model, gpt2, [5], endless)
    summary = tw.generate_file(model, gpt2, [{"input_ids": [5]}], tmp_path / "out.jsonl", endless, progress=False)
    assert len(result.token_ids) == summary.tokens == 256


def test_a_wrong_field_name_is_found_before_the_model_is_loaded(gpt2, tmp_path, out):
    with pytest.raises(tw.DataError, match=r"record 1: .*--field prompt=NAME.*--on-error skip"):
        tw.generate_file(tmp_path / "no_model", gpt2, iter([{"ask": "Why?"}]), out)


def test_the_summary_says_what_cut_the_results_short(model, gpt2, out):
    summary = tw.generate_file(model, gpt2, iter(MANY[:2]), out, GREEDY, max_new_tokens=1)
    assert "Cut short: 2 results, by --max-new-tokens" in str(summary)
