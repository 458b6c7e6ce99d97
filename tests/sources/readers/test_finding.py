"""Every file of data is read once, from any container, and splits stay apart."""

import gzip
import io
import json
import os
import sys
import tarfile
import zipfile

import datasets
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import tokenway as tw
from tests.jobs.prepare.test_prepare import texts_of
from tokenway.sources.readers.finding.splits import splits_of


def lines(*texts, **fields):
    return "".join(json.dumps({"text": text, **fields}) + "\n" for text in texts)


def write(folder, files):
    for name, contents in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(contents)
    return folder


def pack(path, files):
    if path.suffix == ".zip":
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            for name, contents in files.items():
                archive.writestr(name, contents)
        return path
    with tarfile.open(path, {".tar": "w", ".xz": "w:xz"}.get(path.suffix, "w:gz")) as archive:
        for name, contents in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(contents)
            archive.addfile(member, io.BytesIO(contents.encode()))
    return path


@pytest.fixture
def prepare(tmp_path, gpt2):
    return lambda inputs, **options: tw.prepare(inputs, tmp_path / "store", gpt2, **{"overwrite": True} | options)


@pytest.fixture
def read(prepare, gpt2):
    return lambda inputs, **options: texts_of(prepare(inputs, **options), gpt2)


@pytest.mark.parametrize(
    "splits",
    [
        {"train.jsonl": "train", "dev.jsonl": "validation", "my_Test2.jsonl": "test", "extra.jsonl": None},
        {"data/train_sft-00000-of-00002.parquet": "train_sft", "data/test_sft-00000-of-00001.parquet": "test_sft"},
        {"a/train-00000-of-00001.parquet": "train", "a/unsupervised-00000-of-00001.parquet": "unsupervised"},
        {"train/eval_tips.txt": "train", "test/a.txt": "test"},
        {"split=train/a.parquet": "train", "split=val/a.parquet": "validation"},
        {"chats.jsonl": "train", "chats_eval.jsonl": "test"},
        {"data.csv": "train", "test.csv": "test"},
        {"train.csv": "train", "holdout.csv": "test"},
        {"books.jsonl": None, "wikitext_valid.txt": "validation"},
        {"latest.txt": "train", "contest.txt": "train", "devon/restrain.txt": "train"},
        {"c4-00000-of-00002.json": "train", "wiki-00000-of-00002.json": "train"},
    ],
    ids=lambda splits: next(iter(splits)),
)
def test_names_show_splits(splits):
    assert splits_of([f"/corpus/{name}" for name in splits]) == list(splits.values())


def test_several_splits_need_a_choice(tmp_path, read, capsys):
    files = {f"{name}.jsonl": lines(name) for name in ("train", "dev", "test", "sample")}
    folder = write(tmp_path / "in", files)
    for inputs in (folder, f"{folder}/*.jsonl", sorted(folder.iterdir()), pack(tmp_path / "a.zip", files)):
        with pytest.raises(tw.DataError, match=r"several splits: test .* validation .*--split train"):
            read(inputs)
        assert read(inputs, split="validation") == read(inputs, split="dev") == ["dev"]
    assert "Left out: " + str(tmp_path / "a.zip/sample.jsonl") in capsys.readouterr().err
    assert read(folder, split="train+dev") == ["dev", "train"] and len(read(folder, split="all")) == 4
    assert read(folder / "test.jsonl") == ["test"]
    with pytest.raises(tw.DataError, match=r"no split 'train'. Use one of: test, all"):
        read(folder / "test.jsonl", split="train")


def test_a_store_of_several_splits_is_still_rerun(tmp_path, prepare):
    folder = write(tmp_path / "in", {"train.txt": "a", "test.txt": "b", "requirements.txt": "c"})
    prepare(sorted(folder.iterdir()), split="all")
    assert len(prepare(folder, overwrite=False)) == 3
    assert len(prepare(write(folder, {"train2.txt": "d"}), overwrite=False, append=True)) == 4


def test_all_splits_share_one_numbering(tmp_path, prepare):
    files = {"train.jsonl": lines("a", label="cat") + lines("b", label="dog"), "test.jsonl": lines("c", label="emu")}
    folder = write(tmp_path / "in", files | {"dev.jsonl": lines("no label")})
    for split, labels in (("train", [0, 1]), ("test", [2])):
        store = prepare(folder, split=split)
        assert (store.classes, [row["labels"] for row in store]) == (("cat", "dog", "emu"), labels)


