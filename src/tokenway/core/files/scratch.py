"""A job's temporary files, which its workers may have to read."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

from tokenway.core.files.locations import Location
from tokenway.core.files.urls import Url


class Scratch(NamedTuple):
    """They are written in `folder`. Workers that can't see it find them in `remote`."""

    folder: Path
    remote: Url | None = None

    @property
    def is_shared(self) -> bool:
        return self.remote is not None

    def share(self, path: Path) -> Location:
        """Moves a finished file of `folder` to where the workers can read it, and gives that place."""
        if self.remote is None:
            return path
        url = self.remote / path.name
        url.upload(path)
        path.unlink()
        return url
