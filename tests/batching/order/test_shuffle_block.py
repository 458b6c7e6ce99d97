import collections
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader

import tokenway as tw
from tests.batching.order.runs import SEEDED, VIEWS, documents, flat, rows_in, run
from tests.made_up import numbered, order, steps, tokens_of
from tests.stores import schema_of, write_shards
from tokenway.core.ragged import Ragged
from tokenway.views.plans.blocks import shuffled_in_blocks

MIXES = {
    "mix": lambda rows: tw.mix([rows[:20], rows[20:]]),
    "mix of windows": lambda rows: tw.mix([tw.windows(part, 5, keep_tail=True) for part in (rows[:20], rows[20:])]),
    "mix of mixes": lambda rows: tw.mix([tw.mix([rows[:9], rows[9:20]]), rows[20:]]),
    "packs of a mix": lambda rows: tw.pack(tw.mix([rows[:20], rows[20:]]), 8),
}


@SEEDED
@given(st.integers(1, 40_000), st.sampled_from([1, 600, 2**17]), st.integers(1, 50_000), st.integers(0, 2**63 - 1))
def test_every_epoch_is_a_permutation(size, row_tokens, block, seed):
    positions, epochs = np.tile(np.arange(size), 2), np.repeat([0, 7], size)
    both = shuffled_in_blocks(positions, size, size * row_tokens, block, seed, epochs).reshape(2, size)
    assert (np.sort(both) == np.arange(size)).all()
    assert (shuffled_in_blocks(np.arange(size), size, size * row_tokens, block, seed, 7) == both[1]).all()
    assert size < 100 or block < 16 or (both[0] != both[1]).mean() > 0.5


def test_the_orders_are_pinned():
    assert order(steps(numbered(20), shuffle_block=8)) == [
        17,
        16,
        1,
        3,
        6,
        7,
        11,
        12,
        18,
        19,
        2,
        4,
        9,
        8,
        13,
        14,
        0,
        5,
        10,
        15,
    ]
    rows = documents(0, 300)
    views = [VIEWS["packs"](rows), VIEWS["windows"](rows), MIXES["mix"](rows)]
    assert [[row[0] for row in run(view, 1, batch_size=4, shuffle_block=40)[0][0]] for view in views] == [
        [742, 1110, 1416, 268],
        [642, 951, 1467, 225],
        [435, 804, 1185, 1526],
    ]
    far = shuffled_in_blocks(np.arange(4) + 10**9, 3 * 10**9, 3 * 10**12, 10**6, 1, 2)
    assert far.tolist() == [272231900, 1773456220, 1023341689, 2524508952]


@pytest.mark.parametrize("name", [*VIEWS, *MIXES])
def test_an_epoch_has_every_token_once(name):
    view = (VIEWS | MIXES)[name](documents(0, 400))
    loader = tw.Loader(view, 16, shuffle_block=30, layout="padded")
    first, second = ([token for batch in loader for row in rows_in(batch) for token in row] for _ in range(2))
    assert len(set(first)) == len(first) == view.tokens == len(second) and first != second
    assert name == "windows and windows" or sorted(first) == sorted(tokens_of(view))
    assert tokens_of(pickle.loads(pickle.dumps(loader.rows))) == tokens_of(loader.rows)


