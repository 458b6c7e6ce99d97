import inspect
import itertools
import pickle
import random
import threading

import numpy as np
import pytest
import torch
import transformers

import tokenway as tw
from tests.conftest import ROOT
from tests.made_up import Foreign, counting, made_up, numbered, order, plain, schema_for, steps
from tests.stores import write_store
from tokenway.batching.collate.options import SETTINGS
from tokenway.batching.loader import LoaderOptions
from tokenway.batching.order.order import ORDER_OPTIONS


def test_each_row_once_for_any_sizes_in_an_order_that_ignores_them():
    rng = random.Random(0)
    for count, batch_size, world_size in [
        (10, 2, 3),
        (3, 2, 2),
        *((rng.randint(1, 600), rng.randint(1, 9), rng.randint(1, 5)) for _ in range(30)),
    ]:
        rows = numbered(count)
        epoch = list(steps(rows, world_size, batch_size=batch_size))
        assert len(epoch) == -(-count // (batch_size * world_size))
        assert sorted(order(epoch)) == list(range(count))
        assert order(epoch) == order(steps(rows, batch_size=64))
        for batches, _ in epoch:
            assert {batch.num_items for batch in batches} == {sum((b["labels"][:, 1:] != -100).sum() for b in batches)}
            assert all((batch["input_ids"][:, 0] == np.maximum(batch.rows, 0)).all() for batch in batches)


def test_resuming_at_every_step_at_another_size():
    rows = numbered(41)
    epoch = list(steps(rows, 2, batch_size=3))
    for done, (_, state) in enumerate(epoch[:-1], 1):
        assert order(epoch[:done]) + order(steps(rows, 4, state, batch_size=2)) == order(epoch)
    second = order(steps(rows, state=epoch[-1][1]))
    assert second == order(steps(rows, consumed_samples=41)) != order(epoch)
    assert second != order(steps(rows, seed=1)) != order(epoch)


def test_the_shuffle_is_even_and_pinned():
    assert order(steps(numbered(10), seed=7)) == [0, 5, 4, 6, 3, 2, 8, 7, 9, 1]
    assert next(iter(tw.BatchOrder(10**11, 3, consumed_samples=10**11 + 5))) == [16837251584, 79107974611, 3418027116]
    firsts = np.bincount([next(iter(tw.Loader(numbered(5), 1, seed=seed))).rows[0] for seed in range(1000)])
    assert 150 < firsts.min() <= firsts.max() < 250


def test_drop_last_and_no_shuffle():
    assert order(steps(numbered(11), 2, batch_size=2, shuffle=False, drop_last=True)) == list(range(8))


def test_a_state_is_refused_if_the_data_or_the_order_changed():
    state = tw.Loader(numbered(9)).state_dict()
    for loader in (tw.Loader(numbered(9)[::-1]), tw.Loader(numbered(9), seed=1), tw.Loader(numbered(9), shuffle=False)):
        with pytest.raises(tw.DataError, match="the state was saved with"):
            loader.load_state_dict(state)


def test_batches_from_a_store_equal_transformers_and_are_never_overwritten(tmp_path, smollm):
    store = tw.prepare(ROOT / "examples/chats.jsonl", tmp_path, smollm)
    peer = transformers.DataCollatorForSeq2Seq(transformers.AutoTokenizer.from_pretrained(smollm.name))
    loader = tw.Loader(store, 5, return_tensors="pt")
    for batch in list(itertools.chain(loader, loader)):
        rows = [{name: values.tolist() for name, values in store[row].items()} for row in batch.rows]
        torch.testing.assert_close(dict(batch), dict(peer(rows)))


@pytest.mark.parametrize(("count", "stop", "before", "after"), [(20, 6, 1, 1), (16, 8, 2, 4)])
def test_resuming_gives_exactly_the_other_rows(count, stop, before, after):
    first = list(steps(numbered(count), before, batch_size=2))[: stop // 2 // before]
    rest = order(steps(numbered(count), after, first[-1][1], batch_size=2))
    assert len(rest) == count - stop and sorted(order(first) + rest) == list(range(count))


def contents(epoch):
    """Each row's tokens and labels, without padding."""
    lines = ((batch, line) for batches, _ in epoch for batch in batches for line in np.flatnonzero(batch.rows >= 0))
    return [
        [batch[name][line, : batch.lengths[line]].tolist() for name in ("input_ids", "labels")] for batch, line in lines
    ]


@pytest.mark.parametrize(
    "options", [{}, {"group_by_length": 8}, {"mlm_probability": 0.5, "special_ids": [], "packing": "mask"}]
)
def test_resuming_through_views_at_every_step_of_a_later_epoch(options, tmp_path):
    store = write_store(tmp_path, made_up("text", 12), schema_for("text", mask_id=1))
    rows = tw.mix([tw.pack(store, 16), tw.windows(store, 16)], size=19)
    options = options | {"layout": "padded"}
    epoch = list(steps(rows, 2, batch_size=2, consumed_samples=38, **options))
    assert contents(epoch) != contents(steps(rows, **options))
    for done, (_, state) in enumerate(epoch[:-1], 1):
        for other in ({"batch_size": 1}, {"max_tokens": 40}):
            assert contents(epoch[:done]) + contents(steps(rows, 3, state, **other, **options)) == contents(epoch)
    for batches, _ in epoch if "mlm_probability" in options else ():
        assert batches[0].num_items == sum((batch["labels"] != -100).sum() for batch in batches)


def test_states_of_every_version_are_read(tmp_path):
    store = write_store(tmp_path, counting([n % 7 + 1 for n in range(30)]), schema_for("text"))
    parts = [tw.pack(tw.split(store)[0], 6), tw.windows(store, 6), tw.subset(numbered(4), [1, 2])]
    loader = tw.Loader(tw.mix(parts), 2, seed=5, layout="padded")
    version_1 = {"version": 1, "epoch": 2, "position": 7, "rows": 39, "order": "tokenway", "shuffle": True, "seed": 5}
    version_1 |= {"group": 0, "data": "7d4028bbc7b98e6a", "megatron": None}
    loader.load_state_dict(version_1)
    assert next(iter(loader))["input_ids"].tolist() == [[25, 26, 27, 28, 60, 61], [2, 2, 2, 2, 0, 0]]
    with pytest.raises(tw.DataError, match="Upgrade"):
        loader.load_state_dict({"version": 2})


def test_a_state_loaded_during_an_epoch_takes_effect_at_once():
    loader = tw.Loader(numbered(9), 2, shuffle=False, prefetch=3)
    batches, start = iter(loader), loader.state_dict()
    next(batches)
    loader.load_state_dict(start)
    assert [batch.rows[0] for batch in batches] == [0, 2, 4, 6, 8]


@pytest.mark.parametrize("layout", ["padded", "flat"])
def test_a_token_budget_holds_for_any_sizes(layout):
    rng = random.Random(1)
    for _ in range(15):
        kind, count, world_size = rng.choice(["text", "preference"]), rng.choice([1, 7, 60, 2500]), rng.randint(1, 4)
        rows, budget = tw.subset(made_up(kind, 50), rng.choices(range(50), k=count)), rng.randint(40, 400)
        options = {"max_tokens": budget, "layout": layout, "pad_to_multiple_of": 4 if layout == "padded" else 1}
        epoch = list(steps(rows, world_size, **options))
        assert order(epoch) == order(steps(rows, batch_size=500))
        assert len(epoch) == len(tw.Loader(rows, rank=0, world_size=world_size, **options))
        sizes = [batch["input_ids"].size for batches, _ in epoch for batch in batches]
        assert max(sizes) <= budget and all(size > budget / 3 - 24 for size in sizes[:-world_size])
        assert order(epoch[:1]) + order(steps(rows, world_size, epoch[0][1], **options))[
            : count - len(order(epoch[:1]))
        ] == order(epoch)


def test_flat_batches_keep_to_a_fixed_shape_or_a_budget():
    rows = made_up("chat", 99)
    for batch_size in (None, 3, 50):
        epoch = list(steps(rows, 2, batch_size=batch_size, layout="flat", total_length=64))
        assert {batch["input_ids"].shape for batches, _ in epoch for batch in batches} == {(1, 64)}
        assert sorted(order(epoch)) == list(range(99))
    for options in (
        {"pad_to_multiple_of": 16},
        {"buckets": [6, 12]},
        {"layout": "megatron", "packed": True, "cp_size": 2},
    ):
        loader = tw.Loader(rows, max_tokens=60, **{"layout": "flat"} | options)
        assert max(batch["labels"].size for batch in loader) <= 60 // options.get("cp_size", 1)


def test_grouping_by_length_saves_padding_and_is_pinned():
    rows = made_up("text", 1000, longest=100)
    plain_epoch, grouped = list(steps(rows)), list(steps(rows, group_by_length=True))
    assert sorted(order(grouped)) == list(range(1000))
    padding = [sum((b[0]["attention_mask"] == 0).sum() for b, _ in epoch) for epoch in (plain_epoch, grouped)]
    assert padding[1] < padding[0] / 8
    assert order(steps(numbered(10), seed=7, group_by_length=5)) == [4, 3, 6, 0, 5, 1, 2, 7, 8, 9]


def test_balancing_evens_the_ranks_and_keeps_each_steps_rows():
    rows = made_up("text", 403, longest=100)
    epochs = [list(steps(rows, 4, balance=balance)) for balance in (False, True)]
    assert [sorted(order([step])) for step in epochs[0]] == [sorted(order([step])) for step in epochs[1]]
    gaps = [sum(np.ptp([batch.lengths.sum() for batch in batches]) for batches, _ in epoch) for epoch in epochs]
    assert gaps[1] < gaps[0] / 8


def test_prefetching_changes_neither_batches_nor_state_and_leaves_no_thread():
    for (ahead, state), (direct, expected) in zip(steps(numbered(50), prefetch=4), steps(numbered(50)), strict=True):
        assert plain(ahead[0]) == plain(direct[0]) and state == expected
    next(iter(tw.Loader(numbered(50), 1, prefetch=2)))
    for thread in threading.enumerate():
        if thread.name.startswith("tokenway-prefetch"):
            thread.join(30)
            assert not thread.is_alive()


def test_an_error_in_the_background_reaches_the_caller_in_its_turn():
    class Failing(Foreign):
        def locate(self, indices):
            if 1500 in indices:
                raise OSError("the disk is gone")
            return super().locate(indices)

    loader, delivered = tw.Loader(Failing(numbered(2000), "int32"), 256, shuffle=False, prefetch=3), 0
    with pytest.raises(OSError, match="the disk is gone"):
        for batch in loader:
            delivered += len(batch.rows)
    assert delivered == loader.consumed_samples == 1024


def test_memory_is_pinned_where_there_is_an_accelerator(monkeypatch):
    assert next(iter(tw.Loader(numbered(3), pin_memory=True)))["labels"].is_pinned() == torch.accelerator.is_available()
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor: "pinned")
    (batch,) = tw.Loader(numbered(3), pin_memory=True, layout="flat", prefetch=1)
    assert (batch["labels"], batch["max_length_q"], batch.num_items) == ("pinned", 4, 6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shufle": False}, "Did you mean 'shuffle'"),
        ({"batch_size": 0}, "batch_size is 0"),
        ({"batch_size": 10, "drop_last": True}, "all 9 rows would be dropped"),
        ({"world_size": 2}, "only one of rank and world_size"),
        ({"max_tokens": 5}, "row 4: it has 6 tokens"),
        ({"length": 1, "overflow": "drop"}, "no rows"),
        ({"order": "megatron-single", "balance": True}, "Megatron's orders take no"),
    ],
)
def test_a_mistake_is_named(options, message):
    with pytest.raises(tw.DataError, match=message):
        tw.Loader(numbered(9), **options)


