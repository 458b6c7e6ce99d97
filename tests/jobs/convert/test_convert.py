import shutil
import warnings

import numpy as np
import pyarrow.parquet as pq
import pytest

import tokenway as tw
from tests.conftest import GPT2
from tests.store.foreign import files
from tests.store.foreign.files import column, contents
from tests.stores import schema_of, write_store
from tokenway.store.columns.writing import index_parts

ROWS = [[4, 5, 6, 2], [7, 2], [5, 5, 4, 6, 7, 2]]
CHATS = [{"input_ids": row, "labels": [-100, *row[1:]]} for row in ROWS]
ROBERTA = {"pad_id": 1, "eos_id": 2, "vocab_size": 9, "mask_id": 8}


def pair_bytes(prefix):
    return [prefix.with_name(f"{prefix.name}.{suffix}").read_bytes() for suffix in ("bin", "idx")]


@pytest.mark.parametrize("name", ["uint16", "int32", "multimodal", "gpt"])
def test_megatron_output_is_the_golden_bytes_even_by_way_of_a_store(golden, tmp_path, name):
    source = golden / "megatron" / name
    tw.convert(source, tmp_path / "direct", "megatron")
    tw.verify(tw.convert(source, tmp_path / "store", "tokenway").path)
    tw.convert(tmp_path / "store", tmp_path / "back", "megatron")
    assert pair_bytes(tmp_path / "direct") == pair_bytes(tmp_path / "back") == pair_bytes(source)


@pytest.mark.parametrize("name", ["fairseq_mmap", "fairseq_legacy", "fairseq_sharded"])
def test_a_sentence_task_is_the_golden_bytes_even_by_way_of_a_store(golden, tmp_path, name, command):
    options = ("--split", "valid", "--open-options", '{"combine": true}')
    command("convert", golden / name, *options, "--to", "fairseq", "--out", tmp_path / "direct")
    tw.convert(tw.Store.open(golden / name, combine=True), tmp_path / "store", "tokenway")
    tw.convert(tmp_path / "store", tmp_path / "back", "fairseq", out_split="valid")
    assert contents(tmp_path / "direct") == contents(tmp_path / "back") == contents(golden / "fairseq_mmap")


def test_fairseq_pairs_are_the_golden_bytes_even_by_way_of_megatron(golden, tmp_path):
    for number, name in enumerate(["fairseq_uint32/wide", "fairseq_mmap/input0/valid"]):
        tw.convert(golden / name, tmp_path / f"megatron-{number}", "megatron")
        tw.convert(tmp_path / f"megatron-{number}", tmp_path / f"back-{number}", "fairseq")
        assert pair_bytes(tmp_path / f"back-{number}") == pair_bytes(golden / name)


def test_mindspeed_and_llmc_output_is_the_golden_bytes(golden, tmp_path):
    for name in ("sft", "pair"):
        tw.convert(golden / "mindspeed_layout" / name, tmp_path / name, "tokenway")
        tw.convert(tmp_path / name, tmp_path / "mindspeed" / name, "mindspeed")
    for name in ("gpt-2.bin", "llama-3.bin"):
        tw.convert(golden / "llmc" / name, tmp_path / "llmc" / name, "llmc")
    assert contents(tmp_path / "mindspeed") == contents(golden / "mindspeed_layout")
    assert contents(tmp_path / "llmc") == contents(golden / "llmc")


def test_megatron_core_reads_merged_output(tmp_path):
    with warnings.catch_warnings(action="ignore"):
        indexed = pytest.importorskip("megatron.core.datasets.indexed_dataset")
    ours = write_store(tmp_path / "store", [{"input_ids": row} for row in ROWS], schema_of("text", vocab_size=None), 2)
    theirs = files.megatron(tmp_path / "wide", [[70_000], [], [1, 2]], "i4", documents=[0, 2, 3, 3])
    tw.convert([ours, theirs, ours], tmp_path / "all", "megatron")
    dataset = indexed.IndexedDataset(str(tmp_path / "all"))
    assert [dataset[row].tolist() for row in range(len(dataset))] == [*ROWS, [70_000], [], [1, 2], *ROWS]
    assert dataset.document_indices.tolist() == [0, 1, 2, 3, 5, 6, 6, 7, 8, 9]


def test_byte_starts_pass_two_gigabytes():
    index = b"".join(index_parts(np.full(3, 2**29, np.int32), np.dtype("int32"), "megatron"))
    assert np.frombuffer(index, "<i8", 3, 34 + 12).tolist() == [0, 2**31, 2**32]


