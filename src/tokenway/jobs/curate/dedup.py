"""Leaving out the rows whose token ids an earlier row has."""

from __future__ import annotations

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
from tokenway.views.view import View


@strict_options
def dedup(
    rows: RowsLike, *, kind: KindName | None = None, extras: Collection[str] = (), align: Alignments | None = None
) -> Masked:
    """The rows without repeats: of those with the same token ids, the first is kept. `losses` counts the others.

    All of a row's sequences must be equal, such as both sides of a pair. Labels and kept fields are not compared.
    Hashes only find the candidates: a row is left out after its ids were compared with those of the row that stays.

    Args:
        kind, extras, align: for a list's rows, as in `collate`.
    """
    source = as_view(rows, kind, extras, align)
    check_whole_rows(source, "dedup")
    tokens, hashes = source.sizes().sum(axis=0), np.empty(len(source), np.uint64)
    for run in runs(tokens):
        hashes[run] = hashes_of(_ids(source, np.arange(run.start, run.stop)))
    is_kept, unsettled = np.ones(len(source), np.bool_), np.arange(len(source))
    while len(unsettled):  # Only rows whose hash collided go round again, since they may still repeat one another.
        later, firsts = _candidates(unsettled, hashes[unsettled])
        is_repeat = _confirmed(source, tokens, later, firsts)
        is_kept[later[is_repeat]] = False
        unsettled = np.sort(later[~is_repeat])
    return masked(source, is_kept)


def _ids(source: View, rows: Array) -> list[Spans]:
    """With the lengths that divide choices or negatives."""
    fields, sequences = source.pieces(rows).fields, source.schema.rules.sequences
    return [fields[name] for sequence in sequences for name in (sequence.ids, sequence.lengths) if name]


def _candidates(rows: Array, hashes: Array) -> tuple[Array, Array]:
    """Those of `rows` whose hash an earlier one has, and the first with that hash, by which both are sorted."""
    order = np.argsort(hashes)
    rows, hashes = rows[order], hashes[order]
    starts = np.flatnonzero(np.append(True, hashes[1:] != hashes[:-1]))
    firsts = np.minimum.reduceat(rows, starts).repeat(np.diff(starts, append=len(rows)))
    later, firsts = rows[rows != firsts], firsts[rows != firsts]
    order = np.argsort(firsts)
    return later[order], firsts[order]


def _confirmed(source: View, tokens: Array, later: Array, firsts: Array) -> Array:
    """Whether each later row equals its first. A run of firsts is copied, so that all reading goes forward."""
    is_repeat, distinct = np.empty(len(later), np.bool_), np.unique(firsts)
    for run in runs(tokens[distinct]):
        held = distinct[run]
        originals = [Spans.of(spans.read()) for spans in _ids(source, held)]
        start, stop = np.searchsorted(firsts, [held[0], held[-1] + 1])
        pairs = start + np.argsort(later[start:stop])
        for part in runs(tokens[later[pairs]]):
            chosen = pairs[part]
            places = np.searchsorted(held, firsts[chosen])
            is_repeat[chosen] = are_equal(_ids(source, later[chosen]), [spans[places] for spans in originals])
    return is_repeat
