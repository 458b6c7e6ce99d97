"""Each shape of record gives the right rows with no flag, or says which flag settles it."""

import decimal
import json
import re

import datasets
import numpy as np
import pytest
import transformers

import tokenway as tw
from tests.text.chats import chat, trained
from tests.text.stand_ins import original, tokenizer

QWEN = ("qwen", "qwen2_5")
END = "<|im_end|>"


@pytest.fixture
def prepare(tmp_path):
    return lambda records, name=QWEN, **options: tw.prepare(
        records, tmp_path / "s", tokenizer(*name), overwrite=True, **options
    )


def side(row, name):
    return {"input_ids": row[f"{name}_input_ids"], "labels": row[f"{name}_labels"]}


def sharegpt(*values):
    return [{"from": ("human", "gpt")[index % 2], "value": value} for index, value in enumerate(values)]


@pytest.mark.parametrize(
    ("record", "options"),
    [
        ({"messages": chat("Q\nI", "A"), "id": 3, "text": "User: Q\nI Bot: A"}, {}),
        ({"Messages": json.dumps(chat("Q\nI", "A")), "tools": None}, {}),
        ({"conversations": sharegpt("Q\nI", "A"), "system": "", "tools": "[]"}, {}),
        ({"instruction": "Q", "input": "I", "output": "A"}, {}),
        ({"instruction": "Q\nI", "input": "", "output": "A", "history": []}, {}),
        ({"instruction": "Q", "context": "I", "response": "A", "category": "open_qa"}, {}),
        ({"question": "Q\nI", "answer": "A"}, {}),
        ({"prompt": chat("Q\nI"), "completion": chat("", "A")[1:]}, {}),
        ({"prompt": "Q\nI", "completion": "A"}, {"chat": True}),
        ({"input": "Q\nI", "output": "A"}, {"task": "chat"}),
        ({"ask": "Q\nI", "info": {"reply": "A"}}, {"fields": {"question": "ask", "answer": "info.reply"}}),
    ],
)
def test_every_spelling_of_a_chat(prepare, record, options):
    np.testing.assert_equal(list(prepare([record], **options)), tw.encode_chat(chat("Q\nI", "A"), tokenizer(*QWEN)))


def test_alpacas_history_is_trained_and_a_prompts_is_not(prepare):
    tok = tokenizer(*QWEN)
    (row,) = prepare([{"system": "S", "history": [["Q1", "A1"]], "instruction": "Q2", "output": "A2"}])
    np.testing.assert_equal(
        [row], tw.encode_chat([{"role": "system", "content": "S"}, *chat("Q1", "A1", "Q2", "A2")], tok)
    )
    (row,) = prepare([{"prompt": chat("Q1", "A1", "Q2"), "completion": "A2"}])
    assert trained(row, tok) == [f"A2{END}"]


@pytest.mark.parametrize("name", ["gpt2", "sentencepiece", "metaspace"])
def test_bare_strings_get_no_template_and_never_merge(prepare, name):
    tok = tokenizer(name)
    (row,) = prepare([{"prompt": "the Licen", "completion": "se </s>"}], (name,))
    prompt = tok.encode("the Licen").tolist()
    assert row["input_ids"][: len(prompt)].tolist() == prompt and row["input_ids"].tolist().count(tok.eos_id) == 1
    assert trained(row, tok) == ["se </s>" + tok.decode([tok.eos_id])]


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": chat("Q1", "A1", "Q"), "chosen": chat("", "good")[1:], "rejected": chat("", "bad")[1:]},
        {"prompt": "Q", "chosen": chat("Q1", "A1", "Q", "good"), "rejected": chat("Q1", "A1", "Q", "bad")},
        {"chosen": chat("Q1", "A1", "Q", "good"), "rejected": chat("Q1", "A1", "Q", "bad")},
        {
            "conversations": sharegpt("Q1", "A1", "Q"),
            "chosen": sharegpt("", "good")[1],
            "rejected": sharegpt("", "bad")[1],
        },
        {"instruction": "Q", "history": [["Q1", "A1"]], "output": "unused", "chosen": "good", "rejected": "bad"},
        {
            "input": {"messages": chat("Q1", "A1", "Q")},
            "preferred_output": chat("", "good")[1:],
            "non_preferred_output": chat("", "bad")[1:],
        },
    ],
)
def test_every_spelling_of_a_preference(prepare, record):
    (row,) = prepare([record])
    for name, answer in (("chosen", "good"), ("rejected", "bad")):
        expected = tw.encode_chat(chat("Q1", "A1", "Q", answer), tokenizer(*QWEN), train_on="last")
        np.testing.assert_equal([side(row, name)], expected)


