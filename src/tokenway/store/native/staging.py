"""A store while it is being written: a draft that keeps a stopped job's finished shards."""

from __future__ import annotations

import contextlib
import json
import shutil
import time
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import msgspec
import orjson

from tokenway.core.errors import DataError
from tokenway.core.files.checksums import FileFacts, digest, file_facts, write_file
from tokenway.core.files.folders import names_in, remove, sync, temporary_folder
from tokenway.core.files.locations import Location
from tokenway.core.files.publish import Draft
from tokenway.core.files.scratch import Scratch
from tokenway.core.files.urls import Url, UrlError, at_once
from tokenway.store.native.claim import DONE, Claim, LostError
from tokenway.store.native.manifest import MANIFEST, OUR_NAMES, Manifest, Shard

_SECONDS_BETWEEN_CHECKS = 30  # A run that has lost should not work on for hours.
_announce: ContextVar[Callable[[bytes], None]] = ContextVar("announce", default=lambda manifest: None)


class _Job(msgspec.Struct):
    """`tags` name the markers that count for it: its own, and those of the runs that it carries on."""

    identity: dict[str, Any]
    tags: list[str]
    has_failed: bool = False


class Staging:
    """One run's work on the store `out`.

    Attributes:
        hidden: the folder in `out` that has a marker for each finished shard. On a disk the shards wait there too.
        scratch: this run's own, so that neither a straggler nor another job can write over anything.
        shard_folder: for `ShardWriter`. A bucket can't rename, so there shards go straight to their places.
    """

    def __init__(self, claim: Claim, scratch: Scratch) -> None:
        self._claim, self.out, self.hidden, self.scratch = claim, claim.out, claim.hidden, scratch
        self.shard_folder = self.out if isinstance(self.out, Url) else scratch.folder
        self._job_file = self.hidden / f"{claim.base}.json"
        self._job, self._tag, self._checked = _Job({}, []), "", time.monotonic()
        self._markers: dict[int, Location] = {}
        self._uploaded: dict[str, int] = {}  # Each file's size.

    @property
    def is_published(self) -> bool:
        return self._claim.has_won

    def stopped_job(self) -> tuple[dict[str, Any] | None, bool]:
        """What identifies the job whose shards are here, and whether it was an error in its input that stopped it."""
        self._markers = {}
        with contextlib.suppress(OSError, msgspec.DecodeError):
            self._job = msgspec.json.decode(self._job_file.read_bytes(), type=_Job)
            for name in names_in(self.hidden):
                tag, _, number = name.removesuffix(DONE).rpartition("-")
                if tag in self._job.tags and number.isdecimal():
                    self._markers[int(number)] = self.hidden / name
        return (self._job.identity, self._job.has_failed) if self._markers else (None, False)

    def start_job(self, identity: Mapping[str, object], *, keeps_shards: bool) -> None:
        """With `keeps_shards` it carries on the job that `stopped_job` gave."""
        if not keeps_shards:
            self._job.tags, self._markers = [], {}
            self._free_disk()
        elif isinstance(self.out, Url):
            self._uploaded = {name: stat.st_size for name, stat in self.out.files().items()}
        plain = orjson.loads(orjson.dumps(identity, default=list))
        self._tag = f"{self._claim.base}-{digest(plain)}"
        self._job = _Job(plain, sorted({*self._job.tags, self._tag}))
        self._put(self._job_file, msgspec.json.encode(self._job))

    def _free_disk(self) -> None:
        """Of the shards that are given up, unless their job may still be running."""
        if isinstance(self.hidden, Path) and not self._claim.rivals():
            for name in names_in(self.hidden):
                if name.endswith((DONE, ".bin", ".idx")):
                    remove(self.hidden / name)

    @contextlib.contextmanager
    def noting_failure(self, but_not: type[DataError]) -> Iterator[None]:
        try:
            yield
        except DataError as error:
            if not isinstance(error, (but_not, UrlError, LostError)):
                self._job.has_failed = True
                self._put(self._job_file, msgspec.json.encode(self._job))
            raise

    def result_of(self, number: int) -> bytes | None:
        """What a stopped run gave to `keep`."""
        return self._markers[number].read_bytes() if number in self._markers else None

    def keep(self, number: int, shard: Shard | None, result: str) -> None:
        """Flush a shard to disk and mark it done, while the workers get on with the next ones."""
        if shard and isinstance(self.hidden, Path):
            for name in shard.file_names():
                sync((self.scratch.folder / name).replace(self.hidden / name))
        self._put(self.hidden / f"{self._tag}-{number:05d}{DONE}", result.encode())
        if time.monotonic() > self._checked + _SECONDS_BETWEEN_CHECKS:
            self._claim.check()
            self._checked = time.monotonic()

    def holds(self, shard: Shard) -> bool:
        return all(self._size_of(name) == facts.size for name, facts in shard.file_names().items())

    def report(self, name: str, lines: bytes) -> None:
        with (self.scratch.folder / f"{name}.jsonl").open("ab") as file:
            file.write(lines)

    def first_reject(self) -> str:
        with (self.scratch.folder / "rejects.jsonl").open() as file:
            return "{file}:{line}: {reason}".format(**json.loads(file.readline()))

    def carry_reports(self, base: Manifest | None) -> None:
        for name in ("notes", "rejects"):
            if base and (file := base.report(name)):
                with (self.out / file).open("rb") as old, (self.scratch.folder / f"{name}.jsonl").open("wb") as new:
                    shutil.copyfileobj(old, new)

    def close_reports(self) -> dict[str, FileFacts]:
        reports = {}
        for path in sorted(self.scratch.folder.glob("*.jsonl")):
            if path.stem in ("notes", "rejects"):
                facts = file_facts(path)
                name = f"{path.stem}-{facts.checksum[:12]}.jsonl"
                sync(path.replace(path.with_name(name)))
                reports[name] = facts
        return reports

    def write_tokenizer(self, files: Mapping[str, bytes]) -> tuple[str, dict[str, FileFacts]]:
        """Gives the folder's name, and each file's facts."""
        folder = self.scratch.folder / "tokenizer"
        facts = {name: write_file(folder / name, [contents]) for name, contents in sorted(files.items())}
        for name in facts:
            sync(folder / name)
        return folder.rename(folder.with_name(f"tokenizer-{digest(facts)[:12]}")).name, facts

    def publish(self, manifest: Manifest) -> None:
        """Files are named after their contents, so the old store stays whole until the manifest is replaced."""
        self._claim.check()
        if isinstance(self.out, Url):
            self._upload(manifest, self.out)
        else:
            self._move(manifest, self.out)
        contents = manifest.to_bytes()
        _announce.get()(contents)
        self._claim.commit(contents)

    def _upload(self, manifest: Manifest, out: Url) -> None:
        at_once(lambda name: (out / name).upload(self.scratch.folder / name), manifest.side_files())
        sizes = {name: stat.st_size for name, stat in out.files(deep=True).items()}
        if wrong := [name for name, facts in manifest.files().items() if sizes.get(name) != facts.size]:
            remedy = "Run the same command again. If it is one of an older store's files, give --overwrite."
            raise DataError("this file of the store is missing or cut short", remedy, str(out / wrong[0]))

    def _move(self, manifest: Manifest, out: Path) -> None:
        tokenizer = out / manifest.tokenizer["folder"]
        if tokenizer.is_symlink():
            tokenizer.unlink()
        files = manifest.files()
        for folder in {name.rpartition("/")[0] for name in files}:
            (out / folder).mkdir(parents=True, exist_ok=True)
        for name in files:
            self._find(name).replace(out / name)
        for path in (tokenizer, out):
            sync(path)

    def _find(self, name: str) -> Path:
        """On a disk. A job that was stopped while publishing has moved some files on already."""
        hidden = self.scratch.folder.parent
        for folder in (hidden, self.scratch.folder):
            if (path := folder / name).exists():
                return path
        return hidden.parent / name

    def _size_of(self, name: str) -> int | None:
        if isinstance(self.out, Url):
            return self._uploaded.get(name)
        path = self._find(name)
        return path.stat().st_size if path.is_file() and not path.is_symlink() else None

    def _put(self, path: Location, data: bytes) -> None:
        """Whole, or not at all."""
        if isinstance(path, Url):
            path.write_bytes(data)
        else:
            (self.scratch.folder / "marker").write_bytes(data)
            (self.scratch.folder / "marker").replace(path)


