"""A column: Megatron's indexed pair, `.bin` (the values back to back) and `.idx` (where each row lies)."""

from __future__ import annotations

import hashlib
import struct
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash

from tokenway.core.errors import DataError
from tokenway.core.ragged import Array, Ragged

DTYPE_CODES = {"uint8": 1, "int32": 4, "int64": 5, "float64": 6, "float32": 7, "uint16": 8}

# Magic, version, dtype code, rows, documents plus one. Then int32 lengths, int64 byte starts, int64 document starts.
_HEADER = struct.Struct("<9sQBQQ")
_MAX_READ_BYTES = 1 << 13  # A process can map only some 65,000 files, so tiny ones are read.
_MAGIC = b"MMIDIDX\0\0"


class FileFacts(NamedTuple):
    size: int
    checksum: str


def damaged(path: object, cause: str) -> DataError:
    return DataError(f"the store is damaged: {cause}", "Copy it again, or run prepare again.", str(path))


def index_size(rows: int) -> int:
    return _HEADER.size + 12 * rows + 8 * (rows + 1)


class ColumnWriter:
    """Appends rows to `{prefix}.bin`; `close` writes `{prefix}.idx`. Each row is one document."""

    def __init__(self, prefix: Path, dtype: str) -> None:
        self._prefix, self._dtype = prefix, np.dtype(dtype)
        self._lengths = [np.zeros(0, np.int64)]
        self._checksum = xxhash.xxh3_64()
        Path(f"{prefix}.bin").write_bytes(b"")

    def append(self, rows: Ragged) -> None:
        values = rows.values.astype(self._dtype, copy=False)
        if values is not rows.values and self._dtype.kind != "f" and not np.array_equal(values, rows.values):
            raise OverflowError(f"{self._prefix}: a value does not fit {self._dtype}")
        with Path(f"{self._prefix}.bin").open("ab") as file:
            file.write(values.data)
        self._checksum.update(values.data)
        self._lengths.append(rows.lengths)

    def close(self) -> dict[str, FileFacts]:
        """The facts of both files, by suffix."""
        lengths = np.concatenate(self._lengths)
        sizes = lengths * self._dtype.itemsize
        header = _HEADER.pack(_MAGIC, 1, DTYPE_CODES[self._dtype.name], len(lengths), len(lengths) + 1)
        arrays = (lengths.astype("<i4"), np.cumsum(sizes) - sizes, np.arange(len(lengths) + 1, dtype="<i8"))
        index = write_file(Path(f"{self._prefix}.idx"), [header, *(array.tobytes() for array in arrays)])
        return {"bin": FileFacts(int(sizes.sum()), self._checksum.hexdigest()), "idx": index}


def write_file(path: Path, parts: Iterable[bytes]) -> FileFacts:
    contents = b"".join(parts)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(contents)
    return FileFacts(len(contents), xxhash.xxh3_64_hexdigest(contents))


def file_facts(path: Path) -> FileFacts:
    with path.open("rb") as file:
        return FileFacts(path.stat().st_size, hashlib.file_digest(file, xxhash.xxh3_64).hexdigest())


class Column:
    """A mapped pair. Its rows are checked against the size of `.bin` as they are read."""

    def __init__(self, prefix: Path, dtype: str, rows: int) -> None:
        self.prefix, self.dtype = prefix, np.dtype(dtype)
        self.data, index = _map(Path(f"{prefix}.bin")), _map(Path(f"{prefix}.idx"))
        expected = _HEADER.pack(_MAGIC, 1, DTYPE_CODES[dtype], rows, rows + 1)
        if len(index) != index_size(rows) or index[: _HEADER.size].tobytes() != expected:
            raise damaged(f"{prefix}.idx", "this index is not the one that the manifest describes")
        self.lengths = np.frombuffer(index, "<i4", rows, _HEADER.size)
        self.starts = np.frombuffer(index, "<i8", rows, _HEADER.size + 4 * rows)

    def __getitem__(self, row: int) -> Array:
        start, length = int(self.starts[row]), int(self.lengths[row])
        if min(start, length) < 0 or start + length * self.dtype.itemsize > len(self.data):
            raise damaged(f"{self.prefix}.idx", f"row {row} lies outside the data")
        return np.frombuffer(self.data, self.dtype, length, start)


def _map(path: Path) -> Array:
    """Python's own `mmap` would hold a file descriptor for each of a store's thousands of files."""
    try:
        if path.stat().st_size <= _MAX_READ_BYTES:
            return np.frombuffer(path.read_bytes(), np.uint8)
        import pyarrow

        with pyarrow.memory_map(str(path)) as file:
            return np.frombuffer(file.read_buffer(), np.uint8)
    except OSError as error:
        remedy = "If the store was replaced, open it again; if it has very many shards, raise vm.max_map_count."
        raise DataError(f"the file can't be mapped: {error}", remedy, str(path)) from None
