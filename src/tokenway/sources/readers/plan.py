"""Cutting the input into shards. The cuts depend on the input alone, never on the number of workers."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

from tokenway.core.errors import RowError
from tokenway.core.files.scratch import Scratch
from tokenway.core.files.urls import Url
from tokenway.sources.options import TABLES, ReadOptions
from tokenway.sources.readers.inputs import Input
from tokenway.sources.readers.lines import BLOCK_BYTES, read_blocks
from tokenway.sources.readers.objects import Given
from tokenway.sources.readers.segments import Segment, has_lines, stream_records
from tokenway.sources.readers.spool import spooled_lines
from tokenway.sources.readers.streams import open_bytes
from tokenway.sources.readers.tables import ArrowFile, columns_beside_ids, has_id_column, open_table, with_all_columns
from tokenway.sources.records import records_of

if TYPE_CHECKING:
    import pyarrow as pa

Plan = Iterator[list[Segment]]  # Each shard's segments.

_MIN_SHARD_BYTES = 256 << 10
_TYPICAL_COMPRESSION = 3
_DATASET_ROWS = 1024


def shard_bytes(total: int) -> int:
    """2 MiB of 64 MiB, 256 MiB of 1 TiB: enough shards for many workers, few enough to map at once."""
    return max(_MIN_SHARD_BYTES, math.isqrt(total << 16))


class Planner:
    """A large input that can only be read in order is copied, a segment at a time, to files in `scratch`."""

    def __init__(self, options: ReadOptions, scratch: Scratch) -> None:
        self.options, self._scratch = options, scratch
        self._spools = (scratch.folder / str(number) for number in itertools.count())

    def files(self, inputs: Sequence[Input], target: int) -> Plan:
        """Shards of about `target` bytes. Small files share one."""
        shard: list[Segment] = []
        size = 0
        for source in inputs:
            for segment in self.segments(source, target):
                shard.append(segment)
                size += segment.size
                if size >= target // 2 or segment.spool:
                    yield shard
                    shard, size = [], 0
        if shard:
            yield shard

    def records(self, given: Given) -> Plan:
        """Writing each of the caller's records at once also keeps it safe from a generator that reuses its dict."""
        (source,), records = given.sources, given.records or ()
        if given.dataset is not None:
            tables, schema = given.dataset.iter(_DATASET_ROWS), given.dataset[:0].schema
            if has_id_column(schema, self.options):
                columns = columns_beside_ids(schema, self.options)
                return ([segment] for segment in self._spooled_tables(source, tables, columns))
            records = itertools.chain.from_iterable(map(records_of, tables))
        lines = spooled_lines(enumerate(records, 1), self.options)
        return ([segment] for segment in self._spooled(source, lines, None, lambda: 0))

    def segments(self, source: Input, target: int) -> Iterator[Segment]:
        options = self.options
        if source.format in TABLES:
            yield from self._row_ranges(source, target)
        elif has_lines(source, options) and not source.is_compressed and options.encoding == "utf-8":
            for start in range(0, source.size, target):
                end = min(start + target, source.size)
                yield Segment(source, "bytes", start, end, end - start)
        elif source.size <= 2 * target or options.split_by == "file":
            yield Segment(source, "whole", 0, 0, source.size)
        else:
            if source.is_compressed:
                target *= _TYPICAL_COMPRESSION
            with open_bytes(source.path, source.name, source.encoding(options)) as (stream, tell):
                if has_lines(source, options):
                    parts = read_blocks(stream, size=min(BLOCK_BYTES, target // 4))
                else:
                    parts = spooled_lines(stream_records(stream, source, options), options)
                yield from self._spooled(source, parts, target, tell)

    def _row_ranges(self, source: Input, target: int) -> Iterator[Segment]:
        with open_table(source) as file:
            groups = [(rows, most_parts) for rows, most_parts in file.groups(self.options) if rows]
            first, total = 0, sum(rows for rows, _ in groups)
            for rows, most_parts in groups:
                size = source.size * rows // total
                parts = min(max(size // target, 1), most_parts)
                for start, end in itertools.pairwise(first + rows * part // parts for part in range(parts + 1)):
                    spool = None
                    # An Arrow file has no index of rows, so each worker would download all of it.
                    if parts > 1 and isinstance(file, ArrowFile) and isinstance(source.path, Url):
                        file.copy(start, end, path := next(self._spools))
                        spool = self._scratch.share(path)
                    yield Segment(source, "rows", start, end, size // parts, spool)
                first += rows

    def _spooled_tables(self, source: Input, tables: Iterator[pa.Table], columns: list[str]) -> Iterator[Segment]:
        """Ready-made ids stay in Arrow's form."""
        import pyarrow as pa

        parts = (with_all_columns(table.select(columns), table.schema) for table in tables)
        rows = done = 0
        for first in parts:
            path, start = next(self._spools), rows
            with path.open("wb") as file, pa.ipc.new_stream(file, first.schema) as stream:
                for part in itertools.chain([first], parts):
                    stream.write_table(part)
                    rows += len(part)
                    if file.tell() >= shard_bytes(done):
                        break
            done += path.stat().st_size
            yield Segment(source, "rows", start, rows, 0, self._scratch.share(path))

    def _spooled(
        self, source: Input, parts: Iterator[bytes], target: int | None, tell: Callable[[], int]
    ) -> Iterator[Segment]:
        """Where the input's size is not known, the target grows with what has been read."""
        lines = done = position = 0
        is_lines = has_lines(source, self.options)
        try:
            for first in parts:
                path, limit = next(self._spools), target or shard_bytes(done)
                start, size = lines, 0
                with path.open("wb") as file:
                    for part in itertools.chain([first], parts):
                        size += file.write(part)
                        if is_lines:
                            lines += part.count(b"\n")
                        if size >= limit:
                            break
                yield Segment(source, "whole", start, 0, tell() - position, self._scratch.share(path))
                done += size
                position = tell()
        except RowError as error:
            raise error.error.at(source.place(lines + 1 + error.index)) from None
