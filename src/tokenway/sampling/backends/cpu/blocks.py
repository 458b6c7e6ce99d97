"""A row as blocks of 64 logits, each with an upper bound, and opened only if a pass needs its values.

Opening a block converts it to float32, masks it and penalizes it, into `state.values`, and makes its bound exact. So
the logits are read once in full, and are never written.

In a partial row the device has made that read. Opening a block that the host lacks asks for it, and gives a stand-in
that holds only its best token. That can only make a pass open more blocks, so one run names all that the next needs.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from tokenway.core.jit import pointer, record_at, subroutine
from tokenway.sampling.arrays import BFLOAT16, FLOAT32
from tokenway.sampling.backends.cpu.lanes import (
    WIDTH,
    convert,
    from_bits,
    lane_numbers,
    largest,
    load,
    lowest_bit,
    store,
    to_bits,
    view,
    where,
)
from tokenway.sampling.backends.cpu.ranks import LOWEST, NO_TOKEN, rank_of
from tokenway.sampling.backends.cpu.workspace import ABSENT, PARTIAL, SHORT, WANTED
from tokenway.sampling.packed import CONTROLS


@subroutine(forceinline=True)
def widen(address: int, encoding: int, block: int) -> Any:
    """A block of any encoding as float32."""
    if encoding == FLOAT32:
        return load(pointer(address, np.float32), block)
    bits = convert(load(pointer(address, np.uint16), block), np.uint32)
    if encoding == BFLOAT16:
        return view(bits << 16, np.float32)
    # By hand, since processors without F16C would need a library routine that Numba does not link.
    magnitude = view(view((bits & 0x7FFF) << 13, np.float32) * 2.0**112, np.uint32)
    magnitude = where((bits & 0x7C00) == 0x7C00, magnitude | 0x7F800000, magnitude)
    return view(magnitude | (bits & 0x8000) << 16, np.float32)


@subroutine(forceinline=True)
def _find_maxima(logits: Any, maxima: Any, first: int, last: int, magnitude: int, fraction: int) -> None:
    """Compares floats as integers in the same order, shifted so that NaNs of either sign come out on top."""
    for block in range(first, last):
        bits = load(logits, block)
        key = largest(where(bits < 0, bits ^ magnitude, bits) - fraction) + fraction
        maxima[block] = key ^ magnitude if key & (magnitude + 1) else key


@subroutine(forceinline=True)
def _read_maxima(state: Any) -> int:
    """The one full read. Returns the address of each block's largest logit, in the row's encoding."""
    whole = state.size // WIDTH
    item = 4 if state.encoding == FLOAT32 else 2
    # The last, partial block is read from a copy, filled up with the first logit so that its bound holds.
    logits, tail = pointer(state.logits, np.uint8), pointer(state.tail, np.uint8)
    start, used = whole * WIDTH * item, state.size % WIDTH * item
    for byte in range(WIDTH * item if used else 0):
        tail[byte] = logits[start + (byte if byte < used else byte & (item - 1))]

    maxima = state.ranks  # Not needed for anything else yet.
    for first, last, address in ((0, whole, state.logits), (whole, state.blocks, state.tail - start)):
        if state.encoding == FLOAT32:
            _find_maxima(pointer(address, np.int32), pointer(maxima, np.int32), first, last, 0x7FFFFFFF, 0x7FFFFF)
        else:
            fraction = 0x7F if state.encoding == BFLOAT16 else 0x3FF
            _find_maxima(pointer(address, np.int16), pointer(maxima, np.int16), first, last, 0x7FFF, fraction)
    return maxima


@subroutine
def scan(state: Any) -> bool:
    """Bounds every block, closes it and allows all its tokens. False on NaN or +inf."""
    maxima = record_at(state.partial, PARTIAL).tops if state.partial else _read_maxima(state)
    bounds, is_finite = pointer(state.bounds, np.float32), -1
    for group in range(state.groups):
        exists = from_bits(_first_bits(state.blocks - group * WIDTH))
        values = where(exists, widen(maxima, state.encoding, group), -np.inf)
        is_finite &= to_bits(values < np.inf)
        store(bounds, group, values)
        store(pointer(state.is_open, np.uint8), group, 0)
        store(pointer(state.allowed, np.int64), group, -1)
    pointer(state.allowed, np.int64)[state.blocks - 1] = _first_bits(state.size - (state.blocks - 1) * WIDTH)
    return is_finite == -1


@subroutine
def _first_bits(count: int) -> int:
    return -1 if count >= WIDTH else (1 << count) - 1


@subroutine
def slot_of(state: Any, block: int) -> int:
    """Where a partial row's block lies among those that the host has: above `ABSENT`, if it does."""
    return pointer(record_at(state.partial, PARTIAL).slots, np.int32)[block]


@subroutine
def ask_for(state: Any, block: int) -> None:
    """A block with no finite logit is known without being fetched."""
    partial = record_at(state.partial, PARTIAL)
    if slot_of(state, block) <= ABSENT and pointer(partial.tops, np.float32)[block] > -np.inf:
        pointer(partial.slots, np.int32)[block], partial.status = WANTED, SHORT


