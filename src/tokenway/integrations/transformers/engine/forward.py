"""Calling a model, and what its config says of its size and limits."""

from __future__ import annotations

import contextlib
import inspect
import sys
from collections.abc import Iterator, Sequence
from typing import Literal

import torch
from transformers import Cache, PreTrainedConfig, PreTrainedModel

from tokenway.batching.collate.collate import collate
from tokenway.core.errors import DataError
from tokenway.core.ragged import Array

MOST_ROWS = 512  # More are no faster, and each has a row of logits.
_CACHE_BYTES_ON_CPU = 2 << 30
_PASS_TOKENS_ON_CPU, _PASS_TOKENS_ON_DEVICE = 1024, 8192


class Forward:
    """A model's forward pass, which gives logits, or with `hidden` the last hidden states.

    Attributes:
        known_ids: the size of its table of embeddings.
        positions: the most tokens that a sequence can have.
        reach: the most tokens that a sequence can have without changing its batch-mates, or being changed by padding.
        pass_tokens: the most tokens of several prompts to read in one pass.
    """

    def __init__(self, model: PreTrainedModel, *, hidden: bool = False) -> None:
        # A wrapper, such as PEFT's or torch.compile's, doesn't show the arguments.
        inner = next((module for module in model.modules() if isinstance(module, PreTrainedModel)), model)
        self.model, self._call, self._is_hidden = model, inner.base_model if hidden else model, hidden
        self.config, self.device = model.config.get_text_config(decoder=True), model.device
        self._takes = set(inspect.signature(inner.forward).parameters)
        self.positions: int = max(getattr(self.config, "max_position_embeddings", None) or 0, 0) or sys.maxsize
        self.is_seq2seq: bool = model.config.is_encoder_decoder
        self.known_ids = len(model.get_input_embeddings().weight)
        self.reach = self._reach()
        self.pass_tokens = _PASS_TOKENS_ON_CPU if self.device.type == "cpu" else _PASS_TOKENS_ON_DEVICE

    @property
    def counts_padding(self) -> bool:
        """It has positions, and can't be told where a row starts."""
        return self.positions < sys.maxsize and "position_ids" not in self._takes

    def check_ids(self, ids: Array) -> None:
        if (largest := int(ids.max())) >= self.known_ids:
            raise DataError(
                f"it holds id {largest}, and the model has {self.known_ids}", "Use the model's own tokenizer."
            )

    def default_budget(self) -> int:
        """The tokens whose keys and values take 2 GiB on the CPU, or half of an accelerator's free memory."""
        config, free = self.config, _CACHE_BYTES_ON_CPU
        if self.device.type in ("cuda", "xpu"):  # The others can't say.
            memory = torch.accelerator
            unused = memory.memory_reserved(self.device) - memory.memory_allocated(self.device)
            free = (memory.get_memory_info(self.device)[0] + unused) // 2
        if config.is_heterogeneous:
            size = sum(map(self._key_size, config.per_layer_config))
        else:
            size = self._key_size(config) * (getattr(config, "num_hidden_layers", None) or 1)
        return max(int(free // (2 * size * self.model.dtype.itemsize)), 1)

    def after(self, cache: Cache, ids: Sequence[Sequence[int]], lengths: Sequence[int], kept: int) -> torch.Tensor:
        """Read `[rows, n]` ids, which end rows of these lengths. Gives the outputs of the last `kept` columns."""
        sent = torch.tensor([[length, *row] for length, row in zip(lengths, ids, strict=True)])
        sent = sent.to(self.device, non_blocking=True)
        positions = sent[:, :1] + torch.arange(-max(lengths), 0, device=self.device)
        inputs = {"input_ids": sent[:, 1:].contiguous()}
        if "position_ids" in self._takes:
            inputs["position_ids"] = positions[:, -len(ids[0]) :].clamp(min=0)
        if min(lengths) < max(lengths):  # Without a mask, attention takes its fastest kernel.
            inputs["attention_mask"] = (positions >= 0).long()
        return self._outputs(kept, **inputs, cache=cache, use_cache=True)

    def whole(self, ids: Sequence[Sequence[int]], kept: int = 0) -> torch.Tensor:
        """The outputs at every position of `[rows, n]` ids, or at the last `kept`, with no cache."""
        tensor = torch.tensor(ids, device=self.device)
        return self._outputs(kept, input_ids=tensor, attention_mask=torch.ones_like(tensor), use_cache=False)

    def padded(self, prompts: Sequence[Sequence[int] | Array]) -> dict[str, object]:
        """The prompts as arguments of transformers' `generate`."""
        pad_id = self.model.generation_config.pad_token_id
        pad_id = pad_id if pad_id in range(self.known_ids) else 0
        side: Literal["left", "right"] = "right" if self.is_seq2seq else "left"
        batch = collate([{"input_ids": ids} for ids in prompts], pad_id, kind="sentences", padding_side=side)
        tensors = batch.to(self.device)
        return {"input_ids": tensors["input_ids"], "attention_mask": tensors["attention_mask"], "pad_token_id": pad_id}

    def _outputs(self, kept: int, **inputs: object) -> torch.Tensor:
        if "logits_to_keep" in self._takes and not self._is_hidden:
            inputs["logits_to_keep"] = kept
        outputs = self._call(**inputs, return_dict=True)
        values: torch.Tensor = outputs.last_hidden_state if self._is_hidden else outputs.logits
        return values[:, -kept:]

    def _key_size(self, layer: PreTrainedConfig) -> int:
        width: int = self.model.get_input_embeddings().weight.shape[1]
        heads = getattr(layer, "num_key_value_heads", None)
        return heads * (getattr(layer, "head_dim", None) or width // layer.num_attention_heads) if heads else width

    def _reach(self) -> int:
        """These show only in long rows, so no trial finds them: LongRoPE chooses its frequencies by a batch's longest
        row, and temperature tuning and attention to chosen blocks count columns.
        """
        rope = getattr(self.config, "rope_parameters", None) or {}
        kinds = [kind for kind in (rope, *rope.values()) if isinstance(kind, dict)]
        limits = [kind["original_max_position_embeddings"] for kind in kinds if kind.get("rope_type") == "longrope"]
        if getattr(self.config, "attn_temperature_tuning", False):
            limits.append(self.config.floor_scale - 1)
        if block := getattr(self.config, "index_block_size", None):
            limits.append(block * self.config.index_topk_blocks)
        return int(min([self.positions, *limits]))


@contextlib.contextmanager
def without_dropout(*models: torch.nn.Module) -> Iterator[None]:
    """A model in the middle of training goes back to it afterwards."""
    training = [module for model in set(models) for module in model.modules() if module.training]
    try:
        for module in training:
            module.training = False
        yield
    finally:
        for module in training:
            module.training = True
