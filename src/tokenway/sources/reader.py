"""Reading a segment as batches of canonical records: a text is a `str`, and a chat is `(messages, tools)`."""

from __future__ import annotations

import itertools
import json
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import orjson

from tokenway.core.errors import DataError, RowError, brief
from tokenway.core.ragged import Array
from tokenway.sources import lines, parquet
from tokenway.sources.plan import Segment
from tokenway.sources.shapes import FieldNames, Kind, Recogniser

_CARRIED_BATCH_ROWS = 2048


class Records(NamedTuple):
    """`numbers` holds each record's line, counted from 1 at the start of the segment."""

    kind: Kind
    values: list[Any]
    numbers: Array


class SegmentReader:
    """Attributes:
    lines_read: the lines (or rows) passed so far, with the blank ones.
    blank_lines: those of them that held nothing but white space.
    """

    def __init__(self, segment: Segment, names: FieldNames) -> None:
        self._segment, self._names = segment, names
        self._recogniser = Recogniser(names)
        self.lines_read = self.blank_lines = 0

    def __iter__(self) -> Iterator[Records]:
        segment = self._segment
        if segment.carried is not None and segment.numbers is not None:
            records = segment.carried.split(b"\n")
            for start in range(0, len(records), _CARRIED_BATCH_ROWS):
                batch = slice(start, start + _CARRIED_BATCH_ROWS)
                yield from self._shaped(list(map(orjson.loads, records[batch])), segment.numbers[batch])
        elif segment.source.format == "parquet":
            for rows in parquet.read_rows(segment.source, segment.start, segment.end, self._names):
                yield from self._shaped(rows, self.lines_read + 1 + np.arange(len(rows)))
                self.lines_read += len(rows)
        else:
            try:
                for block in lines.read_blocks(segment.source.name, segment.start, segment.end):
                    yield from self._from_lines(block)
            except RowError as error:
                raise self.placed(error.error, self.lines_read + 1 + error.index) from None

    def placed(self, error: DataError, number: int) -> DataError:
        """`error` at the segment's line `number`. A range of bytes learns its first line only here, when it must."""
        segment = self._segment
        base = lines.count_lines(segment.source.name, segment.start) if segment.is_bytes else segment.start
        return error.at(segment.source.place(base + number))

    def _from_lines(self, block: bytes) -> Iterator[Records]:
        is_text = self._segment.source.format == "text"
        found: list[Any] = lines.decode(block).split("\n") if is_text else block.split(b"\n")
        found.pop()
        filled = bytes(map(bool, map(str.strip if is_text else bytes.strip, found)))
        values = list(itertools.compress(found, filled))
        indices = np.flatnonzero(np.frombuffer(filled, bool))
        numbers = self.lines_read + 1 + indices
        if not is_text:
            yield from self._shaped(list(map(_parse, values, indices.tolist())), numbers)
        elif values:
            yield Records("text", values, numbers)
        self.lines_read += len(found)
        self.blank_lines += len(found) - len(values)

    def _shaped(self, records: list[Any], numbers: Array) -> Iterator[Records]:
        """One batch for each run of records of the same kind."""
        kinds: list[Kind] = []
        values: list[Any] = []
        try:
            for record in records:
                kind, fields = self._recogniser.shape_of(record)
                value = record[fields[0]]
                if kind == "chat":
                    value = (value, record[fields[1]] if len(fields) > 1 else None)
                elif type(value) is not str:
                    raise DataError(f"{fields[0]!r} is {brief(value)}", "Give a string, or remove the record.")
                kinds.append(kind)
                values.append(value)
        except DataError as error:
            raise self.placed(error, int(numbers[len(values)])) from None
        start = 0
        for kind, run in itertools.groupby(kinds):
            end = start + len(list(run))
            yield Records(kind, values[start:end], numbers[start:end])
            start = end


def _parse(line: bytes, index: int) -> Any:
    try:
        return orjson.loads(line)
    except orjson.JSONDecodeError as error:
        cause = f"this line is not valid JSON ({error.msg}, at character {error.pos + 1})"
    try:
        # Joined files keep their BOMs, and Python writes NaN, which orjson refuses.
        return json.loads(lines.decode(line).removeprefix("\ufeff"))
    except RowError as error:
        raise RowError(index, error.error) from None
    except (ValueError, RecursionError):
        raise RowError(index, DataError(cause, "Correct or remove it: each line must be one JSON object.")) from None
