"""The reference's two functions for logits of any shape and strides, each on the fastest backend that suits them."""

from __future__ import annotations

import importlib
import itertools
import math
from collections.abc import Iterator
from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np

from tokenway.core.ragged import Array, on_host
from tokenway.rows.fields import IGNORE
from tokenway.sampling.arrays import Tensorlike, has_kernel_type, namespace
from tokenway.sampling.backends import choice
from tokenway.sampling.backends.trial import fixed_logits, passes_trial
from tokenway.sampling.noise import BLOCK
from tokenway.sampling.token_logprobs import reference
from tokenway.sampling.token_logprobs.reference import SUMMARY_COLUMNS, summary_type

if TYPE_CHECKING:
    import torch


def summarize(logits: Tensorlike, ids: Tensorlike, inverse_temperature: float) -> Tensorlike:
    """`[N, 4]`, for `[..., V]` logits with N rows in all, and contiguous `[N]` ids."""
    xp = namespace(logits)
    summary = xp.empty((len(ids), SUMMARY_COLUMNS), dtype=getattr(xp, summary_type(logits)), device=logits.device)
    for rows, matrix in _matrices(logits):
        _backend_for(matrix).summarize(matrix, ids[rows], inverse_temperature, summary[rows])
    return summary


def differentiate(
    logits: torch.Tensor, ids: torch.Tensor, inverse_temperature: float, summary: torch.Tensor, upstream: torch.Tensor
) -> torch.Tensor:
    gradient = _room_for(logits)
    flat = gradient.view(-1, logits.shape[-1])
    for rows, matrix in _matrices(logits):
        known = (summary[rows], upstream[rows])
        _backend_for(matrix).differentiate(matrix, ids[rows], inverse_temperature, *known, flat[rows])
    return gradient


def _room_for(logits: torch.Tensor) -> torch.Tensor:
    if not logits.is_cpu or not logits.numel():
        return logits.new_empty(logits.shape)
    # NumPy asks for huge pages, and torch doesn't. Faulting in small ones takes longer than filling them.
    words = namespace(logits).from_numpy(np.empty(logits.shape, f"i{logits.itemsize}"))
    return words.view(logits.dtype)


def _matrices(logits: Tensorlike, first: int = 0) -> Iterator[tuple[slice, Tensorlike]]:
    """The rows as few `[n, V]` views. Reshaping a slice such as `logits[:, :-1]` would copy it."""
    count = math.prod(logits.shape[:-1])
    if not count:
        return
    axes = [(size, stride) for size, stride in zip(logits.shape[:-1], _strides(logits), strict=False) if size > 1]
    if all(outer_stride == size * stride for (_, outer_stride), (size, stride) in itertools.pairwise(axes)):
        yield slice(first, first + count), logits.reshape(count, logits.shape[-1])
        return
    for index in range(len(logits)):
        yield from _matrices(logits[index], first + index * count // len(logits))


def _strides(logits: Tensorlike) -> tuple[int, ...]:
    """In bytes."""
    return logits.strides if isinstance(logits, np.ndarray) else tuple(n * logits.itemsize for n in logits.stride())


def _backend_for(matrix: Tensorlike) -> ModuleType:
    if not has_kernel_type(matrix) or matrix.shape[1] < BLOCK or _strides(matrix)[1] != matrix.itemsize:
        return reference
    if isinstance(matrix, np.ndarray) or choice.device_type(matrix) == "cpu":
        return _load("cpu")
    if choice.device_type(matrix) == "cuda" and passes_trial(matrix, "token_logprobs", lambda: _results_on(matrix)):
        return _load("gpu")
    return reference


def _load(name: str) -> ModuleType:
    return importlib.import_module(f"tokenway.sampling.token_logprobs.{name}")


def _results_on(model: torch.Tensor) -> tuple[list[Array], list[Array]]:
    """The Triton kernels' and the reference's, on the device and in the dtype of `model`."""
    torch, logits = namespace(model), model.new_tensor(fixed_logits())
    ids = torch.tensor([0, IGNORE, logits.shape[1] - 1, 77], device=model.device)
    upstream = torch.tensor([[1.0, 0], [0, 0], [-1, 2], [0, 1]], dtype=torch.float32, device=model.device)

    def results(backend: ModuleType) -> list[Array]:
        summary, gradient = upstream.new_empty(len(ids), SUMMARY_COLUMNS), torch.empty_like(logits)
        backend.summarize(logits, ids, 1.25, summary)
        backend.differentiate(logits, ids, 1.25, summary, upstream, gradient)
        # The gradient is rounded to the logits' dtype, where a near-tie may fall either way.
        return [on_host(summary), on_host(gradient) / 100]

    return results(_load("gpu")), results(reference)
