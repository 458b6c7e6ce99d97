"""A store, as a view."""

from __future__ import annotations

import functools

import numpy as np

from tokenway.core.errors import DataError
from tokenway.core.ragged import Array, Ragged
from tokenway.rows.located import MappedRows
from tokenway.rows.pieces import Pieces
from tokenway.views.view import StoredRow, View

# A table of lengths is quicker than locating rows, but takes memory: so it is kept for those who ask for many at once.
_TABLE_ROWS_FOR_EACH = 512


class Stored(View):
    def __init__(self, rows: MappedRows) -> None:
        self._remake = functools.partial(Stored, rows)
        self._rows, self.schema, self.stores = rows, rows.schema, [rows]
        self.losses = getattr(rows, "losses", self.losses)

    def __len__(self) -> int:
        return len(self._rows)

    def pieces(self, indices: Array, epoch: int = 0) -> Pieces:
        located = self._rows.locate(indices)
        # What follows reads memory by these lengths.
        if misfit := self.schema.first_misfit({name: spans.lengths for name, spans in located.items()}):
            name, place = misfit
            cause = f"it has {located[name].lengths[place]} {name}, which don't fit the row"
            raise DataError(cause, "Correct the row.", f"row {indices[place]}")
        return Pieces(located)

    def count(self, indices: Array, epoch: int = 0, is_shifted: bool = False) -> Array:
        return self._rows.count_trained(indices)

    def sizes(self, indices: Array | None = None, epoch: int = 0) -> Array:
        names = [sequence.ids for sequence in self.schema.rules.sequences]
        if indices is None:
            return np.stack([self._rows.lengths(name) for name in names])
        if len(indices) * _TABLE_ROWS_FOR_EACH >= len(self):
            return self._sizes.take(indices, axis=1).astype(np.int64)
        located = self._rows.locate(indices)
        return np.stack([located[name].lengths for name in names])

    @functools.cached_property
    def _sizes(self) -> Array:
        return self.sizes()

    def records(self) -> Ragged | None:
        starts = self._rows.record_starts() if hasattr(self._rows, "record_starts") else None
        return None if starts is None else Ragged(np.cumsum(starts), np.arange(len(self) + 1))

    @functools.cached_property
    def tokens(self) -> int:
        return self._rows.tokens if hasattr(self._rows, "tokens") else super().tokens

    def stored_rows(self, indices: Array, epoch: int = 0) -> list[list[StoredRow]]:
        return [[StoredRow(self._rows, row)] for row in indices.tolist()]

    def _identity(self) -> list[object]:
        return ["store", self._rows.fingerprint]
