"""Making items ahead of their use, in a thread."""

from __future__ import annotations

import collections
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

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