@contextlib.contextmanager
def staging(out: Location, *, overwrite: bool, has_remote_workers: bool = False) -> Iterator[Staging]:
    """Claim `out` for a new store. If the job fails, only its finished shards stay, out of sight."""
    with contextlib.ExitStack() as cleanup:
        if isinstance(out, Path):
            cleanup.enter_context(Draft(out, "tokenway"))  # Where its lock works, a second job is refused at once.
        claim = Claim(out.absolute())
        cleanup.callback(_release, claim)
        _check_replaceable(out, overwrite)
        own = claim.hidden / claim.name
        if isinstance(own, Url):
            scratch = Scratch(cleanup.enter_context(temporary_folder()), own if has_remote_workers else None)
        else:
            own.mkdir()
            scratch = Scratch(own)
        try:
            yield Staging(claim, scratch)
        except (OSError, DataError) as error:
            if not isinstance(error, UrlError):
                claim.check()  # The winner deletes what the others were working on.
            raise


@contextlib.contextmanager
def announcing(listener: Callable[[bytes], None]) -> Iterator[None]:
    """Within this, `listener` gets each manifest just before it is published, and so before a kill can come between."""
    token = _announce.set(listener)
    try:
        yield
    finally:
        _announce.reset(token)


def _release(claim: Claim) -> None:
    with contextlib.suppress(OSError, UrlError):  # What stays does no harm, and the next job deletes it.
        claim.release()


def _check_replaceable(out: Location, overwrite: bool) -> None:
    names = names_in(out)
    if MANIFEST in names:
        if not overwrite:
            remedy = "Choose another out, or replace it with overwrite=True (--overwrite)."
            raise DataError("this folder holds a store already", remedy, str(out))
    elif foreign := [name for name in names if not OUR_NAMES.fullmatch(name)]:
        raise DataError(f"this folder is not a store, and holds {foreign[0]!r}", "Choose a new or empty one.", str(out))
    elif isinstance(out, Url) and out.is_file():
        raise DataError("this is a file, where a folder is needed", "Choose another out.", str(out))
