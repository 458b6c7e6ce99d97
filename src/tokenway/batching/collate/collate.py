"""Python dicts to a batch."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Literal, Unpack, overload

import numpy as np
import xxhash

from tokenway.batching.collate.collator import Collator
from tokenway.batching.collate.models.known import KnownModel, known_model
from tokenway.batching.collate.options import SETTINGS, CollateOptions, LayoutName
from tokenway.core.errors import DataError, check_int, check_options
from tokenway.core.ragged import Array
from tokenway.rows.batch import Batch
from tokenway.rows.fields import Field
from tokenway.rows.located import Form, Row
from tokenway.rows.reading.dicts import Dicts, Parsed, as_list, check_not_by_chance, columns_of, parse
from tokenway.rows.schema import Schema
from tokenway.views.listed import Listed

if TYPE_CHECKING:
    from torch import Tensor

_OPTIONS = dict.fromkeys((*SETTINGS, "kind", "extras", "align", "position"))
_CONTAINERS = ("buckets", "special_ids", "pad_values")


@overload
def collate(
    rows: Dicts,
    pad_id: int | None = None,
    layout: LayoutName | None = None,
    *,
    return_tensors: Literal["np"] | None = None,
    **options: Unpack[CollateOptions],
) -> Batch[Array]: ...


@overload
def collate(
    rows: Dicts,
    pad_id: int | None = None,
    layout: LayoutName | None = None,
    *,
    return_tensors: Literal["pt"],
    **options: Unpack[CollateOptions],
) -> Batch[Tensor]: ...


def collate(
    rows: Dicts,
    pad_id: int | None = None,
    layout: LayoutName | None = None,
    *,
    return_tensors: Literal["np", "pt"] | None = None,
    **options: Unpack[CollateOptions],
) -> Batch[Array] | Batch[Tensor]:
    """Make one batch from dicts of lists, arrays or tensors. It serves as a `collate_fn` or `data_collator`.

    The rows' fields show their kind; where they have two readings, give `kind`. A field with a value for each token
    stays beside its tokens. Any other array of numbers goes to the model, padded on every axis; single values and
    strings go to `batch.extras`. `input_ids` with a sequence for each choice give `[B, choices, L]`.

    Args:
        pad_id: by default that of the store which the rows came from, or 0.
        layout: `padded`, `flat` or `megatron`. By default `flat` for packed rows, and otherwise `padded`.
        return_tensors: `np` for NumPy arrays, the default, or `pt` for torch tensors.
        **options: see `CollateOptions`.
    """
    check_options(options, _OPTIONS)
    kind, extras, align = options.pop("kind", None), options.pop("extras", ()), options.pop("align", None)
    position = options.pop("position", None)
    dicts = as_list(rows)
    columns = columns_of(dicts)
    settings: dict[str, object] = {**options, "pad_id": pad_id, "layout": layout, "return_tensors": return_tensors}
    if (model := options.get("model")) is not None:
        settings["model"] = known_model(model)
    if isinstance(dicts[0], Row):
        settings = _with_facts(settings, dicts[0].schema)
    is_masked = bool(options.get("mlm_probability"))
    parsed = parse(columns, kind, extras, align, first=dicts[0], is_masked=is_masked)
    if kind is None and options.get("padding_side") == "left":  # Padded on the right, the readings agree.
        check_not_by_chance(parsed)
    if position is None and (is_masked or options.get("group_size")):
        # Shuffling then gives a row another draw in each epoch.
        position = xxhash.xxh3_64_intdigest(next(iter(parsed.values.values())).values.data) >> 2
    batch = _collate_rows(parsed, len(dicts), 0 if position is None else check_int("position", position), settings)
    return batch.tensors() if return_tensors == "pt" else batch


def _with_facts(settings: dict[str, object], schema: Schema) -> dict[str, object]:
    """What a store knows are the defaults for its rows."""
    facts: dict[str, object] = {name: getattr(schema, name) for name in ("pad_id", "mask_id", "vocab_size")}
    facts |= {"special_ids": schema.special_ids or None, "span_types": len(schema.classes or ()) or None}
    facts["model"] = KnownModel(schema.model)
    return facts | {name: value for name, value in settings.items() if value is not None}


def _collate_rows(parsed: Parsed, count: int, position: int, settings: dict[str, object]) -> Batch:
    shape = parsed.kind, tuple(parsed.fields.items()), parsed.form
    for name in _CONTAINERS:
        if name in settings:
            settings[name] = _hashable(settings[name])
    try:
        collator = _kept_collator(*shape, **settings)
    except TypeError:  # An option is an array or a set, which can't be a key.
        collator = _kept_collator.__wrapped__(*shape, **settings)
    if not collator.limits.apply:
        indices = np.arange(count)
        return collator.gather(collator.prepare(parsed.pieces(), indices, position), indices)
    view = collator.limits.fit(Listed(parsed, collator.special_ids))
    if len(indices := np.arange(len(view))):
        batch = collator.gather(collator.prepare(view.pieces(indices), indices, position), view.origins(indices))
    elif collator.can_ignore_row:
        batch = collator.take(view, np.array([-1]))
    else:
        cause = f"every row of this batch is too long, and a loss on {parsed.kind} rows would learn from a filler row"
        raise DataError(cause, "Use a Loader, which drops rows before it makes batches, or overflow='truncate'.")
    batch.losses = view.losses
    return batch


class _FrozenDict(dict[str, object]):
    def __hash__(self) -> int:  # type: ignore[override]
        return hash(tuple(self.items()))


def _hashable(value: object) -> object:
    if isinstance(value, dict):
        return _FrozenDict(value)
    return tuple(value) if isinstance(value, list) else value


@functools.lru_cache(maxsize=64, typed=True)  # Checking the options takes as long as collating a small batch.
def _kept_collator(kind: str, fields: tuple[tuple[str, Field], ...], form: Form, **settings: object) -> Collator:
    return Collator(Schema(kind, dict(fields)), form, settings)
