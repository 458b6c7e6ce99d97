"""Reading records against the layout that was settled. One that disagrees with it is refused."""

from __future__ import annotations

import shlex
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from tokenway.core.errors import DataError, RowError, brief
from tokenway.core.ragged import Array, Ragged
from tokenway.rows.fields import IGNORE, Field
from tokenway.rows.kinds import KINDS
from tokenway.rows.reading.columns import Columns
from tokenway.rows.reading.settle import Settled, conform
from tokenway.rows.reading.unpacking import PACKING_FIELDS
from tokenway.rows.schema import Schema
from tokenway.sources.options import ReadOptions
from tokenway.sources.records import Records, renumbered
from tokenway.sources.roles import role_of
from tokenway.sources.shapes.labels import ClassNumbers, class_label
from tokenway.sources.shapes.recognition import unused_names
from tokenway.sources.shapes.unused import UnusedFieldError
from tokenway.sources.tokenized.columns import Presence, columns_of, text_column
from tokenway.sources.tokenized.layout import LABELS, OWN_NAMES, Layout, fixed_names, rows_aligned
from tokenway.sources.tokenized.padding import strip_padding
from tokenway.sources.tokenized.trl import make_whole, rewrite_trl

_APART = "Give every record the same fields, or prepare them as separate stores."
_ANSWER_ROLES = ("messages", "completion", "answer", "target", "chosen")


class Read(NamedTuple):
    """Rows, the record that each came from, and for each record whether it was padded."""

    fields: dict[str, Ragged]
    record_of_row: Array
    was_padded: Array


class IdReader:
    """Gives the fields of `layout` in the dtypes of `schema`.

    Attributes:
        ignored: the fields that the records had no use for, in order.
    """

    def __init__(self, layout: Layout, schema: Schema, options: ReadOptions) -> None:
        self._layout, self._schema, self._options = layout, schema, options
        fields = {name: schema.fields[name] for name in layout.fields}
        self._texts = [name for name, field in fields.items() if field.holds in ("text", "json")]
        self._numbers = {name: field for name, field in fields.items() if name not in self._texts}
        single = {sequence.name for sequence in schema.rules.sequences if not sequence.lengths}
        targets = {name: field for name, field in fields.items() if field.align == "target" and not field.is_float}
        self._whole = [name for name, field in targets.items() if field.sequence in single]
        self._needed = _needed_names(layout)
        self._fixed = fixed_names(schema.kind, fields)
        self._left_alone = {*layout.unused, *options.keep, *options.align, *options.ignore} - {*layout.used, *fields}
        self._classes = ClassNumbers(schema.classes, may_be_missing=True)
        self.ignored: dict[str, None] = {}

    def read(self, records: Records) -> Read:
        """Raises `RowError` with the record's index."""
        presence = Presence(records)
        self._check_no_answer(presence.names)
        wanted = {*presence.lists, *OWN_NAMES, *self._layout.used, *self._layout.fields} - self._left_alone
        parts, used = [], set(self._options.keep)
        for start, end in presence.runs(wanted):
            names = presence.of(start, wanted)
            try:
                part, unused = self._read_alike(records.part(start, end), names)
            except RowError as error:
                raise RowError(start + error.index, error.error) from None
            except DataError as error:
                raise RowError(start, error) from None
            parts.append(part._replace(record_of_row=start + part.record_of_row))
            used |= {*names} - unused
        self.ignored |= dict.fromkeys(unused_names(presence.names, {*used, *self._layout.used}))
        return parts[0] if len(parts) == 1 else _joined(parts)

    def _check_no_answer(self, names: list[str]) -> None:
        """The text that the ids were made from may show that only a part of them is to be learnt."""
        options = self._options
        if self._schema.rules.loss != "ids" or options.task or self._layout.recorded:
            return
        for name in names:
            if (role := role_of(name)) in _ANSWER_ROLES and name not in (*options.keep, *options.ignore):
                cause = f"{brief(name)} seems to hold an answer, but with no labels every token would be trained"
                remedy = (
                    "Add a completion_mask that is 1 on each token to train, or tokenize the text with "
                    f"--field {shlex.quote(f'{role}={name}')}. To train every token, add --task text."
                )
                raise RowError(0, UnusedFieldError(cause, remedy))

    def _read_alike(self, records: Records, names: list[str]) -> tuple[Read, set[str]]:
        """Records that all have the fields `names`. Also gives those of them that were of no use."""
        if missing := [name for name in self._needed if name not in names]:
            raise DataError(f"this record has no {missing[0]}, and the first had", _APART)
        columns = columns_of(records, [name for name in names if name not in self._texts])
        padding = strip_padding(columns, self._fixed)
        self._number_classes(columns)
        rewrite_trl(columns, self._fixed)
        make_whole(columns, self._whole)
        settled = conform(columns, self._schema.kind, self._numbers)
        record_of_row = np.arange(len(records.values))
        if settled.bounds is not None:
            record_of_row = np.repeat(record_of_row, np.diff(settled.bounds))
        with renumbered(record_of_row):
            self._check_rest(settled)
            self._check_values(settled.values, is_shifted=padding[record_of_row, 0] > 0)
        fields = settled.values | {name: text_column(records, name).take(record_of_row) for name in self._texts}
        return Read(fields, record_of_row, padding.sum(axis=1) > 0), set(settled.rest)

    def _number_classes(self, columns: Columns) -> None:
        """A class may be given by its name. A number stays the number that it is."""
        for name in LABELS:
            column = columns.get(name)
            if self._schema.rules.has_classes and isinstance(column, list) and str in map(type, column):
                columns[name] = [self._class_number(index, label) for index, label in enumerate(column)]

    def _class_number(self, index: int, label: object) -> object:
        try:
            return self._classes[class_label(label)] if type(label) is str else label
        except DataError as error:
            raise RowError(index, error) from None

    def _check_rest(self, settled: Settled) -> None:
        """A field that the first records lacked must not be lost, if it bears on the tokens."""
        if settled.is_joined:
            raise DataError("this row is a window", "Prepare the rows that it was made of.")
        for name in settled.rest:
            if name in OWN_NAMES:
                raise DataError(f"this record has {name}, and the first had none", _APART)
            if (is_aligned := rows_aligned(name, settled)).any():
                cause = f"this record has a value of {name} for each token, and the first had none"
                remedy = f"Give it to every record or, to leave it out, use align={{{name!r}: 'list'}}."
                raise RowError(int(is_aligned.argmax()), DataError(cause, remedy))

    def _check_values(self, values: Mapping[str, Ragged], is_shifted: Array) -> None:
        schema = self._schema
        for name, field in self._numbers.items():
            if not field.dtype.startswith("float"):
                self._check_range(name, field, values[name])
            if field.holds == "flags" and (count := len(values[name][0])) != len(schema.classes or ()):
                raise DataError(f"it has {count} {name}, for {len(schema.classes or ())} classes", "Give one for each.")
            if field.holds == "spans":
                _check_spans(values[name], values[schema.rules.sequences[0].ids])
            if field.holds in ("spans", "places") and is_shifted.any():
                error = DataError(f"it is padded on the left, so its {name} have two readings", "Give it no padding.")
                raise RowError(int(is_shifted.argmax()), error)
        for sequence in schema.rules.sequences:
            ids = values[sequence.ids]
            if not sequence.lengths and not ids.lengths.all():
                error = DataError(f"its {sequence.ids} are empty", "Fill them in, or remove the record.")
                raise RowError(int(ids.lengths.argmin()), error)
            if sequence.labels and schema.rules.is_causal and not (self._options.task or self._layout.recorded):
                labels = values[sequence.labels]
                remedy = "Give labels unshifted or, if they are meant so, name the task (--task)."
                is_wrong = (labels.values != ids.values) & (labels.values != IGNORE)
                _refuse_any(labels, is_wrong, sequence.labels, "which is neither -100 nor its own token", remedy)

    def _check_range(self, name: str, field: Field, rows: Ragged) -> None:
        low, high = int(np.iinfo(field.dtype).min), int(np.iinfo(field.dtype).max)
        what, remedy = f"which does not fit the first records' {field.dtype}", "Correct it, or remove the record."
        if field.holds == "ids" and self._schema.vocab_size:
            low, high = 0, self._schema.vocab_size - 1
            what, remedy = f"outside the vocabulary of {high + 1:,}", "Give the tokenizer that made these ids."
        elif field.holds == "classes" and self._schema.classes:
            low, high = -1, len(self._schema.classes) - 1
            what = f"and there are {high + 1} classes"
        if len(rows.values) and (rows.values.min() < low or rows.values.max() > high):
            is_wrong = (rows.values < low) | (rows.values > high)
            if field.pad == IGNORE:
                is_wrong &= rows.values != IGNORE
            _refuse_any(rows, is_wrong, name, what, remedy)


