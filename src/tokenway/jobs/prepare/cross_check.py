"""Encoding a sample of the records again with no fast path, and stopping on any difference."""

from __future__ import annotations

import numpy as np

from tokenway.jobs.prepare.encoders.base import Encoder, Rows, StopError
from tokenway.rows.fields import IGNORE
from tokenway.sources.records import Records

# `tokenizers` is about 50 times slower, so checking one token in 1,000 adds about 5%.
_CHECKED_SHARE = 0.001
_CHECKED_AT_ONCE = 2000  # In tokens. A smaller check spends most of its time on bringing `tokenizers` into the cache.
_MAX_CHECKED_ROW = 1 << 18


class CrossCheck:
    """Earns credit for each token that it sees, and spends it on records that `reference` encodes again."""

    def __init__(self, reference: Encoder) -> None:
        self._reference = reference
        self._credit = float(_CHECKED_AT_ONCE)

    def __call__(self, records: Records, rows: Rows) -> None:
        first_rows = np.searchsorted(rows.record_of_row, np.arange(len(records.values) + 1))
        sequences = (rows.fields[sequence.ids] for sequence in self._reference.schema.rules.sequences)
        sizes = np.sum([np.diff(ids.offsets[first_rows]) for ids in sequences], axis=0)
        self._credit += _CHECKED_SHARE * sizes.sum()
        if self._credit < _CHECKED_AT_ONCE:
            return
        costs = sizes + 100  # A call costs about as much as 100 tokens.
        # A long record is checked only where there is no shorter one.
        affordable = np.flatnonzero(costs <= min(max(self._credit, costs.min()), _MAX_CHECKED_ROW))
        stride = int(0.618 * len(affordable)) | 1  # Spreads any number of picks over the batch.
        for pick in range(len(affordable)):
            if self._credit <= 0:
                return
            index = int(affordable[pick * stride % len(affordable)])
            cost = costs[index] * self._renderings(rows, first_rows[index], first_rows[index + 1])
            if cost > _MAX_CHECKED_ROW:
                continue
            self._credit -= cost
            for name, expected in self._reference.encode(records.part(index, index + 1)).fields.items():
                start, end = rows.fields[name].offsets[first_rows[index : index + 2]]
                if not np.array_equal(rows.fields[name].values[start:end], expected.values):
                    remedy = "Use fast=False (--no-fast), and please report this record and tokenizer to Tokenway."
                    raise StopError(index, "the fast path and the plain one give different ids for this record", remedy)

    def _renderings(self, rows: Rows, first: int, end: int) -> int:
        """The plain path renders a chat once for each answer. Where each has a row, the rows' size says so already."""
        name = self._reference.schema.rules.sequences[0].labels
        if not name or not self._reference.recipe.start.has_messages:
            return 1
        labels = rows.fields[name]
        is_trained = labels.values[labels.offsets[first] : labels.offsets[end]] != IGNORE
        return max(int(np.count_nonzero(is_trained[1:] > is_trained[:-1])) // (end - first), 1)
