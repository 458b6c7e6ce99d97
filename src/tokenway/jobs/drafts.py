"""Writing files out of sight, and moving them into place once all are complete."""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from tokenway.core.errors import DataError
from tokenway.store.writer import locked_folder


def check_replaceable(path: Path, mark: bytes, what: str) -> None:
    """A report replaces only an earlier one, which has `mark` near its start."""
    if path.is_file() and path.stat().st_size:
        with path.open("rb") as file:
            if mark not in file.read(512):
                raise DataError(f"this file exists, and is not {what}", "Choose another name, or delete it.", str(path))


@contextlib.contextmanager
def draft_folder(folder: Path, name: str) -> Iterator[Path]:
    """An empty hidden folder inside `folder`, held by one job at a time. Nothing of it outlives the job."""
    draft = folder / f".{name}.partial"
    made = [parent for parent in draft.parents if not parent.exists()]
    try:
        if draft.is_symlink():
            draft.unlink()
        draft.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(draft, os.O_RDONLY)
    except OSError as error:
        raise DataError(f"nothing can be written here: {error.strerror}", "Choose another out.", str(folder)) from None
    with locked_folder(descriptor, folder):
        try:
            shutil.rmtree(draft / "files", ignore_errors=True)  # What a killed job left.
            (draft / "files").mkdir()
            yield draft / "files"
        finally:
            shutil.rmtree(draft, ignore_errors=True)
            with contextlib.suppress(OSError):
                for parent in made:
                    parent.rmdir()


def move_into(draft: Path, folder: Path) -> None:
    """Indexes go last, and `input0` after its labels: until then nothing opens. Folders are merged."""
    for path in sorted(draft.iterdir(), key=lambda path: (path.suffix == ".idx", path.name == "input0", path.name)):
        if path.is_dir() and (folder / path.name).is_dir():
            move_into(path, folder / path.name)
        else:
            path.replace(folder / path.name)
