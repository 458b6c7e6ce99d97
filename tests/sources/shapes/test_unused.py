"""A field that is not used stops the job if it may bear on training, and only then."""

import json
import re

import datasets
import pytest

import tokenway as tw
from tests.text.chats import chat, trained

QA = {"question": "Which is a fish?", "answer": "Cod"}
CHAT = {"messages": chat("Which is a fish?", "Cod")}
PAIR = {"prompt": "Q", "chosen": chat("Q", "good"), "rejected": chat("Q", "bad")}
PASSAGE = "The cod lives in cold seas and has been caught there for a thousand years"


@pytest.fixture(params=["records", "parquet"])
def prepare(request, tmp_path, smollm):
    def run(records, **options):
        if request.param == "parquet":
            names = dict.fromkeys(name for record in records for name in record)
            datasets.Dataset.from_list([names | record for record in records]).to_parquet(tmp_path / "a.parquet")
            records = tmp_path / "a.parquet"
        return tw.prepare(records, tmp_path / "s", smollm, overwrite=True, **options)

    return run


@pytest.mark.parametrize(
    ("record", "name", "value"),
    [
        ({"instruction": "Answer the patient.", "answer": "A sprain."}, "question", "Why?"),
        (QA, "candidateAnswers", ["Cow", "Cod"]),
        (QA, "alts", ["Cow", "Eel"]),
        (QA, "mc", "A) Cow B) Cod"),
        ({"sentence1": "a", "sentence2": "b", "label": 0}, "sentence3", "c"),
        (CHAT, "enable_thinking", True),
        (QA, "gold_passages", "Cod"),
        (QA, "zusatz", PASSAGE),
        (QA, "背景", "鳕鱼生活在寒冷的海洋里。"),
        (QA, "source", PASSAGE),
        (QA, "reasoning", "It swims"),
        (QA, "Complex_CoT", "It swims"),
        ({"text": "Write a function to add."}, "code", "def add(a, b): return a + b"),
        ({"content": "Loved it.", "label": 1}, "title", "Great"),
        ({"text": "Good food, slow staff.", "label": 0}, "span", "staff"),
        ({"sentence1": "The river bank.", "sentence2": "A bank loan.", "label": 0}, "word", "bank"),
        ({"text": "Hello."}, "role", "assistant"),
        ({"text": "Who won?"}, "coarse_label", 3),
        (QA, "sample_weight", 0.0),
        (CHAT, "do_train", False),
        (CHAT, "images", ["a.png"]),
        (CHAT, "audio_path", "a.wav"),
        (CHAT, "available_tools", '[{"name": "f"}]'),
        (CHAT, "instruction", "Speak as a pirate"),
        (CHAT, "earlier", chat("Hi", "Yo")),
        (PAIR, "label", 1),
        ({"text": "A page."}, "prompt", "Write a page"),
        ({"text": "Dull."}, "note", 2),
        ({"text": "Dull."}, "stimmung", "schlecht"),
        ({"text": "Dull."}, "cats", {"POS": 0.0}),
        ({"text": PASSAGE}, "simplified", "Cod live in cold seas."),
        ({"text": "A man eats", "label": 0}, "other", "a man is eating"),
        ({"text": "Dull."}, "category_id", 3),
        ({"context": PASSAGE, "answer": "Cod"}, "frage", "Was?"),
        (QA, "ok", False),
        (QA, "score", 0),
        (QA, "reward", -1.0),
        (QA, "preamble", "you are a pirate"),
        (CHAT, "is_correct", False),
        (CHAT, "supervise", [False, False]),
    ],
)
def test_what_may_matter_is_refused_until_it_is_named(prepare, record, name, value):
    records = [record, record | {name: value}]
    with pytest.raises(tw.DataError, match=rf"2: these records have no use for '{name}'.* add --ignore '?{name}"):
        prepare(records, on_error="skip")
    store = prepare(records, ignore=name)
    assert str(store[0]) == str(store[1]) and store.manifest.recognised["ignored"] == [name]


def test_numbered_columns_look_like_options(prepare):
    with pytest.raises(tw.DataError, match=r"'alt_a', 'alt_b' \(it looks like options\)"):
        prepare([{"question": "Which is a fish?", "alt_a": "Cow", "alt_b": "Cod", "answer": "B"}])


def test_a_loose_name_that_is_kept_is_not_used(prepare):
    store = prepare([QA | {"passage": PASSAGE}], keep="passage")
    assert list(store.manifest.recognised["fields"].values()) == list(QA)


def test_a_column_of_several_splits_is_not_joined_unasked(prepare):
    records = [{"text": "A page.", "split": split} for split in ("train", "train", "test")]
    with pytest.raises(tw.DataError, match=r"3: 'split' names several splits: 'train' and 'test'.*--keep split"):
        prepare(records)
    assert [str(row["split"]) for row in prepare(records, keep="split")] == ["train", "train", "test"]
    assert len(prepare(records, ignore="split")) == 3


def test_a_kept_or_mapped_field_is_understood(prepare, smollm):
    record = {"instruction": "Answer the patient.", "question": "Why?", "answer": "A sprain."}
    with pytest.raises(tw.DataError, match=re.escape("--field input=question")):
        prepare([record])
    assert "patient.\nWhy?" in smollm.decode(prepare([record], fields={"input": "question"})[0]["input_ids"])
    assert prepare([record], keep="question")[0]["question"] == "Why?"


def test_a_negative_is_not_lost_in_a_chat(prepare):
    with pytest.raises(tw.DataError, match="for chat or for retrieval"):
        prepare([{"query": "Q", "answer": "A", "negative": "B"}])


