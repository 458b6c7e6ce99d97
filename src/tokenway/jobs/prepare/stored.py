"""Which files a store holds already, under any name. Each file is looked up, never compared with all the others."""

from __future__ import annotations

import collections
import contextlib
import functools
import os
import re
import shutil
from collections.abc import Iterable, Iterator, Sequence

import xxhash

from tokenway.core.errors import DataError
from tokenway.core.files.checksums import digest
from tokenway.core.files.urls import Url, at_once, stats_of
from tokenway.jobs.prepare.collect import ChangedError
from tokenway.jobs.workers import Mapper
from tokenway.sources.options import ReadOptions
from tokenway.sources.readers.inputs import STANDARD_INPUT, Input
from tokenway.sources.readers.plan import Planner
from tokenway.sources.readers.segments import Segment, SegmentReader
from tokenway.sources.readers.streams import HEAD_BYTES, open_bytes, read_head
from tokenway.store.native.manifest import Manifest, SourceEntry
from tokenway.store.native.staging import Staging

_LINE_END = re.compile(b"[\r\n]")


def entries_of(sources: Sequence[Input], shard_bytes: int, checksums: list[list[str]]) -> list[SourceEntry]:
    """What a manifest records of the inputs that have just been read."""
    urls = [source.path for source in sources if isinstance(source.path, Url)]
    _check_not_replaced(urls)

    def entry(number: int) -> SourceEntry:
        return _entry_of(sources[number], shard_bytes, checksums[number])

    numbers = range(len(sources))
    return at_once(entry, numbers) if urls else list(map(entry, numbers))


def _check_not_replaced(urls: list[Url]) -> None:
    """A URL is read in many requests, which could have met different files."""
    for url, now in zip(urls, stats_of(urls), strict=True):
        then = url.stat()
        if not now or then.st_size != now.st_size or (then.version and now.version and then.version != now.version):
            remedy = "Once it no longer changes, run the same command with overwrite=True (--overwrite)."
            raise DataError("this file was replaced or deleted while it was being read", remedy, str(url))


def _entry_of(source: Input, shard_bytes: int, checksums: list[str]) -> SourceEntry:
    entry = SourceEntry(
        name=source.name,
        format=source.format,
        size=source.size,
        start=_start_of(source) if source.format != "records" else None,
        shard_bytes=shard_bytes,
        checksum=digest(checksums),
    )
    if source.is_compressed:
        entry["unpacked_start"] = _facts(_head(source))
    return entry


def checksums_of(
    inputs: Iterable[Iterable[Segment]], options: ReadOptions, mapper: Mapper, *, keeps_spools: bool = False
) -> dict[int, str]:
    """By each one's place in `inputs`. The workers are started only once."""
    parts: dict[int, list[str]] = {}

    def numbered() -> Iterator[tuple[int, Segment]]:
        for number, segments in enumerate(inputs):
            parts[number] = []
            yield from ((number, segment) for segment in segments)

    with contextlib.closing(mapper(functools.partial(_checksum, options, keeps_spools), numbered())) as results:
        for number, checksum in results:
            parts[number].append(checksum)
    return {number: digest(checksums) for number, checksums in parts.items()}


def _checksum(options: ReadOptions, keeps_spool: bool, numbered: tuple[int, Segment]) -> tuple[int, str]:
    number, segment = numbered
    checksum = SegmentReader(segment, options).checksum()
    if segment.spool and not keeps_spool:
        segment.spool.unlink()
    return number, checksum


