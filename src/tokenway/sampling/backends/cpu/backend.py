"""Calling the kernels: the reference's three functions, over as many threads as the batch repays."""

from __future__ import annotations

import functools
import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numba
import numpy as np

from tokenway.core.ragged import Array, on_host
from tokenway.sampling.arrays import Tensorlike, encoding, like
from tokenway.sampling.backends.cpu.kernels import describe_rows, draw_rows
from tokenway.sampling.backends.cpu.ranks import NO_TOKEN, ids_of
from tokenway.sampling.backends.cpu.workspace import Workspace
from tokenway.sampling.rows import Rows

IS_ON_DEVICE = False

_LOGITS_PER_THREAD = 600_000  # Waking a thread takes about as long as reading these.
_THREADS: int = numba.config.NUMBA_NUM_THREADS
_NO_RESULTS = (0, 0, 0, 0, 0)

_local = threading.local()


class Source(NamedTuple):
    """Where the kernels find the logits of `size` tokens a row. `owner` keeps that memory alive."""

    size: int
    address: int
    row_bytes: int
    encoding: int
    partials: int
    owner: object


class Scores:
    """Room for the kernels' log-probabilities."""

    def __init__(self, count: int, top_n: int) -> None:
        self.chosen = np.full(count, -np.inf, np.float32)
        self.ranks, self.top = np.full((count, top_n), NO_TOKEN), np.full((count, top_n), -np.inf, np.float32)

    def clear(self, rows: Array) -> None:
        self.chosen[rows], self.ranks[rows], self.top[rows] = -np.inf, NO_TOKEN, -np.inf

    def write(self, source: Source, table: Array, rows: Rows, bitmask: Tensorlike | None, tokens: Array) -> None:
        results = (0, self.chosen, self.ranks.shape[1], self.ranks, self.top)
        run(describe_rows, source, table, rows, bitmask, tokens, results)

    def sorted(self) -> tuple[Array, Array, Array]:
        """As `score` gives them."""
        order = np.arange(len(self.ranks))[:, None], np.argsort(-self.ranks, axis=1)
        return self.chosen, ids_of(self.ranks[order]), self.top[order]


def draw_whole(source: Source, table: Array, rows: Rows, bitmask: Tensorlike | None) -> Array:
    tokens = np.empty(len(table), np.int64)
    run(draw_rows, source, table, rows, bitmask, tokens)
    return tokens


def process_whole(source: Source, table: Array, rows: Rows, bitmask: Tensorlike | None) -> Array:
    processed, verdicts = np.empty((len(table), source.size), np.float32), np.empty(len(table), np.int64)
    run(describe_rows, source, table, rows, bitmask, verdicts, (processed, 0, 0, 0, 0))
    return processed


def choose(logits: Tensorlike, rows: Rows, bitmask: Tensorlike | None) -> Array:
    return draw_whole(source_of(logits), rows.table, rows, bitmask)


deliver = like


def draw(logits: Tensorlike, rows: Rows, bitmask: Tensorlike | None) -> Tensorlike:
    return like(logits, choose(logits, rows, bitmask))


def process(logits: Tensorlike, rows: Rows, bitmask: Tensorlike | None) -> Tensorlike:
    return like(logits, process_whole(source_of(logits), rows.table, rows, bitmask))


def score(
    logits: Tensorlike, rows: Rows, bitmask: Tensorlike | None, tokens: Tensorlike, top_n: int
) -> tuple[Tensorlike, ...]:
    scores = Scores(len(rows.table), top_n)
    scores.write(source_of(logits), rows.table, rows, bitmask, on_host(tokens).astype(np.int64))
    return tuple(like(logits, array) for array in scores.sorted())


