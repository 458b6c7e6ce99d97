"""Options that several commands share."""

from __future__ import annotations

import json
from typing import Annotated, Any

import typer

from tokenway.core.errors import DataError, brief

StorePath = Annotated[str, typer.Argument(metavar="STORE", help="The store's folder.")]
ChatTemplate = Annotated[
    str | None, typer.Option(metavar="TEMPLATE", help="A Jinja file; chatml, alpaca or plain; or templates.json:NAME.")
]
TemplateOptions = Annotated[
    str | None, typer.Option(metavar="JSON", help="""The template's variables, such as '{"enable_thinking": false}'.""")
]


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
