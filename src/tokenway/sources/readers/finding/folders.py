"""The files in a folder or a glob, and which of them are not data."""

from __future__ import annotations

import fnmatch
import glob
import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePath
from typing import NoReturn

import orjson

from tokenway.core.errors import DataError
from tokenway.core.files.locations import Location
from tokenway.core.files.urls import Url

# What stands beside data in a repository, or is left there by Spark, macOS, Windows and Excel.
_NOT_DATA = re.compile(
    r"""(?x)
    (?i: (readme|licen[cs]e|changelog) ([-_.][\w.-]*)? \.(md|txt|rst) | (readme|licen[cs]e) (\.\w+)? | changelog )
    | (AUTHORS|CHANGES|CITATION|CODE_OF_CONDUCT|CONTRIBUTING|COPYING|DATASHEET|NOTICE|SECURITY) (\.md|\.txt)?
    | requirements ([-_]\w+)? \.txt | (dataset_infos?|dataset_dict|dataset-metadata|config)\.json | dummy_data\.zip
    | _[^.]* | ~\$.* | (?i: thumbs\.db | desktop\.ini | (md5|sha\d+)sums (\.txt)? )
    """
)
_NOT_RECORDS = re.compile(r"\.(py|sh|ipynb|ya?ml|toml|cff|bib|lock|crc|md5|sha\d+|png|jpe?g|gif|svg)")
_MAGIC, _HIDDEN = re.compile(r"[*?[]"), re.compile(r"(^|/)\.")
_RECORDS = re.compile(r"\.(jsonl|ndjson|parquet|arrow|[ct]sv|xlsx)\b")


def find_paths(path: Path) -> list[Path]:
    """The files of a folder or a glob, in order of name. Hidden ones don't count."""
    if not path.is_dir():
        for folder in glob.glob(f"{path.parent}/", recursive=True):  # noqa: PTH207
            if not os.access(folder, os.R_OK | os.X_OK):  # A glob would pass it by.
                _refuse(Path(folder), "this folder can't be read")
        found = map(Path, glob.glob(str(path), recursive=True))  # noqa: PTH207
        return sorted(file for file in found if _is_file(file))
    return sorted(_walk(path, path.resolve(), set()))


def find_urls(url: Url) -> tuple[Url, dict[str, Url]]:
    """Likewise on a server: the folder that was listed, and the files by their names in it."""
    folder, pattern = url, list[str]()
    if files := url.files(deep=True) if not _MAGIC.search(url.name) else {}:
        names = _without_leftovers(folder, [name for name in files if not _HIDDEN.search(name)])
    else:
        while _MAGIC.search(str(folder)) and folder != folder.parent:
            folder, pattern = folder.parent, [folder.name, *pattern]
        files = folder.files(deep=len(pattern) > 1 or "**" in pattern) if pattern else {}
        names = sorted((name for name in files if _matches(name.split("/"), pattern)), key=_parts)
    return folder, {name: (folder / name).knowing(files.get(name)) for name in names}


def _parts(name: str) -> list[str]:
    return name.split("/")


def _matches(parts: list[str], pattern: list[str]) -> bool:
    """As `glob` does: `**` stands for any folders, and only a pattern's own dot matches a hidden name."""
    if not parts or not pattern:
        return not parts and not pattern
    is_hidden = parts[0].startswith(".") and not pattern[0].startswith(".")
    if pattern[0] == "**":
        return _matches(parts, pattern[1:] or ["*"]) or (not is_hidden and _matches(parts[1:], pattern))
    return not is_hidden and fnmatch.fnmatchcase(parts[0], pattern[0]) and _matches(parts[1:], pattern[1:])


def _without_leftovers(root: Url, names: list[str]) -> list[str]:
    """In order, and of each saved dataset only its own files."""
    for prefix in [name.removesuffix("state.json") for name in names if _parts(name)[-1] == "state.json"]:
        own = _saved_dataset(root / prefix.rstrip("/") if prefix else root)
        names = [*(name for name in names if not name.startswith(prefix)), *(prefix + name for name in own)]
    return sorted(names, key=_parts)


def _walk(folder: Path, root: Path, linked: set[Path]) -> Iterator[Path]:
    """A link is followed once, and only if it leads away from `root`."""
    try:
        names = sorted(os.listdir(folder))  # noqa: PTH208
    except OSError as error:
        _refuse(folder, f"this folder can't be read: {error.strerror}")
    if "state.json" in names:
        yield from (folder / name for name in _saved_dataset(folder))
        return
    for path in (folder / name for name in names if not name.startswith(".")):
        if _is_file(path):
            yield path
        elif path.is_dir() and not path.is_symlink():
            yield from _walk(path, root, linked)
        elif path.is_dir() and (target := path.resolve()) not in linked:
            linked.add(target)
            if not (target.is_relative_to(root) or root.is_relative_to(target)):
                yield from _walk(path, root, linked)


def _is_file(path: Path) -> bool:
    try:
        if path.is_file():
            return True
        path.stat()
    except OSError as error:
        _refuse(path, "this link is broken" if os.path.islink(path) else f"this can't be read: {error.strerror}")  # noqa: PTH114
    return False


def _refuse(path: Path, cause: str) -> NoReturn:
    raise DataError(cause, "Mend or remove it, or pick the other files out with a glob.", str(path)) from None


def _saved_dataset(folder: Location) -> list[str]:
    """A `datasets.Dataset`'s own files. What `map` and `filter` made of it lies beside them."""
    try:
        state = orjson.loads((folder / "state.json").read_bytes())
        return [Path(file["filename"]).name for file in state["_data_files"]]
    except (ValueError, KeyError, TypeError):
        remedy = "Pick the files out with a glob, such as 'data/*.jsonl'."
        raise DataError("this does not list a saved dataset's files", remedy, str(folder / "state.json")) from None


def not_data(names: list[str], *, has_format: bool) -> set[str]:
    """Among a folder's files, named from that folder. Where the caller gave a format, a suffix says nothing."""
    has_records = any(_RECORDS.search(name.lower()) for name in names)

    def is_left_out(name: str) -> bool:
        *folders, file = name.split("/")
        if _NOT_DATA.fullmatch(file) or any(folder.startswith(("__", "_temporary")) for folder in folders):
            return True
        suffix = PurePath(file).suffix.lower()
        return not has_format and bool(_NOT_RECORDS.fullmatch(suffix) or (suffix == ".md" and has_records))

    return set(filter(is_left_out, names))
