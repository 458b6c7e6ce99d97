"""Sampled turns to messages, under every template that trl ships."""

import json
import random

import pytest
from trl.chat_template_utils import add_response_schema

import tokenway as tw
from tests.text.chat.conversation.answers import QUESTION, TOOLS, calling, fitted, random_answer, written
from tests.text.chats import NAMES, family, in_transformers
from tests.text.stand_ins import TEMPLATES

pytestmark = pytest.mark.filterwarnings("ignore:This chat template doesn't show the tools")

CALLING = [name for name in NAMES if "tool_calls" in (TEMPLATES / f"{name}.jinja").read_text()]
# Mistral's writes no calls. DeepSeek's write one only where the content is None, and then never close a single one.
REFUSED = {"mistral_v2", "deepseek_r1_distill", "deepseek_r1_distill_v2", "deepseekv3_v3"}
XML_CALL = "<tool_call>\n<function=run>\n{}</function>\n</tool_call>"


def parse(name, text, tools=TOOLS, **options):
    tok = family(name)[0]
    return tw.Conversation(tok, QUESTION, tools, template_options=options).add_sampled(tok.encode(text, rendered=True))


def functions(message):
    return [(call["function"]["name"], call["function"]["arguments"]) for call in message.get("tool_calls", ())]


@pytest.mark.parametrize("name", CALLING)
def test_answers_come_back_as_they_were_or_the_template_is_refused(name):
    tok, rng = family(name)[0], random.Random(name)
    if name in REFUSED:
        with pytest.raises(tw.DataError, match="writes no tool calls"):
            tw.Conversation(tok, QUESTION, TOOLS)
        return
    chat, calls = tw.Conversation(tok, QUESTION, TOOLS), 0
    for _ in range(8):
        answer, ids = fitted(tok, random_answer(rng))
        if answer:
            assert json.dumps(chat.parse(ids), sort_keys=True) == json.dumps(answer, sort_keys=True)  # 1 is not True.
            calls += "tool_calls" in answer
    assert calls


@pytest.mark.parametrize("name", ["qwen3", "qwen3_6", "glm4moe", "gemma4_v5", "gptoss", "llama3_1", "olmo3_instruct"])
def test_messages_are_those_of_the_hand_written_parsers_in_transformers(name):
    tok = family(name)[0]
    chat, peer = tw.Conversation(tok, QUESTION, TOOLS), add_response_schema(in_transformers(tok))
    ids = written(tok, QUESTION, calling(("run", {"text": "42 ways", "count": 3, "items": [1.5, "a", True]})))
    assert functions(chat.parse(ids)) == functions(peer.parse_response(ids, prefix=chat.prompt_ids, tools=TOOLS)) != []


@pytest.mark.parametrize("name", ["qwen3", "qwen3_6", "gemma4_v5", "gptoss", "lfm2_2_5", "inkling", "mistral_nemo"])
def test_a_damaged_turn_never_raises_and_a_cut_one_gives_no_half_call(name):
    tok, rng = family(name)[0], random.Random(0)
    chat, whole = tw.Conversation(tok, QUESTION, TOOLS), ("run", {"count": 120, "text": "abc", "items": [1, "b"]})
    ids = written(tok, QUESTION, calling(whole))
    for end in range(1, len(ids)):
        assert functions(chat.parse(ids[:end])) in ([], [whole])
    for _ in range(30):
        damaged, fork = list(ids), chat.fork()
        damaged[rng.randrange(len(ids) - 1)] = rng.randrange(tok.vocab_size)
        message = fork.add_sampled(damaged)
        assert not ("error" in message and "tool_calls" in message)
        fork.add({"role": "tool" if "tool_calls" in message else "user", "content": "Again."})
        assert "Again." in tok.decode(fork.prompt_ids)


