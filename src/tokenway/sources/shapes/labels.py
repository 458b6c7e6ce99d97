"""Classes and scores: each label's meaning, and what a whole input's labels add up to."""

from __future__ import annotations

import functools
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from typing import Literal

from tokenway.core.errors import DataError, brief, suggest
from tokenway.rows.fields import IGNORE
from tokenway.sources.shapes.cells import Reading, Texts, Values, as_number, is_broken, read_texts

Label = int | float | str
# Where the classes came from, which says what a label that is a number means: `given` by the caller (a class's name, or
# else its place), `recorded` by the dataset (its place) or `learnt` from the names among the labels (a slip).
Numbering = Literal["given", "recorded", "learnt", "unsettled"]

_MAX_CLASSES = 1_000_000
_STRAY_SHARE = 0.02
_SHARE_OF_A_CLASS, _LEAST_OF_A_CLASS = 0.05, 3
_TRUTH_NAMES = ("false", "true")
_MISSING_NUMBERS = (-1, IGNORE)
# As R, pandas, SQL, Excel and Weka write them. `none` and `null` are often classes.
_MISSING_NAMES = frozenset(("NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "\\N", "-", "–", "—", "?"))
_BETWEEN_WORDS = re.compile(r"(?<=\w)[\s_-]+(?=\w)")
_TRUTHS = {"true": True, "false": False, "1": True, "0": False, "yes": True, "no": False}
_DECIMAL_COMMA = re.compile(r"\s*[-+]?\d+,\d+\s*")


def read_classified(values: Values, reading: Reading) -> tuple[Texts, Label]:
    _, label = values.popitem()
    return read_texts(values, reading), class_label(label)


def read_scored(values: Values, reading: Reading) -> tuple[Texts, Label]:
    _, score = values.popitem()
    return read_texts(values, reading), clean_score(score)


def read_truth(value: object) -> bool:
    if (truth := _TRUTHS.get(str(value).strip().lower())) is None:
        raise DataError(f"the label of a chat is {brief(value)}", "Give true or false; or, to ignore it, --task chat.")
    return truth


def clean_label(value: object) -> Label:
    """A number, or a name without the spaces around it. True and false are 1 and 0."""
    return _cached_label(value) if type(value) in (str, int) else _label(value)


def class_label(value: object) -> Label:
    """The same, but true and false stay names: they may stand beside others, such as `half-true`."""
    return _cached_class(value) if type(value) in (str, int) else _class(value)


def _class(value: object) -> Label:
    return _name_of_truth(value) or _label(value)


def _name_of_truth(value: object) -> str | None:
    name = str(value).strip().lower() if isinstance(value, str | bool) else None
    return name if name in _TRUTH_NAMES else None


def clean_labels(values: list[object]) -> list[Label]:
    can_cache = {*map(type, values)} <= {str, int, bool}
    return list(map(_cached_label if can_cache else _label, values))


def clean_score(value: object) -> float:
    if type(value) is str and _DECIMAL_COMMA.fullmatch(value):
        value = value.replace(",", ".")
    value = _as_number_or_truth(value)
    if isinstance(value, int | float) and abs(value) < 1e38:
        return value
    raise DataError(f"the label is {brief(value)}", "Give a number.")


def _label(value: object) -> Label:
    if type(value) is str and _DECIMAL_COMMA.fullmatch(value):
        raise DataError(f"the label {value!r} could be a score or two classes", "For a score, use --task regression.")
    value = _as_number_or_truth(value)
    if isinstance(value, int | float) and abs(value) < 2**31:
        return int(value) if value == int(value) else value
    if type(value) is not str or not value.strip() or is_broken(value):
        raise DataError(f"the label is {brief(value)}", "Give one name or number.")
    return value.strip()


_cached_label = functools.lru_cache(maxsize=4096)(_label)
_cached_class = functools.lru_cache(maxsize=4096)(_class)


def _as_number_or_truth(value: object) -> object:
    if _name_of_truth(value):
        return int(read_truth(value))
    return as_number(value)


class SeenLabels:
    """How often each label stands in an input."""

    def __init__(self) -> None:
        self._counts: Counter[Label] = Counter()
        self._fractions: set[float] = set()  # The first few.
        self._fraction_count = 0

    def __contains__(self, label: Label) -> bool:
        return label in self._counts

    def add(self, labels: Iterable[Label] | Counter[Label]) -> None:
        for label, count in Counter(labels).items():
            if not isinstance(label, float):
                self._counts[label] += count
                continue
            self._fraction_count += count
            if len(self._fractions) < 2:
                self._fractions.add(label)
        if len(self._counts) > _MAX_CLASSES:
            cause = f"there are over {_MAX_CLASSES:,} different labels"
            raise DataError(cause, "Name the right field: --field label=NAME.")

    def merge(self, other: SeenLabels) -> None:
        self.add(other._counts)
        self._fractions |= other._fractions
        self._fraction_count += other._fraction_count

    def are_scores(self) -> bool:
        """A few fractions among whole numbers, or only one, may as well be slips in a column of classes."""
        wholes = self._numbers()
        if self._fraction_count <= _STRAY_SHARE * self._counts.total():
            return False
        look_like_classes = wholes.keys() == {0, 1} or 1 < len(wholes) < wholes.total()
        return len(self._fractions) > 1 or not look_like_classes

    def classes(self, *, may_be_missing: bool) -> tuple[str, ...] | None:
        """Sorted; None if they are numbers. The fewer of names and numbers are bad rows, and renumber nothing."""
        names = {label: count for label, count in self._counts.items() if isinstance(label, str)}
        if may_be_missing:
            names = {name: count for name, count in names.items() if not _is_mark(name, names)}
        words = sum(count for name, count in names.items() if name not in _TRUTH_NAMES)
        numbers = sum(count for number, count in self._numbers().items() if number not in _MISSING_NUMBERS)
        if words <= numbers + self._fraction_count:
            return None
        classes = tuple(sorted(names))
        _check_distinct(classes)
        return classes

    def check_negatives(self, names: Sequence[str] | None = None) -> None:
        """-1 marks a row that has no label, but it is a class of its own in -1 and 1, or in -1, 0 and 1.

        `names` are the caller's for the numbers from 0. With too few of them for -1 to have one, it is a mark.
        """
        numbers = self._numbers()
        numbers.pop(IGNORE, None)
        is_common = numbers[-1] >= max(_LEAST_OF_A_CLASS, _SHARE_OF_A_CLASS * numbers.total())
        is_sign = numbers.keys() == {-1, 1} or (numbers.keys() == {-1, 0, 1} and is_common)
        if (is_sign or min(numbers, default=0) < -1) and (not names or len(numbers) <= len(names)):
            listed = ",".join(map(str, sorted(numbers)[:20]))
            remedy = f"If they are, give --classes={listed}. If -1 means no label, list only the others."
            raise DataError("the labels that are below 0 may or may not be classes", remedy)

    def _numbers(self) -> Counter[int]:
        return Counter({label: count for label, count in self._counts.items() if isinstance(label, int)})


def may_name_signs(classes: Sequence[str]) -> bool:
    """Whether these could be meant as names for -1 and 1, or for -1, 0 and 1."""
    return len(classes) in (2, 3) and all(isinstance(as_number(name), str) for name in classes)


def _is_mark(label: Label, names: Collection[Label]) -> bool:
    """Whether it stands for a missing value. Beside `+`, a `-` doesn't."""
    return label in _MISSING_NUMBERS or (label in _MISSING_NAMES and not (label == "-" and "+" in names))


def _check_distinct(classes: Sequence[str]) -> None:
    spellings: dict[str, str] = {}
    for name in classes:
        plain = _BETWEEN_WORDS.sub(" ", unicodedata.normalize("NFKC", name).casefold())
        plain = plain.strip(".,;\"' ") or plain  # Punctuation alone is a tag of its own.
        if (other := spellings.setdefault(plain, name)) != name:
            remedy = "Spell them alike or, if they are two classes, list all with classes (--classes)."
            raise DataError(f"the labels {other!r} and {name!r} differ only in spelling", remedy)


class ClassNumbers(dict[Label, int]):
    """Gives a name its place in `classes`, and a mark of a missing value -100. Without classes, numbers stay."""

    def __init__(
        self, classes: Sequence[str] | None, numbering: Numbering = "given", *, may_be_missing: bool = False
    ) -> None:
        super().__init__()
        self._classes, self._may_be_missing = classes, may_be_missing
        self._numbering = numbering
        for number, name in enumerate(classes or ()):
            label = _name_of_truth(name) or as_number(name.strip())
            if isinstance(label, str) or (isinstance(label, int | float) and numbering != "recorded"):
                self[label] = number
            if label in _TRUTH_NAMES and numbering == "given":
                self.setdefault(_TRUTH_NAMES.index(label), number)
        self._takes_numbers = numbering != "learnt" and int not in set(map(type, self))

    def __missing__(self, label: Label) -> int:
        self[label] = self._number_of(label)
        return self[label]

    def _number_of(self, label: Label) -> int:
        if self._numbering == "unsettled":
            return 0
        if self._may_be_missing and _is_mark(label, self):
            return IGNORE
        if label in _TRUTH_NAMES and (self._classes is None or self._takes_numbers or 1 in self):
            return self[_TRUTH_NAMES.index(label)]
        if self._classes is None:
            if type(label) is int:
                return label
            remedy = "Correct it or, if all are names, list them with classes (--classes)."
            if type(label) is float:
                remedy = "Correct it or, if all are scores, give --task regression."
            raise DataError(f"the label {brief(label)} is not a whole number, and the others are", remedy)
        if label == IGNORE or (type(label) is int and self._takes_numbers and -1 <= label < len(self._classes)):
            return int(label)
        remedy = suggest(label, self._classes[:50])
        if type(label) is not str:
            remedy += " For a number to be a class, or a place among them, list them with classes (--classes)."
        elif self._numbering == "given":
            remedy += " Or give all the classes as the input spells them (--classes)."
        raise DataError(f"the label {brief(label)} is not one of the classes", remedy)
