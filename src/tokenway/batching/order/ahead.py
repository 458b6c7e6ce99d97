"""Reading the rows of coming steps before they are used, and refusing an order that a cache can't keep up with."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Callable, Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, TypeVar

import numpy as np

from tokenway.batching.order.order import Order, Steps
from tokenway.core.errors import DataError
from tokenway.core.ragged import Array
from tokenway.rows.located import Remote
from tokenway.rows.pieces import Pieces
from tokenway.views.mix import Mix
from tokenway.views.plans.blocks import NEIGHBOURS, count_stripes
from tokenway.views.view import View

T = TypeVar("T")

_PARTS_AHEAD = 4  # Each is read by a thread of its own.
_PART_BYTES = 16 << 20  # A part visits every chunk that is in use, so larger ones cost less for each byte.
_NODE_RANKS = 8  # At most so many are taken to share a cache.
_CACHE_FOR_AHEAD = 8  # What is read ahead takes at most an eighth of the cache.
_USABLE = 0.9  # Of a cache. The rest is for indexes.


class _Demand(NamedTuple):
    """What a view asks of the cache that its remote stores share. `row_bytes` is a mean over all its rows."""

    cache: str
    cache_bytes: int
    size: int
    row_bytes: float
    chunk_bytes: int


def _demands(view: View) -> list[_Demand]:
    remotes: dict[str, list[Remote]] = collections.defaultdict(list)
    tokens = 0
    for store in dict.fromkeys(view.stores or ()):
        if remote := getattr(store, "remote", None):
            remotes[remote.cache].append(remote)
            tokens += remote.tokens
    demands = []
    for shared in remotes.values():
        size = sum(remote.size for remote in shared)
        row_bytes = size / max(tokens, 1) * view.tokens / len(view)
        chunk_bytes = max(remote.chunk_bytes for remote in shared)
        demands.append(_Demand(shared[0].cache, shared[0].cache_bytes, size, max(row_bytes, 1), chunk_bytes))
    return demands


def _overloads(view: View, is_shuffled: bool) -> Iterator[tuple[_Demand, int, int]]:
    """Each cache that is too small for scattered reads, with the bytes read and a `shuffle_block` that fits."""
    if is_shuffled or view.form.has_packs or view.form.changes_by_epoch:
        for demand in _demands(view):
            size = min(demand.size, int(len(view) * demand.row_bytes))
            if size > _USABLE * demand.cache_bytes:
                yield demand, size, max(int(demand.cache_bytes / 4 / demand.row_bytes), 1)


def block_to_read_in_order(view: View) -> int | None:
    """The `shuffle_block` that these rows need even if they are not shuffled. None if they need none."""
    return min((block for _, _, block in _overloads(view, is_shuffled=False)), default=None)


def check_cache(view: View, order: Order) -> None:
    """Refuse an order under which the same data would be downloaded again and again."""
    is_shuffled = order.shuffle_seed is not None or bool(order.megatron and order.megatron.is_cyclic)
    for demand, size, block in _overloads(view, is_shuffled):
        room = _USABLE * demand.cache_bytes
        if not order.block:
            cause = (
                f"a full shuffle of {size:,} bytes would download them again and again, "
                f"since the cache holds {demand.cache_bytes:,}"
            )
            raise DataError(cause, f"Give shuffle_block, such as {block}, or raise cache_bytes.")
        in_block, in_neighbours, in_chunks = used = _in_use(view, order.block, order.world_size, demand.cache)
        if used.sum() > room:
            cause = (
                f"shuffle_block={order.block} keeps {used.sum():,.0f} bytes in use, "
                f"and the cache holds {demand.cache_bytes:,}"
            )
            if in_neighbours > in_chunks and (order.block <= block or in_neighbours + in_chunks > room):
                cause += f": each source's packs or windows are made from {NEIGHBOURS} neighbours, at several places"
                raise DataError(cause, "Raise cache_bytes.")
            if in_chunks > in_block + room / 4 or order.block <= block:
                remedy = "Raise cache_bytes. Or, if an earlier release wrote the store, convert it --to tokenway."
                raise DataError(f"{cause}: the store is fetched {demand.chunk_bytes:,} bytes at a time", remedy)
            raise DataError(cause, f"Give a smaller shuffle_block, such as {block}, or raise cache_bytes.")


def _in_use(view: View, block: int, world_size: int, cache: str) -> Array:
    """The bytes of a node's cache that hold the block, the neighbours of its packs or windows, and parts of chunks."""
    used = np.zeros(3)
    if isinstance(view, Mix):  # Each source is read at places of its own.
        for source, part, count in zip(view.sources, view.blocks, view.counts, strict=True):
            used += _in_use(source, part, world_size, cache) if count else 0
        return used
    for demand in _demands(view):
        if demand.cache == cache:
            stripes = count_stripes(len(view), view.tokens, block)
            # Neighbours are shuffled in groups, and a pack reaches into the next group.
            neighbours = NEIGHBOURS * (2 if view.form.has_packs else int(view.form.changes_by_epoch))
            used[:] = block * demand.row_bytes, stripes * neighbours * demand.row_bytes, stripes * demand.chunk_bytes
            # At best each rank has a node of its own, and so only its share of the stripes.
            used *= min(demand.size / used.sum(), 1) / min(world_size, stripes)
    return used


