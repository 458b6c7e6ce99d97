import itertools

import numpy as np
import pytest
import torch

import tokenway as tw
from tests.integrations.transformers.engine.running import (
    fresh_model,
    in_transformers,
    model_of,
    passes_of,
    positions_in,
    random_prompts,
    run,
    tokens,
)
from tests.language_models import GREEDY
from tokenway.integrations.transformers import growing
from tokenway.integrations.transformers.engine import cache
from tokenway.integrations.transformers.engine.engine import Engine
from tokenway.integrations.transformers.engine.forward import Forward
from tokenway.integrations.transformers.engine.probe import can_hold_rows, can_pad
from tokenway.integrations.transformers.engine.request import Request

PROMPTS = [*random_prompts([1, 2, 9, 10, 30]), *random_prompts([0, 0, 3, 12], start=20, seed=1)]
COUNTS = [9, 2, 12, 1, 5, 7, 3, 10, 4]
SAMPLING = tw.SamplingParams(top_p=0.9, repetition_penalty=1.2, stop_token_ids=range(10, 18))


@pytest.mark.parametrize(
    ("kind", "attention", "way"),
    [
        ("llama", "sdpa", "held"),
        ("gemma4_text", "eager", "held"),  # Sliding windows beside full layers, with heads of another size.
        ("gpt2", "sdpa", "held"),  # Learned positions.
        ("mpt", "eager", "held"),  # ALiBi, by columns.
        ("mixtral", "sdpa", "held"),
        ("lfm2", "sdpa", "padded"),  # Convolutions beside attention.
        ("rwkv", "eager", "alone"),  # Its rows mix, even without padding.
        ("bart", "sdpa", "alone"),  # As a decoder, it takes no positions.
    ],
)
def test_each_prompt_gets_what_it_gets_alone_in_transformers(kind, attention, way, monkeypatch):
    monkeypatch.setattr(growing, "_LEAST_SLACK", 3)
    model = model_of(kind, attention)
    assert tokens(model, PROMPTS, COUNTS, max_batch_tokens=130) == in_transformers(model, PROMPTS, COUNTS)
    assert (can_hold_rows(Forward(model)), can_pad(Forward(model))) == (way == "held", way != "alone")


def test_blocks_of_keys_are_chosen_as_they_are_alone():
    model = fresh_model("minimax_m3_vl_text", "eager")
    assert tokens(model, PROMPTS[2:6], 4) == in_transformers(model, PROMPTS[2:6], 4)


def test_a_long_row_does_not_change_the_frequencies_of_short_ones():
    factors = {"short_factor": [1.0] * 16, "long_factor": [8.0] * 16, "original_max_position_embeddings": 24}
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "factor": 4.0, **factors}
    model = fresh_model("llama", rope_parameters=rope, head_dim=32)
    assert tokens(model, PROMPTS, COUNTS) == in_transformers(model, PROMPTS, COUNTS)


@pytest.mark.parametrize("kind", ["llama", "lfm2"])
def test_seeded_results_do_not_depend_on_the_schedule(kind):
    model = model_of(kind)
    results = [run(model, PROMPTS, 12, SAMPLING, max_batch_tokens=size, logprobs=2) for size in (1, 100, None)]
    assert {request.finish_reason for request in results[0]} == {"stop", "length"}
    for alone, *others in zip(*results, strict=True):
        ids = torch.tensor([[*alone.prompt_ids, *alone.token_ids]])
        expected = model(ids[:, :-1]).logits[0, len(alone.prompt_ids) - 1 :].log_softmax(1).detach()
        for request in (alone, *others):
            assert request.token_ids == alone.token_ids
            assert request.logprobs == pytest.approx(expected[range(len(expected)), alone.token_ids], abs=1e-4)
            assert [list(best) for best in request.top_logprobs] == expected.topk(2).indices.tolist()