@SEEDED
@given(st.sampled_from([*VIEWS, *MIXES]), st.integers(1, 200), st.integers(0, 30), st.sampled_from([0, 16]), st.data())
def test_steps_are_the_same_at_any_world_size_and_after_a_resume(name, block, done, group, data):
    view, options = (VIEWS | MIXES)[name](documents(0, 150)), {"shuffle_block": block, "group_by_length": group}
    before, after = (data.draw(st.sampled_from([1, 2, 3, 4])) for _ in range(2))
    unbroken, _ = run(view, done + 8, batch_size=12, **options)
    first, state = run(view, done, world_size=before, batch_size=12 // before, **options)
    rest, _ = run(view, 8, state, world_size=after, batch_size=12 // after, **options)
    assert first + rest == unbroken


def test_a_budget_holds_and_resumes():
    rows, options = documents(0, 300), {"shuffle_block": 40, "max_tokens": 20, "world_size": 3}
    epoch = list(steps(rows, **options))
    assert sorted(order(epoch)) == list(range(300))
    assert max(batch["input_ids"].size for batches, _ in epoch for batch in batches) <= 20
    assert order(epoch[:7]) + order(steps(rows, state=epoch[6][1], **options)) == order(epoch)


def test_a_mix_still_holds_its_weights_in_every_stretch():
    mixed = tw.mix([documents(number, 90) for number in range(3)], [1, 3, 6], size=1003)
    sources = mixed.sources_of(order(steps(mixed)))
    loader = tw.Loader(mixed, 1, shuffle_block=40)
    in_blocks = loader.rows.sources_of(np.arange(1003))
    for number in range(3):
        assert np.abs(np.cumsum(in_blocks == number) - np.cumsum(sources == number)).max() <= 8


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(("name", "workers"), [("split", 0), ("packs", 1), ("windows", 0), ("mix of windows", 0)])
def test_a_batch_order_gives_a_dataloader_the_loaders_rows(name, workers):
    view = (VIEWS | MIXES)[name](documents(0, 200))
    loader, sampler = tw.Loader(view, 8, shuffle_block=30, layout="padded"), tw.BatchOrder(view, 8, shuffle_block=30)
    assert sampler.state_dict() == loader.state_dict()
    batches = DataLoader(view, batch_sampler=sampler, collate_fn=list, num_workers=workers)
    for _ in range(2):
        assert [tuple(row["input_ids"]) for row in flat(batches)] == flat(map(rows_in, loader))


@pytest.fixture(scope="module")
def stores(tmp_path_factory):
    def store(number, count):
        lengths = np.random.default_rng(number).integers(1, 40, count)
        ids = Ragged.from_lengths(np.full(lengths.sum(), number, np.uint16), lengths)
        return write_shards(tmp_path_factory.mktemp("store"), [{"input_ids": ids}], schema_of("text"))

    return [store(number, count) for number, count in enumerate([20_000, 9_000, 3_001])]


LARGE = {
    "rows": lambda stores: tw.concat(stores),
    "split": lambda stores: tw.split(tw.concat(stores), 0.01)[0],
    "packs": lambda stores: tw.pack(tw.concat(stores), 64),
    "windows": lambda stores: tw.windows(tw.concat(stores), 64),
    "mix": lambda stores: tw.mix(stores),
    "mix of packs and windows": lambda stores: tw.mix(
        [tw.pack(stores[0], 64), *(tw.windows(s, 64) for s in stores[1:])]
    ),
}


def downloads(view, nodes, block, **options):
    """Of the 1,000 pieces of 32 rows, how many times over the nodes fetch, each through a cache of 100."""
    fetched, firsts = 0, dict(zip(view.stores, np.cumsum([0, *map(len, view.stores)]).tolist(), strict=False))
    for rank in range(nodes):
        sampler, cache = tw.BatchOrder(view, rank=rank, world_size=nodes, shuffle_block=block, **options), {}
        rows = np.array(flat(sampler), np.int64)
        for stored in flat(tw.Loader(view, shuffle_block=block).rows.stored_rows(rows)):
            if (piece := (firsts[stored.store] + stored.row) // 32) not in cache:
                fetched, cache[piece] = fetched + 1, None
                if len(cache) > 100:
                    del cache[next(iter(cache))]
    return fetched / 1000


@pytest.mark.parametrize("name", LARGE)
def test_a_cache_of_a_tenth_fetches_the_data_about_once_on_one_node_or_four(stores, name):
    view = LARGE[name](stores)
    assert downloads(view, 1, len(view) // 40, batch_size=8) < 1.2
    assert downloads(view, 4, len(view) // 40, batch_size=3) < 1.2


def test_a_full_shuffle_would_not(stores):
    assert downloads(tw.concat(stores), 1, None, batch_size=8) > 20


def test_windows_under_a_budget_are_dealt_by_stripe_too(stores):
    assert downloads(LARGE["windows"](stores), 4, 250, max_tokens=200) < 1.2


def test_more_nodes_keep_apart_where_there_are_more_stripes():
    size, owners = 2**16, collections.defaultdict(set)
    for rank in range(16):
        for row in flat(tw.BatchOrder(size, 3, rank=rank, world_size=16, shuffle_block=2**13)):
            owners[row // 64].add(rank)
    assert sum(map(len, owners.values())) < 1.1 * len(owners)


def test_packs_of_neighbours_are_nearly_as_full(stores):
    packs = tw.pack(stores[0], 64)
    assert packs.fill >= tw.Loader(packs, shuffle_block=100).rows.fill > 0.99


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (list, {"shuffle_block": 0}, "shuffle_block"),
        (list, {"shuffle_block": True}, "number of rows"),
        (list, {"shuffle": False}, "a way to shuffle"),
        (list, {"order": "megatron-single"}, "a way to shuffle"),
        (lambda rows: tw.pack(rows, 8)[:5], {}, "then pack"),
        (lambda rows: tw.mix([tw.windows(rows, 8)[:5]]), {}, "then cut windows"),
        (lambda rows: tw.windows(tw.split(rows)[0], 8, shuffle=False), {}, "shuffle=True"),
    ],
)
def test_what_cannot_be_kept_to_a_block_is_refused(make, options, message):
    with pytest.raises(tw.DataError, match=message):
        tw.Loader(make(documents(0, 50)), **{"shuffle_block": 8} | options)


def test_lengths_are_refused_for_rows_that_are_made_anew():
    packs = tw.pack(documents(0, 50), 8)
    with pytest.raises(tw.DataError, match="Leave out lengths"):
        tw.BatchOrder(packs, lengths=[8] * len(packs), shuffle_block=8)


def test_a_state_is_refused_with_another_block():
    state = tw.Loader(numbered(9), shuffle_block=4).state_dict()
    for block in (None, 5):
        with pytest.raises(tw.DataError, match="saved with order 'blocks of 4'"):
            tw.Loader(numbered(9), shuffle_block=block).load_state_dict(state)
