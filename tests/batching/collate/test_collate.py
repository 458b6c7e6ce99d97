import copy
import pickle

import numpy as np
import pytest
import torch
import transformers
from trl.trainer.dpo_trainer import DataCollatorForPreference

import tokenway as tw
from tests.conftest import SMOLLM
from tests.made_up import VOCABULARY, Foreign, counting, made_up, plain, schema_for
from tests.stores import write_store
from tests.tiny_bert import tiny_bert
from tokenway.batching.collate.collator import Collator
from tokenway.rows.kinds import KINDS
from tokenway.views.inputs import as_view

TWO = [{"input_ids": [0, 5, 6]}, {"input_ids": [0, 5]}]


MASKING = {"mlm_probability": 0.3, "mask_id": 1, "vocab_size": 5000, "special_ids": [2, 3]}


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("multiple", [None, 8])
@pytest.mark.parametrize(
    ("kind", "peer"),
    [
        ("chat", "DataCollatorForSeq2Seq"),
        ("seq2seq", "DataCollatorForSeq2Seq"),
        ("tagging", "DataCollatorForTokenClassification"),
        ("classification", "DataCollatorWithPadding"),
        ("regression", "DataCollatorWithPadding"),
    ],
)
def test_padded_batches_equal_transformers(kind, peer, side, multiple, tokenizers):
    rows = made_up(kind, 9)
    before = copy.deepcopy(rows)
    options = {"padding_side": side, "pad_to_multiple_of": multiple, "kind": kind if kind == "tagging" else None}
    batch = tw.collate(rows, 2, return_tensors="pt", **options)
    assert rows == before
    expected = dict(getattr(transformers, peer)(tokenizers[side], pad_to_multiple_of=multiple)(rows))
    if side == "left" and kind == "seq2seq":  # A decoder's input is its labels shifted, so they must start at once.
        expected["labels"] = tw.collate(rows, pad_to_multiple_of=multiple, return_tensors="pt")["labels"]
    elif side == "left":
        expected["position_ids"] = (expected["attention_mask"].cumsum(1) - 1).clamp(min=0)
    torch.testing.assert_close(dict(batch), expected)


@pytest.fixture(scope="module")
def tokenizers():
    return {side: transformers.AutoTokenizer.from_pretrained(SMOLLM, padding_side=side) for side in ("left", "right")}


@pytest.mark.parametrize("kind", ["text", "chat"])
def test_flat_batches_equal_transformers(kind):
    rows = made_up(kind, 9)
    expected = transformers.DataCollatorWithFlattening(
        return_flash_attn_kwargs=True, return_seq_idx=True, position_ids_start=2
    )(rows)
    batch = tw.collate(rows, layout="flat", position_offset=2, return_tensors="pt")
    torch.testing.assert_close(dict(batch), expected | {"use_cache": False})
    assert type(batch["max_length_q"]) is int


def test_pairs_equal_trl():
    triples = [([5, 6], [7], [8, 9, 10]), ([11], [12, 13], [14])]
    theirs = [dict(zip(("prompt_ids", "chosen_ids", "rejected_ids"), triple, strict=True)) for triple in triples]
    ours = [
        {"chosen_input_ids": p + c, "chosen_labels": [-100] * len(p) + c}
        | {"rejected_input_ids": p + r, "rejected_labels": [-100] * len(p) + r}
        for p, c, r in triples
    ]
    batch = tw.collate(ours, 3, completion_mask=True, return_tensors="pt")
    torch.testing.assert_close(dict(batch), DataCollatorForPreference(3)(theirs))
    assert tw.collate(ours)["labels"][:, 2].tolist() == [7, 13, 8, -100]
    assert tw.collate(ours, layout="flat")["input_ids"].tolist() == [[5, 6, 7, 11, 12, 13, 5, 6, 8, 9, 10, 11, 14]]


