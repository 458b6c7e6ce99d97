"""A transformers cache whose rows come and go, and which is written in place.

To the model it is an ordinary batch that is padded on the left. So whatever counts in columns (a sliding window, ALiBi,
flash attention's unpadding) works as it does in transformers' own `generate`.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import torch
from transformers import Cache, DynamicCache, DynamicLayer, PreTrainedConfig
from transformers.cache_utils import DynamicSlidingWindowLayer

from tokenway.core.ragged import Array


class Runs(NamedTuple):
    """Where some runs of tokens start."""

    rows: Array
    columns: Array


class _Layer(DynamicLayer):  # type: ignore[misc]
    """Keys and values of `[rows, heads, columns, size]`, of which a forward pass sees a part."""

    def __init__(self, window: int | None) -> None:
        super().__init__()
        self.is_sliding, self.sliding_window = window is not None, window
        self.buffers: list[torch.Tensor] = []
        self.shape = (0, 0)
        self.rows, self.start, self.length = slice(0), 0, 0

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *args: object, **kwargs: object
    ) -> tuple[torch.Tensor, torch.Tensor]:
        if not self.buffers:
            self.buffers, self.is_initialized = [self.blank(key_states), self.blank(value_states)], True
        count = key_states.shape[2]
        seen, skipped = self.get_mask_sizes(count)
        first = self.start + skipped
        keys, values = (buffer[self.rows, :, first : first + seen] for buffer in self.buffers)
        keys[:, :, -count:], values[:, :, -count:] = key_states, value_states
        self.length += count
        return keys, values

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        skipped = 0 if self.sliding_window is None else max(self.length - self.sliding_window + 1, 0)
        return self.length + query_length - skipped, skipped

    def get_seq_length(self) -> int:
        return self.length

    def blank(self, like: torch.Tensor) -> torch.Tensor:
        """Zeros, since a NaN in the padding would get through the mask."""
        return like.new_zeros(self.shape[0], like.shape[1], self.shape[1], like.shape[3])


class RowCache(Cache):  # type: ignore[misc]
    """Holds `shape` rows and columns of every layer. `show` chooses what the next forward pass sees."""

    layers: list[_Layer]

    def __init__(self, config: PreTrainedConfig) -> None:
        usual = DynamicCache(config=config).layers
        if {type(layer) for layer in usual} - {DynamicLayer, DynamicSlidingWindowLayer}:
            raise TypeError("the model's layers keep more than a key and a value for each token")
        super().__init__(layers=[_Layer(getattr(layer, "sliding_window", None)) for layer in usual])
        self.shape = (0, 0)

    def show(self, rows: slice, start: int, stop: int) -> None:
        """These columns are the past, and the pass writes after them."""
        for layer in self.layers:
            layer.rows, layer.start, layer.length = rows, start, stop - start

    def resize(self, shape: tuple[int, int], rows: int, old: slice, new: slice) -> None:
        """Keep the first rows, and move their columns. One buffer at a time, so that memory is not doubled."""
        self.shape = shape
        for layer in self.layers:
            layer.shape = shape
            for index, buffer in enumerate(layer.buffers):
                layer.buffers[index] = layer.blank(buffer)
                layer.buffers[index][:rows, :, new] = buffer[:rows, :, old]

    def zero(self, row: int) -> None:
        for layer in self.layers:
            for buffer in layer.buffers:
                buffer[row] = 0

    def copy(self, sources: Runs, targets: Runs, counts: Array) -> None:
        """Runs may overlap. However many there are, a buffer takes two operations."""
        if not (total := int(np.sum(counts))):
            return
        within = np.arange(total) - np.repeat(np.cumsum(counts) - counts, counts)
        rows = np.stack([sources.rows, targets.rows]).repeat(counts, axis=1)
        columns = np.stack([sources.columns, targets.columns]).repeat(counts, axis=1) + within
        indices: dict[tuple[int, torch.device], torch.Tensor] = {}
        for buffer in (buffer for layer in self.layers for buffer in layer.buffers):
            _, heads, width, size = buffer.shape
            if (heads, buffer.device) not in indices:
                flat = (rows[:, None] * heads + np.arange(heads)[:, None]) * width + columns[:, None]
                indices[heads, buffer.device] = torch.from_numpy(flat.reshape(2, -1)).to(buffer.device)
            source, target = indices[heads, buffer.device]
            vectors = buffer.view(-1, size)
            vectors.index_copy_(0, target, vectors.index_select(0, source))
