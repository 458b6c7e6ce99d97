"""From a step's number to its rows, and from those to the lines that they came from."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

from tokenway.batching.order.order import Order
from tokenway.rows.located import Row
from tokenway.store.store import Store
from tokenway.views.epochs import RowInEpoch
from tokenway.views.view import StoredRow, View


class Origin(NamedTuple):
    """Where an example or a document came from. A list's rows have no `store`, `file` or `line`.

    Attributes:
        source: its source's number in the mix or the concatenation, if there is one.
        store, row: the store's path, and the row's number in that store or list.
        file, line: as `Store.source` gives them.
    """

    source: int | None
    store: str | None
    row: int
    file: str | None
    line: int | None


@dataclasses.dataclass(frozen=True)
class TracedRow:
    """A row of a step.

    Attributes:
        batch: which of the step's accumulated batches held it, from 0.
        rank: whose batch that was.
        row: its number, as in `batch.rows`.
        origins: one for a plain row, and one for each example of a pack or each document of a window.
    """

    batch: int
    rank: int
    row: int
    origins: list[Origin]
    _view: View = dataclasses.field(repr=False, compare=False)
    _index: RowInEpoch = dataclasses.field(repr=False, compare=False)

    def read(self) -> Row:
        """Its tokens and other fields."""
        return self._view[self._index]


def trace_step(view: View, order: Order, epoch: int, position: int, step: int, accumulation: int) -> list[TracedRow]:
    """The rows of the optimizer step that comes `step` steps after a position."""
    while step >= (in_epoch := -(-order.count_steps(epoch, position) // accumulation)):
        epoch, position, step = epoch + 1, 0, step - in_epoch
    traced = []
    for number, rows in enumerate(order.batches_of(epoch, position, step * accumulation, accumulation)):
        batch, rank = divmod(number, order.world_size)
        given, stored = view.origins(rows).tolist(), view.stored_rows(rows, epoch)
        for index, row, examples in zip(rows.tolist(), given, stored, strict=True):
            origins = [_origin(example) for example in examples]
            traced.append(TracedRow(batch, rank, row, origins, view, RowInEpoch.of(index, epoch)))
    return traced


def _origin(stored: StoredRow) -> Origin:
    if not isinstance(stored.store, Store):
        return Origin(stored.source, None, stored.row, None, None)
    file, _, line = stored.store.source(stored.row)
    return Origin(stored.source, str(stored.store.path), stored.row, file, line)
