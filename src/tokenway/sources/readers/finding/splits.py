"""Which split each file is in, by the names that the Hugging Face hub goes by."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

from tokenway.core.errors import DataError, brief
from tokenway.core.files.locations import is_url

ALL = "all"

_SPLIT_OF_WORD = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "dev", "val"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation", "holdout", "heldout"), "test"),
}
_BETWEEN_WORDS = re.compile(r"[-._ 0-9/]+")
_SHARD = re.compile(r"(.+)-\d{5}-of-\d{5}.*\..*")


def splits_of(names: Sequence[str], is_file: Callable[[str], bool] = os.path.isfile) -> list[str | None]:
    """Only what tells the files apart counts, and not the folders that hold them all."""
    # Links keep their own names, and a URL counts as a path that starts with its scheme.
    paths = ["/" + name.replace("://", ":/", 1) if is_url(name) else os.path.abspath(name) for name in names]  # noqa: PTH100
    root = Path(os.path.commonpath([path.rpartition("/")[0] or "/" for path in paths]))
    parts = [path.removeprefix(str(root)).lstrip("/").rpartition("/") for path in paths]
    marker = str(root / "dataset_dict.json")
    if is_file(marker[1:] if is_url(marker[1:]) else marker):
        return [folder.partition("/")[0] or None for folder, _, _ in parts]
    by_folder = [split_in(folder.replace("split=", "")) for folder, _, _ in parts]
    if len(set(by_folder) - {None}) > 1:
        return by_folder
    # A shard's name spells its split, whatever that is: train_sft-00000-of-00003.parquet.
    shards = [shard and shard[1] for shard in (_SHARD.fullmatch(file) for _, _, file in parts)]
    if root.name != "data" and not any(split_in(shard) for shard in set(shards) if shard):
        shards = [None] * len(shards)
    found = [
        shard or split_in(file) or in_folder
        for shard, (_, _, file), in_folder in zip(shards, parts, by_folder, strict=True)
    ]
    if not any(found):
        return [split_in(root.name) or "train"] * len(found)
    if any(map(_is_for_training, set(found))):
        return found
    # Beside `test.csv`, or as `chats.csv` beside `chats_dev.csv`, a file that names no split is for training.
    rests = [
        (split, _other_words(folder if in_folder else file.partition(".")[0]))
        for split, in_folder, (folder, _, file) in zip(found, by_folder, parts, strict=True)
    ]
    unnamed = {(), *(words for split, words in rests if not split)}
    has_twin = any(split and words in unnamed for split, words in rests)
    return [split or "train" for split in found] if has_twin else found


def _other_words(name: str) -> tuple[str, ...]:
    return tuple(word for word in _BETWEEN_WORDS.split(name.lower()) if word and word not in _SPLIT_OF_WORD)


def split_in(name: str) -> str | None:
    """A name with the words of several, such as `train_dev`, is a split of its own."""
    words = _BETWEEN_WORDS.split(name.lower())
    return "_".join(dict.fromkeys(_SPLIT_OF_WORD[word] for word in words if word in _SPLIT_OF_WORD)) or None


def _is_for_training(split: str | None) -> bool:
    return split is not None and split_in(split) == "train"


def check_one_split(names: Sequence[str], splits: Sequence[str | None], stored: Collection[str]) -> None:
    """A store that holds several splits already may get more of them."""
    examples = {split: name for name, split in zip(names, splits, strict=True) if split}
    held = {split for name, split in zip(names, splits, strict=True) if name in stored}
    if len(examples) > 1 and examples.keys() - held:
        listed = ", ".join(f"{split} ({examples[split]})" for split in sorted(examples)[:10])
        likely = next(filter(_is_for_training, examples), min(examples))
        remedy = f"Choose one with split={likely!r} (--split {likely}), or join them with --split {ALL}."
        raise DataError(f"the inputs hold several splits: {listed}", remedy)


def chosen_splits(wanted: str, splits: Sequence[str | None]) -> set[str | None]:
    """Of a name such as `train`, `dev` or `train+validation`."""
    if wanted == ALL:
        return set(splits)
    known = sorted(filter(None, set(splits)))
    chosen: set[str | None] = set()
    for name in wanted.split("+"):
        usual = _SPLIT_OF_WORD.get(name, name)
        matches = [name] if name in known else [split for split in known if _SPLIT_OF_WORD.get(split, split) == usual]
        if not matches:
            raise DataError(f"the inputs have no split {brief(name)}", f"Use one of: {', '.join(known)}, {ALL}.")
        chosen.update(matches)
    return chosen
