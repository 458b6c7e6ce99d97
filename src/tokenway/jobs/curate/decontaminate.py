"""Leaving out the rows that share an n-gram with held-out data."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import cast

import numpy as np

from tokenway.core.errors import DataError, check_int, strict_options
from tokenway.core.ragged import Array, Ragged
from tokenway.jobs.curate.boilerplate import added_pieces, covered_by
from tokenway.jobs.curate.ngrams import NGrams
from tokenway.jobs.curate.scanning import check_whole_rows, hashes_of, runs, sequences_of
from tokenway.rows.batch import Losses
from tokenway.rows.kinds import KindName
from tokenway.rows.located import MappedRows, Spans
from tokenway.rows.reading.settle import Alignments
from tokenway.views.combined import check_same_tokens
from tokenway.views.inputs import RowsLike, as_view
from tokenway.views.subset import Masked, losses_without
from tokenway.views.view import View

HeldOut = View | MappedRows | Iterable[View | MappedRows | Mapping[str, object]]

# Text is boilerplate if enough rows have it: most of them, or some of them and a share of one held-out set.
_COMMON_ROWS = 10
_COMMON_SHARE = 0.5
_COMMON_HELD_OUT_SHARE = 0.1


@strict_options
def decontaminate(
    rows: RowsLike,
    against: HeldOut,
    n: int = 13,
    *,
    kind: KindName | None = None,
    extras: Collection[str] = (),
    align: Alignments | None = None,
) -> Decontaminated:
    """Drop the rows that share a run of `n` token ids with held-out data, such as a benchmark. `losses` counts them.

    Every sequence of a row is searched, whether it is trained or not. Boilerplate doesn't count toward `n`: special
    tokens, a chat template's own words, and text that many rows have, such as a system prompt. docs/curating.md has
    the rule.

    Args:
        against: the held-out rows, of any kind but from the same tokenizer; or a list of such stores and views.
        kind, extras, align: for `rows` that are a list, as in `collate`.
    """
    source, sets, n = as_view(rows, kind, extras, align), _held_out_sets(against), check_int("n", n, 1, 2**31 - 1)
    for view in (source, *sets):
        check_whole_rows(view, "decontaminate")
    try:
        check_same_tokens([source, *sets])
    except DataError as error:
        raise DataError("the same ids stand for other tokens in the rows", error.remedy, "against") from None
    sequences, row_of_sequence = _read(sets)
    is_own = ~covered_by(added_pieces([source, *sets]), sequences.values)
    ngrams = NGrams(sequences, is_own, n)
    held_rows, set_sizes = row_of_sequence[ngrams.owners], np.array([len(view) for view in sets])
    if not len(held_rows):
        raise DataError(
            f"no held-out row has {n} tokens, so no row that quotes one would be found", "Give a smaller n."
        )
    short = np.delete(np.arange(set_sizes.sum()), held_rows)

    tokens, as_stored = source.sizes().sum(axis=0), source.in_stored_order(np.arange(len(source)))
    found, counts = ngrams.find(source, as_stored, tokens[as_stored])
    is_widespread = (counts > _COMMON_SHARE * len(source)) | _is_common(ngrams.numbers, held_rows, set_sizes)
    common = np.flatnonzero(is_widespread & (counts >= _COMMON_ROWS))
    is_common = _inside(ngrams.starts[common], ngrams.stops[common], len(is_own))
    if len(common):  # Each longer n-gram holds one of the first, so only the rows that were found can have one.
        found, _ = NGrams(sequences, is_own & ~is_common, n).find(source, found, tokens[found])
    if len(short):
        hashes, sizes = np.zeros(set_sizes.sum(), np.uint64), np.zeros(set_sizes.sum(), np.int64)
        np.add.at(hashes, row_of_sequence, hashes_of([Spans.of(sequences)]))
        np.add.at(sizes, row_of_sequence, sequences.lengths)
        alike = as_stored[np.isin(tokens[as_stored], sizes[short])]
        found = np.union1d(found, alike[np.isin(_row_hashes(source, alike, tokens[alike]), hashes[short])])
    kept = np.delete(np.arange(len(source)), found)
    return Decontaminated(source, kept, losses_without(source, found), len(short), _passages(sequences, is_common))


class Decontaminated(Masked):
    """The rows in which no held-out n-gram was found.

    Attributes:
        too_short: how many held-out rows have no sequence of `n` tokens, so that only exact copies were looked for.
        common: the ids of each passage that was taken for boilerplate because so many rows have it.
    """

    def __init__(self, source: View, kept: Array, lost: Losses, too_short: int, common: list[list[int]]) -> None:
        super().__init__(source, kept, lost)
        self._remake = functools.partial(Decontaminated, source, kept, lost, too_short, common)
        self.too_short, self.common = too_short, common


def _held_out_sets(against: HeldOut) -> list[View]:
    is_several = isinstance(against, list | tuple) and against and isinstance(against[0], View | MappedRows)
    try:
        return [as_view(one) for one in cast("Sequence[RowsLike]", against if is_several else [against])]
    except DataError as error:
        raise error.at("against") from None


def _read(sets: list[View]) -> tuple[Ragged, Array]:
    """Every held-out sequence, and its row, counted through all the sets."""
    sequences, rows, first = [Ragged.from_rows([], np.int64)], [np.empty(0, np.int64)], 0
    for view in sets:
        for run in runs(view.sizes().sum(axis=0)):
            for spans, places in sequences_of(view, np.arange(run.start, run.stop)):
                sequences.append(spans.astype(np.int64).read())
                rows.append(first + run.start + places)
        first += len(view)
    return Ragged.concatenate(sequences), np.concatenate(rows)


def _row_hashes(view: View, rows: Array, tokens: Array) -> Array:
    """For each of `rows`, which have so many `tokens`, the sum of its sequences' hashes."""
    hashes = np.zeros(len(rows), np.uint64)
    for run in runs(tokens):
        for spans, places in sequences_of(view, rows[run]):
            np.add.at(hashes, run.start + places, hashes_of([spans]))
    return hashes


def _is_common(numbers: Array, rows: Array, set_sizes: Array) -> Array:
    """For each held-out n-gram, given its number and its row: whether enough rows of its own set have it."""
    is_common, ends = np.zeros(len(numbers), np.bool_), np.cumsum(set_sizes)
    for size, end in zip(set_sizes.tolist(), ends.tolist(), strict=True):
        places = np.flatnonzero((rows >= end - size) & (rows < end))
        pairs = np.sort(numbers[places] * end + rows[places])
        counts = np.bincount(pairs[np.diff(pairs, prepend=-1) != 0] // max(end, 1))
        is_common[places] = counts[numbers[places]] >= max(_COMMON_ROWS, _COMMON_HELD_OUT_SHARE * size)
    return is_common


def _inside(starts: Array, stops: Array, size: int) -> Array:
    """For each of `size` places, whether it is in one of these stretches."""
    return np.cumsum(np.bincount(starts, minlength=size + 1) - np.bincount(stops, minlength=size + 1))[:size] > 0


def _passages(sequences: Ragged, is_marked: Array) -> list[list[int]]:
    """Each distinct run of marked tokens."""
    places = np.flatnonzero(is_marked)
    is_first = (np.diff(places, prepend=-2) > 1) | np.isin(places, sequences.offsets)
    passages = Ragged(sequences.values[places], np.append(np.flatnonzero(is_first), len(places)))
    return [list(passage) for passage in dict.fromkeys(map(tuple, passages.tolist()))]
