"""A store with a manifest, behind a URL."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Sequence

import numpy as np
import xxhash

from tokenway.core.errors import DataError
from tokenway.core.files.checksums import FileFacts
from tokenway.core.files.urls import Url
from tokenway.core.ragged import Array, Ragged
from tokenway.rows.located import Remote
from tokenway.store.columns.column import Column
from tokenway.store.columns.layout import HEADER
from tokenway.store.columns.pieces import piece_bytes, piece_checksums, recorded_checksums
from tokenway.store.columns.readers import Sharded
from tokenway.store.columns.writing import index_parts
from tokenway.store.damage import CHANGED, damaged, replaced
from tokenway.store.native.contents import NativeContents
from tokenway.store.native.manifest import ROW_FACTS, Manifest
from tokenway.store.remote.downloads import Downloads, RemoteFile
from tokenway.store.remote.readers import RemoteSharded

_LENGTHS = HEADER.size + 8  # Where they start in an index.
_ATTEMPTS = 3  # At bytes with the right checksum.


class RemoteContents(NativeContents):
    """Opening reads the manifest alone. No byte is cached or used before its checksum has passed.

    The cache knows a file by its checksum, so it never gives an old store's bytes for a new one's.
    """

    path: Url

    def __init__(self, folder: Url, manifest: Manifest, downloads: Downloads) -> None:
        self._downloads = downloads
        self._data = functools.cache(self._data_file)
        super().__init__(folder, manifest)

    @functools.cached_property
    def remote(self) -> Remote:
        shards, fields, cache = range(len(self.manifest.shards)), self.schema.fields, self._downloads.cache
        files = [[self._data(name, shard) for shard in shards] for name in fields]
        size = sum(file.size for column in files for file in column)
        chunk_bytes = sum(max(min(file.chunk_bytes, file.size) for file in column) for column in files)
        return Remote(str(cache.path), cache.size, size, self.manifest.counts["tokens"], chunk_bytes)

    def _read_tokenizer(self, names: Collection[str]) -> dict[str, bytes]:
        folder, listed = self.manifest.tokenizer["folder"], self.manifest.tokenizer_files
        files = [self._whole(f"{folder}/{name}", listed[name]) for name in names]
        sizes = [file.size for file in files]
        contents = Ragged.from_lengths(self._downloads.read(files, range(len(files)), 0, sizes), sizes)
        return {name: data.tobytes() for name, data in zip(names, contents, strict=True)}

    def _reader(self, name: str, dtype: str) -> Sharded:
        rows = [shard.rows for shard in self.manifest.shards]
        open_columns = functools.partial(self._open_columns, name, np.dtype(dtype))
        return RemoteSharded(rows, open_columns, functools.partial(self._data, name), dtype)

    def _recorded_counts(self, shards: Array, rows: Array) -> Array:
        shards, numbers = np.unique(shards, return_inverse=True)
        files = [self._data(ROW_FACTS, shard) for shard in shards.tolist()]
        return self._downloads.read(files, numbers, 8 * rows + 4, 4).view("<i4").astype(np.int64)

    def _open_columns(self, name: str, dtype: np.dtype, shards: Sequence[int]) -> list[Column]:
        rows = [self.manifest.shards[shard].rows for shard in shards]
        if name == ROW_FACTS:
            lengths = Ragged.from_lengths(2 * np.array(rows, np.int32), [1] * len(rows))
        else:
            indexes = [self._index_file(name, dtype, shard) for shard in shards]
            read = self._downloads.read(indexes, range(len(rows)), _LENGTHS, 4 * np.array(rows))
            lengths = Ragged.from_lengths(read.view("<i4"), rows)
        columns = []
        for shard, own in zip(shards, lengths, strict=True):
            prefix, data = f"{self.path}/{self.manifest.shards[shard].prefix}.{name}", self._data(name, shard)
            starts = (np.cumsum(own, dtype=np.int64) - own) * dtype.itemsize
            columns.append(Column(f"{prefix}.bin", f"{prefix}.idx", data, dtype, own, starts, "megatron"))
            columns[-1].check()
        return columns

    def _index_file(self, name: str, dtype: np.dtype, number: int) -> RemoteFile:
        """As far as the end of its lengths, which is a fifth of it. The rest follows from them."""
        shard = self.manifest.shards[number]
        checksum = shard.files[f"{name}.idx"].checksum

        def is_right(data: bytes, _: int) -> bool:
            whole = xxhash.xxh3_64()
            for part in index_parts(np.frombuffer(data, "<i4", offset=_LENGTHS), dtype, "megatron"):
                whole.update(part)
            return whole.hexdigest() == checksum

        size = _LENGTHS + 4 * shard.rows
        return self._file(f"{shard.prefix}.{name}.idx", FileFacts(size, checksum), size, is_right)

    def _data_file(self, name: str, number: int) -> RemoteFile:
        shard = self.manifest.shards[number]
        file, facts = f"{shard.prefix}.{name}.bin", shard.files[f"{name}.bin"]
        if not (recorded := shard.pieces.get(facts.checksum)):  # It is small, or an earlier release wrote it.
            return self._whole(file, facts)
        piece = piece_bytes(facts.size)

        def is_right(data: bytes, start: int) -> bool:
            return piece_checksums(data, piece) == recorded_checksums(recorded, piece, start, start + len(data))

        return self._file(file, facts, max(piece, self._downloads.chunk_bytes), is_right)

    def _whole(self, name: str, facts: FileFacts) -> RemoteFile:
        def is_right(data: bytes, _: int) -> bool:
            return xxhash.xxh3_64_hexdigest(data) == facts.checksum

        return self._file(name, facts, facts.size or 1, is_right)

    def _file(self, name: str, facts: FileFacts, chunk: int, is_right: Callable[[bytes, int], bool]) -> RemoteFile:
        def download(start: int, stop: int) -> bytes:
            try:
                for _ in range(_ATTEMPTS):
                    if is_right(data := (self.path / name).read_range(start, stop), start):
                        return data
            except FileNotFoundError:
                raise self._explained(name, "this file is missing") from None
            raise self._explained(name, CHANGED)

        return RemoteFile(self._downloads, facts.checksum, facts.size, chunk, download)

    def _explained(self, name: str, cause: str) -> DataError:
        """Why a file is not as the manifest says."""
        try:
            is_same = Manifest.read(self.path).files() == self.manifest.files()
        except FileNotFoundError:
            is_same = False
        return damaged(self.path / name, cause) if is_same else replaced(self.path)
