import json
import pickle
import random
import re

import pytest
import transformers

import tokenway as tw
from tests.conftest import GPT2
from tests.text.stand_ins import ALL, original, tokenizer
from tokenway.text.tokenizer.definition import added_token
from tokenway.text.tokenizer.engines.exact import ExactEngine


@pytest.mark.parametrize("name", ALL)
def test_a_special_tokens_spelling_stays_text(name):
    tok = tokenizer(name)
    for spelling, number in tok.exact.special_ids.items():
        text = f"say {spelling} now"
        assert number in tok.encode(text, False, rendered=True)
        if spelling not in ("<unk>", "[UNK]"):  # T5 has no '<', so that is what it becomes.
            assert number not in tok.encode(text, False)
        if name not in ("bert", "t5"):
            assert tok.decode(tok.encode(text, False)) == text


def test_every_kind_of_source(tmp_path, gpt2):
    backend = original(gpt2)
    backend.enable_truncation(2)
    backend.enable_padding(length=50)
    backend.save(str(tmp_path / "tokenizer.json"))
    sources = [tmp_path, tmp_path / "tokenizer.json", transformers.AutoTokenizer.from_pretrained(GPT2)]
    for tok in [*map(tw.Tokenizer.load, sources), pickle.loads(pickle.dumps(gpt2))]:
        assert tok.encode("Hello there, world").tolist() == [15496, 612, 11, 995]
        assert tok.eos_id == 50256


def test_a_repository_with_only_a_vocabulary():
    tok = tw.Tokenizer.load("distilbert/distilbert-base-uncased-finetuned-sst-2-english")
    assert tok.encode("Hello").tolist() == [101, 7592, 102]


def test_added_tokens_get_the_librarys_ids_whatever_the_file_lists():
    rng, known_unbuilt = random.Random(0), 0
    for _ in range(500):
        vocabulary = dict(zip("abc", rng.sample(range(rng.choice([3, 5])), 3), strict=True))
        numbers = sorted(rng.sample(range(1, 6), rng.randint(1, 3)))
        added = [added_token(number, rng.choice("abcxyz")) for number in numbers]
        exact = ExactEngine({"added_tokens": added, "model": {"type": "BPE", "vocab": vocabulary, "merges": []}})
        ids = [exact.id_of(token["content"]) for token in added]
        known_unbuilt += "backend" not in vars(exact)
        assert ids == [exact.backend.token_to_id(token["content"]) for token in added]
    assert known_unbuilt > 20


def test_a_tokenizer_that_the_library_refuses_is_named_and_no_record_is_blamed(tmp_path, gpt2):
    pipeline = gpt2.definition.pipeline | {"normalizer": {"type": "OfALaterRelease"}}
    (tmp_path / "tokenizer.json").write_text(json.dumps(pipeline))
    chats = [{"question": "Hi", "answer": "Hello"}]
    for call in (
        lambda: tw.Tokenizer.load(tmp_path),
        lambda: tw.prepare(chats, tmp_path / "out", tmp_path, chat_template="chatml", on_error="skip"),
    ):
        with pytest.raises(tw.DataError, match=f"^tokenizer {re.escape(str(tmp_path))}: tokenizers can't load it"):
            call()


def test_bad_input_is_named(tmp_path, gpt2):
    (tmp_path / "tokenizer.json").write_text("{")
    for call, message in [
        (lambda: tw.Tokenizer.load(tmp_path), "tokenizer.json:1: this is not valid JSON"),
        (lambda: tw.Tokenizer.load(tmp_path / "absent"), "no such file or folder"),
        (lambda: gpt2.encode_batch(["a", None]), "item 1: None is not text"),
        (lambda: gpt2.encode("a\ud800"), "half of a surrogate pair"),
        (lambda: gpt2.decode([5, -100]), "id -100 is outside"),
        (lambda: tw.encode_chat([{"role": "user", "content": "Hi"}], gpt2), "has no chat template"),
    ]:
        with pytest.raises(tw.DataError, match=re.escape(message)):
            call()
