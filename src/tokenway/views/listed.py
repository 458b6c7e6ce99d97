"""A list of dicts, as a view."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterable

import numpy as np
import xxhash

from tokenway.core.ragged import Array, Ragged
from tokenway.rows.fields import Field
from tokenway.rows.located import Spans
from tokenway.rows.pieces import Pieces, count_labels, sum_by, values_of
from tokenway.rows.reading.columns import checked_ids, pad_nested
from tokenway.rows.reading.dicts import Parsed
from tokenway.rows.schema import Schema
from tokenway.views.view import StoredRow, View


class Listed(View):
    """Rows that were copied once into ragged arrays."""

    def __init__(self, parsed: Parsed, special_ids: Iterable[int] | None = None) -> None:
        special = checked_ids(() if special_ids is None else special_ids)
        self._remake = functools.partial(Listed, parsed, special)
        self._parsed, self._values, self._bounds = parsed, parsed.values, parsed.bounds
        known = parsed.origin or Schema(parsed.kind, {})
        self.schema = dataclasses.replace(
            known, kind=parsed.kind, fields=parsed.fields, special_ids=special or known.special_ids
        )
        target = self.schema.rules.target
        if target and parsed.fields[target].holds == "flags" and not known.classes:  # Filler needs their number.
            self.schema = dataclasses.replace(self.schema, classes=tuple(map(str, range(len(self._values[target][0])))))
        self.form = parsed.form

    def __len__(self) -> int:
        return len(next(iter(self._values.values()))) if self._bounds is None else len(self._bounds) - 1

    def pieces(self, indices: Array, epoch: int = 0) -> Pieces:
        return self._parsed.pieces(indices)

    def count(self, indices: Array, epoch: int = 0, is_shifted: bool = False) -> Array:
        if self.form.is_joined:
            return count_labels(self.pieces(indices), skips_first=True, is_shifted=is_shifted)
        return self._trained[indices]

    def sizes(self, indices: Array | None = None, epoch: int = 0) -> Array:
        return self._sizes if indices is None else self._sizes[:, indices]

    def stored_rows(self, indices: Array, epoch: int = 0) -> list[list[StoredRow]]:
        return [[StoredRow(None, row)] for row in indices.tolist()]

    @functools.cached_property
    def _sizes(self) -> Array:
        sizes = np.stack([self._values[sequence.ids].lengths for sequence in self.schema.rules.sequences])
        return sizes if self._bounds is None else sum_by(sizes.sum(axis=0), self._bounds)[None]

    @functools.cached_property
    def _trained(self) -> Array:
        return sum_by(self.schema.count_trained(self._values), self._bounds)

    def _identity(self) -> list[object]:
        """Saved states fix which fields are hashed whole and which row by row. Extras are left out."""
        rules, fields, all_values = self.schema.rules, self.schema.fields, self._values
        has_both = {"position_ids", "seq_lengths"} <= {*self._parsed.given} and not self._parsed.origin
        if has_both and "position_ids" not in fields:  # They only repeated the lengths, but states count them.
            ids = all_values[rules.sequences[0].ids]
            fields = fields | {"position_ids": Field("int64", "input")}
            all_values = all_values | {"position_ids": Ragged(ids.columns, ids.offsets)}
        sides = [sequence for sequence in rules.sequences if sequence.prefix]
        masks = {f"{side.prefix}attention_mask": side.ids for side in sides}
        checksum = xxhash.xxh3_64(b"" if self._bounds is None else self._bounds.tobytes())
        for name in sorted({*fields, *(masks.keys() & self._parsed.given)}):
            if name in masks:
                for length in self._values[masks[name]].lengths:
                    checksum.update(b"," + np.ones(length, np.int64).tobytes())
                continue
            field, values = fields[name], all_values[name]
            is_plain = field.is_per_token and not field.shape and len(rules.sequences) == 1 and name != "labels"
            is_own = name in rules.fields and field.holds not in ("flags", "places")
            if is_own or (is_plain and (not field.is_extra or name == "token_type_ids")):
                checksum.update(values.offsets.data)
                checksum.update(values.values.astype(field.dtype).data)
            elif not field.is_extra:  # Not the pickles, since equal values don't always pickle alike.
                int_rows = self._parsed.int_rows.get(name, ())
                for row, value in enumerate(values_of(field, Spans.of(values))):
                    array = pad_nested([value], 0, name)
                    checksum.update(b"," + (array.astype(np.int64) if row in int_rows else array).tobytes())
        return ["list", checksum.hexdigest()]
