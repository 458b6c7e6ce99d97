"""tokenway verify"""

from __future__ import annotations

from typing import Annotated

import tokenway
from tokenway.cli.declaring import Option
from tokenway.cli.options import (
    OpenOptions,
    Revision,
    Split,
    StorageOptions,
    StorePath,
    Subfolder,
    load_tokenizer,
    open_store,
)
from tokenway.jobs.terminal import plural, visible


def verify(
    store: StorePath,
    tokenizer: Annotated[str | None, Option(metavar="NAME", help="Check the ids against its vocabulary.")] = None,
    revision: Revision = None,
    subfolder: Subfolder = None,
    split: Split = None,
    open_options: OpenOptions = None,
    storage_options: StorageOptions = None,
) -> None:
    """Check every byte of a store, and name a damaged file."""
    from tokenway.core.files.locations import printable

    opened = open_store(store, split, open_options, storage_options)
    tokenway.verify(opened, tokenizer=load_tokenizer(tokenizer, revision, subfolder))
    print(visible(f"{printable(store)} is sound: {plural(len(opened), 'row')}."))
    if opened.format != "tokenway":
        print(
            f"This {opened.format} data has no checksums of ours, so an id that changed into another would not be seen."
        )
