"""How a collection of rows tells the collator where its tokens lie, without copying them."""

from __future__ import annotations

from collections import UserDict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol, cast, runtime_checkable

import numpy as np
from numpy.typing import DTypeLike

from tokenway.core.ragged import Array, Ragged
from tokenway.rows.schema import Schema


class Form(NamedTuple):
    """How a collection's rows are made of examples. By default each row is one example, which is there once.

    Attributes:
        is_packed: a row holds several sequences, which must not see one another.
        has_packs: some rows are packs of whole examples, and not only windows.
        is_joined: a row is cut from a longer text, so its last token has a target.
        is_mixed: the rows come from a mix, so some may be there twice.
        changes_by_epoch: a row's contents depend on the epoch.
        has_guessed_tags: a list's labels are not its ids, and were taken for tags. They may also be steps, or a causal
            model's targets, which would be padded alike but packed in another way.
    """

    is_packed: bool = False
    has_packs: bool = False
    is_joined: bool = False
    is_mixed: bool = False
    changes_by_epoch: bool = False
    has_guessed_tags: bool = False


class Row(dict[str, Array]):
    """A row that knows its collection's `schema`, so that `collate` need not guess its kind or its pad id."""

    schema: Schema
    form = Form()

    @classmethod
    def of(cls, fields: Mapping[str, object], schema: Schema, form: Form = form) -> Row:
        row = cls(cast("Mapping[str, Array]", fields))  # Objects, choices and a pack's extras are no arrays.
        row.schema, row.form = schema, form
        if name := schema.rules.choice_lengths:  # As tokenizers give them, and as other collators take them.
            edges = np.cumsum(row.pop(name))[:-1]
            for field in schema.sequences[0].fields:
                row[field] = cast("Array", np.split(row[field], edges))
        return row


class PackedRow(UserDict[str, Array]):
    """A packed `Row` on its way through a `DataLoader`.

    It is no dict, because transformers' `Trainer` strips dicts of the keys that the model doesn't name. Those may be
    all that keeps a pack's examples apart.
    """

    @classmethod
    def of(cls, row: Row) -> PackedRow:
        packed = cls()
        packed.data = row
        return packed


@dataclass(slots=True)  # Not frozen, which would triple the cost of making one for each field of each batch.
class Spans:
    """One field of some rows, as runs of memory.

    Attributes:
        addresses: int64 `[n]`, where each row starts.
        lengths: int64 `[n]`, in elements.
        dtype: of the elements.
        owner: whatever keeps that memory alive.
    """

    addresses: Array
    lengths: Array
    dtype: np.dtype
    owner: object

    @classmethod
    def of(cls, rows: Ragged, indices: Array | None = None) -> Spans:
        """The rows at `indices`, or all of them."""
        values = np.ascontiguousarray(rows.values)
        starts, ends = rows.offsets[:-1], rows.offsets[1:]
        if indices is not None:
            starts, ends = starts[indices], ends[indices]
        return cls(values.ctypes.data + starts * values.itemsize, ends - starts, values.dtype, values)

    @classmethod
    def empty(cls, count: int, dtype: DTypeLike) -> Spans:
        """`count` rows with no values."""
        return cls(np.zeros(count, np.int64), np.zeros(count, np.int64), np.dtype(dtype), None)

    @classmethod
    def concatenate(cls, parts: Sequence[Spans]) -> Spans:
        """Values are copied only if the parts' dtypes differ."""
        if len({part.dtype for part in parts}) > 1:
            dtype = np.float64 if any(part.dtype.kind == "f" for part in parts) else np.int64
            parts = [part.astype(dtype) for part in parts]
        addresses = np.concatenate([part.addresses for part in parts])
        return cls(addresses, np.concatenate([part.lengths for part in parts]), parts[0].dtype, parts)

    def astype(self, dtype: DTypeLike) -> Spans:
        if self.dtype == dtype:
            return self
        rows = self.read()
        return Spans.of(Ragged(rows.values.astype(dtype), rows.offsets))

    def within(self, starts: Array | int, lengths: Array, width: int = 1) -> Spans:
        """A part of each row, which the caller keeps inside it. Both count items of `width` values."""
        if width > 1:
            starts, lengths = starts * width, lengths * width
        return Spans(self.addresses + starts * self.dtype.itemsize, lengths, self.dtype, self.owner)

    def read(self) -> Ragged:
        """A copy of the rows."""
        from tokenway.core.copy import copy_runs

        rows = Ragged.from_lengths(np.empty(int(self.lengths.sum()), self.dtype), self.lengths)
        copy_runs(self.addresses, self.lengths * self.dtype.itemsize, rows.values.view(np.uint8))
        return rows

    def __getitem__(self, rows: slice | Array) -> Spans:
        return Spans(self.addresses[rows], self.lengths[rows], self.dtype, self.owner)


class DeferredSpans(Spans):
    """Runs that still lie on a disk or in a bucket. `fetch` brings them, once their `addresses` are asked for.

    So their lengths cost no reading, and of a long document only the part that `within` leaves is read.
    """

    def __init__(self, places: Spans, fetch: Callable[[Spans], Spans]) -> None:
        self._places, self._fetch = places, fetch
        self._fetched: list[Spans] = []
        self.lengths, self.dtype, self.owner = places.lengths, places.dtype, self._fetched

    @property
    def addresses(self) -> Array:  # type: ignore[override]
        if not self._fetched:
            self._fetched.append(self._fetch(self._places))
        return self._fetched[0].addresses

    def within(self, starts: Array | int, lengths: Array, width: int = 1) -> Spans:
        if self._fetched:
            return super().within(starts, lengths, width)
        return DeferredSpans(self._places.within(starts, lengths, width), self._fetch)


class Remote(NamedTuple):
    """What a loader needs to know of a store behind a URL, which has this as its `remote`.

    Attributes:
        cache, cache_bytes: the cache's file, and its size.
        size: the bytes of all its rows.
        tokens: of all its rows.
        chunk_bytes: what reading one row may download.
    """

    cache: str
    cache_bytes: int
    size: int
    tokens: int
    chunk_bytes: int


@runtime_checkable
class MappedRows(Protocol):
    """Rows that the loader can gather straight from memory."""

    @property
    def schema(self) -> Schema: ...

    @property
    def fingerprint(self) -> str:
        """Changes whenever the rows' contents or order change."""

    def __len__(self) -> int: ...

    def lengths(self, field: str) -> Array:
        """int32 or int64 `[rows]`, the number of values that each row has in a field, found without reading them."""

    def locate(self, indices: Array) -> dict[str, Spans]:
        """Every field of the rows at the int64 `indices`."""

    def count_trained(self, indices: Array) -> Array:
        """For each row, the tokens that the loss covers, found without reading the tokens."""
