"""NumPy arrays and torch tensors behind one interface. torch is never imported here: a tensor proves it is loaded."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from tokenway.core.errors import DataError, brief
from tokenway.core.ragged import Array

FLOAT32, BFLOAT16, FLOAT16 = 0, 1, 2
_ENCODINGS = {"float32": FLOAT32, "bfloat16": BFLOAT16, "float16": FLOAT16}
_encoding_of: dict[Any, int] = {}  # A dtype's name takes microseconds to build.

MAX_VOCABULARY = 1 << 22  # The reference sums masses of up to 2^40 in int64.


def is_tensor(value: Any) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def namespace(value: Any) -> Any:
    """The module, `numpy` or `torch`, whose functions take `value`."""
    return sys.modules["torch"] if is_tensor(value) else np


def on_host(value: Any) -> Array:
    return value.detach().cpu().numpy() if is_tensor(value) else np.asarray(value)


def like(model: Any, array: Array) -> Any:
    """A host array as the same kind as `model`, on its device."""
    if isinstance(model, np.ndarray):
        return array
    tensor = sys.modules["torch"].from_numpy(array)
    return tensor if model.is_cpu else tensor.to(model.device)


def cast(value: Any, dtype: str) -> Any:
    return value.to(getattr(sys.modules["torch"], dtype)) if is_tensor(value) else value.astype(dtype, copy=False)


def encoding(logits: Any) -> int | None:
    dtype = logits.dtype
    if dtype not in _encoding_of and (name := str(dtype).removeprefix("torch.")) in _ENCODINGS:
        _encoding_of[dtype] = _ENCODINGS[name]
    return _encoding_of.get(dtype)


def checked_logits(logits: Any) -> Any:
    """`[B, V]` in one of the three float types. Other numbers are converted to float32."""
    if is_tensor(logits):
        logits = logits.detach() if logits.requires_grad else logits
    elif not isinstance(logits, np.ndarray) or (encoding(logits) is None and logits.dtype.kind not in "fiu"):
        try:
            logits = np.asarray(logits, np.float32)
        except (TypeError, ValueError):
            raise DataError(f"logits is {brief(logits)}", "Give a [B, V] array or tensor of numbers.") from None
    if logits.ndim != 2 or not 0 < logits.shape[1] <= MAX_VOCABULARY:
        remedy = f"Give [B, V], with V from 1 to {MAX_VOCABULARY:,}: logits[:, -1] of a model's output, or row[None]."
        raise DataError(f"logits has shape {tuple(logits.shape)}", remedy)
    return cast(logits, "float32") if encoding(logits) is None else logits


def checked_bitmask(bitmask: Any, rows: int) -> Array:
    words = np.ascontiguousarray(on_host(bitmask))
    if words.dtype not in (np.int32, np.uint32) or words.ndim != 2 or len(words) != rows:
        remedy = f"Give int32 [{rows}, ceil(V / 32)], with bit i % 32 of word i // 32 set where token i is allowed."
        raise DataError(f"bitmask is {words.dtype} of shape {words.shape}", remedy)
    return words
