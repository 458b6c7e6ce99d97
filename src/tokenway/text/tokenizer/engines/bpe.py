"""The fast engine for BPE: gigatoken, for every text on which it is known to give the ids of `tokenizers`."""

from __future__ import annotations

import itertools
import string
import threading
from collections.abc import Sequence
from typing import Any

import gigatoken
import numpy as np
import orjson
from tokenizers import pre_tokenizers

from tokenway.core.ragged import Array, Ragged
from tokenway.text.tokenizer.definition import added_token, has_edge_rules, stages
from tokenway.text.tokenizer.engines.characters import CharacterScreen
from tokenway.text.tokenizer.engines.exact import PROBES, ExactEngine

# A call into gigatoken costs as much as 1,000 characters, so short texts go in as one, with a new token between them.
_SEPARATOR = "\x1e"
_SHORT_TEXT = 2000
_MANY_IDS = 1 << 14  # From here on, finding the extremes is quicker than comparing each.


class BpeEngine:
    """Gives the ids of `ExactEngine`, and hands it each text on which the two could differ."""

    def __init__(self, pipeline: dict[str, Any], exact: ExactEngine, vocab_size: int) -> None:
        self._exact = exact
        self._lock = threading.Lock()  # gigatoken's cache of words takes one caller at a time.
        splits_digits = stages(pipeline.get("pre_tokenizer"))[:1] == [{"type": "Digits", "individual_digits": True}]
        composes = {"type": "NFC"} in stages(pipeline.get("normalizer"))
        self._screen = CharacterScreen(composes=composes, splits_digits=splits_digits)

        adapted = _digits_as_added_tokens(pipeline) if splits_digits else pipeline
        adapted, self._separator_id = _with_every_byte(adapted, vocab_size)
        added = [*adapted["added_tokens"], added_token(self._separator_id, _SEPARATOR)]
        self._backend = gigatoken.Tokenizer.from_json(orjson.dumps(adapted | {"added_tokens": added})).backend

        # Seeing one of these ids sends the text to the exact engine.
        invented = range(vocab_size, self._separator_id + 1)
        fussy = [token["id"] for token in added if has_edge_rules(token) or (composes and token["normalized"])]
        self._in_rendered = _IdSet([*invented, *fussy])
        self._in_plain = _IdSet([*invented, *fussy, *exact.hidden.values()])
        # A tokenizer that treats only a text's first word specially can't take texts joined.
        self._joins = self._encode_joined(PROBES).tolist() == self._encode_each(PROBES).tolist()

    @classmethod
    def load(cls, pipeline: dict[str, Any], exact: ExactEngine, vocab_size: int) -> BpeEngine | None:
        """None where gigatoken refuses the tokenizer, or is not known to follow it."""
        if not _is_supported(pipeline):
            return None
        try:
            engine = cls(pipeline, exact, vocab_size)
        except (RuntimeError, ValueError, KeyError):
            return None
        spellings = [token["content"] for token in pipeline["added_tokens"]]
        probes = [*PROBES, *(f"{s}a {s} b\n{s}{s}\n" for s in spellings[:8] + spellings[-8:])]
        agree = engine.encode(probes, rendered=True).tolist() == exact.encode(probes, rendered=True).tolist()
        return engine if agree else None

    def encode(self, texts: Sequence[str], *, rendered: bool) -> Ragged:
        with self._lock:
            doubtful = self._screen.doubtful(texts)
            if rendered:
                doubtful += [index for index, text in enumerate(texts) if self._exact.secret in text]
            trusted = list(texts)
            for index in doubtful:
                trusted[index] = ""
            is_short = self._joins and len(texts) > 2 and sum(map(len, trusted)) < _SHORT_TEXT * len(texts)
            ids = self._encode_joined(trusted) if is_short else self._encode_each(trusted)
        telltales = self._in_rendered if rendered else self._in_plain
        found = telltales.positions_in(ids.values)
        if not doubtful and not found.size:
            return ids
        rows = np.union1d(np.array(doubtful, np.int64), ids.rows_of(found))
        return self._exact.redo(ids, texts, rows, rendered=rendered)

    def encode_short(self, text: str) -> list[int] | None:
        if not text.isascii():
            return None
        with self._lock:
            ids = self._backend.encode(text).tolist()
        return ids if self._in_plain.ids.isdisjoint(ids) else None

    def _encode_each(self, texts: Sequence[str]) -> Ragged:
        rows = [self._backend.encode(text).view(np.int32) for text in texts]
        if len(rows) == 1:  # Spares a copy.
            return Ragged(rows[0], np.array([0, len(rows[0])]))
        return Ragged.from_rows(rows, np.int32)

    def _encode_joined(self, texts: Sequence[str]) -> Ragged:
        values = self._backend.encode(_SEPARATOR.join(texts)).view(np.int32)
        is_token = values != self._separator_id
        separators = np.flatnonzero(~is_token)
        if len(separators) != len(texts) - 1:  # A text holds the separator itself.
            return self._encode_each(texts)
        ends = separators - np.arange(len(separators))
        return Ragged(values[is_token], np.concatenate([[0], ends, [len(values) - len(separators)]]))


