"""tokenway convert"""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated, cast

import tokenway
from tokenway.cli.declaring import Argument, Option
from tokenway.cli.options import (
    OpenOptions,
    Overwrite,
    Progress,
    Revision,
    Split,
    StorageOptions,
    Subfolder,
    listed,
    load_tokenizer,
    open_store,
    parse_storage,
)
from tokenway.jobs.terminal import plural, visible

if TYPE_CHECKING:
    from tokenway.jobs.convert.convert import Format, IdsDtype


def convert(
    stores: Annotated[list[str], Argument(metavar="STORE...", help="Of any format; several are merged in order.")],
    out: Annotated[str, Option(metavar="PATH", help="The prefix, file or folder to write.")],
    to: Annotated[str, Option(metavar="FORMAT", help="megatron, fairseq, mindspeed, llmc, parquet or tokenway.")],
    split: Split = None,
    drop: Annotated[list[str] | None, Option(metavar="COLUMN,...", help="Consent to lose these columns.")] = None,
    dtype: Annotated[str | None, Option(help="Of the ids; by default what the format's own tool chooses.")] = None,
    out_split: Annotated[str | None, Option(metavar="NAME", help="Names a fairseq or llm.c folder's files.")] = None,
    shard_tokens: Annotated[int | None, Option(help="For llmc: write a folder of shards of this size.")] = None,
    tokenizer: Annotated[str | None, Option(metavar="NAME", help="The one that made the ids.")] = None,
    revision: Revision = None,
    subfolder: Subfolder = None,
    any_template: Annotated[bool, Option("--any-template", help="Merge rows of different chat templates.")] = False,
    overwrite: Overwrite = False,
    open_options: OpenOptions = None,
    storage_options: StorageOptions = None,
    progress: Progress = True,
) -> None:
    """Write stores in another tool's format. No id changes, and no column is lost without --drop."""
    storage = parse_storage(storage_options, *stores, out)
    done = tokenway.convert(
        (open_store(store, split, open_options, storage_options) for store in stores),
        out,
        cast("Format", to),
        drop=listed(drop),
        dtype=cast("IdsDtype | None", dtype),
        out_split=out_split,
        shard_tokens=shard_tokens,
        tokenizer=load_tokenizer(tokenizer, revision, subfolder),
        any_template=any_template,
        overwrite=overwrite,
        storage_options=storage,
        progress=progress,
    )
    without = f", without {' and '.join(done.dropped)}" if done.dropped else ""
    wrote = f"Wrote {plural(done.rows, 'row')} of {plural(done.tokens, 'token')} to {done.path} as {to}{without}."
    print(visible("\n".join([*done.notes, wrote])))
