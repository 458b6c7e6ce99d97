"""`token_logprobs`: its arguments, and its results."""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from typing import Literal, TypeAlias, overload

import numpy as np

from tokenway.core.errors import DataError, brief, strict_options
from tokenway.core.ragged import on_host
from tokenway.rows.fields import IGNORE
from tokenway.sampling.arrays import SameKind, Tensorlike, beside, cast, has_kernel_type, is_tensor, namespace
from tokenway.sampling.token_logprobs.dispatch import summarize
from tokenway.sampling.token_logprobs.hidden import summarize_hidden
from tokenway.sampling.token_logprobs.reference import ENTROPY, LOGPROB

Ids: TypeAlias = "Tensorlike | int | Sequence[int] | Sequence[Sequence[int]]"


@overload
def token_logprobs(
    logits: SameKind,
    ids: Ids,
    temperature: float = 1.0,
    entropy: Literal[False] = False,
    weight: SameKind | None = None,
) -> SameKind: ...


@overload
def token_logprobs(
    logits: SameKind, ids: Ids, temperature: float = 1.0, *, entropy: Literal[True], weight: SameKind | None = None
) -> tuple[SameKind, SameKind]: ...


@strict_options
def token_logprobs(
    logits: Tensorlike, ids: Ids, temperature: float = 1.0, entropy: bool = False, weight: Tensorlike | None = None
) -> Tensorlike | tuple[Tensorlike, Tensorlike]:
    """The log-probabilities of given tokens, for a loss or a score, without a log-softmax of the logits' size.

    The result has the shape of `ids`, is float32 (float64 for float64 logits), and is differentiable once.
    A row with NaN, +inf or nothing but -inf gives NaN.

    Args:
        logits: `[..., V]`, NumPy or torch. A slice such as `logits[:, :-1]` is not copied.
        ids: `[...]`, the token to score in each row. Nothing is shifted. -100 gives 0, and its row is not read.
            Any other id outside the vocabulary is refused, or gives NaN if the ids are on an accelerator.
        temperature: what the logits are divided by.
        entropy: return a pair, with each row's entropy in nats as the second.
        weight: the output layer's `[V, H]`. `logits` are then the hidden states `[..., H]`, and the logits,
            `hidden @ weight.T`, are never all in memory.
    """
    if not isinstance(temperature, numbers.Real) or not 1e-30 < temperature < 1e30:
        remedy = "Give a number above 0. To score tokens that were chosen greedily, give 1."
        raise DataError(f"temperature is {brief(temperature)}", remedy)
    _check_floats("logits", logits)
    if weight is not None:
        logits, weight = _checked_layer(logits, weight)
    flat_ids = _checked_ids(ids, logits, logits.shape[-1] if weight is None else len(weight))
    if weight is None:
        results = _from_logits(logits, flat_ids, 1 / float(temperature))
    else:
        results = _from_hidden(logits, weight, flat_ids, 1 / float(temperature))
    logprobs, entropies = (_column(results, column).reshape(logits.shape[:-1]) for column in (LOGPROB, ENTROPY))
    return (logprobs, entropies) if entropy else logprobs


def _from_logits(logits: Tensorlike, ids: Tensorlike, inverse_temperature: float) -> Tensorlike:
    if isinstance(logits, np.ndarray) or not logits.requires_grad:
        return summarize(logits, ids, inverse_temperature)
    from tokenway.sampling.token_logprobs.autograd import FromLogits  # It imports torch.

    return FromLogits.apply(logits, ids, inverse_temperature)


def _from_hidden(hidden: Tensorlike, weight: Tensorlike, ids: Tensorlike, inverse_temperature: float) -> Tensorlike:
    # This waits for a device, and saves it the logits of every prompt and pad.
    xp = namespace(hidden)
    (scored,) = xp.where(ids != IGNORE)
    arguments = (hidden.reshape(-1, hidden.shape[-1])[scored], weight, ids[scored], inverse_temperature)
    if isinstance(hidden, np.ndarray):
        found = summarize_hidden(*arguments)
    else:
        from tokenway.sampling.token_logprobs.autograd import FromHidden

        found = FromHidden.apply(*arguments)
    results = xp.zeros((len(ids), found.shape[1]), dtype=found.dtype, device=found.device)
    results[scored] = found
    return results


def _column(results: Tensorlike, column: int) -> Tensorlike:
    return results[:, column].copy() if isinstance(results, np.ndarray) else results[:, column].clone()


def _check_floats(name: str, value: object) -> None:
    if not isinstance(value, np.ndarray) and not is_tensor(value):
        raise DataError(f"{name} is {brief(value)}", "Give a NumPy array or a torch tensor.")
    if hasattr(value, "full_tensor"):
        raise DataError(f"{name} is spread over several ranks", f"Give {name}.full_tensor().")
    is_float = has_kernel_type(value) or value.dtype == namespace(value).float64
    if not is_float or not value.ndim or not value.shape[-1]:
        cause = f"{name} is {value.dtype} of shape {tuple(value.shape)}"
        raise DataError(cause, "Give floats of 16 bits or more, whose last axis is not empty.")


def _checked_layer(hidden: Tensorlike, weight: Tensorlike) -> tuple[Tensorlike, Tensorlike]:
    _check_floats("weight", weight)
    if weight.ndim != 2 or not len(weight) or weight.shape[1] != hidden.shape[-1]:
        cause = f"weight has shape {tuple(weight.shape)}, and the hidden states {tuple(hidden.shape)}"
        raise DataError(cause, "Give hidden states [..., H] in place of the logits, and the output layer's [V, H].")
    if is_tensor(hidden) and is_tensor(weight):
        from tokenway.sampling.token_logprobs.autograd import as_autocast_would

        hidden, weight = as_autocast_would(hidden, weight)
    kinds = [f"{one.dtype} on {one.device}" for one in (weight, hidden)]
    if kinds[0] != kinds[1]:
        raise DataError(f"weight is {kinds[0]}, and the hidden states are {kinds[1]}", "Convert one to the other.")
    return hidden, weight


def _checked_ids(given: Ids, logits: Tensorlike, size: int) -> Tensorlike:
    """Contiguous int64 `[N]`, beside the logits."""
    ids = given if is_tensor(given) and not given.is_cpu else on_host(given)
    if tuple(ids.shape) != tuple(logits.shape[:-1]):
        remedy = "Give one id for each row of logits. For next tokens: logits[:, :-1] and input_ids[:, 1:]."
        raise DataError(f"ids has shape {tuple(ids.shape)}, and logits {tuple(logits.shape)}", remedy)
    if "int" not in str(ids.dtype) and 0 not in ids.shape:
        raise DataError(f"ids is {ids.dtype}", "Give whole numbers.")
    ids = cast(ids, "int64").ravel()
    if isinstance(ids, np.ndarray) and len(wrong := ids[(ids >= size) | ((ids < 0) & (ids != IGNORE))]):
        raise DataError(f"ids holds {wrong[0]}", f"Give ids from 0 to {size - 1:,}, or -100 to leave a row out.")
    return beside(logits, ids)