def is_remote(view: View) -> bool:
    return any(getattr(store, "remote", None) for store in view.stores or ())


def small_at_first(planned: Iterator[Steps], first: int) -> Iterator[Steps]:
    """The same steps, with the `first` few on their own, so that their batches wait for no other's data."""
    for steps in itertools.islice(planned, 1):
        yield from _cut(steps, [first])
    yield from planned


def read_ahead(
    read: Callable[[Steps], T], view: View, order: Order, planned: Iterator[Steps], multiple: int = 1
) -> Generator[T, None, None]:
    """What `read` gives for the steps of a remote view, a `multiple` at a time. Threads work on the next ones.

    An error is raised in its turn. Closing this drops the work that has not begun.
    """
    ranks = min(order.world_size, _NODE_RANKS)
    rows = min(
        min(demand.cache_bytes / (_CACHE_FOR_AHEAD * _PARTS_AHEAD * ranks), _PART_BYTES) / demand.row_bytes
        for demand in _demands(view)
    )
    parts = (part for steps in small_at_first(planned, multiple) for part in _in_parts(steps, rows, multiple))
    first = next(parts)
    depth = min(max(int(_PARTS_AHEAD * rows / max(len(first.own.values), 1)), 1), _PARTS_AHEAD)
    done = read(first)  # Alone, so that it comes soon.
    pool = ThreadPoolExecutor(_PARTS_AHEAD, "tokenway-read-ahead")
    try:
        ahead = collections.deque(pool.submit(read, part) for part in itertools.islice(parts, depth))
        yield done
        while ahead:
            done = ahead.popleft().result()
            ahead.extend(pool.submit(read, part) for part in itertools.islice(parts, 1))
            yield done
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def fetch(pieces: Pieces) -> None:
    """Read now whatever would be read on first use."""
    for spans in pieces.fields.values():
        spans.addresses  # noqa: B018


def _in_parts(steps: Steps, rows: float, multiple: int) -> Iterator[Steps]:
    """Each with about `rows` of this rank's."""
    count = len(steps.ends)
    each = max(int(count * rows / max(len(steps.own.values), 1)) // multiple, 1) * multiple
    return _cut(steps, list(range(each, count, each)))


def _cut(steps: Steps, before: list[int]) -> Iterator[Steps]:
    for part in filter(len, np.split(np.arange(len(steps.ends)), before)):
        yield Steps(steps.rows.take(part), steps.own.take(part), steps.ends[part[0] : part[-1] + 1])
