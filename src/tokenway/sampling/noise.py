"""Which random numbers a row uses at a step. Seeded tokens are part of the interface, so none of this may change.

The draw is a race: token i finishes at time E_i / p_i, with independent standard exponentials E_i, and the first to
finish is drawn. The E_i are built by blocks of 64 ids. The least of 64 is an exponential over 64, and belongs to a
uniformly chosen leader; the others exceed it by fresh exponentials, as the distribution has no memory. So one random
number bounds a whole block, and a kernel can pass over the blocks that can't win.
"""

from __future__ import annotations

import os

import numpy as np

from tokenway.core.errors import DataError, brief
from tokenway.core.ragged import Array, on_host
from tokenway.sampling.arrays import Seed

BLOCK = 64

# Counters. A token's is its id, and a block's are these plus its number.
BLOCK_TIME = 1 << 31
BLOCK_LEADER = 3 << 30
XTC_COIN = (1 << 32) - 1
ACCEPTANCE_COIN = (1 << 32) - 2
CORRECTION_SALT = 0x5851F42D4C957F2D  # Xored into the seed of the draw that corrects a draft.

# A uniform is min((bits + 0.5) * 2^-32, BELOW_ONE) in float32: inside (0, 1), and finest near 0, where races are won.
BELOW_ONE = 1 - 2.0**-24

_SEED_STRIDE = 0x9E3779B97F4A7C15 - (1 << 64)
_SEEDS = "Give a whole number that fits 64 bits, or one for each row."


def row_seeds(seed: Seed, rows: int, first_row: int = 0) -> Array | int:
    """int64s that broadcast to `[rows]`. One number is spread so that it is row 0's own seed; None is fresh entropy."""
    if seed is None:
        seed = int.from_bytes(os.urandom(8))
    elif hasattr(seed, "tolist"):
        seed = seed.tolist()
    elif hasattr(seed, "__dlpack__"):
        seed = on_host(seed).tolist()
    if isinstance(seed, int):
        if first_row + rows == 1:  # Three array operations would be a tenth of a one-row call.
            return _signed(seed)
        return np.arange(first_row, first_row + rows) * _SEED_STRIDE + _signed(seed)
    if not isinstance(seed, list | tuple | range) or len(seed) != rows:
        raise DataError(f"seed is {brief(seed)}, for {rows} rows", _SEEDS)
    return np.array([_signed(int.from_bytes(os.urandom(8)) if one is None else one) for one in seed], np.int64)


def single_seed(seed: Seed) -> int | None:
    """The seed, if it is one number for all rows."""
    number = seed.tolist() if seed is not None and hasattr(seed, "tolist") else seed
    return number if isinstance(number, int) else None


def _signed(seed: object) -> int:
    if not isinstance(seed, (int, np.integer)) or not -(1 << 63) <= int(seed) < 1 << 64:
        raise DataError(f"seed is {brief(seed)}", _SEEDS)
    return int(seed) - (1 << 64) if int(seed) >= 1 << 63 else int(seed)
