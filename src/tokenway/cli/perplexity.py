"""tokenway perplexity"""

from __future__ import annotations

import json
from typing import Annotated

import tokenway
from tokenway.cli.declaring import Argument, Option
from tokenway.cli.options import (
    Device,
    MaxBatchTokens,
    OpenOptions,
    Progress,
    Split,
    StorageOptions,
    StorePath,
    open_store,
)


def perplexity(
    model: Annotated[str, Argument(metavar="MODEL", help="A Hugging Face model name, or a model's folder.")],
    store: StorePath,
    length: Annotated[int | None, Option(help="Tokens in a window; by default the model's limit, up to 4,096.")] = None,
    stride: Annotated[int | None, Option(help="New tokens that each later window scores; by default half.")] = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON.")] = False,
    tokenizer: Annotated[str | None, Option(metavar="NAME", help="The model's, if its folder lacks one.")] = None,
    max_batch_tokens: MaxBatchTokens = None,
    device: Device = None,
    split: Split = None,
    open_options: OpenOptions = None,
    storage_options: StorageOptions = None,
    progress: Progress = True,
) -> None:
    """A model's loss, perplexity and bits per byte on a store's trained tokens."""
    report = tokenway.perplexity(
        model,
        open_store(store, split, open_options, storage_options),
        length,
        stride,
        tokenizer=tokenizer,
        max_batch_tokens=max_batch_tokens,
        device=device,
        progress=progress,
    )
    if as_json:
        print(json.dumps(report, indent=2))
        return
    for name, value in report.items():
        shown = "undefined" if value is None else f"{value:.4f}" if isinstance(value, float) else f"{value:,}"
        print(f"{name.replace('_', ' '):<16}{shown}")
