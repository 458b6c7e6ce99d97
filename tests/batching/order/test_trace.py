import itertools
import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import tokenway as tw
from tests.batching.order.runs import SEEDED, SOURCE_TOKENS, VIEWS, documents, flat, rows_in, run
from tests.conftest import GPT2, load_tokenizer

SETTINGS = [
    {"batch_size": 3},
    {"batch_size": 2, "shuffle_block": 12, "drop_last": True},
    {"batch_size": 3, "group_by_length": 10, "balance": True},
    {"batch_size": 2, "order": "megatron-cyclic"},
    {"max_tokens": 17, "shuffle_block": 12},
]


@pytest.fixture(scope="module")
def stores(tmp_path_factory):
    """Each of two files, with a blank line after every record."""
    folder = tmp_path_factory.mktemp("traced")
    for number, half in itertools.product(range(2), range(2)):
        records = documents(number, 40)[half::2]
        (folder / f"{number}{half}.jsonl").write_text("".join(f"{json.dumps(record)}\n\n" for record in records))
    return [
        tw.prepare(sorted(folder.glob(f"{number}?.jsonl")), folder / str(number), load_tokenizer(GPT2))
        for number in range(2)
    ]


def tokens_at(origin):
    return json.loads(Path(origin.file).read_text().splitlines()[origin.line - 1])["input_ids"]


@SEEDED
@given(st.sampled_from([*VIEWS]), st.sampled_from(SETTINGS), st.integers(1, 3), st.integers(1, 3), st.integers(0, 25))
def test_a_steps_rows_are_those_that_the_ranks_got_and_lie_at_their_lines(stores, name, options, ranks, batches, step):
    mixed = tw.mix([VIEWS[name](store) for store in stores], [1, 2])
    options = options | {"layout": "padded", "pad_id": 0, "world_size": ranks, "accumulation": batches}
    got = []
    for rank in range(ranks):
        number, within = 0, 0
        for batch in itertools.chain.from_iterable(itertools.repeat(tw.Loader(mixed, rank=rank, **options))):
            if number == step:
                got += [(within, rank, *row) for row in zip(batch.rows, rows_in(batch), strict=False)]
            number, within = (number + 1, 0) if batch.ends_step else (number, within + 1)
            if number > step:
                break
    traced = tw.Loader(mixed, rank=0, **options).trace(step)
    assert [(row.batch, row.rank, row.row, tuple(row.read()["input_ids"])) for row in traced] == sorted(
        got, key=lambda row: row[:2]
    )
    for row in traced:
        fields = row.read()
        tokens = {*fields["input_ids"].tolist(), int(fields.get("next_label", -100))} - {-100}
        assert tokens <= {token for origin in row.origins for token in tokens_at(origin)}
        for origin in row.origins:
            assert tokens & {*tokens_at(origin)} and origin.source == min(tokens) // SOURCE_TOKENS
            assert origin.store == str(stores[origin.source].path)
            assert stores[origin.source][origin.row]["input_ids"].tolist() == tokens_at(origin)


def test_rows_that_were_split_or_packed_after_mixing(stores):
    for loader in (tw.Loader(stores[1], 5, length=3, overflow="split"), tw.Loader(tw.pack(tw.mix(stores), 8), 5)):
        traced, batch = loader.trace(0), next(iter(loader))
        assert [row.row for row in traced] == batch.rows.tolist()
        assert all({*row.read()["input_ids"]} <= {*flat(map(tokens_at, row.origins))} for row in traced)
    assert all(one.source == tokens_at(one)[0] // SOURCE_TOKENS for row in traced for one in row.origins)


def test_a_far_step_is_found_at_once():
    mixed = tw.mix([documents(0, 9), documents(1, 99)], size=3 * 10**9)
    traced = tw.Loader(mixed, 4).trace(2 * 10**9)
    assert [row.row for row in traced] == next(iter(tw.Loader(mixed, 4, consumed_samples=8 * 10**9))).rows.tolist()
    assert traced[0].origins[0][1::2] == (None, None)


def test_a_batch_orders_last_steps_which_lend_rows():
    rows = tw.concat([documents(0, 19)])
    steps = zip(*(tw.BatchOrder(rows, 2, rank=rank, world_size=3) for rank in range(3)), strict=True)
    for number, step in enumerate(steps):
        assert [row.row for row in tw.BatchOrder(rows, 2, rank=0, world_size=3).trace(number)] == flat(step)
    with pytest.raises(tw.DataError, match="not Tokenway's"):
        tw.BatchOrder(19).trace(0)


def test_steps_after_a_remix_count_from_a_state(stores):
    new, saved = tw.mix(stores[::-1], [3, 1]), run(tw.mix(stores), 3, batch_size=5)[1]
    loader = tw.Loader(new, 7)
    loader.load_state_dict(saved, remix=True)
    since = loader.state_dict()
    for other in (loader, tw.Loader(new, 7)):
        traced = [tuple(row.read()["input_ids"]) for row in other.trace(11, since=since)]
        assert traced == run(new, 12, since, batch_size=7)[0][11]
    assert loader.state_dict() == since and other.position == 0
    with pytest.raises(tw.DataError, match="Give since"):
        loader.trace(11)
    with pytest.raises(tw.DataError, match="step"):
        other.trace(-1)


def test_a_remixed_run_is_traced_from_the_state_that_it_went_on_from(stores):
    earlier, saved = (run(tw.mix(stores, [3, 1]), steps, batch_size=4)[1] for steps in (1, 3))
    loader = tw.Loader(tw.mix(stores, [1, 3]), 4, pad_id=0)
    loader.load_state_dict(saved, remix=True)
    batches = list(itertools.islice(loader, 3))
    assert [tuple(row.read()["input_ids"]) for row in loader.trace(2, since=saved)] == list(rows_in(batches[2]))
    with pytest.raises(tw.DataError, match="did not go on from it"):
        loader.trace(2, since=earlier)
