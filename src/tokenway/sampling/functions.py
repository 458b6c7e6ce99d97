"""Sampling without state."""

from __future__ import annotations

import math
import sys
import typing
from typing import overload

import numpy as np

from tokenway.core.errors import strict_options
from tokenway.sampling.arrays import (
    MAX_VOCABULARY,
    Integers,
    SameKind,
    Seed,
    Tensorlike,
    TokenRows,
    checked_bitmask,
    checked_logits,
    is_tensor,
)
from tokenway.sampling.backends.choice import BackendName, backend_for, check_shard
from tokenway.sampling.backends.sharded.shard import VocabShard
from tokenway.sampling.gradients import processed_with_gradient, wants_gradient
from tokenway.sampling.logprobs import LogprobsMode, Sampled, with_logprobs
from tokenway.sampling.params import RowParams, SamplingParams
from tokenway.sampling.rows import Rows, check_id

_FLOAT32 = np.dtype(np.float32)


@overload
def sample(
    logits: SameKind,
    params: RowParams,
    seed: Seed = None,
    step: Integers | None = None,
    prompt_ids: TokenRows | None = None,
    output_ids: TokenRows | None = None,
    backend: BackendName | None = None,
    *,
    bitmask: Tensorlike | None = None,
    logprobs: None = None,
    logprobs_mode: LogprobsMode = "raw",
    shard: VocabShard | None = None,
) -> SameKind: ...


@overload
def sample(
    logits: SameKind,
    params: RowParams,
    seed: Seed = None,
    step: Integers | None = None,
    prompt_ids: TokenRows | None = None,
    output_ids: TokenRows | None = None,
    backend: BackendName | None = None,
    *,
    bitmask: Tensorlike | None = None,
    logprobs: int,
    logprobs_mode: LogprobsMode = "raw",
) -> Sampled[SameKind]: ...


@strict_options
def sample(
    logits: Tensorlike,
    params: RowParams,
    seed: Seed = None,
    step: Integers | None = None,
    prompt_ids: TokenRows | None = None,
    output_ids: TokenRows | None = None,
    backend: BackendName | None = None,
    *,
    bitmask: Tensorlike | None = None,
    logprobs: int | None = None,
    logprobs_mode: LogprobsMode = "raw",
    shard: VocabShard | None = None,
) -> Tensorlike | Sampled[Tensorlike]:
    """Draw each row's next token from its logits, as int64 `[B]`. A tensor gives a tensor on the same device.

    A token is a pure function of its row's logits, params, history, seed and step. A row with NaN, +inf or no allowed
    token gives -1.

    Args:
        logits: `[B, V]` in float32, bfloat16 or float16, NumPy or torch. Never changed.
        params: one for all rows, or one for each.
        seed: one number, spread into a seed for each row; each row's seed; or None for fresh entropy.
        step: one number, or each row's; by default the length of the row's output.
        prompt_ids, output_ids: one sequence for each row, without padding.
        backend: by default `numba` on the CPU, `triton` on CUDA where it works, and else `torch`. `reference` is slow,
            but never waits for a device.
        bitmask: int32 `[B, ceil(V / 32)]`, with the bits of the allowed tokens set, as grammar engines make it.
        logprobs: return a `Sampled`, with the log-probabilities of the chosen tokens and of this many best ones.
        logprobs_mode: `raw` for the model's own distribution, `processed` for the one that was drawn from.
        shard: a `VocabShard`, if `logits` are this rank's columns only. Every rank calls, with the same arguments.
    """
    is_argmax = type(params) is SamplingParams and params.packed.is_argmax
    has_no_history = step is None and prompt_ids is None and output_ids is None and (seed is None or type(seed) is int)
    has_no_option = backend is None and bitmask is None and logprobs is None and shard is None
    if is_argmax and has_no_history and has_no_option and (best := _best_of_one_row(logits)) is not None:
        return best
    if shard is not None:
        check_shard(shard, backend, logprobs)
    given, logits = logits, checked_logits(logits)
    rows = Rows.of_call(len(logits), params, seed, step, prompt_ids, output_ids)
    bitmask = _checked_against(logits.shape[1] if shard is None else shard.checked_size(logits), rows, bitmask)
    chosen = backend_for(logits, rows, backend, "draw" if logprobs is None else "score", shard)
    tokens = chosen.draw(logits, rows, bitmask)
    return tokens if logprobs is None else with_logprobs(chosen, given, rows, bitmask, tokens, logprobs, logprobs_mode)


@strict_options
def process_logits(
    logits: SameKind,
    params: RowParams,
    prompt_ids: TokenRows | None = None,
    output_ids: TokenRows | None = None,
    *,
    seed: Seed = None,
    step: Integers | None = None,
    backend: BackendName | None = None,
    bitmask: Tensorlike | None = None,
) -> SameKind:
    """Apply the sampling controls to logits, without drawing a token.

    It gives new float32 `[B, V]` logits whose softmax is what `sample` draws from: scaled, and -inf where removed.

    A greedy row keeps only its best token, unscaled. A row for which `sample` gives -1 is all -inf. Arguments are as
    in `sample`; only XTC uses `seed` and `step`. A gradient flows to the logits of the tokens that are kept.
    """
    checked = checked_logits(logits)
    rows = Rows.of_call(len(checked), params, seed, step, prompt_ids, output_ids)
    bitmask = _checked_against(checked.shape[1], rows, bitmask)
    processed = backend_for(checked, rows, backend, "process").process(checked, rows, bitmask)
    if wants_gradient(logits):
        processed = processed_with_gradient(processed, logits, rows)
    return typing.cast(SameKind, processed)


def _best_of_one_row(logits: Tensorlike) -> Tensorlike | None:
    """None unless they are one valid row of float32 on the CPU. Setting up a kernel takes longer than reading that."""
    if type(logits) is np.ndarray:
        array = logits
    elif is_tensor(logits) and logits.dtype is sys.modules["torch"].float32:
        if not logits.is_cpu or logits.requires_grad:
            return None
        array = logits.numpy()
    else:
        return None
    if array.ndim != 2 or len(array) != 1 or array.dtype is not _FLOAT32 or not 0 < array.size <= MAX_VOCABULARY:
        return None
    best = array.argmax(1)  # A NaN counts as the largest.
    if not math.isfinite(array.item(best.item())):
        return None
    return best if array is logits else sys.modules["torch"].from_numpy(best)


def _checked_against(size: int, rows: Rows, bitmask: Tensorlike | None) -> Tensorlike | None:
    """The bitmask, once it and the rows' ids are seen to fit a vocabulary of this size."""
    check_id(rows.largest_id, size)
    return None if bitmask is None else checked_bitmask(bitmask, len(rows.table), size)
