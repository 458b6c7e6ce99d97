"""Text to ids and back."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import TYPE_CHECKING, TypeAlias, TypedDict

import numpy as np
import orjson
import xxhash
from numpy.typing import NDArray

from tokenway.core.errors import DataError, RowError, brief, strict_options, suggest
from tokenway.core.files.locations import PathOrUrl, printable
from tokenway.core.files.urls import Url
from tokenway.core.ragged import Array, Ragged
from tokenway.rows.model import ModelFacts
from tokenway.text.tokenizer.byte_level import TokenBytes
from tokenway.text.tokenizer.definition import read_definition, stages
from tokenway.text.tokenizer.engines.bpe import BpeEngine
from tokenway.text.tokenizer.engines.exact import SHORT_TEXT, ExactEngine
from tokenway.text.tokenizer.engines.subword import SubwordEngine
from tokenway.text.tokenizer.files import (
    GENERATION_CONFIG,
    MODEL_CONFIG,
    Files,
    Found,
    TransformersTokenizer,
    find_files,
    parse_file,
)
from tokenway.text.tokenizer.long_texts import STRETCH, encode_in_stretches
from tokenway.text.tokenizer.overrides import with_eos_token, with_legacy_followed, with_template

if TYPE_CHECKING:
    from torch import Tensor

    from tokenway.text.templates.template import ChatTemplate

TokenizerSource: TypeAlias = "Tokenizer | PathOrUrl | TransformersTokenizer"
Ids: TypeAlias = "Sequence[int] | NDArray[np.integer] | Tensor"

# A store's copy is read as it is, because it made the store's ids, even if that was before `legacy` was followed.
_COPY_IN_STORE = re.compile(r"(^|/)tokenizer-[0-9a-f]{12}(/|/tokenizer\.json)?$")


class TokenFacts(TypedDict):
    """What a `Schema` records of a tokenizer."""

    pad_id: int
    eos_id: int | None
    mask_id: int | None
    vocab_size: int
    special_ids: tuple[int, ...]
    model: ModelFacts | None


class Tokenizer:
    """Turns text into token ids and back, and holds a model's chat template. Make one with `Tokenizer.load`.

    The ids are those of the `tokenizers` library, but a special token that is written in a text stays text.

    Safe to share between threads, and picklable.

    Attributes:
        vocab_size: one more than the largest id.
        bos_id, eos_id: None where the tokenizer has no such token.
        pad_id: the padding token, else the end token, else 0.
        files: the files that define it, by name.
        commit: where the files came from the hub, their commit.
    """

    def __init__(self, files: Files, name: str = "", commit: str | None = None) -> None:
        if not isinstance(files, dict):
            raise DataError(f"Tokenizer got {brief(files)}", "Call Tokenizer.load.")
        self.files, self.name, self.commit = files, name, commit
        self.definition = read_definition(files)
        self.exact = ExactEngine(self.definition.pipeline)
        self.vocab_size = self._largest_id() + 1
        self.bos_id = self._named_id("bos_token")
        self.eos_id = self._named_id("eos_token")
        self.unknown_id = self.exact.unknown_id
        pad_id = self._named_id("pad_token")
        self.pad_id = (self.eos_id or 0) if pad_id is None else pad_id
        self.chat_splitters: dict[str, object] = {}  # `chat` keeps its last few here, to live as long as this does.

    @classmethod
    @strict_options
    def load(
        cls,
        source: TokenizerSource,
        chat_template: PathOrUrl | None = None,
        *,
        eos_token: str | None = None,
        revision: str | None = None,
        subfolder: str | None = None,
    ) -> Tokenizer:
        """Load from a Hugging Face model name, a folder or `tokenizer.json` (or its URL), or a transformers tokenizer.

        Args:
            chat_template: in place of the tokenizer's own: Jinja source or its file; `chatml`, `alpaca` or `plain`; or
                `templates.json:NAME` for one in a file of MindSpeed-LLM's.
            eos_token: the spelling of the end token, in place of the one that the files name.
            revision: a branch, tag or commit of a model on the hub; by default `main`.
            subfolder: the folder inside the model's that holds the tokenizer.
        """
        tokenizer = read_tokenizer(source, chat_template, eos_token=eos_token, revision=revision, subfolder=subfolder)
        build_backend(tokenizer)
        return tokenizer

    def encode(self, text: str, add_special_tokens: bool = True, *, rendered: bool = False) -> NDArray[np.int32]:
        """The int32 ids of one text.

        Args:
            add_special_tokens: add what the tokenizer puts around a text, such as BOS or `[CLS]` and `[SEP]`.
            rendered: the text comes from a template, so the special tokens spelt in it are those tokens.
        """
        is_short = type(text) is str and len(text) <= SHORT_TEXT and not rendered
        if is_short and (ids := self.engine.encode_short(text)) is not None:
            before, after = self.wrapping if add_special_tokens else ((), ())
            return np.array([*before, *ids, *after], np.int32)
        try:
            return self.encode_batch([text], add_special_tokens, rendered=rendered).values
        except RowError as error:
            raise error.error from None

    def encode_batch(self, texts: Iterable[str], add_special_tokens: bool = True, *, rendered: bool = False) -> Ragged:
        """Turn many texts into ids, as `encode` does. The result is one ragged array with `len()` and `[i]`."""
        if isinstance(texts, str):
            raise DataError("encode_batch got one string", "Give a list of strings, or call encode.")
        texts = list(texts)
        if set(map(type, texts)) - {str}:
            for index, text in enumerate(texts):
                if not isinstance(text, str):
                    raise RowError(index, DataError(f"{brief(text)} is not text", "Give a string."))
        if texts and max(map(len, texts)) > STRETCH:
            self.expect(sum(map(len, texts)))
            encode = functools.partial(self.engine.encode, rendered=rendered)
            ids = encode_in_stretches(texts, encode, self.exact.backend)
        else:
            ids = self.engine.encode(texts, rendered=rendered)
        return self.wrap(ids, *self.wrapping) if add_special_tokens else ids

    def expect(self, characters: int) -> None:
        """Announce text that will come in parts, so that an engine which is slow to start does so at once."""
        is_bpe = "merges" in self.definition.pipeline["model"]  # Its engine is not loaded before it is needed.
        if not is_bpe and isinstance(self.engine, SubwordEngine):
            self.engine.expect(characters)

    def wrap(self, ids: Ragged, before: list[int], after: list[int]) -> Ragged:
        """Each row between these tokens, once."""
        is_new = self.unrepeated(ids, before, after)
        return (ids if is_new is None else ids.select(is_new)).wrap(before, after)

    def unrepeated(self, ids: Ragged, before: list[int], after: list[int]) -> Array | None:
        """False where a text itself spells the token that is about to go before or after it. None if none can."""
        if not self.exact.meant:
            return None
        is_new, is_filled = np.ones(len(ids.values), bool), ids.lengths > 0
        for added, edges in ((before[-1:], ids.offsets[:-1][is_filled]), (after[:1], ids.offsets[1:][is_filled] - 1)):
            if added and added[0] in self.exact.meant.values():
                is_new[edges[ids.values[edges] == added[0]]] = False
        return is_new

    def decode(self, ids: Ids | int | np.integer, *, skip_special_tokens: bool = False) -> str:
        """The text of a 1-D list, array or tensor of ids."""
        if type(ids) is list and self.token_bytes and not skip_special_tokens:
            try:  # Ids that were spelt before need no check.
                return b"".join(map(self.token_bytes.get, ids)).decode(errors="replace")  # type: ignore[arg-type]
            except TypeError:
                pass
        row = [ids] if isinstance(ids, int | np.integer) else ids
        numbers = Ragged.from_ids([row], "ids").values
        outside = numbers[(numbers < 0) | (numbers >= self.vocab_size)]
        if outside.size:
            remedy = "Use the tokenizer that made these ids; from labels, leave out -100 first."
            raise DataError(f"id {outside[0]} is outside the vocabulary of {self.vocab_size}", remedy)
        if self.token_bytes is None or skip_special_tokens:
            return self.exact.backend.decode(numbers.tolist(), skip_special_tokens=skip_special_tokens)
        return b"".join(map(self.token_bytes.__getitem__, numbers.tolist())).decode(errors="replace")

    @functools.cached_property
    def decoders(self) -> list[str]:
        """The types of the decoder's steps in `tokenizer.json`, in order."""
        return [step.get("type", "") for step in stages(self.definition.pipeline.get("decoder"))]

    @functools.cached_property
    def token_bytes(self) -> TokenBytes | None:
        """None unless the vocabulary is byte-level."""
        return TokenBytes(self.exact.backend) if self.decoders == ["ByteLevel"] else None

    @functools.cached_property
    def engine(self) -> BpeEngine | SubwordEngine | ExactEngine:
        """The fastest engine that gives this tokenizer's exact ids."""
        pipeline, exact = self.definition.pipeline, self.exact
        return BpeEngine.load(pipeline, exact, self.vocab_size) or SubwordEngine.load(pipeline, exact) or exact

    @functools.cached_property
    def wrapping(self) -> tuple[list[int], list[int]]:
        """The special tokens that go before and after a text."""
        probe = self.exact.backend.encode("a")
        inside = np.flatnonzero(np.array(probe.special_tokens_mask) == 0)
        return probe.ids[: inside[0]], probe.ids[inside[-1] + 1 :]

    @functools.cached_property
    def pair_wrapping(self) -> tuple[list[int], list[int], list[int], bool]:
        """The special tokens before, between and after two texts, and whether the second has token type 1."""
        probe = self.exact.backend.encode("a", "a")
        owners = np.array(probe.sequence_ids)
        first, second = np.flatnonzero(owners == 0), np.flatnonzero(owners == 1)
        before, between, after = (
            probe.ids[: first[0]],
            probe.ids[first[-1] + 1 : second[0]],
            probe.ids[second[-1] + 1 :],
        )
        return before, between, after, probe.type_ids[second[0]] == 1

    def closing(self, suffix: list[int]) -> list[int]:
        """The ids that end a document: `suffix` or, if it is empty, the end token."""
        if suffix:
            return suffix
        if self.eos_id is None:
            remedy = "Name it with eos_token (--eos-token)."
            raise DataError(f"the tokenizer {self.name} has no end token to close each text with", remedy)
        return [self.eos_id]

    @functools.cached_property
    def template(self) -> ChatTemplate:
        """The default chat template. A tokenizer with none raises a `DataError`."""
        from tokenway.text.templates.template import ChatTemplate  # Plain text needs no Jinja.

        if "default" not in self.definition.templates:
            remedy = "Use a chat model, or give chat_template (--chat-template): chatml, alpaca, plain or a file."
            raise DataError(f"the tokenizer {self.name} has no chat template", remedy)
        return ChatTemplate(self.definition.templates, self.definition.named_tokens)

    @functools.cached_property
    def fingerprint(self) -> str:
        """Changes whenever the ids of some text could."""
        return xxhash.xxh3_128_hexdigest(orjson.dumps([self.definition.pipeline, self.definition.named_tokens]))

    @property
    def token_facts(self) -> TokenFacts:
        """What a store records about this tokenizer's ids, so that batching needs no tokenizer."""
        specials = self.exact.special_ids
        # The unknown token stands for text, unless it is the end token too.
        markup = {number for number in specials.values() if number != self.unknown_id or number == self.eos_id}
        return TokenFacts(
            pad_id=self.pad_id,
            eos_id=self.eos_id,
            mask_id=self._named_id("mask_token") or specials.get("[MASK]", specials.get("<mask>")),
            vocab_size=self.vocab_size,
            special_ids=tuple(sorted(markup)),
            model=ModelFacts.of(parse_file(self.files, MODEL_CONFIG)),
        )

    def without_fast_engine(self) -> Tokenizer:
        """A twin that sends every text to `tokenizers`, to check this one against."""
        twin = object.__new__(Tokenizer)
        vars(twin).update(vars(self), engine=self.exact)
        return twin

    def meaning(self, spellings: Collection[str]) -> Tokenizer:
        """A twin that makes these special tokens wherever they are spelt. A pickle doesn't keep that."""
        for spelling in spellings:
            if spelling not in self.definition.added_ids:
                known = list(self.exact.special_ids)[:200]
                raise DataError(
                    f"the tokenizer {self.name} has no special token {spelling!r}", suggest(spelling, known)
                )
        if not (specials := self.exact.special_ids.keys() & set(spellings)):  # Other added tokens are always made.
            return self
        twin = object.__new__(Tokenizer)
        vars(twin).update(vars(self), exact=self.exact.meaning(specials), chat_splitters={})
        if vars(twin).pop("engine", None) is self.exact:
            return twin.without_fast_engine()
        return twin

    def _largest_id(self) -> int:
        vocabulary = self.definition.pipeline["model"]["vocab"]
        last = max(vocabulary.values(), default=0) if isinstance(vocabulary, dict) else len(vocabulary) - 1
        return max([last, *map(self.exact.id_of, self.definition.added_ids)])

    def _named_id(self, role: str) -> int | None:
        return self.exact.special_ids.get(self.definition.named_tokens.get(role, ""))

    def __reduce__(self) -> tuple[Callable[..., Tokenizer], tuple[object, ...]]:
        is_exact = vars(self).get("engine") is self.exact
        return _rebuild, (self.files, self.name, self.commit, is_exact)

    def __repr__(self) -> str:
        return f"Tokenizer({self.name!r}, vocab_size={self.vocab_size})"


