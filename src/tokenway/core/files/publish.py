"""The one way to publish output: write it out of sight, and then swap it into place.

Whenever a job stops, even by `kill -9`, a reader finds the old output, the new one, or something that doesn't open.
After an error or Ctrl-C the old output is back at once. After a kill, the next job that writes there puts it back.
"""

from __future__ import annotations

import contextlib
import fcntl
import os
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import Annotated

import msgspec

from tokenway.core.errors import DataError
from tokenway.core.files.checksums import write_file
from tokenway.core.files.folders import remove, temporary_folder
from tokenway.core.files.locations import Location
from tokenway.core.files.urls import Url

# What a draft keeps in its hidden folder.
_LOCK, _NEW, _OLD, _JOURNAL = "lock", "new", "old", "swap.json"
DRAFT_NAMES = (_LOCK, _NEW)

_Inside = Annotated[str, msgspec.Meta(pattern=r"^(?!/|(?s:.*/)?\.\.(/|$))")]  # A path that stays in the folder.


class _Move(msgspec.Struct, array_like=True):
    """One rename. A new file has its time, `changed`, by which a later job knows that it is still the same file."""

    source: _Inside
    target: _Inside
    changed: int | None


class _Journal(msgspec.Struct):
    moves: Annotated[list[_Move], msgspec.Meta(min_length=1)]
    blocker: _Inside | None


class BusyError(DataError):
    """Another job holds the lock on this output."""


