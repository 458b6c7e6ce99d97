"""Speculative decoding: checking a draft model's tokens against the target model's logits."""

from __future__ import annotations

import typing
from typing import TypedDict

import numpy as np

from tokenway.core.errors import DataError, brief, strict_options
from tokenway.core.ragged import Array, Ragged, from_dlpack, on_host
from tokenway.core.rng import derive_key
from tokenway.sampling.arrays import (
    Integers,
    SameKind,
    Seed,
    Tensorlike,
    TokenRows,
    beside,
    cast,
    checked_logits,
    is_tensor,
    like,
    namespace,
)
from tokenway.sampling.backends.choice import BackendName
from tokenway.sampling.backends.reference.backend import uniform
from tokenway.sampling.functions import process_logits, sample
from tokenway.sampling.noise import ACCEPTANCE_COIN, CORRECTION_SALT, row_seeds
from tokenway.sampling.params import RowParams, SamplingParams, per_row
from tokenway.sampling.rows import check_id, checked_ids, checked_lengths, checked_steps


class _Positions(TypedDict):
    """The arguments of `sample` for a batch with one row for each position of each draft."""

    params: list[SamplingParams]
    seed: Array
    step: Array
    prompt_ids: list[Array]
    output_ids: list[Array]
    bitmask: Tensorlike | None
    backend: BackendName | None


@strict_options
def verify_draft(
    logits: SameKind,
    draft_ids: TokenRows,
    params: RowParams,
    seed: Seed = None,
    step: Integers | None = None,
    prompt_ids: TokenRows | None = None,
    output_ids: TokenRows | None = None,
    *,
    draft_probs: Tensorlike | None = None,
    bitmask: Tensorlike | None = None,
    backend: BackendName | None = None,
) -> SameKind:
    """Accept or reject draft tokens, for speculative decoding.

    It gives int64 `[B, n + 1]`: each row's accepted draft tokens, one token more from the target, then -1.

    The tokens are distributed exactly as if `sample` had drawn them one by one. Nothing follows a stop token.

    Args:
        logits: `[B, n + 1, V]`, the target's before each draft token and after the last.
        draft_ids: `[B, n]`; a shorter draft ends in -1.
        draft_probs: `[B, n, V]`, the distributions that the draft was drawn from, which get more of it accepted.
            Without them a draft token is accepted if it is the one that `sample` draws, so the tokens are the very
            ones that this seed gives with no draft.
        bitmask: `[B, n + 1, ceil(V / 32)]`.
        params, seed, step, prompt_ids, output_ids, backend: as in `sample`, for the first position.
    """
    logits, draft_probs, bitmask = from_dlpack(logits), from_dlpack(draft_probs), from_dlpack(bitmask)
    draft = _checked_draft(logits, draft_ids, draft_probs, bitmask)
    count, width, size = logits.shape
    params = per_row(params, count)
    prompts, outputs = (
        _checked_history(prompt_ids, "prompt_ids", count),
        _checked_history(output_ids, "output_ids", count),
    )
    first_steps = outputs.lengths if step is None else np.broadcast_to(checked_steps(step, count), count)
    continued = [np.concatenate(pair) for pair in zip(outputs, np.maximum(draft, 0), strict=True)]
    positions = _Positions(
        params=[one for one in params for _ in range(width)],
        seed=np.broadcast_to(row_seeds(seed, count), count).repeat(width),
        step=(first_steps[:, None] + np.arange(width)).ravel(),
        prompt_ids=[prompt for prompt in prompts for _ in range(width)],
        output_ids=[row[: len(row) - back] for row in continued for back in reversed(range(width))],
        bitmask=None if bitmask is None else bitmask.reshape(count * width, -1),
        backend=backend,
    )
    flat = typing.cast(SameKind, checked_logits(logits.reshape(count * width, size)))  # With no gradient.
    drafted = np.column_stack([draft, np.full(count, -1)])
    if draft_probs is None:
        tokens = on_host(sample(flat, **positions)).reshape(count, width)
        goes_on = (tokens == drafted) & (drafted >= 0)
    else:
        tokens, goes_on = _accept_or_correct(process_logits(flat, **positions), drafted, draft_probs, positions)
    goes_on &= ~np.array([np.isin(row, one.stop_token_ids) for row, one in zip(tokens, params, strict=True)])
    accepted = np.where(np.arange(width) <= goes_on.argmin(axis=1)[:, None], tokens, -1)
    return typing.cast(SameKind, like(logits, accepted))


