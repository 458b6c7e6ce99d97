"""Choosing a backend, and what is built on any of them."""

from __future__ import annotations

import importlib
from typing import Any, NamedTuple

import numpy as np

from tokenway.core.errors import check_choice, check_int
from tokenway.core.ragged import Array
from tokenway.sampling.params import SamplingParams
from tokenway.sampling.rows import Rows

_MODULES = {"numba": "tokenway.sampling.cpu.backend", "reference": "tokenway.sampling.reference"}
_loaded: dict[str, Any] = {}
_UNCHANGED = SamplingParams()


class Sampled(NamedTuple):
    """Tokens with their log-probabilities, of the same kind as the logits.

    Attributes:
        tokens: int64 `[B]`.
        logprobs: float32 `[B]`, of those tokens.
        top_ids: int64 `[B, n]`, the best first; -1 where fewer than n tokens are left.
        top_logprobs: float32 `[B, n]`; -inf where the id is -1.
    """

    tokens: Any
    logprobs: Any
    top_ids: Any
    top_logprobs: Any


def backend_for(logits: Any, name: str | None) -> Any:
    """A module with `draw`, `process` and `score`: by default the kernels on the CPU, else the reference."""
    if name is None:
        name = "numba" if isinstance(logits, np.ndarray) or logits.is_cpu else "reference"
    else:
        check_choice("backend", name, _MODULES)
    if name not in _loaded:
        _loaded[name] = importlib.import_module(_MODULES[name])
    return _loaded[name]


def with_logprobs(
    backend: Any, logits: Any, rows: Rows, bitmask: Array | None, tokens: Any, top_n: int, mode: str
) -> Sampled:
    check_choice("logprobs_mode", mode, ("raw", "processed"))
    top_n = check_int("logprobs", top_n, 0, logits.shape[1])
    if mode == "raw":
        rows, bitmask = Rows.of_call(len(logits), _UNCHANGED, 0, None, None, None), None
    return Sampled(tokens, *backend.score(logits, rows, bitmask, tokens, top_n))
