"""fairseq's splits, in any of its three forms, and the folder of a sentence task."""

from __future__ import annotations

import dataclasses
import itertools
import math
import re
import warnings
from collections.abc import Collection
from pathlib import Path

import numpy as np

from tokenway.core.errors import DataError, brief
from tokenway.core.files.folders import names_in
from tokenway.core.ragged import Array, Ragged
from tokenway.rows.kinds import KindName
from tokenway.store.columns.column import Column
from tokenway.store.columns.readers import Joined, Reader, Sharded
from tokenway.store.foreign.contents import ForeignContents, check_same_rows, scalars, schema_of
from tokenway.store.foreign.dictionary import (
    BOS,
    DICTIONARY,
    EOS,
    LABEL_DICTIONARY,
    SPECIALS,
    UNKNOWN,
    Dictionary,
    lines_of,
)
from tokenway.store.foreign.request import Request
from tokenway.store.foreign.sets import is_held_out

_LINES_AT_ONCE = 1 << 14
_BYTES_SAMPLED = 1 << 17
_NAME = re.compile(r"(.*?)(\.[^.]+-[^.]+\.([^.]+))?", re.DOTALL)  # A split may be followed by `.de-en.de`.
_NOT_RAW = (".bin", ".idx", ".log", ".label", ".json", ".md")


def open_split(request: Request, prefix: Path, first: Column | None, *, combine: bool | None) -> ForeignContents:
    """Rows as they are stored. `first` is the first shard, unless that is raw."""
    file = _dictionary_file(prefix)
    dictionary = _load(request, file) if file.exists() else None
    readers = {"input_ids": _join_shards(request, prefix, dictionary, combine=combine, first=first)}
    schema, files = schema_of("text", readers), {}
    if dictionary:
        schema, files[DICTIONARY] = dictionary.describe(schema), dictionary.contents
    return ForeignContents(request.path, "fairseq", schema, readers, split=prefix.name, dictionaries=files)


def open_sentence_task(request: Request) -> ForeignContents:
    """Rows as RoBERTa takes them: `<s>` before the first sentence, and `</s>` before the second."""
    folder, combine = request.path, request.combine
    if not (splits := splits_in(folder / "input0")):
        raise DataError("this folder holds no split", "Run fairseq-preprocess again.", str(folder / "input0"))
    split = request.choose(splits, lambda name: _exists(folder / "input0" / name))
    dictionary = _load(request, folder / "input0" / "dict.txt")
    # fairseq reads both sentences with the first one's dictionary.
    inputs = ["input0", "input1"] if set(names_in(folder / "input1")) - {DICTIONARY} else ["input0"]
    parts = [_join_shards(request, folder / name / split, dictionary, combine=combine) for name in inputs]
    readers: dict[str, Reader] = {"input_ids": Joined(parts, (BOS, EOS))}
    kind: KindName = "sentences"
    files, classes, labels = {DICTIONARY: dictionary.contents}, None, folder / "label" / split
    if _exists(labels):
        names = _load(request, folder / "label" / "dict.txt")
        kind, files[LABEL_DICTIONARY], classes = "classification", names.contents, names.classes()
        stored = _join_shards(request, labels, names, combine=combine)
        readers["labels"] = scalars(_classes(stored, len(classes)), labels)
    elif Path(f"{labels}.label").exists():
        shards = _shards(folder / "input0" / split, combine=combine)
        score_files = [file for shard in shards if (file := labels.with_name(f"{shard.name}.label")).exists()]
        scores = np.concatenate([_scores(request, file) for file in score_files])
        kind, readers["labels"] = "regression", scalars(scores, score_files[0])
    check_same_rows(*parts, *readers.values())
    schema = dataclasses.replace(dictionary.describe(schema_of(kind, readers)), classes=classes)
    return ForeignContents(folder, "fairseq", schema, readers, split=split, dictionaries=files)


def is_raw(prefix: Path) -> bool:
    is_text = prefix.suffix not in _NOT_RAW and not prefix.name.startswith("dict.")
    return is_text and prefix.is_file() and _dictionary_file(prefix).exists()


def splits_in(folder: Path) -> list[str]:
    """Every prefix in a folder, but those that are another's numbered shards."""
    names = names_in(folder)
    prefixes = {name.removesuffix(".idx") for name in names if name.endswith(".idx") or is_raw(folder / name)}
    return sorted(name for name in prefixes if not _is_later_shard(name, prefixes))


def later_shards(prefix: Path) -> dict[int, Path]:
    """The numbered shards that lie beside a split. `part11` is none of `part1`'s."""
    split, languages, _ = _name_parts(prefix.name)
    if split[-1:].isdigit():
        return {}
    pattern = re.compile(rf"({re.escape(split)}([1-9][0-9]{{0,8}}){re.escape(languages)})(\.bin|\.idx)?")
    found = filter(None, map(pattern.fullmatch, names_in(prefix.parent)))
    return {int(match[2]): prefix.with_name(match[1]) for match in found if not prefix.with_name(match[0]).is_dir()}


def _name_parts(name: str) -> tuple[str, str, str]:
    match = _NAME.fullmatch(name)
    assert match
    return match[1], match[2] or "", match[3] or ""


def _is_later_shard(name: str, prefixes: Collection[str]) -> bool:
    split, languages, _ = _name_parts(name)
    first = split.rstrip("0123456789")
    return first != split and split[len(first)] != "0" and first + languages in prefixes