@pytest.mark.parametrize("kind", KINDS)
def test_a_store_and_its_rows_give_the_same_batch(kind, tmp_path):
    rows = [row | {"reward": number / 2} for number, row in enumerate(made_up(kind, 10))]
    store = write_store(tmp_path, rows, schema_for(kind, "reward"))
    (loaded,) = tw.Loader(store, 10, shuffle=False)
    named = kind if kind in ("sentences", "stepwise") else None
    for batch in (
        tw.collate(rows, kind=named),
        tw.collate(list(store), kind=named),
        *tw.Loader(rows, 10, kind=named, shuffle=False),
    ):
        assert plain(batch) == plain(loaded) and plain(batch.extras) == plain(loaded.extras)
        assert batch.num_items == loaded.num_items
    assert loaded["reward"].tolist() == [row["reward"] for row in rows] and not {"reward", "label"} & loaded.keys()
    *_, last = tw.Loader(store, 4, fill=True, length=12, shuffle=False)
    mask = last["query_attention_mask" if kind == "retrieval" else "attention_mask"]
    assert last.rows.tolist() == [8, 9, -1, -1]
    assert last.num_items == tw.collate(rows[8:], kind=named).num_items
    if kind in ("regression", "multi_label", "spans", "retrieval"):
        assert plain(last) == plain(tw.collate(rows[8:] * 2, kind=named, length=12))
    else:
        assert (mask[2:4].sum(-1) == 1).all() and ("labels" not in last or (last["labels"][2:4] == -100).all())


@pytest.mark.parametrize(("kind", "classes"), [("regression", 1), ("multi_label", 3), ("classification", 3)])
def test_filler_changes_no_models_loss(kind, classes):
    model, rows = tiny_bert(transformers.BertForSequenceClassification, num_labels=classes), made_up(kind, 6)
    *_, filled = tw.Loader(rows, 4, fill=True, shuffle=False, return_tensors="pt")
    torch.testing.assert_close(model(**filled).loss, model(**tw.collate(rows[4:], return_tensors="pt")).loss)


@pytest.mark.parametrize("sizes", [{"batch_size": 1}, {"max_tokens": 12, "batch_size": 1}])
def test_ranks_with_no_score_left_repeat_those_of_the_step(sizes):
    rows = [{"input_ids": [5, 6], "label": score} for score in (1.0, 2.0, 3.0, 4.0, 5.0, 6.0)]
    last = [list(tw.Loader(rows, shuffle=False, rank=rank, world_size=4, **sizes))[-1] for rank in range(4)]
    assert [(*batch.rows, *batch["labels"], batch.num_items) for batch in last] == [
        (4, 5, 2),
        (5, 6, 2),
        (-1, 5, 2),
        (-1, 6, 2),
    ]


def test_a_batch_of_only_dropped_scores_is_refused_and_no_next_sentence_is_made_up():
    with pytest.raises(tw.DataError, match=r"every row of this batch is too long.*Use a Loader"):
        tw.collate([{"input_ids": [5, 6, 7], "label": 4.5}], length=2, overflow="drop")
    assert tw.collate([{"input_ids": [5, 6, 7]}], kind="sentences", length=2, overflow="drop").rows.tolist() == [-1]
    (batch,) = tw.Loader([{"input_ids": [5, 6], "next_sentence_label": 1}], 2, fill=True, **MASKING)
    assert batch["next_sentence_label"].tolist() == [1, -100]


def test_masks_come_from_lengths():
    batch = tw.collate([{"input_ids": [7, 2]}, {"input_ids": [2, 0, 2]}], pad_id=2)
    assert batch["labels"].tolist() == [[7, 2, -100], [2, 0, 2]]
    assert batch["attention_mask"].tolist() == [[1, 1, 0], [1, 1, 1]]
    assert tw.collate(TWO, pad_id=0, layout="flat")["cu_seq_lens_q"].tolist() == [0, 3, 5]


