"""Writing one shard of a store."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from tokenway.core.errors import DataError, brief
from tokenway.core.files.checksums import FileFacts, digest
from tokenway.core.files.folders import temporary_folder
from tokenway.core.files.locations import Location
from tokenway.core.files.urls import Url, at_once
from tokenway.core.ragged import Array, Ragged
from tokenway.rows.schema import Schema
from tokenway.store.columns.writing import ColumnWriter
from tokenway.store.native.manifest import ROW_FACTS, Shard

_LONGEST_NAME = 200  # In bytes. It is part of its files' names.


class ShardWriter:
    """Takes rows as flat values for each of the schema's fields. A value that doesn't fit its dtype is an error.

    For a `folder` behind a URL, the files are written in a temporary one, which lasts until the `with` block ends.
    """

    def __init__(self, folder: Location, number: int, schema: Schema) -> None:
        for name in schema.fields:
            if name == ROW_FACTS or not re.fullmatch(r"\w+", name) or len(name.encode()) > _LONGEST_NAME:
                remedy = "Rename it with letters, digits and _, or leave it out."
                raise DataError(f"a store can't have a column named {brief(name)}", remedy)
        self._schema, self._folder, self._cleanup = schema, folder, contextlib.ExitStack()
        local = self._cleanup.enter_context(temporary_folder()) if isinstance(folder, Url) else folder
        self._number = f"{number:05d}"
        # A worker that was cut off may go on writing, so each attempt has files of its own.
        self._stem = local / f"{self._number}-attempt-{os.urandom(4).hex()}"
        self._columns = {
            name: ColumnWriter(Path(f"{self._stem}.{name}"), field.dtype) for name, field in schema.fields.items()
        }
        self._facts: list[Array] = []
        self._last_line = -1
        self.rows = self.tokens = self.trained_tokens = 0

    def __enter__(self) -> ShardWriter:
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def append(self, fields: Mapping[str, Ragged], lines: Array, records: Array | None = None) -> None:
        """`records` is equal for the rows of one record, which come in one call. By default each row has its own."""
        trained = self._schema.count_trained(fields)
        if records is not None and len(lines):  # Several records may lie on one line, as in minified JSON.
            is_new_on_line = (np.diff(lines, prepend=self._last_line) == 0) & (np.diff(records, prepend=-1) != 0)
            self._last_line, lines = int(lines[-1]), np.where(is_new_on_line, ~lines, lines)
        for name, column in self._columns.items():
            column.append(fields[name])
        self._facts.append(np.column_stack([lines, trained]).ravel())
        self.rows += len(lines)
        self.tokens += sum(len(fields[sequence.ids].values) for sequence in self._schema.sequences)
        self.trained_tokens += int(trained.sum())

    def close(self) -> Shard:
        """Files are named after their contents, so that a new store never writes over an old one's."""
        facts = ColumnWriter(Path(f"{self._stem}.{ROW_FACTS}"), "int32")
        facts.append(Ragged.from_lengths(np.concatenate(self._facts), [2 * self.rows]))
        columns = {**self._columns, ROW_FACTS: facts}
        files: dict[str, FileFacts] = {}
        pieces: dict[str, str] = {}
        for name, column in columns.items():
            files |= {f"{name}.{suffix}": written for suffix, written in column.close().items()}
            pieces |= column.pieces()
        prefix = f"{self._number}-{digest(files)[:12]}"
        folder = self._folder
        if isinstance(folder, Url):
            at_once(lambda suffix: (folder / f"{prefix}.{suffix}").upload(Path(f"{self._stem}.{suffix}")), files)
        else:
            for suffix in files:
                Path(f"{self._stem}.{suffix}").rename(folder / f"{prefix}.{suffix}")
        return Shard(prefix, self.rows, self.tokens, files, [], pieces)
