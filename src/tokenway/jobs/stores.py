"""A split, a mix or windows, for the jobs that take a store."""

from __future__ import annotations

import dataclasses
import functools
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, cast

import numpy as np

from tokenway.core.errors import DataError
from tokenway.core.files.locations import Locator, PathOrUrl
from tokenway.core.ragged import Array, Ragged
from tokenway.rows.located import Spans
from tokenway.store.columns.column import Column
from tokenway.store.columns.readers import stretches
from tokenway.store.contents import Contents, Source
from tokenway.store.store import Store

if TYPE_CHECKING:
    from tokenway.views.view import View

    StoreLike = Store | View | PathOrUrl

_VALUES_AT_ONCE = 1 << 20


def as_store(rows: StoreLike, split: str | None = None, locator: Locator | None = None) -> Store:
    """What a job was given, open."""
    if isinstance(rows, Store):
        store = rows
    elif hasattr(rows, "pieces"):  # Importing `View` would import Numba.
        store = Store(_ViewContents(cast("View", rows)))
    else:
        return Store.open(locator.if_url("the store", rows) if locator else rows, split)
    if split not in (None, store.split):
        raise DataError(f"split is {split!r}, but the store is open already", "Give the split to Store.open.")
    return store


def view_of(store: Store) -> View | None:
    """The view that it stands for, if any."""
    return store.contents.view if isinstance(store.contents, _ViewContents) else None


def bases_of(store: Store) -> Sequence[Store]:
    """The stores on disk that hold these rows: this one, unless it stands for a view."""
    return store.contents.bases if isinstance(store.contents, _ViewContents) else [store]


def rows_in_bases(store: Store, rows: Array) -> tuple[Array, Array] | None:
    """For each of these rows, its store's number in `bases_of` and its number there. None for windows."""
    if not isinstance(contents := store.contents, _ViewContents):
        return np.zeros_like(rows), rows
    if contents.view.form.is_joined:
        return None
    numbers = {id(base): number for number, base in enumerate(contents.bases)}
    stored = [one for (one,) in contents.view.stored_rows(rows)]
    return np.array([numbers[id(one.store)] for one in stored]), np.array([one.row for one in stored])


class _ViewContents(Contents):
    """The rows that the view gives in its first epoch."""

    format = "view"

    def __init__(self, view: View) -> None:
        if view.stores is None:
            raise DataError("these rows come from a list", "Give a store, or a view of stores.")
        if view.form.is_packed:
            cause = "these rows are packed, and only a batch can keep their examples apart"
            raise DataError(cause, "Give the rows that they were made from.")
        self.losses = view.losses
        self.view, self.bases = view, cast("Sequence[Store]", view.stores)
        readers = {name: _ViewReader(view, name, self.bases) for name in view.schema.fields}
        fields = {name: field._replace(dtype=readers[name].dtype.name) for name, field in view.schema.fields.items()}
        # The path is for messages.
        super().__init__(Path(repr(view)), dataclasses.replace(view.schema, fields=fields), readers)

    @property
    def tokenizer_files(self) -> dict[str, bytes]:
        return next(filter(None, (store.tokenizer_files for store in self.bases)), {})

    @property
    def vocabulary_digest(self) -> str | None:
        return next(filter(None, (store.vocabulary_digest for store in self.bases)), None)

    @property
    def fingerprint(self) -> str:
        return self.view.fingerprint

    def source(self, row: int) -> Source:
        return Source(str(self.path), "records", row + 1)

    def count_trained(self, indices: Array) -> Array:
        return self.view.count(indices)


