"""Listing the inputs: files in the order given, and a folder's, a glob's or an archive's in order of name."""

from __future__ import annotations

import fnmatch
import itertools
import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple, TypeVar

from tokenway.core.errors import DataError, check_path
from tokenway.sources.options import ReadOptions
from tokenway.sources.readers.finding import containers
from tokenway.sources.readers.finding.classes import check_no_class_folders
from tokenway.sources.readers.finding.folders import find_paths, not_data
from tokenway.sources.readers.finding.formats import describe
from tokenway.sources.readers.finding.splits import ALL, check_one_split, chosen_splits, splits_of
from tokenway.sources.readers.inputs import STANDARD_INPUT, Input

T = TypeVar("T")


class _File(NamedTuple):
    name: str
    path: Path
    format: str | None


class Finder:
    """Never finds a file in `out`. Copies go in `scratch`. `stored` has a store's files, which are never left out.

    It gives each one's format, by name.

    Attributes:
        left_out: the names of the files that are not data, that were found twice, or that are in no split.
    """

    def __init__(self, options: ReadOptions, out: Path, scratch: Path, stored: Mapping[str, str]) -> None:
        self._options, self._out, self._stored = options, os.path.realpath(out) + os.sep, stored
        self._copies = (scratch / f"copy-{number}" for number in itertools.count())
        self._seen: set[str] = set()
        self.left_out: list[str] = []

    def find(self, names: Iterable[object]) -> tuple[list[Input], list[Input]]:
        """The inputs of the chosen split, and those of the dataset's other splits."""
        files = [file for name in names for file in self._expand(name)]
        if not files:
            raise DataError("there is no record", "Give input that holds some.", ", ".join(self.left_out[:3]))
        listed = [file.name for file in files]
        splits = splits_of(listed)
        if not self._options.split:
            check_one_split(listed, splits, self._stored)
        chosen = chosen_splits(self._options.split or ALL, splits)
        sources: list[Input] = []
        others: list[Input] = []
        for file, split in zip(files, splits, strict=True):
            if split in chosen:
                sources.append(self._describe(file))
            elif split is None:
                self.left_out.append(file.name)
            else:
                others.append(self._describe(file))
        check_no_class_folders([source for source in sources if source.name not in self._stored], self._options)
        return sources, others

    def _describe(self, file: _File) -> Input:
        return describe(*file, self._options, was_text=self._stored.get(file.name) == "text")

    def _expand(self, name: object) -> Iterator[_File]:
        path = check_path("an input", name, "Give paths alone, or dicts alone.")
        if name in ("-", "/dev/stdin"):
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

    def _paths(self, path: Path) -> Iterator[Path]:
        found = {file: os.path.realpath(file) for file in find_paths(path)}
        files = [file for file, real in found.items() if not real.startswith(self._out)]
        if found and not files:
            raise DataError("these files lie inside out", "Choose an out that does not hold the inputs.", str(path))
        if path.is_dir():
            depth = len(path.parts)
            files = self._only_data(_shown(path), {_shown("/".join(file.parts[depth:])): file for file in files})
        if not files:
            cause = "this folder holds no file of data" if path.is_dir() else "there is no such file"
            raise DataError(cause, 'Check the path. To give a text itself, write {"text": ...}.', str(path))
        for file in files:
            if found[file] in self._seen and (_shown(file) not in self._stored or not file.is_symlink()):
                self.left_out.append(f"{_shown(file)} (found twice)")
            else:
                self._seen.add(found[file])
                yield file

    def _only_data(self, folder: str, files: dict[str, T]) -> list[T]:
        """Of a folder's or an archive's files, by their names in it."""
        unwanted = not_data(list(files), has_format=self._options.format is not None)
        unwanted = {name for name in unwanted if str(Path(folder, name)) not in self._stored}
        self.left_out += [str(Path(folder, name)) for name in sorted(unwanted)]
        return [file for name, file in files.items() if name not in unwanted]

    def _members_like(self, pattern: Path, container: Path) -> list[_File]:
        """As in `data.zip/en/*.jsonl` or `book.xlsx/Sheet1`."""
        files, wanted = list(self._opened(_shown(container), container)), _shown(pattern)
        found = [file for file in files if file.name == wanted or file.name.startswith(f"{wanted}/")]
        found = found or [file for file in files if fnmatch.fnmatchcase(file.name, wanted)]
        if not found:
            raise DataError("there is no such file", f"There are: {', '.join(f.name for f in files[:10])}", wanted)
        return found

    def _opened(self, name: str, path: Path, *, is_member: bool = False) -> Iterator[_File]:
        if containers.is_workbook(name) or (self._options.format == "xlsx" and not containers.is_archive(name)):
            for sheet, copy in containers.sheets(path, name, self._copies):
                yield _File(f"{name}/{sheet}", copy, "xlsx")
        elif containers.is_archive(name) and not is_member:
            members = {_shown(member): copy for member, copy in containers.unpack(path, name, self._copies)}
            self.left_out += [f"{name}/{member} (a link)" for member, copy in members.items() if copy is None]
            copies = {member: (member, copy) for member, copy in members.items() if copy}
            for member, copy in self._only_data(name, copies):
                yield from self._opened(f"{name}/{member}", copy, is_member=True)
        else:
            yield _File(name, path, self._options.format)


def _shown(path: Path | str) -> str:
    return os.fsencode(path).decode(errors="backslashreplace")
