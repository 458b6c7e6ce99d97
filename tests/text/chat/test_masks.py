"""Every original template that trl ships, against the definition of a right mask."""

import itertools
import re

import pytest
import transformers

import tokenway as tw
from tests.text.chats import CALL, CALLED, NAMES, PLAIN, RICH, attempt, chat, family, in_transformers, trained
from tokenway.text.chat.chat import ChatSplitter
from tokenway.text.chat.traits import SAMPLE_TOOLS


def check_masks(name, messages, tools):
    """Each answer stands after its serving prompt, and ends at its first stop token as it renders when it is last."""
    (tok, stops), answers = family(name), [i for i, m in enumerate(messages) if m["role"] == "assistant"]
    splitter = ChatSplitter(tok, {})
    found = []
    for row in tw.encode_chat(messages, tok, tools):
        starts = [i for i, (a, b) in enumerate(itertools.pairwise([-100, *row["labels"]])) if a < 0 <= b]
        found += zip((tok.decode(row["input_ids"][:start]) for start in starts), trained(row, tok), strict=True)
    assert len(found) == len(answers)
    for index, (prompt, answer) in zip(answers, found, strict=True):
        assert prompt == splitter.render_prompt(messages[:index], tools)
        text = splitter.traits.render(*splitter.clean(messages[: index + 1], tools, None))
        stop = re.search("|".join(map(re.escape, stops)), answer)
        assert stop.end() == len(answer) and messages[index]["content"].split("</think>")[-1].strip() in answer
        is_appended = text.endswith(answer[: stop.start()])
        assert (
            (text + stop[0] * is_appended).startswith(prompt + answer)
            if text.startswith(prompt)
            else (answer in text + stop[0] * is_appended)
        )


@pytest.mark.parametrize("name", NAMES)
def test_masks_follow_the_definition_or_the_chat_is_refused(name):
    for messages in PLAIN:
        check_masks(name, messages, None)
    plain, quick = (ChatSplitter(family(name)[0], {}, is_plain=is_plain) for is_plain in (True, False))
    for messages, tools in RICH:
        try:
            check_masks(name, messages, tools)
        except tw.DataError as error:
            assert re.search("drops|refuses|no place for it", str(error))
        assert attempt(quick.split, messages, tools) == attempt(plain.split, messages, tools)


@pytest.mark.parametrize(
    "name", ["qwen2_5", "llama3", "llama3_1_v2", "gemma3", "mistral", "phi3", "glm4moe", "smollm2"]
)
def test_a_template_that_only_appends_is_rendered_once_for_any_number_of_turns(name, monkeypatch):
    tok = family(name)[0]
    splitter, long = ChatSplitter(tok, {}), chat(*(f"text {number}" for number in range(200)))
    splitter.split(long[:20])
    calls, render = [], tok.template.render
    monkeypatch.setattr(tok.template, "render", lambda *a, **k: calls.append(1) or render(*a, **k))
    (row,) = splitter.split(long)
    assert len(calls) == 1 and len(row) == 201


def texts(name, messages, tools=None, **options):
    tok = family(name)[0]
    return [trained(row, tok) for row in tw.encode_chat(messages, tok, tools, **options)]


def test_rewritten_history_becomes_several_rows_unless_one_is_asked_for():
    empty = "<think>\n\n</think>\n\n"
    assert texts("qwen3", PLAIN[1]) == [[f"{empty}A1<|im_end|>"], [f"{empty}A2<|im_end|>"]]
    assert texts("qwen3", PLAIN[1], enable_thinking=False) == [["A1<|im_end|>"], ["A2<|im_end|>"]]
    assert texts("qwen3", PLAIN[1], history="as-rendered") == [["A1<|im_end|>", f"{empty}A2<|im_end|>"]]
    assert texts("qwen3_5_nothink", PLAIN[1], history="as-rendered") == [["A1<|im_end|>", "A2<|im_end|>"]]


@pytest.mark.parametrize("roles", [("user", "tool"), ("tool", "user")])
def test_a_header_does_not_depend_on_the_order_of_a_set(roles):
    one_pass = ChatSplitter(family("deepseekv4_1_flash")[0], {})._one_pass
    assert one_pass._header_for(roles)[1] == "<think>"


@pytest.mark.parametrize("key", ["reasoning_content", "thinking", "reasoning"])
def test_reasoning_is_trained_or_refused(key):
    messages = [*chat("Q"), {"role": "assistant", "content": "a", key: "r"}]
    assert texts("qwen3", messages) == [["<think>\nr\n</think>\n\na<|im_end|>"]]
    with pytest.raises(tw.DataError, match="no place for it"):
        texts("qwen3", messages, enable_thinking=False)


def test_stop_tokens_and_prompts_that_the_finished_answer_does_not_show():
    assert texts("gemma", chat("hi", "yo")) == [["yo<end_of_turn>"]]
    assert texts("gemma4_v10", chat("hi", "yo")) == [["yo<turn|>"]]
    assert texts("glm4_7", chat("hi", "yo")) == [["</think>yo<|user|>"]]
    assert texts("glm4moe", CALLED[:2], SAMPLE_TOOLS)[0][0].endswith("</tool_call><|observation|>")
    assert texts("idefics3", chat("hi", "yo")) == [[" yo<end_of_utterance>"]]


@pytest.mark.parametrize(
    ("name", "stop"), [("llama3_1_v2", "<|eot_id|>"), ("phi3", "<|end|>"), ("cohere2", "<|END_OF_TURN_TOKEN|>")]
)
def test_the_stop_token_is_found_with_no_generation_config(name, stop):
    files = {file: data for file, data in family(name)[0].files.items() if file != "generation_config.json"}
    tok = tw.Tokenizer(files, name)
    (row,) = tw.encode_chat(PLAIN[1], tok)
    assert all(answer.endswith(stop) and answer.count(stop) == 1 for answer in trained(row, tok))


