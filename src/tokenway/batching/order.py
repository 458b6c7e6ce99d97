"""The order of the rows: a pure function of the seed, the epoch and a position."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from tokenway.core.ragged import Array
from tokenway.core.rng import derive_key, random_bits

# Even, so that the two halves end where they began. Few rows need many rounds to be shuffled evenly.
_ROUNDS = 8
_MIN_BITS = 8


def shuffled(positions: Array, size: int, seed: int, epoch: int) -> Array:
    """The rows at int64 `positions` of a permutation of `range(size)`, computed without building it.

    A Feistel network permutes the next power of two; a result past the end goes through again until it is inside.
    """
    keys = [derive_key(seed, epoch * _ROUNDS + number) for number in range(_ROUNDS)]
    bits = max((size - 1).bit_length(), _MIN_BITS)
    if size < 1 << (bits - 1):  # So few rows that listing them is quicker than walking.
        everything = _permute(np.arange(1 << bits), bits, keys)
        return everything[everything < size][positions]
    rows = _permute(positions, bits, keys)
    outside = np.flatnonzero(rows >= size)
    while outside.size:
        rows[outside] = _permute(rows[outside], bits, keys)
        outside = outside[rows[outside] >= size]
    return rows


def _permute(values: Array, bits: int, keys: list[tuple[int, int]]) -> Array:
    low_bits, high_bits = bits // 2, bits - bits // 2
    low, high = values & ((1 << low_bits) - 1), values >> low_bits
    for key in keys:
        low, high = (high + random_bits(key, low)) & ((1 << high_bits) - 1), low
        low_bits, high_bits = high_bits, low_bits
    return high << low_bits | low


@dataclass(frozen=True)
class Order:
    """One global order of `size` rows, cut into steps of `batch_size * world_size`. Ranks split a step last."""

    size: int
    batch_size: int
    world_size: int
    shuffle: bool
    seed: int
    drop_last: bool

    @property
    def step_size(self) -> int:
        return self.batch_size * self.world_size

    def end(self, position: int) -> int:
        """Where an epoch that goes on from `position` ends."""
        return self.size - (self.size - position) % self.step_size if self.drop_last else self.size

    def rows(self, epoch: int, start: int, stop: int) -> Array:
        positions = np.arange(start, stop, dtype=np.int64)
        return shuffled(positions, self.size, self.seed, epoch) if self.shuffle else positions

    def share(self, step_rows: Array, rank: int) -> tuple[Array, Array]:
        """Where a rank's rows start and stop in steps of `step_rows` rows. Shares differ by at most one row."""
        each, extra = np.divmod(step_rows, self.world_size)
        start = rank * each + np.minimum(rank, extra)
        return start, start + each + (rank < extra)