def test_a_saved_dataset_dict(tmp_path, read):
    splits = {name: datasets.Dataset.from_dict({"text": [name]}) for name in ("train", "held_out")}
    datasets.DatasetDict(splits).save_to_disk(tmp_path / "saved")
    with pytest.raises(tw.DataError, match="several splits: held_out"):
        read(tmp_path / "saved")
    assert read(tmp_path / "saved", split="held_out") == ["held_out"]


def test_what_is_not_data_is_left_out_and_named(tmp_path, read, capsys):
    others = ["CHANGELOG.md", "requirements.txt", "_SUCCESS", "card.md", "load.py", "__MACOSX/a.jsonl"]
    folder = write(tmp_path / "in", {"sub/a.jsonl": lines("a"), "notice.txt": "b", **dict.fromkeys(others, "no")})
    for link, target in (("again", "sub"), ("sub/up", ".."), ("z.txt", "notice.txt"), ("far", "../other")):
        (folder / link).symlink_to(target)
    write(tmp_path / "other", {"c.txt": "c"})
    assert read(folder) == ["c", "b", "a"]
    said = capsys.readouterr().err
    assert all(name in said for name in [*others, "z.txt (found twice)"])


def test_what_cannot_be_seen_is_refused(tmp_path, read, monkeypatch):
    folder = write(tmp_path / "in", {"a.txt": "a", "sub/b.txt": "b"})
    (folder / "gone.txt").symlink_to("nowhere")
    for inputs in (folder, f"{folder}/*.txt"):
        with pytest.raises(tw.DataError, match=r"gone\.txt: this link is broken"):
            read(inputs)
    (folder / "gone.txt").unlink()
    listdir = os.listdir

    def denying(path):  # Permissions don't stop root.
        if path == folder / "sub":
            raise PermissionError(13, "Permission denied")
        return listdir(path)

    monkeypatch.setattr(os, "listdir", denying)
    with pytest.raises(tw.DataError, match="sub: this folder can't be read"):
        read(folder)


@pytest.mark.parametrize("column", [{"text": ["a"]}, {"input_ids": [[5]]}], ids=["text", "ids"])
def test_folders_give_labels(tmp_path, prepare, column):
    for label in ("pos", "very%20bad"):
        (part := tmp_path / f"in/prompt=v2/day=1/label={label}").mkdir(parents=True)
        pq.write_table(pa.table(column), part / "0.parquet")
    store = prepare(tmp_path / "in", keep="day")
    assert store.classes == ("pos", "very bad") and "prompt" not in store.manifest.recognised["ignored"]
    assert prepare(tmp_path / "in", ignore="label").classes is None
    store = prepare(tmp_path / "in", keep="day")
    assert [(row["labels"], row["day"]) for row in store] == [(0, "1"), (1, "1")]


def test_a_folder_for_each_class(tmp_path, prepare, read):
    folder = write(tmp_path / "in", {"pos/a.txt": "good", "neg/a.txt": "bad"})
    with pytest.raises(tw.DataError, match=r"'neg' and 'pos' look like .*--field label=folder"):
        prepare(folder)
    store = prepare(folder, fields={"label": "folder"}, split_by="file")
    assert (store.classes, [row["labels"] for row in store]) == (("neg", "pos"), [0, 1])
    assert read(folder, format="text") == ["bad", "good"]


@pytest.mark.parametrize("names", ["sci.space/1.txt rec.autos/2.txt", "0/a.txt 1/a.txt", "pos.txt neg.txt"])
def test_other_names_of_classes(tmp_path, prepare, names):
    with pytest.raises(tw.DataError, match=r"look like their .* classes.*--field label=folder"):
        prepare(write(tmp_path / "in", dict.fromkeys(names.split(), "a")))


@pytest.mark.parametrize(
    ("names", "text"),
    [
        *((f"{first}/a.txt {second}/a.txt", "a") for first, second in (("AA", "AB"), ("de", "en"), ("2023", "2024"))),
        ("part1/a.txt part2/a.txt", "a"),
        ("guide/a.md api/a.md", "a"),
        ("books/a.txt notes/old/a.txt", "a"),
        pytest.param("books/a.txt notes/a.txt", "long " * 20_000, id="long"),
    ],
)
def test_the_parts_of_a_corpus_are_no_classes(tmp_path, prepare, names, text):
    assert len(prepare(write(tmp_path / "in", dict.fromkeys(names.split(), text)))) == 2


