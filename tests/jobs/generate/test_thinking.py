"""A structured answer after a reasoning model's thought."""

import functools
import json

import pytest
import tokenizers
import torch

import tokenway as tw
from tests.language_models import GREEDY, tiny_model
from tests.text.chat.conversation.answers import QUESTION, TOOLS, calling
from tests.text.chats import family

SCHEMA = {"type": "object", "properties": {"a": {"enum": [1, 2]}}, "required": ["a"]}
THOUGHT, ANSWER = 'Not {"a": 3} <b>é', '{"a": 2}'
MESSAGE = {"role": "assistant", "content": ANSWER, "reasoning_content": THOUGHT}
BEFORE_THE_ANSWER = {
    "qwen3": "<think>\n{}\n</think>\n\n",
    "deepseek_r1_distill": "{}\n</think>\n\n",
    "glm4moe": "\n<think>{}</think>\n",
    "gptoss": "<|channel|>analysis<|message|>{}<|end|><|start|>assistant<|channel|>final<|message|>",
}


@functools.cache
def tokenizer_of(name):
    """With tokens for the markers, as a reasoning model's has."""
    files = family(name)[0].files
    backend = tokenizers.Tokenizer.from_str(files["tokenizer.json"].decode())
    backend.add_tokens(["<think>", "</think>"])
    backend.add_special_tokens(["<|channel>", "<channel|>"])
    return tw.Tokenizer(files | {"tokenizer.json": backend.to_str().encode()}, name)


def wanting(tok, text):
    """A model that writes this text where it may, and else would end its turn. It takes one prompt at a time."""
    model, ids = tiny_model(), tok.encode(text, False, rendered=True).tolist()
    wanted = iter(ids)

    def steer(module, inputs, logits):
        logits = torch.zeros_like(logits)
        logits[..., tok.eos_id] = 1
        logits[..., next(wanted, tok.eos_id)] = 2
        return logits

    model.lm_head.register_forward_hook(steer)
    return model


def answer(name, text, prompt=QUESTION, **options):
    tok = tokenizer_of(name)
    return tw.generate(wanting(tok, text), tok, prompt, GREEDY, **{"json_schema": SCHEMA} | options)[0]


@pytest.mark.parametrize("name", BEFORE_THE_ANSWER)
def test_the_grammar_is_for_the_answer_after_the_thought(name):
    tok, before, pieces = tokenizer_of(name), BEFORE_THE_ANSWER[name].format(THOUGHT), []
    result = answer(name, before + ANSWER, on_text=lambda _, piece: pieces.append(piece))
    assert (result.text, "".join(pieces), result.finish_reason, result.message) == (ANSWER, ANSWER, "stop", MESSAGE)
    assert tok.decode(result.token_ids) == before + ANSWER + "<EOS>"
    assert answer(name, before + ANSWER, tw.Conversation(tok, QUESTION)).message == MESSAGE
    assert answer(name, before + "Maybe", json_schema=None, choices=["No"]).text == "No"


@pytest.mark.parametrize("name", ["qwen3", "deepseek_r1_distill", "gptoss"])
def test_a_thought_that_never_ends_is_cut_short_even_if_no_text_would_match(name):
    start = BEFORE_THE_ANSWER[name].partition("{}")[0] + "Hm"
    result = answer(name, start, json_schema=None, regex="a*", max_new_tokens=20)
    assert (result.text, result.finish_reason, len(result.token_ids)) == ("", "length", 20)
    assert result.message["reasoning_content"].startswith("Hm")


@pytest.mark.parametrize(("name", "lead"), [("qwen3", ""), ("gptoss", "<|channel|>final<|message|>")])
def test_a_model_need_not_open_a_thought(name, lead):
    result = answer(name, lead + ANSWER)
    assert (result.message, result.finish_reason) == ({"role": "assistant", "content": ANSWER}, "stop")


def test_a_model_with_no_token_for_the_marker_closes_a_thought_but_opens_none():
    for name, text, message in [("qwen3", "<think>", None), ("olmo3_think", f"{THOUGHT}</think>\n\n{ANSWER}", MESSAGE)]:
        tok = family(name)[0]
        (result,) = tw.generate(wanting(tok, text), tok, QUESTION, GREEDY, choices=[ANSWER])
        assert (result.text, result.message) == (ANSWER, message)


def test_the_model_thinks_after_ids_or_a_tools_result():
    text = BEFORE_THE_ANSWER["qwen3"].format(THOUGHT) + ANSWER
    called = [*QUESTION, calling(("run", {})), {"role": "tool", "content": "ok"}]
    assert answer("qwen3", text, called, tools=TOOLS).message == MESSAGE
    assert answer("qwen3", text, tw.Conversation(tokenizer_of("qwen3"), QUESTION).prompt_ids).message == MESSAGE


@pytest.mark.parametrize(
    ("name", "prompt", "options"),
    [
        ("qwen3", QUESTION, {"enable_thinking": False}),
        ("gemma4", QUESTION, None),
        ("deepseekv3_v5", QUESTION, None),
        ("llama3_1", QUESTION, None),
        ("qwen3", "Plain text", None),
        ("qwen3", [*QUESTION, {"role": "assistant", "content": "It is"}], None),
    ],
)
def test_with_no_place_to_think_the_grammar_starts_at_once(name, prompt, options):
    result = answer(name, "<think>", prompt, template_options=options, json_schema=None, choices=["No"])
    assert tokenizer_of(name).decode(result.token_ids[:-1]) == result.text == "No" and result.message is None


@pytest.mark.parametrize("thinks", [True, False])
def test_a_record_of_a_file_thinks_under_its_own_options(tmp_path, thinks):
    tok, before = tokenizer_of("qwen3"), BEFORE_THE_ANSWER["qwen3"].format(THOUGHT) if thinks else ""
    record = {"messages": QUESTION, "chat_template_kwargs": {"enable_thinking": thinks}}
    out = tmp_path / "out.jsonl"
    tw.generate_file(wanting(tok, before + ANSWER), tok, [record], out, GREEDY, json_schema=SCHEMA, progress=False)
    line = json.loads(out.read_text())
    assert (line["generated_text"], line.get("message")) == (ANSWER, MESSAGE if thinks else None)