def test_tags_are_padded_with_the_ignored_label():
    rows = [{"input_ids": [5, 6], "labels": [0, 0]}, {"input_ids": [5], "labels": [0]}]
    assert tw.collate(rows)["labels"].tolist() == [[0, 0], [0, -100]]
    assert tw.collate(rows, padding_side="left")["labels"].tolist() == [[0, 0], [-100, 0]]
    assert tw.collate(rows, kind="chat", padding_side="left")["labels"].tolist() == [[0, 0], [-100, -100]]


def test_a_list_of_tags_needs_no_kind_until_it_is_packed():
    model, rows = tiny_bert(transformers.BertForTokenClassification, num_labels=3), made_up("tagging", 4)
    alone = [model(**tw.collate([row], return_tensors="pt")).loss * len(row["labels"]) for row in rows]
    (padded,) = tw.Loader(rows, padding_side="left", return_tensors="pt")
    (packed,) = tw.Loader(tw.pack(rows, 64, kind="tagging"), model=model, return_tensors="pt")
    for batch in (padded, packed):
        torch.testing.assert_close(model(**batch).loss * batch.num_items, sum(alone))
    for guessed in (
        lambda: tw.Loader(tw.mix([tw.pack(rows, 64)]), model=model),
        lambda: tw.collate(list(tw.pack(rows, 64)), model=model),
        lambda: tw.collate(rows, layout="megatron"),
    ):
        with pytest.raises(tw.DataError, match="kind='tagging' or kind='chat'"):
            guessed()


def test_a_row_one_over_a_fixed_length_follows_the_overflow_rule():
    rows = counting([2, 5])
    with pytest.raises(tw.DataError, match="row 1: it has 5 tokens, over 4"):
        tw.collate(rows, length=4)
    for rule, origins, losses in [
        ("drop", [0], (1, 0, 5)),
        ("cut", [0, 1], (0, 1, 1)),
        ("split", [0, 1, 1], (0, 0, 0)),
    ]:
        batch, loader = (
            tw.collate(rows, length=4, overflow=rule),
            tw.Loader(rows, length=4, overflow=rule, shuffle=False),
        )
        assert batch["input_ids"].shape == (len(origins), 4) and batch.rows.tolist() == origins
        assert batch.losses == loader.losses == losses
        assert [(plain(each), each.num_items) for each in loader] == [(plain(batch), batch.num_items)]
    assert tw.collate(rows, length=1, overflow="drop").rows.tolist() == [-1]


def test_truncating_keeps_closing_tokens_and_moves_no_other_row(tmp_path):
    rows = [{"input_ids": [1, *range(10, 10 + size), 2], "labels": size} for size in (9, 1, 5)]
    schema = schema_for("classification", special_ids=(1, 2))
    del schema.fields["token_type_ids"]
    (batch,) = tw.Loader(write_store(tmp_path, rows, schema), length=4, overflow="truncate", shuffle=False)
    assert batch["input_ids"].tolist() == [[1, 10, 11, 2], [1, 10, 2, 0], [1, 10, 11, 2]]
    assert batch["labels"].tolist() == [9, 1, 5]
    assert plain(tw.collate(rows, length=4, overflow="truncate", special_ids=[1, 2])) == plain(batch)


def test_buckets():
    assert [tw.collate(counting([n]), buckets=[8, 4])["labels"].shape[1] for n in (1, 4, 5)] == [4, 4, 8]


def test_a_flat_batch_of_fixed_shape():
    batch = tw.collate(TWO, 9, "flat", total_length=10, max_sequences=5)
    assert batch["input_ids"].tolist() == [[0, 5, 6, 0, 5, 9, 9, 9, 9, 9]]
    assert batch["labels"].tolist() == [[-100, 5, 6, -100, 5, *[-100] * 5]]
    assert batch["position_ids"].tolist() == [[0, 1, 2, 0, 1, 0, 1, 2, 0, 1]]
    assert batch["cu_seq_lens_k"].tolist() == [0, 3, 5, 8, 10, 10]
    assert tw.collate(TWO, layout="flat", length=4)["input_ids"].shape == (1, 8)


