"""Parquet with `input_ids`: what `convert` wrote, or anyone's. It can't be mapped, so it is read into memory."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tokenway.core.errors import DataError, RowError, brief
from tokenway.core.ragged import Array, Ragged
from tokenway.rows.arrow import columns_in, depth_of, is_text, numbers_of, schema_in, text_of
from tokenway.rows.fields import KEPT_JSON, KEPT_TEXT, Field
from tokenway.rows.kinds import KINDS
from tokenway.rows.reading.columns import Column as GivenColumn
from tokenway.rows.reading.settle import settle
from tokenway.rows.schema import Schema
from tokenway.rows.serialized import SCHEMA_KEY
from tokenway.store.columns.column import Column
from tokenway.store.columns.layout import exactly
from tokenway.store.columns.readers import Sharded
from tokenway.store.contents import Source
from tokenway.store.damage import damaged
from tokenway.store.foreign.contents import ForeignContents
from tokenway.store.foreign.request import Request
from tokenway.store.foreign.sets import one_set
from tokenway.store.identity import TEMPLATE_DIGEST, VOCABULARY_DIGEST
from tokenway.store.shapes import first_misfit

MAX_BYTES = 4 << 30  # In memory, where a number takes 8.

_WITHOUT_METADATA = "Write the table again without its metadata."


class ParquetContents(ForeignContents):
    """The rows of some files. A record that holds a pack gives a row for each of its examples."""

    def __init__(self, request: Request, files: list[Path]) -> None:
        split, self._files = one_set(request, files)
        tables = _read_tables(request, self._files)
        self._first_records = np.cumsum([0, *map(len, tables)])
        table = _joined(tables, self._files)
        self._recorded = _recorded(table)
        try:
            schema, values, self._first_rows = _read_rows(table, request)
        except RowError as error:
            name, _, line = self._source_of(error.index)
            raise error.error.at(f"{name}, record {line}") from None
        except DataError as error:
            raise error.at(request.path) from None
        edges = self._first_records if self._first_rows is None else self._first_rows[self._first_records]
        readers = {name: _by_file(values[name], edges, self._files) for name in schema.fields}
        fields = {name: field._replace(dtype=readers[name].dtype.name) for name, field in schema.fields.items()}
        super().__init__(request.path, "parquet", dataclasses.replace(schema, fields=fields), readers, split=split)

    @property
    def vocabulary_digest(self) -> str | None:
        return self._recorded.get(f"tokenway.{VOCABULARY_DIGEST}")

    @property
    def template_digest(self) -> str | None:
        return self._recorded.get(f"tokenway.{TEMPLATE_DIGEST}")

    def source(self, row: int) -> Source:
        if self._first_rows is None:
            return self._source_of(row)
        return self._source_of(int(np.searchsorted(self._first_rows, row, side="right")) - 1)

    def _source_of(self, record: int) -> Source:
        file = int(np.searchsorted(self._first_records, record, side="right")) - 1
        return Source(str(self._files[file]), "parquet", record - int(self._first_records[file]) + 1)


def _read_tables(request: Request, files: Sequence[Path]) -> list[pa.Table]:
    """All footers come first, so that too much data is refused before any is read."""
    readers, size = [], 0
    for file in files:
        request.map(file)  # Refuses what is no ordinary file, or a link that leads out of the folder.
        # Arrow maps it itself: if one of its threads lets go of Python's buffer at exit, the process aborts.
        with _reading(file), pa.memory_map(os.fsencode(file)) as mapped:
            readers.append(pq.ParquetFile(mapped.read_buffer(), page_checksum_verification=True))
            _check_names(readers[-1].schema_arrow.names, file)
            size += _size_in_memory(readers[-1].metadata)
        if size > MAX_BYTES:
            cause = f"Parquet is read into memory, and this would take over {MAX_BYTES >> 30} GiB"
            raise DataError(cause, "Make a store of it with tokenway prepare.", str(request.path))
    tables = []
    for reader, file in zip(readers, files, strict=True):
        with _reading(file):
            tables.append(reader.read())
    return tables


@contextlib.contextmanager
def _reading(file: Path) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
        raise damaged(file, f"this is not a whole Parquet file ({brief(str(error), 120)})") from None


def _check_names(names: Sequence[str], file: Path) -> None:
    if not any(name.endswith("input_ids") for name in names):
        raise DataError("this Parquet file has no input_ids", "Tokenize it with tokenway prepare.", str(file))
    if len(set(names)) < len(names):
        raise DataError("two columns have the same name", "Rename one.", str(file))


def _size_in_memory(footer: pq.FileMetaData) -> int:
    groups = map(footer.row_group, range(footer.num_row_groups))
    chunks = (group.column(number) for group in groups for number in range(group.num_columns))
    return sum(max(8 * chunk.num_values, chunk.total_uncompressed_size) for chunk in chunks)


def _class_names(table: pa.Table) -> tuple[str, ...] | None:
    """Those of the labels' `ClassLabel`, as the datasets library records it."""
    with contextlib.suppress(LookupError, TypeError, ValueError):
        features = json.loads(table.schema.metadata[b"huggingface"])["info"]["features"]
        feature = features["labels" if "labels" in features else "label"]
        return tuple(map(str, feature["feature"]["names"] if "feature" in feature else feature["names"]))
    return None


