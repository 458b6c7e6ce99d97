import dataclasses

import numpy as np
import pytest
import torch

import tokenway as tw
from tests.made_up import plain
from tests.stores import schema_of, write_store
from tokenway.rows.fields import Field

ROWS = [
    {
        "query_input_ids": [1, 5, 2],
        "positive_input_ids": [1, 6, 6, 2],
        "negative_input_ids": [[1, 7, 2], [1, 8, 8, 8, 2]],
    },
    {"query_input_ids": [1, 2], "positive_input_ids": [1, 9, 2], "negative_input_ids": []},
    {"query_input_ids": [1, 3, 2], "positive_input_ids": [1, 4, 2], "negative_input_ids": [[1, 10, 2]]},
]
SCORED = [row | {"negative_scores": [ids[1] / 2 for ids in row["negative_input_ids"]]} for row in ROWS]


@pytest.fixture
def store(tmp_path):
    schema = schema_of("retrieval", special_ids=(1, 2))
    scores = {"negative_scores": Field("float32", "list", "negative", is_extra=True)}
    rows = list(tw.subset(SCORED, slice(None)))
    return write_store(tmp_path, rows, dataclasses.replace(schema, fields=schema.fields | scores))


def test_each_role_has_its_own_ids_and_mask_from_lists_and_from_stores(store):
    for batch in (tw.collate(SCORED), tw.collate(list(store)), *tw.Loader(store, shuffle=False)):
        assert plain(batch) == {
            "query_input_ids": [[1, 5, 2], [1, 2, 0], [1, 3, 2]],
            "query_attention_mask": [[1, 1, 1], [1, 1, 0], [1, 1, 1]],
            "positive_input_ids": [[1, 6, 6, 2], [1, 9, 2, 0], [1, 4, 2, 0]],
            "positive_attention_mask": [[1, 1, 1, 1], [1, 1, 1, 0], [1, 1, 1, 0]],
            "negative_input_ids": [[1, 7, 2, 0, 0], [1, 8, 8, 8, 2], [1, 10, 2, 0, 0]],
            "negative_attention_mask": [[1, 1, 1, 0, 0], [1, 1, 1, 1, 1], [1, 1, 1, 0, 0]],
        }
        assert batch["negative_counts"].tolist() == [2, 0, 1] and batch.num_items == 3
        assert [scores.tolist() for scores in batch["negative_scores"]] == [[3.5, 4], [], [5]]


def test_a_row_may_have_one_bare_negative_or_none():
    pair = {"query_input_ids": [5], "positive_input_ids": [6]}
    assert tw.collate([pair | {"negative_input_ids": [7, 8]}])["negative_input_ids"].tolist() == [[7, 8]]
    for rows in ([pair], ROWS[1:2]):
        assert not any(name.startswith("negative") for name in tw.collate(rows))


def test_nested_masks_and_types_go_with_their_negatives():
    masks = {"negative_attention_mask": [[1, 1, 1], [1] * 5], "negative_token_type_ids": [[0, 0, 1], [0, 0, 0, 1, 1]]}
    batch = tw.collate([ROWS[0] | masks], padding_side="left")
    assert batch["negative_token_type_ids"].tolist() == [[0, 0, 0, 0, 1], [0, 0, 0, 1, 1]]
    assert batch["negative_position_ids"].tolist() == [[0, 0, 0, 1, 2], [0, 1, 2, 3, 4]]


def test_each_passage_is_cut_by_itself(store):
    loader = tw.Loader(store, length=3, overflow="truncate", shuffle=False)
    (batch,) = loader
    assert batch["negative_input_ids"].tolist() == [[1, 7, 2], [1, 8, 2], [1, 10, 2]]
    assert batch["positive_input_ids"][0].tolist() == [1, 6, 2] and loader.losses == (0, 1, 3)
    assert tw.Loader(store, length=5).losses == (0, 0, 0)
    assert tw.Loader(store, length=4, overflow="drop").losses == (1, 0, 15)


