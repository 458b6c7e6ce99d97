"""What each control means, on distributions that a reader can check, in every backend."""

import math
import re

import numpy as np
import pytest
import torch

import tokenway as tw
from tests.sampling.cases import assert_same_values
from tokenway.sampling.backends.reference import backend as reference

INF = math.inf
FOUR = np.log([0.4, 0.3, 0.2, 0.1]).tolist()


@pytest.fixture(params=["reference", "numba"])
def backend(request):
    return request.param


def processed(backend, logits, prompt=(), output=(), **controls):
    params = tw.SamplingParams(**controls)
    return tw.process_logits(np.array([logits], np.float32), params, [prompt], [output], backend=backend)[0]


WHICH_STAY = [
    ([1, 1, 1, 1], {"top_p": 0.5}, [0, 1]),
    ([1] * 10, {"top_p": 0.3}, [0, 1, 2]),
    ([0, 3, 1], {"top_p": 1e-8}, [1]),
    ([2, 2, 2, 0], {"top_k": 2}, [0, 1]),
    ([0.0, -0.0, 0.0], {"top_k": 2}, [0, 1]),
    (FOUR, {"top_k": 9}, [0, 1, 2, 3]),
    (FOUR, {"top_p": 0.71}, [0, 1, 2]),
    (FOUR, {"top_k": 2, "top_p": 0.5}, [0]),  # Renormalised, the best has 4/7.
    (FOUR, {"min_p": 0.49}, [0, 1, 2]),
    (FOUR, {"min_p": 0.49, "temperature": 0.5}, [0, 1]),
    (FOUR, {"top_p": 0.1, "min_tokens_to_keep": 3}, [0, 1, 2]),
    (FOUR, {"temperature": 0}, [0]),
    (FOUR, {"typical_p": 0.2}, [1]),
    (FOUR, {"epsilon_cutoff": 0.15}, [0, 1, 2]),
    (FOUR, {"eta_cutoff": 0.25}, [0, 1, 2]),  # sqrt(0.25) * exp(-entropy) is 0.139.
    ([4, 2, 0, -INF], {"top_n_sigma": 1.3}, [0, 1]),  # Sigma is 1.63.
    (FOUR, {"xtc_probability": 1, "xtc_threshold": 0.15}, [2, 3]),
    (FOUR, {"xtc_probability": 1, "xtc_threshold": 0.35}, [0, 1, 2, 3]),
    (FOUR, {"allowed_token_ids": [3, 1], "top_k": 1}, [1]),
    (FOUR, {"logit_bias": {0: -INF, "3": 9}, "top_k": 2}, [1, 3]),
    (FOUR, {"bad_words_ids": [[0], [2, 1], [3, 2]], "prompt": [2]}, [2, 3]),
    (FOUR, {"no_repeat_ngram_size": 2, "prompt": [1, 2, 1], "output": [3, 1]}, [0, 1]),
    (FOUR, {"min_length": 3, "stop_token_ids": [0, 2], "prompt": [1], "output": [1]}, [1, 3]),
    (FOUR, {"min_length": 2, "stop_token_ids": [0, 2], "prompt": [1], "output": [1]}, [0, 1, 2, 3]),
    (FOUR, {"min_new_tokens": 2, "stop_token_ids": [0], "prompt": [1, 1], "output": [1]}, [1, 2, 3]),
]


@pytest.mark.parametrize(("logits", "controls", "kept"), WHICH_STAY)
def test_which_tokens_stay(backend, logits, controls, kept):
    assert np.flatnonzero(processed(backend, logits, **controls) > -INF).tolist() == kept


@pytest.mark.parametrize(
    ("controls", "expected"),
    [
        ({"repetition_penalty": 2}, [2, -8, 2, 4]),
        ({"frequency_penalty": 0.5}, [4, -5, 3.5, 4]),
        ({"presence_penalty": 0.5}, [4, -4.5, 3.5, 4]),
        ({"logit_bias": {0: 2}, "repetition_penalty": 2, "presence_penalty": 1, "temperature": 2}, [1.5, -4.5, 0.5, 2]),
    ],
)
def test_repetition_counts_the_prompt_and_the_other_penalties_do_not(backend, controls, expected):
    assert_same_values(processed(backend, [4, -4, 4, 4], [0], [1, 2, 1], **controls), expected)


def test_dry_grows_with_the_repeat_and_stops_at_breakers(backend):
    history, dry = [0, 1, 2, 3, 0, 1, 2], {"dry_multiplier": 2, "dry_base": 3}
    assert_same_values(processed(backend, [0] * 4, history, **dry), [0, 0, 0, -6])
    assert_same_values(processed(backend, [0] * 4, history, **dry, dry_breaker_ids=[0]), [0, 0, 0, -2])
    assert_same_values(processed(backend, [0] * 4, history, **dry, dry_breaker_ids=[1]), [0, 0, 0, 0])


