"""What `convert` writes opens as the rows that it was given, once each, and an earlier output survives a failure."""

from pathlib import Path

import pyarrow.parquet as pq
import pytest

import tokenway as tw
from tests.conftest import GPT2
from tests.store.foreign import files
from tests.store.foreign.files import column, contents
from tests.stores import schema_of, write_store

ROWS = [[4, 5, 2], [7, 2]]
ROBERTA = {"pad_id": 1, "eos_id": 2, "vocab_size": 9, "mask_id": 8}


def sentences(folder, labels):
    rows = [{"input_ids": [0, 4, 2], "labels": label} for label in labels]
    return write_store(folder, rows, schema_of("classification", **ROBERTA))


def test_a_shells_glob_gives_each_row_once(tmp_path, command):
    for name, row in zip("ab", ROWS, strict=True):
        files.megatron(tmp_path / "in" / name, [row])
    command("convert", *sorted((tmp_path / "in").iterdir()), "--to", "megatron", "--out", tmp_path / "all")
    assert column(tw.Store.open(tmp_path / "all")) == ROWS

    files.mindspeed(tmp_path / "chats/sft", input_ids=ROWS, labels=ROWS)
    shards = [files.fairseq(tmp_path / "lm" / name, ROWS) for name in ("train", "train1")]
    for inputs in (sorted((tmp_path / "chats").iterdir()), shards):
        with pytest.raises(tw.DataError, match="part of the same set"):
            tw.convert(inputs, tmp_path / "twice", "megatron")
    with pytest.raises(tw.DataError, match="would come twice"):
        tw.convert(shards[0], shards[0], "fairseq", overwrite=True)


@pytest.mark.parametrize("error", [KeyboardInterrupt, OSError])
@pytest.mark.parametrize("failing", range(4))
def test_a_failure_while_files_are_swapped_leaves_the_old_output(tmp_path, monkeypatch, error, failing):
    prefix = files.megatron(tmp_path / "corpus", ROWS)
    before, replace, calls = contents(tmp_path), Path.replace, iter(range(100))

    def failing_replace(path, target):
        if next(calls) == failing:
            raise error
        return replace(path, target)

    monkeypatch.setattr(Path, "replace", failing_replace)
    with pytest.raises(error):
        tw.convert(prefix, prefix, "megatron", dtype="int32", overwrite=True)
    assert contents(tmp_path) == before


def test_a_split_keeps_its_name_and_its_language(tmp_path):
    for language in ("de", "en"):
        prefix = files.fairseq(tmp_path / f"in/valid.de-en.{language}", ROWS)
        (tmp_path / f"in/dict.{language}.txt").write_text("".join(f"{language}{n} 1\n" for n in range(4)))
        (tmp_path / "out").mkdir(exist_ok=True)
        tw.convert(prefix, tmp_path / "out", "fairseq")
    assert contents(tmp_path / "out") == contents(tmp_path / "in")
    tw.convert(files.llmc(tmp_path / "web_val_3.bin", [5]), tmp_path / "flat", "llmc", shard_tokens=8)
    assert list(contents(tmp_path / "flat")) == ["val_000000.bin"]


def test_a_numbered_part_is_not_joined_with_higher_numbers(tmp_path):
    parts = [files.fairseq(tmp_path / f"in/part{number}", [[number]]) for number in range(1, 13)]
    assert column(tw.Store.open(tw.convert(parts, tmp_path / "all", "megatron").path)) == [[n] for n in range(1, 13)]


@pytest.mark.parametrize(
    "names",
    [
        "train0 val0",
        "training eval",
        "Train Val",
        "test_run_train test_run_val",
        "dev-web_train_01 dev-web_val_00",
        "train_dev val_dev",
    ],
)
def test_flat_splits_are_never_joined(tmp_path, monkeypatch, names):
    (folder := tmp_path / "run[1]").mkdir()
    for token, name in enumerate(names.split()):
        files.llmc(folder / f"{name}.bin", [token])
    monkeypatch.chdir(folder)
    for path in (".", "*.bin"):
        with pytest.raises(tw.DataError, match="several sets"):
            tw.Store.open(path)
        assert column(tw.Store.open(path, "training" if "training" in names else "train")) == [[0]]


@pytest.mark.parametrize("names", ["train train_small", "train_0 train_final", "train train2", "train2_0 train_0"])
def test_two_flat_sets_of_one_split_are_joined_only_by_a_glob(tmp_path, names):
    for token, name in enumerate(names.split()):
        files.llmc(tmp_path / f"{name}.bin", [token])
    with pytest.raises(tw.DataError, match="several sets"):
        tw.Store.open(tmp_path, "train")
    assert column(tw.Store.open(tmp_path / "*.bin")) == [[0], [1]]


