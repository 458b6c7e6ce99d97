"""Megatron's pair, behind a URL."""

from __future__ import annotations

import functools
from collections.abc import Iterator

import numpy as np

from tokenway.core.errors import DataError
from tokenway.core.files.urls import Stat, Url, UrlError
from tokenway.core.ragged import Array
from tokenway.rows.located import Remote
from tokenway.store.columns.column import Column
from tokenway.store.columns.parsing import parse_pair
from tokenway.store.damage import replaced
from tokenway.store.foreign.contents import SAMPLE_BYTES, ForeignContents, schema_of
from tokenway.store.foreign.megatron import readers_of
from tokenway.store.remote.cache import key_of
from tokenway.store.remote.downloads import Downloads, RemoteFile
from tokenway.store.remote.readers import RemoteSharded


class RemoteMegatron(ForeignContents):
    """Opening reads the whole index, and checks it. With no checksums to go by, a file is known by its version."""

    def __init__(self, path: Url, prefix: Url, downloads: Downloads) -> None:
        self._downloads = downloads
        index, data = (self._file(prefix.with_name(prefix.name + suffix)) for suffix in (".idx", ".bin"))
        column = parse_pair(index[:], data, str(prefix))
        if column.dialect != "megatron":
            raise DataError("fairseq's data can't be read from a URL", "Download it first.", str(prefix))
        column.check()
        self._data, self._key = data, key_of(f"fingerprint {index.identity} {data.identity}")
        readers = readers_of(column, RemoteSharded([len(column)], lambda _: [column], lambda _: data, column.dtype))
        super().__init__(path, "megatron", schema_of("text", readers), readers)

    @functools.cached_property
    def remote(self) -> Remote:
        cache, data = self._downloads.cache, self._data
        tokens = data.size // self.readers["input_ids"].dtype.itemsize
        return Remote(str(cache.path), cache.size, data.size, tokens, data.chunk_bytes)

    @functools.cached_property
    def fingerprint(self) -> str:
        """It takes up to 64 MiB of samples, so it is cached too."""
        cache = self._downloads.cache
        if entry := cache.get(self._key):
            known = bytes(entry.data)
            if cache.holds(entry):
                return known.decode()
        fingerprint = super().fingerprint
        cache.put(self._key, fingerprint.encode())
        return fingerprint

    def _samples(self, column: Column, step: int) -> Iterator[Array]:
        """Side by side, and in small chunks where they lie far apart."""
        data = self._data
        if column.data is not data:
            yield from super()._samples(column, step)
            return
        if step > data.chunk_bytes:
            data = RemoteFile(self._downloads, data.identity, data.size, SAMPLE_BYTES // 8, data.download)
        starts = np.arange(0, data.size, step)
        yield self._downloads.read([data], 0, starts, np.minimum(data.size - starts, SAMPLE_BYTES))

    def _file(self, url: Url) -> RemoteFile:
        opened = url.stat()
        if not opened.version:
            cause = "the server gives this file no version, so a change to it would go unnoticed"
            raise DataError(cause, "Download it first.", str(url))

        def download(start: int, stop: int) -> bytes:
            try:
                data = url.read_range(start, stop)
            except (FileNotFoundError, UrlError):  # A shorter file may lie there now.
                _check_version(url, opened)
                raise
            _check_version(url, opened)
            return data

        identity = f"{url} {opened.st_size} {opened.version}"
        return RemoteFile(self._downloads, identity, opened.st_size, self._downloads.chunk_bytes, download)


def _check_version(url: Url, opened: Stat) -> None:
    try:
        is_same = url.stat() == opened
    except FileNotFoundError:
        is_same = False
    if not is_same:
        raise replaced(url)
