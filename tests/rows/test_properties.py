"""For any fields, view, overflow rule and layout: every value is beside its token, and kept plus counted is given.

No token comes twice in the rows, and each value is computed from its token, so a batch shows where all went.
"""

import dataclasses
import itertools
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import tokenway as tw
from tests.stores import schema_of, write_store
from tokenway.rows.fields import Field
from tokenway.rows.kinds import KINDS

SEEDED = settings(
    derandomize=True, database=None, deadline=None, max_examples=12, suppress_health_check=list(HealthCheck)
)
FIRST_TOKEN = 10
LIMIT = 8


class Column(NamedTuple):
    name: str
    shape: tuple
    is_float: bool
    align: str
    is_extra: bool
    pad: int

    def of(self, tokens):
        """Its values for these tokens, or its padding where there is none."""
        tokens = np.asarray(tokens)[(..., *[None] * len(self.shape))]
        values = 10 * tokens + np.arange(np.prod(self.shape, dtype=int)).reshape(self.shape) + self.is_float / 2
        return np.where(tokens > 0, values, self.pad).astype(np.float32 if self.is_float else np.int64)


@st.composite
def columns(draw):
    shapes, aligns = st.sampled_from([(), (1,), (3,), (2, 2)]), st.sampled_from(["input", "target"])
    return [
        Column(
            name, draw(shapes), draw(st.booleans()), draw(aligns), draw(st.booleans()), draw(st.sampled_from([0, -7]))
        )
        for name in ("a", "b")[: draw(st.integers(1, 2))]
    ]


class Data:
    """Rows of one kind, with `columns` beside each sequence but a decoder's target."""

    def __init__(self, draw, kind, columns):
        if kind == "seq2seq":  # Where the lengths agree, a target would go with the decoder's tokens.
            columns = [column._replace(align="input") for column in columns]
        self.kind, self.columns, self.tokens, self._draw = kind, columns, [], draw
        self.sequences = [sequence for sequence in KINDS[kind].sequences if not sequence.is_decoded]
        self.fields = {
            sequence.prefix + column.name: (sequence, column) for sequence in self.sequences for column in columns
        }
        # Two rows always fit, so that no rule leaves either half of the rows with nothing.
        self.rows = [self._row(3 if number < 2 else 14) for number in range(draw(st.integers(4, 9)))]

    def _ids(self, most):
        start = FIRST_TOKEN + len(self.tokens)
        ids = list(range(start, start + self._draw(st.integers(3, most))))
        self.tokens += ids
        return ids

    def _row(self, most):
        row = {}
        for sequence in KINDS[self.kind].sequences:
            if sequence.lengths:
                parts = [self._ids(most) for _ in range(self._draw(st.integers(0 if sequence.prefix else 2, 3)))]
                ids, row[sequence.lengths] = list(itertools.chain(*parts)), list(map(len, parts))
            else:
                ids = self._ids(most)
            row[sequence.ids] = ids
            prompt = self._draw(st.integers(1, max(len(ids) - 1, 1)))
            if sequence.labels and not sequence.is_decoded:
                row[sequence.labels] = [-100] * prompt + ids[prompt:]
            if self.kind == "prefix_lm":
                row["token_type_ids"] = [0] * prompt + [1] * (len(ids) - prompt)
        if self.kind in ("classification", "multiple_choice"):
            row["labels"] = 1
        return row | {name: column.of(row[sequence.ids]) for name, (sequence, column) in self.fields.items()}

    def source(self, folder, is_stored):
        if not is_stored:
            align = {name: column.align for name, (_, column) in self.fields.items()}
            return tw.subset(self.rows, slice(None), kind=self.kind, align=align)
        schema = schema_of(self.kind, special_ids=(1,))
        fields = {
            name: Field("float64" if column.is_float else "int32", column.align, sequence.name, column.shape)
            for name, (sequence, column) in self.fields.items()
        }
        return write_store(Path(folder), self.rows, dataclasses.replace(schema, fields=schema.fields | fields), 4)

    def options(self):
        return {
            "extras": [name for name, (_, column) in self.fields.items() if column.is_extra],
            "pad_values": {name: column.pad for name, (_, column) in self.fields.items()},
            "model": {"model_type": "bert"} if self.kind == "tagging" else None,
        }


