"""What a model is called with."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping
from types import ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np

from tokenway.core.errors import DataError, import_extra
from tokenway.core.ragged import Array, Ragged

if TYPE_CHECKING:
    import torch
    from typing_extensions import TypeVar

    ArrayT = TypeVar("ArrayT", default=Array)  # Before Python 3.13, only type checkers know of defaults.
else:
    from typing import TypeVar

    ArrayT = TypeVar("ArrayT")


@functools.cache
def _torch() -> ModuleType:
    return import_extra("torch", "torch", "A batch of tensors")


class Losses(NamedTuple):
    """What an overflow rule took away. `tokens` counts those of both dropped and cut rows."""

    dropped_rows: int = 0
    cut_rows: int = 0
    tokens: int = 0

    @classmethod
    def total(cls, parts: Iterable[Losses]) -> Losses:
        return cls(*map(sum, zip(*parts, strict=True)))


def without_padding(prompts: ArrayT) -> ArrayT | list[Array]:
    """Each row's real ids, if given `input_ids` with their `attention_mask`; anything else as it is."""
    if not isinstance(prompts, Mapping) or not prompts.keys() >= {"input_ids", "attention_mask"}:
        return prompts
    ids, mask = (Ragged.from_ids(prompts[name], name) for name in ("input_ids", "attention_mask"))
    if not np.array_equal(ids.offsets, mask.offsets):
        raise DataError("input_ids and attention_mask differ in shape", "Give a mask value for each id.")
    return list(ids.select(mask.values != 0))


def positions_of(mask: Array) -> Array:
    """Each real token's position in its row, on whichever side the padding is. Padding gets 0."""
    return (mask.cumsum(axis=-1) - 1) * mask


class Batch(dict[str, ArrayT]):
    """One batch: a dict of exactly the model's inputs, so you can call `model(**batch)`. All else is an attribute.

    It holds NumPy arrays or torch tensors, and in some layouts a few plain settings, such as `use_cache`.

    Attributes:
        rows: int64 `[B]`, each row's index in what the loader was given; -1 for filler.
        lengths: int64 `[B]`, each row's length without padding. Unpacked pairs have `[2B]`: chosen, then rejected.
            Retrieval rows have those of the queries, then those of the passages. Multiple choice has
            `[B, choices]`, with 0 for a choice that its row lacks.
        sequence_lengths: int64, the length of each sequence in the batch. A pack holds several.
        num_items: the tokens that the loss covers in the whole optimizer step, over all ranks.
        ends_step: the optimizer steps after this batch. Only a loader's `accumulation` makes it False.
        extras: the fields that are not for the model, with a value for each example or, shaped like the ids, for each
            token. `batch[name]` finds them too.
        losses: what `collate` dropped or cut to make this batch. A loader keeps its own count.
        bfloat16_masks: the inputs that become bfloat16 as tensors. NumPy has no such dtype, so they wait as float32.
    """

    # There is no `__init__`, since torch and accelerate rebuild a mapping as `type(batch)(items)`.
    rows: Array
    lengths: Array
    sequence_lengths: Array
    num_items: int
    extras: dict[str, object] = {}  # noqa: RUF012  The collator gives each batch its own.
    losses = Losses()
    ends_step = True
    bfloat16_masks: tuple[str, ...] = ()

    def __missing__(self, name: str) -> ArrayT:
        return cast("ArrayT", self.extras[name])

    def add_settings(self, settings: Mapping[str, object]) -> None:
        """Adds inputs of the model's that need not be arrays."""
        self.update(settings)  # type: ignore[arg-type]

    def to(self, device: torch.device | str | int, *, non_blocking: bool = False) -> Batch[torch.Tensor]:
        """A batch of torch tensors on `device`. On the CPU they share this batch's memory."""
        return self.tensors()._map(_torch().Tensor, lambda tensor: tensor.to(device, non_blocking=non_blocking))

    def pin_memory(self) -> Batch[torch.Tensor]:
        """A batch of torch tensors in page-locked memory, from which `to(device, non_blocking=True)` need not wait."""
        return self.tensors()._map(_torch().Tensor, lambda tensor: tensor.pin_memory())

    def tensors(self) -> Batch[torch.Tensor]:
        """A batch of torch tensors that share this batch's memory."""
        batch = self._map(np.ndarray, _torch().from_numpy)
        if self.bfloat16_masks:
            masks = {name: batch[name] for name in self.bfloat16_masks if name in batch}
            batch.add_settings(_convert_values(masks, _torch().Tensor, _torch().Tensor.bfloat16))
        return batch

    def _map(self, kind: type, convert: Callable[[torch.Tensor], torch.Tensor]) -> Batch[torch.Tensor]:
        batch: Batch[torch.Tensor] = Batch(self)  # type: ignore[arg-type]
        _convert_values(batch, kind, convert)
        vars(batch).update(vars(self))
        if self.extras:
            batch.extras = _convert_values(dict(self.extras), kind, convert)
        return batch


def _convert_values(values: dict[str, Any], kind: type, convert: Callable[[Any], object]) -> dict[str, object]:
    """Converts those of type `kind`, in place. A dict among them is replaced by a converted copy.

    Neighbours that are one array stay one, since TransformerEngine compares its boundaries by identity.
    """
    previous = converted = None
    for name, value in values.items():
        if isinstance(value, kind):
            if value is not previous:
                previous, converted = value, convert(value)
            values[name] = converted
        elif type(value) is dict:
            values[name] = _convert_values(dict(value), kind, convert)
    return values
