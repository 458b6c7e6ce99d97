"""Changes to a tokenizer, made in its files so that a store or a pickle keeps them."""

from __future__ import annotations

import io
import os
import re

import orjson

from tokenway.core.errors import DataError, brief
from tokenway.core.files.locations import PathOrUrl, locate, printable
from tokenway.core.files.urls import Url
from tokenway.text.templates.built_in import BUILT_IN, built_in_source
from tokenway.text.templates.mindspeed import Translation, translate
from tokenway.text.tokenizer import files as names
from tokenway.text.tokenizer.definition import read_definition, stages
from tokenway.text.tokenizer.files import Files, parse_file

_CHOICES = "Give Jinja source or its file; chatml, alpaca or plain; or MindSpeed-LLM's templates.json:NAME."
_MINDSPEED_ENTRY = re.compile(r"(?P<path>.*\.json)(?::(?P<name>.*))?", re.IGNORECASE)

_MARKER = "▁"
_MARKS_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": _MARKER}
_MARKS_EVERY_START = {"type": "Prepend", "prepend": _MARKER}


def with_legacy_followed(files: Files) -> Files:
    """`legacy: false` says that a SentencePiece BPE puts a space before a text's start alone, and only if it has none.

    Llama 2's `tokenizer.json`, and those made like it, put one after every special token too.
    """
    settings = parse_file(files, names.SETTINGS)
    if settings.get("legacy") is not False:
        return files
    pipeline = parse_file(files, names.TOKENIZER)
    steps = stages(pipeline.get("normalizer")) + stages(pipeline.get("pre_tokenizer"))
    metaspace = {"type": "Metaspace", "replacement": _MARKER, "prepend_scheme": "always", "split": False}
    if steps not in ([_MARKS_EVERY_START, _MARKS_SPACES], [metaspace]):
        return files
    pipeline |= {"normalizer": None, "pre_tokenizer": metaspace | {"prepend_scheme": "first"}}
    if settings.get("add_prefix_space") is False:
        decoders = [step for step in stages(pipeline.get("decoder")) if step["type"] != "Strip"]
        pipeline["pre_tokenizer"]["prepend_scheme"] = "never"
        pipeline["decoder"] = {"type": "Sequence", "decoders": decoders}
    return files | {names.TOKENIZER: orjson.dumps(pipeline)}


def with_eos_token(files: Files, spelling: str) -> Files:
    settings = (names.SETTINGS, names.SPECIAL_TOKENS)
    return files | {name: orjson.dumps(parse_file(files, name) | {"eos_token": spelling}) for name in settings}


def with_template(files: Files, template: PathOrUrl) -> Files:
    if not isinstance(template, str | os.PathLike | Url):
        raise DataError(f"chat_template is {brief(template)}", _CHOICES)
    given = str(template) if isinstance(template, Url) else os.fspath(template)
    if given in BUILT_IN:
        source = _built_in(files, given)
    elif _is_jinja(given):
        source = given
    elif entry := _MINDSPEED_ENTRY.fullmatch(given):
        translation = translate(_read(entry["path"]), printable(entry["path"]), entry["name"])
        files, source = _with_stops(files, translation), translation.source
    else:
        source = _read(template)
        if not _is_jinja(source):
            raise DataError("this file is not a Jinja template", _CHOICES, printable(template))
    kept = {name: data for name, data in files.items() if name != names.TOOL_TEMPLATE}
    return kept | {names.TEMPLATE: source.encode()}


def _is_jinja(text: str) -> bool:
    return "{{" in text or "{%" in text


def _read(path: PathOrUrl) -> str:
    try:
        with io.TextIOWrapper(locate("chat_template", path).open("rb"), "utf-8-sig") as file:
            return file.read()
    except (OSError, ValueError) as error:
        raise DataError(f"the chat template {brief(printable(path))} can't be read ({error})", _CHOICES) from None


def _built_in(files: Files, name: str) -> str:
    definition = read_definition(files)
    bos_token, wrapping = definition.named_tokens.get("bos_token"), definition.pipeline.get("post_processor")
    starts_with_bos = bos_token is not None and orjson.dumps(bos_token) in orjson.dumps(wrapping)
    return built_in_source(name, definition.added_ids, starts_with_bos=starts_with_bos)


def _with_stops(files: Files, translation: Translation) -> Files:
    eos_token = translation.eos_token
    if eos_token:
        files = with_eos_token(files, eos_token)
    definition = read_definition(files)
    ids = definition.added_ids
    if eos_token and eos_token not in ids:
        cause = f"the template's end token {eos_token!r} is not in the vocabulary"
        raise DataError(cause, "Use its model's tokenizer.")
    stop_ids = [*definition.stop_ids, *(ids[word] for word in translation.stop_words if word in ids)]
    config = parse_file(files, names.GENERATION_CONFIG) | {"eos_token_id": stop_ids}
    return files | {names.GENERATION_CONFIG: orjson.dumps(config)}
