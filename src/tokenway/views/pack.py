"""Whole examples, packed into rows of a fixed length."""

from __future__ import annotations

import functools
from collections.abc import Collection

import numpy as np

from tokenway.core.errors import DataError, check_int, strict_options
from tokenway.core.ragged import Array, Ragged
from tokenway.core.shuffle import seed_for, shuffled
from tokenway.rows.batch import Losses
from tokenway.rows.kinds import KindName
from tokenway.rows.located import Spans
from tokenway.rows.overflow import Rule
from tokenway.rows.pieces import Pieces, round_up, sum_by
from tokenway.rows.reading.settle import Alignments
from tokenway.views.fitted import fit_rows
from tokenway.views.inputs import RowsLike, as_view, check_examples
from tokenway.views.plans.blocks import NEIGHBOURS, shuffled_among_neighbours
from tokenway.views.plans.neighbours import pack_neighbours
from tokenway.views.plans.packs import plan_packs
from tokenway.views.view import StoredRow, View, records_at, stored_rows_at


@strict_options
def pack(
    rows: RowsLike,
    length: int = 4096,
    *,
    seed: int = 0,
    overflow: Rule | None = None,
    multiple_of: int = 1,
    kind: KindName | None = None,
    extras: Collection[str] = (),
    align: Alignments | None = None,
) -> Pack:
    """Pack whole examples into rows of at most `length` tokens. The plan comes from their lengths and `seed` alone.

    A packed row has its examples' fields end to end, and `position_ids` that start again at each example.

    Args:
        overflow: the rule for an example over `length`: by default `split` for text and `error` otherwise. A pair's
            two sides share a pack; if they don't fit together, each may keep half of `length`.
        multiple_of: leave room to pad each sequence to a multiple of this. Context parallelism needs `2 * cp_size`.
        kind, extras, align: for a list's rows, as in `collate`.
    """
    source = as_view(rows, kind, extras, align)
    rules = source.schema.rules
    check_examples(source, rules.can_pack, "packed", "Load them padded, with group_by_length to save padding.")
    length = check_int("length", length, 1, 2**31 - 1)
    multiple_of = check_int("multiple_of", multiple_of, 1, length)
    if length < multiple_of * len(rules.sequences):
        raise DataError(f"length {length} has no room for both sides of a pair", "Raise length.")
    if overflow is None:
        overflow = "split" if rules.can_split else "error"
    return Pack(source, length, check_int("seed", seed), overflow, multiple_of)


class Pack(View):
    """Rows that each hold several whole examples.

    Attributes:
        fill: the share of the rows' room that real tokens take.
    """

    _remake: functools.partial[Pack]

    def __init__(
        self, source: View, length: int, seed: int, overflow: str, multiple_of: int, *, is_regrouped: bool = False
    ) -> None:
        self._remake = functools.partial(Pack, source, length, seed, overflow, multiple_of, is_regrouped=is_regrouped)
        self._source = fit_rows(source, length, overflow, together=True, multiple=multiple_of)
        self._is_fitted = self._source is not source
        self._derive_from(self._source)
        self.losses = Losses.total([self.losses, source.left_for_later_epochs()])
        self.form = self.form._replace(is_packed=True, has_packs=True)
        self._settings, self._order_seed = [length, seed, multiple_of], seed_for("pack order", seed)
        self.length, self._is_regrouped = length, is_regrouped
        sizes = self._source.sizes()
        room = np.maximum(round_up(sizes.astype(np.int64), multiple_of).sum(axis=0), multiple_of)
        places, rows_seed = np.arange(len(room)), seed_for("pack rows", seed)
        if is_regrouped:
            group = -(-NEIGHBOURS * length * len(room) // int(room.sum()))
            order = self._source.in_stored_order(shuffled_among_neighbours(places, len(room), group, rows_seed, 0))
            self._plan = pack_neighbours(room, order, length, NEIGHBOURS * length)
        else:
            self._plan = plan_packs(room, shuffled(places, len(room), rows_seed), length)
        self._example_tokens = sizes.sum(axis=0, dtype=np.int32)
        self.tokens = int(sizes.sum())
        self.fill = self.tokens / max(len(self) * length, 1)

    def __len__(self) -> int:
        return len(self._plan)

    def members(self, index: int) -> Array:
        """The source's rows that pack `index` holds, in order."""
        examples = self._examples(np.array([range(len(self))[index]])).values
        return self._source.origins(examples) if self._is_fitted else examples

    def pieces(self, indices: Array, epoch: int = 0) -> Pieces:
        examples = self._examples(indices)
        return Pieces(self._source.pieces(examples.values).fields, examples.offsets)

    def count(self, indices: Array, epoch: int = 0, is_shifted: bool = False) -> Array:
        examples = self._examples(indices)
        return sum_by(self._source.count(examples.values), examples.offsets)

    def sizes(self, indices: Array | None = None, epoch: int = 0) -> Array:
        examples = self._examples(np.arange(len(self)) if indices is None else indices)
        return sum_by(self._example_tokens[examples.values], examples.offsets)[None]

    def records(self) -> Ragged:
        examples = self._examples(np.arange(len(self)))
        return records_at(self._source, examples.values, examples.offsets)

    def stored_rows(self, indices: Array, epoch: int = 0) -> list[list[StoredRow]]:
        examples = self._examples(indices)
        return stored_rows_at(self._source, examples.values, examples.offsets)

    @property
    def stored_order(self) -> None:
        if not self._is_regrouped and len(self):
            cause = "shuffle_block packs neighbours together, and can't once some packs have been picked out"
            raise DataError(cause, "Split or slice the rows first, and then pack them.")

    def regrouped(self) -> View:
        return self if self._is_regrouped or not len(self) else self._remake(is_regrouped=True)

    def _identity(self) -> list[object]:
        return ["regrouped pack" if self._is_regrouped else "pack", self._source.fingerprint, *self._settings]

    def _examples(self, indices: Array) -> Ragged:
        # `plan_packs` runs from long examples to short ones, which would be a poor order to train in.
        places = indices if self._is_regrouped else shuffled(indices, len(self), self._order_seed)
        return Spans.of(self._plan, places).read()