@pytest.mark.parametrize(
    ("chosen", "rejected", "answers"),
    [
        ("The cat", "The car", [" cat", " car"]),
        ("Is it? Yes", "Is it? Yes, no", [None]),
        ("天是蓝的", "天是绿的", ["蓝的", "绿的"]),
    ],
)
def test_a_shared_prompt_never_ends_inside_a_word(prepare, gpt2, chosen, rejected, answers):
    (row,) = prepare([{"chosen": chosen, "rejected": rejected}], ("gpt2",))
    found = [trained(side(row, name), gpt2)[0].removesuffix("<|endoftext|>") for name in ("chosen", "rejected")]
    assert found == (answers if answers[0] else [" Yes", " Yes, no"])


def test_kto_judges_the_last_answer(prepare):
    records = [
        {"messages": chat("Q1", "A1", "Q2", "A2"), "label": True},
        {"prompt": chat("Q"), "completion": "A", "label": "False"},
    ]
    store = prepare(records)
    assert [(trained(row, tokenizer(*QWEN)), row["label"]) for row in store] == [([f"A2{END}"], 1), ([f"A{END}"], 0)]


def test_prompts_alone_with_what_a_reward_needs(prepare):
    record = {"prompt": chat("Q"), "reward": {"truth": "18"}, "id": "007"}
    (row,) = prepare([record], task="prompts", keep=["reward.truth", "id"])
    assert row["input_ids"].tolist() == tw.encode_prompts(chat("Q"), tokenizer(*QWEN))["input_ids"][0].tolist()
    assert (row["reward_truth"], row["id"]) == ("18", "007")


def test_carried_fields_take_the_type_that_holds_all_their_values(prepare):
    records = [
        {"text": "a", "n": 2**40, "w": 1, "s": 1},
        {"text": "b", "n": -3, "w": 0.1, "s": "é"},
        {"text": "c", "n": 0, "s": {"a": 1}},
    ]
    store = prepare(records, keep=["n", "w", "s"])
    np.testing.assert_equal(
        [[row[name].item() for row in store] for name in "nws"],
        [[2**40, -3, 0], [1, 0.1, np.nan], ["1", "é", '{"a": 1}']],
    )


@pytest.mark.parametrize("name", ["bert", "roberta"])
def test_sentences_and_pairs_equal_the_tokenizers_own(prepare, name):
    backend = original(tokenizer(name))
    (row,) = prepare([{"premise": "It rains.", "hypothesis": "It is wet", "label": 2}], (name,))
    expected = backend.encode("It rains.", "It is wet")
    assert (row["input_ids"].tolist(), row["token_type_ids"].tolist(), row["labels"]) == (
        expected.ids,
        expected.type_ids,
        2,
    )
    (row,) = prepare([{"sentence": "Fine", "score": "3.5"}], (name,))
    assert (row["input_ids"].tolist(), row["labels"], row["labels"].dtype) == (
        backend.encode("Fine").ids,
        3.5,
        np.float32,
    )


@pytest.mark.parametrize(
    ("given", "stored", "classes"),
    [
        ([7, "10", 2.0, -1], [7, 10, 2, -100], None),
        (["pos", " neg ", "pos"], [1, 0, 1], ("neg", "pos")),
        ([True, "FALSE"], [1, 0], None),
        ([1, 2.5], [1, 2.5], None),
        (["b", "None"], [1, 0], ("None", "b")),
    ],
)
def test_labels(prepare, given, stored, classes):
    store = prepare([{"text": "a", "label": label} for label in given], ("bert",))
    assert ([row["labels"] for row in store], store.classes) == (stored, classes)


