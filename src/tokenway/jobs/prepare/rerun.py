"""Comparing a job with the one that made a store, or that was stopped on the way."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import orjson

from tokenway.core.errors import DataError, brief
from tokenway.core.files.checksums import file_facts
from tokenway.core.files.locations import Location
from tokenway.jobs.prepare.collect import ChangedError
from tokenway.jobs.workers import Mapper
from tokenway.store.native.manifest import Manifest
from tokenway.store.native.staging import Staging

_CAN_BE_RELAXED = [("on_error", "error"), ("fast", False)]  # Rows made under these stand under the other value too.
_FINGERPRINTS = {
    "tokenizer": "the tokenizer",
    "chat_template": "the chat template",
    "schema": "what the input holds",
    "where": "where, or something that it uses,",
    "map": "map, or something that it uses,",
}
_NO_FUNCTIONS = {"where": None, "map": None}  # As in a job of a release that had neither.


class DamagedError(DataError):
    """The folder holds this job's store, but not as it was written."""


def check_same(old: Mapping[str, Any], new: Mapping[str, object], out: Location) -> None:
    """An option that a later release added counts as unchanged."""
    as_stored = orjson.loads(orjson.dumps(new, default=list))
    for name, value in as_stored.items():
        if old.get(name, value) == value or (name, old[name]) in _CAN_BE_RELAXED:
            continue
        if name == "inputs":
            has_new = bool(dict(value).keys() - dict(old[name]).keys())
            raise ChangedError(_changed_inputs(old[name], value), out, can_append=has_new)
        if name in _FINGERPRINTS:
            raise ChangedError(f"{_FINGERPRINTS[name]} has changed", out)
        raise ChangedError(f"{name} was {brief(old[name])} and is now {brief(value)}", out)


def options_of(base: Manifest, ignore: Sequence[str], append: bool) -> dict[str, object]:
    """A store's, to compare with. `ignore` may grow by what new input needs, or by what the store never used."""
    options = {"system": None, "ignore": [], "special_tokens": [], **_NO_FUNCTIONS, **base.options}
    added = {*ignore} - {*options["ignore"]}
    if {*ignore} >= {*options["ignore"]} and (append or added <= {*base.recognised["ignored"]}):
        del options["ignore"]
    return options


def _changed_inputs(old: list[tuple[str, int]], new: list[tuple[str, int]]) -> str:
    before, after = dict(old), dict(new)
    changes = [f"the input {name} is new" for name in after if name not in before]
    changes += [f"the input {name} is left out" for name in before if name not in after]
    changes += [f"the input {name} has changed" for name, size in after.items() if before.get(name, size) != size]
    return changes[0] if changes else "the order of the inputs has changed"


def claim(stage: Staging, identity: Mapping[str, object], base: Manifest | None, overwrite: bool) -> bool:
    """Keep a stopped run's shards if this is the same job. Returns whether one whose input changed may be redone."""
    identity = {**identity, "the store": base and base.fingerprint()}
    old, has_failed = stage.stopped_job()
    try:
        check_same(_NO_FUNCTIONS | old if old else {}, identity, stage.out)
    except ChangedError:
        if overwrite or has_failed:  # After an error, correcting the input is what the caller was told to do.
            old = None
        elif base:
            remedy = f"Run that command again to finish it, or delete {stage.hidden} to give it up."
            raise DataError("another append to this store was stopped", remedy, str(stage.out)) from None
        else:
            raise
    stage.start_job(identity, keeps_shards=old is not None)
    return overwrite or has_failed


def check_sound(base: Manifest, mapper: Mapper, out: Location) -> None:
    """A store is not up to date if its files were damaged since."""
    files = {out / name: facts for name, facts in base.files().items()}
    with contextlib.closing(mapper(file_facts, files)) as results:
        for (path, written), found in zip(files.items(), results, strict=True):
            if found != written:
                cause = "the store is damaged: this file's checksum is not the one that it was written with"
                raise DamagedError(cause, "Make it again with overwrite=True (--overwrite).", str(path))