def test_megatron_labels_are_shifted_and_padded_with_zero():
    rows = [{"input_ids": [4, 5, 6], "labels": [-100, -100, 6]}, {"input_ids": [7, 8], "labels": [7, 8]}]
    batch = tw.collate(rows, layout="megatron")
    assert plain(batch) == {
        "tokens": [[4, 5, 6], [7, 8, 0]],
        "labels": [[0, 6, 0], [8, 0, 0]],
        "loss_mask": [[0, 1, 0], [1, 0, 0]],
        "position_ids": [[0, 1, 2], [0, 1, 2]],
    }
    assert batch["loss_mask"].dtype == np.float32 and batch.num_items == 2


def test_context_parallel_ranks_take_a_chunk_from_each_end_after_the_shift():
    ranks = [tw.collate(counting([8]), layout="megatron", cp_size=2, cp_rank=rank) for rank in (0, 1)]
    assert [batch["tokens"].tolist() for batch in ranks] == [[[1, 2, 7, 8]], [[3, 4, 5, 6]]]
    assert [batch["labels"].tolist() for batch in ranks] == [[[2, 3, 8, 0]], [[4, 5, 6, 7]]]
    packed = plain(tw.collate(counting([3, 6]), layout="megatron", packed=True, cp_size=2, cp_rank=1))
    assert packed["tokens"] == [[2, 3, 6, 7, 8, 9]] and packed["loss_mask"] == [[1, 0, 1, 1, 1, 0]]
    assert packed["cu_seqlens_q"] == [0, 3, 9] and packed["cu_seqlens_kv_padded"] == [0, 4, 12]
    assert packed["position_ids"] == [[1, 2, 2, 3, 4, 5]] and packed["max_seqlen_q"] == 8


def test_transformer_engine_is_shown_padding_exactly_where_there_is_some():
    def params(lengths, **options):
        return tw.collate(counting(lengths), layout="megatron", packed=True, cp_size=2, **options).to("cpu")

    for batch in (params([4, 8]), params([1001]), params([4, 5], max_sequences=4)):
        assert batch["cu_seqlens_q"] is batch["cu_seqlens_q_padded"] is batch["cu_seqlens_kv"]
        assert batch["cu_seqlens_kv"] is batch["cu_seqlens_kv_padded"] and not batch["pad_between_seqs"]
        assert batch["cu_seqlens_q"][-1] == batch["total_tokens"] == 2 * batch["tokens"].shape[1]
    for batch in (params([3, 8]), params([1001], mlm_probability=0.1, mask_id=1, vocab_size=2000, special_ids=[1])):
        # Releases before 2.18 compare all but the last boundary.
        assert batch["cu_seqlens_q"][:-1].tolist() != batch["cu_seqlens_q_padded"][:-1].tolist()
        assert batch["pad_between_seqs"]


def test_a_packed_megatron_batch_fills_packed_seq_params():
    params = pytest.importorskip("megatron.core.packed_seq_params").PackedSeqParams
    batch = tw.collate(counting([3, 6]), layout="megatron", packed=True, return_tensors="pt")
    made = params(**{name: batch[name] for name in params.__dataclass_fields__ if name in batch})
    assert (made.qkv_format, made.cu_seqlens_kv_padded.tolist(), made.max_seqlen_q) == ("thd", [0, 3, 9], 6)


def test_prefix_lm_labels_are_the_target_shifted():
    rows = [{"input_ids": [4, 5, 6, 7], "token_type_ids": [0, 0, 1, 1]}]
    assert tw.collate(rows)["labels"].tolist() == [[-100, 6, 7, -100]]
    seen = tw.collate(rows, mask_4d=True)["attention_mask"][0, 0] == 0
    assert seen.sum(1).tolist() == [2, 2, 3, 4]


