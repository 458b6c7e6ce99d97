"""What each format gives a `Store`."""

from __future__ import annotations

import abc
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from tokenway.core.files.locations import Location
from tokenway.core.ragged import Array, Ragged
from tokenway.rows.batch import Losses
from tokenway.rows.located import Remote
from tokenway.rows.model import ModelFacts
from tokenway.rows.schema import Schema
from tokenway.store.columns.readers import Reader


class Source(NamedTuple):
    """Where a row came from. `line` counts from 1; in Parquet or the caller's records it is the record's number."""

    name: str
    format: str
    line: int


class Contents(abc.ABC):
    """Open data, with a reader for each field. `Store` describes each member, and checks the rows' numbers."""

    format: str
    split: str | None = None
    losses = Losses()

    def __init__(self, path: Location, schema: Schema, readers: Mapping[str, Reader]) -> None:
        self.path, self.schema, self.readers = path, schema, readers

    @property
    @abc.abstractmethod
    def tokenizer_files(self) -> dict[str, bytes]: ...

    @property
    def remote(self) -> Remote | None:
        return None

    @property
    def model(self) -> ModelFacts | None:
        """The one that the tokenizer came with."""
        return self.schema.model

    @property
    def vocabulary_digest(self) -> str | None:
        return None

    @property
    def template_digest(self) -> str | None:
        return None

    @property
    @abc.abstractmethod
    def fingerprint(self) -> str: ...

    @property
    def tokens(self) -> int:
        return sum(int(self.readers[sequence.ids].lengths().sum()) for sequence in self.schema.rules.sequences)

    @abc.abstractmethod
    def source(self, row: int) -> Source: ...

    def record_starts(self) -> Array | None:
        return None

    def count_trained(self, indices: Array) -> Array:
        if names := self.schema.counted_fields:
            labels = {name: self.readers[name].locate(indices).read() for name in names}
            return self.schema.count_trained(labels)
        # The other kinds' counts follow from the lengths alone.
        ids = self.schema.rules.sequences[0].ids
        lengths = self.readers[ids].locate(indices).lengths
        return self.schema.count_trained({ids: Ragged.from_lengths(np.empty(0), lengths)})

    def trained_tokens(self, row: int) -> int:
        stored = {name: reader.row(row) for name, reader in self.readers.items()}  # This way needs no Numba.
        fields = {name: Ragged.from_lengths(flat, [len(flat)]) for name, flat in stored.items()}
        return int(self.schema.count_trained(fields)[0])