@pytest.mark.parametrize(
    ("name", "text", "reason"),
    [
        ("qwen3", 'So.\n<tool_call>\n{"name": "run", "arguments": {"count": 1,}}\n</tool_call>', "JSON is not valid"),
        ("qwen3", '<tool_call>\n{"name": "run", "arguments": {}}', "the turn ends in a call"),
        ("qwen3", '<tool_call>\n{"name": "walk", "arguments": {}}\n</tool_call>', "no tool 'walk'"),
        ("qwen3", '<tool_call>\n{"arguments": {}}\n</tool_call>', "no name"),
        ("qwen3", '<tool_call>\n{"name": "run", "parameters": {"count": 1}}\n</tool_call>', "with the keys"),
        ("qwen3", '<tool_call>\n{"name": "run", "arguments": [1]}\n</tool_call>', "not an object"),
        ("qwen3", '<tool_call>\n{"name": "run", "arguments": {"count": 1, "count": 2}}\n</tool_call>', "twice"),
        ("qwen3", '<tool_call>\n{"name": "run", "arguments": {"ratio": NaN}}\n</tool_call>', "NaN"),
        ("qwen3", '<tool_call>\n{"name": "run", "arguments": {"text": "\\ud83d"}}\n</tool_call>', "surrogate"),
        ("qwen3", '<tool_call>\n{"name": "run", "arguments": {"items": ' + "[" * 5000, "nested too deeply"),
        ("qwen3", '{"name": "run", "arguments": {}}\n</tool_call>', "outside a well-formed call"),
        ("qwen3_coder", XML_CALL.format("<parameter=count>\nthree\n</parameter>\n"), "is no integer"),
        ("qwen3_coder", XML_CALL.format("<parameter=is-on>\n1\n</parameter>\n"), "is no boolean"),
        ("qwen3_coder", XML_CALL.format("<parameter=text>\na\n"), "not closed"),
        ("qwen3_coder", XML_CALL.format("<parameter=text>\na\n<parameter=code>\nb\n</parameter>\n"), "not closed or"),
        ("qwen3_coder", XML_CALL.format("<parameter=count>\n1\n</parameter>\n" * 2), "twice"),
        ("qwen3_coder", "<function=run>\n</function>", "outside a well-formed call"),
        ("lfm2_2_5", "<|tool_call_start|>[run(code='f('a', b='c')')]<|tool_call_end|>", "either an unknown argument"),
        ("lfm2_v2", "<|tool_call_start|>[run(count=1 + 1)]<|tool_call_end|>", "not expected in a call"),
        ("lfm2_v2", "<|tool_call_start|>[run('a')]<|tool_call_end|>", "not expected in a call"),
        ("mistral_nemo", '[TOOL_CALLS][{"name": "run", "arguments": {}, "id": "1"}]', "refuses the call's id"),
        ("inkling", 'run<|content_invoke_tool_json|>{"name":"walk","args":{}}<|end_message|>', "names both"),
    ],
    ids=lambda value: value[:30],
)
def test_a_malformed_call_is_content_with_the_reason(name, text, reason):
    message = parse(name, text + "<EOS>")
    assert reason in message.pop("error") and message == {"role": "assistant", "content": text}


@pytest.mark.parametrize(
    ("name", "text", "content"),
    [
        ("qwen3", 'A<tool_call>{"arguments":{"count":1},"name":"run"}</tool_call>\nB', "A\nB"),
        ("qwen3_coder", "<tool_call><function=run><parameter=count>1</parameter></function></tool_call>", ""),
        ("lfm2_v2", "<|tool_call_start|>[ run( count = 1 ) ]<|tool_call_end|>", ""),
        ("gemma4_v5", "A<|tool_call>call:run{count: 1}<tool_call|>", "A"),
        ("mistral_nemo", 'A[TOOL_CALLS] [{"name": "run", "arguments": {"count": 1}}]', "A"),
    ],
)
def test_a_call_may_be_spaced_and_placed_otherwise_than_the_template_would(name, text, content):
    assert parse(name, text + "<EOS>") == calling(("run", {"count": 1}), content=content)


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "007", "007"),
        ({"type": ["integer", "null"]}, "None", None),
        ({"type": "int"}, "7", 7),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "7", "7"),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "null", None),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"$ref": "#/$defs/code"}, "true", "true"),
        ({"type": "array"}, r"['\x00\U0001f600', None]", ["\0😀", None]),
        ({}, "7 up", "7 up"),
        ({}, "[7]", [7]),
    ],
)
def test_the_schema_says_what_an_unquoted_value_is(schema, text, value):
    parameters = {"type": "object", "properties": {"x": schema}, "$defs": {"code": {"type": "string"}}}
    tools = [{"type": "function", "function": {"name": "run", "parameters": parameters}}]
    message = parse("qwen3_coder_next", XML_CALL.format(f"<parameter=x>\n{text}\n</parameter>\n"), tools)
    assert repr(functions(message)) == repr([("run", {"x": value})])


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("qwen3", "Hi<|im_end|>", {"content": "Hi"}),
        ("qwen3", "A <think>B</think> C<|im_end|>", {"content": "A <think>B</think> C"}),
        ("qwen3", "<think>\n<tool_call>\n</think>\n\nHi", {"reasoning_content": "<tool_call>", "content": "Hi"}),
        ("qwen3_6", "So far", {"reasoning_content": "So far", "content": ""}),
        (
            "qwen3_6",
            "So<|im_end|>",
            {"reasoning_content": "So", "content": "", "error": "the reasoning is never closed"},
        ),
        ("deepseek_r1_distill", "So\n</think>\n\nHi<EOS>", {"reasoning_content": "So", "content": "Hi"}),
        ("llama3_1", '{"name": "Ann", "age": 3}<|eot_id|>', {"content": '{"name": "Ann", "age": 3}'}),
        ("llama3_1", '{"name": "f", "parameters": {}}<|eot_id|>', {"content": '{"name": "f", "parameters": {}}'}),
    ],
)
def test_reasoning_and_content_in_a_chat_without_tools(name, text, expected):
    assert parse(name, text, None) == {"role": "assistant", **expected}


