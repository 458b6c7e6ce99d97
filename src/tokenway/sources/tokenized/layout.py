"""What a dataset of ready-made ids holds, settled once from its first records."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np

from tokenway.core.errors import DataError, brief, suggest
from tokenway.core.ragged import Array, Ragged
from tokenway.rows.fields import IGNORE, Field
from tokenway.rows.kinds import KINDS
from tokenway.rows.reading.columns import Columns, as_numbers, depth, lengths_of, read_lists
from tokenway.rows.reading.settle import BY_PRODUCTS, Settled, settle
from tokenway.rows.schema import Schema
from tokenway.sources.hints import likeness_of, names_label, names_position, names_prompt_or_answer
from tokenway.sources.options import Alignment, ReadOptions
from tokenway.sources.records import Records, TableRows, renumbered
from tokenway.sources.shapes.retrieval import SCORE_FIELDS
from tokenway.sources.tokenized.columns import Presence, columns_of, recorded_schema
from tokenway.sources.tokenized.padding import strip_padding
from tokenway.sources.tokenized.trl import make_whole, rewrite_trl

LABELS = ("labels", "label")
# Single numbers that models and losses take.
SCALARS = {
    "next_sentence_label": Field("int32", "one", pad=IGNORE),
    "positive_score": SCORE_FIELDS["positive_score"],
}
_NO_SWITCHES = (*BY_PRODUCTS, "attention_mask")
# Every field of a kind, whatever its value, so that a wrong value is refused and not passed over.
OWN_NAMES = {*LABELS, *SCALARS, *(name for kind in KINDS.values() for name in kind.fields)}


class Layout(NamedTuple):
    """The kind and the fields of a dataset's rows.

    Attributes:
        fields: as they are stored, but that ids may be given a smaller dtype.
        used: the records' fields that those come from.
        unused: their other fields that could have been used, such as lists that have a length of their own.
        untyped: the fields that start with whole numbers but may go on with any, as JSON declares no types.
        flags: how many each row has, if it has one for each class.
        recorded, template: the schema and the chat template's digest that came with the rows, if `convert` wrote them.
    """

    kind: str
    fields: dict[str, Field]
    used: tuple[str, ...]
    unused: frozenset[str]
    untyped: list[str]
    flags: int
    recorded: Schema | None
    template: str | None = None


def settle_layout(sample: Records, kind: str | None, options: ReadOptions) -> Layout:
    """Judges by the records that have the same fields as the first. A fault in one of them is a `RowError`."""
    presence, recorded = Presence(sample), recorded_schema(sample)
    if recorded and kind not in (None, recorded.kind):
        recorded = None
    known = recorded.fields if recorded else {}
    wanted = {*presence.lists, *OWN_NAMES, *options.align, *known} - {*options.ignore}
    alike, names = presence.like_first(wanted), presence.of(0, wanted)
    if missing := [name for name in options.align if name not in names]:
        cause = f"align names {brief(missing[0])}, and the record has no such field"
        raise DataError(cause, suggest(missing[0], presence.names))
    with renumbered(alike):
        columns = columns_of(sample.take(alike), names)
        settled = _settled(columns, recorded.kind if recorded else kind, known, options)
        fields = _stored_fields(settled, known)
    meant = {*known, *options.align, *options.keep, *options.ignore}
    _check_switches(sample.take(alike), presence.of(0, set(presence.names) - meant), settled)
    unused = frozenset(settled.rest.keys() - fields.keys())
    used = tuple(name for name in names if name not in unused)
    brought = () if isinstance(sample.values, TableRows) else settled.fields.keys() - KINDS[settled.kind].fields.keys()
    untyped = [name for name, field in fields.items() if name in brought and field.dtype in ("int32", "int64")]
    flags = sum(len(settled.values[name][0]) for name, field in fields.items() if field.holds == "flags")
    return Layout(settled.kind, fields, used, unused, untyped, flags, recorded)


def _check_switches(sample: Records, names: Collection[str], settled: Settled) -> None:
    """Tools differ on whether a mask is shifted, so only trl's are made into labels. Media are never stored."""
    trains_all = KINDS[settled.kind].loss == "ids"
    for name in names:
        remedy = f"To do without it, add --ignore {name} (ignore={[name]}); to carry it along, --keep {name}."
        if likeness_of(name) == "media":
            raise DataError(f"these records have no use for {brief(name)}, which looks like media", remedy)
        is_left = name in settled.fields or name in settled.rest
        if name.endswith(_NO_SWITCHES):
            continue
        is_mask = is_left and name.endswith(("mask", "masks"))
        if (is_mask and (trains_all or "completion_ids" in names)) or (trains_all and _picks_tokens(name, settled)):
            cause = f"{brief(name)} looks like a loss switch, but it would have no effect"
            raise DataError(cause, f"If it is 1 on each token to train, name it completion_mask. {remedy}")
        if trains_all and names_label(name) and name not in settled.fields:
            cause = f"{brief(name)} looks like a label, but it would have no effect"
            raise DataError(cause, f"To learn it, name it label. {remedy}")
        if trains_all and _marks_prompt(name, sample, settled):
            cause = f"{brief(name)} seems to set a prompt apart from its answer, but every token would be trained"
            raise DataError(cause, f"Add a completion_mask that is 1 on each token to train. {remedy}")


