"""What a backend offers, and which one a call gets."""

from __future__ import annotations

import functools
import importlib
from types import SimpleNamespace
from typing import TYPE_CHECKING, Literal, Protocol, cast, get_args

import numpy as np

from tokenway.core.errors import DataError, brief, check_choice, import_extra
from tokenway.core.ragged import Array
from tokenway.sampling.arrays import Tensorlike
from tokenway.sampling.backends.resident import ResidentRows
from tokenway.sampling.backends.row_arrays import FEW, RowArrays
from tokenway.sampling.backends.sharded.shard import VocabShard
from tokenway.sampling.backends.trial import triton_works
from tokenway.sampling.rows import Rows

if TYPE_CHECKING:
    import torch

BackendName = Literal["numba", "torch", "triton", "reference"]
# What a call needs: tokens; tokens and log-probabilities; processed logits; or a step that a CUDA graph can hold.
Need = Literal["draw", "score", "process", "capture"]

_NAMES = get_args(BackendName)
_FOLDERS = {"numba": "cpu"}


class Backend(Protocol):
    """A module with the reference's functions.

    If `IS_ON_DEVICE`, it never waits for the device. A `Sampler` then keeps its rows there, and calls `append`.
    Otherwise the rows stay on the host: `choose` gives tokens there, and `deliver` puts them beside the logits.
    """

    IS_ON_DEVICE: bool

    def draw(self, logits: Tensorlike, rows: Rows | RowArrays, bitmask: Tensorlike | None) -> Tensorlike: ...

    def process(self, logits: Tensorlike, rows: Rows, bitmask: Tensorlike | None) -> Tensorlike: ...

    def score(
        self, logits: Tensorlike, rows: Rows | RowArrays, bitmask: Tensorlike | None, tokens: Tensorlike, top_n: int
    ) -> tuple[Tensorlike, Tensorlike, Tensorlike]: ...

    def append(self, rows: ResidentRows, drawn: Tensorlike, pad_id: int) -> Tensorlike: ...

    def choose(self, logits: Tensorlike, rows: Rows, bitmask: Tensorlike | None) -> Array: ...

    def deliver(self, logits: Tensorlike, tokens: Array) -> Tensorlike: ...


def backend_for(
    logits: Tensorlike, rows: Rows, name: BackendName | None, need: Need, shard: VocabShard | None = None
) -> Backend:
    if shard is not None:
        return _shard_backend(logits, shard, name, need)
    if name is None:
        return _load(_default(logits, rows, need))
    check_choice("backend", name, _NAMES)
    return _load("numba" if name == "torch" and isinstance(logits, np.ndarray) else name)


def check_shard(shard: object, name: BackendName | None, logprobs: int | None = None) -> None:
    if not isinstance(shard, VocabShard):
        raise DataError(f"shard is {brief(shard)}", "Give a VocabShard, or None for whole logits.")
    if name not in (None, "torch", "reference"):
        raise DataError(f"backend {brief(name)} can't sample from a shard", "Leave the backend out.")
    if logprobs is not None:
        raise DataError("a shard gives no log-probabilities", "Gather the logits, and call without the shard.")


def _default(logits: Tensorlike, rows: Rows, need: Need) -> BackendName:
    if isinstance(logits, np.ndarray) or (device := device_type(logits)) == "cpu":
        return "numba"
    if device == "meta":  # It has no values to wait for.
        return "reference"
    if device == "cuda" and _suits_triton(rows, need):
        needs_cuts = need != "draw" or any(max(row.top_k or 0, row.min_tokens_to_keep) > FEW for row in rows.distinct)
        if triton_works(logits, needs_cuts=needs_cuts):
            return "triton"
    return "reference" if need == "capture" else "torch"


def device_type(logits: torch.Tensor) -> str:
    return "cpu" if logits.is_cpu else logits.device.type  # A device object takes a microsecond to make.


def _suits_triton(rows: Rows, need: Need) -> bool:
    """It leaves the rare cuts to the reference and repeats to plain Python, and holds edits as `[B, V]` arrays."""
    if need == "capture":
        return True
    return not (rows.has_rare_cuts or rows.finds_repeats or (need == "process" and not rows.has_cuts))


@functools.cache
def _load(name: BackendName) -> Backend:
    if name == "triton":
        for package in ("torch", "triton"):
            import_extra(package, "gpu", 'backend="triton"')
    return cast(Backend, importlib.import_module(f"tokenway.sampling.backends.{_FOLDERS.get(name, name)}.backend"))


def _shard_backend(logits: Tensorlike, shard: VocabShard, name: BackendName | None, need: Need) -> Backend:
    from tokenway.sampling.backends.sharded import reference, rounds  # They import torch.

    if name == "reference" or (name is None and (need == "capture" or getattr(logits, "is_meta", False))):
        draw = functools.partial(reference.draw, shard)
        return cast(Backend, SimpleNamespace(IS_ON_DEVICE=True, draw=draw, append=_load("reference").append))
    draw, choose = functools.partial(rounds.draw, shard), functools.partial(rounds.choose, shard)
    return cast(Backend, SimpleNamespace(IS_ON_DEVICE=False, draw=draw, choose=choose, deliver=_load("torch").deliver))
