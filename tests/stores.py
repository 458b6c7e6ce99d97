"""Stores written straight from rows, for tests that need no tokenizer."""

import numpy as np

import tokenway as tw
from tokenway.core.ragged import Ragged
from tokenway.core.schema import KINDS, Field, Schema
from tokenway.store.manifest import Manifest, Stretch
from tokenway.store.writer import ShardWriter, staging


def schema_of(kind, *extra_names, **facts):
    """`extra_names` are `token_type_ids`, or scalar float columns that are carried along."""
    fields = {
        name: Field("uint16" if name.endswith("input_ids") else "int32", form) for name, form in KINDS[kind].items()
    }
    fields |= {"labels": Field("float32", "scalar")} if kind == "regression" else {}
    fields |= {
        name: Field("uint8") if name == "token_type_ids" else Field("float64", "scalar", True) for name in extra_names
    }
    fields |= {"token_type_ids": Field("uint8")} if kind == "prefix_lm" else {}
    return Schema(kind, fields, **{"pad_id": 0, "vocab_size": 65_000} | facts)


def fields_of(rows, schema):
    return {name: Ragged.from_rows([np.ravel(row[name]) for row in rows], f.dtype) for name, f in schema.fields.items()}


def write_store(folder, rows, schema, rows_per_shard=7):
    with staging(folder, overwrite=True) as stage:
        shards, trained = [], 0
        for start in range(0, len(rows), rows_per_shard):
            writer, part = ShardWriter(stage.folder, len(shards), schema), rows[start : start + rows_per_shard]
            writer.append(fields_of(part, schema), 1 + np.arange(len(part)))
            shards.append(writer.close())
            shards[-1].stretches.append(Stretch(0, len(part), start))
            trained += writer.trained_tokens
        name, files = stage.write_tokenizer({"tokenizer.json": b"{}"})
        tokens = sum(shard.tokens for shard in shards)
        counts = {
            "records": len(rows),
            "rejected": 0,
            "blank_lines": 0,
            "rows": len(rows),
            "tokens": tokens,
            "trained_tokens": trained,
        }
        sources = [{"name": "inputs", "format": "records", "size": 0}]
        stage.publish(Manifest(schema, counts, {}, {"name": "none", "folder": name}, files, sources, shards))
    return tw.Store.open(folder)
