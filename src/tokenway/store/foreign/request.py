"""What the caller asked to open, and the files that this allows to be read."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, get_args

from tokenway.core.errors import DataError, brief, check_choice, check_int, suggest
from tokenway.core.files.locations import Location
from tokenway.core.files.urls import Url
from tokenway.core.ragged import Array
from tokenway.rows.kinds import KINDS, KindName
from tokenway.store.columns.column import Column
from tokenway.store.columns.mapping import map_file
from tokenway.store.columns.parsing import parse_pair

BareDtype = Literal["uint8", "uint16", "uint32", "int32", "int64"]
LEAST_CACHE_BYTES = 1 << 16


@dataclass(frozen=True)
class RemoteRequest:
    """The arguments of `Store.open` for a URL."""

    path: Url
    split: str | None
    cache: Path | None
    cache_bytes: int | None


@dataclass(frozen=True)
class Request:
    """The arguments of `Store.open` for a local path."""

    path: Path
    split: str | None
    combine: bool | None
    dtype: BareDtype | None
    separator: int | None
    follow_links: bool
    task: KindName | None
    align: dict[str, Literal["input", "target", "list"]]

    def __post_init__(self) -> None:
        check_split(self.split)
        if self.dtype is not None:
            check_choice("dtype", self.dtype, get_args(BareDtype))
        if self.separator is not None:
            check_int("separator", self.separator)
        if self.task is not None:
            check_choice("task", self.task, KINDS)

    def map(self, file: Path) -> Array:
        """A file that the caller named may be a link to anywhere. One that was merely found must stay inside."""
        is_named = str(file) in (str(self.path), f"{self.path}.bin", f"{self.path}.idx") or (
            self.path.suffix in (".bin", ".idx") and file.with_suffix("") == self.path.with_suffix("")
        )
        folder = self.path if self.path in file.parents else file.parent
        if not (is_named or self.follow_links or Path(os.path.realpath(file)).is_relative_to(folder.resolve())):
            remedy = "Copy the data with cp -rL or, if you trust it, open it with follow_links."
            raise DataError("this is a link that leads out of the folder", remedy, str(file))
        return map_file(file)

    def pair(self, prefix: Path) -> Column:
        """Checked in full, since no manifest vouches for it."""
        column = parse_pair(self.map(Path(f"{prefix}.idx")), self.map(Path(f"{prefix}.bin")), str(prefix))
        column.check()
        return column

    def choose(self, splits: Sequence[str], exists: Callable[[str], bool]) -> str:
        return choose_split(self.path, self.split, splits, exists)


def choose_split(path: Location, split: str | None, splits: Sequence[str], exists: Callable[[str], bool]) -> str:
    """The split asked for, or the only one."""
    if split is None and len(splits) == 1:
        return splits[0]
    if split is None:
        remedy = f"Choose one with split (--split): {', '.join(splits[:20])}."
        raise DataError("this holds several sets", remedy, str(path))
    if split not in splits and not exists(split):
        raise DataError(f"there is no split {split!r}", suggest(split, splits[:20]), str(path))
    return split


def check_no_split(path: Location, split: str | None) -> None:
    """For a store of our own."""
    if split is not None:
        remedy = "Leave out split. To make one, give a part from tw.split to tw.convert or tw.export."
        raise DataError(f"the store has no split {split!r}", remedy, str(path))


def check_split(split: object) -> None:
    if split is not None and not (isinstance(split, str) and split.strip(".") and not {"/", "\0"} & set(split)):
        raise DataError(f"split is {brief(split)}", "Give a name, such as 'valid'.")