def test_spans_as_a_list_or_dense_follow_the_padding():
    rows = [{"input_ids": [1, 5, 6, 2], "spans": []}, {"input_ids": [1, 5, 2], "spans": [(1, 1, 2)]}]
    assert tw.collate(rows)["spans"].tolist() == [[[-100] * 3], [[1, 1, 2]]]
    dense = tw.collate(rows, dense_spans=True, span_types=3, padding_side="left")["labels"]
    assert dense.shape == (2, 3, 4, 4) and np.argwhere(dense).tolist() == [[1, 1, 2, 3]]


def test_masking_follows_bert_and_is_seeded_by_position():
    rows = [{"input_ids": [2, *range(10, 4010), 3]}] * 5
    batch = tw.collate(rows, position=0, **MASKING)
    chosen, original = batch["labels"] != -100, np.array([row["input_ids"] for row in rows])
    assert not chosen[:, [0, -1]].any() and batch.num_items == chosen.sum()
    assert (batch["labels"] == original)[chosen].all() and (batch["input_ids"] == original)[~chosen].all()
    shares = chosen.mean(), (batch["input_ids"][chosen] == 1).mean(), (batch["input_ids"] == original)[chosen].mean()
    assert shares == pytest.approx((0.3, 0.8, 0.1), abs=0.02)
    assert len({row.tobytes() for row in chosen}) == 5
    assert (tw.collate(rows[3:], position=3, **MASKING)["input_ids"] == batch["input_ids"][3:]).all()
    assert (tw.collate(rows, seed=1, **MASKING)["labels"] != batch["labels"]).any()
    assert np.flatnonzero(chosen[0])[:6].tolist() == [5, 8, 9, 10, 12, 18]


def test_nested_arrays_are_padded_on_every_axis_and_all_else_is_an_extra():
    rows = [
        {"input_ids": [4, 5], "boxes": [[1, 2], [3]], "marks": [1, 2], "id": "a", "word_ids": [None, 0], "n": 1},
        {"input_ids": [6], "boxes": [[4, 5, 6]], "marks": [3], "id": "é", "word_ids": [0], "n": 2},
    ]
    batch = pickle.loads(pickle.dumps(tw.collate(rows, pad_values={"boxes": -1}))).to("cpu")
    assert batch["boxes"].tolist() == [[[1, 2, -1], [3, -1, -1]], [[4, 5, 6], [-1, -1, -1]]]
    assert tw.collate(rows, extras=["boxes"], padding_side="left")["marks"].tolist() == [[1, 2], [0, 3]]
    with pytest.raises(tw.DataError, match="boxes would not move"):
        tw.collate(rows, padding_side="left")
    assert plain(batch.extras) == {"id": ["a", "é"], "word_ids": [[None, 0], [0]], "n": [1, 2]}
    assert "boxes" not in tw.collate(rows, extras=["boxes"])
    several = tw.collate([{"input_ids": [4, 5], "labels": [1.0, 0.0, 1.0]}])
    assert several["labels"].dtype == np.float32 and several["labels"].tolist() == [[1, 0, 1]]


def test_multiple_choice():
    batch = tw.collate([{"input_ids": [[4, 5], [6]], "label": 1}, {"input_ids": [[7]], "label": 0}], 9)
    assert plain(batch) == {
        "input_ids": [[[4, 5], [6, 9]], [[7, 9], [7, 9]]],
        "attention_mask": [[[1, 1], [1, 0]], [[1, 0], [1, 0]]],
        "labels": [1, 0],
    }
    assert batch.lengths.tolist() == [[2, 1], [1, 0]]


