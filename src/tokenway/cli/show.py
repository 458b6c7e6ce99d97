"""tokenway show"""

from __future__ import annotations

from typing import Annotated

import click

from tokenway.cli.declaring import Argument, Option
from tokenway.cli.options import (
    OpenOptions,
    Revision,
    ShownTokenizer,
    Split,
    StorageOptions,
    StorePath,
    Subfolder,
    load_tokenizer,
    open_store,
)
from tokenway.core.errors import DataError
from tokenway.jobs.terminal import visible

_OPEN, _CLOSE = "⟦", "⟧"
_ESCAPED_MARKS = {ord(mark): ascii(mark)[1:-1] for mark in (_OPEN, _CLOSE)}


def show(
    store: StorePath,
    rows: Annotated[list[int] | None, Argument(metavar="[ROW...]", help="From 0; by default the first three.")] = None,
    tokens: Annotated[bool, Option("--tokens", help="List each token with its id, label and values.")] = False,
    tokenizer: ShownTokenizer = None,
    revision: Revision = None,
    subfolder: Subfolder = None,
    split: Split = None,
    open_options: OpenOptions = None,
    storage_options: StorageOptions = None,
) -> None:
    """Print rows, with the trained tokens in ⟦brackets⟧."""
    from tokenway.core.files.locations import printable
    from tokenway.jobs.inspect.display import shown_row, speller_of

    opened = open_store(store, split, open_options, storage_options)
    for index in rows or ():
        if not -len(opened) <= index < len(opened):
            raise DataError(f"there is no row {index}", f"Give a row from 0 to {len(opened) - 1}.", printable(store))
    spell = speller_of(opened, load_tokenizer(tokenizer, revision, subfolder))
    for index in rows or range(min(len(opened), 3)):
        view = shown_row(opened, index, spell)
        click.secho(visible(view.title), bold=True)
        for sequence in view.sequences:
            if sequence.name:
                click.secho(f"{sequence.name}:", bold=True)
            if tokens:
                for position, token in enumerate(sequence.tokens):
                    numbers = f"{position:>6} {token.id:>7} {token.label or '-':>7}"
                    click.echo(visible(f"{numbers}  {token.text!r}{sequence.values_at(position)}"))
            else:
                click.echo("".join(_marked(*run) for run in sequence.runs()))
        for name, text in view.facts:
            click.echo(visible(f"{name}: {text}"))
        click.echo()


def _marked(text: str, is_trained: bool) -> str:
    text = visible(text).translate(_ESCAPED_MARKS)
    return click.style(f"{_OPEN}{text}{_CLOSE}", fg="green") if is_trained else text
