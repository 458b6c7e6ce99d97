"""Rows of chats, preference pairs and prompts."""

from __future__ import annotations

import functools
import itertools
import json
from collections.abc import Mapping, Sequence

import numpy as np

from tokenway.core.errors import DataError
from tokenway.core.ragged import Ragged
from tokenway.jobs.prepare.encoders.base import Notes, Rows, TextEncoder, each, scalars
from tokenway.jobs.prepare.settings import Recipe, Start
from tokenway.jobs.prepare.spellings import Spelt
from tokenway.rows.fields import IGNORE
from tokenway.sources.records import renumbered
from tokenway.sources.shapes import tasks
from tokenway.sources.shapes.exchanges import Chat, Exchange, ends_unanswered
from tokenway.text.chat.chat import ChatSplitter
from tokenway.text.chat.pieces import PieceEncoder
from tokenway.text.tokenizer.tokenizer import Tokenizer

Pieces = list[str]  # A row's text, untrained and trained in turn.
Sides = list[list[Pieces]]  # For each of a record's completions, its rows.

_USE_CHAT = "Use chat=True (--chat)."
_MOST_SPLITTERS = 16


class ExchangeEncoder(TextEncoder[Exchange]):
    """Either every record goes through the chat template, or all are bare strings."""

    def __init__(self, recipe: Recipe, tokenizer: Tokenizer, *, is_plain: bool = False) -> None:
        super().__init__(recipe, tokenizer, is_plain=is_plain)
        request = recipe.request
        self.trains_all = request.train_on == "all"
        self.system, self._is_plain = request.system, is_plain
        self._splitter = self._new_splitter({}) if recipe.start.has_messages else None
        self._own_splitter = functools.lru_cache(maxsize=_MOST_SPLITTERS)(self._splitter_for)
        self._pieces = self._splitter.pieces if self._splitter else PieceEncoder(self.tokenizer)

    @property
    def has_fast_path(self) -> bool:
        return self._splitter is not None or super().has_fast_path

    @classmethod
    def describe(cls, start: Start, first: Exchange) -> Start:
        return start._replace(has_messages=isinstance(first, Chat))

    def rows(self, records: Sequence[Exchange]) -> Rows:
        return self.encode_sides(each(records, self.sides))

    def render(self, chat: Chat, splitter: ChatSplitter) -> Sides:
        """One row for each completion."""
        sides = [
            splitter.split(chat.prompt + side, chat.tools, len(chat.prompt), self.system) for side in chat.completions
        ]
        if any(len(rows) > 1 for rows in sides):
            cause = "the chat template rewrites this completion's earlier answers, so it is not one row"
            raise DataError(cause, "Use history='as-rendered' (--history as-rendered).")
        return sides

    def ending(self) -> list[int]:
        """The tokens after bare strings."""
        return self.tokenizer.closing(self.tokenizer.wrapping[1])

    def sides(self, record: Exchange) -> Sides:
        if isinstance(record, Chat):
            if self._splitter is None:
                raise DataError("this record has messages, but others have bare strings", _USE_CHAT)
            options = record.template_options
            return self.render(
                record, self._own_splitter(json.dumps(options, default=str)) if options else self._splitter
            )
        if self._splitter is not None:
            raise DataError("this record has bare strings, but others have messages", _USE_CHAT)
        protect = self.tokenizer.exact.protect
        return [[[protect(record.prompt), protect(completion)]] for completion in record.completions or [""]]

    def encode_sides(self, records: list[Sides]) -> Rows:
        counts = np.array([len(sides[0]) for sides in records])
        record_of_row = np.repeat(np.arange(len(records)), counts)
        fields: dict[str, Ragged] = {}
        for side, sequence in enumerate(self.schema.rules.sequences):
            with renumbered(record_of_row):
                ids, labels = self._encode_pieces([row for sides in records for row in sides[side]])
            fields[sequence.ids] = ids
            if sequence.labels:
                fields[sequence.labels] = labels
        split = np.flatnonzero(counts > 1)
        notes: Notes = {"split into several rows, as the template rewrites history": split}
        return Rows(fields, record_of_row, notes, self._spelt(records))

    def _spelt(self, records: list[Sides]) -> Spelt:
        """Read off the rendered text, since a message's own tags, such as `<think>`, don't stay text."""
        exact, chain = self.tokenizer.exact, itertools.chain.from_iterable
        if exact.secret not in "".join(chain(chain(chain(records)))):
            return {}
        found = (exact.protected_in("".join(chain(chain(sides)))) for sides in records)
        return {index: spellings for index, spellings in enumerate(found) if spellings}

    def _new_splitter(self, own_options: Mapping[str, object]) -> ChatSplitter:
        request, date = self.recipe.request, self.recipe.date
        options = ({**request.template_options, **own_options}, request.train_on, request.history, request.ignore)
        return ChatSplitter(self.tokenizer, *options, is_plain=self._is_plain, date=date)

    def _splitter_for(self, as_json: str) -> ChatSplitter:
        """For a record that has template options of its own. Those come before the job's."""
        options = json.loads(as_json)
        try:
            if tokens := options.keys() & self.tokenizer.definition.named_tokens:  # Data must not write special tokens.
                raise DataError(f"a record can't set the template's {min(tokens)}")
            return self._new_splitter(options)
        except DataError as error:
            remedy = "To do without the records' own options, leave out their field: --ignore chat_template_kwargs."
            raise DataError(error.cause, remedy) from None

    def _encode_pieces(self, rows: list[Pieces]) -> tuple[Ragged, Ragged]:
        ids, labels = self._pieces.encode(rows)
        if self._splitter is not None:
            return ids, labels
        before, after = self.tokenizer.wrapping[0], self.ending()
        if (is_new := self.tokenizer.unrepeated(ids, before, after)) is not None:
            ids, labels = ids.select(is_new), labels.select(is_new)
        ids = ids.wrap(before, after)
        return ids, ids if self.trains_all else labels.wrap([IGNORE] * len(before), after)


