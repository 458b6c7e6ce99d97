"""A caller's columns, in whatever form they come, as checked arrays of numbers."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence, Sized
from typing import Any

import numpy as np

from tokenway.core.errors import DataError, RowError, brief, check_int
from tokenway.core.ragged import Array, Ragged, on_host
from tokenway.rows.fields import Field

# A value for each row. A list holds raw values, as JSON does. A `Ragged` may have trailing axes: `[tokens, k]`.
Column = list[Any] | Array | Ragged
Columns = dict[str, Column]

_INT64 = np.dtype(np.int64)


def depth(value: object) -> int:
    """A value's number of axes, as its first items show it."""
    if isinstance(value, (list, tuple)):
        return 1 + (depth(value[0]) if value else 0)
    return getattr(value, "ndim", 0)


def first_leaf(column: Column) -> tuple[object, int]:
    """The first single value in the column's deepest row, or 0 if that is empty; and that row's number of axes."""
    leaf = column[0] if isinstance(column, Ragged) else max(column, key=depth)
    axes = depth(leaf)
    for _ in range(axes):
        leaf = leaf[0] if len(leaf) else 0
    return leaf.item() if hasattr(leaf, "item") else leaf, axes


def lengths_of(column: Column) -> Array:
    """How many items each row has; -1 where it is no list."""
    if isinstance(column, Ragged):
        return column.lengths
    return np.array([len(value) if isinstance(value, Sized) and depth(value) else -1 for value in column], np.int64)


def read_lists(name: str, column: Column, int_rows: set[int] | None = None) -> Ragged:
    """Rows of numbers, or of equally shaped arrays of numbers. Whole numbers become int64.

    Those of a `Ragged` that int32 holds become that, since a table's column may be large.
    If only some rows have floats, all become floats, and the numbers of the others are added to `int_rows`.
    """
    if isinstance(column, Ragged):
        dtype = column.values.dtype
        if dtype is _INT64 or dtype.kind == "f":
            return column
        wide = np.int32 if np.can_cast(dtype, np.int32) else _INT64
        return Ragged(column.values.astype(wide, copy=False), column.offsets)
    if (quick := _quick_ints()(column)) is not None:
        return quick
    arrays = [as_numbers(value) for value in column]
    shape = next((array.shape[1:] for array in arrays if array is not None and array.size), ())
    filled = []
    for row, array in enumerate(arrays):
        if array is None or not array.ndim or (len(array) and array.shape[1:] != shape):
            remedy = f"Give a list of numbers, or of {list(shape)} arrays." if shape else "Give a list of numbers."
            raise RowError(row, DataError(f"{name} is {brief(column[row])}", remedy))
        if len(array):
            filled.append(array)
    floats = {array.dtype for array in filled if array.dtype.kind == "f"}
    dtype = np.result_type(np.float32, *floats) if floats else _INT64
    if floats and int_rows is not None:
        int_rows.update(row for row, array in enumerate(arrays) if array is not None and array.dtype.kind != "f")
    values = np.concatenate(filled, dtype=dtype, casting="unsafe") if filled else np.empty(0, dtype)
    return Ragged.from_lengths(values, [len(array) for array in arrays if array is not None])


@functools.cache
def _quick_ints() -> Callable[[object], Ragged | None]:
    from tokenway.core.python_ints import quick_ints  # Imports Numba, which a table's columns don't need.

    return quick_ints