class _ViewReader:
    def __init__(self, view: View, name: str, bases: Sequence[Store]) -> None:
        self._view, self._name, self._field = view, name, view.schema.fields[name]
        self._is_as_stored = all(name in store.readers for store in bases) and not view.form.is_joined
        self._bases = bases
        self._own = [store.readers[name] for store in bases if name in store.readers]
        self.dtype = np.result_type(*(reader.dtype for reader in self._own))
        if name == "labels" and len(self._own) < len(bases):  # Text that is mixed with chats has its ids for labels.
            self.dtype = np.result_type(self.dtype, *(store.readers["input_ids"].dtype for store in bases))

    def __len__(self) -> int:
        return len(self._view)

    def row(self, index: int) -> Array:
        return self.read(index, index + 1).values

    def lengths(self) -> Array:
        return self._lengths

    @functools.cached_property
    def _lengths(self) -> Array:
        if self._field.is_per_token:
            return self._view.sizes()[self._sequence] * self._field.width
        return self.locate(np.arange(len(self))).lengths

    @functools.cached_property
    def _sequence(self) -> int:
        return [sequence.name for sequence in self._view.schema.sequences].index(self._field.sequence)

    def locate(self, indices: Array) -> Spans:
        if len(indices) < 2 or self._copy is None:
            return self._in_view(indices)
        values, places = self._copy
        return Spans.of(values, places[indices])

    def _in_view(self, indices: Array) -> Spans:
        from tokenway.rows.pieces import numbers_of

        located = self._view.pieces(indices).fields
        spans = located[self._name]
        if self._field.is_scalar:  # A mix's source may lack it.
            spans = Spans.of(Ragged(numbers_of(spans), np.arange(len(indices) + 1)))
        spans = spans.astype(self.dtype)
        if self._field.is_per_token and not self._is_as_stored:
            ids = located[self._view.schema.sequences[self._sequence].ids]
            return _resized(spans, ids.lengths * self._field.width, self._field.pad)
        return spans

    def read(self, start: int, stop: int) -> Ragged:
        return self.locate(np.arange(start, stop)).read()

    @functools.cached_property
    def _copy(self) -> tuple[Ragged, Array] | None:
        """Shuffled rows from a bucket that overflow its cache, in a temporary file; and each one's place there.

        They are copied in their stored order, since in their own each stretch would download all the data again.
        """
        remotes = [store.remote for store in dict.fromkeys(self._bases) if store.remote]
        size, room = sum(one.size for one in remotes), min((one.cache_bytes for one in remotes), default=0)
        if size <= room // 2:
            return None
        try:
            order = self._view.stored_order
        except DataError:  # Windows of shuffled documents, which each lie in many places.
            if size * min(self._view.tokens / sum(one.tokens for one in remotes), 1) <= room:
                return None
            cause = f"shuffled windows would download {size:,} bytes again and again, since the cache holds {room:,}"
            remedy = "Raise cache_bytes, or convert the documents to a local store and cut the windows from that."
            raise DataError(cause, remedy) from None
        if order is None:
            return None
        lengths, sizes = [], self._view.sizes().sum(axis=0)[order] * self._field.width
        with tempfile.TemporaryFile() as file:
            for start, stop in stretches(sizes, _VALUES_AT_ONCE):
                part = self._in_view(order[start:stop]).read()
                file.write(part.values.data)
                lengths.append(part.lengths)
            file.write(bytes(self.dtype.itemsize))  # An empty file can't be mapped.
            file.flush()
            values = np.memmap(file, self.dtype, "r")[:-1]
        return Ragged.from_lengths(values, np.concatenate(lengths)), np.argsort(order)

    def columns(self) -> Iterator[Column]:
        return (column for reader in self._own for column in reader.columns())


def _resized(spans: Spans, lengths: Array, pad: float) -> Spans:
    """Without a window's targets for the token after it, and with padding for a mix's source that lacks the field."""
    is_missing = spans.lengths < lengths
    if not is_missing.any():
        return spans.within(0, lengths)
    padding = np.full(lengths[is_missing].max(), pad, spans.dtype)
    return Spans(np.where(is_missing, padding.ctypes.data, spans.addresses), lengths, spans.dtype, (spans, padding))
