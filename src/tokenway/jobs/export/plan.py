"""Which rows are exported, and in which batches."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tokenway.core.errors import DataError
from tokenway.core.ragged import Array
from tokenway.jobs.stores import as_store, bases_of, view_of
from tokenway.rows.overflow import Rule
from tokenway.store.store import Store
from tokenway.views.fitted import fitted
from tokenway.views.inputs import as_view
from tokenway.views.subset import subset
from tokenway.views.view import View

_MAX_ROWS = 20_000_000  # The manifest lists every row, and must stay small enough to be read.


def choose_rows(store: Store, length: int, overflow: Rule, seed: int | None, limit: int | None) -> tuple[View, Array]:
    """The rows after the overflow rule; and for the first of them, which are to be exported, their store's numbers."""
    view = as_view(store)
    numbers = np.arange(len(store)) if seed is None else subset(store, slice(None), seed=seed).indices
    taken = limit
    if overflow == "error":
        _refuse_long_rows(store, view.longest(view.sizes()), numbers[:limit], length)
    elif overflow == "drop" and limit:  # Later rows take the places of dropped ones.
        fits = view.longest(view.sizes())[numbers] <= length
        taken = int(np.searchsorted(np.cumsum(fits), limit)) + 1
    numbers = numbers[:taken]
    if len(numbers):
        is_whole = seed is None and taken is None
        view = fitted(view if is_whole else _picked(store, numbers), length, overflow)
    count = min(len(view), limit or len(view))
    if not 0 < count <= _MAX_ROWS:
        remedy = f"Export from 1 to {_MAX_ROWS:,}: see length, overflow and limit."
        raise DataError(f"there are {count:,} rows to export", remedy, str(store.path))
    return view, numbers[view.origins(np.arange(count))]


def _picked(store: Store, numbers: Array) -> View:
    """Rows in a bucket go through `as_store`, which downloads them once, whatever their order."""
    if any(base.remote for base in bases_of(store)):
        return as_view(as_store(subset(view_of(store) or store, numbers)))
    return subset(store, numbers)


def plan_batches(sizes: Array, widths: Sequence[int], batch_size: int) -> dict[int, Array]:
    """For each of the ascending `widths` that some row needs, its batches: places in `sizes`, and -1 for filler."""
    plan, narrower = {}, -1
    for width in widths:
        places = np.flatnonzero((sizes > narrower) & (sizes <= width))
        if len(places):
            plan[width] = np.pad(places, (0, -len(places) % batch_size), constant_values=-1).reshape(-1, batch_size)
        narrower = width
    return plan


def _refuse_long_rows(store: Store, sizes: Array, rows: Array, length: int) -> None:
    if (too_long := rows[sizes[rows] > length]).size:
        row = too_long[0]
        cause = f"it has {sizes[row]:,} tokens, over {length:,} (rows that are too long: {len(too_long):,})"
        remedy = (
            f"Raise length to {sizes[too_long].max()}, "
            "or choose an overflow rule (--overflow): drop, truncate, cut or (for text) split."
        )
        raise DataError(cause, remedy, f"{store.path}, row {row}")
