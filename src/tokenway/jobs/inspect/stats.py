"""What a store holds, in numbers."""

from __future__ import annotations

import itertools
import json
from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple, NotRequired, TypedDict

import numpy as np

from tokenway.core.errors import DataError, check_int, strict_options
from tokenway.core.ragged import Array
from tokenway.jobs.inspect.display import class_name
from tokenway.jobs.stores import as_store
from tokenway.rows.fields import IGNORE, TokenSequence
from tokenway.store.columns.readers import stretches
from tokenway.store.damage import damaged
from tokenway.store.native.manifest import COUNTS
from tokenway.store.store import Store

if TYPE_CHECKING:
    from tokenway.jobs.stores import StoreLike

_VALUES_AT_ONCE = 1 << 20
_BINS = 16
_PLACES_SHOWN = 10
_REASONS_SHOWN = 20

Bin = TypedDict("Bin", {"from": int, "to": int, "rows": int})


class Lengths(TypedDict):
    min: int
    mean: float
    median: int
    p90: int
    p99: int
    max: int


class Note(TypedDict):
    note: str
    count: int
    places: list[str]


class Reject(TypedDict):
    reason: str
    count: int
    places: list[str]


class Waste(TypedDict):
    """The share of padding among the rows that fit `length`, if each is padded to it, and if they are packed."""

    length: int
    rows_too_long: int
    tokens_over: int
    padding_waste: float | None
    packing_waste: float | None


class Stats(TypedDict):
    format: str
    kind: str
    records: int
    rejected: int
    blank_lines: int
    rows: int
    tokens: int
    trained_tokens: int
    trained_share: float
    per_token_fields: list[str]
    lengths: Lengths
    histogram: list[Bin]
    classes: dict[str, int]
    notes: list[Note]
    rejects: list[Reject]
    at_length: NotRequired[Waste]


class _Occurrences(NamedTuple):
    """Each time that a sequence occurs, its length and its row. Most occur once in every row."""

    lengths: Array
    rows: Array | slice


@strict_options
def stats(store: StoreLike, length: int | None = None, *, split: str | None = None) -> Stats:
    """Describe a store or a view.

    The result is JSON data: counts, lengths, classes, what `prepare` changed or rejected, and the waste at a fixed
    `length`.

    Where a row has several sequences, its length is the longest one's.
    """
    store = as_store(store, split)
    if not len(store):
        raise DataError("this holds no row", "Give data that has some.", str(store.path))
    schema = store.schema
    sequences = [_occurrences(store, sequence) for sequence in schema.sequences]
    longest, counts = _longest(sequences, len(store)), _counts(store, sequences)
    least, median, p90, p99, most = np.percentile(longest, [0, 50, 90, 99, 100], method="nearest").tolist()
    report = Stats(
        format=store.format,
        kind=schema.kind,
        records=counts["records"],
        rejected=counts["rejected"],
        blank_lines=counts["blank_lines"],
        rows=counts["rows"],
        tokens=counts["tokens"],
        trained_tokens=counts["trained_tokens"],
        trained_share=counts["trained_tokens"] / max(counts["tokens"], 1),
        per_token_fields=[name for one in schema.sequences for name in one.fields if name not in (one.ids, one.labels)],
        lengths=Lengths(min=least, mean=float(longest.mean()), median=median, p90=p90, p99=p99, max=most),
        histogram=_histogram(longest, least, most),
        classes=_class_counts(store),
        notes=[Note(note=text, count=n, places=places) for text, n, places in _grouped(store, "notes", "note")],
        rejects=[Reject(reason=why, count=n, places=places) for why, n, places in _grouped(store, "rejects", "reason")],
    )
    if length is not None:
        report["at_length"] = _waste(store, sequences, longest, check_int("length", length, 1, 2**31 - 1))
    return report


def _occurrences(store: Store, sequence: TokenSequence) -> _Occurrences:
    if sequence.lengths is None:
        return _Occurrences(store.lengths(sequence.ids), slice(None))
    listed = store.readers[sequence.lengths].read(0, len(store))
    return _Occurrences(listed.values, np.repeat(np.arange(len(store)), listed.lengths))


def _longest(sequences: list[_Occurrences], count: int) -> Array:
    longest = np.zeros(count, np.int64)
    for lengths, rows in sequences:
        if isinstance(rows, slice):
            np.maximum(longest, lengths, out=longest)
        else:
            np.maximum.at(longest, rows, lengths)
    return longest


