"""Writing stores in another tool's format."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple, cast

import numpy as np

from tokenway.core.errors import DataError, check_choice, check_int, strict_options
from tokenway.core.files.locations import Location, Locator, PathOrUrl
from tokenway.core.files.mirror import mirrored
from tokenway.core.files.publish import recover
from tokenway.core.files.urls import StorageOptions, Url
from tokenway.jobs.convert.fairseq import Fairseq
from tokenway.jobs.convert.llmc import Llmc
from tokenway.jobs.convert.megatron import Megatron, MindSpeed
from tokenway.jobs.convert.merged import Merged, without_echoes
from tokenway.jobs.convert.native import Native
from tokenway.jobs.convert.parquet import Parquet
from tokenway.jobs.convert.target import Settings, Target
from tokenway.jobs.progress import progress_bar
from tokenway.jobs.stores import as_store
from tokenway.store.foreign.request import check_split

if TYPE_CHECKING:
    from tokenway.jobs.stores import StoreLike
    from tokenway.text.tokenizer.tokenizer import TokenizerSource

Format = Literal["megatron", "fairseq", "mindspeed", "llmc", "parquet", "tokenway"]
IdsDtype = Literal["uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "int64", "float32", "float64"]

_TARGETS: dict[str, type[Target]] = {one.format: one for one in (Megatron, Fairseq, MindSpeed, Llmc, Parquet, Native)}


class Converted(NamedTuple):
    """What `convert` wrote: the output's `path`, its `rows` and `tokens`, the columns `dropped`, and any `notes`."""

    path: Location
    rows: int
    tokens: int
    dropped: list[str]
    notes: list[str]


@strict_options
def convert(
    inputs: StoreLike | Iterable[StoreLike],
    out: PathOrUrl,
    to: Format,
    *,
    split: str | None = None,
    drop: Collection[str] = (),
    dtype: IdsDtype | type[np.generic] | np.dtype[np.generic] | None = None,
    out_split: str | None = None,
    shard_tokens: int | None = None,
    tokenizer: TokenizerSource | None = None,
    any_template: bool = False,
    overwrite: bool = False,
    storage_options: StorageOptions | None = None,
    progress: bool = True,
) -> Converted:
    """Write the rows of stores or views, in order, as `megatron`, `fairseq`, `mindspeed`, `llmc`, `parquet` or
    `tokenway`. No value changes: one that doesn't fit is an error. The output appears only when it is complete.

    Args:
        split: which of each input's sets to read.
        drop: the columns to leave out. One that the format has no place for must be named here.
        dtype: of the ids; by default what the format's own tool would choose.
        out_split: names the files in a fairseq or llm.c folder; by default the input's split, or `train`.
        shard_tokens: for `llmc`, write a folder of shards with this many tokens each.
        tokenizer: the one that made the ids, for inputs that don't record it.
        any_template: merge inputs that different chat templates rendered.
        storage_options: as in `prepare`, where an input or `out` is a URL.
    """
    check_choice("to", to, _TARGETS)
    check_split(out_split)
    if shard_tokens is not None and to != "llmc":
        raise DataError("shard_tokens is for llmc only", "Leave it out.")
    locator = Locator(storage_options)
    place = locator("out", out)
    if isinstance(place, Path):
        place = Path(os.path.normpath(place.absolute()))
        for folder in (place, place.parent):  # First, since an input may be the output that a killed job was replacing.
            recover(folder)
    is_one = isinstance(inputs, str | os.PathLike | Url) or hasattr(inputs, "schema")
    given = cast("Iterable[StoreLike]", [inputs] if is_one else inputs)
    stores = without_echoes([as_store(one, split, locator) for one in given])
    dropped = [drop] if isinstance(drop, str) else list(drop)
    rows = Merged(stores, dropped, needs_documents=to == "megatron")
    if len(stores) > 1 and not any_template:
        rows.check_one_template()
    if tokenizer is not None:
        from tokenway.text.tokenizer.tokenizer import Tokenizer

        rows.adopt(Tokenizer.load(locator.if_url("the tokenizer", tokenizer)))
    with mirrored(place, _is_dictionary, has_siblings=to != "tokenway") as mirror:
        settings = Settings(
            out=mirror.path,
            mirror=mirror,
            split=out_split or rows.bases[0].split or "train",
            dtype=dtype if dtype is None or isinstance(dtype, str) else np.dtype(dtype).name,
            shard_tokens=None if shard_tokens is None else check_int("shard_tokens", shard_tokens, 1, 2**31 - 1),
            overwrite=overwrite,
        )
        target = _TARGETS[to](rows, settings)
        if lost := [name for name in rows.fields if name not in target.kept]:
            remedy = f"To leave {'it' if len(lost) == 1 else 'them'} out, give --drop {','.join(lost)} (drop={lost})."
            raise DataError(f"converting to {to} would lose {' and '.join(lost)}", remedy, str(stores[0].path))
        with progress_bar(rows.tokens, enabled=progress) as rows.advance:
            target.publish()
    if lost_tokens := sum(store.losses.tokens for store in stores):
        target.notes.append(f"The views leave out {lost_tokens:,} of their stores' tokens.")
    return Converted(mirror.real(target.out), len(rows), rows.tokens, dropped, list(map(mirror.shown, target.notes)))


def _is_dictionary(name: str) -> bool:
    """Of an earlier output, only fairseq's dictionaries are read."""
    return name.startswith("dict.")
