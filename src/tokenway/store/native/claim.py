"""How jobs that write to one folder keep out of each other's way, with no lock: a bucket has none, and NFS may not.

A store's files are named after their contents, so jobs can only clash over the manifest and over what they delete.
A job notes the manifest's version, and leaves a ticket named after it. It publishes only if both are still there, so of
jobs that overlap the first to finish wins. Files are deleted only while no job that could still win may need them.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable
from pathlib import Path

from tokenway.core.errors import DataError
from tokenway.core.files.checksums import digest
from tokenway.core.files.folders import names_in, remove, sync
from tokenway.core.files.locations import Location, stat_of
from tokenway.core.files.publish import DRAFT_NAMES
from tokenway.core.files.urls import ConflictError, Stat, Url, at_once
from tokenway.store.native.manifest import MANIFEST, OUR_NAMES, Manifest

DONE = ".done"  # Ends the name of a finished shard's marker.
_TICKET = ".ticket"
_DELETED_AT_ONCE = 256  # Between two looks for a new job.


class LostError(DataError):
    def __init__(self, out: Location) -> None:
        remedy = "Nothing is damaged. Run this command again, to see whether anything is left to do."
        super().__init__("another job was writing here too, and finished first", remedy, str(out))


class Claim:
    """One run's right to replace the manifest that `out` has now.

    Attributes:
        hidden: the folder of tickets and unfinished work.
        base: stands for that manifest. It starts the name of all in `hidden` that is void once the manifest changes.
        name: of this run alone.
    """

    def __init__(self, out: Location) -> None:
        self.out, self.hidden = out, out / ".tokenway-partial"
        self._manifest = self._manifest_now()  # Before the ticket, which must never stand for a later one.
        self.base = digest(self._manifest)
        self.name = f"{self.base}-{os.urandom(6).hex()}"
        self._ticket = self.hidden / f"{self.name}{_TICKET}"
        self.has_won = False
        self._ticket.write_bytes(b"")

    def check(self) -> None:
        if not self.has_won and (self._manifest_now() != self._manifest or not self._ticket.exists()):
            raise LostError(self.out) from None

    def rivals(self) -> list[Location]:
        """The tickets of the other runs that could win. Those of killed ones look the same."""
        names = [name for name in names_in(self.hidden) if name.startswith(self.base) and name.endswith(_TICKET)]
        return [self.hidden / name for name in names if name != self._ticket.name]

    def commit(self, manifest: bytes) -> None:
        rivals, path = self.rivals(), self.out / MANIFEST
        if isinstance(path, Url):
            self.check()
            try:
                path.replace_version(self._manifest and self._manifest.version, manifest)
            except ConflictError:
                raise LostError(self.out) from None
            self.has_won = True
            _delete(rivals)  # An equal manifest may have an equal version, which would not stop them.
            return
        # The ticket becomes the manifest, so a run whose ticket was deleted can't publish, however late it comes.
        ticket = Path(str(self._ticket))
        with ticket.open("r+b") as file:
            file.write(manifest)
        sync(ticket)
        _delete(rivals)
        self.check()
        ticket.replace(path)
        self.has_won = True
        sync(path.parent)

    def release(self) -> None:
        """Deletes this run's own files, and then all that no store, running job or stopped job needs."""
        _delete([*_contents(self.hidden, [self.name]), self._ticket])
        if not (leftovers := [name for name in names_in(self.hidden) if name not in DRAFT_NAMES]) and not self.has_won:
            return
        manifest = self._manifest_now()
        # What is in `hidden` goes last, as the sign that a run killed here left something to delete.
        garbage = [*_contents(self.out, self._unused() if manifest else []), *_contents(self.hidden, leftovers)]
        for start in range(0, len(garbage), _DELETED_AT_ONCE):
            if self._is_in_use(manifest):
                return
            _delete(garbage[start : start + _DELETED_AT_ONCE])

    def _is_in_use(self, manifest: Stat | None) -> bool:
        base = digest(manifest)
        signs = (_TICKET,) if self.has_won else (_TICKET, DONE)
        has_job = any(name.startswith(base) and name.endswith(signs) for name in names_in(self.hidden))
        return has_job or self._manifest_now() != manifest

    def _unused(self) -> list[str]:
        with contextlib.suppress(DataError):  # A manifest that can't be read may need any file.
            used = {name.partition("/")[0] for name in Manifest.read(self.out).files()}
            return [name for name in names_in(self.out) if name not in used and OUR_NAMES.fullmatch(name)]
        return []

    def _manifest_now(self) -> Stat | None:
        try:
            return stat_of(self.out / MANIFEST)
        except FileNotFoundError:
            return None


def _contents(folder: Location, names: list[str]) -> list[Location]:
    """What to delete so that these are gone. In a bucket a folder goes a file at a time."""
    if not isinstance(folder, Url) or not names:
        return [folder / name for name in names]
    wanted = set(names)
    return [folder / name for name in folder.files(deep=True) if name.partition("/")[0] in wanted]


def _delete(paths: Iterable[Location]) -> None:
    urls = []
    for path in paths:
        if isinstance(path, Url):
            urls.append(path)
        else:
            remove(path)
    at_once(Url.unlink, urls)
