"""Tokens with their log-probabilities."""

from __future__ import annotations

from typing import Generic, Literal, NamedTuple, TypeVar, get_args

from tokenway.core.errors import check_choice, check_int
from tokenway.sampling.arrays import Tensorlike, beside, checked_logits, namespace
from tokenway.sampling.backends.choice import Backend
from tokenway.sampling.backends.reference import backend as reference
from tokenway.sampling.backends.row_arrays import RowArrays
from tokenway.sampling.gradients import processed_with_gradient, wants_gradient, with_gradient_of
from tokenway.sampling.rows import Rows

LogprobsMode = Literal["raw", "processed"]
_MODES = get_args(LogprobsMode)
_Values = TypeVar("_Values", covariant=True)


class Sampled(NamedTuple, Generic[_Values]):
    """The result of sampling with `logprobs`: tokens and their log-probabilities, NumPy or torch as the logits were.

    Attributes:
        tokens: int64 `[B]`.
        logprobs: float32 `[B]`, of those tokens.
        top_ids: int64 `[B, n]`, the best first; -1 where fewer than n tokens are left.
        top_logprobs: float32 `[B, n]`; -inf where the id is -1.
    """

    tokens: _Values
    logprobs: _Values
    top_ids: _Values
    top_logprobs: _Values


def with_logprobs(
    backend: Backend,
    logits: Tensorlike,
    rows: Rows | RowArrays,
    bitmask: Tensorlike | None,
    tokens: Tensorlike,
    top_n: int,
    mode: LogprobsMode,
) -> Sampled[Tensorlike]:
    """`logits` are as the caller gave them: if they have a gradient, so do the log-probabilities."""
    check_choice("logprobs_mode", mode, _MODES)
    given, logits = logits, checked_logits(logits)
    top_n = check_int("logprobs", top_n, 0, logits.shape[1])
    if mode == "raw":
        rows, bitmask = Rows.unchanged(len(logits)) if isinstance(rows, Rows) else rows.unchanged, None
    chosen, top_ids, top = backend.score(logits, rows, bitmask, tokens, top_n)
    if wants_gradient(given):
        processed = processed_with_gradient(reference.process(logits, rows, bitmask), given, rows)
        xp, everything = namespace(given), processed.log_softmax(1)
        ids = xp.column_stack([beside(given, tokens), top_ids]).clamp(min=0)
        picked = with_gradient_of(everything.gather(1, ids), xp.column_stack([chosen, top]))
        chosen, top = picked[:, 0], picked[:, 1:]
    return Sampled(tokens, chosen, top_ids, top)
