"""The Triton kernels against the reference: on CUDA where there is a GPU, and else in Triton's interpreter."""

import math
import warnings

import numpy as np
import pytest
import torch

import tokenway as tw
from tests.sampling.cases import DTYPES, SHAPES, assert_same_values, make_batch, make_logits
from tests.sampling.devices import (
    CAN_RUN_KERNELS,
    COMMON_CONTROLS,
    DEVICE,
    Recording,
    check_replays,
    no_waiting,
    pretend_device_type,
)
from tests.sampling.test_meanings import WHICH_STAY

if not CAN_RUN_KERNELS:
    pytest.skip("needs triton, and a GPU or TRITON_INTERPRET=1", allow_module_level=True)

from tokenway.sampling.backends.reference import backend as reference
from tokenway.sampling.backends.triton import backend, search

INF = math.inf
SEEDS = 30 if DEVICE == "cuda" else 1  # The interpreter takes about 50 ms a row.


@pytest.fixture
def launches(monkeypatch):
    """Each launch's kernel and grid."""
    seen, launch = [], backend.launch

    def noting(kernel, beside, grid, *rest):
        seen.append((kernel.fn.__name__, grid))
        launch(kernel, beside, grid, *rest)

    monkeypatch.setattr(backend, "launch", noting)
    return seen


def check(function, logits, *arguments, **options):
    """The kernels' result, which must be the reference's on the CPU."""
    logits = torch.as_tensor(logits)
    actual = function(logits.to(DEVICE), *arguments, **options, backend="triton")
    expected = function(logits.cpu(), *arguments, **options, backend="reference")
    for own, wanted in zip(*(r if isinstance(r, tuple) else [r] for r in (actual, expected)), strict=True):
        assert own.device.type == DEVICE and own.dtype == wanted.dtype
        assert_same_values(own.cpu(), wanted, 1e-4 if own.is_floating_point() else 0)
    return actual


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("size", [1, 65, 1000, 4097])
def test_every_fused_control(size, dtype):
    for seed in range(SEEDS):
        logits, arguments = make_batch(size + 3 * seed + DTYPES.index(dtype), 8, size, rare=False)
        check(tw.sample, torch.from_numpy(logits).to(dtype), **arguments)
        check(tw.process_logits, torch.from_numpy(logits).to(dtype), **arguments)


def test_which_tokens_stay():
    cases = []
    for row, given, kept in WHICH_STAY:
        params = tw.SamplingParams(**{name: given[name] for name in given.keys() - {"prompt", "output"}})
        if not params.packed.has_rare_cuts:
            padded = row + [-INF] * (10 - len(row))
            cases.append((padded, params, given.get("prompt", []), given.get("output", []), kept))
    logits, *arguments, kept = zip(*cases, strict=True)
    processed = tw.process_logits(torch.tensor(logits, device=DEVICE), *arguments, backend="triton")
    assert tuple(row.isfinite().nonzero()[:, 0].tolist() for row in processed) == kept


@pytest.mark.parametrize(
    ("shape", "controls"),
    [
        ("peaked", {"temperature": 0.8, "top_k": 50, "top_p": 0.9}),
        ("gaussian", {"top_p": 0.3}),
        ("ties", {"top_k": 200, "presence_penalty": -3}),
        ("rising", {"temperature": 0.3}),
    ],
)
def test_a_long_row_is_split_over_programs(shape, controls, launches):
    size = 151_936  # More blocks than a program reads summaries at once.
    logits = make_logits(np.random.default_rng(0), shape, size)[None]
    for seed in range(SEEDS):
        check(tw.sample, logits, tw.SamplingParams(**controls), seed, output_ids=[[size - 1]])
    assert [grid for _, grid in launches[:2]] == [(1, 38), (1,)]
    assert [name.removesuffix("_and_edit") for name, _ in launches[:2]] == ["scan", "draw"]


def test_a_long_row_is_processed_and_scored():
    logits, params = make_logits(np.random.default_rng(0), "peaked", 140_000)[None], tw.SamplingParams(top_p=0.9)
    assert 100 < check(tw.process_logits, logits, params).isfinite().sum() < 100_000
    check(tw.sample, logits, tw.SamplingParams(temperature=0), logprobs=5)


def test_cuts_among_many_tokens():
    """Rows that need each search, in a batch with rows that need none."""
    size = 9000
    controls = [
        {"top_k": 257, "top_p": 0.95},
        {"top_k": 6000, "top_p": 0.8, "temperature": 2.0, "min_tokens_to_keep": 300},
        {"top_p": 0.7, "min_p": 0.001},
        {"top_k": 4097, "top_p": 0.1, "min_tokens_to_keep": 2000},
        {"top_k": size - 1, "presence_penalty": 1},
        {"top_k": 256, "top_p": 0.9},
        {"temperature": 0},
    ]
    for seed in range(SEEDS):
        rng = np.random.default_rng(seed)
        shapes = np.roll([*SHAPES, "gaussian"], seed)
        logits = torch.from_numpy(np.stack([make_logits(rng, shape, size) for shape in shapes])).to(DTYPES[seed % 3])
        params, history = [tw.SamplingParams(**one) for one in controls], [[0, size - 1]] * len(controls)
        check(tw.process_logits, logits, params, output_ids=history)
        check(tw.sample, logits, params, seed, output_ids=history, logprobs=400, logprobs_mode="processed")


