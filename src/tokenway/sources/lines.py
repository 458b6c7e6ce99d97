"""Reading the lines that start in a range of a file's bytes."""

from __future__ import annotations

import codecs
from collections.abc import Iterator
from pathlib import Path

from tokenway.core.errors import RowError
from tokenway.sources.inputs import MAX_RECORD_BYTES, not_utf8, too_large

_BLOCK_BYTES = 1 << 20


def read_blocks(path: str, start: int, end: int) -> Iterator[bytes]:
    """Blocks of whole lines, each line ending in LF. A `RowError` counts lines from the block's start."""
    with Path(path).open("rb") as file:
        if start:
            file.seek(start - 1)
            # The line that holds the byte before `start` belongs to an earlier range.
            if not file.readline(end - start + 1).endswith(b"\n"):
                return
        elif file.read(3) != codecs.BOM_UTF8:
            file.seek(0)
        while block := file.read(max(min(_BLOCK_BYTES, end - file.tell()), 0)):
            if not block.endswith(b"\n"):
                rest = file.readline(MAX_RECORD_BYTES)
                if len(rest) == MAX_RECORD_BYTES:
                    raise RowError(block.count(b"\n"), too_large())
                block += rest
            if b"\r" in block:
                block = block.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
            yield block if block.endswith(b"\n") else block + b"\n"


def decode(block: bytes) -> str:
    try:
        return block.decode()
    except UnicodeDecodeError as error:
        raise RowError(block.count(b"\n", 0, error.start), not_utf8(block[error.start])) from None


def count_lines(path: str, end: int) -> int:
    """The lines that start before byte `end`."""
    return sum(block.count(b"\n") for block in read_blocks(path, 0, end)) if end else 0
