"""The one collator: located rows to a batch."""

from __future__ import annotations

import functools
import numbers
from collections.abc import Mapping

import numpy as np

from tokenway.batching.collate import repeats
from tokenway.batching.collate.gather import READABLE, count_trained, move_ignored_to_mask
from tokenway.batching.collate.layout import Layout, Placement
from tokenway.batching.collate.limits import Limits
from tokenway.batching.collate.masking import Masker
from tokenway.batching.collate.models.choice import choose_packing
from tokenway.batching.collate.models.known import KnownModel, known_model
from tokenway.batching.collate.models.packing import Packing
from tokenway.batching.collate.options import Settings
from tokenway.batching.collate.spans import place_targets, span_targets
from tokenway.batching.collate.tokens import Output, TokenWriter, plan_outputs
from tokenway.core.errors import DataError, brief, suggest
from tokenway.core.ragged import Array, Ragged
from tokenway.rows.batch import Batch
from tokenway.rows.fields import IGNORE, Field, TokenSequence
from tokenway.rows.located import Form, Spans
from tokenway.rows.pieces import Pieces, count_labels, numbers_of, sum_by, values_of
from tokenway.rows.reading.columns import depth, pad_nested
from tokenway.rows.schema import Schema
from tokenway.views.view import View

_MADE_LABELS = Output(("labels",), Field("int64", "target", pad=IGNORE, holds="ids"), is_labels=True)


