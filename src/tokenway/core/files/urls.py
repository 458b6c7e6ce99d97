"""A file or folder behind a URL. Every request to a bucket or a server is made here, through fsspec."""

from __future__ import annotations

import errno
import importlib
import io
import os
import posixpath
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, BinaryIO, Literal, NamedTuple, TypeVar
from urllib.parse import unquote

from tokenway.core.errors import DataError, import_extra
from tokenway.core.files.credentials import Address, without_secrets
from tokenway.core.files.retries import ATTEMPTS, failure_of, retried

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer
    from fsspec import AbstractFileSystem

T = TypeVar("T")
Item = TypeVar("Item")
StorageOptions = Mapping[str, object]

PATIENCE = 20.0  # Seconds before a request counts as stalled. Each attempt, and each byte to move, adds to it.
_SLOWEST_RATE = 250_000  # Bytes a second.
_FIRST_READ, _LARGEST_READ = 1 << 16, 16 << 20
_REQUESTS_AT_ONCE = 10
_CONNECTIONS = 64  # botocore's own 10 would hold back a store that reads ahead.

# The library that reaches each kind of bucket, and the extra that installs it.
_BUCKETS = {"s3": ("s3fs", "s3"), "gs": ("gcsfs", "gcs"), "az": ("adlfs", "azure")}
_ALIASES = {"s3a": "s3", "gcs": "gs", "abfs": "az", "abfss": "az", "http": "https"}
_VERSION_KEYS = ("ETag", "generation", "etag", "blob_id", "xet_hash", "mtime", "Last-Modified", "created")

# A forked process must never collect its parent's file systems: closing one waits for a thread that isn't there.
_file_systems: set[AbstractFileSystem] = set()


class UrlError(DataError):
    """A request failed for good."""


class ConflictError(UrlError):
    """A file is not the one that was to be replaced."""


class Stat(NamedTuple):
    """`version` changes whenever the file is replaced. It is empty where the server doesn't say."""

    st_size: int
    version: str


