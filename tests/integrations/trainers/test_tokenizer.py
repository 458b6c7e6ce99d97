"""The trainer's tokenizer against the one that made its rows."""

import warnings

import pytest
import transformers as hf

import tokenway as tw
from tests.conftest import SMOLLM
from tests.integrations.trainers.tiny import model, trainer

CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
GPT2 = "openai-community/gpt2"


def prepared(folder, name, template=None):
    return tw.prepare([{"messages": CHAT}], folder / f"store-{template}", name, chat_template=template, quiet=True)


def trainer_for(rows, tokenizer, folder):
    return trainer(hf.Trainer, folder / "run", rows, net=model(), more={"processing_class": tokenizer})


def test_another_tokenizers_ids_are_refused(tmp_path):
    store = prepared(tmp_path, SMOLLM)
    made = trainer_for(tw.pack(store, 64), hf.AutoTokenizer.from_pretrained(GPT2), tmp_path)
    for start in (made.train, lambda: made.evaluate(store)):
        with pytest.raises(tw.DataError, match=r"store-None: the trainer's tokenizer is not .* id 0 should be"):
            start()


def test_a_tokenizer_with_more_tokens_and_the_same_template_is_left_alone(tmp_path):
    tokenizer = hf.AutoTokenizer.from_pretrained(SMOLLM)
    tokenizer.add_special_tokens({"pad_token": "<pad>"})
    own = tokenizer.chat_template
    plain = prepared(tmp_path, SMOLLM, "plain")
    for rows in (prepared(tmp_path, SMOLLM), tw.mix([plain, prepared(tmp_path, SMOLLM)], any_template=True)):
        with warnings.catch_warnings(action="error"):
            trainer_for(rows, tokenizer, tmp_path).get_train_dataloader()
        assert tokenizer.chat_template == own


@pytest.mark.parametrize(("name", "template", "is_replaced"), [(SMOLLM, "chatml", True), (GPT2, "alpaca", False)])
def test_the_saved_model_is_prompted_as_it_was_trained(name, template, is_replaced, tmp_path, recwarn):
    store = prepared(tmp_path, name, template)
    made = trainer_for(store, hf.AutoTokenizer.from_pretrained(name), tmp_path)
    made.get_train_dataloader()
    made.save_model(tmp_path / "saved")
    assert any("not its own" in str(warning.message) for warning in recwarn) == is_replaced

    saved, row = hf.AutoTokenizer.from_pretrained(tmp_path / "saved"), store[0]
    prompt = saved.apply_chat_template(CHAT[:1], add_generation_prompt=True)["input_ids"]
    assert prompt == row["input_ids"][: (row["labels"] != -100).argmax()].tolist()


def test_a_path_is_not_taken_for_a_dataset(tmp_path):
    with pytest.raises(tw.DataError, match=r"Store\.open"):
        trainer_for("build/chats", None, tmp_path)