def test_another_split_reuses_the_classes(prepare, tmp_path):
    train = tw.prepare([{"text": "a", "label": name} for name in "cba"], tmp_path / "train", tokenizer("bert"))
    for classes in (train, train.path, ["a", "b", "c"]):
        assert prepare([{"text": "a", "label": "c"}], ("bert",), classes=classes)[0]["labels"] == 2
    with pytest.raises(tw.DataError, match="record 2: the label 'd' is not one of the classes"):
        prepare([{"text": "a", "label": name} for name in "cd"], ("bert",), classes=train)


def test_a_corpus_with_a_score_among_its_metadata_is_text(prepare):
    store = prepare([{"text": "a", "url": "u", "score": 3.1}])
    assert (store.schema.kind, store.manifest.recognised["ignored"]) == ("text", ["url", "score"])


@pytest.mark.parametrize("name", ["bert", "roberta", "t5"])
def test_tags_go_on_each_words_first_token_as_in_transformers(prepare, name):
    words, tags = ["Zürich's", "tramway", "is", "UNBELIEVABLE", "!"], ["B-LOC", "I-LOC", "O", "O", "O"]
    store = prepare([{"tokens": words, "ner_tags": tags}], (name,))
    peer = transformers.AutoTokenizer.from_pretrained(tokenizer(name).name, add_prefix_space=True)(
        words, is_split_into_words=True
    )
    owners = peer.word_ids()
    expected = [
        -100 if w is None or w == before else store.classes.index(tags[w])
        for before, w in zip([None, *owners], owners, strict=False)
    ]
    assert (store[0]["input_ids"].tolist(), store[0]["labels"].tolist()) == (peer["input_ids"], expected)


def test_a_word_with_no_token_keeps_its_tag(prepare):
    store = prepare([{"tokens": ["a", "\ufeff", "b"], "tags": [1, 2, 3]}], ("bert",))
    assert store[0]["labels"].tolist() == [-100, 1, 2, 3, -100] and list(store.manifest.notes.values()) == [1, 1]


@pytest.mark.parametrize("name", ["bert", "roberta"])
@pytest.mark.parametrize(
    "spans",
    [
        {"spans": [[4, 19, "org"], [12, 19, "loc"], [1, 3, "part"]]},
        {
            "entities": [
                {"start": a, "end": b, "type": t} for a, b, t in [(4, 19, "org"), (12, 19, "loc"), (1, 3, "part")]
            ]
        },
        {"label": {"org": {"bank of england": [[4, 18]]}, "loc": {"england": [[12, 18]]}, "part": {"he": [[1, 2]]}}},
    ],
)
def test_spans_nested_and_off_token_boundaries(prepare, name, spans):
    store, tok = prepare([{"text": "the bank of england", **spans}], (name,)), tokenizer(name)
    found = [
        (store.classes[kind], tok.decode(store[0]["input_ids"][a : b + 1]).strip()) for kind, a, b in store[0]["spans"]
    ]
    assert found == [("org", "bank of england"), ("loc", "england"), ("part", "the")]
    assert store.manifest.notes == {"a span was widened to whole tokens": 1}


def test_source_and_target(prepare, gpt2):
    record, t5 = {"source": "Hello", "target": "Guten Tag"}, tokenizer("t5")
    np.testing.assert_equal(
        prepare([record], ("t5",))[0], {"input_ids": t5.encode("Hello"), "labels": t5.encode("Guten Tag")}
    )
    (row,) = prepare([record], ("bert",), task="prefix_lm")
    assert row["token_type_ids"].tolist() == original(tokenizer("bert")).encode("Hello", "Guten Tag").type_ids
    (row,) = prepare([record], ("gpt2",), task="prefix_lm")
    assert gpt2.decode(row["input_ids"][row["token_type_ids"] == 1]) == "Guten Tag<|endoftext|>"


def test_a_dataset(prepare):
    dataset = (
        datasets.Dataset.from_list([{"text": str(n), "label": n} for n in range(9)]).select([5, 2]).with_format("torch")
    )
    assert [row["labels"] for row in prepare(dataset, ("bert",))] == [5, 2]