class Draft:
    """Output for `folder`, which is written to `path` in a hidden folder there. One job at a time holds it.

    Use it in a `with` block. Nothing of it outlives the block, except what the job itself puts in `hidden`.
    """

    def __init__(self, folder: Path, name: str) -> None:
        self.folder = folder.absolute()
        self.hidden = self.folder / f".{name}-partial"
        self.path = self.hidden / _NEW
        self._has_own_journal = False

    def __enter__(self) -> Draft:
        with contextlib.ExitStack() as cleanup:
            made = [folder for folder in (self.hidden, *self.hidden.parents) if not folder.exists()]
            cleanup.callback(_remove_empty, [self.hidden, *made[1:]])
            self._lock(cleanup)
            self._clear()
            cleanup.callback(self._clear)
            self.path.mkdir(parents=True, exist_ok=True)
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def publish(
        self,
        replaced: Iterable[Path] = (),
        *,
        opens: Callable[[Path], bool] = lambda path: False,
        blocker: Path | None = None,
    ) -> None:
        """Merge `path` into `folder`. A single file takes its place in one rename.

        Args:
            replaced: the old output's files and folders. They go, as does any file whose name a new one has.
            opens: tells the files, such as an index, without which no output opens. They leave first and arrive last.
            blocker: for output with no such file: an empty file that is there during the swap, and that readers refuse.
        """
        old = dict.fromkeys(replaced)
        arrivals = sorted(_arrivals(self.path, self.folder, old), key=lambda move: opens(move[1]))
        old |= dict.fromkeys(target for _, target in arrivals if target.is_file())
        (source, target), *others = arrivals
        if not others and old.keys() <= {target} and not target.is_dir():
            source.replace(target)
            return
        leaving = sorted(old, key=lambda path: not opens(path))
        moves = [*((path, self.hidden / _OLD / str(number)) for number, path in enumerate(leaving)), *arrivals]
        self._write_journal(moves, blocker)
        if blocker:
            blocker.touch()
        for source, target in moves:
            source.replace(target)
        _remove_empty(sorted({parent for path in old for parent in self._parents(path)}, reverse=True))
        self._settle()

    def _lock(self, cleanup: contextlib.ExitStack) -> None:
        """The lock is on a file, since on NFS a folder's would not reach other machines."""
        lock = self.hidden / _LOCK
        try:
            if self.hidden.is_symlink():
                self.hidden.unlink()
            self.hidden.mkdir(parents=True, exist_ok=True)
            descriptor = os.open(lock, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
        except OSError as error:
            cause = f"nothing can be written here: {error.strerror}"
            raise DataError(cause, "Choose another out.", str(self.folder)) from None
        cleanup.callback(os.close, descriptor)
        if not _take_lock(descriptor, lock):
            raise BusyError("another job is writing here", "Wait for it, or choose another out.", str(self.folder))
        cleanup.callback(remove, lock)

    def _write_journal(self, moves: list[tuple[Path, Path]], blocker: Path | None) -> None:
        def inside(path: Path) -> str:
            return str(path.relative_to(self.folder))

        def changed(source: Path) -> int | None:
            return source.lstat().st_mtime_ns if source.is_relative_to(self.path) and source.is_file() else None

        listed = [_Move(inside(source), inside(target), changed(source)) for source, target in moves]
        self._has_own_journal = True
        (self.hidden / _OLD).mkdir()
        journal = _Journal(listed, inside(blocker) if blocker else None)
        write_file(self.hidden / _JOURNAL, [msgspec.json.encode(journal)])

    def _settle(self) -> None:
        """End a swap. Unless its last rename was made, all are undone."""
        try:
            journal = msgspec.json.decode((self.hidden / _JOURNAL).read_bytes(), type=_Journal)
        except (FileNotFoundError, msgspec.DecodeError):  # Nothing moves until the journal is whole.
            return
        if os.path.lexists(self.folder / journal.moves[-1].source):
            for move in reversed(journal.moves):
                source, target = self.folder / move.source, self.folder / move.target
                if os.path.lexists(source) or not os.path.lexists(target):
                    continue
                if self._has_own_journal or move.changed in (None, target.lstat().st_mtime_ns):
                    target.replace(source)
        if journal.blocker:
            (self.folder / journal.blocker).unlink(missing_ok=True)
        (self.hidden / _JOURNAL).unlink()

    def _clear(self) -> None:
        self._settle()
        for name in (_JOURNAL, _OLD, _NEW):
            remove(self.hidden / name)

    def _parents(self, path: Path) -> list[Path]:
        return [self.folder / parent for parent in path.relative_to(self.folder).parents[:-1]]


def publish_file(path: Location, parts: Iterable[bytes]) -> None:
    """Write one file, which appears or replaces the old one only when it is complete."""
    if isinstance(path, Url):
        with temporary_folder() as folder:
            write_file(folder / path.name, parts)
            path.upload(folder / path.name)
        return
    if path.exists() and not path.is_file():  # Such as /dev/stdout, which a rename would destroy.
        with path.open("wb") as file:
            file.writelines(parts)
        return
    path = path.resolve()
    with Draft(path.parent, path.name) as draft:
        write_file(draft.path / path.name, parts)
        draft.publish()


def publish_report(path: Location, parts: Iterable[bytes], *, mark: bytes, what: str) -> None:
    """A report replaces only an earlier one, which has `mark` near its start."""
    if path.is_dir():
        raise DataError("this is a folder", f"Give the name of {what}.", str(path))
    if path.is_file() and path.stat().st_size:
        with path.open("rb") as file:
            if mark not in file.read(512):
                raise DataError(f"this file exists, and is not {what}", "Choose another name, or delete it.", str(path))
    publish_file(path, parts)


def recover(folder: Path) -> None:
    """Put back what killed jobs were replacing in `folder`, and delete their drafts."""
    for path in list(folder.glob(f".*-partial/{_NEW}")):
        name = path.parent.name.removeprefix(".").removesuffix("-partial")
        if path.with_name(_LOCK).exists():
            with contextlib.suppress(DataError), Draft(folder, name):  # A job that is running keeps its lock.
                pass


def _take_lock(descriptor: int, path: Path) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError:  # Some network file systems have no locks.
        return True
    # The last holder may have deleted the file since it was opened here. On NFS it then lives on under another name.
    try:
        return os.path.samestat(os.fstat(descriptor), path.stat())
    except OSError:
        return False


def _arrivals(draft: Path, folder: Path, replaced: Collection[Path]) -> Iterator[tuple[Path, Path]]:
    """Each file or folder of the draft, with its place. A folder that exists and stays is merged with its draft."""
    for source in sorted(draft.iterdir()):
        target = folder / source.name
        if source.is_dir() and target.is_dir() and target not in replaced:
            yield from _arrivals(source, target, replaced)
        else:
            yield source, target


def _remove_empty(folders: Iterable[Path]) -> None:
    for folder in folders:
        with contextlib.suppress(OSError):
            folder.rmdir()
