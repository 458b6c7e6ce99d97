"""Reading parts of remote files: from the cache, or else by requests that run side by side."""

from __future__ import annotations

import os
import threading
import time
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from dataclasses import dataclass

import numpy as np

from tokenway.core.errors import DataError
from tokenway.core.ragged import Array
from tokenway.store.remote.cache import Cache, key_of

_REQUESTS_AT_ONCE = 32
_REQUEST_BYTES = 8 << 20  # Neighbouring chunks come in one request, up to this.
_AWAITED_BYTES = 256 << 20  # The most that one read holds in memory beside its result.
_POLL_SECONDS = 0.004
_CLAIM_SECONDS = 30.0  # After this, a process that claimed a chunk is taken to be stuck.
# The cache thrashes once so many bytes came a second time, and they are so many times what was asked for.
_THRASH_BYTES, _THRASH_RATIO = 1 << 30, 64


@dataclass(eq=False)
class RemoteFile:
    """A file that is fetched and cached in chunks. It can be sliced, like a mapped one.

    Attributes:
        identity: differs whenever the contents do.
        chunk_bytes: the size of each chunk but the last.
        download: gives checked bytes, from the start of one chunk to the end of the same or a later one.
    """

    downloads: Downloads
    identity: str
    size: int
    chunk_bytes: int
    download: Callable[[int, int], bytes]

    def __len__(self) -> int:
        return self.size

    def __getitem__(self, part: slice) -> Array:
        start, stop, _ = part.indices(self.size)
        return self.downloads.read([(self, start, max(stop - start, 0))])


@dataclass(slots=True)
class _Chunk:
    """A chunk that a read needs. Each of its `copies` is a start in the chunk, a start in the result, and a size."""

    file: RemoteFile
    start: int
    stop: int
    key: int
    copies: list[tuple[int, int, int]]

    def copy(self, data: memoryview, out: memoryview) -> None:
        for source, target, size in self.copies:
            out[target : target + size] = data[source : source + size]


_Request = Future[dict[int, memoryview]]  # Gives its chunks by key.


class _Requests:
    """Those that one process has under way for one cache."""

    def __init__(self) -> None:
        self.pool = ThreadPoolExecutor(_REQUESTS_AT_ONCE, "tokenway-download")
        self.lock = threading.Lock()
        self.by_key: dict[int, _Request] = {}


_requests: weakref.WeakKeyDictionary[Cache, _Requests] = weakref.WeakKeyDictionary()
os.register_at_fork(after_in_child=_requests.clear)  # A child has none of its parent's threads or claims.


