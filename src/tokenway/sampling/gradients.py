"""Gradients for what the kernels compute. The values stay the kernels' own, and the reference supplies the slope."""

from __future__ import annotations

from typing import TYPE_CHECKING, TypeGuard, cast

from tokenway.sampling.arrays import Tensorlike, is_tensor, namespace
from tokenway.sampling.backends.reference.edits import edit
from tokenway.sampling.backends.row_arrays import RowArrays, arrays_of
from tokenway.sampling.rows import Rows

if TYPE_CHECKING:
    import torch


def wants_gradient(logits: object) -> TypeGuard[torch.Tensor]:
    return is_tensor(logits) and logits.requires_grad and namespace(logits).is_grad_enabled()


def processed_with_gradient(processed: Tensorlike, logits: torch.Tensor, rows: Rows | RowArrays) -> torch.Tensor:
    """Which tokens are removed counts as fixed, so their logits get no gradient."""
    arrays = arrays_of(rows, logits)
    return with_gradient_of(edit(logits, arrays, None) / arrays.column("temperature"), processed)


def with_gradient_of(twin: Tensorlike, values: Tensorlike) -> torch.Tensor:
    """The tensor `values`, with the gradient of `twin` where they are finite."""
    twin, values = cast("torch.Tensor", twin), cast("torch.Tensor", values)
    return values + (twin - twin.detach()).where(values.isfinite(), 0)
