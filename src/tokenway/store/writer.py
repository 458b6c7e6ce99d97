"""Writing shards out of sight, and publishing them as a store in one step."""

from __future__ import annotations

import contextlib
import fcntl
import os
import re
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from tokenway.core.errors import DataError
from tokenway.core.ragged import Array, Ragged
from tokenway.core.schema import Schema
from tokenway.store.indexed import ColumnWriter, FileFacts, write_file
from tokenway.store.manifest import MANIFEST, ROW_FACTS, Manifest, Shard, digest

_STAGING = ".tokenway-partial"
_OUR_NAMES = re.compile(r"\d{5,}-[0-9a-f]{12}\.\w+\.(bin|idx)|tokenizer-[0-9a-f]{12}")


class ShardWriter:
    def __init__(self, folder: Path, number: int, schema: Schema) -> None:
        self._schema = schema
        self._stem = folder / f"{number:05d}"
        self._columns = {
            name: ColumnWriter(Path(f"{self._stem}.{name}"), field.dtype) for name, field in schema.fields.items()
        }
        self._facts: list[Array] = []
        self.rows = self.tokens = self.trained_tokens = 0

    def append(self, fields: Mapping[str, Ragged], lines: Array) -> None:
        trained = self._schema.count_trained(fields)
        for name, column in self._columns.items():
            column.append(fields[name])
        self._facts.append(np.column_stack([lines, trained]).ravel())
        self.rows += len(lines)
        self.tokens += sum(len(fields[names[0]].values) for names in self._schema.sequences)
        self.trained_tokens += int(trained.sum())

    def close(self) -> Shard:
        """Files are named after their contents, so that a new store never writes over an old one's."""
        facts = ColumnWriter(Path(f"{self._stem}.{ROW_FACTS}"), "int32")
        facts.append(Ragged.from_lengths(np.concatenate(self._facts), [2 * self.rows]))
        columns = {**self._columns, ROW_FACTS: facts}
        files = {f"{name}.{suffix}": f for name, column in columns.items() for suffix, f in column.close().items()}
        prefix = f"{self._stem.name}-{digest(files)[:12]}"
        for suffix in files:
            Path(f"{self._stem}.{suffix}").rename(self._stem.with_name(f"{prefix}.{suffix}"))
        return Shard(prefix, self.rows, self.tokens, files, [])


class Staging:
    """A hidden folder inside the store's, held by one job at a time."""

    def __init__(self, out: Path) -> None:
        self._out = out
        self.folder = out / _STAGING

    def keep(self, shard: Shard) -> None:
        """Flush a finished shard to disk, while the workers get on with the next ones."""
        for suffix in shard.files:
            _sync(self.folder / f"{shard.prefix}.{suffix}")

    def write_tokenizer(self, files: Mapping[str, bytes]) -> tuple[str, dict[str, FileFacts]]:
        draft = self.folder / "tokenizer"
        facts = {name: write_file(draft / name, [contents]) for name, contents in sorted(files.items())}
        for name in facts:
            _sync(draft / name)
        return draft.rename(self.folder / f"tokenizer-{digest(facts)[:12]}").name, facts

    def publish(self, manifest: Manifest) -> None:
        """Until the manifest's rename the folder holds the old store, or none; after it, the new one."""
        files = manifest.files()
        for name in files:
            (self._out / name).parent.mkdir(parents=True, exist_ok=True)
            (self.folder / name).replace(self._out / name)
        write_file(self.folder / MANIFEST, [manifest.to_bytes()])
        for path in (self.folder / MANIFEST, self._out / manifest.tokenizer["folder"], self._out):
            _sync(path)
        (self.folder / MANIFEST).replace(self._out / MANIFEST)
        _sync(self._out)
        current = {name.partition("/")[0] for name in files}
        for path in self._out.iterdir():
            if _OUR_NAMES.fullmatch(path.name) and path.name not in current:
                shutil.rmtree(path) if path.is_dir() else path.unlink()


@contextlib.contextmanager
def staging(out: Path, *, overwrite: bool) -> Iterator[Staging]:
    """Claim `out` for a new store. If the job fails, the folder is left as it was."""
    is_new = not out.exists()
    try:
        out.mkdir(parents=True, exist_ok=True)
        lock = os.open(out, os.O_RDONLY)
    except OSError as error:
        raise DataError(f"no folder can be made here: {error.strerror}", "Choose another out.", str(out)) from None
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(os.close, lock)
        _lock(lock, out)
        _check_replaceable(out, overwrite)
        stage = Staging(out)
        shutil.rmtree(stage.folder, ignore_errors=True)  # Left by a job that was killed.
        try:
            stage.folder.mkdir()
            yield stage
        finally:
            shutil.rmtree(stage.folder, ignore_errors=True)
            if is_new and not any(out.iterdir()):
                out.rmdir()


def _lock(descriptor: int, out: Path) -> None:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise DataError("another job is writing here", "Wait for it, or choose another out.", str(out)) from None
    except OSError:  # Some network file systems have no locks on folders.
        pass


def _check_replaceable(out: Path, overwrite: bool) -> None:
    names = sorted(path.name for path in out.iterdir())
    if MANIFEST in names:
        if not overwrite:
            remedy = "Choose another out, or replace it with overwrite=True (--overwrite)."
            raise DataError("this folder holds a store already", remedy, str(out))
    elif foreign := [name for name in names if not (name.startswith(".") or _OUR_NAMES.fullmatch(name))]:
        raise DataError(f"this folder is not a store, and holds {foreign[0]!r}", "Choose a new or empty one.", str(out))


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
