"""The kernels that look rows up in mapped indexes, announce them to the disk, and copy them out of a cache."""

from __future__ import annotations

import numpy as np
from numba import types

from tokenway.core.jit import kernel, pointer
from tokenway.core.ragged import Array
from tokenway.store.columns.layout import DATA, DATA_SIZE, FIRST_ROW, LENGTHS, STARTS, VALUE_SIZE

_madvise = types.ExternalFunction("madvise", types.intc(types.intp, types.intp, types.intc))


@kernel
def locate_rows(table: Array, rows: Array, addresses: Array, lengths: Array) -> int:
    """Fill in each row's address and length. Returns the first that doesn't exist, isn't mapped yet or lies outside
    its data; or -1. `table` has a line for each shard, and a last one whose first row is the number of rows.
    """
    shard = 0
    for i in range(len(rows)):
        row = rows[i]
        if not 0 <= row < table[-1, FIRST_ROW]:
            return i
        if not table[shard, FIRST_ROW] <= row < table[shard + 1, FIRST_ROW]:
            shard, after = 0, len(table) - 1
            while after - shard > 1:
                middle = (shard + after) // 2
                shard, after = (middle, after) if table[middle, FIRST_ROW] <= row else (shard, middle)
        if table[shard, LENGTHS] == 0:
            return i
        length = pointer(table[shard, LENGTHS], np.int32)[row - table[shard, FIRST_ROW]]
        start = pointer(table[shard, STARTS], np.int64)[row - table[shard, FIRST_ROW]]
        if length < 0 or start < 0 or start > table[shard, DATA_SIZE] - length * table[shard, VALUE_SIZE]:
            return i
        addresses[i] = table[shard, DATA] + start
        lengths[i] = length
    return -1


@kernel
def read_counts(data: Array, shards: Array, rows: Array, counts: Array) -> None:
    """Fill in each row's trained tokens, the second of its two int32 facts. `data` holds each shard's address."""
    for i in range(len(rows)):
        counts[i] = pointer(data[shards[i]], np.int32)[2 * rows[i] + 1]


@kernel
def announce_runs(starts: Array, stops: Array, advice: int) -> None:
    """Give `advice` on runs of memory that start on a page, in ascending order. Those that overlap take one call."""
    first, stop = 0, 0
    for run in range(len(starts)):
        stop = max(stop, stops[run])
        if run + 1 == len(starts) or starts[run + 1] >= stop:
            _madvise(starts[first], stop - starts[first], advice)
            first = run + 1


@kernel
def copy_parts(data: Array, copies: Array, out: Array) -> None:
    """Each line of `copies` is a start in `data`, a start in `out` and a size."""
    for part in range(len(copies)):
        size = copies[part, 2]
        source, target = data[copies[part, 0] :][:size], out[copies[part, 1] :][:size]
        for i in range(size):
            target[i] = source[i]
