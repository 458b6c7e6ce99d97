"""The `tokenway` command. Each subcommand imports its job when it runs, so that starting is quick."""

from __future__ import annotations

import gc
import io
import sys

import click

import tokenway
from tokenway.cli.build import build
from tokenway.cli.compile import compile
from tokenway.cli.convert import convert
from tokenway.cli.declaring import command_of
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


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)  # In order of use, not by name.

    def invoke(self, ctx: click.Context) -> object:
        try:
            return super().invoke(ctx)
        except KeyboardInterrupt:
            ctx.exit(130)  # The shell's status for Ctrl-C. Click would give 1, as for bad input.


@click.group(cls=_Commands)
@click.version_option(tokenway.__version__, message="%(version)s", help="Print the version.")
def app() -> None:
    """Everything on either side of a language model's forward pass."""


for function in (prepare, build, show, stats, verify, convert, export, score, generate, perplexity, compile):
    app.add_command(command_of(function))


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
