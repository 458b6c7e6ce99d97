"""The fields that the caller keeps. Each is stored in the simplest form in which no two of its values become one."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Sequence
from decimal import Decimal, InvalidOperation
from typing import NamedTuple

import numpy as np

from tokenway.core.errors import DataError, RowError, brief
from tokenway.core.ragged import Ragged
from tokenway.rows.fields import KEPT_JSON, KEPT_TEXT, Field
from tokenway.sources.records import NOT_PLAIN
from tokenway.sources.shapes.cells import is_broken

_EXACT_IN_FLOAT = 2**53
_READS_AS_JSON = re.compile(r'-?\d[\d.e+-]*|true|false|NaN|-?Infinity|[\[{"].*', re.DOTALL)
# An id such as 007 or +49 is none.
_NUMBER_CELL = re.compile(r"\s*(?:(?P<whole>0|-?[1-9]\d{0,17})|-?\d+(?:\.\d+|(?=[eE]))(?:[eE][-+]\d+)?)\s*", re.ASCII)

# A column of cells is numbers only if no two become one, as 1.1 and 1.10 would. That is sure, for any number of cells
# and for later ones, if all are written in one way.
# `repr` gives 1.0, 0.5 and 1e-05; `short` gives 1 instead; `plain` gives 0.00001 too; and `power` gives 5e-01.
# The others are Python's formats.
_WHOLE_SPELLINGS = ("short", "plain", ".17g")
SPELLINGS = (*_WHOLE_SPELLINGS, "repr", "power", *(f".{digits}{style}" for style in "fe" for digits in range(1, 21)))
_MOST_COMPARED = 1 << 18  # Different cells in mixed spellings, which must be held to be compared.
_PADDED = re.compile(r"-?0\d")  # As in the date 01.02.

_WHOLE, _FLOAT = Field("int64", "one", is_extra=True), Field("float64", "one", is_extra=True)
_STRINGS = ("word", "string like JSON", "int cell", "long cell", "float cell")
_SCALARS = ("bool", "int", "long", "huge", "float")
_LISTS = ("ints", "longs", "floats", "list")
_EVERYTHING = ("missing", "broken string", "object", *_STRINGS, *_SCALARS, *_LISTS)

# Each way to store a field, with the sorts of value (see `_sort_of`) that it keeps apart. The first that fits is taken.
FORMS = {
    "whole numbers": (_WHOLE, {"int", "long", "int cell", "long cell"}),
    "truths": (_WHOLE, {"bool"}),
    "numbers": (_FLOAT, {"missing", "int", "float", "int cell", "float cell"}),
    "optional truths": (_FLOAT, {"missing", "bool"}),
    "strings": (KEPT_TEXT, {"missing", *_STRINGS}),
    # What is no string is written as JSON, which none of the strings could be.
    "words": (KEPT_TEXT, {"missing", "word", "object", *_SCALARS}),
    "lists of whole numbers": (_WHOLE._replace(align="list"), {"ints", "longs"}),
    "lists of numbers": (_FLOAT._replace(align="list"), {"ints", "floats"}),
    "JSON": (KEPT_JSON, {*_EVERYTHING}),
}


class SeenValues:
    """The sorts of a kept field's values, and the spellings that fit all its cells.

    Attributes:
        cells: the cell of each number. None once two share one, one loses digits, or there are too many.
    """

    def __init__(self) -> None:
        self.sorts: set[str] = set()
        self.spellings: tuple[str, ...] = SPELLINGS
        self.cells: dict[float, str] | None = {}

    def add(self, values: Sequence[object], *, are_cells: bool) -> None:
        if are_cells and {*map(type, values)} <= {str}:
            values = list(set(values))
        sorts = _sorts_of(values, are_cells)
        self.sorts.update(sorts)
        if are_cells and self.spellings:
            cells = _NumberCells(values, sorts)
            self.spellings = tuple(one for one in self.spellings if cells.first_misspelt(one) is None)
        if are_cells and self.cells is not None:
            pairs = zip(values, sorts, strict=True)
            numbers = [str(value).strip().lower() for value, sort in pairs if sort in ("int cell", "float cell")]
            self._compare(numbers if all(map(_is_exact, numbers)) else None)

    def merge(self, other: SeenValues) -> None:
        self.sorts |= other.sorts
        self.spellings = tuple(one for one in self.spellings if one in other.spellings)
        self._compare(None if other.cells is None else other.cells.values())

    def _compare(self, cells: Iterable[str] | None) -> None:
        if (known := self.cells) is None or cells is None:
            self.cells = None
            return
        have_merged = any(known.setdefault(float(cell), cell) != cell for cell in cells)
        if have_merged or len(known) > _MOST_COMPARED:
            self.cells = None


class Kept(NamedTuple):
    """How one kept field is stored.

    Attributes:
        form: a name in `FORMS`; None for a store that recorded none, where a string may spell a number.
        spellings: those that fit the cells so far. With none, they are mixed, and any may follow.
        has_misspelt: some cells of the input don't have the first of those, and must be refused.
    """

    field: Field
    form: str | None
    spellings: tuple[str, ...] = SPELLINGS
    has_misspelt: bool = False

    @classmethod
    def choose(cls, name: str, seen: SeenValues) -> Kept:
        sorts = seen.sorts - {"not plain"}  # The pass that writes refuses that, with its line.
        if seen.sorts <= {"missing"}:
            raise DataError(f"no record has the field {name!r}", "Correct the name in keep (--keep).")
        fits = ((field, form) for form, (field, held) in FORMS.items() if sorts <= held)
        stay_apart = bool(seen.spellings) or seen.cells is not None
        return next(cls(field, form, seen.spellings) for field, form in fits if stay_apart or form != "numbers")

    @property
    def has_spellings(self) -> bool:
        """Whether a cell's spelling matters."""
        return self.field == _FLOAT

    def narrowed(self, seen: SeenValues) -> Kept:
        """For more input to a store."""
        spellings = tuple(one for one in self.spellings if one in seen.spellings)
        return Kept(
            self.field, self.form, spellings or self.spellings[:1], has_misspelt=bool(self.spellings) and not spellings
        )

    def column(self, name: str, values: Sequence[object], *, are_cells: bool) -> Ragged:
        """A missing value is NaN, an empty string or None. Raises `RowError`."""
        self._check(name, values, are_cells or self.form is None)
        if self.field.holds == "json":
            return _utf8(map(_as_json, values))
        if self.field.holds == "text":
            return _utf8(value if type(value) is str else _as_json(value) for value in values)
        if self.field.align == "list":
            return Ragged.from_rows([value for value in values if isinstance(value, list)], self.field.dtype)
        parse = float if self.has_spellings else int
        numbers = [parse(value or "nan") if type(value) is str else value for value in values]
        return Ragged(np.array(numbers, self.field.dtype), np.arange(len(values) + 1))

    def _check(self, name: str, values: Sequence[object], are_cells: bool) -> None:
        def refusal(index: int, cause: str) -> RowError:
            cause = f"{cause}, and this record has {brief(values[index])}"
            return RowError(index, DataError(cause, "Correct it, or make a new store."))

        sorts = _sorts_of(values, are_cells)
        if "not plain" in sorts:
            index = sorts.index("not plain")
            raise RowError(index, DataError(f"the kept field {name!r} is {brief(values[index])}", "Give plain data."))
        if not self.sorts.issuperset(sorts):
            index = next(index for index, sort in enumerate(sorts) if sort not in self.sorts)
            raise refusal(index, f"the store has the kept field {name!r} as {self.form or self.field.dtype}")
        if self.has_misspelt and (wrong := _NumberCells(values, sorts).first_misspelt(self.spellings[0])) is not None:
            raise refusal(wrong, f"the numbers of the kept field {name!r} are written in another way so far")

    @property
    def sorts(self) -> set[str]:
        """Those that the field can take."""
        if self.form is not None:
            return FORMS[self.form][1]
        if self.field.holds == "text":
            return {*_EVERYTHING}
        return {sort for field, sorts in FORMS.values() if field == self.field for sort in sorts}