@pytest.mark.parametrize(
    ("records", "message"),
    [
        (
            [{"input": "a", "target": "b"}],
            "its fields are ['input', 'target']. Say what the task is with --task: chat or",
        ),
        ([{"ask": "a", "reply": "b"}], "--field ROLE=NAME. Usual roles are: text; text and label;"),
        ([{"text": "a", "target": "b"}], "could be for seq2seq or for classification"),
        ([{"question": "a", "answer": "b", "solution": "c"}], "--field answer=answer"),
        ([{"question": "a", "answer": "b", "text": "c"}], "--field input=NAME"),
        ([{"prompt": "a", "reply": "b"}], "a prompt but no answer"),
        ([{"chosen": chat("Q", "A"), "rejected": [*chat("Q", "A"), chat("", "B")[1]]}], "the chosen side is empty"),
        ([{"chosen": chat("Q", "A"), "rejected": chat("R", "A")}], "differ before their answers"),
        ([{"messages": chat("Q", "A")}, {"text": "a"}], "record 2: this is a text record, among chat records"),
        ([{"text": "a", "label": 1}, {"text": "a", "label": None}], "record 2: this is a text record"),
        (
            [{"text": "a", "label": label} for label in (10, 2, "two")],
            "record 3: the label 'two' is not a whole number",
        ),
        ([{"text": "a", "category": "b", "author": "c"}], "could be for classification or for text"),
        ([{"text": "a", "label": "3,5"}], "--task regression"),
        ([{"tokens": ["a"], "tags": ["O", "O"]}], "two lists of one length"),
        ([{"text": "abc", "spans": [[2, 9, "x"]]}], "not inside the text"),
        ([{"prompt": "[{'role': 'user', 'content': 'Q'}]", "completion": "A"}], "not JSON"),
        ([{"text": b"bytes"}], "record 1: the text is"),
    ],
)
def test_what_is_ambiguous_or_unsound_is_named(prepare, records, message):
    with pytest.raises(tw.DataError, match=re.escape(message)):
        prepare(records)


def test_max_length(prepare):
    records = [
        {"messages": chat("Q", "A", "Q", "long " * 50)},
        {"messages": chat("long " * 50, "A")},
        {"messages": chat("Q", "A")},
    ]
    with pytest.raises(tw.DataError, match="record 1: it has"):
        prepare(records, max_length=60)
    store = prepare(records, max_length=60, overflow="truncate")
    assert [trained(row, tokenizer(*QWEN)) for row in store] == [[f"A{END}"]] * 2
    notes = {note["note"]: note["places"] for note in tw.stats(store)["notes"]}
    assert notes == {"truncated: over 60 tokens": ["inputs:1"], "dropped: over 60 tokens": ["inputs:2"]}
    assert (store.manifest.counts["records"], store.manifest.counts["rejected"]) == (3, 1)


REAL_FILES = {
    "chat/alpaca_en_demo.json": 999,
    "chat/alpaca_zh_demo.json": 1000,
    "chat/glaive_toolcall_en_demo.json": 300,
    "chat/glaive_toolcall_zh_demo.json": 300,
    "chat/gsm8k_test.jsonl": 1319,
    "chat/openai_gsm8k_chat.jsonl": 449,
    "chat/openai_stock_toolcall.jsonl": 86,
    "chat/openai_toy_chat.jsonl": 10,
    "chat/reason_tool_use_demo_50.jsonl": 50,
    "preference/dpo_en_demo.json": 300,
    "preference/instruction_preference_strings.json": 1100,
    "preference/kto_en_demo.json": 300,
    "preference/openai_orca_dpo.jsonl": 284,
    "preference/ultrafeedback_messages.jsonl": 16,
    "classify/banking77_train.csv": 10_003,
    "classify/mrpc_dev.tsv": 408,
    "classify/sst2_dev.tsv": 872,
    "tagging/cluener_dev.json": 1343,
    "tagging/wnut17_dev.conll": 1009,
    "tagging/wnut17_train.conll": 3394,
    "formats/gsm8k_test_flat.parquet": 1319,
    "formats/gsm8k_test_nested.parquet": 1319,
    "text/enwiki_01.txt": 48,
    "text/zhwiki_00.txt": 1138,
}


