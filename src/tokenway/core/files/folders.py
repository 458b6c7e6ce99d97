"""Listing, flushing and deleting."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

from tokenway.core.errors import DataError
from tokenway.core.files.locations import Location
from tokenway.core.files.urls import Url

_LARGE_TEMPORARY_FILES = Path("/var/tmp")
_MOUNTS = Path("/proc/self/mountinfo")


def names_in(folder: Location) -> list[str]:
    """Sorted, without hidden ones; none if there is no such folder."""
    try:
        names = folder.names() if isinstance(folder, Url) else os.listdir(folder)  # noqa: PTH208  It is quicker.
        return sorted(name for name in names if not name.startswith("."))
    except (FileNotFoundError, NotADirectoryError):
        return []


def remove(path: Path) -> None:
    """A file, a link or a whole folder, if it is there."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


@contextlib.contextmanager
def temporary_folder() -> Iterator[Path]:
    """In `TMPDIR`, for files on their way to or from a server."""
    import tempfile

    with tempfile.TemporaryDirectory(prefix="tokenway-", ignore_cleanup_errors=True) as folder:
        yield Path(folder).resolve()


def private_folder(name: str, remedy: str) -> Path:
    """For this user's large files that a later process must find again. In `TMPDIR`, unless that is in memory."""
    import tempfile

    parent = Path(tempfile.gettempdir())
    if is_in_memory(parent) and os.access(_LARGE_TEMPORARY_FILES, os.W_OK):
        parent = _LARGE_TEMPORARY_FILES
    folder = parent / f"tokenway-{name}-{os.getuid()}"
    folder.mkdir(0o700, exist_ok=True)
    if folder.lstat().st_uid != os.getuid():
        raise DataError("this folder is another user's", remedy, str(folder))
    return folder


def is_in_memory(folder: Path) -> bool:
    """Whether its files take the RAM that a job needs, as those in /tmp do on many Linux systems."""
    device = folder.stat().st_dev
    mount = rf"^\d+ \d+ {os.major(device)}:{os.minor(device)} .* - tmpfs "
    return _MOUNTS.exists() and bool(re.search(mount.encode(), _MOUNTS.read_bytes(), re.MULTILINE))


def sync(path: Path) -> None:
    """Flush a file, or a folder's list of names, to disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