@pytest.mark.parametrize("kind", ["multiple_choice", "choices"])
def test_a_missing_choice_never_wins_nor_repeats_the_right_one(kind):
    model, rows = tiny_bert(transformers.BertForMultipleChoice), made_up(kind, 24)
    batch = tw.collate(rows, num_choices=5, return_tensors="pt")
    logits = model(**batch).logits
    for row, own, ids, lengths in zip(rows, logits, batch["input_ids"].tolist(), batch.lengths, strict=True):
        alone = model(**tw.collate([row], return_tensors="pt")).logits[0]
        torch.testing.assert_close(own[lengths > 0], alone)
        torch.testing.assert_close(own.max(), alone.max())
        assert all(choice in ids[: len(alone)] for choice in ids)
        assert "labels" not in row or ids.count(ids[row["labels"]]) == 1


def test_the_copy_of_a_choice_trains_no_token_twice():
    batch = tw.collate([{"input_ids": [[4, 5], [6]], "labels": [[-100, 5], [6]]}], num_choices=3)
    assert batch["labels"].tolist() == [[[-100, 5], [6, -100], [-100, -100]]]


def test_choices_have_a_fixed_shape_on_request_and_a_label_must_be_one_of_them():
    rows = [{"input_ids": [[4, 5], [6]], "label": 1}, {"input_ids": [[7], [8, 9, 9], [5]], "label": 2}]
    assert tw.collate(rows, num_choices=4, length=3)["input_ids"].shape == (2, 4, 3)
    assert tw.collate(rows, length=2, overflow="drop").rows.tolist() == [0]
    assert [batch["input_ids"].size for batch in tw.Loader(rows, max_tokens=12, shuffle=False)] == [4, 9]
    with pytest.raises(tw.DataError, match="row 1: it has 3 choices, over 2"):
        tw.collate(rows, num_choices=2)
    with pytest.raises(tw.DataError, match=r"row 0: its labels are \[2\].*counted from 0"):
        tw.collate([rows[0] | {"label": 2}, rows[1]])


def test_an_answer_moves_with_the_padding_and_filler_has_none():
    rows = [{"input_ids": [1, 5, 6, 7][:size], "start_positions": 1, "end_positions": 1} for size in (4, 2)]
    (batch,) = tw.Loader(rows, 3, fill=True, shuffle=False, padding_side="left")
    assert batch["start_positions"].tolist() == batch["end_positions"].tolist() == [1, 3, 4]


@pytest.mark.parametrize(
    ("values", "cause"), [([1, 2**63], "x holds"), ([2**63, 2**63], "x holds"), ([0.5, 1e300], "too large for float32")]
)
def test_a_number_that_no_batch_can_hold_is_refused(values, cause):
    with pytest.raises(tw.DataError, match=cause):
        tw.collate([{"input_ids": [4, 5], "x": values}])


def test_a_choices_per_token_fields_move_with_its_tokens():
    ids = [[4, 5, 6], [7]]
    row = {"input_ids": ids, "labels": ids, "position_ids": [[0, 1, 2], [0]], "weights": [[0.5, 1, 2], [3]]}
    row |= {"teacher": [[[1, 2], [3, 4], [5, 6]], [[7, 8]]], "priors": [0.25, 0.75]}
    batch = tw.collate([row], padding_side="left", length=2, overflow="cut", extras=["teacher"])
    assert plain(batch) == {
        "input_ids": [[[4, 5], [0, 7]]],
        "attention_mask": [[[1, 1], [0, 1]]],
        "labels": [[[4, 5], [-100, 7]]],
        "position_ids": [[[0, 1], [0, 0]]],
        "weights": [[[0.5, 1], [0, 3]]],
        "priors": [[0.25, 0.75]],
    }
    assert batch["teacher"].tolist() == [[[[1, 2], [3, 4]], [[0, 0], [7, 8]]]] and batch.num_items == 1
    with pytest.raises(tw.DataError, match="align names 'wieghts'"):
        tw.collate([row], align={"wieghts": "input"})


