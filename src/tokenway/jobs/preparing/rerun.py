"""Comparing a job with the one that made a store, or that was stopped on the way."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import orjson

from tokenway.core.errors import brief
from tokenway.jobs.preparing.collect import ChangedError
from tokenway.jobs.workers import Mapper
from tokenway.sources.inputs import Input
from tokenway.sources.options import ReadOptions
from tokenway.sources.plan import Planner
from tokenway.sources.reader import Segment, SegmentReader
from tokenway.store.manifest import digest
from tokenway.store.writer import Staging

_FINGERPRINTS = {"tokenizer": "the tokenizer", "chat_template": "the chat template", "schema": "what the input holds"}


def as_stored(value: Any) -> Any:
    return orjson.loads(orjson.dumps(value, default=list))


def check_same(old: Mapping[str, Any], new: Mapping[str, Any], out: Path) -> None:
    """An option that a later release added counts as unchanged. So does skipping errors where there were none."""
    for name, value in as_stored(new).items():
        if old.get(name, value) == value or (name == "on_error" and old[name] == "error"):
            continue
        if name == "inputs":
            raise ChangedError(_changed_inputs(old[name], value), out)
        told = f"{name} was {brief(old[name])} and is now {brief(value)}"
        raise ChangedError(f"{_FINGERPRINTS[name]} has changed" if name in _FINGERPRINTS else told, out)


def _changed_inputs(old: list[Any], new: list[Any]) -> str:
    before, after = dict(old), dict(new)
    changes = [f"the input {name} is new (to add it, use --append)" for name in after if name not in before]
    changes += [f"the input {name} is left out" for name in before if name not in after]
    changes += [f"the input {name} has changed" for name, size in after.items() if before.get(name, size) != size]
    return changes[0] if changes else "the order of the inputs has changed"


def claim(stage: Staging, identity: Mapping[str, Any], overwrite: bool) -> bool:
    """Keep a stopped run's shards if this is the same job. Returns whether one whose input changed may be redone."""
    old, has_failed = stage.stopped_job()
    try:
        check_same(old or {}, identity, stage.out)
    except ChangedError:
        if not (overwrite or has_failed):  # After an error, correcting the input is what the caller was told to do.
            raise
        old = None
    stage.start_job(identity, keeps_shards=old is not None)
    return overwrite or has_failed


def checksum_of(
    segments: Iterable[Segment], options: ReadOptions, mapper: Mapper, *, keeps_spools: bool = False
) -> str:
    with contextlib.closing(mapper(functools.partial(_checksum, options, keeps_spools), segments)) as checksums:
        return digest(list(checksums))


def _checksum(options: ReadOptions, keeps_spool: bool, segment: Segment) -> str:
    checksum = SegmentReader(segment, options).checksum()
    if segment.spool and not keeps_spool:
        Path(segment.spool).unlink()
    return checksum


def is_stored(source: Input, stored: Sequence[Mapping[str, Any]], planner: Planner, mapper: Mapper) -> bool:
    """Whether a file has the contents of one of these inputs of a store, under any name."""
    alike = [one for one in stored if (one["size"], one["format"]) == (source.size, source.format)]
    checksums = {
        target: checksum_of(planner.segments(source, target), planner.options, mapper)
        for target in {one["shard_bytes"] for one in alike}
    }
    return any(checksums[one["shard_bytes"]] == one["checksum"] for one in alike)
