"""One field of one shard, wherever its bytes lie."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from tokenway.core.errors import DataError
from tokenway.core.ragged import Array, Ragged
from tokenway.store.columns.layout import ROWS_AT_ONCE, exactly
from tokenway.store.damage import damaged

_MAPPED_AT_ONCE = 1 << 16  # What Linux maps around a byte that is touched.


class Bytes(Protocol):
    """A file whose slices are uint8 arrays: a mapped one, or a remote one that is fetched as it is sliced."""

    def __len__(self) -> int: ...

    def __getitem__(self, part: slice, /) -> Array: ...


@dataclass
class Column:
    """Rows that lie back to back in `data`. Until `check` has passed, the index is not trusted.

    Attributes:
        data_file, index_file: for messages.
        lengths, starts: of each row: int32 in values, and int64 in bytes.
        dialect: `megatron` or `fairseq`, for an indexed pair.
        shift: what was added to each value before it was stored.
        documents, modes: Megatron's: each document's first row and then the number of rows; each row's mode.
    """

    data_file: str
    index_file: str
    data: Bytes
    dtype: np.dtype
    lengths: Array
    starts: Array
    dialect: str = ""
    shift: int = 0
    documents: Array | None = None
    modes: Array | None = None
    is_checked: bool = False

    @classmethod
    def of(cls, rows: Ragged, file: object) -> Column:
        """Rows that need no index on disk."""
        values, lengths = np.ascontiguousarray(rows.values), rows.lengths
        if lengths.max(initial=0) >= 2**31:
            raise DataError(f"a row has {lengths.max():,} tokens", "Keep each row under 2^31.", str(file))
        starts = rows.offsets[:-1] * values.itemsize
        data = values.view(np.uint8)
        return cls(str(file), str(file), data, values.dtype, lengths.astype(np.int32), starts, is_checked=True)

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, row: int) -> Array:
        """As stored, with no copy."""
        start, length = int(self.starts[row]), int(self.lengths[row])
        stop = start + length * self.dtype.itemsize
        if min(start, length) < 0 or stop > len(self.data):
            raise damaged(self.index_file, f"row {row} lies outside the data")
        return self.data[start:stop].view(self.dtype)

    def read(self, start: int, stop: int) -> Ragged:
        """Consecutive rows as stored, with no copy of their values."""
        self.check()
        end = self.starts[stop] if stop < len(self) else len(self.data)
        edges = np.append(self.starts[start:stop], end)
        data = self.data[edges[0] : end]
        data[::_MAPPED_AT_ONCE].max(initial=0)  # A write from pages that aren't mapped yet takes half as long again.
        return Ragged(data.view(self.dtype), (edges - edges[0]) >> (self.dtype.itemsize.bit_length() - 1))

    def decoded(self, stored: Array, dtype: np.dtype) -> Array:
        """The values that `stored` stands for."""
        try:
            values = exactly(stored, dtype)
        except DataError as error:
            raise error.at(self.data_file) from None
        return values - self.shift if self.shift else values

    def check(self) -> None:
        """The rows cover the data exactly, in order."""
        if self.is_checked:
            return
        end = 0
        for first in range(0, len(self), ROWS_AT_ONCE):
            lengths, starts = self.lengths[first : first + ROWS_AT_ONCE], self.starts[first : first + ROWS_AT_ONCE]
            ends = np.multiply(lengths, self.dtype.itemsize, dtype=np.int64)
            ends += starts
            if lengths.min() < 0 or starts[0] != end or (starts[1:] != ends[:-1]).any():
                row = first + np.argmax((lengths < 0) | (starts != np.append(end, ends[:-1])))
                raise damaged(self.index_file, f"the rows' offsets and lengths don't cover the data, at row {row}")
            end = int(ends[-1])
        if end != len(self.data):
            cause = f"this file has {len(self.data):,} bytes, and the rows in {self.index_file} add up to {end:,}"
            raise damaged(self.data_file, cause)
        if self.documents is not None:
            self._check_documents(self.documents)
        self.is_checked = True

    def _check_documents(self, documents: Array) -> None:
        parts = (documents[first : first + ROWS_AT_ONCE + 1] for first in range(0, len(documents), ROWS_AT_ONCE))
        if documents[0] != 0 or documents[-1] != len(self) or any((part[1:] < part[:-1]).any() for part in parts):
            raise damaged(self.index_file, "the documents don't run in order from the first row to the last")
