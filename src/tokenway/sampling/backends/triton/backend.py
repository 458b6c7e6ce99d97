"""Launching the kernels: the reference's four functions. No shape depends on a result, so the host never waits."""

from __future__ import annotations

import numpy as np
import torch
import triton
from torch import Tensor

from tokenway.core.errors import DataError
from tokenway.core.ragged import Array
from tokenway.sampling.arrays import bitmask_beside
from tokenway.sampling.backends.reference import backend as reference
from tokenway.sampling.backends.resident import ResidentRows
from tokenway.sampling.backends.row_arrays import RowArrays, arrays_of
from tokenway.sampling.backends.triton import kernels
from tokenway.sampling.backends.triton.blocks import Scanned
from tokenway.sampling.backends.triton.cuts import FEW
from tokenway.sampling.backends.triton.scan import SPAN, scan, scan_and_edit, trim
from tokenway.sampling.backends.triton.search import (
    PASSES,
    PIVOTS,
    SAMPLES,
    Search,
    begin_top_k,
    collect,
    settle,
    tally,
)
from tokenway.sampling.noise import BLOCK
from tokenway.sampling.rows import Rows

IS_ON_DEVICE = True

_IS_INTERPRETED = not isinstance(scan, triton.JITFunction)
_SPAN_WARPS = 8
_ROW_WARPS = 16  # A row's program has a multiprocessor nearly to itself, and may use 128 registers a thread.


def draw(logits: Tensor, rows: Rows | RowArrays, bitmask: Tensor | Array | None) -> Tensor:
    rows = _checked(logits, rows)
    if rows.has_rare_cuts:
        return torch.as_tensor(reference.draw(logits, rows, bitmask))
    scanned = _scan(logits, rows, bitmask, _list_length(rows))
    tokens = logits.new_empty(len(rows), dtype=torch.int64)
    _for_rows(kernels.draw, scanned, *_search_large_counts(scanned, rows), tokens)
    return tokens


def process(logits: Tensor, rows: Rows | RowArrays, bitmask: Tensor | Array | None) -> Tensor:
    rows = _checked(logits, rows)
    if rows.has_rare_cuts:
        return torch.as_tensor(reference.process(logits, rows, bitmask))
    scanned, cuts = _scan_and_cut(logits, rows, bitmask)
    processed = logits.new_empty(logits.shape, dtype=torch.float32)
    _for_spans(kernels.write_processed, scanned, cuts, processed)
    return processed


def score(
    logits: Tensor, rows: Rows | RowArrays, bitmask: Tensor | Array | None, tokens: Tensor, top_n: int
) -> tuple[Tensor | Array, ...]:
    rows = _checked(logits, rows)
    if rows.has_rare_cuts:
        return reference.score(logits, rows, bitmask, tokens, top_n)
    scanned, cuts = _scan_and_cut(logits, rows, bitmask, top_n)
    if rows.most_top_k or rows.has_top_p or rows.has_min_p:
        _for_spans(trim, scanned, cuts)
    counts = None
    if top_n > FEW.value:
        top_n_cuts = _search_top_k(scanned, cuts.new_full((1,), top_n).expand(len(rows)))
        counts = logits.new_zeros(len(rows), dtype=torch.int32)
        _for_spans(kernels.list_best, scanned, cuts, top_n_cuts, counts)

    chosen = logits.new_empty(len(rows), dtype=torch.float32)
    ranks = logits.new_empty((len(rows), top_n), dtype=torch.int64)
    ids, logprobs = torch.empty_like(ranks), torch.empty_like(ranks, dtype=torch.float32)
    _for_rows(kernels.score, scanned, cuts, counts, tokens, chosen, top_n, ranks, ids, logprobs)
    order = ranks.argsort(dim=1, descending=True)
    return chosen, ids.gather(1, order), logprobs.gather(1, order)


def append(rows: ResidentRows, drawn: Tensor, pad_id: int) -> Tensor:
    tokens = torch.empty_like(drawn)
    state = (rows.integers, rows.new_tokens, rows.new_tokens.shape[1], rows.stop_ids, rows.stop_ids.shape[1])
    launch(kernels.append, drawn, (len(rows),), 1, drawn, tokens, *state, rows.counts, rows.width, pad_id)
    return tokens


def _checked(logits: Tensor | Array, rows: Rows | RowArrays) -> RowArrays:
    if not isinstance(logits, Tensor) or not _can_run_on(logits):
        place = f"on {logits.device}" if isinstance(logits, Tensor) else "a NumPy array"
        remedy = "Give a CUDA tensor, or leave the backend out. With TRITON_INTERPRET=1, CPU tensors work too, slowly."
        raise DataError(f'backend is "triton", and the logits are {place}', remedy)
    return arrays_of(rows, logits)


def _can_run_on(logits: Tensor) -> bool:
    return logits.is_cuda or (_IS_INTERPRETED and logits.is_cpu)


def _list_length(rows: RowArrays, top_n: int = 0) -> int:
    """The best k tokens lie in fewer than 2k blocks, all of whose tokens may be listed."""
    return min(rows.width, 2 * BLOCK * max(rows.most_top_k, rows.most_protected, top_n))