def _recorded(table: pa.Table) -> dict[str, str]:
    """What `convert` wrote in the metadata."""
    items = ((key.decode(errors="replace"), value) for key, value in (table.schema.metadata or {}).items())
    return {key: value.decode(errors="replace") for key, value in items if key.startswith(SCHEMA_KEY)}


def _joined(tables: Sequence[pa.Table], files: Sequence[Path]) -> pa.Table:
    for table, file in zip(tables, files, strict=True):
        if set(table.column_names) != set(tables[0].column_names) or _recorded(table) != _recorded(tables[0]):
            cause = f"its columns, or what it records of its tokenizer, are not those of {files[0].name}"
            raise DataError(cause, "Open them apart.", str(file))
        if _class_names(table) != _class_names(tables[0]):
            raise DataError(f"its classes are not numbered as in {files[0].name}", "Open them apart.", str(file))
        for folder in set(file.parent.parts) ^ set(files[0].parent.parts):
            name, is_partition, _ = folder.partition("=")
            if is_partition and name not in table.column_names:
                cause = f"its {name} is only in its folder's name, so it would be lost"
                raise DataError(cause, "Write it in a column, or open the folders apart.", str(file))
    try:
        joined = pa.concat_tables(tables, promote_options="permissive")
    except pa.ArrowException as error:
        raise DataError(f"the files' columns differ ({error})", "Open them apart.", str(files[0].parent)) from None
    if not len(joined):
        raise DataError("this holds no row", "Give data that has some.", str(files[0]))
    return joined


def _read_rows(table: pa.Table, request: Request) -> tuple[Schema, dict[str, Ragged], Array | None]:
    """Also each record's first row, if records hold packs."""
    recorded = schema_in(table.schema)
    if recorded and request.task not in (None, recorded.kind):
        raise DataError(f"task is {request.task!r}, but this records {recorded.kind} rows", "Leave out task.")
    if recorded is None or request.align or len(recorded.fields) < table.num_columns:
        return _settled(table, recorded, request)
    values = {name: _declared(table[name], name, field) for name, field in recorded.fields.items()}
    if misfit := first_misfit(recorded, {name: rows.lengths for name, rows in values.items()}, values.__getitem__):
        name, row = misfit
        raise RowError(row, DataError(f"its {name} has the wrong length for its tokens", "Correct or remove the row."))
    return recorded, values, None


def _declared(column: pa.ChunkedArray, name: str, field: Field) -> Ragged:
    is_string = field.holds in ("text", "json")
    if is_string and is_text(column.type):
        return text_of(column, name)[1]
    if not is_string and depth_of(column.type) is not None:
        found, rows = numbers_of(column, name)
        if (found.shape == field.shape or not len(rows.values)) and found.is_scalar == field.is_scalar:
            return _narrowed(rows, field.dtype)
    cause = f"the column {name} is {column.type}, which is not what the file's metadata says"
    raise DataError(cause, _WITHOUT_METADATA)


