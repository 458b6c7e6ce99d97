"""An input that differs from what a store holds is never taken for it, nor added twice."""

import gzip
import json
import os
import shutil

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet
import pytest

import tokenway as tw
from tests.conftest import ROOT
from tests.jobs.prepare.test_prepare import texts_of
from tokenway.core.files.checksums import file_facts
from tokenway.core.ragged import Ragged
from tokenway.jobs.prepare import stored
from tokenway.jobs.prepare.shard import ShardJob
from tokenway.store.native.writer import ShardWriter


def labelled(names, labels):
    features = datasets.Features({"text": datasets.Value("string"), "label": datasets.ClassLabel(names=names)})
    return datasets.Dataset.from_dict({"text": [names[label] for label in labels], "label": labels}, features)


def write_texts(path, texts):
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path


def stop_at(monkeypatch, shard):
    """Also gives the list of the shards that were begun."""
    call, begun = ShardJob._write_segment, []

    def stopping(job, *arguments):
        begun.append(len(begun))
        if len(begun) == shard + 1:
            raise KeyboardInterrupt
        return call(job, *arguments)

    monkeypatch.setattr(ShardJob, "_write_segment", stopping)
    return begun


def test_a_saved_dataset_is_read_without_what_map_left_beside_it(tmp_path, gpt2):
    datasets.Dataset.from_dict({"text": ["a", "b"]}).save_to_disk(tmp_path / "saved")
    datasets.load_from_disk(tmp_path / "saved").map(lambda row: {"text": row["text"] + "!"})
    assert any((tmp_path / "saved").glob("cache-*"))
    assert texts_of(tw.prepare(tmp_path / "saved", tmp_path / "store", gpt2), gpt2) == ["a", "b"]


def test_a_datasets_hidden_columns_are_not_read(tmp_path, gpt2):
    shown = labelled(["neg", "pos"], [0, 1]).with_format(None, columns=["text"])
    assert tw.prepare(shown, tmp_path, gpt2).schema.kind == "text"


def test_class_numbers_keep_their_names(tmp_path, gpt2):
    train, swapped = (
        tw.prepare(labelled(["neg", "pos"], [0, 1]), tmp_path / "train", gpt2),
        labelled(["pos", "neg"], [0]),
    )
    for out, options in (("test", {"classes": train}), ("train", {"append": True}), ("train", {})):
        with pytest.raises(tw.DataError, match="'pos' as class 0, and the store as class 1"):
            tw.prepare(swapped, tmp_path / out, gpt2, **options)
    assert tw.prepare(swapped, tmp_path / "renamed", gpt2, classes=["good", "bad"]).classes == ("good", "bad")


@pytest.mark.parametrize("change", ["dictionary", "names", "inner names"])
def test_a_table_that_changed_but_kept_its_size_is_seen(tmp_path, gpt2, change):
    def write(first, second):
        if change == "dictionary":
            table = pa.table({"text": pa.array([first, second]).dictionary_encode()})
        else:
            table = pa.table({first: ["x"], second: ["y"]})
        if change == "inner names":
            pyarrow.parquet.write_table(pa.table({"o": table.to_struct_array()}), path)
        else:
            pyarrow.feather.write_feather(table, path, compression="uncompressed")
        return path.stat().st_size

    path = tmp_path / ("a.parquet" if change == "inner names" else "a.arrow")
    fields = {"text": {"dictionary": "text", "names": "aa", "inner names": "o.aa"}[change]}
    size = write("aa", "bb")
    for _ in range(2):
        tw.prepare(path, tmp_path / "store", gpt2, fields=fields, task="text")
    assert write("bb", "aa") == size
    with pytest.raises(tw.DataError, match="has changed"):
        tw.prepare(path, tmp_path / "store", gpt2, fields=fields, task="text")


