"""Shards that are one stream of tokens: llm.c's, after a header, and nanoGPT's, which are bare."""

from __future__ import annotations

import dataclasses
import struct
from pathlib import Path

import numpy as np

from tokenway.core.errors import DataError
from tokenway.core.ragged import Array, Ragged
from tokenway.store.columns.column import Column
from tokenway.store.columns.mapping import map_file
from tokenway.store.columns.readers import Sharded
from tokenway.store.damage import damaged
from tokenway.store.foreign.contents import ForeignContents, schema_of
from tokenway.store.foreign.request import Request
from tokenway.store.foreign.sets import one_set

HEADER = struct.Struct("<3i1012x")  # Magic, version and the number of tokens.
LLMC_FORMS = {"uint16": (20240520, 1), "uint32": (20240801, 7)}
MAX_TOKENS = 2**31 - 1  # In a file of llm.c's.

_EVALUATION_MAGIC = 20240522
_MAGICS = (*(magic for magic, _ in LLMC_FORMS.values()), _EVALUATION_MAGIC)
_LONGEST_ROW = 1 << 30
_TOKENS_AT_ONCE = 1 << 18


def has_header(file: Path) -> bool:
    return int.from_bytes(map_file(file)[:4].tobytes(), "little") in _MAGICS


def open_shards(request: Request, files: list[Path]) -> ForeignContents:
    split, files = one_set(request, files)
    shards = [_tokens(request, file) for file in files]
    format, first = shards[0]
    for file, (other_format, tokens) in zip(files, shards, strict=True):
        if (other_format, tokens.dtype) != (format, first.dtype):
            cause = f"this is {tokens.dtype} {other_format} data, and {files[0].name} is {first.dtype} {format} data"
            raise DataError(cause, "Give shards that one tokenizer made.", str(file))
    columns = [
        Column.of(Ragged(tokens, _row_edges(tokens, request.separator, ends_row=format == "nanogpt")), file)
        for file, (_, tokens) in zip(files, shards, strict=True)
    ]
    readers = {"input_ids": Sharded.of(columns)}
    schema = dataclasses.replace(schema_of("text", readers), eos_id=request.separator)
    return ForeignContents(request.path, format, schema, readers, split=split)


def _tokens(request: Request, file: Path) -> tuple[str, Array]:
    data = request.map(file)
    magic, version, count = HEADER.unpack(data[: HEADER.size].tobytes().ljust(HEADER.size, b"\0"))
    if magic not in _MAGICS:
        return "nanogpt", _bare_tokens(data, request.dtype, file)
    if magic == _EVALUATION_MAGIC:
        raise DataError("this holds llm.c's multiple-choice questions", "Give a shard of tokens.", str(file))
    dtype = next((np.dtype(name) for name, form in LLMC_FORMS.items() if form == (magic, version)), None)
    if dtype is None:
        raise damaged(file, f"llm.c has no version {version} of this format")
    if count < 0 or len(data) != HEADER.size + count * dtype.itemsize:
        raise damaged(file, f"this file has {len(data):,} bytes, and its header promises {count:,} {dtype} tokens")
    if request.dtype not in (None, dtype.name):
        raise DataError(f"dtype is {request.dtype}, but the header says {dtype}", "Leave out dtype.", str(file))
    return "llmc", data[HEADER.size :].view(dtype)


def _bare_tokens(data: Array, given: str | None, file: Path) -> Array:
    """Any file would pass for bare tokens, so unless the caller vouches for it, signs of another format refuse it."""
    dtype = np.dtype(given or "uint16")
    if file.with_suffix(".idx").exists():
        raise DataError("this file has an index, so it is no bare shard", "Open each pair by its prefix.", str(file))
    if not len(data) or len(data) % dtype.itemsize:
        raise damaged(file, f"its {len(data):,} bytes are not one or more {dtype} tokens")
    tokens = data.view(dtype)
    if given is None:
        signs = {
            "Megatron data without its .idx": file.stem.endswith(("_document", "_sentence")),
            "fairseq data without its .idx": file.with_name("dict.txt").exists(),
            "an llm.c shard with a damaged header": len(data) >= HEADER.size and not data[12 : HEADER.size].any(),
            "32-bit ids": len(tokens) >= 16 and np.isin(tokens[1:4096:2], (0, 1, 2, 3, 0xFFFF)).all(),
        }
        if seen := [sign for sign, is_seen in signs.items() if is_seen]:
            remedy = "If it is a bare array of tokens, say so by opening it with its dtype."
            raise DataError(f"this looks like {seen[0]}", remedy, str(file))
    return tokens


def _row_edges(tokens: Array, separator: int | None, *, ends_row: bool) -> Array:
    if separator is None:
        return np.append(np.arange(0, len(tokens), _LONGEST_ROW), len(tokens))
    found = [
        np.flatnonzero(tokens[start : start + _TOKENS_AT_ONCE] == separator) + (start + ends_row)
        for start in range(0, len(tokens), _TOKENS_AT_ONCE)
    ]
    edges = np.concatenate([[0], *found, [len(tokens)]])
    return edges[np.append(True, edges[1:] != edges[:-1])]
