"""The reference's two functions as Triton kernels. Each reads the logits once, and nothing waits for the device."""

from __future__ import annotations

import triton
import triton.language as tl
from torch import Tensor

from tokenway.rows.fields import IGNORE
from tokenway.sampling.backends.triton.backend import launch
from tokenway.sampling.backends.triton.blocks import BLOCK, row_index
from tokenway.sampling.backends.triton.ranks import INFINITY
from tokenway.sampling.backends.triton.scan import SPAN, gaps_in_blocks, ids_of_span, read_span
from tokenway.sampling.token_logprobs import reference

_IGNORE, _COLUMNS = tl.constexpr(IGNORE), tl.constexpr(reference.SUMMARY_COLUMNS)
_LOGPROB, _ENTROPY = tl.constexpr(reference.LOGPROB), tl.constexpr(reference.ENTROPY)
_TOP, _LOG_MASS = tl.constexpr(reference.TOP), tl.constexpr(reference.LOG_MASS)
_WARPS = 8


def summarize(logits: Tensor, ids: Tensor, inverse_temperature: float, summary: Tensor) -> None:
    rows = (logits, logits.stride(0), logits.shape[1], ids, inverse_temperature)
    launch(summarize_row, logits, (len(logits),), _WARPS, *rows, summary)


def differentiate(
    logits: Tensor, ids: Tensor, inverse_temperature: float, summary: Tensor, upstream: Tensor, gradient: Tensor
) -> None:
    rows = (logits, logits.stride(0), logits.shape[1], ids, inverse_temperature)
    grid = (len(logits), triton.cdiv(logits.shape[1], SPAN.value * BLOCK.value))
    launch(differentiate_span, logits, grid, _WARPS, *rows, summary, upstream, gradient, gradient.stride(0))


@triton.jit
def summarize_row(
    logits: tl.tensor,
    row_stride: tl.tensor,
    size: tl.tensor,
    ids: tl.tensor,
    inverse_temperature: tl.tensor,
    summary: tl.tensor,
) -> None:
    """Each of a span's 64 blocks keeps running sums of its own, so that threads meet only at the end."""
    index = row_index()
    row, token = logits + index * row_stride, tl.load(ids + index)
    is_known = (token >= 0) & (token < size)
    tops = tl.full([SPAN], -INFINITY, tl.float32)
    masses, products, span = tl.zeros([SPAN], tl.float32), tl.zeros([SPAN], tl.float32), 0
    while is_known & (span * SPAN * BLOCK < size):
        values = read_span(row, ids_of_span(span)[1], size)
        higher = tl.maximum(tops, tl.max(values, 1))
        masses, products = _rebased(masses, products, tops, higher, inverse_temperature)
        gaps = gaps_in_blocks(values, higher, inverse_temperature)
        own = tl.exp(gaps)
        masses += tl.sum(own, 1)
        products += tl.sum(tl.where(own > 0, own * gaps, 0), 1)
        tops, span = higher, span + 1

    top = tl.max(tops)
    masses, products = _rebased(masses, products, tops, top, inverse_temperature)
    mass = tl.sum(masses)
    log_mass = tl.log(mass)
    gap = (tl.load(row + token, is_known, 0).to(tl.float32) - top) * inverse_temperature
    is_valid = is_known & (tl.abs(top) < INFINITY)
    otherwise = tl.where(token == _IGNORE, 0.0, float("nan"))
    out = summary + index * _COLUMNS
    tl.store(out + _LOGPROB, tl.where(is_valid, gap - log_mass, otherwise))
    tl.store(out + _ENTROPY, tl.where(is_valid, log_mass - tl.sum(products) / mass, otherwise))
    tl.store(out + _TOP, tl.where(is_valid, top, otherwise))
    tl.store(out + _LOG_MASS, tl.where(is_valid, log_mass, otherwise))


@triton.jit
def _rebased(
    masses: tl.tensor, products: tl.tensor, tops: tl.tensor, higher: tl.tensor, inverse_temperature: tl.tensor
) -> tl.tuple:
    """The sums of masses and of masses times gaps, once gaps are counted from `higher` and not from `tops`."""
    shifts = tl.where(masses > 0, (tops - higher) * inverse_temperature, 0)
    factors = tl.exp(shifts)
    return masses * factors, tl.where(factors > 0, (products + masses * shifts) * factors, 0)


@triton.jit
def differentiate_span(
    logits: tl.tensor,
    row_stride: tl.tensor,
    size: tl.tensor,
    ids: tl.tensor,
    inverse_temperature: tl.tensor,
    summary: tl.tensor,
    upstream: tl.tensor,
    gradient: tl.tensor,
    gradient_stride: tl.tensor,
) -> None:
    index, tokens = row_index(), ids_of_span(tl.program_id(1))[1]
    of_logprob, of_entropy = tl.load(upstream + 2 * index + _LOGPROB), tl.load(upstream + 2 * index + _ENTROPY)
    slopes = tl.zeros([SPAN, BLOCK], tl.float32)
    if (of_logprob != 0) | (of_entropy != 0):
        known = summary + index * _COLUMNS
        values = read_span(logits + index * row_stride, tokens, size)
        logprobs = (values - tl.load(known + _TOP)) * inverse_temperature - tl.load(known + _LOG_MASS)
        shares = tl.exp(logprobs)
        slopes = tl.where(shares == 0, 0, -shares * (of_logprob + of_entropy * (logprobs + tl.load(known + _ENTROPY))))
        slopes = (slopes + tl.where(tokens == tl.load(ids + index), of_logprob, 0)) * inverse_temperature
    tl.store(gradient + index * gradient_stride + tokens, slopes, tokens < size)
