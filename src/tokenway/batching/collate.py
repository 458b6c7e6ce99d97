"""The one collator: located rows to a batch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from tokenway.batching.gather import ITEM_TYPES, gather_padded
from tokenway.batching.listed import ListedRows
from tokenway.core.batch import IGNORE, Batch
from tokenway.core.errors import DataError, check_choice, check_int, check_options
from tokenway.core.ragged import Array
from tokenway.core.rows import Spans

_OUTPUTS = ("input_ids", "attention_mask", "labels", "position_ids")


def collate(rows: Sequence[Mapping[str, Any]], pad_id: int = 0, **options: Any) -> Batch:
    """A batch from dicts of `input_ids` and, if not every token is trained, `labels`. Options are `Collator`'s."""
    collator = Collator.from_options({"pad_id": pad_id, **options})
    listed = ListedRows(rows)
    indices = np.arange(len(listed))
    located = listed.locate(indices)
    collator.check(located, indices)
    return collator.gather(located, indices, int(listed.count_trained(indices).sum()))


@dataclass(frozen=True, kw_only=True)
class Collator:
    """Makes int64 `[B, L]` `input_ids`, `attention_mask` and `labels` (unshifted; -100 on padding).

    Attributes:
        padding_side: `left` also gives `position_ids`, since a model would count positions from the padding.
        pad_to_multiple_of: L is the longest row, rounded up to a multiple of this.
        return_tensors: `np` or `pt`.
    """

    pad_id: int
    layout: str = "padded"
    padding_side: str = "right"
    pad_to_multiple_of: int = 1
    return_tensors: str = "np"

    def __post_init__(self) -> None:
        object.__setattr__(self, "pad_id", check_int("pad_id", self.pad_id))
        check_choice("layout", self.layout, ("padded",))
        check_choice("padding_side", self.padding_side, ("right", "left"))
        check_int("pad_to_multiple_of", self.pad_to_multiple_of, 1, 1 << 24)
        check_choice("return_tensors", self.return_tensors, ("np", "pt"))

    @classmethod
    def from_options(cls, options: Mapping[str, Any], others: Sequence[str] = ()) -> Collator:
        """None means the default. `others` are the caller's own options, to suggest for a misspelt one."""
        check_options(options, [*(field.name for field in fields(cls)), *others])
        return cls(**{name: value for name, value in options.items() if value is not None or name == "pad_id"})

    def check(self, located: Mapping[str, Spans], rows: Array) -> None:
        """What `gather` relies on, checked once for any number of batches."""
        assert all(spans.dtype == ITEM_TYPES[spans.dtype.itemsize] for spans in located.values())
        ids = located["input_ids"].lengths
        labels = located.get("labels", located["input_ids"]).lengths
        for bad in np.flatnonzero((ids != labels) | (ids == 0))[:1]:
            cause = f"it has {ids[bad]} input_ids" + (f" and {labels[bad]} labels" if "labels" in located else "")
            raise DataError(cause, "Give each row at least one token, and one label a token.", f"row {rows[bad]}")

    def gather(self, located: Mapping[str, Spans], rows: Array, num_items: int) -> Batch:
        ids = located["input_ids"]
        labels = located.get("labels", ids)
        lengths = ids.lengths.copy()
        width = -(-int(lengths.max()) // self.pad_to_multiple_of) * self.pad_to_multiple_of
        pad_left = self.padding_side == "left"
        out = np.empty((3 + pad_left, len(lengths), width), np.int64)
        id_size, label_size = ids.dtype.itemsize, labels.dtype.itemsize
        gather_padded(ids.addresses, id_size, labels.addresses, label_size, lengths, self.pad_id, pad_left, out)
        batch = Batch.of(dict(zip(_OUTPUTS, out, strict=False)), rows=rows, lengths=lengths, num_items=num_items)
        return batch.tensors() if self.return_tensors == "pt" else batch

    def filler(self, num_items: int) -> Batch:
        """One row with no trained token. It has one visible token, since attention over none gives NaN."""
        located = ListedRows([{"input_ids": [self.pad_id], "labels": [IGNORE]}]).locate(np.arange(1))
        return self.gather(located, np.array([-1]), num_items)
