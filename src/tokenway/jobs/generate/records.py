"""The prompt in each record of a job's input: anything that `prepare` reads, or a store of prompts."""

from __future__ import annotations

import base64
import dataclasses
import datetime
import decimal
import functools
import itertools
import json
import os
import sys
import uuid
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Literal, NamedTuple, TypedDict, Unpack, get_args

from tokenway.core.errors import DataError, brief, check_choice, check_mapping
from tokenway.core.files.locations import Location, Locator
from tokenway.core.files.scratch import Scratch
from tokenway.core.files.urls import StorageOptions
from tokenway.core.ragged import Array
from tokenway.jobs.generate.grammars import GRAMMAR_OPTIONS, grammar_of
from tokenway.jobs.generate.prompts import check_not_rendered, check_one_form, check_same_vocabulary, ids_of, reader_for
from tokenway.rows.located import Row
from tokenway.sources.options import TABLES, Format, ReadOptions, SplitBy, check_names
from tokenway.sources.readers.finding.finder import Finder
from tokenway.sources.readers.inputs import Input
from tokenway.sources.readers.objects import Given, Inputs, find_given
from tokenway.sources.readers.plan import Planner
from tokenway.sources.readers.segments import SegmentReader
from tokenway.sources.readers.tables import open_table
from tokenway.sources.records import Record, records_of
from tokenway.sources.roles import lookup, plain_name, role_of
from tokenway.sources.shapes.cells import Reading, as_list
from tokenway.sources.shapes.converter import as_record
from tokenway.sources.shapes.exchanges import Chat, Exchange, read_exchange
from tokenway.sources.shapes.recognition import recognise
from tokenway.sources.shapes.tasks import PROMPTS
from tokenway.store.native.manifest import MANIFEST
from tokenway.store.store import Store
from tokenway.text.chat.chat import ChatSplitter
from tokenway.text.chat.conversation.conversation import Answer
from tokenway.text.chat.conversation.reasoning import Reasoning, reasoning_after
from tokenway.text.chat.messages import Messages, Tools, clean_tools
from tokenway.text.tokenizer.tokenizer import Tokenizer
from tokenway.views.view import View

LastAnswer = Literal["continue", "replace"]

_ASKING_ROLES = {"prompt", "instruction", "question", "messages"}
_DATASET_ROWS = 1024


class FileOptions(TypedDict, total=False):
    """How the input is read, as in `prepare`."""

    split: str | None
    format: Format | None
    encoding: str
    split_by: SplitBy
    separator: str | None
    header: Sequence[str]
    ignore: Sequence[str]
    quoting: bool | None
    storage_options: StorageOptions | None


class Found(NamedTuple):
    """A value of the input, which may be no sound record, and where it stands."""

    value: object
    place: str
    is_text: bool = False


class Records:
    """Finds the input at once, and reads it when iterated. Copies, as of a pipe, go in `scratch`.

    Attributes:
        options: with the caller's `fields` for the roles that make the prompt.
        grammar_fields: the caller's for `GRAMMAR_OPTIONS`.
        store: the input, if it is a store or a view.
        left_out: the files that were found, and are not read.
    """

    def __init__(
        self,
        inputs: Inputs | Store | View,
        fields: Mapping[str, str] | None,
        outputs: Collection[Location],
        locator: Locator,
        scratch: Path,
        **given: Unpack[FileOptions],
    ) -> None:
        named = {"prompt" if role == "text" else role: name for role, name in check_mapping("fields", fields).items()}
        self.grammar_fields = {role: named.pop(role) for role in GRAMMAR_OPTIONS if role in named}
        self.options = ReadOptions(
            split=given.get("split"),
            format=given.get("format"),
            encoding=given.get("encoding", "utf-8"),
            split_by=given.get("split_by", "line"),
            separator=given.get("separator"),
            header=check_names("header", given.get("header", ())),
            quoting=given.get("quoting"),
            task=PROMPTS.name,
            fields=named,
            keep=("*",),  # With any kept field, the JSON reader rounds no long number.
            ignore=check_names("ignore", given.get("ignore", ())),
            chat=None,
            align={},
            takes_ids=False,  # Which would leave a table's rows in Arrow's form.
        )
        self._scratch, self.store = Scratch(scratch), _as_store(inputs, locator, self.options.split)
        finder = Finder(self.options, scratch.parent, self._scratch, {}, locator)
        self._given = find_given(inputs, self.options, finder) if self.store is None else Given([])
        for source in self._given.sources:
            if (source.path.resolve() if isinstance(source.path, Path) else source.path) in outputs:
                raise DataError("the output is among the inputs", "Choose another out.", source.name)
        self.left_out = [*self._given.left_out, *(source.name for source in self._given.other_splits)]

    def __iter__(self) -> Iterator[Found]:
        given = self._given
        if self.store is not None:
            store, name = self.store, getattr(self.store, "path", "the view")
            return (Found(store[index], f"{name}, row {index}") for index in range(len(store)))
        if given.has_files:
            return itertools.chain.from_iterable(map(self._in_file, given.sources))
        records: Iterable[object] = given.records or ()
        if given.dataset is not None:
            records = itertools.chain.from_iterable(map(records_of, given.dataset.iter(_DATASET_ROWS)))
        return (Found(record, given.sources[0].place(number)) for number, record in enumerate(records, 1))

    def _in_file(self, source: Input) -> Iterator[Found]:
        options = self.options
        if source.format in TABLES:  # Only the columns that may be used are read otherwise.
            with open_table(source) as table:
                options = dataclasses.replace(options, keep=tuple(table.schema.names))
        for segment in Planner(options, self._scratch).segments(source, sys.maxsize):
            for records in SegmentReader(segment, options):
                for value, number in zip(records.values, records.numbers.tolist(), strict=True):
                    yield Found(value, source.place(segment.start + number), records.is_text)


