"""Rows of different lengths in one array."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeVar, cast

import numpy as np
from numpy.typing import DTypeLike, NDArray

from tokenway.core.errors import DataError, brief, import_extra

Array = NDArray[Any]
T = TypeVar("T")

_LONG_ROW = 700  # From here on, copying each row whole is quicker than placing each value.


class Ragged:
    """Row `i` is `values[offsets[i]:offsets[i + 1]]`. `offsets` is int64, from 0 to `len(values)`."""

    __slots__ = ("offsets", "values")

    def __init__(self, values: Array, offsets: Array) -> None:
        self.values, self.offsets = values, offsets

    @classmethod
    def from_lengths(cls, values: Array, lengths: Array | Sequence[int]) -> Ragged:
        offsets = np.zeros(len(lengths) + 1, np.int64)
        np.add.accumulate(lengths, 0, np.int64, offsets[1:])  # On a few rows, `cumsum` takes three times as long.
        return cls(values, offsets)

    @classmethod
    def from_rows(cls, rows: Sequence[Array | Sequence[float]], dtype: DTypeLike) -> Ragged:
        """From lists or 1-D arrays whose values are known to fit `dtype`."""
        lengths = [len(row) for row in rows]
        if lengths and isinstance(rows[0], np.ndarray):
            return cls.from_lengths(np.concatenate(rows, dtype=dtype, casting="unsafe"), lengths)
        return cls.from_lengths(np.fromiter(itertools.chain.from_iterable(rows), dtype, sum(lengths)), lengths)

    @classmethod
    def from_ids(cls, rows: object, name: str) -> Ragged:
        """From a caller's rows of whole numbers (lists, arrays or tensors), checked, as int64."""
        if isinstance(rows, Ragged):
            return cls(rows.values.astype(np.int64), rows.offsets)
        rows = from_dlpack(rows)
        if getattr(rows, "ndim", 0) == 2:
            grid = on_host(rows)
            values = _whole_numbers(grid.reshape(-1), name, 0).astype(np.int64)
            return cls(values, np.arange(len(grid) + 1) * grid.shape[1])
        if not isinstance(rows, Iterable):
            raise DataError(f"{name} is {brief(rows)}", "Give a sequence of whole numbers for each row.")
        arrays = [_whole_numbers(row, name, index) for index, row in enumerate(rows)]
        return cls.from_rows(arrays, np.int64)

    @classmethod
    def concatenate(cls, parts: Sequence[Ragged]) -> Ragged:
        values = np.concatenate([part.values for part in parts])
        return cls.from_lengths(values, np.concatenate([part.lengths for part in parts]))

    @property
    def lengths(self) -> Array:
        return self.offsets[1:] - self.offsets[:-1]

    @property
    def columns(self) -> Array:
        """Each value's position in its row."""
        return np.arange(len(self.values)) - np.repeat(self.offsets[:-1], self.lengths)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, index: int) -> Array:
        row = range(len(self))[index]
        return self.values[self.offsets[row] : self.offsets[row + 1]]

    def __iter__(self) -> Iterator[Array]:
        return (self.values[start:end] for start, end in itertools.pairwise(self.offsets.tolist()))

    def __repr__(self) -> str:
        return f"Ragged({len(self)} rows, {len(self.values)} {self.values.dtype} values)"

    def tolist(self) -> list[list[int]]:
        return [row.tolist() for row in self]

    def rows_of(self, positions: Array | np.integer | int) -> Array:
        """The row in which each position of `values` lies."""
        return np.asarray(np.searchsorted(self.offsets, positions, side="right") - 1)

    def has_lengths_of(self, other: Ragged) -> bool:
        return self.offsets.tobytes() == other.offsets.tobytes()  # On a few rows, the quickest way by far.

    def sums(self) -> Array:
        """Each row's total, of whole numbers or flags."""
        totals = np.zeros(len(self.values) + 1, np.int64)
        np.add.accumulate(self.values, 0, np.int64, totals[1:])
        edges = totals[self.offsets]
        return edges[1:] - edges[:-1]

    def maxima(self) -> Array:
        """Each row's largest value, or 0 if that is larger."""
        most = np.zeros(len(self), self.values.dtype)
        np.maximum.at(most, np.repeat(np.arange(len(self)), self.lengths), self.values)
        return most

    def take(self, indices: Array) -> Ragged:
        """A copy of these rows, in this order."""
        lengths = self.lengths[indices]
        shifts = np.repeat(self.offsets[indices] - (np.cumsum(lengths) - lengths), lengths)
        return Ragged.from_lengths(self.values[shifts + np.arange(len(shifts))], lengths)

    def select(self, mask: Array) -> Ragged:
        """The same rows, with only the values that `mask` marks."""
        return Ragged(self.values[mask], np.concatenate([[0], np.cumsum(mask)])[self.offsets])

    def replace(self, indices: Array, rows: Ragged) -> Ragged:
        """A copy in which `rows` stand at the ascending `indices`."""
        pieces, done = [], 0
        for index, row in zip(indices.tolist(), rows, strict=True):
            pieces += [self.values[done : self.offsets[index]], row]
            done = self.offsets[index + 1]
        lengths = self.lengths
        lengths[indices] = rows.lengths
        return Ragged.from_lengths(np.concatenate([*pieces, self.values[done:]]), lengths)

    def wrap(self, prefix: Sequence[int], suffix: Sequence[int]) -> Ragged:
        """Every row with `prefix` before it and `suffix` after it."""
        if not prefix and not suffix:
            return self
        added = np.array([*prefix, *suffix], self.values.dtype)
        if len(self.values) > _LONG_ROW * len(self):
            before, after = np.split(added, [len(prefix)])
            values = np.concatenate([part for row in self for part in (before, row, after)])
        else:
            places = np.column_stack([self.offsets[:-1]] * len(prefix) + [self.offsets[1:]] * len(suffix))
            values = np.insert(self.values, places.ravel(), np.tile(added, len(self)))
        return Ragged(values, self.offsets + np.arange(len(self.offsets)) * len(added))


def on_host(value: object) -> Array:
    """A list, an array or a tensor on any device, as an array. NumPy has no bfloat16, so that becomes float32."""
    if type(value) is np.ndarray:
        return value
    value = from_dlpack(value)
    if hasattr(value, "detach"):
        tensor = value.detach().cpu()
        return (tensor.float() if tensor.is_floating_point() and tensor.itemsize < 4 else tensor).numpy()
    try:
        return np.asarray(value)
    except ValueError:
        raise DataError(f"{brief(value)} has rows of different lengths", "Pad them to one length.") from None


def from_dlpack(value: T) -> T:
    """What offers only DLPack as an array or, if NumPy can't hold it, as a tensor; all else as it is."""
    if not hasattr(value, "__dlpack__") or hasattr(value, "__array__"):
        return value
    try:
        return cast(T, np.from_dlpack(value))
    except (BufferError, RuntimeError):
        return import_extra("torch", "torch", "An array in bfloat16 or on a device").from_dlpack(value)


def _whole_numbers(row: object, name: str, index: int) -> Array:
    try:
        array = on_host(row)
        if array.ndim == 1 and (array.dtype.kind in "iu" or not array.size):
            return array
    except DataError:
        pass
    raise DataError(f"{name} is {brief(row)}", "Give one flat sequence of whole numbers per row.", f"row {index}")
