"""Arguments in the forms that callers have them, and at the ends of their ranges."""

import copy
import pickle

import numpy as np
import pytest
import torch
import transformers as hf

import tokenway as tw
from tokenway import processors
from tokenway.sampling import params as params_module

LOGITS = np.array([[0, 1, 2, 3], [3, 2, 1, 0]], np.float32)
GREEDY = tw.SamplingParams(temperature=0)


def test_threads_that_race_to_pack_the_params_get_one_record(monkeypatch):
    """Python 3.12 took the lock out of `cached_property`. Here a second caller finishes while the first is packing."""
    params, pack, second = tw.SamplingParams(top_k=2), params_module.PackedParams, []

    def interrupted(given):
        monkeypatch.setattr(params_module, "PackedParams", pack)
        second.append(params.packed)
        return pack(given)

    monkeypatch.setattr(params_module, "PackedParams", interrupted)
    assert params.packed is second[0] is params.packed


def test_a_bias_cannot_change_behind_the_kernels():
    params = tw.SamplingParams(logit_bias={1: 9.0})
    for one in (params, copy.deepcopy(params), pickle.loads(pickle.dumps(params))):
        assert one == params and one.logit_bias == {1: 9.0}
        with pytest.raises(tw.DataError, match="can't be changed"):
            one.logit_bias[2] = 20.0


@pytest.mark.parametrize("seed", [np.int64(5), np.array(5), torch.tensor(5)])
def test_any_one_seed_reaches_rows_that_join_later(seed):
    samplers = [tw.Sampler(tw.SamplingParams(), [[1]], one) for one in (seed, 5)]
    for sampler in samplers:
        sampler.add(tw.SamplingParams(), [2])
    first, second = ([sampler.step(LOGITS * 0).tolist() for _ in range(20)] for sampler in samplers)
    assert first == second


def test_unsigned_ids_and_reversed_arrays():
    sampler = tw.Sampler(GREEDY, [[1], [2], [99]])
    sampler.remove([2])
    sampler.append(np.array([1, 2], np.uint32))
    assert sampler.step(LOGITS).tolist() == [3, 0]
    logits, probs = torch.tensor(LOGITS)[None], np.array([[[1, 0, 0, 0]]], np.float32)[..., ::-1]
    draft, step = np.array([[3]], np.uint32), np.array([1], np.uint64)
    assert tw.verify_draft(logits, draft, GREEDY, step=step, draft_probs=probs).tolist() == [[3, 0]]


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: tw.sample(LOGITS, GREEDY, bitmask=np.ones((2, 4), np.int32)), "bit i % 32"),
        (lambda: tw.sample(LOGITS, GREEDY, step=[[1, 2], [3]]), "different lengths"),
        (lambda: tw.verify_draft(np.zeros((2, 3, 4)), [[1, 2], [2]], GREEDY), "different lengths"),
        (lambda: tw.verify_draft(LOGITS[None], [[0]], GREEDY, draft_probs=np.array([[[2.0, -1, 0, 0]]])), "negative"),
        (lambda: processors.MinNewTokens(1, [0], -1)([[1], [2]], LOGITS), "prompt_length is -1"),
        (lambda: tw.SamplingParams(repetition_penalty=1e-50), "from 1e-06"),
    ],
)
def test_refused(call, cause):
    with pytest.raises(tw.DataError, match=cause):
        call()


@pytest.mark.parametrize("row", [list, set, np.array, torch.tensor])
def test_each_row_has_its_own_stop_ids(row):
    scores = processors.MinLength(5, [row([0]), row([1])])([[1], [2]], LOGITS)
    assert np.argwhere(np.isinf(scores)).tolist() == [[0, 0], [1, 1]]


def test_temperatures_in_any_dtype_and_at_the_end_of_the_range():
    halves = processors.Temperature(torch.tensor([0.5, 1], dtype=torch.bfloat16))(None, LOGITS)
    assert halves.tolist() == [[0, 2, 4, 6], [3, 2, 1, 0]]
    assert np.isfinite(processors.Temperature(1e-50)(None, LOGITS)).all()


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_filter_value_does_not_revive_an_invalid_row(bad):
    steps = processors.ProcessorList([processors.TopK(2, filter_value=-1e4), processors.Greedy()])
    assert steps(None, np.array([[0, 1, 2, bad], [0, 3, 2, 1]], np.float32)).tolist() == [-1, 1]