@pytest.mark.parametrize("to", ["megatron", "fairseq", "llmc", "parquet", "tokenway"])
def test_an_id_is_widened_or_refused_and_a_failure_leaves_nothing(tmp_path, to):
    inputs = [files.megatron(tmp_path / "a", [[1]]), files.fairseq(tmp_path / "b", [[70_000]], "u4")]
    with pytest.raises(tw.DataError, match="70000 does not fit uint16"):
        tw.convert(inputs, tmp_path / "new/out", to, dtype="uint16")
    assert not (tmp_path / "new/out").exists() and not contents(tmp_path / "new")
    path = tw.convert(inputs, tmp_path / "new/out", to).path
    rows = pq.read_table(path)["input_ids"].to_pylist() if to == "parquet" else column(tw.Store.open(path))
    assert np.concatenate(rows).tolist() == [1, 70_000]


def test_ids_beyond_int32_and_below_zero(tmp_path):
    tw.convert(files.fairseq(tmp_path / "a", [[2**31]], "u4"), tmp_path / "b", "megatron")
    tw.convert(files.megatron(tmp_path / "c", [[-100]], "i4"), tmp_path / "d", "fairseq")
    assert [column(tw.Store.open(tmp_path / name)) for name in "bd"] == [[[2**31]], [[-100]]]
    with pytest.raises(tw.DataError, match="-100 does not fit uint32"):
        tw.convert(tmp_path / "c", tmp_path / "e.bin", "llmc")


@pytest.mark.parametrize("to", ["megatron", "fairseq", "llmc"])
def test_losing_a_column_needs_consent(tmp_path, to, command):
    write_store(tmp_path / "store", CHATS, schema_of("chat"))
    arguments = ("convert", tmp_path / "store", "--out", tmp_path / "out", "--to", to)
    with pytest.raises(tw.DataError, match=r"would lose labels.*--drop labels"):
        command(*arguments)
    assert f"as {to}, without labels" in command(*arguments, "--drop", "labels")
    assert np.concatenate(column(tw.Store.open(tmp_path / "out"))).tolist() == np.concatenate(ROWS).tolist()


def test_losing_megatrons_documents_needs_consent(tmp_path):
    with pytest.raises(tw.DataError, match="would lose document_index"):
        tw.convert(files.megatron(tmp_path / "a", ROWS, documents=[0, 3]), tmp_path / "b", "fairseq")


def test_unlike_inputs_are_not_merged(tmp_path):
    def store(name, kind, rows, **facts):
        return write_store(tmp_path / name, rows, schema_of(kind, **facts))

    text, labelled = [{"input_ids": [1]}], [{"input_ids": [1], "labels": 0}]
    cases = {
        "kind of rows": [store("a", "text", text), store("b", "chat", CHATS)],
        "vocabulary size": [tmp_path / "a", store("c", "text", text, vocab_size=70)],
        "classes": [store(name, "classification", labelled, classes=tuple(name)) for name in ("xy", "yx")],
        "columns": [tmp_path / "a", files.megatron(tmp_path / "d", [[1]], modes=[1])],
    }
    for what, inputs in cases.items():
        with pytest.raises(tw.DataError, match=f"in its {what}"):
            tw.convert(inputs, tmp_path / "out", "tokenway")


def test_an_output_is_replaced_only_on_request_and_leaves_no_stale_key(tmp_path):
    prefix = files.mindspeed(tmp_path / "a", input_ids=ROWS, labels=ROWS, answer=[[1], [2], [3]])
    other = files.mindspeed(tmp_path / "a2", input_ids=ROWS)
    before = contents(tmp_path)
    with pytest.raises(tw.DataError, match="exists already"):
        tw.convert(prefix, prefix, "mindspeed", drop=["answer"])
    assert contents(tmp_path) == before
    tw.convert(prefix, prefix, "mindspeed", drop=["answer"], overwrite=True)
    assert list(tw.Store.open(prefix)[0]) == ["input_ids", "labels"]
    assert column(tw.Store.open(prefix)) == column(tw.Store.open(other)) == ROWS


@pytest.mark.parametrize(("kind", "labels"), [("classification", [2, 0]), ("regression", [0.1, -3.5])])
def test_a_store_of_pairs_becomes_a_sentence_task(tmp_path, kind, labels):
    ids = [[0, 4, 2, 2, 5, 6, 2], [0, 7, 7, 2, 2, 2]]
    rows = [
        {"input_ids": row, "token_type_ids": [0] * len(row), "labels": y} for row, y in zip(ids, labels, strict=True)
    ]
    store = write_store(tmp_path / "store", rows, schema_of(kind, "token_type_ids", **ROBERTA))
    for split in ("train", "valid"):
        tw.convert(store, tmp_path / "task", "fairseq", out_split=split)
    task = tw.Store.open(tmp_path / "task", "train")
    assert (column(task), column(task, "labels"), task.schema.mask_id) == (ids, column(store, "labels"), 8)
    assert column(tw.Store.open(tmp_path / "task/input1/valid")) == [[5, 6, 2], [2]]


