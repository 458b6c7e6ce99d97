import collections
import dataclasses
import functools
import json

import numpy as np
import pytest

import tokenway as tw
from tests.conftest import GPT2, load_tokenizer
from tests.made_up import counting, made_up, order, schema_for, steps
from tests.stores import write_store
from tokenway.rows.fields import KEPT_TEXT


def marked(number, size):
    return [{"input_ids": [number, row]} for row in range(size)]


@pytest.mark.parametrize("shuffle", [False, True])
def test_a_mix_holds_its_weights_in_every_stretch_and_goes_through_each_source_in_turn(shuffle):
    rng = np.random.default_rng(2)
    for _ in range(12):
        sizes = rng.integers(1, 300, rng.integers(1, 9))
        weights = rng.random(len(sizes)) + 0.05
        mixed = tw.mix([marked(*source) for source in enumerate(sizes.tolist())], weights, size=400)
        loader = tw.Loader(mixed, 400, shuffle=shuffle)
        batches = [batch for _ in range(3) for batch in loader]
        drawn = np.concatenate([batch["input_ids"] for batch in batches])
        assert sorted(batches[1].rows) == list(range(400))
        assert (mixed.sources_of(batches[1].rows) == batches[1]["input_ids"][:, 0]).all()
        for number, size in enumerate(sizes):
            assert abs(mixed.counts[number] - 400 * weights[number] / weights.sum()) < 1
            taken = np.cumsum(drawn[:, 0] == number)
            assert np.abs(taken - np.arange(1, 1201) * mixed.counts[number] / 400).max() < 2
            rows = drawn[drawn[:, 0] == number, 1].tolist()
            assert all(len(set(turn := rows[at : at + size])) == len(turn) for at in range(0, len(rows), size))


def test_a_one_row_source_repeats_and_a_mix_is_pinned():
    mixed = tw.mix([marked(0, 1), marked(1, 5)], [0.5, 0.5])
    assert collections.Counter(map(tuple, (row["input_ids"] for row in mixed)))[0, 0] == 3
    assert [row["input_ids"].tolist() for row in mixed] == [[0, 0], [1, 4], [0, 0], [1, 3], [0, 0], [1, 1]]
    assert order(steps(mixed, seed=1)) == [0, 3, 2, 5, 4, 1]


def test_a_huge_mix_has_no_table():
    mixed = tw.mix([marked(0, 3), marked(1, 1000)], [0.001, 0.999], size=3 * 10**9)
    batch = next(iter(tw.Loader(mixed, 2000, consumed_samples=2_999_000_000)))
    assert (batch["input_ids"][:, 0] == 0).sum() == 2


def test_extras_come_through_cutting_packing_and_mixing(tmp_path):
    schema = schema_for("chat", "reward")
    schema = dataclasses.replace(schema, fields=schema.fields | {"id": KEPT_TEXT})
    rows = [
        row | {"reward": n, "id": np.frombuffer(f"é{n}".encode(), np.uint8)} for n, row in enumerate(made_up("chat", 9))
    ]
    packs = tw.pack(write_store(tmp_path, rows, schema), 10, overflow="truncate")
    (batch,) = tw.Loader(packs, 99)
    members = [member for index in batch.rows for member in packs.members(index)]
    assert batch["reward"].tolist() == members and batch["id"] == [f"é{member}" for member in members]
    mixed = tw.mix([packs, tw.pack(made_up("text", 9), 12)])
    for batch in tw.Loader(mixed, 1):
        assert np.isnan(batch["reward"]).all() == (batch["id"][0] == "") == mixed.sources_of(batch.rows)[0]


def test_a_mix_needs_one_vocabulary_but_not_one_end_token(tmp_path):
    tok = load_tokenizer(GPT2)
    pipeline = json.loads(tok.files["tokenizer.json"])
    vocabulary = pipeline["model"]["vocab"]
    vocabulary["hello"], vocabulary["the"] = vocabulary["the"], vocabulary["hello"]
    others = [
        tw.Tokenizer.load(tok, eos_token="!"),
        tw.Tokenizer(tok.files | {"tokenizer.json": json.dumps(pipeline).encode()}, ""),
    ]
    a, b, c = (tw.prepare([{"text": "hello"}], tmp_path / str(n), one) for n, one in enumerate([tok, *others]))
    assert len(tw.mix([a, b])) == 2
    with pytest.raises(tw.DataError, match="source 1: its ids stand for other tokens"):
        tw.mix([a, tw.pack(c, 8)])


def test_a_mix_whose_rows_are_split_still_gives_every_token():
    mixed = tw.mix([counting([40] * 5), counting([10] * 5, 201)])
    batches = tw.Loader(mixed, 2, length=10, overflow="split")
    assert sorted(np.concatenate([batch["input_ids"].ravel() for batch in batches])) == list(range(1, 251))


def test_added_tokens_that_have_each_others_ids_are_refused(tmp_path):
    tok, stores = load_tokenizer(GPT2), []
    for names in (("<a>", "<b>"), ("<b>", "<a>")):
        pipeline = json.loads(tok.files["tokenizer.json"])
        like = pipeline["added_tokens"][0]
        pipeline["added_tokens"] += [like | {"id": 50257 + n, "content": name} for n, name in enumerate(names)]
        added = tw.Tokenizer(tok.files | {"tokenizer.json": json.dumps(pipeline).encode()}, "")
        stores.append(tw.prepare([{"text": "hello"}], tmp_path / str(len(stores)), added))
    with pytest.raises(tw.DataError, match="source 1: its ids stand for other tokens"):
        tw.mix(stores, any_template=True)


