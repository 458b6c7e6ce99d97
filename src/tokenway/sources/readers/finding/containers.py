"""Archives, workbooks and pipes, copied to temporary files. So they are cut and checked like any other file."""

from __future__ import annotations

import csv
import io
import re
import shutil
from collections.abc import Iterator
from pathlib import Path, PurePath
from typing import IO

from tokenway.core.errors import DataError
from tokenway.sources.readers.streams import COMPRESSIONS, cannot_unpack, open_bytes, unpacking_errors

_ARCHIVE = re.compile(r".*\.(zip|tgz|tar(\.(gz|bz2|xz|zstd?))?)", re.IGNORECASE | re.DOTALL)
_SUFFIX_BY_START = {b"\x1f\x8b": ".gz", b"\x28\xb5\x2f\xfd": ".zst", b"\xfd7zXZ": ".xz", b"BZh91AY": ".bz2"}

Member = tuple[str, Path | None]  # Its name, and its copy. A link has none.


def is_archive(name: str) -> bool:
    return bool(_ARCHIVE.fullmatch(name))


def is_workbook(name: str) -> bool:
    return name.lower().endswith(".xlsx")


def unpack(path: Path, name: str, copies: Iterator[Path]) -> list[Member]:
    """In order of name. Each copy takes the next of `copies`, so no member's name decides where it is written."""
    import tarfile
    import zipfile

    members = _zip_members(path) if name.lower().endswith(".zip") else _tar_members(path, name)
    found: dict[PurePath, Path | None] = {}  # Of two with one name, the later is the newer.
    # zipfile has RuntimeError for a password, and for a method that it lacks.
    errors: tuple[type[Exception], ...] = (zipfile.BadZipFile, tarfile.TarError, RuntimeError, UnicodeError)
    try:
        for member, stream in members:
            suffix = PurePath(member).suffix.lower()
            is_kept = suffix in COMPRESSIONS or suffix == ".xlsx"
            copy = None if stream is None else _copy(stream, next(copies).with_suffix(suffix if is_kept else ""))
            found[PurePath(member.replace("\\", "/").lstrip("/"))] = copy
    except errors + unpacking_errors() as error:
        if isinstance(error, OSError) and error.errno:
            raise
        raise cannot_unpack(error, name) from None
    return [(str(member), found[member]) for member in sorted(found) if not _is_hidden(member)]


def _is_hidden(member: PurePath) -> bool:
    return any(part.startswith(".") and part != ".." for part in member.parts)


def _zip_members(path: Path) -> Iterator[tuple[str, IO[bytes] | None]]:
    import stat
    import zipfile

    with zipfile.ZipFile(path) as archive:
        for member in archive.infolist():
            if stat.S_ISLNK(member.external_attr >> 16):
                yield member.filename, None
            elif not member.is_dir():
                with archive.open(member) as stream:
                    yield member.filename, stream


def _tar_members(path: Path, name: str) -> Iterator[tuple[str, IO[bytes] | None]]:
    import tarfile

    # With no buffer of its own, the archive leaves the stream just after its first block of zeros.
    with open_bytes(path, name, "utf-8") as (stream, _):
        with tarfile.open(fileobj=stream, mode="r|", bufsize=tarfile.BLOCKSIZE) as archive:
            for member in archive:
                if not member.isdir():
                    yield member.name, archive.extractfile(member) if member.isfile() else None
        # tarfile takes a cut or a damaged header for the end.
        if {bool(part.strip(b"\0")) for part in iter(lambda: stream.read(1 << 16), b"")} != {False}:
            raise tarfile.ReadError("it is cut short or damaged")


def sheets(path: Path, name: str, copies: Iterator[Path]) -> list[tuple[str, Path]]:
    """Each sheet that is not empty, as CSV with a line for each of its rows."""
    from python_calamine import CalamineError, CalamineWorkbook

    found = []
    try:
        with CalamineWorkbook.from_path(path) as book:
            for sheet in book.sheet_names:
                if rows := book.get_sheet_by_name(sheet, load_merged_cells=False).to_python(skip_empty_area=False):
                    with (copy := next(copies)).open("w", encoding="utf-8", newline="") as file:
                        csv.writer(file, quoting=csv.QUOTE_ALL).writerows(map(_cell_text, row) for row in rows)
                    found.append((sheet, copy))
    except CalamineError as error:
        raise DataError(f"this is not a sound workbook: {error}", "Save it again, with no password.", name) from None
    return found


def _cell_text(value: object) -> str:
    """A sheet holds every number as a float."""
    if isinstance(value, float) and value.is_integer() and abs(value) < 1e15:
        return str(int(value))
    return str(value).upper() if isinstance(value, bool) else str(value)


def copy_pipe(stream: IO[bytes] | io.BufferedIOBase, copy: Path) -> Path:
    """The copy's suffix shows its compression."""
    with _copy(stream, copy).open("rb") as file:
        start = file.read(8)
    suffix = next((suffix for magic, suffix in _SUFFIX_BY_START.items() if start.startswith(magic)), "")
    return copy.rename(copy.with_suffix(suffix))


def _copy(stream: IO[bytes] | io.BufferedIOBase, copy: Path) -> Path:
    with copy.open("wb") as file:
        shutil.copyfileobj(stream, file)
    return copy