def _scan(logits: Tensor, rows: RowArrays, bitmask: Tensor | Array | None, list_length: int) -> Scanned:
    logits = logits if logits.stride(1) == 1 else logits.contiguous()
    count, size = logits.shape
    has_edits = any(edit is not None for edit in (bitmask, rows.bias, rows.counts, rows.repeats, rows.is_stop))
    values = logits.new_empty(logits.shape, dtype=torch.float32) if has_edits else logits
    summaries = (count, -(-size // BLOCK))
    scanned = Scanned(
        logits=values,
        row_stride=values.stride(0),
        size=size,
        block_ranks=logits.new_empty(summaries, dtype=torch.int64),
        block_masses=logits.new_empty(summaries, dtype=torch.float32),
        block_list=logits.new_empty(summaries, dtype=torch.int32),
        token_list=logits.new_empty((count, list_length), dtype=torch.int64),
        list_stride=list_length,
        floats=rows.floats,
        integers=rows.integers,
    )
    if not has_edits:
        _for_spans(scan, scanned)
        return scanned

    words = None if bitmask is None else bitmask_beside(logits, bitmask)
    word_count = 0 if words is None else words.shape[1]
    inputs = (logits, logits.stride(0), rows.bias, _row_stride(rows.bias), words, word_count, rows.counts, rows.repeats)
    has_other = None if rows.is_stop is None else logits.new_zeros(count, dtype=torch.int32)
    _for_spans(scan_and_edit, scanned, *inputs, rows.is_stop, _row_stride(rows.is_stop), has_other, False)
    if has_other is not None:
        _for_spans(scan_and_edit, scanned, *inputs, None, 0, has_other, True)
    return scanned


def _row_stride(edit: Tensor | Array | None) -> int:
    return edit.stride(0) if isinstance(edit, Tensor) else 0


def _scan_and_cut(
    logits: Tensor, rows: RowArrays, bitmask: Tensor | Array | None, top_n: int = 0
) -> tuple[Scanned, Tensor]:
    all_keep_few = rows.least_top_k > 0 and rows.most_top_k <= FEW.value
    searches_top_p = rows.has_top_p and not all_keep_few
    scanned = _scan(logits, rows, bitmask, rows.width if searches_top_p else _list_length(rows, top_n))
    search = _new_search(scanned) if searches_top_p else None
    cuts = logits.new_empty(len(rows), dtype=torch.int64)
    _for_rows(kernels.find_cuts, scanned, *_search_large_counts(scanned, rows), search, cuts)
    if search is not None:
        _finish_search(scanned, search, cuts, by_mass=True)
    return scanned, cuts


def _search_large_counts(scanned: Scanned, rows: RowArrays) -> tuple[Tensor | None, Tensor | None]:
    """The cuts of top-k and of `min_tokens_to_keep`, each None unless some row asks for more than a few tokens."""
    top_k_cuts = protected_cuts = None
    if rows.most_top_k > FEW.value:
        top_k_cuts = _search_top_k(scanned, torch.as_tensor(rows.column("top_k")))
        if rows.has_top_p:
            _for_spans(trim, scanned, top_k_cuts)
    if rows.most_protected > FEW.value:
        protected_cuts = _search_top_k(scanned, torch.as_tensor(rows.column("min_tokens_to_keep")))
    return top_k_cuts, protected_cuts


def _search_top_k(scanned: Scanned, wanted: Tensor) -> Tensor:
    search, cuts = _new_search(scanned), wanted.new_empty(len(wanted))
    _for_rows(begin_top_k, scanned, wanted, wanted.stride(0), search, cuts)
    _finish_search(scanned, search, cuts, by_mass=False)
    return cuts


def _new_search(scanned: Scanned) -> Search:
    new_empty, (count, spans) = scanned.logits.new_empty, _spans(scanned)
    return Search(
        ends=new_empty((count, 2), dtype=torch.int64),
        goals=new_empty((count, 2), dtype=torch.float32),
        samples=new_empty((count, SAMPLES.value), dtype=torch.int64),
        pivots=new_empty((count, PASSES.value, PIVOTS.value), dtype=torch.int64),
        tallies=new_empty((count, PASSES.value, spans, PIVOTS.value), dtype=torch.float32),
        counts=new_empty(count, dtype=torch.int32),
    )


def _finish_search(scanned: Scanned, search: Search, cuts: Tensor, *, by_mass: bool) -> None:
    for number in range(PASSES.value):
        _for_spans(tally, scanned, search, number, by_mass)
    _for_spans(collect, scanned, search)
    _for_rows(settle, scanned, search, cuts, by_mass)


def _spans(scanned: Scanned) -> tuple[int, int]:
    return scanned.logits.shape[0], -(-scanned.size // (BLOCK * SPAN.value))


def _for_rows(kernel: triton.JITFunction, scanned: Scanned, *arguments: object) -> None:
    launch(kernel, scanned.logits, (scanned.logits.shape[0],), _ROW_WARPS, scanned, *arguments)


def _for_spans(kernel: triton.JITFunction, scanned: Scanned, *arguments: object) -> None:
    launch(kernel, scanned.logits, _spans(scanned), _SPAN_WARPS, scanned, *arguments)


def launch(kernel: triton.JITFunction, beside: Tensor, grid: tuple[int, ...], warps: int, *arguments: object) -> None:
    # Triton launches on the current device, whichever the tensors are on. Its interpreter computes with NumPy.
    with torch.cuda.device_of(beside) if beside.is_cuda else np.errstate(all="ignore"):
        # A fused multiply-add rounds once where the reference rounds twice, which would break ties among penalties.
        kernel[grid](*arguments, num_warps=warps, enable_fp_fusion=False)
