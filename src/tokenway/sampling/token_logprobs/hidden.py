"""Summaries from hidden states, with only some rows' logits at a time."""

from __future__ import annotations

import numpy as np

from tokenway.sampling.arrays import Tensorlike, namespace
from tokenway.sampling.token_logprobs.dispatch import summarize
from tokenway.sampling.token_logprobs.reference import slices


def logits_at_once(hidden: Tensorlike) -> int:
    """An accelerator needs some hundreds of rows to repay a read of the weight."""
    return 1 << 24 if isinstance(hidden, np.ndarray) or hidden.is_cpu else 1 << 26


def summarize_hidden(hidden: Tensorlike, weight: Tensorlike, ids: Tensorlike, inverse_temperature: float) -> Tensorlike:
    xp, most = namespace(hidden), max(logits_at_once(hidden) // len(weight), 1)
    room = xp.empty((min(most, len(ids)), len(weight)), dtype=hidden.dtype, device=hidden.device)
    parts = []
    for rows in slices(max(len(ids), 1), most):
        logits = xp.matmul(hidden[rows], weight.T, out=room[: len(ids[rows])])
        parts.append(summarize(logits, ids[rows], inverse_temperature))
    return xp.concatenate(parts)
