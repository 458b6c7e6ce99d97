"""Streaming the records of a JSON array, or of objects that span lines, with each one's line."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from typing import TextIO

from tokenway.core.errors import DataError
from tokenway.sources.options import ReadOptions
from tokenway.sources.readers.streams import ESCAPED_BYTE, MAX_RECORD_BYTES, not_utf8, too_large
from tokenway.sources.roles import stand_ins, usable_names

_NOT_SPACE = re.compile(r"[^ \t\r\n]")
_READ_CHARACTERS = 1 << 20
_LONGEST_TOKEN = 32  # An error this near the end of what was read may be only a number or an escape cut short.


def read_values(file: TextIO, name: str, list_key: str | None) -> Iterator[tuple[int, object]]:
    """With `list_key`, the file is one object, and the records are in that list of it."""
    cursor = _Cursor(file, name)
    if list_key is not None:
        for key in cursor.keys_of_object():
            if key == list_key:
                yield from cursor.items_of_array()
            else:
                cursor.value()
    elif cursor.peek() == "[":
        yield from cursor.items_of_array()
        if cursor.peek():
            raise cursor.broken("more follows the array")
    while cursor.peek():
        yield cursor.value()


def find_list_key(file: TextIO, name: str, options: ReadOptions) -> str | None:
    """Where the file is one object that is no record itself, the key of its only list of records."""
    cursor, keys = _Cursor(file, name), []
    try:
        for key in cursor.keys_of_object():
            if usable_names([key], options) and not stand_ins([key], options):
                return None
            if cursor.peek() != "[":
                cursor.value()
            elif sum(_is_record(item) for _, item in cursor.items_of_array()):
                keys.append(key)
        return keys[0] if len(keys) == 1 and not cursor.peek() else None
    except DataError:  # Reading the file will name the fault.
        return None


def _is_record(item: object) -> bool:
    """A chat's message is none, though its `content` could pass for a text."""
    return isinstance(item, dict) and not item.keys() & {"role", "from", "speaker"}


class _Cursor:
    """A place in a file, of which it holds only the part that is being parsed."""

    def __init__(self, file: TextIO, name: str) -> None:
        self._file, self._name = file, name
        self._decoder = json.JSONDecoder()
        self._text, self._position, self._line = "", 0, 1

    def peek(self) -> str:
        """The next character that is not white space; empty at the end of the file."""
        while not (found := _NOT_SPACE.search(self._text, self._position)):
            self._advance(len(self._text))
            if not self._read_more():
                return ""
        self._advance(found.start())
        return found[0]

    def take(self, character: str) -> bool:
        if self.peek() != character:
            return False
        self._position += 1
        return True

    def items_of_array(self) -> Iterator[tuple[int, object]]:
        return (self.value() for _ in self._members("[", "]"))

    def keys_of_object(self) -> Iterator[str]:
        """The caller reads each key's value before it asks for the next."""
        for _ in self._members("{", "}"):
            _, key = self.value()
            if not isinstance(key, str) or not self.take(":"):
                raise self.broken("Expecting a key and ':'")
            yield key

    def _members(self, opening: str, closing: str) -> Iterator[None]:
        if not self.take(opening):
            raise self.broken(f"Expecting {opening!r}")
        while not self.take(closing):
            yield
            if not self.take(",") and self.peek() != closing:
                raise self.broken(f"Expecting ',' or {closing!r}")

    def value(self) -> tuple[int, object]:
        self.peek()
        line = self._line
        while True:
            try:
                value, end = self._decoder.raw_decode(self._text, self._position)
            except json.JSONDecodeError as error:
                is_cut = error.msg.startswith("Unterminated") or error.pos > len(self._text) - _LONGEST_TOKEN
                if is_cut and self._read_more():
                    continue
                self._advance(error.pos)
                raise self.broken(error.msg) from None
            except (RecursionError, ValueError):
                raise self.broken("nested too deeply, or a number is too long") from None
            if end > len(self._text) - _LONGEST_TOKEN and isinstance(value, int | float) and self._read_more():
                continue
            self._advance(end)
            return line, value

    def broken(self, cause: str) -> DataError:
        return DataError(f"this is not valid JSON ({cause})", "Correct the file.", f"{self._name}:{self._line}")

    def _advance(self, position: int) -> None:
        self._line += self._text.count("\n", self._position, position)
        self._position = position

    def _read_more(self) -> bool:
        held = len(self._text) - self._position
        if held > MAX_RECORD_BYTES:
            raise too_large().at(f"{self._name}:{self._line}")
        more = self._file.read(max(_READ_CHARACTERS, held))  # Doubling keeps a long record's parsing linear.
        if not more:
            return False
        self._text, self._position = self._text[self._position :] + more, 0
        if not more.isascii() and (byte := ESCAPED_BYTE.search(self._text, held)):
            self._advance(byte.start())
            raise not_utf8(ord(byte[0]) & 0xFF).at(f"{self._name}:{self._line}")
        return True