class Collator:
    """Makes batches of one schema's rows. What a batch holds follows from the fields' declarations and the options.

    A job calls `limits.fit(view)` once, and then `take(fitted, indices)` for each batch.

    Attributes:
        can_ignore_row: the loss leaves out a row of padding, or the rows have no targets.
        has_edges: several sequences may share a line.
        packing: how a transformers model is told of that; None where nothing depends on the model.
    """

    def __init__(self, schema: Schema, form: Form, options: Mapping[str, object]) -> None:
        self._schema, self._rules = schema, schema.rules
        given = options.get("model")
        model = KnownModel(schema.model) if given is None else known_model(given)
        self._options = settings = Settings.checked({**options, "model": None}, "flat" if form.has_packs else "padded")
        self.layout = layout = Layout(settings, has_packs=form.has_packs)
        self.limits = Limits(settings, layout, schema)
        self._masker = Masker(schema, settings) if settings.mlm_probability else None
        self._pad_id = (schema.pad_id or 0) if settings.pad_id is None else settings.pad_id
        self.special_ids, self.gives_tensors = settings.special_ids, settings.return_tensors == "pt"
        self._is_causal = self._rules.is_causal and not self._masker
        self._has_prefix = self._rules.loss == "types"
        self._is_shifted = self._is_causal and (layout.is_megatron or self._has_prefix)
        self._has_labels = self._rules.has_token_loss or self._masker is not None
        self.can_ignore_row = self._has_labels or self._rules.can_ignore_row or not schema.has_row_targets
        self.has_edges = layout.is_flat or form.is_packed
        self._check_layout(form)
        self.packing = self._choose_packing(model)
        if self.packing:
            layout.position_offset, self._mask_4d = self.packing.position_offset, self.packing.has_mask
        else:
            self._mask_4d = layout.is_megatron and self._megatron_takes_mask(form)
        self._span_types = (settings.span_types or len(schema.classes or ())) if settings.dense_spans else None
        self._sequences = schema.sequences
        self._repeated = [sequence for sequence in self._sequences[1:] if sequence.lengths]
        self._has_choices = self._rules.choice_lengths is not None
        self._stacks = [(stack, self._writer(stack)) for stack in self._stacked()]
        outputs = {name: output for _, writer in self._stacks for name, output in writer.outputs.items()}
        self._dtypes = {source: one.field.dtype for one in outputs.values() for source in one.sources if source}
        self._others = {name: field for name, field in schema.fields.items() if not field.is_per_token}
        self._check_options()
        self._check_pad_values(outputs)

    def _check_layout(self, form: Form) -> None:
        if (name := self._options.layout) != "padded" and not self._rules.can_pack and not self._masker:
            raise DataError(f"{self._schema.kind} rows have no {name} layout", "Use layout='padded'.")
        if form.has_guessed_tags and (self.has_edges or self.layout.is_megatron):
            cause = "these labels are not their tokens' ids, so it is not known whether the model reads left to right"
            raise DataError(cause, "Where you first give the list, say which: kind='tagging' or kind='chat'.")

    def _choose_packing(self, model: KnownModel) -> Packing | None:
        """None where the batch needs nothing that depends on the model."""
        settings, layout = self._options, self.layout
        if layout.is_megatron or not (self.has_edges or settings.mask_4d or layout.pads_left):
            return None
        # Positions keep sequences apart only if they start again at each one.
        own = [self._schema.fields.get(f"{sequence.prefix}position_ids") for sequence in self._rules.sequences]
        has_own_positions = any(field and field.is_per_token and not field.is_extra for field in own)
        needs_mask = self.has_edges and (self._has_prefix or has_own_positions)
        return choose_packing(
            settings, model, is_causal=self._is_causal, is_packed=self.has_edges, needs_mask=needs_mask
        )

    def _megatron_takes_mask(self, form: Form) -> bool:
        """Its causal attention ignores a mask, so one is sent with packs only on the caller's word."""
        settings, is_flat = self._options, self.layout.is_flat
        if settings.packing not in (None, "mask"):
            raise DataError(f"the megatron layout has no packing={settings.packing!r}", "Leave it out.")
        if settings.packing and self.has_edges:
            return True
        if not is_flat and (form.has_packs or (form.is_packed and settings.mask_4d)):
            cause = "Megatron's attention ignores a 4-D mask by default, so these sequences would see one another"
            remedy = "Give packed=True. If your layers' attn_mask_type makes them read the mask, give packing='mask'."
            raise DataError(cause, remedy)
        return bool(settings.mask_4d)

    def _stacked(self) -> list[list[TokenSequence]]:
        """The sequences, in groups that share their arrays."""
        if self._rules.is_stacked:
            return [self._sequences]
        if self._options.group_size and self._repeated:
            return [self._sequences[:1], self._sequences[1:]]
        return [[sequence] for sequence in self._sequences]

    def _writer(self, stack: list[TokenSequence]) -> TokenWriter:
        settings, layout = self._options, self.layout
        outputs = plan_outputs(self._schema, stack, self._pad_id, settings.pad_values)
        if self._has_labels and not any(sequence.labels for sequence in self._sequences):
            outputs["labels"] = _MADE_LABELS
        # An encoder-decoder would hand `position_ids` to its decoder too.
        has_decoder = any(sequence.is_decoded for sequence in self._sequences)
        is_moved = (layout.pads_left or bool(settings.position_offset)) and not has_decoder
        return TokenWriter(
            outputs,
            layout,
            adds_mask=not (self.has_edges or layout.is_megatron or self._mask_4d or stack[0].is_decoded),
            adds_positions=self.has_edges or layout.is_megatron or is_moved,
            is_causal=self._is_causal,
            is_shifted=self._is_shifted,
        )

    def _check_options(self) -> None:
        """Refuses those that these rows have no use for."""
        settings, schema, kind = self._options, self._schema, self._schema.kind
        inputs = {name for name, field in schema.fields.items() if not field.is_extra}
        if self.layout.is_megatron and (taken := {"loss_mask", "tokens"} & inputs):
            remedy = "Give labels of -100, or rename the field, or name it in extras."
            raise DataError(f"the megatron layout makes its own {min(taken)}", remedy)
        if settings.completion_mask and (not self._is_causal or self._has_prefix):
            raise DataError(f"{kind} rows have no completion", "Leave out completion_mask.")
        has_spans = any(field.holds == "spans" for field in self._rules.fields.values())
        if settings.dense_spans and not (has_spans and self._span_types):
            raise DataError("dense_spans needs rows with spans, and the number of their types", "Give span_types.")
        if settings.group_size and not self._repeated:
            raise DataError(f"{kind} rows have no negatives", "Leave out group_size.")
        if settings.num_choices and not self._has_choices:
            raise DataError(f"{kind} rows have no choices", "Leave out num_choices.")
        if settings.group_size and (names := schema.unmovable_fields):
            cause = f"group_size draws some of the negatives, and {names[0]} would not be drawn with them"
            raise DataError(cause, "Give one value for each and start its name with negative_, or name it in extras.")
        if self._mask_4d and settings.cp_size > 1:
            raise DataError("a 4-D mask can't be sliced for context parallelism", "Give packed=True, or mask_4d=False.")
        if self.layout.pads_left and (names := schema.unmovable_fields):
            cause = f"padding on the left moves the tokens, and {names[0]} would not move with them"
            raise DataError(cause, "Pad on the right, or name the field in extras.")
        uneven = [name for name in schema.unmovable_fields if schema.fields[name].holds == "uneven"]
        if uneven and (self.has_edges or self._is_shifted):
            cause = f"{uneven[0]} has a value for each token, but of different shapes, so it can't move with them"
            raise DataError(
                cause, f"Give them one shape or, if it is a list of its own, align={{{uneven[0]!r}: 'list'}}."
            )

    def _check_pad_values(self, outputs: Mapping[str, Output]) -> None:
        settings, schema = self._options, self._schema
        pads: dict[str, float] = dict.fromkeys(("attention_mask", "position_ids", "completion_mask"), 0)
        pads |= {key: one.field.pad for name, one in outputs.items() for key in (name, *one.sources) if key}
        for name, value in settings.pad_values.items():
            if name not in pads and name not in schema.fields:
                cause = f"pad_values names {brief(name)}, and the rows have no such field"
                raise DataError(cause, suggest(name, [*schema.fields]))
            if name in pads and name not in self._others and not np.array_equal(pads[name], value, equal_nan=True):
                cause = f"pad_values has {value} for {name}, which is padded with {pads[name]}"
                raise DataError(cause, "Leave it out. Ids are padded with pad_id, and a pair's two sides alike.")

    def count(self, view: View, indices: Array, epoch: int) -> Array:
        """For each row, the items that the loss covers. Only masking reads the tokens to find out."""
        if self._masker:
            return count_labels(self.locate(view, indices, epoch)[0], skips_first=False, is_shifted=False)
        return view.count(indices, epoch, self._is_shifted)

    def take(self, view: View, indices: Array, epoch: int = 0) -> Batch:
        """A batch of the rows at the int64 `indices`, with a filler row for each -1. It may be of any size."""
        pieces, rows = self.locate(view, indices, epoch)
        return self.gather(pieces, rows, int(self.count(view, indices[indices >= 0], epoch).sum()))

    def locate(self, view: View, indices: Array, epoch: int, spares: Array | None = None) -> tuple[Pieces, Array]:
        """What `gather` takes, for any number of batches: the rows ready to copy, and their numbers for the caller.

        Where the loss would learn from a row of padding, filler repeats the rows `spares` in turn.
        """
        real = np.flatnonzero(indices >= 0)
        rows = np.full(len(indices), -1)
        rows[real] = view.origins(indices[real])
        if spares is not None and len(real) < len(indices):
            indices, real = indices.copy(), np.arange(len(indices))
            indices[rows < 0] = np.resize(spares, np.count_nonzero(rows < 0))
        pieces = self.prepare(view.pieces(indices[real], epoch), indices[real], epoch * len(view))
        if len(real) < len(indices):
            filler = self._filler(pieces, len(indices) - len(real))
            pieces = Pieces.merge([pieces, filler], [real, np.flatnonzero(indices < 0)])
        return pieces, rows

    def prepare(self, pieces: Pieces, indices: Array, first_position: int) -> Pieces:
        """The rows with the labels that their kind implies, in dtypes that the kernels read."""
        if self._masker:
            pieces = self._masker.apply(pieces, first_position + indices)
        fields = dict(pieces.fields)
        if size := self._options.group_size:
            fields = repeats.draw(fields, self._schema, size - 1, self._options.seed, first_position + indices, indices)
        if self._has_prefix:
            ids, is_target = fields["input_ids"].read(), fields["token_type_ids"].read().values != 0
            fields["labels"] = Spans.of(Ragged(np.where(is_target, ids.values.astype(np.int64), IGNORE), ids.offsets))
        elif self._rules.loss == "ids":
            fields.setdefault("labels", fields["input_ids"])
        for name, dtype in self._dtypes.items():
            if dtype == "float32" or fields[name].dtype not in READABLE:
                fields[name] = fields[name].astype(dtype)
        return Pieces(fields, pieces.bounds)

    def _filler(self, like: Pieces, count: int) -> Pieces:
        """Rows with one visible token in each sequence, since attention over none gives NaN. All else is empty."""
        fields, offsets = {}, np.arange(count + 1)
        for sequence in self._sequences:
            if sequence.is_decoded:
                continue
            dtype = like.fields[sequence.ids].dtype
            ids = np.full(count, self._pad_id, dtype if self._pad_id <= np.iinfo(dtype).max else np.int64)
            fields[sequence.ids] = Spans.of(Ragged(ids, offsets))
            if sequence.lengths:
                fields[sequence.lengths] = Spans.of(Ragged(np.ones(count, np.int64), offsets))
        return Pieces(fields)

    def gather(self, pieces: Pieces, rows: Array, num_items: int | None = None) -> Batch:
        """A batch of prepared rows. `num_items` is by default this batch's own count."""
        stack, writer = self._stacks[0]
        fields, bounds = (pieces.fields, pieces.bounds) if len(stack) == 1 else self._stack(writer, pieces)
        if self._has_choices:
            fields, is_real_choice = repeats.as_grid(fields, self._schema, rows, self._options.num_choices)
        lengths = fields[writer.ids].lengths.copy()
        placement = self.layout.place(lengths, bounds)
        batch = Batch()
        batch.rows, batch.extras = rows, {}
        batch.lengths = batch.sequence_lengths = lengths
        writer.write(fields, placement, batch)
        if pieces.bounds is not None:
            of_examples = functools.reduce(np.add, (pieces.fields[sequence.ids].lengths for sequence in stack))
            batch.lengths = sum_by(of_examples, pieces.bounds)
        if self._mask_4d:
            self._add_4d_mask(batch, writer, placement)
        if self._has_choices:
            repeats.fold_choices(batch, is_real_choice)
        if len(self._stacks) > 1:
            self._add_later_sequences(batch, pieces)
        if self._others:
            self._add_row_fields(batch, pieces.fields, placement)
        batch.num_items = self._count_batch(batch) if num_items is None else num_items
        if self.layout.is_megatron:
            self._name_for_megatron(batch, placement)
        elif self.packing and self.has_edges:
            self.packing.add_boundaries(batch, self.layout, placement)
        if self._options.completion_mask:
            batch["completion_mask"] = (batch.pop("labels") != IGNORE).astype(np.int64)
        if self._options.group_size:
            repeats.name_as_groups(batch, writer.prefix, self._stacks[1][1].outputs)
        return batch

    def _stack(self, writer: TokenWriter, pieces: Pieces) -> tuple[dict[str, Spans], Array | None]:
        """All first sequences and then all second ones: of the batch, or of each line where packs keep theirs."""
        fields, ids = {}, [pieces.fields[source] for source in writer.outputs[writer.ids].sources if source]
        for name, output in writer.outputs.items():
            dtype = next(pieces.fields[source].dtype for source in output.sources if source)
            sides = zip(output.sources, ids, strict=True)
            parts = [pieces.fields[source] if source else Spans.empty(len(own.lengths), dtype) for source, own in sides]
            fields[name] = Spans.concatenate(parts)
        if pieces.bounds is None:
            return fields, None
        if not self.layout.is_flat:
            lines = np.repeat(np.arange(len(pieces)), np.diff(pieces.bounds))
            order = np.argsort(np.tile(lines, len(ids)), kind="stable")
            fields = {name: spans[order] for name, spans in fields.items()}
        return fields, len(ids) * pieces.bounds

    def _add_4d_mask(self, batch: Batch, writer: TokenWriter, placement: Placement) -> None:
        is_prefix = batch["token_type_ids"] == 0 if self._has_prefix else None
        name = f"{writer.prefix}attention_mask"
        if self.packing:
            self.packing.add_mask(batch, name, placement, is_prefix)
        else:  # Megatron's is True where a token is hidden.
            batch[name] = ~placement.visible(is_causal=self._is_causal, is_prefix=is_prefix)

    def _add_later_sequences(self, batch: Batch, pieces: Pieces) -> None:
        """Those that have arrays of their own, such as a decoder's target or a query's passages."""
        located = dict(pieces.fields)
        for sequence in self._repeated:
            repeats.add_counts(batch, pieces.fields, sequence, self._options.group_size)
            located |= repeats.occurrences(pieces.fields, self._schema, sequence, batch.rows)
        for stack, writer in self._stacks[1:]:
            fields = located
            if size := self._options.group_size:  # Each row's positive, then its negatives.
                rows = np.arange(len(batch.rows))
                order = np.argsort(np.concatenate([rows, np.repeat(rows, size - 1)]), kind="stable")
                fields = {name: spans[order] for name, spans in self._stack(writer, Pieces(located))[0].items()}
            lengths, is_decoded = fields[writer.ids].lengths, stack[0].is_decoded
            if not len(lengths):
                continue
            placement = self.layout.one_a_line(lengths, self.layout.pads_left and not is_decoded)
            writer.write(fields, placement, batch)
            if not is_decoded:
                batch.lengths = batch.sequence_lengths = np.concatenate([batch.lengths, lengths])
                if self._mask_4d:
                    self._add_4d_mask(batch, writer, placement)

    def _add_row_fields(self, batch: Batch, fields: Mapping[str, Spans], placement: Placement) -> None:
        for name, field in self._others.items():
            if field.is_extra or name == self._rules.verdict:
                values = values_of(field, fields[name])
                batch.extras[name] = _numbers_as_array(list(values)) if field.is_pickled else values
            elif field.holds == "spans":
                batch.update(span_targets(fields[name].read(), placement, batch.rows, self._span_types))
            elif field.holds == "places":
                batch[name] = place_targets(numbers_of(fields[name]), placement, batch.rows)
            elif field.holds == "flags":
                flags = fields[name].read()
                batch[name] = np.zeros((len(flags), len(self._schema.classes or ()) or flags.lengths.max()), np.float32)
                batch[name][flags.lengths > 0] = flags.values.reshape(-1, batch[name].shape[1])
            elif field.is_scalar:
                values = numbers_of(fields[name], self._options.pad_values.get(name, field.pad))
                batch[name] = values.astype(np.float32) if field.holds == "numbers" and field.is_float else values
            elif field.holds != "lengths":
                pad = self._options.pad_values.get(name, field.pad)
                batch[name] = pad_nested(list(values_of(field, fields[name])), pad, name)

    def _count_batch(self, batch: Batch) -> int:
        if self._has_labels:
            return count_trained(batch["labels"], int(self._is_causal and not self._is_shifted))
        return int(np.count_nonzero(batch.rows >= 0)) * self._schema.has_row_targets

    def _name_for_megatron(self, batch: Batch, placement: Placement) -> None:
        batch["tokens"] = batch.pop("input_ids")
        batch["loss_mask"] = np.empty(placement.shape, np.float32)
        move_ignored_to_mask(batch["labels"].reshape(-1), batch["loss_mask"].reshape(-1))
        if self._options.cp_size > 1:
            columns = self.layout.context_columns(placement)
            outputs = self._stacks[0][1].outputs
            for name in batch.keys() & {"tokens", "loss_mask", "position_ids", *outputs}:
                batch[name] = batch[name].take(columns, axis=1)
            for name in batch.extras.keys() & outputs.keys():
                batch.extras[name] = np.asarray(batch.extras[name]).take(columns, axis=1)
        if self.layout.is_flat:
            batch.add_settings(self.layout.packed_seq_params(placement, is_causal=self._is_causal))


def _numbers_as_array(values: list[object]) -> object:
    """A list's extra field as a store's would come: numbers in an array, and strings as they are."""
    values = [value.item() if hasattr(value, "item") and not depth(value) else value for value in values]
    array = np.array(values) if all(isinstance(value, numbers.Real) for value in values) else None
    return values if array is None or array.dtype.kind == "O" else array
