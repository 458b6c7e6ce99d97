"""Records that hold ids are stored as they are, with all that goes with their tokens, or are refused."""

import json
import math
import re

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
import torch

import tokenway as tw
from tests.cli.test_command import run
from tests.conftest import GPT2, ROOT
from tests.text.stand_ins import tokenizer
from tokenway.sources import records as raw

ROLLOUTS = [
    {
        "input_ids": [10, 11, 12, 13],
        "labels": [-100, -100, 12, 13],
        "adv": [0, 0, 0.5, -math.inf],
        "top_ids": [[1, 2], [3, 4], [5, 6], [7, 8]],
    },
    {"input_ids": [20, 21, 22], "labels": [-100, 21, 22], "adv": [0, 0.25, 1.5], "top_ids": [[9, 8], [7, 6], [5, 4]]},
]
FORMS = ["dicts", "jsonl", "parquet", "arrow", "dataset"]


def lists_of(rows):
    return [{name: np.asarray(value).tolist() for name, value in row.items()} for row in rows]


def table_of(records):
    names = dict.fromkeys(name for record in records for name in record)
    return pa.table({name: [record.get(name) for record in records] for name in names})


@pytest.fixture
def given_as(tmp_path):
    def given_as(form, records):
        path = tmp_path / f"a.{form}"
        if form == "dicts":
            return records
        if form == "dataset":
            return datasets.Dataset(table_of(records))
        if form == "jsonl":
            path.write_text("\n".join(map(json.dumps, records)))
        else:
            (pq.write_table if form == "parquet" else pyarrow.feather.write_feather)(table_of(records), path)
        return path

    return given_as


@pytest.fixture
def prepare(tmp_path, gpt2):
    return lambda inputs, **options: tw.prepare(inputs, tmp_path / "store", gpt2, overwrite=True, workers=1, **options)


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_store(prepare, given_as, form):
    more = {"text": "not tokenized again", "reward": 0.5, "vector": [0.5] * 7}
    store = prepare(given_as(form, [record | more for record in ROLLOUTS]))
    assert (store.schema.kind, lists_of(store)) == ("chat", ROLLOUTS)
    assert {name: (field.dtype, field.align, field.shape) for name, field in store.schema.fields.items()} == {
        "input_ids": ("uint16", "input", ()),
        "labels": ("int32", "target", ()),
        "adv": ("float32", "target", ()),
        "top_ids": ("int32", "target", (2,)),
    }
    assert store.manifest.recognised["ignored"] == list(more) and store.source(1).line == 2
    tw.verify(store)


@pytest.mark.parametrize("convert", [np.array, torch.tensor])
def test_arrays_and_tensors(prepare, convert):
    assert lists_of(prepare({name: convert(value) for name, value in row.items()} for row in ROLLOUTS)) == ROLLOUTS


@pytest.mark.parametrize("form", ["parquet", "arrow", "dataset"])
def test_a_large_table_stays_in_its_buffers(prepare, tmp_path, monkeypatch, form):
    rng = np.random.default_rng(0)
    offsets = np.cumsum([0, *rng.integers(2, 200, 3000)])
    ids, top = rng.integers(0, 50_000, offsets[-1], np.int32), rng.random((offsets[-1], 2), np.float32)
    columns = {"input_ids": pa.array(ids), "top": pa.FixedSizeListArray.from_arrays(top.ravel(), 2)}
    table = pa.table({name: pa.LargeListArray.from_arrays(offsets, values) for name, values in columns.items()})
    pq.write_table(table, tmp_path / "a.parquet", row_group_size=700)
    pyarrow.feather.write_feather(table, tmp_path / "a.arrow", chunksize=700)
    monkeypatch.setattr(raw, "records_of", None)
    store = prepare(datasets.Dataset(table) if form == "dataset" else tmp_path / f"a.{form}")
    assert len(store.manifest.shards) > 1 and store.source(2999).line == 3000
    assert store.lengths("input_ids").tolist() == np.diff(offsets).tolist()
    np.testing.assert_equal([np.concatenate([row[name] for row in store]) for name in columns], [ids, top])


