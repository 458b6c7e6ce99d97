"""NumPy arrays and torch tensors behind one interface. torch is never imported here: a tensor proves it is loaded."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from types import ModuleType
from typing import TYPE_CHECKING, TypeAlias, TypeGuard, TypeVar

import numpy as np

from tokenway.core.errors import DataError, brief
from tokenway.core.ragged import Array, Ragged, from_dlpack, on_host

if TYPE_CHECKING:
    import torch

Tensorlike: TypeAlias = "Array | torch.Tensor"
SameKind = TypeVar("SameKind", Array, "torch.Tensor")  # NumPy in gives NumPy out, and torch in gives torch out.
Integers: TypeAlias = "int | np.integer | Sequence[int] | Tensorlike"  # One for all rows, or one for each.
Seed: TypeAlias = "Integers | Sequence[int | None] | None"
TokenRows: TypeAlias = "Sequence[Sequence[int] | Tensorlike] | Tensorlike | Ragged"

FLOAT32, BFLOAT16, FLOAT16 = 0, 1, 2
_ENCODINGS = {"float32": FLOAT32, "bfloat16": BFLOAT16, "float16": FLOAT16}
_encoding_of: dict[object, int] = {}  # A dtype's name takes microseconds to build.
_OTHER = -1

MAX_VOCABULARY = 1 << 22  # The reference sums masses of up to 2^40 in int64.


def is_tensor(value: object) -> TypeGuard[torch.Tensor]:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def namespace(value: object) -> ModuleType:
    """The module, `numpy` or `torch`, whose functions take `value`."""
    return sys.modules["torch"] if is_tensor(value) else np


def like(model: Tensorlike, array: Array) -> Tensorlike:
    """A host array as the same kind as `model`, on its device."""
    if isinstance(model, np.ndarray):
        return array
    tensor = sys.modules["torch"].from_numpy(array.copy() if array.ndim and min(array.strides) < 0 else array)
    if model.is_cpu:
        return tensor
    refuse_capture(model)
    if not model.is_cuda:
        return tensor.to(model.device)
    # A copy from pageable memory would wait for all that the GPU has queued. One from the caller's own pinned memory
    # would not, and could see a later change to it.
    return tensor.new_empty(tensor.shape, pin_memory=True).copy_(tensor).to(model.device, non_blocking=True)


def beside(model: Tensorlike, value: object) -> Tensorlike:
    """A caller's array or tensor as the same kind as `model`, on its device."""
    if is_tensor(value) and is_tensor(model) and value.device == model.device:
        return value
    return like(model, np.require(on_host(value), requirements="W"))


def refuse_capture(model: Tensorlike) -> None:
    """For work on the host, which the replays of a CUDA graph would silently leave out."""
    if _is_capturing(model):
        remedy = "Capture Sampler.step, after sampler.reserve(logits, steps), with any bitmask already on the GPU."
        raise DataError("this call needs the host, so a CUDA graph can't capture it", remedy)


def _is_capturing(model: Tensorlike) -> bool:
    return is_tensor(model) and model.is_cuda and sys.modules["torch"].cuda.is_current_stream_capturing()


def add_at(array: Tensorlike, positions: Tensorlike, amounts: Tensorlike) -> None:
    """Add at flat positions, which may repeat."""
    if isinstance(array, np.ndarray):
        np.add.at(array.reshape(-1), positions, amounts)
    else:
        torch = namespace(array)
        array.view(-1).index_add_(0, torch.as_tensor(positions), torch.as_tensor(amounts))


def cast(value: Tensorlike, dtype: str) -> Tensorlike:
    if isinstance(value, np.ndarray | np.generic):
        return value.astype(dtype, copy=False)
    return value.to(getattr(sys.modules["torch"], dtype))


def encoding(logits: Tensorlike) -> int:
    dtype = logits.dtype
    if dtype not in _encoding_of:
        _encoding_of[dtype] = _ENCODINGS.get(str(dtype).removeprefix("torch."), _OTHER)
    return _encoding_of[dtype]


def has_kernel_type(logits: Tensorlike) -> bool:
    return encoding(logits) != _OTHER


def checked_logits(given: object) -> Tensorlike:
    """`[B, V]` in one of the three float types. Other numbers are converted to float32."""
    logits: Tensorlike
    if isinstance(given, np.ndarray) and (encoding(given) != _OTHER or given.dtype.kind in "fiu"):
        logits = given
    elif is_tensor(given):
        logits = given.detach() if given.requires_grad else given
    elif (viewed := from_dlpack(given)) is not given:
        return checked_logits(viewed)
    else:
        try:
            logits = np.asarray(given, np.float32)
        except (TypeError, ValueError):
            raise DataError(f"logits is {brief(given)}", "Give a [B, V] array or tensor of numbers.") from None
    if logits.ndim != 2 or not 0 < logits.shape[1] <= MAX_VOCABULARY:
        remedy = f"Give [B, V], with V from 1 to {MAX_VOCABULARY:,}: logits[:, -1] of a model's output, or row[None]."
        raise DataError(f"logits has shape {tuple(logits.shape)}", remedy)
    return cast(logits, "float32") if encoding(logits) == _OTHER else logits


def float32_logits(given: object) -> Tensorlike:
    """`checked_logits` for array code, which keeps their gradient."""
    checked = checked_logits(given)
    logits = given if is_tensor(given) else checked
    return logits if encoding(logits) == FLOAT32 else cast(logits, "float32")


def checked_bitmask(bitmask: object, rows: int, size: int) -> Tensorlike:
    """Contiguous words, left where they are."""
    words = bitmask.contiguous() if is_tensor(bitmask) else np.ascontiguousarray(on_host(bitmask))
    xp = namespace(words)
    width = words.shape[1] if words.ndim == 2 else 0
    is_dense = width > 1 and (width == size or width > max(size // 8, 64))  # A value for each token, not a bit.
    if words.dtype not in (xp.int32, xp.uint32) or not width or is_dense or len(words) != rows:
        remedy = f"Give int32 [{rows}, ceil(V / 32)], with bit i % 32 of word i // 32 set where token i is allowed."
        raise DataError(f"bitmask is {words.dtype} of shape {tuple(words.shape)}", remedy)
    return words


def bitmask_beside(logits: Tensorlike, words: Tensorlike) -> Tensorlike:
    """A checked bitmask as int32, on the device of the logits."""
    return beside(logits, words.view(namespace(words).int32))