def _exists(prefix: Path) -> bool:
    return any(Path(f"{prefix}{suffix}").exists() for suffix in ("", ".idx", ".bin"))


def dictionary_name(split: str) -> str:
    """Each language of a translation set has its own."""
    return f"dict.{language}.txt" if (language := _name_parts(split)[2]) else DICTIONARY


def _dictionary_file(prefix: Path) -> Path:
    own = prefix.with_name(dictionary_name(prefix.name))
    return own if own.exists() else prefix.with_name(DICTIONARY)


def _load(request: Request, file: Path) -> Dictionary:
    return Dictionary(request.map(file), str(file))


def _shards(prefix: Path, *, combine: bool | None) -> list[Path]:
    """fairseq joins a training split's shards, but stops at a `valid1`: MNLI's is its mismatched set."""
    later = later_shards(prefix) if combine or combine is None else {}
    if later and combine is None and is_held_out(prefix.name):
        other = later[min(later)].name
        cause = f"{other} lies beside this split, and may be a shard of it or a set of its own"
        remedy = (
            """To open it alone, as for MNLI, give combine=False (--open-options '{"combine": false}'). """
            "To join them, give combine=True."
        )
        raise DataError(cause, remedy, str(prefix))
    if later and max(later) != len(later):
        gap = next(number for number in itertools.count(1) if number not in later)
        cause = f"shard {gap} is missing, though {later[max(later)].name} is there"
        raise DataError(cause, "Restore it, or open the first shard alone with combine=False.", str(prefix))
    return [prefix, *(later[number] for number in sorted(later))]


def _join_shards(
    request: Request, prefix: Path, dictionary: Dictionary | None, *, combine: bool | None, first: Column | None = None
) -> Sharded:
    columns = []
    for shard in _shards(prefix, combine=combine):
        if dictionary and shard.is_file():  # As in fairseq, raw text goes before a pair of the same name.
            columns.append(_encode_raw(request, shard, dictionary))
        else:
            columns.append(first if shard == prefix and first is not None else request.pair(shard))
        if dictionary:
            _check_vocabulary(columns[-1], dictionary)
    return Sharded.of(columns)


def _check_vocabulary(column: Column, dictionary: Dictionary) -> None:
    """Another corpus's dictionary usually shows in the first ids. `verify` reads them all."""
    first = column.data[:_BYTES_SAMPLED].view(column.dtype)
    if (largest := first.max(initial=column.shift).item() - column.shift) >= dictionary.vocab_size:
        cause = f"this holds the id {largest}, and the dictionary has {len(dictionary):,} symbols"
        raise DataError(cause, "Put the dictionary that it was binarized with beside it.", column.data_file)


def _encode_raw(request: Request, file: Path, dictionary: Dictionary) -> Column:
    """Words that the dictionary lacks become `<unk>`, as in fairseq."""
    lines, parts = lines_of(request.map(file).tobytes(), str(file)), [Ragged.from_rows([], np.int32)]
    while rows := list(map(str.split, itertools.islice(lines, _LINES_AT_ONCE))):
        ids = map(dictionary.ids.get, itertools.chain.from_iterable(rows), itertools.repeat(UNKNOWN))
        parts.append(Ragged.from_lengths(np.fromiter(ids, np.int32), list(map(len, rows))).wrap([], [EOS]))
    encoded = Ragged.concatenate(parts)
    if (unknown := np.flatnonzero(encoded.values == UNKNOWN)).size:
        place = f"{file}:{encoded.rows_of(unknown[0]) + 1}"
        warnings.warn(
            f"{place}: words outside the dictionary are read as <unk> ({len(unknown):,} in all)", stacklevel=1
        )
    return Column.of(encoded, file)


def _classes(stored: Sharded, count: int) -> Array:
    """A label is stored as a sentence of one word, and its class is that word's place in the dictionary."""
    classes = []
    for column in stored.columns():
        rows = column.read(0, len(column))
        values = column.decoded(rows.values, np.dtype(np.int64))
        words = np.flatnonzero(values != EOS)
        if len(words) != len(rows) or (words < rows.offsets[:-1]).any() or (words >= rows.offsets[1:]).any():
            counts = np.bincount(rows.rows_of(words), minlength=len(rows))
            cause = f"row {np.argmax(counts != 1)} has {counts[counts != 1][0]} labels"
            raise DataError(cause, "Give each row one label, with no space in it.", column.data_file)
        classes.append(values[words] - len(SPECIALS))
        if (is_wrong := (classes[-1] < 0) | (classes[-1] >= count)).any():
            cause = f"the label of row {is_wrong.argmax()} is none of the {count} in the dictionary"
            raise DataError(cause, "Binarize the labels with a dictionary that has them all.", column.data_file)
    return np.concatenate(classes).astype(np.int32)


def _scores(request: Request, file: Path) -> Array:
    lines = list(lines_of(request.map(file).tobytes().rstrip(), str(file)))
    scores: list[float] = []
    try:
        scores.extend(map(float, lines))
    except ValueError:
        scores.append(math.nan)
    if not (is_number := np.abs(scores) < np.finfo(np.float32).max).all():
        line = int(is_number.argmin())
        raise DataError(f"the score is {brief(lines[line].strip())}", "Give one number a line.", f"{file}:{line + 1}")
    return np.array(scores, np.float32)
