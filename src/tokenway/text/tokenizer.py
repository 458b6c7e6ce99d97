"""Text to ids and back."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np
import orjson
import xxhash

from tokenway.core.errors import DataError, RowError, brief, strict_options
from tokenway.core.ragged import Array, Ragged
from tokenway.text import files as names
from tokenway.text.definition import read_definition
from tokenway.text.exact_engine import ExactEngine
from tokenway.text.fast_engine import FastEngine
from tokenway.text.files import Files, find_files, parse_file

if TYPE_CHECKING:
    from tokenway.text.template import ChatTemplate


class Tokenizer:
    """Gives the ids that the `tokenizers` library gives, but a special token's spelling in a text stays text.

    Safe to share between threads, and picklable.

    Attributes:
        vocab_size: one more than the largest id.
        bos_id, eos_id: None where the tokenizer has no such token.
        pad_id: the padding token, else the end token, else 0.
        files: the files that define it, by name.
    """

    def __init__(self, files: Files, name: str) -> None:
        self.files, self.name = files, name
        self.definition = read_definition(files)
        self.exact = ExactEngine(self.definition.pipeline)
        model, added = self.definition.pipeline["model"], self.definition.pipeline["added_tokens"]
        last = max(model["vocab"].values(), default=0) if isinstance(model["vocab"], dict) else len(model["vocab"]) - 1
        self.vocab_size: int = 1 + max([last, *(self.exact.backend.token_to_id(token["content"]) for token in added)])
        self.bos_id, self.eos_id, pad_id = map(self._named_id, ("bos_token", "eos_token", "pad_token"))
        self.pad_id = next(number for number in (pad_id, self.eos_id, 0) if number is not None)

    @classmethod
    @strict_options
    def load(cls, source: Any, chat_template: str | None = None, *, eos_token: str | None = None) -> Tokenizer:
        """Load from a Hugging Face model name, a folder, a `tokenizer.json` or a transformers tokenizer.

        Args:
            chat_template: Jinja source to use in place of the tokenizer's own template.
            eos_token: the spelling of the end token, in place of the one that the files name.
        """
        if isinstance(source, Tokenizer) and chat_template is None and eos_token is None:
            return source
        is_path = isinstance(source, str | os.PathLike)
        name = str(source if is_path else getattr(source, "name_or_path", getattr(source, "name", "")))
        try:
            files = dict(source.files) if isinstance(source, Tokenizer) else find_files(source)
            if chat_template is not None:
                if not isinstance(chat_template, str) or not ("{{" in chat_template or "{%" in chat_template):
                    raise DataError(f"chat_template is {brief(chat_template)}", "Give the template's Jinja source.")
                files.pop(names.TOOL_TEMPLATE, None)
                files[names.TEMPLATE] = chat_template.encode()
            if eos_token is not None:
                for file in (names.SETTINGS, names.SPECIAL_TOKENS):
                    files[file] = orjson.dumps(parse_file(files, file) | {"eos_token": eos_token})
            tokenizer = cls(files, name)
            if eos_token is not None and tokenizer.eos_id is None:
                raise DataError(f"eos_token {eos_token!r} is not in the vocabulary", "Give one token's spelling.")
        except DataError as error:
            raise error.at(f"tokenizer {name}".rstrip()) from error.__cause__
        return tokenizer

    def encode(self, text: str, add_special_tokens: bool = True, *, rendered: bool = False) -> Array:
        """The int32 ids of one text.

        Args:
            add_special_tokens: add what the tokenizer puts around a text, such as BOS or `[CLS]` and `[SEP]`.
            rendered: the text comes from a template, so the special tokens spelt in it are those tokens.
        """
        try:
            return self.encode_batch([text], add_special_tokens, rendered=rendered).values
        except RowError as error:
            raise error.error from None

    def encode_batch(self, texts: Iterable[str], add_special_tokens: bool = True, *, rendered: bool = False) -> Ragged:
        """`encode` for many texts, as one ragged array with `len()` and `[i]`."""
        if isinstance(texts, str):
            raise DataError("encode_batch got one string", "Give a list of strings, or call encode.")
        texts = list(texts)
        if set(map(type, texts)) - {str}:
            for index, text in enumerate(texts):
                if not isinstance(text, str):
                    raise RowError(index, DataError(f"{brief(text)} is not text", "Give a string."))
        ids = self.engine.encode(texts, rendered=rendered)
        return ids.wrap(*self.wrapping) if add_special_tokens else ids

    def decode(self, ids: Any, *, skip_special_tokens: bool = False) -> str:
        """The text of a 1-D list, array or tensor of ids."""
        numbers = Ragged.from_ids([ids], "ids").values
        outside = numbers[(numbers < 0) | (numbers >= self.vocab_size)]
        if outside.size:
            remedy = "Use the tokenizer that made these ids; from labels, leave out -100 first."
            raise DataError(f"id {outside[0]} is outside the vocabulary of {self.vocab_size}", remedy)
        return self.exact.backend.decode(numbers.tolist(), skip_special_tokens=skip_special_tokens)

    @functools.cached_property
    def engine(self) -> FastEngine | ExactEngine:
        return FastEngine.load(self.definition.pipeline, self.exact, self.vocab_size) or self.exact

    @functools.cached_property
    def wrapping(self) -> tuple[list[int], list[int]]:
        """The special tokens that go before and after a text."""
        probe = self.exact.backend.encode("a")
        inside = np.flatnonzero(np.array(probe.special_tokens_mask) == 0)
        return probe.ids[: inside[0]], probe.ids[inside[-1] + 1 :]

    @functools.cached_property
    def template(self) -> ChatTemplate:
        from tokenway.text.template import ChatTemplate  # Plain text needs no Jinja.

        if "default" not in self.definition.templates:
            remedy = "Use an instruction-tuned model's tokenizer, or give chat_template (--chat-template FILE)."
            raise DataError(f"the tokenizer {self.name} has no chat template", remedy)
        return ChatTemplate(self.definition.templates, self.definition.named_tokens)

    @functools.cached_property
    def fingerprint(self) -> str:
        """Changes whenever the ids of some text could."""
        return xxhash.xxh3_128_hexdigest(orjson.dumps([self.definition.pipeline, self.definition.named_tokens]))

    @property
    def token_facts(self) -> dict[str, Any]:
        """What a `Schema` records of the tokenizer."""
        model, specials = self.definition.pipeline["model"], self.exact.special_ids
        unknown = {specials.get(model.get("unk_token")), model.get("unk_id")} - {self.eos_id}
        mask_id = self._named_id("mask_token") or specials.get("[MASK]", specials.get("<mask>"))
        facts = {"pad_id": self.pad_id, "eos_id": self.eos_id, "mask_id": mask_id, "vocab_size": self.vocab_size}
        return facts | {"special_ids": tuple(sorted(set(specials.values()) - unknown))}

    def without_fast_engine(self) -> Tokenizer:
        """A twin that sends every text to `tokenizers`, to check this one against."""
        twin = object.__new__(Tokenizer)
        vars(twin).update(vars(self), engine=self.exact)
        return twin

    def _named_id(self, role: str) -> int | None:
        return self.exact.special_ids.get(self.definition.named_tokens.get(role, ""))

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild, (self.files, self.name, vars(self).get("engine") is self.exact)

    def __repr__(self) -> str:
        return f"Tokenizer({self.name!r}, vocab_size={self.vocab_size})"


def _rebuild(files: Files, name: str, is_exact: bool) -> Tokenizer:
    tokenizer = Tokenizer(files, name)
    return tokenizer.without_fast_engine() if is_exact else tokenizer
