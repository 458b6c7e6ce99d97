"""A store with a manifest: what `prepare` writes."""

from __future__ import annotations

import abc
import functools
import json
import os
import stat
from collections.abc import Collection
from pathlib import Path

import numpy as np

from tokenway.core.errors import DataError
from tokenway.core.files.locations import Location
from tokenway.core.ragged import Array
from tokenway.rows.located import Spans
from tokenway.rows.model import ModelFacts
from tokenway.store.columns.column import Column
from tokenway.store.columns.mapping import DiskWatch, map_file
from tokenway.store.columns.parsing import parse_pair
from tokenway.store.columns.readers import Sharded, places_of_each
from tokenway.store.contents import Contents, Source
from tokenway.store.damage import damaged
from tokenway.store.identity import TEMPLATE_DIGEST, VOCABULARY_DIGEST, template_digest, vocabulary_digest
from tokenway.store.native.manifest import ROW_FACTS, Manifest, Shard

_MODEL_CONFIG = "config.json"


class NativeContents(Contents):
    """What the manifest and the rows' facts say, wherever the files lie."""

    format = "tokenway"

    def __init__(self, folder: Location, manifest: Manifest) -> None:
        self.path, self.manifest = folder, manifest
        readers = {name: self._reader(name, field.dtype) for name, field in manifest.schema.fields.items()}
        super().__init__(folder, manifest.schema, readers)
        self._facts = self._reader(ROW_FACTS, "int32")

    @abc.abstractmethod
    def _reader(self, name: str, dtype: str) -> Sharded: ...

    @abc.abstractmethod
    def _recorded_counts(self, shards: Array, rows: Array) -> Array:
        """The trained tokens in the facts of these rows, each given by its shard and its number there."""

    @abc.abstractmethod
    def _read_tokenizer(self, names: Collection[str]) -> dict[str, bytes]: ...

    @property
    def tokenizer_files(self) -> dict[str, bytes]:
        """The files that the manifest lists, and no others that may lie beside them."""
        return self._read_tokenizer(self.manifest.tokenizer_files)

    @property
    def model(self) -> ModelFacts | None:
        """The first release recorded none, but kept the model's config among the tokenizer's files."""
        if self.schema.model or _MODEL_CONFIG not in self.manifest.tokenizer_files:
            return self.schema.model
        config = self._read_tokenizer([_MODEL_CONFIG])[_MODEL_CONFIG]
        try:
            return ModelFacts.of(json.loads(config))
        except (ValueError, RecursionError):  # The rows don't depend on it. `verify` reports the damage.
            return None

    @property
    def vocabulary_digest(self) -> str | None:
        return self.manifest.options.get(VOCABULARY_DIGEST) or vocabulary_digest(self.tokenizer_files, self.path)

    @property
    def template_digest(self) -> str | None:
        manifest = self.manifest
        if TEMPLATE_DIGEST in manifest.options:
            return manifest.options[TEMPLATE_DIGEST]
        # The first release's `convert` did not record it, so its chats are taken to follow their tokenizer's.
        is_templated = manifest.recognised.get("templated", not manifest.recognised and self.schema.rules.has_turns)
        return template_digest(self.tokenizer_files, self.path) if is_templated else None

    @functools.cached_property
    def fingerprint(self) -> str:
        return self.manifest.fingerprint()

    @property
    def tokens(self) -> int:
        return self.manifest.counts["tokens"]

    def source(self, row: int) -> Source:
        shard, place = self._facts.find(row)
        number, line = self._sources_in(shard, np.array([place]))[:, 0].tolist()
        source = self.manifest.sources[number]
        return Source(source["name"], source["format"], line)

    def sources(self, indices: Array) -> Array:
        """`source` for many rows. `[2, rows]`: each one's number in the manifest's sources, and its line."""
        found, (shards, places) = np.empty((2, len(indices)), np.int64), self._facts.find_all(indices)
        for shard, here in places_of_each(shards):
            found[:, here] = self._sources_in(shard, places[here])
        return found

    def _sources_in(self, shard: int, places: Array) -> Array:
        numbers, rows, line_bases = np.array(self.manifest.shards[shard].stretches, np.int64).T
        stretches = rows.cumsum().searchsorted(places, side="right")
        facts = self._facts.column(shard)[0][2 * places]
        return np.array([numbers[stretches], line_bases[stretches] + np.maximum(facts, ~facts)])

    def record_starts(self) -> Array | None:
        counts = self.manifest.counts
        if counts["rows"] == counts["records"] - counts["rejected"]:
            return None
        starts = []
        for shard, column in zip(self.manifest.shards, self._facts.columns(), strict=True):
            facts = column[0][::2]
            is_start = (facts < 0) | (np.diff(np.maximum(facts, ~facts), prepend=-1) != 0)
            ends = np.cumsum([stretch.rows for stretch in shard.stretches], dtype=np.int64)
            is_start[ends[ends < len(facts)]] = True  # The next stretch counts its lines afresh.
            starts.append(is_start)
        return np.concatenate(starts)

    def trained_tokens(self, row: int) -> int:
        shard, place = self._facts.find(row)
        return int(self._facts.column(shard)[0][2 * place + 1])

    def count_trained(self, indices: Array) -> Array:
        if not self.schema.counted_fields:  # The index is read anyway, so this spares reading the facts.
            return super().count_trained(indices)
        return self._recorded_counts(*self._facts.find_all(indices))