def test_a_glob_does_not_join_the_folders_of_two_splits(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shards")
    for split in ("train", "val"):
        (folder / split).mkdir()
        files.llmc(folder / split / "000.bin", [1])
    with pytest.raises(tw.DataError, match="several sets"):
        tw.Store.open(folder / "*/*.bin")


def test_a_tokenizer_must_fit_the_rows(tmp_path):
    store = tw.prepare([{"text": "a"}], tmp_path / "store", GPT2)
    with pytest.raises(tw.DataError, match="tokenizer of its own"):
        tw.convert(store, tmp_path / "a", "tokenway", tokenizer="FacebookAI/roberta-base")
    with pytest.raises(tw.DataError, match="the id 60000"):
        tw.convert(files.megatron(tmp_path / "wide", [[60000]]), tmp_path / "a", "tokenway", tokenizer=GPT2)


def test_an_out_that_would_open_as_something_else_is_refused(tmp_path):
    pair, task = files.megatron(tmp_path / "pair", ROWS), sentences(tmp_path / "task", [0, 1])
    chats = files.mindspeed(tmp_path / "chats", input_ids=ROWS, labels=ROWS)
    (tmp_path / "raw").mkdir()
    (tmp_path / "raw/train").write_text("a\n")
    (tmp_path / "raw/dict.txt").write_text("a 1\n")
    before = contents(tmp_path)
    for rows, out, to, cause in [
        (tmp_path / "raw/train", "raw/train", "fairseq", "in place of the output"),
        (chats, "pair", "mindspeed", "in place of the output"),
        (task, "pair", "fairseq", "in place of the output"),
        (pair, "pair.bin", "llmc", "in place of the output"),
        (task, "raw/train", "fairseq", "a folder is needed"),
        (pair, "raw", "megatron", "this is a folder"),
        (chats, "raw", "mindspeed", "this is a folder"),
    ]:
        with pytest.raises(tw.DataError, match=cause):
            tw.convert(rows, tmp_path / out, to, overwrite=True)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("splits", [("train", "valid"), ("valid", "train")])
def test_a_tasks_splits_share_a_folder_though_one_lacks_a_class(tmp_path, splits):
    labels = {"train": [0, 2, 1], "valid": [1, 0]}
    for split in splits:
        tw.convert(sentences(tmp_path / split, labels[split]), tmp_path / "task", "fairseq", out_split=split)
    assert {split: column(tw.Store.open(tmp_path / "task", split), "labels") for split in splits} == labels


def test_pairs_and_single_sentences_replace_one_another_but_share_no_folder(tmp_path):
    pairs, single = files.sentence_task(tmp_path / "pairs", ROWS, ROWS), files.sentence_task(tmp_path / "single", ROWS)
    tw.convert(pairs, tmp_path / "out", "fairseq")
    with pytest.raises(tw.DataError, match="its split valid has pairs"):
        tw.convert(single, tmp_path / "out", "fairseq", out_split="train")
    tw.convert(single, tmp_path / "out", "fairseq", overwrite=True)
    assert column(tw.Store.open(tmp_path / "out")) == column(tw.Store.open(single))


def test_no_value_is_rounded_or_renumbered(tmp_path):
    for rows, dtype, to in (
        ([[2**24 + 1]], "i4", "float32"),
        ([[2**53 + 1]], "i8", "float64"),
        ([[0.1]], "f8", "float32"),
    ):
        with pytest.raises(tw.DataError, match=f"does not fit {to}"):
            tw.convert(files.megatron(tmp_path / "in", rows, dtype), tmp_path / "out", "megatron", dtype=to)
    records = [{"text": "a", "document_index": number} for number in (7, 3)]
    store = tw.prepare(records, tmp_path / "store", GPT2, keep=["document_index"])
    table = pq.read_table(tw.convert([store, store], tmp_path / "twice.parquet", "parquet").path)
    assert table["document_index"].to_pylist() == [7, 3, 7, 3]


def test_dropped_targets_are_not_counted(tmp_path):
    store = write_store(tmp_path / "store", [{"input_ids": [4], "labels": [5, 6, 7]}], schema_of("seq2seq"))
    done = tw.convert(store, tmp_path / "flat.bin", "llmc", drop="labels")
    assert (done.tokens, column(tw.Store.open(done.path))) == (1, [[4]])