def _counts(store: Store, sequences: list[_Occurrences]) -> dict[str, int]:
    if store.format == "tokenway":
        return store.manifest.counts
    parts = stretches(store.lengths(store.schema.sequences[0].ids), _VALUES_AT_ONCE)
    trained = sum(int(store.count_trained(np.arange(start, stop)).sum()) for start, stop in parts)
    tokens = sum(int(lengths.sum(dtype=np.int64)) for lengths, _ in sequences)
    counts = {"records": len(store), "rows": len(store), "tokens": tokens, "trained_tokens": trained}
    return dict.fromkeys(COUNTS, 0) | counts


def _histogram(lengths: Array, least: int, most: int) -> list[Bin]:
    edges = np.unique([least, *np.geomspace(max(least, 1), most + 1, _BINS + 1).round().astype(int)]).tolist()
    bins = zip(itertools.pairwise(edges), np.histogram(lengths, edges)[0].tolist(), strict=True)
    return [{"from": low, "to": high - 1, "rows": rows} for (low, high), rows in bins]


def _class_counts(store: Store) -> dict[str, int]:
    if places := store.schema.rules.places:
        answered = int(np.count_nonzero(store.readers[places[-1]].read(0, len(store)).values > 0))
        return {"answer": answered, "no answer": len(store) - answered}
    name = store.schema.rules.target
    if name is None or (field := store.schema.fields[name]).holds == "numbers":
        return {}
    counts: Counter[int] = Counter(dict.fromkeys(range(len(store.classes or ())), 0))
    for start, stop in stretches(store.lengths(name), _VALUES_AT_ONCE):
        labels = store.readers[name].read(start, stop)
        # A span starts with its class.
        classes = labels.columns[labels.values >= 0.5] if field.holds == "flags" else labels.values[:: field.width]
        numbers, found = np.unique(classes[classes != IGNORE], return_counts=True)
        counts.update(dict(zip(numbers.tolist(), found.tolist(), strict=True)))
    return {class_name(number, store.schema): counts[number] for number in sorted(counts)}


def _grouped(store: Store, report: str, key: str) -> list[tuple[str, int, list[str]]]:
    """Each reason with its count and its first places; the rarer ones as one."""
    counts: Counter[str] = Counter()
    places: dict[str, list[str]] = {}
    for text, place in _entries(store, report, key):
        if text not in counts and len(counts) >= _REASONS_SHOWN:
            text = "other reasons"
        counts[text] += 1
        if counts[text] <= _PLACES_SHOWN:
            places.setdefault(text, []).append(place)
    return [(text, count, places[text]) for text, count in counts.items()]


def _entries(store: Store, report: str, key: str) -> Iterator[tuple[str, str]]:
    if store.format == "tokenway" and (name := store.manifest.report(report)):
        with (store.path / name).open("rb") as file:
            try:
                yield from ((str(entry[key]), f"{entry['file']}:{entry['line']}") for entry in map(json.loads, file))
            except (ValueError, KeyError, TypeError, RecursionError):
                raise damaged(store.path / name, "this file can't be read") from None


def _waste(store: Store, sequences: list[_Occurrences], longest: Array, length: int) -> Waste:
    fits = longest <= length
    padded = np.concatenate([lengths[fits[rows]] for lengths, rows in sequences])
    return Waste(
        length=length,
        rows_too_long=int((~fits).sum()),
        tokens_over=sum(int(np.maximum(lengths - length, 0).sum()) for lengths, _ in sequences),
        padding_waste=1 - int(padded.sum()) / (len(padded) * length) if len(padded) else None,
        packing_waste=_packing_waste(store, sequences, length) if store.schema.rules.can_pack else None,
    )


def _packing_waste(store: Store, sequences: list[_Occurrences], length: int) -> float | None:
    """As `pack` would leave it: a long text is split, and any other row that is too long is left out."""
    from tokenway.views.pack import pack  # Imports Numba, which the other figures don't need.

    if store.schema.rules.can_split:
        return 1 - pack(store, length, overflow="split").fill
    if (np.sum([lengths for lengths, _ in sequences], axis=0) > length).all():
        return None
    return 1 - pack(store, length, overflow="drop").fill
