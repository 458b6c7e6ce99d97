import json
import pickle
import re

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

import tokenway as tw
from tests.conftest import ROOT
from tests.text.stand_ins import original, tokenizer
from tokenway.text.tokenizer.engines.bpe import BpeEngine

TEXTS = ["Hello, world", "  NA  ", "東京\u2028😀", "a <|endoftext|> b", "007"]
RECORDS = [{"id": number, "text": text} for number, text in enumerate(TEXTS)]
JSONL = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)


def texts_of(store, tok):
    assert all(row["input_ids"].tolist().count(tok.eos_id) == 1 for row in store)
    return [tok.decode(row["input_ids"][:-1]) for row in store]


def files_of(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("name", "contents"),
    [
        ("a.jsonl", JSONL),
        ("a.JSONL", "\ufeff" + JSONL.replace("\n", "\r\n\r\n").rstrip()),
        ("a.jsonl", JSONL.replace('"text"', '" Text"')),
        ("a.json", JSONL),
        ("a.json", json.dumps(RECORDS)),
        ("a.jsonl", "\ufeff" + json.dumps(RECORDS, indent=2)),
        ("a.json", "\n".join(json.dumps(record, indent=2) for record in RECORDS)),
        ("a.txt", "\n".join(TEXTS)),
        ("a.txt", "\ufeff" + "\r\n \r\n".join(TEXTS) + "\r\n"),
    ],
)
def test_files_as_people_save_them(tmp_path, gpt2, name, contents):
    (tmp_path / name).write_bytes(contents.encode())
    assert texts_of(tw.prepare(tmp_path / name, tmp_path / "store", gpt2), gpt2) == TEXTS


def test_parquet_iterables_globs_and_folders(tmp_path, gpt2):
    (tmp_path / "in").mkdir()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(RECORDS[:3]), tmp_path / "in/a.parquet", row_group_size=2)
    (tmp_path / "in/b.txt").write_text("\n".join(TEXTS[3:]))
    for number, inputs in enumerate([tmp_path / "in", f"{tmp_path}/in/*", iter(RECORDS)]):
        assert texts_of(tw.prepare(inputs, tmp_path / str(number), gpt2), gpt2) == TEXTS


@pytest.mark.parametrize(("name", "ends"), [("bert", [101, 102]), ("roberta", [0, 2]), ("sentencepiece", [1, 2])])
def test_a_text_has_its_tokenizers_special_tokens_and_one_end(tmp_path, name, ends):
    (row,) = tw.prepare([{"text": "a"}], tmp_path, tokenizer(name))
    assert row["input_ids"][[0, -1]].tolist() == ends and len(row["input_ids"]) == 3


def test_chats_equal_encode_chat(tmp_path, smollm):
    store = tw.prepare(ROOT / "examples/chats.jsonl", tmp_path, smollm)
    for row, line in zip(store, (ROOT / "examples/chats.jsonl").read_text().splitlines(), strict=True):
        np.testing.assert_equal([row], tw.encode_chat(json.loads(line)["messages"], smollm))
    np.testing.assert_equal(pickle.loads(pickle.dumps(store))[-1], store[11])


def test_the_bytes_do_not_depend_on_the_workers_and_rows_know_their_lines(tmp_path, gpt2):
    path = tmp_path / "a.txt"
    path.write_text(
        "".join(f"line {number} {'x' * (number % 90)}\n" if number % 7 else "\n" for number in range(1, 30_000))
    )
    one, three = (tw.prepare(path, tmp_path / str(workers), gpt2, workers=workers) for workers in (1, 3))
    assert len(one.manifest.shards) > 3
    assert files_of(one.path) == files_of(three.path)
    assert [one.source(row).line for row in range(len(one))] == [number for number in range(1, 30_000) if number % 7]
    assert all(
        gpt2.decode(one[row]["input_ids"]).startswith(f"line {one.source(row).line} ") for row in range(0, len(one), 97)
    )


def test_the_real_text_files(tmp_path, gpt2, shared):
    store, expected = tw.prepare(shared / "data/text", tmp_path, gpt2), []
    for path in sorted((shared / "data/text").iterdir()):
        lines = [line for line in path.read_text().split("\n") if line.strip()]
        expected += [json.loads(line)["text"] for line in lines] if path.suffix == ".jsonl" else lines
    assert [row["input_ids"][:-1].tolist() for row in store] == [
        e.ids for e in original(gpt2).encode_batch_fast(expected)
    ]


