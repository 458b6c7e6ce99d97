"""The kernel that looks rows up in mapped indexes."""

from __future__ import annotations

import numpy as np

from tokenway.core.jit import kernel, pointer
from tokenway.core.ragged import Array


@kernel
def locate_rows(columns: Array, shards: Array, rows: Array, itemsize: int, addresses: Array, lengths: Array) -> int:
    """Fill in each row's address and length. Returns the first row that lies outside its data, or -1.

    `columns[shard]` holds the addresses of the lengths, the starts and the data, then the data's size.
    """
    for i in range(len(rows)):
        shard = shards[i]
        length = pointer(columns[shard, 0], np.int32)[rows[i]]
        start = pointer(columns[shard, 1], np.int64)[rows[i]]
        if length < 0 or start < 0 or start > columns[shard, 3] - length * itemsize:
            return i
        addresses[i] = columns[shard, 2] + start
        lengths[i] = length
    return -1


@kernel
def read_counts(columns: Array, shards: Array, rows: Array, counts: Array) -> None:
    """Fill in each row's trained tokens, the second of its two int32 facts."""
    for i in range(len(rows)):
        counts[i] = pointer(columns[shards[i], 2], np.int32)[2 * rows[i] + 1]