def read_field(name: str, column: Column, field: Field) -> Ragged:
    """The flat values of a declared field: floats in its dtype, and whole numbers as `read_lists` gives them."""
    rows = _read_scalars(name, column) if field.align == "one" else read_lists(name, column)
    values = rows.values
    if values.dtype is _INT64 and field.dtype == "int64" and values.ndim == 1 and not field.shape:
        return rows
    is_float = field.is_float
    if len(values) and values.shape[1:] != field.shape:
        row = int(rows.rows_of(0))
        raise RowError(row, DataError(f"{name} is {brief(column[row])}", _remedy(field)))
    if len(values) and values.dtype.kind == "f" and not is_float:
        place = (values != np.trunc(values)).argmax() // field.width
        row = int(rows.rows_of(place))
        raise RowError(row, DataError(f"{name} is {brief(column[row])}", _remedy(field)))
    whole = np.int32 if values.dtype == np.int32 and isinstance(column, Ragged) else np.int64
    try:
        with np.errstate(over="raise"):
            flat = values.reshape(-1).astype(field.dtype if is_float else whole, copy=False)
    except FloatingPointError:
        place = int(np.where(np.isfinite(values), np.abs(values), 0).argmax())
        error = DataError(f"{name} holds {values.flat[place]}, which is too large for {field.dtype}", "Scale it down.")
        raise RowError(int(rows.rows_of(place // field.width)), error) from None
    return Ragged(flat, rows.offsets * field.width)


def _remedy(field: Field) -> str:
    if field.holds == "spans":
        return "Give (type, first, last) triples."
    if field.is_scalar:
        return "Give one number; for a class, a whole one."
    numbers = "numbers" if field.is_float else "whole numbers"
    if field.shape:
        return f"Give {list(field.shape)} {numbers} for each token."
    return f"Give one flat sequence of {numbers} per row."


def _read_scalars(name: str, column: Column) -> Ragged:
    values = None if isinstance(column, Ragged) else as_numbers(column)
    if values is None or values.ndim != 1:
        found = []
        for row, value in enumerate(column):
            if (number := as_numbers(value)) is None or number.ndim:
                raise RowError(row, DataError(f"{name} is {brief(value)}", _remedy(Field("int64", "one"))))
            found.append(number)
        values = np.array(found)
    return Ragged(values if values.dtype.kind == "f" else values.astype(np.int64), np.arange(len(values) + 1))


def as_numbers(value: object) -> Array | None:
    try:
        array = on_host(value)
    except (DataError, TypeError, RuntimeError):  # Uneven lists, or a list of tensors that NumPy can't read.
        return None
    return array if array.dtype.kind in "biuf" and not _has_huge_int(value, array) else None


def _has_huge_int(value: object, array: Array) -> bool:
    """Whether a whole number is beyond int64. NumPy would wrap it around, or make floats of its whole list."""
    while isinstance(value, (list, tuple)) and value:
        value = value[0]
    may_have = array.dtype == np.uint64 or (type(value) is int and array.dtype.kind == "f")
    return may_have and bool(((array >= 2**63) & (array < 2**64)).any())


def pad_nested(values: Sequence[object], fill: float, name: str) -> Array:
    """One array from numbers nested to one depth, with every axis padded at its end. Floats become float32."""
    parts = [_as_padded(value, fill, name) for value in values]
    full = [part for part in parts if part.size] or [max(parts, key=np.ndim)]
    if len({part.ndim for part in full}) > 1:
        raise DataError(f"{name} is nested to different depths", "Give every row's the same number of axes.")
    dtype = np.float32 if any(part.dtype.kind == "f" and part.size for part in full) else np.int64
    out = np.full((len(parts), *map(max, zip(*(part.shape for part in full), strict=True))), fill, dtype)
    for row, part in enumerate(parts):
        if part.size:
            out[row, ...][tuple(slice(size) for size in part.shape)] = part
    return out


def _as_padded(value: object, fill: float, name: str) -> Array:
    try:
        array = on_host([] if value is None else value)  # A filler row has None.
    except DataError:  # Lists of uneven length.
        assert isinstance(value, Sequence)
        return pad_nested(value, fill, name)
    if array.dtype.kind not in "biuf" or _has_huge_int(value, array):
        raise DataError(
            f"{name} holds {brief(value)}", "Give numbers that fit int64 or float32, or name the field in extras."
        )
    return array


def checked_ids(special_ids: object) -> tuple[int, ...]:
    if not isinstance(special_ids, Iterable):
        raise DataError(f"special_ids is {brief(special_ids)}", "Give a list of whole numbers.")
    return tuple(check_int("a special id", number, 0, 2**31 - 1) for number in special_ids)
