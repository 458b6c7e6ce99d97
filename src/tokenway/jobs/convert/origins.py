"""The files and lines that a converted store's rows came from."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from tokenway.core.ragged import Array
from tokenway.jobs.stores import bases_of, rows_in_bases
from tokenway.store.columns.readers import places_of_each
from tokenway.store.native.contents import NativeContents
from tokenway.store.native.manifest import SourceEntry, Stretch
from tokenway.store.store import Store

_ROWS_AT_ONCE = 1 << 18
_MOST_EXTRA_STRETCHES = 1 << 16  # Beyond one for each file. Each is in the manifest, which every reader loads.


class Origins(NamedTuple):
    """For each row, its number in `sources`, and its line there."""

    sources: list[SourceEntry]
    numbers: Array
    lines: Array

    def stretches(self, start: int, stop: int, first_source: int) -> list[Stretch]:
        """Of a shard with these rows, in a manifest where `sources` begin at `first_source`."""
        numbers = self.numbers[start:stop]
        firsts = np.flatnonzero(np.diff(numbers, prepend=-1))
        runs = zip(numbers[firsts].tolist(), np.diff(firsts, append=len(numbers)).tolist(), strict=True)
        return [Stretch(first_source + number, rows, 0) for number, rows in runs]


def own_rows(store: Store) -> Origins:
    """The input itself as the source, with its rows for lines."""
    source = SourceEntry(name=str(store.path), format="records", size=0)
    return Origins([source], np.zeros(len(store), np.int32), np.arange(1, len(store) + 1))


def original_lines(store: Store) -> Origins | None:
    """What the stores behind an input record. None if one has no manifest, or if a manifest can't hold the result."""
    bases = [base.contents for base in bases_of(store) if isinstance(base.contents, NativeContents)]
    if len(bases) < len(bases_of(store)):
        return None
    listed = [base.manifest.sources for base in bases]
    # With no size or checksum, since only some of a file's rows may be here.
    sources = [SourceEntry(name=one["name"], format=one["format"], size=0) for own in listed for one in own]
    firsts = np.cumsum([0, *map(len, listed)])
    found, changes = Origins(sources, *np.empty((2, len(store)), np.int32)), 0
    for start in range(0, len(store), _ROWS_AT_ONCE):
        rows = np.arange(start, min(start + _ROWS_AT_ONCE, len(store)))
        if (stored := rows_in_bases(store, rows)) is None:
            return None
        for base, here in places_of_each(stored[0]):
            numbers, lines = bases[base].sources(stored[1][here])
            if lines.max() > np.iinfo(np.int32).max:
                return None
            found.numbers[start + here], found.lines[start + here] = firsts[base] + numbers, lines
        changes += int(np.count_nonzero(np.diff(found.numbers[rows])))
        if changes > len(sources) + _MOST_EXTRA_STRETCHES:
            return None
    return found
