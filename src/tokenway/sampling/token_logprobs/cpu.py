"""The reference's two functions as CPU kernels, on the sampler's scan and its threads."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

import numpy as np

from tokenway.core.jit import kernel, pointer, record_at, subroutine, take_ticket
from tokenway.core.ragged import on_host
from tokenway.rows.fields import IGNORE
from tokenway.sampling.arrays import FLOAT32, Tensorlike, encoding
from tokenway.sampling.backends.cpu.backend import run_on_rows
from tokenway.sampling.backends.cpu.blocks import open_block, raw_block, scan, widen
from tokenway.sampling.backends.cpu.lanes import WIDTH, convert, lane_numbers, largest, load, store, total, where
from tokenway.sampling.backends.cpu.mass import NEGLIGIBLE_GAP, exponential, gaps_of
from tokenway.sampling.backends.cpu.workspace import JOB, STATE
from tokenway.sampling.token_logprobs.reference import ENTROPY, LOG_MASS, LOGPROB, TOP, slices

if TYPE_CHECKING:
    import torch

_LOGITS_TO_ROUND_AT_ONCE = 1 << 21  # As float32 they are still in the cache when torch rounds them.


def summarize(logits: Tensorlike, ids: Tensorlike, inverse_temperature: float, summary: Tensorlike) -> None:
    run_on_rows(summarize_rows, logits, on_host(ids), inverse_temperature, on_host(summary))


def differentiate(
    logits: torch.Tensor,
    ids: torch.Tensor,
    inverse_temperature: float,
    summary: torch.Tensor,
    upstream: torch.Tensor,
    gradient: torch.Tensor,
) -> None:
    def write(rows: slice, floats: torch.Tensor) -> None:
        known = (on_host(summary[rows]), on_host(upstream[rows]))
        run_on_rows(differentiate_rows, logits[rows], on_host(ids[rows]), inverse_temperature, *known, on_host(floats))

    if encoding(gradient) == FLOAT32:
        write(slice(None), gradient)
        return
    most = max(_LOGITS_TO_ROUND_AT_ONCE // logits.shape[1], 1)
    scratch = summary.new_empty(gradient[:most].shape)
    for rows in slices(len(logits), most):
        floats = scratch[: len(gradient[rows])]
        write(rows, floats)
        gradient[rows] = floats


@subroutine
def _take_row(job_address: int, state: Any) -> int:
    """Point `state` at the next row that no thread has taken. Returns its index, which may be past the last."""
    job, index = record_at(job_address, JOB), take_ticket(pointer(job_address, np.int64))
    state.logits, state.encoding = job.logits + index * job.row_bytes, job.encoding
    state.partial, state.counts = 0, 0
    return index


@kernel
def summarize_rows(job_address: int, state_address: int, ids: Any, inverse_temperature: float, summary: Any) -> None:
    state = record_at(state_address, STATE)
    state.inverse_temperature = inverse_temperature
    while True:
        index = _take_row(job_address, state)
        if index >= len(ids):
            return
        token = ids[index]
        logprob = entropy = top = log_mass = 0.0 if token == IGNORE else np.nan
        if 0 <= token < state.size and scan(state) and _find_top(state) > -np.inf:
            mass, weighted_gaps = _weigh(state)
            open_block(state, token // WIDTH)
            top, log_mass = state.top, math.log(mass)
            logprob = gaps_of(state, pointer(state.values, np.float32)[token]) - log_mass
            entropy = log_mass - weighted_gaps / mass
        summary[index, LOGPROB], summary[index, ENTROPY] = logprob, entropy
        summary[index, TOP], summary[index, LOG_MASS] = top, log_mass


@subroutine
def _find_top(state: Any) -> Any:
    state.top = -np.inf
    for group in range(state.groups):
        state.top = max(state.top, largest(load(pointer(state.bounds, np.float32), group)))
    return state.top


@subroutine
def _weigh(state: Any) -> tuple[float, float]:
    """The sum of the masses, and of each mass times its gap. The scan has just brought the row into the cache."""
    mass = weighted_gaps = 0.0
    for first in range(0, state.blocks, WIDTH):
        masses = products = convert(lane_numbers() & 0, np.float32)
        for block in range(first, min(first + WIDTH, state.blocks)):
            if gaps_of(state, pointer(state.bounds, np.float32)[block]) > NEGLIGIBLE_GAP:
                gaps = gaps_of(state, raw_block(state, block))
                if block == state.blocks - 1:
                    gaps = where(lane_numbers() < state.size - block * WIDTH, gaps, -np.inf)
                own = exponential(gaps)
                masses, products = masses + own, products + own * _finite(gaps)
        mass, weighted_gaps = mass + total(masses), weighted_gaps + total(products)
    return mass, weighted_gaps


@subroutine(forceinline=True)
def _finite(gaps: Any) -> Any:
    """A masked token has no mass, and 0 times -inf would be NaN."""
    return where(gaps > NEGLIGIBLE_GAP, gaps, NEGLIGIBLE_GAP)


@kernel
def differentiate_rows(
    job_address: int, state_address: int, ids: Any, inverse_temperature: float, summary: Any, upstream: Any, out: Any
) -> None:
    state = record_at(state_address, STATE)
    state.inverse_temperature = inverse_temperature
    while True:
        index = _take_row(job_address, state)
        if index >= len(ids):
            return
        of_logprob, of_entropy = upstream[index, LOGPROB], upstream[index, ENTROPY]
        row = np.int64(out.ctypes.data) + index * out.strides[0]
        if of_logprob == 0 and of_entropy == 0:
            for token in range(state.size):
                pointer(row, np.float32)[token] = 0
            continue
        # A token's slope is its mass times (base + per_gap * its gap).
        state.top, log_mass = summary[index, TOP], summary[index, LOG_MASS]
        factor = -inverse_temperature * math.exp(-log_mass)
        base, per_gap = factor * (of_logprob + of_entropy * (summary[index, ENTROPY] - log_mass)), factor * of_entropy
        item = 4 if state.encoding == FLOAT32 else 2
        for block in range(state.blocks):
            first = min(block * WIDTH, state.size - WIDTH)  # The last block overlaps the one before it.
            gaps = gaps_of(state, widen(state.logits + first * item, state.encoding, 0))
            store(pointer(row + 4 * first, np.float32), 0, exponential(gaps) * (_finite(gaps) * per_gap + base))
        if 0 <= ids[index] < state.size:
            out[index, ids[index]] += of_logprob * inverse_temperature
