import itertools

import numpy as np
import pytest

import tokenway as tw
from benchmarks.pack import LengthsOnly, best_fit_decreasing
from tests.made_up import counting, made_up, plain, tokens_of
from tokenway.views.plans.neighbours import pack_neighbours


def test_packing_loses_and_doubles_no_token():
    rng = np.random.default_rng(0)
    for seed in range(60):
        length = int(rng.integers(1, 70))
        sizes = rng.integers(0, rng.integers(2, 150), rng.integers(1, 80))
        packs = tw.pack(counting(sizes), length, seed=seed)
        assert sorted(tokens_of(packs)) == list(range(1, sizes.sum() + 1))
        assert max(len(row["input_ids"]) for row in packs) <= length and packs.losses == (0, 0, 0)
        assert packs.fill == sizes.sum() / (len(packs) * length)
        for row in packs:  # Positions run on exactly where the text does.
            assert (np.diff(row["input_ids"])[row["position_ids"][1:] > 0] == 1).all()


@pytest.mark.parametrize("shape", ["log-normal", "normal", "narrow", "uniform", "even"])
def test_packs_are_at_least_as_tight_as_best_fit_decreasing(shape):
    rng, count = np.random.default_rng(0), 200_000
    lengths = {
        "log-normal": np.clip(rng.lognormal(5.6, 0.6, count), 30, 2049).astype(int),
        "normal": np.clip(rng.normal(500, 100, count), 1, 2049).astype(int),
        "narrow": rng.integers(300, 400, count),
        "uniform": rng.integers(1, 2050, count),
        "even": 2 * rng.integers(20, 500, count),
    }[shape]
    bound = -(-lengths.sum() // 2049)
    above, peer = len(tw.pack(LengthsOnly(lengths), 2049)) - bound, best_fit_decreasing(lengths, 2049) - bound
    assert above <= (peer / 2 if shape in ("log-normal", "normal") else peer)


def test_row_mates_are_chosen_by_seed_and_pinned():
    rows = counting([4] * 12)
    mates = [[tw.pack(rows, 12, seed=seed).members(index).tolist() for index in range(4)] for seed in (0, 1)]
    assert mates[0] == [[1, 11, 10], [3, 6, 9], [7, 8, 2], [4, 0, 5]]
    assert sorted(map(sorted, mates[0])) != sorted(map(sorted, mates[1]))
    packs = tw.pack(counting([n * n % 23 + 1 for n in range(16)]), 40)
    assert [packs.members(index).tolist() for index in range(len(packs))] == [
        [8, 15, 1],
        [13, 12, 11, 2, 5, 0],
        [4, 6, 10],
        [9, 14, 3, 7],
    ]


def test_pairs_stay_together():
    rows = made_up("preference", 30)
    packs = tw.pack(rows, 40)
    for batch in tw.Loader(packs, 2):
        pairs = [rows[member] for index in batch.rows for member in packs.members(index)]
        assert plain(batch) == plain(tw.collate(pairs, layout="flat")) and batch.lengths.max() <= 40
    lines = next(iter(tw.Loader(packs, 2, layout="padded", shuffle=False)))["input_ids"]
    both = np.concatenate([packs[1]["chosen_input_ids"], packs[1]["rejected_input_ids"]])
    assert lines[1, : len(both)].tolist() == both.tolist()
    over = sum(len(row["chosen_input_ids"]) + len(row["rejected_input_ids"]) > 16 for row in rows)
    short = tw.pack(rows, 16, overflow="truncate")
    assert short.losses.cut_rows + short.losses.dropped_rows == over and short.sizes().max() <= 16
    with pytest.raises(tw.DataError, match="over 16"):
        tw.pack(rows, 16)


def test_packs_leave_room_for_context_parallel_padding():
    packs = tw.pack(made_up("chat", 50), 32, multiple_of=4)
    options = {"layout": "megatron", "cp_size": 2, "length": 32}
    for ranks in zip(*(tw.Loader(packs, 1, cp_rank=rank, **options) for rank in (0, 1)), strict=True):
        assert [batch["tokens"].shape for batch in ranks] == [(1, 16)] * 2
        assert sum(batch["loss_mask"].sum() for batch in ranks) == ranks[0].num_items


def test_positions_beside_lengths_leave_the_first_releases_fingerprints():
    packs = tw.pack([{"input_ids": [n + 1] * (2 + n % 5)} for n in range(20)], 12)
    assert packs[0]["seq_lengths"].sum() == len(packs[0]["position_ids"])
    assert tw.Loader(list(packs)).state_dict()["data"] == "ef8f64efa4c3bf69"
    rows = [
        {"input_ids": [1, 2, 3, 4, 5], "position_ids": [0, 1, 0, 1, 2], "seq_lengths": [2, 3]},
        {"input_ids": [7, 8], "position_ids": [0, 1], "seq_lengths": [2]},
    ]
    assert tw.Loader(rows).state_dict()["data"] == "40e33794a986351a"
    assert tw.collate(rows)["cu_seq_lens_q"].tolist() == [0, 2, 5, 7]


@pytest.mark.parametrize("length", [1, 63, 64, 500, 4096])
def test_neighbours_fill_a_pack_as_well_as_any_choice_of_them_could(length):
    rng = np.random.default_rng(length)
    for _ in range(20):
        sizes = rng.integers(1, length + 1, 8)  # So few that all are searched.
        plan = pack_neighbours(sizes, np.arange(8), length, 8 * length).tolist()
        assert sorted(itertools.chain(*plan)) == list(range(8))
        for number, members in enumerate(plan):
            first, *others = sorted(itertools.chain(*plan[number:]))
            choices = (chosen for count in range(8) for chosen in itertools.combinations(others, count))
            totals = (sizes[[first, *chosen]].sum() for chosen in choices)
            assert members[0] == first and sizes[members].sum() == max(total for total in totals if total <= length)


def test_a_row_that_is_too_long_is_traced_to_its_line(tmp_path, gpt2):
    store = tw.prepare([{"text": "a" + " a" * count} for count in (1, 8, 5)], tmp_path / "s", gpt2, quiet=True)
    message = r"row 0 \(from inputs:3\): it has 7 tokens, over 4 \(.* 2 of 3; the longest has 10\)"
    with pytest.raises(tw.DataError, match=message):
        tw.pack(tw.subset(store, [2, 1, 0]), 4, overflow="error")


def test_a_list_of_things_that_hold_rows_is_not_taken_for_rows(smollm):
    view = tw.subset([{"input_ids": [1, 2]}], [0])
    chat = tw.Conversation(smollm, [{"role": "user", "content": "Hi"}])
    for thing, remedy in ((view, r"tw\.mix"), (chat, r"rows\(\)"), ([{"input_ids": [1]}], "one flat list")):
        with pytest.raises(tw.DataError, match=remedy):
            tw.pack([thing, thing], 8)
