"""A file as people really save it gives a clean file's rows."""

import bz2
import csv
import gzip
import io
import json
import lzma
import re
import types

import datasets
import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest

import tokenway as tw
from tokenway.sources.readers import lines, streams

ROWS = [(" NA ", "yes!"), ('say "hi", twice;', "no!"), ("two\nlines\u2028é", "yes!"), ("007", "null")]
RECORDS = [{"text": text, "label": label} for text, label in ROWS]
JSONL = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)


def table(delimiter=",", header=("text", "label"), rows=ROWS, **options):
    csv.writer(out := io.StringIO(), delimiter=delimiter, lineterminator="\n", **options).writerows([header, *rows])
    return out.getvalue()


def with_long_window(contents):
    """A frame of one raw block, whose header asks for the 2 GiB of `zstd --long=31`."""
    return b"\x28\xb5\x2f\xfd\x00" + bytes([21 << 3]) + (len(contents) << 3 | 1).to_bytes(3, "little") + contents


@pytest.fixture
def read(tmp_path, gpt2):
    def read(name, contents=None, **options):
        if contents is not None:
            (tmp_path / name).write_bytes(contents if isinstance(contents, bytes) else contents.encode())
        store = tw.prepare(tmp_path / name, tmp_path / "store", gpt2, overwrite=True, **options)
        read.lines = [store.source(row).line for row in range(len(store))]
        texts = [gpt2.decode(row["input_ids"], skip_special_tokens=True) for row in store]
        if "labels" not in store.schema.fields:
            return texts
        names = [[store.classes[n] for n in row["labels"].ravel() if n >= 0] for row in store]
        return [(text, " ".join(tags)) for text, tags in zip(texts, names, strict=True)]

    return read


@pytest.mark.parametrize(
    ("name", "contents"),
    [
        ("a.csv", table()),
        ("a.CSV", "\ufeff" + table().replace("\n", "\r\n").rstrip()),
        ("a.csv", table(";", (" Text", "LABEL "))),
        ("a.csv", "sep=;\n" + table(";")),
        ("a.csv", "Reviews, by text\n,\n\n" + table() + ",\n\n"),
        ("a.csv", "Text\n" + table()),
        ("a.csv", table(header=("", "text", "label", ""), rows=[(n, *row, "") for n, row in enumerate(ROWS)])),
        ("a.csv", table("\t")),
        ("a.tsv", table("\t", quoting=csv.QUOTE_ALL)),
        ("a.tsv", table()),
        ("a.csv.gz", gzip.compress(table().encode())),
        ("a.jsonl.gz", gzip.compress(JSONL[:34].encode()) + gzip.compress(JSONL[34:].encode())),
        ("a.jsonl.zst", pyarrow.compress(JSONL.encode(), "zstd", asbytes=True)),
        ("a.json", json.dumps({"version": 1.1, "splits": ["all"], "data": RECORDS, "meta": {"text": "no"}})),
        ("a.json", json.dumps({"examples": RECORDS}, indent=2)),
        ("a.jsonl.gz", gzip.compress(JSONL.encode()) + bytes(512)),
        ("a.jsonl.xz", lzma.compress(JSONL.encode())),
        ("a.csv.bz2", bz2.compress(table().encode())),
        ("a.jsonl.zst", with_long_window(JSONL.encode())),
        ("a.csv", table(rows=ROWS[:2]) + "\ufeff" + table(rows=ROWS[2:])),
        ("a.json.zst", pyarrow.compress(json.dumps(RECORDS).encode(), "zstd", asbytes=True)),
    ],
    ids=lambda value: value if len(value) < 12 else "",
)
def test_the_same_rows(read, name, contents):
    assert read(name, contents) == ROWS


def test_a_record_that_holds_a_list_is_not_taken_for_its_wrapper(read):
    assert read("a.json", json.dumps({"links": [{"text": "inner"}], "text": "outer"})) == ["outer"]
    for record in ({"log": [{"role": "user", "content": "Hi"}]}, {"train": RECORDS, "test": RECORDS}):
        with pytest.raises(tw.DataError):
            read("a.json", json.dumps(record))


def test_arrow_files_and_saved_datasets(read, tmp_path):
    pyarrow.feather.write_feather(pyarrow.Table.from_pylist(RECORDS), tmp_path / "a.arrow")
    datasets.Dataset.from_list(RECORDS).save_to_disk(tmp_path / "saved", num_shards=2)
    assert read("a.arrow") == read("saved") == ROWS


@pytest.mark.parametrize(("name", "contents"), [("a.csv", table()), ("a.jsonl", JSONL)], ids=["csv", "jsonl"])
@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "gb18030"])
def test_other_encodings_must_be_named(read, name, contents, encoding):
    with pytest.raises(tw.DataError, match=r"not UTF-8.*--encoding"):
        read(name, contents.encode(encoding))
    assert read(name, encoding=encoding) == ROWS


