"""Writing a store of our own."""

from __future__ import annotations

import dataclasses

import numpy as np

from tokenway.core.files.locations import Location
from tokenway.jobs.convert.merged import Merged
from tokenway.jobs.convert.origins import original_lines, own_rows
from tokenway.jobs.convert.target import Settings, Target
from tokenway.rows.schema import Schema
from tokenway.store.columns.layout import DTYPE_CODES
from tokenway.store.identity import TEMPLATE_DIGEST, TOKENIZER, VOCABULARY_DIGEST
from tokenway.store.native.manifest import COUNTS, Manifest, Shard, SourceEntry
from tokenway.store.native.staging import staging
from tokenway.store.native.writer import ShardWriter

_SHARD_SIZE = 1 << 28  # In tokens and rows together.


class Native(Target):
    format = "tokenway"

    def __init__(self, rows: Merged, settings: Settings) -> None:
        super().__init__(rows, settings)
        self.require(rows.schema.rules.fields, "Drop only other columns.")
        self.kept = list(rows.fields)

    def publish(self) -> None:
        rows = self.rows
        fields = {name: field._replace(dtype=self._dtype(name)) for name, field in rows.fields.items()}
        schema = dataclasses.replace(rows.schema, fields=fields)
        with staging(self.settings.mirror.real(self.out), overwrite=self.settings.overwrite) as stage:
            stage.start_job({}, keeps_shards=False)
            shards, sources, trained = self._write_shards(stage.shard_folder, schema)
            # A store always has a tokenizer's folder.
            folder, files = stage.write_tokenizer(rows.tokenizer_files or {"unknown": b""})
            counts = {"records": len(rows), "rows": len(rows), "tokens": rows.tokens, "trained_tokens": trained}
            manifest = Manifest(
                schema=schema,
                counts=dict.fromkeys(COUNTS, 0) | counts,
                options=self._options(),
                tokenizer={"name": "", "folder": folder},
                tokenizer_files=files,
                sources=sources,
                shards=shards,
            )
            stage.publish(manifest)

    def _options(self) -> dict[str, str | None]:
        rows = self.rows
        # No input has this format, so `prepare` never takes the store for its own work.
        options = {
            "format": "converted",
            "tokenizer": rows.tokenizer_fingerprint,
            TEMPLATE_DIGEST: rows.template_digest,
        }
        if TOKENIZER not in rows.tokenizer_files:
            options[VOCABULARY_DIGEST] = rows.vocabulary_digest
        return options

    def _dtype(self, name: str) -> str:
        if name in self.rows.input_ids:
            return self.ids_dtype(name, DTYPE_CODES, ("int32", "int64"))
        own = self.rows.dtype(name)
        return own.name if own.name in DTYPE_CODES else np.promote_types(own, np.int32).name

    def _write_shards(self, folder: Location, schema: Schema) -> tuple[list[Shard], list[SourceEntry], int]:
        """A shard holds rows of one input."""
        shards: list[Shard] = []
        sources: list[SourceEntry] = []
        chunks, trained = self.rows.chunks(self.kept), 0
        for store in self.rows.stores:
            done, origins = 0, original_lines(store) or own_rows(store)
            while done < len(store):
                with ShardWriter(folder, len(shards), schema) as writer:
                    while done + writer.rows < len(store) and writer.tokens + writer.rows < _SHARD_SIZE:
                        chunk, start = next(chunks), done + writer.rows
                        writer.append(chunk, origins.lines[start : start + len(chunk[next(iter(chunk))])])
                    shards.append(writer.close())
                shards[-1].stretches.extend(origins.stretches(done, done + writer.rows, len(sources)))
                done, trained = done + writer.rows, trained + writer.trained_tokens
            sources += origins.sources
        return shards, sources, trained
