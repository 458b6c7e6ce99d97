"""One field of all of a remote store's rows."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

import numpy as np
from numpy.typing import DTypeLike

from tokenway.core.ragged import Array, Ragged
from tokenway.rows.located import DeferredSpans, Spans
from tokenway.store.columns.column import Column
from tokenway.store.columns.readers import Sharded, places_of_each
from tokenway.store.remote.downloads import RemoteFile

_SHARD_BYTES = 1 << 44  # Until a run is fetched, its address is its shard's number times this, plus its start.
_SHARDS_AT_ONCE = 256
_MOST_ROWS_HELD = 1 << 25  # Of the indexes in a process's own memory, at 12 bytes each.


class RemoteSharded(Sharded):
    """Rows are copied out of the cache, so nothing that a caller holds keeps room in it.

    Args:
        open_columns: from shards' numbers to their checked columns, whose indexes it fetches side by side.
        file: from a shard's number to its data.
    """

    def __init__(
        self,
        rows: Sequence[int],
        open_columns: Callable[[Sequence[int]], Sequence[Column]],
        file: Callable[[int], RemoteFile],
        dtype: DTypeLike,
    ) -> None:
        super().__init__(rows, lambda shard: open_columns([shard])[0], dtype)
        self._open_columns, self._file = open_columns, file
        self._rows_held = 0

    def column(self, shard: int) -> Column:
        return self._opened([shard])[0]

    def columns(self) -> Iterator[Column]:
        shards = range(len(self.first_rows) - 1)
        for first in shards[::_SHARDS_AT_ONCE]:
            yield from self._opened(shards[first : first + _SHARDS_AT_ONCE])

    def lengths(self) -> Array:
        return np.concatenate([column.lengths for column in self.columns()])

    def locate(self, indices: Array) -> Spans:
        shards, rows = self.find_all(indices)
        places = Spans(shards * _SHARD_BYTES, np.empty(len(rows), np.int64), self.dtype, None)
        by_shard = dict(places_of_each(shards))
        for column, here in zip(self._opened(list(by_shard)), by_shard.values(), strict=True):
            places.addresses[here] += column.starts[rows[here]]
            places.lengths[here] = column.lengths[rows[here]]
        return DeferredSpans(places, self._fetch)

    def _fetch(self, places: Spans) -> Spans:
        shards, starts = np.divmod(places.addresses, _SHARD_BYTES)
        shards, numbers = np.unique(shards, return_inverse=True)
        files, sizes = [self._file(shard) for shard in shards.tolist()], places.lengths * self.dtype.itemsize
        values = self._file(0).downloads.read(files, numbers, starts, sizes).view(self.dtype)
        return Spans.of(Ragged.from_lengths(values, places.lengths))

    def _opened(self, shards: Sequence[int]) -> list[Column]:
        held = self._columns
        if missing := [shard for shard in shards if shard not in held]:
            opened = self._open_columns(missing)
            held.update(zip(missing, opened, strict=True))
            self._rows_held += sum(map(len, opened))
            if self._rows_held > _MOST_ROWS_HELD:
                self._columns, self._rows_held = {}, 0
        return [held[shard] for shard in shards]
