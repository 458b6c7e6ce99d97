import itertools
import json
import random

import numpy as np
import pytest
import torch
import transformers

import tokenway as tw
from tests.conftest import ROOT


def numbered(count):
    return [{"input_ids": [number] * (2 + number % 5)} for number in range(count)]


def steps(rows, world_size=1, state=None, **options):
    """An epoch's steps, each a list of the ranks' batches; and the state after each."""
    loaders = [tw.Loader(rows, rank=rank, world_size=world_size, **options) for rank in range(world_size)]
    for loader in loaders if state else ():
        loader.load_state_dict(state)
    for batches in zip(*loaders, strict=True):
        states = [json.loads(json.dumps(loader.state_dict())) for loader in loaders]
        assert states == states[:1] * world_size
        yield batches, states[0]


def order(epoch):
    return [int(row) for batches, _ in epoch for batch in batches for row in batch.rows if row >= 0]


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
    assert order(steps(numbered(10), seed=7)) == [8, 3, 4, 1, 9, 6, 2, 5, 0, 7]
    firsts = np.bincount([next(iter(tw.Loader(numbered(5), 1, seed=seed))).rows[0] for seed in range(1000)])
    assert 150 < firsts.min() <= firsts.max() < 250


def test_drop_last_and_no_shuffle():
    assert order(steps(numbered(11), 2, batch_size=2, shuffle=False, drop_last=True)) == list(range(8))


def test_a_state_is_refused_if_the_data_or_the_order_changed():
    state = tw.Loader(numbered(9)).state_dict()
    for loader in (tw.Loader(numbered(9)[::-1]), tw.Loader(numbered(9), seed=1), tw.Loader(numbered(9), shuffle=False)):
        with pytest.raises(tw.DataError, match="the state was saved with"):
            loader.load_state_dict(state)


def test_masks_come_from_lengths():
    batch = tw.collate([{"input_ids": [7, 2]}, {"input_ids": [2, 0, 2]}], pad_id=2)
    assert batch["labels"].tolist() == [[7, 2, -100], [2, 0, 2]]
    assert batch["attention_mask"].tolist() == [[1, 1, 0], [1, 1, 1]]


def test_batches_from_a_store_equal_transformers_and_are_never_overwritten(tmp_path, smollm):
    store = tw.prepare(ROOT / "examples/chats.jsonl", tmp_path, smollm)
    peer = transformers.DataCollatorForSeq2Seq(transformers.AutoTokenizer.from_pretrained(smollm.name))
    loader = tw.Loader(store, 5, return_tensors="pt")
    for batch in list(itertools.chain(loader, loader)):
        rows = [{name: values.tolist() for name, values in store[row].items()} for row in batch.rows]
        torch.testing.assert_close(dict(batch), dict(peer(rows)))
