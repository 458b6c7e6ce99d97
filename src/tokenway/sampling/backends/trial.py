"""Trying the Triton kernels on a GPU before they become its default, since they may never have met that model."""

from __future__ import annotations

import importlib
import importlib.util
import threading
import warnings
from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np

from tokenway.core.ragged import Array, on_host
from tokenway.core.rng import mix
from tokenway.sampling.arrays import Tensorlike, refuse_capture
from tokenway.sampling.backends.reference import backend as reference
from tokenway.sampling.backends.resident import ResidentRows
from tokenway.sampling.backends.row_arrays import FEW
from tokenway.sampling.params import SamplingParams
from tokenway.sampling.rows import Rows

if TYPE_CHECKING:
    import torch

# Four programs share a row, and its last block is partial. Like most sizes it is a multiple of 16, for
# which Triton compiles kernels of their own.
_SIZE = 3 * 4096 + 16
_PLAIN = (
    SamplingParams(temperature=0),
    SamplingParams(temperature=0.8, top_k=50, top_p=0.9),
    SamplingParams(temperature=0.7, top_p=0.6),
    SamplingParams(temperature=1.5, min_p=0.001),
)
_PENALIZED = tuple(params.replace(repetition_penalty=1.5, presence_penalty=0.5) for params in _PLAIN)
_WIDE = (
    SamplingParams(top_k=3000),
    SamplingParams(top_k=3000, top_p=0.8),
    SamplingParams(top_p=0.85),
    SamplingParams(top_p=0.1, min_tokens_to_keep=FEW + 1),
)

_passed: dict[object, bool] = {}
_failed_devices: set[object] = set()
_lock = threading.Lock()


def triton_works(logits: torch.Tensor, *, needs_cuts: bool) -> bool:
    """Whether Triton is installed, and its kernels give the reference's results on this device and in this dtype.

    The kernels that find whole cuts, for processed logits, log-probabilities and a large top-k, take seconds to
    compile. So they are tried only once a call `needs_cuts`.
    """
    return passes_trial(logits, "cuts" if needs_cuts else "draws", lambda: _sampled_on(logits, needs_cuts))


def passes_trial(logits: torch.Tensor, name: str, results: Callable[[], tuple[list[Array], list[Array]]]) -> bool:
    """Whether some kernels' results equal the reference's. They are tried once for each device and dtype."""
    key = (logits.device, logits.dtype, name)
    if key not in _passed:
        refuse_capture(logits)
        with _lock:
            if key not in _passed:
                _passed[key] = logits.device not in _failed_devices and _passes(logits, results)
    return _passed[key] and logits.device not in _failed_devices


def _passes(logits: torch.Tensor, results: Callable[[], tuple[list[Array], list[Array]]]) -> bool:
    if importlib.util.find_spec("triton") is None:
        return False
    try:
        actual, expected = results()
        if all(np.allclose(a, b, rtol=1e-6, atol=1e-4) for a, b in zip(actual, expected, strict=True)):
            return True
        cause = "disagree with the reference"
    except MemoryError:
        raise
    except Exception as error:  # A compiler, a driver and a missing C toolchain each raise their own.
        if type(error).__name__ == "OutOfMemoryError":  # That says nothing of the kernels.
            raise
        cause = f"could not run ({type(error).__name__}: {(str(error).strip().splitlines() or [''])[-1]})"
    _failed_devices.add(logits.device)
    warnings.warn(
        f"Tokenway's Triton kernels {cause} on {logits.device}, so it works there without them.", stacklevel=2
    )
    return False


def fixed_logits() -> Array:
    """Zipf's law, in a scattered order."""
    ranks = mix(np.arange(len(_PLAIN) * _SIZE)).reshape(len(_PLAIN), _SIZE).argsort(axis=1)
    return (12 - 1.2 * np.log1p(ranks)).astype(np.float32)


def _sampled_on(logits: torch.Tensor, needs_cuts: bool) -> tuple[list[Array], list[Array]]:
    kernels = importlib.import_module("tokenway.sampling.backends.triton.backend")
    case = logits.new_tensor(fixed_logits())
    return _results(kernels, case, needs_cuts), _results(reference, on_host(case), needs_cuts)


def _results(backend: ModuleType, logits: Tensorlike, needs_cuts: bool) -> list[Array]:
    """Of two steps with each set of params."""
    count, results = len(logits), []
    cases = (_PLAIN, _PENALIZED, _WIDE) if needs_cuts else (_PLAIN, _PENALIZED)
    prompts = fixed_logits().argmax(axis=1)[:, None]
    for params in cases:
        rows = ResidentRows(Rows.of_call(count, params, 0, None, prompts, None), logits, 0)
        for _ in range(2):
            tokens = backend.draw(logits, rows, None)
            if needs_cuts:
                results.append(backend.process(logits, rows, None))
                results += backend.score(logits, rows, None, tokens, FEW + 1 if params is _WIDE else 3)
            results.append(backend.append(rows, tokens, -1))
    return [on_host(result) for result in results]
