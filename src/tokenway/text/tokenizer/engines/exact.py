"""The engine that defines the ids: the `tokenizers` library."""

from __future__ import annotations

import copy
import functools
import itertools
import os
import re
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import orjson
import tokenizers

from tokenway.core.errors import DataError, RowError
from tokenway.core.ragged import Array, Ragged

SHORT_TEXT = 500  # In characters, for `encode_short`.
MOST_AT_ONCE = 1 << 22  # In characters. The library takes several hundred bytes for each of Chinese.

# A fast engine is used only if it agrees on these.
PROBES = (
    "Hello, world! It's 2024; they'LL pay $1234567.89.",
    "",
    " leading,  double and trailing  ",
    "a\tb\t't\r\n\r\n  c\n\n3 \n",
    "naïve cafe\u0301 — 東京 привет 😀",
    "x",
    "a\r\nb",
    "\nfooBar_baz(HTTPServer/v2)...",
)


class ExactEngine:
    """Encodes plain text, in which a special token's spelling is ordinary characters, and rendered text.

    In rendered text a spelling is the special token, unless `protect` was applied to it before rendering.

    Attributes:
        meant, hidden: the ids of the special tokens whose spelling is the token in any text, and of the others.
    """

    def __init__(self, pipeline: dict[str, Any]) -> None:
        self._pipeline = pipeline
        self._sure_ids = _sure_ids(pipeline)
        specials = [token["content"] for token in pipeline["added_tokens"] if token["special"]]
        self.special_ids = {spelling: self.id_of(spelling) for spelling in specials}
        model = pipeline["model"]
        self.unknown_id: int | None = model.get("unk_id", self.special_ids.get(model.get("unk_token")))
        # Random, so that no text can hold it; letters and digits, so that templates and normalizers leave it alone.
        self.secret = f"q{os.urandom(12).hex()}"
        self._mean(())

    @functools.cached_property
    def backend(self) -> tokenizers.Tokenizer:
        return _build(self._pipeline)

    def meaning(self, spellings: Collection[str]) -> ExactEngine:
        """A twin for which these special tokens are `meant`."""
        twin = copy.copy(self)
        vars(twin).pop("_aliased", None)
        twin._mean(spellings)
        return twin

    def _mean(self, spellings: Collection[str]) -> None:
        self.meant = {spelling: self.special_ids[spelling] for spelling in spellings}
        self.hidden = {spelling: number for spelling, number in self.special_ids.items() if spelling not in self.meant}
        self.spelling = any_of(list(self.hidden))
        # The unknown token is common, and only rarely because it was spelt.
        self._known_specials = set(self.hidden.values()) - {self.unknown_id}
        self._openers = {spelling[0] for spelling in self.hidden}
        self._opener = os.path.commonprefix(list(self.hidden))[:1]
        self._aliases = {spelling: f"{self.secret}s{number}x" for spelling, number in self.hidden.items()}
        self._escapes = {spelling: f"{self.secret}t{number}x" for spelling, number in self.hidden.items()}
        self._unescapes = {escape: spelling for spelling, escape in self._escapes.items()}

    def id_of(self, spelling: str) -> int:
        """An added token's id, which need not be the one that the files give it."""
        number = self._sure_ids[spelling] if spelling in self._sure_ids else self.backend.token_to_id(spelling)
        if number is None:
            raise DataError(f"tokenizers gives its token {spelling!r} no id", "Restore the file, or download it again.")
        return number

    def protect(self, text: str) -> str:
        """Hide the spellings in a user's text, so that they stay text through a template."""
        if self._opener and self._opener not in text:  # A tenth of the time that the pattern takes.
            return text
        return self.spelling.sub(lambda found: self._escapes[found[0]], text)

    def restore(self, text: str) -> str:
        """Undo `protect`."""
        return re.sub(rf"{self.secret}t\d+x", lambda found: self._unescapes[found[0]], text)

    def protected_in(self, text: str) -> set[str]:
        """The spellings that `protect` hid in a text."""
        return {self._unescapes[escape] for escape in re.findall(rf"{self.secret}t\d+x", text)}

    def spellings_in(self, texts: Sequence[str]) -> dict[int, set[str]]:
        """The hidden spellings in each plain text that has any, by its index."""
        # Looking for one character takes a tenth of the time that the pattern does.
        likely = {index for opener in self._openers for index, text in enumerate(texts) if opener in text}
        return {index: set(found) for index in sorted(likely) if (found := self.spelling.findall(texts[index]))}

    def encode(self, texts: Sequence[str], *, rendered: bool) -> Ragged:
        ids = _encode(self.backend, texts)
        if rendered:
            protected = (index for index, text in enumerate(texts) if self.secret in text)
            again = sorted({*protected, *self._unspelt(texts, ids)})
            changed = [self.restore(self._with_aliases(texts[index])) for index in again]
        else:
            spelt = (index for index, text in enumerate(texts) if self._opener in text and self.spelling.search(text))
            found = ids.rows_of(np.flatnonzero(np.isin(ids.values, [*self._known_specials])))
            again = sorted({*found.tolist(), *spelt})
            changed = [texts[index] for index in again]
        return ids.replace(np.array(again), _encode(self._aliased, changed)) if again else ids

    def encode_short(self, text: str) -> list[int] | None:
        """A plain text's ids without the work on a batch, which takes longer than a sentence; None if it needs that."""
        if not text.isascii() or self.spelling.search(text):
            return None
        ids = self.backend.encode(text, add_special_tokens=False).ids
        return ids if self._known_specials.isdisjoint(ids) else None

    def _with_aliases(self, text: str) -> str:
        return self.spelling.sub(lambda found: self._aliases[found[0]], text)

    def _unspelt(self, texts: Sequence[str], ids: Ragged) -> list[int]:
        """The texts in which a Unigram model found a special token that only the normalizer had spelt."""
        if isinstance(self._pipeline["model"]["vocab"], dict):
            return []
        others = {spelling for spelling, number in self.special_ids.items() if number in self._known_specials}
        found = ids.select(np.isin(ids.values, [*self._known_specials])).lengths.tolist()
        spelt = (sum(map(others.__contains__, self.spelling.findall(text))) for text in texts)
        return [index for index, (count, expected) in enumerate(zip(found, spelt, strict=True)) if count != expected]

    def redo(self, ids: Ragged, texts: Sequence[str], rows: Array, *, rendered: bool) -> Ragged:
        """A fast engine's `ids`, with this one's at the ascending `rows`."""
        if not rows.size:
            return ids
        try:
            return ids.replace(rows, self.encode([texts[row] for row in rows], rendered=rendered))
        except RowError as error:
            raise RowError(int(rows[error.index]), error.error) from None

    def encode_with_offsets(self, texts: Sequence[str]) -> tuple[Ragged, list[Array]]:
        """Plain texts' ids, and for each text an `[n, 2]` array of the characters that each token covers."""
        _check_characters(texts)
        for index, text in enumerate(texts):
            if len(text) > MOST_AT_ONCE:
                cause = f"this text has over {MOST_AT_ONCE:,} characters, too many to find places in"
                raise RowError(index, DataError(cause, "Split it into several."))
        encodings = self._aliased.encode_batch(texts, add_special_tokens=False)
        offsets = [np.array(encoding.offsets, np.int64).reshape(-1, 2) for encoding in encodings]
        return Ragged.from_rows([encoding.ids for encoding in encodings], np.int32), offsets

    @functools.cached_property
    def _aliased(self) -> tokenizers.Tokenizer:
        """The same tokenizer with every special token respelt as its alias.

        The library's own `encode_special_tokens` is not enough: a Unigram model still finds `</s>` in its vocabulary.
        """

        def rename(spelling: str) -> str:
            return self._aliases.get(spelling, spelling)

        model = dict(self._pipeline["model"])
        if isinstance(model["vocab"], dict):
            model["vocab"] = {rename(piece): number for piece, number in model["vocab"].items()}
        else:
            model["vocab"] = [(rename(piece), score) for piece, score in model["vocab"]]
        if model.get("unk_token"):
            model["unk_token"] = rename(model["unk_token"])
        if "merges" in model:
            pairs = (merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"])
            model["merges"] = [(a, b) for a, b in pairs if self._aliases.keys().isdisjoint((a, b, a + b))]
        added = [token | {"content": rename(token["content"])} for token in self._pipeline["added_tokens"]]
        return _build(self._pipeline | {"model": model, "added_tokens": added, "post_processor": None})


def any_of(spellings: Sequence[str]) -> re.Pattern[str]:
    """Matches the leftmost, longest spelling, as the tokenizer does."""
    return re.compile("|".join(map(re.escape, sorted(spellings, key=len, reverse=True))) or "(?!)")


def _sure_ids(pipeline: dict[str, Any]) -> dict[str, int]:
    """The added tokens' ids, if all are as the library would give them: a piece's own, or else the next free one."""
    vocabulary = pipeline["model"]["vocab"]
    if not isinstance(vocabulary, dict):
        return {}
    listed = {token["content"]: token["id"] for token in pipeline["added_tokens"]}
    free = itertools.count(len(vocabulary))
    given = [vocabulary[spelling] if spelling in vocabulary else next(free) for spelling in listed]
    is_sure = given == sorted({token["id"] for token in pipeline["added_tokens"]}) and "" not in listed
    return listed if is_sure else {}


def _build(pipeline: dict[str, Any]) -> tokenizers.Tokenizer:
    try:
        return tokenizers.Tokenizer.from_buffer(orjson.dumps(pipeline))
    except ValueError as error:
        raise DataError(f"tokenizers can't load it: {error}", "Restore the file, or download it again.") from None


def _encode(backend: tokenizers.Tokenizer, texts: Sequence[str]) -> Ragged:
    try:
        encodings = backend.encode_batch_fast(texts, add_special_tokens=False)
    except (TypeError, UnicodeError):
        _check_characters(texts)
        raise
    return Ragged.from_rows([encoding.ids for encoding in encodings], np.int32)


def _check_characters(texts: Sequence[str]) -> None:
    for index, text in enumerate(texts):
        if half := re.search("[\ud800-\udfff]", text):
            cause = f"the text holds half of a surrogate pair, {half[0]!a}, which is not a character"
            raise RowError(index, DataError(cause, "Remove it, or restore its other half.")) from None