def test_what_is_trained_can_be_chosen():
    assert texts("qwen2_5", PLAIN[1], train_on="last") == [["A2<|im_end|>"]]
    assert texts("qwen2_5", [*PLAIN[1][:3], PLAIN[1][3] | {"weight": 0}]) == [["A1<|im_end|>"]]
    assert texts("glm4moe", PLAIN[0], train_on="all")[0][0].endswith("Q1<|assistant|>\n<think></think>\nA1<|user|>")
    (row,) = tw.encode_chat(PLAIN[1], family("qwen2_5")[0], train_on="all")
    assert row["labels"].tolist() == row["input_ids"].tolist()
    with pytest.raises(tw.DataError, match="Did you mean 'enable_thinking'"):
        texts("qwen3", PLAIN[0], enable_thinkin=False)


@pytest.mark.parametrize("name", ["qwen2_5", "deepseekv3_v2", "mistral_nemo"])
def test_every_spelling_of_a_tool_call_gives_the_same_row(name):
    call = '{"name": "find", "arguments": {"key": "Oslo"}}'
    with_string = CALL | {"id": "call00001", "function": {"name": "find", "arguments": '{"key": "Oslo"}'}}
    result = {"role": "tool", "content": "Cold", "tool_call_id": "call00001"}
    spellings = [
        [CALLED[0], {"role": "assistant", "tool_calls": [with_string]}, result, CALLED[3]],
        [
            {"from": f, "value": v}
            for f, v in [
                ("human", "Look it up"),
                ("function_call", call),
                ("observation", "Cold"),
                ("gpt", "It is cold."),
            ]
        ],
        [CALLED[0], {"role": "assistant", "content": [{"type": "tool_call", "value": call}]}, result, CALLED[3]],
    ]
    tok, tools = family(name)[0], None if "deepseek" in name else str(SAMPLE_TOOLS).replace("'", '"')
    rows = [[tok.decode(row["input_ids"]) for row in tw.encode_chat(messages, tok, tools)] for messages in spellings]
    assert rows[0] == rows[1] == rows[2]
    assert all(text in rows[0][-1] for text in ("Look it up", '{"key": "Oslo"}', "Cold", "It is cold."))
    assert tools is None or "A key." in rows[0][-1]


def test_a_dropped_call_or_tool_is_refused():
    with pytest.raises(
        tw.DataError, match="message 2: the chat template drops or changes this assistant message's tool call"
    ):
        texts("smollm2", CALLED)
    with pytest.raises(tw.DataError, match="drops the chat's tools"):
        texts("smollm2", PLAIN[0], SAMPLE_TOOLS)


@pytest.mark.parametrize(
    ("name", "messages"),
    [
        ("gptoss", [CALLED[0], CALLED[1] | {"tool_calls": [CALL, CALL]}]),
        ("qwen3", chat("Q", "Wrap it in <think> and </think> tags.")),
        ("smollm2", [*chat("Q"), {"role": "assistant", "content": "It is 42", "reasoning_content": "42"}]),
        ("phi3", [*chat("Is it 42?", "Wait"), {"role": "tool", "content": "42"}, chat("", "Yes")[1]]),
        ("llama3_1", [CALLED[0], CALLED[1] | {"content": "Oslo"}]),
    ],
)
def test_a_drop_is_found_even_if_the_same_text_stands_elsewhere(name, messages):
    with pytest.raises(tw.DataError, match="drops or changes"):
        texts(name, messages)


@pytest.mark.parametrize(("name", "stop"), [("gptoss", "<|call|>"), ("gemma4", "<|tool_response>")])
def test_a_calls_own_stop_token_is_found_with_no_generation_config(name, stop):
    tok = tw.Tokenizer({file: data for file, data in family(name)[0].files.items() if "generation" not in file}, name)
    answers = [text for row in tw.encode_chat(CALLED, tok, SAMPLE_TOOLS) for text in trained(row, tok)]
    assert answers[0].endswith(stop) and "<EOS>" not in "".join(answers)


def test_a_tokenizer_object_has_its_folders_stop_tokens(tmp_path):
    for file, data in family("glm4moe")[0].files.items():
        (tmp_path / file).write_bytes(data)
    tok = tw.Tokenizer.load(transformers.PreTrainedTokenizerFast.from_pretrained(tmp_path))
    assert [trained(row, tok) for row in tw.encode_chat(CALLED, tok, SAMPLE_TOOLS)] == texts(
        "glm4moe", CALLED, SAMPLE_TOOLS
    )


def test_an_inline_thought_where_its_tags_are_special():
    peer = in_transformers(family("qwen3")[0])
    peer.add_special_tokens({"additional_special_tokens": ["<think>", "</think>"]})
    messages = chat("Q", "<think>\nr\n</think>\n\nA")
    assert tw.encode_chat(messages, peer)[0]["input_ids"].tolist() == peer.apply_chat_template(messages)["input_ids"]


def test_an_agents_long_trace_is_rendered_once(monkeypatch):
    tok, call = family("qwen2_5")[0], CALLED[1] | {"content": "Looking.", "tool_calls": [CALL, CALL], "id": 7}
    splitter, trace = ChatSplitter(tok, {}), [CALLED[0], *[call, CALLED[2], CALLED[2]] * 50, CALLED[3], CALLED[0]]
    assert splitter.split(trace) == ChatSplitter(tok, {}, is_plain=True).split(trace)
    calls, render = [], tok.template.render
    monkeypatch.setattr(tok.template, "render", lambda *a, **k: calls.append(1) or render(*a, **k))
    assert splitter.split(trace) and len(calls) == 1
