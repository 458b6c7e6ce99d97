"""The `tokenway` command. Each subcommand imports its job when it runs, so that starting is quick."""

from __future__ import annotations

import gc
import io
import sys
from typing import Annotated

import typer

import tokenway
from tokenway.cli.build import build
from tokenway.cli.compile import compile
from tokenway.cli.convert import convert
from tokenway.cli.export import export
from tokenway.cli.generate import generate
from tokenway.cli.perplexity import perplexity
from tokenway.cli.prepare import prepare
from tokenway.cli.score import score
from tokenway.cli.show import show
from tokenway.cli.stats import stats
from tokenway.cli.verify import verify
from tokenway.core.errors import DataError
from tokenway.jobs.terminal import visible

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
for command in (prepare, build, show, stats, verify, convert, export, score, generate, perplexity, compile):
    app.command()(command)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(tokenway.__version__)
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Everything on either side of a language model's forward pass."""


def main() -> None:
    gc.set_threshold(100_000)  # Imports and parsed records make many objects and few cycles.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # For a terminal that is not UTF-8.
    try:
        app(prog_name="tokenway")
    except (DataError, OSError) as error:
        sys.exit(f"error: {visible(str(error))}")
    finally:
        if "torch" not in sys.modules:  # Its extensions would report what is not collected as a leak.
            gc.freeze()  # Spares the collection at exit.
