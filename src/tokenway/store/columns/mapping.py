"""Files as memory, and telling the system which parts of them will be read.

A page that is touched before it is in memory stops the reader, and the system then reads up to megabytes around it.
Pages that were announced are read side by side, and no others with them.
"""

from __future__ import annotations

import ctypes
import mmap
import os
import resource
import stat
import weakref
from pathlib import Path

import numpy as np

from tokenway.core.errors import DataError
from tokenway.core.ragged import Array
from tokenway.rows.located import Spans
from tokenway.store.damage import damaged

_MAX_READ_BYTES = 1 << 13  # A process can map only some 65,000 files, so tiny ones are read.
_QUIET_ROWS = 256  # After this many rows without a read from disk, a column counts as being in memory.

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]


def map_file(path: Path) -> Array:
    """A file's bytes, read-only. Nothing is read from disk until it is touched or announced."""
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise damaged(path, "this is not an ordinary file")
        if status.st_size <= _MAX_READ_BYTES:
            return np.frombuffer(path.read_bytes(), np.uint8)
        with path.open("rb", buffering=0) as file:
            return np.asarray(_Mapping(file.fileno()))
    except FileNotFoundError:
        remedy = "If the store was replaced, open it again; otherwise copy it again."
        raise DataError("this file of the store is missing", remedy, str(path)) from None
    except OSError as error:
        remedy = "If the store has very many shards, raise vm.max_map_count."
        raise DataError(f"the file can't be mapped: {error}", remedy, str(path)) from None


class _Mapping:
    """Python's own `mmap` would hold a descriptor for each of thousands of files, and pyarrow's reads them."""

    def __init__(self, descriptor: int) -> None:
        size = os.fstat(descriptor).st_size
        address = _libc.mmap(None, size, mmap.PROT_READ, mmap.MAP_SHARED, descriptor, 0)
        if address == -1:
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
        weakref.finalize(self, _libc.munmap, address, size).atexit = False  # A thread may read on at exit.
        self.__array_interface__ = {"version": 3, "shape": (size,), "typestr": "|u1", "data": (address, True)}


def announce(addresses: Array, sizes: Array | int) -> None:
    """Start to read these runs of bytes from disk, and don't wait for them."""
    from tokenway.store.columns.kernels import announce_runs  # Only batching pays for importing Numba.

    order = np.argsort(addresses)
    announce_runs(addresses[order] & -mmap.PAGESIZE, (addresses + sizes)[order], mmap.MADV_WILLNEED)


def announce_array(values: Array) -> None:
    address = values.ctypes.data
    _libc.madvise(address & -mmap.PAGESIZE, address % mmap.PAGESIZE + values.nbytes, mmap.MADV_WILLNEED)


class DiskWatch:
    """Announces a column's rows while that leads to reads. For rows in memory the system calls would be wasted.

    It counts the process's own reads, because the system tells only a file's owner which pages it holds.
    """

    def __init__(self) -> None:
        self._reads = self._quiet_rows = self._unwatched_rows = 0

    def is_cold(self, rows: int) -> bool:
        """Whether the next `rows` rows should be announced."""
        self._unwatched_rows += rows
        if self._unwatched_rows >= _QUIET_ROWS:
            self._look()
        return self._quiet_rows < _QUIET_ROWS

    def announced(self, spans: Spans) -> Spans:
        announce(spans.addresses, spans.lengths * spans.dtype.itemsize)
        self.note_announced(len(spans.lengths))
        return spans

    def note_announced(self, rows: int) -> None:
        self._quiet_rows += rows
        self._look()

    def _look(self) -> None:
        usage = resource.getrusage(resource.RUSAGE_SELF)
        if (reads := usage.ru_inblock + usage.ru_majflt) != self._reads:
            self._reads, self._quiet_rows = reads, 0
        self._unwatched_rows = 0
