"""The output of a job over a file, while it grows, and what a stopped or finished job leaves for the next run."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import msgspec
import xxhash

from tokenway.core.errors import DataError
from tokenway.core.files.checksums import digest
from tokenway.core.files.folders import private_folder
from tokenway.core.files.locations import Location
from tokenway.core.files.publish import Draft, publish_file
from tokenway.core.files.urls import Url

_BLOCK_BYTES = 1 << 20


class State(msgspec.Struct):
    """How far a job has come.

    Attributes:
        settings: all that the output depends on, by the name that a message gives it.
        date: what a template that asks for the time is told.
        default_budget: the `max_batch_tokens` of the first run that was given none.
        stretches, prompts: how many are done.
        size, checksum: of their lines.
        tokens, finish_reasons: the counts in those.
    """

    seed: int
    date: str
    default_budget: int | None = None
    settings: dict[str, str] = {}
    stretches: int = 0
    prompts: int = 0
    size: int = 0
    checksum: str = ""
    tokens: int = 0
    finish_reasons: dict[str, int] = {}


def draft_for(out: Location) -> Draft:
    """A file in a bucket can't grow, so it is written on this machine first."""
    if isinstance(out, Url):
        return Draft(private_folder("jobs", "Set TMPDIR to a folder of your own."), digest(str(out)))
    return Draft(out.parent, out.name)


def move(path: Path, target: Location) -> None:
    if isinstance(target, Url):
        target.upload(path)
        path.unlink()
    else:
        path.replace(target)


class Output:
    """Lines grow in the folder `hidden`, and become `out` once they are complete.

    Attributes:
        earlier: the state of the last run, if it left one.
        is_finished: that run made `out`.
    """

    def __init__(self, out: Location, hidden: Path, *, overwrite: bool) -> None:
        self._out, self._lines, self._overwrite = out, hidden / "lines.jsonl", overwrite
        self._stopped, self._finished = hidden / "job.json", out.with_name(f".{out.name}.job.json")
        self.is_finished = out.exists() and out.stat().st_size > 0 and not overwrite
        self.earlier = _read(self._finished if self.is_finished else self._stopped)
        if self.is_finished and not (self.earlier and self.earlier.checksum == _checksum(out).hexdigest()):
            raise DataError("this file exists", "Choose another out, or add --overwrite (overwrite=True).", str(out))

    def can_go_on(self, settings: dict[str, str], seed: int | None) -> bool:
        """Whether `earlier` is this job's. Another's results are dropped only with `overwrite`."""
        if self.earlier is None:
            return False
        changed = [name for name in settings if settings[name] != self.earlier.settings.get(name)]
        changed += ["seed"] * (seed not in (None, self.earlier.seed))
        has_results = self.is_finished or (self._lines.exists() and self._lines.stat().st_size > 0)
        if changed and has_results and not self._overwrite:
            verb = "finished" if self.is_finished else "stopped"
            cause = f"a job has {verb} here, but with other settings: {', '.join(changed)}"
            raise DataError(cause, "Put those back, or start again with --overwrite (overwrite=True).", str(self._out))
        return not changed

    @contextlib.contextmanager
    def writing(self, state: State) -> Iterator[None]:
        """Go on after the lines that `state` counts. If they are damaged, it is set back to the start."""
        if isinstance(self._finished, Url) and not self._finished.exists():
            publish_file(self._finished, [msgspec.json.encode(state)])  # If the bucket refuses, it should do so now.
        with self._lines.open("ab") as file:
            file.truncate(state.size)
            self._file: BinaryIO = file
            self._sum = _checksum(self._lines)
            if self._sum.hexdigest() != state.checksum:
                state.stretches = state.prompts = state.size = state.tokens = 0
                state.finish_reasons = {}
                file.truncate(0)
                self._sum.reset()
            self.save(state)
            yield
        publish_file(self._finished, [msgspec.json.encode(state)])
        move(self._lines, self._out)
        self._stopped.unlink()

    def write(self, line: str) -> None:
        data = f"{line}\n".encode()
        self._file.write(data)
        self._file.flush()
        self._sum.update(data)

    def save(self, state: State) -> None:
        """Note that all lines so far are done."""
        os.fsync(self._file.fileno())
        state.size, state.checksum = self._lines.stat().st_size, self._sum.hexdigest()
        publish_file(self._stopped, [msgspec.json.encode(state)])


def _read(path: Location) -> State | None:
    try:
        return msgspec.json.decode(path.read_bytes(), type=State)
    except FileNotFoundError:
        return None
    except msgspec.DecodeError as error:
        raise DataError(f"this note of an earlier job is damaged: {error}", "Delete it.", str(path)) from None


def _checksum(path: Location) -> xxhash.xxh3_64:
    checksum = xxhash.xxh3_64()
    with path.open("rb") as file:
        while block := file.read(_BLOCK_BYTES):
            checksum.update(block)
    return checksum