class Chats(ExchangeEncoder):
    task = tasks.CHAT

    def render(self, chat: Chat, splitter: ChatSplitter) -> Sides:
        """As many rows as it takes."""
        prompt, (completion,) = chat.prompt, chat.completions
        return [splitter.split(prompt + completion if prompt else completion, chat.tools, len(prompt), self.system)]

    def rows(self, records: Sequence[Exchange]) -> Rows:
        rows = super().rows(records)
        rows.notes["has several right answers, of which the first is trained"] = [
            index for index, record in enumerate(records) if record.has_other_answers
        ]
        if not self.trains_all:
            rows.notes["messages after the last answer are not trained"] = [
                index
                for index, record in enumerate(records)
                if isinstance(record, Chat) and ends_unanswered(record.completions[0])
            ]
        return rows


class Judged(ExchangeEncoder):
    task = tasks.KTO

    def rows(self, records: Sequence[Exchange]) -> Rows:
        rows = super().rows(records)
        labels = scalars([bool(record.is_good) for record in records], "int32")
        return rows._replace(fields={**rows.fields, "label": labels})


class Preferences(ExchangeEncoder):
    task = tasks.PREFERENCE

    def sides(self, record: Exchange) -> Sides:
        for name, completion in zip(("chosen", "rejected"), record.completions, strict=True):
            if not completion:
                cause = f"the {name} side is empty after the prompt"
                raise DataError(cause, "Give it an answer, or remove the record.")
        return super().sides(record)

    def rows(self, records: Sequence[Exchange]) -> Rows:
        pairs = each(records, self.sides)
        rows = self.encode_sides(pairs)
        rows.notes["chosen equals rejected"] = [index for index, pair in enumerate(pairs) if pair[0] == pair[1]]
        return rows


class Prompts(ExchangeEncoder):
    task = tasks.PROMPTS

    def render(self, chat: Chat, splitter: ChatSplitter) -> Sides:
        return [[[splitter.render_prompt(chat.prompt, chat.tools, self.system)]]]

    def ending(self) -> list[int]:
        return self.tokenizer.wrapping[1]