def test_a_search_passes_over_invalid_rows_and_may_want_more_tokens_than_there_are():
    logits = torch.randn(4, 600, generator=torch.Generator().manual_seed(0))
    logits[0, 7], logits[1], logits[2, 100:] = math.nan, -INF, -INF
    params = tw.SamplingParams(top_k=400, top_p=0.99)
    check(tw.process_logits, logits, params)
    for count in (300, 600):
        sampled = check(tw.sample, logits, params, seed=0, logprobs=count, logprobs_mode="processed")
        assert (sampled.tokens < 0).tolist() == [True, True, False, False]


def test_a_search_is_right_even_if_its_sample_tells_nothing():
    size = 8192
    sampled = (np.arange(search.SAMPLES.value) * search._GOLDEN.value % 2**32 * size) >> 32
    logits = np.random.default_rng(0).normal(size=(2, size)).astype(np.float32)
    logits[0, sampled], logits[1, sampled] = -INF, 5
    check(tw.process_logits, logits, tw.SamplingParams(top_k=5000, top_p=0.999))


def test_pinned_tokens():
    logits = torch.from_numpy(np.tile((np.arange(1000) * 37 % 101 / 25).astype(np.float32), (4, 1)))
    assert check(tw.sample, logits, tw.SamplingParams(), seed=0).tolist() == [341, 156, 655, 504]
    cut, steps = tw.SamplingParams(temperature=0.8, top_k=200, top_p=0.9), [0, 1, 7, 2**32 - 1]
    assert check(tw.sample, logits, cut, [1, -1, 2**63, 2**40], steps).tolist() == [767, 925, 363, 19]


def test_draws_that_top_p_rejects_again_and_again():
    logits = np.random.default_rng(0).normal(size=(16 * SEEDS, 3000)).astype(np.float32)
    check(tw.sample, logits, tw.SamplingParams(top_p=0.1), seed=0)


@pytest.mark.parametrize("mode", ["raw", "processed"])
def test_log_probabilities_under_a_bitmask(mode):
    for seed in range(3 * SEEDS):
        logits, arguments = make_batch(seed, 6, 1000, rare=False)
        words = np.random.default_rng(seed).integers(-(2**31), 2**31, (6, 32 - seed % 3), np.int32)
        bitmask = torch.from_numpy(words).to(DEVICE) if seed % 2 else words
        check(tw.sample, logits, **arguments, bitmask=bitmask, logprobs=(0, 1, 20)[seed % 3], logprobs_mode=mode)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("controls", [{"top_p": 0.5}, {"logit_bias": {0: -INF}}])
def test_an_invalid_row_gives_minus_one_and_leaves_the_others_alone(controls, dtype):
    logits = torch.tensor([[math.nan, 0], [-INF, -INF], [-INF, 0], [INF, 0], [5, -math.nan]]).to(dtype)
    params = tw.SamplingParams(**controls)
    assert check(tw.sample, logits, params, logprobs=2).tokens.tolist() == [-1, -1, 1, -1, -1]
    check(tw.process_logits, logits, params)


def test_a_minimum_length_gives_way_only_if_no_program_finds_another_token():
    logits = torch.full((2, 5000), -INF)
    logits[:, 2], logits[1, 4999] = 9, 0
    assert check(tw.sample, logits, tw.SamplingParams(min_new_tokens=5, stop_token_ids=[2])).tolist() == [2, 4999]


@pytest.mark.parametrize("scale", [1e-30, 1, 1e30])
def test_extreme_scales(scale):
    logits = (np.random.default_rng(0).normal(size=(3, 500)) * scale).astype(np.float32)
    params = [tw.SamplingParams(temperature=temperature, top_p=0.731) for temperature in (1e-38, 1e-6, 1e6)]
    assert check(tw.sample, logits, params, seed=0).min() >= 0
    check(tw.process_logits, logits, params)


def test_strided_and_empty_logits():
    logits, params = torch.randn(2, 3, 600, generator=torch.Generator().manual_seed(0)).to(DEVICE), COMMON_CONTROLS[:2]
    before = logits.clone()
    for view in (logits[:, -1, 1:], logits[:, 0, ::2], logits[0, :1].expand(2, -1)):
        check(tw.sample, view, params, seed=0)
    assert torch.equal(logits, before)
    assert check(tw.sample, logits[:0, 0], params[0], logprobs=1).top_ids.shape == (0, 1)