def _settled(
    table: pa.Table, recorded: Schema | None, request: Request
) -> tuple[Schema, dict[str, Ragged], Array | None]:
    """By the rule for any records with ready-made ids."""
    known = recorded.fields if recorded else {}
    columns = columns_in(table, table.column_names)
    for name, field in known.items():
        if field.holds == "json":
            columns[name] = _parsed(_declared(table[name], name, field), name)
    kind = recorded.kind if recorded else request.task
    settled = settle(columns, kind, align=request.align, known=known, strict=True)
    if settled.is_joined:
        raise DataError("these rows are windows, with a next_label", "Give the windows themselves to tw.convert.")
    fields = dict(settled.fields)
    values = {
        name: _narrowed(rows, "float32" if fields[name].dtype == "float32" else "int32")
        for name, rows in settled.values.items()
    }
    for name, column in settled.rest.items():
        fields[name], values[name] = _extra(name, column)
    if "labels" in settled.rest and fields["labels"].holds == "numbers":  # Such as several classes a row.
        fields["labels"] = fields["labels"]._replace(is_extra=False)
    if recorded:
        return dataclasses.replace(recorded, fields=fields), values, settled.bounds
    rules = KINDS[settled.kind]
    for sequence in rules.sequences:
        if not sequence.is_decoded and (least := values[sequence.ids].values.min(initial=0)) < 0:
            raise DataError(f"its {sequence.ids} hold {least}, which is no id", "Give rows without padding.")
    classes = _class_names(table) if rules.has_classes else None
    return Schema(settled.kind, fields, classes=classes), values, settled.bounds


def _parsed(texts: Ragged, name: str) -> list[object]:
    try:
        return [KEPT_JSON.value(text).item() for text in texts]
    except ValueError:
        raise DataError(f"the column {name} is not JSON, as the file's metadata says", _WITHOUT_METADATA) from None


def _extra(name: str, column: GivenColumn) -> tuple[Field, Ragged]:
    """A column that goes with the whole row."""
    if isinstance(column, Ragged):
        field = Field(column.values.dtype.name, "list", shape=column.values.shape[1:], is_extra=True)
        return field, Ragged(column.values.reshape(-1), column.offsets * field.width)
    if isinstance(column, np.ndarray) or all(isinstance(value, np.number) for value in column):
        numbers = np.asarray(column)
        return Field(numbers.dtype.name, "one", is_extra=True), Ragged(numbers, np.arange(len(numbers) + 1))
    are_strings = all(isinstance(value, str) for value in column)
    to_json = json.JSONEncoder(default=functools.partial(_plain, name)).encode
    encoded = [(str(value) if are_strings else to_json(value)).encode() for value in column]
    rows = Ragged.from_lengths(np.frombuffer(b"".join(encoded), np.uint8), list(map(len, encoded)))
    return KEPT_TEXT if are_strings else KEPT_JSON, rows


def _plain(name: str, value: object) -> object:
    """For JSON: arrays as lists, and dates and the like as text."""
    if isinstance(value, bytes):
        raise DataError(f"the column {name} holds bytes, which a row can't", "Remove it, or use tokenway prepare.")
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else str(value)


def _narrowed(rows: Ragged, dtype: str) -> Ragged:
    """In `dtype`, if every value fits it."""
    try:
        return Ragged(exactly(rows.values, dtype), rows.offsets)
    except DataError:
        return rows


def _by_file(rows: Ragged, edges: Array, files: Sequence[Path]) -> Sharded:
    columns = []
    for (start, stop), file in zip(itertools.pairwise(edges.tolist()), files, strict=True):
        offsets = rows.offsets[start : stop + 1]
        columns.append(Column.of(Ragged(rows.values[offsets[0] : offsets[-1]], offsets - offsets[0]), file))
    return Sharded.of(columns)
