"""Arrow's columns as ragged arrays and back, with no Python object for each value. Importing this loads pyarrow."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from tokenway.core.errors import DataError, RowError
from tokenway.core.ragged import Array, Ragged
from tokenway.rows.fields import KEPT_TEXT, Field
from tokenway.rows.kinds import KINDS
from tokenway.rows.schema import Schema
from tokenway.rows.serialized import SCHEMA_KEY, schema_from_json

if TYPE_CHECKING:
    from tokenway.rows.reading.columns import Columns

_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)
# What a tokenizer gives for a repeated sequence, such as negatives, has an inner list of its own length for each.
_LENGTHS_OF = {
    f"{sequence.prefix}{name}": sequence.lengths
    for kind in KINDS.values()
    for sequence in kind.sequences
    if sequence.lengths and sequence.prefix
    for name in ("input_ids", "attention_mask", "token_type_ids")
}


def depth_of(column: pa.DataType) -> int | None:
    """0 for a number, 1 for a list of numbers, and so on; None for any other type."""
    if isinstance(column, pa.BaseExtensionType):  # Such as a dataset's Array2D.
        return depth_of(column.storage_type)
    if isinstance(column, _LISTS):
        inner = 0 if pa.types.is_null(column.value_type) else depth_of(column.value_type)  # Every list is empty.
        return None if inner is None else inner + 1
    is_number = pa.types.is_integer(column) or pa.types.is_floating(column) or pa.types.is_boolean(column)
    return 0 if is_number else None


def is_text(column: pa.DataType) -> bool:
    if pa.types.is_dictionary(column):
        return is_text(column.value_type)
    return bool(pa.types.is_string(column) or pa.types.is_large_string(column) or pa.types.is_string_view(column))


def levels_of(column: pa.Array | pa.ChunkedArray, name: str) -> tuple[Array, list[Array]]:
    """A column of nested lists of numbers: all its numbers, and the lists' lengths at each depth, outermost first.

    Booleans become uint8, and float16 becomes float32. A null is a `RowError`.
    """
    import pyarrow.compute as pc  # Takes 40 ms, which writing need not pay.

    levels: list[Array] = []
    while True:
        if isinstance(column.type, pa.BaseExtensionType):
            column = column.cast(column.type.storage_type)
        if column.null_count:
            raise _null_error(column, levels, name)
        if not isinstance(column.type, _LISTS):
            break
        levels.append(as_array(pc.list_value_length(column)).astype(np.int64))
        column = pc.list_flatten(column)
    values = np.empty(0, np.int64) if pa.types.is_null(column.type) else as_array(column)
    return values.astype(np.float32) if values.dtype == np.float16 else values, levels


def as_array(column: pa.Array | pa.ChunkedArray) -> Array:
    """Numbers with no null; booleans become uint8. Arrow's own way would import pandas, which takes 0.3 s."""
    if pa.types.is_boolean(column.type):
        column = column.cast(pa.uint8())
    if isinstance(column, pa.ChunkedArray):
        column = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    return np.from_dlpack(column)


def as_column(numbers: Array) -> pa.Array:
    """The inverse of `as_array`, for the same reason."""
    buffer = pa.py_buffer(np.ascontiguousarray(numbers))
    return pa.Array.from_buffers(pa.from_numpy_dtype(numbers.dtype), len(numbers), [None, buffer])


def numbers_of(column: pa.Array | pa.ChunkedArray, name: str) -> tuple[Field, Ragged]:
    """A column that has a `depth_of`, flat, with what its type shows: `one` or a `list`, its dtype and its shape.

    Inner lists that differ in length are a `RowError`.
    """
    values, levels = levels_of(column, name)
    if not levels:
        return Field(values.dtype.name, "one"), Ragged(values, np.arange(len(values) + 1))
    shape = []
    for depth, lengths in enumerate(levels[1:], 1):
        size = int(lengths[0]) if len(lengths) else 1
        if (is_wrong := (lengths != size) | (lengths == 0)).any():
            place = int(is_wrong.argmax())
            cause = f"{name} has an inner list of {lengths[place]} values, and the first has {size}"
            error = DataError(cause, "Give all inner lists one length, of at least 1.")
            raise RowError(_row_of(place, levels[:depth]), error)
        shape.append(size)
    field = Field(values.dtype.name, "list", shape=tuple(shape))
    return field, Ragged.from_lengths(values, levels[0] * field.width)


