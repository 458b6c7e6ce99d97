"""Recognising a record by its fields."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from tokenway.core.errors import DataError, brief, suggest

Kind = Literal["text", "chat"]

# Training on the text alone would learn a rejected answer, or forget a class, without a word.
_OTHER_TASKS = {"label", "labels", "chosen", "rejected", "completion"}
_NAME_THE_FIELD = "with text_field (--text-field) or messages_field (--messages-field)"


class Shape(NamedTuple):
    """A kind of record, and its fields as that record spells them: the text, or the messages and any tools."""

    kind: Kind
    fields: tuple[str, ...]


@dataclass(frozen=True)
class FieldNames:
    """The field that the caller named, if any."""

    text: str | None = None
    messages: str | None = None

    def __post_init__(self) -> None:
        if self.text is not None and self.messages is not None:
            raise DataError("both text_field and messages_field are given", "A store holds one kind: give one.")

    def recognise(self, keys: Collection[Any]) -> Shape:
        spelt = {str(key).strip().lower(): key for key in keys} | {key: key for key in keys}
        tools = (spelt["tools"],) if "tools" in spelt else ()
        found = f"its fields are {brief(list(keys), 200)}"
        if (named := self.messages if self.text is None else self.text) is not None:
            key = spelt.get(named, spelt.get(named.strip().lower()))
            if key is None:
                raise DataError(f"the record has no field {named!r}; {found}", suggest(named, list(map(str, keys))))
            return Shape("chat", (key, *tools)) if self.text is None else Shape("text", (key,))
        if ("text" in spelt) == ("messages" in spelt):
            which = "both 'text' and" if "text" in spelt else "neither 'text' nor"
            raise DataError(f"the record has {which} 'messages'; {found}", f"Name the one to use {_NAME_THE_FIELD}.")
        if other := sorted(_OTHER_TASKS & spelt.keys()):
            remedy = f"To train on the text or the messages alone, name that field {_NAME_THE_FIELD}."
            raise DataError(f"the record's {other[0]!r} field would be ignored; {found}", remedy)
        return Shape("text", (spelt["text"],)) if "text" in spelt else Shape("chat", (spelt["messages"], *tools))


class Recogniser:
    """Recognises records, doing the work once for each set of fields."""

    def __init__(self, names: FieldNames) -> None:
        self._names = names
        self._keys: tuple[Any, ...] | None = None
        self._shape = Shape("text", ())

    def shape_of(self, record: Any) -> Shape:
        if not isinstance(record, dict | Mapping):
            raise DataError(f"{brief(record)} is not a record", 'Write {"text": "..."} or {"messages": [...]}.')
        keys = tuple(record)
        if keys != self._keys:
            try:
                self._shape, self._keys = self._names.recognise(keys), keys
            except DataError:
                # A table gives each record every column, so a null field counts as absent.
                present = [key for key in keys if record[key] is not None]
                if len(present) in (0, len(keys)):
                    raise
                return self._names.recognise(present)
        return self._shape
