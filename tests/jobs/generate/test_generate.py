import json

import llguidance
import llguidance.numpy
import pytest
import torch
import transformers as hf

import tokenway as tw
from tests.conftest import GPT2, load_tokenizer
from tests.language_models import GREEDY, PROMPTS, QUESTIONS, TINY, alone_in_transformers, inputs_of, tiny_model


def test_greedy_equals_transformers_and_is_streamed(smollm_model, smollm):
    pieces = [""] * 3

    def on_text(row, text):
        pieces[row] += text

    results = tw.generate(smollm_model, smollm, QUESTIONS, GREEDY, 16, chat=True, on_text=on_text)
    for question, result in zip(QUESTIONS, results, strict=True):
        ids = tw.encode_prompts(question, smollm, chat=True)["input_ids"][0].tolist()
        assert result.token_ids == alone_in_transformers(smollm_model, ids, max_new_tokens=16, do_sample=False)
    assert (results[0].text, results[0].finish_reason) == ("The capital of France is Paris.", "stop")
    assert results[1].finish_reason == "length"
    assert pieces == [result.text for result in results]


@pytest.mark.parametrize("kind", TINY)
def test_other_architectures_with_rows_that_stop_early(kind, gpt2):
    model = tiny_model(kind)
    expected = [
        alone_in_transformers(model, gpt2.encode(p).tolist(), max_new_tokens=8, do_sample=False) for p in PROMPTS
    ]
    stops = [expected[0][2], expected[1][4], 50256, expected[3][0]]
    results = tw.generate(model, gpt2, PROMPTS, [GREEDY.replace(stop_token_ids=[stop]) for stop in stops], 8)
    for result, ids, stop in zip(results, expected, stops, strict=True):
        assert result.token_ids == (ids[: ids.index(stop) + 1] if stop in ids else ids)


def test_an_encoder_decoder_model():
    name = "google-t5/t5-small"
    model, tok = hf.AutoModelForSeq2SeqLM.from_pretrained(name), load_tokenizer(name)
    prompts = ["translate English to German: Thank you.", "translate English to French: The old house is very small."]
    results = tw.generate(model, tok, prompts, max_new_tokens=20)
    for prompt, result in zip(prompts, results, strict=True):
        assert result.token_ids == alone_in_transformers(model, tok.encode(prompt).tolist(), max_new_tokens=20)
        assert result.text == tok.decode(result.token_ids, skip_special_tokens=True)
    assert len(results[0].token_ids) < len(results[1].token_ids)
    inputs = inputs_of(prompts, tok, padding_side="right") | {"max_new_tokens": 20}
    assert model.generate(**inputs, custom_generate=tw.custom_generate).tolist() == model.generate(**inputs).tolist()


def test_samples_are_seeded_and_independent_of_their_batch(gpt2):
    model, params = tiny_model(), tw.SamplingParams(top_k=20)
    results = tw.generate(model, gpt2, ["a b c", "d"], params, 6, seed=[1, 2, 3, 4], n=2)
    assert [result.prompt_index for result in results] == [0, 0, 1, 1]
    assert len({result.text for result in results}) == 4
    assert tw.generate(model, gpt2, "d", params, 6, seed=4)[0].token_ids == results[3].token_ids


def test_a_padded_batch_and_a_model_in_training(gpt2):
    model, batch = tiny_model("gpt2"), tw.encode_prompts(PROMPTS, gpt2, return_tensors="pt")
    expected = tw.generate(model, gpt2, PROMPTS, GREEDY, 5)
    assert tw.generate(model.train(), gpt2, batch, GREEDY, 5) == expected and model.transformer.drop.training
    with pytest.raises(tw.DataError, match="look padded"):
        tw.generate(model, gpt2, batch["input_ids"])


def test_a_stop_string_that_spans_tokens(smollm_model, smollm):
    (result,) = tw.generate(smollm_model, smollm, QUESTIONS[0], GREEDY, chat=True, stop="nce is P")
    assert (result.text, result.finish_reason) == ("The capital of Fra", "stop")


def test_the_models_config_is_the_default(gpt2):
    model = tiny_model()
    model.generation_config.update(repetition_penalty=1.5, forced_eos_token_id=7, no_repeat_ngram_size=2)
    (result,) = tw.generate(model, gpt2, "Hi", max_new_tokens=12)
    assert result.token_ids == alone_in_transformers(model, gpt2.encode("Hi").tolist(), max_new_tokens=12)
    model.generation_config.update(do_sample=True, top_k=30)
    assert tw.generate(model, gpt2, "Hi", seed=0)[0].text != tw.generate(model, gpt2, "Hi", seed=1)[0].text


def test_the_models_last_position_and_broken_logits(gpt2):
    model = tiny_model("gpt2")
    results = tw.generate(model, gpt2, [[5] * 60, [5]], GREEDY, 10)
    assert [(len(result.token_ids), result.finish_reason) for result in results] == [(4, "length"), (10, "length")]
    model.generation_config.update(suppress_tokens=[3], stop_strings=["never"])  # So finished rows stay in the batch.
    assert tw.generate(model, gpt2, [[5] * 60, [5]], GREEDY, 10) == results
    with pytest.raises(tw.DataError, match="prompt 1: it has 64 tokens"):
        tw.generate(model, gpt2, [[5], [5] * 64])
    model.transformer.ln_f.bias.data[0] = torch.nan
    with pytest.raises(tw.DataError, match="NaN"):
        tw.generate(model, gpt2, "Hi")


