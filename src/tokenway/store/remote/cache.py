"""Downloaded bytes, in one file of a fixed size that all processes of a node share.

The file is a ring: new entries overwrite the oldest. So it can't outgrow its size, and there is nothing to clean up.

    head | a hash table of slots, each with an entry's key, position, size and checksum | the entries' bytes

`head` counts every byte ever added, and an entry's position is what `head` was before it. A writer moves `head`, then
writes the bytes, and then the slot, so it may be killed at any point. Readers take no lock: they copy, and then ask
whether `head` has come round meanwhile. Locks are the system's, and end with their process.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import shutil
import socket
import tempfile
import threading
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash

from tokenway.core.errors import DataError
from tokenway.core.files.folders import is_in_memory, private_folder
from tokenway.store.columns.mapping import map_file
from tokenway.store.foreign.request import LEAST_CACHE_BYTES

_MOST_DEFAULT_BYTES, _MOST_DEFAULT_BYTES_IN_MEMORY = 100 * 10**9, 10**9
_SLOT = np.dtype([("key", "<i8"), ("position", "<i8"), ("size", "<i8"), ("checksum", "<u8")])
_WAYS = 8  # The slots in which a key may stand.
_BYTES_FOR_EACH_SLOT, _MOST_SLOTS = 1 << 11, 1 << 22
_WRITE_LOCK = 0  # The byte that writers lock. A key is the byte that claims it, so keys start at 1.

# Closing any descriptor of a file drops the process's locks on it, so each file is opened once.
_open_caches: weakref.WeakValueDictionary[Path, Cache] = weakref.WeakValueDictionary()
# The system's locks don't keep threads apart. These are by process, since a fork may copy one that is held.
_thread_locks: dict[int, threading.Lock] = {}


class Entry(NamedTuple):
    """`data` is the ring's own memory. What was read from it is right if `Cache.holds` the entry afterwards."""

    data: memoryview
    position: int


def key_of(name: str) -> int:
    return (xxhash.xxh3_64_intdigest(name.encode()) >> 2) + 1


def open_cache(folder: Path | None, size: int | None) -> Cache:
    """The cache of this size in `folder`. Caches of other sizes there are deleted, unless they are in use."""
    try:
        folder = folder or _default_folder()
        folder.mkdir(parents=True, exist_ok=True)
        # Nodes must not share a ring, as they would in a folder on NFS.
        path = folder.resolve() / f"{socket.gethostname()}-{size or 'default'}.tokenway-cache"
        with (folder / ".lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            cache = _open_caches.get(path)
            if cache is None or not path.exists():
                _delete_unused(path)
                cache = _open_caches[path] = Cache(path, size)
        return cache
    except OSError as error:
        raise _unusable(folder, error) from None


def _default_folder() -> Path:
    return private_folder("cache", "Give cache.")


def _delete_unused(kept: Path) -> None:
    for path in set(kept.parent.glob("*.tokenway-cache")) - {kept, *_open_caches}:
        with contextlib.suppress(BlockingIOError, PermissionError), path.open("rb+") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            path.unlink()


def _unusable(place: Path | None, error: OSError) -> DataError:
    remedy = "Give cache a folder on a local disk, with room for cache_bytes."
    return DataError(f"the cache can't be written ({error.strerror})", remedy, str(place or tempfile.gettempdir()))


class Cache:
    """Bytes by key.

    Attributes:
        size: of its file. By default half of the disk's free room when it was made, up to 100 GB, or 1 GB in RAM.
    """

    def __init__(self, path: Path, size: int | None) -> None:
        self.path = path
        self._file = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        weakref.finalize(self, os.close, self._file).atexit = False
        found = os.fstat(self._file).st_size
        most = _MOST_DEFAULT_BYTES_IN_MEMORY if is_in_memory(path.parent) else _MOST_DEFAULT_BYTES
        default = found or min(shutil.disk_usage(path.parent).free // 2, most)
        self.size = max(size or default, LEAST_CACHE_BYTES)
        if found != self.size:
            os.ftruncate(self._file, self.size)  # It takes room on the disk only as it is filled.
        self._memory = map_file(path)
        fcntl.flock(self._file, fcntl.LOCK_SH)  # It is in use.
        buckets = min(self.size // _BYTES_FOR_EACH_SLOT, _MOST_SLOTS) // _WAYS
        self._start = _SLOT.itemsize * (1 + buckets * _WAYS)
        self._head = self._memory[:8].view("<i8")
        self._slots = self._memory[_SLOT.itemsize : self._start].view(_SLOT).reshape(buckets, _WAYS)
        self._ring = self._memory[self._start :].data
        self._checked: dict[int, Entry] = {}

    def get(self, key: int) -> Entry | None:
        """Each process checks an entry once, since a power cut may have left the file half written."""
        if (entry := self._checked.get(key)) and self.holds(entry):
            return entry
        for found, position, size, checksum in self._slots[key % len(self._slots)].tolist():
            if found == key:
                entry = self._entry(position, size)
                if self.holds(entry) and xxhash.xxh3_64_intdigest(entry.data, key) == checksum:
                    return self._remember(key, entry)
        return None

    def holds(self, entry: Entry) -> bool:
        return 0 <= int(self._head[0]) - entry.position <= len(self._ring)

    def put(self, key: int, data: bytes | memoryview) -> None:
        """Data larger than the ring is passed over."""
        room = len(self._ring)
        if len(data) > room:
            return
        checksum, bucket = xxhash.xxh3_64_intdigest(data, key), key % len(self._slots)
        with self._writing():
            position = int(self._head[0]) % 2**62  # Any value will do, so a damaged one does no harm.
            if position % room + len(data) > room:
                position += -position % room
            slots = self._slots[bucket]
            way = int(np.where(slots["key"] == key, -1, slots["position"] + slots["size"]).argmin())
            self._write(0, (position + len(data)).to_bytes(8, "little"))
            self._write(self._start + position % room, data)
            slot = np.array((key, position, len(data), checksum), _SLOT)
            self._write(_SLOT.itemsize * (1 + bucket * _WAYS + way), slot.tobytes())
        self._remember(key, self._entry(position, len(data)))

    def claim(self, key: int) -> bool:
        """Tell the other processes that this one is fetching `key`. False if one of them is."""
        try:
            fcntl.lockf(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, key)
        except (BlockingIOError, PermissionError):
            return False
        return True

    def release(self, key: int) -> None:
        fcntl.lockf(self._file, fcntl.LOCK_UN, 1, key)

    def _entry(self, position: int, size: int) -> Entry:
        start = position % len(self._ring)
        return Entry(self._ring[start : start + size], position)

    def _remember(self, key: int, entry: Entry) -> Entry:
        if len(self._checked) > 1 << 16:
            self._checked = {}
        self._checked[key] = entry
        return entry

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        with _thread_locks.setdefault(os.getpid(), threading.Lock()):
            try:
                fcntl.lockf(self._file, fcntl.LOCK_EX, 1, _WRITE_LOCK)
                yield
            except OSError as error:
                raise _unusable(self.path, error) from None
            finally:
                self.release(_WRITE_LOCK)

    def _write(self, offset: int, data: bytes | memoryview) -> None:
        """Not through the mapping, where a full disk would kill the process."""
        left = memoryview(data)
        while left:
            written = os.pwrite(self._file, left, offset)
            left, offset = left[written:], offset + written
