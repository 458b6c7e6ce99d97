"""Parquet and Arrow files, read by ranges of rows."""

from __future__ import annotations

import bisect
import contextlib
import functools
import itertools
from collections.abc import Iterator, Sequence
from errno import ENOENT, ENOSPC
from pathlib import Path
from typing import TYPE_CHECKING

import orjson

from tokenway.core.errors import DataError
from tokenway.core.files.folders import temporary_folder
from tokenway.core.files.locations import Location
from tokenway.core.files.urls import Url
from tokenway.rows.serialized import SCHEMA_KEY
from tokenway.sources.hints import (
    is_lone_author,
    is_metadata,
    likeness_beside_label,
    likeness_of,
    may_be_learnt,
    names_label,
    names_split,
    shows_provenance,
)
from tokenway.sources.options import ReadOptions
from tokenway.sources.readers.inputs import Input
from tokenway.sources.records import Record, TableRows, id_fields, records_of
from tokenway.sources.roles import given_names, plain_name, role_of, usable_names

if TYPE_CHECKING:
    import pyarrow as pa
    import pyarrow.parquet as pq

_BATCH_BYTES = 1 << 20
_MAX_BATCH_ROWS = 8192  # Dictionary encoding can hide how large the rows are.
_MAX_CUTS_IN_ROW_GROUP = 8  # A reader must decode a row group from its start.


class ArrowFile:
    """A whole file, mapped."""

    def __init__(self, table: pa.Table) -> None:
        self._table = table
        self.schema = table.schema

    def groups(self, options: ReadOptions) -> list[tuple[int, int]]:
        """For each stretch that can be read alone, its rows and the most parts into which it is worth cutting."""
        return [(self._table.num_rows, self._table.num_rows)]

    def batches(self, start: int, end: int, columns: list[str]) -> Iterator[pa.RecordBatch]:
        part = self._table.select(columns).slice(start, end - start)
        yield from part.to_batches(_batch_rows(part.num_rows, part.nbytes))

    def stored_bytes(self, start: int, end: int) -> Iterator[bytes]:
        """Bytes that change whenever these rows do."""
        import pyarrow as pa

        # As a stream, which also holds the columns' names and the values of any dictionary.
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, self.schema) as stream:
            for batch in self.batches(start, end, self.schema.names):
                stream.write_batch(batch)
        yield sink.getvalue()

    def copy(self, start: int, end: int, path: Path) -> None:
        """Writes these rows as a file of their own."""
        import pyarrow as pa

        with path.open("wb") as file, pa.ipc.new_stream(file, self.schema) as stream:
            stream.write_table(self._table.slice(start, end - start))


class ParquetFile:
    """Has the methods of `ArrowFile`. A range of rows lies inside one row group.

    `file` is open on `local`. For a URL that is a copy with holes, into which each row group comes when it is needed.
    """

    def __init__(self, file: pq.ParquetFile, source: Input, local: Path, first_rows: list[int]) -> None:
        self._file, self._source, self._local, self._first_rows = file, source, local, first_rows
        self._fetched: set[int] = set()
        self.schema = file.schema_arrow

    def groups(self, options: ReadOptions) -> list[tuple[int, int]]:
        # Decoding is most of the work on ready-made ids, so cutting their row groups would only repeat it.
        most_parts = 1 if has_id_column(self.schema, options) else _MAX_CUTS_IN_ROW_GROUP
        sizes = (end - start for start, end in itertools.pairwise(self._first_rows))
        return [(rows, min(rows, most_parts)) for rows in sizes]

    def batches(self, start: int, end: int, columns: list[str]) -> Iterator[pa.RecordBatch]:
        index = self._group_of(start)
        group, position = self._group(index), self._first_rows[index]
        size = _batch_rows(group.num_rows, group.total_byte_size)
        for batch in self._file.iter_batches(size, [index], columns, use_threads=False):
            part = batch[max(start - position, 0) : end - position]
            if len(part):
                yield part
            position += len(batch)
            if position >= end:
                break

    def stored_bytes(self, start: int, end: int) -> Iterator[bytes]:
        group = self._group(self._group_of(start))
        columns = range(group.num_columns)
        yield repr(([self._file.schema.column(index).path for index in columns], start, end)).encode()
        with self._local.open("rb") as raw:
            for column in map(group.column, columns):
                raw.seek(_start_of(column))
                for left in range(min(column.total_compressed_size, self._source.size), 0, -_BATCH_BYTES):
                    yield raw.read(min(left, _BATCH_BYTES))

    def _group(self, index: int) -> pq.RowGroupMetaData:
        group = self._file.metadata.row_group(index)
        if isinstance(self._source.path, Url) and index not in self._fetched:
            columns = list(map(group.column, range(group.num_columns)))
            end = max(_start_of(column) + column.total_compressed_size for column in columns)
            self._source.path.download(self._local, max(min(map(_start_of, columns)), 0), end)
            self._fetched.add(index)
        return group

    def _group_of(self, row: int) -> int:
        return bisect.bisect_right(self._first_rows, row, hi=len(self._first_rows) - 1) - 1


def _start_of(column: pq.ColumnChunkMetaData) -> int:
    return column.dictionary_page_offset or column.data_page_offset


