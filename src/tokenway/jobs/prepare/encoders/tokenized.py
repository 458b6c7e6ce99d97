"""Rows of ready-made ids, which are stored as they are."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from tokenway.core.errors import RowError
from tokenway.jobs.prepare.encoders.base import Encoder, Notes, Rows, StopError, each, kind_of
from tokenway.jobs.prepare.settings import Recipe, Request, Start
from tokenway.rows.kinds import KINDS
from tokenway.sources.options import ReadOptions
from tokenway.sources.records import Records
from tokenway.sources.shapes.kept import column_name
from tokenway.sources.shapes.labels import Label, class_label
from tokenway.sources.tokenized.columns import recorded_digest, recorded_schema
from tokenway.sources.tokenized.layout import LABELS, Layout, settle_layout
from tokenway.sources.tokenized.reading import IdReader
from tokenway.store.identity import TEMPLATE_DIGEST, VOCABULARY_DIGEST, vocabulary_digest
from tokenway.text.tokenizer.tokenizer import Tokenizer

_SAMPLE_RECORDS = 256


class ReadyMade(Encoder):
    def __init__(self, recipe: Recipe, tokenizer: Tokenizer, *, is_plain: bool = False) -> None:
        super().__init__(recipe, tokenizer, is_plain=is_plain)
        assert recipe.start.layout is not None
        self._layout = recipe.start.layout
        carried = set(map(column_name, recipe.kept))
        fields = {name: field for name, field in recipe.schema.fields.items() if name not in carried}
        self._reader = IdReader(self._layout._replace(fields=fields), recipe.schema, recipe.request)
        self.ignored = self._reader.ignored

    @property
    def has_fast_path(self) -> bool:
        return False

    def encode(self, records: Records) -> Rows:
        self._check_recorded(records)
        fields, record_of_row, was_padded = self._reader.read(records)
        notes: Notes = {
            "its padding was taken off": np.flatnonzero(was_padded),
            "split into the sequences that were packed in it": np.flatnonzero(np.bincount(record_of_row) > 1),
        }
        if self.schema.counted_fields:
            notes["a row has no token to train"] = record_of_row[self.schema.count_trained(fields) == 0]
        return Rows(fields, record_of_row, notes)

    def _check_recorded(self, records: Records) -> None:
        """A file that `convert` wrote says which tokenizer and template made its ids, and names its classes."""
        recorded, schema = recorded_schema(records), self.schema
        if recorded is None:
            return
        if digest := recorded_digest(records, VOCABULARY_DIGEST):
            is_ours = digest == self._vocabulary_digest
        else:  # The first release recorded less, and a foreign store's files have no tokenizer.
            is_ours = not recorded.special_ids or recorded.vocab_size == schema.vocab_size
        if not is_ours:
            raise StopError(0, "these ids were made by another tokenizer", "Give the one that made them.")
        apart = "Prepare them as separate stores."
        if recorded.kind != schema.kind and not self.recipe.request.task:
            raise StopError(0, f"these are {recorded.kind} rows, but the first was a {schema.kind} row", apart)
        if self._layout.template and recorded_digest(records, TEMPLATE_DIGEST) not in (None, self._layout.template):
            raise StopError(0, "these chats have another template than the first", apart)
        if schema.rules.has_classes and recorded.classes not in (None, schema.classes):
            raise StopError(0, "these rows' classes are not the store's", apart)

    @functools.cached_property
    def _vocabulary_digest(self) -> str | None:
        return vocabulary_digest(self.tokenizer.files, Path(self.tokenizer.name))

    @classmethod
    def start(cls, records: Records, request: Request, kind: str | None) -> Start:
        """From a batch that starts with ids. `kind` is that of a store which is being added to."""
        task = request.task
        layout = _layout(records.part(0, _SAMPLE_RECORDS), kind_of(task) if task else kind, request)
        keys = {name: name for name in layout.used}
        fields = {name: field for name, field in layout.fields.items() if name not in KINDS[layout.kind].fields}
        layout = layout._replace(template=recorded_digest(records, TEMPLATE_DIGEST))
        return Start(task or layout.kind, layout.kind, keys, fields, layout=layout, class_count=layout.flags)

    @classmethod
    def labels_in(cls, records: Records, options: ReadOptions) -> Iterable[Label]:
        """Only a row's one label can be a name or a score. Reading no others keeps a table's in its buffers."""
        labels: list[Label] = []
        for name in LABELS:
            if type(records.part(0, 1).field(name)[0]) in (str, int, float):
                labels += each(records.field(name), lambda label: label if type(label) is float else class_label(label))
        return labels


def _layout(sample: Records, kind: str | None, request: Request) -> Layout:
    """Where bad records are skipped, they have no say in it."""
    indices = np.arange(len(sample.values))
    while True:
        try:
            return settle_layout(sample.take(indices), kind, request)
        except RowError as error:
            if request.on_error != "skip" or len(indices) == 1:
                raise RowError(int(indices[error.index]), error.error) from None
            indices = np.delete(indices, error.index)