class Url:
    """Has those of `Path`'s methods that make sense in a bucket, and is cheap to make and safe to pickle and fork.

    It prints with no credential. Transient errors, stalls and cut bodies are retried. A missing file is a
    `FileNotFoundError`, and any other failure a `UrlError`.
    """

    __slots__ = ("_address", "_known", "_options")

    def __init__(self, address: Address, options: StorageOptions, known: Stat | None = None) -> None:
        self._address, self._options, self._known = address, options, known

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
    def service(self) -> str:
        """The scheme, in its usual spelling."""
        return service_of(self._address.scheme)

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

    def with_suffix(self, suffix: str) -> Url:
        return self.with_name(self.stem + suffix)

    def absolute(self) -> Url:
        return self

    def knowing(self, stat: Stat | None) -> Url:
        """The same file, whose `stat` is this one and costs no request. With None it asks the server again."""
        return Url(self._address, self._options, stat)

    def exists(self) -> bool:
        return self._type() is not None

    def is_file(self) -> bool:
        return self._type() == "file"

    def is_dir(self) -> bool:
        return self._type() == "directory"

    def stat(self) -> Stat:
        return self._known or self._stat_of(self._request(_info))

    def files(self, *, deep: bool = False) -> dict[str, Stat]:
        """This folder's files, by their names in it and in order; none if it is not there. `deep` enters folders."""
        found = self._listing(deep)
        return {name: self._stat_of(found[name]) for name in sorted(found) if found[name]["type"] == "file"}

    def names(self) -> list[str]:
        """Of this folder's files and folders."""
        return list(self._listing(deep=False))

    def read_bytes(self) -> bytes:
        with self.open("rb") as file:
            return file.read()

    def read_range(self, start: int, stop: int) -> bytes:
        """Exactly these bytes, in one request. `stop` must not pass the file's end."""

        def read(fs: AbstractFileSystem, path: str, **limit: float) -> bytes:
            exactly = {} if fs.async_impl else {"cache_type": "none"}  # The others would read ahead.
            data = fs.cat_file(path, start=start, end=stop, **limit, **exactly)
            if len(data) > stop - start:
                raise ValueError("the server can't send a part of a file")
            if len(data) < stop - start:
                raise ConnectionError(f"{len(data):,} of {stop - start:,} bytes came, so the file may be cut short")
            return data

        return self._request(read, size=stop - start) if stop > start else b""

    def open(self, mode: Literal["rb"] = "rb", *, until: int = 2**63) -> BinaryIO:
        """A stream that can seek. It reads little ahead past `until`."""
        return io.BufferedReader(_Stream(self, self.stat().st_size, until), _FIRST_READ)

    def download(self, path: Path, start: int = 0, stop: int | None = None) -> Path:
        """Gives `path` this file's size, and its bytes from `start` to `stop`. Other bytes stay as they are."""
        size = self.stat().st_size
        end = size if stop is None else min(stop, size)
        path.touch()
        with path.open("r+b") as file:
            file.truncate(size)

            def fetch(first: int) -> None:
                data = memoryview(self.read_range(first, min(first + _LARGEST_READ, end)))
                while data:
                    written = os.pwrite(file.fileno(), data, first)
                    data, first = data[written:], first + written

            at_once(fetch, range(start, end, _LARGEST_READ))
        return path

    def upload(self, path: Path) -> None:
        """Like `write_bytes`, for a local file of any size."""
        self._write(lambda fs, to, **limit: fs.put_file(str(path), to, **limit), path.stat().st_size)

    def write_bytes(self, data: bytes) -> None:
        """The file appears whole, or not at all."""
        self._write(lambda fs, path, **limit: fs.pipe_file(path, data, **limit), len(data))

    def replace_version(self, version: str | None, data: bytes) -> None:
        """Write only if the file has that version, or with None if it is missing; otherwise raise `ConflictError`.

        The server of a bucket checks and writes in one step. Others may ignore the condition.
        """

        def write(fs: AbstractFileSystem, path: str, **limit: float) -> None:
            fs.pipe_file(path, data, **_condition(self.service, version, len(data)), **limit)

        try:
            self._write(write, len(data))
        except ConflictError:
            if self.read_bytes() != data:  # An earlier attempt may have got through, and lost only its answer.
                raise

    def unlink(self, missing_ok: bool = True) -> None:
        try:
            self._request(lambda fs, path, **limit: fs.rm_file(path, **limit))
        except FileNotFoundError:
            if not missing_ok:
                raise

    def _at(self, path: str) -> Url:
        return Url(self._address._replace(path=path), self._options)

    def _listing(self, deep: bool) -> dict[str, Mapping[str, object]]:
        def listed(fs: AbstractFileSystem, path: str) -> dict[str, Mapping[str, object]]:
            fs.invalidate_cache(path)
            inside, found = path.strip("/") + "/", {}
            entries = fs.find(path, detail=True) if deep else fs.ls(path, detail=True)
            if deep:  # For a file, adlfs gives a list of its name.
                entries = entries.values() if isinstance(entries, dict) else ()
            for info in entries:
                is_marker = info["type"] == "file" and info["name"].endswith("/")  # Some tools mark a folder so.
                if (name := info["name"].strip("/")).startswith(inside) and not is_marker:
                    found[name.removeprefix(inside)] = info
            return found

        try:
            return self._request(listed, size=None) if self.service != "https" else {}  # A web server lists nothing.
        except FileNotFoundError:
            return {}

    def _write(self, call: Callable[..., object], size: int) -> None:
        if self.service == "https":
            raise UrlError("nothing can be written to a web server", "Give a bucket's URL, or a path.", str(self))
        try:
            self._request(call, size)
        except FileNotFoundError:
            raise UrlError("there is no such bucket", "Create it, or correct the URL.", str(self)) from None

    def _type(self) -> object:
        try:
            return self._request(_info)["type"]
        except FileNotFoundError:
            return None

    def _stat_of(self, info: Mapping[str, object]) -> Stat:
        if info["type"] == "directory":
            return Stat(0, "")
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
        if self.service in _BUCKETS:
            library, extra = _BUCKETS[self.service]
            import_extra(library, extra, f"A URL that starts with {scheme}://")
            options.setdefault("use_listings_cache", False)  # Other jobs write there too.
        if self.service == "s3" and isinstance(config := options.get("config_kwargs") or {}, Mapping):
            options["config_kwargs"] = {"max_pool_connections": _CONNECTIONS, **config}
        if user and self.service == "s3":
            key, _, secret = user.removesuffix("@").partition(":")
            user, options = "", {"key": unquote(key), "secret": unquote(secret)} | options
        if query and self.service == "az":
            query, options = "", {"sas_token": query} | options
        if (user or query) and self.service in (*_BUCKETS, "hf"):  # It would become part of a file's name.
            cause = f"a URL that starts with {scheme}:// can't hold this login or query"
            raise UrlError(cause, "Leave it out, and give any credential in storage_options.", str(self))
        fs, path = fsspec.url_to_fs(f"{scheme}://{user}{path}{query}", **options)
        _file_systems.add(fs)
        return fs, path

    def _explained(self, error: Exception) -> Exception:
        said = without_secrets(str(error.__cause__ or error) or type(error).__name__, self._address, self._options)
        match failure_of(error):
            case "missing":
                return FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(self))
            case "conflict":
                return ConflictError("another job has just written this file", "Try again.", str(self))
            case "denied":
                cause, remedy = f"access is denied ({said})", "Check your credentials, or give storage_options."
            case "transient":
                cause, remedy = f"the request failed {ATTEMPTS} times ({said})", "Check the connection, and try again."
            case _:
                cause, remedy = f"the request was refused ({said})", "Check the URL and storage_options."
        return UrlError(cause, remedy, str(self))


