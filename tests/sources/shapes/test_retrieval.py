"""A query with its passages, from each tool's files to a batch."""

import json
import re

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import tokenway as tw
from tests.text.stand_ins import original, tokenizer

QUERY, GOOD, BAD = (
    "what is a cod?",
    "A fish of cold seas.",
    ["A cow eats grass.", "No", "Paris is in France, they say."],
)


def ids(text):
    return original(tokenizer("bert")).encode(text).ids


def lists_of(row):
    ends = np.cumsum(row["negative_lengths"])
    negatives = [part.tolist() for part in np.split(row["negative_input_ids"], ends)[:-1]]
    return [row["query_input_ids"].tolist(), row["positive_input_ids"].tolist(), *negatives]


@pytest.fixture
def prepare(tmp_path):
    return lambda inputs, **options: tw.prepare(inputs, tmp_path / "s", tokenizer("bert"), overwrite=True, **options)


@pytest.mark.parametrize(
    ("record", "negatives", "options"),
    [
        ({"anchor": QUERY, "positive": GOOD}, 0, {}),
        ({"Query": QUERY, "Positive": GOOD, "Negative": BAD[0], "id": 7}, 1, {}),
        (
            {"question": QUERY, "positive": GOOD, "negative_10": BAD[2], "negative_1": BAD[0], "negative_2": BAD[1]},
            3,
            {},
        ),
        ({"query": QUERY, "positive": GOOD, "negative_1": BAD[0], "negative_2": None, "negative_3": ""}, 1, {}),
        ({"query": QUERY, "pos": [GOOD], "neg": BAD, "type": "normal"}, 3, {}),
        ({"query": QUERY, "pos": [GOOD], "neg": []}, 0, {}),
        ({"query": "a cod?", "prompt": "what is ", "pos": [GOOD], "neg": BAD[:2]}, 2, {}),
        ({"query": QUERY, "answer": GOOD, "negative": BAD[0]}, 1, {"task": "retrieval"}),
        ({"anchor": QUERY, "answer": GOOD}, 0, {"task": "retrieval"}),
        ({"text": QUERY, "positive": GOOD}, 0, {"task": "retrieval"}),
        ({"sentence1": QUERY, "sentence2": GOOD}, 0, {"task": "retrieval"}),
        ({"q": QUERY, "doc": GOOD, "hard": BAD}, 3, {"fields": {"query": "q", "positive": "doc", "negative": "hard"}}),
    ],
)
def test_every_spelling(prepare, tmp_path, record, negatives, options):
    pq.write_table(pa.Table.from_pylist([record]), tmp_path / "a.parquet")
    for inputs in ([record], tmp_path / "a.parquet"):
        assert list(map(lists_of, prepare(inputs, **options))) == [list(map(ids, [QUERY, GOOD, *BAD[:negatives]]))]


def test_every_format(prepare, tmp_path):
    records = [{"query": QUERY, "pos": [GOOD], "neg": BAD}, {"query": "why?", "pos": ["Because."], "neg": []}]
    expected = [list(map(ids, [QUERY, GOOD, *BAD])), [ids("why?"), ids("Because.")]]
    dataset = datasets.Dataset.from_list(records)
    dataset.to_parquet(tmp_path / "a.parquet")
    dataset.to_json(tmp_path / "a.jsonl")
    cells = [{name: json.dumps(value) if name != "query" else value for name, value in one.items()} for one in records]
    datasets.Dataset.from_list(cells).to_csv(tmp_path / "a.csv")
    rows = ["anchor\tpositive\tnegative_1\tnegative_2\tnegative_3", "\t".join([QUERY, GOOD, *BAD]), "why?\tBecause."]
    (tmp_path / "a.tsv").write_text("\n".join(rows))
    for inputs in (dataset, *sorted(tmp_path.glob("a.*"))):
        assert list(map(lists_of, prepare(inputs))) == expected, inputs


