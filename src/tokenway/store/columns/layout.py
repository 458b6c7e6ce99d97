"""How a pair is laid out: `.bin` has the values back to back, and `.idx` says where each row lies."""

from __future__ import annotations

import struct

import numpy as np
from numpy.typing import DTypeLike

from tokenway.core.errors import DataError
from tokenway.core.ragged import Array

_INTEGER_CODES = {"uint8": 1, "int8": 2, "int16": 3, "int32": 4, "int64": 5, "uint16": 8}
DTYPE_CODES = _INTEGER_CODES | {"float64": 6, "float32": 7}  # Megatron's, and so those of our own shards.
DIALECT_CODES = {"megatron": DTYPE_CODES, "fairseq": _INTEGER_CODES | {"float64": 6, "uint32": 9, "uint64": 10}}
UINT16_VOCABULARY = 65_500  # From here on Megatron and fairseq take 32 bits, and some of their tools assume so.

# Magic, version, dtype code and rows; Megatron adds its documents plus one. Then int32 lengths and int64 byte starts;
# Megatron adds each document's first row as int64, and may add an int8 mode for each row.
HEADER = struct.Struct("<9sQBQ")
MAGIC = b"MMIDIDX\0\0"
ROWS_AT_ONCE = 1 << 15  # Of an index, so that its temporaries stay in the cache.

# A shard's line in the table that kernels read: its first row; the addresses of its lengths, starts and data, which are
# 0 until it is mapped; and in bytes, the size of its data and of one value.
FIRST_ROW, LENGTHS, STARTS, DATA, DATA_SIZE, VALUE_SIZE = range(6)


def exactly(values: Array, dtype: DTypeLike) -> Array:
    """`values` as `dtype`. One that would wrap or be rounded is an error."""
    target = np.dtype(dtype)
    if values.dtype == target:
        return values
    if np.can_cast(values.dtype, target) and target.itemsize > values.dtype.itemsize:
        return values.astype(target)
    if values.size and values.dtype.kind in "iu" and target.kind in "iu":  # Quicker than comparing each.
        limits = np.iinfo(target.char)
        if limits.min <= int(values.min()) and int(values.max()) <= limits.max:
            return values.astype(target)
    with np.errstate(invalid="ignore", over="ignore"):
        cast = values.astype(target)
        changed = cast != values
        if target.kind == "f":  # A large whole number equals its rounded float, so a float must make the way back.
            changed = (cast.astype(values.dtype) != values) & ~np.isnan(cast)
    if changed.any():
        raise DataError(f"the value {values[changed][0]} does not fit {target}", "Choose a dtype that holds it.")
    return cast
