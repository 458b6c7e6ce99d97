"""What all views have in common, for the loader and for one another."""

from __future__ import annotations

import abc
import functools
import itertools
import json
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, SupportsIndex, overload

import numpy as np
import xxhash

from tokenway.core.errors import check_int
from tokenway.core.ragged import Array, Ragged
from tokenway.core.shuffle import seed_for, shuffled
from tokenway.rows.batch import Losses
from tokenway.rows.located import Form, MappedRows, PackedRow, Row
from tokenway.rows.pieces import Pieces
from tokenway.rows.reading.dicts import row_of
from tokenway.rows.schema import Schema
from tokenway.views.epochs import RowInEpoch, SharedEpoch
from tokenway.views.plans.blocks import shuffled_in_blocks
from tokenway.views.plans.course import Arrangement


class StoredRow(NamedTuple):
    """A row of a store, or of a list (None), and the source of the outermost mix or concatenation that it came by."""

    store: MappedRows | None
    row: int
    source: int | None = None


class View(abc.ABC):
    """Rows with `len()` and `[i]`, which pickle as the call that made them.

    Attributes:
        form: how the rows are made of examples.
        losses: what was dropped or cut to make these rows.
        length: the most tokens in a row, for packs and windows.
        stores: those that the rows come from; None if some come from a list.
        has_phases: the rows follow a schedule of weights, which only their own shuffle keeps.
    """

    schema: Schema
    form = Form()
    losses = Losses()
    length: int | None = None
    stores: Sequence[MappedRows] | None = None
    has_phases = False
    _epoch: SharedEpoch | None = None  # Only rows that change with the epoch have one.
    _remake: Callable[[], View]
    _last_arranged: tuple[Arrangement, View] | None = None

    @abc.abstractmethod
    def __len__(self) -> int: ...

    @abc.abstractmethod
    def pieces(self, indices: Array, epoch: int = 0) -> Pieces:
        """Where the rows at the int64 `indices` lie."""

    @abc.abstractmethod
    def count(self, indices: Array, epoch: int = 0, is_shifted: bool = False) -> Array:
        """For each row, the items that the loss covers."""

    @abc.abstractmethod
    def sizes(self, indices: Array | None = None, epoch: int = 0) -> Array:
        """`[sequences, rows]`: the tokens of these rows, or of all. Two for a pair, and one total for a pack."""

    @abc.abstractmethod
    def stored_rows(self, indices: Array, epoch: int = 0) -> list[list[StoredRow]]:
        """For each of these rows, those of stores or lists that it is made of. No token is read."""

    @abc.abstractmethod
    def _identity(self) -> list[object]:
        """JSON that decides every row. Saved states depend on it, so it must never change for the same rows."""

    @functools.cached_property
    def fingerprint(self) -> str:
        return xxhash.xxh3_64_hexdigest(json.dumps(self._identity()).encode())

    @functools.cached_property
    def tokens(self) -> int:
        """The tokens in all the rows."""
        return int(self.sizes().sum())

    def _derive_from(self, source: View) -> None:
        """Starts as `source` is in its first epoch."""
        self.schema, self.stores, self.losses = source.schema, source.stores, source.losses
        self.form = source.form._replace(changes_by_epoch=False)

    def left_for_later_epochs(self) -> Losses:
        """The rows that the first epoch doesn't reach, which packs and windows of this view never get."""
        return Losses()

    def longest(self, sizes: Array, indices: Array | None = None, epoch: int = 0) -> Array:
        """The longest single sequence in each of these rows, or of all, given their `sizes`."""
        lengths = [sequence.lengths for sequence in self.schema.rules.sequences]
        if not any(lengths):
            return sizes.max(axis=0)
        located = self.pieces(np.arange(len(self)) if indices is None else indices, epoch).fields
        each = [located[name].read().maxima() if name else size for name, size in zip(lengths, sizes, strict=True)]
        return np.max(each, axis=0)

    @functools.cached_property
    def most_lines(self) -> int:
        """The most lines that a row takes in a padded batch."""
        if self.form.is_packed:
            return 1
        sequences = self.schema.rules.sequences
        repeated = [sequence.lengths for sequence in sequences if sequence.lengths]
        located = self.pieces(np.arange(len(self))).fields if repeated else {}
        return len(sequences) + sum(int(located[name].lengths.max(initial=0)) - 1 for name in repeated)

    def origins(self, indices: Array) -> Array:
        """The rows' numbers in what the caller gave, before any overflow rule."""
        return indices

    def records(self) -> Ragged | None:
        """For each row, numbers for the records that it comes from. None if each row is a record of its own."""
        return None

    def shuffled(self, positions: Array, seed: int, epoch: int | Array, block: int = 0) -> Array:
        """The rows at `positions` of a shuffled epoch; with `block`, of one that uses so many rows at a time."""
        if not block:
            return shuffled(positions, len(self), seed, epoch)
        return self.in_stored_order(shuffled_in_blocks(positions, len(self), self.tokens, block, seed, epoch))

    def stripe_turns(self, positions: Array, epoch: int | Array) -> Array:
        """What `stripe_keys` takes for these positions of an epoch that is shuffled in blocks."""
        return positions

    @property
    def stored_order(self) -> Array | None:
        """The rows' numbers in the order in which their tokens lie. None if that is their own order."""
        return None

    def in_stored_order(self, places: Array) -> Array:
        """The rows at these places of `stored_order`."""
        order = self.stored_order
        return places if order is None else order[places]

    def stored_places(self, indices: Array) -> Array:
        """Where these rows are in `stored_order`."""
        order = self.stored_order
        return indices if order is None else np.argsort(order)[indices]

    def regrouped(self) -> View:
        """The same data in rows that each lie in one place: packs and windows are made again, of neighbours."""
        return self

    def arranged(self, arrangement: Arrangement) -> View:
        """These rows as an order with `shuffle_block`, or after a remix, needs them. Otherwise it is this view."""
        if not arrangement.block:
            return self
        view = self.regrouped()
        view.in_stored_order(np.arange(0))  # Rows that have no such order are refused now, not at the first batch.
        return view

    def map_sources(self, change: Callable[[View], View]) -> View:
        """These rows after `change`, which a mix applies to each of its sources so that its weights still hold."""
        return change(self)

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch that `[i]` reads, for windows and mixes, in a `DataLoader`'s running workers too.

        A `Loader` and a `BatchOrder` need no such call.
        """
        epoch = check_int("epoch", epoch)
        if self._epoch:
            self._epoch.set(epoch)

    @overload
    def __getitem__(self, index: SupportsIndex) -> Row: ...

    @overload
    def __getitem__(self, index: slice) -> Subset: ...

    def __getitem__(self, index: SupportsIndex | slice) -> Row | Subset:
        """A row, as a dict of new arrays; or for a slice, a view of those rows."""
        if isinstance(index, slice):
            return Subset(self, range(len(self))[index], None)
        if isinstance(index, RowInEpoch) and index.arrangement:
            if not self._last_arranged or self._last_arranged[0] != index.arrangement:
                self._last_arranged = index.arrangement, self.arranged(index.arrangement)
            return self._last_arranged[1][RowInEpoch.of(index, index.epoch)]
        row = operator.index(index)
        if not -len(self) <= row < len(self):
            raise IndexError(f"row {index} is outside the {len(self)} rows")
        epoch = index.epoch if isinstance(index, RowInEpoch) else self._epoch.get() if self._epoch else 0
        return row_of(self.pieces(np.array([row % len(self)]), epoch).fields, self.schema, self.form)

    def __getitems__(self, indices: Sequence[int]) -> list[Row] | list[PackedRow]:
        """A torch `DataLoader` reads each batch through this."""
        if self._epoch and len(indices) and not isinstance(indices[0], RowInEpoch):
            self._epoch.count_batch(len(indices), len(self))
        rows = [self[index] for index in indices]
        return [PackedRow.of(row) for row in rows] if self.form.is_packed else rows

    def __iter__(self) -> Iterator[Row]:
        return (self[index] for index in range(len(self)))

    def __reduce__(self) -> tuple[object, ...]:
        return self._remake, (), {"_epoch": self._epoch}

    def __repr__(self) -> str:
        return f"{type(self).__name__}({len(self):,} {self.schema.kind} rows)"


def records_at(source: View, rows: Array, bounds: Array | None = None) -> Ragged:
    """`records` for a view made of the source's `rows`: one each, or those between each two `bounds`."""
    known = source.records()
    each = Ragged(rows, np.arange(len(rows) + 1)) if known is None else known.take(rows)
    return each if bounds is None else Ragged(each.values, each.offsets[bounds])