@pytest.mark.parametrize(
    ("masks", "labels"),
    [
        ({"completion_mask": [0, 0, 1, 1]}, [-100, -100, 12, 13]),
        ({"completion_mask": [0.0, 0.0, 1.0, 1.0]}, [-100, -100, 12, 13]),
        ({"labels": [-100.0, -100.0, 12.0, 13.0], "completion_mask": [0, 0, 0, 1]}, [-100, -100, -100, 13]),
        ({"assistant_masks": [False, True, False, True]}, [-100, 11, -100, 13]),
        ({"completion_mask": [0, 0, 1, 1], "assistant_masks": [0, 1, 0, 1]}, [-100, -100, -100, 13]),
    ],
)
@pytest.mark.parametrize("form", ["dicts", "parquet"])
def test_trls_masks_become_labels(prepare, given_as, form, masks, labels):
    store = prepare(given_as(form, [{"input_ids": [10, 11, 12, 13], **masks}]))
    assert lists_of(store) == [{"input_ids": [10, 11, 12, 13], "labels": labels}]


@pytest.mark.parametrize("form", ["dicts", "parquet"])
def test_trls_packs_are_taken_apart(prepare, given_as, form):
    packed = {name: ROLLOUTS[0][name] + ROLLOUTS[1][name] for name in ROLLOUTS[0]}
    store = prepare(given_as(form, [packed | {"seq_lengths": [4, 3], "id": "p"}]), keep="id")
    assert lists_of(store) == [row | {"id": "p"} for row in ROLLOUTS]
    assert store.manifest.notes == {"split into the sequences that were packed in it": 1}


def padded(record, before, after):
    fills = {"input_ids": 0, "labels": 0, "adv": 9.0, "top_ids": [0, 0], "attention_mask": 0}
    record = record | {"attention_mask": [1] * len(record["input_ids"])}
    return {name: [fills[name]] * before + value + [fills[name]] * after for name, value in record.items()}


@pytest.mark.parametrize("form", FORMS)
def test_padding_is_taken_off_every_field_and_counted(prepare, given_as, form):
    store = prepare(given_as(form, [padded(ROLLOUTS[0], 0, 2), padded(ROLLOUTS[1], 2, 1), padded(ROLLOUTS[1], 0, 0)]))
    assert lists_of(store) == [*ROLLOUTS, ROLLOUTS[1]]
    assert store.manifest.notes == {"its padding was taken off": 2}


def test_a_decoders_labels_are_no_part_of_the_sources_padding(prepare):
    record = {"input_ids": [5, 6, 0], "attention_mask": [1, 1, 0], "labels": [7, 8, 9]}
    assert lists_of(prepare([record], task="seq2seq")) == [{"input_ids": [5, 6], "labels": [7, 8, 9]}]


def test_align_and_keep(prepare):
    records = [
        {"input_ids": [5, 6], "depth": [0, 1], "pair": [3, 4], "adv": [0.5, 1.0], "reward": 0.5, "tests": ["a"]},
        {"input_ids": [7, 8, 9], "depth": [0, 1, 1], "pair": [3, 4], "adv": [1.0] * 3, "reward": 1.0, "tests": []},
    ]
    store = prepare(records, align={"depth": "input", "pair": "list"}, keep=["pair", "adv", "reward", "tests"])
    assert lists_of(store) == records
    assert [(field.align, field.is_extra) for field in map(store.schema.fields.get, ["depth", "pair", "adv"])] == [
        ("input", False),
        ("list", True),
        ("target", True),
    ]
    for inputs, message in ((records, "align names 'dept'.*Did you mean 'depth'"), ([{"text": "a"}], "no ready-made")):
        with pytest.raises(tw.DataError, match=message):
            prepare(inputs, align={"dept": "input"})


def test_from_file_to_batch_targets_shift_and_inputs_stay(prepare, given_as):
    record = {"input_ids": [10, 11, 12, 13], "completion_mask": [0, 0, 1, 1], "adv": [0, 0, 0.5, 0.75]}
    store = prepare(given_as("jsonl", [record | {"depth": [1, 2, 3, 4]}]), align={"depth": "input"})
    (batch,) = tw.Loader(store, 1, layout="megatron")
    found = [batch[name].ravel().tolist() for name in ("loss_mask", "adv", "depth")]
    assert found == [[0, 1, 1, 0], [0, 0.5, 0.75, 0], [1, 2, 3, 4]]


@pytest.mark.parametrize("rule", ["drop", "truncate", "cut", "split"])
def test_overflow_keeps_values_beside_their_tokens(prepare, rule):
    rows = [list(range(100, 109)), [200, 201]]
    records = [{"input_ids": ids, "half": [i / 2 for i in ids], "top": [[i, -i] for i in ids]} for ids in rows]
    store = prepare(records, max_length=4, overflow=rule)
    assert store.lengths("input_ids").tolist() == {"drop": [2], "split": [4, 4, 1, 2]}.get(rule, [4, 2])
    for row in lists_of(store):
        assert (row["half"], row["top"]) == ([i / 2 for i in row["input_ids"]], [[i, -i] for i in row["input_ids"]])


