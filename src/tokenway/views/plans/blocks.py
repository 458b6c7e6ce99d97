"""The shuffle behind `shuffle_block`: computed like the full one, but with only a block of the rows in use at a time.

The stored rows are cut into stripes of equal size, and consecutive positions take a row from each stripe in turn. A
stripe is read in long runs, in a shuffled order, through a window whose rows are shuffled. All the stripes' windows
together are the block. Seeded orders are part of the interface: no result may change.
"""

from __future__ import annotations

import numpy as np

from tokenway.core.ragged import Array
from tokenway.core.rng import MASK, derive_key, random_bits
from tokenway.core.shuffle import shuffled

LEAST_STRIPES = 4  # So many nodes can share out any order with no stripe in common.
NEIGHBOURS = 16  # A pack or a window is made from the examples of this many, which lie side by side.

_STRIPE_BITS = 10
_REVERSED = np.array([int(f"{number:0{_STRIPE_BITS}b}"[::-1], 2) for number in range(1 << _STRIPE_BITS)])
# What lies at the edge of a window is held twice, and at the edge of a run it is fetched twice. So both are long.
_WINDOW_TOKENS, _WINDOW_ROWS = 1 << 18, 4 * NEIGHBOURS
_RUN_TOKENS, _RUN_ROWS = 1 << 23, 32 * NEIGHBOURS
_MOST_RUNS = 256  # In a stripe, since a large store is fetched in larger pieces.


def count_stripes(size: int, tokens: int, block: int) -> int:
    """The places at which `size` rows, which hold `tokens`, are read side by side."""
    windows = min(block, size) // max(_WINDOW_TOKENS // max(tokens // size, 1), _WINDOW_ROWS)
    return 1 << min(max(windows, LEAST_STRIPES).bit_length() - 1, _STRIPE_BITS)


def shuffled_in_blocks(positions: Array, size: int, tokens: int, block: int, seed: int, epoch: int | Array) -> Array:
    """The rows at `positions` of a permutation of `size` rows, which hold `tokens`, that uses `block` at a time."""
    row_tokens = max(tokens // size, 1)
    count = count_stripes(size, tokens, block)
    stripe_of_turn = stripe_keys(np.arange(count)) * count >> _STRIPE_BITS  # Its own inverse.
    all_sizes = size // count + (stripe_of_turn < size % count)
    places, turns = np.divmod(positions, count)
    stripes = stripe_of_turn[turns]
    sizes, firsts = all_sizes[stripes], (np.cumsum(all_sizes) - all_sizes)[stripes]
    key = _key(seed, epoch)

    # The stripes move to their next windows at different times, so that data is needed at an even rate.
    window = -(-min(block, size) // count)
    leads = turns * window // count if block < size else 0
    starts = (places + leads) // window * window - leads
    starts, stops = np.maximum(starts, 0), np.minimum(starts + window, sizes)
    places = starts + shuffled(places - starts, stops - starts, seed, _shuffle_number(key, firsts + starts))

    run = max(_RUN_TOKENS // row_tokens, _RUN_ROWS, size // count // _MOST_RUNS)
    runs, within = np.divmod(places, run)
    is_whole = runs < sizes // run  # What is left over stays at the stripe's end.
    numbers = _shuffle_number(key, MASK - stripes)
    runs[is_whole] = shuffled(runs[is_whole], sizes[is_whole] // run, seed, numbers[is_whole])

    # Each epoch's stripes begin somewhere else.
    return (firsts + runs * run + within + (key[0] << 31 ^ key[1]) % size) % size


def shuffled_among_neighbours(places: Array, size: int, group: int, seed: int, epoch: int) -> Array:
    """The rows at `places` of a permutation of `range(size)` that only shuffles each `group` of consecutive rows."""
    starts = places // group * group
    numbers = _shuffle_number(_key(seed, epoch), starts)
    return starts + shuffled(places - starts, np.minimum(size - starts, group), seed, numbers)


def stripe_keys(positions: Array) -> Array:
    """Keys that sort positions by their stripes, however many there are.

    They are the positions' low bits in reverse. So any stretch of positions is spread evenly over the stripes, and if
    it is sorted and cut into 2, 4 or 8 equal parts, each part has the same stripes as in any other stretch.
    """
    return _REVERSED[positions % len(_REVERSED)]


def _key(seed: int, epoch: int | Array) -> tuple[Array, Array]:
    return derive_key(np.array([seed], np.int64), np.array(epoch, np.int64, ndmin=1))


def _shuffle_number(key: tuple[Array, Array], names: Array) -> Array:
    """What `shuffled` takes as its epoch, to give each name a permutation of its own."""
    return random_bits(key, names) >> 3