def column_name(path: str) -> str:
    """A field's name in the store, where it is also part of a file's name."""
    return re.sub(r"\W", "_", path)


def _sorts_of(values: Sequence[object], are_cells: bool) -> list[str]:
    return list(map(_sort_of_cell if are_cells else _sort_of, values))


def _sort_of(value: object) -> str:
    """A `long` is a whole number that a float would round, and a `huge` one is over 64 bits."""
    if type(value) is str:
        if not value:
            return "missing"
        if is_broken(value):
            return "broken string"
        return "string like JSON" if _READS_AS_JSON.fullmatch(value) else "word"
    if type(value) is int:
        return _sort_of_whole(value)
    if type(value) is float:
        return "float"
    if value is None:
        return "missing"
    if type(value) is bool:
        return "bool"
    if isinstance(value, list):
        return _sort_of_list(value)
    return "not plain" if isinstance(value, dict) and NOT_PLAIN in value else "object"


def _sort_of_cell(value: object) -> str:
    if type(value) is not str or not (number := _NUMBER_CELL.fullmatch(value)):
        return _sort_of(value)
    if not number["whole"]:
        return "float cell"
    return "int cell" if abs(int(value)) <= _EXACT_IN_FLOAT else "long cell"


def _is_exact(cell: str) -> bool:
    """Whether a float gives back all its digits."""
    try:
        return not _PADDED.match(cell) and Decimal(cell) == Decimal(repr(float(cell)))
    except InvalidOperation:  # An exponent of many digits.
        return False


