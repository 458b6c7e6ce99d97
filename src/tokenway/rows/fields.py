"""What one field of a row is. Every stage reads these declarations, and never a field's name."""

from __future__ import annotations

import json
import math
from typing import Literal, NamedTuple

import numpy as np

from tokenway.core.errors import DataError, RowError, brief
from tokenway.core.ragged import Array, Ragged

IGNORE = -100  # The label of a token that is not trained.

Align = Literal["input", "target", "list", "one"]
Holds = Literal["ids", "classes", "flags", "numbers", "places", "spans", "lengths", "text", "json", "objects", "uneven"]


class Field(NamedTuple):
    """One column of some rows. Whatever its shape, a row's value is kept flat, as a run of `dtype`.

    Attributes:
        align: `input` and `target` have a value for each token. A target's values move wherever labels are shifted,
            and an input's stay. A `list` has a length of its own, and `one` is a single value.
        sequence: the name of the sequence that it belongs to. A `list` that names a repeated sequence has a value for
            each occurrence. Any other `list`, and a `one`, belongs to the whole row.
        shape: of each value, such as `(k,)` for a teacher's `[tokens, k]`.
        pad: what fills the places that have no value.
        is_extra: it is not for the model. It stays beside its tokens all the same.
        holds: what the values mean. `ids` are the vocabulary's; `flags` are from 0 to 1, one for each class; `places`
            count the row's tokens; `spans` are (class, first token, last token); `lengths` divide a repeated sequence;
            `text` is UTF-8, and `json` is the text of one JSON value; `objects` are a list's Python values, pickled in
            this process's memory only; `uneven` are objects too, with an item for each token but of no one shape.
    """

    dtype: str
    align: Align = "input"
    sequence: str = ""
    shape: tuple[int, ...] = ()
    pad: float = 0
    is_extra: bool = False
    holds: Holds = "numbers"

    @property
    def is_per_token(self) -> bool:
        return self.align in ("input", "target")

    @property
    def is_scalar(self) -> bool:
        """Whether each row has exactly one number."""
        return self.align == "one" and self.holds not in ("text", "json", "objects")

    @property
    def is_pickled(self) -> bool:
        return self.holds in ("objects", "uneven")

    @property
    def is_float(self) -> bool:
        """Whether it has fractions. Some tools store ids as floats, and those don't."""
        return self.dtype.startswith("float") and self.holds != "ids"

    @property
    def width(self) -> int:
        """How many flat values each token or list item takes."""
        return math.prod(self.shape)

    def value(self, flat: Array) -> Array:
        """As a row holds it: a new array in the field's shape, with whole numbers as int64."""
        if self.holds == "text":
            return np.array(flat.tobytes().decode(errors="replace"), np.dtypes.StringDType())
        if self.holds == "json":
            held = np.empty((), object)
            held[()] = json.loads(flat.tobytes()) if len(flat) else None
            return held
        values = flat.astype(flat.dtype if flat.dtype.kind == "f" else np.int64)
        return values.reshape(() if self.align == "one" else (-1, *self.shape))


TOKEN_TYPES = Field("uint8")  # The `token_type_ids` of a pair of sentences.
KEPT_TEXT = Field("uint8", "one", is_extra=True, holds="text")
KEPT_JSON = KEPT_TEXT._replace(holds="json")


class TokenSequence(NamedTuple):
    """One of the sequences of tokens that a row has.

    Attributes:
        name: such as `chosen` or `query`; empty if the row has no other.
        ids: the field of its tokens.
        labels: the field of its tokens' labels. A decoder's target is its own labels.
        lengths: for a sequence that occurs any number of times in a row, the field that lists each occurrence's length.
            Its per-token fields hold all occurrences end to end.
        fields: in a schema, all its per-token fields, `ids` first.
    """

    name: str = ""
    ids: str = "input_ids"
    labels: str | None = None
    lengths: str | None = None
    fields: tuple[str, ...] = ()

    @property
    def is_decoded(self) -> bool:
        """Whether this is what an encoder-decoder's decoder writes."""
        return self.ids == self.labels

    @property
    def prefix(self) -> str:
        """What the names of its fields start with, such as `chosen_`."""
        return "" if self.is_decoded else self.ids.removesuffix("input_ids")

    def may_have(self, field: str) -> bool:
        """Whether a field of this name may go with it. Among named sequences, it must have this one's as a word."""
        return not self.prefix or self.name in field.split("_")

    def check_lengths(self, lengths: Ragged, tokens: Array) -> None:
        """Each row's occurrences of a repeated sequence must make up exactly its `tokens`. Raises `RowError`."""
        is_wrong = lengths.sums() != tokens
        if lengths.values.min(initial=1) < 1:
            is_wrong[lengths.rows_of(np.flatnonzero(lengths.values < 1))] = True
        if is_wrong.any():
            row = int(is_wrong.argmax())
            cause = f"it has {tokens[row]} {self.ids}, in sequences of {brief(lengths[row].tolist())}"
            raise RowError(row, DataError(cause, f"Give each {self.name} a token or more, and its true length."))
