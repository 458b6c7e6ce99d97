"""A file's format, from its name and its start."""

from __future__ import annotations

import codecs
import csv
import re
from pathlib import Path, PurePath
from urllib.parse import unquote

import orjson

from tokenway.core.errors import DataError
from tokenway.core.files.locations import Location
from tokenway.sources.options import FORMATS, TABLES, ReadOptions
from tokenway.sources.readers.inputs import STANDARD_INPUT, Input
from tokenway.sources.readers.json_values import find_list_key
from tokenway.sources.readers.lines import FASTTEXT_LABEL
from tokenway.sources.readers.streams import COMPRESSIONS, HEAD_BYTES, as_text, not_utf8, open_bytes, read_head
from tokenway.sources.roles import given_names, role_of, usable_names

FOLDER = "folder"  # The field that holds the name of a text file's folder, for a caller who names it.

_SUFFIXES = {
    **{f".{name}": name for name in FORMATS},
    **dict.fromkeys((".txt", ".md"), "text"),
    **dict.fromkeys((".bio", ".iob", ".bmes"), "conll"),
    ".ndjson": "jsonl",
    ".feather": "arrow",
}
_TABLE_STARTS = {b"PAR1": "parquet", b"ARROW1": "arrow", b"\xff\xff\xff\xff": "arrow"}
_ARCHIVE_START = re.compile(rb"PK\x03\x04|.{257}ustar(\x0000|  \x00)", re.DOTALL)
_TAGGED_WORD = re.compile(r"\S+([ \t]+\S+){0,3}[ \t]+(O|[BIESM]-\S+)\s*")
_LAST_CELL = re.compile(r"[;,|@][\w-]{1,30}$", re.ASCII)
_FIRST_CELL = re.compile(r"^[\w-]{1,30}[;,|](?=[^\s\d])", re.ASCII)
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"


def describe(name: str, path: Location, format: str | None, options: ReadOptions, *, was_text: bool) -> Input:
    """A file that `was_text` when a store took it is read so again."""
    is_compressed = path.suffix.lower() in COMPRESSIONS
    is_named = format is not None
    format = format or _SUFFIXES.get(PurePath(PurePath(name).stem if is_compressed else name).suffix.lower())
    if name == STANDARD_INPUT and not is_named:
        format = _format_of_pipe(read_head(path, name, options.encoding), options)
    if format in (None, "text") and not (is_named or was_text) and options.is_by_line:
        lines = _whole_lines(read_head(path, name, options.encoding))
        if sum(bool(FASTTEXT_LABEL.search(line)) for line in lines) > 0.8 * len(lines):
            format = "fasttext"
        elif format == "text":
            _check_is_text(lines, name)
    if format is None or (is_compressed and format in TABLES):
        remedy = f"Name it with --format ({', '.join(FORMATS)}), or pick files out with a glob such as 'data/*.jsonl'."
        remedy += " For another format, read it in Python and give tw.prepare the records."
        raise DataError("the name does not show a format that can be read", remedy, name)
    head = read_head(path, name, "utf-8" if format in (*TABLES, "xlsx") else options.encoding)
    if _ARCHIVE_START.match(head) and format not in TABLES:
        raise DataError("this is an archive or a workbook", "Give it as a file named .zip, .tar or .xlsx.", name)
    if format not in TABLES and b"\0" in head[:4]:  # UTF-16, which can pass for UTF-8.
        raise not_utf8(0).at(f"{name}:1")
    list_key = None
    if format in ("json", "jsonl"):
        format, list_key = _json_format(head, path, name, options)
    partitions = _partitions(name, options)
    if format == "text" and given_names([FOLDER], options):
        partitions += ((FOLDER, Path(name).absolute().parent.name),)
    return Input(name, format, path.stat().st_size, path.absolute(), list_key, partitions)