def _sort_of_whole(number: int) -> str:
    if abs(number) <= _EXACT_IN_FLOAT:
        return "int"
    return "long" if abs(number) < 2**63 else "huge"


def _sort_of_list(values: list[object]) -> str:
    types = {*map(type, values)}
    if not types <= {int, float}:
        return "list"
    wholes = _sort_of_whole(max((abs(value) for value in values if type(value) is int), default=0))
    if float in types:
        return "floats" if wholes == "int" else "list"
    return "list" if wholes == "huge" else f"{wholes}s"


class _NumberCells:
    """The cells among some values that spell numbers."""

    def __init__(self, values: Sequence[object], sorts: list[str]) -> None:
        self._first_whole = sorts.index("int cell") if "int cell" in sorts else None
        self._indices = [index for index, sort in enumerate(sorts) if sort == "float cell"]
        self._cells = [str(values[index]).strip().lower() for index in self._indices]
        self._reprs = [repr(float(cell)) for cell in self._cells]

    def first_misspelt(self, spelling: str) -> int | None:
        """The index of a cell that is not its number in this spelling."""
        if self._first_whole is not None and spelling not in _WHOLE_SPELLINGS:
            return self._first_whole
        cells = zip(self._indices, self._cells, self._reprs, strict=True)
        return next((index for index, cell, text in cells if _respelt(text, spelling) != cell), None)


def _respelt(text: str, spelling: str) -> str:
    """A float's `repr` in a spelling."""
    if spelling[0] == ".":
        return format(float(text), spelling)
    if spelling == "power":
        return np.format_float_scientific(float(text), trim="-")
    if spelling == "plain" and "e" in text:
        return np.format_float_positional(float(text), trim="-")
    return text if spelling == "repr" else text.removesuffix(".0")


def _as_json(value: object) -> str:
    return "" if value is None else json.dumps(value, ensure_ascii=False, default=str)


def _utf8(texts: Iterable[str]) -> Ragged:
    encoded = [text.encode(errors="backslashreplace") for text in texts]
    return Ragged.from_lengths(np.frombuffer(b"".join(encoded), np.uint8), list(map(len, encoded)))