@pytest.mark.parametrize("name", REAL_FILES)
def test_the_real_files(name, shared, tmp_path, smollm):
    options = {"chat_template": "chatml"} if "tool" in name else {"separator": "</doc>"} if "wiki" in name else {}
    options |= {"fields": {"answer": "extra_info.answer"}} if "nested" in name else {}
    store = tw.prepare(
        shared / "data" / name, tmp_path, tokenizer("bert") if name[:3] in ("cla", "tag") else smollm, **options
    )
    assert len(store) == REAL_FILES[name]
    assert "cluener" not in name or sum(len(row["spans"]) for row in store) == 3072
    tw.verify(store)


def calling(arguments):
    return {
        "messages": [
            *chat("Q"),
            {"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": arguments}}]},
        ]
    }


def test_a_calls_arguments_are_trained_as_they_were_written(prepare, tmp_path):
    records, tok = [calling({"city": "Oslo"}), calling({"n": 2})], tokenizer(*QWEN)
    datasets.Dataset.from_list(records).to_parquet(tmp_path / "a.parquet")
    expected = list(prepare(records))
    for inputs in (datasets.Dataset.from_list(records), tmp_path / "a.parquet"):
        np.testing.assert_equal(list(prepare(inputs)), expected)
    records = [calling({"n": 25**20}), calling(json.dumps({"n": 25**20}))]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, records)))
    assert all(
        str(25**20) in trained(row, tok)[0] for inputs in (records, tmp_path / "a.jsonl") for row in prepare(inputs)
    )
    with pytest.raises(tw.DataError, match="Decimal"):
        prepare([calling({"n": decimal.Decimal(1)})])


@pytest.mark.parametrize(
    "record",
    [{"text": "a b", "text_pair": "c"}, {"tokens": ["a", "b"], "tags": [1, 2]}, {"source": "a b", "target": "c d"}],
)
def test_collating_a_stores_rows_equals_the_loader(prepare, record):
    store = prepare([record, {name: value * 2 for name, value in record.items()}], ("roberta",))
    for rows in (store, tw.subset(store, [1, 0])):
        batch, expected = (
            tw.collate(list(rows), padding_side="left"),
            next(iter(tw.Loader(rows, 2, False, padding_side="left"))),
        )
        np.testing.assert_equal((dict(batch), batch.num_items), (dict(expected), expected.num_items))


def test_an_answer_that_is_json_stays_text(prepare):
    answer = json.dumps(chat("hi", "yo"))
    assert trained(prepare([{"instruction": "Q", "output": answer}])[0], tokenizer(*QWEN)) == [answer + END]


def test_a_prompt_that_the_sides_repeat_only_in_part_is_kept(prepare):
    sides = {"chosen": chat("Q", "good"), "rejected": chat("Q", "bad")}
    assert "EARLIER" in tokenizer(*QWEN).decode(
        prepare([{"prompt": chat("EARLIER", "A", "Q"), **sides}])[0]["chosen_input_ids"]
    )
    with pytest.raises(tw.DataError, match="not the one that both sides start with"):
        prepare([{"prompt": "Another", **sides}])


def test_kept_fields_are_never_rounded_or_merged(prepare):
    records = [{"text": "a", "来源": 2**60 + 1, "作者": "12E3"}, {"text": "b", "作者": "1"}]
    (row, _) = prepare(records, keep=["来源", "作者"])
    assert (row["来源"], row["作者"]) == (str(2**60 + 1), "12E3")


def test_a_datasets_class_names_are_recorded(prepare):
    dataset = datasets.Dataset.from_list([{"text": "a", "label": 1}]).cast_column(
        "label", datasets.ClassLabel(names=["z", "a"])
    )
    store = prepare(dataset, ("bert",))
    assert (store.classes, store[0]["labels"]) == (("z", "a"), 1)


def test_roles_that_no_task_takes_together_are_named(prepare):
    with pytest.raises(tw.DataError, match="No task takes just the roles messages, answer"):
        prepare([{"ask": chat("Q"), "reply": "A"}], fields={"messages": "ask", "answer": "reply"})
