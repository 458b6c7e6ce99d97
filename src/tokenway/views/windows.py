"""Documents joined end to end, and cut into equal windows."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from tokenway.core.errors import DataError, check_int, strict_options
from tokenway.core.ragged import Array, Ragged
from tokenway.core.shuffle import seed_for, shuffled
from tokenway.rows.batch import Losses
from tokenway.rows.fields import IGNORE
from tokenway.rows.located import Spans
from tokenway.rows.pieces import Pieces, sum_by
from tokenway.rows.reading.settle import Alignments
from tokenway.views.epochs import SharedEpoch
from tokenway.views.inputs import RowsLike, as_view, check_examples
from tokenway.views.plans.blocks import NEIGHBOURS, shuffled_among_neighbours
from tokenway.views.view import StoredRow, View, records_at, stored_rows_at

_DOCUMENTS_AT_ONCE = 1 << 20


@strict_options
def windows(
    rows: RowsLike,
    length: int = 4096,
    *,
    seed: int = 0,
    shuffle: bool = True,
    reset_position_ids: bool = False,
    eod_mask_loss: bool = False,
    keep_tail: bool = False,
    extras: Collection[str] = (),
    align: Alignments | None = None,
) -> Windows:
    """Join documents and cut them into rows of exactly `length` tokens. They are shuffled anew for each epoch.

    A row has `input_ids`, `labels` and `next_label`: the token after the window, which the `megatron` layout trains as
    the last label. A document is one of `rows`; token values are never looked at. Per-token fields come along, and a
    target has its own next value, such as `next_weights`. Extras of a whole document don't.

    Args:
        reset_position_ids: each document in a window is a sequence of its own, with positions from 0.
        eod_mask_loss: don't train a document's last token to predict the next document's first.
        keep_tail: give the tokens after the last whole window as a short one. Otherwise `losses` counts them.
        extras, align: for a list's rows, as in `collate`.
    """
    source = as_view(rows, None, extras, align)
    schema = source.schema
    check_examples(source, schema.rules.can_split, "joined into windows", "Use pack, which keeps each example whole.")
    if names := schema.unmovable_fields:
        cause = f"{names[0]} has no value for each token, so windows can't carry it"
        raise DataError(cause, "Use pack, or name the field in extras to leave it behind.")
    switches = _Switches(bool(shuffle), bool(reset_position_ids), bool(eod_mask_loss), bool(keep_tail))
    return Windows(source, check_int("length", length, 1, 2**31 - 2), check_int("seed", seed), switches)


class _Switches(NamedTuple):
    """Saved states depend on this order."""

    shuffle: bool
    reset_position_ids: bool
    eod_mask_loss: bool
    keep_tail: bool


class _Parts(NamedTuple):
    """The parts of documents in some windows and in the token after each. Window `i` has `bounds[i]:bounds[i + 1]`."""

    documents: Array
    starts: Array
    lengths: Array
    bounds: Array


class Windows(View):
    """Equal rows, cut from joined documents. With a `group`, only so many neighbours are shuffled together."""

    length: int

    def __init__(self, source: View, length: int, seed: int, switches: _Switches, group: int = 0) -> None:
        self._remake = functools.partial(Windows, source, length, seed, switches, group)
        self._derive_from(source)
        self._source, self.length, self._switches = source, length, switches
        self._given_seed, self._seed, self._group = seed, seed_for("windows", seed), group
        self.form = self.form._replace(
            is_joined=True, is_packed=switches.reset_position_ids, changes_by_epoch=switches.shuffle
        )
        self._epoch = SharedEpoch() if switches.shuffle else None
        fields = {name: field for name, field in source.schema.fields.items() if field.is_per_token}
        self.schema = dataclasses.replace(source.schema, fields=fields)
        self._document_lengths = source.sizes()[0]
        self._tokens = int(self._document_lengths.sum())
        self._count = -(-self._tokens // length) if switches.keep_tail else max(self._tokens - 1, 0) // length
        if not self._count:
            cause = f"the documents have {self._tokens:,} tokens, and a window with its last label takes {length + 1:,}"
            raise DataError(cause, "Use a smaller length, or keep_tail=True.")
        tail = max(self._tokens - self._count * length - 1, 0)
        self.losses = Losses.total([source.losses, source.left_for_later_epochs(), Losses(tokens=tail)])
        self.tokens = min(self._tokens, self._count * length)
        self._offsets: dict[int, Array] = {}

    def __len__(self) -> int:
        return self._count

    def pieces(self, indices: Array, epoch: int = 0) -> Pieces:
        parts, sizes = self._parts(indices, epoch), self.sizes(indices)[0]
        documents = self._source.pieces(parts.documents).fields
        text = documents["input_ids"].within(parts.starts, parts.lengths).read()
        targets = text.values
        if self._switches.eod_mask_loss:
            targets = targets.astype(np.int64)
            targets[text.offsets[:-1][parts.starts == 0]] = IGNORE
        firsts, afters = text.offsets[parts.bounds[:-1]], text.offsets[parts.bounds[1:]]
        starts, ends, bounds = firsts, firsts + sizes, None
        if self.form.is_packed:
            counts = np.diff(parts.bounds)
            starts, ends = text.offsets[:-1], np.minimum(text.offsets[1:], np.repeat(ends, counts))
            is_inside = starts < ends  # Not a document that only gives the last label.
            starts, ends, afters = starts[is_inside], ends[is_inside], np.repeat(afters, counts)[is_inside]
            bounds = np.concatenate([[0], np.cumsum(is_inside)])[parts.bounds]
        stops = np.minimum(ends + 1, afters)
        fields = {"input_ids": _stretches(text.values, starts, ends), "labels": _stretches(targets, starts, stops)}
        for name, field in self.schema.fields.items():
            if name not in fields:
                values = documents[name].within(parts.starts, parts.lengths, field.width).read().values
                own_stops = ends
                if field.align == "target":  # The value after the end, if that token is trained.
                    own_stops = np.where(targets[stops - 1] == IGNORE, ends, stops)
                fields[name] = _stretches(values, starts * field.width, own_stops * field.width)
        return Pieces(fields, bounds)

    def count(self, indices: Array, epoch: int = 0, is_shifted: bool = False) -> Array:
        sizes = self.sizes(indices)[0]
        has_next = indices * self.length + sizes < self._tokens
        if not (self._switches.eod_mask_loss or (self.form.is_packed and not is_shifted)):
            return sizes - 1 + (has_next & is_shifted)
        parts = self._parts(indices, epoch)
        trained = sum_by(parts.lengths - 1, parts.bounds)  # No part's first token is a target.
        return trained if is_shifted else trained - (has_next & (parts.lengths[parts.bounds[1:] - 1] > 1))

    def sizes(self, indices: Array | None = None, epoch: int = 0) -> Array:
        starts = (np.arange(len(self)) if indices is None else indices) * self.length
        return np.minimum(self._tokens - starts, self.length)[None]

    def records(self) -> Ragged:
        parts = self._parts(np.arange(len(self)), 0)
        return records_at(self._source, parts.documents, parts.bounds)

    def stored_rows(self, indices: Array, epoch: int = 0) -> list[list[StoredRow]]:
        parts = self._parts(indices, epoch)
        return stored_rows_at(self._source, parts.documents, parts.bounds)

    @property
    def stored_order(self) -> None:
        if not self._group and (self._switches.shuffle or self._source.stored_order is not None):
            cause = "shuffle_block needs windows of neighbours, and can't remake those that were picked out or fixed"
            raise DataError(cause, "Split or slice the documents first, and then cut windows with shuffle=True.")

    def regrouped(self) -> View:
        if self._group or not self._switches.shuffle:
            return self
        group = -(-NEIGHBOURS * len(self._source) // len(self))
        return Windows(self._source, self.length, self._given_seed, self._switches, group)

    def _identity(self) -> list[object]:
        name = "regrouped windows" if self._group else "windows"
        return [name, self._source.fingerprint, self.length, self._given_seed, *self._switches]

    def _documents(self, places: Array, epoch: int) -> Array:
        if self._group:
            places = shuffled_among_neighbours(places, len(self._source), self._group, self._seed, epoch)
            return self._source.in_stored_order(places)
        return shuffled(places, len(self._source), self._seed, epoch) if self.form.changes_by_epoch else places

    def _document_offsets(self, epoch: int) -> Array:
        """Where each document starts in an epoch's stream: one pass over the lengths, wherever the epoch is entered."""
        epoch *= self.form.changes_by_epoch
        if (offsets := self._offsets.get(epoch)) is None:
            offsets = np.zeros(len(self._source) + 1, np.int64)
            for start in range(0, len(self._source), _DOCUMENTS_AT_ONCE):
                places = np.arange(start, min(start + _DOCUMENTS_AT_ONCE, len(self._source)))
                offsets[places + 1] = offsets[start] + np.cumsum(self._document_lengths[self._documents(places, epoch)])
            # Two are kept, since a step of a mix may lie on both sides of an epoch's end.
            self._offsets = dict([*list(self._offsets.items())[-1:], (epoch, offsets)])
        return offsets

    def _parts(self, indices: Array, epoch: int) -> _Parts:
        offsets = self._document_offsets(epoch)
        begins = indices * self.length
        ends = np.minimum(begins + self.length + 1, self._tokens)
        firsts = np.searchsorted(offsets, begins, side="right") - 1
        counts = np.searchsorted(offsets, ends, side="left") - firsts
        spread = Ragged.from_lengths(np.repeat(firsts, counts), counts)
        places = spread.values + spread.columns
        starts = np.maximum(np.repeat(begins, counts), offsets[places])
        lengths = np.minimum(np.repeat(ends, counts), offsets[places + 1]) - starts
        used = Ragged(places, spread.offsets).select(lengths > 0)
        starts, lengths = starts[lengths > 0] - offsets[used.values], lengths[lengths > 0]
        return _Parts(self._documents(used.values, epoch), starts, lengths, used.offsets)


def _stretches(values: Array, starts: Array, stops: Array) -> Spans:
    return Spans(values.ctypes.data + starts * values.itemsize, stops - starts, values.dtype, values)
