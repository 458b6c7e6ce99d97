"""Reading parts of remote files: from the cache, or else by requests that run side by side."""

from __future__ import annotations

import itertools
import os
import threading
import time
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, as_completed
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from tokenway.core.errors import DataError
from tokenway.core.ragged import Array, Ragged
from tokenway.store.remote.cache import Cache, key_of

_REQUESTS_AT_ONCE = 32
_CHUNK_BYTES = 1 << 19  # The least that shuffle_block keeps in use at one place, with 16-bit ids.
_ROOMY_CACHE_BYTES = 8 << 30  # This has room for chunks of twice that at every place, and they take fewer requests.
_REQUEST_BYTES = 8 << 20  # Neighbouring chunks come in one request, up to this.
_AWAITED_BYTES = 256 << 20  # The most that one read holds in memory beside its result.
_AHEAD_BYTES = 4 << 20  # More would be wasted where an order jumps to another place.
_FEW_COPIES = 8  # These need no kernel, so that reading a row does not import Numba.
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
        return self.downloads.read([self], 0, start, max(stop - start, 0))


@dataclass(slots=True)
class _Chunk:
    """A chunk that a read needs, or that the next is likely to.

    Attributes:
        copies: int64 `[n, 3]`, each a start in the chunk, a start in the result and a size. None once they are made.
    """

    file: RemoteFile
    start: int
    stop: int
    key: int
    copies: Array | None

    @classmethod
    def at(cls, file: RemoteFile, start: int, copies: Array | None = None) -> _Chunk:
        stop = min(start + file.chunk_bytes, file.size)
        return cls(file, start, stop, key_of(f"{file.identity} {start} {stop}"), copies)

    def copy(self, data: memoryview, out: Array) -> None:
        assert self.copies is not None
        if len(self.copies) > _FEW_COPIES:
            from tokenway.store.columns.kernels import copy_parts

            copy_parts(np.frombuffer(data.toreadonly(), np.uint8), self.copies, out)
            return
        for source, target, size in self.copies.tolist():
            out.data[target : target + size] = data[source : source + size]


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
        self.chunk_bytes = _power_of_two(min(cache.size // 64, _CHUNK_BYTES))
        if cache.size >= _ROOMY_CACHE_BYTES:
            self.chunk_bytes *= 2
        self._seen: set[int] = set()
        self._asked_bytes = self._repeated_bytes = 0

    def read(self, files: Sequence[RemoteFile], numbers: ArrayLike, starts: ArrayLike, sizes: ArrayLike) -> Array:
        """uint8: some runs, end to end. Their files' numbers in `files`, starts and sizes are broadcast together."""
        arrays = (np.array(one, np.int64, ndmin=1) for one in (numbers, starts, sizes))
        numbers, starts, sizes = np.broadcast_arrays(*arrays)
        out = Ragged.from_lengths(np.empty(sizes.sum(), np.uint8), sizes)
        chunks = _chunks_of(files, numbers, starts, out.offsets)
        self._asked_bytes += len(out.values)
        places = max(len([*_neighbours(chunks)]), 8)  # Each gets a share of the cache for what follows it.
        ahead = _power_of_two(min(self.cache.size // (32 * places), _AHEAD_BYTES))
        patient_until = time.monotonic() + _CLAIM_SECONDS
        while chunks := [chunk for chunk in chunks if not self._copy_cached(chunk, out.values)]:
            awaited = self._request(self._with_following(chunks, ahead), is_patient=time.monotonic() < patient_until)
            if not awaited:  # Other processes are fetching them.
                time.sleep(_POLL_SECONDS)
                continue
            # Straight from the answers, so that a read ends even if the cache is too small for it.
            for request in as_completed(awaited):
                for chunk in awaited.pop(request):
                    chunk.copy(request.result()[chunk.key], out.values)
                    chunk.copies = None
            chunks = [chunk for chunk in chunks if chunk.copies is not None]
            patient_until = time.monotonic() + _CLAIM_SECONDS
        return out.values

    def _with_following(self, chunks: list[_Chunk], ahead: int) -> list[_Chunk]:
        """Where a file is being read forward, the next chunks too, up to a multiple of `ahead` bytes.

        A request costs as much CPU time as a megabyte of its answer.
        """
        wanted: dict[int, _Chunk] = {}
        for run in _neighbours(chunks):
            file, start = run[0].file, run[0].start
            wanted |= {chunk.key: chunk for chunk in run}
            if start and _Chunk.at(file, start - file.chunk_bytes).key in self._seen:
                stop = min(run[-1].stop + -run[-1].stop % ahead, file.size)
                following = (_Chunk.at(file, at) for at in range(run[-1].stop, stop, file.chunk_bytes))
                wanted |= {chunk.key: chunk for chunk in following}
        return list(wanted.values())

    def _copy_cached(self, chunk: _Chunk, out: Array) -> bool:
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
        needed = {request: [one for one in its if one.copies is not None] for request, its in awaited.items()}
        return {request: its for request, its in needed.items() if its}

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
            self._asked_bytes = self._repeated_bytes = 0  # So that the store can be read in a better order.
            raise DataError(cause, "Give shuffle_block to a Loader or a BatchOrder, or raise cache_bytes.", self._store)
        if len(self._seen) > 1 << 20:
            self._seen.clear()


def _power_of_two(most: int) -> int:
    return 1 << max(most.bit_length() - 1, 0)


def _chunks_of(files: Sequence[RemoteFile], numbers: Array, starts: Array, targets: Array) -> list[_Chunk]:
    """The chunks that some runs touch, in order. Run `i` fills the result from `targets[i]` to `targets[i + 1]`."""
    widths = np.array([file.chunk_bytes for file in files], np.int64)[numbers]
    stops, firsts = starts + np.diff(targets), starts // widths
    counts = np.where(stops > starts, (stops - 1) // widths - firsts + 1, 0)
    parts = Ragged.from_lengths(np.repeat(np.arange(len(starts)), counts), counts)  # A run has one in each chunk.
    edges = (firsts[parts.values] + parts.columns) * widths[parts.values]
    order = np.lexsort((edges, numbers[parts.values]))
    runs, edges = parts.values[order], edges[order]
    begins, ends = np.maximum(starts[runs], edges), np.minimum(stops[runs], edges + widths[runs])
    copies = np.column_stack([begins - edges, targets[runs] + begins - starts[runs], ends - begins])
    is_first = (np.diff(edges, prepend=-1) != 0) | (np.diff(numbers[runs], prepend=-1) != 0)
    bounds = itertools.pairwise([*np.flatnonzero(is_first).tolist(), len(runs)])
    return [_Chunk.at(files[numbers[runs[first]]], int(edges[first]), copies[first:stop]) for first, stop in bounds]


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