def test_rows_in_trls_shape_keep_their_masks_and_boundaries():
    batch = tw.collate([{"input_ids": [4, 5, 6, 7], "completion_mask": [0, 0, 1, 1], "seq_lengths": [2, 2]}])
    assert batch["labels"].tolist() == [[-100, -100, -100, 7]] and batch["cu_seq_lens_q"].tolist() == [0, 2, 4]


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64"])
def test_another_tools_store_with_an_empty_row(dtype):
    top = min(np.iinfo(dtype).max, 2**40)
    store = Foreign([{"input_ids": np.array(ids, dtype)} for ids in ([top, 1], [], [2, 3, top])], dtype)
    (batch,) = tw.Loader(store, shuffle=False)
    assert batch["input_ids"].tolist() == [[top, 1, 0], [0, 0, 0], [2, 3, top]] and batch.num_items == 3
    assert batch["attention_mask"].sum(1).tolist() == [2, 0, 3]
    (packed,) = tw.Loader(tw.pack(store, 8))
    assert packed["input_ids"].tolist() == [[2, 3, top, top, 1]]
    assert [row["input_ids"].tolist() for row in tw.windows(store, 2, shuffle=False)] == [[top, 1], [2, 3]]
    assert [each["input_ids"].shape for each in tw.Loader(store, 1, layout="flat", shuffle=False)][1] == (1, 1)


def test_a_job_takes_fixed_shapes_with_filler(tmp_path):
    view = as_view(write_store(tmp_path, made_up("classification", 9), schema_for("classification")))
    collator = Collator(view.schema, view.form, {"buckets": [6, 10], "overflow": "cut", "pad_id": 70_000})
    view = collator.limits.fit(view)
    short = np.flatnonzero(collator.layout.widths(view.sizes().max(axis=0)) == 6)
    batch = collator.take(view, np.append(short, -1))
    assert batch["input_ids"].shape == (len(short) + 1, 6) and batch.rows.tolist() == [*short, -1]
    assert batch["input_ids"][-1].tolist() == [70_000] * 6 and batch["labels"][-1] == -100
    assert batch["input_ids"][:-1, 0].max() < VOCABULARY


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        ([], {}, "Give a list of dicts"),
        ([{"text": "a"}], {}, "need input_ids"),
        ([{"input_ids": [1]}, {"input_ids": [1], "labels": [1]}], {}, "row 1: it holds"),
        ([{"input_ids": [1, 2, 3], "labels": [-100, 2]}], {}, "row 0: it has 3 input_ids and 2 labels"),
        ([{"input_ids": [1, 0], "attention_mask": [1, 0]}], {}, "shows padding"),
        ([{"input_ids": [1], "labels": "good"}], {}, "row 0: labels is 'good'"),
        ([{"input_ids": [1], "spans": [[0, 0, 1]]}], {}, "row 0: it has the span"),
        ([{"input_ids": [1], "labels": 1}], {"layout": "flat"}, "no flat layout"),
        (TWO, {"padding_sid": "left"}, "Did you mean 'padding_side'"),
        (TWO, {"kind": "taging"}, "Did you mean 'tagging'"),
        (TWO, {"overflow": "cut"}, "nothing limits a row"),
        (TWO, {"overflow": "truncate", "length": 2}, "can't tell which tokens are special"),
        (TWO, {"cp_size": 2}, "no use for cp_size"),
        (TWO, {"layout": "megatron", "cp_size": 2, "length": 6}, "no multiple of 4"),
        (TWO, {"layout": "flat", "total_length": 4}, "has 5 tokens, over 4"),
        (TWO, {"mlm_probability": 0.1}, "needs mask_id"),
        (TWO, {"pad_id": -1}, "pad_id is -1"),
    ],
)
def test_a_mistake_is_named(rows, options, message):
    with pytest.raises(tw.DataError, match=message):
        tw.collate(rows, **options)
