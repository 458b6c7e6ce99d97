"""Rows of one text or two, perhaps with classes, a score, tags or spans; and of the steps of a solution."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import cast

import numpy as np

from tokenway.core.errors import DataError, RowError
from tokenway.core.ragged import Ragged
from tokenway.jobs.prepare.encoders.base import (
    Evidence,
    Notes,
    Rows,
    StopError,
    TextEncoder,
    each,
    one_row_each,
    scalars,
)
from tokenway.jobs.prepare.settings import Start
from tokenway.rows.fields import IGNORE, TOKEN_TYPES
from tokenway.rows.schema import Schema
from tokenway.sources.records import Records, renumbered
from tokenway.sources.shapes import tasks
from tokenway.sources.shapes.annotations import Spanned, Tagged
from tokenway.sources.shapes.cells import Texts
from tokenway.sources.shapes.label_lists import Flagged, Solution
from tokenway.sources.shapes.labels import Label
from tokenway.text.sentences import encode_pairs, encode_spans, encode_words
from tokenway.text.tokenizer.tokenizer import Tokenizer

Labelled = tuple[Texts, Label]

_MEANINGS = {"classes": "the numbers of its classes", "multi-hot": "a 0 or 1 for each class"}


class Documents(TextEncoder[str]):
    task = tasks.TEXT

    def canonical(self, records: Records) -> Sequence[str]:
        if records.is_text and {*map(type, records.values)} == {str}:  # A text file's lines need no converting.
            return cast(Sequence[str], records.values)
        return super().canonical(records)

    def rows(self, records: Sequence[str]) -> Rows:
        return one_row_each({"input_ids": self.closed(records)})


class Sentences(TextEncoder[Texts]):
    task = tasks.SENTENCES

    @classmethod
    def describe(cls, start: Start, first: Texts) -> Start:
        return _with_types_of_pair(start, first)

    def rows(self, records: Sequence[Texts]) -> Rows:
        return one_row_each(_encode(records, self.schema, self.tokenizer))


class Scored(TextEncoder[Labelled]):
    task = tasks.REGRESSION

    @classmethod
    def describe(cls, start: Start, first: Labelled) -> Start:
        return _with_types_of_pair(start, first[0])

    def rows(self, records: Sequence[Labelled]) -> Rows:
        texts, labels = zip(*records, strict=True)
        fields = _encode(texts, self.schema, self.tokenizer)
        if not self.schema.rules.has_classes:
            return one_row_each(fields | {"labels": scalars(each(labels, _score), self.schema.fields["labels"].dtype)})
        numbers = scalars(each(labels, self.class_numbers(may_be_missing=True).__getitem__), "int32")
        notes: Notes = {"its label is missing, so it is -100 and not trained": np.flatnonzero(numbers.values == IGNORE)}
        return one_row_each(fields | {"labels": numbers}, notes)


class Classified(Scored):
    task = tasks.CLASSIFICATION

    @classmethod
    def labels_of(cls, record: Labelled) -> Iterable[Label]:
        return record[1:]


class Flags(TextEncoder[Flagged]):
    task = tasks.MULTI_LABEL
    readings = ("classes", "multi-hot")

    @classmethod
    def describe(cls, start: Start, first: Flagged) -> Start:
        return _with_types_of_pair(start, first.texts)

    @classmethod
    def labels_of(cls, record: Flagged) -> Iterable[Label]:
        return [*record.labels, *record.absent] if "classes" in record.readings else ()

    @classmethod
    def evidence_of(cls, record: Flagged) -> Iterable[Evidence]:
        if "multi-hot" in record.readings:
            return [Evidence(record.readings, len(record.labels))]
        return [Evidence(record.readings, max((label + 1 for label in record.labels if type(label) is int), default=0))]

    def rows(self, records: Sequence[Flagged]) -> Rows:
        classes, count = self.class_numbers(), len(self.schema.classes or ())
        if not count:
            raise StopError(0, "no record has a class", "Name them with classes (--classes).")
        flags = np.zeros((len(records), count), np.float32)
        for index, (_, labels, own, _) in enumerate(records):
            is_list = self.reading_of(index, labels, own, _MEANINGS.__getitem__) == "classes"
            try:
                if is_list:
                    for label in labels:
                        flags[index, classes[label]] = 1
                elif len(labels) == count:
                    flags[index] = labels
                else:
                    raise DataError(f"it has {len(labels)} labels, for {count} classes", "Give 0 or 1 for each class.")
            except DataError as error:
                raise RowError(index, error) from None
        fields = _encode([record.texts for record in records], self.schema, self.tokenizer)
        return one_row_each(fields | {"labels": Ragged(flags.ravel(), np.arange(len(records) + 1) * count)})


class SourceAndTarget(TextEncoder[Texts]):
    task = tasks.SEQ2SEQ

    def rows(self, records: Sequence[Texts]) -> Rows:
        sources, targets = zip(*records, strict=True)
        return one_row_each({"input_ids": self.tokenizer.encode_batch(sources), "labels": self.closed(targets)})


class PrefixAndTarget(TextEncoder[Texts]):
    task = tasks.PREFIX_LM

    def rows(self, records: Sequence[Texts]) -> Rows:
        ids, types = encode_pairs(self.tokenizer, cast(Sequence[tuple[str, str]], records), is_prefix_lm=True)
        return one_row_each({"input_ids": ids, "token_type_ids": types})


class Tags(TextEncoder[Tagged]):
    task = tasks.TAGGING

    @classmethod
    def labels_of(cls, record: Tagged) -> Iterable[Label]:
        return record[1]

    def rows(self, records: Sequence[Tagged]) -> Rows:
        sentences, tag_lists = zip(*records, strict=True)
        classes = self.class_numbers()
        numbers = Ragged.from_rows(each(tag_lists, lambda tags: list(map(classes.__getitem__, tags))), np.int64)
        ids, labels, unknown = encode_words(self.tokenizer, sentences, numbers.values)
        notes: Notes = {"a word with no token became the unknown token": unknown}
        return one_row_each({"input_ids": ids, "labels": labels}, notes)


class Spans(TextEncoder[Spanned]):
    task = tasks.SPANS

    @classmethod
    def labels_of(cls, record: Spanned) -> Iterable[Label]:
        return (kind for kind, _, _ in record[1])

    def rows(self, records: Sequence[Spanned]) -> Rows:
        texts, span_lists = zip(*records, strict=True)
        classes = self.class_numbers()
        numbered = each(span_lists, lambda spans: [(classes[kind], start, end) for kind, start, end in spans])
        ids, triples, widened = encode_spans(self.tokenizer, texts, numbered)
        return one_row_each({"input_ids": ids, "spans": triples}, {"a span was widened to whole tokens": widened})


class Steps(TextEncoder[Solution]):
    """As trl has it: any BOS, the prompt, and each step with the separator, whose last token has the step's label."""

    task = tasks.STEPWISE
    options = ("step_separator",)

    @classmethod
    def labels_of(cls, record: Solution) -> Iterable[Label]:
        return record.labels

    def rows(self, records: Sequence[Solution]) -> Rows:
        request, tokenizer = self.recipe.request, self.tokenizer
        classes = self.class_numbers()
        verdicts = Ragged.from_rows(each(records, lambda record: [classes[one] for one in record.labels]), np.int32)
        if request.train_on == "last":
            verdicts.values[verdicts.columns < np.repeat(verdicts.lengths - 1, verdicts.lengths)] = IGNORE
        spelt = "\n" if request.step_separator is None else request.step_separator
        separator = tokenizer.encode(spelt, False, rendered=True).tolist()
        prompts = tokenizer.encode_batch((record.prompt for record in records), False)
        owners = np.repeat(np.arange(len(records)), verdicts.lengths)
        with renumbered(owners):
            steps = tokenizer.encode_batch((step for one in records for step in one.steps), False).wrap([], separator)
            if not steps.lengths.all():
                raise RowError(
                    int(steps.lengths.argmin()), DataError("a step has no token", "Remove it and its label.")
                )
        order = np.argsort(np.concatenate([np.arange(len(records)), owners]), kind="stable")
        start = [] if tokenizer.bos_id is None else [tokenizer.bos_id]
        parts = Ragged.concatenate([prompts.wrap(start, []), steps]).take(order)
        labels = np.full(len(parts.values), IGNORE, np.int32)
        labels[parts.offsets[1:][order >= len(records)] - 1] = verdicts.values
        offsets = parts.offsets[verdicts.offsets + np.arange(len(records) + 1)]
        return one_row_each({"input_ids": Ragged(parts.values, offsets), "labels": Ragged(labels, offsets)})


def _with_types_of_pair(start: Start, texts: Texts) -> Start:
    return start._replace(fields={"token_type_ids": TOKEN_TYPES}) if len(texts) == 2 else start


def _encode(records: Sequence[Texts], schema: Schema, tokenizer: Tokenizer) -> dict[str, Ragged]:
    count = 2 if "token_type_ids" in schema.fields else 1
    if {*map(len, records)} != {count}:
        index = next(index for index, texts in enumerate(records) if len(texts) != count)
        cause = f"this record has {len(records[index])} texts, and the first had {count}"
        raise RowError(index, DataError(cause, "Give every record as many."))
    if count == 1:
        return {"input_ids": tokenizer.encode_batch(text for (text,) in records)}
    ids, types = encode_pairs(tokenizer, cast(Sequence[tuple[str, str]], records), is_prefix_lm=False)
    return {"input_ids": ids, "token_type_ids": types}


def _score(label: Label) -> float:
    if isinstance(label, str):
        raise DataError(f"the label {label!r} is a name, but others are scores", "Give a number.")
    return label
