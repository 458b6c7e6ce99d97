"""JSON schemas, regular expressions and choices, as masks over the vocabulary. llguidance does the matching."""

from __future__ import annotations

import functools
import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

import numpy as np

from tokenway.core.errors import DataError, brief, import_extra
from tokenway.core.ragged import Array
from tokenway.sampling.rows import check_id
from tokenway.text.chat.conversation.reasoning import Reasoning
from tokenway.text.tokenizer.engines.exact import any_of
from tokenway.text.tokenizer.tokenizer import Tokenizer

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer


class PydanticModel(Protocol):
    """A class that can describe its instances."""

    def model_json_schema(self) -> Mapping[str, object]: ...


JsonSchema: TypeAlias = Mapping[str, object] | PydanticModel | str

# As `json.dumps` writes it. Where white space is free, a model can spend all its tokens on it.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_SHAPING_KEYWORDS = {"type", "properties", "items", "prefixItems", "enum", "const", "anyOf", "oneOf", "allOf", "$ref"}
_HOLD_SCHEMAS = ("items", "prefixItems", "additionalProperties", "anyOf", "oneOf")
_NAME_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_ABOUT_OTHER_KEYS = {"additionalProperties", "patternProperties", "minProperties"}


def grammar_of(given: Mapping[str, object]) -> str | None:
    """The checked grammar of one prompt, from its value (or None) for each of `GRAMMAR_OPTIONS`."""
    names = [name for name, value in given.items() if value is not None]
    if len(names) > 1:
        raise DataError(f"both {names[0]} and {names[1]} are given", "Give one.")
    if not names:
        return None
    (name,) = names
    grammar = GRAMMAR_OPTIONS[name](given[name])
    if fault := _fault_in(grammar):
        remedy = "Correct it, or leave out the part that llguidance doesn't support."
        raise DataError(f"{name} can't be used: {fault}", remedy)
    return grammar


def grammars_for(count: int, given: Mapping[str, object]) -> list[str | None]:
    """A grammar for each prompt, from options that each hold one value for all or a list of values."""
    lists = {name: value for name, value in given.items() if isinstance(value, list | tuple)}
    if (choices := lists.get("choices")) is not None and all(isinstance(choice, str) for choice in choices):
        del lists["choices"]
    if not lists:
        return [grammar_of(given)] * count
    for name, values in lists.items():
        if len(values) != count:
            raise DataError(f"{name} is {brief(values)}, for {count} prompts", "Give one for all, or one for each.")
    grammars: list[str | None] = []
    try:
        for index in range(count):
            grammars.append(grammar_of({**given, **{name: values[index] for name, values in lists.items()}}))
    except DataError as error:
        raise error.at(f"prompt {len(grammars)}") from None
    return grammars


def _from_json_schema(schema: object) -> str:
    try:
        given = schema.model_json_schema() if hasattr(schema, "model_json_schema") else schema
        plain = json.loads(given if isinstance(given, str) else json.dumps(given, allow_nan=False))
    except (TypeError, ValueError):
        plain = None
    # Unknown keywords mean nothing in a schema, so an example, or a wrapper around a schema, would allow any JSON.
    if not isinstance(plain, dict) or (plain and _SHAPING_KEYWORDS.isdisjoint(plain)):
        remedy = """Give a Pydantic model, or a JSON schema such as {"type": "object", "properties": {...}}."""
        raise DataError(f"json_schema is {brief(schema)}", remedy)
    grammar = _json_grammar(plain)
    if _fault_in(grammar):  # Fewer keys could hide a fault, such as a oneOf whose branches overlap.
        return grammar
    _forbid_unlisted_keys(plain)
    return _json_grammar(plain)


def _json_grammar(schema: dict[str, Any]) -> str:
    return _llguidance().LLMatcher.grammar_from_json_schema(json.dumps(schema), defaults=_JSON_STYLE)


def _forbid_unlisted_keys(schema: dict[str, Any]) -> None:
    """An object gets only the keys that it lists, unless it speaks of others. A model that may invent keys often
    spends all its tokens on them. A schema is left as it is if it lists one object's keys in several places.
    """
    parts = list(_parts_of(schema))
    if any("allOf" in part or len(part.keys() & {"properties", "anyOf", "oneOf", "$ref"}) > 1 for part in parts):
        return
    for part in parts:
        listed, required = part.get("properties"), part.get("required", [])
        if not (listed and isinstance(listed, dict) and isinstance(required, list)):
            continue
        if _ABOUT_OTHER_KEYS.isdisjoint(part) and all(str(name) in listed for name in required):
            part["additionalProperties"] = False


def _parts_of(schema: object) -> Iterator[dict[str, Any]]:
    """A schema, or each of a list, and every schema inside it."""
    if isinstance(schema, list):
        for part in schema:
            yield from _parts_of(part)
    elif isinstance(schema, dict):
        yield schema
        yield from _parts_of([schema.get(key) for key in _HOLD_SCHEMAS])
        yield from _parts_of(
            [list(named.values()) for key in _NAME_SCHEMAS if isinstance(named := schema.get(key), dict)]
        )


def _from_regex(regex: object) -> str:
    if not isinstance(regex, str) or not regex:
        raise DataError(f"regex is {brief(regex)}", "Give a pattern as a string.")
    return _llguidance().grammar_from("regex", regex)


def _from_choices(choices: object) -> str:
    if not isinstance(choices, list | tuple) or not choices or not all(isinstance(one, str) for one in choices):
        raise DataError(f"choices is {brief(choices)}", "Give a list of strings.")
    return _llguidance().grammar_from("choice", json.dumps(choices))


