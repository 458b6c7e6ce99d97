"""A value gives the same result from JSON as from a table's cell, which is always text."""

from __future__ import annotations

import ast
import contextlib
import re
from typing import NamedTuple

import orjson

from tokenway.core.errors import DataError, brief

Values = dict[str, object]  # A record's fields by role, in the order of its shape's pattern.
Texts = tuple[str, ...]

_WHOLE = re.compile(r"[-+]?\d{1,18}", re.ASCII)
_DECIMAL = re.compile(r"[-+]?(\d+\.\d*|\.\d+|\d+(?=e))(e[-+]?\d+)?", re.ASCII | re.IGNORECASE)
_ITEM = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|[-+.\w]++"""
_SPACED = re.compile(rf"\s*\[(?:\s*(?:{_ITEM}))+\s*\]\s*")


class Reading(NamedTuple):
    """What bears on the meaning of a record's values: the `chat` option, and whether they are a table's cells."""

    chat: bool | None
    are_cells: bool


def as_text(value: object, role: str) -> str:
    if type(value) is str:
        return value
    if type(value) is int or (type(value) is float and abs(value) < 1e15):  # JSON's parser rounds longer numbers.
        return str(value)
    raise DataError(f"the {role} is {brief(value)}", "Give a string, or remove the record.")


def read_text(values: Values, _: Reading) -> str:
    return as_text(values["text"], "text")


def read_texts(values: Values, _: Reading) -> Texts:
    return tuple(map(as_text, values.values(), values))


def is_broken(text: str) -> bool:
    """Whether it holds half of a surrogate pair, which UTF-8 can't."""
    try:
        text.encode()
    except UnicodeEncodeError:
        return True
    return False


def is_prose(text: str) -> bool:
    words = text.count(" ") + 1
    if not text.isascii():  # Some scripts have no spaces, and about two characters to a word.
        words += sum(character >= "\u2e80" for character in text[:100]) // 2
    return words >= 10 or (words >= 4 and text.rstrip().endswith((*".?!", "\u3002", "\uff1f", "\uff01")))


def as_number(value: object) -> object:
    """A string that spells a number as that number, and all else as it is."""
    if type(value) is not str:
        return value
    text = value.strip()
    if _WHOLE.fullmatch(text):
        return int(text)
    return float(text) if _DECIMAL.fullmatch(text) else value


def as_list(value: object) -> object:
    """A list or an object that a cell spells in JSON, or as Python or NumPy print it; all else as it is."""
    if type(value) is not str or not value.lstrip().startswith(("[", "{")):
        return value
    with contextlib.suppress(orjson.JSONDecodeError):
        return orjson.loads(value)
    if _SPACED.fullmatch(value):  # Python would join NumPy's strings into one, as no commas part them.
        value = f"[{','.join(re.findall(_ITEM, value))}]"
    try:
        return ast.literal_eval(value.strip())
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        raise DataError(f"{brief(value)} is not a list", "Write it as JSON.") from None


def parsed(value: object, role: str) -> object:
    """A list or an object, perhaps from its JSON."""
    if type(value) is not str:
        return value
    try:
        return orjson.loads(value)
    except orjson.JSONDecodeError as error:
        cause = f"the {role} is a string that is not JSON: {brief(value)}"
        raise DataError(cause, f"Correct it: {error.msg}.") from None