def _json_format(head: bytes, path: Location, name: str, options: ReadOptions) -> tuple[str, str | None]:
    """JSON Lines is often named .json, and an array .jsonl, so the start of the file decides."""
    head = head.removeprefix(codecs.BOM_UTF8).lstrip()
    lines = [line for line in re.split(b"[\r\n]", head, maxsplit=20) if line.strip()]
    if not lines or lines[0].startswith(b"["):
        return "json" if lines else "jsonl", None
    if _is_object(lines[0]) and (len(lines) > 1 or b"[" not in head):
        return "jsonl", None
    with open_bytes(path, name, options.encoding) as (stream, _):
        if (list_key := find_list_key(as_text(stream), name, options)) is not None:
            return "json", list_key
    # A broken first line is still JSON Lines if a whole object starts a later one.
    has_lines = len(lines) < 2 or any(_is_object(line) for line in lines[:20] if line[:1] == b"{")
    return "jsonl" if has_lines else "json", None


def _is_object(line: bytes | str) -> bool:
    try:
        return isinstance(orjson.loads(line), dict)
    except orjson.JSONDecodeError:
        return False


def _whole_lines(head: bytes) -> list[str]:
    """The first that are not blank."""
    lines = re.split("[\r\n]+", head.decode("utf-8-sig", "replace"), maxsplit=100)
    is_last_cut = len(head) == HEAD_BYTES or len(lines) > 100
    return [line for line in (lines[:-1] if is_last_cut else lines) if line.strip()]


def _check_is_text(lines: list[str], name: str) -> None:
    """Records are often named .txt, and their labels or braces would be trained as text."""
    if len(lines) < 2:
        return
    if all(_is_object(line) for line in lines):
        found, flags = "is a JSON object", "--format jsonl"
    elif sum(bool(_TAGGED_WORD.fullmatch(line)) for line in lines) > 0.8 * len(lines):
        found, flags = "is a word with its tag", "--format conll"
    elif sum("\t" in line.strip() for line in lines) > 0.9 * len(lines):
        found, flags = "has columns between tabs", "--format tsv (with no header, also as in --header text,label)"
    elif _have_labels(lines, _FIRST_CELL):
        found, flags = "starts with a label and a separator", "--format csv --header label,text"
    elif _have_labels(lines, _LAST_CELL):
        found, flags = "ends in a separator and a label", "--format csv --header text,label"
    else:
        return
    raise DataError(f"each line {found}", f"Read it with {flags}; or, to train on it as it is, --format text.", name)


def _have_labels(lines: list[str], cell: re.Pattern[str]) -> bool:
    """Prose has a space after its punctuation, and its first and last words seldom repeat."""
    labels = [match[0] for line in lines if (match := cell.search(line.rstrip()))]
    return len(labels) > 0.9 * len(lines) and len(set(labels)) < len(labels)


def _format_of_pipe(head: bytes, options: ReadOptions) -> str:
    for start, format in _TABLE_STARTS.items():
        if head.startswith(start):
            return format
    if re.match(rb'(\xef\xbb\xbf)?\s*(\[\s*)?\{\s*"', head):
        return "json"
    lines = _whole_lines(head)
    for delimiter, format in ((",", "csv"), ("\t", "tsv"), (";", "csv")):
        rows = list(csv.reader(lines, delimiter=delimiter))
        # Prose has a space after its commas.
        is_even = len(rows) > 1 and len({*map(len, rows)}) == 1 and re.search(rf"{delimiter}\S", lines[0])
        if is_even or options.header or (rows and usable_names(rows[0], options)):
            return format
    return "text"


def _partitions(name: str, options: ReadOptions) -> tuple[tuple[str, str | None], ...]:
    """Labels, and what the caller named. Others, such as `day=1` or `prompt=v2`, only sort the files."""
    if "=" not in name:
        return ()
    pairs = (folder.partition("=") for folder in PurePath(name).parent.parts)
    values = {key: None if value == _NULL_PARTITION else unquote(value) for key, sign, value in pairs if sign}
    given = given_names(values, options)
    return tuple((key, value) for key, value in values.items() if role_of(key) in ("label", "score") or key in given)
