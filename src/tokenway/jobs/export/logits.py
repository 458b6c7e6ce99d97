"""Finding and reading what a runtime wrote for each batch."""

from __future__ import annotations

import io
import math
import os
import re
import tokenize
from pathlib import Path

import numpy as np

from tokenway.core.errors import DataError
from tokenway.core.ragged import Array
from tokenway.jobs.export.manifest import ExportManifest
from tokenway.store.columns.mapping import map_file

_NPY_HEADER_BYTES = 1 << 14


def may_be_output(name: str) -> bool:
    return bool(re.search(r"_[0-9]+_(output_)?[0-9]+\.(bin|npy)$", name))


def find_outputs(folder: Path, manifest: ExportManifest, output: int) -> list[Path]:
    """Each batch's file, in `folder` or below it, since ais_bench and msame make a folder for each run."""
    if not folder.is_dir():
        raise DataError("no such folder", "Give the folder that the runtime wrote its outputs to.", str(folder))
    stems = list(dict.fromkeys([*manifest.stems, *manifest.inputs]))
    pattern = re.compile(rf"(?:{'|'.join(map(re.escape, stems))})_([0-9]+)_(?:output_)?{output}\.(?:bin|npy)")
    count = manifest.buckets[-1].batches.stop
    found: dict[int, Path] = {}
    for parent, _, names in os.walk(folder):
        for match in filter(None, map(pattern.fullmatch, sorted(names))):
            batch, path = int(match[1]), Path(parent, match[0])
            if batch in found or batch >= count:
                cause = (
                    f"{found[batch]} is for the same batch" if batch in found else f"the export has {count:,} batches"
                )
                raise DataError(f"this output is one too many: {cause}", "Give one run's outputs alone.", str(path))
            found[batch] = path
    if missing := [batch for batch in range(count) if batch not in found]:
        name = f"{stems[0]}_{missing[0]}_{output}.bin"
        cause = f"the output of batch {missing[0]} is missing ({len(missing):,} of {count:,} are)"
        raise DataError(cause, f"Run the model on every batch, and name its output {name} or .npy.", str(folder))
    return [found[batch] for batch in range(count)]


def read_logits(path: Path, shape: tuple[int, ...], width: int | None, dtype: str) -> Array:
    """`[*shape, width]`. Without `width`, the file's size gives it."""
    data, own_shape, order = map_file(path), None, "C"
    if path.suffix == ".npy":
        data, own_shape, order, dtype = _npy_parts(data, path)
    places = math.prod(shape) * np.dtype(dtype).itemsize
    wanted = (*shape, width or max(len(data) // places, 1))
    is_shaped = own_shape is None or _squeezed(own_shape) in (_squeezed(wanted), _squeezed((math.prod(wanted),)))
    if len(data) != places * wanted[-1] or not is_shaped:
        has = f"{len(data):,} bytes" + (f" of shape {list(own_shape)}" if own_shape else "")
        cause = f"this output has {has}, and {dtype} logits of shape {list(wanted)} take {places * wanted[-1]:,}"
        remedy = "Run the model at the export's shapes; if it has other outputs, give dtype, output or num_classes."
        raise DataError(cause, remedy, str(path))
    values = data.view(dtype)
    return (values.reshape(own_shape, order="F") if order == "F" else values).reshape(wanted)


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]


def _npy_parts(data: Array, path: Path) -> tuple[Array, tuple[int, ...], str, str]:
    """Not `np.load`, which allocates whatever a header claims."""
    file, npy = io.BytesIO(data[:_NPY_HEADER_BYTES].tobytes()), np.lib.format
    try:
        read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
        shape, is_fortran, dtype = read_header(file)
    except (ValueError, TypeError, SyntaxError, RecursionError, tokenize.TokenError):
        raise DataError("this is not a .npy file", "Run the model on this batch again.", str(path)) from None
    if dtype.kind != "f":
        raise DataError(f"this output holds {dtype}", "Give the logits, as floats.", str(path))
    return data[file.tell() :], shape, "F" if is_fortran else "C", dtype.name if dtype.isnative else dtype.str
