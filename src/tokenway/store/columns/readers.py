"""One field of all of a store's rows."""

from __future__ import annotations

import bisect
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

import numpy as np
from numpy.typing import DTypeLike

from tokenway.core.ragged import Array, Ragged
from tokenway.rows.located import DeferredSpans, Spans
from tokenway.store.columns.column import Column
from tokenway.store.columns.layout import DATA, DATA_SIZE, FIRST_ROW, LENGTHS, STARTS, VALUE_SIZE
from tokenway.store.columns.mapping import DiskWatch, announce, announce_array
from tokenway.store.damage import damaged


class Reader(Protocol):
    dtype: np.dtype

    def __len__(self) -> int: ...

    def row(self, index: int) -> Array: ...

    def lengths(self) -> Array: ...

    def locate(self, indices: Array) -> Spans:
        """Rows in any order."""

    def read(self, start: int, stop: int) -> Ragged:
        """Consecutive rows, at least one. The values may be the file's own, and read-only."""

    def columns(self) -> Iterator[Column]: ...


class Sharded:
    """Columns end to end. Each is opened when it is first read."""

    def __init__(self, rows: Sequence[int], open_column: Callable[[int], Column], dtype: DTypeLike) -> None:
        self.dtype, self._open_column = np.dtype(dtype), open_column
        self.first_rows = [0, *itertools.accumulate(rows)]
        self._columns: dict[int, Column] = {}
        self._is_stored_as_read = True
        self._table = np.zeros((len(rows) + 1, 6), np.int64)  # A line for each shard, and a last one for the end.
        self._table[:, FIRST_ROW] = self.first_rows
        # Apart, since a rank looks up the lengths of far more rows than it reads.
        self._disk, self._index_disk = DiskWatch(), DiskWatch()

    @classmethod
    def of(cls, columns: Sequence[Column]) -> Sharded:
        dtype = np.result_type(*(np.int64 if column.dtype == np.uint64 else column.dtype for column in columns))
        is_shifted = any(column.shift for column in columns)
        if is_shifted:  # A stored 0 stands for -1.
            dtype = np.promote_types(dtype, np.int8)
        sharded = cls([*map(len, columns)], columns.__getitem__, dtype)
        sharded._is_stored_as_read = not is_shifted and all(column.dtype == sharded.dtype for column in columns)
        return sharded

    def __len__(self) -> int:
        return self.first_rows[-1]

    def find(self, index: int) -> tuple[int, int]:
        """A row's shard, and its number there."""
        shard = bisect.bisect_right(self.first_rows, index) - 1
        return shard, index - self.first_rows[shard]

    def find_all(self, indices: Array) -> tuple[Array, Array]:
        if len(indices) and not 0 <= indices.min() <= indices.max() < len(self):
            raise IndexError(f"some rows are outside the store's {len(self)} rows")
        shards = np.searchsorted(self._table[:, FIRST_ROW], indices, side="right") - 1
        return shards, indices - self._table[shards, FIRST_ROW]

    def column(self, shard: int) -> Column:
        if shard not in self._columns:
            # If two threads race, both must use the mapping that stays alive.
            self._columns.setdefault(shard, self._open_column(shard))
        return self._columns[shard]

    def columns(self) -> Iterator[Column]:
        return map(self.column, range(len(self.first_rows) - 1))

    def row(self, index: int) -> Array:
        shard, row = self.find(index)
        column = self.column(shard)
        return column.decoded(column[row], self.dtype)

    def lengths(self) -> Array:
        for column in self.columns():
            if not column.is_checked:
                announce_array(column.lengths)
                announce_array(column.starts)
        for column in self.columns():
            column.check()
        return np.concatenate([column.lengths for column in self.columns()])

    def read(self, start: int, stop: int) -> Ragged:
        parts = []
        while start < stop:
            shard, row = self.find(start)
            column = self.column(shard)
            stored = column.read(row, min(row + stop - start, len(column)))
            parts.append(Ragged(column.decoded(stored.values, self.dtype), stored.offsets))
            start += len(stored)
        return parts[0] if len(parts) == 1 else Ragged.concatenate(parts)

    def locate(self, indices: Array) -> Spans:
        from tokenway.store.columns.kernels import locate_rows  # Only batching pays for importing Numba.

        spans = Spans(np.empty(len(indices), np.int64), np.empty(len(indices), np.int64), self.dtype, self)
        is_cold = self._disk.is_cold(len(indices))
        if (
            self._index_disk.is_cold(len(indices))
            or locate_rows(self._table, indices, spans.addresses, spans.lengths) >= 0
        ):
            shards, rows = self.find_all(indices)
            for shard in set(shards[self._table[shards, LENGTHS] == 0].tolist()):
                self._enter(shard)
                is_cold = True
            announce(self._table[shards, LENGTHS] + 4 * rows, 4)
            announce(self._table[shards, STARTS] + 8 * rows, 8)
            if (bad := locate_rows(self._table, indices, spans.addresses, spans.lengths)) >= 0:
                raise damaged(self.column(shards[bad]).index_file, f"row {rows[bad]} lies outside the data")
            self._index_disk.note_announced(len(indices))
        if not self._is_stored_as_read:
            return self._decoded(spans, indices, is_cold)
        return DeferredSpans(spans, self._disk.announced) if is_cold else spans

    def _enter(self, shard: int) -> None:
        column, line = self.column(shard), self._table[shard]
        line[STARTS], line[DATA] = column.starts.ctypes.data, column.data[:].ctypes.data
        line[DATA_SIZE], line[VALUE_SIZE] = len(column.data), column.dtype.itemsize
        line[LENGTHS] = column.lengths.ctypes.data  # Last: a kernel in another thread takes it to mean ready.

    def _decoded(self, stored: Spans, indices: Array, is_cold: bool) -> Spans:
        """A copy, for shards whose values are shifted or differ in dtype."""
        shards, _ = self.find_all(indices)
        addresses, copies = np.empty_like(stored.addresses), []
        for shard in set(shards.tolist()):
            column, is_here = self.column(shard), shards == shard
            spans = Spans(stored.addresses[is_here], stored.lengths[is_here], column.dtype, self)
            rows = (self._disk.announced(spans) if is_cold else spans).read()
            copies.append(Spans.of(Ragged(column.decoded(rows.values, self.dtype), rows.offsets)))
            addresses[is_here] = copies[-1].addresses
        return Spans(addresses, stored.lengths, self.dtype, copies)


