"""Which sequences start alike, in what order to take them, and which to read in one forward pass."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

_BLOCK = 16  # A shorter start is not worth the forward pass that sharing it may add.
MOST_PADDING = 0.1  # For each token that a pass has to read.


class Shared(NamedTuple):
    """A sequence starts with the first `length` tokens of the one at `donor`. With a length of 0 it has none."""

    donor: int
    length: int


def shared_starts(sequences: Sequence[list[int]], first: int = 0) -> list[Shared]:
    """For each sequence from `first` on, the earliest one before it that has most blocks of its start."""
    tree: dict[tuple[int, ...], tuple[int, int]] = {}  # From a node and a block to the next node and its sequence.
    found = []
    for index, sequence in enumerate(sequences):
        node, donor, count = -1, index, 0
        for start in range(0, len(sequence), _BLOCK):
            node, owner = tree.setdefault((node, *sequence[start : start + _BLOCK]), (len(tree), index))
            if owner != index:
                donor, count = owner, min(start + _BLOCK, len(sequence))
        if index < first:
            continue
        while 0 < count < min(len(sequence), len(sequences[donor])) and sequence[count] == sequences[donor][count]:
            count += 1
        found.append(Shared(donor, count))
    return found


def reading_order(sequences: Sequence[list[int]], sizes: Sequence[int]) -> list[int]:
    """The largest first, so that neighbours are alike; but a sequence follows one of which it shares half or more."""
    by_size = sorted(range(len(sequences)), key=lambda index: -sizes[index])
    ordered = [sequences[index] for index in by_size]
    paths: list[tuple[int, ...]] = []
    for place, (donor, count) in enumerate(shared_starts(ordered)):
        follows = count > 0 and 2 * count >= len(ordered[donor])
        paths.append((*paths[donor], place) if follows else (place,))
    return [by_size[path[-1]] for path in sorted(paths)]


def passes(lengths: Sequence[int], most_tokens: int) -> Iterator[slice]:
    """Cuts falling lengths into runs that need little padding, and are within `most_tokens` with it."""
    start = real = 0
    for index, length in enumerate(lengths):
        padded = (index - start + 1) * lengths[start]
        if index > start and padded > min(most_tokens, (1 + MOST_PADDING) * (real + length)):
            yield slice(start, index)
            start, real = index, 0
        real += length
    if lengths:
        yield slice(start, len(lengths))