def test_logprobs_are_the_models_own_or_those_that_were_drawn_from(gpt2):
    model, params = tiny_model(), tw.SamplingParams(temperature=0.5, top_k=3)
    options = {"params": params, "max_new_tokens": 4, "seed": 0}
    plain = tw.generate(model, gpt2, PROMPTS, **options)
    assert [result.prompt_ids for result in plain] == gpt2.encode_batch(PROMPTS).tolist() and plain[0].logprobs is None
    for mode in ("raw", "processed"):
        results = tw.generate(model, gpt2, PROMPTS, logprobs=2, logprobs_mode=mode, **options)
        assert [result.token_ids for result in results] == [result.token_ids for result in plain]
        for result in results:
            with torch.no_grad():
                logits = model(torch.tensor([result.prompt_ids + result.token_ids[:-1]])).logits[0, -4:]
            expected = (logits if mode == "raw" else tw.process_logits(logits, params)).log_softmax(1)
            assert result.logprobs == pytest.approx(expected[range(4), result.token_ids].tolist(), abs=1e-4)
            for best, (values, ids) in zip(result.top_logprobs, (row.topk(2) for row in expected), strict=True):
                assert list(best) == ids.tolist() and list(best.values()) == pytest.approx(values.tolist(), abs=1e-4)


def test_a_stop_string_waits_for_the_least_length(gpt2):
    model, commas = tiny_model(), GREEDY.replace(allowed_token_ids=gpt2.encode(","))
    for controls, count in [({}, 0), ({"min_new_tokens": 12}, 12), ({"min_length": 5}, 4)]:
        (result,) = tw.generate(model, gpt2, "Hi", commas.replace(**controls), stop=",")
        assert (result.text, result.finish_reason) == ("," * count, "stop")


def test_a_dict_of_controls_changes_the_configs(gpt2):
    model = tiny_model()
    model.generation_config.update(repetition_penalty=0.1)
    changed = tw.generate(model, gpt2, "Hi", {"top_k": 5}, 6, seed=0)
    assert changed == tw.generate(model, gpt2, "Hi", tw.SamplingParams(top_k=5, repetition_penalty=0.1), 6, seed=0)
    assert changed != tw.generate(model, gpt2, "Hi", tw.SamplingParams(top_k=5), 6, seed=0)
    with pytest.raises(tw.DataError, match="params=SamplingParams"):
        tw.generate(model, gpt2, "Hi", top_k=5)


def test_a_grammar_bitmask_gives_json_that_fits_its_schema(smollm_model, smollm):
    properties = {"city": {"type": "string", "maxLength": 12}, "rank": {"type": "integer", "minimum": 1, "maximum": 9}}
    schema = {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}
    grammar = llguidance.LLMatcher.grammar_from_json_schema(schema, defaults={"whitespace_flexible": False})
    vocabulary = llguidance.LLTokenizer(smollm.files["tokenizer.json"].decode(), eos_token=smollm.eos_id)
    matcher, bitmask = llguidance.LLMatcher(vocabulary, grammar), llguidance.numpy.allocate_token_bitmask(1, 49152)
    ids, cache = tw.encode_prompts("Describe a city.", smollm, chat=True, return_tensors="pt")["input_ids"], None
    sampler = tw.Sampler(tw.SamplingParams(top_p=0.9, stop_token_ids=[smollm.eos_id]), ids, seed=0)
    while not sampler.finished.all():
        with torch.no_grad():
            output = smollm_model(ids, cache=cache)
        llguidance.numpy.fill_next_token_bitmask(matcher, bitmask)
        ids, cache = sampler.step(output.logits[:, -1], bitmask=bitmask)[:, None], output.cache
        assert matcher.consume_token(int(ids))
    city = json.loads(smollm.decode(sampler.output_ids[0][:-1]))
    assert city.keys() == properties.keys() and isinstance(city["city"], str) and 1 <= city["rank"] <= 9


@pytest.mark.parametrize(
    "settings",
    [
        {"renormalize_logits": True, "repetition_penalty": 0.5},
        {"min_length": 20, "min_new_tokens": 2, "sequence_bias": [[[50256], 99.0]]},
        {"bad_words_ids": [[50256], [5]], "sequence_bias": [[[50256], 99.0]]},
    ],
)
def test_the_models_own_config_means_what_it_does_in_transformers(gpt2, settings):
    model = tiny_model()
    model.generation_config.update(**settings)
    expected = alone_in_transformers(model, gpt2.encode(PROMPTS[0]).tolist(), max_new_tokens=12)
    assert tw.generate(model, gpt2, PROMPTS[0], max_new_tokens=12)[0].token_ids == expected


def test_a_device_that_is_missing_or_not_the_models_is_refused(gpt2):
    model = tiny_model()
    assert tw.generate(model, gpt2, "Hi", GREEDY, 2, device="cpu") == tw.generate(model, gpt2, "Hi", GREEDY, 2)
    for device in ("gpu", "cuda:99", "meta", "99"):
        with pytest.raises(tw.DataError, match=f"torch can't use the device '{device}'.*Give 'cpu'"):
            tw.generate(GPT2, gpt2, "Hi", device=device)
    with pytest.raises(tw.DataError, match="device is cpu, and the model is on meta"):
        tw.generate(model.to("meta"), gpt2, "Hi", device="cpu")
