"""The device under test, and stand-ins for what only a GPU can show."""

import contextlib
import importlib.util
import os

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

import tokenway as tw
from tokenway.sampling.backends import choice, trial

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
HAS_TRITON = importlib.util.find_spec("triton") is not None
CAN_RUN_KERNELS = HAS_TRITON and (DEVICE == "cuda" or os.environ.get("TRITON_INTERPRET") == "1")

COMMON_CONTROLS = [
    tw.SamplingParams(temperature=0.8, top_k=20, top_p=0.9, repetition_penalty=1.3, logit_bias={3: 2.0}),
    tw.SamplingParams(top_p=0.8, min_p=0.01, frequency_penalty=0.7, presence_penalty=0.3),
    tw.SamplingParams(temperature=0, min_new_tokens=3, stop_token_ids=[5, 6], logit_bias={5: 50.0}),
]


def _tensors(values):
    return [value for value in tree_leaves(values) if isinstance(value, torch.Tensor)]


class Recording(TorchDispatchMode):
    """Replays work as a CUDA graph does: on the same memory, with the same numbers, and with none of the Python.

    It refuses what a graph can't hold: reading a value, a shape that depends on one, and data from the host.
    """

    def __init__(self):
        super().__init__()
        self._calls = []

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        name = operation.overloadpacket.__name__
        assert name not in ("_local_scalar_dense", "nonzero", "masked_select", "lift_fresh"), name
        assert not name.startswith("index") or all(one.dtype != torch.bool for one in _tensors(arguments[1]))
        return self.record(operation, *arguments, **options or {})

    def record(self, function, *arguments, **options):
        with _disable_current_modes():
            results = function(*arguments, **options)
        self._calls.append((function, arguments, options, results))
        return results

    def replay(self):
        for function, arguments, options, results in self._calls:
            for old, new in zip(_tensors(results), _tensors(function(*arguments, **options)), strict=True):
                if old.data_ptr() != new.data_ptr():
                    old.copy_(new)


def check_replays(backend, recording):
    """A captured step, replayed on new logits and bitmasks, gives what the CPU kernels give."""
    rng, size, steps, prompts = np.random.default_rng(0), 200, 6, [[1, 2], [3], []]
    logits = torch.from_numpy(rng.normal(size=(steps + 1, 3, size)).astype(np.float32) * 0.5)
    logits[:, :, :4] += 4
    bitmasks = torch.from_numpy(rng.integers(0, 2**31, (steps + 1, 3, 7), np.int32) | 0xFF)
    captured, plain = (tw.Sampler(COMMON_CONTROLS, prompts, seed=1, backend=name) for name in (backend, "numba"))
    inputs, bitmask = logits[0].to(DEVICE, copy=True), bitmasks[0].to(DEVICE, copy=True)
    captured.reserve(inputs, steps, bitmask=bitmask, logprobs=1)
    assert captured.output_ids == [[], [], []]

    graph = torch.cuda.CUDAGraph() if DEVICE == "cuda" else recording
    with torch.cuda.graph(graph) if DEVICE == "cuda" else recording:
        result = captured.step(inputs, bitmask=bitmask, logprobs=1)
    for step in range(steps):
        inputs.copy_(logits[step])
        bitmask.copy_(bitmasks[step])
        if step or DEVICE == "cuda":  # The stand-in ran the first step as it recorded it.
            graph.replay()
        expected = plain.step(logits[step], bitmask=bitmasks[step], logprobs=1)
        for actual, wanted in zip(result, expected, strict=True):
            torch.testing.assert_close(actual.cpu(), wanted, rtol=1e-4, atol=1e-4)
        assert step % 2 or captured.output_ids == plain.output_ids
    assert captured.finished.tolist() == [False, False, True]

    graph.replay()
    assert result.tokens.tolist() == [-1, -1, 5]  # Out of room, twice, and finished.
    assert result.logprobs.isneginf().all()
    assert captured.output_ids == plain.output_ids


@contextlib.contextmanager
def no_waiting():
    """On CUDA, makes any synchronisation an error."""
    if DEVICE == "cuda":
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        if DEVICE == "cuda":
            torch.cuda.set_sync_debug_mode("default")


def pretend_device_type(monkeypatch, name):
    """Choose backends for tensors as if they were on such a device, which Triton has not been tried on yet."""
    monkeypatch.setattr(choice, "device_type", lambda logits: name)
    monkeypatch.setattr(trial, "_passed", {})
    monkeypatch.setattr(trial, "_failed_devices", set())
