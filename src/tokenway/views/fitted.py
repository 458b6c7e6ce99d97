"""Rows under a length limit. A row that is cut is cut again whenever it is read, so no copy of the data is kept."""

from __future__ import annotations

import functools

import numpy as np

from tokenway.core.errors import DataError
from tokenway.core.ragged import Array, Ragged
from tokenway.rows import overflow
from tokenway.rows.batch import Losses
from tokenway.rows.located import Spans
from tokenway.rows.pieces import Pieces, round_up
from tokenway.views.view import StoredRow, View, order_of, records_at

_TOKENS_AT_ONCE = 1 << 22


def fitted(view: View, limit: int, rule: str) -> View:
    """`view`, with the overflow rule applied to any row that has a sequence over `limit` tokens."""
    return view.map_sources(lambda one: one if one.length and one.length <= limit else fit_rows(one, limit, rule))


def fit_rows(source: View, limit: int, rule: str, *, together: bool = False, multiple: int = 1) -> View:
    """`source` with no sequence over `limit`; with `together`, no row whose rounded-up sequences sum to more."""
    schema, sizes = source.schema, source.sizes()
    overflow.check_rule(rule, schema.kind)
    needs = round_up(sizes, multiple).sum(axis=0) if together else source.longest(sizes)
    too_long = np.flatnonzero(needs > limit)
    if not too_long.size:
        return source
    cause, place = f"it has {needs[too_long[0]]:,} tokens, over {limit:,}", f"row {too_long[0]}"
    if source.form.is_packed or source.form.is_joined:
        raise DataError(cause, "Raise the limit, or make the packs or windows shorter.", place)
    if rule == "error":
        extent = f"rows that are too long: {len(too_long):,} of {len(needs):,}; the longest has {needs.max():,}"
        raise DataError(f"{cause} ({extent})", overflow.REMEDY, _with_source(place, source, too_long[:1]))
    if rule != "drop" and (names := schema.unmovable_fields):
        remedy = "Use overflow='drop', or name the field in extras."
        raise DataError(f"{cause}, and its {names[0]} would not be cut along with them", remedy, place)
    if rule == "truncate" and not schema.rules.has_turns and not schema.special_ids:
        remedy = "Use overflow='cut', or give a list of rows its special_ids."
        raise DataError(f"{cause}, and truncate can't tell which tokens are special", remedy, place)
    each = limit // (len(sizes) if together else 1) // multiple * multiple
    view = Fitted(source, max(each, 1), rule, sizes, too_long)
    view._remake = functools.partial(fit_rows, source, limit, rule, together=together, multiple=multiple)
    return view


def _with_source(place: str, view: View, row: Array) -> str:
    """A split or a mix numbers its rows anew, so the number alone doesn't lead to the record."""
    from tokenway.store.store import Store  # A list of rows needs none of the code for stores.

    stored = view.stored_rows(row)[0][0]
    if not isinstance(stored.store, Store):
        return place
    file, _, line = stored.store.source(stored.row)
    return f"{place} (from {file}:{line})"


class Fitted(View):
    def __init__(self, source: View, limit: int, rule: str, sizes: Array, too_long: Array) -> None:
        self._derive_from(source)
        self._source, self._limit, self._rule = source, limit, rule
        tokens = int(sizes.sum())
        self._trained = np.full(len(source), -1)  # Of each row that is cut.
        copies = np.ones(len(source), np.int64)  # How many rows each of the source's becomes.
        copies[too_long] = -(-sizes[0, too_long] // limit) if rule == "split" else 0
        if rule in ("truncate", "cut"):
            sizes = sizes.copy()
            for rows in np.array_split(too_long, min(sizes[:, too_long].sum() // _TOKENS_AT_ONCE + 1, len(too_long))):
                fields, origins, _ = self._cut(rows)
                kept = rows[origins]
                copies[kept] = 1
                self._trained[kept] = self.schema.count_trained(fields)
                sizes[:, kept] = [fields[sequence.ids].lengths for sequence in self.schema.rules.sequences]
        parts = Ragged.from_lengths(np.repeat(np.arange(len(source)), copies), copies)
        self._origins, self._sizes = parts.values, sizes[:, parts.values]
        if rule == "split":  # By address alone: a corpus of long documents is never read to plan it.
            self._starts = parts.columns * limit
            self._sizes = np.minimum(self._sizes - self._starts, limit)
        lost = Losses(int((copies == 0).sum()), int((self._trained >= 0).sum()), tokens - int(self._sizes.sum()))
        self.losses = Losses.total([source.losses, lost])

    def __len__(self) -> int:
        return len(self._origins)

    def origins(self, indices: Array) -> Array:
        return self._origins[indices]

    def records(self) -> Ragged:
        return records_at(self._source, self._origins)

    def stored_rows(self, indices: Array, epoch: int = 0) -> list[list[StoredRow]]:
        return self._source.stored_rows(self._origins[indices])

    @functools.cached_property
    def stored_order(self) -> Array | None:
        return order_of(self._source.stored_places(self._origins))

    def pieces(self, indices: Array, epoch: int = 0) -> Pieces:
        rows = self._origins[indices]
        located = self._source.pieces(rows).fields
        if self._rule == "split":
            starts, lengths = self._starts[indices], self._sizes[0, indices]
            for name in self.schema.sequences[0].fields:
                located[name] = located[name].within(starts, lengths, self.schema.fields[name].width)
        elif (cut := np.flatnonzero(self._trained[rows] >= 0)).size:
            chosen = np.arange(len(rows))
            chosen[cut] = len(rows) + np.arange(len(cut))
            for name, values in self._cut(rows[cut]).fields.items():
                located[name] = Spans.concatenate([located[name], Spans.of(values)])[chosen]
        return Pieces(located)

    def count(self, indices: Array, epoch: int = 0, is_shifted: bool = False) -> Array:
        if self._rule == "split":
            return np.maximum(self._sizes[0, indices] - 1, 0)
        rows = self._origins[indices]
        return np.where(self._trained[rows] >= 0, self._trained[rows], self._source.count(rows))

    def sizes(self, indices: Array | None = None, epoch: int = 0) -> Array:
        return self._sizes if indices is None else self._sizes[:, indices]

    def _identity(self) -> list[object]:
        return ["fitted", self._source.fingerprint, self._limit, self._rule, len(self)]

    def _cut(self, rows: Array) -> overflow.Fitted:
        located = self._source.pieces(rows).fields
        fields = {name: located[name].read() for name in self.schema.fields}
        return overflow.fit(fields, self.schema, self._limit, self._rule)
