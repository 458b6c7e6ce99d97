"""The one way to reach a file: `locate` gives a `Path` or a `Url`, and the two have their main methods in common."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import TypeAlias, TypeVar
from urllib.parse import unquote

from tokenway.core.errors import DataError, check_path
from tokenway.core.files.credentials import Address
from tokenway.core.files.urls import Stat, StorageOptions, Url, service_of

T = TypeVar("T")
Location: TypeAlias = Path | Url
PathOrUrl: TypeAlias = str | os.PathLike[str] | Url  # What a caller may give.

_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+)://?")  # A `Path` keeps only one of the two slashes.
_SERVICES = {"s3", "gs", "az", "hf", "https"}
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
    by_service = _by_service(options or {})
    return Url(address, dict(by_service.get(service_of(scheme), {}) if by_service else options or {}))


def _by_service(options: StorageOptions) -> dict[str, StorageOptions]:
    """Of options such as `{"s3": {...}, "hf": {...}}`. Empty if they are one library's own."""
    groups = {service_of(name): group for name, group in options.items() if isinstance(group, Mapping)}
    return groups if len(groups) == len(options) and groups.keys() & _SERVICES else {}


class Locator:
    """`locate`, for all the places of one job. It sees that one service's credentials are never sent to another."""

    def __init__(self, options: StorageOptions | None = None) -> None:
        self._options = options
        self._services: set[str] = set()

    def __call__(self, name: str, value: object, remedy: str = "Give a path.") -> Location:
        found = locate(name, value, self._options, remedy)
        if isinstance(found, Url) and found is not value and self._options and not _by_service(self._options):
            self._services.add(found.service)
            if len(self._services) > 1:
                one, other, *_ = sorted(self._services)
                remedy = f'Give each its own, as in {{"{one}": {{...}}, "{other}": {{...}}}}.'
                raise DataError(f"storage_options could be for {one}:// or for {other}://", remedy)
        return found

    def if_url(self, name: str, value: T) -> T | Location:
        """For an option that may also be something other than a place, such as a model's name."""
        return self(name, value) if isinstance(value, str | os.PathLike) and is_url(value) else value


def printable(given: object) -> str:
    """A path as the caller wrote it, or a URL without its credentials."""
    return str(Locator().if_url("this", given))


def is_url(given: str | os.PathLike[str]) -> bool:
    return bool(_SCHEME.match(os.fspath(given)) or _CHAIN.match(os.fspath(given)))


def stat_of(file: Location) -> Stat:
    """Its size and its version."""
    if isinstance(file, Url):
        return file.stat()
    status = file.stat()
    return Stat(status.st_size, f"{status.st_ino}-{status.st_mtime_ns}")