def test_ordinary_tokens_that_spell_a_calls_special_ones_are_text():
    tok, text = family("lfm2_v2")[0], "<|tool_call_start|>[run()]<|tool_call_end|>"
    assert tw.Conversation(tok, QUESTION, TOOLS).parse(tok.encode(text)) == {"role": "assistant", "content": text}


def test_a_format_that_no_model_has_is_learnt_and_one_that_loses_values_is_refused():
    source = (
        "{{ tools }}{% for m in messages %}<{{ m.role }}>{{ m.content }}{% for c in m.tool_calls %}"
        "<do {{ c.function.name }}>{% for k, v in c.function.arguments.items() %}<set {{ k }}>VALUE</set>{% endfor %}"
        "</do>{% endfor %}<EOS>{% endfor %}{{ '<assistant>' if add_generation_prompt }}"
    )
    tok = tw.Tokenizer.load(family("qwen3")[0], source.replace("VALUE", "{{ v }}"))
    message = tw.Conversation(tok, QUESTION, TOOLS).parse(tok.encode("<do run><set ratio>2.5</set></do>"))
    assert message == calling(("run", {"ratio": 2.5}))
    with pytest.raises(tw.DataError, match="can't be read back"):
        tw.Conversation(tw.Tokenizer.load(tok, source.replace("VALUE", "{{ v | trim }}x{{ v }}")), QUESTION, TOOLS)


ANALYSIS = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"


@pytest.mark.parametrize("thought", ["", ANALYSIS])
@pytest.mark.parametrize(
    "header",
    [
        "<|channel|>commentary to=functions.run <|constrain|>json",
        "<|channel|>commentary to=functions.run<|constrain|>json",
        "<|channel|>commentary to=functions.run json",
        "<|channel|>commentary to=functions.run",
        "<|channel|>analysis to=functions.run <|constrain|>json",
        " to=functions.run<|channel|>commentary <|constrain|>json",
    ],
)
def test_a_header_in_another_order_is_a_call_and_keeps_its_ids(thought, header):
    tok = family("gptoss")[0]
    chat = tw.Conversation(tok, QUESTION, TOOLS)
    ids = tok.encode(thought + header + '<|message|>{"count":3}<|call|>', rendered=True).tolist()
    so_far = chat.prompt_ids.tolist() + ids
    assert chat.add_sampled(ids) == calling(("run", {"count": 3})) | ({"reasoning_content": "Hm."} if thought else {})
    chat.add({"role": "tool", "content": "ok"})
    assert chat.prompt_ids[: len(so_far)].tolist() == so_far
    assert tok.decode(chat.prompt_ids[len(so_far) :]).startswith("<|start|>functions.run to=assistant")


@pytest.mark.parametrize(
    "start",
    [
        "<|channel|>final to=functions.run",
        "<|channel|>final<|message|>Write <|channel|>commentary to=functions.run",
        "<|channel|>analysis<|message|>Maybe <|channel|>commentary to=functions.run",
        "<|channel|>commentary<|message|> to=functions.run",
        "<|channel|>commentary to=browser.run",
        "<|channel|>commentary to=functions.runjson",
        "<|channel|>commentary to=functions.run <|end|>json",
        "<|channel|>commentary",
    ],
)
def test_what_only_looks_like_such_a_header_is_no_call(start):
    message = parse("gptoss", start + '<|message|>{"count":3}<|call|>')
    assert "error" in message and "tool_calls" not in message
