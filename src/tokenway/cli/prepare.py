"""tokenway prepare"""

from __future__ import annotations

import os
import time
from typing import Annotated

import tokenway
from tokenway.cli.declaring import Argument, Option
from tokenway.cli.options import (
    ChatTemplate,
    Progress,
    Revision,
    StorageOptions,
    Subfolder,
    TemplateOptions,
    listed,
    parse_object,
    parse_pairs,
    parse_storage,
    with_line_ends,
)

Names = list[str] | None


def prepare(
    inputs: Annotated[list[str], Argument(metavar="INPUT...", help="Files, folders, globs, URLs, or - for stdin.")],
    out: Annotated[str, Option(metavar="DIR", help="The store's folder, or its URL.")],
    tokenizer: Annotated[str, Option(metavar="NAME", help="A Hugging Face model name, a folder or a tokenizer.json.")],
    split: Annotated[str | None, Option(metavar="NAME", help="Of inputs with several: train, test... or all.")] = None,
    task: Annotated[
        str | None, Option(help="Such as chat, text or classification, where the fields don't settle it.")
    ] = None,
    fields: Annotated[Names, Option("--field", "--fields", metavar="ROLE=NAME", help="As in text=body.")] = None,
    keep: Annotated[Names, Option(metavar="NAME,...", help="Fields to carry along in each row.")] = None,
    ignore: Annotated[Names, Option(metavar="NAME,...", help="Fields, and keys of messages, to leave out.")] = None,
    where: Annotated[str | None, Option(metavar="FILE.py:NAME", help="A function: whether to keep a record.")] = None,
    map: Annotated[str | None, Option(metavar="FILE.py:NAME", help="A function that rewrites each record.")] = None,
    align: Annotated[Names, Option(metavar="NAME=HOW", help="Beside ready-made ids: input, target or list.")] = None,
    classes: Annotated[
        str | None, Option(metavar="NAME,...|STORE", help="The labels in the order to number them, or a store's.")
    ] = None,
    labels_as: Annotated[
        str | None, Option(metavar="HOW", help="0-based, 1-based, letter or text; for lists, classes or multi-hot.")
    ] = None,
    format: Annotated[str | None, Option(help="Such as jsonl, parquet, csv, tsv, text or conll.")] = None,
    encoding: Annotated[str, Option(help="Of the files.")] = "utf-8",
    split_by: Annotated[str, Option(help="A text file's documents: line, paragraph or file.")] = "line",
    separator: Annotated[str | None, Option(help=r"The string between documents; \n is a line end.")] = None,
    header: Annotated[Names, Option(metavar="NAME,...", help="The columns of a file with no header.")] = None,
    quoting: Annotated[bool | None, Option(help="Whether quotes wrap a table's cells, or are text.")] = None,
    chat: Annotated[bool | None, Option(help="Whether bare prompts and completions get the chat template.")] = None,
    chat_template: ChatTemplate = None,
    template_options: TemplateOptions = None,
    system: Annotated[str | None, Option(metavar="TEXT", help="The system prompt of chats that have none.")] = None,
    train_on: Annotated[str, Option(help="assistant, last or all.")] = "assistant",
    history: Annotated[str, Option(help="as-served, or as-rendered for one row a chat.")] = "as-served",
    eos_token: Annotated[str | None, Option(help="The end token, in place of the tokenizer's.")] = None,
    revision: Revision = None,
    subfolder: Subfolder = None,
    special_tokens: Annotated[
        Names, Option(metavar="TOKEN,...", help="Those whose spelling is meant as the token; '' keeps all as text.")
    ] = None,
    max_length: Annotated[int | None, Option(help="The most tokens in a row.")] = None,
    overflow: Annotated[str, Option(help="For a longer row: error, drop, truncate, cut or split.")] = "error",
    stride: Annotated[int | None, Option(help="The tokens that two windows of a question's context share.")] = None,
    step_separator: Annotated[str | None, Option(help=r"The text after each step; by default \n.")] = None,
    on_error: Annotated[str, Option(help="error, or skip to write bad records to a rejects file.")] = "error",
    append: Annotated[bool, Option("--append", help="Add the inputs that the store does not hold yet.")] = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace a store, once the new one is complete.")] = False,
    workers: Annotated[int | None, Option(help="Processes; by default one for each core.")] = None,
    ray: Annotated[str | None, Option(metavar="ADDRESS", help="Run on this Ray cluster.")] = None,
    storage_options: StorageOptions = None,
    fast: Annotated[bool, Option(help="Use the fast paths, which give the same rows.")] = True,
    progress: Progress = True,
) -> None:
    """Tokenize a dataset into a store. After a stop, the same command carries on."""
    options = dict(locals())
    start = time.time()
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # Its idle threads spin on the cores that the workers need.
    options.update(
        fields=parse_pairs("--field", fields, "ROLE=NAME once for each role, as in --field text=body"),
        align=parse_pairs("--align", align, "NAME=HOW once for each field, as in --align depth=input"),
        keep=listed(keep),
        ignore=listed(ignore),
        header=listed(header),
        special_tokens=special_tokens and list(filter(None, listed(special_tokens))),
        classes=listed([classes]) if classes and "," in classes else classes,
        separator=separator and with_line_ends(separator),
        step_separator=step_separator and with_line_ends(step_separator),
        template_options=parse_object("--template-options", template_options),
        storage_options=parse_storage(storage_options),
    )
    store = tokenway.prepare(**options, quiet=True)
    from tokenway.jobs.prepare.summary import summary  # Imports NumPy, which `--help` can do without.

    print(summary(store, out, start))
