"""The Triton kernels of `token_logprobs`: on CUDA where there is a GPU, and else in Triton's interpreter."""

import pytest

from tests.sampling.cases import DTYPES
from tests.sampling.devices import DEVICE, pretend_device_type
from tests.sampling.token_logprobs import cases
from tokenway.sampling.token_logprobs import gpu


@pytest.fixture(autouse=True)
def the_kernels_pass_their_trial_and_run(monkeypatch):
    pretend_device_type(monkeypatch, "cuda")
    launched, launch = [], gpu.launch
    monkeypatch.setattr(gpu, "launch", lambda kernel, *rest: (launched.append(kernel), launch(kernel, *rest)))
    yield
    assert launched[2:4].count(gpu.summarize_row) and gpu.differentiate_span in launched[2:]


@pytest.mark.parametrize(("size", "dtype"), list(zip([9001, 4096, 65], DTYPES, strict=True)))
def test_values_and_gradients(size, dtype):
    cases.check_values_and_gradients(size, dtype, DEVICE)


def test_broken_rows():
    cases.check_broken_rows(DEVICE)


def test_hidden_states():
    cases.check_hidden_states(DTYPES[0], DEVICE)