def run(
    kernel: Callable[..., None],
    source: Source,
    table: Array,
    rows: Rows,
    bitmask: Tensorlike | None,
    tokens: Array,
    results: tuple[Array | int, ...] = _NO_RESULTS,
) -> None:
    """Run a kernel on `table`, which holds some or all of `rows`. `results` are the last fields of a `JOB`."""
    count, size = len(table), source.size
    words = None if bitmask is None else on_host(bitmask)
    mask = (0, 0) if words is None else (words.ctypes.data, words.shape[1])
    outputs = results if results is _NO_RESULTS else [r if isinstance(r, int) else r.ctypes.data for r in results]
    threads = _threads_for(count, size)
    history = int((table["prompt_length"] + table["output_length"]).max(initial=0)) if rows.has_edits else 0
    workspaces = _workspaces(threads, size, history)
    job = workspaces[0].post_job(source.address, source.row_bytes, source.encoding, source.partials, *mask, *outputs)
    # None and not False, for the reason that kernels.py gives.
    edits = True if rows.has_edits or words is not None else None
    rare_cuts = True if rows.has_rare_cuts else None
    partial_rows = True if source.partials else None
    if threads == 1:
        kernel(job, workspaces[0].address, table, tokens, edits, rare_cuts, partial_rows)
    else:
        addressed = (source, rows, words, results, workspaces)
        _share(kernel, job, workspaces[:threads], (table, tokens, edits, rare_cuts, partial_rows), addressed)
    _local.workspaces = workspaces


def run_on_rows(kernel: Callable[..., None], logits: Tensorlike, *arguments: object) -> None:
    """Run a kernel that needs no params on whole rows. It is given a job, a state, and then `arguments`."""
    source, threads = source_of(logits), _threads_for(*logits.shape)
    workspaces = _workspaces(threads, source.size, 0)
    job = workspaces[0].post_job(source.address, source.row_bytes, source.encoding, 0, 0, 0, *_NO_RESULTS)
    _share(kernel, job, workspaces[:threads], arguments, (source, workspaces))
    _local.workspaces = workspaces


def _threads_for(count: int, size: int) -> int:
    return min(_THREADS, count, count * size // _LOGITS_PER_THREAD) or 1


def _share(
    kernel: Callable[..., None], job: int, workspaces: list[Workspace], arguments: tuple[object, ...], addressed: object
) -> None:
    def work(workspace: Workspace, _keep_alive: object = addressed) -> None:  # Even if the caller is interrupted.
        kernel(job, workspace.address, *arguments)

    helpers = [_pool().submit(work, workspace) for workspace in workspaces[1:]]
    try:
        work(workspaces[0])
    finally:
        for helper in helpers:
            if not helper.cancel():  # One that has not started has nothing left to do.
                helper.result()


def source_of(logits: Tensorlike) -> Source:
    """Whole rows. They are copied only if they are not contiguous, or not on the host."""
    size, kind = logits.shape[1], encoding(logits)
    if isinstance(logits, np.ndarray):
        array = logits if logits.strides[1] == logits.itemsize else np.ascontiguousarray(logits)
        return Source(size, array.ctypes.data, array.strides[0], kind, 0, array)
    tensor = logits if logits.is_cpu and logits.stride(1) == 1 else logits.cpu().contiguous()
    return Source(size, tensor.data_ptr(), tensor.stride(0) * tensor.element_size(), kind, 0, tensor)


def _workspaces(count: int, size: int, history: int) -> list[Workspace]:
    """The calling thread's own. They are handed back only after a clean finish, when no helper can be using them."""
    held: list[Workspace] = vars(_local).pop("workspaces", [])
    if held and (held[0].size != size or held[0].history < history):
        held = []
    while len(held) < count:
        held.append(Workspace(size, held[0].history if held else 2 * history))
    return held


@functools.cache
def _pool() -> ThreadPoolExecutor:
    # Not Numba's `parallel=True`: its OpenMP layer aborts forked processes, and its fallback refuses several callers.
    return ThreadPoolExecutor(_THREADS - 1, "tokenway")


os.register_at_fork(after_in_child=_pool.cache_clear)
