"""Choosing one set of numbered files from a folder or a glob, by their names."""

from __future__ import annotations

import re
from pathlib import Path

from tokenway.core.errors import DataError
from tokenway.store.foreign.request import Request

# In place of a shard's number, while `convert` swaps shards. It is empty, so llm.c's own loader stops at it too.
UNFINISHED = "_unfinished.bin"

# The Hub's files may have a hash after their number, as in train-00000-of-00002-8c3a9f0b.
_NUMBER = re.compile(r"(?<=-of-\d{5}-)[0-9a-f]+$|(?<![^\W_])\d+|\d+$")
_SPLITS = frozenset(("train", "training", "val", "valid", "validation", "dev", "eval", "test"))


def one_set(request: Request, files: list[Path]) -> tuple[str | None, list[Path]]:
    """The split's name, and its files in natural order.

    The files of one set differ only in their numbers. A glob may join several sets, but not several splits.
    """
    if request.split is not None:
        known = {word for file in files for word in _splits_in(file.stem) or [file.stem]}
        files = [file for file in files if _is_of_split(file.stem, request.split)]
        request.choose(sorted(known), lambda _: bool(files))
    _check_finished(files)
    names = {_NUMBER.sub("*", file.stem) + file.suffix for file in files}
    sets = names if request.path.is_dir() else {_splits_in(str(file)) for file in files}
    if len(sets) > 1:
        remedy = "Choose one with split (--split), or give its file or glob."
        raise DataError(f"this holds several sets ({', '.join(sorted(names)[:20])})", remedy, str(request.path))
    own = _splits_in(files[0].stem)
    split = request.split or (min(own) if len(own) == 1 else None)
    return split, sorted(files, key=lambda file: re.sub(r"\d+", lambda number: number[0].zfill(20), str(file)))


def is_held_out(name: str) -> bool:
    """Whether it names a split that is not for training."""
    return bool(_splits_in(name) - {"train", "training"})


def _check_finished(files: list[Path]) -> None:
    for blocker in {file.with_name(re.sub(r"_\d+\.bin$", UNFINISHED, file.name)) for file in files}:
        if blocker.name.endswith(UNFINISHED) and blocker.exists():
            cause = "these shards are half replaced: the convert that writes them has not finished"
            raise DataError(cause, "If it was killed, run it again.", str(blocker))


def _is_of_split(stem: str, split: str) -> bool:
    return split in (stem, *re.split(r"[_.-]", stem)) or split.lower() in _words(stem)


def _splits_in(name: str) -> frozenset[str]:
    return _SPLITS.intersection(_words(name))


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W\d_]+", name.lower())
