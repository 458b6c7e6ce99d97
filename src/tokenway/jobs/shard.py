"""The unit of work in `prepare`: one shard, from its segments of input to its files."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from tokenway.core.errors import DataError, RowError
from tokenway.jobs.rows import CheckedEncoder
from tokenway.sources.plan import Segment
from tokenway.sources.reader import SegmentReader
from tokenway.sources.shapes import FieldNames, Kind
from tokenway.store.manifest import Shard
from tokenway.store.writer import ShardWriter
from tokenway.text.tokenizer import Tokenizer


class SegmentResult(NamedTuple):
    segment: Segment
    rows: int
    lines_read: int


class ShardResult(NamedTuple):
    """`shard` is None where the segments held no record."""

    shard: Shard | None
    segments: list[SegmentResult]
    counts: Counter[str]


class ShardJob:
    """Callable with a shard's number and segments, in any process. The bytes depend on nothing else."""

    def __init__(
        self, folder: Path, kind: Kind, tokenizer: Tokenizer, names: FieldNames, template_options: Mapping[str, Any]
    ) -> None:
        self._arguments = (folder, kind, tokenizer, names, template_options)
        self._folder, self._names = folder, names
        self.encoder = CheckedEncoder(kind, tokenizer, template_options)

    def __call__(self, numbered: tuple[int, Sequence[Segment]]) -> ShardResult:
        number, segments = numbered
        writer = ShardWriter(self._folder, number, self.encoder.schema)
        counts: Counter[str] = Counter()
        results = [self._write_segment(segment, writer, counts) for segment in segments]
        counts.update(rows=writer.rows, tokens=writer.tokens, trained_tokens=writer.trained_tokens)
        return ShardResult(writer.close() if writer.rows else None, results, counts)

    def _write_segment(self, segment: Segment, writer: ShardWriter, counts: Counter[str]) -> SegmentResult:
        reader = SegmentReader(segment, self._names)
        rows_before = writer.rows
        for records in reader:
            try:
                if records.kind != self.encoder.kind:
                    cause = f"this is a {records.kind} record, but the first was a {self.encoder.kind} record"
                    raise RowError(0, DataError(cause, "Prepare texts and chats as separate stores."))
                rows = self.encoder.encode(records.values)
            except RowError as error:
                raise reader.placed(error.error, int(records.numbers[error.index])) from None
            writer.append(rows.fields, records.numbers[rows.record_of_row])
            counts["records"] += len(records.values)
        counts["blank_lines"] += reader.blank_lines
        without_records = Segment(segment.source, segment.start, segment.end, segment.size)
        return SegmentResult(without_records, writer.rows - rows_before, reader.lines_read)

    def __reduce__(self) -> tuple[Any, ...]:
        return ShardJob, self._arguments
