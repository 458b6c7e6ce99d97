"""`generate` for conversations, and for chats with tools."""

import pytest

import tokenway as tw
from tests.language_models import tiny_model
from tests.text.chat.conversation.answers import QUESTION, TOOLS, calling

CALL = '<tool_call>\n{"name": "run", "arguments": {"count": 3}}\n</tool_call>'


@pytest.fixture(scope="module")
def model():
    return tiny_model()


@pytest.fixture(scope="module")
def tok(gpt2):
    return tw.Tokenizer.load(gpt2, "chatml")


def test_a_chat_with_tools_gives_the_parsed_message(model, tok):
    options = {"choices": [CALL], "max_new_tokens": 80, "seed": 0}
    for prompt, more in [
        (tw.Conversation(tok, QUESTION, TOOLS), {}),
        (QUESTION, {"tools": TOOLS}),
        ("Do it.", {"tools": TOOLS, "chat": True}),
    ]:
        (result,) = tw.generate(model, tok, prompt, **options, **more)
        assert result.message == calling(("run", {"count": 3})) and result.text == CALL


def test_a_structured_answer_is_trained_to_end(model, tok):
    chat = tw.Conversation(tok, QUESTION)
    (result,) = tw.generate(model, tok, chat, choices=["Yes"], seed=0)
    chat.add_sampled(result.token_ids)
    assert chat.rows()[0]["labels"][-1] in chat.stop_ids


def test_a_conversation_is_continued_from_its_own_ids_and_not_changed(model, tok):
    chat = tw.Conversation(tok, QUESTION)
    chat.add_sampled([*tok.encode("H"), *tok.encode("i")])
    chat.add(QUESTION[0])
    own, rendered = tw.generate(model, tok, iter([chat, chat.messages]), max_new_tokens=2)
    assert own.prompt_ids == chat.prompt_ids.tolist() != rendered.prompt_ids and len(chat.messages) == 3
    assert own.message == {"role": "assistant", "content": own.text} and rendered.message is None


def test_a_started_answer_or_a_template_with_no_calls_gives_only_text(model, tok):
    no_calls = tw.Tokenizer.load(tok, "{{ tools }}{% for m in messages %}{{ m.content + eos_token }}{% endfor %}")
    for tokenizer, messages in ((tok, [*QUESTION, calling(content="I")]), (no_calls, QUESTION)):
        (result,) = tw.generate(model, tokenizer, messages, tools=TOOLS, max_new_tokens=1)
        assert result.message is None and result.token_ids


def test_a_conversation_has_its_own_tokenizer_and_tools(model, tok, smollm):
    with pytest.raises(tw.DataError, match="prompt 0: its ids are not those of the tokenizer"):
        tw.generate(model, tok, tw.Conversation(smollm, QUESTION))
    with pytest.raises(tw.DataError, match="has its own tools"):
        tw.generate(model, tok, tw.Conversation(tok, QUESTION), tools=TOOLS)
