"""Several sources, one after another."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterator, Sequence

import numpy as np

from tokenway.core.errors import DataError, strict_options
from tokenway.core.ragged import Array, Ragged
from tokenway.rows.kinds import KindName
from tokenway.rows.reading.settle import Alignments
from tokenway.views.combined import Combined, checked_sources
from tokenway.views.epochs import SharedEpoch
from tokenway.views.inputs import RowsLike
from tokenway.views.view import View, order_of


@strict_options
def concat(
    sources: Sequence[RowsLike],
    *,
    any_template: bool = False,
    kind: KindName | None = None,
    extras: Collection[str] = (),
    align: Alignments | None = None,
) -> Concat:
    """Join sources end to end: every row of the first, then every row of the second, and so on. Nothing is copied.

    Args:
        sources: stores, packs, windows or lists, of one kind and one tokenizer. Text and chats may be joined.
        any_template: join stores whose chats were rendered by different templates.
        kind, extras, align: for sources that are lists, as in `collate`.
    """
    views = checked_sources(sources, any_template, kind, extras, align)
    for number, view in enumerate(views):
        if view.form.is_mixed:
            cause = "it is a mix, whose weights would not hold among other rows"
            raise DataError(cause, "Join the rows before mixing them, or give the mix phases.", f"source {number}")
    return Concat(views)


class Concat(Combined):
    """The rows of several sources, in order.

    Attributes:
        offsets: source `i` has the rows from `offsets[i]` to `offsets[i + 1]`.
    """

    def __init__(self, sources: list[View]) -> None:
        super().__init__(sources)
        self._remake = functools.partial(Concat, sources)
        self.offsets = np.cumsum([0, *map(len, sources)])
        self._epoch = SharedEpoch() if self.form.changes_by_epoch else None

    def __len__(self) -> int:
        return int(self.offsets[-1])

    def sources_of(self, indices: Array | Sequence[int]) -> Array:
        """The number of the source of each row, such as those of `batch.rows`; -1 for filler."""
        return np.searchsorted(self.offsets, indices, side="right") - 1

    def records(self) -> Ragged | None:
        known = [source.records() for source in self._sources]
        if all(records is None for records in known):
            return None
        parts, first = [], 0
        for source, records in zip(self._sources, known, strict=True):
            if records is None:
                records = Ragged(np.arange(len(source)), np.arange(len(source) + 1))
            parts.append(Ragged(records.values + first, records.offsets))
            first += int(records.values.max(initial=0)) + 1
        return Ragged.concatenate(parts)

    @functools.cached_property
    def tokens(self) -> int:
        return sum(source.tokens for source in self._sources)

    @functools.cached_property
    def stored_order(self) -> Array | None:
        if all(source.stored_order is None for source in self._sources):
            return None
        places = [source.stored_places(np.arange(len(source))) for source in self._sources]
        return order_of(np.concatenate(places) + np.repeat(self.offsets[:-1], np.diff(self.offsets)))

    def regrouped(self) -> View:
        sources = [source.regrouped() for source in self._sources]
        return self if sources == self._sources else Concat(sources)

    def _identity(self) -> list[object]:
        return ["concat", [source.fingerprint for source in self._sources]]

    def _draw(self, indices: Array, epoch: int) -> Iterator[tuple[View, Array, Array, int]]:
        numbers = self.sources_of(indices)
        for number in np.flatnonzero(np.bincount(numbers)).tolist() or [0]:
            places = np.flatnonzero(numbers == number)
            yield self._sources[number], places, indices[places] - self.offsets[number], epoch
