"""Slices, masks, and seeded splits for training and validation."""

from __future__ import annotations

import functools
import itertools
import numbers
from collections.abc import Collection, Sequence
from typing import cast

import numpy as np

from tokenway.core.errors import DataError, brief, check_int, strict_options
from tokenway.core.ragged import Array, on_host
from tokenway.core.shuffle import seed_for, shuffled
from tokenway.rows.batch import Losses
from tokenway.rows.kinds import KindName
from tokenway.rows.reading.settle import Alignments
from tokenway.views.groups import groups_of
from tokenway.views.inputs import RowsLike, as_view
from tokenway.views.shares import apportion, checked_weights
from tokenway.views.view import Subset, View

_ROWS_OFF_SHARE = 64  # A part may miss its share by half of it, or by this many rows.


@strict_options
def subset(
    rows: RowsLike,
    indices: slice | Sequence[int] | Sequence[bool] | Array,
    *,
    seed: int | None = None,
    kind: KindName | None = None,
    extras: Collection[str] = (),
    align: Alignments | None = None,
) -> Subset:
    """Keep the rows at `indices`: a slice, row numbers, or a mask with True for each row to keep.

    What a mask leaves out is counted in `losses`. With `seed`, a slice or numbers are places in a shuffled order.
    Windows and mixes are taken as they are in their first epoch. `kind`, `extras` and `align` are for a list's rows,
    as in `collate`.
    """
    source = as_view(rows, kind, extras, align)
    seed = None if seed is None else check_int("seed", seed)
    if isinstance(indices, range) and (not indices or min(indices[0], indices[-1]) >= 0):
        _check_inside(np.array([*indices[:1], *indices[-1:]]), len(source))
        return Subset(source, indices, seed)
    if isinstance(indices, slice):
        return Subset(source, range(len(source))[indices], seed)
    chosen = on_host(indices)
    if chosen.ndim == 1 and chosen.dtype.kind == "b":
        if len(chosen) != len(source):
            raise DataError(f"the mask has {len(chosen):,} values for {len(source):,} rows", "Give one for each row.")
        if seed is not None:
            raise DataError("both a mask and seed are given", "Leave out seed: a mask names the rows themselves.")
        return masked(source, chosen)
    if chosen.ndim != 1 or (chosen.size and chosen.dtype.kind not in "iu"):
        raise DataError(f"indices is {brief(indices)}", "Give a slice, a list of row numbers, or a mask of booleans.")
    _check_inside(chosen, len(source))
    return Subset(source, chosen.astype(np.int64), seed)


class Masked(Subset):
    """The rows that a mask kept, in their order. `losses` counts the others on top of the source's."""

    def __init__(self, source: View, kept: Array, lost: Losses) -> None:
        super().__init__(source, kept, None)
        self._remake = functools.partial(Masked, source, kept, lost)
        self.losses = Losses.total([source.losses, lost])

    @property
    def left_out(self) -> Array:
        """The numbers in the source of the rows that are not here."""
        return np.delete(np.arange(len(self._source)), self.indices)


def masked(source: View, is_kept: Array) -> Masked:
    return Masked(source, np.flatnonzero(is_kept), losses_without(source, np.flatnonzero(~is_kept)))


def losses_without(source: View, rows: Array) -> Losses:
    return Losses(len(rows), 0, int(source.sizes(rows).sum()))


def _check_inside(chosen: Array, size: int) -> None:
    if (outside := chosen[(chosen < 0) | (chosen >= size)]).size:
        raise DataError(f"there is no row {outside[0]}", f"Give row numbers from 0 to {size - 1}.")


@strict_options
def split(
    rows: RowsLike,
    shares: float | Sequence[float] = 0.1,
    *,
    seed: int = 0,
    shuffle: bool = True,
    by: str = "record",
    kind: KindName | None = None,
    extras: Collection[str] = (),
    align: Alignments | None = None,
) -> list[Subset]:
    """Split rows into parts, as for training and validation. The parts share no record, and leave no row out.

    Where each record is one row, no table of rows is built.

    Args:
        shares: each part's weight, such as `[98, 1, 1]`. One number gives a training and a validation part, and is the
            second's share (a float) or its rows (an int).
        shuffle: False gives consecutive stretches, as Megatron's `--split` does.
        by: what stays together. `record`: the rows that came from one record. A kept field's name: the rows with one
            value. `row`: nothing. The parts' sizes are as near to their shares as that allows.
        kind, extras, align: for a list's rows, as in `collate`.
    """
    source = as_view(rows, kind, extras, align)
    if source.form.is_mixed:
        raise DataError("a mix repeats rows, so its parts would overlap", "Split each source, then mix the parts.")
    if isinstance(shares, numbers.Real):
        whole = len(source) if isinstance(shares, numbers.Integral) else 1
        shares = [whole - float(shares), float(shares)]
    weights = checked_weights("shares", cast("Sequence[float]", shares))
    counts = apportion(weights, len(source), "part", "Give it a larger share.")
    if (groups := groups_of(source, by)) is not None:
        return _split_groups(source, groups, counts, check_int("seed", seed) if shuffle else None)
    ends = itertools.pairwise([0, *itertools.accumulate(counts)])
    return [subset(source, slice(start, stop), seed=seed if shuffle else None) for start, stop in ends]


def _split_groups(source: View, groups: Array, wanted: list[int], seed: int | None) -> list[Subset]:
    """Lays the groups end to end, and cuts between two of them, as near as may be to each part's wanted end."""
    count = int(groups.max()) + 1
    places = groups if seed is None else shuffled(groups, count, seed_for("split", seed))
    rows, sizes = np.argsort(places, kind="stable"), np.bincount(places)
    edges, parts, start = np.concatenate([[0], np.cumsum(sizes)]), [], 0
    for number, (size, end) in enumerate(zip(wanted, itertools.accumulate(wanted), strict=True)):
        nearest = int(np.abs(edges - end).argmin())
        # This part needs a group, and so does each later one.
        stop = min(max(nearest, start + 1), count - sum(map(bool, wanted[number + 1 :]))) if size else start
        chosen = rows[edges[start] : edges[max(stop, start)]]
        if size and (not len(chosen) or abs(len(chosen) - size) > max(size // 2, _ROWS_OFF_SHARE)):
            cause = f"it would get {len(chosen):,} rows for {size:,}, since up to {sizes.max():,} must stay together"
            remedy = "Split before making packs or windows, or give by='row', which lets the parts share records."
            raise DataError(cause, remedy, f"part {number}")
        parts.append(Subset(source, chosen, None))
        start = stop
    return parts
