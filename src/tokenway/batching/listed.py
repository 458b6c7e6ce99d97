"""A list of dicts, as a view."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import Any

import numpy as np
import xxhash

from tokenway.batching.dicts import Parsed
from tokenway.batching.options import checked_ids
from tokenway.batching.pieces import OBJECT, Pieces, count_labels, sum_by
from tokenway.batching.view import View
from tokenway.core.ragged import Array
from tokenway.core.schema import Schema


class Listed(View):
    """Rows that were copied once into ragged arrays."""

    def __init__(self, parsed: Parsed, special_ids: Iterable[int] | None = None) -> None:
        special = checked_ids(() if special_ids is None else special_ids)
        self._remake = functools.partial(Listed, parsed, special)
        self._parsed, self._values, self._bounds = parsed, parsed.values, parsed.bounds
        self.schema = Schema(parsed.kind, parsed.fields, special_ids=special)
        self.is_packed, self.is_joined = parsed.bounds is not None, parsed.is_joined

    def __len__(self) -> int:
        return len(next(iter(self._values.values()))) if self._bounds is None else len(self._bounds) - 1

    def pieces(self, indices: Array, epoch: int = 0) -> Pieces:
        return self._parsed.pieces(indices)

    def count(self, indices: Array, epoch: int = 0, is_shifted: bool = False) -> Array:
        if self.is_joined:
            return count_labels(self.pieces(indices), skips_first=True, is_shifted=is_shifted)
        return self._trained[indices]

    def sizes(self, indices: Array | None = None, epoch: int = 0) -> Array:
        return self._sizes if indices is None else self._sizes[:, indices]

    @functools.cached_property
    def _sizes(self) -> Array:
        sizes = np.stack([self._values[names[0]].lengths for names in self.schema.sequences])
        return sizes if self._bounds is None else sum_by(sizes.sum(axis=0), self._bounds)[None]

    @functools.cached_property
    def _trained(self) -> Array:
        if self.schema.kind == "sentences" and "labels" in self._values:
            return np.ones(len(self), np.int64)
        return sum_by(self.schema.count_trained(self._values), self._bounds)

    def _identity(self) -> list[Any]:
        checksum = xxhash.xxh3_64(b"" if self._bounds is None else self._bounds.tobytes())
        for name, field in sorted(self.schema.fields.items()):
            if field.dtype != OBJECT:  # Equal values don't always pickle alike.
                checksum.update(self._values[name].offsets.data)
                checksum.update(self._values[name].values.astype(field.dtype).data)
        return ["list", checksum.hexdigest()]
