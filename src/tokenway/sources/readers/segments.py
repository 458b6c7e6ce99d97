"""Reading a segment of the input as batches of raw records."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Iterator
from typing import BinaryIO, Literal, NamedTuple

import numpy as np
import xxhash

from tokenway.core.errors import DataError, RowError
from tokenway.core.files.locations import Location
from tokenway.core.files.urls import Url
from tokenway.sources.options import DELIMITED, ReadOptions
from tokenway.sources.readers import lines
from tokenway.sources.readers.delimited import is_header, read_delimited
from tokenway.sources.readers.documents import read_conll, read_documents
from tokenway.sources.readers.inputs import Input
from tokenway.sources.readers.json_values import read_values
from tokenway.sources.readers.rewriting import rewritten
from tokenway.sources.readers.spool import parse_spooled
from tokenway.sources.readers.streams import as_text, open_bytes, text_lines
from tokenway.sources.readers.tables import open_table, read_rows
from tokenway.sources.records import Records, TableRows

_BATCH_RECORDS = 1024


class Segment(NamedTuple):
    """A stretch of one input.

    Attributes:
        unit: `bytes` for the lines that start from `start` to `end`; `rows` of a table; or the `whole` of the file.
        size: about how many bytes of the input that is.
        spool: a file that holds a copy of just this stretch, which follows `start` lines or rows.
    """

    source: Input
    unit: Literal["bytes", "rows", "whole"]
    start: int
    end: int
    size: int
    spool: Location | None = None


def has_lines(source: Input, options: ReadOptions) -> bool:
    """Whether each line is a record."""
    return source.format in ("jsonl", "fasttext") or (source.format == "text" and options.is_by_line)


def stream_records(stream: BinaryIO, source: Input, options: ReadOptions) -> Iterator[tuple[int, object]]:
    """The records that may span lines, each with its first line."""
    if source.format == "json":
        return read_values(as_text(stream), source.name, source.list_key)
    text = text_lines(stream, source.name)
    if source.format in DELIMITED:
        return read_delimited(text, source, options)
    if source.format == "conll":
        return read_conll(text, source.name, options)
    return read_documents(text, source.name, options)


def _checksum_of(parts: Iterator[bytes]) -> str:
    checksum = xxhash.xxh3_64()
    for part in parts:
        checksum.update(part)
    return checksum.hexdigest()


class SegmentReader:
    """Iterates over a segment's records, a batch at a time.

    Attributes:
        lines_read: the lines (or rows) passed so far, with the blank ones.
        blank_lines: those of them that held nothing but white space.
        filtered: the records that `where` left out.
        repeated_headers: the lines at which a table has its header again. They give no record.
    """

    def __init__(self, segment: Segment, options: ReadOptions) -> None:
        self._segment, self._source, self._options = segment, segment.source, options
        self._checksum: str | None = None  # Of the blocks, once they have all been read.
        self.lines_read = self.blank_lines = self.filtered = 0
        self.repeated_headers: list[int] = []

    def __iter__(self) -> Iterator[Records]:
        batches = self._batches()
        if self._source.format in DELIMITED:
            batches = (batch for batch in map(self._without_headers, batches) if batch.values)
        if self._source.partitions:
            batches = map(self._with_partitions, batches)
        return self._rewritten(batches) if self._options.has_functions else batches

    def _rewritten(self, batches: Iterator[Records]) -> Iterator[Records]:
        for batch in batches:
            records = rewritten(batch, self._options)
            self.filtered += len(batch.values) - len(records.values)
            if records.values:
                yield records

    def _without_headers(self, records: Records) -> Records:
        rows = [(index, row) for index, row in enumerate(records.values) if type(row) is dict and row]
        name = next(iter(rows[0][1])) if rows else ""
        headers = [index for index, row in rows if name in row[name] and is_header(row.values(), row)]
        self.repeated_headers += records.numbers[headers].tolist()
        return records.take(np.delete(np.arange(len(records.values)), headers)) if headers else records

    def _with_partitions(self, records: Records) -> Records:
        """A record's own field comes before its folder's."""
        partitions = dict(self._source.partitions)
        if isinstance(records.values, TableRows):
            table = records.values.table
            for name in (name for name in partitions if name not in table.column_names):
                table = table.append_column(name, [[partitions[name]] * len(table)])
            return records._replace(values=TableRows(table))
        values = [{"text": value} if records.is_text and type(value) is str else value for value in records.values]
        return records._replace(values=[partitions | value if type(value) is dict else value for value in values])

    def _batches(self) -> Iterator[Records]:
        if self._segment.unit == "rows":
            return self._table_records()
        if has_lines(self._source, self._options):
            return self._line_records()
        if self._segment.spool:
            are_cells = self._source.format in DELIMITED
            return (parse_spooled(block, self._options, are_cells=are_cells) for block in self._blocks())
        return self._streamed_records()

    def checksum(self) -> str:
        """Changes whenever the records do. It parses nothing."""
        return self._checksum or _checksum_of(self._stored_bytes())

    def placed(self, error: DataError, number: int) -> DataError:
        """`error` at the segment's line `number`. A range of bytes learns its first line only here, when it must."""
        segment = self._segment
        base = lines.count_lines(self._source.path, segment.start) if segment.unit == "bytes" else segment.start
        return error.at(self._source.place(base + number))

    def _table_records(self) -> Iterator[Records]:
        source, start, end = self._table_range()
        with open_table(source) as file:
            for rows in read_rows(file, source.name, start, end, self._options):
                yield Records(rows, self.lines_read + 1 + np.arange(len(rows)))
                self.lines_read += len(rows)
            if isinstance(source.path, Url):  # While the download is at hand.
                self._checksum = _checksum_of(file.stored_bytes(start, end))

    def _line_records(self) -> Iterator[Records]:
        is_text = self._source.format == "text"
        parse = lines.parse_fasttext_lines if self._source.format == "fasttext" else lines.parse_json_lines
        for block in self._blocks():
            found = lines.parse_text_lines(block) if is_text else parse(block, self._options)
            if found.values:
                yield Records(found.values, self.lines_read + 1 + found.indices, is_text)
            self.lines_read += found.total
            self.blank_lines += found.total - len(found.values)

    def _streamed_records(self) -> Iterator[Records]:
        source = self._source
        with open_bytes(source.path, source.name, source.encoding(self._options)) as (stream, _):
            records = stream_records(stream, source, self._options)
            while batch := list(itertools.islice(records, _BATCH_RECORDS)):
                numbers, values = zip(*batch, strict=True)
                yield Records(values, np.array(numbers), are_cells=source.format in DELIMITED)

    def _table_range(self) -> tuple[Input, int, int]:
        segment = self._segment
        if segment.spool:
            return Input(self._source.name, "arrow", path=segment.spool), 0, segment.end - segment.start
        return self._source, segment.start, segment.end

    def _stored_bytes(self) -> Iterator[bytes]:
        if self._segment.unit == "rows":
            source, start, end = self._table_range()
            with open_table(source) as file:
                yield from file.stored_bytes(start, end)
        elif self._segment.spool or has_lines(self._source, self._options):
            yield from self._read_blocks()
        else:
            with self._source.path.open("rb") as raw:
                yield from iter(lambda: raw.read(lines.BLOCK_BYTES), b"")

    def _blocks(self) -> Iterator[bytes]:
        """Takes the checksum on the way, so that the input is read only once."""
        checksum = xxhash.xxh3_64()
        for block in self._read_blocks():
            checksum.update(block)
            yield block
        self._checksum = checksum.hexdigest()

    def _read_blocks(self) -> Iterator[bytes]:
        segment = self._segment
        start, end = (segment.start, segment.end) if segment.unit == "bytes" else (0, sys.maxsize)
        encoding = "utf-8" if segment.spool else self._options.encoding
        with open_bytes(segment.spool or self._source.path, self._source.name, encoding, end) as (stream, _):
            try:
                yield from lines.read_blocks(stream, start, end)
            except RowError as error:
                raise self.placed(error.error, self.lines_read + 1 + error.index) from None
