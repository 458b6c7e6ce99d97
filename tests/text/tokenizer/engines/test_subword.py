"""The WordPiece and Unigram kernels give the ids of `tokenizers`."""

import random
import subprocess
import sys
import unicodedata

import numpy as np
import pytest

import tokenway as tw
from tests.text.stand_ins import SUBWORD, tokenizer
from tests.text.tokenizer.engines.test_bpe import CHARACTERS
from tokenway.text.tokenizer.engines import subword
from tokenway.text.tokenizer.engines.exact import ExactEngine

ASSIGNED = [c for c in CHARACTERS if unicodedata.category(c) not in ("Cn", "Co") or ord(c) % 64 == 0]


def share_by_kernel(name, texts, monkeypatch, rendered=False):
    """Checks the ids, and gives the share of the texts that were not handed to `tokenizers`."""
    tok, handed = tokenizer(name), []
    expected, redo = tok.exact.encode(texts, rendered=rendered), tok.exact.redo
    with monkeypatch.context() as patch:
        patch.setattr(tok.exact, "redo", lambda *given, **options: handed.extend(given[2]) or redo(*given, **options))
        actual = tok.engine.encode_now(texts, rendered=rendered)
    if not (np.array_equal(actual.offsets, expected.offsets) and np.array_equal(actual.values, expected.values)):
        wrong = [text for text, a, b in zip(texts, actual.tolist(), expected.tolist(), strict=True) if a != b]
        pytest.fail(f"{len(wrong)} texts differ, such as {wrong[0][:200]!a}")
    return 1 - len(handed) / max(len(texts), 1)


@pytest.mark.parametrize("name", ["bert", "cased", "t5", "stripping"])
def test_every_character(name, monkeypatch):
    """The letters around it are replaced by SentencePiece's table, which could take a joining character along."""
    texts = [text for c in ASSIGNED for text in (f"{c}a{c} ª{c}{c}ª", f"Ａ{c}Ａ{c}")]
    assert share_by_kernel(name, texts, monkeypatch) > 0.9


@pytest.mark.parametrize("name", SUBWORD)
def test_random_texts(name, monkeypatch):
    rng = random.Random(0)
    marks = [c for c in ASSIGNED if unicodedata.category(c)[0] == "M"]
    plain = [
        *"    \n\t\r\x00\xa0'.,-#aZé0000東ﬁİΣ😀한\u1100\u1161",
        "the",
        "ing",
        "##",
        "unaffable",
        "a" * 49,
        "\ufdfa",
    ]
    odd = [
        *"▁\x85\u2028\u200b\u200d\ufe0f\u0301\ufffd",
        "<unk>",
        "＜unk＞",
        "</s>",
        "＜/s＞",
        "[SEP]",
        "[UNK]",
        "<extra_id_1>",
    ]
    for parts, least in ((plain, 0.8), (plain + odd, 0.2), ([*"eªक東 ", *rng.sample(marks, 40)], 0.02)):
        texts = ["".join(rng.choices(parts, k=rng.randrange(12))) for _ in range(4000)]
        assert min(share_by_kernel(name, texts, monkeypatch, rendered) for rendered in (False, True)) > least
        tok, expected = tokenizer(name), tokenizer(name).exact.encode(texts, rendered=False).tolist()
        tok.encode_batch(["started " * 25_000])
        for one in (tok, tok.without_fast_engine()):
            assert [one.encode(text, False).tolist() for text in texts] == expected
    for texts in ([], [""], ["\ufdfa" * 999], ["a " * 99_999], ["0" * 9999]):
        share_by_kernel(name, texts, monkeypatch)


@pytest.mark.parametrize("name", ["bert", "flan"])
def test_more_words_than_are_remembered(name, monkeypatch):
    letters = np.random.default_rng(0).choice(list("etaoinshr" * 2 + " "), 1_800_000)
    assert share_by_kernel(name, ["".join(row) for row in letters.reshape(-1, 100)], monkeypatch) == 1


@pytest.mark.parametrize("name", SUBWORD)
def test_real_text(name, shared, monkeypatch):
    files = ("enwiki_01.txt", "zhwiki_00.txt", "tinyshakespeare.txt")
    texts = [part for file in files for part in (shared / "data/text" / file).read_text()[:200_000].split("\n\n")]
    assert share_by_kernel(name, texts, monkeypatch) > 0.9


def test_a_special_token_that_only_the_normalizer_spells_stays_text():
    tok = tokenizer("t5")
    assert [tok.encode(text, False, rendered=True).tolist().count(1) for text in ("＜/s＞", "</\x01s></s>")] == [0, 1]


@pytest.mark.parametrize("name", SUBWORD)
def test_no_common_character_leaves_the_kernel(name, monkeypatch):
    common = [*map(chr, range(32, 127)), *"\t\n\xa0\xad\u200béß–’“…€™", "❤\ufe0f"]
    assert share_by_kernel(name, [f"a{character}b c" for character in common], monkeypatch) == 1


def test_half_a_surrogate_pair_is_an_error_in_its_row():
    with pytest.raises(tw.DataError, match=r"item 1: .*surrogate"):
        tokenizer("bert").engine.encode_now(["a", "b\ud800"], rendered=False)


@pytest.mark.parametrize("name", ["bert", "t5"])
def test_words_that_could_pack_alike_keep_their_own_ids(name, monkeypatch):
    """Around nine characters, seven bits for each, and five ids. Each word comes again once it is remembered."""
    stems = ["qzxjkvwqzxjk"[-size:] for size in range(1, 12)]
    words = [f"{first}{stem}" for stem in stems for first in ("", "a", "b", "c", "\x01", "\xe6", "f", "\u0131", "1")]
    share_by_kernel(name, [f"{word} {word} " for word in words] * 2, monkeypatch)
    assert share_by_kernel(name, [f"{stem} a{stem} c{stem} " * 2 for stem in stems], monkeypatch) == 1


@pytest.mark.parametrize(("cores", "per_piece"), [(64, 6), (2, 20)], ids=["a shard", "a core's share"])
def test_prepare_starts_the_kernel_by_the_size_of_its_text_before_reading_it(tmp_path, monkeypatch, cores, per_piece):
    (tmp_path / "texts.jsonl").write_text(f'{{"text": "hello"{" " * 600}}}\n' * 2500)
    sizes, encode = [], ExactEngine.encode
    monkeypatch.setattr(subword, "_START_OF_NUMBA", 0)
    monkeypatch.setattr(subword, "_START_PER_PIECE", per_piece)
    monkeypatch.setattr("tokenway.jobs.prepare.job.available_cores", lambda: cores)
    monkeypatch.setattr(
        ExactEngine, "encode", lambda *given, **how: sizes.append(len(given[1])) or encode(*given, **how)
    )
    tw.prepare(tmp_path / "texts.jsonl", tmp_path / "out", "google-bert/bert-base-uncased", workers=1, quiet=True)
    assert max(sizes) < 100


def test_only_much_text_is_worth_importing_numba():
    code = """if True:
        import sys, tokenway as tw
        tok = tw.Tokenizer.load("google-bert/bert-base-uncased")
        for count in (10, 300_000):
            print(len(tok.encode("hello " * count)), "numba" in sys.modules)
    """
    assert subprocess.check_output([sys.executable, "-c", code], text=True).split() == ["12", "False", "300002", "True"]