def test_an_invalid_row_gives_minus_one_and_leaves_the_others_alone(backend):
    logits = np.array([[np.nan, np.nan], [-INF, -INF], [-INF, 0], [INF, 0], [5, -np.nan]], np.float32)
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        for params in (tw.SamplingParams(), tw.SamplingParams(temperature=0), tw.SamplingParams(top_p=0.5)):
            assert tw.sample(torch.tensor(logits).to(dtype), params, backend=backend).tolist() == [-1, -1, 1, -1, -1]


def test_a_greedy_row_beside_a_sampled_one(backend):
    params = [tw.SamplingParams(temperature=0), tw.SamplingParams()]
    assert tw.sample([[-INF, 1, 2]] * 2, params, backend=backend)[0] == 2


def test_a_row_draws_the_same_beside_a_top_k_row(backend):
    pair = [tw.SamplingParams(top_k=1), tw.SamplingParams()]
    alone = [tw.sample([[0, 2, 1]], pair[1], seed=[seed], backend=backend)[0] for seed in range(100)]
    assert alone == [tw.sample([[0, 2, 1]] * 2, pair, seed=[7, seed], backend=backend)[1] for seed in range(100)]
    assert set(alone) == {0, 1, 2}


@pytest.mark.parametrize("bits", [0, 0xFFFFFFFF])
def test_extreme_random_bits_never_draw_an_impossible_token(monkeypatch, bits):
    monkeypatch.setattr(reference, "random_bits", lambda key, counter: key[0] * 0 + counter * 0 + bits)
    assert tw.sample([[0, -INF, -1000]], tw.SamplingParams(), backend="reference").tolist() == [0]


def test_a_minimum_length_gives_way_to_a_grammar_that_allows_only_the_end(backend):
    params = tw.SamplingParams(min_new_tokens=5, stop_token_ids=[2])
    assert tw.sample([[9, 9, 0]], params, bitmask=np.array([[0b100]], np.int32), backend=backend).tolist() == [2]


def test_padding_is_not_history(backend):
    params = tw.SamplingParams(temperature=0, repetition_penalty=2)
    assert tw.sample([[3, 2, 0]] * 2, params, prompt_ids=[[2], [0, 2]], backend=backend).tolist() == [0, 1]


def test_log_probabilities_raw_and_processed(backend):
    params = tw.SamplingParams(top_k=2, temperature=0.5)
    raw = tw.sample([FOUR], params, seed=0, logprobs=3, backend=backend)
    assert raw.top_ids.tolist() == [[0, 1, 2]]
    assert_same_values(raw.top_logprobs, [FOUR[:3]])
    assert_same_values(raw.logprobs, [FOUR[raw.tokens[0]]])
    cut = tw.sample([FOUR], params, seed=0, logprobs=3, logprobs_mode="processed", backend=backend)
    assert cut.top_ids.tolist() == [[0, 1, -1]]
    assert_same_values(cut.top_logprobs, [[math.log(16 / 25), math.log(9 / 25), -INF]])


def test_results_are_of_the_same_kind_and_inputs_are_unchanged(backend):
    params = tw.SamplingParams(top_k=2, repetition_penalty=2, temperature=0.5)
    for logits in (np.array([FOUR], np.float32), np.array([FOUR], np.float16), torch.tensor([FOUR]).bfloat16()):
        before = logits.tolist()
        for function in (tw.sample, tw.process_logits):
            assert type(function(logits, params, backend=backend)) is type(logits)
            assert type(function(logits, params, prompt_ids=[[0]], backend=backend)) is type(logits)
        assert logits.tolist() == before
    assert tw.sample(np.zeros((0, 4), np.float32), params, backend=backend).shape == (0,)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: tw.SamplingParams(top_p=0), "top_p is 0. Give a number above 0"),
        (lambda: tw.SamplingParams(temperature=math.nan), "temperature is nan"),
        (lambda: tw.SamplingParams(top_k=-2), "top_k is -2"),
        (lambda: tw.SamplingParams(top_k=2.5), "top_k is 2.5"),
        (lambda: tw.SamplingParams(topk=5), "Did you mean 'top_k'?"),
        (lambda: tw.SamplingParams(allowed_token_ids=[]), "is empty"),
        (lambda: tw.sample(FOUR, tw.SamplingParams()), "shape (4,)"),
        (lambda: tw.sample([FOUR], tw.SamplingParams(), sead=1), "Did you mean 'seed'?"),
        (lambda: tw.sample([FOUR], [tw.SamplingParams()] * 2), "2 params for 1 rows"),
        (lambda: tw.sample([FOUR], tw.SamplingParams(logit_bias={4: 1})), "token id 4"),
        (lambda: tw.sample([FOUR], tw.SamplingParams(presence_penalty=1), output_ids=[[4]]), "token id 4"),
        (lambda: tw.sample([FOUR], tw.SamplingParams(presence_penalty=1), output_ids=[[-100]]), "without padding"),
        (lambda: tw.sample([FOUR], tw.SamplingParams(), seed=[1, 2]), "for 1 rows"),
        (lambda: tw.sample([FOUR], tw.SamplingParams(), bitmask=np.ones((1, 4), bool)), "bitmask is bool"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(tw.DataError, match=re.escape(message)):
        call()