@contextlib.contextmanager
def open_table(source: Input) -> Iterator[ArrowFile | ParquetFile]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        with _on_disk(source) as local:
            if source.format == "parquet":
                metadata, first_rows = _read_footer(source.path, _version_of(source.path))
                options = {"buffer_size": _BATCH_BYTES, "pre_buffer": False, "page_checksum_verification": True}
                with pq.ParquetFile(local, metadata=metadata, **options) as file:
                    yield ParquetFile(file, source, local, first_rows)
            else:
                with pa.memory_map(str(local)) as mapped:
                    is_file = mapped.read_at(6, 0) == b"ARROW1"
                    reader = pa.ipc.open_file(mapped) if is_file else pa.ipc.open_stream(mapped)
                    yield ArrowFile(reader.read_all())
    except (pa.ArrowException, OSError, UnicodeError) as error:
        if isinstance(source.path, Url) and isinstance(error, OSError) and error.errno in (ENOENT, ENOSPC):
            raise  # The download failed.
        cause = f"this is not a sound {source.format.title()} file: {error}"
        raise DataError(cause, "Write or copy it again.", source.name) from None


def read_rows(
    file: ArrowFile | ParquetFile, name: str, start: int, end: int, options: ReadOptions
) -> Iterator[Sequence[Record]]:
    """Rows `start` to `end` of one group. A column that can't matter, such as an id, is None."""
    names = file.schema.names
    if has_id_column(file.schema, options):
        if repeated := [one for one in names if names.count(one) > 1]:
            raise DataError(f"two columns are named {repeated[0]!r}", "Rename one.", name)
        for batch in file.batches(start, end, columns_beside_ids(file.schema, options)):
            yield TableRows(with_all_columns(batch, file.schema))
        return
    used = names if options.has_functions else _telling_columns(file.schema, options)
    unused = dict.fromkeys(column for column in names if column not in used)
    for batch in file.batches(start, end, used or names[:1]):
        rows = records_of(batch)
        yield [row | unused for row in rows] if unused else rows


def _telling_columns(schema: pa.Schema, options: ReadOptions) -> list[str]:
    """Those that may be used, and those that stop the job unless they are empty or only repeat others."""
    import pyarrow as pa

    ignored = set(map(plain_name, options.ignore)) - set(map(plain_name, options.keep))
    columns = [field for field in schema if plain_name(field.name) not in ignored]
    names = [field.name for field in columns]
    usable = usable_names(names, options)
    roles = {*map(role_of, usable), *options.fields} - {None, "source"}
    if "url" in map(plain_name, schema.names) and not options.task:
        roles.discard("score")
    is_corpus = roles == {"text"} and shows_provenance(schema.names)  # There, long values only describe the text.
    return [
        field.name
        for field in columns
        if field.name in usable
        or role_of(field.name)
        or likeness_of(field.name)
        or names_label(field.name)
        or names_split(field.name)
        or is_lone_author(field.name, names)
        or (likeness_beside_label(field.name) and not is_corpus)
        or (may_be_learnt(field.name) and not (is_corpus and pa.types.is_nested(field.type)))
        or not (is_corpus or is_metadata(field.name) or pa.types.is_primitive(field.type))
    ]


def features_of(source: Input) -> object:
    """The columns as the datasets library records them in a file that it wrote, or None."""
    with open_table(source) as file, contextlib.suppress(LookupError, TypeError, ValueError):
        return orjson.loads(file.schema.metadata[b"huggingface"])["info"]["features"]
    return None


def has_id_column(schema: pa.Schema, options: ReadOptions) -> bool:
    from tokenway.rows.arrow import depth_of

    names = id_fields(schema.names) if options.takes_ids else []
    return any(depth_of(field.type) for field in schema if field.name in names)


def columns_beside_ids(schema: pa.Schema, options: ReadOptions) -> list[str]:
    """Those worth reading with ready-made ids: numbers, labels, what is kept, and all of a file that we wrote."""
    from tokenway.rows.arrow import depth_of

    if options.has_functions or SCHEMA_KEY.encode() in (schema.metadata or ()):
        return schema.names
    given = {*given_names(schema.names, options), "label", "labels"}
    return [field.name for field in schema if field.name in given or depth_of(field.type) is not None]


def with_all_columns(part: pa.RecordBatch | pa.Table, schema: pa.Schema) -> pa.Table:
    """The columns that were not read are null."""
    import pyarrow as pa

    read = set(part.column_names)
    columns = {name: part[name] if name in read else pa.nulls(len(part)) for name in schema.names}
    return pa.table(columns, metadata=schema.metadata)


@contextlib.contextmanager
def _on_disk(source: Input) -> Iterator[Path]:
    """The file, or a copy. That of a Parquet file has none of its bytes yet."""
    if isinstance(source.path, Url):
        with temporary_folder() as folder:
            yield source.path.download(folder / "table", stop=0 if source.format == "parquet" else None)
    else:
        yield source.path


def _version_of(path: Location) -> object:
    if isinstance(path, Url):
        return path.stat()
    status = path.stat()
    return status.st_ino, status.st_size, status.st_ctime_ns


@functools.lru_cache(maxsize=2)  # A footer grows with the row groups, and each group's reader needs it.
def _read_footer(path: Location, _version: object) -> tuple[pq.FileMetaData, list[int]]:
    """The metadata, and each row group's first row followed by the number of rows."""
    import pyarrow.parquet as pq

    with path.open() if isinstance(path, Url) else contextlib.nullcontext(path) as file:
        metadata = pq.read_metadata(file)
    sizes = (metadata.row_group(index).num_rows for index in range(metadata.num_row_groups))
    return metadata, [0, *itertools.accumulate(sizes)]


def _batch_rows(rows: int, size: int) -> int:
    return min(max(_BATCH_BYTES * rows // max(size, 1), 1), _MAX_BATCH_ROWS)
