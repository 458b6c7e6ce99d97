"""Reading Parquet files by ranges of rows."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from tokenway.core.errors import DataError
from tokenway.sources.inputs import Input
from tokenway.sources.shapes import FieldNames

_BATCH_BYTES = 1 << 20
_MAX_BATCH_ROWS = 8192  # Dictionary encoding can hide how large the rows are.


def row_group_sizes(source: Input) -> list[tuple[int, int]]:
    """Each row group's rows, and its share of the file's bytes."""
    with _opened(source) as file:
        counts = [file.metadata.row_group(index).num_rows for index in range(file.num_row_groups)]
    total = sum(counts)
    return [(rows, source.size * rows // total) for rows in counts if rows]


def read_rows(source: Input, start: int, end: int, names: FieldNames) -> Iterator[list[dict[str, Any]]]:
    """Rows `start` to `end`, which lie in one row group, with only the columns that are used."""
    with _opened(source) as file:
        try:
            columns = list(names.recognise(file.schema_arrow.names).fields)
        except DataError:  # Nulls may settle it row by row; if not, the first row raises.
            columns = None
        index = position = 0
        while (
            position + (group := file.metadata.row_group(index)).num_rows <= start and index + 1 < file.num_row_groups
        ):
            index, position = index + 1, position + group.num_rows
        batch_rows = min(max(_BATCH_BYTES * group.num_rows // max(group.total_byte_size, 1), 1), _MAX_BATCH_ROWS)
        for batch in file.iter_batches(batch_rows, [index], columns, use_threads=False):
            if rows := batch[max(start - position, 0) : end - position].to_pylist():
                yield rows
            position += len(batch)
            if position >= end:
                break


@contextlib.contextmanager
def _opened(source: Input) -> Iterator[Any]:
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(source.name, buffer_size=_BATCH_BYTES, pre_buffer=False) as file:
            yield file
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise DataError(f"this is not a sound Parquet file: {error}", "Write or copy it again.", source.name) from None
