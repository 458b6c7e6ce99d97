"""The n-grams of held-out data, and finding them in other rows."""

from __future__ import annotations

import numpy as np

from tokenway.core.jit import kernel, pointer, subroutine
from tokenway.core.ragged import Array, Ragged
from tokenway.jobs.curate.scanning import MULTIPLIER, hashes_of, runs, sequences_of
from tokenway.rows.located import Spans
from tokenway.views.view import View

_FILTER_BITS = 32  # For each n-gram, at least. So at most one position in 32 is looked up in vain.
_NGRAM = np.dtype(
    [("start", np.int64), ("lead", np.int32), ("length", np.int32), ("rows", np.int64), ("last", np.int64)]
)


class NGrams:
    """Each stretch of the held-out `sequences` that has `n` tokens that are their own, and not boilerplate.

    Boilerplate between those tokens must match too, but doesn't count. A sequence with fewer tokens of its own stands
    whole, and one of under `n` tokens in all has no n-gram.

    Attributes:
        starts, stops: where each stretch lies in the sequences' values.
        owners: each one's sequence.
        numbers: for each, a number that equal stretches share.
    """

    def __init__(self, sequences: Ragged, is_own: Array, n: int) -> None:
        self._ids, self._n = sequences.values, n
        self.starts, self.stops, self.owners, anchors = _stretches(sequences, is_own, n)
        everything = Spans.of(Ragged(self._ids, np.array([0, len(self._ids)])))[np.zeros_like(self.starts)]
        hashes = hashes_of([everything.within(self.starts, self.stops - self.starts)])
        _, distinct, numbers = np.unique(hashes, return_index=True, return_inverse=True)
        keys = np.empty(len(distinct), np.uint64)
        _keys_at(self._ids, anchors[distinct], n, keys)
        order = np.argsort(keys)
        self._keys, self.numbers, distinct = keys[order], np.argsort(order)[numbers], distinct[order]
        self._table = np.zeros(len(distinct), _NGRAM)
        self._table["start"], self._table["length"] = self.starts[distinct], (self.stops - self.starts)[distinct]
        self._table["lead"] = (anchors - self.starts)[distinct]
        bits = max(len(distinct) * _FILTER_BITS, 1 << 16).bit_length()
        self._shift, self._filter = np.uint64(64 - bits), np.zeros(1 << bits - 3, np.uint8)
        slots = self._keys >> self._shift
        np.bitwise_or.at(self._filter, slots >> 3, (1 << (slots & 7)).astype(np.uint8))

    def find(self, view: View, rows: Array, tokens: Array) -> tuple[Array, Array]:
        """Those of `rows`, with so many `tokens`, that hold a stretch; and how many rows hold each."""
        is_found, table = np.zeros(len(rows), np.bool_), self._table
        table["rows"], table["last"] = 0, -1
        index = (self._filter, self._shift, self._keys, table, self._ids)
        power = np.uint64(pow(int(MULTIPLIER), self._n, 2**64))
        for run in runs(tokens):
            parts = list(sequences_of(view, rows[run]))
            places = run.start + np.concatenate([places for _, places in parts])
            order = np.argsort(places, kind="stable")  # A row's sequences stand together, so that it counts once.
            spans = Spans.concatenate([spans for spans, _ in parts])[order]
            _scan(spans.addresses, spans.lengths, spans.dtype.type, places[order], self._n, power, index, is_found)
        return rows[is_found], table["rows"][self.numbers]


def _stretches(sequences: Ragged, is_own: Array, n: int) -> tuple[Array, Array, Array, Array]:
    """Each one's start, its stop, its sequence, and the start of the `n` tokens in it by which it is looked up."""
    own = Ragged(np.arange(len(is_own)), sequences.offsets).select(is_own)
    owners = np.arange(len(own)).repeat(own.lengths)
    firsts = np.flatnonzero(np.arange(len(owners)) + n <= own.offsets[owners + 1])
    starts, stops = own.values[firsts], own.values[firsts + n - 1] + 1
    whole = np.flatnonzero((own.lengths < n) & (sequences.lengths >= n))
    begins, ends = sequences.offsets[whole], sequences.offsets[whole + 1]
    # These all begin alike, with a template's words. Looked up by those, each would be compared with every chat.
    anchors = np.minimum(np.append(own.values, len(is_own))[own.offsets[whole]], ends - n)
    return (
        np.append(starts, begins),
        np.append(stops, ends),
        np.append(owners[firsts], whole),
        np.append(starts, anchors),
    )


@kernel
def _keys_at(ids: Array, starts: Array, n: int, keys: Array) -> None:
    """The hash that `_scan` rolls along."""
    for number in range(len(keys)):
        key = np.uint64(0)
        for token in ids[starts[number] : starts[number] + n]:
            key = (key + np.uint64(token)) * MULTIPLIER
        keys[number] = key


@kernel
def _scan(
    addresses: Array,
    lengths: Array,
    dtype: type,
    rows: Array,
    n: int,
    power: np.uint64,
    index: tuple[Array, np.uint64, Array, Array, Array],
    is_found: Array,
) -> None:
    """A token costs two products and one bit of the filter. Only where that is set are ids compared."""
    bits, shift, keys, table, held_out = index
    for number in range(len(lengths)):
        ids, key, row = pointer(addresses[number], dtype), np.uint64(0), rows[number]
        for place in range(min(n - 1, lengths[number])):
            key = (key + np.uint64(ids[place])) * MULTIPLIER
        for start in range(lengths[number] - n + 1):
            key = (key + np.uint64(ids[start + n - 1])) * MULTIPLIER
            slot = key >> shift
            if bits[slot >> np.uint64(3)] >> (slot & np.uint64(7)) & np.uint64(1):
                entry = _first_not_below(keys, key)
                while entry < len(keys) and keys[entry] == key:
                    ngram = table[entry]
                    first, length = start - ngram.lead, ngram.length
                    if ngram.last != row and first >= 0 and first + length <= lengths[number]:
                        same = 0
                        while same < length and ids[first + same] == held_out[ngram.start + same]:
                            same += 1
                        if same == length:
                            is_found[row], ngram.last = True, row
                            ngram.rows += 1
                    entry += 1
            key -= np.uint64(ids[start]) * power


@subroutine
def _first_not_below(keys: Array, key: np.uint64) -> int:
    low, high = 0, len(keys)
    while low < high:
        middle = (low + high) >> 1
        if keys[middle] < key:
            low = middle + 1
        else:
            high = middle
    return low
