"""A recipe's folder: its stores, and its own records of which ones it made and of what curating left out."""

from __future__ import annotations

import contextlib
import functools
import io
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from tokenway.core.errors import DataError
from tokenway.core.files.checksums import digest, file_facts
from tokenway.core.files.locations import Location
from tokenway.core.files.publish import BusyError, publish_file
from tokenway.core.ragged import Array
from tokenway.jobs.prepare.collect import ChangedError
from tokenway.jobs.prepare.prepare import prepare
from tokenway.jobs.prepare.rerun import DamagedError
from tokenway.jobs.recipes.recipe import Recipe, Source
from tokenway.store.native.claim import LostError
from tokenway.store.native.manifest import MANIFEST
from tokenway.store.native.staging import announcing

_NO_STORE = "none"
_SECONDS_BETWEEN_TRIES = 0.5


class Folder:
    """`job` has the options of `prepare` that say how it runs. With None, nothing is prepared or written.

    A store is told by its manifest's checksum. Each source has three receipts: `made` has that of the store that this
    recipe made, began or is about to publish; `replaced` has that of its own earlier one, until the new one is there;
    `checked` has that of the one last found to be up to date, with the source's settings.
    """

    def __init__(self, recipe: Recipe, job: Mapping[str, Any] | None, say: Callable[[str], None]) -> None:
        self._out, self._recipe, self._job, self._say = recipe.out, recipe.name, job, say
        self._records = recipe.out / ".build"

    def store_of(self, source: Source) -> Location:
        """Where its store lies, which is as the recipe says. Ranks that build at once take turns."""
        if self._job is None:
            if not self._says(source, "checked", self._checksum(source) + source.settings):
                raise DataError(f"{source.name} is not built, or has changed since", "Run tokenway build first.")
            return self._out / source.name
        has_waited = False
        while True:
            try:
                with announcing(functools.partial(self._claim, source)):
                    self._bring_up_to_date(source, self._job)
                return self._out / source.name
            except (BusyError, LostError):
                if not has_waited:
                    self._say(f"{source.name}: waiting for another job that is writing it.")
                has_waited = True
                time.sleep(_SECONDS_BETWEEN_TRIES)

    def _bring_up_to_date(self, source: Source, job: Mapping[str, Any]) -> None:
        out = self._out / source.name
        if not out.exists():
            self._note(source, "made", _NO_STORE)
        try:
            prepare(out=out, **source.origin.options, **job)
        except (ChangedError, DamagedError) as error:
            if not self._is_own(source, self._checksum(source)):
                remedy = "This recipe did not make it, so it is left alone. Move or delete it, or choose another out."
                raise DataError(error.cause, remedy, error.place) from None
            self._say(f"{source.name}: preparing it again, since {error.cause.partition(', but ')[2] or error.cause}.")
            prepare(out=out, overwrite=True, **source.origin.options, **job)
        checksum = self._checksum(source)
        if self._is_own(source, checksum):
            self._note(source, "made", checksum)
        self._note(source, "replaced", "")
        self._note(source, "checked", checksum + source.settings)

    def _claim(self, source: Source, manifest: bytes) -> None:
        """The job may be killed on either side of publishing, so both stores get a receipt."""
        if self._is_own(source, old := self._checksum(source)):
            self._note(source, "replaced", old)
        self._note(source, "made", xxhash.xxh3_64_hexdigest(manifest))

    def _is_own(self, source: Source, checksum: str) -> bool:
        return self._says(source, "made", checksum) or self._says(source, "replaced", checksum)

    def curated(self, identity: object, find: Callable[[], tuple[Array, str]]) -> tuple[Array, str]:
        """The rows to leave out and a remark on them. Finding them reads every token, so they are kept."""
        file = self._records / f"{digest(identity)}.npz"
        with contextlib.suppress(FileNotFoundError), np.load(io.BytesIO(file.read_bytes())) as saved:
            return saved["rows"], str(saved["remark"])
        rows, remark = find()
        if self._job is not None:
            np.savez_compressed(contents := io.BytesIO(), rows=rows, remark=remark)
            with contextlib.suppress(BusyError):  # Another rank is writing the same.
                publish_file(file, [contents.getvalue()])
        return rows, remark

    def _checksum(self, source: Source) -> str:
        manifest = self._out / source.name / MANIFEST
        return file_facts(manifest).checksum if manifest.is_file() else _NO_STORE

    def _says(self, source: Source, receipt: str, text: str) -> bool:
        """A receipt that is lost or torn claims nothing."""
        file = self._receipt(source, receipt)
        return file.is_file() and file.read_bytes() == text.encode()

    def _note(self, source: Source, receipt: str, text: str) -> None:
        if isinstance(self._records, Path):
            self._records.mkdir(parents=True, exist_ok=True)
        if not self._says(source, receipt, text):
            self._receipt(source, receipt).write_bytes(text.encode())

    def _receipt(self, source: Source, receipt: str) -> Location:
        return self._records / f"{source.name}@{self._recipe}.{receipt}"
