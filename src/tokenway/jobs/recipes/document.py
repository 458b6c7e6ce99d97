"""A YAML file, read by the type that each value should have.

YAML's own guesses are never used, so `no` stays a word where one is wanted, and `1e9` is a number. The file is only
parsed into nodes: no tag makes an object or runs anything.
"""

from __future__ import annotations

import re
import types
import typing
from collections.abc import Collection, Mapping, Sequence
from decimal import Decimal
from typing import Any, Literal, NamedTuple

import yaml

from tokenway.core.errors import DataError, brief, suggest

_NUMBER = re.compile(r"[-+]?((0|[1-9](_?\d)*)(\.\d*)?|\.\d+)([eE][-+]?\d{1,3})?", re.ASCII)  # To YAML, 010 is eight.
_PASTED_SPACE = re.compile(rb"(^ *-?|:)\xc2\xa0", re.MULTILINE)  # As web pages give it, where YAML needs a space.
_NULLS = ("null", "Null", "NULL", "~")
_TRUTHS = {"true": True, "false": False}
_OLD_TRUTHS = {"yes": True, "on": True, "no": False, "off": False}
_PLAIN_TAGS = {f"tag:yaml.org,2002:{name}" for name in ("str", "seq", "map")}
_TYPE_NAMES: dict[object, str] = {
    str: "text",
    int: "a whole number such as 4096 or 1e9",
    float: "a number such as 0.7 or 1e-3",
    bool: "true or false",
    Literal: "one word",
    Sequence: "a list",
    Mapping: "keys with values",
}


