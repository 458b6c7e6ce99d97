"""Every setting of a model's generation config is followed or refused."""

import pytest
import torch
import transformers as hf

import tokenway as tw
from tests.integrations.transformers.engine.running import (
    fresh_model,
    in_transformers,
    passes_of,
    random_prompts,
    run,
    tokens,
)
from tokenway.integrations.transformers.engine.engine import Engine

PROMPTS, ENDS = random_prompts([4, 6, 9]), list(range(20, 24))
MODEL = fresh_model()
PLAIN = in_transformers(MODEL, PROMPTS, 8)
FIRST = [ids[0] for ids in PLAIN]
CHOOSING = [
    {"num_beams": 3},
    {"suppress_tokens": FIRST},
    {"begin_suppress_tokens": FIRST},
    {"bad_words_ids": [ids[:2] for ids in PLAIN]},
    {"sequence_bias": [[[9], 3.0]]},
    {"watermarking_config": hf.WatermarkingConfig(bias=4.0)},
    {"guidance_scale": 3.0},
    {"encoder_repetition_penalty": 5.0},
    {"forced_eos_token_id": 20, "eos_token_id": 20, "min_length": 50},
    {"exponential_decay_length_penalty": (2, 3.0), "eos_token_id": 20},
]


@pytest.fixture
def model():
    MODEL.generation_config = hf.GenerationConfig()
    return MODEL


@pytest.mark.filterwarnings("ignore:Unfeasible length")
@pytest.mark.parametrize("settings", CHOOSING, ids=lambda settings: next(iter(settings)))
def test_what_chooses_tokens_is_followed_unless_params_replace_it(model, settings):
    model.generation_config.update(**settings)
    assert tokens(model, PROMPTS, 8, None) == in_transformers(model, PROMPTS, 8) != PLAIN
    assert tokens(model, PROMPTS, 8) == tokens(model, PROMPTS[:1], 8) + PLAIN[1:] == PLAIN


@pytest.mark.parametrize(
    "settings",
    [
        {"max_new_tokens": 3, "max_length": 99},
        {"max_length": 12},
        {"max_new_tokens": 5, "use_cache": False},
        {"max_new_tokens": 5, "cache_implementation": "static"},
        {"max_new_tokens": 5, "prefill_chunk_size": 2},
        {"max_new_tokens": 5, "prompt_lookup_num_tokens": 2},
    ],
    ids=str,
)
def test_lengths_and_caches(model, settings):
    model.generation_config.update(**settings)
    assert tokens(model, PROMPTS, None) == in_transformers(model, PROMPTS, None)
    assert tokens(model, PROMPTS, 8) == PLAIN


def test_no_cache_means_none(model):
    model.generation_config.use_cache = False
    with passes_of(model) as shapes:
        run(model, PROMPTS[:1] * 2, 3)
    assert [columns for _, columns in shapes[-3:]] == [4, 5, 6]


@pytest.mark.parametrize(("count", "num_beams"), [(1, 1), (3, 1), (3, 2)])
def test_a_time_limit_ends_a_row(model, count, num_beams):
    model.generation_config.max_time = 1e-9
    ends = {(len(one.token_ids), one.finish_reason) for one in run(model, PROMPTS[:count], 8, num_beams=num_beams)}
    assert ends == {(1, "length")}


def test_raw_log_probabilities_are_from_before_the_configs_processors(model):
    model.generation_config.sequence_bias = [[[9], 50.0]]
    (request,) = run(model, PROMPTS[:1], 1, None, logprobs=1)
    expected = model(torch.tensor(PROMPTS[0][None])).logits[0, -1].log_softmax(0)[9].item()
    assert request.logprobs == pytest.approx([expected], abs=1e-4) and list(request.top_logprobs[0]) == FIRST[:1]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"penalty_alpha": 0.6}, "penalty_alpha=0.6.*give params"),
        ({"top_h": 0.4, "do_sample": True}, "top_h"),
        ({"token_healing": True}, "token_healing"),
        ({"use_mtp": True}, "use_mtp"),
        ({"num_beams": 2, "do_sample": True}, "sample among beams"),
        ({"max_length": 9}, "9 tokens.*max_length=9"),
    ],
)
def test_what_is_refused(model, settings, message):
    model.generation_config.update(**settings)
    with pytest.raises(tw.DataError, match=message):
        run(model, PROMPTS, None, None)


def test_entries_that_are_not_transformers_own(model):
    model.generation_config = hf.GenerationConfig(presence_penalty=1.5, chat_format="chatml")
    with pytest.warns(UserWarning, match="'chat_format'"):
        assert Engine(model).params().presence_penalty == 1.5
