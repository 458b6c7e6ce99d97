"""Writing a column as an indexed pair."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import xxhash

from tokenway.core.files.checksums import FileFacts, write_file
from tokenway.core.ragged import Array, Ragged
from tokenway.store.columns.layout import DIALECT_CODES, HEADER, MAGIC, ROWS_AT_ONCE, exactly
from tokenway.store.columns.mapping import map_file
from tokenway.store.columns.pieces import piece_bytes, piece_checksums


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
    if dialect != "megatron":
        return
    if documents is None:
        for start in range(0, rows + 1, ROWS_AT_ONCE):
            yield np.arange(start, min(start + ROWS_AT_ONCE, rows + 1), dtype="<i8").data
    else:
        yield exactly(documents, "<i8").data
    if modes is not None:
        yield exactly(modes, "i1").data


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

    def pieces(self) -> dict[str, str]:
        """The checksums of the data's pieces, under that of the whole; nothing if it is one piece."""
        if self._size <= (piece := piece_bytes(self._size)):
            return {}
        return {self._checksum.hexdigest(): piece_checksums(map_file(Path(f"{self._prefix}.bin")), piece)}
