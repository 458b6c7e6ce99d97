import contextlib
import json
import pickle
import shutil
import types

import numpy as np
import pytest
import tokenizers

import tokenway as tw
from tests.made_up import plain
from tokenway.jobs.recipes import build, folder
from tokenway.store.native.claim import Claim
from tokenway.store.native.staging import staging

RECIPE = """\
tokenizer: words
out: stores
held_out:
  quiz: {inputs: quiz.jsonl}
sources:
  web:
    inputs: data/*.jsonl
    prepare: {where: rules.py:keep}
    views: [dedup, decontaminate: {n: 3}]
    weight: 3
  books:
    inputs: books.jsonl
    weight: 1
size: 8
"""


def write(path, *texts):
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))


def edit(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


@pytest.fixture
def recipe(tmp_path):
    """With a tokenizer of a few letters, which loads at once."""
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate("?.abcdefgh")}, "?"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    words.add_special_tokens(["."])
    (tmp_path / "words").mkdir()
    words.save(str(tmp_path / "words/tokenizer.json"))
    (tmp_path / "words/tokenizer_config.json").write_text('{"eos_token": "."}')
    write(tmp_path / "data/1.jsonl", "a b", "a b", "c d e f", "b b", "h", "g a")
    write(tmp_path / "books.jsonl", "e e", "f f f f")
    write(tmp_path / "quiz.jsonl", "d e f g", "a")
    (tmp_path / "rules.py").write_text("def keep(record):\n    return len(record['text']) > 1\n")
    (tmp_path / "recipe.yaml").write_text(RECIPE)
    return tmp_path / "recipe.yaml"


def test_a_recipe_gives_what_the_same_calls_give(recipe, tmp_path, command):
    assert command("build", recipe, "--rows", 16).startswith(
        "web: where left out 1 record.\n"
        "web: dedup left out 1 row, 3 tokens.\n"
        "web: decontaminate left out 1 row, 5 tokens. Too short to match except as a whole row: 1 held-out row.\n\n"
        "Source  Rows  Tokens  Rows drawn  Tokens drawn  Of tokens  Epochs\n"
        "web        3       9          12            36      69.2%   4.000\n"
        "books      2       8           4            16      30.8%   2.000\n"
        "Total      5      17          16            52\n"
    )
    web, books, quiz = (tw.Store.open(tmp_path / "stores" / name) for name in ("web", "books", "quiz"))
    by_hand = tw.mix([tw.decontaminate(tw.dedup(web), quiz, 3), books], [3, 1], size=8)
    mixed = pickle.loads(pickle.dumps(tw.build(recipe)))
    assert (mixed.fingerprint, mixed.losses) == (by_hand.fingerprint, by_hand.losses)
    assert [*map(plain, mixed)] == [*map(plain, by_hand)]


def test_stores_concats_masks_splits_and_phases(recipe, tmp_path, command):
    old = tw.prepare(tmp_path / "data/1.jsonl", tmp_path / "old", tmp_path / "words")
    np.save(tmp_path / "mask.npy", mask := np.arange(8) != 2)
    recipe.write_text("""
        tokenizer: words
        sources:
          all:
            concat: {old: {store: old}, books: {inputs: books.jsonl}}
            views: [subset: {mask: mask.npy}, split: {shares: 2, part: 0}, windows: {length: 4}]
          few:
            store: old
            views: [subset: {stop: 3, seed: 1}, pack: {length: 8}]
        by: tokens
        seed: 5
        phases:
          - {size: 6, weights: {few: 1, all: 2}}
          - {size: 2, weights: {few: 1}}
    """)
    assert "Rows drawn  Phase 0  Phase 1\n" in command("build", recipe)
    joined = tw.subset(tw.concat([old, tw.Store.open(tmp_path / "recipe-stores/books")]), mask)
    sources = [tw.windows(tw.split(joined, 2)[0], 4), tw.pack(tw.subset(old, slice(3), seed=1), 8)]
    by_hand = tw.mix(sources, by="tokens", seed=5, phases=[(6, [2, 1]), (2, [0, 1])])
    assert tw.build(recipe).fingerprint == by_hand.fingerprint


def damage(root):
    file = next((root / "stores/web").glob("*.input_ids.bin"))
    file.write_bytes(file.read_bytes()[::-1])


@pytest.mark.parametrize(
    ("change", "remade"),
    [
        (lambda root: edit(root / "recipe.yaml", "weight: 3", "weight: 2"), []),
        (lambda root: edit(root / "rules.py", "def", "# A comment.\ndef"), []),
        (lambda root: edit(root / "rules.py", "> 1", "> 0"), ["web"]),
        (lambda root: edit(root / "recipe.yaml", "keep}", "keep, max_length: 9}"), ["web"]),
        (lambda root: edit(root / "books.jsonl", "e e", "e f"), ["books"]),
        (lambda root: write(root / "data/0.jsonl", "h h"), ["web"]),
        (lambda root: edit(root / "words/tokenizer.json", '"h"', '"i"'), ["quiz", "web", "books"]),
        (lambda root: shutil.rmtree(root / "stores/books"), ["books"]),
        (damage, ["web"]),
    ],
)
def test_only_what_changed_is_prepared_again(change, remade, recipe, tmp_path, capsys):
    tw.build(recipe, quiet=True)
    change(tmp_path)
    mixed = tw.build(recipe)
    written = [line.split(":")[0] for line in capsys.readouterr().err.splitlines() if ": written in" in line]
    assert written == [str(tmp_path / "stores" / name) for name in remade]
    edit(recipe, "out: stores", "out: fresh")
    assert mixed.fingerprint == tw.build(recipe).fingerprint


