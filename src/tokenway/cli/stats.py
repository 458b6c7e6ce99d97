"""tokenway stats"""

from __future__ import annotations

import json
import math
from typing import TYPE_CHECKING, Annotated

import click

import tokenway
from tokenway.cli.declaring import Option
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
    parse_storage,
)
from tokenway.cli.report import bars, headline, remarks, write_page
from tokenway.jobs.terminal import visible

if TYPE_CHECKING:
    from tokenway.jobs.inspect.stats import Stats

_BAR_WIDTH = 40


def stats(
    store: StorePath,
    length: Annotated[int | None, Option(help="Also give the padding and packing waste at this length.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
    html: Annotated[str | None, Option(metavar="FILE", help="Also write a page with plots and sample rows.")] = None,
    tokenizer: ShownTokenizer = None,
    revision: Revision = None,
    subfolder: Subfolder = None,
    split: Split = None,
    open_options: OpenOptions = None,
    storage_options: StorageOptions = None,
) -> None:
    """Lengths, classes, and what was dropped, cut or split."""
    opened = open_store(store, split, open_options, storage_options)
    report = tokenway.stats(opened, length)
    if html:
        from tokenway.core.files.locations import locate, printable

        page = locate("--html", html, parse_storage(storage_options, store, html))
        write_page(page, printable(store), opened, report, load_tokenizer(tokenizer, revision, subfolder))
    if as_json:
        print(json.dumps(report, indent=2))
    else:
        _print(report)


def _print(report: Stats) -> None:
    for name, value in headline(report):
        print(visible(f"{name:<18}{value}"))
    for title, counts in bars(report).items():
        click.secho(f"\n{title}", bold=True)
        width, most = max(map(len, counts)), max(*counts.values(), 1)
        for name, count in counts.items():
            bar = "█" * math.ceil(count * _BAR_WIDTH / most)
            print(visible(f"{name:>{width}} {count:>11,} {bar}".rstrip()))
    for remark, places in remarks(report):
        print(visible(f"\n{remark}\n  {places}"))
