"""Rows held as Python dicts, in the form that the collator gathers from."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import xxhash

from tokenway.core.errors import DataError, brief
from tokenway.core.ragged import Array, Ragged
from tokenway.core.rows import Spans
from tokenway.core.schema import Field, Schema

_FIELDS = ("input_ids", "labels")


def _read_fields(rows: Sequence[Mapping[str, Any]]) -> dict[str, Ragged]:
    """Checked int64 copies of the rows' `input_ids`, and their `labels` if they have any."""
    if isinstance(rows, Mapping) or not len(rows):
        raise DataError(f"rows is {brief(rows)}", "Give a list of dicts, each with input_ids.")
    names = [name for name in _FIELDS if name == "input_ids" or (isinstance(rows[0], Mapping) and name in rows[0])]
    for index, row in enumerate(rows):
        if not isinstance(row, Mapping) or row.keys() - {"attention_mask"} != set(names):
            found = list(row) if isinstance(row, Mapping) else row
            raise DataError(f"it holds {brief(found)}", f"Give each row just the fields {names}.", f"row {index}")
        if "attention_mask" in row and not np.all(np.asarray(row["attention_mask"])):
            raise DataError("its attention_mask shows padding", "Give rows without padding.", f"row {index}")
    return {name: Ragged.from_ids([row[name] for row in rows], name) for name in names}


class ListedRows:
    """A list of rows, copied once into ragged arrays."""

    def __init__(self, rows: Sequence[Mapping[str, Any]]) -> None:
        self._fields = _read_fields(rows)
        self.schema = Schema(
            "chat" if "labels" in self._fields else "text", dict.fromkeys(self._fields, Field("int64"))
        )

    def __len__(self) -> int:
        return len(self._fields["input_ids"])

    @functools.cached_property
    def fingerprint(self) -> str:
        checksum = xxhash.xxh3_64()
        for field in self._fields.values():
            checksum.update(field.offsets.data)
            checksum.update(field.values.data)
        return checksum.hexdigest()

    def lengths(self, field: str) -> Array:
        return self._fields[field].lengths

    def locate(self, indices: Array) -> dict[str, Spans]:
        return {name: Spans.of(field, indices) for name, field in self._fields.items()}

    def count_trained(self, indices: Array) -> Array:
        return self._trained[indices]

    @functools.cached_property
    def _trained(self) -> Array:
        return self.schema.count_trained(self._fields)
