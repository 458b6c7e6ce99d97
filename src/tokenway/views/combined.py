"""What a mix and a concatenation share: sources that must be alike, and rows that come from any of them."""

from __future__ import annotations

import abc
import dataclasses
import functools
from collections.abc import Callable, Collection, Iterator, Sequence

import numpy as np

from tokenway.core.errors import DataError, brief
from tokenway.core.ragged import Array, Ragged
from tokenway.rows.batch import Losses
from tokenway.rows.fields import Field
from tokenway.rows.kinds import KINDS, KindName
from tokenway.rows.located import Form, Spans
from tokenway.rows.pieces import Pieces
from tokenway.rows.reading.settle import Alignments
from tokenway.rows.schema import Schema
from tokenway.views.inputs import RowsLike, as_view
from tokenway.views.view import StoredRow, View


def checked_sources(
    sources: Sequence[RowsLike],
    any_template: bool,
    kind: KindName | None,
    extras: Collection[str],
    align: Alignments | None,
) -> list[View]:
    """The caller's sources as views, if their ids mean the same."""
    if not isinstance(sources, list | tuple) or not sources:
        raise DataError(f"sources is {brief(sources)}", "Give a list of stores, packs or windows.")
    views = [as_view(source, kind, extras, align) for source in sources]
    check_same_tokens(views)
    if not any_template:
        remedy = "Prepare them with the same template, or give any_template=True."
        _check_alike(views, "template_digest", "its chats have another template than those", remedy)
    return views


def check_same_tokens(views: Sequence[View]) -> None:
    for digest in ("vocabulary_digest", "dictionary_digest"):
        _check_alike(
            views, digest, "its ids stand for other tokens than those", "Prepare them with the same tokenizer."
        )


def _check_alike(views: Sequence[View], digest: str, cause: str, remedy: str) -> None:
    """Refuses sources whose stores differ in `digest`, where they know it. A mix among them has passed already."""
    if len(views) < 2:
        return
    found = [{getattr(store, digest, None) for store in view.stores or ()} - {None} for view in views]
    known = [number for number, digests in enumerate(found) if digests]
    for number in known[1:]:
        if found[number] != found[known[0]]:
            raise DataError(f"{cause} of source {known[0]}", remedy, f"source {number}")


