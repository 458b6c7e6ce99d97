"""A cache layer that is not copied for each new token."""

from __future__ import annotations

import torch
from transformers import Cache, DynamicLayer

_LEAST_SLACK = 64


def columns_with_slack(needed: int) -> int:
    """Enough that the whole cache is copied only now and then."""
    return needed + max(needed // 8, _LEAST_SLACK)


def grow_in_place(cache: Cache | None) -> None:
    """Change the plain layers of a cache that is still empty."""
    cache = getattr(cache, "self_attention_cache", cache)
    if isinstance(cache, Cache) and not cache.offloading:
        cache.layers = [_GrowingLayer() if type(layer) is DynamicLayer else layer for layer in cache.layers]


class _GrowingLayer(DynamicLayer):  # type: ignore[misc]
    """Its keys and values are the first columns of larger buffers."""

    keys: torch.Tensor
    values: torch.Tensor

    def __init__(self) -> None:
        super().__init__()
        self._buffers: list[torch.Tensor] = []

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *args: object, **kwargs: object
    ) -> tuple[torch.Tensor, torch.Tensor]:
        start = self.get_seq_length()
        stop = start + key_states.shape[2]
        if not start:
            self.lazy_initialization(key_states, value_states)
            self.keys, self.values, self._buffers = key_states[:, :, :0], value_states[:, :, :0], []
        if not self._buffers or stop > self._buffers[0].shape[2]:
            more = (0, 0, 0, columns_with_slack(stop) - start)
            self._buffers = [torch.nn.functional.pad(old, more).contiguous() for old in (self.keys, self.values)]
        self._show(stop)
        self.keys[:, :, start:], self.values[:, :, start:] = key_states, value_states
        return self.keys, self.values

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        if length := self.get_seq_length():
            self._buffers = [buffer.index_select(0, beam_idx.to(buffer.device)) for buffer in self._buffers]
            self._show(length)

    def _show(self, length: int) -> None:
        self.keys, self.values = self._buffers[0].narrow(2, 0, length), self._buffers[1].narrow(2, 0, length)
