import json
import re
from typing import Literal

import jsonschema
import pydantic
import pytest
import torch

import tokenway as tw
from tests.conftest import load_tokenizer
from tests.language_models import GREEDY, tiny_model
from tests.text.stand_ins import tokenizer
from tokenway.jobs.generate.grammars import Masks, grammar_of

RANDOM = tw.SamplingParams()
SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 6}, "rank": {"type": "integer", "minimum": 1, "maximum": 9}},
    "required": ["city", "rank"],
    "additionalProperties": False,
}


class Pet(pydantic.BaseModel):
    kind: Literal["cat", "dog"]
    is_tame: bool


class Owner(pydantic.BaseModel):
    pets: list[Pet] = pydantic.Field(min_length=1, max_length=2)


@pytest.fixture(scope="module")
def model():
    return tiny_model()


def test_a_schema_as_a_dict_as_text_or_as_a_pydantic_model(model, gpt2):
    results = tw.generate(
        model, gpt2, ["a", "b", "c"], RANDOM, seed=0, n=2, json_schema=[SCHEMA, json.dumps(SCHEMA), Owner]
    )
    assert {result.finish_reason for result in results} == {"stop"}
    for result in results[:4]:
        jsonschema.validate(json.loads(result.text), SCHEMA)
    for result in results[4:]:
        Owner.model_validate_json(result.text)


def test_each_prompt_has_its_own_grammar_or_none(model, gpt2):
    names = ["a, b", 'say "é😀"\n', "a.c"]
    options = {"regex": [r"\d{3}-[a-c]{2}", None, None], "choices": [None, names, None], "n": 8, "seed": 0}
    results = tw.generate(model, gpt2, ["x", "y", "z"], RANDOM, 20, max_batch_tokens=100, **options)
    assert all(re.fullmatch(r"\d{3}-[a-c]{2}", result.text) for result in results[:8])
    assert {names[1]} < {result.text for result in results[8:16]} <= set(names)
    assert results[16:] == tw.generate(model, gpt2, ["x", "y", "z"], RANDOM, 20, n=8, seed=0)[16:]


def test_an_output_that_is_cut_short_says_so(model, gpt2):
    (whole,) = tw.generate(model, gpt2, "a", GREEDY, json_schema=SCHEMA)
    length = len(whole.token_ids)
    assert tw.generate(model, gpt2, "a", GREEDY, length, json_schema=SCHEMA) == [whole]
    tight, cut = (tw.generate(model, gpt2, "a", GREEDY, length - less, json_schema=SCHEMA)[0] for less in (1, 2))
    assert (whole.finish_reason, cut.finish_reason) == ("stop", "length") and whole.text.startswith(cut.text)
    assert (tight.text, tight.finish_reason) == (whole.text, "stop")


@pytest.mark.parametrize(("prompts", "draft"), [("a", None), (["a", "b"], None), (["a", "b"], "prompt")])
def test_a_complete_output_ends_in_the_stop_token_that_the_model_draws(model, gpt2, prompts, draft):
    params = GREEDY.replace(stop_token_ids=[13], min_new_tokens=5)
    for end in (13, gpt2.eos_id):
        options = {"choices": ["yes"], "logprobs": 0, "draft": draft}
        for result in tw.generate(model, gpt2, prompts, params.replace(logit_bias={end: 50}), **options):
            assert (result.text, result.token_ids[-1], result.finish_reason) == ("yes", end, "stop")
            logits = model(torch.tensor([result.prompt_ids + result.token_ids[:-1]])).logits[0, -1]
            assert result.logprobs[-1] == pytest.approx(logits.log_softmax(0)[end].item(), abs=1e-4)
    banned = GREEDY.replace(logit_bias={gpt2.eos_id: -float("inf")})
    for result in tw.generate(model, gpt2, prompts, banned, choices=["yes"], draft=draft):
        assert (result.text, result.finish_reason) == ("yes", "stop")


FLAG = {"type": "object", "properties": {"a": {"const": 1}}, "required": ["a"]}
OTHER = {"type": "object", "properties": {"b": {"const": 2}}}


