"""Which examples share a pack, where they must lie near one another.

A pack is opened with the first example left, so none waits long. It is closed by whichever of the next ones fill it
best. That is a subset sum, over sets of sums that are kept as bits.
"""

from __future__ import annotations

import numpy as np

from tokenway.core.jit import kernel, subroutine
from tokenway.core.ragged import Array, Ragged

_MOST_CANDIDATES = 128
_SEARCHED_EXAMPLES = 8  # The search is for a pack's last few; until then examples are taken as they come.


def pack_neighbours(sizes: Array, order: Array, length: int, reach: int) -> Ragged:
    """As `plan_packs`, but a pack's examples begin within `reach` tokens of its first, going through `order`."""
    left = sizes[order]
    starts = np.cumsum(left) - left
    members, offsets = np.empty_like(order), np.zeros(len(order) + 1, np.int64)
    candidates, sums = np.empty(_MOST_CANDIDATES, np.int64), np.empty((_MOST_CANDIDATES + 1, length // 64 + 1), "u8")
    searched_room = _SEARCHED_EXAMPLES * int(left.sum()) // len(left)
    packs = _fill_packs(left, starts, length, reach, searched_room, candidates, sums, members, offsets)
    return Ragged(order[members], offsets[: packs + 1].copy())


@kernel
def _fill_packs(
    left: Array,
    starts: Array,
    length: int,
    reach: int,
    searched_room: int,
    candidates: Array,
    sums: Array,
    members: Array,
    offsets: Array,
) -> int:
    """`left` has each example's size, or 0 once it is in a pack."""
    packs, placed, stop = 0, 0, 0
    for first in range(len(left)):
        if not left[first]:
            continue
        while stop < len(left) and starts[stop] - starts[first] < reach:
            stop += 1
        room, at = length, first
        while at < stop and (at == first or not left[at] or room - left[at] >= searched_room):
            room, placed = _place(at, left, room, members, placed)
            at += 1
        for chosen in range(_best_fill(left, at, stop, room, candidates, sums)):
            room, placed = _place(candidates[-1 - chosen], left, room, members, placed)
        while room and at < stop:  # There may have been more candidates than were tried.
            if left[at] <= room:
                room, placed = _place(at, left, room, members, placed)
            at += 1
        packs += 1
        offsets[packs] = placed
    return packs


@subroutine
def _place(example: int, left: Array, room: int, members: Array, placed: int) -> tuple[int, int]:
    """Adds an example to the open pack, unless it is in one. Returns the room and the examples placed after that."""
    size = left[example]
    if not size:
        return room, placed
    members[placed], left[example] = example, 0
    return room - size, placed + 1


@subroutine
def _best_fill(left: Array, start: int, stop: int, room: int, candidates: Array, sums: Array) -> int:
    """Leaves the earliest examples that fill `room` best at the end of `candidates`, and returns how many they are.

    Bit `s` of `sums[n]` says whether some of the first `n` candidates add up to `s`.
    """
    words, count = room // 64 + 1, 0
    for word in range(words):
        sums[0, word] = word == 0
    for example in range(start, stop):
        if count == len(candidates) or _has(sums[count], room):
            break
        if 0 < left[example] <= room:
            _add(sums[count], left[example], words, sums[count + 1])
            candidates[count], count = example, count + 1
    total, chosen = room, 0
    while not _has(sums[count], total):
        total -= 1
    for number in range(count - 1, -1, -1):
        if not _has(sums[number], total):
            total, chosen = total - left[candidates[number]], chosen + 1
            candidates[-chosen] = candidates[number]
    return chosen


@subroutine
def _add(sums: Array, size: int, words: int, out: Array) -> None:
    """`out` gets the sums with and without `size`."""
    whole, bits = size // 64, np.uint64(size % 64)
    for word in range(words):
        out[word] = sums[word]
        if word >= whole:
            out[word] |= sums[word - whole] << bits
        if word > whole and bits:
            out[word] |= sums[word - whole - 1] >> (np.uint64(64) - bits)


@subroutine(forceinline=True)
def _has(sums: Array, total: int) -> bool:
    return bool(sums[total // 64] >> np.uint64(total % 64) & np.uint64(1))
