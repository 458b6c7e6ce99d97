"""What can be shown of the Triton kernels without a GPU."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import tokenway as tw
from tests.conftest import ROOT
from tests.sampling.devices import CAN_RUN_KERNELS, HAS_TRITON

_LAUNCHED = r" {4}(?:launch|_for_rows|_for_spans)\(\s*(?:kernels\.)?(\w+)"

needs_triton = pytest.mark.skipif(not HAS_TRITON, reason="triton is not installed")


def python(*arguments, interpret):
    environment = os.environ | {"TRITON_INTERPRET": str(int(interpret))}
    done = subprocess.run([sys.executable, *arguments], cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@needs_triton
@pytest.mark.skipif(CAN_RUN_KERNELS, reason="test_gpu_kernels.py runs in this process")
def test_the_kernels_in_the_interpreter():
    files = [
        Path(__file__).with_name(name) for name in ("test_gpu_kernels.py", "test_token_logprobs.py", "test_traffic.py")
    ]
    summary = python("-m", "pytest", "-q", *files, interpret=True).splitlines()[-1]
    assert " passed" in summary


@needs_triton
@pytest.mark.parametrize("capability", [80, 90])
def test_every_kernel_compiles_and_fits_in_its_registers(capability):
    kernels = json.loads(
        python("-m", "tests.sampling.backends.triton.compile_kernels", str(capability), interpret=False)
    )
    launchers = ("backends/triton/backend.py", "token_logprobs/gpu.py")
    launcher = "".join((ROOT / "src/tokenway/sampling" / name).read_text() for name in launchers)
    assert {kernel["name"] for kernel in kernels} == set(re.findall(_LAUNCHED, launcher)) - {"kernel"}
    for kernel in kernels:
        assert kernel["target"] == f"sm_{capability}"
        assert not kernel["has_float64"], kernel
        assert kernel["spilled_bytes"] <= 16 and kernel["shared_bytes"] <= 48 * 1024, kernel
    # The pass that sets the speed reads 16 bytes at a time, and leaves room for 48 warps on a multiprocessor.
    usual_scan, usual_draw = kernels[:2]
    assert usual_scan["name"] == "scan" and usual_scan["has_wide_loads"] and usual_scan["registers"] <= 40
    assert usual_draw["name"] == "draw" and usual_scan["spilled_bytes"] == usual_draw["spilled_bytes"] == 0


@needs_triton
@pytest.mark.skipif(os.environ.get("TRITON_INTERPRET") == "1", reason="the interpreter takes CPU tensors")
@pytest.mark.parametrize(("logits", "place"), [(np.zeros((1, 4)), "a NumPy array"), (torch.zeros(1, 4), "on cpu")])
def test_logits_that_are_not_on_a_gpu_are_refused(logits, place):
    with pytest.raises(tw.DataError, match=f"the logits are {place}. Give a CUDA tensor"):
        tw.sample(logits, tw.SamplingParams(), backend="triton")


def test_without_triton_only_its_backend_is_missing():
    code = """
import sys
sys.modules["triton"] = None
import torch, tokenway as tw
print(tw.Sampler(tw.SamplingParams(top_k=1), [[0]], backend="reference").step(torch.eye(2)[1:]).tolist())
try:
    tw.sample(torch.eye(2), tw.SamplingParams(), backend="triton")
except tw.DataError as error:
    print(error)
"""
    assert python("-c", code, interpret=False).startswith('[1]\nbackend="triton" needs triton')