def test_the_dictionary_of_other_splits_is_not_replaced(tmp_path):
    task = files.sentence_task(tmp_path / "task", ROWS)
    shutil.copytree(task, tmp_path / "other")
    (tmp_path / "other/input0/dict.txt").write_text("z 1\ny 1\nx 1\nw 1\n")
    with pytest.raises(tw.DataError, match="dictionary differs"):
        tw.convert(tmp_path / "other", task, "fairseq", out_split="train", overwrite=True)


def test_llmc_shards_are_cut_at_their_size(tmp_path):
    source = files.megatron(tmp_path / "a", ROWS)
    tw.convert(source, tmp_path / "shards", "llmc", shard_tokens=2)
    tw.convert(source, tmp_path / "shards", "llmc", shard_tokens=5, overwrite=True)
    assert column(tw.Store.open(tmp_path / "shards")) == [[4, 5, 6, 2, 7], [2, 5, 5, 4, 6], [7, 2]]


def test_parquet_and_tokenway_keep_every_form_of_column(tmp_path, command):
    records = [{"text": "Ada met Bob", "label": {"person": {"Ada": [[0, 2]]}}, "id": "é1", "weight": 0.5}]
    store = tw.prepare(records, tmp_path / "store", GPT2, keep=["id", "weight"])
    tw.convert([store, store], tmp_path / "rows.parquet", "parquet")
    merged = tw.Store.open(tw.convert([store, store], tmp_path / "merged", "tokenway").path)
    row = {name: value.tolist() for name, value in store[0].items()}
    assert row["spans"] and pq.read_table(tmp_path / "rows.parquet").to_pylist() == [row, row]
    assert {name: value.tolist() for name, value in merged[1].items()} == row and merged.classes == ("person",)
    assert "person: Ada" in command("show", merged.path, 1)
    with pytest.raises(tw.DataError, match="prepare did not make it"):
        tw.prepare(records, merged.path, GPT2, append=True)


def test_many_chunks_and_a_tokenizer_given_afterwards(tmp_path):
    generator = np.random.default_rng(0)
    rows = [generator.integers(0, 50_000, size) for size in [*generator.integers(0, 20, 40_000), 600_000, 3]]
    source = files.megatron(tmp_path / "a", rows)
    store = tw.Store.open(tw.convert(source, tmp_path / "store", "tokenway", tokenizer=GPT2).path)
    tw.convert(store, tmp_path / "back", "megatron")
    assert pair_bytes(tmp_path / "back") == pair_bytes(source)
    assert store.schema.eos_id == tw.Tokenizer.load(store.tokenizer_path).eos_id == 50256


def test_rows_keep_their_files_and_lines_where_a_manifest_can_hold_them(tmp_path, toy, monkeypatch):
    monkeypatch.setattr("tokenway.jobs.convert.native._SHARD_SIZE", 1)
    monkeypatch.setattr("tokenway.jobs.convert.origins._ROWS_AT_ONCE", 16)
    for name in "abc":
        (tmp_path / f"{name}.jsonl").write_text("".join(f'{{"text": "{name} {n % 7}"}}\n\n' for n in range(10)))
    one, two = (tw.prepare(tmp_path / f"[{names}].jsonl", tmp_path / names, toy) for names in ("ab", "c"))
    known = [store.source(row) for store in (two, one) for row in range(len(store))]

    def sources(inputs):
        store = tw.Store.open(tw.convert(inputs, tmp_path / "out", "tokenway", overwrite=True).path)
        return [store.source(row) for row in range(len(store))]

    assert sources([two, one]) == known and known[11] == (str(tmp_path / "a.jsonl"), "jsonl", 3)
    joined = tw.concat([two, one])
    shuffled = tw.split(joined)[0]
    for view in (tw.dedup(joined), shuffled):
        assert sources(view) == [known[row] for row in view.indices]
    monkeypatch.setattr("tokenway.jobs.convert.origins._MOST_EXTRA_STRETCHES", 0)
    assert sources(joined) == known
    for view in (shuffled, tw.windows(one, 4)):
        assert sources(view) == [(repr(view), "records", row + 1) for row in range(len(view))]
