"""The kernel that copies rows from wherever they lie into a batch."""

from __future__ import annotations

from typing import Any

import numpy as np

from tokenway.core.batch import IGNORE
from tokenway.core.jit import kernel, pointer, subroutine
from tokenway.core.ragged import Array

# The dtypes that `_widen` reads, by their size in bytes.
ITEM_TYPES = {2: np.dtype(np.uint16), 4: np.dtype(np.int32), 8: np.dtype(np.int64)}


@kernel
def gather_padded(
    ids: Array,
    id_size: int,
    labels: Array,
    label_size: int,
    lengths: Array,
    pad_id: int,
    pad_left: bool,
    out: Array,
) -> None:
    """Write every element of `out`, int64 `[3, B, L]`: input ids, attention mask, labels; `[4, B, L]` adds positions.

    `ids` and `labels` hold each row's address, and no length is over L.
    """
    width = out.shape[2]
    for row in range(len(lengths)):
        length = lengths[row]
        first = width - length if pad_left else 0
        padding = 0 if pad_left else length
        _widen(ids[row], id_size, out[0, row, first : first + length])
        _fill(out[0, row, padding : padding + width - length], pad_id)
        _fill(out[1, row, first : first + length], 1)
        _fill(out[1, row, padding : padding + width - length], 0)
        _widen(labels[row], label_size, out[2, row, first : first + length])
        # With padding on the left, the first token would be predicted from padding.
        _fill(out[2, row, padding : padding + width - length + (first > 0)], IGNORE)
        if len(out) > 3:
            for column in range(width):
                out[3, row, column] = max(column - first, 0) * out[1, row, column]


@subroutine
def _widen(address: int, itemsize: int, target: Array) -> None:
    if itemsize == 2:
        _copy(pointer(address, np.uint16), target)
    elif itemsize == 4:
        _copy(pointer(address, np.int32), target)
    else:
        _copy(pointer(address, np.int64), target)


@subroutine(inline="always")
def _copy(source: Any, target: Array) -> None:
    for i in range(len(target)):
        target[i] = source[i]


@subroutine
def _fill(target: Array, value: int) -> None:
    for i in range(len(target)):
        target[i] = value