def text_of(column: pa.Array | pa.ChunkedArray, name: str) -> tuple[Field, Ragged]:
    """A column that `is_text`, as UTF-8 bytes. A null is a `RowError`."""
    if column.null_count:
        raise _null_error(column, [], name)
    strings = column.cast(pa.large_string())
    if isinstance(strings, pa.ChunkedArray):
        strings = strings.combine_chunks()
    _, offsets, data = strings.buffers()
    edges = np.frombuffer(offsets, np.int64, len(strings) + 1, 8 * strings.offset)
    return KEPT_TEXT, Ragged(np.frombuffer(data or b"", np.uint8)[edges[0] : edges[-1]], edges - edges[0])


def columns_in(table: pa.Table, names: Iterable[str]) -> Columns:
    """These columns as `settle` takes them: arrays where Arrow's buffers allow that, and else Python's values."""
    columns: Columns = {}
    for name in names:
        try:
            columns |= _as_arrays(table[name], name) or {name: table[name].to_pylist()}
        except RowError:  # A null or an uneven list, which is an error only if the column must be numbers.
            columns[name] = table[name].to_pylist()
    return columns


def to_arrow(field: Field, rows: Ragged) -> pa.Array:
    """The inverse of `numbers_of` and `text_of`. JSON is a string."""
    if field.is_scalar:
        return pa.array(rows.values)
    if len(rows.values) >= 2**31:
        raise DataError("some rows have too many values for Arrow", "Keep each under 2^31.")
    offsets = (rows.offsets // field.width).astype(np.int32)
    if field.align == "one":
        return pa.StringArray.from_buffers(len(rows), pa.py_buffer(offsets), pa.py_buffer(rows.values))
    items = pa.array(rows.values)
    for size in reversed(field.shape):
        items = pa.FixedSizeListArray.from_arrays(items, size)
    return pa.ListArray.from_arrays(offsets, items)


def schema_in(table: pa.Schema) -> Schema | None:
    """What `convert` recorded of these columns; None for another's table, or one that has lost a field of its kind.

    It has no field for a column that was added since, nor for the extras of the first release's files. A field that
    holds `json` has the value's text in a string column.
    """
    if (text := (table.metadata or {}).get(SCHEMA_KEY.encode())) is None:
        return None
    try:
        schema = schema_from_json(text)
    except DataError:
        raise
    except ValueError as error:
        raise DataError(f"the schema in its metadata can't be read ({error})", "Convert the data again.") from None
    fields = schema.fields or schema.rules.usual_fields
    present = {name: fields[name] for name in table.names if name in fields}
    return dataclasses.replace(schema, fields=present) if present.keys() >= schema.rules.fields.keys() else None


def _as_arrays(column: pa.ChunkedArray, name: str) -> Columns | None:
    depth = depth_of(column.type)
    if depth is None:
        return None
    if depth == 2 and name in _LENGTHS_OF:
        values, (counts, lengths) = levels_of(column, name)
        occurrences = Ragged.from_lengths(lengths, counts)
        return {name: Ragged.from_lengths(values, occurrences.sums()), _LENGTHS_OF[name]: occurrences}
    field, flat = numbers_of(column, name)
    if field.dtype == "uint64" and flat.values.max(initial=0) >= 2**63:  # Such as hashes, which int64 would wrap.
        return None
    if field.is_scalar:
        return {name: flat.values}
    return {name: Ragged(flat.values.reshape(-1, *field.shape), flat.offsets // field.width)}


def _null_error(column: pa.Array | pa.ChunkedArray, levels: list[Array], name: str) -> RowError:
    place = int(np.asarray(column.is_null()).argmax())
    return RowError(_row_of(place, levels), DataError(f"{name} holds a null", "Give it a value, or remove the row."))


def _row_of(place: int, levels: list[Array]) -> int:
    """The row that holds an item of the innermost of these lists."""
    for lengths in reversed(levels):
        place = int(np.searchsorted(np.cumsum(lengths), place, side="right"))
    return place
