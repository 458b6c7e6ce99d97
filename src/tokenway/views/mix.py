"""Several sources, drawn from by weight."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from fractions import Fraction

import numpy as np

from tokenway.core.errors import DataError, check_int, strict_options
from tokenway.core.ragged import Array
from tokenway.core.shuffle import seed_for, shuffled
from tokenway.rows.kinds import KindName
from tokenway.rows.reading.settle import Alignments
from tokenway.views.combined import Combined, checked_sources
from tokenway.views.epochs import SharedEpoch
from tokenway.views.inputs import RowsLike
from tokenway.views.interleave import MOST_POSITIONS, Interleaving
from tokenway.views.shares import apportion, checked_weights
from tokenway.views.view import View


@strict_options
def mix(
    sources: Sequence[RowsLike],
    weights: Sequence[float] | Array | None = None,
    *,
    size: int | None = None,
    seed: int = 0,
    any_template: bool = False,
    kind: KindName | None = None,
    extras: Collection[str] = (),
    align: Alignments | None = None,
) -> Mix:
    """Rows drawn from `sources` so that every stretch has them in the ratio of `weights`, which count rows.

    Each source is gone through in a shuffled order, and then again in another; the next epoch goes on where this one
    stopped. So a small source repeats, and none repeats a row before it has given them all.

    Args:
        sources: stores, packs, windows or lists, of one kind and one tokenizer. Text and chats may be mixed.
        weights: by default the sources' sizes.
        size: the rows in an epoch. By default as many as the sources hold, or more if a weight would get none.
        any_template: mix stores whose chats were rendered by different templates.
        kind, extras, align: for sources that are lists, as in `collate`.
    """
    views = checked_sources(sources, any_template, kind, extras, align)
    shares = None if weights is None else checked_weights("weights", weights)
    if shares and len(shares) != len(views):
        raise DataError(f"there are {len(views)} sources and {len(shares)} weights", "Give one weight for each source.")
    size = None if size is None else check_int("size", size, 1, MOST_POSITIONS)
    return Mix(views, shares, size, check_int("seed", seed))


def _counts(sizes: list[int], shares: list[Fraction] | None, total: int | None) -> list[int]:
    shares = shares or checked_weights("weights", sizes)
    if total is None:
        rarest = min(share for share in shares if share)
        total = max(sum(size for size, share in zip(sizes, shares, strict=True) if share), math.ceil(1 / rarest))
    return apportion(shares, check_int("size", total, 1, MOST_POSITIONS), "source", "Give a larger size or weight.")


class Mix(Combined):
    """Rows drawn from several sources.

    Attributes:
        counts: the rows that each source gives in an epoch.
    """

    def __init__(self, sources: list[View], shares: list[Fraction] | None, size: int | None, seed: int) -> None:
        self._settings = (shares, size, seed)
        self._remake = functools.partial(Mix, sources, *self._settings)
        counts = _counts([len(source) for source in sources], shares, size)
        self.counts, self._seed = counts, seed
        for number, source in enumerate(sources):
            if counts[number] and not len(source):
                raise DataError("it has no rows", "Leave it out, or give it weight 0.", f"source {number}")
        super().__init__(sources)
        self.form = self.form._replace(is_mixed=True, changes_by_epoch=True)
        self._interleaving, self._epoch = Interleaving(counts), SharedEpoch()

    def __len__(self) -> int:
        return sum(self.counts)

    def sources_of(self, indices: Array | Sequence[int]) -> Array:
        """The number of the source of each row, such as those of `batch.rows`; -1 for filler."""
        rows = np.asarray(indices, np.int64)
        numbers = np.empty_like(rows)
        for number, places, _ in self._interleaving.draws(np.maximum(rows, 0)):
            numbers[places] = number
        return np.where(rows < 0, -1, numbers)

    def shuffled(self, positions: Array, seed: int, epoch: int) -> Array:
        """Rows change places only within one pass over one source, so the weights still hold in every stretch."""
        indices = np.empty_like(positions)
        for number, places, draws in self._interleaving.draws(positions):
            size, count = len(self._sources[number]), self.counts[number]
            turns = (epoch * count + draws) // size
            starts = np.maximum(turns * size - epoch * count, 0)
            stops = np.minimum((turns + 1) * size - epoch * count, count)
            draws = starts + shuffled(draws - starts, stops - starts, seed_for("mix", seed, 2 * number), turns + epoch)
            indices[places] = self._interleaving.positions(number, draws)
        return indices

    def map_sources(self, change: Callable[[View], View]) -> View:
        sources = []
        for number, source in enumerate(self._sources):
            try:
                sources.append(source.map_sources(change))
            except DataError as error:
                raise error.at(f"source {number}") from None
        return Mix(sources, *self._settings)

    def _identity(self) -> list[object]:
        return ["mix", [source.fingerprint for source in self._sources], self.counts, self._seed]

    def _draw(self, indices: Array, epoch: int) -> Iterator[tuple[View, Array, Array, int]]:
        for number, places, draws in self._interleaving.draws(indices):
            source = self._sources[number]
            turns, positions = np.divmod(epoch * self.counts[number] + draws, len(source))
            rows = shuffled(positions, len(source), seed_for("mix", self._seed, 2 * number + 1), turns)
            for turn in np.unique(turns).tolist() if source.form.changes_by_epoch else [0]:
                chosen = turns == turn if source.form.changes_by_epoch else slice(None)
                yield source, places[chosen], rows[chosen], turn
        if not len(indices):
            yield self._sources[0], indices, indices, 0