class Entry(NamedTuple):
    """A value in the file, with the key that it stands under and that key's line."""

    node: yaml.Node
    name: str
    file: str
    line: int

    @property
    def place(self) -> str:
        return f"{self.file}:{self.line}"

    @property
    def is_empty(self) -> bool:
        return self._plain == ""

    @property
    def is_scalar(self) -> bool:
        return isinstance(self.node, yaml.ScalarNode)

    def refusal(self, cause: str, remedy: str) -> DataError:
        return DataError(cause, remedy, self.place)

    def mapping(self, known: Collection[str] | None = None) -> dict[str, Entry]:
        """Its entries by key, with those that `<<` merges in."""
        if not isinstance(self._checked(), yaml.MappingNode):
            raise self._mismatch("keys with values, as in `key: value`")
        merged: dict[str, Entry] = {}
        own: dict[str, Entry] = {}
        for key, value in self.node.value:
            line = key.start_mark.line + 1
            name = Entry(key, "a key", self.file, line).read(str)
            entry = Entry(value, name, self.file, line)
            if name in own:
                raise entry.refusal(f"the key {name!r} is on line {own[name].line} too", "Remove or rename one.")
            own[name] = entry
            if name == "<<":
                for other in entry.items():
                    merged = other.mapping(known) | merged
            elif known is not None and name not in known:
                remedy = suggest(name, known) if known else "It takes none."
                raise entry.refusal(f"{self.name} has no key {name!r}", remedy)
        return merged | {name: entry for name, entry in own.items() if name != "<<"}

    def items(self) -> list[Entry]:
        """Those of a list. Any other value is a list of one."""
        if not isinstance(self._checked(), yaml.SequenceNode):
            return [self]
        return [Entry(node, self.name, self.file, node.start_mark.line + 1) for node in self.node.value]

    def read(self, wanted: object) -> Any:
        """As a value of the annotation `wanted`. A union's members that no file can hold are passed over."""
        is_union = typing.get_origin(wanted) in (typing.Union, types.UnionType)
        choices = {typing.get_origin(one) or one: one for one in (typing.get_args(wanted) if is_union else [wanted])}
        node = self._checked()
        if self._plain in _NULLS and (type(None) in choices or object in choices):
            return None
        if isinstance(node, yaml.MappingNode) and (Mapping in choices or object in choices):
            inner = typing.get_args(choices.get(Mapping, Mapping[str, object]))[1]
            return {name: entry.read(inner) for name, entry in self.mapping().items()}
        if isinstance(node, yaml.SequenceNode) and (Sequence in choices or object in choices):
            (inner,) = typing.get_args(choices.get(Sequence, Sequence[object]))
            return [item.read(inner) for item in self.items()]
        if self.is_scalar and (value := self._scalar(choices)) is not None:
            return value
        raise self._mismatch(" or ".join(word for kind, word in _TYPE_NAMES.items() if kind in choices))

    @property
    def _plain(self) -> str | None:
        """The text of a scalar that has no quotes."""
        return self.node.value if isinstance(self.node, yaml.ScalarNode) and not self.node.style else None

    def _scalar(self, choices: Mapping[object, object]) -> object:
        """None if it is none of the choices. No option is a negative number."""
        text: str = self.node.value
        if object in choices:
            return self._untyped()
        if Literal in choices and text not in (words := typing.get_args(choices[Literal])):
            raise self.refusal(f"{self.name} can't be {brief(text)}", suggest(text, words))
        if str in choices or Literal in choices:
            return text
        if bool in choices:
            return (_TRUTHS | _OLD_TRUTHS).get(text.lower())
        if not _NUMBER.fullmatch(text) or not choices.keys() & {int, float}:
            return None
        number = Decimal(text)
        if not 0 <= number < 2**63:
            raise self.refusal(f"{self.name} is {brief(text)}", "Give a number from 0 to 9e18.")
        if int in choices and number == int(number):
            return int(number)
        return float(number) if float in choices else None

    def _untyped(self) -> object:
        """As JSON would spell it."""
        if (text := self._plain) is None:
            return self.node.value
        if text.lower() in _OLD_TRUTHS:
            cause = f"{self.name} is {text}, which may be a word or a truth value"
            raise self.refusal(cause, "Write true or false, or put it in quotes.")
        if _NUMBER.fullmatch(text):
            return float(text) if {*".eE"} & {*text} else int(text)
        return _TRUTHS.get(text.lower(), text)

    def _checked(self) -> yaml.Node:
        if self.node.tag not in _PLAIN_TAGS:
            raise self.refusal(f"{self.name} has the tag {brief(self.node.tag)}", "Remove it: a recipe is plain data.")
        if self.is_empty:
            raise self.refusal(f"{self.name} has no value", "Give one, or leave it out. Quote text that starts with #.")
        return self.node

    def _mismatch(self, wanted: str) -> DataError:
        found = "a list" if isinstance(self.node, yaml.SequenceNode) else "keys with values"
        return self.refusal(f"{self.name} is {brief(self.node.value) if self.is_scalar else found}", f"Give {wanted}.")


def parse(contents: bytes, file: str) -> Entry:
    """The whole file's value."""
    try:
        node = yaml.compose(contents, yaml.BaseLoader)
    except yaml.reader.ReaderError as error:
        line = contents.count(b"\n", 0, error.position) + 1
        raise DataError(f"this is not UTF-8 text ({error.reason})", "Save it as UTF-8.", f"{file}:{line}") from None
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(error, contents, file) from None
    if node is None:
        raise DataError("the recipe is empty", "Give it sources.", file)
    return Entry(node, "the recipe", file, node.start_mark.line + 1)


def _syntax_error(error: yaml.MarkedYAMLError, contents: bytes, file: str) -> DataError:
    """It leaves out YAML's own quote of the line, which may hold a URL's credential."""
    line, context = error.problem_mark.line + 1 if error.problem_mark else 1, error.context
    if context and error.context_mark:
        context += f" from line {error.context_mark.line + 1}"
    cause = ", ".join(filter(None, (context, error.problem)))
    remedy = "Check the indentation, and put quotes around text that starts with * or holds a colon and a space."
    if r"'\t'" in cause:
        cause, remedy = "there is a tab, which YAML does not allow here", "Use spaces."
    elif (pasted := _PASTED_SPACE.search(contents)) and (own := contents.count(b"\n", 0, pasted.end()) + 1) <= line:
        cause, remedy, line = "there is a no-break space", "Type a plain space in its place.", own
    return DataError(f"this is not valid YAML: {cause}", remedy, f"{file}:{line}")
