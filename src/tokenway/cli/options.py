"""Options that several commands share."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from tokenway.core.errors import DataError, brief

ChatTemplate = Annotated[Path | None, typer.Option(metavar="FILE", help="A Jinja template in place of the model's.")]
TemplateOptions = Annotated[
    str | None, typer.Option(metavar="JSON", help="""The template's variables, such as '{"enable_thinking": false}'.""")
]


def read_template(path: Path | None) -> str | None:
    try:
        return None if path is None else path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise DataError(f"the chat template can't be read: {error}", "Give a UTF-8 Jinja file.", str(path)) from None


def parse_object(flag: str, text: str | None) -> dict[str, Any] | None:
    if text is None:
        return None
    try:
        parsed = json.loads(text)
    except ValueError:
        parsed = None
    if not isinstance(parsed, dict):
        raise DataError(f"{flag} is {brief(text)}", """Give a JSON object, such as '{"name": true}'.""")
    return parsed