@pytest.mark.parametrize(
    ("change", "message"),
    [({"epoch": -1}, r"\$\.epoch"), ({"position": "3"}, r"\$\.position"), ({"position": 10}, "from 0 to 9")],
)
def test_a_damaged_state_is_refused(change, message):
    loader = tw.Loader(numbered(9))
    state = loader.state_dict()
    with pytest.raises(tw.DataError, match=message):
        loader.load_state_dict(state | change)
    for other in (None, {"epoch": 0}):
        with pytest.raises(tw.DataError, match="not a loader's state"):
            loader.load_state_dict(other)
    loader.load_state_dict(state | {"epoch": np.int64(2), "position": torch.tensor(3), "the caller's own": 1})
    assert (loader.epoch, loader.position) == (2, 3)


PAIR = {f"{side}_{name}": [5, 6] for side in ("chosen", "rejected") for name in ("input_ids", "labels")}


@pytest.mark.parametrize(
    ("row", "extras", "fingerprint"),
    [
        ({"input_ids": [5, 6], "weights": [0.5, 1.0], "teacher": [[1, 2], [3, 4]]}, [], "987336d9f450dd0d"),
        ({"input_ids": [5, 6], "weights": [0.5, 1.0], "token_type_ids": [0, 0]}, ["weights"], "13af8aa924796f7f"),
        (PAIR | {"chosen_logps": [0.5, 1.0], "chosen_attention_mask": [1, 1]}, [], "d4f42528284fcf55"),
        ({"input_ids": [5, 6], "labels": [7], "weights": [0.5]}, [], "f2b850734c5b0eaa"),
    ],
)
def test_a_lists_fingerprint_is_that_of_the_first_release(row, extras, fingerprint):
    assert tw.Loader([row], extras=extras).state_dict()["data"] == fingerprint


