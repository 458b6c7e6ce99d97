"""From what the caller named to a list of files, each with its format."""

from __future__ import annotations

import codecs
import glob
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import orjson

from tokenway.core.errors import DataError, brief

Format = Literal["jsonl", "json", "parquet", "text", "records"]

MAX_RECORD_BYTES = 256 << 20

_FORMATS: dict[str, Format] = {
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "json",
    ".parquet": "parquet",
    ".txt": "text",
}


@dataclass(frozen=True)
class Input:
    """A file, or the caller's own records (whose `size` is 0)."""

    name: str
    format: Format
    size: int

    def place(self, number: int) -> str:
        return place(self.name, self.format, number)


def place(name: str, format: str, number: int) -> str:
    """Where a record stands, for a message. `number` counts from 1."""
    unit = {"parquet": "row", "records": "record"}.get(format)
    return f"{name}, {unit} {number}" if unit else f"{name}:{number}"


def too_large() -> DataError:
    return DataError(f"this record is over the limit of {MAX_RECORD_BYTES >> 20} MiB", "Split it into several.")


def not_utf8(byte: int) -> DataError:
    remedy = "Save the file as UTF-8, for example with: iconv -f ITS_ENCODING -t UTF-8"
    return DataError(f"the file is not UTF-8 (byte 0x{byte:02x})", remedy)


def find_inputs(names: Iterable[object]) -> list[Input]:
    """Files in the order given; a glob's or a folder's in order of name."""
    return [_describe(path) for name in names for path in _expand(name)]


def _expand(name: object) -> list[Path]:
    if not isinstance(name, str | os.PathLike):
        raise DataError(f"{brief(name)} is not a path", "Give paths alone, or dicts alone.")
    path = Path(name).expanduser()
    if path.is_file():
        return [path]
    if path.exists() and not path.is_dir():
        raise DataError("this is a pipe or a device", "Save its contents to a file first.", str(name))
    pattern = os.path.join(glob.escape(str(path)), "**") if path.is_dir() else str(path)  # noqa: PTH118
    files = sorted(filter(Path.is_file, map(Path, glob.glob(pattern, recursive=True))))  # noqa: PTH207
    if not files:
        cause = "this folder holds no file" if path.is_dir() else "there is no such file"
        raise DataError(cause, "Check the path.", str(name))
    return files


def _describe(path: Path) -> Input:
    format = _FORMATS.get(path.suffix.lower())
    if format is None:
        remedy = f"Give files that end in {', '.join(_FORMATS)}; a glob such as 'data/*.jsonl' picks them out."
        raise DataError("the name does not show a format that can be read", remedy, str(path))
    try:
        with path.open("rb") as file:
            head = file.read(1 << 16)
    except OSError as error:
        raise DataError(f"the file can't be read: {error.strerror}", "Check its permissions.", str(path)) from None
    return Input(str(path), _json_format(head) if "json" in format else format, path.stat().st_size)


def _json_format(head: bytes) -> Format:
    """JSON Lines is often named .json, and an array .jsonl, so the start of the file decides."""
    first_line, *rest = re.split(b"[\r\n]", head.removeprefix(codecs.BOM_UTF8).lstrip(), maxsplit=1)
    if not first_line.startswith(b"[") and not rest:
        return "jsonl"
    try:
        return "jsonl" if isinstance(orjson.loads(first_line), dict) else "json"
    except orjson.JSONDecodeError:
        return "json"
