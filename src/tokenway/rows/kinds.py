"""The kinds of row. Code asks this table what a kind is like, and never compares a kind's name."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from tokenway.rows.fields import IGNORE, KEPT_JSON, KEPT_TEXT, TOKEN_TYPES, Field, TokenSequence

KindName = Literal[
    "text",
    "chat",
    "kto",
    "preference",
    "classification",
    "regression",
    "sentences",
    "tagging",
    "spans",
    "seq2seq",
    "prefix_lm",
    "retrieval",
    "multiple_choice",
    "choices",
    "question_answering",
    "multi_label",
    "stepwise",
]


@dataclass(frozen=True, kw_only=True)
class Kind:
    """What rows of one kind hold, and what may be done with them.

    Attributes:
        fields: those that every row has, in the dtypes that a store gives them unless the ids fit a smaller one.
        loss: what it counts. `ids`: every token. `labels`: the tokens with a label. `types`: the tokens whose type is
            not 0; the others are a prefix that sees itself whole, and the model expects shifted labels. `row`: each
            row once. `none`: nothing, as the rows have no targets.
        target: the field that holds a classifier's answers, for each row, token or span.
        has_classes: that field's numbers may have names.
        is_causal: a token is predicted from those before it, so a sequence's first token never is.
        has_turns: `truncate` keeps whole answers or steps. Otherwise it keeps the special tokens.
        can_pack: several rows can share a line, so they also have the flat and megatron layouts.
        can_split: any stretch of a row is a row too, so rows can be split, and joined into windows.
        can_mask: masked-LM labels can be made for it.
        is_stacked: a batch has all its sequences in the same arrays, one after another, and not each in its own.
        mixes_as: another kind that it can be mixed with, by taking its ids as labels.
    """

    fields: Mapping[str, Field]
    sequences: tuple[TokenSequence, ...] = (TokenSequence(),)
    loss: Literal["ids", "labels", "types", "row", "none"]
    target: str | None = None
    has_classes: bool = False
    is_causal: bool = False
    has_turns: bool = False
    can_pack: bool = False
    can_split: bool = False
    can_mask: bool = False
    is_stacked: bool = False
    mixes_as: KindName | None = None

    @property
    def has_token_loss(self) -> bool:
        return self.loss in ("ids", "labels", "types")

    @property
    def can_ignore_row(self) -> bool:
        """Whether a row can be given labels that the loss leaves out."""
        return self.has_token_loss or any(field.is_scalar and field.pad == IGNORE for field in self.fields.values())

    @property
    def choice_lengths(self) -> str | None:
        """Where a row is a sequence for each of its choices, the field of their lengths."""
        return self.sequences[0].lengths

    @property
    def places(self) -> list[str]:
        """The fields that point at the first and the last token of an answer."""
        return [name for name, field in self.fields.items() if field.holds == "places"]

    @property
    def usual_fields(self) -> dict[str, Field]:
        """With the token types that a tokenizer may add: all that the first release could give the model."""
        return {"token_type_ids": TOKEN_TYPES._replace(sequence=self.sequences[0].name), **self.fields}

    @property
    def verdict(self) -> str | None:
        """A field that judges the whole row, beside its tokens' labels. The trainer's loss takes it, not the model."""
        return self.target if self.has_token_loss and self.target and self.fields[self.target].is_scalar else None


_IDS = Field("int32", holds="ids")
_LABELS = Field("int32", "target", pad=IGNORE, holds="ids")
_CLASS = Field("int32", "one", pad=IGNORE, holds="classes")
_TAGS = _LABELS._replace(holds="classes")
_PLACE = Field("int32", "one", pad=IGNORE, holds="places")
_LABELLED = (TokenSequence(labels="labels"),)
_CHOICES = (TokenSequence("choice", lengths="choice_lengths"),)
_OF_CHOICES = {
    "input_ids": _IDS._replace(sequence="choice"),
    "choice_lengths": Field("int32", "list", "choice", holds="lengths"),
}

# Rows of questions that were made from text have these too, to turn a model's places back into an answer.
WINDOW_FIELDS = {
    "question_id": KEPT_TEXT,
    "window": Field("int32", "one", is_extra=True),
    "window_text": KEPT_TEXT,
    "offset_mapping": Field("int32", "input", shape=(2,), pad=-1, is_extra=True),
    "answer_texts": KEPT_JSON,
}

KINDS: dict[str, Kind] = {
    "text": Kind(
        fields={"input_ids": _IDS},
        loss="ids",
        is_causal=True,
        can_pack=True,
        can_split=True,
        can_mask=True,
        mixes_as="chat",
    ),
    "chat": Kind(
        fields={"input_ids": _IDS, "labels": _LABELS},
        sequences=_LABELLED,
        loss="labels",
        is_causal=True,
        has_turns=True,
        can_pack=True,
    ),
    "kto": Kind(
        fields={"input_ids": _IDS, "labels": _LABELS, "label": _CLASS},
        sequences=_LABELLED,
        loss="labels",
        target="label",
        is_causal=True,
        has_turns=True,
        can_pack=True,
    ),
    "preference": Kind(
        fields={
            "chosen_input_ids": _IDS._replace(sequence="chosen"),
            "chosen_labels": _LABELS._replace(sequence="chosen"),
            "rejected_input_ids": _IDS._replace(sequence="rejected"),
            "rejected_labels": _LABELS._replace(sequence="rejected"),
        },
        sequences=(
            TokenSequence("chosen", "chosen_input_ids", "chosen_labels"),
            TokenSequence("rejected", "rejected_input_ids", "rejected_labels"),
        ),
        loss="labels",
        is_causal=True,
        has_turns=True,
        can_pack=True,
        is_stacked=True,
    ),
    "classification": Kind(fields={"input_ids": _IDS, "labels": _CLASS}, loss="row", target="labels", has_classes=True),
    "regression": Kind(fields={"input_ids": _IDS, "labels": Field("float32", "one")}, loss="row", target="labels"),
    "sentences": Kind(fields={"input_ids": _IDS}, loss="none", can_mask=True),
    "tagging": Kind(
        fields={"input_ids": _IDS, "labels": _TAGS},
        sequences=_LABELLED,
        loss="labels",
        target="labels",
        has_classes=True,
        can_pack=True,
    ),
    "spans": Kind(
        fields={"input_ids": _IDS, "spans": Field("int32", "list", shape=(3,), pad=IGNORE, holds="spans")},
        loss="row",
        target="spans",
        has_classes=True,
    ),
    "seq2seq": Kind(
        fields={"input_ids": _IDS._replace(sequence="source"), "labels": _LABELS._replace(sequence="target")},
        sequences=(TokenSequence("source"), TokenSequence("target", "labels", "labels")),
        loss="labels",
    ),
    "prefix_lm": Kind(
        fields={"input_ids": _IDS, "token_type_ids": TOKEN_TYPES}, loss="types", is_causal=True, can_pack=True
    ),
    "retrieval": Kind(
        fields={
            "query_input_ids": _IDS._replace(sequence="query"),
            "positive_input_ids": _IDS._replace(sequence="positive"),
            "negative_input_ids": _IDS._replace(sequence="negative"),
            "negative_lengths": Field("int32", "list", "negative", holds="lengths"),
        },
        sequences=(
            TokenSequence("query", "query_input_ids"),
            TokenSequence("positive", "positive_input_ids"),
            TokenSequence("negative", "negative_input_ids", lengths="negative_lengths"),
        ),
        loss="row",
    ),
    "multiple_choice": Kind(fields=_OF_CHOICES | {"labels": _CLASS}, sequences=_CHOICES, loss="row", target="labels"),
    "choices": Kind(fields=_OF_CHOICES, sequences=_CHOICES, loss="none"),
    "question_answering": Kind(
        fields={"input_ids": _IDS, "start_positions": _PLACE, "end_positions": _PLACE}, loss="row"
    ),
    "multi_label": Kind(
        fields={"input_ids": _IDS, "labels": Field("float32", "list", holds="flags")},
        loss="row",
        target="labels",
        has_classes=True,
    ),
    # Its models read from left to right, so a pack with an encoder's mask would show them the steps to come.
    "stepwise": Kind(
        fields={"input_ids": _IDS, "labels": _TAGS},
        sequences=_LABELLED,
        loss="labels",
        target="labels",
        has_classes=True,
        has_turns=True,
    ),
}
PLACES = tuple(name for kind in KINDS.values() for name in kind.places)  # Rows of another kind may have them too.