def stats_of(urls: Sequence[Url]) -> list[Stat | None]:
    """Each file's as it is now, or None. A folder that has many of them is listed once, which is quicker."""
    counts = Counter(url.parent for url in urls)
    listings = {folder: folder.files() for folder, count in counts.items() if count > _REQUESTS_AT_ONCE}

    def stat(url: Url) -> Stat | None:
        try:
            return listings.get(url.parent, {}).get(url.name) or url.knowing(None).stat()
        except FileNotFoundError:
            return None

    return at_once(stat, urls)


def service_of(scheme: str) -> str:
    return _ALIASES.get(scheme, scheme)


def at_once(work: Callable[[Item], T], items: Iterable[Item]) -> list[T]:
    """The results in order, for work that mostly waits for a server. After an error no more is begun."""
    listed = list(items)
    if len(listed) < 2:
        return list(map(work, listed))
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
        return list(pool.map(work, listed))


def _condition(service: str, version: str | None, size: int) -> dict[str, object]:
    """The keywords with which each library writes only over that version."""
    if version is None:
        return {"mode": "create"}
    if service == "s3":  # s3fs passes the condition on only if the file is sent in one piece.
        return {"IfMatch": version, "chunksize": size}
    if service == "gs":
        return {"if_generation_match": int(version)}
    if service == "az":
        return {"etag": version, "match_condition": importlib.import_module("azure.core").MatchConditions.IfNotModified}
    return {}


def _info(fs: AbstractFileSystem, path: str, **limit: float) -> Mapping[str, object]:
    fs.invalidate_cache(path)
    return fs.info(path, **limit)


class _Stream(io.RawIOBase):
    """Asks for little after a seek, and for more and more while it is read in order."""

    def __init__(self, url: Url, size: int, until: int) -> None:
        self._url, self._size, self._until = url, size, until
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
            ahead = min(ahead, abs(self._until - self._position) + _FIRST_READ)
            stop = self._position + min(max(len(target), ahead), _LARGEST_READ)
            self._held = memoryview(self._url.read_range(self._position, min(stop, self._size)))
            self._start, offset = self._position, 0
        part = self._held[offset : offset + len(target)]
        target[: len(part)] = part
        self._position += len(part)
        return len(part)
