import numpy as np
import pytest
import torch

import tokenway as tw
from tests.integrations.transformers.engine.running import fresh_model, model_of, passes_of, random_prompts, run, tokens
from tests.language_models import GREEDY

PROMPTS = [*random_prompts([1, 6, 25]), *random_prompts([0, 2, 2], start=18, seed=1)]
COUNTS = [20, 3, 14, 1, 20, 9]
FEW_IDS = tw.SamplingParams(allowed_token_ids=range(10, 14), presence_penalty=0.3)  # So that a row repeats itself.


def blurred(kind):
    """A draft that is often right."""
    model = fresh_model(kind)
    model.lm_head.weight.data += 0.02 * torch.randn_like(model.lm_head.weight)
    return model


@pytest.mark.parametrize(
    ("kind", "params"),
    [("llama", GREEDY), ("mistral", FEW_IDS), ("mistral", tw.SamplingParams(top_k=9, stop_token_ids=range(30, 36)))],
)
def test_a_draft_changes_no_token(kind, params):
    model = model_of(kind)
    expected = tokens(model, PROMPTS, COUNTS, params)
    for draft in ("prompt", blurred(kind), model_of("gpt2")):
        assert tokens(model, PROMPTS, COUNTS, params, draft=draft, max_batch_tokens=130) == expected


def test_nor_a_log_probability_or_what_a_mask_allows():
    def masks(requests):
        return np.array([[0x3 << (10 + len(request.token_ids) % 2), 0, 0, 0] for request in requests], np.int32)

    results = [
        run(model_of(), PROMPTS, COUNTS, FEW_IDS, logprobs=1, masks=masks, draft=one) for one in (None, "prompt")
    ]
    for plain, drafted in zip(*results, strict=True):
        assert drafted.token_ids == plain.token_ids and drafted.logprobs == pytest.approx(plain.logprobs, abs=1e-4)


def test_right_guesses_save_passes():
    model, only = model_of(), tw.SamplingParams(allowed_token_ids=[7])
    run(model, PROMPTS, 1)
    with passes_of(model) as shapes:
        run(model, PROMPTS[1:2], 20, tw.SamplingParams(), draft=fresh_model(), draft_tokens=4)
    assert len(shapes) == 1 + 20 // 5
    with passes_of(model) as shapes:
        assert tokens(model, PROMPTS[1:2], 40, only, draft="prompt") == [[7] * 40]
    assert len(shapes) < 12


def test_a_draft_with_a_smaller_vocabulary_and_a_row_at_the_last_position():
    model, prompts = model_of("gpt2"), random_prompts([250, 5])
    assert tokens(model, prompts, 9, draft=fresh_model(vocab_size=100)) == tokens(model, prompts, 9)


def test_models_that_cannot_take_tokens_back_are_refused():
    with pytest.raises(tw.DataError, match="drafts need a decoder"):
        run(model_of("lfm2"), PROMPTS, 2, draft="prompt")
    with pytest.raises(tw.DataError, match="draft model's cache"):
        run(model_of(), PROMPTS, 2, draft=model_of("lfm2"))
    with pytest.raises(tw.DataError, match="drafts work up to 30"):
        run(model_of(), PROMPTS, 9, draft=fresh_model(max_position_embeddings=30))
