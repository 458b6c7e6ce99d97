"""How a collection of rows tells the collator where its tokens lie, without copying them."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol, runtime_checkable

import numpy as np

from tokenway.core.batch import IGNORE
from tokenway.core.ragged import Array, Ragged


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

    def __getitem__(self, rows: slice) -> Spans:
        return Spans(self.addresses[rows], self.lengths[rows], self.dtype, self.owner)


@runtime_checkable
class MappedRows(Protocol):
    """Rows that the loader can gather straight from memory."""

    @property
    def pad_id(self) -> int | None: ...

    @property
    def fingerprint(self) -> str:
        """Changes whenever the rows' contents or order change."""

    def __len__(self) -> int: ...

    def locate(self, indices: Array) -> dict[str, Spans]:
        """Every field of the rows at the int64 `indices`."""

    def count_trained(self, indices: Array) -> Array:
        """For each row, the tokens that the loss covers, found without reading the tokens."""


def count_trained(fields: Mapping[str, Ragged]) -> Array:
    """For each row, the tokens that the loss covers. A row's first token is never predicted, so never counts."""
    if "labels" not in fields:
        return np.maximum(fields["input_ids"].lengths - 1, 0)
    offsets = fields["labels"].offsets
    before = np.concatenate([[0], np.cumsum(fields["labels"].values != IGNORE)])
    return before[offsets[1:]] - before[np.minimum(offsets[:-1] + 1, offsets[1:])]
