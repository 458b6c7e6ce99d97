"""A batch of records as columns, whether they are dicts or a table's rows."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Collection, Iterable
from typing import TYPE_CHECKING

import numpy as np

from tokenway.core.errors import DataError, RowError
from tokenway.core.ragged import Array, Ragged
from tokenway.rows.fields import KEPT_TEXT
from tokenway.rows.kinds import KINDS
from tokenway.rows.reading.columns import Columns
from tokenway.rows.schema import Schema
from tokenway.sources.records import Records, TableRows
from tokenway.sources.shapes.converter import as_record

if TYPE_CHECKING:
    import pyarrow as pa

REPEATED = [sequence for kind in KINDS.values() for sequence in kind.sequences if sequence.lengths]


class Presence:
    """Which fields each record has. A null counts as absent.

    Attributes:
        names: every field of any record, in order.
        lists: those that hold lists of numbers.
    """

    def __init__(self, records: Records) -> None:
        self._count = len(records.values)
        self._has: dict[str, Array] = {}
        self.lists: set[str] = set()
        if isinstance(records.values, TableRows):
            self._look_at_table(records.values.table)
        else:
            self._look_at_dicts(records)
        self.names = list(self._has)

    def runs(self, names: Iterable[str]) -> list[tuple[int, int]]:
        """The start and the end of each run of records that have the same ones of these fields."""
        is_edge = np.zeros(self._count + 1, bool)
        is_edge[[0, -1]] = True
        for has in (self._has[name] for name in names if name in self._has):
            is_edge[1:-1] |= has[1:] != has[:-1]
        return list(itertools.pairwise(np.flatnonzero(is_edge).tolist()))

    def of(self, index: int, names: Collection[str]) -> list[str]:
        """Those of these fields that one record has."""
        return [name for name, has in self._has.items() if name in names and has[index]]

    def like_first(self, names: Collection[str]) -> Array:
        """The records that have the same ones of these fields as the first."""
        alike = [has == has[0] for name, has in self._has.items() if name in names]
        return np.flatnonzero(np.all(alike, axis=0))

    def _look_at_table(self, table: pa.Table) -> None:
        from tokenway.rows.arrow import as_array, depth_of

        for name, column in zip(table.column_names, table.columns, strict=True):
            self._has[name] = as_array(column.is_valid()).view(bool)
            if depth_of(column.type):
                self.lists.add(name)

    def _look_at_dicts(self, records: Records) -> None:
        for index, value in enumerate(records.values):
            try:
                record = as_record(value, is_text=records.is_text)
            except DataError as error:
                raise RowError(index, error) from None
            for name, field in record.items():
                if name not in self._has:
                    self._has[name] = np.zeros(self._count, bool)
                self._has[name][index] = field is not None
                if type(field) is list and name not in self.lists and _starts_with_number(field):
                    self.lists.add(name)


def _starts_with_number(value: object) -> bool:
    """Or is empty. Python writes None for a number that is missing."""
    if isinstance(value, list):
        return not value or _starts_with_number(value[0])
    return isinstance(value, int | float | None)


def columns_of(records: Records, names: Iterable[str]) -> Columns:
    """These fields, which every record has."""
    if not isinstance(records.values, TableRows):
        return {name: records.field(name) for name in names}
    from tokenway.rows.arrow import columns_in

    return columns_in(records.values.table, names)


def text_column(records: Records, name: str) -> Ragged:
    """A column of strings, as UTF-8."""
    from tokenway.rows.arrow import is_text, text_of

    if not isinstance(records.values, TableRows) or not is_text(records.values.table[name].type):
        raise RowError(0, DataError(f"{name} is not a table's column of strings, as the first was", "Make them alike."))
    return text_of(records.values.table[name], name)[1]


def recorded_digest(records: Records, name: str) -> str | None:
    """What `convert` wrote of the tokenizer or the template that made these rows."""
    metadata = records.values.table.schema.metadata if isinstance(records.values, TableRows) else None
    return (metadata or {}).get(f"tokenway.{name}".encode(), b"").decode(errors="replace") or None


def recorded_schema(records: Records) -> Schema | None:
    """What `convert` wrote beside these rows. A column of single values that it does not describe is an extra."""
    if not isinstance(records.values, TableRows):
        return None
    from tokenway.rows.arrow import depth_of, is_text, numbers_of, schema_in

    table = records.values.table
    if (schema := schema_in(table.schema)) is None:
        return None
    fields = dict(schema.fields)
    for name, column in zip(table.column_names, table.columns, strict=True):
        if name not in fields and is_text(column.type):
            fields[name] = KEPT_TEXT
        elif name not in fields and depth_of(column.type) == 0:
            fields[name] = numbers_of(column[:0], name)[0]._replace(is_extra=True)
    return dataclasses.replace(schema, fields=fields)
