import re
import subprocess
import sys

import numpy as np
import pytest
import torch

import tokenway as tw
from tests.conftest import SMOLLM
from tests.text.chats import chat, in_transformers
from tests.text.stand_ins import tokenizer


def rows_of(batch):
    return [ids[mask == 1].tolist() for ids, mask in zip(batch["input_ids"], batch["attention_mask"], strict=True)]


@pytest.mark.parametrize("prompt", ["Hi there", [17250, 612], np.array([17250, 612]), torch.tensor([17250, 612])])
def test_one_prompt_or_several_in_any_form(gpt2, prompt):
    assert rows_of(tw.encode_prompts(prompt, gpt2)) == [[17250, 612]]
    assert rows_of(tw.encode_prompts([prompt, "Hi"], gpt2)) == [[17250, 612], [17250]]


def test_two_dimensional_ids_and_arrays_of_strings(gpt2):
    for prompts in (np.array([[17250], [0]]), torch.tensor([[17250], [0]]), np.array(["Hi", "!"])):
        assert rows_of(tw.encode_prompts(prompts, gpt2)) == [[17250], [0]]


def test_conversations_equal_transformers_with_one_bos():
    tok = tokenizer("llama", "llama3")
    expected = in_transformers(tok).apply_chat_template(chat("hi"), add_generation_prompt=True)["input_ids"]
    assert expected.count(tok.bos_id) == 1
    for prompts, options in [
        (chat("hi"), {}),
        ([chat("hi")], {"add_bos": True}),
        ("hi", {"chat": True}),
        (tok.decode(expected), {"rendered": True}),
    ]:
        assert rows_of(tw.encode_prompts(prompts, tok, **options)) == [expected]
    assert rows_of(tw.encode_prompts(["", [5], [tok.bos_id]], tok, add_bos=True)) == [
        [tok.bos_id],
        [tok.bos_id, 5],
        [tok.bos_id],
    ]


@pytest.mark.parametrize(
    ("options", "first"),
    [
        ({}, "..1"),
        ({"padding_side": "right"}, "1.."),
        ({"pad_to_multiple_of": 4}, "...1"),
        ({"max_new_tokens": 2}, "..1.."),
        ({"max_new_tokens": 2, "pad_to_multiple_of": 3}, "...1.."),
        ({"max_new_tokens": 9, "max_length": 4}, "..1."),
        ({"max_length": 7, "pad_to_multiple_of": 4}, "..1."),
        ({"max_length": 6, "padding_side": "right"}, "1....."),
    ],
)
def test_padding_and_room(gpt2, options, first):
    batch = tw.encode_prompts([[7], [gpt2.pad_id, 8, 9]], gpt2, **options)
    assert "".join(".1"[flag] for flag in batch["attention_mask"][0]) == first
    assert batch["input_ids"][0].tolist() == [7 if mark == "1" else gpt2.pad_id for mark in first]
    assert batch["position_ids"][batch["attention_mask"] == 1].tolist() == [0, 0, 1, 2]
    assert batch.lengths.tolist() == [1, 3] and len(batch) == 3


@pytest.mark.parametrize(
    ("prompts", "options", "message"),
    [
        ([chat("a"), [], chat("b")], {}, "prompt 1: it is empty"),
        ([], {}, "there is no prompt"),
        (["a", None], {}, "prompt 1: "),
        ([[1], [1, 2]], {"max_length": 2}, "prompt 1: it has 2 tokens, which leaves no room"),
        ([[10**6]], {}, "outside the vocabulary"),
        (chat("a"), {"tools": [{"name": "find"}]}, "drops the chat's tools"),
    ],
)
def test_a_bad_prompt_is_named(smollm, prompts, options, message):
    with pytest.raises(tw.DataError, match=re.escape(message)):
        tw.encode_prompts(prompts, smollm, **options)


