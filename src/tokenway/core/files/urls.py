"""A file or folder behind a URL. Every request to a bucket or a server is made here, through fsspec."""

from __future__ import annotations

import errno
import io
import os
import posixpath
from collections.abc import Callable, Mapping
from pathlib import PurePosixPath
from typing import TYPE_CHECKING, BinaryIO, Literal, NamedTuple, TypeVar
from urllib.parse import unquote

from tokenway.core.errors import DataError, import_extra
from tokenway.core.files.credentials import Address, without_secrets
from tokenway.core.files.retries import ATTEMPTS, failure_of, retried

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer
    from fsspec import AbstractFileSystem

T = TypeVar("T")
StorageOptions = Mapping[str, object]

PATIENCE = 20.0  # Seconds before a request counts as stalled. Each attempt, and each byte to move, adds to it.
_SLOWEST_RATE = 250_000  # Bytes a second.
_FIRST_READ, _LARGEST_READ = 1 << 16, 16 << 20

# The library that reaches each kind of bucket, and the extra that installs it.
_BUCKETS = {
    **dict.fromkeys(("s3", "s3a"), ("s3fs", "s3")),
    **dict.fromkeys(("gs", "gcs"), ("gcsfs", "gcs")),
    **dict.fromkeys(("az", "abfs", "abfss"), ("adlfs", "azure")),
}
_VERSION_KEYS = ("ETag", "generation", "etag", "blob_id", "xet_hash", "mtime", "Last-Modified", "created")

# A forked process must never collect its parent's file systems: closing one waits for a thread that isn't there.
_file_systems: set[AbstractFileSystem] = set()


class UrlError(DataError):
    """A request failed for good."""


class Stat(NamedTuple):
    """`version` changes whenever the file is replaced. It is empty where the server doesn't say."""

    st_size: int
    version: str