def test_a_path_into_a_list_loses_nothing_beside_it(prepare, smollm):
    records = [{"instruction": "Q", "instances": [{"input": given, "output": "A"}]} for given in ("", "Cod")]
    fields = {"answer": "instances.0.output"}
    with pytest.raises(tw.DataError, match=r"2: .* --field input=instances\.0\.input"):
        prepare(records, fields=fields)
    row = prepare(records, fields=fields | {"input": "instances.0.input"})[1]
    assert trained(row, smollm) == ["A<|im_end|>"] and "Q\nCod" in smollm.decode(row["input_ids"])


@pytest.mark.parametrize("name", ["text", "article"])
def test_a_summary_is_of_the_text_and_not_of_its_origin(prepare, smollm, name):
    (row,) = prepare([{name: PASSAGE, "summary": "Cod.", "source": "cnn"}])
    assert smollm.decode(row["input_ids"]).startswith(PASSAGE)


def test_a_translation_goes_one_way_throughout(tmp_path, gpt2):
    def sources(records, out, **options):
        return [gpt2.decode(row["input_ids"]) for row in tw.prepare(records, tmp_path / out, gpt2, **options)]

    there, back = {"translation": {"en": "Hi", "de": "Hallo"}}, {"translation": {"de": "Ja", "en": "Yes"}}
    assert sources([there, back], "a") == ["Hi", "Yes"]
    assert sources([back], "a", append=True) == ["Hi", "Yes", "Yes"]
    assert sources([there, back], "b", fields={"target": "translation.en"}) == ["Hallo", "Ja"]


def test_a_mask_beside_ids_is_not_passed_over(prepare):
    records = [{"input_ids": [5, 6, 7], "loss_mask": [0, 1, 1]}]
    with pytest.raises(tw.DataError, match="name it completion_mask"):
        prepare(records)
    assert list(prepare(records, ignore="loss_mask")[0]) == ["input_ids"]
    assert prepare(records, keep="loss_mask")[0]["loss_mask"].tolist() == [0, 1, 1]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("prompt_ids", [5, 6]),
        ("head", [5, 6]),
        ("tail", [7]),
        ("prompt_len", 2),
        ("supervised", [0, 0, 1]),
        ("input_len", 2),
        ("lm_targets", [-100, -100, 7]),
        ("target_ids", [8, 9, 10]),
    ],
)
def test_a_prompt_that_is_marked_beside_ids_is_not_trained_unasked(prepare, name, value):
    record = {"input_ids": [5, 6, 7], "prompt_id": 3, "other": [6], "length": 3, name: value}
    with pytest.raises(tw.DataError, match=f"'{name}' .*completion_mask.* --ignore {name}"):
        prepare([record])
    assert prepare([record], ignore=name).schema.kind == "text"
    assert prepare([record | {"completion_mask": [0, 0, 1]}])[0]["labels"].tolist() == [-100, -100, 7]


@pytest.mark.parametrize(("judgement", "kind"), [({}, "chat"), ({"label": True}, "kto")])
def test_a_tokenized_prompt_is_not_trained(prepare, judgement, kind):
    store = prepare([{"prompt_ids": [5, 6], "completion_ids": [7], **judgement}])
    assert (store.schema.kind, store[0]["input_ids"].tolist()) == (kind, [5, 6, 7])
    assert store[0]["labels"].tolist() == [-100, -100, 7]
    for name in ("labels", "prompt_mask", "loss_mask"):
        with pytest.raises(tw.DataError, match=name):
            prepare([{"prompt_ids": [5, 6], "completion_ids": [7, 8], name: [0, 1], **judgement}])


@pytest.mark.parametrize("stray", [{"text": "a"}, {"prompt": "Q", "completion": "A"}, {"input_ids": [1, 2]}])
def test_one_stray_record_is_the_one_rejected(tmp_path, smollm, stray):
    (tmp_path / "a.jsonl").write_text(json.dumps(stray))
    (tmp_path / "b.jsonl").write_text(f"{json.dumps(CHAT)}\n" * 99)
    for out, inputs in (("records", [stray, *[CHAT] * 99]), ("files", str(tmp_path / "*.jsonl"))):
        store = tw.prepare(inputs, tmp_path / out, smollm, on_error="skip")
        assert (store.schema.kind, len(store), store.manifest.counts["rejected"]) == ("chat", 99, 1)
    with pytest.raises(tw.DataError, match="record 1: "):
        tw.prepare([stray, *[CHAT] * 99], tmp_path / "error", smollm)


def test_one_sound_record_does_not_speak_for_many_unknown_ones(tmp_path, smollm):
    with pytest.raises(tw.DataError, match="record 2: the record has no known shape"):
        tw.prepare([{"text": "a"}, *[{"ask": "Q", "reply": "A"}] * 99], tmp_path, smollm, on_error="skip")


def test_ignore_may_grow_with_the_input_but_a_system_prompt_is_fixed(tmp_path, smollm):
    def prepare(record, **options):
        return tw.prepare([record], tmp_path, smollm, chat=True, **options)

    prepare(CHAT)
    with pytest.raises(tw.DataError, match="ignore was"):
        prepare(CHAT, ignore="weight")
    more = CHAT | {"images": ["a.png"]}
    with pytest.raises(tw.DataError, match="system was None"):
        prepare(more, append=True, ignore="images", system="S")
    assert len(prepare(more, append=True, ignore="images")) == 2


def test_fields_with_one_reason_are_listed_together_and_offered_a_role(prepare):
    record = QA | {"Best Incorrect Answer": "Cow", "Other Answers": "Ling; Hake"}
    with pytest.raises(tw.DataError, match=r"Incorrect Answer', 'Other Answers' \(it looks [^(]*trained.*--field ROLE"):
        prepare([record])