@pytest.mark.parametrize(("name", "template"), [("llama", "llama3"), ("qwen", "qwen3"), ("qwen", "qwen2_5")])
def test_a_templates_output_is_refused_unless_it_is_called_rendered(name, template):
    tok = tokenizer(name, template)
    text = tok.decode(tw.encode_prompts(chat("hi"), tok)["input_ids"][0])
    for prompt, options in [(text, {}), (text, {"chat": True}), (f"Read this. {text}", {})]:
        with pytest.raises(tw.DataError, match=r"prompt 1: .*rendered=True"):
            tw.encode_prompts(["Fine.", prompt], tok, **options)
    with pytest.raises(tw.DataError, match="both chat and rendered"):
        tw.encode_prompts(text, tok, chat=True, rendered=True)
    question = f"What does {tok.decode([tok.eos_id])} mean?"
    assert tok.eos_id not in rows_of(tw.encode_prompts(question, tok))[0]
    quoted = f"Explain: {text}"
    assert rows_of(tw.encode_prompts(quoted, tok, chat=True)) == rows_of(tw.encode_prompts(chat(quoted), tok))


@pytest.mark.parametrize(("name", "template"), [("llama", "llama3"), ("qwen", "qwen3"), ("qwen", "qwen2_5")])
def test_an_answer_at_the_end_is_continued(name, template):
    tok, messages = tokenizer(name, template), chat("hi", "Hello.", "Name a city.", "The city of")
    expected = in_transformers(tok).apply_chat_template(messages, continue_final_message=True)["input_ids"]
    assert rows_of(tw.encode_prompts(messages, tok)) == [expected]


def test_an_answer_that_cannot_be_continued_is_refused():
    tok = tokenizer("qwen", "qwen3")
    call = {"role": "assistant", "content": "", "tool_calls": [{"name": "find", "arguments": {}}]}
    for messages, cause in [([*chat("hi"), call], "ends in a tool call"), (chat("hi", "<think>So"), "leave open")]:
        with pytest.raises(tw.DataError, match=cause):
            tw.encode_prompts(messages, tok)


def test_a_prompts_store_and_its_rows(smollm, gpt2, tmp_path):
    questions = ["Why?", "Why not, then?"]
    records = [{"question": question, "answer": "So.", "id": 1} for question in questions]
    store = tw.prepare(records, tmp_path / "prompts", smollm, task="prompts", keep="id")
    expected = rows_of(tw.encode_prompts(questions, smollm, chat=True))
    for prompts in (store, list(store), tw.subset(store, [0, 1])):
        assert rows_of(tw.encode_prompts(prompts, smollm)) == expected
    assert rows_of(tw.encode_prompts(store[1], smollm)) == expected[1:]
    assert rows_of(tw.encode_prompts({"input_ids": [2, 5], "attention_mask": [0, 1]}, smollm)) == [[5]]
    for prompts in (store, tw.subset(store, [0])):
        with pytest.raises(tw.DataError, match="not those of the tokenizer"):
            tw.encode_prompts(prompts, gpt2)
    for name, others in {"chats": records, "texts": [{"text": "Done."}]}.items():
        with pytest.raises(tw.DataError, match="prompt 0: it is a training row"):
            tw.encode_prompts(tw.prepare(others, tmp_path / name, smollm), smollm)


RANK = """
import sys, torch.distributed as dist, tokenway as tw
rank, rendezvous, name = int(sys.argv[1]), *sys.argv[2:]
dist.init_process_group("gloo", f"file://{rendezvous}", rank=rank, world_size=2)
def broken():
    raise RuntimeError("no prompts today")
    yield
for prompts in ([[5], [6, 7]], [[5], []], broken()):
    try:
        batch = tw.encode_prompts(*((prompts, name) if rank == 1 else (None, None)), src=1, return_tensors="pt")
        print(batch["input_ids"].tolist(), batch.lengths)
    except tw.DataError as error:
        print(error)
dist.destroy_process_group()
"""


def test_one_rank_encodes_and_all_get_the_batch_or_its_error(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    ranks = [
        subprocess.Popen(
            [sys.executable, "-c", RANK, rank, tmp_path / "meet", SMOLLM], stdout=subprocess.PIPE, text=True
        )
        for rank in "01"
    ]
    first, second = (rank.communicate(timeout=120)[0] for rank in ranks)
    assert first == second
    assert re.fullmatch(
        r"\[\[2, 5\], \[6, 7\]\] \[1 2\]\nprompt 1: it is empty.*\nrank 1: .*no prompts today.*\n", first
    )
