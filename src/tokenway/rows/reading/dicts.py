"""Rows as dicts: a caller's list to checked ragged arrays, and a view's row back to a dict."""

from __future__ import annotations

import numbers
import pickle
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple, Protocol

import numpy as np

from tokenway.core.copy import find_runs
from tokenway.core.errors import DataError, RowError, brief
from tokenway.core.ragged import Array, Ragged
from tokenway.rows.fields import IGNORE, Field
from tokenway.rows.kinds import KINDS, PLACES
from tokenway.rows.located import Form, PackedRow, Row, Spans
from tokenway.rows.pieces import Pieces, numbers_of, values_of
from tokenway.rows.reading.columns import Column, Columns, first_leaf, lengths_of
from tokenway.rows.reading.settle import BY_PRODUCTS, Alignments, Settled, settle
from tokenway.rows.reading.unpacking import next_name
from tokenway.rows.schema import Schema

_ANSWERS = ("labels", "next_sentence_label")  # Models take these for the whole row.
_PLAIN = Form()
_INT64 = np.dtype(np.int64)


class Dicts(Protocol):
    """A list of dicts of lists, arrays or tensors, or anything like one, such as a Hugging Face `Dataset`."""

    def __len__(self) -> int: ...

    def __iter__(self) -> Iterator[Mapping[str, object]]: ...


class Parsed(NamedTuple):
    """A list's rows, copied into ragged arrays.

    Attributes:
        values: of each field, with a row for each example.
        bounds: which examples share a packed row.
        given: the names of the fields that the rows came with, but for those named as extras.
        int_rows: as in `Settled`. A saved state's fingerprint depends on this and on `given`.
        origin: the schema of the store or view that the rows were read from.
    """

    kind: str
    fields: dict[str, Field]
    values: dict[str, Ragged]
    bounds: Array | None
    form: Form
    given: Collection[str]
    int_rows: Mapping[str, Collection[int]]
    origin: Schema | None

    def pieces(self, indices: Array | None = None) -> Pieces:
        """The rows at `indices`, or all of them."""
        bounds = self.bounds
        if indices is None:
            return Pieces({name: _located(rows) for name, rows in self.values.items()}, bounds)
        if bounds is not None:
            counts = bounds[indices + 1] - bounds[indices]
            examples = Ragged.from_lengths(np.repeat(bounds[indices], counts), counts)
            indices, bounds = examples.values + examples.columns, examples.offsets
        return Pieces({name: Spans.of(values, indices) for name, values in self.values.items()}, bounds)


def _located(rows: Ragged) -> Spans:
    """`Spans.of` for all of a few rows, in half the time."""
    values, count = rows.values, len(rows.offsets) - 1
    if values.dtype is not _INT64 or not values.flags.carray:  # Each other type would be compiled anew.
        return Spans.of(rows)
    spans = Spans(np.empty(count, _INT64), np.empty(count, _INT64), _INT64, values)
    find_runs(values, rows.offsets, spans.addresses, spans.lengths)
    return spans


def as_list(rows: Dicts, remedy: str = "Give a list of dicts, each with input_ids.") -> list[Mapping[str, object]]:
    if isinstance(rows, list) and rows:
        if type(rows[0]) is PackedRow:
            return [row.data if isinstance(row, PackedRow) else row for row in rows]
        return rows
    if isinstance(rows, str | bytes | Mapping) or not hasattr(rows, "__len__") or not len(rows):
        raise DataError(f"rows is {brief(rows)}", remedy)
    return list(rows)


def columns_of(rows: list[Mapping[str, object]]) -> Columns:
    first = rows[0]
    if set(map(type, rows)) <= {dict, Row} and set(map(len, rows)) == {len(first)}:  # The usual case, in half the time.
        try:
            return {name: [row[name] for row in rows] for name in first}
        except KeyError:
            pass
    for index, row in enumerate(rows):
        if not isinstance(row, Mapping):
            remedy = "Give one flat list of dicts with input_ids."
            if hasattr(row, "schema"):
                remedy = "Give one store or view. Combine several with tw.mix."
            elif hasattr(row, "rows"):
                remedy = "Give what its rows() returns, joined into one list."
            raise DataError(f"it holds {brief(row)}", remedy, f"row {index}")
        if row.keys() != first.keys():
            raise DataError(f"it holds {brief(list(row))}", f"Give each row the fields {list(first)}.", f"row {index}")
    return {name: [row[name] for row in rows] for name in first}


def extra_names(extras: Collection[str] | None) -> Collection[str]:
    return (extras,) if isinstance(extras, str) else extras or ()