class Url:
    """Has those of `Path`'s methods that make sense in a bucket, and is cheap to make and safe to pickle and fork.

    It prints with no credential. Transient errors, stalls and cut bodies are retried. A missing file is a
    `FileNotFoundError`, and any other failure a `UrlError`.
    """

    __slots__ = ("_address", "_options")

    def __init__(self, address: Address, options: StorageOptions) -> None:
        self._address, self._options = address, options

    def __str__(self) -> str:
        return f"{self._address.scheme}://{self._address.path}"

    def __repr__(self) -> str:
        return f"Url({str(self)!r})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Url) and str(self) == str(other)

    def __hash__(self) -> int:
        return hash(str(self))

    def __truediv__(self, name: str) -> Url:
        return self._at(f"{self._address.path}/{name}")

    @property
    def name(self) -> str:
        return posixpath.basename(self._address.path)

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.name).suffix

    @property
    def stem(self) -> str:
        return PurePosixPath(self.name).stem

    @property
    def parent(self) -> Url:
        """A bucket is its own."""
        return self._at(posixpath.dirname(self._address.path) or self._address.path)

    def with_name(self, name: str) -> Url:
        return self.parent / name

    def absolute(self) -> Url:
        return self

    def exists(self) -> bool:
        return self._type() is not None

    def is_file(self) -> bool:
        return self._type() == "file"

    def is_dir(self) -> bool:
        return self._type() == "directory"

    def stat(self) -> Stat:
        return self._stat_of(self._request(_info))

    def files(self, *, deep: bool = False) -> dict[str, Stat]:
        """This folder's files, by their names in it and in order; none if it is not there. `deep` enters folders."""

        def listed(fs: AbstractFileSystem, path: str) -> dict[str, Mapping[str, object]]:
            found = fs.find(path, detail=True).values() if deep else fs.ls(path, detail=True)
            inside = path.strip("/") + "/"
            named = ((info["name"].lstrip("/"), info) for info in found if info["type"] == "file")
            return {name.removeprefix(inside): info for name, info in named if name.startswith(inside)}

        try:
            found = self._request(listed, size=None)
        except FileNotFoundError:
            return {}
        # Some tools mark a folder with an empty object.
        return {name: self._stat_of(found[name]) for name in sorted(found) if name and not name.endswith("/")}

    def read_bytes(self) -> bytes:
        with self.open("rb") as file:
            return file.read()

    def read_range(self, start: int, stop: int) -> bytes:
        """Exactly these bytes, in one request. `stop` must not pass the file's end."""

        def read(fs: AbstractFileSystem, path: str, **limit: float) -> bytes:
            data = fs.cat_file(path, start=start, end=stop, **limit)
            if len(data) > stop - start:
                raise ValueError("the server can't send a part of a file")
            if len(data) < stop - start:
                raise ConnectionError(f"{len(data):,} of {stop - start:,} bytes came, so the file may be cut short")
            return data

        return self._request(read, size=stop - start) if stop > start else b""

    def open(self, mode: Literal["rb"] = "rb", *, size: int | None = None) -> BinaryIO:
        """A stream that can seek. Giving the file's `size` saves a request."""
        return io.BufferedReader(_Stream(self, self.stat().st_size if size is None else size), _FIRST_READ)

    def write_bytes(self, data: bytes) -> None:
        """The file appears whole, or not at all."""
        self._request(lambda fs, path, **limit: fs.pipe_file(path, data, **limit), size=len(data))

    def unlink(self, missing_ok: bool = True) -> None:
        try:
            self._request(lambda fs, path, **limit: fs.rm_file(path, **limit))
        except FileNotFoundError:
            if not missing_ok:
                raise

    def _at(self, path: str) -> Url:
        return Url(self._address._replace(path=path), self._options)

    def _type(self) -> object:
        try:
            return self._request(_info)["type"]
        except FileNotFoundError:
            return None

    def _stat_of(self, info: Mapping[str, object]) -> Stat:
        if not isinstance(size := info.get("size"), int):
            raise UrlError("the server does not give this file's size", "Download it first.", str(self))
        return Stat(size, next((str(info[key]) for key in _VERSION_KEYS if info.get(key)), ""))

    def _request(self, call: Callable[..., T], size: int | None = 0) -> T:
        """`call` takes the file system and the path in it. It may also get a `timeout`, unless `size` is None."""

        def attempt(number: int) -> T:
            fs, path = self._connect()
            if size is not None and fs.async_impl:
                return call(fs, path, timeout=number * (PATIENCE + size / _SLOWEST_RATE))
            return call(fs, path)

        try:
            return retried(attempt)
        except DataError:
            raise
        except Exception as error:
            failure = self._explained(error)
        raise failure  # Out here it has no context, whose message and traceback might show a credential.

    def _connect(self) -> tuple[AbstractFileSystem, str]:
        import fsspec

        scheme, user, path, query = self._address
        options = dict(self._options)
        if scheme in _BUCKETS:
            library, extra = _BUCKETS[scheme]
            import_extra(library, extra, f"A URL that starts with {scheme}://")
            options.setdefault("use_listings_cache", False)  # Other jobs write there too.
            if user and extra == "s3":
                key, _, secret = user.removesuffix("@").partition(":")
                user, options = "", {"key": unquote(key), "secret": unquote(secret)} | options
        fs, path = fsspec.url_to_fs(f"{scheme}://{user}{path}{query}", **options)
        _file_systems.add(fs)
        return fs, path

    def _explained(self, error: Exception) -> Exception:
        said = without_secrets(str(error.__cause__ or error) or type(error).__name__, self._address, self._options)
        match failure_of(error):
            case "missing":
                return FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(self))
            case "denied":
                cause, remedy = f"access is denied ({said})", "Check your credentials, or give storage_options."
            case "transient":
                cause, remedy = f"the request failed {ATTEMPTS} times ({said})", "Check the connection, and try again."
            case _:
                cause, remedy = f"the request was refused ({said})", "Check the URL and storage_options."
        return UrlError(cause, remedy, str(self))


def _info(fs: AbstractFileSystem, path: str, **limit: float) -> Mapping[str, object]:
    return fs.info(path, **limit)


class _Stream(io.RawIOBase):
    """Asks for little after a seek, and for more and more while it is read in order."""

    def __init__(self, url: Url, size: int) -> None:
        self._url, self._size = url, size
        self._position = self._start = 0
        self._held = memoryview(b"")  # The file from `_start` on.

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self._position, self._size)[whence]
        if position < 0:
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
        self._position = position
        return position

    def readall(self) -> bytes:
        starts = range(self._position, self._size, _LARGEST_READ)
        self._position = max(self._position, self._size)
        return b"".join(self._url.read_range(start, min(start + _LARGEST_READ, self._size)) for start in starts)

    def readinto(self, buffer: WriteableBuffer) -> int:
        target = memoryview(buffer).cast("B")
        offset = self._position - self._start
        if not 0 <= offset < len(self._held):
            ahead = 4 * len(self._held) if offset == len(self._held) else 0
            stop = self._position + min(max(len(target), ahead), _LARGEST_READ)
            self._held = memoryview(self._url.read_range(self._position, min(stop, self._size)))
            self._start, offset = self._position, 0
        part = self._held[offset : offset + len(target)]
        target[: len(part)] = part
        self._position += len(part)
        return len(part)
