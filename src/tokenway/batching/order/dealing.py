"""Sharing rows out by their cost in tokens."""

from __future__ import annotations

import numpy as np

from tokenway.core.jit import kernel
from tokenway.core.ragged import Array

_FULL = 2**63 - 1  # The work of a rank that has no room left.


def cut_by_budget(costs: Array, budget: int, most_rows: int, is_padded: bool) -> Array:
    """The rows in each batch, taking them in order while the batch stays within `budget`."""
    counts = np.empty(len(costs), np.int64)
    return counts[: _cut(costs.astype(np.int64), budget, most_rows, is_padded, counts)]


@kernel
def _cut(costs: Array, budget: int, most_rows: int, is_padded: bool, counts: Array) -> int:
    batches, rows, longest, total = 0, 0, 0, 0
    for cost in costs:
        needed = max(longest, cost) * (rows + 1) if is_padded else total + cost
        if rows and (needed > budget or rows == most_rows):
            batches, rows, longest, total = batches + 1, 0, 0, 0
        rows, longest, total = rows + 1, max(longest, cost), total + cost
        counts[batches] = rows
    return batches + (rows > 0)


def spread_last_step(counts: Array, world_size: int, *, may_be_empty: bool) -> Array:
    """Halve the last step's batches until every rank has one. If it has too few rows, earlier batches are halved."""
    first = len(counts) // world_size * world_size
    while len(counts) % world_size:
        largest = first + int(counts[first:].argmax())
        if counts[largest] > 1:
            counts = np.insert(counts, largest + 1, counts[largest] // 2)
            counts[largest] -= counts[largest + 1]
        elif may_be_empty or not first:
            return np.append(counts, np.zeros(-len(counts) % world_size, np.int64))
        else:
            first -= world_size
    return counts


def sorted_within(keys: Array, groups: Array) -> Array:
    """The stable order by `groups`, which ascend, and then by `keys`."""
    keys = keys.astype(np.int64) - keys.min()
    key_bits, place_bits = int(keys.max()).bit_length(), len(keys).bit_length()
    if int(groups[-1] - groups[0]).bit_length() + key_bits + place_bits > 63:
        return np.lexsort((keys, groups))
    # Sorting whole numbers that end in their places is several times quicker.
    keys |= (groups - groups[0]) << key_bits
    keys <<= place_bits
    keys |= np.arange(len(keys))
    keys.sort()
    return keys & (1 << place_bits) - 1


def sorted_in_steps(keys: Array, shares: Array) -> Array:
    """An order of the rows that sorts each step by `keys`. `shares`, `[steps, ranks]`, counts each batch's rows."""
    return sorted_within(keys, np.repeat(np.arange(len(shares)), shares.sum(axis=1)))


def balanced(costs: Array, shares: Array) -> Array:
    """An order of the rows that evens out the ranks' costs."""
    by_cost = sorted_in_steps(-costs, shares)
    order, ends = np.empty(len(costs), np.int64), np.cumsum(shares).reshape(shares.shape)
    tree = np.empty(2 << (shares.shape[1] - 1).bit_length(), np.int64)
    _deal(costs.astype(np.int64, copy=False), by_cost, ends - shares, ends, tree, order)
    return order


@kernel
def _deal(costs: Array, by_cost: Array, nexts: Array, ends: Array, tree: Array, order: Array) -> None:
    """The costliest row left goes to the first rank with the least work that has room for it.

    A rank's leaf in `tree` is its work times the number of leaves, plus the rank. Each node is its children's least.
    """
    leaves, ranks = len(tree) // 2, nexts.shape[1]
    for step in range(len(nexts)):
        for rank in range(leaves):
            tree[leaves + rank] = rank if rank < ranks and nexts[step, rank] < ends[step, rank] else _FULL
        for node in range(leaves - 1, 0, -1):
            tree[node] = min(tree[2 * node], tree[2 * node + 1])
        for place in range(nexts[step, 0], ends[step, ranks - 1]):
            row, rank = by_cost[place], tree[1] & leaves - 1
            order[nexts[step, rank]] = row
            nexts[step, rank] += 1
            least = tree[1] + costs[row] * leaves if nexts[step, rank] < ends[step, rank] else _FULL
            node = leaves + rank
            while node > 1:
                tree[node], least = least, min(least, tree[node ^ 1])
                node >>= 1
            tree[1] = least