@pytest.mark.parametrize("text", ["1,good film\n0,dull\n1,fine", "Up .@positive\nDown .@negative\nGood .@positive"])
def test_lines_with_a_label_at_either_end(tmp_path, prepare, text):
    with pytest.raises(tw.DataError, match=r"a label.*--header"):
        prepare(write(tmp_path / "in", {"a.txt": text}))


@pytest.mark.parametrize("name", ["a.txt", "cooking.train"])
def test_fasttext(tmp_path, prepare, gpt2, name):
    path = write(tmp_path, {name: "__label__pos good  film\nbad\t__label__neg\n"}) / name
    for overwrite in (True, False):
        rows = [(gpt2.decode(row["input_ids"]), row["labels"]) for row in prepare(path, overwrite=overwrite)]
        assert rows == [("good  film", 1), ("bad", 0)]
    path.write_text("__label__a __label__b both\n__label__b one\n")
    with pytest.raises(tw.DataError, match=r":1: this line has 2 labels.*--task multi_label"):
        prepare(path)
    assert [row["labels"].tolist() for row in prepare(path, task="multi_label")] == [[1, 1], [0, 1]]


@pytest.mark.parametrize("name", ["a.zip", "a.tar", "a.tar.gz", "a.tgz", "a.tar.xz"])
def test_an_archive_is_read_as_a_folder(tmp_path, prepare, read, name):
    files = {"./d/b.txt": "b", "d/a.txt": "a", "d/README.md": "no", "d/._a.txt": "no", "../../up.txt": "up"}
    path = pack(tmp_path / name, files)
    assert read(path) == read(path, format="text") == read(path, format="text", overwrite=False) == ["up", "a", "b"]
    assert read(path / "d/b*") == ["b"] and prepare(path).source(1).name == f"{path}/d/a.txt"
    assert sorted(os.listdir(tmp_path)) == [name, "store"]  # noqa: PTH208
    path.write_bytes(path.read_bytes()[: 1024 if name == "a.tar" else -20])
    with pytest.raises(tw.DataError, match="can't be unpacked"):
        read(path)


def test_a_workbook(tmp_path, prepare, gpt2):
    book = openpyxl.Workbook()
    for row in (["Reviews"], [], ["Text", "Label"], ['two\nlines, "é"', 1], ["007", 0], [12, True]):
        book.active.append(row)
    book.create_sheet("empty")
    book.save(tmp_path / "a.xlsx")
    store = prepare(tmp_path / "a.xlsx")
    assert [gpt2.decode(row["input_ids"]) for row in store] == ['two\nlines, "é"', "007", "12"]
    assert [(row["labels"], store.source(n).line) for n, row in enumerate(store)] == [(1, 4), (0, 5), (1, 6)]
    book.create_sheet("Notes").append(["Made by hand"])
    book.save(tmp_path / "a.xlsx")
    with pytest.raises(tw.DataError, match=r"a\.xlsx/Notes: no column"):
        prepare(tmp_path / "a.xlsx")
    assert len(prepare(tmp_path / "a.xlsx/Sheet")) == 3


def test_standard_input(read, monkeypatch):
    def piped(contents, **options):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(contents)))
        return read("-", **options)

    records = lines("a, b", "c, d").encode()
    for contents in (records, gzip.compress(records), b"a, b\nc, d\n", b'id,text\n1,"a, b"\n2,"c, d"\n'):
        assert piped(contents) == ["a, b", "c, d"]
    assert piped(b"text\ne\n", append=True, overwrite=False) == ["a, b", "c, d", "e"]
    with pytest.raises(tw.DataError, match=r"<stdin>: no column .* --header"):
        piped(b"good,pos\nbad,neg\n")


def test_a_folder_of_another_format_names_one_of_its_files(tmp_path, prepare):
    with pytest.raises(tw.DataError, match=r"only files like 'a\.yml'\. Give files in one of these formats: jsonl"):
        prepare(write(tmp_path / "in", {"a.yml": "a", "b.yml": "b"}))
