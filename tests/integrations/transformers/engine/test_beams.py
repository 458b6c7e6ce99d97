import pytest
import torch
import transformers as hf

import tokenway as tw
from tests.integrations.transformers.engine.running import fresh_model, in_transformers, random_prompts, tokens
from tests.language_models import GREEDY
from tokenway.integrations.transformers.engine.engine import Engine
from tokenway.integrations.transformers.engine.request import Request

PROMPTS, ENDS = random_prompts([3, 5, 5, 8]), [*range(20, 28), 76, 88]


def ended(ids):
    return next((ids[: place + 1] for place, token in enumerate(ids) if token in ENDS), ids)


def seq2seq():
    torch.manual_seed(0)
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2, "initializer_factor": 3.0}
    return hf.T5ForConditionalGeneration(hf.T5Config(vocab_size=128, decoder_start_token_id=0, **sizes)).eval()


@pytest.mark.parametrize("build", [fresh_model, seq2seq])
def test_results_are_transformers_under_each_setting(build):
    model, seen = build(), set()
    model.generation_config.update(eos_token_id=ENDS)
    controls = {"repetition_penalty": 1.3, "no_repeat_ngram_size": 2, "min_new_tokens": 4}
    for settings in ({}, {"length_penalty": -1.0}, {"length_penalty": 2.0, "early_stopping": True}):
        found = tokens(model, PROMPTS, 8, None, num_beams=3, **settings)
        assert found == list(map(ended, in_transformers(model, PROMPTS, 8, num_beams=3, **settings)))
        seen.add(str(found))
    assert len(seen) > 1 or build is seq2seq
    model.generation_config.update(num_beams=3, early_stopping="never", **controls)
    assert tokens(model, PROMPTS, 8, None) == list(map(ended, in_transformers(model, PROMPTS, 8)))


def test_beams_replace_the_configs_sampling_but_not_the_callers():
    model = fresh_model()
    model.generation_config.update(do_sample=True, temperature=0.7, top_k=1)
    assert tokens(model, PROMPTS, 4, None, num_beams=3) == tokens(model, PROMPTS, 4, num_beams=3)
    engine = Engine(model, num_beams=3)
    with pytest.raises(tw.DataError, match="can't sample"):
        list(engine.run([Request(PROMPTS[0], engine.params(top_p=0.9), 0, 4)]))


def test_a_prompts_samples_are_its_best_beams_in_order():
    model = fresh_model()
    requests = [Request(PROMPTS[0], GREEDY, 0, 5, sample) for sample in range(4)]
    list(Engine(model, num_beams=3).run(requests[:2]))
    expected = model.generate(torch.tensor(PROMPTS[0][None]), max_new_tokens=5, num_beams=3, num_return_sequences=2)
    assert [request.token_ids for request in requests[:2]] == expected[:, 3:].tolist()
    with pytest.raises(tw.DataError, match="more than the 3 beams"):
        list(Engine(model, num_beams=3).run(requests[2:]))
