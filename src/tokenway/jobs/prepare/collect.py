"""Running a plan's shards, carrying on from a stopped run, and putting their results in order."""

from __future__ import annotations

import collections
import contextlib
import json
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

import msgspec

from tokenway.core.errors import DataError
from tokenway.jobs.prepare.shard import Part, ShardJob, ShardResult, ShardTask
from tokenway.jobs.prepare.spellings import check_rare
from tokenway.jobs.workers import Mapper
from tokenway.sources.readers.inputs import Input
from tokenway.sources.readers.plan import Plan
from tokenway.sources.readers.segments import Segment
from tokenway.sources.shapes.converter import MOST_IGNORED
from tokenway.store.native.manifest import COUNTS, Manifest, Shard, Stretch
from tokenway.store.native.staging import Staging


class ChangedError(DataError):
    """The job is not the one that made what the folder holds."""

    def __init__(self, what: str, out: object, *, can_append: bool = False) -> None:
        remedy = "Choose another out, or start afresh with overwrite=True (--overwrite)."
        if can_append:
            remedy = f"To add to it, give append=True (--append). {remedy}"
        super().__init__(f"this folder holds a store, or part of one, but {what}", remedy, str(out))


class Collector:
    """What the shards add up to, on top of the store that is being appended to, if any."""

    def __init__(
        self, stage: Staging, sources: Sequence[Input], base: Manifest | None, *, checks_spellings: bool
    ) -> None:
        self._stage, self._sources, self._checks_spellings = stage, sources, checks_spellings
        self._spelt: Counter[str] = Counter()
        self._records = self._bytes_read = 0  # Of this job alone.
        self._bytes = sum(source.size for source in sources)
        self._first_source = len(base.sources) if base else 0
        self._numbers = {id(source): number for number, source in enumerate(sources)}
        self.shards: list[Shard] = list(base.shards) if base else []
        self.counts = Counter(dict.fromkeys(COUNTS, 0) | (base.counts if base else {}))
        self.filtered: int = base.recognised.get("filtered", 0) if base else 0
        self.notes = Counter(base.notes if base else {})
        self.checksums: list[list[str]] = [[] for _ in sources]
        self.ignored = dict.fromkeys(base.recognised["ignored"] if base else ())
        self._lines_read = 0

    def run(
        self, job: ShardJob, plan: Plan, mapper: Mapper, may_redo: bool, advance: Callable[[int, str], None]
    ) -> None:
        sent: collections.deque[ShardTask] = collections.deque()

        def tasks() -> Iterator[ShardTask]:
            for number, segments in enumerate(plan, len(self.shards)):
                sent.append(ShardTask(number, segments, self._earlier(number)))
                yield sent[-1]

        with contextlib.closing(mapper(job, tasks())) as results:
            for result, is_earlier in results:
                task = sent.popleft()
                if not is_earlier:
                    if task.earlier is not None and not may_redo:
                        names = ", ".join(dict.fromkeys(segment.source.name for segment in task.segments))
                        raise ChangedError(f"the contents of {names} have changed", self._stage.out)
                    self._stage.keep(task.number, result.shard, result.to_json())
                self._add(task.segments, result)
                totals = f"{self.counts['rows']:,} rows, {self.counts['tokens']:,} tokens"
                size = sum(segment.size for segment in task.segments)
                advance(size, totals)
                self._bytes_read += size
                if self._bytes_read < self._bytes:
                    self._check_spellings(self._bytes_read / self._bytes)
        self._check_spellings(1)

    def _check_spellings(self, share_read: float) -> None:
        if self._checks_spellings:
            check_rare(self._spelt, self._records, share_read, ", ".join(source.name for source in self._sources[:3]))

    def _earlier(self, number: int) -> ShardResult | None:
        try:
            result = ShardResult.from_json(self._stage.result_of(number) or b"")
        except (OSError, json.JSONDecodeError, UnicodeError, msgspec.ValidationError, TypeError, KeyError):
            return None
        return result if result.shard is None or self._stage.holds(result.shard) else None

    def _add(self, segments: Sequence[Segment], result: ShardResult) -> None:
        """Results come in order, so here each range of bytes learns the line at which it began."""
        self.counts.update(result.counts)
        filtered = self.counts.pop("filtered", 0)  # Older releases refuse a manifest that has more counts.
        self.filtered += filtered
        self._spelt.update(result.spelt)
        self._records += result.counts.get("records", 0) - filtered
        for segment, part in zip(segments, result.parts, strict=True):
            line_base = self._lines_read if segment.unit == "bytes" and segment.start else segment.start
            self._lines_read = line_base + part.lines_read
            source = self._numbers[id(segment.source)]
            self.checksums[source].append(part.checksum)
            if len(self.ignored) < MOST_IGNORED:
                self.ignored |= dict.fromkeys(part.ignored)
            if result.shard and part.rows:
                result.shard.stretches.append(Stretch(self._first_source + source, part.rows, line_base))
            self._report(segment.source.name, line_base, part)
            if segment.spool:
                segment.spool.unlink()
        if result.shard:
            self.shards.append(result.shard)

    def _report(self, file: str, line_base: int, part: Part) -> None:
        self.notes.update(remark for _, remark in part.notes)
        entries: dict[str, list[dict[str, object]]] = {
            "notes": [{"file": file, "line": line_base + line, "note": remark} for line, remark in part.notes],
            "rejects": [
                {"file": file, "line": line_base + n, "reason": why, "record": raw} for n, why, raw in part.rejects
            ],
        }
        for name, listed in entries.items():
            if listed:
                self._stage.report(name, "".join(json.dumps(entry, default=str) + "\n" for entry in listed).encode())
