"""Classes, scores and carried columns: each value's meaning, and what a whole input's values add up to."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import orjson

from tokenway.core.errors import DataError, brief, suggest
from tokenway.core.ragged import Ragged
from tokenway.core.schema import Field
from tokenway.sources.cells import as_number

MAX_CLASSES = 1_000_000
_TRUTHS = {"true": True, "false": False, "1": True, "0": False, "yes": True, "no": False}
_DECIMAL_COMMA = re.compile(r"\s*[-+]?\d+,\d+\s*")


def read_truth(value: Any) -> bool:
    if (truth := _TRUTHS.get(str(value).strip().lower())) is None:
        raise DataError(f"the label of a chat is {brief(value)}", "Give true or false; or, to ignore it, --task chat.")
    return truth


def clean_label(value: Any, *, is_score: bool = False) -> int | float | str:
    """A number, or a name without the spaces around it. True and false are 1 and 0."""
    if type(value) is str and _DECIMAL_COMMA.fullmatch(value):
        if not is_score:
            raise DataError(
                f"the label {value!r} could be a score or two classes", "For a score, use --task regression."
            )
        value = value.replace(",", ".")
    value = as_number(value)
    if str(value).strip().lower() in ("true", "false"):
        return int(read_truth(value))
    if type(value) in (int, float) and math.isfinite(value) and abs(value) < (1e38 if is_score else 2**31):
        return int(value) if value == int(value) and not is_score else value
    if type(value) is not str or not value.strip() or is_score:
        raise DataError(f"the label is {brief(value)}", f"Give {'a number' if is_score else 'one name or number'}.")
    return value.strip()


class Survey:
    """What was seen of the labels and of the carried columns.

    Attributes:
        labels: each name and whole number.
        types: for each carried column, which of int, float, str and None it held.
    """

    def __init__(self, keep: Sequence[str]) -> None:
        self.labels: set[int | str] = set()
        self.has_fractions = False
        self.types: dict[str, set[Any]] = {name: set() for name in keep}

    def add_labels(self, labels: Iterable[int | float | str]) -> None:
        distinct = set(labels)
        self.has_fractions |= float in set(map(type, distinct))
        self.labels.update(label for label in distinct if not isinstance(label, float))
        if len(self.labels) > MAX_CLASSES:
            raise DataError(
                f"there are over {MAX_CLASSES:,} different labels", "Name the right field: --field label=NAME."
            )

    def add_extras(self, name: str, values: Iterable[Any]) -> None:
        self.types[name].update(None if value is None else type(value) for value in map(_extra, values))

    def merge(self, other: Survey) -> None:
        self.add_labels(other.labels)
        self.has_fractions |= other.has_fractions
        for name, types in other.types.items():
            self.types[name] |= types

    def classes(self) -> tuple[str, ...] | None:
        """Sorted. None if any label is a number: a stray `n/a` must be an error, and not renumber the others."""
        are_names = not self.has_fractions and set(map(type, self.labels)) == {str}
        return tuple(sorted(map(str, self.labels))) if are_names else None

    def extra_field(self, name: str) -> Field:
        types = self.types[name]
        if not types - {None}:
            raise DataError(f"no record has the field {name!r}", "Correct the name in keep (--keep).")
        if types - {int, float, None}:
            return Field("uint8", "string", is_extra=True)
        return Field("int64" if types == {int} else "float64", "scalar", is_extra=True)


class ClassNumbers(dict[Any, int]):
    """Gives a name its place in `classes`. Without them, or if they name no number, a number keeps its value."""

    def __init__(self, classes: Sequence[str] | None) -> None:
        super().__init__((clean_label(name), number) for number, name in enumerate(classes or ()))
        self._classes, self._has_numbers = classes, int in set(map(type, self))

    def __missing__(self, label: Any) -> int:
        if (
            type(label) is int
            and not self._has_numbers
            and (self._classes is None or -1 <= label < len(self._classes) or label == -100)
        ):
            return label
        if self._classes is None:
            remedy = "Correct it or, if all are names, list them with classes (--classes)."
            raise DataError(f"the label {brief(label)} is not a whole number, as the others are", remedy)
        raise DataError(f"the label {brief(label)} is not one of the classes", suggest(label, self._classes[:50]))


def extra_column(values: Sequence[Any], field: Field) -> Ragged:
    """A missing value is NaN, or an empty string. Lists and objects are their JSON."""
    if field.form == "string":
        texts = [
            b"" if v is None else v.encode(errors="surrogatepass") if type(v) is str else orjson.dumps(v, str)
            for v in values
        ]
        return Ragged.from_lengths(np.frombuffer(b"".join(texts), np.uint8), list(map(len, texts)))
    numbers = list(map(_extra, values))
    allowed = (int,) if field.dtype == "int64" else (int, float, type(None))
    if wrong := [number for number in numbers if type(number) not in allowed]:
        raise DataError(
            f"a kept field holds {brief(wrong[0])}, but the store has it as {field.dtype}", "Make a new store."
        )
    return Ragged(np.array(numbers, field.dtype), np.arange(len(numbers) + 1))


def _extra(value: Any) -> Any:
    """An id such as 007 stays a string."""
    number = None if value == "" else int(value) if type(value) is bool else as_number(value)
    is_spelt_otherwise = type(value) is str and re.match(r"\s*(\+|-?0\d)|.*\de", value)
    return (
        value
        if is_spelt_otherwise and "." not in value
        else str(value)
        if type(number) is int and abs(number) >= 2**63
        else number
    )
