"""Reading the values in a tool call: JSON, or Python's spelling of the same values."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable
from typing import Any, NoReturn

from tokenway.core.errors import brief

_CONSTANTS = {"true": True, "True": True, "false": False, "False": False, "null": None, "None": None}
_CONSTANT = re.compile("|".join(_CONSTANTS))
_STRING = re.compile(r"""(['"])((?:(?!\1)[^\\]|\\.)*+)\1""", re.DOTALL)
_ESCAPE = re.compile(r"\\(?:x([0-9a-fA-F]{2})|u([0-9a-fA-F]{4})|U([0-9a-fA-F]{8})|(.))", re.DOTALL)
_ESCAPED = dict(zip("abfnrtv\\'\"", "\a\b\f\n\r\t\v\\'\"", strict=True))
_BARE_KEY = re.compile(r"[^:,{}]*")
_NOT_SPACE = re.compile(r"\S|\Z")


class MalformedError(ValueError):
    """A sampled turn can't be read. The message is the reason."""


def unexpected(text: str, position: int, place: str) -> MalformedError:
    if rest := text[position:].strip():
        return MalformedError(f"{brief(rest, 40)} is not expected {place}")
    return MalformedError(f"the turn ends {place}")


def without_repeats(pairs: Iterable[tuple[str, object]]) -> dict[str, object]:
    members: dict[str, object] = {}
    for key, value in pairs:
        if key in members:
            raise MalformedError(f"{brief(key)} is given twice")
        members[key] = value
    return members


def _refuse_constant(name: str) -> NoReturn:
    raise MalformedError(f"{name} is not a JSON value")


_JSON = json.JSONDecoder(object_pairs_hook=without_repeats, parse_constant=_refuse_constant)


def read_json(text: str, position: int) -> tuple[Any, int]:
    """The value that starts here, and where it ends."""
    try:
        return _JSON.raw_decode(text, position)
    except json.JSONDecodeError as error:
        place = brief(text[error.pos :], 30) if error.pos < len(text) else "the end"
        raise MalformedError(f"the JSON is not valid: {error.msg.removesuffix(' at')} at {place}") from None


def read_literal(text: str, position: int, quote: str = "") -> tuple[object, int]:
    """`read_json` that takes Python's spellings too.

    Args:
        quote: the template's own mark around strings, if it has one. Such strings have no escapes, and keys no quotes.
    """
    position = _skip_space(text, position)
    if quote and text.startswith(quote, position):
        start = position + len(quote)
        if (end := text.find(quote, start)) < 0:
            raise MalformedError("a string is never closed")
        return text[start:end], end + len(quote)
    if text.startswith(("[", "{"), position):
        return _read_container(text, position, quote)
    if constant := _CONSTANT.match(text, position):
        return _CONSTANTS[constant[0]], constant.end()
    try:
        return read_json(text, position)
    except MalformedError:
        if string := _STRING.match(text, position):
            return _ESCAPE.sub(_unescape, string[2]), string.end()
    raise unexpected(text, position, "where a value should be")


def _read_container(text: str, position: int, quote: str) -> tuple[object, int]:
    is_list = text[position] == "["
    closer, place = ("]", "in a list") if is_list else ("}", "in an object")
    keys: list[str] = []
    values: list[object] = []
    position = _skip_space(text, position + 1)
    while not text.startswith(closer, position):
        if not is_list:
            key, position = _read_key(text, position, quote)
            keys.append(key)
        value, position = read_literal(text, position, quote)
        values.append(value)
        position = _skip_space(text, position)
        if text.startswith(",", position):
            position = _skip_space(text, position + 1)
        elif not text.startswith(closer, position):
            raise unexpected(text, position, place)
    return values if is_list else without_repeats(zip(keys, values, strict=True)), position + 1


def _read_key(text: str, position: int, quote: str) -> tuple[str, int]:
    """A key, and the end of its colon."""
    key: object
    if quote and not text.startswith(quote, position) and (bare := _BARE_KEY.match(text, position)):
        key, end = bare[0], bare.end()
    else:
        key, end = read_literal(text, position, quote)
    end = _skip_space(text, end)
    if not isinstance(key, str) or not text.startswith(":", end):
        raise unexpected(text, position, "where a key should be")
    return key, end + 1


def _unescape(escape: re.Match[str]) -> str:
    if escape[4] is None:
        return chr(int(escape[0][2:], 16))
    return _ESCAPED.get(escape[4], escape[0])  # Python keeps the backslash of an unknown escape.


def _skip_space(text: str, position: int) -> int:
    found = _NOT_SPACE.search(text, position)
    return found.start() if found else position
