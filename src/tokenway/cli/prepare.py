"""tokenway prepare"""

from __future__ import annotations

import os
import time
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import tokenway
from tokenway.cli.options import ChatTemplate, TemplateOptions, parse_object, read_template
from tokenway.cli.terminal import plural, visible


def prepare(
    inputs: Annotated[list[str], Argument(metavar="INPUT...", help="Files, folders or globs.")],
    out: Annotated[Path, Option(metavar="DIR", help="The store's folder.")],
    tokenizer: Annotated[str, Option(metavar="NAME", help="A Hugging Face model name, a folder or a tokenizer.json.")],
    chat_template: ChatTemplate = None,
    template_options: TemplateOptions = None,
    eos_token: Annotated[str | None, Option(help="The end token, in place of the tokenizer's.")] = None,
    text_field: Annotated[str | None, Option(help="The field that holds the text.")] = None,
    messages_field: Annotated[str | None, Option(help="The field that holds the messages.")] = None,
    workers: Annotated[int | None, Option(help="Processes; by default one for each core.")] = None,
    fast: Annotated[bool, Option(help="Use gigatoken where it gives the ids of tokenizers.")] = True,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace a store, once the new one is complete.")] = False,
    progress: Annotated[bool, Option(help="Show a bar on a terminal.")] = True,
) -> None:
    """Tokenize texts or chats into a store."""
    start = time.perf_counter()
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # Its idle threads spin on the cores that the workers need.
    store = tokenway.prepare(
        inputs,
        out,
        tokenizer,
        chat_template=read_template(chat_template),
        template_options=parse_object("--template-options", template_options),
        eos_token=eos_token,
        text_field=text_field,
        messages_field=messages_field,
        workers=workers,
        fast=fast,
        overwrite=overwrite,
        progress=progress,
    )
    counts, sources = store.manifest.counts, store.manifest.sources
    skipped = f", and skipped {plural(counts['blank_lines'], 'blank line')}" if counts["blank_lines"] else ""
    records = plural(counts["records"], f"{store.schema.kind} record")
    print(f"Read {records} from {plural(len(sources), 'file')}{skipped}.")
    print(f"Wrote {plural(counts['rows'], 'row')} to {visible(str(out))} in {time.perf_counter() - start:.1f} s.")
    print(f"{plural(counts['tokens'], 'token')}, {counts['trained_tokens'] / counts['tokens']:.0%} of them trained.")
