"""The one way to reach a file: `locate` gives a `Path` or a `Url`, and the two have their main methods in common."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import TypeAlias
from urllib.parse import unquote

from tokenway.core.errors import DataError, check_path
from tokenway.core.files.credentials import Address
from tokenway.core.files.urls import Stat, StorageOptions, Url

Location: TypeAlias = Path | Url
PathOrUrl: TypeAlias = str | os.PathLike[str] | Url  # What a caller may give.

_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+)://?")  # A `Path` keeps only one of the two slashes.
_CHAIN = re.compile(r"\w+::.*://|\w+://.*::\w+://")


def locate(name: str, value: object, options: StorageOptions | None = None, remedy: str = "Give a path.") -> Location:
    """The option `name` as a place. It makes no request. `options` are fsspec's, and a local path ignores them."""
    if isinstance(value, Url):
        return value
    text = os.fspath(value) if isinstance(value, str | os.PathLike) else ""
    if _CHAIN.match(text):
        raise DataError(f"{name} is a chain of URLs", "Give one URL. Archives are unpacked without being asked.")
    if not (start := _SCHEME.match(text)):
        return check_path(name, value, remedy)
    scheme, rest = start[1].lower(), text[start.end() :]
    if scheme == "file":
        return Path("/", unquote(rest.removeprefix("localhost/")))
    address = Address.parse(f"{scheme}://{rest}")
    if not address.path:
        raise DataError(f"{name} is a URL with no bucket or host", f"Give one such as {scheme}://bucket/folder.")
    if not isinstance(options, Mapping | None):
        raise DataError("storage_options is not a dict", "Give a dict.")  # Its value is not shown: it may be secret.
    return Url(address, dict(options or {}))


def stat_of(file: Location) -> Stat:
    """Its size and its version."""
    if isinstance(file, Url):
        return file.stat()
    status = file.stat()
    return Stat(status.st_size, f"{status.st_ino}-{status.st_mtime_ns}")


def read_range(file: Location, start: int, stop: int) -> bytes:
    """`stop` must not pass the file's end."""
    if isinstance(file, Url):
        return file.read_range(start, stop)
    with file.open("rb") as stream:
        stream.seek(start)
        return stream.read(stop - start)