def test_a_file_that_grew_is_not_appended_from_another_folder(tmp_path, gpt2, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_texts(tmp_path / "data/x.jsonl", "ab")
    tw.prepare("data/x.jsonl", tmp_path / "store", gpt2)
    monkeypatch.chdir(write_texts(tmp_path / "data/x.jsonl", "abc").parent)
    with pytest.raises(tw.DataError, match="has changed"):
        tw.prepare("x.jsonl", tmp_path / "store", gpt2, append=True)
    other = write_texts(tmp_path / "more/x.jsonl", "de")
    assert texts_of(tw.prepare(other, tmp_path / "store", gpt2, append=True), gpt2) == list("abde")


@pytest.mark.parametrize("copies", [1, 4000], ids=["small", "large"])
def test_a_stored_file_is_known_under_another_name_or_compression(tmp_path, gpt2, copies):
    texts = [f"text {number}" for number in range(2 * copies)]
    contents = write_texts(tmp_path / "a.jsonl", texts).read_bytes()
    tw.prepare(tmp_path / "a.jsonl", tmp_path / "store", gpt2)
    (tmp_path / "b.jsonl.gz").write_bytes(gzip.compress(contents))
    assert len(tw.prepare(tmp_path / "b.jsonl.gz", tmp_path / "store", gpt2, append=True)) == len(texts)
    tw.prepare(tmp_path / "b.jsonl.gz", tmp_path / "packed", gpt2)
    grown = write_texts(tmp_path / "c.jsonl", [*texts, "more"])
    (tmp_path / "d.jsonl.gz").write_bytes(gzip.compress(grown.read_bytes()))
    for out in ("store", "packed"):
        for name in ("c.jsonl", "d.jsonl.gz"):
            with pytest.raises(tw.DataError, match=rf"{name}: it starts as the stored .* grown"):
                tw.prepare(tmp_path / name, tmp_path / out, gpt2, append=True)


def test_files_that_share_only_a_header_or_a_size_are_new_and_are_not_compared(tmp_path, gpt2, monkeypatch):
    def write(numbers):
        for number in numbers:
            (tmp_path / f"{number}.csv").write_text(f"text\nrow {number}\n")
        return f"{tmp_path}/*.csv"

    (tmp_path / "empty.csv").write_text("text\n")
    tw.prepare(write(range(10, 30)), tmp_path / "store", gpt2)
    checked, checksum = [], stored._checksum
    monkeypatch.setattr(stored, "_checksum", lambda *arguments: checked.append(1) or checksum(*arguments))
    assert len(tw.prepare(write(range(30, 50)), tmp_path / "store", gpt2, append=True)) == 40
    assert len(checked) == 21


def test_a_rerun_sees_a_damaged_store(tmp_path, gpt2):
    path = write_texts(tmp_path / "a.jsonl", ["some text"])
    data = next(tw.prepare(path, tmp_path / "store", gpt2).path.glob("*.input_ids.bin"))
    data.write_bytes(bytes(data.stat().st_size))
    with pytest.raises(tw.DataError, match=r"input_ids\.bin: the store is damaged.*--overwrite"):
        tw.prepare(path, tmp_path / "store", gpt2)


def test_an_error_of_the_callers_iterable_stays_the_callers(tmp_path, gpt2):
    def records():
        yield {"text": "a"}
        raise ConnectionResetError("the source hung up")

    with pytest.raises(ConnectionResetError, match="the source hung up"):
        tw.prepare(records(), tmp_path / "store", gpt2)


def test_a_worker_that_was_cut_off_does_not_write_into_its_retry(tmp_path, gpt2):
    schema = tw.prepare([{"text": "a"}], tmp_path / "store", gpt2).schema
    straggler, retry = (ShardWriter(tmp_path, 0, schema) for _ in range(2))
    rows = {"input_ids": Ragged.from_rows([[7] * 100_000], np.uint16)}
    straggler.append(rows, np.array([1]))
    retry.append(rows, np.array([1]))
    shard = retry.close()
    straggler.append(rows, np.array([2]))
    straggler.close()
    assert {name: file_facts(tmp_path / name) for name in shard.file_names()} == shard.file_names()


def test_a_stopped_append_is_given_up_without_losing_the_store(tmp_path, gpt2, monkeypatch):
    tw.prepare(write_texts(tmp_path / "first.jsonl", "a"), tmp_path / "store", gpt2)
    stop_at(monkeypatch, 1)
    with pytest.raises(KeyboardInterrupt):
        tw.prepare(
            write_texts(tmp_path / "wrong.jsonl", ["b" * 99] * 9000), tmp_path / "store", gpt2, append=True, workers=1
        )
    with pytest.raises(tw.DataError, match=r"append .* was stopped.* delete .*\.tokenway-partial"):
        tw.prepare(write_texts(tmp_path / "right.jsonl", "c"), tmp_path / "store", gpt2, append=True)


def test_the_plain_paths_keep_no_shard_of_the_fast_ones(tmp_path, gpt2, monkeypatch):
    path, begun = write_texts(tmp_path / "a.jsonl", ["b " * 50] * 6000), stop_at(monkeypatch, 1)
    with pytest.raises(KeyboardInterrupt):
        tw.prepare(path, tmp_path / "store", gpt2, workers=1)
    store = tw.prepare(path, tmp_path / "store", gpt2, workers=1, fast=False, overwrite=True)
    assert len(begun) == 2 + len(store.manifest.shards)


def test_every_unused_field_is_named_and_no_unread_one_is_made_up(tmp_path, gpt2):
    tw.prepare([{"text": "a"}, {"text": "b", "lang": "c"}], tmp_path / "store", gpt2)
    store = tw.prepare([{"text": "d", "id": 1}], tmp_path / "store", gpt2, append=True)
    assert store.manifest.recognised["ignored"] == ["lang", "id"]
    pyarrow.parquet.write_table(pa.table({"text": ["a", "b c d"], "id": [1, 2]}), tmp_path / "a.parquet")
    store = tw.prepare(tmp_path / "a.parquet", tmp_path / "short", gpt2, max_length=2, overflow="drop")
    assert json.loads((store.path / store.manifest.report("rejects")).read_text())["record"] == {"text": "b c d"}


def test_odd_inputs(tmp_path, gpt2):
    write_texts(tmp_path / "data" / os.fsdecode(b"caf\xe9.jsonl"), "a")
    assert tw.prepare(tmp_path / "data", tmp_path / "store", gpt2).source(0).name.endswith(r"caf\xe9.jsonl")
    table = datasets.Dataset.from_dict({"text": ["a"]}).to_pandas()
    for inputs, cause in ((tmp_path / "store", "lie inside out"), (table, "pandas")):
        with pytest.raises(tw.DataError, match=cause):
            tw.prepare(inputs, tmp_path / "store", gpt2)


def test_a_converted_store_is_not_added_to(tmp_path, gpt2):
    tw.convert(tw.prepare([{"text": "a"}], tmp_path / "first", gpt2), tmp_path / "store", to="tokenway")
    with pytest.raises(tw.DataError, match="prepare did not make it"):
        tw.prepare([{"text": "b"}], tmp_path / "store", gpt2, append=True)


def test_a_store_of_the_first_release_is_added_to(tmp_path):
    out = shutil.copytree(ROOT / "tests/fixtures/format-1/chat", tmp_path / "store")
    before = tw.Store.open(out)
    rows, tok = list(before), tw.Tokenizer.load(before.tokenizer_path)
    records = [{"question": "one", "answer": "two", "id": 7, "reward": reward} for reward in ("0.5", 2, "high")]
    for _ in range(2):
        store = tw.prepare(records, out, tok, keep=["id", "reward"], chat=True, on_error="skip", append=True)
    np.testing.assert_equal(list(store)[: len(rows)], rows)
    assert [(row["id"], row["reward"]) for row in list(store)[len(rows) :]] == [("7", 0.5), ("7", 2)]
    tw.verify(store)
