"""Options that several commands share."""

from __future__ import annotations

import json
from typing import TYPE_CHECKING, Annotated, Any

import tokenway
from tokenway.cli.declaring import Argument, Option
from tokenway.core.errors import DataError

if TYPE_CHECKING:
    from tokenway.core.files.locations import PathOrUrl

StorePath = Annotated[
    str,
    Argument(metavar="STORE", help="A store's path or URL, or Megatron, fairseq, MindSpeed, llm.c or nanoGPT data."),
]
Split = Annotated[str | None, Option(metavar="NAME", help="Which of a folder's sets, such as valid.")]
OpenOptions = Annotated[
    str | None, Option(metavar="JSON", help="""More options of Store.open, such as '{"separator": 50256}'.""")
]
StorageOptions = Annotated[
    str | None, Option(metavar="JSON", help="""For the library that reaches URLs, such as '{"anon": true}'.""")
]
ShownTokenizer = Annotated[str | None, Option(metavar="NAME", help="Spell the ids with this tokenizer.")]
Revision = Annotated[str | None, Option(help="A branch, tag or commit of the model on the hub.")]
Subfolder = Annotated[str | None, Option(help="The folder inside the model's that holds its files.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace the output, once the new one is complete.")]
Progress = Annotated[bool, Option(help="Show a bar on a terminal.")]
Device = Annotated[str | None, Option(help="Such as cpu or cuda:1; by default the accelerator, if there is one.")]
MaxBatchTokens = Annotated[int | None, Option(help="The most tokens in a batch; by default what fits memory.")]
ChatTemplate = Annotated[
    str | None, Option(metavar="TEMPLATE", help="A Jinja file; chatml, alpaca or plain; or templates.json:NAME.")
]
TemplateOptions = Annotated[
    str | None, Option(metavar="JSON", help="""The template's variables, such as '{"enable_thinking": false}'.""")
]


def parse_object(flag: str, text: str | None) -> dict[str, Any] | None:
    if text is None:
        return None
    try:
        parsed = json.loads(text)
    except ValueError:
        parsed = None
    if not isinstance(parsed, dict):
        # The text is not shown, since it may hold a credential.
        raise DataError(f"{flag} is not a JSON object", """Give a JSON object, such as '{"name": true}'.""")
    return parsed


def parse_storage(text: str | None, *places: str) -> dict[str, Any] | None:
    """It is checked against `places`, where a command opens them one by one."""
    if options := parse_object("--storage-options", text):
        from tokenway.core.files.locations import Locator

        locator = Locator(options)
        for place in places:
            locator("a path", place)
    return options


def open_store(path: PathOrUrl, split: str | None, options: str | None, storage: str | None = None) -> tokenway.Store:
    keywords: dict[str, Any] = {"split": split, "storage_options": parse_storage(storage)}
    keywords |= parse_object("--open-options", options) or {}
    return tokenway.Store.open(path, **keywords)


def load_tokenizer(name: str | None, revision: str | None, subfolder: str | None) -> tokenway.Tokenizer | None:
    if name is not None:
        return tokenway.Tokenizer.load(name, revision=revision, subfolder=subfolder)
    if revision is not None or subfolder is not None:
        raise DataError("--revision and --subfolder are a tokenizer's, and none is named", "Give --tokenizer.")
    return None


def listed(values: list[str] | None) -> list[str]:
    """The items of an option that may be repeated, or hold several with commas between them."""
    return [item.strip() for value in values or () for item in value.split(",")]


def parse_pairs(flag: str, items: list[str] | None, form: str) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for item in listed(items):
        key, _, value = map(str.strip, item.partition("="))
        if not value or key in pairs:
            raise DataError(f"{flag} is {item!r}", f"Write {form}.")
        pairs[key] = value
    return pairs


def with_line_ends(text: str) -> str:
    return text.replace(r"\n", "\n")