class Joined:
    """Each row is made of that row of every part, with the part's own token before it."""

    def __init__(self, parts: Sequence[Sharded], tokens: Sequence[int]) -> None:
        self.parts, self.dtype = parts, np.result_type(*(part.dtype for part in parts))
        self._tokens = np.array(tokens[: len(parts)], self.dtype)

    def __len__(self) -> int:
        return len(self.parts[0])

    def columns(self) -> Iterator[Column]:
        return (column for part in self.parts for column in part.columns())

    def row(self, index: int) -> Array:
        pairs = ((self._tokens[number : number + 1], part.row(index)) for number, part in enumerate(self.parts))
        return np.concatenate([*itertools.chain.from_iterable(pairs)])

    def lengths(self) -> Array:
        return np.sum([part.lengths() for part in self.parts], axis=0) + len(self.parts)

    def read(self, start: int, stop: int) -> Ragged:
        return self._copy(np.arange(start, stop))

    def locate(self, indices: Array) -> Spans:
        return Spans.of(self._copy(indices))

    def _copy(self, indices: Array) -> Ragged:
        located = [part.locate(indices).astype(self.dtype) for part in self.parts]
        addresses, lengths = np.ones((2, len(indices), 2 * len(located)), np.int64)
        for number, spans in enumerate(located):
            addresses[:, 2 * number] = self._tokens[number:].ctypes.data
            addresses[:, 2 * number + 1], lengths[:, 2 * number + 1] = spans.addresses, spans.lengths
        runs = Spans(addresses.ravel(), lengths.ravel(), self.dtype, located).read()
        return Ragged(runs.values, runs.offsets[:: 2 * len(located)])


def stretches(lengths: Array, values_at_once: int) -> Iterator[tuple[int, int]]:
    """The start and stop of runs of rows with about this many values: at least one row, however long."""
    for first in range(0, len(lengths), values_at_once):
        ends = np.cumsum(lengths[first : first + values_at_once], dtype=np.int64)
        stops = np.searchsorted(ends, np.arange(values_at_once, ends[-1], values_at_once), side="right")
        yield from itertools.pairwise((first + np.unique([0, *stops, len(ends)])).tolist())


def places_of_each(shards: Array) -> Iterator[tuple[int, Array]]:
    """Each of these shards once, in order, with the places at which it stands."""
    order = np.argsort(shards, kind="stable")
    numbers, firsts = np.unique(shards[order], return_index=True)
    return zip(numbers.tolist(), np.split(order, firsts)[1:], strict=True)
