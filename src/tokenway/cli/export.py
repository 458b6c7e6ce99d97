"""tokenway export"""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated, Literal, cast

import tokenway
from tokenway.cli.declaring import Option
from tokenway.cli.options import (
    OpenOptions,
    Progress,
    Split,
    StorageOptions,
    StorePath,
    listed,
    open_store,
    parse_storage,
)
from tokenway.core.errors import DataError
from tokenway.jobs.terminal import plural, visible

if TYPE_CHECKING:
    from tokenway.jobs.export.manifest import FileFormat
    from tokenway.jobs.export.model_inputs import Dtypes
    from tokenway.rows.overflow import Rule

Items = list[str] | None


def export(
    store: StorePath,
    out: Annotated[str, Option(metavar="DIR", help="Gets a folder for each input, the labels and a manifest.")],
    length: Annotated[int | None, Option(help="Every row's width.")] = None,
    batch_size: Annotated[int, Option(help="The rows in each file.")] = 1,
    split: Split = None,
    inputs: Annotated[
        Items, Option("--inputs", "--input", metavar="INPUT[=NAME],...", help="As in input_ids=src_tokens.")
    ] = None,
    dtype: Annotated[
        Items, Option(metavar="[NAME=]DTYPE,...", help="Of all inputs or of one; by default int64.")
    ] = None,
    format: Annotated[str, Option(help="bin, npy or npz.")] = "bin",
    buckets: Annotated[Items, Option(metavar="LENGTH,...", help="Several widths, in place of --length.")] = None,
    overflow: Annotated[str, Option(help="For a longer row: error, drop, truncate, cut or split.")] = "error",
    shuffle: Annotated[bool, Option("--shuffle", help="Take the rows in an order that --seed decides.")] = False,
    seed: int = 0,
    limit: Annotated[int | None, Option(help="Take only this many rows, as for calibration.")] = None,
    pad_id: Annotated[int | None, Option(help="By default the store's, or 0.")] = None,
    padding_side: Annotated[str, Option(help="right or left.")] = "right",
    position_offset: Annotated[int | None, Option(help="The first position; by default the model's.")] = None,
    open_options: OpenOptions = None,
    storage_options: StorageOptions = None,
    progress: Progress = True,
) -> None:
    """Write fixed-shape input files for a runtime such as ais_bench, ONNX Runtime or TensorRT."""
    from tokenway.core.files.locations import printable

    if not all(width.isdecimal() for width in listed(buckets)):
        raise DataError(f"--buckets is {','.join(listed(buckets))!r}", "Give lengths, as in --buckets 32,64,128.")
    dtypes = {name: value for name, _, value in (item.rpartition("=") for item in listed(dtype))}
    storage = parse_storage(storage_options, store, out)
    done = tokenway.export(
        open_store(store, split, open_options, storage_options),
        out,
        length,
        batch_size,
        inputs=listed(inputs) or None,
        dtype=cast("Dtypes", {name or "*": value for name, value in dtypes.items()}),
        format=cast("FileFormat", format),
        buckets=list(map(int, listed(buckets))),
        overflow=cast("Rule", overflow),
        shuffle=shuffle,
        seed=seed,
        limit=limit,
        pad_id=pad_id,
        padding_side=cast(Literal["right", "left"], padding_side),
        position_offset=position_offset,
        storage_options=storage,
        progress=progress,
    )
    lines = [*done.notes]
    if done.dropped_rows or done.cut_rows:
        lost = f"dropped {plural(done.dropped_rows, 'row')} and cut {done.cut_rows:,}"
        lines.append(f"The overflow rule {lost}, which lost {plural(done.lost_tokens, 'token')}.")
    filler = f", filled up with {plural(done.filler_rows, 'row')}" if done.filler_rows else ""
    batches = f"{done.batches:,} batch{'es' * (done.batches != 1)}"
    lines.append(
        f"Wrote {plural(done.rows, 'row')} to {printable(out)} in {batches}{filler}: {', '.join(done.inputs)}."
    )
    print(visible("\n".join(lines)))
