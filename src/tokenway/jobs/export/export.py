"""Fixed-shape input files, for runtimes that take nothing else."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple, get_args

import msgspec
import numpy as np

from tokenway.batching.collate.collator import Collator
from tokenway.batching.collate.models.choice import choose_packing
from tokenway.batching.collate.models.known import KnownModel
from tokenway.batching.collate.options import Settings
from tokenway.core.errors import DataError, check_choice, check_int, strict_options
from tokenway.core.files.locations import Location, Locator, PathOrUrl
from tokenway.core.files.mirror import mirrored
from tokenway.core.files.publish import Draft
from tokenway.core.files.urls import StorageOptions
from tokenway.core.ragged import Array
from tokenway.jobs.export.batch_files import write_batches
from tokenway.jobs.export.folder import ExportFolder
from tokenway.jobs.export.manifest import (
    LABELS,
    MANIFEST,
    MAX_CLASSES,
    QUESTIONS,
    Bucket,
    ExportManifest,
    FileFormat,
    Input,
    Lost,
    labels_dtype,
    target_of,
)
from tokenway.jobs.export.model_inputs import Dtypes, all_sources, array_of, choose_inputs, own_sources, shape_of
from tokenway.jobs.export.plan import choose_rows, plan_batches
from tokenway.jobs.export.questions import lines_of
from tokenway.jobs.progress import progress_bar
from tokenway.jobs.stores import as_store
from tokenway.rows.batch import Batch
from tokenway.rows.kinds import WINDOW_FIELDS
from tokenway.rows.located import Form
from tokenway.rows.overflow import Rule, check_rule
from tokenway.rows.schema import Schema
from tokenway.store.columns.layout import exactly
from tokenway.store.columns.readers import stretches
from tokenway.store.store import Store
from tokenway.views.view import View

if TYPE_CHECKING:
    from tokenway.jobs.stores import StoreLike

_PLACES_AT_ONCE = 1 << 17  # Many batches are collated in one call, but few enough to stay in the cache.
_MAX_PLACES = 1 << 30


class Exported(NamedTuple):
    """What `export` wrote: the folder's `path`, the names of its `inputs`, and any `notes` for the caller.

    Attributes:
        batches, rows, filler_rows: how many were written. `rows` leaves filler out.
        dropped_rows, cut_rows: those that the overflow rule took or shortened.
        lost_tokens: the tokens that both of those lost.
    """

    path: Location
    inputs: list[str]
    batches: int
    rows: int
    filler_rows: int
    dropped_rows: int
    cut_rows: int
    lost_tokens: int
    notes: list[str]


@strict_options
def export(
    store: StoreLike,
    out: PathOrUrl,
    length: int | None = None,
    batch_size: int = 1,
    *,
    split: str | None = None,
    inputs: Iterable[str] | Mapping[str, str] | None = None,
    dtype: Dtypes = "int64",
    format: FileFormat = "bin",
    buckets: Sequence[int] = (),
    overflow: Rule = "error",
    shuffle: bool = False,
    seed: int = 0,
    limit: int | None = None,
    pad_id: int | None = None,
    padding_side: Literal["right", "left"] = "right",
    position_offset: int | None = None,
    storage_options: StorageOptions | None = None,
    progress: bool = True,
) -> Exported:
    """Write rows as fixed-shape input files, for an accelerator's runtime.

    It writes `out/{input}/{input}_{batch}.bin`, each `[batch_size, length]`, with `labels.bin` and `manifest.json`.

    The last batch is filled up with rows that the manifest flags. An earlier export in `out` is replaced once the new
    one is complete; no other file there is touched.

    Args:
        inputs: any of `input_ids`, `attention_mask`, `token_type_ids`, `position_ids`, `lengths`, `labels`, KTO's
            `label` and the rows' other per-token fields. To rename them, give a dict: `{"input_ids": "src_tokens"}`.
        dtype: of every input of whole numbers; or a dict by name, with `*` for the rest. A value that doesn't fit is
            an error.
        format: `bin` (raw), `npy`, or `npz` with every input in one file.
        buckets: several lengths. A row takes the least that holds it, and goes to `out/length_{length}/`.
        overflow: the rule for a longer row: `error`, `drop`, `truncate`, `cut` or `split`.
        shuffle: take the rows in an order that `seed` decides, and not the store's.
        limit: take only this many rows.
        position_offset: the first of `position_ids`. By default that of the model which the store records, or 0.
            RoBERTa's is its pad id plus one.
        storage_options: as in `prepare`, where `store` or `out` is a URL.
    """
    locator = Locator(storage_options)
    store = as_store(store, split, locator)
    schema, folder = store.schema, locator("out", out).absolute()
    if repeated := [sequence.name for sequence in schema.sequences[1:] if sequence.lengths]:
        cause = f"{schema.kind} rows have any number of {repeated[0]}s, so their batches have no fixed shape"
        raise DataError(cause, "Prepare each side's texts with task='sentences', and export those.", str(store.path))
    check_choice("format", format, get_args(FileFormat))
    check_rule(overflow, schema.kind)
    batch_size = check_int("batch_size", batch_size, 1)
    limit = None if limit is None else check_int("limit", limit, 1)
    if position_offset is not None:
        position_offset = check_int("position_offset", position_offset, 0, 2**31 - 1)
    if position_offset and "position_ids" in own_sources(schema):
        raise DataError("these rows have their own position_ids", "Leave out position_offset.", str(store.path))
    order_seed = check_int("seed", seed) if shuffle else None
    chosen = choose_inputs(inputs, dtype, schema)
    if position_offset is None:
        position_offset = _first_position(schema, chosen)
    classes = _count_classes(store)
    choices = classes if schema.rules.choice_lengths else None
    collator = functools.partial(_collator, schema, pad_id=pad_id, padding_side=padding_side, num_choices=choices)
    if not (widths := collator(length=length, buckets=buckets).layout.allowed_widths):
        raise DataError("no length is given", "Give length (--length), or buckets.")
    check_int("batch_size times length", batch_size * (choices or 1) * widths[-1], 1, _MAX_PLACES)

    view, store_rows = choose_rows(store, widths[-1], overflow, order_seed, limit)
    sizes = view.sizes()[:, : len(store_rows)]
    plan = plan_batches(view.longest(sizes, np.arange(len(store_rows))), widths, batch_size)
    manifest = ExportManifest(
        format="tokenway-export",
        version=1,
        kind=schema.kind,
        file_format=format,
        inputs=chosen,
        has_bucket_folders=length is None,
        labels=labels_dtype(schema.rules),
        classes=list(schema.classes) if schema.classes else None,
        num_classes=classes,
        losses=Lost(
            dropped_rows=view.losses.dropped_rows, cut_rows=view.losses.cut_rows, lost_tokens=view.losses.tokens
        ),
        options={
            "split": store.split,
            "batch_size": batch_size,
            "pad_id": int((schema.pad_id or 0) if pad_id is None else pad_id),
            "padding_side": padding_side,
            "position_offset": position_offset,
            "overflow": overflow,
            "seed": order_seed,
            "limit": limit,
        },
        buckets=list(_buckets(plan, store_rows, chosen, schema, classes)),
    )
    batches = manifest.buckets[-1].batches.stop
    with mirrored(folder, lambda name: name == MANIFEST) as mirror:
        with Draft(mirror.path, "export") as draft, progress_bar(batches, enabled=progress) as advance:
            target = ExportFolder(mirror.path, manifest)
            for bucket in manifest.buckets:
                for done in _write(
                    draft.path, manifest, bucket, plan[bucket.length], view, collator(length=bucket.length)
                ):
                    advance(done, "")
            target.replace_with(draft)
        mirror.publish(lambda path: path == mirror.path / MANIFEST)

    strays = map(mirror.real, target.strays[:3])
    notes = [f"{stray} is not part of the export, but a runtime would read it." for stray in strays]
    if empty := int((sizes.min(axis=0) == 0).sum()):
        notes.append(f"Rows with no token, whose attention_mask is all 0: {empty:,}. A model may give NaN for them.")
    if inputs is None:
        notes += _left_out(schema, chosen)
    filler = batches * batch_size - len(store_rows)
    return Exported(folder, list(chosen), batches, len(store_rows), filler, *view.losses, notes)


def _first_position(schema: Schema, inputs: Mapping[str, Input]) -> int:
    """The model's, where the export makes `position_ids`."""
    if "position_ids" in own_sources(schema) or all(one.source != "position_ids" for one in inputs.values()):
        return 0
    model, is_causal = KnownModel(schema.model), schema.rules.is_causal
    return choose_packing(Settings(), model, is_causal=is_causal, is_packed=False, needs_mask=False).position_offset


