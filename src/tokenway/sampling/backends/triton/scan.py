"""The one pass over all the logits. Each row is split over programs, so that a batch of one still spreads out."""

from __future__ import annotations

import triton
import triton.language as tl

from tokenway.sampling.backends.triton.blocks import BLOCK, Scanned, row_index
from tokenway.sampling.backends.triton.ranks import EVERY_TOKEN, INFINITY, INVALID, LAST_ID, NO_TOKEN, rank_of, reaches
from tokenway.sampling.backends.triton.tables import (
    FLOAT_COLUMNS,
    FREQUENCY_PENALTY,
    INTEGER_COLUMNS,
    INVERSE_TEMPERATURE,
    PRESENCE_PENALTY,
    REPETITION_PENALTY,
    STOP_BAN,
)

SPAN = tl.constexpr(64)  # Blocks for each program.


@triton.jit
def scan(scanned: Scanned) -> None:
    """Costs one read."""
    index, blocks, ids = span_of_program()
    _sum_up(scanned, index, blocks, ids, read_span(scanned.logits + index * scanned.row_stride, ids, scanned.size))


@triton.jit
def read_span(row: tl.tensor, ids: tl.tensor, size: tl.tensor) -> tl.tensor:
    """As float32: -inf past the row's end, and +inf for NaN, so that a maximum finds it."""
    values = tl.load(row + ids, ids < size, -INFINITY).to(tl.float32)
    return tl.where(values < INFINITY, values, INFINITY)


@triton.jit
def scan_and_edit(
    scanned: Scanned,
    logits: tl.tensor,
    row_stride: tl.tensor,
    bias: tl.tensor,
    bias_stride: tl.tensor,
    bitmask: tl.tensor,
    words: tl.tensor,
    counts: tl.tensor,
    repeats: tl.tensor,
    is_stop: tl.tensor,
    stop_stride: tl.tensor,
    has_other: tl.tensor,
    GIVES_WAY: tl.constexpr,
) -> None:
    """Costs one read of the logits and of each edit that is not None, and one write.

    No program can tell alone whether a row has only stop tokens left. So those that see another token set `has_other`,
    and a second launch, with `GIVES_WAY`, does the remaining rows again without their minimum length.
    """
    index, blocks, ids = span_of_program()
    is_due = tl.load(has_other + index) == 0 if GIVES_WAY else True
    if is_due:
        is_real, size, floats = ids < scanned.size, scanned.size, scanned.floats + index * FLOAT_COLUMNS
        raw = tl.load(logits + index * row_stride + ids, is_real, -INFINITY).to(tl.float32)
        values = raw
        if bias is not None:
            values += tl.load(bias + index * bias_stride + ids, is_real, 0)
        if bitmask is not None:
            word = tl.load(bitmask + index * words + (ids >> 5), (ids >> 5) < words, 0)
            values = tl.where((word >> (ids & 31)) & 1 != 0, values, -INFINITY)
        if counts is not None:
            values = _penalize(values, tl.load(counts + index * size + ids, is_real, 0), floats)
        if repeats is not None:
            penalties = tl.load(repeats + index * size + ids, is_real, 0)
            values = tl.where(penalties < INFINITY, values - penalties, -INFINITY)
        if is_stop is not None:
            is_early = tl.load(scanned.integers + index * INTEGER_COLUMNS + STOP_BAN) > 0
            is_banned = tl.load(is_stop + index * stop_stride + ids, ids < tl.where(is_early, size, 0), 0)
            values = tl.where(is_banned, -INFINITY, values)
            tl.store(has_other + index, 1, tl.max((values > -INFINITY).to(tl.int32)) != 0)
        values = tl.where((raw < INFINITY) & (values < INFINITY), values, INFINITY)
        tl.store(scanned.logits + index * scanned.row_stride + ids, values, is_real)
        _sum_up(scanned, index, blocks, ids, values)


@triton.jit
def trim(scanned: Scanned, cuts: tl.tensor) -> None:
    """Makes the summaries those of the tokens that reach each row's cut. Reads the blocks that reach it."""
    index, blocks, ids = span_of_program()
    cut = tl.load(cuts + index)
    if (cut > EVERY_TOKEN) & (cut < INVALID):
        values = open_span(scanned, cut)
        tl.debug_barrier()  # Every thread has read the summaries before one of them writes there.
        _sum_up(scanned, index, blocks, ids, tl.where(reaches(values, ids, cut), values, -INFINITY))


@triton.jit
def span_of_program() -> tl.tuple:
    """Its row, its blocks and their ids."""
    blocks, ids = ids_of_span(tl.program_id(1))
    return row_index(), blocks, ids


@triton.jit
def ids_of_span(span: tl.tensor) -> tl.tuple:
    """Its blocks and their ids."""
    blocks = span * SPAN + tl.arange(0, SPAN)
    return blocks, blocks[:, None] * BLOCK + tl.arange(0, BLOCK)[None, :]


@triton.jit
def gaps_in_blocks(values: tl.tensor, tops: tl.tensor, inverse_temperature: tl.tensor) -> tl.tensor:
    return (values - tl.where(tops > -INFINITY, tops, 0)[:, None]) * inverse_temperature


@triton.jit
def open_span(scanned: Scanned, cut: tl.tensor) -> tl.tensor:
    """This program's logits. A block that doesn't reach the cut is -inf, and costs no read."""
    index, blocks, ids = span_of_program()
    count = (scanned.size + BLOCK - 1) // BLOCK
    is_open = tl.load(scanned.block_ranks + index * count + blocks, blocks < count, NO_TOKEN) >= cut
    is_read = is_open[:, None] & (ids < scanned.size)
    return tl.load(scanned.logits + index * scanned.row_stride + ids, is_read, -INFINITY).to(tl.float32)


@triton.jit
def _penalize(values: tl.tensor, counts: tl.tensor, floats: tl.tensor) -> tl.tensor:
    repetition = tl.load(floats + REPETITION_PENALTY)
    # Triton's `/` is approximate, and would break ties that the reference keeps.
    values = tl.where(counts > 0, tl.where(values > 0, tl.div_rn(values, repetition), values * repetition), values)
    amounts = (counts >> 1).to(tl.float32) * tl.load(floats + FREQUENCY_PENALTY) + tl.load(floats + PRESENCE_PENALTY)
    return tl.where(counts > 1, values - amounts, values)


@triton.jit
def _sum_up(scanned: Scanned, index: tl.tensor, blocks: tl.tensor, ids: tl.tensor, values: tl.tensor) -> None:
    tops = tl.max(values, 1)
    firsts = tl.min(tl.where(values == tops[:, None], ids, LAST_ID), 1)
    inverse_temperature = tl.load(scanned.floats + index * FLOAT_COLUMNS + INVERSE_TEMPERATURE)
    masses = tl.sum(tl.exp(gaps_in_blocks(values, tops, inverse_temperature)), 1)
    count = (scanned.size + BLOCK - 1) // BLOCK
    tl.store(scanned.block_ranks + index * count + blocks, rank_of(tops, firsts), blocks < count)
    tl.store(scanned.block_masses + index * count + blocks, masses, blocks < count)
