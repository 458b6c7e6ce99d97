"""Going through a view's tokens in bounded runs, and hashing and comparing them where they lie.

Hashes and comparisons are of values, so the same ids agree whatever dtype a store keeps them in.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from tokenway.core.errors import DataError
from tokenway.core.jit import kernel, pointer
from tokenway.core.ragged import Array, Ragged
from tokenway.rows.located import Spans
from tokenway.views.view import View

TOKENS_AT_ONCE = 1 << 22
MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)  # Odd, so multiplying by it loses no bit.
_ROW_COST = 16  # In tokens. It bounds a run of short rows too.


def check_whole_rows(view: View, action: str) -> None:
    """Each row must be one example, which is there once."""
    if view.form.is_packed or view.form.is_joined:
        raise DataError(f"{action} can't take packs or windows", "Give the rows that they were made from.")
    if view.form.is_mixed:
        cause = f"{action} can't take a mix, which repeats rows to meet its weights"
        raise DataError(cause, "Give each source, or their concat, and then mix.")


def runs(tokens: Array) -> Iterator[slice]:
    """Consecutive rows with about `TOKENS_AT_ONCE` of these tokens, and at least one row."""
    ends = np.cumsum(tokens + _ROW_COST, dtype=np.int64)
    start = 0
    while start < len(ends):
        stop = int(np.searchsorted(ends, ends[start] + TOKENS_AT_ONCE, side="right"))
        yield slice(start, stop)
        start = stop


def sequences_of(view: View, rows: Array) -> Iterator[tuple[Spans, Array]]:
    """The ids of each of the kind's sequences, and the place in `rows` of each. Choices and negatives come apart."""
    fields, places = view.pieces(rows).fields, np.arange(len(rows))
    for sequence in view.schema.rules.sequences:
        ids = fields[sequence.ids]
        if sequence.lengths is None:
            yield ids, places
            continue
        lengths = fields[sequence.lengths].astype(np.int64).read()
        owners, before = places.repeat(lengths.lengths), Ragged.from_lengths(lengths.values, lengths.values).offsets
        yield ids[owners].within(before[:-1] - before[lengths.offsets[owners]], lengths.values), owners


def hashes_of(fields: list[Spans]) -> Array:
    """uint64, one for each row, of all these fields' values."""
    hashes = np.zeros(len(fields[0].lengths), np.uint64)
    for spans in fields:
        _add_to_hashes(spans.addresses, spans.lengths, spans.dtype.type, hashes)
    return hashes


def are_equal(these: list[Spans], those: list[Spans]) -> Array:
    """For each row, whether it has the same values on both sides, in every field."""
    is_equal = np.ones(len(these[0].lengths), np.bool_)
    for one, other in zip(these, those, strict=True):
        is_equal &= one.lengths == other.lengths
        _compare(one.addresses, one.dtype.type, other.addresses, other.dtype.type, one.lengths, is_equal)
    return is_equal


@kernel
def _add_to_hashes(addresses: Array, lengths: Array, dtype: type, hashes: Array) -> None:
    for row in range(len(hashes)):
        values, state = pointer(addresses[row], dtype), (hashes[row] + np.uint64(lengths[row])) * MULTIPLIER
        for place in range(lengths[row]):
            state = (state ^ (state >> np.uint64(32)) ^ np.uint64(values[place])) * MULTIPLIER
        hashes[row] = state


@kernel
def _compare(these: Array, dtype: type, those: Array, other_dtype: type, lengths: Array, is_equal: Array) -> None:
    """Reads only the rows that are equal so far, whose lengths agree."""
    for row in range(len(is_equal)):
        if is_equal[row]:
            one, other, differences = pointer(these[row], dtype), pointer(those[row], other_dtype), 0
            for place in range(lengths[row]):
                differences += one[place] != other[place]
            is_equal[row] = differences == 0
