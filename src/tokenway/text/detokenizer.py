"""Ids to text, one token at a time."""

from __future__ import annotations

import codecs
import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import SupportsIndex

from tokenway.core.errors import DataError, brief, check_int, strict_options
from tokenway.text.tokenizer.tokenizer import Ids, Tokenizer, TokenizerSource

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


class Detokenizer:
    """Turns one sequence's tokens into text as they arrive, for streaming.

    It never gives half a character or part of a stop string, and a token costs the same at any length, and
    with any number of stop strings.

    Args:
        prompt_ids: what came before, which decides whether the first word starts with a space.
        stop: strings that end the text, and are left out of it.
        min_new_tokens: a stop string that ends within this many tokens is ordinary text.

    Attributes:
        stopped_by: the stop string that ended the text, or None.
    """

    @strict_options
    def __init__(
        self,
        tok: TokenizerSource,
        prompt_ids: Ids = (),
        *,
        stop: str | Sequence[str] | None = (),
        min_new_tokens: int = 0,
        skip_special_tokens: bool = False,
    ) -> None:
        tokenizer = Tokenizer.load(tok)
        self._backend = tokenizer.exact.backend
        self._skipped = set(tokenizer.exact.special_ids.values()) if skip_special_tokens else set()
        self._token_bytes = tokenizer.token_bytes
        self._has_byte_tokens = "ByteFallback" in tokenizer.decoders
        self._known = {} if self._token_bytes is None or skip_special_tokens else self._token_bytes.whole_texts
        self._is_inside_character = False
        self._stops = _trie_of(checked_stops(stop))
        self._matches: list[_Trie] = []  # Where each end of the held text that may start a stop leads, longest first.
        self._tokens_to_wait = check_int("min_new_tokens", min_new_tokens)
        self._characters = codecs.getincrementaldecoder("utf-8")("replace")
        self._previous = [int(token) for token in prompt_ids[-1:]]
        self._held = ""
        self.stopped_by: str | None = None

    def add(self, token: SupportsIndex) -> str:
        """The text that this token settles; often empty. An id that pads the vocabulary has none."""
        text = self._known.get(token) if type(token) is int else None
        if text is None or self._is_inside_character:
            token = check_int("token", token, 0, 2**31 - 1)
            text = "" if token in self._skipped else self._characters.decode(self._bytes_of(token))
            self._is_inside_character = bool(self._characters.getstate()[0])
        if not self._stops.next:
            return text
        self._tokens_to_wait -= 1
        return self._release(text)

    def finish(self) -> str:
        """What was held back, once no token follows. A character left unfinished becomes U+FFFD, as in `decode`."""
        text = self._release(self._characters.decode(b"", final=True)) + self._held
        self._held, self._matches = "", []
        return text

    def _bytes_of(self, token: int) -> bytes:
        if self._token_bytes is not None:
            return self._token_bytes[token]
        if (spelling := self._backend.id_to_token(token)) is None:
            return b""
        previous, self._previous = self._previous, [token]
        byte = self._has_byte_tokens and _BYTE_TOKEN.fullmatch(spelling)
        if byte and (previous or byte[1] >= "80"):  # A decoder may strip a space that starts the text.
            return bytes.fromhex(byte[1])
        # Other decoders join a token to the one before it, with or without a space.
        before = self._backend.decode(previous, skip_special_tokens=False)
        after = self._backend.decode([*previous, token], skip_special_tokens=False)
        return after[len(before) :].encode()

    def _release(self, new: str) -> str:
        if self.stopped_by is not None:
            return ""
        text = self._held + new
        # The stop that ends first wins, so that the result doesn't depend on how the text was cut into tokens.
        for end, character in enumerate(new, len(self._held) + 1):
            if not self._matches and character not in self._stops.next:
                continue
            self._matches = [node.next[character] for node in (*self._matches, self._stops) if character in node.next]
            if self._tokens_to_wait < 0 and (found := [node.depth for node in self._matches if node.is_stop]):
                self.stopped_by, self._held = text[end - found[0] : end], ""
                return text[: end - found[0]]
        start = len(text) - self._matches[0].depth if self._matches else len(text)
        self._held = text[start:]
        return text[:start]


@dataclass(slots=True)
class _Trie:
    """The stop strings that start with the same `depth` characters."""

    depth: int
    is_stop: bool = False
    next: dict[str, _Trie] = field(default_factory=dict)


@functools.lru_cache(maxsize=8)  # A batch's rows share one.
def _trie_of(stops: tuple[str, ...]) -> _Trie:
    root = _Trie(0)
    for stop in stops:
        node = root
        for character in stop:
            node = node.next.setdefault(character, _Trie(node.depth + 1))
        node.is_stop = True
    return root


def checked_stops(stop: str | Sequence[str] | None) -> tuple[str, ...]:
    if stop is None:
        return ()
    stops = (stop,) if isinstance(stop, str) else stop
    if not isinstance(stops, list | tuple) or not all(isinstance(one, str) and one for one in stops):
        raise DataError(f"stop is {brief(stop)}", "Give a string that is not empty, or a list of them.")
    return tuple(stops)
