"""The size and checksum of a file, and the digest of a value. All are XXH3-64, and are stored, so none may change."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import orjson
import xxhash

from tokenway.core.files.locations import Location


class FileFacts(NamedTuple):
    size: int
    checksum: str


def write_file(path: Path, parts: Iterable[bytes | memoryview]) -> FileFacts:
    path.parent.mkdir(parents=True, exist_ok=True)
    checksum = xxhash.xxh3_64()
    with path.open("wb") as file:
        for part in parts:
            file.write(part)
            checksum.update(part)
        return FileFacts(file.tell(), checksum.hexdigest())


def file_facts(path: Location) -> FileFacts:
    checksum = xxhash.xxh3_64()
    with path.open("rb") as file:
        while part := file.read(1 << 18):
            checksum.update(part)
        return FileFacts(file.tell(), checksum.hexdigest())


def digest(value: object) -> str:
    """Of anything that can be written as JSON."""
    return xxhash.xxh3_64_hexdigest(orjson.dumps(value, default=list))