def test_quotes_between_tabs(read):
    raw = [('"Open quote', "a"), ('closed" later', "b"), ('"whole"', "a")]
    assert read("a.tsv", "text\tlabel\n" + "".join(f"{text}\t{label}\n" for text, label in raw[::-1])) == raw[::-1]
    assert read("a.tsv", 'text\tlabel\n"Open quote\ta\nclosed"\tb\n') == [raw[0], ('closed"', "b")]
    with pytest.raises(tw.DataError, match=r"a\.tsv:2: the quotes.*--no-quoting"):
        read("a.tsv", 'text\tlabel\n"whole"\ta\n')
    assert [read("a.tsv", quoting=quoting) for quoting in (False, True)] == [[('"whole"', "a")], [("whole", "a")]]


def test_a_table_with_no_header_or_other_names(read):
    assert read("a.tsv", "1\tx\tgood\n", header=["id", "label", "text"]) == [("good", "x")]
    assert read("a.csv", 'label, text\nx, "a, b"\n') == [("a, b", "x")]
    assert read("a.csv", "Title\nbody;mood\ngood;x\n", fields={"text": "Body", "label": "mood"}) == [("good", "x")]


def test_no_row_is_taken_for_the_header_and_no_title_is(read):
    assert read("a.tsv", "sentence\nfirst\nText, she said\nlast\n") == ["first", "Text, she said", "last"]
    assert read("a.csv", "text\nfirst\nContent; fine\na; b\n") == ["first", "Content; fine", "a; b"]
    assert read("a.csv", "Text, cleaned\nid,text\n1,hello\n") == ["hello"]


def test_a_folders_readme_is_not_data_and_globs_do_not_repeat_a_file(tmp_path, gpt2):
    (folder := tmp_path / "in").mkdir()
    for name in ("a.txt", "README.md"):
        (folder / name).write_text("one line")
    assert len(tw.prepare([folder / "a.txt", f"{folder}/a*", folder], tmp_path / "store", gpt2)) == 1


def test_a_repeated_header_is_counted(read, tmp_path):
    assert (read("a.csv", "text,label\na,x\ntext,label\ntext,y\n"), read.lines) == ([("a", "x"), ("text", "y")], [2, 4])
    assert tw.Store.open(tmp_path / "store").manifest.notes == {"the header again, which was skipped": 1}


def test_the_flags_that_a_refusal_names_read_the_file(read):
    assert read("a.txt", "good\tpos\nbad\tneg\n", format="text") == ["good\tpos", "bad\tneg"]
    assert read("a.txt", format="tsv", header=["text", "label"]) == [("good", "pos"), ("bad", "neg")]
    assert read("a.conll", "Oslo B-per,B-loc\n", task="tagging") == [(" Oslo", "B-per,B-loc")]
    assert read("a.txt", "\tindented\n\tlines\n") == ["\tindented", "\tlines"]


def test_a_parquet_page_with_a_wrong_checksum_is_refused(read, tmp_path):
    path, options = tmp_path / "a.parquet", {"compression": "none", "write_statistics": False}
    pyarrow.parquet.write_table(pyarrow.table({"text": ["sound"]}), path, write_page_checksum=True, **options)
    with pytest.raises(tw.DataError, match="not a sound Parquet file"):
        read("a.parquet", path.read_bytes().replace(b"sound", b"round"))


def test_documents(read):
    text = "one\n two \n\n \nthree\n---\nfour"
    for contents in (text, "\ufeff" + text.replace("\n", "\r\n")):
        assert (read("a.txt", contents, split_by="paragraph"), read.lines) == (
            ["one\n two ", "three\n---\nfour"],
            [1, 5],
        )
        assert (read("a.txt", separator="\n---\n"), read.lines) == (["one\n two \n\n \nthree", "four"], [1, 7])
        assert read("a.txt", split_by="file") == [text]


@pytest.mark.parametrize(
    "contents",
    [
        "Oslo\tB-LOC\n#\tO\n\t\n\xa0\tO\n",
        "\ufeff-DOCSTART- -X- O\r\n\r\n# id = 1\r\nOslo NNP B-LOC\r\n#  SYM O \r\n\r\n\r\n\xa0 SP O",
    ],
)
def test_conll(read, contents):
    assert read("a.conll", contents) == [(" Oslo #", "B-LOC O"), (" \xa0", "O")]


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl.gz", "a.json", "a.arrow", "a.parquet"])
def test_a_large_file_is_cut_into_shards_and_its_rows_know_their_lines(read, tmp_path, name):
    records = [{"text": f"{n} {n**9:x} {n**7}"} for n in range(30_000)]
    path, as_lines = tmp_path / name, "\n".join(map(json.dumps, records))
    if name in ("a.arrow", "a.parquet"):
        (pyarrow.feather.write_feather if name == "a.arrow" else pyarrow.parquet.write_table)(
            pyarrow.Table.from_pylist(records), path
        )
    else:
        contents = {
            "a.csv": "text\n" + "\n".join(r["text"] for r in records),
            "a.json": "[\n" + as_lines.replace("\n", ",\n") + "]",
        }
        path.write_bytes(contents[name].encode() if name in contents else gzip.compress(as_lines.encode()))
    assert read(name) == [record["text"] for record in records]
    assert read.lines == [n + 1 + (name in ("a.csv", "a.json")) for n in range(30_000)]
    assert len(tw.Store.open(tmp_path / "store").manifest.shards) > 1


