"""What a model is called with."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tokenway.core.errors import import_extra
from tokenway.core.ragged import Array

IGNORE = -100  # The label of a token that is not trained.


class Batch(dict[str, Any]):
    """A dict of exactly the model's inputs, so `model(**batch)` is right. All else is an attribute.

    Attributes:
        rows: int64 `[B]`, each row's index in what the loader was given; -1 for filler.
        lengths: int64 `[B]`, each row's length without padding.
        num_items: the tokens that the loss covers in the whole step, over all ranks.
    """

    rows: Array
    lengths: Array
    num_items: int

    @classmethod
    def of(cls, inputs: Mapping[str, Any], *, rows: Array, lengths: Array, num_items: int) -> Batch:
        # Not `__init__`: torch and accelerate rebuild a mapping as `type(batch)(items)`.
        batch = cls(inputs)
        batch.rows, batch.lengths, batch.num_items = rows, lengths, num_items
        return batch

    def to(self, device: Any, *, non_blocking: bool = False) -> Batch:
        """A batch of torch tensors on `device`. On the CPU they share this batch's memory."""
        return self.tensors()._map(lambda value: value.to(device, non_blocking=non_blocking))

    def tensors(self) -> Batch:
        """A batch of torch tensors that share this batch's memory."""
        torch = import_extra("torch", "torch", "A batch of tensors")
        return self._map(lambda value: torch.from_numpy(value) if isinstance(value, np.ndarray) else value)

    def _map(self, convert: Callable[[Any], Any]) -> Batch:
        batch = Batch({name: convert(value) for name, value in self.items()})
        vars(batch).update(vars(self))
        return batch