def _picks_tokens(name: str, settled: Settled) -> bool:
    """Whether it is a target that has -100 for some tokens, or else 0 and 1. Two tokens could have those by chance."""
    field = settled.fields.get(name)
    if field is None or field.shape or field.align != "target" or name in KINDS[settled.kind].fields:
        return False
    rows = settled.values[name]
    is_on_or_off = rows.lengths.max() > 2 and np.unique(rows.values).tolist() == [0, 1]
    return bool(is_on_or_off or (rows.values.dtype.kind == "i" and IGNORE in rows.values))


def _marks_prompt(name: str, sample: Records, settled: Settled) -> bool:
    """Numbers named for a prompt or an answer, a place inside the ids or, whatever its name, their start or end."""
    if field := settled.fields.get(name):
        return name.endswith("ids") and names_prompt_or_answer(name) and not field.shape
    if not (name in settled.rest or names_prompt_or_answer(name) or names_position(name)):
        return False
    parts = list(map(as_numbers, settled.rest[name] if name in settled.rest else sample.field(name)))
    if parts[0] is None or parts[0].dtype.kind not in "iu":
        return False
    ids = settled.values["input_ids"]
    if names_position(name) and not parts[0].ndim:
        rows = zip(parts, ids.lengths.tolist(), strict=True)
        return any(part is not None and not part.ndim and 0 < part < length for part, length in rows)
    return names_prompt_or_answer(name) or all(map(_starts_or_ends, parts, ids))


def _starts_or_ends(part: Array | None, ids: Array) -> bool:
    if part is None or part.ndim != 1 or not 0 < len(part) < len(ids):
        return False
    return np.array_equal(part, ids[: len(part)]) or np.array_equal(part, ids[-len(part) :])


def fixed_names(kind: str | None, fields: Mapping[str, Field]) -> set[str]:
    """The fields that padding is no part of, even where they are as long as the padded ids."""
    names = {"seq_lengths", "spans", *(name for name, field in fields.items() if not field.is_per_token)}
    if kind is None:
        return names
    decoded = {sequence.name for sequence in KINDS[kind].sequences if sequence.is_decoded}
    return names | {name for name, field in {**KINDS[kind].fields, **fields}.items() if field.sequence in decoded}


def rows_aligned(name: str, settled: Settled) -> Array:
    """For each row, whether a column that was left over has a number or an array for each token."""
    column = settled.rest[name]
    counts = lengths_of(column)
    is_aligned = np.zeros(len(counts), bool)
    for sequence in KINDS[settled.kind].sequences:
        if sequence.may_have(name) and name not in BY_PRODUCTS:
            is_aligned |= (counts == settled.values[sequence.ids].lengths) & (counts > 1)
    return is_aligned


def _settled(columns: Columns, kind: str | None, known: Mapping[str, Field], options: ReadOptions) -> Settled:
    own_lists = [name for name, alignment in options.align.items() if alignment == "list"]
    fixed = {*fixed_names(kind, known), *own_lists}
    strip_padding(columns, fixed)
    rewrite_trl(columns, fixed)
    for name in LABELS:
        if name in columns and any(isinstance(label, str) for label in columns[name]):
            columns[name] = [0] * len(columns[name])  # Names of classes, which are numbered later.
    if any(depth(row) == 1 and IGNORE in row for row in columns.get("labels", ())):  # Tokens' labels, even as floats.
        make_whole(columns, ["labels"])
    extras = [name for name in options.keep if name in columns]
    align: dict[str, Alignment] = {name: value for name, value in options.align.items() if name in columns}
    settled = settle(columns, kind, extras=extras, align=align, known=known, strict=True)
    if settled.is_joined:
        raise DataError("these rows are windows, which overlap", "Prepare the rows that they were made of.")
    # Rows that are not stored can't be looked at again, so here a hint that a field follows the tokens is enough.
    undecided = settled.rest.keys() - {*align, *extras, *known, *LABELS}
    if hinted := [name for name in undecided if _seems_aligned(rows_aligned(name, settled))]:
        align |= dict.fromkeys(hinted, "target")
        return settle(columns, kind, extras=extras, align=align, known=known, strict=True)
    return settled


def _seems_aligned(rows: Array) -> bool:
    return bool(rows[0] or 2 * rows.sum() >= len(rows))


def _stored_fields(settled: Settled, known: Mapping[str, Field]) -> dict[str, Field]:
    rules = KINDS[settled.kind]
    fields = {name: _narrowed(name, field, settled.values[name]) for name, field in settled.fields.items()}
    for name, column in settled.rest.items():
        if name in SCALARS:
            fields[name] = SCALARS[name]
        elif name == "labels" and lengths_of(column)[0] >= 0:  # Such as several scores a row.
            fields[name] = Field("float32", "list", shape=read_lists(name, column).values.shape[1:])
    recorded = {name: field for name, field in known.items() if name not in rules.fields}
    declared = {**rules.fields, **recorded}
    return declared | {name: field for name, field in fields.items() if name not in declared}


def _narrowed(name: str, field: Field, rows: Ragged) -> Field:
    """Whole numbers take 32 bits, unless the first records need more."""
    if name.endswith("token_type_ids"):
        return field._replace(dtype="uint8")
    if field.dtype == "int64" and np.array_equal(rows.values, rows.values.astype(np.int32)):
        return field._replace(dtype="int32")
    return field