def changed(**fields):
    return {name: value for name, value in (ROLLOUTS[1] | fields).items() if value is not None}


DISAGREEING = [
    (changed(input_ids=[20, 21, 50_257]), "input_ids holds 50257, outside the vocabulary of 50,257"),
    (changed(input_ids=[-1, 21, 22]), "input_ids holds -1, outside the vocabulary"),
    (changed(input_ids=[20, None, 22]), "input_ids is [20, None, 22]"),
    (changed(input_ids=None), "this record has no input_ids"),
    (changed(input_ids=[], labels=[], adv=[], top_ids=[]), "its input_ids are empty"),
    (changed(labels=[-100, 21, 60_000]), "labels holds 60000, outside the vocabulary"),
    (changed(labels=[21, 22, -100]), "labels holds 21, which is neither -100 nor its own token"),
    (changed(labels=[-100, 21]), "it has 3 input_ids and 2 labels"),
    (changed(labels=None), "this record has no labels"),
    (changed(adv=[0.5, 0.5]), "it has 3 input_ids and 2 adv"),
    (changed(adv=None), "this record has no adv"),
    (changed(top_ids=[[1], [2], [3]]), "top_ids is [[1], [2], [3]]"),
    (changed(late=[0.1, 0.2, 0.3]), "this record has a value of late for each token, and the first had none"),
    (changed(label=1), "this record has label, and the first had none"),
    (changed(attention_mask=[1, 0, 1]), "its attention_mask has a 0 between tokens"),
    (changed(attention_mask=[0, 0, 0]), "its attention_mask shows only padding"),
    (changed(attention_mask=[1, 2, 2]), "its attention_mask holds a value other than 0 and 1"),
    (changed(attention_mask=[1, 1]), "its attention_mask is not one value for each"),
]


@pytest.mark.parametrize("form", ["jsonl", "parquet"])
@pytest.mark.parametrize(("record", "message"), DISAGREEING, ids=[message for _, message in DISAGREEING])
def test_a_later_record_that_disagrees_is_refused_with_its_line(prepare, given_as, form, record, message):
    with pytest.raises(tw.DataError, match=rf"a\.{form}(:|, row )301: {re.escape(message)}"):
        prepare(given_as(form, [*ROLLOUTS * 150, record, *ROLLOUTS]))


@pytest.mark.parametrize("form", ["dicts", "jsonl"])
def test_json_may_start_with_whole_numbers_and_go_on_with_any(prepare, given_as, form):
    first = {"input_ids": [5, 6], "adv": [0, 0], "top": [[0], [0]], "hash": [1, 2], "depth": [0, 1]}
    last = first | {"adv": [0, 0.5], "top": [[0], [1.0]], "hash": [1, -(2**40)]}
    store = prepare(given_as(form, [*[first] * 4000, last]))
    assert len(store.manifest.shards) > 1 and lists_of([store[0], store[4000]]) == [first, last]
    assert [field.dtype for field in store.schema.fields.values()][1:] == ["float32", "float32", "int64", "int32"]


def test_scores_may_start_with_whole_numbers(prepare, tmp_path, gpt2):
    prepare([{"input_ids": [5], "label": label} for label in [1] * 300 + [0.5, 0.25] * 5])
    store = tw.prepare([{"input_ids": [5], "label": 2}], tmp_path / "store", gpt2, append=True)
    assert (store.schema.kind, [store[row]["labels"] for row in (0, 300, 310)]) == ("regression", [1, 0.5, 2])


def test_a_store_of_whole_numbers_takes_no_others(prepare, tmp_path, gpt2):
    prepare([{"input_ids": [5, 6], "depth": [0, 1]}])
    for depth, message in (([0, 0.5], "Give one flat sequence of whole numbers"), ([0, 2**40], "does not fit")):
        with pytest.raises(tw.DataError, match=message):
            tw.prepare([{"input_ids": [5, 6], "depth": depth}], tmp_path / "store", gpt2, append=True)
    store = tw.prepare([{"input_ids": [5, 6], "depth": [2.0, 3.0]}], tmp_path / "store", gpt2, append=True)
    assert store[1]["depth"].tolist() == [2, 3]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("ids", ["ids", "input_ids"])