def test_next_to_nothing_is_computed_in_vain_and_the_cache_keeps_to_its_budget(monkeypatch):
    model, random, sizes = model_of(), np.random.default_rng(0), []
    prompts = random_prompts(random.lognormal(3, 0.8, 100).astype(int).clip(1, 200))
    counts = random.integers(1, 20, len(prompts)).tolist()
    resize = cache.RowCache.resize
    monkeypatch.setattr(cache.RowCache, "resize", lambda self, *all: (sizes.append(all[0]), resize(self, *all)))
    with passes_of(model) as shapes:
        run(model, prompts, counts, max_batch_tokens=1000)
    assert positions_in(shapes) <= 1.1 * (sum(map(len, prompts)) + sum(counts) - len(prompts))
    assert max(rows * columns for rows, columns in sizes) <= 1000


def test_waiting_prompts_take_the_places_of_finished_rows():
    model, prompts = model_of(), random_prompts([4] * 31)
    run(model, prompts[:2], 1)
    with passes_of(model) as shapes:
        run(model, prompts, [30] + [2] * 30, max_batch_tokens=3 * 34)
    assert [rows for rows, columns in shapes if columns == 1] == [3] * 30


@pytest.mark.parametrize("new_tokens", [1, 3])
def test_each_shared_start_is_read_once_though_its_prompts_take_turns(new_tokens):
    model, families = model_of(), [random_prompts([4] * 8, start=100, seed=seed) for seed in (0, 1)]
    prompts = [prompt for pair in zip(*families, strict=True) for prompt in pair]
    expected = in_transformers(model, prompts, new_tokens)
    run(model, prompts[:2], 1)
    with passes_of(model) as shapes:
        assert tokens(model, prompts, new_tokens, max_batch_tokens=540) == expected
    assert positions_in(shapes) <= 2 * 100 + 16 * (4 + new_tokens - 1)


def test_requests_are_taken_lazily_and_the_caller_keeps_its_modes():
    model, numbers = fresh_model("gpt2").train(), itertools.count()
    finished = Engine(model, max_batch_tokens=40).run(Request(PROMPTS[2], GREEDY, seed, 1) for seed in numbers)
    assert next(finished).finish_reason == "length" and not torch.is_inference_mode_enabled()
    finished.close()
    assert next(numbers) <= 20 and model.transformer.drop.training


@pytest.mark.parametrize("kind", ["llama", "lfm2"])
def test_masks_are_asked_for_unfinished_rows(kind):
    def masks(requests):
        assert not any(request.finish_reason for request in requests)
        return np.array([[1 << (request.seed + len(request.token_ids)), 0, 0, 0] for request in requests], np.int32)

    expected = [list(range(seed, seed + count)) for seed, count in enumerate(COUNTS)]
    assert tokens(model_of(kind), PROMPTS, COUNTS, masks=masks) == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_batch_tokens": 0}, "max_batch_tokens"),
        ({"max_batch_token": 9}, "Did you mean"),
        ({"length_penalty": 2.0}, "there are no beams"),
        ({"num_beams": 2, "length_penalty": "long"}, "length_penalty is 'long'"),
        ({"num_beams": 2, "early_stopping": "yes"}, "early_stopping is 'yes'"),
        ({"num_beams": 2, "logprobs": 0}, "no logprobs"),
        ({"num_beams": 2, "params": SAMPLING}, "temperature=0"),
        ({"num_beams": 2, "draft": "prompt"}, "no beams"),
        ({"draft_tokens": 3}, "there is no draft"),
        ({"draft": 3}, "draft is 3"),
    ],
)
def test_options_that_are_refused(options, message):
    with pytest.raises(tw.DataError, match=message):
        run(model_of(), PROMPTS[:2], 2, **options)


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}, {"draft": "prompt"}])
def test_nan_is_refused(options):
    model = fresh_model()
    run(model, PROMPTS[:2], 1)
    model.lm_head.weight.data[5] = torch.nan
    with pytest.raises(tw.DataError, match="NaN"):
        run(model, [np.tile(PROMPTS[2], 3)] * 2, 4, **options)