def parse(
    columns: Columns,
    kind: str | None = None,
    extras: Collection[str] = (),
    align: Alignments | None = None,
    *,
    first: object = None,
    known: Mapping[str, Field] | None = None,
    is_masked: bool = False,
) -> Parsed:
    """Settles the rows' kind and fields. If the `first` row was read from a store or a view, it knows them.

    Args:
        known: declarations of some fields, for rows that have none of their own.
        is_masked: the rows are for a masked language model, which has no causal labels and no prefix.
    """
    extras = extra_names(extras)
    given = [name for name in columns if name not in extras] if extras else list(columns)
    origin = first.schema if isinstance(first, Row) else None
    is_guessed = kind is None and (not isinstance(first, Row) or first.form.has_guessed_tags)
    if origin:
        if is_masked and origin.rules.can_mask and "next_label" in columns:
            causal = {"labels", *map(next_name, columns)}
            columns = {name: column for name, column in columns.items() if name not in causal}
        own = origin.rules.fields
        # Unless the rows have gained or lost labels since, as a window's have.
        if kind is None and own.keys() <= columns.keys() and ("labels" in columns) == ("labels" in own):
            kind = origin.kind
    known = origin.fields if origin else known or {}
    try:
        settled = settle(columns, kind, extras=extras, align=align, known=known, is_masked=is_masked)
    except RowError as error:
        raise error.error.at(f"row {error.index}") from None
    kind, fields, values, bounds, is_joined, rest, int_rows = settled
    for name, column in rest.items():
        is_extra = name in extras or (name in known and known[name].is_extra) or not _is_for_model(name, column)
        is_uneven = not is_extra and name not in (align or ()) and _has_item_for_each_token(column, settled)
        field = Field("uint8", "list", is_extra=is_extra, holds="uneven" if is_uneven else "objects")
        fields[name] = field._replace(align="one", pad=IGNORE) if name in _ANSWERS else field
        values[name] = _pickled(name, column)
    form = _PLAIN
    if bounds is not None or is_joined:
        # A pack that was mixed with windows looks like one of them.
        has_packs = bounds is not None and (not is_joined or (isinstance(first, Row) and first.form.has_packs))
        form = Form(is_packed=bounds is not None, has_packs=has_packs, is_joined=is_joined)
    if is_guessed and KINDS[kind].has_classes and KINDS[kind].has_token_loss:
        form = form._replace(has_guessed_tags=True)
    return Parsed(kind, fields, values, bounds, form, given, int_rows, origin)


def check_not_by_chance(parsed: Parsed) -> None:
    """Refuses labels whose kind was read from lengths that may match by chance, as they can in one batch."""
    sequence = KINDS[parsed.kind].sequences[0]
    if sequence.labels is None or sequence.prefix or parsed.origin:
        return
    ids, labels = parsed.values[sequence.ids], parsed.values[sequence.labels].values
    if not np.ptp(ids.lengths) and IGNORE not in labels and not np.array_equal(labels, ids.values):
        cause = "the labels are as long as the ids but are not the ids, so they may be tags or a decoder's target"
        raise DataError(cause, "Say which with kind='tagging', kind='seq2seq' or kind='chat'.")


def _is_for_model(name: str, column: Column) -> bool:
    """Arrays of numbers are. Single values, strings and all else are extras."""
    leaf, axes = first_leaf(column)
    return isinstance(leaf, numbers.Real) and name not in BY_PRODUCTS and (axes > 0 or name in (*_ANSWERS, *PLACES))


def _has_item_for_each_token(column: Column, settled: Settled) -> bool:
    rules = KINDS[settled.kind]
    if not rules.has_token_loss or first_leaf(column)[1] < 2:
        return False
    return any(np.array_equal(lengths_of(column), settled.values[one.ids].lengths) for one in rules.sequences)


def _pickled(name: str, column: Column) -> Ragged:
    """Any values as bytes, which can be packed and mixed like every other field."""
    try:
        pickles = [pickle.dumps(value) for value in column]
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise DataError(f"{name} can't be copied: {error}", "Leave it out of the rows.") from None
    return Ragged.from_lengths(np.frombuffer(b"".join(pickles), np.uint8), [len(data) for data in pickles])


def row_of(located: Mapping[str, Spans], schema: Schema, form: Form) -> Row:
    """One located row as a dict of new arrays, from which `parse` gets the same examples back."""
    if not form.is_packed and not form.is_joined:
        return Row.of({name: _only_value(field, located[name]) for name, field in schema.fields.items()}, schema, form)
    # A whole example's field has a value for each example. The others only keep their places for now.
    each = {
        name: None if field.is_per_token else values_of(field, located[name]) for name, field in schema.fields.items()
    }
    row = Row.of(each, schema, form)
    for sequence in schema.sequences:
        lengths = located[sequence.ids].lengths
        for name in sequence.fields:
            field, examples = schema.fields[name], located[name]
            if form.is_joined and field.align == "target":
                after = field.value(examples[-1:].read().values)[lengths[-1] :]
                row[next_name(name)] = after[0] if len(after) else np.full(field.shape, field.pad, after.dtype)
                examples = examples.within(0, lengths, field.width)
            row[name] = field.value(examples.read().values)
        has_own_positions = f"{sequence.prefix}position_ids" in schema.fields
        if form.is_packed and not has_own_positions:
            row[f"{sequence.prefix}position_ids"] = np.concatenate([np.arange(length) for length in lengths])
        is_for_trl = form.has_packs and not sequence.prefix  # It keeps `seq_lengths`, and drops the positions.
        if is_for_trl or (form.is_packed and has_own_positions):
            row[f"{sequence.prefix}seq_lengths"] = lengths.astype(np.int64)
    if form.is_joined:
        row.update(_joined_labels(located))
    return row


def _only_value(field: Field, spans: Spans) -> object:
    """As a store's row has it, or as a list gave it."""
    if field.is_pickled:
        return values_of(field, spans)[0]
    return numbers_of(spans).reshape(()) if field.is_scalar else field.value(spans.read().values)


def _joined_labels(located: Mapping[str, Spans]) -> dict[str, Array]:
    """A label for each token, and `next_label` for the token after the row."""
    lengths = located["input_ids"].lengths
    labels = np.full(lengths.sum() + 1, IGNORE)
    for start, piece in zip(np.cumsum(lengths) - lengths, located["labels"].read(), strict=True):
        first = int(start > 0)  # Whether a sequence's first token is a target is up to the sequence before it.
        labels[start + first : start + len(piece)] = piece[first:]
    return {"labels": labels[:-1], "next_label": np.asarray(labels[-1])}
