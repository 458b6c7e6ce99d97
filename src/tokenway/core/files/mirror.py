"""Running a job that needs local folders on a URL, in a temporary likeness of what lies there."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path

from tokenway.core.errors import DataError
from tokenway.core.files.folders import temporary_folder
from tokenway.core.files.locations import Location
from tokenway.core.files.urls import Url, at_once


class Mirror:
    """`path` stands for the place that was asked for. A local one stands for itself."""

    def __init__(self, place: Location, path: Path) -> None:
        self._place, self.path = place, path
        self._before: set[Path] = set()

    def fill(self, url: Url, is_read: Callable[[str], bool], has_siblings: bool) -> None:
        inside = url.files(deep=True)
        if inside or url == url.parent:
            self.path.mkdir()
        files = {self.path / name: stat for name, stat in inside.items() if not {"", ".", ".."} & {*name.split("/")}}
        if has_siblings and url != url.parent:
            files |= {self.path.parent / name: stat for name, stat in url.parent.files().items()}
        if not inside and url.is_file():
            files[self.path] = url.stat()
        folders = {self.path.parent, *(parent for path in files for parent in path.parents)}
        self._before = files.keys() - folders  # In a bucket a file may have a folder's name.

        def make(path: Path) -> None:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.touch()
            if is_read(path.name):
                self._url_of(path, url).knowing(files[path]).download(path)
            os.utime(path, (0, 0))  # By this time it is told from the job's own files.

        at_once(make, self._before)

    def real(self, path: Path) -> Location:
        """What a path in the mirror stands for."""
        return self._url_of(path, self._place) if isinstance(self._place, Url) else path

    def shown(self, text: str) -> str:
        """A message, with URLs in place of the mirror's paths."""
        if isinstance(self._place, Url):
            return text.replace(str(self.path), str(self._place)).replace(
                str(self.path.parent), str(self._place.parent)
            )
        return text

    def publish(self, opens: Callable[[Path], bool], blocker: Path | None = None) -> None:
        """Makes on the server the changes that the job made here. The arguments are as in `Draft.publish`.

        A bucket can't rename. So after a stop there is the old output, the new one, or something that doesn't open.
        """
        url = self._place
        if not isinstance(url, Url):
            return
        now = {path for path in self.path.parent.rglob("*") if path.is_file()} - {blocker}
        new, gone = {path for path in now if path.stat().st_mtime}, self._before - now - {blocker}
        if len(new) == 1 and not gone and blocker not in self._before:
            blocker = None
        else:
            if blocker:
                self._url_of(blocker, url).write_bytes(b"")
            at_once(Url.unlink, (self._url_of(path, url) for path in (new | gone) & self._before if opens(path)))
        at_once(lambda path: self._url_of(path, url).upload(path), (path for path in new if not opens(path)))
        at_once(Url.unlink, (self._url_of(path, url) for path in gone))
        for path in sorted(filter(opens, new), reverse=True):  # A set is found by its first name, such as input0.
            self._url_of(path, url).upload(path)
        if blocker:
            self._url_of(blocker, url).unlink()

    def _url_of(self, path: Path, url: Url) -> Url:
        if path == self.path:
            return url
        if path.is_relative_to(self.path):
            return url / str(path.relative_to(self.path))
        return url.parent / str(path.relative_to(self.path.parent))


@contextlib.contextmanager
def mirrored(place: Location, is_read: Callable[[str], bool], *, has_siblings: bool = False) -> Iterator[Mirror]:
    """Errors in the block name the URL.

    Args:
        is_read: tells, by its name, a file whose contents the job needs. The others are there, but empty.
        has_siblings: also show the files beside `place`, for a job that takes it for the start of their names.
    """
    if not isinstance(place, Url):
        yield Mirror(place, place)
        return
    with temporary_folder() as folder:
        mirror = Mirror(place, folder / place.name)
        try:
            mirror.fill(place, is_read, has_siblings)
            yield mirror
        except DataError as error:
            raise DataError(*map(mirror.shown, (error.cause, error.remedy, error.place))) from None
