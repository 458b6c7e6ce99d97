"""Digests of a store's tokenizer files, by which stores that must not be mixed are told apart."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Mapping

import msgspec

from tokenway.core.files.checksums import digest
from tokenway.core.files.locations import Location
from tokenway.store.damage import damaged

TOKENIZER = "tokenizer.json"
# The keys under which `convert` records its inputs' digests, in a manifest's options and in Parquet's metadata.
VOCABULARY_DIGEST, TEMPLATE_DIGEST = "vocabulary_digest", "template_digest"
_SETTINGS = "tokenizer_config.json"
_TEMPLATES = {"default": "chat_template.jinja", "tool_use": "additional_chat_templates/tool_use.jinja"}


class _Token(msgspec.Struct):
    content: str
    id: int = -1  # The settings have it as a key.


class _Model(msgspec.Struct):
    vocab: dict[str, int] | list[tuple[str, float]] = {}


class _Tokenizer(msgspec.Struct):
    model: _Model = msgspec.field(default_factory=_Model)
    added_tokens: list[_Token] | None = None


class _NamedTemplate(msgspec.Struct):
    name: str
    template: str


class _Settings(msgspec.Struct):
    added_tokens_decoder: dict[int, _Token] = {}
    chat_template: str | dict[str, str] | list[_NamedTemplate] | None = None


def vocabulary_digest(files: Mapping[str, bytes], store: Location) -> str | None:
    """Of the token that each id stands for, whichever file lists it."""
    with _reading(store):
        return _digest_tokens(files.get(TOKENIZER, b"{}"), files.get(_SETTINGS, b"{}"))


def template_digest(files: Mapping[str, bytes], store: Location) -> str | None:
    """Of the chat templates' text, whichever file holds it."""
    with _reading(store):
        templates = _templates(files)
    return digest(sorted(templates.items())) if templates else None


@functools.lru_cache(maxsize=2)  # A mix's many sources have one tokenizer.
def _digest_tokens(tokenizer_file: bytes, settings_file: bytes) -> str | None:
    tokenizer = msgspec.json.decode(tokenizer_file, type=_Tokenizer)
    settings = msgspec.json.decode(settings_file, type=_Settings)
    vocabulary = tokenizer.model.vocab
    if isinstance(vocabulary, dict):
        tokens = {number: token for token, number in vocabulary.items()}
    else:
        tokens = {number: token for number, (token, _) in enumerate(vocabulary)}
    tokens |= {number: token.content for number, token in settings.added_tokens_decoder.items()}
    tokens |= {token.id: token.content for token in tokenizer.added_tokens or ()}
    numbers = sorted(tokens)
    return digest([numbers, [tokens[number] for number in numbers]]) if tokens else None


def _templates(files: Mapping[str, bytes]) -> dict[str, str]:
    if _TEMPLATES["default"] in files:
        return {name: files[file].decode() for name, file in _TEMPLATES.items() if file in files}
    given = msgspec.json.decode(files.get(_SETTINGS, b"{}"), type=_Settings).chat_template or {}
    if isinstance(given, list):
        return {entry.name: entry.template for entry in given}
    return {"default": given} if isinstance(given, str) else given


@contextlib.contextmanager
def _reading(store: Location) -> Iterator[None]:
    try:
        yield
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise damaged(store, f"its tokenizer's files can't be read ({error})") from None
