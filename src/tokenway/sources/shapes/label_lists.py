"""Records with a list of labels: a text's several classes, or a verdict on each step of a solution."""

from __future__ import annotations

import shlex
from typing import NamedTuple

from tokenway.core.errors import DataError, brief
from tokenway.sources.shapes.cells import Reading, Texts, Values, as_list, as_text, read_texts
from tokenway.sources.shapes.labels import Label, clean_labels

FLAG = "class"  # The role of a column that says whether one class applies. Its key is this, a space and its name.

_FLAGS = {"0": False, "0.0": False, "false": False, "1": True, "1.0": True, "true": True}
_MOST_CLASSES = 1 << 14  # Every row has a number for each.
_ONLY_CLASSES = frozenset({"classes"})
_SIGNS = {"+": 1, "-": 0}


class Flagged(NamedTuple):
    """Texts with their labels.

    Attributes:
        readings: has `classes` if the labels may list the classes, and `multi-hot` if they may flag them.
        absent: the classes that the record names as not applying.
    """

    texts: Texts
    labels: list[Label]
    readings: frozenset[str]
    absent: tuple[str, ...] = ()


class Solution(NamedTuple):
    prompt: str
    steps: list[str]
    labels: list[Label]


def as_flag(value: object) -> bool | None:
    return _FLAGS.get(str(value).strip().lower()) if isinstance(value, str | int | float) else None


def _read_columns(values: Values, reading: Reading) -> Flagged:
    cells = {key.removeprefix(f"{FLAG} "): values.pop(key) for key in list(values) if key.startswith(FLAG)}
    flags = {name: as_flag(cell) for name, cell in cells.items()}
    for name, flag in flags.items():
        if flag is None:
            remedy = f"Give 0 or 1 or, if it is no class, add --ignore {shlex.quote(name)}."
            raise DataError(f"each column is read as a class, but {brief(name)} is {brief(cells[name])}", remedy)
    absent = tuple(name for name in flags if not flags[name])
    return Flagged(read_texts(values, reading), [name for name in flags if flags[name]], _ONLY_CLASSES, absent)


def read_flagged(values: Values, reading: Reading) -> Flagged:
    if next(reversed(values)).startswith(FLAG):
        return _read_columns(values, reading)
    _, given = values.popitem()
    listed = as_list(given)
    if not isinstance(listed, list):  # One cell, such as "joy, pride".
        listed = [part for part in listed.split(",") if part.strip()] if isinstance(listed, str) else [listed]
    labels = clean_labels([*listed])
    if {*map(type, labels)} == {str} and len(set(labels)) == len(labels):  # The usual case, in half the time.
        return Flagged(read_texts(values, reading), labels, _ONLY_CLASSES)
    readings = set()
    if len(labels) > 1 and all(not isinstance(label, str) and 0 <= label <= 1 for label in labels):
        readings.add("multi-hot")
    are_classes = all(isinstance(label, str) or (type(label) is int and 0 <= label < _MOST_CLASSES) for label in labels)
    if are_classes and len(set(labels)) == len(labels) and bool not in map(type, listed):
        readings.add("classes")
    if not readings:
        remedy = f"List its classes once each, by name or by number under {_MOST_CLASSES:,}, or give 0 or 1 for each."
        raise DataError(f"the labels are {brief(given)}", f"{remedy} A tag for each word needs a list of tokens.")
    return Flagged(read_texts(values, reading), labels, frozenset(readings))


def read_solution(values: Values, _: Reading) -> Solution:
    prompt, steps, given = values.values()
    steps, verdicts = as_list(steps), as_list(given)
    if not isinstance(steps, list) or not isinstance(verdicts, list) or not steps or len(steps) != len(verdicts):
        raise DataError(f"the steps are {brief(steps)} and the labels {brief(given)}", "Give two lists of one length.")
    labels = clean_labels([_SIGNS.get(verdict, verdict) if type(verdict) is str else verdict for verdict in verdicts])
    if not all(isinstance(label, str) or (type(label) is int and label >= 0) for label in labels):
        raise DataError(f"the steps' labels are {brief(given)}", "Give true and false, or classes counted from 0.")
    return Solution(as_text(prompt, "prompt"), [as_text(step, "step") for step in steps], labels)