def view_of(name, draw, source, rule):
    """A view that holds each of the source's tokens at most once, and the tokens that it needs beyond its rows."""
    halves = [tw.subset(source, slice(start, None, 2)) for start in (0, 1)]
    if name == "windows":
        switches = {key: draw(st.booleans()) for key in ("reset_position_ids", "eod_mask_loss", "keep_tail")}
        return tw.windows(source, LIMIT, **switches), not switches["keep_tail"]
    if name == "pack":
        return tw.pack(source, LIMIT, overflow=rule), 0
    if name == "mixed packs":
        return tw.mix([tw.pack(half, LIMIT, overflow=rule) for half in halves]), 0
    if name == "mix":
        return tw.mix(halves), 0
    return (source if name == "plain" else tw.subset(source, slice(None), seed=1)), 0


def check_batch(data, batch):
    """Returns the batch's tokens."""
    is_shifted = data.kind == "prefix_lm" or ("tokens" in batch and KINDS[data.kind].is_causal)
    found = [batch["labels"][batch["labels"] > 0]] if data.kind == "seq2seq" else []
    for prefix in {""} if KINDS[data.kind].is_stacked else {sequence.prefix for sequence in data.sequences}:
        ids = batch.get("tokens", batch.get(f"{prefix}input_ids"))
        if ids is None:
            assert not batch["negative_counts"].any()
            continue
        found.append(ids[(ids > 0) & (batch.lengths[..., None] > 0 if ids.ndim == 3 else True)])
        for column in data.columns:
            values = batch[prefix + column.name]
            assert (prefix + column.name in batch) != column.is_extra
            assert values.shape == (*ids.shape, *column.shape) and values.dtype == column.of([1]).dtype
            if not (is_shifted and column.align == "target"):
                assert (values == column.of(ids)).all()
                continue
            is_trained = batch["labels"] > 0
            assert (values[is_trained] == column.of(batch["labels"][is_trained])).all()
            assert (values[ids == 0] == column.pad).all()
            assert not (values == column.of(ids))[ids > 0].any()
    return np.concatenate(found).tolist()


LAYOUTS = [{}, {"padding_side": "left"}, {"mask_4d": True}]
LINES = [{"layout": "flat"}, {"layout": "megatron"}, {"layout": "megatron", "packed": True}]
SLICED = [{"layout": "megatron", "packed": True, "cp_size": 2}]
CASES = [
    *itertools.product(["plain", "shuffled", "mix", "pack", "mixed packs", "windows"], ["text"]),
    *itertools.product(["mix", "mixed packs"], ["chat", "preference", "prefix_lm", "tagging"]),
    *itertools.product(["mix"], ["classification", "seq2seq", "retrieval", "multiple_choice", "stepwise"]),
]


@pytest.mark.parametrize(("name", "kind"), CASES)
@SEEDED
@given(st.data(), columns(), st.booleans())
def test_values_stay_beside_their_tokens_and_every_token_is_kept_or_counted(name, kind, choices, columns, is_stored):
    draw, rules = choices.draw, KINDS[kind]
    data = Data(draw, kind, columns)
    can_truncate = is_stored or rules.has_turns
    rule = draw(st.sampled_from(["drop", "cut", *["truncate"] * can_truncate, *["split"] * rules.can_split]))
    with tempfile.TemporaryDirectory() as folder:
        view, last_label = view_of(name, draw, data.source(folder, is_stored), rule)
        for layout in LAYOUTS + (LINES + SLICED) * rules.can_pack:
            options = {"layout": "padded"} | layout | data.options()
            if not getattr(view, "length", None) and "cp_size" not in layout:
                options |= {"length": LIMIT, "overflow": rule}
            kept = []
            for rank in range(layout.get("cp_size", 1)):
                loader = tw.Loader(view, 3, fill=rules.can_ignore_row, cp_rank=rank, **options)
                kept += [token for batch in loader for token in check_batch(data, batch)]
            assert len(set(kept)) == len(kept) and set(kept) <= set(data.tokens)
            assert len(kept) + loader.losses.tokens + last_label == len(data.tokens)


@pytest.mark.parametrize(("name", "kind"), CASES)
@settings(SEEDED, max_examples=8)
@given(st.data(), columns())
def test_a_views_rows_as_dicts_collate_to_its_batches(name, kind, choices, columns):
    data = Data(choices.draw, kind, [column._replace(pad=0) for column in columns])
    view, _ = view_of(name, choices.draw, data.source(None, is_stored=False), "cut")
    options = data.options() | choices.draw(st.sampled_from(LAYOUTS[:1] + LINES * KINDS[kind].can_pack))
    for batch in tw.Loader(view, 3, **options):
        again = tw.collate([view[row] for row in batch.rows], **options)
        np.testing.assert_equal((dict(again), again.extras), (dict(batch), batch.extras))
