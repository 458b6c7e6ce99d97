import json

import numpy as np
import pytest
import scipy.stats

import tokenway as tw
from tests.stores import schema_of, write_store


def run_model(tmp_path, kind, labels, logits, name="input_ids_{}_0.bin", classes=None, dtype="float32", **options):
    """Exports rows whose first id is their number plus one, and answers each with its `logits`; filler with NaN."""
    lengths = [len(label) if kind == "tagging" else 1 + row % 4 for row, label in enumerate(labels)]
    rows = [{"input_ids": [row + 1] * lengths[row], "labels": label} for row, label in enumerate(labels)]
    out, outputs = tmp_path / "export", tmp_path / "outputs"
    store = write_store(tmp_path / "store", rows, schema_of(kind, classes=classes))
    tw.export(store, out, **{"length": 8, "batch_size": 4, "format": "npy"} | options)
    table = np.array([np.full_like(logits[0], np.nan, float), *logits], dtype)
    for path in out.rglob("input_ids_*.npy"):
        answer, file = table[np.load(path)[:, 0]], outputs / name.format(path.stem.rpartition("_")[2])
        file.parent.mkdir(parents=True, exist_ok=True)
        np.save(file, np.asfortranarray(answer)) if name.endswith(".npy") else answer.tofile(file)
    return out, outputs


@pytest.mark.parametrize("name", ["input_ids_{}_0.bin", "input_ids_{}_0.npy", "2024_1_1/input_ids_{}_output_0.bin"])
def test_two_classes(tmp_path, name, command):
    folders = run_model(tmp_path, "classification", [1, 1, 1, 0, 0, 0, 0], np.eye(2)[[1, 1, 0, 1, 1, 0, 0]], name)
    report = json.loads(command("score", *folders, "--json"))
    assert (report["rows"], report["correct"], report["accuracy"]) == (7, 4, 4 / 7)
    assert (report["f1"], report["matthews_correlation"]) == pytest.approx((4 / 7, 2 / 12))
    assert "accuracy              0.5714" in command("score", *folders)


def test_rows_with_no_label_are_predicted_and_counted_but_not_scored(tmp_path):
    folders = run_model(tmp_path, "classification", [0, -100, 1], np.eye(2)[[0, 1, 0]], classes=("a", "b"))
    report = tw.score(*folders, predictions=tmp_path / "lines")
    assert (report["rows"], report["unlabelled_rows"], report["accuracy"]) == (3, 1, 0.5)
    line = json.loads((tmp_path / "lines").read_text().splitlines()[1])
    assert line == {"row": 1, "prediction": 1, "prediction_name": "b"}


def test_one_error_in_two_rows_is_a_half(tmp_path):
    folders = run_model(tmp_path, "classification", [0, 1], np.eye(2)[[0, 0]], classes=("a", "b"), batch_size=1)
    assert [tw.score(*folders)[key] for key in ("accuracy", "f1", "matthews_correlation")] == [0.5, 0, 0]
    assert tw.score(*folders, positive="a")["f1"] == 2 / 3


@pytest.mark.parametrize("names", [("1", "0"), ("1", "-1"), ("Yes", "No"), ("positive", "negative"), ("true", "false")])
def test_f1_is_of_the_class_that_says_yes_whatever_its_number(tmp_path, names):
    folders = run_model(tmp_path, "classification", [0, 1], np.eye(2)[[0, 0]], classes=names, batch_size=1)
    report = tw.score(*folders)
    assert (report["positive_class"], report["f1"]) == (names[0], 2 / 3)


def test_many_classes_through_buckets_and_a_shuffle(tmp_path):
    generator, names = np.random.default_rng(0), tuple("abcde")
    labels = generator.integers(0, 5, 61)
    logits = generator.normal(size=(61, 5)) + np.eye(5)[labels]
    folders = run_model(
        tmp_path, "classification", labels, logits, classes=names, length=None, buckets=[2, 4], shuffle=True
    )
    report, found = tw.score(*folders, predictions=tmp_path / "rows.jsonl"), logits.argmax(axis=1)
    true, guessed = (np.eye(5)[classes] for classes in (labels, found))
    assert report["accuracy"] == np.mean(found == labels)
    assert report["f1"] == pytest.approx(np.mean(2 * (true * guessed).sum(axis=0) / (true + guessed).sum(axis=0)))
    centred = [(table - table.mean(axis=0)).ravel() for table in (true, guessed)]
    assert report["matthews_correlation"] == pytest.approx(np.corrcoef(*centred)[0, 1])
    lines = [json.loads(line) for line in (tmp_path / "rows.jsonl").read_text().splitlines()]
    assert [(one["row"], one["prediction"], one["label_name"]) for one in lines] == [
        (row, found[row], names[labels[row]]) for row in range(61)
    ]


def test_regression(tmp_path):
    labels, found = [0.5, 2.0, 2.0, 4.5, 1.0], [1.0, 1.0, 3.0, 4.0, -1.0]
    report = tw.score(*run_model(tmp_path, "regression", labels, found))
    assert report["pearson"] == pytest.approx(scipy.stats.pearsonr(labels, found).statistic)
    assert report["spearman"] == pytest.approx(scipy.stats.spearmanr(labels, found).statistic)
    assert report["mean_squared_error"] == pytest.approx(1.3)


