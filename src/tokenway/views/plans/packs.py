"""Which examples share a pack: bin packing over a histogram of lengths.

A pack is opened with the longest example left and closed, wherever possible, by one or two that fill it exactly. Its
pattern of lengths is then repeated while the examples last, so the search's cost follows the distinct lengths, not
the rows.
"""

from __future__ import annotations

import numpy as np

from tokenway.core.jit import kernel, subroutine
from tokenway.core.ragged import Array, Ragged

_MOST_TRIES = 2048  # Bounds each search, where the distinct lengths are very many.


def plan_packs(sizes: Array, order: Array, length: int) -> Ragged:
    """Each pack's examples. `sizes` are int64, from 1 to `length`; examples of one size are used up in `order`."""
    # In units of the sizes' common divisor, a pack that is as full as can be is exactly full.
    if (unit := int(np.gcd.reduce(np.flatnonzero(np.bincount(sizes))))) > 1:
        sizes, length = sizes // unit, length // unit
    left = np.bincount(sizes, minlength=1)
    starts = np.cumsum(left) - left
    by_size, members, offsets = np.empty_like(order), np.empty_like(order), np.zeros(len(order) + 1, np.int64)
    _sort_by_size(sizes[order], order, starts.copy(), by_size)
    below = np.maximum.accumulate(np.where(left > 0, np.arange(len(left)), 0))
    pattern = np.empty(min(length, len(order)), np.int64)
    packs = _fill_packs(length, left, below, np.zeros_like(left), pattern, starts, by_size, members, offsets)
    return Ragged(members, offsets[: packs + 1].copy())


@kernel
def _sort_by_size(sizes: Array, examples: Array, starts: Array, out: Array) -> None:
    for i in range(len(sizes)):
        out[starts[sizes[i]]] = examples[i]
        starts[sizes[i]] += 1


@kernel
def _fill_packs(
    length: int,
    left: Array,
    below: Array,
    uses: Array,
    pattern: Array,
    starts: Array,
    by_size: Array,
    members: Array,
    offsets: Array,
) -> int:
    """`left` counts the unused examples of each size, and `below` leads from a size to the largest one left."""
    packs, placed, smallest = 0, 0, 1
    while placed < len(members):
        room, items, size = length, 0, _largest(below, length)
        while size:
            pattern[items], items, room = size, items + 1, room - size
            uses[size] += 1
            _use(left, below, size, 1)
            while smallest < len(left) - 1 and not left[smallest]:
                smallest += 1
            size = _choose(left, below, room, smallest)
        repeats = len(members)
        for i in range(items):
            repeats = min(repeats, left[pattern[i]] // uses[pattern[i]])
        for i in range(items):
            uses[pattern[i]] = 0
            _use(left, below, pattern[i], repeats)
        for _ in range(repeats + 1):
            for i in range(items):
                members[placed + i] = by_size[starts[pattern[i]]]
                starts[pattern[i]] += 1
            packs, placed = packs + 1, placed + items
            offsets[packs] = placed
    return packs


@subroutine
def _choose(left: Array, below: Array, room: int, smallest: int) -> int:
    """The next size for a pack with `room` left, or 0 if none fits."""
    largest = _largest(below, room)
    if largest == room or not largest:
        return largest
    size, tries, best, most = largest, 0, 0, 0
    while 2 * size >= room and tries < _MOST_TRIES:  # Of the pairs that fill the room, the most plentiful.
        pairs = left[size] // 2 if 2 * size == room else min(left[size], left[room - size])
        if pairs > most:
            best, most = size, pairs
        size, tries = _largest(below, size - 1), tries + 1
    if best:
        return best
    size, tries = largest, 0
    while size and tries < _MOST_TRIES:  # One that leaves a gap which some number of the others could fill.
        if (room - size + largest - 1) // largest * smallest <= room - size:
            return size
        size, tries = _largest(below, size - 1), tries + 1
    return largest


@subroutine
def _largest(below: Array, most: int) -> int:
    size = min(most, len(below) - 1)
    while below[size] != size:
        below[size] = below[below[size]]  # Halve the path, for the next search.
        size = below[size]
    return size


@subroutine
def _use(left: Array, below: Array, size: int, count: int) -> None:
    left[size] -= count
    if not left[size]:
        below[size] = min(below[size], size - 1)
