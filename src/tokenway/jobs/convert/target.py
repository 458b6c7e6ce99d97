"""What the writers of all formats share."""

from __future__ import annotations

import abc
import os
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tokenway.core.errors import DataError, check_choice
from tokenway.core.files.mirror import Mirror
from tokenway.core.files.publish import Draft
from tokenway.jobs.convert.merged import Merged
from tokenway.store.columns.layout import UINT16_VOCABULARY


class Settings(NamedTuple):
    """`out` is in `mirror`, which stands for the caller's path or URL."""

    out: Path
    mirror: Mirror
    split: str
    dtype: str | None
    shard_tokens: int | None
    overwrite: bool


class Target(abc.ABC):
    """Writes some rows in one format.

    Attributes:
        kept: the fields that this format has a place for.
        out: the path that opens the result.
    """

    format: str
    kept: list[str]

    def __init__(self, rows: Merged, settings: Settings) -> None:
        self.rows, self.settings, self.out = rows, settings, settings.out
        self.notes: list[str] = []

    @abc.abstractmethod
    def publish(self) -> None: ...

    def require(self, names: Collection[str], remedy: str) -> None:
        if missing := [name for name in names if name not in self.rows.fields]:
            raise DataError(f"{self.format} needs {missing[0]}, which these {self.rows.schema.kind} rows lack", remedy)

    def ids_dtype(self, name: str, allowed: Collection[str], wide: Sequence[str]) -> str:
        """The caller's; else the inputs' own; else uint16 or the first of `wide`, by vocabulary; else by the values."""
        if self.settings.dtype is not None:
            check_choice(f"dtype, for {self.format},", self.settings.dtype, allowed)
            return self.settings.dtype
        own, size = self.rows.dtype(name), self.rows.schema.vocab_size
        if own.kind == "f":
            return next((name for name in (own.name, "float64") if name in allowed), wide[-1])
        if own == np.uint16 or (own.name in allowed and self.keeps_dtype()):
            return own.name
        if size:
            return "uint16" if size < UINT16_VOCABULARY else wide[0]
        low, high = self.rows.span(name)
        return next((one for one in wide if np.iinfo(one).min <= low and high <= np.iinfo(one).max), wide[-1])

    def keeps_dtype(self) -> bool:
        return True


class Files(Target):
    """A format with no manifest."""

    @abc.abstractmethod
    def replaced(self) -> list[Path]:
        """Every file that may be part of an earlier output of this name."""

    @abc.abstractmethod
    def write(self, out: Path) -> None:
        """Write everything, with `out` in place of `self.out`."""

    def check_not_hidden_by(self, other: Path | None) -> None:
        if other is not None and other.exists():
            raise DataError("this would be opened in place of the output", "Choose another out.", str(other))

    def check_prefix(self) -> None:
        if self.out.is_dir():
            remedy = f"Give the start of the files' names, such as {self.out / 'corpus'}."
            raise DataError(f"this is a folder, and {self.format} data has a prefix", remedy, str(self.out))

    def check_folder(self) -> None:
        if self.out.is_file():
            raise DataError("this is a file, where a folder is needed", "Choose another out.", str(self.out))
        self.check_not_hidden_by(Path(f"{self.out}.idx"))

    def blocker(self) -> Path | None:
        """For a format with no index: the file that marks an output as half replaced."""
        return None

    def publish(self) -> None:
        # A folder may be another disk's, to which nothing outside it can be renamed.
        is_inside = self.out.is_dir()
        with Draft(self.out if is_inside else self.out.parent, self.out.name) as draft:
            old = [path for path in self.replaced() if os.path.lexists(path)]
            for path in old:
                if path.is_dir():
                    raise DataError("this exists already", "Choose another out.", str(path))
                if not self.settings.overwrite:
                    remedy = "Choose another out, or give overwrite=True (--overwrite)."
                    raise DataError("this exists already", remedy, str(path))
            self.write(draft.path if is_inside else draft.path / self.out.name)
            draft.publish(old, opens=_makes_output_open, blocker=self.blocker())
        self.settings.mirror.publish(lambda path: path.suffix == ".idx", self.blocker())


def _makes_output_open(path: Path) -> bool:
    """An index, or the folder by which a fairseq task is known."""
    return path.suffix == ".idx" or path.name == "input0"


def as_prefix(out: Path) -> Path:
    return out.with_suffix("") if out.suffix in (".bin", ".idx") else out


def pair_files(*prefixes: Path) -> list[Path]:
    return [Path(f"{prefix}{suffix}") for suffix in (".idx", ".bin") for prefix in prefixes]
