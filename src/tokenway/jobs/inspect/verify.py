"""Checking every byte of a store."""

from __future__ import annotations

import dataclasses
import os
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING

import numpy as np
import xxhash

from tokenway.core.errors import DataError, strict_options
from tokenway.core.files.checksums import file_facts
from tokenway.jobs.workers import available_cores
from tokenway.rows.fields import IGNORE, Field
from tokenway.rows.schema import Schema
from tokenway.store.columns.column import Column
from tokenway.store.damage import CHANGED, damaged
from tokenway.store.native.contents import open_column
from tokenway.store.native.manifest import ROW_FACTS, Shard
from tokenway.store.shapes import first_misfit
from tokenway.store.store import Store

if TYPE_CHECKING:
    from tokenway.text.tokenizer.tokenizer import TokenizerSource

_BYTES_AT_ONCE = 1 << 19  # Stays in the cache from the checksum to the range.


@strict_options
def verify(
    store: Store | str | os.PathLike[str], *, split: str | None = None, tokenizer: TokenizerSource | None = None
) -> None:
    """Check a store for damage, by reading all of it.

    It checks checksums, offsets, the columns' lengths and the ids' range. A `DataError` names the first damaged file.

    Other tools' formats have no checksums, and only fairseq's know their vocabulary; `tokenizer` supplies one.
    """
    store = store.reopened() if isinstance(store, Store) else Store.open(store, split)
    schema = store.schema
    if tokenizer is not None:
        from tokenway.text.tokenizer.tokenizer import Tokenizer

        schema = dataclasses.replace(schema, vocab_size=Tokenizer.load(tokenizer).vocab_size)
    if store.format != "tokenway":  # Opening has checked the offsets and the lengths.
        for name, reader in store.readers.items():
            for column in reader.columns():
                _verify_values(column, None, schema.fields[name], schema.vocab_size)
        return
    try:
        _verify_files(store, schema)
    except FileNotFoundError as error:  # Opening a URL does not look for each file.
        raise damaged(error.filename, "this file is missing") from None


def _verify_files(store: Store, schema: Schema) -> None:
    manifest = store.manifest
    for name, facts in manifest.side_files().items():
        if file_facts(store.path / name) != facts:
            raise damaged(store.path / name, CHANGED)
    with ThreadPoolExecutor(available_cores()) as pool:
        try:
            list(pool.map(lambda shard: _verify_shard(store, shard, schema), manifest.shards))
        except (DataError, KeyboardInterrupt):
            pool.shutdown(cancel_futures=True)
            raise


def _verify_shard(store: Store, shard: Shard, schema: Schema) -> None:
    columns = {}
    for name, field in (schema.fields | {ROW_FACTS: Field("int32")}).items():
        index = store.path / f"{shard.prefix}.{name}.idx"
        if file_facts(index) != shard.files[f"{name}.idx"]:
            raise damaged(index, CHANGED)
        column = columns[name] = open_column(store.path, shard, name, field.dtype)
        column.check()
        _verify_values(column, shard.files[f"{name}.bin"].checksum, field, schema.vocab_size)
    lengths = {name: column.lengths.astype(np.int64) for name, column in columns.items()}
    if misfit := first_misfit(schema, lengths, lambda name: columns[name].read(0, shard.rows)):
        name, row = misfit
        raise damaged(columns[name].index_file, f"row {row} has the wrong length")


def _verify_values(column: Column, expected: str | None, field: Field, vocab_size: int | None) -> None:
    # Megatron's pairs also hold labels, and nothing in one says which it is.
    may_be_ignored = field.pad == IGNORE or vocab_size is None
    checksum, is_outside = xxhash.xxh3_64(), False
    for start in range(0, len(column.data), _BYTES_AT_ONCE):
        part = column.data[start : start + _BYTES_AT_ONCE]
        if expected:
            checksum.update(part.data)
        if field.holds == "ids":
            ids = part.view(column.dtype)
            if column.shift:
                ids = ids.astype(np.int64) - column.shift
            has_negative = ids.min() < 0 and not (may_be_ignored and ((ids >= 0) | (ids == IGNORE)).all())
            is_outside |= bool(has_negative or ids.max() >= (vocab_size or 2**63))
    if expected and checksum.hexdigest() != expected:
        raise damaged(column.data_file, CHANGED)
    if is_outside:
        size = f" of {vocab_size}" if vocab_size else ""
        raise damaged(column.data_file, f"it holds an id outside the vocabulary{size}")
