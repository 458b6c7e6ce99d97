"""Cutting the input into shards. The cuts depend on the input alone, never on the number of workers."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import orjson

from tokenway.core.errors import DataError
from tokenway.core.ragged import Array
from tokenway.sources.inputs import Input
from tokenway.sources.json_values import read_values
from tokenway.sources.parquet import row_group_sizes
from tokenway.sources.shapes import FieldNames, Recogniser

_MIN_SHARD_BYTES = 256 << 10
_MAX_CARRIED_BYTES = 16 << 20
_MAX_CUTS_IN_ROW_GROUP = 8  # A reader must decode a row group from its start.


@dataclass(frozen=True)
class Segment:
    """A stretch of one input.

    Attributes:
        start, end: bytes of a file of lines (the lines that start there), rows of a Parquet file, or else the records'
            own numbers.
        size: about how many bytes of the input that is.
        carried: for input that can only be read in order, the records themselves, as JSON Lines.
        numbers: the carried records' lines, less `start`.
    """

    source: Input
    start: int
    end: int
    size: int
    carried: bytes | None = None
    numbers: Array | None = None

    @property
    def is_bytes(self) -> bool:
        return self.source.format in ("jsonl", "text")


def shard_bytes(total: int) -> int:
    """2 MiB of 64 MiB, 256 MiB of 1 TiB: enough shards for many workers, few enough to map at once."""
    return max(_MIN_SHARD_BYTES, math.isqrt(total << 16))


def plan_files(inputs: Sequence[Input], names: FieldNames) -> Iterator[list[Segment]]:
    target = shard_bytes(sum(source.size for source in inputs))
    shard: list[Segment] = []
    size = 0
    for source in inputs:
        for segment in _segments(source, target, names):
            shard.append(segment)
            size += segment.size
            # Small files share a shard.
            if size >= target // 2 or (segment.carried is not None and size >= _MIN_SHARD_BYTES):
                yield shard
                shard, size = [], 0
    if shard:
        yield shard


def plan_records(source: Input, records: Iterable[Any], names: FieldNames) -> Iterator[list[Segment]]:
    return ([segment] for segment in _carry(source, enumerate(records, 1), names))


def _segments(source: Input, target: int, names: FieldNames) -> Iterator[Segment]:
    if source.format == "json":
        yield from _carry(source, read_values(source), names)
    elif source.format == "parquet":
        first = 0
        for rows, size in row_group_sizes(source):
            cuts = min(max(size // target, 1), _MAX_CUTS_IN_ROW_GROUP)
            for start, end in itertools.pairwise(first + rows * cut // cuts for cut in range(cuts + 1)):
                yield Segment(source, start, end, size // cuts)
            first += rows
    else:
        for start in range(0, source.size, target):
            end = min(start + target, source.size)
            yield Segment(source, start, end, end - start)


def _carry(source: Input, records: Iterable[tuple[int, Any]], names: FieldNames) -> Iterator[Segment]:
    """Serialising each record at once also keeps it safe from a generator that reuses its dict."""
    recogniser = Recogniser(names)
    lines: list[bytes] = []
    numbers: list[int] = []
    size = done = 0
    target = _MIN_SHARD_BYTES

    def segment() -> Segment:
        base = numbers[0] - 1
        return Segment(source, base, numbers[-1], size, b"\n".join(lines), np.array(numbers) - base)

    for number, record in records:
        try:
            used = {field: record[field] for field in recogniser.shape_of(record).fields}
            lines.append(orjson.dumps(used, default=_as_list, option=orjson.OPT_NON_STR_KEYS))
        except orjson.JSONEncodeError as error:
            remedy = "Use valid text, numbers, lists and dicts."
            raise DataError(f"the record is not plain data ({error})", remedy, source.place(number)) from None
        except DataError as error:
            raise error.at(source.place(number)) from None
        numbers.append(number)
        size += len(lines[-1])
        if size >= target:
            yield segment()
            done += size
            lines, numbers, size, target = [], [], 0, min(shard_bytes(done), _MAX_CARRIED_BYTES)
    if lines:
        yield segment()


def _as_list(value: Any) -> Any:
    """pandas holds a list of messages as a NumPy array."""
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    raise TypeError
