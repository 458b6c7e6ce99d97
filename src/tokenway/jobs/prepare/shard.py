"""The unit of work in `prepare`: one shard, from its segments of input to its files."""

from __future__ import annotations

import contextlib
import json
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tokenway.core.errors import DataError
from tokenway.core.files.locations import Location
from tokenway.jobs.prepare.cross_check import CrossCheck
from tokenway.jobs.prepare.encoders.base import Rows, StopError
from tokenway.jobs.prepare.encoders.table import encoder_for
from tokenway.jobs.prepare.settings import Recipe
from tokenway.jobs.prepare.spellings import STAYED_TEXT, count_spelt
from tokenway.jobs.prepare.survey import around_errors
from tokenway.jobs.workers import with_stack_room
from tokenway.rows.overflow import fit, longest
from tokenway.sources.readers.segments import Segment, SegmentReader
from tokenway.sources.records import Bad, Records, renumbered
from tokenway.sources.shapes.kept import column_name
from tokenway.sources.shapes.unused import UnusedFieldError
from tokenway.store.native.manifest import Shard
from tokenway.store.native.writer import ShardWriter
from tokenway.text.tokenizer.tokenizer import Tokenizer

_DONE_TO_ROW = {"error": "kept", "drop": "kept", "truncate": "truncated", "cut": "cut", "split": "split"}


class Part(NamedTuple):
    """What came of one segment. Lines count from its start.

    Attributes:
        notes: a line and a remark.
        rejects: a line, the reason and the record.
        ignored: the fields that were not used.
    """

    checksum: str
    rows: int
    lines_read: int
    notes: list[tuple[int, str]]
    rejects: list[tuple[int, str, object]]
    ignored: list[str]


class ShardResult(NamedTuple):
    """`shard` is None where the segments gave no row. `spelt` is from `count_spelt`."""

    shard: Shard | None
    parts: list[Part]
    counts: dict[str, int]
    spelt: dict[str, int]

    def to_json(self) -> str:
        return json.dumps([self.shard and vars(self.shard), self.parts, self.counts, self.spelt], default=str)

    @classmethod
    def from_json(cls, text: bytes) -> ShardResult:
        shard, parts, counts, spelt = json.loads(text)
        return cls(shard and Shard.parse(shard), [Part(*part) for part in parts], counts, spelt)


class ShardTask(NamedTuple):
    """`earlier` is what a stopped run made of this shard."""

    number: int
    segments: Sequence[Segment]
    earlier: ShardResult | None


