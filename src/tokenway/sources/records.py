"""Raw records, as readers give them and shapes take them."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple, overload

from tokenway.core.errors import DataError, RowError
from tokenway.core.ragged import Array
from tokenway.rows.kinds import KINDS
from tokenway.sources.options import TABLES
from tokenway.sources.roles import lookup, plain_name, role_of

if TYPE_CHECKING:
    import pyarrow as pa

Record = dict[str, object]

_TRL_IDS = {"chosen_ids", "completion_ids"}
ID_FIELDS = frozenset({*_TRL_IDS, *(kind.sequences[0].ids for kind in KINDS.values())})
NOT_PLAIN = "not plain data"  # The only key of what stands in for a caller's value that JSON can't hold.


class Bad(NamedTuple):
    """In place of a record that could not be read: the reason, and its text."""

    error: DataError
    text: str


class TableRows(Sequence[Record]):
    """Rows of ready-made ids, left in Arrow's buffers. One becomes a dict only when it is asked for."""

    def __init__(self, table: pa.Table) -> None:
        self.table = table

    def __len__(self) -> int:
        return len(self.table)

    @overload
    def __getitem__(self, index: int) -> Record: ...

    @overload
    def __getitem__(self, index: slice) -> TableRows: ...

    def __getitem__(self, index: int | slice) -> Record | TableRows:
        if isinstance(index, slice):
            return TableRows(self.table[index])
        return records_of(self.table[index : index + 1])[0]

    def __iter__(self) -> Iterator[Record]:
        return iter(records_of(self.table))

    def only(self, names: Collection[str]) -> TableRows:
        """With just the columns that have these names, in any letter case."""
        wanted = set(map(plain_name, names))
        return TableRows(self.table.select([name for name in self.table.column_names if plain_name(name) in wanted]))


class Records(NamedTuple):
    """A batch of records from one input.

    Attributes:
        values: dicts or, where `is_text`, strings. Any may be `Bad`.
        numbers: each one's line, counted from 1 at the start of the segment.
        are_cells: they come from a CSV or TSV file, where a number is written as text too.
    """

    values: Sequence[object]
    numbers: Array
    is_text: bool = False
    are_cells: bool = False

    def part(self, start: int, end: int) -> Records:
        return Records(self.values[start:end], self.numbers[start:end], self.is_text, self.are_cells)

    def take(self, indices: Array) -> Records:
        values: Sequence[object]
        if isinstance(self.values, TableRows):
            from tokenway.rows.arrow import as_column

            values = TableRows(self.values.table.take(as_column(indices)))
        else:
            values = [self.values[index] for index in indices.tolist()]
        return Records(values, self.numbers[indices], self.is_text, self.are_cells)

    def field(self, path: str) -> list[object]:
        """Each record's value of one field, as `lookup` finds it."""
        values = self.values
        if isinstance(values, TableRows):
            values = values.only([path, path.partition(".")[0]])
        return [record[path] if type(record) is dict and path in record else lookup(record, path) for record in values]


def place(name: str, format: str, number: int) -> str:
    """Where a record stands, for a message. `number` counts from 1."""
    if format in TABLES or format == "xlsx":
        return f"{name}, row {number}"
    return f"{name}, record {number}" if format == "records" else f"{name}:{number}"


@contextlib.contextmanager
def renumbered(record_of_row: Array) -> Iterator[None]:
    """A `RowError` about a row becomes one about the record that it came from."""
    try:
        yield
    except RowError as error:
        raise RowError(int(record_of_row[error.index]), error.error) from None


def id_fields(names: Collection[str]) -> list[str]:
    """Those that show a record to be tokenized already. Beside a text, trl's names could mean other ids."""
    found = sorted(ID_FIELDS.intersection(names))
    if (
        found
        and _TRL_IDS.issuperset(found)
        and any(role_of(str(name)) not in (None, "label", "score") for name in names)
    ):
        return []
    return found


def has_ids(record: object) -> bool:
    """A single value of such a name is something else."""
    if not isinstance(record, Mapping):
        return False
    return any(not isinstance(record[name], str | int | float | None) for name in id_fields(record))


def records_of(table: pa.Table | pa.RecordBatch) -> list[Record]:
    """Arrow gives every object the keys of all others, as nulls. A tool call's arguments must not gain them."""
    rows = table.to_pylist()
    for name in (field.name for field in table.schema if str(field.type).count("struct<") > 1):
        for row in rows:
            row[name] = _without_nulls(row[name])
    return rows


def _without_nulls(value: object) -> object:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value
