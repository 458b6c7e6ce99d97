"""One input of a job."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

from tokenway.core.files.locations import Location
from tokenway.sources.options import ReadOptions
from tokenway.sources.readers.streams import COMPRESSIONS
from tokenway.sources.records import place

STANDARD_INPUT = "<stdin>"  # The name of any pipe.


class Input(NamedTuple):
    """A file, or the caller's own records (whose format is `records`).

    Attributes:
        name: for people. An archive's member is named like a file in a folder.
        path: absolute. For a member, a sheet or a pipe, that of a temporary copy.
        list_key: where the records are, in a JSON file such as `{"data": [...]}`.
        partitions: the fields that its folders give each record, as `label=pos/` does.
    """

    name: str
    format: str
    size: int = 0
    path: Location = Path()
    list_key: str | None = None
    partitions: tuple[tuple[str, str | None], ...] = ()

    @property
    def is_compressed(self) -> bool:
        return self.path.suffix.lower() in COMPRESSIONS

    def encoding(self, options: ReadOptions) -> str:
        """That of a sheet's copy is ours."""
        return "utf-8" if self.format == "xlsx" else options.encoding

    def place(self, number: int) -> str:
        return place(self.name, self.format, number)