@pytest.mark.parametrize(
    ("name", "contents", "message"),
    [
        ("a.csv", "text,label\na,b\nc,d,e\n", "a.csv:3: this row has 3 cells"),
        ("a.csv", 'text,label\na,b\n"c,d\ne,f\n', "a.csv:3: this row's quotes are broken"),
        ("a.csv", "text,label\na\n", "a.csv:2: this row has 1 cells"),
        ("a.csv", "text,label\na,\n", "a.csv:2: the label is ''"),
        ("a.csv", "text,text\na,b\n", "two columns are named 'text'"),
        ("a.csv", "good film,1\n", "--header"),
        ("a.csv", "good film,pos\nbad film,bad\ncontent,neg\nfine,pos\n", "a.csv:1: this line looks like a row"),
        ("a.csv", "content,neg\ngood film,pos\nbad film,neg\n", "a.csv:1: this line may be a row"),
        ("a.csv", "good film,pos\ntext,label\nfine,pos\n", "a.csv:1: this line looks like a row"),
        ("a.csv", "first\ndocument\nlast\n", "a.csv:1: this line looks like a row"),
        ("a.txt", "good film\tpos\nbad film\tneg\n", "--format tsv"),
        ("a.txt", "-DOCSTART- -X- O\n\nOslo NNP B-LOC\nis VBZ O\n", "--format conll"),
        ("a.txt", JSONL, "--format jsonl"),
        ("a.txt", "i feel low;sadness\ni feel great;joy\ni feel glad;joy\n", "--format csv --header text,label"),
        ("a.conll", "Oslo B-person,B-location\nis O\n", "is a list of several. Keep one tag"),
        ("a.jsonl.xz", lzma.compress(JSONL.encode())[:-12], "can't be unpacked"),
        ("a.conll", "a O\nb\n", "a.conll:2: this line has the columns ['b']"),
        ("a.jsonl.gz", gzip.compress(JSONL.encode())[:-12], "can't be unpacked"),
        ("a.jsonl.zst", pyarrow.compress(JSONL.encode(), "zstd", asbytes=True)[:-5], "can't be unpacked"),
        ("a.arrow", b"ARROW1", "not a sound Arrow file"),
        ("a.json", "[" * 100_000, "nested too deeply"),
        ("a.jsonl", '{"text": "a"}\n{"a": ' + "[" * 100_000, "a.jsonl:2: this line is not valid JSON"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_broken_file_is_named(read, name, contents, message):
    with pytest.raises(tw.DataError, match=re.escape(message)):
        read(name, contents)


@pytest.mark.parametrize("name", ["a.txt", "a.txt.gz", "a.csv"])
def test_a_record_over_the_limit_is_refused(read, monkeypatch, name):
    for module in (lines, streams):
        monkeypatch.setattr(module, "MAX_RECORD_BYTES", 1 << 20)
    contents = b"text\n" + b"x" * (3 << 20)
    with pytest.raises(tw.DataError, match=f"{name}:2: this record is over the limit"):
        read(name, gzip.compress(contents) if name.endswith("gz") else contents, workers=1)


@pytest.mark.parametrize("odd", [b"", b"\n", b" \t\n", b"{\n", b'"\xff"\n', b"[NaN, 1]\n", b"1 2\n", b"7\n", b"{}\n"])
@pytest.mark.parametrize("last", [b'{"text": "b"}', b'{"arguments": {"n": 123456789012345678901}}'])
def test_a_block_is_parsed_as_each_of_its_lines_would_be(odd, last):
    block = b'{"text": "a"} \n' + odd + last + b"\n"
    options = types.SimpleNamespace(keep=())
    assert repr(lines.parse_json_lines(block, options)) == repr(lines._parsed(block, lines._parse_exactly))


def test_the_end_of_a_markdown_fence_is_no_row(tmp_path, gpt2):
    (tmp_path / "a.csv").write_text("```csv\ntext,id\nA page.,1\n```\n")
    assert len(tw.prepare(tmp_path / "a.csv", tmp_path / "store", gpt2)) == 1
