"""The errors for a store whose files are not as they were written."""

from __future__ import annotations

from tokenway.core.errors import DataError

CHANGED = "this file's checksum is not the one that it was written with"


def damaged(path: object, cause: str) -> DataError:
    return DataError(f"the store is damaged: {cause}", "Copy it again, or run the job that wrote it again.", str(path))


def replaced(path: object) -> DataError:
    return DataError("the store was replaced or deleted after it was opened", "Open it again.", str(path))
