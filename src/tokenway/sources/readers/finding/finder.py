"""Listing the inputs: files in the order given, and a folder's, a glob's or an archive's in order of name."""

from __future__ import annotations

import fnmatch
import itertools
import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple, TypeVar

from tokenway.core.errors import DataError, brief
from tokenway.core.files.locations import Location, Locator, is_url
from tokenway.core.files.scratch import Scratch
from tokenway.core.files.urls import Url, at_once
from tokenway.sources.options import FORMATS, ReadOptions
from tokenway.sources.readers.finding import containers
from tokenway.sources.readers.finding.classes import check_no_class_folders
from tokenway.sources.readers.finding.folders import find_paths, find_urls, not_data
from tokenway.sources.readers.finding.formats import describe
from tokenway.sources.readers.finding.splits import ALL, check_one_split, chosen_splits, splits_of
from tokenway.sources.readers.inputs import STANDARD_INPUT, Input

T = TypeVar("T")


class _File(NamedTuple):
    name: str
    path: Location
    format: str | None


class Finder:
    """Never finds a file in `out`. Copies go in `scratch`. `stored` has a store's files, which are never left out.

    It gives each one's format, by name.

    Attributes:
        left_out: the names of the files that are not data, that were found twice, or that are in no split.
    """

    def __init__(
        self, options: ReadOptions, out: Location, scratch: Scratch, stored: Mapping[str, str], locator: Locator
    ) -> None:
        self._options, self._out, self._stored = options, _real(out) + os.sep, stored
        self._scratch, self.locator = scratch, locator
        self._copies = (scratch.folder / f"copy-{number}" for number in itertools.count())
        self._seen: set[str] = set()
        self.left_out: list[str] = []

    def find(self, names: Iterable[object]) -> tuple[list[Input], list[Input]]:
        """The inputs of the chosen split, and those of the dataset's other splits."""
        files = [file for name in names for file in self._expand(name)]
        if not files:
            raise DataError("there is no record", "Give input that holds some.", ", ".join(self.left_out[:3]))
        listed = [file.name for file in files]
        splits = splits_of(listed, self._is_file)
        if not self._options.split:
            check_one_split(listed, splits, self._stored)
        chosen = chosen_splits(self._options.split or ALL, splits)
        wanted: list[_File] = []
        unwanted: list[_File] = []
        for file, split in zip(files, splits, strict=True):
            if split in chosen:
                wanted.append(file)
            elif split is None:
                self.left_out.append(file.name)
            else:
                unwanted.append(file)
        sources, others = self._describe_all(wanted), self._describe_all(unwanted)
        check_no_class_folders([source for source in sources if source.name not in self._stored], self._options)
        return sources, others

    def _is_file(self, name: str) -> bool:
        """Of a name beside the inputs'. It lacks their URLs' signatures, without which a server may refuse to say."""
        try:
            return (self.locator("an input", name) if is_url(name) else Path(name)).is_file()
        except DataError:
            return False

    def _describe_all(self, files: list[_File]) -> list[Input]:
        if any(isinstance(file.path, Url) for file in files):
            return at_once(self._describe, files)
        return list(map(self._describe, files))

    def _describe(self, file: _File) -> Input:
        source = describe(*file, self._options, was_text=self._stored.get(file.name) == "text")
        if self._scratch.is_shared and isinstance(file.path, Path) and file.path.parent == self._scratch.folder:
            return source._replace(path=self._scratch.share(file.path))
        return source

    def _expand(self, name: object) -> Iterator[_File]:
        path = self.locator("an input", name, "Give paths alone, or dicts alone.")
        if isinstance(path, Url):
            yield from self._expand_url(path)
        elif name in ("-", "/dev/stdin"):
            copy = containers.copy_pipe(sys.stdin.buffer, next(self._copies))
            yield from self._opened(STANDARD_INPUT, copy)
        elif path.is_fifo():
            with path.open("rb") as pipe:
                yield from self._opened(STANDARD_INPUT, containers.copy_pipe(pipe, next(self._copies)))
        elif path.is_file():  # A file is read again only if it is named again.
            self._seen.add(os.path.realpath(path))
            yield from self._opened(_shown(path), path)
        elif path.exists() and not path.is_dir():
            raise DataError("this is a device", "Give a file, or - for standard input.", str(name))
        elif container := next((parent for parent in path.parents if parent.is_file()), None):
            yield from self._members_like(path, container)
        else:
            for file in self._paths(path):
                yield from self._opened(_shown(file), file)

    def _expand_url(self, url: Url) -> Iterator[_File]:
        if file := _as_file(url):
            self._seen.add(str(file))
            yield from self._opened(str(file), file)
        elif container := _container_of(url):
            yield from self._members_like(url, container)
        else:
            folder, files = find_urls(url)
            for found in self._new_files(url, files, is_folder=bool(files) and folder == url):
                yield from self._opened(str(found), found)

    def _paths(self, path: Path) -> Iterator[Location]:
        is_folder = path.is_dir()
        depth = len(path.parts) if is_folder else 0
        files = {_shown("/".join(file.parts[depth:])): file for file in find_paths(path)}
        return self._new_files(path, files, is_folder=is_folder)

    def _new_files(self, path: Location, listed: Mapping[str, Location], *, is_folder: bool) -> Iterator[Location]:
        """Of a folder's or a glob's files, by their names in it, those that are data and were not found before."""
        found = {file: _real(file) for file in listed.values()}
        outside = {name: file for name, file in listed.items() if not found[file].startswith(self._out)}
        if found and not outside:
            raise DataError("these files lie inside out", "Choose an out that does not hold the inputs.", str(path))
        files = self._only_data(_shown(path), outside) if is_folder else list(outside.values())
        if outside and not files:
            cause = f"this folder holds no file of data, only files like {brief(min(outside))}"
            remedy = f"Give files in one of these formats: {', '.join(FORMATS)}. Or give tw.prepare the records."
            raise DataError(cause, remedy, str(path))
        if not files:
            cause = "this folder holds no file of data" if is_folder else "there is no such file"
            raise DataError(cause, 'Check the path. To give a text itself, write {"text": ...}.', str(path))
        for file in files:
            if found[file] in self._seen and (_shown(file) not in self._stored or not _is_link(file)):
                self.left_out.append(f"{_shown(file)} (found twice)")
            else:
                self._seen.add(found[file])
                yield file

    def _only_data(self, folder: str, files: dict[str, T]) -> list[T]:
        """Of a folder's or an archive's files, by their names in it."""
        unwanted = not_data(list(files), has_format=self._options.format is not None)
        unwanted = {name for name in unwanted if _inside(folder, name) not in self._stored}
        self.left_out += [_inside(folder, name) for name in sorted(unwanted)]
        return [file for name, file in files.items() if name not in unwanted]

    def _members_like(self, pattern: Location, container: Location) -> list[_File]:
        """As in `data.zip/en/*.jsonl` or `book.xlsx/Sheet1`."""
        files, wanted = list(self._opened(_shown(container), container)), _shown(pattern)
        found = [file for file in files if file.name == wanted or file.name.startswith(f"{wanted}/")]
        found = found or [file for file in files if fnmatch.fnmatchcase(file.name, wanted)]
        if not found:
            raise DataError("there is no such file", f"There are: {', '.join(f.name for f in files[:10])}", wanted)
        return found

    def _opened(self, name: str, path: Location, *, is_member: bool = False) -> Iterator[_File]:
        if containers.is_workbook(name) or (self._options.format == "xlsx" and not containers.is_archive(name)):
            for sheet, copy in containers.sheets(self._on_disk(path), name, self._copies):
                yield _File(f"{name}/{sheet}", copy, "xlsx")
        elif containers.is_archive(name) and not is_member:
            unpacked = containers.unpack(self._on_disk(path), name, self._copies)
            members = {_shown(member): copy for member, copy in unpacked}
            self.left_out += [f"{name}/{member} (a link)" for member, copy in members.items() if copy is None]
            copies = {member: (member, copy) for member, copy in members.items() if copy}
            for member, copy in self._only_data(name, copies):
                yield from self._opened(f"{name}/{member}", copy, is_member=True)
        else:
            yield _File(name, path, self._options.format)

    def _on_disk(self, path: Location) -> Path:
        return path.download(next(self._copies).with_suffix(path.suffix)) if isinstance(path, Url) else path


def _as_file(url: Url) -> Url | None:
    """The file, knowing its size; None for a folder, whose size is 0."""
    try:
        stat = url.stat()
    except FileNotFoundError:
        return None
    return url.knowing(stat) if stat.st_size or url.is_file() else None


def _container_of(url: Url) -> Url | None:
    while (parent := url.parent) != url:
        if (containers.is_archive(parent.name) or containers.is_workbook(parent.name)) and (file := _as_file(parent)):
            return file
        url = parent
    return None


def _real(path: Location) -> str:
    return str(path) if isinstance(path, Url) else os.path.realpath(path)


def _is_link(path: Location) -> bool:
    return isinstance(path, Path) and path.is_symlink()


def _inside(folder: str, name: str) -> str:
    return f"{folder}/{name}" if is_url(folder) else str(Path(folder, name))


def _shown(path: Location | str) -> str:
    return os.fsencode(str(path)).decode(errors="backslashreplace")
