"""Which arrays a model takes, under which names and in which dtypes."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Literal, get_args

import numpy as np

from tokenway.batching.collate.tokens import plan_outputs
from tokenway.core.errors import DataError, brief, check_choice
from tokenway.core.ragged import Array
from tokenway.jobs.export.manifest import INPUT_NAME, MAX_INPUTS, Input, labels_dtype, target_of
from tokenway.rows.batch import Batch, positions_of
from tokenway.rows.fields import Field
from tokenway.rows.schema import Schema

_Integer = Literal["int64", "int32", "int16", "int8", "uint64", "uint32", "uint16", "uint8"]
_DtypeName = Literal[_Integer, "bool", "float64", "float32", "float16"]
_Dtype = _DtypeName | type[np.generic] | np.dtype[np.generic]
Dtypes = _Dtype | Mapping[str, _Dtype]  # Of every input, or of each by its name.

_FOR_EACH_TOKEN, _FOR_EACH_ROW = Field("int64"), Field("int64", "one")

# fairseq's and Google BERT's names for the same arrays.
_OTHER_NAMES = {
    "src_tokens": "input_ids",
    "src_lengths": "lengths",
    "input_mask": "attention_mask",
    "segment_ids": "token_type_ids",
}


def own_sources(schema: Schema) -> dict[str, Field]:
    """The rows' fields that can be inputs, besides their ids and labels, by their names in a batch."""
    sequences, sources = schema.sequences, {}
    ids_and_labels = {name for sequence in sequences for name in (sequence.ids, sequence.labels)}
    stacks = [sequences] if schema.rules.is_stacked else [[sequence] for sequence in sequences]
    for stack in stacks:
        for name, output in plan_outputs(schema, stack, 0, {}).items():
            if ids_and_labels.isdisjoint(filter(None, output.sources)):
                sources[name] = output.field
    target = schema.rules.target
    if target and target != "labels" and schema.fields[target].is_scalar:
        sources[target] = schema.fields[target]
    return sources


def all_sources(schema: Schema) -> dict[str, Field]:
    """Every array that can be asked for. A model may insist on some that the rows have no need of."""
    sources = dict.fromkeys(("input_ids", "attention_mask", "token_type_ids", "position_ids"), _FOR_EACH_TOKEN)
    sources["lengths"] = _FOR_EACH_ROW
    target = target_of(schema.rules)
    if places := schema.rules.places:
        sources |= {name: schema.fields[name] for name in places}
    elif labels_dtype(schema.rules) and not (target and target.holds == "spans"):
        sources["labels"] = schema.rules.fields.get("labels", _FOR_EACH_TOKEN)
    return sources | own_sources(schema)


def choose_inputs(inputs: Iterable[str] | Mapping[str, str] | None, dtype: Dtypes, schema: Schema) -> dict[str, Input]:
    if inputs is None:
        own = [name for name, field in own_sources(schema).items() if not field.is_extra]
        inputs = ["input_ids", "attention_mask", *own]
    fields = all_sources(schema)
    sources = _sources_by_name(inputs, fields, schema.kind)
    dtypes = _dtypes_by_name(dtype, sources)
    chosen = {}
    for name, source in sources.items():
        default = "float32" if fields[source].dtype.startswith("float") else dtypes.get("*", "int64")
        chosen[name] = Input(source, dtypes.get(name, default))
    return chosen


def shape_of(field: Field, lines: tuple[int, ...], length: int, classes: int | None) -> tuple[int, ...]:
    """`lines` are a batch's, or its rows and their choices."""
    if field.is_per_token:
        return (*lines, length, *field.shape)
    if field.holds == "flags":
        return (lines[0], classes or 0)
    return lines if field is _FOR_EACH_ROW else lines[:1]


def array_of(batch: Batch, source: str, field: Field, position_offset: int) -> Array:
    mask = batch["attention_mask"]
    if source == "lengths" and field is _FOR_EACH_ROW:
        return batch.sequence_lengths
    if source == "position_ids" and field is _FOR_EACH_TOKEN:
        return positions_of(mask) + position_offset * mask
    if source == "token_type_ids" and field is _FOR_EACH_TOKEN and source not in batch:
        return np.zeros_like(mask)
    if field.is_scalar and source != "labels":
        return np.maximum(batch[source], 0)  # Filler has none.
    return batch[source]


def _sources_by_name(
    inputs: Iterable[str] | Mapping[str, str], known: Mapping[str, Field], kind: str
) -> dict[str, str]:
    if isinstance(inputs, str):
        inputs = inputs.split(",")
    elif isinstance(inputs, Mapping):
        inputs = [f"{source}={name}" for source, name in inputs.items()]
    sources: dict[str, str] = {}
    for item in inputs:
        given, _, name = str(item).partition("=")
        name = name or given
        source = given if given in known else _OTHER_NAMES.get(given, given)
        check_choice(f"an input of {kind} rows", source, known)
        if not INPUT_NAME.fullmatch(name) or name in sources:
            remedy = "Give each its own name, of letters, digits and _."
            raise DataError(f"an input can't be named {brief(name)}", remedy)
        sources[name] = source
    if not 0 < len(sources) <= MAX_INPUTS:
        raise DataError(f"there are {len(sources)} inputs", f"Give from 1 to {MAX_INPUTS}, such as input_ids.")
    return sources


def _dtypes_by_name(dtype: Dtypes, names: Iterable[str]) -> dict[str, str]:
    given = dtype if isinstance(dtype, Mapping) else {"*": dtype}
    dtypes = {}
    for name, value in given.items():
        check_choice("the input that a dtype is for", name, (*names, "*"))
        dtypes[name] = value if isinstance(value, str) else np.dtype(value).name
        check_choice("dtype", dtypes[name], get_args(_DtypeName))
    return dtypes