def _as_store(inputs: Inputs | Store | View, locator: Locator, split: str | None) -> Store | View | None:
    if isinstance(inputs, Store | View):
        return inputs
    name = inputs[0] if isinstance(inputs, list | tuple) and len(inputs) == 1 else inputs
    if not isinstance(name, str | os.PathLike):
        return None
    place = locator("an input", name)
    try:
        is_store = not place.is_file() and (place / MANIFEST).is_file()
    except DataError:  # The finder will say what is wrong with it.
        return None
    return Store.open(place, split) if is_store else None


class RecordOptions(TypedDict, total=False):
    """How a record becomes a prompt."""

    chat: bool | None
    rendered: bool
    system: str | None
    tools: Tools | None
    template_options: Mapping[str, object] | None
    last_answer: LastAnswer | None


class PromptReader:
    """Turns records into ids. No field is refused for being unused, since all of them go to the output.

    Attributes:
        used: the fields that have gone into prompts or grammars.
        has_tools: some record was a chat with tools.
    """

    def __init__(
        self,
        records: Records,
        tokenizer: Tokenizer,
        date: str,
        *,
        chat: bool | None = None,
        rendered: bool = False,
        system: str | None = None,
        tools: Tools | None = None,
        template_options: Mapping[str, object] | None = None,
        last_answer: LastAnswer | None = None,
    ) -> None:
        check_one_form(chat, rendered)
        check_same_vocabulary(records.store, tokenizer)
        if last_answer is not None:
            check_choice("last_answer", last_answer, get_args(LastAnswer))
        self._records, self._tokenizer, self._date = records, tokenizer, date
        self._system, self._tools, self._last_answer, self._is_rendered = system, tools, last_answer, rendered
        self._template_options = check_mapping("template_options", template_options)
        self._has_chat_options = bool(system is not None or tools or template_options)
        self._takes_ids = not (chat or self._has_chat_options or records.options.fields)
        if chat is None:
            chat = not rendered and (self._has_chat_options or bool(tokenizer.definition.templates))
        self._chat, self._ignored = chat, set(map(plain_name, records.options.ignore))
        self._splitter = functools.lru_cache(maxsize=16)(self._new_splitter)
        self._is_plain_text: bool | None = None
        self.used: dict[str, None] = {}
        self.has_tools = False

    def read(self, found: Found) -> tuple[Record, Array, str | None]:
        """The record as plain JSON, its prompt's ids, and its own grammar."""
        value = dict(found.value) if isinstance(found.value, Mapping) else found.value
        record: Record = json.loads(as_json(as_record(value, is_text=found.is_text)))
        usable = self._usable(record)
        if self._has_ids(usable):
            self.used["input_ids"] = None
            row = found.value if isinstance(found.value, Row) else usable | {"input_ids": as_list(record["input_ids"])}
            ids = ids_of(row, self._tokenizer)
        else:
            ids = self._encode(self._exchange(usable))
        if not len(ids):
            raise DataError("the prompt is empty", "Fill it in, or remove the record.")
        return record, ids, self._grammar(record)

    def parse(self, record: Record, token_ids: list[int]) -> Answer | None:
        """What was generated for a record that `read` gave, as a message, if it is a chat with tools."""
        if not token_ids or (chat := self._chat_in(record)) is None:
            return None
        reader = reader_for(self._messages(chat), self._tokenizer, chat.tools or self._tools, self._options_of(chat))
        return None if reader is None else reader.parse(token_ids)

    def reasoning(self, record: Record, ids: Array) -> Reasoning | None:
        """What the model may write before its answer, for a record and ids that `read` gave."""
        return reasoning_after(ids, self._tokenizer, self._options_of(self._chat_in(record)))

    def _chat_in(self, record: Record) -> Chat | None:
        usable = self._usable(record)
        exchange = None if self._has_ids(usable) else self._exchange(usable)
        return exchange if isinstance(exchange, Chat) else None

    def _options_of(self, chat: Chat | None) -> dict[str, object]:
        own = chat.template_options if chat else None
        return {**self._template_options, **(own or {})}

    def _usable(self, record: Record) -> Record:
        return {name: value for name, value in record.items() if plain_name(name) not in self._ignored}

    def _has_ids(self, record: Record) -> bool:
        return self._takes_ids and record.get("input_ids") is not None

    def _exchange(self, record: Record) -> Exchange:
        keys = recognise(record, self._options_for(record)).keys
        values = {role: lookup(record, key) for role, key in keys.items()}
        is_conversation = "messages" in values or isinstance(values.get("prompt"), list)
        if is_conversation and "input" not in self._records.options.fields:  # It is a whole prompt.
            values.pop("input", None)
        self.used |= dict.fromkeys(keys[role] for role in values)
        asked = [value for role, value in values.items() if role in (*_ASKING_ROLES, "input")]
        if not any(value.strip() if isinstance(value, str) else value != [] for value in asked):
            raise DataError("the prompt is empty", "Fill it in, or remove the record.")
        for role, value in values.items():
            if isinstance(value, str) and role != "messages" and not self._is_rendered:
                check_not_rendered(value, self._tokenizer, chat=self._chat)
        return read_exchange(values, Reading(self._chat, are_cells=False))

    def _encode(self, exchange: Exchange) -> Array:
        if isinstance(exchange, Chat):
            tools = exchange.tools or self._tools
            text = self._splitter_for(exchange).render_prompt(self._messages(exchange), tools, self._system)
            self.has_tools |= bool(clean_tools(tools, str))
            return self._tokenizer.encode(text, False, rendered=True)
        if self._has_chat_options:
            raise DataError("system, tools or template_options are given, but the prompt is no chat", "Give --chat.")
        return self._tokenizer.encode(exchange.prompt, not self._is_rendered, rendered=self._is_rendered)

    def _options_for(self, record: Record) -> ReadOptions:
        """In input that has no prompts as such, as its first record shows, the text is the prompt."""
        options = self._records.options
        names = {role_of(name): name for name in record}
        asking = [role for role in _ASKING_ROLES if role in names or role in options.fields]
        text = names.get("text") or names.get("input")
        if self._is_plain_text is None and (asking or text):
            self._is_plain_text = not asking
        if self._is_plain_text and text and not asking:
            return dataclasses.replace(options, fields={**options.fields, "prompt": text})
        if not options.fields and all(value is None or role_of(name) not in asking for name, value in record.items()):
            remedy = "Fill it in, or name its field with --field prompt=NAME."
            if "input_ids" in record:
                remedy = "To use its input_ids, leave out --field, --chat and the options for chats."
            raise DataError(f"the record has no value for a prompt; its fields are {brief(list(record), 200)}", remedy)
        return options

    def _messages(self, chat: Chat) -> Messages:
        splitter, messages = self._splitter_for(chat), chat.prompt
        if self._last_answer != "continue" and splitter.ends_in_answer(messages):
            if self._last_answer is None:
                remedy = "Give --last-answer replace to answer anew, or --last-answer continue if it is only a start."
                raise DataError("the conversation ends in an answer", remedy)
            while len(messages) > 1 and splitter.ends_in_answer(messages):
                messages = messages[:-1]
        return messages

    def _splitter_for(self, chat: Chat) -> ChatSplitter:
        return self._splitter(json.dumps(chat.template_options or {}))

    def _new_splitter(self, own_options: str) -> ChatSplitter:
        """A record's own template options come before the job's."""
        own = json.loads(own_options)
        if tokens := own.keys() & self._tokenizer.definition.named_tokens:
            raise DataError(f"a record can't set the template's {min(tokens)}", "Remove that option.")
        return ChatSplitter(self._tokenizer, self._template_options | own, date=self._date)

    def _grammar(self, record: Record) -> str | None:
        given = {}
        for role, name in self._records.grammar_fields.items():
            if (value := lookup(record, name)) not in (None, ""):
                given[role], self.used[name] = as_list(value) if role == "choices" else value, None
        return grammar_of(given)


def as_json(value: object) -> str:
    """One line. Whole numbers of any length stay exact, as does NaN."""
    try:
        line = json.dumps(value, ensure_ascii=False, default=_plain)
    except (TypeError, ValueError, RecursionError) as error:
        raise DataError(f"the record can't be written as JSON: {error}", "Give plain data.") from None
    for separator in "\x85\u2028\u2029":  # Some readers take these for line ends.
        line = line.replace(separator, f"\\u{ord(separator):04x}")
    return line.encode(errors="backslashreplace").decode()  # Half of a surrogate pair gets its JSON escape.


def _plain(value: object) -> object:
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    if isinstance(value, decimal.Decimal | uuid.UUID | datetime.timedelta):
        return str(value)
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError(f"it holds a {type(value).__name__}")