def test_chats_of_different_templates_are_mixed_only_if_the_caller_allows_it(tmp_path):
    chat = {"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]}
    template = "{%% for m in messages %%}%s{{ m.role }}\n{{ m.content }}<|endoftext|>{%% endfor %%}"
    template += "{%% if add_generation_prompt %%}%sassistant\n{%% endif %%}"
    tok = load_tokenizer(GPT2)
    first, same, other = (
        tw.prepare([chat], tmp_path / str(number), tw.Tokenizer.load(tok, chat_template=template % (mark, mark)))
        for number, mark in enumerate("##@")
    )
    text = tw.prepare([{"text": "hello"}], tmp_path / "text", tok)
    assert len(tw.mix([text, first, same])) == 3
    with pytest.raises(tw.DataError, match=r"source 2: .* another template than those of source 1.*any_template"):
        tw.mix([text, first, tw.pack(other, 64)])
    assert len(tw.mix([tw.mix([first, other], any_template=True), text])) == 3


def test_weights_can_count_tokens():
    sources = [counting([40, 60] * 5), counting([2, 8] * 20), counting([9])]
    mixed = tw.mix(sources, [1, 3, 0], by="tokens", size=310)
    assert mixed.counts == [10, 300, 0]
    assert mixed.table() == [(10, 500, 10, 500, 1.0), (40, 200, 300, 1500, 7.5), (1, 9, 0, 0, 0.0)]
    assert [use.epochs for use in mixed.table(310 * 3 + 155)] == [3.5, 26.25, 0.0]
    assert tw.mix(sources, by="tokens").counts == [10, 40, 1]
    cut = tw.Loader(mixed, length=20, overflow="cut").rows
    assert [use.drawn_tokens for use in cut.table()] == [480, 1430, 0]


@pytest.mark.parametrize("options", [{}, {"shuffle": False}, {"shuffle_block": 16}])
def test_phases_change_the_weights_and_each_source_goes_on_through_them(options):
    phases = [(100, [1, 0, 1]), (61, [0, 1, 0]), (200, [1, 2, 7])]
    mixed = tw.mix([marked(*source) for source in enumerate([30, 500, 45])], phases=phases)
    assert mixed.phase_counts == [[50, 0, 50], [0, 61, 0], [20, 40, 140]] and len(mixed) == 361
    loader = tw.Loader(mixed, 1, **options)
    drawn = np.concatenate([batch["input_ids"] for _ in range(2) for batch in loader])
    for epoch in drawn[:, 0].reshape(2, -1):
        assert [np.bincount(part, minlength=3).tolist() for part in np.split(epoch, [100, 161])] == mixed.phase_counts
    for number, size in enumerate([30, 500, 45]):
        rows = drawn[drawn[:, 0] == number, 1].tolist()
        assert all(len(set(turn := rows[at : at + size])) == len(turn) for at in range(0, len(rows), size))
    for rows in (0, 1, 130, 250, 361, 700):
        drawn_rows = [use.drawn_rows for use in loader.rows.table(rows)]
        assert drawn_rows == np.bincount(drawn[:rows, 0], minlength=3).tolist()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"by": "token"}, "tokens"),
        ({"phases": []}, "pairs"),
        ({"phases": [1, 2]}, "pairs"),
        ({"phases": [(5, [1, 1]), (5, [1])]}, "phase 1: there are 2 sources"),
        ({"phases": [(5, [1, 1]), (0.5, [1, 1])]}, "phase 1: size"),
        ({"phases": [(5, [1, 1]), (2, [1, 99])]}, "phase 1, source 0: it would get none"),
        ({"phases": [(2 * 10**9, [1, 1])] * 2}, "sum of the phases"),
        ({"phases": [(5, [1, 1])], "size": 5}, "their own weights"),
    ],
)
def test_bad_phases_are_refused(options, message):
    with pytest.raises(tw.DataError, match=message):
        tw.mix([marked(0, 3), marked(1, 3)], **options)


@pytest.mark.parametrize("view", [tw.pack, tw.windows, lambda rows: tw.mix([rows])])
def test_a_view_that_would_lose_the_phases_is_refused(view):
    with pytest.raises(tw.DataError, match=r"phases.* would be lost"):
        view(tw.mix([marked(0, 3), marked(1, 3)], phases=[(5, [1, 0]), (5, [0, 1])]))


@pytest.mark.parametrize("view", [tw.pack, functools.partial(tw.windows, keep_tail=True)])
def test_packs_and_windows_of_a_mix_count_the_rows_that_they_never_reach(view):
    large = [{"input_ids": [row] * row} for row in range(1, 21)]
    mixed = tw.mix([large, [{"input_ids": [0]}] * 3], [1, 1], size=12)
    joined = view(mixed, 32)
    loader = tw.Loader(joined, 1)
    reached = {token for _ in range(3) for batch in loader for token in batch["input_ids"].ravel().tolist()}
    unreached = set(range(1, 21)) - reached
    assert loader.losses == (14, 0, sum(unreached)) and len(unreached) == 14
    assert mixed.losses == view(tw.mix([large, large]), 32).losses == (0, 0, 0)
