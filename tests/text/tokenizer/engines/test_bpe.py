"""The ids are those of `tokenizers`, whichever engine makes them."""

import random
import unicodedata

import numpy as np
import pytest

from tests.text.stand_ins import ALL, FAST, original, tokenizer
from tokenway.core.ragged import Ragged
from tokenway.text.tokenizer.engines.bpe import BpeEngine, _IdSet

CHARACTERS = [chr(point) for point in range(0x110000) if not 0xD800 <= point < 0xE000]


def assert_same_ids(tok, texts, **options):
    expected = [e.ids for e in original(tok).encode_batch_fast(texts, add_special_tokens=not options)]
    actual, flat = tok.encode_batch(texts, not options, **options), Ragged.from_rows(expected, np.int32)
    if not (np.array_equal(actual.offsets, flat.offsets) and np.array_equal(actual.values, flat.values)):
        wrong = [text for text, ids, right in zip(texts, actual.tolist(), expected, strict=True) if ids != right]
        pytest.fail(f"{len(wrong)} texts differ, such as {wrong[0][:200]!a}")


@pytest.mark.parametrize("name", FAST)
def test_every_code_point(name):
    """Characters are grouped by the route that they take alone, so that no neighbour sends one to the other engine."""
    tok = tokenizer(name)
    assert isinstance(tok.engine, BpeEngine)
    doubtful = set(tok.engine._screen.doubtful(CHARACTERS))
    trusted = [f"a{c}'s {c}{c}1{c}\n" for point, c in enumerate(CHARACTERS) if point not in doubtful]
    assert len(trusted) > 200_000
    assert_same_ids(tok, trusted[:1000] + ["".join(trusted[i : i + 50]) for i in range(1000, len(trusted), 50)])
    routed = [f"a{CHARACTERS[point]}'s" for point in sorted(doubtful)]
    assert_same_ids(tok, ["".join(routed[i : i + 50]) for i in range(0, len(routed), 50)])


@pytest.mark.parametrize("name", FAST)
def test_runs_of_combining_marks(name):
    rng, marks = random.Random(0), [c for c in CHARACTERS if unicodedata.category(c)[0] == "M"]
    old = [mark for mark in marks if unicodedata.ucd_3_2_0.combining(mark)]
    pools = [marks, old, old[:40], "\u1161\u11a8\u0301\u3099\u0cd5"]
    texts = [
        rng.choice("eaOω\u1100か\u0cc6 ") + "".join(rng.choices(pool, k=rng.randint(1, 5))) for pool in pools * 5000
    ]
    assert_same_ids(tokenizer(name), [*texts, "e\u094e\u1dcc\u1ac3", "a\u088f's"])


@pytest.mark.parametrize("name", ALL)
def test_random_texts_plain_and_rendered(name):
    tok, rng = tokenizer(name), random.Random(1)
    parts = [*"  \n\n\t\r\x1e\x00\x85\xa0\u2028'.,!-_aZé1²٣東😀▁", "'t", "'LL", "the", " The", "12345", "\r\n", "   "]
    texts = ["".join(rng.choices(parts, k=rng.randrange(12))) for _ in range(5000)]
    for batch in (texts, [text for text in texts if "\x1e" not in text], texts[:1], ["".join(texts)], []):
        assert_same_ids(tok, batch)
    assert [tok.encode(text).tolist() for text in texts] == tok.encode_batch(texts).tolist()
    parts += [token["content"] for token in tok.definition.pipeline["added_tokens"]][:8]
    assert_same_ids(tok, ["".join(rng.choices(parts, k=rng.randrange(8))) for _ in range(3000)], rendered=True)


@pytest.mark.parametrize("name", FAST)
def test_real_text(name, shared):
    files = ("enwiki_01.txt", "zhwiki_00.txt", "tinyshakespeare.txt")
    assert_same_ids(
        tokenizer(name), [line for f in files for line in (shared / "data/text" / f).read_text()[:80_000].split("\n\n")]
    )


@pytest.mark.parametrize("ids", [[0, 1, 999], [998, 999]])
@pytest.mark.parametrize("planted", [0, 1, 2, 997, 998, 999])
def test_a_telltale_id_is_found_among_many(ids, planted):
    values = np.full(20_000, 500, np.int32)
    values[77] = planted
    assert _IdSet(ids).positions_in(values).tolist() == [77] * (planted in ids)
