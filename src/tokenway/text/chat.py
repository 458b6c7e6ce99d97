"""Conversations to ids and labels."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tokenway.core.batch import IGNORE
from tokenway.core.errors import DataError, RowError, suggest
from tokenway.core.ragged import Array, Ragged
from tokenway.text.exact_engine import any_of
from tokenway.text.messages import Message, clean_messages, clean_tools, plain_copy
from tokenway.text.tokenizer import Tokenizer
from tokenway.text.turns import Pieces, TurnFinder

_RESERVED_VARIABLES = {"messages", "tools", "add_generation_prompt"}


class EncodedChats(NamedTuple):
    input_ids: Ragged
    labels: Ragged
    chat_of_row: Array


def encode_chat(messages: Any, tok: Any, tools: Any = None, **template_options: Any) -> list[dict[str, Array]]:
    """A conversation's rows: one, or more where the template rewrites history.

    Each has int64 `input_ids` and `labels`, aligned and unshifted. Labels are -100 but for the assistant's answers and
    their stop tokens.
    """
    try:
        ids, labels, _ = ChatEncoder(Tokenizer.load(tok), template_options).encode([(messages, tools)])
    except RowError as error:
        raise error.error from None
    return [{"input_ids": ids[i].astype(np.int64), "labels": labels[i].astype(np.int64)} for i in range(len(ids))]


class ChatEncoder:
    """The one path from messages to ids, for training and for prompting."""

    def __init__(self, tokenizer: Tokenizer, template_options: Mapping[str, Any]) -> None:
        self._tokenizer = tokenizer
        known = sorted(tokenizer.template.variables - _RESERVED_VARIABLES)
        for name in template_options:
            if name not in known:
                remedy = suggest(name, known) if known else "It takes none."
                raise DataError(f"the chat template has no option {name!r}", remedy)
        self._options = {
            name: value if name in tokenizer.definition.named_tokens else plain_copy(value, tokenizer.exact.protect)
            for name, value in template_options.items()
        }
        self._turns = TurnFinder(tokenizer, self._options)

        added = tokenizer.definition.pipeline["added_tokens"]
        self._added = any_of([token["content"] for token in added])
        self._added_spellings = tuple(token["content"] for token in added)
        newline, word, both = tokenizer.exact.encode(["\n", "a", "\na"], rendered=True).tolist()
        self._needs_context = newline + word != both or any(token["rstrip"] for token in added)

    def render_prompt(self, messages: Any, tools: Any = None) -> str:
        """The serving prompt, to be encoded with `rendered=True`."""
        cleaned, options = self._clean(messages, tools)
        return self._tokenizer.template.render(cleaned, options, prompt=True)

    def encode(self, chats: Iterable[tuple[Any, Any]]) -> EncodedChats:
        """Encode `(messages, tools)` pairs. Raises `RowError` with the chat's index."""
        rows: list[Pieces] = []
        chat_of_row: list[int] = []
        for index, (messages, tools) in enumerate(chats):
            try:
                found = self._turns.split(*self._clean(messages, tools))
            except DataError as error:
                raise RowError(index, error) from None
            rows += found
            chat_of_row += [index] * len(found)
        pieces = Ragged.from_rows([range(len(row)) for row in rows], np.int64)
        try:
            ids = self._encode_pieces(rows)
        except RowError as error:
            raise RowError(chat_of_row[pieces.rows_of(np.array(error.index))], error.error) from None
        labels = np.where(np.repeat(pieces.values % 2 == 1, ids.lengths), ids.values, np.int32(IGNORE))
        offsets = ids.offsets[pieces.offsets]
        return EncodedChats(Ragged(ids.values, offsets), Ragged(labels, offsets), np.array(chat_of_row, np.int64))

    def _clean(self, messages: Any, tools: Any) -> tuple[list[Message], Mapping[str, Any]]:
        protect = self._tokenizer.exact.protect
        options = {**self._options, "tools": clean_tools(tools, protect)} if tools else self._options
        return clean_messages(messages, protect), options

    def _encode_pieces(self, rows: Sequence[Pieces]) -> Ragged:
        """Pieces are encoded apart, so that no answer merges into its prompt's last token."""
        pieces = list(itertools.chain.from_iterable(rows))
        if not self._needs_context:
            return self._tokenizer.encode_batch(pieces, False, rendered=True)
        # SentencePiece would start each piece with a space, so each follows some context whose ids are then dropped.
        contexts = [self._context(*pair) for row in rows for pair in itertools.pairwise(["", *row])]
        ids = self._tokenizer.encode_batch([c + p for c, p in zip(contexts, pieces, strict=True)], False, rendered=True)
        dropped = self._tokenizer.encode_batch(contexts, False, rendered=True)
        positions = np.repeat(ids.offsets[:-1] - dropped.offsets[:-1], dropped.lengths) + np.arange(len(dropped.values))
        merged = np.flatnonzero(ids.values.take(positions, mode="clip") != dropped.values)
        if merged.size:
            cause = "this tokenizer can't encode the answer apart from its prompt"
            raise RowError(
                int(dropped.rows_of(merged[0])), DataError(cause, "Remove the answer's leading white space.")
            )
        return Ragged.from_lengths(np.delete(ids.values, positions), ids.lengths - dropped.lengths)

    def _context(self, before: str, piece: str) -> str:
        if not before or not piece or self._added.match(piece):
            return ""
        kept = before.rstrip()
        if kept.endswith(self._added_spellings):
            token = max(filter(kept.endswith, self._added_spellings), key=len)
            return token if kept == before else token + "\n"
        return "\n"
