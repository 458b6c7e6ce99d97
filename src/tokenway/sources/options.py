"""What the caller said about reading the input."""

from __future__ import annotations

import codecs
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, get_args

from tokenway.core.errors import DataError, brief, check_choice

Format = Literal["jsonl", "json", "parquet", "arrow", "csv", "tsv", "xlsx", "text", "conll", "fasttext"]
SplitBy = Literal["line", "paragraph", "file"]
Alignment = Literal["input", "target", "list"]
JsonRecord = dict[str, Any]  # Raw JSON, which the caller's own function must be free to compare and index.
RecordFunction = Callable[[Any], object]  # A record is raw JSON.

FORMATS: tuple[str, ...] = get_args(Format)
TABLES = ("parquet", "arrow")
DELIMITED = ("csv", "tsv", "xlsx")


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class ReadOptions:
    """`prepare` describes each, but for `takes_ids`: whether a record's own ids come before its text."""

    split: str | None
    format: str | None
    encoding: str
    split_by: str
    separator: str | None
    header: tuple[str, ...]
    quoting: bool | None
    task: str | None
    fields: Mapping[str, str]
    keep: tuple[str, ...]
    ignore: tuple[str, ...]
    chat: bool | None
    align: Mapping[str, Alignment]
    takes_ids: bool
    where: RecordFunction | None = None
    map: RecordFunction | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.split, str | None):
            raise DataError(f"split is {brief(self.split)}", "Give a name, such as 'train'.")
        if self.format is not None:
            check_choice("format", self.format, FORMATS)
        check_choice("split_by", self.split_by, get_args(SplitBy))
        for name, alignment in self.align.items():
            check_choice(f"align[{name!r}]", alignment, get_args(Alignment))
        if self.separator is not None and (not self.separator or self.split_by != "line"):
            raise DataError(f"separator is {brief(self.separator)}", "Give some text, and leave out split_by.")
        object.__setattr__(self, "encoding", _encoding_name(self.encoding))

    @property
    def has_functions(self) -> bool:
        """Whether the caller's code sees the records, so that any of their fields may matter."""
        return bool(self.where or self.map)

    @property
    def is_by_line(self) -> bool:
        return self.split_by == "line" and self.separator is None


def check_names(option: str, value: object) -> tuple[str, ...]:
    """One name, or several."""
    names = tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)
    if not all(isinstance(name, str) for name in names):
        raise DataError(f"{option} is {brief(value)}", "Give a list of names.")
    return tuple(map(str, names))


def _encoding_name(given: str) -> str:
    try:
        "".encode(given)  # Refuses a codec that is not for text, such as base64.
        return codecs.lookup(given).name.removesuffix("-sig")
    except (LookupError, TypeError):
        raise DataError(f"there is no encoding {brief(given)}", "Give one such as cp1252 or utf-16.") from None