def _checked_draft(
    logits: Tensorlike, draft_ids: TokenRows, draft_probs: Tensorlike | None, bitmask: Tensorlike | None
) -> Array:
    draft = on_host(draft_ids)
    if draft.ndim != 2 or (draft.size and (draft.dtype.kind not in "iu" or draft.min() < -1)) or not len(draft):
        raise DataError(f"draft_ids is {brief(draft_ids)}", "Give [B, n] ids, with -1 after a shorter draft.")
    count, n = draft.shape
    for name, value, width in (("logits", logits, n + 1), ("draft_probs", draft_probs, n), ("bitmask", bitmask, n + 1)):
        shape = tuple(getattr(value, "shape", ()))
        if (value is not None or name == "logits") and (len(shape) != 3 or shape[:2] != (count, width)):
            raise DataError(f"{name} has shape {shape}", f"For these drafts give an array of [{count}, {width}, ...].")
    if draft_probs is not None:
        if draft_probs.shape[2] != logits.shape[2]:
            raise DataError("draft_probs and logits differ in width", "Pad the draft's vocabulary with zeros.")
        xp = namespace(draft_probs)
        sums, least = on_host(xp.sum(draft_probs, -1, dtype=xp.float32)), on_host(xp.amin(draft_probs, -1))
        if not ((abs(sums - 1) < 0.02) & (least >= 0))[draft >= 0].all():
            remedy = "Give probabilities, not logits or their logarithms."
            raise DataError("draft_probs are negative, or don't sum to 1", remedy)
    check_id(int(draft.max()) if draft.size else -1, logits.shape[2])
    return draft.astype(np.int64)


def _checked_history(ids: TokenRows | None, name: str, count: int) -> Ragged:
    ids = [()] * count if ids is None else ids
    checked_lengths(ids, name, count)
    return checked_ids(ids, name)


def _softmax(logits: Tensorlike) -> Tensorlike:
    if not isinstance(logits, np.ndarray):
        return logits.softmax(1)
    weights = np.exp(logits - logits.max(axis=1, keepdims=True))
    return weights / weights.sum(axis=1, keepdims=True)


def _pick(values: Tensorlike, *indices: Array) -> Tensorlike:
    return typing.cast(Array, values)[tuple(like(values, index) for index in indices)]


@np.errstate(all="ignore")
def _accept_or_correct(
    processed: Tensorlike, drafted: Array, draft_probs: Tensorlike, positions: _Positions
) -> tuple[Array, Array]:
    """Accepts with chance p / q. The first refusal is corrected by a draw from what p has beyond q."""
    xp, (count, width) = namespace(processed), drafted.shape
    target = _softmax(processed).reshape(count, width, -1)
    is_half = is_tensor(draft_probs) and draft_probs.itemsize == 2  # Read as it is; other types may not fit a device.
    proposal = beside(target, draft_probs if is_half else cast(draft_probs, "float32"))
    rows, columns = np.nonzero(drafted >= 0)
    p, q = (on_host(_pick(values, rows, columns, drafted[rows, columns])) for values in (target, proposal))
    seeds, steps = positions["seed"].reshape(count, width), positions["step"].reshape(count, width)
    coins = on_host(uniform(derive_key(seeds, steps), ACCEPTANCE_COIN))
    is_accepted = np.zeros(drafted.shape, bool)
    is_accepted[rows, columns] = coins[rows, columns] * q < p

    first = np.arange(count), is_accepted.argmin(axis=1)
    beyond = whole = _pick(target, *first)
    if (is_refused := drafted[first] >= 0).any():
        refused = cast(_pick(proposal, first[0], first[1] * is_refused), "float32")
        rest = xp.clip(whole - refused, 0, None)
        has_rest = like(rest, is_refused[:, None]) & (xp.amax(rest, axis=1, keepdims=True) > 0)  # Not only rounding.
        beyond = xp.where(has_rest, rest, whole)
    # The draft may have been drawn with this very seed, and the correction must not share its noise.
    salted = seeds[first] ^ CORRECTION_SALT
    corrections = sample(xp.log(beyond), SamplingParams(), salted, steps[first], backend=positions["backend"])
    tokens = drafted.copy()
    tokens[first] = on_host(corrections)
    return tokens, is_accepted