class _IdSet:
    """A few ids. Most of a vocabulary lies in one gap between them, so two comparisons rule out most tokens."""

    def __init__(self, ids: Sequence[int]) -> None:
        self.ids = frozenset(ids)
        self._holds = np.zeros(max(ids) + 1, bool)
        self._holds[ids] = True
        self._gap = max(itertools.pairwise([-1, *sorted(ids)]), key=lambda pair: pair[1] - pair[0])

    def positions_in(self, values: Array) -> Array:
        low, high = self._gap
        if len(values) > _MANY_IDS and values.max() < high and (low < 0 or values.min() > low):
            return np.empty(0, np.int64)
        outside = ((values <= low) | (values >= high)).nonzero()[0]
        return outside[self._holds[values[outside]]]


def _is_supported(pipeline: dict[str, Any]) -> bool:
    """Whether the pipeline is made only of parts that the differential tests cover."""
    normalizers = stages(pipeline.get("normalizer"))
    model = pipeline["model"]
    if "merges" not in model or model.get("continuing_subword_prefix") or model.get("end_of_word_suffix"):
        return False
    if not all(step.get("type") in ("NFC", "Prepend") or "String" in step.get("pattern", ()) for step in normalizers):
        return False
    # An added token that is normalized must be one that the normalizer leaves as it is.
    normalized = "".join(token["content"] for token in pipeline["added_tokens"] if token["normalized"])
    if normalized and not all(step["type"] == "NFC" and normalized.isascii() for step in normalizers):
        return False
    return not any(_SEPARATOR in token["content"] for token in pipeline["added_tokens"])


def _digits_as_added_tokens(pipeline: dict[str, Any]) -> dict[str, Any]:
    """gigatoken has no step that isolates digits (SmolLM, StarCoder), but an added token cuts a text the same way."""
    digits = [added_token(pipeline["model"]["vocab"][digit], digit) for digit in string.digits]
    (rest,) = stages(pipeline["pre_tokenizer"])[1:]
    return pipeline | {"pre_tokenizer": rest, "added_tokens": [*pipeline["added_tokens"], *digits]}


def _with_every_byte(pipeline: dict[str, Any], vocab_size: int) -> tuple[dict[str, Any], int]:
    """gigatoken needs a token for each byte: invent those that are missing. Also returns the next free id."""
    model = pipeline["model"]
    alphabet = () if model.get("byte_fallback") else pre_tokenizers.ByteLevel.alphabet()
    missing = sorted(byte for byte in alphabet if byte not in model["vocab"])
    if not missing:
        return pipeline, vocab_size
    vocabulary = model["vocab"] | dict(zip(missing, itertools.count(vocab_size)))
    return pipeline | {"model": model | {"vocab": vocabulary}}, vocab_size + len(missing)
