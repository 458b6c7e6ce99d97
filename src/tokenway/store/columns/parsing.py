"""Reading an indexed pair: ours, Megatron's or fairseq's. The dialects share their magic, but not their size."""

from __future__ import annotations

import struct

import numpy as np

from tokenway.core.errors import DataError
from tokenway.core.ragged import Array
from tokenway.store.columns.column import Bytes, Column
from tokenway.store.columns.layout import DIALECT_CODES, HEADER, MAGIC
from tokenway.store.columns.mapping import announce_array
from tokenway.store.damage import damaged

MAX_ROWS = 1 << 32

# Magic, version, dtype code, bytes per value, rows and dimensions; old Megatron adds its documents plus one.
_LEGACY_HEADER = struct.Struct("<8s5Q")
_LEGACY_MAGIC = b"TNTIDX\0\0"
_FLOAT_CODES = (6, 7)  # Their widths differ between the tools, and between Megatron's releases.
_DTYPES = {dialect: {code: name for name, code in codes.items()} for dialect, codes in DIALECT_CODES.items()}


def parse_pair(index: Array, data: Bytes, prefix: str) -> Column:
    announce_array(index[:64])
    head = index[:64].tobytes()
    if head.startswith(MAGIC) and len(head) >= HEADER.size:
        return _parse_mapped(head, index, data, prefix)
    if head.startswith(_LEGACY_MAGIC) and len(head) >= _LEGACY_HEADER.size:
        return _parse_legacy(head, index, data, prefix)
    if head.startswith(b"HUFFIDX"):
        remedy = "Binarize the text again with --dataset-impl mmap."
        raise DataError("fairseq's Huffman form can't be read in place", remedy, f"{prefix}.idx")
    raise damaged(f"{prefix}.idx", "this file does not start with a whole Megatron or fairseq header")


def _parse_mapped(head: bytes, index: Array, data: Bytes, prefix: str) -> Column:
    _, version, code, rows = HEADER.unpack_from(head)
    _check_header(version, rows, prefix)
    start, dialect, documents, modes = HEADER.size, "fairseq", None, None
    if len(index) != start + 12 * rows:
        start, dialect, count = start + 8, "megatron", int.from_bytes(head[start : start + 8], "little")
        end = start + 12 * rows + 8 * count
        if not count or len(index) not in (end, end + rows):
            raise _wrong_size(index, rows, prefix)
        documents = np.frombuffer(index, "<i8", count, start + 12 * rows)
        modes = index[end:].view(np.int8) if len(index) > end else None
    lengths, starts = np.frombuffer(index, "<i4", rows, start), np.frombuffer(index, "<i8", rows, start + 4 * rows)
    dtype = _dtype(code, dialect, _float_width(code, lengths, data), prefix)
    return Column(f"{prefix}.bin", f"{prefix}.idx", data, dtype, lengths, starts, dialect, 0, documents, modes)


def _parse_legacy(head: bytes, index: Array, data: Bytes, prefix: str) -> Column:
    _, version, code, width, rows, dimensions = _LEGACY_HEADER.unpack_from(head)
    _check_header(version, rows, prefix)
    start, dialect, documents = _LEGACY_HEADER.size, "fairseq", None
    size = 8 * (2 * (rows + 1) + dimensions)
    if len(index) != start + size:
        start, dialect, count = start + 8, "megatron", int.from_bytes(head[start : start + 8], "little")
        if not count or len(index) != start + size + 8 * count:
            raise _wrong_size(index, rows, prefix)
        documents = np.frombuffer(index, "<i8", count, start + size)
    if dimensions != rows:
        raise DataError("the rows have several dimensions", "Give data with one sequence a row.", f"{prefix}.idx")
    dtype = _dtype(code, dialect, 4 if width == 4 else 8, prefix)
    first_dimensions, offsets, lengths = np.split(
        np.frombuffer(index, "<i8", size // 8, start), [rows + 1, 2 * rows + 2]
    )
    is_sound = (
        dtype.itemsize == width
        and first_dimensions[-1] == rows  # First, so that a file of zeros is refused without being read.
        and np.array_equal(first_dimensions, np.arange(rows + 1))
        and 0 <= lengths.min(initial=0) <= lengths.max(initial=0) < 2**31
        and np.array_equal(np.diff(offsets), lengths)
        and offsets[0] == 0
    )
    if not is_sound:
        raise damaged(f"{prefix}.idx", "its offsets, lengths and dtype disagree")
    shift = int(dialect == "fairseq")  # A relic of Lua, which counts from 1.
    starts = offsets[:-1] * width
    return Column(
        f"{prefix}.bin", f"{prefix}.idx", data, dtype, lengths.astype(np.int32), starts, dialect, shift, documents
    )


def _check_header(version: int, rows: int, prefix: str) -> None:
    if version != 1:
        raise damaged(f"{prefix}.idx", f"the index has version {version}, and only version 1 exists")
    if rows > MAX_ROWS:
        raise damaged(f"{prefix}.idx", f"the index claims {rows:,} rows, over the limit of {MAX_ROWS:,}")


def _wrong_size(index: Array, rows: int, prefix: str) -> DataError:
    cause = f"{len(index):,} bytes is the size of neither Megatron's nor fairseq's index of {rows:,} rows"
    return damaged(f"{prefix}.idx", cause)


def _float_width(code: int, lengths: Array, data: Bytes) -> int:
    """What the data's size shows; where there is none, what Megatron means today."""
    if code not in _FLOAT_CODES or not len(data):
        return 4 if code == DIALECT_CODES["megatron"]["float32"] else 8
    return 4 if len(data) < 8 * lengths.sum(dtype=np.int64) else 8


def _dtype(code: int, dialect: str, float_width: int, prefix: str) -> np.dtype:
    if code in _FLOAT_CODES:
        return np.dtype(f"<f{float_width}")
    if code not in _DTYPES[dialect]:
        raise damaged(f"{prefix}.idx", f"{dialect} has no dtype with the code {code}")
    return np.dtype(_DTYPES[dialect][code])