def _left_out(schema: Schema, inputs: Mapping[str, Input]) -> Iterator[str]:
    """A note for the fields that one might expect among the default inputs."""
    if extras := [name for name in own_sources(schema) if name not in inputs and name not in WINDOW_FIELDS]:
        yield f"Not exported, as they are not for the model: {', '.join(extras)}. Name them in inputs."
    own = [name for name, field in schema.fields.items() if not field.is_extra and not field.is_per_token]
    if others := [name for name in own if name not in schema.rules.fields]:
        yield f"Not exported, as {schema.kind} rows have no file for them: {', '.join(others)}."


def _collator(schema: Schema, **options: object) -> Collator:
    if schema.rules.loss == "ids":  # A text's labels are its ids, so they are neither made nor written.
        schema = dataclasses.replace(schema, kind="sentences")
    return Collator(schema, Form(), options | {"layout": "padded"})


def _buckets(
    plan: Mapping[int, Array], rows: Array, inputs: Mapping[str, Input], schema: Schema, classes: int | None
) -> Iterator[Bucket]:
    """A batch of pairs has its chosen rows, and then its rejected ones."""
    fields, first_batch = all_sources(schema), 0
    sides = len(schema.sequences) if schema.rules.is_stacked else 1
    for width, places in plan.items():
        lines = (places.shape[1], classes or 0) if schema.rules.choice_lengths else (sides * places.shape[1],)
        shapes = {name: shape_of(fields[one.source], lines, width, classes) for name, one in inputs.items()}
        yield Bucket(width, first_batch, shapes, int((places < 0).sum()), np.where(places < 0, -1, rows[places]))
        first_batch += len(places)


