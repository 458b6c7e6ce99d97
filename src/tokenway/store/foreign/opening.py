"""Finding out which other tool's data a path holds."""

from __future__ import annotations

import dataclasses
import glob
from pathlib import Path

from tokenway.core.errors import DataError
from tokenway.core.files.folders import names_in
from tokenway.store.columns.mapping import map_file
from tokenway.store.contents import Contents
from tokenway.store.foreign import fairseq, flat, megatron, mindspeed
from tokenway.store.foreign.request import Request
from tokenway.store.native.manifest import MANIFEST, OUR_NAMES

_PARQUET = ".parquet"


def open_foreign(request: Request) -> Contents:
    path = request.path
    if path.is_dir() and not Path(f"{path}.idx").exists():
        return _open_folder(request)
    if (contents := _open_one_set(request)) is not None:
        if request.split is not None:
            cause = f"this is one set, with no split {request.split!r}"
            raise DataError(cause, "Leave out split, or give the folder.", str(path))
        return contents
    root = next(parent for parent in path.parents if parent.is_dir())  # Its own name may look like a pattern.
    pattern = str(path.relative_to(root))
    if shards := _matches(root, pattern, ".bin"):
        return flat.open_shards(request, shards)
    if tables := _matches(root, pattern, _PARQUET, recursive=True):
        return _open_parquet(request, tables)
    if Path(f"{path}.bin").exists():
        remedy = "Copy it again. For llm.c or nanoGPT data, which has no index, give the .bin file's own name."
        raise DataError("this index is missing", remedy, f"{path}.idx")
    cause = "this file is not tokenized data" if path.exists() else "no such folder, file or prefix"
    remedy = "Give a store's folder, Parquet with input_ids, or Megatron, fairseq, MindSpeed, llm.c or nanoGPT data."
    if path.is_file():
        remedy = f"If it holds text, make a store of it with tokenway prepare. {remedy}"
    raise DataError(cause, remedy, str(path))


def _open_one_set(request: Request) -> Contents | None:
    """What a file or a prefix names."""
    path, whole = request.path, dataclasses.replace(request, split=None)
    if path.is_file() and _is_parquet(path):
        return _open_parquet(whole, [path])
    if (contents := _open_prefix(whole, path)) is not None:
        return contents
    if path.suffix == ".idx" or (path.suffix == ".bin" and path.with_suffix(".idx").exists()):
        return _open_pair(whole, path.with_suffix(""), combine=False)
    if path.is_file() and (path.suffix == ".bin" or flat.has_header(path)):
        return flat.open_shards(whole, [path])
    return None


def _matches(root: Path, pattern: str, suffix: str, *, recursive: bool = False) -> list[Path]:
    found = glob.glob(pattern, root_dir=root, recursive=recursive)  # noqa: PTH207  It leaves hidden files out.
    return [root / name for name in found if name.endswith(suffix)]


def _is_parquet(file: Path) -> bool:
    if file.suffix in (_PARQUET, ".bin", ".idx"):
        return file.suffix == _PARQUET
    return map_file(file)[:4].tobytes() == b"PAR1"


def _open_parquet(request: Request, files: list[Path]) -> Contents:
    from tokenway.store.foreign.parquet import ParquetContents  # Imports much of pyarrow.

    return ParquetContents(request, files)


def _open_prefix(request: Request, prefix: Path) -> Contents | None:
    if Path(f"{prefix}.idx").exists() or fairseq.is_raw(prefix):
        return _open_pair(request, prefix, combine=request.combine)
    return mindspeed.open_set(request, prefix)


def _open_pair(request: Request, prefix: Path, *, combine: bool | None) -> Contents:
    column = request.pair(prefix) if Path(f"{prefix}.idx").exists() or not fairseq.is_raw(prefix) else None
    if column is not None and column.dialect == "megatron":
        return megatron.open_pair(request, column)
    return fairseq.open_split(request, prefix, column, combine=combine)


def _open_folder(request: Request) -> Contents:
    folder, names = request.path, names_in(request.path)
    if any(map(OUR_NAMES.fullmatch, names)):  # Our own shards would pass for Megatron's.
        raise _unfinished(folder)
    if "input0" in names:
        return fairseq.open_sentence_task(request)
    splits = sorted({mindspeed.set_of(name) for name in fairseq.splits_in(folder)})
    if splits:
        split = request.choose(splits, lambda name: (folder / f"{name}.idx").exists() or fairseq.is_raw(folder / name))
        if (contents := _open_prefix(request, folder / split)) is not None:
            if request.split is None and contents.format == "megatron" and fairseq.later_shards(folder / split):
                raise DataError("this holds several sets", "Choose one with split (--split).", str(folder))
            contents.split = split
            return contents
    shards = [folder / name for name in names if name.endswith(".bin")]
    if shards and not any(name.startswith("dict.") for name in names):
        return flat.open_shards(request, shards)
    if shards:
        raise DataError("this index is missing", "Copy it again.", str(shards[0].with_suffix(".idx")))
    if nested := _matches(folder, "*/**/*", _PARQUET, recursive=True):
        remedy = "Give a glob of the files that you mean, such as *.parquet or **/*.parquet."
        raise DataError(f"this has Parquet in a subfolder, such as {min(nested)}", remedy, str(folder))
    if tables := [folder / name for name in names if name.endswith(_PARQUET)]:
        return _open_parquet(request, tables)
    raise _unfinished(folder)


def _unfinished(folder: Path) -> DataError:
    remedy = "Give the folder that prepare wrote, or run prepare again; or give another tool's data."
    return DataError(f"this is not a finished store: it has no {MANIFEST}", remedy, str(folder))