class ShardJob:
    """Callable in any process that sees `folder` and the input. The bytes depend on the task and the recipe alone."""

    def __init__(self, folder: Location, recipe: Recipe, tokenizer: Tokenizer, is_fast: bool) -> None:
        self._folder, self._recipe, self._tokenizer, self._is_fast = folder, recipe, tokenizer, is_fast
        self._request, self._schema = recipe.request, recipe.schema
        encoder = encoder_for(recipe.start)
        tokenizer = tokenizer.meaning(self._request.special_tokens or ())
        self._encoder = encoder(recipe, tokenizer, is_plain=not is_fast)
        self._check = CrossCheck(encoder(recipe, tokenizer, is_plain=True)) if is_fast else None

    @with_stack_room
    def __call__(self, task: ShardTask) -> tuple[ShardResult, bool]:
        """The result, and whether it is the earlier one, which holds if the input is unchanged."""
        if task.earlier is not None:
            checksums = [SegmentReader(segment, self._request).checksum() for segment in task.segments]
            if checksums == [part.checksum for part in task.earlier.parts]:
                return task.earlier, True
        self._encoder.tokenizer.expect(sum(segment.size for segment in task.segments if segment.unit != "rows"))
        counts: Counter[str] = Counter()
        spelt: Counter[str] = Counter()
        with ShardWriter(self._folder, task.number, self._schema) as writer:
            parts = [self._write_segment(segment, writer, counts, spelt) for segment in task.segments]
            counts.update(rows=writer.rows, tokens=writer.tokens, trained_tokens=writer.trained_tokens)
            return ShardResult(writer.close() if writer.rows else None, parts, dict(counts), dict(spelt)), False

    def check(self, records: Records) -> None:
        """Raises `RowError` for a bad record, and writes nothing. What stops the whole job is left for later."""
        with contextlib.suppress(StopError):
            self._fitted(self._encoder.encode(records))

    def _write_segment(self, segment: Segment, writer: ShardWriter, counts: Counter[str], spelt: Counter[str]) -> Part:
        reader, rows_before = SegmentReader(segment, self._request), writer.rows
        notes: list[tuple[int, str]] = []
        rejects: list[tuple[int, str, object]] = []

        def add_reject(line: int, reason: str, record: object) -> None:
            if segment.unit == "rows" and isinstance(record, dict):  # A column that was not read is None.
                record = {name: value for name, value in record.items() if value is not None}
            rejects.append((line, reason, record.text if isinstance(record, Bad) else record))

        def reject(error: DataError, line: int, record: object) -> None:
            if self._request.on_error != "skip" or isinstance(error, UnusedFieldError):
                raise reader.placed(error, line) from None
            add_reject(line, str(error), record)

        def encode(records: Records) -> tuple[Records, Rows]:
            try:
                return records, self._encode(records)
            except StopError as error:
                raise reader.placed(error, int(records.numbers[error.index])) from None

        self._encoder.ignored.clear()
        for batch in reader:
            counts["records"] += len(batch.values)
            for records, rows in around_errors(batch, encode, reject):
                lines = records.numbers
                writer.append(rows.fields, lines[rows.record_of_row], rows.record_of_row)
                if rows.spelt:
                    spelt.update(count_spelt(rows.spelt.values(), self._tokenizer))
                    rows.notes[STAYED_TEXT] = list(rows.spelt)
                for remark, indices in rows.notes.items():
                    notes += [(line, remark) for line in lines.take(indices).tolist()]
                for index in np.flatnonzero(np.bincount(rows.record_of_row, minlength=len(lines)) == 0).tolist():
                    reason = f"dropped: it does not fit {self._request.max_length:,} tokens"
                    add_reject(int(lines[index]), reason, records.values[index])
        notes += [(line, "the header again, which was skipped") for line in reader.repeated_headers]
        counts.update(blank_lines=reader.blank_lines, rejected=len(rejects))
        counts.update(records=reader.filtered, filtered=reader.filtered)
        rejects.sort(key=lambda reject: reject[0])
        rows_written, ignored = writer.rows - rows_before, list(self._encoder.ignored)
        return Part(reader.checksum(), rows_written, reader.lines_read, sorted(notes), rejects, ignored)

    def _encode(self, records: Records) -> Rows:
        rows = self._encoder.encode(records)
        # Each worker loads its own fast engine, here: one inherited by a fork would lose its large pages.
        if self._check and self._encoder.has_fast_path:
            self._check(records, rows)
        fields = dict(rows.fields)
        for name, kept in self._recipe.kept.items():
            column = kept.column(name, records.field(name), are_cells=records.are_cells)
            fields[column_name(name)] = column.take(rows.record_of_row)
        return self._with_warnings(self._fitted(rows._replace(fields=fields)))

    def _with_warnings(self, rows: Rows) -> Rows:
        """What the model will make little of, though nothing was changed."""
        rules, notes = self._schema.rules, dict(rows.notes)
        unknown, most = self._tokenizer.unknown_id, self._tokenizer.definition.max_length
        if unknown not in (None, self._tokenizer.eos_id):
            sequences = (rows.fields[sequence.ids] for sequence in rules.sequences)
            found = np.concatenate([ids.rows_of(np.flatnonzero(ids.values == unknown)) for ids in sequences])
            notes["some of the text became the unknown token"] = np.unique(rows.record_of_row[found])
        if most and not rules.can_split and self._request.max_length is None:
            is_long = longest(rows.fields, self._schema) > most
            notes[f"kept, though over the model's {most:,} tokens"] = rows.record_of_row[is_long]
        return rows._replace(notes=notes)

    def _fitted(self, rows: Rows) -> Rows:
        limit, rule, record_of_row = self._request.max_length, self._request.overflow, rows.record_of_row
        if limit is None or (rule == "split" and "stride" in self._encoder.options):
            return rows
        with renumbered(record_of_row):
            fields, origins, too_long = fit(rows.fields, self._schema, limit, rule)
        is_kept, notes = np.isin(too_long, origins), dict(rows.notes)
        notes[f"dropped: over {limit:,} tokens"] = record_of_row[too_long[~is_kept]]
        notes[f"{_DONE_TO_ROW[rule]}: over {limit:,} tokens"] = record_of_row[too_long[is_kept]]
        for name, field in self._schema.fields.items():
            if field.holds == "spans":
                lost = (rows.fields[name].lengths[origins] - fields[name].lengths) // field.width
                notes["a span was cut off with the end of its text"] = record_of_row[origins].repeat(lost)
        return Rows(fields, record_of_row[origins], notes, rows.spelt)

    def __reduce__(self) -> tuple[object, ...]:
        return ShardJob, (self._folder, self._recipe, self._tokenizer, self._is_fast)