def _count_classes(store: Store) -> int | None:
    rules = store.schema.rules
    if rules.choice_lengths:
        return int(store.lengths(rules.choice_lengths).max(initial=1))
    if store.classes:
        return len(store.classes)
    if rules.target and rules.fields[rules.target].holds == "flags":
        return int(store.lengths(rules.target).max(initial=1))
    if not (rules.has_classes and rules.target and rules.fields[rules.target].holds == "classes"):
        return None
    labels = store.readers[rules.target]
    most = max(int(labels.read(*rows).values.max(initial=1)) for rows in stretches(labels.lengths(), 1 << 20))
    return min(most + 1, MAX_CLASSES)


def _write(
    root: Path, manifest: ExportManifest, bucket: Bucket, plan: Array, view: View, collator: Collator
) -> Iterator[int]:
    """Writes a bucket's batches, several at a time, and yields how many each time."""
    for stem in manifest.stems:
        (root / manifest.folder(bucket, stem)).mkdir(parents=True)
    fields, offset = all_sources(view.schema), manifest.options["position_offset"]
    widest = max(field.width for field in view.schema.fields.values()) * view.most_lines
    step = max(_PLACES_AT_ONCE // (bucket.length * plan.shape[1] * widest), 1)
    for start in range(0, len(plan), step):
        places = plan[start : start + step]
        # Counting trained tokens would cost a pass, and nothing here needs them.
        batch = collator.gather(*collator.locate(view, places.ravel(), 0), num_items=0)
        arrays = {}
        for name, one in manifest.inputs.items():
            lines = _by_batch(array_of(batch, one.source, fields[one.source], offset), places)
            try:
                arrays[name] = exactly(lines, one.dtype).reshape(len(places), *bucket.shapes[name])
            except DataError as error:
                raise error.at(name) from None
        write_batches(root, manifest, bucket, bucket.batches[start], arrays)
        if manifest.labels:
            with (root / LABELS).open("ab") as file:
                file.write(_labels(batch, bucket.rows[start : start + step], view.schema).data)
        if manifest.has_questions:
            with (root / QUESTIONS).open("ab") as file:
                file.write(msgspec.json.Encoder().encode_lines(lines_of(batch, view.schema)))
        yield len(places)


def _by_batch(lines: Array, places: Array) -> Array:
    """`[batches, sides, batch size, ...]`, from a batch with all chosen rows before all rejected."""
    return np.ascontiguousarray(lines.reshape(-1, *places.shape, *lines.shape[1:]).swapaxes(0, 1))


def _labels(batch: Batch, rows: Array, schema: Schema) -> Array:
    """Those of the real rows; a pair's two sides together. A span is its row, type, first token and last token."""
    target = target_of(schema.rules)
    if target and target.holds == "spans":
        lines, columns = np.nonzero(batch["spans"][:, :, 0] >= 0)
        return np.column_stack([rows.ravel()[lines], batch["spans"][lines, columns]])
    places = schema.rules.places
    labels = np.column_stack([batch[name] for name in places]) if places else batch["labels"]
    return np.ascontiguousarray(labels.reshape(-1, rows.size, *labels.shape[1:]).swapaxes(0, 1)[rows.ravel() >= 0])
