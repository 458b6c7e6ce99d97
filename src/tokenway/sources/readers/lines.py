"""Files with a record on each line, read in blocks."""

from __future__ import annotations

import codecs
import io
import itertools
import json
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import BinaryIO, NamedTuple, cast

import numpy as np
import orjson

from tokenway.core.errors import DataError, RowError
from tokenway.core.files.locations import Location
from tokenway.core.ragged import Array
from tokenway.sources.options import ReadOptions
from tokenway.sources.readers.streams import MAX_RECORD_BYTES, not_utf8, too_large
from tokenway.sources.records import Bad

BLOCK_BYTES = 1 << 20
FASTTEXT_LABEL = re.compile(r"(?<!\S)__label__(\S+)\s*")
_DIGITS_TO_ZERO = bytes.maketrans(b"123456789", b"0" * 9)
_LONG_NUMBER = b"0" * 19


class Lines(NamedTuple):
    """The values of a block's lines that are not blank, their indices, and the number of all its lines."""

    values: Sequence[object]
    indices: Array
    total: int


def read_blocks(stream: BinaryIO, start: int = 0, end: int = sys.maxsize, size: int = BLOCK_BYTES) -> Iterator[bytes]:
    """The lines that start in a range of bytes, each ending in LF. A `RowError` counts lines from the block's start."""
    position = start
    if start:
        stream.seek(start - 1)
        # The line that holds the byte before `start` belongs to an earlier range.
        skipped = stream.readline(end - start + 1)
        position += len(skipped) - 1
        if not skipped.endswith(b"\n"):
            return
    while block := stream.read(max(min(size, end - position), 0)):
        if not block.endswith(b"\n"):
            rest = stream.readline(MAX_RECORD_BYTES)
            if len(rest) == MAX_RECORD_BYTES:
                raise RowError(block.count(b"\n"), too_large())
            block += rest
        is_first = position == 0
        position += len(block)
        if is_first:
            block = block.removeprefix(codecs.BOM_UTF8)
        if b"\r" in block:
            block = block.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
        yield block if block.endswith(b"\n") else block + b"\n"


def count_lines(path: Location, end: int) -> int:
    """The lines that start before byte `end`."""
    with path.open("rb") as file:
        return sum(block.count(b"\n") for block in read_blocks(file, 0, end))


def parse_text_lines(block: bytes) -> Lines:
    try:
        lines = block.decode().split("\n")[:-1]
    except UnicodeDecodeError:
        return _parsed(block, _decode)
    return _filled(lines, map(str.strip, lines))


def parse_fasttext_lines(block: bytes, options: ReadOptions) -> Lines:
    found = parse_text_lines(block)
    return found._replace(values=[_labelled(line, options) if type(line) is str else line for line in found.values])


def _labelled(line: str, options: ReadOptions) -> object:
    """fastText takes any word that has the prefix for a label."""
    labels, text = FASTTEXT_LABEL.findall(line), FASTTEXT_LABEL.sub("", line).strip()
    if len(labels) == 1:
        return {"text": text, "label": labels[0]}
    if options.task:  # It says whether a list will do.
        return {"text": text, "labels": labels}
    return Bad(DataError(f"this line has {len(labels)} labels", "Give it one, or use --task multi_label."), line)


def parse_json_lines(block: bytes, options: ReadOptions) -> Lines:
    try:  # Nearly every block has only sound lines, and `BytesIO` finds their ends sooner than `split` does.
        values = list(map(orjson.loads, io.BytesIO(block)))
        found = Lines(values, np.arange(len(values)), len(values))
    except orjson.JSONDecodeError:
        found = _parsed(block, _parse_json)
    # orjson rounds a whole number of over 64 bits, which matters in a kept field and in a tool call.
    may_matter = not _are_all_strings(found.values) and (options.keep or b'"arguments"' in block)
    return _parsed(block, _parse_exactly) if may_matter and _has_long_number(block) else found


def _are_all_strings(records: Sequence[object]) -> bool:
    """Whether every field is one. That is known sooner than whether a block holds some word."""
    if set(map(type, records)) != {dict}:
        return False
    fields = itertools.chain.from_iterable(map(dict.values, cast(list[dict[str, object]], records)))
    return {str}.issuperset(map(type, fields))


def _parsed(block: bytes, parse: Callable[[bytes], object]) -> Lines:
    lines = block.split(b"\n")[:-1]
    found = _filled(lines, map(bytes.strip, lines))
    return found._replace(values=list(map(parse, cast(list[bytes], found.values))))


def _filled(lines: Sequence[object], stripped: Iterable[object]) -> Lines:
    is_filled = bytes(map(bool, stripped))
    return Lines(list(itertools.compress(lines, is_filled)), np.flatnonzero(np.frombuffer(is_filled, bool)), len(lines))


def _has_long_number(text: bytes) -> bool:
    return _LONG_NUMBER in text.translate(_DIGITS_TO_ZERO)  # Ten times as quick as a regular expression.


def _parse_json(line: bytes) -> object:
    try:
        return orjson.loads(line)
    except orjson.JSONDecodeError as error:
        cause = f"this line is not valid JSON ({error.msg}, at character {error.pos + 1})"
    text = _decode(line)
    if isinstance(text, Bad):
        return text
    try:
        # Joined files keep their BOMs, and Python writes NaN, which orjson refuses.
        return json.loads(text.removeprefix("\ufeff"))
    except (ValueError, RecursionError):
        return Bad(DataError(cause, "Correct or remove it: each line must be one JSON object."), text)


def _parse_exactly(line: bytes) -> object:
    parsed = _parse_json(line)
    if isinstance(parsed, Bad) or not _has_long_number(line):
        return parsed
    try:
        return json.loads(line.decode("utf-8-sig"))
    except RecursionError:
        return Bad(DataError("this line is nested too deeply", "Correct or remove it."), line.decode())


def _decode(line: bytes) -> str | Bad:
    try:
        return line.decode()
    except UnicodeDecodeError as error:
        return Bad(not_utf8(line[error.start]), line.decode(errors="backslashreplace"))
