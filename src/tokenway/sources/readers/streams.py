"""A file as a stream of UTF-8, whatever its compression and encoding."""

from __future__ import annotations

import contextlib
import importlib
import io
import re
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, BinaryIO, cast

from tokenway.core.errors import DataError
from tokenway.core.files.locations import Location
from tokenway.core.files.urls import Url

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

MAX_RECORD_BYTES = 64 << 20  # A chat of this size takes up to 2.5 GB to prepare.
HEAD_BYTES = 1 << 16
_ZSTD = "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"
# The module that reads each.
COMPRESSIONS = {".gz": "gzip", ".tgz": "gzip", ".bz2": "bz2", ".xz": "lzma", ".zst": _ZSTD, ".zstd": _ZSTD}

ESCAPED_BYTE = re.compile("[\udc80-\udcff]")
_CHARACTERS_AT_ONCE = 1 << 13


def too_large() -> DataError:
    return DataError(f"this record is over the limit of {MAX_RECORD_BYTES >> 20} MiB", "Split it into several.")


def not_utf8(byte: int) -> DataError:
    likely = "utf-16" if byte in (0, 0xFE, 0xFF) else "cp1252"
    remedy = f"Name its encoding, as in --encoding {likely}. If it is not text, pick the other files with a glob."
    return DataError(f"the file is not UTF-8 (byte 0x{byte:02x})", remedy)


def cannot_unpack(error: Exception, name: str) -> DataError:
    return DataError(f"the file can't be unpacked: {error}", "Copy or download it again.", name)


@contextlib.contextmanager
def open_bytes(
    path: Location, name: str, encoding: str, until: int = sys.maxsize
) -> Iterator[tuple[BinaryIO, Callable[[], int]]]:
    """The stream, and a function that says how much of the file it has used. Little past `until` will be read."""
    compression = COMPRESSIONS.get(path.suffix.lower())
    with path.open(until=until) if isinstance(path, Url) else path.open("rb") as file:
        if not compression and encoding == "utf-8":
            yield file, file.tell
            return
        stream = _unpacked(file, compression) if compression else cast(io.BufferedIOBase, file)
        if encoding != "utf-8":
            import pyarrow as pa

            stream = pa.transcoding_input_stream(pa.input_stream(stream, None), encoding, "utf-8")
        yield io.BufferedReader(_Checked(stream, name, encoding), 1 << 16), file.tell


def read_head(path: Location, name: str, encoding: str) -> bytes:
    try:
        with open_bytes(path, name, encoding) as (stream, _):
            return stream.read(HEAD_BYTES)
    except OSError as error:
        raise DataError(f"the file can't be read: {error.strerror}", "Check its permissions.", name) from None


def _unpacked(file: BinaryIO, compression: str) -> io.BufferedIOBase:
    module = importlib.import_module(compression)
    if compression == _ZSTD:  # What `zstd --long=31` wrote needs a larger window than the default.
        return module.open(file, options={module.DecompressionParameter.window_log_max: 31})
    return module.open(file)


def unpacking_errors() -> tuple[type[Exception], ...]:
    import lzma
    import zlib

    return OSError, EOFError, zlib.error, lzma.LZMAError, importlib.import_module(_ZSTD).ZstdError


class _Checked(io.RawIOBase):
    """Turns a failure to unpack or decode into a `DataError`."""

    def __init__(self, stream: io.BufferedIOBase, name: str, encoding: str) -> None:
        self._stream, self._name, self._encoding = stream, name, encoding

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: WriteableBuffer) -> int:
        try:
            return self._stream.readinto(buffer)
        except UnicodeError as error:
            raise DataError(f"the file is not {self._encoding}: {error}", "Correct --encoding.", self._name) from None
        except unpacking_errors() as error:
            raise cannot_unpack(error, self._name) from None


def as_text(stream: BinaryIO) -> io.TextIOWrapper:
    """With no BOM and LF for every line end. A byte that is not UTF-8 matches `ESCAPED_BYTE`."""
    return _Text(stream, "utf-8-sig", "surrogateescape")


class _Text(io.TextIOWrapper):
    def close(self) -> None:
        """Whoever opened the stream closes it."""


def text_lines(stream: BinaryIO, name: str) -> Iterator[str]:
    """Each line with its end."""
    text, done = as_text(stream), 0
    while lines := io.StringIO(text.read(_CHARACTERS_AT_ONCE), newline="\n").readlines():
        if not lines[-1].endswith("\n"):
            lines[-1] += text.readline(MAX_RECORD_BYTES)
        if _fault_in("".join(lines)):  # Checking a short line takes longer than reading it.
            for index, line in enumerate(lines):
                if fault := _fault_in(line):
                    yield from lines[:index]
                    raise fault.at(f"{name}:{done + index + 1}")
        yield from lines
        done += len(lines)


def _fault_in(text: str) -> DataError | None:
    if len(text) >= MAX_RECORD_BYTES:
        return too_large()
    byte = None if text.isascii() else ESCAPED_BYTE.search(text)
    return not_utf8(ord(byte[0]) & 0xFF) if byte else None