GRAMMAR_OPTIONS: dict[str, Callable[[object], str]] = {
    "json_schema": _from_json_schema,
    "regex": _from_regex,
    "choices": _from_choices,
}


@functools.lru_cache(maxsize=64)
def _fault_in(grammar: str) -> str:
    """A warning counts too, as it means that a part of the schema would not be followed."""
    _, messages = _llguidance().LLMatcher.validate_grammar_with_warnings(grammar)
    lines = "\n".join(messages).splitlines()
    return next((line.removeprefix("error: ") for line in lines if line.startswith("error: ")), " ".join(lines[:1]))


@functools.lru_cache(maxsize=16)
def grammar_before_answer(reasoning: Reasoning, tokenizer: Tokenizer) -> str:
    """The grammar of a thought and its markers. It has no stop token, so the model can't end its turn while thinking.

    It is kept apart from the answer's grammar, so that the two never compete for a token.
    """
    special_ids = tokenizer.exact.special_ids

    def symbols(text: str) -> list[str]:
        parts = filter(None, re.split(f"({any_of(list(special_ids)).pattern})", text))
        return [f"<[{special_ids[part]}]>" if part in special_ids else json.dumps(part) for part in parts]

    marker = reasoning.closer.rstrip()
    first, *rest = symbols(marker) + symbols(reasoning.closer.removeprefix(marker))
    # Text would run past a closer that is text too, unless it is lazy. A lazy rule can't hold a special token.
    free = f"free[lazy]: /(?s:.*)/ {first}" if first.startswith('"') else f"free: /(?s:.*)/ {first}"
    thought = " ".join([*symbols(reasoning.opener), "free", *rest])
    if reasoning.opener and reasoning.lead:
        thought = f"({thought})?"
    return f"start: {thought} {' '.join(symbols(reasoning.lead))}\n{free}"


class Masks:
    """Makes each row's matcher, and a batch's bitmask from those. `width` is that of the model's logits."""

    def __init__(self, tokenizer: Tokenizer, width: int) -> None:
        self._tokenizer, self._width = tokenizer, max(width, tokenizer.vocab_size)
        self._executor = _llguidance().LLExecutor()
        self._first_matcher = functools.lru_cache(maxsize=16)(self._compile)

    def check(self, grammar: str, stop_ids: Sequence[int]) -> None:
        """That the grammar can be followed in a row which these ids end."""
        if not stop_ids:
            raise DataError("the model has no end token to close a structured output", "Give stop_token_ids.")
        check_id(max(stop_ids), self._width)
        if fault := self._first_matcher(grammar, tuple(stop_ids)).get_error():
            raise DataError(f"the grammar can't be used: {fault.splitlines()[0]}", "Simplify it.")

    def matcher(self, grammar: str, stop_ids: Sequence[int]) -> LLMatcher:
        """Copies of one matcher share what its lexer learns."""
        return self._first_matcher(grammar, tuple(stop_ids)).deep_copy()

    def bitmask(self, matchers: Sequence[LLMatcher | None]) -> Array | None:
        """int32 `[B, ceil(V / 32)]`. A row with no matcher may have any token."""
        rows = [(matcher, row) for row, matcher in enumerate(matchers) if matcher is not None]
        if not rows:
            return None
        from llguidance.numpy import fill_next_token_bitmask_par

        words = np.full((len(matchers), (self._width + 31) // 32), -1, np.int32)
        fill_next_token_bitmask_par(self._executor, rows, words)
        return words

    def _compile(self, grammar: str, stop_ids: tuple[int, ...]) -> LLMatcher:
        return _llguidance().LLMatcher(_vocabulary(self._tokenizer, self._width, stop_ids), grammar, log_level=0)


class _Tokens:
    """A tokenizer as llguidance's `TokenizerWrapper` takes it. A special token or a stop token is never text.

    Its own reading of a tokenizer would not let an added token such as `<think>` match its spelling.
    """

    def __init__(self, tokenizer: Tokenizer, width: int, stop_ids: tuple[int, ...]) -> None:
        self._tokenizer = tokenizer
        self._plain = _llguidance().LLTokenizer(tokenizer.exact.backend.to_str(), n_vocab=width, eos_token=0, slices=[])
        self.tokens = [self._plain.decode_bytes([token]) for token in range(width)]
        unused = [token for token in range(width) if tokenizer.exact.backend.id_to_token(token) is None]
        self.special_token_ids = sorted({*tokenizer.exact.special_ids.values(), *stop_ids, *unused})
        self.bos_token_id, self.eos_token_id = None, 0  # The real end tokens are given beside this.

    def __call__(self, text: str) -> list[int]:
        """The ids of a text that a grammar forces. Where the tokenizer would put a space first, llguidance's don't."""
        ids = self._tokenizer.encode(text, False).tolist()
        return ids if b"".join(self.tokens[token] for token in ids) == text.encode() else self._plain.tokenize_str(text)


@functools.lru_cache(maxsize=4)  # Building one takes from a third of a second to several.
def _vocabulary(tokenizer: Tokenizer, width: int, stop_ids: tuple[int, ...]) -> LLTokenizer:
    llguidance = _llguidance()
    try:
        tokens = llguidance.TokenizerWrapper(_Tokens(tokenizer, width, stop_ids))
        return llguidance.LLTokenizer(tokens, eos_token=list(stop_ids))
    except ValueError as error:
        cause = f"llguidance can't use the tokenizer {tokenizer.name}, so it can't keep to choices, patterns or schemas"
        raise DataError(cause, "Use a model whose tokenizer is byte-level, or falls back on bytes.") from error


def _llguidance() -> ModuleType:
    return import_extra("llguidance", "grammar", "Structured output")