@pytest.mark.parametrize("controls", [{"epsilon_cutoff": 0.3}, {"xtc_probability": 1, "xtc_threshold": 0.3}])
def test_tied_best_logits_at_a_tiny_temperature(controls):
    logits, params = np.full((1, 4), 20, np.float32), tw.SamplingParams(temperature=1e-6, **controls)
    assert np.array_equal(*(tw.process_logits(logits, params, backend=name) for name in ("numba", "reference")))


@pytest.mark.parametrize("off", [-1, np.int64(-1), None])
def test_other_libraries_ways_to_switch_top_k_off(off):
    assert tw.SamplingParams(top_k=off) == tw.SamplingParams() == tw.SamplingParams(top_k=3).replace(top_k=off)
    assert np.isfinite(processors.TopK([off, 1])(None, LOGITS)).sum(axis=1).tolist() == [4, 1]


class OnlyDLPack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_arrays_that_offer_only_dlpack(dtype):
    logits, params = torch.tensor(LOGITS, dtype=dtype), GREEDY.replace(repetition_penalty=9)
    ids, bitmask, seeds = (OnlyDLPack(np.array(one, np.int32)) for one in ([[3], [0]], [[15], [13]], [1, 2]))
    assert tw.sample(OnlyDLPack(logits), params, seeds, prompt_ids=ids, bitmask=bitmask).tolist() == [2, 2]
    assert tw.Sampler(params, ids).step(OnlyDLPack(logits)).tolist() == [2, 1]
    assert processors.TopK(1)(ids, OnlyDLPack(logits)).argmax(1).tolist() == [3, 0]
    draft = OnlyDLPack(np.array([[3]]))
    assert tw.verify_draft(OnlyDLPack(logits[None]), draft, GREEDY).tolist() == [[3, 0]]


def gradient_of(function):
    logits = torch.tensor([[0.5, 1, 2, -3], [3, 2, -1, 0]], requires_grad=True)
    values = function(logits)
    weights = torch.arange(values.numel()).reshape(values.shape) + 1
    return values.detach(), *torch.autograd.grad((values * weights)[values.isfinite()].sum(), logits)


IDS = torch.tensor([[2], [2]])
SCALING = hf.LogitsProcessorList([hf.RepetitionPenaltyLogitsProcessor(1.5), hf.TemperatureLogitsWarper(0.5)])
CUTTING = hf.LogitsProcessorList([*SCALING, hf.TopKLogitsWarper(3)])
PARAMS = tw.SamplingParams(repetition_penalty=1.5, temperature=0.5, top_k=3)
SCORED = {"logprobs": 2, "logprobs_mode": "processed"}


@pytest.mark.parametrize(
    ("ours", "plain"),
    [
        (lambda x: processors.LogSoftmax()(None, x), lambda x: x.log_softmax(1)),
        (lambda x: processors.Temperature(0.5)(None, x), lambda x: x / 0.5),
        (lambda x: processors.MinLength(1, [0])(IDS, x), lambda x: x * 1),
        (lambda x: processors.RepetitionPenalty(1.5)(IDS, x), lambda x: SCALING[0](IDS, x)),
        (lambda x: processors.TopK(3)(IDS, x), lambda x: CUTTING[2](IDS, x)),
        (lambda x: tw.process_logits(x, PARAMS, IDS), lambda x: CUTTING(IDS, x)),
        (lambda x: tw.sample(x, GREEDY, logprobs=0).logprobs, lambda x: x.log_softmax(1).amax(1)),
        *(
            (
                lambda x, name=name: tw.Sampler(PARAMS, IDS, backend=name).step(x, **SCORED).top_logprobs,
                lambda x: CUTTING(IDS, x).log_softmax(1).topk(2).values,
            )
            for name in ("numba", "reference")
        ),
    ],
)
def test_logits_keep_their_gradient(ours, plain):
    torch.testing.assert_close(gradient_of(ours), gradient_of(plain))