@pytest.mark.parametrize(
    ("schema", "text", "is_allowed"),
    [
        (FLAG, '{"a": 1}', True),
        (FLAG, '{"a": 1, "b": 2}', False),
        ({"items": {"anyOf": [{"$ref": "#/$defs/x"}]}, "$defs": {"x": FLAG}}, '[{"a": 1, "b": 2}]', False),
        (Owner, '{"pets": [{"kind": "cat", "is_tame": true, "b": 2}]}', False),
        (FLAG | {"additionalProperties": True}, '{"a": 1, "b": 2}', True),
        (FLAG | {"required": ["a", "b"]}, '{"a": 1, "b": 2}', True),
        ({"type": "object"}, '{"b": 2}', True),
        ({"allOf": [FLAG, OTHER]}, '{"a": 1, "b": 2}', True),
        (FLAG | {"anyOf": [OTHER]}, '{"a": 1, "b": 2}', True),
        (FLAG | {"definitions": [], "$defs": {"unused": OTHER | {"required": True}}}, '{"a": 1}', True),
        ({"const": FLAG}, json.dumps(FLAG), True),
    ],
)
def test_an_object_gets_only_its_listed_keys_unless_the_schema_speaks_of_others(gpt2, schema, text, is_allowed):
    matcher = Masks(gpt2, gpt2.vocab_size).matcher(grammar_of({"json_schema": schema}), [gpt2.eos_id])
    assert matcher.consume_tokens(gpt2.encode(text).tolist()) == is_allowed
    assert "additionalProperties" not in FLAG


def test_the_end_token_waits_until_the_text_matches(model, gpt2):
    eager = GREEDY.replace(logit_bias={gpt2.eos_id: 99})
    (result,) = tw.generate(model, gpt2, "a", eager, regex="[0-9]-[0-9]+")
    assert re.fullmatch("[0-9]-[0-9]+", result.text) and result.token_ids[3:] == [gpt2.eos_id]
    assert result.finish_reason == "stop"


@pytest.mark.parametrize("name", ["qwen", "sentencepiece"])
def test_added_tokens_match_their_spelling_and_special_ones_never_do(name):
    tok, model = tokenizer(name), tiny_model()
    model.resize_token_embeddings(50300, mean_resizing=False)
    texts = ["Hello there", " x!", "<think>é</think>"] + [f"a{tok.decode(tok.eos_id)}b"] * (name == "qwen")
    results = tw.generate(model, tok, ["a"] * len(texts), choices=[[text] for text in texts])
    assert [(result.text, result.finish_reason) for result in results] == [(text, "stop") for text in texts]
    assert max(tw.generate(model, tok, "a", RANDOM, 8, 0, regex="(?s).{99}")[0].token_ids) < tok.vocab_size
    assert name != "qwen" or results[2].token_ids[:-1] == tok.encode(texts[2]).tolist()


def test_a_stop_token_that_is_text_never_passes_for_a_complete_output(model, gpt2):
    dots = GREEDY.replace(stop_token_ids=[13], logit_bias={13: 99})
    free, forced = tw.generate(model, gpt2, ["a", "a"], dots, regex=["[0-9.]{5}", r"1\."])
    assert (len(free.text), free.finish_reason, forced.finish_reason) == (5, "stop", "error")


def test_processed_logprobs_are_those_among_the_allowed_tokens(model, gpt2):
    options = {"choices": ["a", "b"], "logprobs": 5, "logprobs_mode": "processed"}
    ((best, last),) = (result.top_logprobs for result in tw.generate(model, gpt2, "x", RANDOM, **options))
    assert last == {gpt2.eos_id: 0}
    assert {gpt2.decode(token) for token in best} == {"a", "b"}
    assert sum(2.718281828**value for value in best.values()) == pytest.approx(1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "json_schema can't be used: .*uniqueItems"),
        ({"json_schema": [SCHEMA, {"type": "strin"}]}, "prompt 1: json_schema .*strin"),
        ({"json_schema": {"type": "integer", "minimum": 2, "maximum": 1}}, "Unsatisfiable"),
        ({"json_schema": {"name": "city", "schema": SCHEMA}}, "Give a Pydantic model, or a JSON schema"),
        ({"json_schema": "{"}, "json_schema is '{'"),
        ({"regex": "(?=a)b"}, "regex can't be used: look-around"),
        ({"regex": ["a"]}, "for 2 prompts"),
        ({"choices": "yes"}, "Give a list of strings"),
        ({"choices": []}, "Give a list of strings"),
        ({"choices": ["a"], "regex": "a"}, "both regex and choices"),
    ],
)
def test_a_bad_grammar_is_named_before_the_model_is_loaded(gpt2, options, message):
    with pytest.raises(tw.DataError, match=message):
        tw.generate("no such model", gpt2, ["a", "b"], **options)


def test_what_could_break_a_grammar_is_refused(model, gpt2):
    for options, message in [
        ({"stop": "}"}, "a stop string could end"),
        ({"params": GREEDY.replace(stop_token_ids=[10**6])}, "token id 1000000"),
        ({"num_beams": 2}, "beam search has no logprobs or grammars"),
    ]:
        with pytest.raises(tw.DataError, match=message):
            tw.generate(model, gpt2, "a", json_schema=SCHEMA, **options)
    with pytest.raises(tw.DataError, match="llguidance can't use the tokenizer"):
        tw.generate(model, load_tokenizer("google-t5/t5-small"), "a", regex="a")