def test_trls_pairs_get_their_prompt_and_labels(prepare, given_as, form, ids):
    record = {f"prompt_{ids}": [5, 6], f"chosen_{ids}": [7, 8], f"rejected_{ids}": [9], "chosen_logps": [-1.0, -0.5]}
    chosen = {"chosen_input_ids": [5, 6, 7, 8], "chosen_labels": [-100, -100, 7, 8], "chosen_logps": [0, 0, -1, -0.5]}
    store = prepare(given_as(form, [record] * 2))
    assert lists_of(store) == [chosen | {"rejected_input_ids": [5, 6, 9], "rejected_labels": [-100, -100, 9]}] * 2
    assert store.manifest.recognised["ignored"] == []
    (row,) = lists_of(prepare(given_as(form, [{f"chosen_{ids}": [5, 7], f"rejected_{ids}": [5, 9]}])))
    assert (row["chosen_labels"], row["rejected_labels"]) == ([5, 7], [5, 9])


@pytest.mark.parametrize("form", ["dicts", "parquet"])
def test_chosen_ids_beside_a_text_are_not_taken_for_tokens(prepare, given_as, form):
    pair = {"prompt": "Who?", "chosen": " You.", "rejected": " Me."}
    expected = lists_of(prepare([pair]))
    assert lists_of(prepare(given_as(form, [pair | {"chosen_ids": [1], "rejected_ids": [2]}]))) == expected


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("sound", [1, 150])
def test_each_that_disagrees_can_be_skipped(prepare, given_as, form, sound):
    bad = [record for record, _ in DISAGREEING]
    records = ROLLOUTS * sound + [one for record in bad for one in (record, *ROLLOUTS)]
    store = prepare(given_as(form, records), on_error="skip")
    assert (lists_of(store), store.manifest.counts["rejected"]) == (ROLLOUTS * (sound + len(bad)), len(bad))


@pytest.mark.parametrize(
    ("records", "message"),
    [
        ([{"input_ids": [1, 2], "w": [1, 1]}, *[{"input_ids": [1, 2, 3], "w": [1, 1]}] * 5], "record 2: it has 3"),
        ([{"input_ids": [1, 2], "w": [1]}, *[{"input_ids": [1, 2, 3], "w": [1, 1, 1]}] * 5], "record 1: it has 2"),
        ([{"input_ids": [1, 2]}, {"input_ids": [1, 2], "completion_mask": [0, 1]}], "record 2: this record has labels"),
        ([{"input_ids": [1, 2], "completion_mask": [0, 1]}, {"input_ids": [1, 2]}], "record 2: this record has no"),
        ([{"input_ids": [1, 2]}, {"text": "a"}], "record 2: this record has no input_ids"),
        ([{"text": "a"}, {"input_ids": [1, 2]}], "record 2: this record is tokenized already"),
        ([{"input_ids": [1.5, 2]}], "record 1: input_ids is [1.5, 2]"),
        ([{"input_ids": "[1, 2]"}], "input_ids is '[1, 2]'. Give a list"),
        ([{"input_ids": [5, 6, 7], "labels": [2, 0, 3]}], "task='tagging' or task='chat'"),
        ([{"input_ids": [5, 6], "spans": [[0, 1, 2]]}], "the span from 1 to 2 is not inside its tokens"),
        ([{"input_ids": [0, 5, 6], "attention_mask": [0, 1, 1], "spans": [[0, 1, 1]]}], "padded on the left"),
        ([{"input_ids": [5, 6], "a/b": [0.5, 1]}], "a store can't use its name"),
    ],
)
def test_what_has_no_one_reading_is_named(prepare, records, message):
    with pytest.raises(tw.DataError, match=re.escape(message)):
        prepare(records)