@pytest.mark.parametrize(
    ("first", "second", "fingerprint"),
    [
        ({"t": [[0.5, 1], [1, 2], [3, 4]]}, {"t": [[0, 0], [0, 0]]}, "ce3c22ac1b867b8d"),
        ({"labels": [1, 4], "w": [0.5, 1]}, {"labels": [3, 4, 5, 6], "w": [0, 0, 0, 0]}, "9901bf76ec588665"),
    ],
)
def test_a_row_of_ints_among_floats_keeps_the_first_releases_fingerprint(first, second, fingerprint):
    rows = [{"input_ids": [5, 6, 7]} | first, {"input_ids": [8, 9]} | second]
    assert pickle.loads(pickle.dumps(tw.subset(rows, [0]))).fingerprint == tw.subset(rows, [0]).fingerprint
    assert tw.Loader(rows).state_dict()["data"] == fingerprint


def test_the_typed_options_are_the_real_ones():
    own = {"kind", "extras", "align", "fill", "prefetch", "accumulation"}
    named = inspect.signature(tw.Loader.__init__).parameters.keys() - {"self", "rows", "pin_memory", "options"}
    assert {*LoaderOptions.__annotations__, *named} == {*SETTINGS, *ORDER_OPTIONS, *own}


@pytest.mark.parametrize("options", [{"batch_size": 3}, {"max_tokens": 30, "prefetch": 2}])
@pytest.mark.parametrize("size", [50, 2500])
def test_num_items_covers_the_optimizer_step(size, options):
    rows, options = made_up("chat", size), options | {"rank": 1, "world_size": 2}
    each = [batch.num_items for batch in tw.Loader(rows, **options)]
    expected = [(sum(each[n // 4 * 4 :][:4]), n % 4 == 3 or n == len(each) - 1) for n in range(len(each))]
    loader, found, states = tw.Loader(rows, accumulation=4, **options), [], []
    for batch in loader:
        found.append((batch.num_items, batch.ends_step))
        states.append(loader.state_dict())
    assert found == expected
    for done in range(1, 6):  # Also from within a step.
        loader.load_state_dict(states[done - 1])
        assert [(batch.num_items, batch.ends_step) for batch in loader] == expected[done:]
    other = tw.Loader(rows, 49, accumulation=2)
    other.load_state_dict(states[0])
    with pytest.raises(tw.DataError, match="saved within an optimizer step"):
        next(iter(other))
    other.load_state_dict(states[3])
    assert next(iter(other)).rows.size


def test_set_epoch_goes_to_an_epochs_start_but_not_behind_a_resume():
    loader = tw.Loader(numbered(20), 4)
    next(iter(loader))
    loader.set_epoch(3)
    next(iter(loader))
    state = loader.state_dict()
    loader.set_epoch(1)
    assert (loader.epoch, loader.position) == (1, 0)
    loader.load_state_dict(state)
    for epoch, place in [(0, (3, 4)), (3, (3, 4)), (4, (4, 0))]:
        loader.set_epoch(epoch)
        assert (loader.epoch, loader.position) == place
    batches = iter(loader)
    next(batches)
    loader.set_epoch(7)
    with pytest.raises(tw.DataError, match="came after the first batches"):
        next(batches)
