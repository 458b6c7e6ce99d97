"""Sequences that occur any number of times in a row, such as a query's negatives or a question's choices."""

from __future__ import annotations

from collections.abc import Collection

import numpy as np

from tokenway.core.errors import DataError, RowError
from tokenway.core.ragged import Array, Ragged
from tokenway.core.shuffle import seed_for, shuffled
from tokenway.rows.batch import Batch
from tokenway.rows.fields import IGNORE, TokenSequence
from tokenway.rows.located import Spans
from tokenway.rows.pieces import numbers_of
from tokenway.rows.schema import Schema


def occurrences(fields: dict[str, Spans], schema: Schema, sequence: TokenSequence, rows: Array) -> dict[str, Spans]:
    """The sequence's per-token fields, with a run for each occurrence. `rows` are the numbers for a message."""
    assert sequence.lengths
    lengths = fields[sequence.lengths].read()
    try:
        sequence.check_lengths(lengths, fields[sequence.ids].lengths)
    except RowError as error:
        raise error.error.at(f"row {rows[error.index]}") from None
    sizes, owners = lengths.values.astype(np.int64), np.arange(len(lengths)).repeat(lengths.lengths)
    before = np.add.accumulate(sizes) - sizes
    starts = before - before[lengths.offsets[owners]]
    runs = {}
    for name in sequence.fields:
        whole = fields[name][owners]
        has_values = whole.lengths > 0  # Filler has only ids, and a mix's source may lack an extra.
        runs[name] = whole.within(starts, sizes * has_values, schema.fields[name].width)
    return runs


def as_grid(fields: dict[str, Spans], schema: Schema, rows: Array, count: int | None) -> tuple[dict[str, Spans], Array]:
    """The choices' per-token fields, with `count` runs for each row; and `[rows, count]`, whether each is real.

    A model scores every choice, even one of padding. So a choice that a row lacks is a copy of one of its wrong ones,
    which can't beat the original. The copy has no per-token labels.
    """
    sequence = schema.sequences[0]
    assert sequence.lengths
    held = fields[sequence.lengths].lengths
    if count and held.max() > count:
        cause = f"it has {held.max()} choices, over {count}"
        raise DataError(cause, "Raise num_choices.", f"row {rows[held.argmax()]}")
    columns = np.arange(count or max(held.max(), 1))
    is_real, runs = columns < held[:, None], occurrences(fields, schema, sequence, rows)
    if is_real.all():
        return runs, is_real
    right = numbers_of(fields[schema.rules.target])[:, None] if schema.rules.target else -1
    choices = np.where(is_real, columns, _wrong_choices(columns, held[:, None], right))
    # Run 0 is an empty one, for labels and for a row with no choice at all.
    places = 1 + (np.cumsum(held) - held)[:, None] + choices
    grid = {}
    for name, spans in runs.items():
        is_filled = is_real if schema.fields[name].pad == IGNORE else held[:, None] > 0
        grid[name] = Spans.concatenate([Spans.empty(1, spans.dtype), spans])[(places * is_filled).ravel()]
    return grid, is_real


def _wrong_choices(columns: Array, held: Array, right: Array | int) -> Array:
    """`[rows, columns]`: each row's wrong choices in turn, or all its choices if the `right` one is not known."""
    past_right = right + 1 + columns % np.maximum(held - 1, 1)
    return np.where(right < 0, columns, past_right) % np.maximum(held, 1)


def fold_choices(batch: Batch, is_real: Array) -> None:
    """From a line for each choice to `[B, choices, ...]`. A choice that its row lacks has a length of 0."""
    shape = is_real.shape
    batch.update({name: lines.reshape(*shape, *lines.shape[1:]) for name, lines in batch.items()})
    for name, extra in batch.extras.items():
        lines = np.asarray(extra)
        batch.extras[name] = lines.reshape(*shape, *lines.shape[1:])
    batch.lengths = batch.sequence_lengths = batch.lengths.reshape(shape) * is_real


def draw(
    fields: dict[str, Spans], schema: Schema, count: int, seed: int, positions: Array, rows: Array
) -> dict[str, Spans]:
    """The rows with exactly `count` occurrences of their last sequence, chosen by the seed and a row's position.

    None comes twice before all have come once. Two more fields say which were `drawn`, and how many were `left_out`.
    """
    sequence = schema.sequences[-1]
    assert sequence.lengths
    held = fields[sequence.lengths].lengths
    if not held.all():
        cause = f"it has no {sequence.name}, and its group needs {count}"
        raise DataError(cause, "Leave out such rows, or group_size.", f"row {rows[held.argmin()]}")
    owners = np.repeat(np.arange(len(held)), count)
    turns = np.tile(np.arange(count), len(held)) % held[owners]
    chosen = shuffled(turns, held[owners], seed_for("negatives", seed), positions[owners] % 2**56)
    each = {
        name: spans[(np.cumsum(held) - held)[owners] + chosen]
        for name, spans in occurrences(fields, schema, sequence, rows).items()
    }
    for name, field in schema.fields.items():
        if field.align == "list" and field.sequence == sequence.name:
            has_values = fields[name].lengths[owners] == held[owners] * field.width  # A mix's source may lack it.
            each[name] = fields[name][owners].within(chosen, has_values.astype(np.int64), field.width)
    each[f"{sequence.prefix}drawn"] = _one_each(chosen)
    drawn = fields | {f"{sequence.prefix}left_out": _one_each(np.maximum(held - count, 0))}
    for name, spans in each.items():
        copy = spans.read()
        drawn[name] = Spans.of(Ragged(copy.values, copy.offsets[::count]))
    return drawn


def _one_each(values: Array) -> Spans:
    return Spans.of(Ragged(values, np.arange(len(values) + 1)))


def add_counts(batch: Batch, fields: dict[str, Spans], sequence: TokenSequence, group_size: int | None) -> None:
    """Gives the batch each row's number of occurrences and, for groups, what `draw` noted."""
    assert sequence.lengths
    batch.extras[f"{sequence.prefix}counts"] = fields[sequence.lengths].lengths.astype(np.int64)
    if group_size:
        drawn = fields[f"{sequence.prefix}drawn"].read().values
        batch.extras[f"{sequence.prefix}drawn"] = drawn.reshape(-1, group_size - 1)
        batch.extras[f"{sequence.prefix}left_out"] = numbers_of(fields[f"{sequence.prefix}left_out"])


def name_as_groups(batch: Batch, query_prefix: str, of_passages: Collection[str]) -> None:
    """Moves the arrays into the two dicts that FlagEmbedding's models take, each of which goes to the encoder."""
    names = list(batch)
    queries = {name.removeprefix(query_prefix): batch.pop(name) for name in names if name.startswith(query_prefix)}
    passages = {name: batch.pop(name) for name in names if name in (*of_passages, "attention_mask", "position_ids")}
    batch.add_settings({"queries": queries, "passages": passages})
