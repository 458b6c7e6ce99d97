"""The definition, in plain operations of NumPy or torch, on a bounded number of rows at a time.

A token's gap is (logit - best logit) / temperature, and its mass is exp(gap). Every backend has these two functions.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from tokenway.rows.fields import IGNORE
from tokenway.sampling.arrays import Tensorlike, cast, namespace

# The columns of a row's summary, which is all that the gradient needs beside the logits.
LOGPROB, ENTROPY, TOP, LOG_MASS = range(4)
SUMMARY_COLUMNS = 4

_LOGITS_AT_ONCE = 1 << 23


def summarize(logits: Tensorlike, ids: Tensorlike, inverse_temperature: float, summary: Tensorlike) -> None:
    """Fill `summary`, `[N, 4]`. An ignored row is 0. A row with NaN, +inf, only -inf, or a wrong id, is NaN."""
    xp = namespace(logits)
    for rows in slices(len(logits), _LOGITS_AT_ONCE // logits.shape[1]):
        values, tokens = _widened(logits[rows]), ids[rows]
        is_known = (tokens >= 0) & (tokens < values.shape[1])
        with np.errstate(all="ignore"):
            top = xp.amax(values, 1)
            gaps = (values - top[:, None]) * inverse_temperature
            masses = xp.exp(gaps)
            mass = masses.sum(1)
            log_mass = xp.log(mass)
            mean_gap = xp.where(masses > 0, masses * gaps, 0).sum(1) / mass
        chosen = gaps[xp.arange(len(gaps), device=gaps.device), xp.where(is_known, tokens, 0)]
        columns = xp.stack([chosen - log_mass, log_mass - mean_gap, top, log_mass], 1)
        columns = xp.where(is_known[:, None], columns, xp.nan)
        summary[rows] = xp.where(tokens[:, None] == IGNORE, 0, columns)


def differentiate(
    logits: Tensorlike,
    ids: Tensorlike,
    inverse_temperature: float,
    summary: Tensorlike,
    upstream: Tensorlike,
    gradient: Tensorlike,
) -> None:
    """Fill `gradient`, given `upstream`, `[N, 2]`: the gradients of each row's log-probability and entropy.

    `logits` may be some columns of the summarized rows, with `ids` counted from the first of them.
    A row whose `upstream` is 0 gets 0, whatever it holds.
    """
    xp = namespace(logits)
    for rows in slices(len(logits), _LOGITS_AT_ONCE // logits.shape[1]):
        values, known = _widened(logits[rows]), summary[rows, :, None]
        of_logprob, of_entropy = upstream[rows, LOGPROB, None], upstream[rows, ENTROPY, None]
        logprobs = (values - known[:, TOP]) * inverse_temperature - known[:, LOG_MASS]
        shares = xp.exp(logprobs)
        slopes = xp.where(shares == 0, 0, -shares * (of_logprob + of_entropy * (logprobs + known[:, ENTROPY])))
        slopes += (xp.arange(values.shape[1], device=values.device) == ids[rows, None]) * of_logprob
        gradient[rows] = xp.where((of_logprob == 0) & (of_entropy == 0), 0, slopes * inverse_temperature)


def slices(count: int, most: int) -> Iterator[slice]:
    step = max(most, 1)
    return (slice(start, start + step) for start in range(0, count, step))


def summary_type(logits: Tensorlike) -> str:
    return "float64" if logits.itemsize == 8 else "float32"


def _widened(logits: Tensorlike) -> Tensorlike:
    return cast(logits, summary_type(logits))