class Combined(View):
    """Rows of several sources, with the fields of them all."""

    def __init__(self, sources: list[View]) -> None:
        self._sources, self.schema = sources, _shared_schema([source.schema for source in sources])
        self.form = Form(*map(any, zip(*(source.form for source in sources), strict=True)))
        if all(source.stores for source in sources):
            self.stores = [store for source in sources for store in source.stores or ()]
        lengths = [source.length or 0 for source in sources]
        self.length = max(lengths) if all(lengths) else None
        self.losses = Losses.total(source.losses for source in sources)

    @abc.abstractmethod
    def sources_of(self, indices: Array | Sequence[int]) -> Array:
        """The number of the source of each row, such as those of `batch.rows`; -1 for filler."""

    @abc.abstractmethod
    def _draw(self, indices: Array, epoch: int) -> Iterator[tuple[View, Array, Array, int]]:
        """Groups of rows: their source, their places in `indices`, their numbers in the source, and its epoch."""

    def pieces(self, indices: Array, epoch: int = 0) -> Pieces:
        parts, places = [], []
        for source, where, rows, source_epoch in self._draw(indices, epoch):
            parts.append(self._completed(source.pieces(rows, source_epoch)))
            places.append(where)
        merged = Pieces.merge(parts, places)
        return Pieces(merged.fields, merged.edges if self.form.is_packed else None)

    def _completed(self, part: Pieces) -> Pieces:
        """A source's rows with the fields that only other sources have. Text is its own labels."""
        fields, sequences = part.fields, {sequence.name: sequence for sequence in self.schema.rules.sequences}
        if self.form.is_joined:
            fields.setdefault("labels", fields["input_ids"])
        for name, field in self.schema.fields.items():
            if name in fields:
                continue
            if not field.is_per_token:
                fields[name] = Spans.empty(part.edges[-1], field.dtype)
            elif name == sequences[field.sequence].labels:
                fields[name] = fields[sequences[field.sequence].ids]
            else:
                lengths = fields[sequences[field.sequence].ids].lengths * field.width
                fields[name] = Spans.of(Ragged.from_lengths(np.full(lengths.sum(), field.pad, field.dtype), lengths))
        return part

    def count(self, indices: Array, epoch: int = 0, is_shifted: bool = False) -> Array:
        return self._ask(indices, epoch, lambda source, rows, turn: source.count(rows, turn, is_shifted)[None])[0]

    def sizes(self, indices: Array | None = None, epoch: int = 0) -> Array:
        def measure(source: View, rows: Array, turn: int) -> Array:
            sizes = source.sizes(rows, turn)
            return sizes.sum(axis=0, keepdims=True) if self.form.is_packed else sizes

        return self._ask(np.arange(len(self)) if indices is None else indices, epoch, measure)

    def stored_rows(self, indices: Array, epoch: int = 0) -> list[list[StoredRow]]:
        numbers, found = self.sources_of(indices).tolist(), {}
        for source, places, rows, turn in self._draw(indices, epoch):
            for place, stored in zip(places.tolist(), source.stored_rows(rows, turn), strict=True):
                found[place] = [one._replace(source=numbers[place]) for one in stored]
        return [found[place] for place in range(len(indices))]

    @functools.cached_property
    def most_lines(self) -> int:
        return 1 if self.form.is_packed else max(source.most_lines for source in self._sources)

    def _ask(self, indices: Array, epoch: int, ask: Callable[[View, Array, int], Array]) -> Array:
        groups = [(places, ask(source, rows, turn)) for source, places, rows, turn in self._draw(indices, epoch)]
        answers = np.empty((len(groups[0][1]), len(indices)), np.int64)
        for places, values in groups:
            answers[:, places] = values
        return answers


def _nature(field: Field) -> tuple[object, ...]:
    """What must agree. Ids of any dtype can be widened, and so can a kept number."""
    return field._replace(dtype=""), field.is_per_token and field.is_float


def _shared_kind(schemas: Sequence[Schema]) -> str:
    kinds = {schema.kind for schema in schemas}
    shared = kinds if len(kinds) == 1 else {KINDS[kind].mixes_as or kind for kind in kinds}
    if len(shared) > 1:
        raise DataError(f"the sources hold different kinds of row: {', '.join(sorted(kinds))}", "Mix rows of one kind.")
    return shared.pop()


def _shared_schema(schemas: Sequence[Schema]) -> Schema:
    kind = _shared_kind(schemas)
    fields = {name: field for schema in schemas for name, field in schema.fields.items()}
    for number, schema in enumerate(schemas):
        for name, field in fields.items():
            if name in schema.fields:
                is_alike = _nature(schema.fields[name]) == _nature(field)
            else:
                is_alike = field.is_extra or name in KINDS[kind].fields
            if not is_alike:
                cause = f"its {name} is missing, or is not like the other sources'"
                raise DataError(cause, "Prepare the sources with the same options.", f"source {number}")
    # A list of rows has no tokenizer, and no way to name its classes.
    if len({bool(schema.classes) for schema in schemas if schema.rules.has_classes and schema.vocab_size}) > 1:
        cause = "some sources name their classes and others have only numbers, which may mean other classes"
        raise DataError(cause, "Prepare them with the same classes (--classes STORE).")
    shared = dataclasses.replace(schemas[0], kind=kind, fields=fields)
    for name in ("pad_id", "eos_id", "mask_id", "vocab_size", "special_ids", "classes", "model"):
        known = [value for schema in schemas if (value := getattr(schema, name)) not in (None, ())]
        if name in ("vocab_size", "classes") and len(set(known)) > 1:
            cause = f"the sources differ in {name}: {brief(known)}"
            raise DataError(cause, "Prepare them with the same tokenizer and classes.")
        if name == "model" and len({model.type for model in known}) > 1:  # Neither is more likely than the other.
            known = [None]
        if known:
            shared = dataclasses.replace(shared, **{name: known[0]})
    return shared
