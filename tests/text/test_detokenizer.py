import random

import pytest

import tokenway as tw
from tests.text.stand_ins import ALL, original, tokenizer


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
    rng, peer = random.Random(0), original(gpt2)
    for _ in range(300):
        ids = [rng.randrange(rng.choice([256, gpt2.vocab_size])) for _ in range(12)]
        assert "".join(stream(gpt2, [*ids, 60_000])) == gpt2.decode(ids) == peer.decode(ids, False)


def test_a_stop_string_is_never_partly_given(gpt2):
    rng = random.Random(0)
    for _ in range(500):
        text = "".join(rng.choices("ab 東", k=14))
        stops = ["".join(rng.choices("ab 東", k=rng.randint(2, 4))) for _ in range(2)]
        ends = [(text.index(stop) + len(stop), text.index(stop)) for stop in stops if stop in text]
        assert "".join(stream(gpt2, gpt2.encode(text), stop=stops)) == (text[: min(ends)[1]] if ends else text)
    assert stream(gpt2, gpt2.encode("one two three"), stop=" two four") == ["one", "", " two three", ""]


def test_the_first_of_many_stop_strings_wins(gpt2):
    stops = [f"<{number}>" for number in range(10_000)]
    detokenizer = tw.Detokenizer(gpt2, stop=stops)
    assert "".join(map(detokenizer.add, gpt2.encode("<10000> <<9999> <5>"))) == "<10000> <"
    assert detokenizer.stopped_by == "<9999>"


@pytest.mark.parametrize(("least", "text"), [(0, "a"), (1, "a"), (2, "a, b"), (3, "a, b"), (6, "a, b, c, d")])
def test_a_stop_string_within_the_least_tokens_is_text(gpt2, least, text):
    assert "".join(stream(gpt2, gpt2.encode("a, b, c, d"), stop=",", min_new_tokens=least)) == text