def test_each_positive_gets_a_row_with_its_own_score(prepare):
    records = [
        {"query": "why?", "pos": ["Because."], "neg": [], "pos_scores": [1], "neg_scores": [], "id": "a"},
        {
            "query": QUERY,
            "pos": [GOOD, "Food."],
            "neg": BAD[:2],
            "pos_scores": [9, 8.5],
            "neg_scores": [2, -1],
            "id": "b",
        },
    ]
    store = prepare(records, keep="id")
    assert list(map(lists_of, store))[1:] == [list(map(ids, [QUERY, good, *BAD[:2]])) for good in (GOOD, "Food.")]
    assert [(row["positive_score"], row["negative_scores"].tolist(), row["id"]) for row in store] == [
        (1, [], "a"),
        (9, [2, -1], "b"),
        (8.5, [2, -1], "b"),
    ]
    assert store.manifest.notes == {"split into a row for each positive": 1} and store.source(2).line == 2
    tw.verify(store)


def test_empty_lists_of_scores_are_no_scores(prepare):
    store = prepare([{"query": QUERY, "pos": [GOOD], "neg": BAD, "pos_scores": [], "neg_scores": []}])
    assert len(store) == 1 and "positive_score" not in store.schema.fields


@pytest.mark.parametrize("name", ["scores", "score"])
def test_one_list_of_scores_starts_with_the_positives(prepare, name):
    (row,) = prepare([{"anchor": QUERY, "positive": GOOD, "negative_1": "a", "negative_2": "b", name: [3, 2, 1]}])
    assert (row["positive_score"], row["negative_scores"].tolist()) == (3, [2, 1])


SOUND = {"query": QUERY, "pos": [GOOD], "neg": BAD[:1]}


@pytest.mark.parametrize(
    ("records", "message"),
    [
        ([SOUND, SOUND | {"pos": []}], "record 2: the record has no positive"),
        ([SOUND | {"query": " "}], "the record has no query"),
        ([SOUND, SOUND | {"neg": ["a", ""]}], "record 2: the list in negative holds an empty passage"),
        ([SOUND, SOUND | {"neg": ["a", "\ud800"]}], "record 2: "),
        ([SOUND | {"neg": [{"title": "a"}]}], "the negative is {'title': 'a'}"),
        ([SOUND | {"pos_scores": [1], "neg_scores": [1, 2]}], "the negative scores are [1, 2], for 1 passages"),
        ([SOUND | {"pos_scores": [1]}], "the negative scores are [], for 1 passages"),
        ([SOUND, SOUND | {"scores": [2, 1]}], "record 2: this record has scores, but the first had none"),
        ([{"query": QUERY, "positive": BAD[0], "label": 0}], "for retrieval or for passages that its label"),
        ([{"query": QUERY, "positive": [GOOD, *BAD], "labels": [1, 0, 0, 0]}], "for retrieval or for passages"),
        ([{"query": QUERY, "neg": BAD}], "negatives but no positive"),
    ],
)
def test_what_is_unsound_or_ambiguous_is_named(prepare, records, message):
    with pytest.raises(tw.DataError, match=re.escape(message)):
        prepare(records)


def test_a_list_that_python_printed_is_not_taken_for_a_passage(prepare, tmp_path):
    (tmp_path / "a.csv").write_text("query,pos\nwhy?,\"['a', 'b']\"\n")
    with pytest.raises(tw.DataError, match=r"a\.csv:2: the list in positive is a string that is not JSON"):
        prepare(tmp_path / "a.csv")


def test_labels_named_positive_and_negative_make_no_header(prepare, tmp_path):
    (tmp_path / "a.csv").write_text("text,first,second\ngood,positive,negative\n")
    assert len(prepare(tmp_path / "a.csv", ignore=["first", "second"])) == 1
    assert len(prepare(tmp_path / "a.csv", task="text")) == 1


def test_each_passage_is_truncated_alone(prepare):
    (row,) = prepare([{"query": QUERY, "pos": [GOOD], "neg": BAD}], max_length=5, overflow="truncate")
    assert lists_of(row) == [[*ids(text)[:-1][:4], 102] for text in (QUERY, GOOD, *BAD)]


def test_from_file_to_batch(prepare, tmp_path):
    records = [{"query": QUERY, "pos": [GOOD], "neg": BAD}, {"query": "why?", "pos": ["Because."], "neg": ["So."]}]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, records)))
    (batch,) = tw.Loader(prepare(tmp_path / "a.jsonl"), 2, shuffle=False)
    for name, texts in (("query", [QUERY, "why?"]), ("positive", [GOOD, "Because."]), ("negative", [*BAD, "So."])):
        rows = zip(batch[f"{name}_input_ids"], batch[f"{name}_attention_mask"], strict=True)
        assert [row[mask == 1].tolist() for row, mask in rows] == list(map(ids, texts))
