"""Parquet's bytes for columns of numbers, and of flat lists of them.

Arrow's writer works out two nesting levels for every value, which takes ten times as long as copying it. Here the
levels are written as runs, two for a row, and the values go out as they lie in memory.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import BinaryIO, NamedTuple

import numpy as np

from tokenway.core.errors import DataError
from tokenway.core.ragged import Array, Ragged
from tokenway.store.columns.layout import exactly

# These codes, and the numbers of the structures' fields below, are those of the format's parquet.thrift.
TYPES = {"int32": 1, "int64": 2, "float32": 4, "float64": 5}
_OPTIONAL, _REPEATED = 1, 2
_LIST = 3
_PLAIN, _RLE, _RLE_DICTIONARY = 0, 3, 8
_DATA_PAGE, _DICTIONARY_PAGE = 0, 2
_UNCOMPRESSED = 0
_MAGIC = b"PAR1"

_FIRST_AND_REST = np.array([0, 1], np.uint8)  # Repetition levels.
_EMPTY_LIST, _IN_LIST = 1, 3  # Definition levels.

_Struct = dict[int, object]
_Parts = list[bytes | memoryview]


class _Long(int):
    """Thrift's i64. A plain int is its i32."""


_THRIFT_TYPES: dict[type, int] = {int: 5, _Long: 6, str: 8, list: 9, dict: 12}


class Column(NamedTuple):
    """`dtype` is one of `TYPES`."""

    name: str
    dtype: np.dtype
    is_list: bool


def write_numbers(
    file: BinaryIO, columns: list[Column], chunks: Iterable[Mapping[str, Ragged]], metadata: Mapping[str, str]
) -> None:
    """A whole file with a row group for each chunk. It reads back as the table that Arrow would have written."""
    file.write(_MAGIC)
    groups, total = [], 0
    for chunk in chunks:
        start, rows = file.tell(), len(chunk[columns[0].name])
        written = [_write_column(file, column, chunk[column.name]) for column in columns]
        groups.append({1: written, 2: _Long(file.tell() - start), 3: _Long(rows)})
        total += rows
    schema = [{4: "schema", 5: len(columns)}, *(element for column in columns for element in _elements(column))]
    pairs = [{1: key, 2: value} for key, value in metadata.items()]
    footer = _thrift({1: 2, 2: schema, 3: _Long(total), 4: groups, 5: pairs, 6: "tokenway version 1"})
    file.write(footer + len(footer).to_bytes(4, "little") + _MAGIC)


def _elements(column: Column) -> list[_Struct]:
    """Its part of the schema. All is optional, as in Arrow's files, though nothing is missing."""
    leaf: _Struct = {1: TYPES[column.dtype.name], 3: _OPTIONAL}
    if not column.is_list:
        return [leaf | {4: column.name}]
    outer: _Struct = {3: _OPTIONAL, 4: column.name, 5: 1, 6: _LIST, 10: {_LIST: {}}}
    return [outer, {3: _REPEATED, 4: "list", 5: 1}, leaf | {4: "element"}]


def _write_column(file: BinaryIO, column: Column, rows: Ragged) -> _Struct:
    """Writes one data page, and returns the footer's entry for it."""
    start, values = file.tell(), np.ascontiguousarray(rows.values)
    # With a dictionary of 0, 1, 2 and so on, 16-bit ids are their own packed indices, and are not widened.
    entries = int(values.max(initial=0)) + 1 if values.dtype == np.uint16 else len(values)
    has_dictionary = 2 * entries < len(values)
    if has_dictionary:
        _write_page(file, _DICTIONARY_PAGE, {7: {1: entries, 2: _PLAIN}}, [np.arange(entries, dtype=column.dtype).data])
        eights = -(-len(values) // 8)
        encoding = _RLE_DICTIONARY
        data: _Parts = [bytes([16]), _varint(eights << 1 | 1), values.data, bytes(16 * eights - values.nbytes)]
    else:
        encoding, data = _PLAIN, [exactly(values, column.dtype).data]
    data_start = file.tell()
    count, levels = _list_levels(rows.lengths) if column.is_list else (len(rows), _runs([len(rows)], [1]))
    _write_page(file, _DATA_PAGE, {5: {1: count, 2: encoding, 3: _RLE, 4: _RLE}}, [levels, *data])
    size = _Long(file.tell() - start)
    entry: _Struct = {
        1: TYPES[column.dtype.name],
        2: sorted({_PLAIN, _RLE, encoding}),
        3: [column.name, "list", "element"] if column.is_list else [column.name],
        4: _UNCOMPRESSED,
        5: _Long(count),
        6: size,
        7: size,
        9: _Long(data_start),
    }
    return {2: _Long(0), 3: entry | {11: _Long(start)} if has_dictionary else entry}


def _write_page(file: BinaryIO, kind: int, header: _Struct, parts: _Parts) -> None:
    size = sum(memoryview(part).nbytes for part in parts)
    if size >= 2**31:
        raise DataError("a row has too many values for Parquet", "Keep each under 2 GiB.")
    file.writelines([_thrift({1: kind, 2: size, 3: size} | header), *parts])


def _list_levels(lengths: Array) -> tuple[int, bytes]:
    """How many levels there are, as an empty list has one too; and those of repetition, then those of definition."""
    counts = np.maximum(lengths, 1)
    total = int(counts.sum())
    repetition = _runs(
        np.column_stack([np.ones_like(counts), counts - 1]).ravel(), np.tile(_FIRST_AND_REST, len(counts))
    )
    if lengths.all():
        return total, repetition + _runs([total], [_IN_LIST])
    return total, repetition + _runs(counts, np.where(lengths, _IN_LIST, _EMPTY_LIST))


def _runs(counts: Array | list[int], levels: Array | list[int]) -> bytes:
    """Each level so many times: the size of it all, then for each run twice its count as a varint, and its level."""
    rest = np.asarray(counts, np.uint32) << 1
    width = len(_varint(int(rest.max())))
    table, is_used = np.empty((len(rest), width + 1), np.uint8), np.empty((len(rest), width + 1), bool)
    table[:, -1], is_used[:, -1] = levels, rest > 0
    for place in range(width):
        table[:, place], is_used[:, place] = rest.astype(np.uint8) | (rest > 127) * np.uint8(128), rest > 0
        rest >>= 7
    runs = table.ravel().compress(is_used.ravel()).tobytes()
    return len(runs).to_bytes(4, "little") + runs


def _thrift(value: object) -> bytes:
    """In Thrift's compact protocol. No number is negative, and a structure's fields ascend by less than 16."""
    if isinstance(value, int):
        return _varint(value << 1)
    if isinstance(value, str):
        return _varint(len(value.encode())) + value.encode()
    if isinstance(value, list):
        code = _THRIFT_TYPES[type(value[0]) if value else dict]
        head = bytes([len(value) << 4 | code]) if len(value) < 15 else bytes([0xF0 | code]) + _varint(len(value))
        return head + b"".join(map(_thrift, value))
    assert isinstance(value, dict)
    fields = zip([0, *value], value.items(), strict=False)
    parts = (bytes([(key - last) << 4 | _THRIFT_TYPES[type(item)]]) + _thrift(item) for last, (key, item) in fields)
    return b"".join(parts) + b"\0"


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)