@pytest.mark.parametrize(
    ("true", "found", "precision", "recall"),
    [
        (["B-a I-a O B-b"], ["B-a I-a O B-b"], 1, 1),
        (["B-a I-a O B-b"], ["B-a O O B-b"], 1 / 2, 1 / 2),
        (["B-a I-a B-a"], ["I-a I-a I-b"], 1 / 2, 1 / 2),
        (["B-a - I-a"], ["B-a B-b I-a"], 1, 1),
        (["O B-a", "I-a O"], ["O B-a", "O O"], 1, 1 / 2),
        (["B-a E-a S-a"], ["B-a E-a I-a"], 1, 1),
        (["B-a B-a"], ["O O"], 0, 0),
    ],
)
def test_entities(tmp_path, true, found, precision, recall):
    """A dash is a word's later token, which has no label."""
    names = ("O", "B-a", "I-a", "E-a", "S-a", "B-b", "I-b")
    labels = [[-100 if tag == "-" else names.index(tag) for tag in row.split()] for row in true]
    logits = [np.eye(7)[[names.index(tag) for tag in (row.split() + ["B-b"] * 8)[:8]]] for row in found]
    report = tw.score(*run_model(tmp_path, "tagging", labels, logits, classes=names))
    assert (report["precision"], report["recall"]) == (precision, recall)
    assert report["f1"] == pytest.approx(2 * precision * recall / (precision + recall or 1))


@pytest.mark.parametrize("kind", ["sentences", "classification"])
def test_rows_with_no_labels_get_predictions(tmp_path, kind):
    folders = run_model(tmp_path, kind, [-1, -1], np.eye(3)[[2, 1]])
    with pytest.raises(tw.DataError, match="no labels"):
        tw.score(*folders, num_classes=3)
    with pytest.raises(tw.DataError, match="num_classes"):
        tw.score(*folders, predictions=tmp_path / "rows.jsonl")
    with pytest.raises(tw.DataError, match="is a folder"):
        tw.score(*folders, predictions=tmp_path, num_classes=3)
    tw.score(*folders, predictions=tmp_path / "rows.jsonl", num_classes=3)
    assert (tmp_path / "rows.jsonl").read_text() == '{"row":0,"prediction":2}\n{"row":1,"prediction":1}\n'


@pytest.mark.parametrize("logit", [np.inf, -np.inf])
def test_logits_that_overflowed_are_not_scored(tmp_path, logit):
    with pytest.raises(tw.DataError, match="row 1 is not a number"):
        tw.score(*run_model(tmp_path, "classification", [0, 1], np.array([[1, 0], [logit, logit]])))


def test_dropped_rows_are_reported(tmp_path):
    report = tw.score(
        *run_model(tmp_path, "classification", [0, 1, 0, 1], np.eye(2)[[0] * 4], length=3, overflow="drop")
    )
    assert (report["rows"], report["dropped_rows"]) == (3, 1)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("input_ids_1_0.bin", None, "batch 1 is missing"),
        ("input_ids_1_0.bin", np.zeros(7, "f4"), "has 28 bytes"),
        ("input_ids_0_0.bin", np.zeros(16, "f4"), "has 64 bytes"),
        ("input_ids_2_0.bin", np.zeros(8, "f4"), "the export has 2 batches"),
        ("input_ids_1_output_0.bin", np.zeros(8, "f4"), "the same batch"),
        ("input_ids_1_0.bin", np.full(8, np.nan, "f4"), "row 4 is not a number"),
        ("../export/labels.bin", np.zeros(4, "i8"), "not of the size"),
    ],
)
def test_a_wrong_output_is_an_error(tmp_path, name, change, message):
    out, outputs = run_model(tmp_path, "classification", [0, 1, 0, 1, 0], np.eye(2)[[0] * 5])
    (outputs / name).unlink() if change is None else change.tofile(outputs / name)
    with pytest.raises(tw.DataError, match=message):
        tw.score(out, outputs, predictions=tmp_path / "rows.jsonl")
    assert not (tmp_path / "rows.jsonl").exists()


def test_a_wrong_npy_is_an_error(tmp_path):
    out, outputs = run_model(tmp_path, "classification", [0, 1], np.eye(2), "input_ids_{}_0.npy")
    for array, message in ((np.zeros((2, 4)), r"shape \[2, 4\]"), (np.array([None]), "holds object")):
        np.save(outputs / "input_ids_0_0.npy", array)
        with pytest.raises(tw.DataError, match=message):
            tw.score(out, outputs)


def test_another_dtype_or_width_must_be_named(tmp_path):
    folders = run_model(tmp_path, "classification", [0, 1], np.eye(3)[[0, 2]], dtype="float16")
    with pytest.raises(tw.DataError, match="num_classes"):
        tw.score(*folders, dtype="float16")
    assert tw.score(*folders, dtype="float16", num_classes=3)["accuracy"] == 0.5