class LocalContents(NativeContents):
    """Opening checks that every file is there and has its size. Shards are mapped when they are first read."""

    path: Path

    def __init__(self, folder: Path) -> None:
        super().__init__(folder, Manifest.read(folder))
        _check_files(folder, self.manifest)
        self._facts_addresses = np.zeros(len(self.manifest.shards), np.int64)
        self._disk = DiskWatch()

    def _read_tokenizer(self, names: Collection[str]) -> dict[str, bytes]:
        folder = self.path / self.manifest.tokenizer["folder"]
        return {name: (folder / name).read_bytes() for name in names}

    def _reader(self, name: str, dtype: str) -> Sharded:
        folder, shards = self.path, self.manifest.shards
        return Sharded([shard.rows for shard in shards], lambda n: open_column(folder, shards[n], name, dtype), dtype)

    def _recorded_counts(self, shards: Array, rows: Array) -> Array:
        from tokenway.store.columns.kernels import read_counts

        for shard in set(shards[self._facts_addresses[shards] == 0].tolist()):
            self._facts_addresses[shard] = self._facts.column(shard).data[:].ctypes.data
        if self._disk.is_cold(len(rows)):
            addresses = self._facts_addresses[shards] + 8 * rows
            self._disk.announced(Spans(addresses, np.full(len(rows), 2), self._facts.dtype, self))
        counts = np.empty_like(rows)
        read_counts(self._facts_addresses, shards, rows, counts)
        return counts


def open_column(folder: Location, shard: Shard, name: str, dtype: str) -> Column:
    """Only the header and the files' sizes are checked. Files behind a URL are downloaded whole, past the cache."""
    files = [folder / f"{shard.prefix}.{name}.{suffix}" for suffix in ("idx", "bin")]
    index, data = (map_file(f) if isinstance(f, Path) else np.frombuffer(f.read_bytes(), np.uint8) for f in files)
    column = parse_pair(index, data, f"{folder}/{shard.prefix}.{name}")
    if name == ROW_FACTS:
        rows, size = 1, 8 * shard.rows
    else:
        rows, size = shard.rows, shard.files[f"{name}.bin"].size
    has_dtype = column.dtype == dtype or not len(column.data)  # A float's width shows only in its data.
    if len(column) != rows or column.dialect != "megatron" or not has_dtype:
        raise damaged(column.index_file, "this index is not the one that the manifest describes")
    if len(column.data) != size:
        raise damaged(column.data_file, "this file has the wrong size")
    if name == ROW_FACTS:
        column.check()
    return column


def _check_files(folder: Path, manifest: Manifest) -> None:
    for name, facts in manifest.files().items():
        file = f"{folder}/{name}"
        try:
            status = os.lstat(file)  # A Path would triple the time to open many shards.
        except OSError as error:
            raise damaged(file, f"this file can't be read ({error.strerror})") from None
        is_behind_link = "/" in name and any((folder / parent).is_symlink() for parent in Path(name).parents[:-1])
        if is_behind_link or not stat.S_ISREG(status.st_mode):
            raise DataError("this is a link, which could lead anywhere", "Copy the store with: cp -rL", file)
        if status.st_size != facts.size:
            raise damaged(file, f"this file has {status.st_size} bytes, and should have {facts.size}")
