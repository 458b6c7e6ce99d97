"""Checking every byte of a store."""

from __future__ import annotations

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import xxhash

from tokenway.core.batch import IGNORE
from tokenway.core.errors import DataError
from tokenway.core.ragged import Array
from tokenway.core.schema import Schema
from tokenway.jobs.workers import available_cores
from tokenway.store.indexed import Column, damaged, file_facts
from tokenway.store.manifest import ROW_FACTS, Shard
from tokenway.store.store import Store

_BYTES_AT_ONCE = 1 << 19  # Stays in the cache from the checksum to the range.
_CHANGED = "this file's checksum is not the one that it was written with"


def verify(store: Store | str | os.PathLike[str]) -> None:
    """Check checksums, offsets, the columns' lengths and the ids' range. A `DataError` names the first damaged file."""
    store = Store.open(store.path if isinstance(store, Store) else store)
    manifest = store.manifest
    others = {f"{manifest.tokenizer['folder']}/{name}": facts for name, facts in manifest.tokenizer_files.items()}
    for name, facts in (others | manifest.reports).items():
        if file_facts(store.path / name) != facts:
            raise damaged(store.path / name, _CHANGED)
    with ThreadPoolExecutor(available_cores()) as pool:
        try:
            list(pool.map(lambda shard: _verify_shard(store, shard), manifest.shards))
        except (DataError, KeyboardInterrupt):
            pool.shutdown(cancel_futures=True)
            raise


def _verify_shard(store: Store, shard: Shard) -> None:
    schema, lengths = store.schema, {}
    for name, dtype in ({name: field.dtype for name, field in schema.fields.items()} | {ROW_FACTS: "int32"}).items():
        prefix = store.path / f"{shard.prefix}.{name}"
        if file_facts(prefix.with_name(f"{prefix.name}.idx")) != shard.files[f"{name}.idx"]:
            raise damaged(f"{prefix}.idx", _CHANGED)
        column = Column(prefix, dtype, 1 if name == ROW_FACTS else shard.rows)
        sizes, lengths[name] = column.lengths.astype(np.int64) * column.dtype.itemsize, column.lengths
        if sizes.min() < 0 or sizes.sum() != len(column.data) or (column.starts != np.cumsum(sizes) - sizes).any():
            raise damaged(f"{prefix}.idx", "the rows' offsets and lengths don't cover the data")
        _verify_values(column, shard.files[f"{name}.bin"].checksum, name, schema)
    for name, expected in _expected_lengths(schema, lengths, shard.rows):
        if (wrong := np.flatnonzero(lengths[name] != expected)).size:
            raise damaged(store.path / f"{shard.prefix}.{name}.idx", f"row {wrong[0]} has the wrong length")


def _verify_values(column: Column, expected: str, name: str, schema: Schema) -> None:
    are_labels = name.endswith("labels") and schema.kind in ("chat", "kto", "preference", "seq2seq")
    holds_ids = (
        not schema.fields[name].is_extra and (are_labels or name.endswith("input_ids")) if name != ROW_FACTS else False
    )
    checksum, is_outside = xxhash.xxh3_64(), False
    for start in range(0, len(column.data), _BYTES_AT_ONCE):
        checksum.update((part := column.data[start : start + _BYTES_AT_ONCE]).data)
        if holds_ids:
            values = part.view(column.dtype)
            has_negative = values.min() < 0 and not (are_labels and ((values >= 0) | (values == IGNORE)).all())
            is_outside |= bool(has_negative or values.max() >= (schema.vocab_size or 2**31))
    if checksum.hexdigest() != expected:
        raise damaged(f"{column.prefix}.bin", _CHANGED)
    if is_outside:
        raise damaged(f"{column.prefix}.bin", f"it holds an id outside the vocabulary of {schema.vocab_size}")


def _expected_lengths(schema: Schema, lengths: dict[str, Array], rows: int) -> list[tuple[str, Array | int]]:
    expected: list[tuple[str, Array | int]] = [(ROW_FACTS, 2 * rows)]
    expected += [(name, lengths[names[0]]) for names in schema.sequences for name in names[1:]]
    expected += [(name, 1) for name, field in schema.fields.items() if field.form == "scalar"]
    return expected + [
        (name, lengths[name] // 3 * 3) for name, field in schema.fields.items() if field.form == "triples"
    ]