@pytest.mark.parametrize("form", ["dicts", "parquet"])
@pytest.mark.parametrize(
    ("record", "kind", "options"),
    [
        ({"input_ids": [5, 6]}, "text", {}),
        ({"input_ids": [5, 6]}, "sentences", {"task": "prompts"}),
        ({"input_ids": [5, 6], "labels": [-100.0, 6.0]}, "chat", {}),
        ({"input_ids": [5, 6], "labels": [-100, 6], "label": 1}, "kto", {}),
        ({"input_ids": [5, 6], "token_type_ids": [0, 1], "labels": 2}, "classification", {}),
        ({"input_ids": [5, 6], "labels": 0.5}, "regression", {}),
        ({"input_ids": [5, 6], "labels": [-100, 3]}, "tagging", {"task": "tagging"}),
        ({"input_ids": [5, 6], "labels": [7, 8, 9]}, "seq2seq", {}),
        ({"input_ids": [5, 6], "labels": [1.0, 0.0, 1.0]}, "multi_label", {}),
        ({"input_ids": [5, 6], "start_positions": 0, "end_positions": 1}, "question_answering", {}),
        (
            {"chosen_input_ids": [5, 6], "chosen_labels": [-100, 6], "chosen_logps": [0.0, -0.5]}
            | {"rejected_input_ids": [5, 7, 8], "rejected_labels": [-100, 7, 8], "rejected_logps": [0.0, -1.0, -2.0]},
            "preference",
            {},
        ),
    ],
)
def test_each_kind(prepare, given_as, form, record, kind, options):
    store = prepare(given_as(form, [record]), **options)
    assert (store.schema.kind, lists_of(store)) == (kind, [record])
    tw.verify(store)


@pytest.mark.parametrize("form", ["dicts", "parquet"])
def test_negatives_as_lists_of_ids(prepare, given_as, form):
    pair = {"query_input_ids": [1], "positive_input_ids": [2, 3]}
    store = prepare(given_as(form, [pair | {"negative_input_ids": [[4], [5, 6]]}, pair]))
    assert lists_of(store) == [
        pair | {"negative_input_ids": [4, 5, 6], "negative_lengths": [1, 2]},
        pair | {"negative_input_ids": [], "negative_lengths": []},
    ]


def test_classes_by_name_or_from_a_dataset(prepare):
    store = prepare([{"input_ids": [5], "label": name} for name in ("pos", "neg")])
    assert (store.classes, [row["labels"] for row in store]) == (("neg", "pos"), [1, 0])
    dataset = datasets.Dataset.from_list([{"input_ids": [5], "label": 1}])
    store = prepare(dataset.cast_column("label", datasets.ClassLabel(names=["z", "a"])))
    assert (store.classes, store[0]["labels"]) == (("z", "a"), 1)
    with pytest.raises(tw.DataError, match="labels holds 1, and there are 1 classes"):
        prepare(dataset, classes=["only"])


@pytest.mark.parametrize("form", ["dicts", "parquet"])
def test_a_single_number_is_no_list_of_ids(prepare, given_as, gpt2, form):
    store = prepare(given_as(form, [{"text": "Hello", "input_ids": 7}]))
    assert gpt2.decode(store[0]["input_ids"]) == "Hello<|endoftext|>"


def test_an_empty_dataset_has_no_record(prepare):
    with pytest.raises(tw.DataError, match="there is no record"):
        prepare(datasets.Dataset(table_of(ROLLOUTS)[:0]))


def test_naming_a_field_tokenizes_the_text_again(prepare, gpt2):
    store = prepare([{"text": "Hello", "input_ids": [1, 2]}], fields={"text": "text"})
    assert gpt2.decode(store[0]["input_ids"]) == "Hello<|endoftext|>"


@pytest.mark.parametrize("form", FORMS)
def test_a_rerun_does_nothing_and_an_append_must_agree(given_as, tmp_path, gpt2, form):
    for _ in range(2):
        assert len(tw.prepare(given_as(form, ROLLOUTS), tmp_path / "store", gpt2)) == 2
    assert lists_of(tw.prepare(ROLLOUTS[:1], tmp_path / "store", gpt2, append=True)) == [*ROLLOUTS, ROLLOUTS[0]]
    for record, message in ((changed(adv=None), "has no adv"), (changed(w=[1, 2, 3]), "a value of w for each token")):
        with pytest.raises(tw.DataError, match=message):
            tw.prepare([record], tmp_path / "store", gpt2, append=True)


def test_a_store_of_text_is_added_to_as_text(tmp_path, gpt2):
    tw.prepare([{"text": "a"}], tmp_path, gpt2)
    store = tw.prepare([{"text": "a", "input_ids": [1, 2]}], tmp_path, gpt2, append=True)
    assert lists_of(store)[0] == lists_of(store)[1]


ANSWERED = {"prompt": "Who?", "completion": " You."}
KEPT = {"id": "007", "reward": 0.1, "n": 2**60, "list": [0.5, 0.25, 1.0], "json": ["a", 1]}


