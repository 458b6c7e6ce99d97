"""How a collection of rows tells the collator where its tokens lie, without copying them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import numpy as np

from tokenway.core.ragged import Array, Ragged
from tokenway.core.schema import Schema


@dataclass(frozen=True, slots=True)
class Spans:
    """One field of some rows, as runs of memory.

    Attributes:
        addresses: int64 `[n]`, where each row starts.
        lengths: int64 `[n]`, in elements.
        dtype: of the elements.
        owner: whatever keeps that memory alive.
    """

    addresses: Array
    lengths: Array
    dtype: np.dtype
    owner: object

    @classmethod
    def of(cls, rows: Ragged, indices: Array) -> Spans:
        values, starts = np.ascontiguousarray(rows.values), rows.offsets[indices]
        return cls(
            values.ctypes.data + starts * values.itemsize, rows.offsets[indices + 1] - starts, values.dtype, values
        )

    def read(self) -> Ragged:
        """A copy of the rows."""
        from tokenway.core.copy import copy_runs

        rows = Ragged.from_lengths(np.empty(int(self.lengths.sum()), self.dtype), self.lengths)
        copy_runs(self.addresses, self.lengths * self.dtype.itemsize, rows.values.view(np.uint8))
        return rows

    def __getitem__(self, rows: slice) -> Spans:
        return Spans(self.addresses[rows], self.lengths[rows], self.dtype, self.owner)


@runtime_checkable
class MappedRows(Protocol):
    """Rows that the loader can gather straight from memory."""

    @property
    def schema(self) -> Schema: ...

    @property
    def fingerprint(self) -> str:
        """Changes whenever the rows' contents or order change."""

    def __len__(self) -> int: ...

    def lengths(self, field: str) -> Array:
        """int32 or int64 `[rows]`, the number of values that each row has in a field, found without reading them."""

    def locate(self, indices: Array) -> dict[str, Spans]:
        """Every field of the rows at the int64 `indices`."""

    def count_trained(self, indices: Array) -> Array:
        """For each row, the tokens that the loss covers, found without reading the tokens."""
