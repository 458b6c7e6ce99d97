"""The tokens that a tokenizer and a chat template add to every row, and which say nothing of where its text is from."""

from __future__ import annotations

import contextlib
import difflib
from collections.abc import Iterable, Sequence

import numpy as np

from tokenway.core.errors import DataError
from tokenway.core.ragged import Array
from tokenway.store.native.contents import NativeContents
from tokenway.store.store import Store
from tokenway.text.chat.chat import encode_chat
from tokenway.text.tokenizer.tokenizer import Tokenizer
from tokenway.views.view import View

_TURN = ("user", "assistant")
_CHATS = (_TURN, _TURN * 2, ("system", *_TURN))


def added_pieces(views: Sequence[View]) -> set[tuple[int, ...]]:
    """The special tokens of these rows, and what their stores' templates put around the messages."""
    pieces: set[tuple[int, ...]] = set()
    templated: dict[str, Store] = {}
    for view in views:
        pieces |= {(token,) for token in (*view.schema.special_ids, view.schema.eos_id) if token is not None}
        for store in view.stores or ():
            if isinstance(store, Store) and isinstance(store.contents, NativeContents) and store.template_digest:
                templated[repr((store.template_digest, _chat_options(store)))] = store
    return pieces.union(*map(_template_pieces, templated.values()))


def _chat_options(store: Store) -> tuple[str | None, dict[str, object] | None]:
    return store.manifest.options.get("system"), store.manifest.options.get("template_options")


def _template_pieces(store: Store) -> set[tuple[int, ...]]:
    """What stays the same in a chat when every message changes. That includes a default system prompt."""
    tokenizer, (system, options) = Tokenizer(store.tokenizer_files), _chat_options(store)

    def rendered(roles: Sequence[str], content: str) -> list[int]:
        messages = [{"role": role, "content": content} for role in roles]
        rows = encode_chat(messages, tokenizer, history="as-rendered", system=system, template_options=options)
        return rows[0]["input_ids"].tolist()

    pieces = set()
    for roles in _CHATS:
        with contextlib.suppress(DataError):  # Some templates take no system message, or only one turn.
            one, other = rendered(roles, "one"), rendered(roles, "six")
            blocks = difflib.SequenceMatcher(None, one, other, autojunk=False).get_matching_blocks()
            pieces |= {tuple(one[start : start + size]) for start, _, size in blocks if size}
    return pieces


def covered_by(pieces: Iterable[tuple[int, ...]], ids: Array) -> Array:
    """For each of `ids`, whether it lies in an occurrence of a piece."""
    pieces = list(pieces)
    is_covered = np.isin(ids, [piece[0] for piece in pieces if len(piece) == 1])
    for piece in (piece for piece in pieces if 1 < len(piece) <= len(ids)):
        starts = np.flatnonzero(ids[: len(ids) - len(piece) + 1] == piece[0])
        for place, token in enumerate(piece):
            starts = starts[ids[starts + place] == token]
        is_covered[starts[:, None] + np.arange(len(piece))] = True
    return is_covered
