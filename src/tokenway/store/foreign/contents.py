"""A store with no manifest, which knows only what its own files say."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping

import numpy as np
import xxhash

from tokenway.core.errors import DataError
from tokenway.core.files.locations import Location
from tokenway.core.ragged import Array, Ragged
from tokenway.rows.fields import Field
from tokenway.rows.kinds import KINDS, KindName
from tokenway.rows.schema import Schema
from tokenway.rows.serialized import form_of
from tokenway.store.columns.column import Column
from tokenway.store.columns.readers import Reader, Sharded
from tokenway.store.contents import Contents, Source

# With no checksum on record, data beyond 64 MiB is known by its lengths and by evenly spread samples.
_SAMPLES, SAMPLE_BYTES = 256, 1 << 18
_ONE_NUMBER = Field("int64", "one", is_extra=True)


class ForeignContents(Contents):
    """Rows whose schema was worked out from their files. `dictionaries` are fairseq's, by name."""

    def __init__(
        self,
        path: Location,
        format: str,
        schema: Schema,
        readers: Mapping[str, Reader],
        *,
        split: str | None = None,
        dictionaries: Mapping[str, bytes] | None = None,
    ) -> None:
        super().__init__(path, schema, readers)
        self.format, self.split, self._dictionaries = format, split, dict(dictionaries or {})

    @property
    def tokenizer_files(self) -> dict[str, bytes]:
        return self._dictionaries

    @functools.cached_property
    def fingerprint(self) -> str:
        # Saved loader states depend on this very text.
        entry = "{!r}: Field(dtype={!r}, form={!r}, is_extra={!r})"
        fields = ", ".join(
            entry.format(name, field.dtype, form_of(field), field.is_extra)
            for name, field in self.schema.fields.items()
        )
        checksum = xxhash.xxh3_64(f"{{{fields}}}".encode())
        for reader in self.readers.values():
            step = max(sum(len(column.data) for column in reader.columns()) // _SAMPLES, SAMPLE_BYTES)
            for column in reader.columns():
                checksum.update(column.lengths.view(np.uint8).data)
                for sample in self._samples(column, step):
                    checksum.update(sample.data)
        return checksum.hexdigest()

    def _samples(self, column: Column, step: int) -> Iterator[Array]:
        return (column.data[start : start + SAMPLE_BYTES] for start in range(0, len(column.data), step))

    def source(self, row: int) -> Source:
        for column in next(iter(self.readers.values())).columns():
            if row < len(column):
                break
            row -= len(column)
        return Source(column.data_file, "records", row + 1)


def schema_of(kind: KindName, readers: Mapping[str, Reader], extra: Field = _ONE_NUMBER) -> Schema:
    """The kind's own fields, in the readers' dtypes. Any other is like `extra`."""
    own = KINDS[kind].fields
    fields = {name: own.get(name, extra) for name in readers}
    return Schema(kind, {name: field._replace(dtype=readers[name].dtype.name) for name, field in fields.items()})


def scalars(values: Array, file: object) -> Sharded:
    """A field with one value for each row."""
    return Sharded.of([Column.of(Ragged(values, np.arange(len(values) + 1)), file)])


def check_same_rows(*readers: Reader) -> None:
    for reader in readers[1:]:
        if len(reader) != len(readers[0]):
            file, first = (next(one.columns()).index_file for one in (reader, readers[0]))
            cause = f"this has {len(reader):,} rows, and {first} has {len(readers[0]):,}"
            raise DataError(cause, "Give files that were written together, with all their shards.", file)
