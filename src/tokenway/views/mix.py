"""Several sources, drawn from by weight."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from fractions import Fraction
from typing import Literal, NamedTuple

import numpy as np

from tokenway.core.errors import DataError, brief, check_choice, check_int, strict_options
from tokenway.core.ragged import Array
from tokenway.core.shuffle import seed_for, shuffled
from tokenway.rows.batch import Losses
from tokenway.rows.kinds import KindName
from tokenway.rows.reading.settle import Alignments
from tokenway.views.combined import Combined, checked_sources
from tokenway.views.epochs import SharedEpoch
from tokenway.views.inputs import RowsLike
from tokenway.views.plans.blocks import LEAST_STRIPES
from tokenway.views.plans.course import Arrangement, Course, Remix, Reshuffle
from tokenway.views.plans.interleave import MOST_POSITIONS, Schedule
from tokenway.views.shares import apportion, checked_weights
from tokenway.views.view import View

Weights = Sequence[float] | Array


@strict_options
def mix(
    sources: Sequence[RowsLike],
    weights: Weights | None = None,
    *,
    size: int | None = None,
    by: Literal["rows", "tokens"] = "rows",
    phases: Sequence[tuple[int, Weights]] | None = None,
    seed: int = 0,
    any_template: bool = False,
    kind: KindName | None = None,
    extras: Collection[str] = (),
    align: Alignments | None = None,
) -> Mix:
    """Mix sources by weight, so that every stretch of rows has them in the ratio of `weights`.

    Each source is gone through in a shuffled order, and then again in another; the next epoch goes on where this one
    stopped. So a small source repeats, and none repeats a row before it has given them all.

    Args:
        sources: stores, packs, windows or lists, of one kind and one tokenizer. Text and chats may be mixed.
        weights: by default the sources' sizes.
        size: the rows in an epoch. By default as many as the sources hold, or more if a weight would get none.
        by: what the weights count. For `tokens`, each source's rows are taken to have its mean length.
        phases: in place of `weights` and `size`, the rows and the weights of each part of an epoch, in order.
        any_template: mix stores whose chats were rendered by different templates.
        kind, extras, align: for sources that are lists, as in `collate`.
    """
    views = checked_sources(sources, any_template, kind, extras, align)
    check_choice("by", by, ("rows", "tokens"))
    for number, view in enumerate(views):
        if view.has_phases:
            raise DataError("its phases would be lost", "Give them to the outer mix.", f"source {number}")
    if phases is None:
        checked = [_checked_phase(size, weights, len(views))]
    elif weights is not None or size is not None:
        raise DataError("phases have their own weights and sizes", "Leave out weights and size, or phases.")
    else:
        checked = _checked_phases(phases, len(views))
    return Mix(views, checked, by, check_int("seed", seed))


class _Phase(NamedTuple):
    """None stands for the default, which follows from the sources."""

    size: int | None
    shares: list[Fraction] | None


def _checked_phase(size: int | None, weights: Weights | None, sources: int) -> _Phase:
    shares = None if weights is None else checked_weights("weights", weights)
    if shares and len(shares) != sources:
        raise DataError(f"there are {sources} sources and {len(shares)} weights", "Give one weight for each source.")
    return _Phase(None if size is None else check_int("size", size, 1, MOST_POSITIONS), shares)


def _checked_phases(phases: Sequence[tuple[int, Weights]], sources: int) -> list[_Phase]:
    is_list = isinstance(phases, list | tuple) and phases
    if not is_list or not all(isinstance(phase, list | tuple) and len(phase) == 2 for phase in phases):
        raise DataError(f"phases is {brief(phases)}", "Give a list of (rows, weights) pairs.")
    checked = []
    for number, (size, weights) in enumerate(phases):
        try:
            checked.append(_checked_phase(check_int("size", size, 1), weights, sources))
        except DataError as error:
            raise error.at(f"phase {number}") from None
    check_int("the sum of the phases' sizes", sum(size for size, _ in phases), 1, MOST_POSITIONS)
    return checked


def _counts(sources: Sequence[View], phase: _Phase, by: str) -> list[int]:
    """The rows that each source gives in a phase."""
    sizes, (total, shares) = [len(source) for source in sources], phase
    if shares is None:
        shares = checked_weights("weights", sizes)
    for number, (source, share) in enumerate(zip(sources, shares, strict=True)):
        if share and not (source.tokens if by == "tokens" else len(source)):
            raise DataError(f"it has no {by}", "Leave it out, or give it weight 0.", f"source {number}")
    if phase.shares and by == "tokens":
        rows = [share and share * len(source) / source.tokens for source, share in zip(sources, shares, strict=True)]
        shares = [Fraction(share, sum(rows)) for share in rows]
    if total is None:
        rarest = min(share for share in shares if share)
        total = max(sum(size for size, share in zip(sizes, shares, strict=True) if share), math.ceil(1 / rarest))
    return apportion(shares, check_int("size", total, 1, MOST_POSITIONS), "source", "Give a larger size or weight.")


class SourceUse(NamedTuple):
    """What a source holds, and what a run draws from it. `drawn_tokens` takes its rows to have their mean length."""

    rows: int
    tokens: int
    drawn_rows: int
    drawn_tokens: int
    epochs: float


class Mix(Combined):
    """Rows drawn from several sources.

    Attributes:
        counts: the rows that each source gives in an epoch.
        phase_counts: the same, for each phase.
    """

    def __init__(
        self, sources: list[View], phases: list[_Phase], by: str, seed: int, arrangement: Arrangement | None = None
    ) -> None:
        super().__init__(sources)
        self._settings, self._seed, self._arrangement = (phases, by, seed), seed, arrangement
        self._remake = functools.partial(Mix, sources, *self._settings, arrangement)
        self.form = self.form._replace(is_mixed=True, changes_by_epoch=True)
        self._epoch, self.has_phases = SharedEpoch(), len(phases) > 1
        self.phase_counts: list[list[int]] = []
        for number, phase in enumerate(phases):
            try:
                self.phase_counts.append(_counts(sources, phase, by))
            except DataError as error:
                raise error.at(f"phase {number}") if self.has_phases else error from None
        self.counts = [sum(counts) for counts in zip(*self.phase_counts, strict=True)]
        block, loader_seed, remix = arrangement or Arrangement(0, None)
        # A source gives a row from each quarter of its stripes at once, so that every step can be dealt by quarter.
        self._schedule = Schedule(self.phase_counts, LEAST_STRIPES if block else 1)
        self._remix, self._drawn_before = remix, [0] * len(sources)
        if remix:
            self._courses, self._drawn_before = remix.courses, self._drawn(remix.epoch, remix.position)
        else:
            self._courses = tuple(self.new_course(number, block, loader_seed) for number in range(len(sources)))
        if block:
            self._sources = [
                source.arranged(Arrangement(course.block, course.seed))
                for source, course in zip(sources, self._courses, strict=True)
            ]

    def __len__(self) -> int:
        return sum(self.counts)

    @property
    def sources(self) -> Sequence[View]:
        return self._sources

    @property
    def blocks(self) -> list[int]:
        """Each source's part of `shuffle_block`."""
        return [course.block for course in self._courses]

    def sources_of(self, indices: Array | Sequence[int]) -> Array:
        """The number of the source of each row, such as those of `batch.rows`; -1 for filler."""
        rows = np.asarray(indices, np.int64)
        numbers = np.empty_like(rows)
        for number, places, _ in self._schedule.draws(np.maximum(rows, 0)):
            numbers[places] = number
        return np.where(rows < 0, -1, numbers)

    def table(self, rows: int | None = None) -> list[SourceUse]:
        """For each source, the rows, tokens and epochs that a run of so many `rows` takes; by default, of one epoch.

        After a remix, `loader.rows.table()` counts from the run's start, and by default to the end of that epoch.
        """
        start = self._remix or Remix(0, 0, 0, (), ())
        more = check_int("rows", rows, start.consumed) - start.consumed if rows is not None else None
        epochs_more, position = (1, 0) if more is None else divmod(start.position + more, len(self))
        table = []
        for source, course in zip(self._sources, self.courses_at(start.epoch + epochs_more, position), strict=True):
            epochs = Fraction(course.delivered, max(len(source), 1))
            drawn_tokens = round(epochs * source.tokens)
            table.append(SourceUse(len(source), source.tokens, course.delivered, drawn_tokens, float(epochs)))
        return table

    @functools.cached_property
    def tokens(self) -> int:
        """In an epoch, if each source's rows have their mean length."""
        pairs = zip(self._sources, self.counts, strict=True)
        return sum(count * source.tokens // len(source) for source, count in pairs if count)

    def left_for_later_epochs(self) -> Losses:
        rows = tokens = 0
        for number, (source, count) in enumerate(zip(self._sources, self.counts, strict=True)):
            if count < len(source):
                drawn = self._rows(number, np.arange(count), np.zeros(count, np.int64))
                rows += len(source) - count
                tokens += source.tokens - int(source.sizes(drawn).sum())
        return Losses(rows, 0, tokens)

    def new_course(self, number: int, block: int, loader_seed: int | None) -> Course:
        """For a source that has given no row yet. It keeps its part of `block` for the whole run."""
        seed = seed_for("mix", self._seed, 2 * number + 1)
        if loader_seed is not None:
            seed ^= seed_for("mix", loader_seed, 2 * number)
        if not block:
            return Course(seed)
        # Half goes by the largest weight in any phase. Half goes evenly, since a remix may raise a small weight.
        by_weight = max(block * counts[number] // sum(counts) for counts in self.phase_counts)
        return Course(seed, max((by_weight + block // len(self.counts)) // 2, 1))

    def courses_at(
        self, epoch: int, position: int, put_off: Array | None = None, loader_seed: int | None = None
    ) -> list[Course]:
        """What is left of each source once a loader has reached a position, but for the earlier ones in `put_off`."""
        owed = [np.zeros(0, np.int64)] * len(self.counts)
        for number, _, draws in () if put_off is None else self._schedule.draws(put_off):
            owed[number] = np.append(owed[number], self._numbers(number, draws, epoch))
        courses = []
        for number, (course, drawn) in enumerate(zip(self._courses, self._drawn(epoch, position), strict=True)):
            if loader_seed is not None and not self._arrangement and self.counts[number]:
                course = course._replace(reshuffle=self._reshuffle(number, loader_seed))
            courses.append(course.after(drawn - self._drawn_before[number], owed[number]))
        return courses

    def shuffled(self, positions: Array, seed: int, epoch: int | Array, block: int = 0) -> Array:
        """Rows change places only within one pass over one source, so the weights still hold in every stretch."""
        if self._arrangement:  # Its courses are shuffled by the loader's seed already.
            return positions
        indices = np.empty_like(positions)
        for number, places, draws in self._schedule.draws(positions):
            first = epoch * self.counts[number]
            draws = self._reshuffle(number, seed).apply(first + draws, len(self._sources[number])) - first
            indices[places] = self._schedule.positions(number, draws)
        return indices

    def stripe_turns(self, positions: Array, epoch: int | Array) -> Array:
        turns = np.empty_like(positions)
        for number, places, passes, within in self._passes(positions, epoch):
            turns[places] = self._sources[number].stripe_turns(within, passes)
        return turns - turns % LEAST_STRIPES + positions % LEAST_STRIPES

    @functools.cached_property
    def stored_order(self) -> Array:
        """Of the first epoch: source by source, and pass by pass."""
        keys = np.empty((3, len(self)), np.int64)
        for number, places, passes, within in self._passes(np.arange(len(self)), 0):
            keys[0, places] = self._sources[number].stored_places(self._rows(number, within, passes))
            keys[1, places], keys[2, places] = passes, number
        return np.lexsort(keys)

    def regrouped(self) -> View:
        return self.map_sources(lambda source: source.regrouped())

    def arranged(self, arrangement: Arrangement) -> View:
        if not (arrangement.block or arrangement.remix):
            return self
        sources = [source.regrouped() if arrangement.block else source for source in self._sources]
        return Mix(sources, *self._settings, arrangement)

    def map_sources(self, change: Callable[[View], View]) -> View:
        sources = []
        for number, source in enumerate(self._sources):
            try:
                sources.append(source.map_sources(change))
            except DataError as error:
                raise error.at(f"source {number}") from None
        return Mix(sources, *self._settings)

    def _identity(self) -> list[object]:
        counts = self.phase_counts if self.has_phases else self.counts
        identity: list[object] = ["mix", [source.fingerprint for source in self._sources], counts, self._seed]
        return [*identity, self._arrangement] if self._arrangement else identity

    def _reshuffle(self, number: int, loader_seed: int) -> Reshuffle:
        return Reshuffle(seed_for("mix", loader_seed, 2 * number), self.counts[number])

    def _drawn(self, epoch: int, position: int) -> list[int]:
        pairs = zip(self.counts, self._schedule.counts_before(position), strict=True)
        return [epoch * count + before for count, before in pairs]

    def _numbers(self, number: int, draws: Array, epoch: int | Array) -> Array:
        """A source's `draws` of an epoch, counted from where its course begins."""
        return draws + (epoch * self.counts[number] - self._drawn_before[number])

    def _passes(self, indices: Array, epoch: int | Array) -> Iterator[tuple[int, Array, Array, Array]]:
        """Groups of rows: their source's number, their places in `indices`, their passes, and their positions there."""
        for number, places, draws in self._schedule.draws(indices):
            numbers = self._numbers(number, draws, epoch[places] if isinstance(epoch, np.ndarray) else epoch)
            yield number, places, *self._courses[number].passes(numbers, len(self._sources[number]))

    def _rows(self, number: int, positions: Array, passes: Array) -> Array:
        source, course = self._sources[number], self._courses[number]
        if course.seed is None:
            return positions
        if course.block:
            return source.shuffled(positions, course.seed, passes, course.block)
        return shuffled(positions, len(source), course.seed, passes)

    def _draw(self, indices: Array, epoch: int) -> Iterator[tuple[View, Array, Array, int]]:
        for number, places, passes, positions in self._passes(indices, epoch):
            source, rows = self._sources[number], self._rows(number, positions, passes)
            for turn in np.unique(passes).tolist() if source.form.changes_by_epoch else [0]:
                chosen = passes == turn if source.form.changes_by_epoch else slice(None)
                yield source, places[chosen], rows[chosen], turn
        if not len(indices):
            yield self._sources[0], indices, indices, 0
