import collections
import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader

import tokenway as tw
from tests.batching.order.runs import SEEDED, SOURCE_TOKENS, VIEWS, documents, flat, run
from tests.made_up import schema_for
from tests.stores import write_store

SIZES = (12, 30, 55, 90)


def sources(*numbers):
    return [documents(number, SIZES[number]) for number in numbers]


def of_source(rows, number):
    return [row for row in rows if row[0] // SOURCE_TOKENS == number]


def check_passes(rows, tokens_in_a_pass):
    """Each pass has every token before the next pass has any."""
    tokens = flat(rows)
    for start in range(0, len(tokens), tokens_in_a_pass):
        assert len(set(one_pass := tokens[start : start + tokens_in_a_pass])) == len(one_pass)


@st.composite
def mixes(draw, views):
    chosen = draw(st.permutations(views))[: draw(st.integers(1, len(views)))]
    weights = st.lists(st.integers(0, 5), min_size=len(chosen), max_size=len(chosen)).filter(any)
    phases = draw(st.lists(st.tuples(st.integers(60, 150), weights), min_size=1, max_size=2))
    return tw.mix(chosen, phases=phases, by=draw(st.sampled_from(["rows", "tokens"])), seed=draw(st.integers(0, 2)))


@SEEDED
@given(st.data(), st.sampled_from([{}, {"shuffle": False}, {"shuffle_block": 24}, {"seed": 5}]))
def test_each_source_goes_on_where_it_was_through_any_number_of_remixes(data, options):
    """A source's rows come in the same order as if its first mix had gone on."""
    views = [VIEWS[data.draw(st.sampled_from([*VIEWS]))](rows) for rows in sources(0, 1, 2, 3)]
    first = data.draw(mixes(views))
    steps, state = run(first, data.draw(st.integers(0, 200)), batch_size=1, **options)
    delivered = flat(steps)
    for _ in range(3):
        steps, state = run(
            data.draw(mixes(views)), data.draw(st.integers(0, 90)), state, remix=True, batch_size=1, **options
        )
        delivered += flat(steps)
    for number, view in enumerate(views):
        check_passes(of_source(delivered, number), view.tokens)
    unbroken = flat(run(first, 2 * len(first), batch_size=1, **options)[0])
    for number in range(len(views)):
        assert all(a == b for a, b in zip(of_source(delivered, number), of_source(unbroken, number), strict=False))


@SEEDED
@given(st.data(), st.sampled_from([None, 24]), st.sampled_from([0, 7, 32]), st.booleans())
def test_no_row_is_repeated_or_skipped_at_any_sizes_or_with_grouping(data, block, group, starts_alone):
    views, options = (
        [tw.concat([rows]) for rows in sources(0, 1, 2, 3)],
        {"shuffle_block": block, "group_by_length": group},
    )
    delivered, state = [], None
    for stage in range(3):
        rows = views[2] if starts_alone and not stage else data.draw(mixes(views))
        if starts_alone and stage == 1:
            rows = tw.mix(views)
        sizes = {"batch_size": data.draw(st.integers(1, 6)), "world_size": data.draw(st.integers(1, 3))}
        steps, state = run(rows, data.draw(st.integers(0, 12)), state, remix=True, **sizes, **options)
        delivered += flat(steps)
    loader = tw.Loader(rows, **options)
    loader.load_state_dict(state)
    assert loader.consumed_samples == len(delivered)
    # At an epoch's end nothing is put off, so every row has come as often as any other of its source, or once more.
    last = tw.mix(views, [1, 1, 1, 1], size=401)
    loader = tw.Loader(last, 1, **options)
    loader.load_state_dict(state, remix=True)
    delivered += flat(run(last, 401 - loader.position, state, remix=True, batch_size=1, **options)[0])
    for number, (size, use) in enumerate(zip(SIZES, loader.rows.table(), strict=True)):
        times = collections.Counter(of_source(delivered, number))
        assert len(times) == min(size, use.drawn_rows) and times.total() == use.drawn_rows
        assert max(times.values()) - min(times.values()) <= 1


@pytest.mark.parametrize("options", [{}, {"shuffle_block": 24}, {"group_by_length": 16}, {"accumulation": 2}])
def test_a_remixed_run_resumes_exactly_and_goes_back_to_an_earlier_state(options):
    options = options | {"batch_size": 4}
    old, new = tw.mix(sources(0, 1, 2)), tw.mix(sources(3, 1), [1, 3])
    saved = run(old, 10, **options)[1]
    unbroken, _ = run(new, 50, saved, remix=True, **options)
    first, state = run(new, 5, saved, remix=True, **options)
    for remix in (False, True):
        assert first + run(new, 45, state, remix=remix, **options)[0] == unbroken
    loader = tw.Loader(new, **options)
    start = loader.state_dict()
    loader.load_state_dict(state)
    loader.load_state_dict(start)
    assert [batch.rows.tolist() for batch in loader] == [batch.rows.tolist() for batch in tw.Loader(new, **options)]
    with pytest.raises(tw.DataError, match="remixed"):
        loader.load_state_dict({name: value for name, value in state.items() if name != "sources"})


def test_the_new_weights_hold_at_once_and_the_phases_keep_their_places():
    saved = run(tw.mix(sources(2, 3), size=100), 3, batch_size=10)[1]
    new = tw.mix(sources(2, 3), phases=[(50, [1, 4]), (50, [1, 0])])
    steps, state = run(new, 7, saved, remix=True, batch_size=10)
    assert [len(of_source(step, 2)) for step in steps] == [2, 2, 10, 10, 10, 10, 10]
    assert (state["epoch"], state["position"]) == (1, 0)


def test_a_mix_that_is_shorter_than_the_position_starts_the_next_epoch():
    saved = run(tw.mix(sources(2, 3)), 10, batch_size=10)[1]
    loader = tw.Loader(tw.mix(sources(2, 3), [1, 1], size=40), 10)
    loader.load_state_dict(saved, remix=True)
    assert (loader.epoch, loader.position, loader.consumed_samples, len(list(loader))) == (1, 0, 100, 4)
    assert [use.drawn_rows for use in loader.rows.table(160)] == [38 + 30, 62 + 30]


@pytest.mark.parametrize("options", [{}, {"shuffle": False}, {"shuffle_block": 12}])
@pytest.mark.parametrize("name", ["packs", "windows"])
def test_rows_that_were_loaded_alone_go_on_in_a_mix(name, options):
    alone, other = (VIEWS[name](rows) for rows in sources(1, 2))
    unbroken = flat(run(alone, 100, batch_size=1, **options)[0])
    saved = run(alone, 40, batch_size=1, **options)[1]
    mixed = flat(run(tw.mix([other, alone], [1, 1]), 80, saved, remix=True, batch_size=1, **options)[0])
    assert of_source(mixed, 1)[:30] == unbroken[40:70]


def test_a_batch_order_tells_the_dataset_of_a_remix():
    saved, new = run(tw.mix(sources(0, 1)), 3, batch_size=4)[1], tw.mix(sources(1, 2))
    sampler = tw.BatchOrder(new, 4)
    sampler.load_state_dict(saved, remix=True)
    found = [
        [tuple(row["input_ids"]) for row in rows] for rows in DataLoader(new, batch_sampler=sampler, collate_fn=list)
    ]
    assert (found, sampler.state_dict()) == run(new, len(found), saved, remix=True, batch_size=4)


def test_another_view_of_a_store_that_was_read_is_warned_of(tmp_path):
    store = write_store(tmp_path, documents(0, 30), schema_for("text"))
    saved = run(tw.mix([tw.windows(store, 4)]), 1)[1]
    with pytest.warns(UserWarning, match="source 0 is another view of a store"):
        run(tw.mix([tw.windows(store, 8)]), 1, saved, remix=True)


def test_a_store_that_has_grown_since_it_was_read_is_warned_of(tmp_path):
    old, grown = (write_store(tmp_path / str(n), documents(0, 30)[:n], schema_for("text"), 10) for n in (20, 30))
    with pytest.warns(UserWarning, match="or that store has grown"):
        run(tw.mix([grown]), 1, run(tw.mix([old]), 1)[1], remix=True)


def test_a_state_from_before_sources_were_saved_loads_and_can_be_saved_again():
    old, new = tw.mix(sources(0, 1)), tw.mix(sources(0, 1), [3, 1])
    saved = run(old, 2)[1]
    bare = {name: value for name, value in saved.items() if name != "sources"}
    assert run(old, 0, bare, remix=True)[1] == saved
    with pytest.raises(tw.DataError, match="load it with that mix and save it again"):
        run(new, 0, bare, remix=True)


def test_a_run_on_packs_of_a_mix_is_told_the_form_that_goes_on():
    old, new = tw.pack(tw.mix(sources(0, 1)), 16), tw.pack(*sources(2), 16)
    first, saved = run(old, 1, batch_size=2)
    for refused in (tw.pack(tw.mix(sources(0, 1, 2)), 16), tw.mix([tw.pack(rows, 16) for rows in sources(0, 1)])):
        with pytest.raises(tw.DataError, match=r"mix\(\[pack\(old_mix\), pack\(new\)\]\)"):
            run(refused, 0, saved, remix=True)
    rest, _ = run(tw.mix([old, new]), len(old) + len(new) - 2, saved, remix=True, batch_size=1)
    tokens = flat(flat(first + rest))
    old_tokens = [token for token in tokens if token < 2 * SOURCE_TOKENS]
    assert len(tokens) > len(old_tokens) >= old.tokens == len(set(old_tokens[: old.tokens]))


def test_a_remixed_state_is_pinned():
    state = json.loads((Path(__file__).parents[2] / "fixtures/remixed/state.json").read_text())
    assert run(tw.mix(sources(2, 1)), 1, state, batch_size=2, group_by_length=4)[0] == [
        [(10028, 10029, 10030), (10038, 10039, 10040, 10041, 10042, 10043, 10044, 10045)]
    ]


@pytest.mark.parametrize(
    ("saved_with", "rows", "options", "message"),
    [
        ({}, tw.mix(sources(0, 2)), {"remix": False}, "give remix=True"),
        ({}, tw.mix(sources(0, 2)), {"seed": 1}, "saved with seed 0"),
        ({}, tw.mix(sources(0, 2)), {"shuffle_block": 8}, "saved with order"),
        ({}, tw.pack(tw.mix(sources(0, 2)), 8), {}, "pack inside it"),
        ({"accumulation": 2}, tw.mix(sources(0, 2)), {"accumulation": 2}, "within an optimizer step"),
        ({"order": "megatron-cyclic"}, tw.mix(sources(0, 2)), {"order": "megatron-cyclic"}, "no place"),
    ],
)
def test_what_cannot_go_on_is_refused(saved_with, rows, options, message):
    saved = run(tw.mix(sources(0, 1)), 1, **saved_with)[1]
    with pytest.raises(tw.DataError, match=message):
        run(rows, 0, saved, **{"remix": True} | options)


def test_damaged_sources_are_refused():
    saved = run(tw.mix(sources(0, 1)), 1)[1]
    with pytest.raises(tw.DataError, match="sources can't be read"):
        run(tw.mix(sources(1)), 0, saved | {"sources": saved["sources"][:-9]}, remix=True)