def stored_rows_at(source: View, rows: Array, bounds: Array) -> list[list[StoredRow]]:
    """`stored_rows` for rows that are each made of the source's `rows` between two `bounds`."""
    each = source.stored_rows(rows)
    return [list(itertools.chain(*each[start:stop])) for start, stop in itertools.pairwise(bounds.tolist())]


def order_of(places: Array) -> Array | None:
    """`stored_order`, from a number for each row that grows with where it lies."""
    return None if (places[:-1] <= places[1:]).all() else np.argsort(places, kind="stable")


class Subset(View):
    """Some rows of a view. It stands beside `View` because slicing any view makes one."""

    def __init__(self, source: View, chosen: range | Array, seed: int | None) -> None:
        self._remake = functools.partial(Subset, source, chosen, seed)
        self._derive_from(source)
        self._source, self._chosen, self._seed = source, chosen, seed
        self.length = source.length

    def __len__(self) -> int:
        return len(self._chosen)

    @property
    def indices(self) -> Array:
        """Each row's number in the source."""
        return self._in_source(np.arange(len(self)))

    def pieces(self, indices: Array, epoch: int = 0) -> Pieces:
        return self._source.pieces(self._in_source(indices))

    def count(self, indices: Array, epoch: int = 0, is_shifted: bool = False) -> Array:
        return self._source.count(self._in_source(indices), 0, is_shifted)

    def sizes(self, indices: Array | None = None, epoch: int = 0) -> Array:
        if indices is None and len(self) > len(self._source) // 16:  # Reading every length in order is quicker.
            return self._source.sizes()[:, self.indices]
        return self._source.sizes(self.indices if indices is None else self._in_source(indices))

    def records(self) -> Ragged | None:
        if isinstance(self._chosen, range) and self._source.records() is None:
            return None
        return records_at(self._source, self.indices)

    def stored_rows(self, indices: Array, epoch: int = 0) -> list[list[StoredRow]]:
        return self._source.stored_rows(self._in_source(indices))

    @functools.cached_property
    def stored_order(self) -> Array | None:
        return order_of(self._source.stored_places(self.indices))

    def _identity(self) -> list[object]:
        chosen = self._chosen
        which = [chosen.start, chosen.step] if isinstance(chosen, range) else xxhash.xxh3_64_hexdigest(chosen.data)
        return ["subset", self._source.fingerprint, which, len(self), self._seed]

    def _in_source(self, indices: Array) -> Array:
        chosen = self._chosen
        places = chosen.start + indices * chosen.step if isinstance(chosen, range) else chosen[indices]
        return places if self._seed is None else shuffled(places, len(self._source), seed_for("split", self._seed))
