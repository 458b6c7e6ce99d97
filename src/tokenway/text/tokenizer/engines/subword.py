"""The fast engine for BERT's WordPiece and SentencePiece's Unigram, which gigatoken lacks."""

from __future__ import annotations

import functools
import re
import sys
import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import orjson

from tokenway.core.ragged import Array, Ragged
from tokenway.text.tokenizer.definition import has_edge_rules, stages
from tokenway.text.tokenizer.engines.characters import code_points
from tokenway.text.tokenizer.engines.exact import PROBES, SHORT_TEXT, ExactEngine, any_of
from tokenway.text.tokenizer.engines.expansions import Expansions

if TYPE_CHECKING:
    from tokenway.text.tokenizer.engines.kernels import Model

# Starting takes as long as `tokenizers` does for this many characters: for each piece, and to import Numba.
_START_PER_PIECE, _START_OF_NUMBA = 6, 1 << 20
_UNKNOWN_PENALTY = 10.0
_REPEATED_SPACES = {"Regex": " {2,}"}


class _Buffers(NamedTuple):
    """What one call of the kernel writes in."""

    out: Array
    lengths: Array
    arguments: tuple[Array, ...]  # Its scratch, then the two above.


class SubwordEngine:
    """Gives the ids of `ExactEngine`, and hands it each text on which the two could differ."""

    def __init__(self, pipeline: dict[str, Any], exact: ExactEngine) -> None:
        self._pipeline, self._exact = pipeline, exact
        self._characters_seen = self._characters_expected = 0
        self._start = _START_PER_PIECE * len(pipeline["model"]["vocab"])
        self._lock = threading.Lock()  # The expansions and the remembered words change.
        added, splitters = pipeline["added_tokens"], stages(pipeline["pre_tokenizer"])
        self._marker: str = splitters[-1].get("replacement", "")  # Only Unigram has one.
        self._drops_spaces = splitters[0]["type"] != "Metaspace"
        self._has_normalized = any(token["normalized"] for token in added)
        self._added_ids = {
            token["content"]: exact.id_of(token["content"]) for token in added if not has_edge_rules(token)
        }
        # The library cuts a text at the added tokens first. In a plain text the hidden ones don't count.
        self._plain_cutter = _cutter([token["content"] for token in added if token["content"] not in exact.hidden])
        self._rendered_cutter = _cutter([exact.secret, *(token["content"] for token in added)])

    @classmethod
    def load(cls, pipeline: dict[str, Any], exact: ExactEngine) -> SubwordEngine | None:
        return cls(pipeline, exact) if _is_supported(pipeline) and exact.unknown_id is not None else None

    def encode(self, texts: Sequence[str], *, rendered: bool) -> Ragged:
        if not self._is_started(sum(map(len, texts))) or (self._has_normalized and (rendered or self._exact.meant)):
            return self._exact.encode(texts, rendered=rendered)
        return self.encode_now(texts, rendered=rendered)

    def expect(self, characters: int) -> None:
        """Count text that will come in parts, so that the kernel starts as early as for the whole."""
        self._characters_expected = max(self._characters_expected, self._characters_seen + characters)

    def encode_short(self, text: str) -> list[int] | None:
        if not self._is_started(len(text)) or self._plain_cutter:
            return self._exact.encode_short(text)
        points = code_points(text)
        with self._lock:
            buffers = self._short_buffers
            count = self._call_kernel(points, np.array([0, len(points)]), buffers)
            return buffers.out[:count].tolist() if buffers.lengths[0] > len(self._model.tail) else None

    def _is_started(self, characters: int) -> bool:
        self._characters_seen += characters
        start = self._start if "numba" in sys.modules else self._start + _START_OF_NUMBA
        return max(self._characters_seen, self._characters_expected) >= start and self._agrees

    def encode_now(self, texts: Sequence[str], *, rendered: bool) -> Ragged:
        """With the kernel, however little text has come."""
        cutter = self._rendered_cutter if rendered else self._plain_cutter
        if cutter is None:
            ids, is_doubtful = self._run_kernel(texts)
            return self._exact.redo(ids, texts, np.flatnonzero(is_doubtful), rendered=rendered)

        # A cut text is a part, an added token, a part, and so on. Each token goes back before the part that follows it.
        cuts = list(map(cutter.split, texts))
        parts, is_doubtful = self._run_kernel([part for cut in cuts for part in cut[::2]])
        tokens = np.array([self._added_ids.get(spelling, -1) for cut in cuts for spelling in cut[1::2]], np.int32)
        firsts = np.cumsum([0, *(len(cut) // 2 + 1 for cut in cuts)])
        followers = np.delete(np.arange(len(parts)), firsts[:-1])
        is_doubtful[followers] |= tokens < 0
        tokens_before = firsts - np.arange(len(firsts))
        ids = Ragged(np.insert(parts.values, parts.offsets[followers], tokens), parts.offsets[firsts] + tokens_before)
        rows = np.unique(np.searchsorted(firsts, np.flatnonzero(is_doubtful), side="right") - 1)
        return self._exact.redo(ids, texts, rows, rendered=rendered)

    def _run_kernel(self, texts: Sequence[str]) -> tuple[Ragged, Array]:
        """The ids, and which texts' are doubtful."""
        text = _point_rows(texts)
        buffers = self._buffers(len(texts), max(map(len, texts), default=0), len(text.values))
        with self._lock:
            count = self._call_kernel(text.values, text.offsets, buffers)
        if self._drops_spaces:
            is_doubtful = buffers.lengths < 0
        else:  # A text of nothing but spaces has its own rules.
            is_doubtful = (buffers.lengths <= len(self._model.tail)) & (text.lengths > 0)
        return Ragged.from_lengths(buffers.out[:count].copy(), np.maximum(buffers.lengths, 0)), is_doubtful

    def _call_kernel(self, points: Array, offsets: Array, buffers: _Buffers) -> int:
        kernel, model = self._kernel
        expansions = self._expansions
        while (count := kernel(points, offsets, expansions.places, expansions.codes, model, buffers.arguments)) < 0:
            expansions.learn(points)
        return count

    def _buffers(self, texts: int, longest: int, characters: int) -> _Buffers:
        word_size = 2 * longest + 64
        most_ids = 2 * characters + texts * len(self._model.tail) + 64
        out, lengths = np.empty(2 * most_ids, np.int32), np.empty(texts, np.int64)
        return _Buffers(out, lengths, (*np.empty((3, word_size), np.int32), np.empty(word_size), out, lengths))

    @functools.cached_property
    def _short_buffers(self) -> _Buffers:
        return self._buffers(1, SHORT_TEXT, SHORT_TEXT)

    @functools.cached_property
    def _kernel(self) -> tuple[Callable[..., int], tuple[object, ...]]:
        """With the model as a plain tuple, whose type Numba finds ten times as quickly."""
        from tokenway.text.tokenizer.engines.kernels import encode_texts

        return encode_texts, tuple(self._model)

    @functools.cached_property
    def _agrees(self) -> bool:
        return self.encode_now(PROBES, rendered=False).tolist() == self._exact.encode(PROBES, rendered=False).tolist()

    @functools.cached_property
    def _expansions(self) -> Expansions:
        first = stages(self._pipeline["normalizer"])[0]
        return Expansions(self._exact.backend, first, self._marker, drops_spaces=self._drops_spaces)

    @functools.cached_property
    def _model(self) -> Model:
        from tokenway.text.tokenizer.engines.kernels import SHORT_SLOT, SPECIAL, TRIE_SLOT, Model, build_trie

        model, exact = self._pipeline["model"], self._exact
        if self._marker:  # The library's parser may round a score otherwise than ours, which would turn ties.
            pieces, scores = zip(*orjson.loads(exact.backend.model.__getstate__())["vocab"], strict=True)
            ids = np.arange(len(pieces), dtype=np.int32)
        else:
            pieces, scores = tuple(model["vocab"]), ()
            ids = np.array([*model["vocab"].values()], np.int32)
        ids[np.isin(ids, [*exact.special_ids.values(), exact.unknown_id or 0])] = SPECIAL
        spellings = _point_rows(pieces)
        slots = 1 << (len(spellings.values) * 9 // 8 + 2).bit_length()
        trie = np.zeros(slots * TRIE_SLOT, np.int64)
        build_trie(spellings.values, spellings.offsets, ids, trie)
        word, spaced = exact.encode(["0", "0 "], rendered=False)
        short = np.zeros(SHORT_SLOT << 17, np.int32)
        return Model(
            trie=trie,
            scores=np.array([-np.inf, *scores] if scores else ()),
            prefix=code_points(self._marker or model["continuing_subword_prefix"]),
            tail=spaced[len(word) :].copy(),
            unknown=SPECIAL if model.get("byte_fallback") else exact.unknown_id or 0,
            unknown_score=min(scores, default=0.0) - _UNKNOWN_PENALTY,
            longest=model.get("max_input_chars_per_word", 0),
            recent=np.zeros(1 << 18, np.int32),
            memory=np.zeros(1 << 21, np.int32),
            short_words=short.view(np.int64),
            short_ids=short,
        )


def _cutter(spellings: Sequence[str]) -> re.Pattern[str] | None:
    """A pattern whose `split` keeps the spellings."""
    return re.compile(f"({any_of(spellings).pattern})") if spellings else None


def _point_rows(texts: Sequence[str]) -> Ragged:
    return Ragged.from_lengths(code_points("".join(texts)), np.fromiter(map(len, texts), np.int64, len(texts)))


def _is_supported(pipeline: dict[str, Any]) -> bool:
    """Whether each character is normalized by itself, and words are parted as the kernel parts them."""
    model = pipeline["model"]
    normalizers, splitters = stages(pipeline.get("normalizer")), stages(pipeline.get("pre_tokenizer"))
    if any(token["normalized"] and not token["special"] for token in pipeline["added_tokens"]):
        return False
    if "max_input_chars_per_word" in model:
        return _types(normalizers) == ["BertNormalizer"] and _types(splitters) == ["BertPreTokenizer"]
    is_unigram = not isinstance(model["vocab"], dict)
    return is_unigram and _is_sentencepiece(normalizers, splitters)


def _is_sentencepiece(normalizers: list[dict[str, Any]], splitters: list[dict[str, Any]]) -> bool:
    """Its table of characters, then one word for each run of spaces, each with a marker before it."""
    drops_spaces = _types(splitters) == ["WhitespaceSplit", "Metaspace"]
    if _types(normalizers)[:1] != ["Precompiled"] or not (drops_spaces or _types(splitters) == ["Metaspace"]):
        return False
    metaspace = splitters[-1]
    marks_every_word = metaspace.get("prepend_scheme", "always") == "always" and metaspace.get("add_prefix_space", True)
    if not marks_every_word or not metaspace.get("split", True):
        return False
    rest = [step for step in normalizers[1:] if step["type"] != "Strip"]
    to_space = {"type": "Replace", "pattern": _REPEATED_SPACES, "content": " "}
    if drops_spaces:
        return rest in ([], [to_space])
    return rest in ([to_space], [to_space | {"content": metaspace["replacement"]}])


def _types(steps: list[dict[str, Any]]) -> list[str | None]:
    return [step.get("type") for step in steps]
