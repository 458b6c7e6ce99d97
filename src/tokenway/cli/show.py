"""tokenway show"""

from __future__ import annotations

from typing import Annotated

import typer
from typer import Argument, Option

import tokenway
from tokenway.cli.terminal import plural, visible
from tokenway.core.errors import DataError

_OPEN, _CLOSE = "⟦", "⟧"
_ESCAPED_MARKS = {ord(mark): ascii(mark)[1:-1] for mark in (_OPEN, _CLOSE)}


def show(
    store: Annotated[str, Argument(metavar="STORE", help="The store's folder.")],
    rows: Annotated[list[int] | None, Argument(metavar="[ROW...]", help="From 0; by default the first three.")] = None,
    tokens: Annotated[bool, Option("--tokens", help="List each token with its id and label.")] = False,
) -> None:
    """Print rows as the model sees them, with the trained tokens in ⟦brackets⟧."""
    from tokenway.jobs.views import runs_of, tokens_of
    from tokenway.sources.inputs import place

    opened = tokenway.Store.open(store)
    for index in rows or ():
        if not -len(opened) <= index < len(opened):
            raise DataError(f"there is no row {index}", f"Give a row from 0 to {len(opened) - 1}.", store)
    tokenizer = tokenway.Tokenizer.load(opened.tokenizer_path)
    for index in rows or range(min(len(opened), 3)):
        row = opened[index]
        trained = opened.trained_tokens(index)
        size = f"{plural(len(row['input_ids']), 'token')}, {trained:,} trained"
        head = f"row {index} · {place(*opened.source(index))} · {size}"
        typer.secho(visible(head), bold=True)
        if tokens:
            for position, (token, label, text) in enumerate(tokens_of(row, tokenizer)):
                typer.echo(visible(f"{position:>6} {token:>7} {label:>7}  {text!r}"))
        else:
            typer.echo("".join(_marked(*run) for run in runs_of(row, tokenizer)))
        typer.echo()


def _marked(text: str, is_trained: bool) -> str:
    text = visible(text).translate(_ESCAPED_MARKS)
    return typer.style(f"{_OPEN}{text}{_CLOSE}", fg="green") if is_trained else text
