import pytest
import torch
import transformers as hf

import tokenway as tw
from tests.conftest import GPT2, load_tokenizer
from tests.language_models import GREEDY, PROMPTS, inputs_of, tiny_model
from tokenway import processors


@pytest.fixture
def run():
    model, inputs = tiny_model(), inputs_of(PROMPTS, load_tokenizer(GPT2)) | {"max_new_tokens": 10}
    inputs["eos_token_id"] = model.generate(**inputs)[[0, 1], [6, 9]].tolist()
    return lambda **options: model.generate(**inputs | options)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"repetition_penalty": 0.5, "no_repeat_ngram_size": 3},
        {"min_new_tokens": 6},
        {"min_length": 9},
        {"suppress_tokens": list(range(25000)), "repetition_penalty": 0.5},
        {"bad_words_ids": [[token] for token in range(0, 50000, 9)]},
        {"do_sample": True, "top_k": 1, "num_return_sequences": 2},
        {"do_sample": True, "temperature": 0.5, "top_p": 1e-6, "renormalize_logits": True},
        {"use_cache": False},
        {"cache_implementation": "static"},
        {"logits_processor": [hf.RepetitionPenaltyLogitsProcessor(0.3, prompt_ignore_length=5)]},
        {"stopping_criteria": [lambda ids, scores, **_: ids[:, -1] % 3 == 0]},
    ],
)
def test_the_generation_config_is_honoured(run, options):
    assert run(**options, custom_generate=tw.custom_generate).tolist() == run(**options).tolist()


def test_scores_and_logits_are_returned(run):
    options = {"return_dict_in_generate": True, "output_scores": True, "output_logits": True, "min_new_tokens": 3}
    actual, expected = run(**options, custom_generate=tw.custom_generate), run(**options)
    for name in ("sequences", "scores", "logits"):
        torch.testing.assert_close(actual[name], expected[name])


def test_sampling_is_seeded_and_uses_our_draw(run):
    options = {"do_sample": True, "temperature": 0.8, "custom_generate": tw.custom_generate}
    params = tw.SamplingParams(temperature=0.8, top_k=50)  # transformers' default top-k.
    assert run(**options, seed=1).tolist() == run(seed=1, params=params, custom_generate=tw.custom_generate).tolist()
    runs = [(hf.set_seed(seed), run(**options).tolist()) for seed in (0, 0, 1)]
    assert runs[0] == runs[1] != runs[2]


def wrapped(model, input_ids, logits_processor, stopping_criteria, generation_config, **inputs):
    return tw.custom_generate(model, input_ids, logits_processor, stopping_criteria, generation_config, **inputs)


@pytest.mark.parametrize("function", [tw.custom_generate, wrapped])
def test_a_streamer_gets_every_token_and_is_ended(run, function):
    class Recorder(list):
        put = list.append

        def end(self):
            self.append(torch.tensor(-1))

    ours, theirs = Recorder(), Recorder()
    run(streamer=ours, custom_generate=function), run(streamer=theirs)
    assert [tokens.tolist() for tokens in ours] == [tokens.tolist() for tokens in theirs]


def test_params_know_the_configs_stop_tokens_and_keep_the_callers_processors(run):
    def new_tokens(params, **options):
        return run(params=params, custom_generate=tw.custom_generate, eos_token_id=7, **options)[0, 5:].tolist()

    wants_seven = GREEDY.replace(logit_bias={7: 99, 8: 50})
    assert new_tokens(wants_seven.replace(min_new_tokens=2)) == [8, 8, 7]
    banned = [hf.NoBadWordsLogitsProcessor([[7]])]
    assert new_tokens(wants_seven.replace(stop_token_ids=[8]), logits_processor=banned) == [8]


def test_params_replace_every_control_of_the_config(run):
    options = {"params": GREEDY, "custom_generate": tw.custom_generate}
    plain = run(**options)
    controls = {"suppress_tokens": plain[:, -1].tolist(), "sequence_bias": [[[7], 99.0]], "forced_eos_token_id": 8}
    assert run(**options, **controls).tolist() == plain.tolist()
    assert set(run(**options, prefix_allowed_tokens_fn=lambda *_: [9])[0, 5:].tolist()) == {9}


@pytest.mark.parametrize(
    ("settings", "message"),
    [({"num_beams": 2}, "beam search"), ({"penalty_alpha": 0.6}, "contrastive"), ({"dola_layers": "low"}, "dola")],
)
def test_other_ways_to_decode_are_refused(run, settings, message):
    with pytest.raises(tw.DataError, match=message):
        run(**settings, custom_generate=tw.custom_generate)


def test_our_processors_as_logits_processors(run):
    ours = [
        processors.MinNewTokens(6, [1, 2], prompt_length=5),
        processors.RepetitionPenalty(0.4),
        processors.TopK(9),
    ]
    theirs = [hf.MinNewTokensLengthLogitsProcessor(5, 6, [1, 2]), hf.RepetitionPenaltyLogitsProcessor(0.4)]
    expected = run(logits_processor=theirs).tolist()
    assert run(logits_processor=ours).tolist() == expected
    assert run(logits_processor=processors.ProcessorList(ours)).tolist() == expected
    assert run(logits_processor=[*ours, processors.Greedy(as_scores=True)], do_sample=True).tolist() == expected
