"""Leaving out the rows whose token ids an earlier row has."""

from __future__ import annotations

import tempfile
from collections.abc import Collection

import numpy as np

from tokenway.core.errors import strict_options
from tokenway.core.ragged import Array
from tokenway.jobs.curate.scanning import are_equal, check_whole_rows, hashes_of, runs
from tokenway.rows.kinds import KindName
from tokenway.rows.located import Spans
from tokenway.rows.reading.settle import Alignments
from tokenway.views.inputs import RowsLike, as_view
from tokenway.views.subset import Masked, masked
from tokenway.views.view import Subset, View

_COPIED = np.dtype(np.int32)


@strict_options
def dedup(
    rows: RowsLike, *, kind: KindName | None = None, extras: Collection[str] = (), align: Alignments | None = None
) -> Masked:
    """Drop repeated rows: of those with the same token ids, the first is kept. `losses` counts the others.

    All of a row's sequences must be equal, such as both sides of a pair. Labels and kept fields are not compared.
    Hashes only find the candidates: a row is left out after its ids were compared with those of the row that stays.

    Args:
        kind, extras, align: for a list's rows, as in `collate`.
    """
    source = as_view(rows, kind, extras, align)
    check_whole_rows(source, "dedup")
    if (order := source.stored_order) is None:
        return masked(source, _first_equals(source) == np.arange(len(source)))
    # Rows that were shuffled, as a split's are, are read as they lie, which a bucket needs.
    firsts = _firsts(order, _first_equals(Subset(source, order, None)))
    return masked(source, np.isin(np.arange(len(source)), firsts))


def _first_equals(source: View) -> Array:
    """For each row, the first that has its ids."""
    tokens, hashes = source.sizes().sum(axis=0), np.empty(len(source), np.uint64)
    for run in runs(tokens):
        hashes[run] = hashes_of(_ids(source, np.arange(run.start, run.stop)))
    equals, unsettled = np.arange(len(source)), np.arange(len(source))
    while len(unsettled):  # Only rows whose hash collided go round again, since they may still repeat one another.
        firsts = _firsts(unsettled, hashes[unsettled])
        later, firsts = unsettled[unsettled != firsts], firsts[unsettled != firsts]
        is_repeat = _confirmed(source, tokens, later, firsts)
        equals[later[is_repeat]] = firsts[is_repeat]
        unsettled = later[~is_repeat]
    return equals


def _id_fields(source: View) -> list[str]:
    """With the lengths that divide choices or negatives."""
    return [name for sequence in source.schema.rules.sequences for name in (sequence.ids, sequence.lengths) if name]


def _ids(source: View, rows: Array) -> list[Spans]:
    fields = source.pieces(rows).fields
    return [fields[name] for name in _id_fields(source)]


def _firsts(rows: Array, hashes: Array) -> Array:
    """For each of `rows`, the first of them that has its hash."""
    order = np.argsort(hashes)
    hashes, firsts = hashes[order], np.empty_like(rows)
    starts = np.flatnonzero(np.append(True, hashes[1:] != hashes[:-1]))
    firsts[order] = np.minimum.reduceat(rows[order], starts).repeat(np.diff(starts, append=len(rows)))
    return firsts


def _confirmed(source: View, tokens: Array, later: Array, firsts: Array) -> Array:
    """Whether each of the ascending `later` rows equals its first.

    The firsts are copied to a temporary file as they come. So the source is read once, forward, which a bucket needs.
    """
    originals = np.unique(firsts)
    rows, is_repeat = np.sort(np.append(originals, later)), np.empty(len(later), np.bool_)
    starts, lengths = np.zeros((2, len(_id_fields(source)), len(originals)), np.int64)  # In the file, for each field.
    with tempfile.TemporaryFile() as file:
        file.write(bytes(_COPIED.itemsize))  # An empty file can't be mapped.
        for run in runs(tokens[rows]):
            chosen, ends = rows[run], [rows[run.start], rows[run.stop - 1] + 1]
            new, pairs = slice(*np.searchsorted(originals, ends)), slice(*np.searchsorted(later, ends))
            fields = _ids(source, chosen)
            for number, spans in enumerate(fields):
                copy = spans[np.searchsorted(chosen, originals[new])].read()
                starts[number, new] = file.tell() + copy.offsets[:-1] * _COPIED.itemsize
                lengths[number, new] = copy.lengths
                file.write(copy.values.astype(_COPIED).data)
            file.flush()
            mapped, places = np.memmap(file, mode="r"), np.searchsorted(originals, firsts[pairs])
            sides = zip(starts[:, places], lengths[:, places], strict=True)
            copies = [Spans(mapped.ctypes.data + start, length.copy(), _COPIED, mapped) for start, length in sides]
            is_repeat[pairs] = are_equal([spans[np.searchsorted(chosen, later[pairs])] for spans in fields], copies)
    return is_repeat
