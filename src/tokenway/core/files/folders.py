"""Listing, flushing and deleting."""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from tokenway.core.files.locations import Location
from tokenway.core.files.urls import Url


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


def sync(path: Path) -> None:
    """Flush a file, or a folder's list of names, to disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