class Downloads:
    """One store's reads. Among all threads and processes that share the cache, one alone downloads each chunk.

    Attributes:
        chunk_bytes: the size that suits this cache, a power of two.
    """

    def __init__(self, cache: Cache, store: str) -> None:
        self.cache, self._store = cache, store
        self.chunk_bytes = min(1 << (cache.size // 64).bit_length() - 1, 1 << 19)
        self._seen: set[int] = set()
        self._asked_bytes = self._repeated_bytes = 0

    def read(self, runs: Iterable[tuple[RemoteFile, int, int]]) -> Array:
        """uint8: these runs end to end. Each is a file, a start and a size."""
        chunks, size = _chunks_of(runs)
        self._asked_bytes += size
        out = np.empty(size, np.uint8)
        patient_until = time.monotonic() + _CLAIM_SECONDS
        while chunks := [chunk for chunk in chunks if not self._copy_cached(chunk, out.data)]:
            awaited = self._request(chunks, is_patient=time.monotonic() < patient_until)
            if not awaited:  # Other processes are fetching them.
                time.sleep(_POLL_SECONDS)
                continue
            # Straight from the answers, so that a read ends even if the cache is too small for it.
            for request in as_completed(awaited):
                for chunk in awaited.pop(request):
                    chunk.copy(request.result()[chunk.key], out.data)
                    chunk.copies = []
            chunks = [chunk for chunk in chunks if chunk.copies]
            patient_until = time.monotonic() + _CLAIM_SECONDS
        return out

    def _copy_cached(self, chunk: _Chunk, out: memoryview) -> bool:
        if (entry := self.cache.get(chunk.key)) is None:
            return False
        chunk.copy(entry.data, out)
        return self.cache.holds(entry)

    def _request(self, chunks: list[_Chunk], *, is_patient: bool) -> dict[_Request, list[_Chunk]]:
        """The requests that bring some of these chunks. They are started, unless another thread has done so."""
        requests = _requests.get(self.cache) or _requests.setdefault(self.cache, _Requests())
        awaited, own, size = defaultdict(list), [], 0
        with requests.lock:
            self._check_thrash()
            for chunk in chunks:
                if size >= _AWAITED_BYTES:
                    break
                if request := requests.by_key.get(chunk.key):
                    awaited[request].append(chunk)
                elif is_patient and not self.cache.claim(chunk.key):
                    continue
                elif self.cache.get(chunk.key):  # It came just now.
                    self.cache.release(chunk.key)
                else:
                    own.append(chunk)
                    self._repeated_bytes += (chunk.stop - chunk.start) * (chunk.key in self._seen)
                    self._seen.add(chunk.key)
                size += chunk.stop - chunk.start
            for neighbours in _neighbours(own):
                request = requests.pool.submit(self._download, neighbours, requests)
                requests.by_key |= {chunk.key: request for chunk in neighbours}
                awaited[request] = neighbours
        return awaited

    def _download(self, chunks: list[_Chunk], requests: _Requests) -> dict[int, memoryview]:
        try:
            start = chunks[0].start
            data = memoryview(chunks[0].file.download(start, chunks[-1].stop))
            parts = {chunk.key: data[chunk.start - start : chunk.stop - start] for chunk in chunks}
            for key, part in parts.items():
                self.cache.put(key, part)
            return parts
        finally:
            with requests.lock:
                for chunk in chunks:
                    del requests.by_key[chunk.key]
                    self.cache.release(chunk.key)

    def _check_thrash(self) -> None:
        """For rows that are read by index. A loader is refused before it starts."""
        if self._repeated_bytes > max(_THRASH_BYTES, _THRASH_RATIO * self._asked_bytes):
            cause = (
                f"the cache is too small for rows in this order: {self._repeated_bytes:,} bytes were downloaded "
                f"a second time, to read {self._asked_bytes:,}"
            )
            raise DataError(cause, "Give shuffle_block to a Loader or a BatchOrder, or raise cache_bytes.", self._store)
        if len(self._seen) > 1 << 20:
            self._seen.clear()


def _chunks_of(runs: Iterable[tuple[RemoteFile, int, int]]) -> tuple[list[_Chunk], int]:
    """The chunks that the runs touch, in the files' order; and the runs' total size."""
    copies: dict[RemoteFile, dict[int, list[tuple[int, int, int]]]] = defaultdict(lambda: defaultdict(list))
    done = 0
    for file, start, size in runs:
        number, offset = divmod(start, file.chunk_bytes)
        while size:
            part = min(size, file.chunk_bytes - offset)
            copies[file][number].append((offset, done, part))
            number, offset, done, size = number + 1, 0, done + part, size - part
    chunks = []
    for file, by_number in copies.items():
        for number in sorted(by_number):
            start = number * file.chunk_bytes
            stop = min(start + file.chunk_bytes, file.size)
            chunks.append(_Chunk(file, start, stop, key_of(f"{file.identity} {start} {stop}"), by_number[number]))
    return chunks, done


def _neighbours(chunks: list[_Chunk]) -> Iterator[list[_Chunk]]:
    """Runs of chunks that one request can bring."""
    run: list[_Chunk] = []
    for chunk in chunks:
        follows = run and chunk.file is run[0].file and chunk.start == run[-1].stop
        if run and not (follows and chunk.stop - run[0].start <= _REQUEST_BYTES):
            yield run
            run = []
        run.append(chunk)
    if run:
        yield run