def _needed_names(layout: Layout) -> list[str]:
    """An attention mask and the bounds of a pack only describe one record, and a repeated sequence may not occur."""
    rules = KINDS[layout.kind]
    optional = {*PACKING_FIELDS - layout.fields.keys()}
    for sequence in rules.sequences:
        optional.add(f"{sequence.prefix}attention_mask")
        if sequence.lengths:
            optional |= {sequence.ids, sequence.lengths}
    names = [*layout.used, *(name for name in layout.fields if name not in rules.fields)]
    return [name for name in names if name not in optional]


def _check_spans(spans: Ragged, ids: Ragged) -> None:
    _, first, last = spans.values.reshape(-1, 3).T
    is_wrong = (first < 0) | (first > last) | (last >= np.repeat(ids.lengths, spans.lengths // 3))
    if is_wrong.any():
        span = int(is_wrong.argmax())
        cause = f"the span from {first[span]} to {last[span]} is not inside its tokens"
        raise RowError(int(spans.rows_of(3 * span)), DataError(cause, "Give its first and its last token, from 0."))


def _refuse_any(rows: Ragged, is_wrong: Array, name: str, what: str, remedy: str) -> None:
    if is_wrong.any():
        place = int(is_wrong.argmax())
        raise RowError(int(rows.rows_of(place)), DataError(f"{name} holds {rows.values[place]}, {what}", remedy))


def _joined(parts: list[Read]) -> Read:
    return Read(
        {name: Ragged.concatenate([part.fields[name] for part in parts]) for name in parts[0].fields},
        np.concatenate([part.record_of_row for part in parts]),
        np.concatenate([part.was_padded for part in parts]),
    )
