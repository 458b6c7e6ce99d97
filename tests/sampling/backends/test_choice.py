"""Which backend a call gets. CPU tensors stand in for those of other devices."""

import importlib.util
import warnings

import numpy as np
import pytest
import torch

import tokenway as tw
from tests.sampling.devices import COMMON_CONTROLS, HAS_TRITON, pretend_device_type
from tokenway.sampling.backends import choice, trial
from tokenway.sampling.backends.reference import backend as reference
from tokenway.sampling.rows import Rows

LOGITS = torch.randn(3, 500, generator=torch.Generator().manual_seed(0))


def chosen(need="draw", **controls):
    rows = Rows.of_call(3, tw.SamplingParams(**controls), 0, None, None, None)
    return choice.backend_for(LOGITS, rows, None, need).__name__.split(".")[-2]


@pytest.mark.parametrize("device", ["mps", "npu", "xpu"])
def test_other_devices_get_the_torch_backend(device, monkeypatch):
    pretend_device_type(monkeypatch, device)
    assert [chosen(need) for need in ("draw", "score", "process", "capture")] == ["torch"] * 3 + ["reference"]


def test_cuda_without_triton_gets_the_torch_backend_and_no_warning(monkeypatch):
    pretend_device_type(monkeypatch, "cuda")
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with warnings.catch_warnings(action="error"):
        assert (chosen(), chosen("capture")) == ("torch", "reference")


@pytest.mark.skipif(not HAS_TRITON, reason="triton is not installed")
def test_what_the_triton_kernels_would_do_slowly_goes_to_the_torch_backend(monkeypatch):
    pretend_device_type(monkeypatch, "cuda")
    monkeypatch.setattr(choice, "triton_works", lambda logits, needs_cuts: True)
    assert {chosen(), chosen("score"), chosen("process", top_k=5), chosen("capture", typical_p=0.5)} == {"triton"}
    assert {chosen(typical_p=0.5), chosen(no_repeat_ngram_size=2), chosen("process", presence_penalty=1)} == {"torch"}


def fail_to_compile(*arguments):
    raise RuntimeError("at 3:4\nPTX is too new")


def draw_the_first(logits, *arguments):
    return torch.zeros(len(logits), dtype=torch.int64)


@pytest.mark.skipif(not HAS_TRITON, reason="triton is not installed")
@pytest.mark.parametrize(
    ("draw", "cause"),
    [
        (fail_to_compile, r"could not run \(RuntimeError: PTX is too new\)"),
        (draw_the_first, "disagree with the reference"),
    ],
)
def test_kernels_that_fail_their_trial_are_named_once_and_left_out(draw, cause, monkeypatch):
    from tokenway.sampling.backends.triton import backend

    pretend_device_type(monkeypatch, "cuda")
    monkeypatch.setattr(backend, "draw", draw)
    monkeypatch.setattr(backend, "append", reference.append)
    sampler = tw.Sampler(COMMON_CONTROLS, [[1]] * 3, seed=0)
    plain = tw.Sampler(COMMON_CONTROLS, [[1]] * 3, seed=0, backend="numba")
    with pytest.warns(UserWarning, match=cause) as said:
        for logits in (LOGITS, LOGITS.half(), LOGITS):
            assert sampler.step(logits).tolist() == plain.step(logits).tolist()
        assert chosen("process", top_k=5) == "torch"
    assert len(said) == 1


def test_a_reserved_sampler_keeps_its_rows_on_any_device(monkeypatch):
    pretend_device_type(monkeypatch, "mps")
    sampler = tw.Sampler(tw.SamplingParams(temperature=0), [[1]] * 3)
    sampler.reserve(LOGITS, 1)
    assert [sampler.step(LOGITS).tolist() for _ in range(2)] == [LOGITS.argmax(1).tolist(), [-1] * 3]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("nudge", [-3e-6, 3e-6])
def test_the_trial_has_no_near_tie_that_a_sound_gpu_could_fail_on(dtype, nudge, monkeypatch):
    logits = torch.from_numpy(trial.fixed_logits()).to(dtype)
    expected = trial._results(reference, logits, needs_cuts=True)
    for name in ("_PLAIN", "_PENALIZED", "_WIDE"):
        nudged = [row.replace(top_p=row.top_p + nudge) if row.top_p < 1 else row for row in getattr(trial, name)]
        monkeypatch.setattr(trial, name, nudged)
    assert all(map(np.array_equal, trial._results(reference, logits, needs_cuts=True), expected))