@subroutine(forceinline=True)
def raw_block(state: Any, block: int) -> Any:
    address, place = state.logits, block
    if state.partial:
        place = slot_of(state, block)
        if place <= ABSENT:
            ask_for(state, block)
            partial = record_at(state.partial, PARTIAL)
            is_best = lane_numbers() == pointer(partial.places, np.int32)[block]
            top = pointer(partial.tops, np.float32)[block]
            return where(is_best, convert(lane_numbers() & 0, np.float32) + top, -np.inf)
    elif (block + 1) * WIDTH > state.size:
        address, place = state.tail, 0
    return widen(address, state.encoding, place)


@subroutine
def fill_block(state: Any, block: int, has_bias: bool) -> None:
    """Open a block. With `has_bias`, `state.values` holds each token's bias."""
    values = raw_block(state, block)
    # Adding zero turns -0.0 into 0.0, which must rank alike.
    values = values + load(pointer(state.values, np.float32), block) if has_bias else values + 0.0
    allowed = pointer(state.allowed, np.int64)[block]
    if allowed != -1:
        values = where(from_bits(allowed), values, -np.inf)
    if state.counts and pointer(counted_blocks(state), np.uint8)[block]:
        controls = record_at(state.controls, CONTROLS)
        counts = load(pointer(state.counts, np.int32), block)
        repeated = where(values > 0, values / controls.repetition_penalty, values * controls.repetition_penalty)
        values = where(counts > 0, repeated, values)
        penalty = convert(counts >> 1, np.float32) * controls.frequency_penalty + controls.presence_penalty
        values = where(counts > 1, values - penalty, values) + 0.0
    store(pointer(state.values, np.float32), block, values)
    pointer(state.bounds, np.float32)[block] = largest(values)
    pointer(state.is_open, np.uint8)[block] = 1


@subroutine
def counted_blocks(state: Any) -> int:
    """The address of the flags that say which blocks of `state.counts` are in use."""
    return state.counts + 4 * WIDTH * state.blocks


@subroutine(forceinline=True)
def open_block(state: Any, block: int) -> Any:
    """A block's final values."""
    if not pointer(state.is_open, np.uint8)[block]:
        fill_block(state, block, np.bool_(False))
    return load(pointer(state.values, np.float32), block)


@subroutine(forceinline=True)
def is_touched(state: Any, block: int) -> bool:
    """Whether a block is open, or an edit will change it when it is opened."""
    if pointer(state.is_open, np.uint8)[block] or pointer(state.allowed, np.int64)[block] != -1:
        return True
    return state.counts != 0 and pointer(counted_blocks(state), np.uint8)[block] != 0


@subroutine(forceinline=True)
def untouched_in(state: Any, group: int) -> Any:
    """The opposite of `is_touched`, for 64 blocks at once. Such a block has a token at its bound."""
    touched = load(pointer(state.is_open, np.uint8), group)
    if state.counts:
        touched = touched | load(pointer(counted_blocks(state), np.uint8), group)
    return (touched == 0) & (load(pointer(state.allowed, np.int64), group) == -1)


@subroutine(forceinline=True)
def read_block(state: Any, block: int) -> Any:
    """A block's final values, for a pass that needs them only once. One that no edit touches stays closed."""
    if state.partial or is_touched(state, block):
        return open_block(state, block)
    return widen(state.logits, state.encoding, block) + 0.0


@subroutine(forceinline=True)
def next_block(state: Any, start: int, floor: Any) -> int:
    """The first block from `start` on that may hold a value of at least `floor`, or -1."""
    bounds = pointer(state.bounds, np.float32)
    if start < state.blocks and bounds[start] >= floor:
        return start
    later = -1 << (start % WIDTH)
    for group in range(start // WIDTH, state.groups):
        found = to_bits(load(bounds, group) >= floor) & later
        if found:
            return group * WIDTH + lowest_bit(found)
        later = -1
    return -1


@subroutine
def find_best(state: Any) -> int:
    """The highest rank, or `NO_TOKEN`. Opens one block, unless edits have lowered the largest logit."""
    bounds = pointer(state.bounds, np.float32)
    ceiling = LOWEST
    for group in range(state.groups):
        ceiling = max(ceiling, largest(load(bounds, group)))
    first = next_block(state, np.int64(0), ceiling)
    if first < 0:
        return NO_TOKEN
    best, floor = NO_TOKEN, max(largest(open_block(state, first)), LOWEST)
    block = next_block(state, np.int64(0), floor)
    while block >= 0:
        values = open_block(state, block)
        value = largest(values)
        if value >= floor:
            best, floor = max(best, rank_of(value, block * WIDTH + lowest_bit(to_bits(values == value)))), value
            if value == ceiling:
                break
        block = next_block(state, block + 1, floor)
    return best