@pytest.mark.parametrize("maker", ["a user, first", "a user, later", "an append", "another recipe"])
def test_a_store_that_the_recipe_did_not_make_is_never_replaced(maker, recipe, tmp_path):
    out, words = tmp_path / "stores/books", tmp_path / "words"
    if maker == "a user, first":
        tw.prepare(tmp_path / "books.jsonl", out, words)
    elif maker == "another recipe":
        tw.build(shutil.copy(recipe, tmp_path / "other.yaml"))
    tw.build(recipe)  # A store that is just as it should be is used, but not claimed.
    if maker in ("a user, later", "an append"):
        tw.prepare([{"text": "a"}], out, words, append=maker == "an append", overwrite=maker != "an append")
    before = tw.Store.open(out).fingerprint
    edit(tmp_path / "books.jsonl", "e e", "e f")
    for _ in range(2):
        with pytest.raises(tw.DataError, match=r"recipe.yaml:11, .*This recipe did not make it"):
            tw.build(recipe)
    assert tw.Store.open(out).fingerprint == before


@pytest.mark.parametrize("is_published", [False, True])
def test_a_build_that_is_killed_as_it_publishes_still_owns_the_store(is_published, recipe, tmp_path, monkeypatch):
    commit = Claim.commit

    def killed(claim, manifest):
        if is_published or claim.out.name != "books":
            commit(claim, manifest)
        if claim.out.name == "books":
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(Claim, "commit", killed)
        for text in ("e", "e f", "e f g"):
            write(tmp_path / "books.jsonl", text)
            with pytest.raises(KeyboardInterrupt):
                tw.build(recipe)
    for text in ("h", "h h"):
        write(tmp_path / "books.jsonl", text)
        assert len(tw.build(recipe).sources[1][0]["input_ids"]) == len(text.split()) + 1
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(Claim, "commit", killed)
            write(tmp_path / "books.jsonl", "a b c d")
            tw.build(recipe)


def test_ranks_open_what_was_built_without_reading_or_searching(recipe, tmp_path, monkeypatch):
    with pytest.raises(tw.DataError, match="quiz is not built"):
        tw.build(recipe, prepare=False)
    assert not (tmp_path / "stores").exists()
    expected = tw.build(recipe).fingerprint
    shutil.rmtree(tmp_path / "data")
    monkeypatch.setattr(build, "_left_out", None)
    assert tw.build(recipe, prepare=False).fingerprint == expected
    edit(recipe, "keep}", "keep, max_length: 9}")
    with pytest.raises(tw.DataError, match="web is not built, or has changed since"):
        tw.build(recipe, prepare=False)


def test_a_rank_waits_for_another_and_takes_its_store(recipe, tmp_path, monkeypatch, capsys):
    with contextlib.ExitStack() as other_rank:
        other_rank.enter_context(staging(tmp_path / "stores/web", overwrite=True))

        def meanwhile(_):
            other_rank.close()
            tw.build(recipe, quiet=True)

        monkeypatch.setattr(folder, "time", types.SimpleNamespace(sleep=meanwhile))
        assert len(tw.build(recipe)) == 8
    said = capsys.readouterr().err
    assert "web: waiting for another job" in said and "web: already up to date" in said
    write(tmp_path / "data/2.jsonl", "h h")
    assert tw.build(recipe).table()[0].rows == 4


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("books.jsonl", "absent.jsonl", r":11, .*absent.jsonl: there is no such file"),
        (
            "    weight: 1",
            "    weight: 1\n    prepare:\n      overflow: cut",
            ":15: overflow is 'cut', but there is no",
        ),
        ("[dedup, ", "[pack, dedup, ", ":9, web: dedup can't take packs"),
        ("[dedup, ", "[subset: {mask: rules.py}, ", ":9, web: mask can't be read"),
        ("size: 8", "size: 1", ":5, books: it would get none"),
    ],
)
def test_a_later_refusal_has_its_line_too(old, new, message, recipe):
    edit(recipe, old, new)
    with pytest.raises(tw.DataError, match=f"recipe.yaml{message}"):
        tw.build(recipe)


def test_a_recipe_and_its_data_in_a_bucket(recipe, tmp_path, s3):
    edit(recipe, "words", str(tmp_path / "words"))
    edit(recipe, "rules.py", str(tmp_path / "rules.py"))
    url = f"{s3.upload(tmp_path, 'run')}/recipe.yaml"
    assert tw.build(url).fingerprint == tw.build(url, prepare=False).fingerprint == tw.build(recipe).fingerprint
    s3.put("run/books.jsonl", b'{"text": "a a a"}\n')
    assert tw.build(url).table()[1].tokens == 4
