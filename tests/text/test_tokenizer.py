import pickle
import random
import re

import pytest
import transformers

import tokenway as tw
from tests.conftest import GPT2
from tests.text.stand_ins import ALL, original, tokenizer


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


def stream(tok, ids, **options):
    detokenizer = tw.Detokenizer(tok, **options)
    return [*map(detokenizer.add, ids), detokenizer.finish()]


@pytest.mark.parametrize("name", ALL)
def test_streamed_text_equals_decode_and_holds_no_half_character(name):
    tok = tokenizer(name)
    ids = (
        tok.encode("Hello , it's 東京の鬱 😀👍🏽 naïve\n\n  tokenization.").tolist()
        + list(tok.exact.special_ids.values())[:2]
    )
    assert "".join(stream(tok, ids)) == tok.decode(ids) == original(tok).decode(ids, False)
    assert "\ufffd" not in "".join(stream(tok, ids))
    assert "".join(stream(tok, ids, skip_special_tokens=True)) == tok.decode(ids, skip_special_tokens=True)
    assert tok.decode(ids[:2]) + "".join(stream(tok, ids[2:], prompt_ids=ids[:2])) == tok.decode(ids)


def test_any_ids_stream_as_they_decode(gpt2):
    rng = random.Random(0)
    for _ in range(300):
        ids = [rng.randrange(rng.choice([256, gpt2.vocab_size])) for _ in range(12)]
        assert "".join(stream(gpt2, [*ids, 60_000])) == gpt2.decode(ids) == original(gpt2).decode(ids, False)


def test_a_stop_string_is_never_partly_given(gpt2):
    rng = random.Random(0)
    for _ in range(500):
        text = "".join(rng.choices("ab 東", k=14))
        stops = ["".join(rng.choices("ab 東", k=rng.randint(2, 4))) for _ in range(2)]
        ends = [(text.index(stop) + len(stop), text.index(stop)) for stop in stops if stop in text]
        assert "".join(stream(gpt2, gpt2.encode(text), stop=stops)) == (text[: min(ends)[1]] if ends else text)
    assert stream(gpt2, gpt2.encode("one two three"), stop=" two four") == ["one", "", " two three", ""]
