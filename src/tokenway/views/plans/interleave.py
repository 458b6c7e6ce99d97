"""Several streams merged evenly, with random access in both directions and no table."""

from __future__ import annotations

import heapq
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tokenway.core.ragged import Array

MOST_POSITIONS = 3_000_000_000  # So that a product of two counts fits int64.


class _Branch(NamedTuple):
    """One side of a fork: it has `(i * share + phase) // total` of the fork's first `i` positions."""

    node: int
    share: int
    phase: int
    total: int


class Interleaving:
    """Stream `s` has `counts[s]` of the positions, and in any prefix it is within two of its share.

    The streams are the leaves of a Huffman tree. Each fork deals its positions to its two sides as a line is drawn on
    a grid, so its error is at most a half, and shrinks with each fork below it.
    """

    def __init__(self, counts: Sequence[int]) -> None:
        self._forks: dict[int, tuple[_Branch, _Branch]] = {}
        self._parents: dict[int, tuple[int, _Branch]] = {}
        heap = sorted((count, stream) for stream, count in enumerate(counts) if count)
        while len(heap) > 1:
            (first, left), (second, right) = heapq.heappop(heap), heapq.heappop(heap)
            fork, total = len(counts) + len(self._forks), first + second
            branches = _Branch(left, first, total // 2, total), _Branch(right, second, total - 1 - total // 2, total)
            self._forks[fork] = branches
            self._parents |= {branch.node: (fork, branch) for branch in branches}
            heapq.heappush(heap, (total, fork))
        self._root, self._streams = heap[0][1], len(counts)

    def counts_before(self, position: int) -> list[int]:
        """How many of the positions before this one each stream has."""
        counts = {self._root: position}
        for fork, branches in reversed(self._forks.items()):
            counts |= {side.node: (counts[fork] * side.share + side.phase) // side.total for side in branches}
        return [counts.get(stream, 0) for stream in range(self._streams)]

    def draws(self, positions: Array) -> Iterator[tuple[int, Array, Array]]:
        """For each stream among `positions`: its number, which of them it has, and its own count at each."""
        pending = [(self._root, np.arange(len(positions)), positions)]
        while pending:
            node, places, numbers = pending.pop()
            if node not in self._forks:
                yield node, places, numbers
            for branch in self._forks.get(node, ()):
                before, rest = np.divmod(numbers * branch.share + branch.phase, branch.total)
                if (taken := rest + branch.share >= branch.total).any():
                    pending.append((branch.node, places[taken], before[taken]))

    def positions(self, stream: int, draws: Array) -> Array:
        """Where a stream's `draws` lie."""
        while stream in self._parents:
            stream, branch = self._parents[stream]
            draws = ((draws + 1) * branch.total - branch.phase - 1) // branch.share
        return draws


class Schedule:
    """Interleavings end to end, one for each of `phases`, with the same methods. A stream's count runs on through them.

    A stream takes `run` positions in a row. What that leaves over of a phase's counts comes at the phase's end.
    """

    def __init__(self, phases: Sequence[Sequence[int]], run: int = 1) -> None:
        self._parts: list[tuple[Interleaving, int]] = []
        taken = [np.zeros(len(phases[0]), np.int64)]
        for counts in phases:
            for runs, length in zip(np.divmod(counts, run), (run, 1), strict=True):
                if runs.any():
                    self._parts.append((Interleaving(runs.tolist()), length))
                    taken.append(runs * length)
        self._counts = np.cumsum(taken, axis=0)  # `[parts + 1, streams]`: before each part.
        self._starts = self._counts.sum(axis=1)
        self._is_plain = len(self._parts) == 1 and run == 1

    def counts_before(self, position: int) -> list[int]:
        part = min(int(np.searchsorted(self._starts, position, side="right")), len(self._parts)) - 1
        interleaving, run = self._parts[part]
        runs, rest = divmod(position - int(self._starts[part]), run)
        before, after = (np.array(interleaving.counts_before(count)) for count in (runs, runs + 1))
        return (self._counts[part] + before * run + (after - before) * rest).tolist()

    def draws(self, positions: Array) -> Iterator[tuple[int, Array, Array]]:
        """A stream may come several times."""
        if self._is_plain:
            yield from self._parts[0][0].draws(positions)
            return
        for part, chosen in _by_part(self._starts, positions):
            interleaving, run = self._parts[part]
            runs, within = np.divmod(positions[chosen] - self._starts[part], run)
            for stream, places, numbers in interleaving.draws(runs):
                yield stream, chosen[places], self._counts[part, stream] + numbers * run + within[places]

    def positions(self, stream: int, draws: Array) -> Array:
        if self._is_plain:
            return self._parts[0][0].positions(stream, draws)
        positions = np.empty_like(draws)
        for part, chosen in _by_part(self._counts[:, stream], draws):
            interleaving, run = self._parts[part]
            runs, within = np.divmod(draws[chosen] - self._counts[part, stream], run)
            positions[chosen] = self._starts[part] + interleaving.positions(stream, runs) * run + within
        return positions


def _by_part(starts: Array, values: Array) -> Iterator[tuple[int, Array]]:
    """Each part that some `values` lie in, and which of them do."""
    parts = np.searchsorted(starts, values, side="right") - 1
    for part in np.flatnonzero(np.bincount(parts)).tolist():
        yield part, np.flatnonzero(parts == part)