@pytest.mark.parametrize("options", [{}, {"group_size": 2}])
def test_a_rank_with_no_row_gets_filler(store, options):
    (batch,) = tw.Loader(tw.subset(store, [0]), rank=1, world_size=2, **options)
    assert batch.rows.tolist() == [-1] and batch.num_items == 1
    assert batch.lengths.tolist() == next(iter(tw.Loader(tw.subset(store, [0]), **options))).lengths.tolist()


def test_a_token_budget_counts_every_line(store):
    for batch in tw.Loader(tw.mix([store], size=30), max_tokens=40):
        assert sum(values.size for name, values in batch.items() if name.endswith("input_ids")) <= 40


def test_groups_have_a_positive_and_then_negatives_that_change_with_the_epoch(store):
    loader = tw.Loader(tw.subset(store, [0, 2]), 3, shuffle=False, fill=True, group_size=4, return_tensors="pt")
    firsts = set()
    for _ in range(8):
        (batch,) = loader
        assert set(batch) == {"queries", "passages"} and set(batch["passages"]) == {"input_ids", "attention_mask"}
        assert batch["queries"]["input_ids"][:, 1].tolist() == [5, 3, 5]
        assert isinstance(batch.to("cpu")["passages"]["attention_mask"], torch.Tensor)
        first, second, filler = batch["passages"]["input_ids"][:, 1].reshape(3, 4).tolist()
        assert first in ([6, 7, 8, 7], [6, 8, 7, 8]) and second == [4, 10, 10, 10] and filler == first
        assert (2 * batch["negative_scores"][0]).tolist() == first[1:]
        firsts.add(first[1])
    assert firsts == {7, 8}


def test_a_group_says_which_negatives_it_has_and_counts_the_others():
    negatives = [[[10], [11], [12], [13], [14]], [[20]]]
    rows = [{"query_input_ids": [1], "positive_input_ids": [2], "negative_input_ids": own} for own in negatives]
    (loaded,) = tw.Loader(rows, 3, shuffle=False, fill=True, group_size=3)
    assert loaded["negative_left_out"].tolist() == [3, 0, 3]
    for batch in (loaded, tw.collate(rows, group_size=3)):
        passages = batch["passages"]["input_ids"].reshape(-1, 3)
        assert (batch["negative_drawn"][:2] + np.array([[10], [20]])).tolist() == passages[:2, 1:].tolist()
        assert batch["negative_left_out"][:2].tolist() == [3, 0]


def test_a_query_beside_input_ids_is_one_more_field():
    rows = [{"input_ids": [5, 6, 7], "query_input_ids": [5]}]
    assert tw.collate(rows)["labels"].tolist() == [[5, 6, 7]]
    assert tw.collate(rows, extras=["query_input_ids"]).extras == {"query_input_ids": [[5]]}


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        (ROWS, {"group_size": 2}, "row 1: it has no negative"),
        (ROWS, {"layout": "flat"}, "no flat layout"),
        (ROWS, {"length": 4}, "row 0: it has 5 tokens, over 4"),
        (ROWS, {"length": 4, "overflow": "split"}, "tear retrieval rows"),
        ([ROWS[0] | {"negative_input_ids": [[1], []]}], {}, "row 0: .* a token or more"),
        ([ROWS[0] | {"negative_input_ids": [1, 2], "negative_lengths": [3]}], {}, "row 0: it has 2 negative_input_ids"),
        ([ROWS[0], ROWS[0] | {"negative_input_ids": [1, 2]}], {}, "row 1: .* other rows have a list of sequences"),
        ([ROWS[0] | {"teacher": [0.5, 1.0]}], {"group_size": 2}, "teacher would not be drawn"),
        ([{"input_ids": [1]}], {"group_size": 2}, "text rows have no negatives"),
    ],
)
def test_a_mistake_is_named(rows, options, message):
    with pytest.raises(tw.DataError, match=message):
        tw.collate(rows, **options)
