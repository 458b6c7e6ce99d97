"""The order in which a mix draws one source's rows, and how far it has got.

A course is an endless list of draws, pass after pass over the source. It is a few numbers and needs nothing of the mix
that began it, so another mix can go on with it.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from tokenway.core.ragged import Array
from tokenway.core.shuffle import shuffled


class Reshuffle(NamedTuple):
    """A loader's shuffle of a mix: among the `count` draws of each epoch, those of one pass change places."""

    seed: int
    count: int  # type: ignore[assignment]

    def apply(self, draws: Array, size: int) -> Array:
        epochs, turns = draws // self.count, draws // size
        starts = np.maximum(turns * size, epochs * self.count)
        stops = np.minimum((turns + 1) * size, (epochs + 1) * self.count)
        return starts + shuffled(draws - starts, stops - starts, self.seed, turns + epochs)


class Course(NamedTuple):
    """What is left of a source's draws.

    Attributes:
        seed: shuffles each pass; None leaves it in order.
        block: the source's part of `shuffle_block`, or 0.
        reached: the first draw after all that were delivered.
        owed: earlier draws that `group_by_length` had put off. They come first.
    """

    seed: int | None
    block: int = 0
    reshuffle: Reshuffle | None = None
    reached: int = 0
    owed: tuple[int, ...] = ()

    @property
    def delivered(self) -> int:
        return self.reached - len(self.owed)

    def passes(self, numbers: Array, size: int) -> tuple[Array, Array]:
        """For the next draws, by their `numbers` from here: the pass that each is in, and its position there."""
        draws = self._draws(numbers)
        return np.divmod(self.reshuffle.apply(draws, size) if self.reshuffle else draws, size)

    def after(self, count: int, put_off: Array) -> Course:
        """What is left once the next `count` draws have been delivered, but for those whose numbers are `put_off`."""
        owed = (*self._draws(put_off).tolist(), *self.owed[count:])
        return self._replace(reached=self.reached + max(count - len(self.owed), 0), owed=owed)

    def _draws(self, numbers: Array) -> Array:
        draws = numbers + self.delivered
        if self.owed and (is_owed := (numbers >= 0) & (numbers < len(self.owed))).any():
            draws[is_owed] = np.array(self.owed)[numbers[is_owed]]
        return np.maximum(draws, 0)  # Rows from before a remix can be asked for, though no order does.


class SourceState(NamedTuple):
    """A source as a saved state knows it: its fingerprint, those of its stores' starts, and its course."""

    fingerprint: str
    stores: tuple[str, ...]
    course: Course


class Remix(NamedTuple):
    """Where a mix took over a run from another.

    Attributes:
        epoch, position: where in this mix that was.
        consumed: the rows that had been delivered.
        courses: of this mix's sources, from there on.
        removed: the sources of earlier mixes that this one lacks, in case a later one has them again.
    """

    epoch: int
    position: int
    consumed: int
    courses: tuple[Course, ...]
    removed: tuple[SourceState, ...]


class Progress(NamedTuple):
    """What the state of a mix holds as `sources`: each as it is now, and the last remix, if there was one."""

    sources: tuple[SourceState, ...]
    remix: Remix | None = None


def rows_consumed(remix: Remix | None, epoch: int, position: int, epoch_rows: int) -> int:
    """The rows that a run has delivered at a position, where each epoch since any remix had `epoch_rows`."""
    here = epoch * epoch_rows + position
    return remix.consumed + here - (remix.epoch * epoch_rows + remix.position) if remix else here


class Arrangement(NamedTuple):
    """What an order changes in the rows themselves: see `View.arranged`. `seed` is None if it doesn't shuffle."""

    block: int
    seed: int | None
    remix: Remix | None = None