def read_tokenizer(
    source: TokenizerSource,
    chat_template: PathOrUrl | None = None,
    *,
    eos_token: str | None = None,
    revision: str | None = None,
    subfolder: str | None = None,
) -> Tokenizer:
    """`Tokenizer.load` in a quarter of the time, for a job that calls `build_backend` if it has text."""
    if isinstance(source, Tokenizer) and chat_template is eos_token is revision is subfolder is None:
        return source
    name = _name_of(source)
    try:
        files, commit, may_lack_stops = _find(source, revision, subfolder)
        if chat_template is not None:
            files = with_template(files, chat_template)
        if eos_token is not None:
            files = with_eos_token(files, eos_token)
        tokenizer = Tokenizer(files, name, commit)
        if may_lack_stops and tokenizer.definition.templates:
            cause = f"the hub can't be reached, and its cache lacks {GENERATION_CONFIG}, which has the stop tokens"
            raise DataError(cause, "Load it once with the network on, or give a folder that holds its files.")
        if eos_token is not None and tokenizer.eos_id is None:
            raise DataError(f"eos_token {eos_token!r} is not in the vocabulary", "Give one token's spelling.")
    except DataError as error:
        raise error.at(f"tokenizer {name}".rstrip()) from error.__cause__
    return tokenizer