@pytest.mark.parametrize(
    ("record", "options"),
    [
        ({"text": "a b"}, {}),
        (ANSWERED, {}),
        (ANSWERED | {"label": False}, {}),
        ({"prompt": "Who?", "chosen": " You.", "rejected": " Not me."}, {}),
        ({"prompt": "Who?"}, {"task": "prompts"}),
        ({"text": "a", "text_pair": "b", "label": "good"}, {"classes": ["good", "bad"]}),
        ({"text": "a", "label": 1}, {"classes": ["1", "2"]}),
        ({"text": "a", "score": 2}, {}),
        ({"text": "a", "text_pair": "b"}, {}),
        ({"tokens": ["a", "b"], "tags": ["O", "B"]}, {}),
        ({"text": "a b", "spans": [[2, 3, "x"]]}, {}),
        ({"source": "a", "target": "b"}, {}),
        ({"source": "a", "target": "b"}, {"task": "prefix_lm"}),
        ({"query": "a", "pos": ["b"], "neg": ["c", "d e"], "pos_scores": [1], "neg_scores": [0, 0.5]}, {}),
        ({"input_ids": [10, 11], "depth": [0, 1], "top": [[0.5, 1], [2, 3]]}, {"align": {"depth": "input"}}),
    ],
    ids=lambda value: "-".join(value),
)
def test_our_own_parquet_comes_back_whole(tmp_path, record, options):
    tok = tokenizer("roberta")
    store = tw.prepare([record | KEPT] * 2, tmp_path / "store", tok, keep=list(KEPT), **options)
    tw.convert(store, tmp_path / "a.parquet", to="parquet")
    again = tw.prepare(tmp_path / "a.parquet", tmp_path / "again", tok)
    assert (again.schema, lists_of(again), again.fingerprint) == (store.schema, lists_of(store), store.fingerprint)


def test_our_own_parquet_names_its_tokenizer_and_classes(prepare, tmp_path, gpt2):
    for name, label in (("a", "good"), ("b", "bad")):
        tw.convert(prepare([{"text": "a", "label": label}]), tmp_path / f"{name}.parquet", to="parquet")
    swapped = json.loads(gpt2.files["tokenizer.json"])
    swapped["model"]["vocab"] |= {"!": 1, '"': 0}
    for other in (tokenizer("roberta"), tw.Tokenizer(gpt2.files | {"tokenizer.json": json.dumps(swapped).encode()})):
        with pytest.raises(tw.DataError, match=r"a\.parquet, row 1: these ids were made by another tokenizer"):
            tw.prepare(tmp_path / "a.parquet", tmp_path / "other", other, on_error="skip")
    with pytest.raises(tw.DataError, match=r"b\.parquet, row 1: these rows' classes are not the store's"):
        prepare(f"{tmp_path}/*.parquet")


def test_our_own_parquet_keeps_its_template(prepare, tmp_path, gpt2):
    chat = {"messages": [{"role": "user", "content": "Who?"}, {"role": "assistant", "content": "You."}]}
    stores = []
    for name in ("chatml", "alpaca"):
        tw.convert(prepare([chat], chat_template=name), tmp_path / f"{name}.parquet", to="parquet")
        tw.prepare(tmp_path / f"{name}.parquet", tmp_path / name, GPT2)
        stores.append(tw.prepare([{"input_ids": [5, 6], "labels": [-100, 6]}], tmp_path / name, GPT2, append=True))
    with pytest.raises(tw.DataError, match="another template"):
        tw.mix(stores)
    with pytest.raises(tw.DataError, match=r"chatml\.parquet, row 1: these chats have another template"):
        tw.prepare(tmp_path / "chatml.parquet", tmp_path / "alpaca", GPT2, append=True)


@pytest.mark.parametrize("name", ["chat", "spans"])
def test_the_first_releases_parquet_comes_back_whole(tmp_path, name):
    store = tw.Store.open(ROOT / "tests/fixtures/format-1" / name)
    again = tw.prepare(store.path.with_suffix(".parquet"), tmp_path, store.tokenizer_path)
    np.testing.assert_equal((again.schema, list(again)), (store.schema, list(store)))


def test_the_command(given_as, tmp_path):
    path = given_as("jsonl", [record | {"id": "7", "note": "a"} for record in ROLLOUTS])
    said = run("prepare", path, "--out", tmp_path / "s", "--tokenizer", GPT2, "--align", "adv=input", "--keep", "id")
    assert "Recognised tokenized chat records: input_ids, labels, adv, top_ids. Not used: note." in said
    assert "Kept id as strings." in said and tw.Store.open(tmp_path / "s").schema.fields["adv"].align == "input"
