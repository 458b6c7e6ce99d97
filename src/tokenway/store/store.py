"""Reading a store."""

from __future__ import annotations

import bisect
import functools
import operator
import os
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tokenway.core.errors import DataError, strict_options
from tokenway.core.ragged import Array
from tokenway.core.rows import Spans
from tokenway.store.indexed import Column, damaged
from tokenway.store.manifest import MANIFEST, ROW_FACTS, Manifest


class Source(NamedTuple):
    """Where a row came from. `line` counts from 1; in Parquet or the caller's records it is the record's number."""

    name: str
    format: str
    line: int


class Store:
    """Tokenized rows on disk. `store[i]` is a dict of arrays. Shards are mapped when they are first read.

    It pickles by path, so it can be handed to other processes.
    """

    def __init__(self, path: Path, manifest: Manifest) -> None:
        self.path, self.manifest, self.schema = path, manifest, manifest.schema
        self._first_rows = np.cumsum([0, *(shard.rows for shard in manifest.shards)])
        self._dtypes = {name: field.dtype for name, field in self.schema.fields.items()} | {ROW_FACTS: "int32"}
        self._columns: dict[tuple[str, int], Column] = {}
        # What the kernels need of each mapped column; a row of zeros is one not mapped yet.
        self._tables = {name: np.zeros((len(manifest.shards), 4), np.int64) for name in self._dtypes}

    @classmethod
    @strict_options
    def open(cls, path: str | os.PathLike[str], split: str | None = None) -> Store:
        """Open the folder that `prepare` wrote, checking that every file is there and has its size."""
        folder = Path(path).expanduser().absolute()
        if folder.name == MANIFEST:
            folder = folder.parent
        if not (folder / MANIFEST).is_file():
            cause = f"this is not a finished store: it has no {MANIFEST}" if folder.exists() else "no such folder"
            raise DataError(cause, "Give the folder that prepare wrote, or run prepare again.", str(path))
        if split is not None:
            raise DataError(f"the store has no split {split!r}", "Prepare each split as its own store.", str(path))
        manifest = Manifest.read(folder)
        for name, facts in manifest.files().items():
            file = f"{folder}/{name}"
            try:
                status = os.lstat(file)  # A Path would triple the time to open many shards.
            except OSError as error:
                raise damaged(file, f"this file can't be read ({error.strerror})") from None
            if not stat.S_ISREG(status.st_mode) or ("/" in name and (folder / name).parent.is_symlink()):
                raise DataError("this is a link, which could lead anywhere", "Copy the store with: cp -rL", file)
            if (size := status.st_size) != facts.size:
                raise damaged(file, f"this file has {size} bytes, and should have {facts.size}")
        return cls(folder, manifest)

    @property
    def pad_id(self) -> int | None:
        return self.schema.pad_id

    @property
    def classes(self) -> tuple[str, ...] | None:
        """The names of the classes, tags or span types, by number; None where the labels were numbers."""
        return self.schema.classes

    @property
    def tokenizer_path(self) -> Path:
        """A folder for `Tokenizer.load` that holds the tokenizer and the template that made the rows."""
        return self.path / self.manifest.tokenizer["folder"]

    @functools.cached_property
    def fingerprint(self) -> str:
        return self.manifest.fingerprint()

    def __len__(self) -> int:
        return self.manifest.counts["rows"]

    def __getitem__(self, index: int) -> dict[str, Array]:
        shard, row = self._find(index)
        stored = {name: self._column(name, shard)[row] for name in self.schema.fields}
        try:
            return {name: field.value(stored[name]) for name, field in self.schema.fields.items()}
        except ValueError:
            raise damaged(self.path / self.manifest.shards[shard].prefix, f"row {index} has the wrong shape") from None

    def __iter__(self) -> Iterator[dict[str, Array]]:
        return map(self.__getitem__, range(len(self)))

    def source(self, index: int) -> Source:
        shard, row = self._find(index)
        line = int(self._column(ROW_FACTS, shard)[0][2 * row])
        for stretch in self.manifest.shards[shard].stretches:
            if row < stretch.rows:
                source = self.manifest.sources[stretch.source]
                return Source(source["name"], source["format"], stretch.line_base + line)
            row -= stretch.rows
        raise damaged(self.path / MANIFEST, f"row {index} has no source")

    def lengths(self, field: str) -> Array:
        columns = [self._column(field, shard) for shard in range(len(self.manifest.shards))]
        for column in columns:
            if column.lengths.min() < 0 or column.lengths.sum(dtype=np.int64) * column.dtype.itemsize != len(
                column.data
            ):
                raise damaged(f"{column.prefix}.idx", "the rows' lengths don't add up to the data")
        return np.concatenate([column.lengths for column in columns])

    def locate(self, indices: Array) -> dict[str, Spans]:
        from tokenway.store.locate import locate_rows  # Only batching pays for importing Numba.

        shards, rows = self._find_all(indices)
        fields = {}
        for name, field in self.schema.fields.items():
            spans = fields[name] = Spans(np.empty_like(rows), np.empty_like(rows), np.dtype(field.dtype), self)
            table = self._table(name, shards)
            bad = locate_rows(table, shards, rows, spans.dtype.itemsize, spans.addresses, spans.lengths)
            if bad < 0 and field.form in ("scalar", "triples"):
                is_wrong = spans.lengths != 1 if field.form == "scalar" else spans.lengths % 3 != 0
                bad = int(is_wrong.argmax()) if is_wrong.any() else -1
            if bad >= 0:
                raise damaged(f"{self._column(name, shards[bad]).prefix}.idx", f"row {rows[bad]} lies outside the data")
        return fields

    def trained_tokens(self, index: int) -> int:
        shard, row = self._find(index)
        return int(self._column(ROW_FACTS, shard)[0][2 * row + 1])

    def count_trained(self, indices: Array) -> Array:
        from tokenway.store.locate import read_counts

        shards, rows = self._find_all(indices)
        counts = np.empty_like(rows)
        read_counts(self._table(ROW_FACTS, shards), shards, rows, counts)
        return counts

    def _find(self, index: int) -> tuple[int, int]:
        position = operator.index(index)
        if not -len(self) <= position < len(self):
            raise IndexError(f"row {index} is outside the store's {len(self)} rows")
        position %= len(self)
        shard = bisect.bisect_right(self._first_rows, position) - 1
        return shard, position - int(self._first_rows[shard])

    def _find_all(self, indices: Array) -> tuple[Array, Array]:
        if len(indices) and not 0 <= indices.min() <= indices.max() < len(self):
            raise IndexError(f"some rows are outside the store's {len(self)} rows")
        shards = np.searchsorted(self._first_rows, indices, side="right") - 1
        return shards, indices - self._first_rows[shards]

    def _table(self, name: str, shards: Array) -> Array:
        table = self._tables[name]
        for shard in set(shards[table[shards, 0] == 0].tolist()):
            column = self._column(name, shard)
            addresses = (array.ctypes.data for array in (column.lengths, column.starts, column.data))
            table[shard] = (*addresses, len(column.data))
        return table

    def _column(self, name: str, number: int) -> Column:
        if (name, number) not in self._columns:
            shard = self.manifest.shards[number]
            is_facts = name == ROW_FACTS
            column = Column(self.path / f"{shard.prefix}.{name}", self._dtypes[name], 1 if is_facts else shard.rows)
            if len(column.data) != (8 * shard.rows if is_facts else shard.files[f"{name}.bin"].size):
                raise damaged(f"{column.prefix}.bin", "this file has the wrong size")
            # If two threads race, both must use the mapping that stays alive.
            self._columns.setdefault((name, number), column)
        return self._columns[name, number]

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopen, (self.path, self.fingerprint)

    def __repr__(self) -> str:
        tokens = self.manifest.counts["tokens"]
        return f"Store({str(self.path)!r}, {len(self):,} {self.schema.kind} rows, {tokens:,} tokens)"


def _reopen(path: Path, fingerprint: str) -> Store:
    store = Store.open(path)
    if store.fingerprint != fingerprint:
        raise DataError("the store was replaced after it was pickled", "Open it again.", str(path))
    return store