def build_backend(tokenizer: Tokenizer) -> None:
    """Now and not at its first use, so that its fault is not blamed on a record, and forked workers share it."""
    try:
        tokenizer.exact.backend  # noqa: B018
    except DataError as error:
        raise error.at(f"tokenizer {tokenizer.name}".rstrip()) from None


def _name_of(source: TokenizerSource) -> str:
    if isinstance(source, str | os.PathLike | Url):
        return printable(source)
    return source.name if isinstance(source, Tokenizer) else str(getattr(source, "name_or_path", ""))


def _find(source: TokenizerSource, revision: str | None, subfolder: str | None) -> Found:
    for option, value in {"revision": revision, "subfolder": subfolder}.items():
        if value is not None and not isinstance(value, str):
            raise DataError(f"{option} is {brief(value)}", "Give a string.")
        if value is not None and isinstance(source, Tokenizer):
            raise DataError(f"it is loaded already, so {option} has no effect", "Give that with the model's name.")
    if isinstance(source, Tokenizer):
        return Found(dict(source.files), source.commit)
    found = find_files(source, revision, subfolder or "")
    if _COPY_IN_STORE.search(_name_of(source)):
        return found
    return found._replace(files=with_legacy_followed(found.files))


def _rebuild(files: Files, name: str, commit: str | None, is_exact: bool) -> Tokenizer:
    tokenizer = Tokenizer(files, name, commit)
    return tokenizer.without_fast_engine() if is_exact else tokenizer