class StoredFiles:
    def __init__(self, base: Manifest, planner: Planner, mapper: Mapper, stage: Staging) -> None:
        self._planner, self._mapper, self._stage = planner, mapper, stage
        self._paths = {os.path.realpath(one["name"]) for one in base.sources if one["name"] != STANDARD_INPUT}
        # By size, format and start: each size of shard, with the checksums of the files that were cut so.
        self._checksums: dict[object, dict[int, set[str]]] = collections.defaultdict(dict)
        self._by_start: dict[tuple[int, str | None], SourceEntry] = {}
        self._sizes_by_name: dict[str, set[int]] = collections.defaultdict(set)
        gave_rows = {stretch.source for shard in base.shards for stretch in shard.stretches}
        for number, one in enumerate(base.sources):
            if "checksum" in one:
                alike = self._checksums[one["size"], one["format"], one.get("start")]
                alike.setdefault(one["shard_bytes"], set()).add(one["checksum"])
            if number in gave_rows:  # A header alone is the start of many files.
                size = min(one["size"], HEAD_BYTES)
                self._by_start[size, one.get("start")] = self._by_start[one.get("unpacked_start", (0, None))] = one
                self._sizes_by_name[one["name"].rpartition("/")[2]].add(size)

    def lacking(self, sources: Sequence[Input]) -> list[Input]:
        """The files to add. One that has changed or grown since it was stored is an error."""
        held = self._held(sources)
        new = []
        for number, source in enumerate(sources):
            if number in held:
                continue
            if os.path.realpath(source.name) in self._paths:
                raise ChangedError(f"the input {source.name} has changed", self._stage.out)
            earlier = self._earlier_form(source)
            if earlier is None:
                new.append(source)
            elif not self._is_copy(source, earlier):
                cause = (
                    f"it starts as the stored {earlier['name']} does, so that has changed or grown, or is packed anew"
                )
                remedy = "Append only the new records, or start afresh with overwrite=True (--overwrite)."
                raise DataError(cause, remedy, source.name)
        return new

    def _held(self, sources: Sequence[Input]) -> set[int]:
        """The places of those that the store has, byte for byte."""
        trials = [
            (number, target, checksums)
            for number, source in enumerate(sources)
            for start in (_start_of(source), None)
            for target, checksums in self._checksums.get((source.size, source.format, start), {}).items()
        ]
        cuts = (self._planner.segments(sources[number], target) for number, target, _ in trials)
        found = checksums_of(cuts, self._planner.options, self._mapper) if trials else {}
        return {number for trial, (number, _, checksums) in enumerate(trials) if found[trial] in checksums}

    def _earlier_form(self, source: Input) -> SourceEntry | None:
        """A stored file with which this one starts. That ended with a line, unless it had the same name."""
        namesakes = self._sizes_by_name.get(source.name.rpartition("/")[2], set())
        for head in {_raw_head(source), _head(source)}:
            ends = {end for line_end in _LINE_END.finditer(head) for end in line_end.span()}
            ends |= {len(head), *namesakes}
            checksum, done = xxhash.xxh3_64(), 0
            for end in sorted(end for end in ends if 0 < end <= len(head)):
                checksum.update(head[done:end])
                if found := self._by_start.get((end, checksum.hexdigest())):
                    return found
                done = end
        return None

    def _is_copy(self, source: Input, earlier: SourceEntry) -> bool:
        """Whether the two differ only in their compression."""
        if "unpacked_start" in earlier:  # That shows it only for a small file.
            head = _head(source)
            return len(head) < HEAD_BYTES and _facts(head) == earlier["unpacked_start"]
        if not source.is_compressed:
            return False
        copy = self._stage.scratch.folder / "unpacked"
        with open_bytes(source.path, source.name, "utf-8") as (stream, _), copy.open("wb") as file:
            shutil.copyfileobj(stream, file)
        return bool(self._held([source._replace(size=copy.stat().st_size, path=self._stage.scratch.share(copy))]))


def _raw_head(source: Input) -> bytes:
    with source.path.open("rb") as file:
        return file.read(min(source.size, HEAD_BYTES))


def _head(source: Input) -> bytes:
    return read_head(source.path, source.name, "utf-8")


def _start_of(source: Input) -> str:
    return xxhash.xxh3_64_hexdigest(_raw_head(source))


def _facts(head: bytes) -> tuple[int, str]:
    return len(head), xxhash.xxh3_64_hexdigest(head)