def test_rows_that_lie_past_two_to_the_31():
    try:  # The CPU maps only the pages that are touched.
        memory = torch.empty(2**31 + 64, dtype=torch.float16, device=DEVICE)
    except RuntimeError:
        pytest.skip("needs 4 GB of addresses")
    logits = memory.as_strided((3, 64), (2**30, 1)).copy_(torch.eye(3, 64))
    assert tw.sample(logits, tw.SamplingParams(temperature=0), backend="triton").tolist() == [0, 1, 2]


def test_only_the_rare_cuts_go_through_the_reference(launches, monkeypatch):
    logits, arguments = make_batch(0, 12, 300)
    check(tw.sample, logits, **arguments, logprobs=1, logprobs_mode="processed")
    check(tw.process_logits, logits, **arguments)
    assert not launches
    monkeypatch.delattr(reference, "Batch")
    tw.Sampler(COMMON_CONTROLS, [[0]] * 3, backend="triton").step(torch.zeros(3, 9, device=DEVICE))
    assert [name for name, _ in launches] == ["scan_and_edit", "scan_and_edit", "draw", "append"]


def test_a_sampler_gives_the_tokens_of_the_cpu():
    logits = torch.randn(6, 3, 100, generator=torch.Generator().manual_seed(0))
    logits[2, 0, 0] = math.nan
    own, plain = (tw.Sampler(COMMON_CONTROLS, [[1]] * 3, seed=0, pad_id=9, backend=b) for b in ("triton", "numba"))
    for scores, on_device in zip(logits, logits.to(DEVICE), strict=True):
        with no_waiting():
            tokens = own.step(on_device)
        assert tokens.tolist() == plain.step(scores).tolist()
    assert own.output_ids == plain.output_ids


def test_the_usual_step_is_three_launches(launches):
    for controls in ({"top_k": 50, "top_p": 0.9}, {"top_p": 0.9}, {"temperature": 0.8}):
        launches.clear()
        tw.Sampler(tw.SamplingParams(**controls), [[0]], backend="triton").step(torch.zeros(1, 999, device=DEVICE))
        assert [name for name, _ in launches] == ["scan", "draw", "append"]


@pytest.mark.parametrize("controls", [{}, {"top_k": 9}, {"top_p": 0.5}, {"min_p": 0.5}])
def test_summaries_are_trimmed_only_for_a_cut(controls, launches):
    logits = torch.randn(1, 300, generator=torch.Generator().manual_seed(0))
    check(tw.sample, logits, tw.SamplingParams(**controls), seed=0, logprobs=1, logprobs_mode="processed")
    assert ("trim" in dict(launches)) == bool(controls)


@pytest.fixture
def recording(monkeypatch):
    """A stand-in for a CUDA graph that holds the launches too."""
    recording, launch = Recording(), backend.launch

    def recorded(*arguments):
        is_recording = torch._C._len_torch_dispatch_stack() > 0
        return recording.record(launch, *arguments) if is_recording else launch(*arguments)

    monkeypatch.setattr(backend, "launch", recorded)
    return recording


def test_a_captured_step_can_be_replayed(recording):
    check_replays("triton", recording)


def test_captured_searches_start_afresh_at_each_replay(recording):
    logits = torch.randn(3, 1, 5000, generator=torch.Generator().manual_seed(0))
    params, options = tw.SamplingParams(top_k=4000, top_p=0.9), {"logprobs": 300, "logprobs_mode": "processed"}
    captured, plain = (tw.Sampler(params, [[0]], seed=0, backend=name) for name in ("triton", "reference"))
    inputs = logits[0].to(DEVICE, copy=True)
    captured.reserve(inputs, len(logits), **options)
    graph = torch.cuda.CUDAGraph() if DEVICE == "cuda" else recording
    with torch.cuda.graph(graph) if DEVICE == "cuda" else recording:
        result = captured.step(inputs, **options)
    for step, scores in enumerate(logits):
        inputs.copy_(scores)
        if step or DEVICE == "cuda":  # The stand-in ran the first step as it recorded it.
            graph.replay()
        for actual, wanted in zip(result, plain.step(scores, **options), strict=True):
            assert_same_values(actual.cpu(), wanted, 1e-4 if actual.is_floating_point() else 0)


def test_the_kernels_pass_their_trial_once_and_are_then_the_default(launches, monkeypatch):
    pretend_device_type(monkeypatch, "cuda")
    logits, params = torch.eye(2, 100, device=DEVICE), tw.SamplingParams(top_k=1)
    with warnings.catch_warnings(action="error"):
        assert tw.sample(logits, params).tolist() == [0, 1]
        assert ("scan", (4, 4)) in launches  # Four programs to each row.
        tw.process_logits(logits, params)
        assert {"tally", "collect", "settle", "list_best", "score"} <= {name for name, _ in launches}
        launches.clear()
        assert tw.Sampler(params, [[0], [0]]).step(logits).tolist() == [0, 1]
    assert [name for name, _ in launches] == ["scan", "draw", "append"]
