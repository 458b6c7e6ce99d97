"""Working ahead of the batches that are asked for."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numpy as np

from tokenway.batching.order.order import Steps

T = TypeVar("T")


def prefetched(items: Iterator[T], depth: int) -> Generator[T, None, None]:
    """The same items, none of which is None. An error is raised in its turn, and closing this ends the thread."""
    pool = ThreadPoolExecutor(1, "tokenway-prefetch")
    try:
        ahead = collections.deque(pool.submit(next, items, None) for _ in range(depth))
        while (item := ahead.popleft().result()) is not None:
            ahead.append(pool.submit(next, items, None))
            yield item
    finally:
        pool.shutdown(wait=False, cancel_futures=True)  # The collector may run this in that very thread.


def small_at_first(planned: Iterator[Steps], first: int) -> Iterator[Steps]:
    """The same steps, with the `first` few on their own, so that their batches wait for no other's data."""
    for steps in itertools.islice(planned, 1):
        for part in filter(len, np.split(np.arange(len(steps.ends)), [first])):
            yield Steps(steps.rows.take(part), steps.own.take(part), steps.ends[part[0] : part[-1] + 1])
    yield from planned
