"""Writing a column as an indexed pair: `.bin` (the values back to back) and `.idx` (where each row lies)."""

from __future__ import annotations

import hashlib
import struct
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash
from numpy.typing import DTypeLike

from tokenway.core.errors import DataError
from tokenway.core.ragged import Array, Ragged

DTYPE_CODES = {"uint8": 1, "int32": 4, "int64": 5, "float64": 6, "float32": 7, "uint16": 8}  # Those of our own shards.
_INTEGER_CODES = {"uint8": 1, "int8": 2, "int16": 3, "int32": 4, "int64": 5, "uint16": 8}
DIALECT_CODES = {
    "megatron": _INTEGER_CODES | DTYPE_CODES,
    "fairseq": _INTEGER_CODES | {"float64": 6, "uint32": 9, "uint64": 10},
}
UINT16_VOCABULARY = 65_500  # From here on Megatron and fairseq take 32 bits, and some of their tools assume so.

# Magic, version, dtype code and rows; Megatron adds its documents plus one. Then int32 lengths and int64 byte starts;
# Megatron adds each document's first row as int64, and may add an int8 mode for each row.
HEADER = struct.Struct("<9sQBQ")
MAGIC = b"MMIDIDX\0\0"
ROWS_AT_ONCE = 1 << 15  # Of an index, so that its temporaries stay in the cache.


class FileFacts(NamedTuple):
    size: int
    checksum: str


def damaged(path: object, cause: str) -> DataError:
    return DataError(f"the store is damaged: {cause}", "Copy it again, or run the job that wrote it again.", str(path))


def exactly(values: Array, dtype: DTypeLike) -> Array:
    """`values` as `dtype`. One that would wrap or be rounded is an error."""
    target = np.dtype(dtype)
    if values.dtype == target:
        return values
    if np.can_cast(values.dtype, target) and target.itemsize > values.dtype.itemsize:
        return values.astype(target)
    with np.errstate(invalid="ignore", over="ignore"):
        cast = values.astype(target)
        # A large whole number equals its rounded float, so floats must make the way back. NaN stays NaN.
        changed = (cast.astype(values.dtype) != values) & (cast == cast) if target.kind == "f" else cast != values
    if changed.any():
        raise DataError(f"the value {values[changed][0]} does not fit {target}", "Choose a dtype that holds it.")
    return cast


def index_parts(
    lengths: Array, dtype: np.dtype, dialect: str, documents: Array | None = None, modes: Array | None = None
) -> Iterator[bytes | memoryview]:
    """An index's bytes. By default each row is one document."""
    rows, done = len(lengths), 0
    yield HEADER.pack(MAGIC, 1, DIALECT_CODES[dialect][dtype.name], rows)
    if dialect == "megatron":
        yield struct.pack("<Q", rows + 1 if documents is None else len(documents))
    yield exactly(lengths, "<i4").data
    for start in range(0, rows, ROWS_AT_ONCE):
        sizes = np.multiply(lengths[start : start + ROWS_AT_ONCE], dtype.itemsize, dtype=np.int64)
        starts = np.cumsum(sizes) - sizes + done
        done = starts[-1] + sizes[-1]
        yield starts.data
    if dialect == "megatron":
        for start in range(0, rows + 1 if documents is None else 0, ROWS_AT_ONCE):
            yield np.arange(start, min(start + ROWS_AT_ONCE, rows + 1), dtype="<i8").data
        yield b"" if documents is None else exactly(documents, "<i8").data
        yield b"" if modes is None else exactly(modes, "i1").data


class ColumnWriter:
    """Appends rows to `{prefix}.bin`; `close` writes `{prefix}.idx`. Only a manifest has a use for checksums."""

    def __init__(self, prefix: Path, dtype: str, dialect: str = "megatron", *, has_checksum: bool = True) -> None:
        self._prefix, self._dtype, self._dialect = prefix, np.dtype(dtype), dialect
        self._lengths, self._size = [np.zeros(0, np.int32)], 0
        self._checksum, self._has_checksum = xxhash.xxh3_64(), has_checksum
        write_file(Path(f"{prefix}.bin"), [])

    def append(self, rows: Ragged) -> None:
        values = exactly(rows.values, self._dtype)
        with Path(f"{self._prefix}.bin").open("ab") as file:
            self._size += file.write(values.data)
        if self._has_checksum:
            self._checksum.update(values.data)
        self._lengths.append(rows.lengths.astype(np.int32) if len(values) < 2**31 else rows.lengths)

    def close(self, documents: Array | None = None, modes: Array | None = None) -> dict[str, FileFacts]:
        """The facts of both files, by suffix."""
        parts = index_parts(np.concatenate(self._lengths), self._dtype, self._dialect, documents, modes)
        index = write_file(Path(f"{self._prefix}.idx"), parts)
        return {"bin": FileFacts(self._size, self._checksum.hexdigest()), "idx": index}


def write_file(path: Path, parts: Iterable[bytes | memoryview]) -> FileFacts:
    path.parent.mkdir(parents=True, exist_ok=True)
    checksum = xxhash.xxh3_64()
    with path.open("wb") as file:
        for part in parts:
            file.write(part)
            checksum.update(part)
        return FileFacts(file.tell(), checksum.hexdigest())


def file_facts(path: Path) -> FileFacts:
    with path.open("rb") as file:
        return FileFacts(path.stat().st_size, hashlib.file_digest(file, xxhash.xxh3_64).hexdigest())
