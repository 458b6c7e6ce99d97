"""Writing Parquet: a column for each field."""

from __future__ import annotations

import dataclasses
from pathlib import Path

import numpy as np

from tokenway.core.errors import DataError
from tokenway.core.ragged import Ragged
from tokenway.jobs.convert.merged import Merged
from tokenway.jobs.convert.pages import TYPES, Column, write_numbers
from tokenway.jobs.convert.target import Files, Settings
from tokenway.rows.serialized import SCHEMA_KEY, schema_to_json
from tokenway.store.columns.layout import DIALECT_CODES, exactly
from tokenway.store.identity import TEMPLATE_DIGEST, VOCABULARY_DIGEST

_GROUP_TOKENS = 1 << 21


class Parquet(Files):
    format = "parquet"

    def __init__(self, rows: Merged, settings: Settings) -> None:
        super().__init__(rows, settings)
        if not rows.fields:
            raise DataError("every column is dropped", "Keep at least one.")
        self.kept = list(rows.fields)

    def replaced(self) -> list[Path]:
        return [self.out]

    def write(self, out: Path) -> None:
        fields = self.rows.fields
        columns = [Column(name, self._dtype(name), not fields[name].is_scalar) for name in self.kept]
        are_flat = all(field.is_scalar or (field.align != "one" and not field.shape) for field in fields.values())
        if are_flat and all(column.dtype.name in TYPES for column in columns):
            with out.open("wb") as file:
                write_numbers(file, columns, self.rows.chunks(self.kept, _GROUP_TOKENS), self._metadata())
        else:
            self._write_with_arrow(out)

    def _write_with_arrow(self, out: Path) -> None:
        import pyarrow as pa
        import pyarrow.parquet as pq

        from tokenway.rows.arrow import to_arrow

        rows, dtypes = self.rows, {name: self._dtype(name) for name in self.kept}

        def table(chunk: dict[str, Ragged]) -> pa.Table:
            cast = {name: Ragged(exactly(chunk[name].values, dtypes[name]), chunk[name].offsets) for name in self.kept}
            return pa.table({name: to_arrow(rows.fields[name], values) for name, values in cast.items()})

        tables = map(table, rows.chunks(self.kept, _GROUP_TOKENS))
        first = next(tables)
        # Ids gain little from compression, a dictionary or statistics, and each would slow the write.
        options = {"compression": "none", "use_dictionary": False, "write_statistics": False}
        columns = first.schema.with_metadata(self._metadata())
        with pq.ParquetWriter(out, columns, write_batch_size=1 << 14, **options) as writer:
            writer.write_table(first)
            for rest in tables:
                writer.write_table(rest)

    def _metadata(self) -> dict[str, str]:
        """The schema has the inputs' own dtypes, so that converting back gives the same store."""
        rows = self.rows
        fields = {name: field._replace(dtype=rows.dtype(name).name) for name, field in rows.fields.items()}
        digests = {VOCABULARY_DIGEST: rows.vocabulary_digest, TEMPLATE_DIGEST: rows.template_digest}
        known = {f"tokenway.{key}": digest for key, digest in digests.items() if digest}
        return {SCHEMA_KEY: schema_to_json(dataclasses.replace(rows.schema, fields=fields)).decode()} | known

    def _dtype(self, name: str) -> np.dtype:
        """Parquet stores nothing in under 32 bits, and not every reader takes unsigned types."""
        if name in self.rows.input_ids and self.settings.dtype:
            return np.dtype(self.ids_dtype(name, DIALECT_CODES["fairseq"], ()))
        own = self.rows.dtype(name)
        if own.kind == "f" or self.rows.fields[name].holds in ("text", "json"):
            return own
        return np.promote_types(own, np.int32)
