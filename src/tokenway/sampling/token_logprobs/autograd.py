"""Gradients, from logits or from hidden states and the weight of the output layer."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx, once_differentiable

from tokenway.rows.fields import IGNORE
from tokenway.sampling.token_logprobs.dispatch import differentiate, summarize
from tokenway.sampling.token_logprobs.hidden import logits_at_once, summarize_hidden
from tokenway.sampling.token_logprobs.reference import ENTROPY, slices


class _Saved(FunctionCtx):
    saved_tensors: tuple[Tensor, ...]
    needs_input_grad: tuple[bool, ...]
    inverse_temperature: float


class FromLogits(torch.autograd.Function):
    """`[N, 2]`: each row's log-probability and entropy."""

    @staticmethod
    def forward(context: _Saved, logits: Tensor, ids: Tensor, inverse_temperature: float) -> Tensor:
        summary = torch.as_tensor(summarize(logits, ids, inverse_temperature))
        context.save_for_backward(logits, ids, summary)
        context.inverse_temperature = inverse_temperature
        return summary[:, : ENTROPY + 1].clone()

    @staticmethod
    @once_differentiable
    def backward(context: _Saved, upstream: Tensor) -> tuple[Tensor | None, ...]:
        logits, ids, summary = context.saved_tensors
        upstream = torch.where(ids[:, None] == IGNORE, 0, upstream).contiguous()
        return differentiate(logits, ids, context.inverse_temperature, summary, upstream), None, None


class FromHidden(torch.autograd.Function):
    """As `FromLogits`, for `[N, H]` hidden states of which none is ignored."""

    @staticmethod
    def forward(context: _Saved, hidden: Tensor, weight: Tensor, ids: Tensor, inverse_temperature: float) -> Tensor:
        summary = torch.as_tensor(summarize_hidden(hidden, weight, ids, inverse_temperature))
        context.save_for_backward(hidden, weight, ids, summary)
        context.inverse_temperature = inverse_temperature
        return summary[:, : ENTROPY + 1].clone()

    @staticmethod
    @once_differentiable
    def backward(context: _Saved, upstream: Tensor) -> tuple[Tensor | None, ...]:
        """Takes some columns of all the rows at a time, so that no sum of the weight's size is kept in float32."""
        hidden, weight, ids, summary = context.saved_tensors
        of_hidden = summary.new_zeros(hidden.shape) if context.needs_input_grad[0] else None
        of_weight = weight.new_empty(weight.shape) if context.needs_input_grad[1] else None
        upstream = upstream.contiguous()
        for tokens in slices(len(weight), max(logits_at_once(hidden) // max(len(hidden), 1) // 128, 1) * 128):
            logits = hidden @ weight[tokens].T
            slopes = differentiate(logits, ids - tokens.start, context.inverse_temperature, summary, upstream)
            if of_hidden is not None:
                of_hidden += slopes @ weight[tokens]
            if of_weight is not None:
                torch.mm(slopes.T, hidden, out=of_weight[tokens])
        return None if of_hidden is None else of_hidden.to(hidden.dtype), of_weight, None, None


def as_autocast_would(hidden: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """The operands of the model's own output layer, so that the backward pass finds the forward pass's logits again."""
    device = hidden.device.type
    if not torch.amp.is_autocast_available(device) or not torch.is_autocast_enabled(device):
        return hidden, weight
    dtype = torch.get_autocast_dtype(device)
    return hidden.to(dtype), weight.to(dtype)
