"""Stores written straight from rows, for tests that need no tokenizer."""

from collections import Counter

import numpy as np

import tokenway as tw
from tokenway.core.ragged import Ragged
from tokenway.rows.fields import TOKEN_TYPES, Field
from tokenway.rows.kinds import KINDS
from tokenway.rows.schema import Schema
from tokenway.store.native.manifest import COUNTS, Manifest, Stretch
from tokenway.store.native.staging import staging
from tokenway.store.native.writer import ShardWriter


def schema_of(kind, *extra_names, **facts):
    """`extra_names` are `token_type_ids`, or scalar float columns that are carried along."""
    fields = {
        name: f._replace(dtype="uint16") if name.endswith("input_ids") else f for name, f in KINDS[kind].fields.items()
    }
    fields |= {
        name: TOKEN_TYPES if name == "token_type_ids" else Field("float64", "one", is_extra=True)
        for name in extra_names
    }
    return Schema(kind, fields, **{"pad_id": 0, "vocab_size": 65_000} | facts)


def fields_of(rows, schema):
    return {name: Ragged.from_rows([np.ravel(row[name]) for row in rows], f.dtype) for name, f in schema.fields.items()}


def write_store(folder, rows, schema, rows_per_shard=7):
    starts = range(0, len(rows), rows_per_shard)
    return write_shards(folder, (fields_of(rows[start : start + rows_per_shard], schema) for start in starts), schema)


def write_shards(folder, shards, schema):
    """Each shard is a ragged array for each field."""
    with staging(folder, overwrite=True) as stage:
        written, counts = [], Counter(dict.fromkeys(COUNTS, 0))
        for fields in shards:
            writer, rows = ShardWriter(stage.shard_folder, len(written), schema), len(next(iter(fields.values())))
            writer.append(fields, 1 + np.arange(rows))
            written.append(writer.close())
            written[-1].stretches.append(Stretch(0, rows, counts["rows"]))
            counts.update(records=rows, rows=rows, tokens=writer.tokens, trained_tokens=writer.trained_tokens)
        name, files = stage.write_tokenizer({"tokenizer.json": b"{}"})
        sources = [{"name": "inputs", "format": "records", "size": 0}]
        tokenizer = {"tokenizer": {"name": "none", "folder": name}, "tokenizer_files": files}
        stage.publish(
            Manifest(schema=schema, counts=dict(counts), options={}, sources=sources, shards=written, **tokenizer)
        )
    return tw.Store.open(folder)
