"""A label keeps its meaning, and two numberings never meet unnoticed."""

import json

import datasets
import numpy as np
import pytest
import tokenizers

import tokenway as tw
from tests.jobs.prepare.test_reruns import labelled


def records(labels):
    return [{"text": f"row {number}", "label": label} for number, label in enumerate(labels)]


def numbers(store):
    return [row["labels"].tolist() for row in store]


@pytest.fixture
def prepare(tmp_path, gpt2):
    return lambda inputs, out="store", **options: tw.prepare(inputs, tmp_path / out, gpt2, **options)


@pytest.mark.parametrize(
    ("labels", "options", "classes", "expected"),
    [
        (["b", "NA", "a", "-", -1, "-1"], {}, ("a", "b"), [1, -100, 0, -100, -100, -100]),
        ([0, 1, -1, "N/A"], {}, None, [0, 1, -100, -100]),
        (["EU", "NA"], {"classes": ["EU", "NA"]}, ("EU", "NA"), [0, 1]),
        (["+", "-"], {}, ("+", "-"), [0, 1]),
        ([1, -1], {"classes": ["-1", "1"]}, ("-1", "1"), [1, 0]),
        ([1, -1], {"classes": ["0", "1"]}, ("0", "1"), [1, -100]),
        ([0, 1, -1, -1, -1], {"classes": ["bad", "good"]}, ("bad", "good"), [0, 1, -100, -100, -100]),
        ([0, 1, 2], {"classes": ["2", "1", "0"]}, ("2", "1", "0"), [2, 1, 0]),
        (["TRUE", "false", "half-true", True], {}, ("false", "half-true", "true"), [2, 0, 1, 2]),
        (["True", False, 1], {}, None, [1, 0, 1]),
        ([True, 0], {"classes": ["true", "false"]}, ("true", "false"), [0, 1]),
        ([True, False], {"classes": ["no", "yes"]}, ("no", "yes"), [1, 0]),
        (["a", "A"], {"classes": ["A", "a"]}, ("A", "a"), [1, 0]),
        (["A", "A-", "C", "C++"], {}, ("A", "A-", "C", "C++"), [0, 1, 2, 3]),
        ([0, 1, 0.5, 0.25], {}, None, [0, 1, 0.5, 0.25]),
        (["a", "3", "b", 0], {"on_error": "skip"}, None, [3, 0]),
        (["a", "3", "b", 0, "a"], {"on_error": "skip"}, ("a", "b"), [0, 1, 0]),
        ([0, 0.5, 1], {"on_error": "skip"}, None, [0, 1]),
    ],
    ids=str,
)
def test_labels(prepare, labels, options, classes, expected):
    store = prepare(records(labels), **options)
    assert (store.classes, numbers(store)) == (classes, expected)
    assert sum(store.manifest.notes.values()) == expected.count(-100)


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (["Positive", "positive"], "'Positive' and 'positive' differ only in spelling"),
        (["good", "good."], "differ only in spelling"),
        (["not good", "not_good"], "differ only in spelling"),
        ([0, 1, 0.5, 1], "record 3: the label 0.5 .*--task regression"),
        ([1, 2, 3] * 50 + [1.5, 2.5], "record 151: the label 1.5"),
        (["a", "b", 1], "record 3: the label 1 is not one of the classes"),
        ([1, -1], "--classes=-1,1"),
        ([-1, 0, 1] * 5, "--classes=-1,0,1"),
        ([-2, 0, 2], "--classes=-2,0,2"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_labels_with_two_readings_are_refused(prepare, labels, message):
    with pytest.raises(tw.DataError, match=message):
        prepare(records(labels))


def test_a_rejected_rows_label_is_no_class(prepare):
    bad = [{"text": ["list"], "label": "b"}, {"text": "\ud800", "label": "c"}, {"text": "long " * 20, "label": "d"}]
    store = prepare([*records("ae"), *bad], on_error="skip", max_length=10)
    assert (store.classes, numbers(store)) == (("a", "e"), [0, 1])


def test_files_keep_their_class_names_and_are_compared(tmp_path, prepare):
    labelled(["pos", "neg"], [1]).to_parquet(tmp_path / "in/train.parquet")
    labelled(["pos", "neg"], [0]).save_to_disk(tmp_path / "saved")
    labelled(["neg", "pos"], [0]).to_parquet(tmp_path / "in/test.parquet")
    store = prepare([tmp_path / "in/train.parquet", tmp_path / "saved"])
    assert (store.classes, numbers(store)) == (("pos", "neg"), [1, 0])
    with pytest.raises(tw.DataError, match=r"test\.parquet: its classes are \('neg', 'pos'\), but those of .*train"):
        prepare(tmp_path / "in", "other", split="train")
    with pytest.raises(tw.DataError, match="'neg' as class 0, and the store as class 1"):
        prepare(tmp_path / "in/test.parquet", append=True)
    with pytest.raises(tw.DataError, match="'cat' is none of the store's"):
        prepare(labelled(["cat", "dog"], [0]), append=True)


def test_a_datasets_numbers_are_places_even_where_its_names_are_numbers(prepare):
    store = prepare(labelled(["1", "2", "3"], [1, 2]))
    assert (store.classes, numbers(store)) == (("1", "2", "3"), [1, 2])


@pytest.mark.parametrize("outer", [datasets.List, datasets.Sequence, datasets.LargeList])
@pytest.mark.parametrize(("texts", "key"), [({"tokens": [["a", "b"]]}, "ner_tags"), ({"text": ["a b"]}, "labels")])
def test_class_names_inside_a_list(tmp_path, prepare, outer, texts, key):
    dataset = datasets.Dataset.from_dict(texts | {key: [[0, 1]]})
    dataset.cast_column(key, outer(datasets.ClassLabel(names=["O", "B-X", "I-X"]))).to_parquet(tmp_path / "a.parquet")
    store = prepare(tmp_path / "a.parquet")
    assert store.classes == ("O", "B-X", "I-X") and numbers(store) == [[0, 1] if "tokens" in texts else [1, 1, 0]]


def test_numbers_join_named_classes_only_when_told_to(tmp_path, prepare):
    named, numbered = prepare(records("ab")), prepare(records([1, 0]), "numbered")
    with pytest.raises(tw.DataError, match=r"only numbers.*--classes STORE"):
        tw.mix([named, numbered], [1, 1])
    with pytest.raises(tw.DataError, match=r"the label 1 is not one of the classes.*--classes"):
        prepare(records([1, 0]), append=True)
    assert numbers(prepare(records([1, 0]), append=True, classes=named)) == [0, 1, 1, 0]
    (tmp_path / "a.csv").write_text("text,label\na,0\n")
    prepare(tmp_path / "a.csv", "from_csv")
    with pytest.raises(tw.DataError, match="the store has only numbers"):
        prepare(labelled(["pos", "neg"], [0]), "from_csv", append=True)


def test_a_split_that_lacks_a_class_is_not_scored_as_if_it_had_all(tmp_path, prepare):
    tw.export(prepare(records("ac")), tmp_path / "export", length=8, batch_size=2)
    (tmp_path / "out").mkdir()
    np.save(tmp_path / "out/input_ids_0_0.npy", np.eye(3, dtype=np.float32)[[0, 2]])
    with pytest.raises(tw.DataError, match="the model has 3 classes and these rows name 2"):
        tw.score(tmp_path / "export", tmp_path / "out", num_classes=3)


@pytest.mark.parametrize(("labels", "classes"), [([1, -1], ["bad", "good"]), ([1, 0, -1] * 3, ["bad", "fair", "good"])])
def test_naming_the_classes_does_not_make_minus_one_a_missing_label(prepare, labels, classes):
    with pytest.raises(tw.DataError, match="give --classes=-1,"):
        prepare(records(labels), classes=classes)


def test_classes_are_to_be_given_as_the_input_spells_them(prepare):
    with pytest.raises(tw.DataError, match="as the input spells them"):
        prepare(records(["bad"]), classes=["BAD", "GOOD"])


@pytest.mark.parametrize(
    ("of_model", "labels", "options", "classes", "expected", "said"),
    [
        (["NO", "MAYBE", "YES"], ["yes", "no", "maybe"], {}, ("no", "maybe", "yes"), [2, 0, 1], "order of the model"),
        (["NO", "MAYBE", "YES"], ["yes", "maybe"], {}, ("NO", "maybe", "yes"), [2, 1], "order of the model"),
        (["NO", "YES"], ["good", "poor"], {}, ("good", "poor"), [0, 1], "from 0: NO, YES"),
        (["NO", "YES"], ["no", "yes"], {"classes": ["yes", "no"]}, ("yes", "no"), [1, 0], "from 0: NO, YES"),
        (["NO", "YES"], [1, 0], {}, None, [1, 0], "from 0: NO, YES"),
        (["b", "a", "B"], ["a", "b"], {}, ("a", "b"), [0, 1], "from 0: b, a, B"),
        (["LABEL_0", "LABEL_1"], ["b", "a"], {}, ("a", "b"), [1, 0], "2 classes: a, b\nRead"),
    ],
    ids=str,
)
def test_a_classifier_numbers_the_classes(tmp_path, capsys, of_model, labels, options, classes, expected, said):
    model = tmp_path / "model"
    model.mkdir()
    tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0}, "?")).save(str(model / "tokenizer.json"))
    (model / "config.json").write_text(json.dumps({"id2label": dict(reversed(list(enumerate(of_model))))}))
    store = tw.prepare(records(labels), tmp_path / "store", model, **options)
    assert (store.classes, numbers(store)) == (classes, expected)
    assert said in capsys.readouterr().err