@pytest.mark.parametrize(
    ("name", "contents", "message"),
    [
        ("a.jsonl", b'{"text": "a"}\n\n{"text": "b\n', "a.jsonl:3: this line is not valid JSON"),
        ("a.jsonl", b'{"text": "%s"}\n' % (b"a" * 99) * 9000 + b"oops\n", "a.jsonl:9001: this line is not valid JSON"),
        ("a.jsonl", b'{"text": "a"}\n{"text": [5]}\n', "a.jsonl:2: the text is [5]"),
        ("a.jsonl", b'{"body": "a", "more": "b"}\n', "its fields are ['body', 'more']"),
        ("a.json", b'[\n{"text": "a"},\n{"text": }]', "a.json:3: this is not valid JSON"),
        ("a.txt", b"ok\ncaf\xe9\n", "a.txt:2: the file is not UTF-8"),
        ("a.txt", b"\n\n", "there is no record"),
        ("a.parquet", b"PAR1", "not a sound Parquet file"),
        ("a.doc", b"a", "does not show a format"),
        ("absent.txt", None, "absent.txt: there is no such file"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_input_is_placed_and_leaves_nothing(tmp_path, gpt2, name, contents, message):
    if contents is not None:
        (tmp_path / name).write_bytes(contents)
    with pytest.raises(tw.DataError, match=re.escape(message)):
        tw.prepare(tmp_path / name, tmp_path / "store", gpt2)
    with pytest.raises(tw.DataError):
        tw.Store.open(tmp_path / "store")


def test_a_store_is_replaced_only_on_request_and_only_by_a_whole_one(tmp_path, gpt2):
    before = files_of(tw.prepare(RECORDS, tmp_path, gpt2).path)
    with pytest.raises(tw.DataError, match="--overwrite"):
        tw.prepare(RECORDS[:1], tmp_path, gpt2)
    with pytest.raises(tw.DataError, match="record 2"):
        tw.prepare([{"text": "a"}, 5], tmp_path, gpt2, overwrite=True)
    assert files_of(tmp_path) == before
    assert len(tw.prepare(RECORDS[:1], tmp_path, gpt2, overwrite=True)) == 1
    assert len(files_of(tmp_path)) == len(before) - 1  # The notes on a spelling are gone too.


def test_a_folder_of_other_files_is_left_alone(tmp_path, gpt2):
    (tmp_path / "thesis.tex").write_text("mine")
    with pytest.raises(tw.DataError, match="is not a store"):
        tw.prepare(RECORDS, tmp_path, gpt2, overwrite=True)
    assert files_of(tmp_path) == {"thesis.tex": b"mine"}


def test_a_difference_between_the_engines_stops_the_job(tmp_path, gpt2, monkeypatch):
    assert isinstance(gpt2.engine, BpeEngine)
    monkeypatch.setattr(
        BpeEngine, "encode", lambda _, texts, rendered: gpt2.exact.encode(["?"] * len(texts), rendered=False)
    )
    with pytest.raises(tw.DataError, match="give different ids"):
        tw.prepare(RECORDS, tmp_path, gpt2)
    assert texts_of(tw.prepare(RECORDS, tmp_path, gpt2, fast=False), gpt2) == TEXTS


def test_unknown_tokens_and_rows_too_long_for_the_model_are_counted(tmp_path):
    records = [{"text": text, "label": 0} for text in ("fine", "☃ and ☃", "long " * 600)]
    notes = tw.stats(tw.prepare(records, tmp_path, "google-bert/bert-base-uncased"))["notes"]
    assert {note["note"]: note["places"] for note in notes} == {
        "some of the text became the unknown token": ["inputs:2"],
        "kept, though over the model's 512 tokens": ["inputs:3"],
    }


def test_python_says_what_the_command_says(tmp_path, command, capsys):
    path, out = tmp_path / "a.jsonl", tmp_path / "s"
    path.write_text('{"text": "a b c d e", "id": 1}\n{"text": "a"}\nbroken\n')
    name, options = "openai-community/gpt2", {"max_length": 3, "overflow": "cut", "on_error": "skip"}
    tw.prepare(path, out, name, **options, quiet=True)
    assert capsys.readouterr() == ("", "")
    tw.prepare(path, out, name, **options)
    said = capsys.readouterr().err
    assert all(part in said for part in ("Not used: id.", "1 × cut: over 3 tokens", "Rejected 1 record"))
    flags = ["--max-length", 3, "--overflow", "cut", "--on-error", "skip"]
    assert (
        command("prepare", path, "--out", out, "--tokenizer", name, *flags).splitlines()[:-1] == said.splitlines()[:-1]
    )


@pytest.mark.parametrize("options", [{}, {"split_by": "file"}, {"separator": "%"}])
def test_the_summary_says_when_each_line_became_a_record(options, tmp_path, toy, capsys):
    (tmp_path / "a.txt").write_text("one two\nthree four\n")
    tw.prepare(tmp_path / "a.txt", tmp_path / "s", toy, **options)
    assert ("Each line of a text file is a record" in capsys.readouterr().err) == (not options)
