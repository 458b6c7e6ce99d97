"""What an earlier release stored opens whole. These files are never rewritten."""

import json
import shutil

import pytest

import tokenway as tw
from tests.conftest import ROOT
from tests.store.made_up import plain

FORMAT_1 = ROOT / "tests/fixtures/format-1"
FORMAT_2 = ROOT / "tests/fixtures/format-2"
VIEWS = {
    "store": lambda store: store,
    "pack": lambda store: tw.pack(store, 10),
    "windows": lambda store: tw.windows([{"input_ids": row["input_ids"]} for row in store], 4),
    "mix": lambda store: tw.mix([store, tw.subset(store, [0, 1])], [0.5, 0.5]),
}


@pytest.mark.parametrize("name", ["chat", "spans"])
def test_a_store_of_format_1(name):
    store = tw.Store.open(FORMAT_1 / name)
    tw.verify(store)
    rows = [{field: value.tolist() for field, value in row.items()} for row in store]
    assert rows == json.loads((FORMAT_1 / "rows.json").read_text())[name]
    assert tw.Store.open(store.path, **store.options).fingerprint == store.fingerprint
    assert store.source(len(store) - 1).line == len(store)
    assert "one" in tw.Tokenizer.load(store.tokenizer_path).decode(store[0]["input_ids"])
    assert (store.classes, tw.stats(store)["rejected"]) == ((None, 1) if name == "chat" else (("a", "b"), 0))


@pytest.mark.parametrize("name", VIEWS)
def test_a_loader_state_of_format_1(name):
    saved = json.loads((FORMAT_1 / "loader-states.json").read_text())[name]
    loader = tw.Loader(VIEWS[name](tw.Store.open(FORMAT_1 / "chat")), 1, seed=3)
    loader.load_state_dict(saved["state"])
    assert [batch["input_ids"].tolist() for batch in loader] == saved["rest"]


def test_the_fingerprints_that_saved_states_hold():
    expected = json.loads((FORMAT_1 / "fingerprints.json").read_text())
    assert {name: tw.Store.open(FORMAT_1.parent / name, combine=True).fingerprint for name in expected} == expected


def test_a_store_of_format_1_is_appended_to(tmp_path):
    old = tw.Store.open(shutil.copytree(FORMAT_1 / "chat", tmp_path / "store"))
    before = plain(old)
    records = [{"question": "four", "answer": "one", "id": "four-one", "reward": 9}]
    options = {"keep": ["id", "reward"], "chat": True, "on_error": "skip", "append": True}
    store = tw.prepare(records, old.path, old.tokenizer_path, **options)
    tw.verify(store)
    added = {"input_ids": [3, 8, 4, 5, 2], "labels": [-100, -100, -100, 5, 2], "id": "four-one", "reward": 9}
    assert plain(store) == [*before, added] and store.manifest.counts["rejected"] == 1


@pytest.mark.parametrize("name", ["chat", "spans"])
def test_parquet_of_the_first_release(name):
    table, store = tw.Store.open(FORMAT_1 / f"{name}.parquet"), tw.Store.open(FORMAT_1 / name)
    assert plain(table) == plain(store)
    assert (table.schema.kind, table.classes, table.pad_id) == (name, store.classes, 2)


@pytest.mark.parametrize("kind", ["classification", "regression", "tagging"])
def test_an_export_of_the_first_release_is_scored_and_replaced(tmp_path, kind):
    out = shutil.copytree(FORMAT_1 / "exports" / kind, tmp_path / "out")
    report, expected = tw.score(out, out / "outputs"), json.loads((FORMAT_1 / "exports/scores.json").read_text())[kind]
    assert list(report) == list(expected)
    assert report == {key: pytest.approx(value) if type(value) is float else value for key, value in expected.items()}
    tw.export(FORMAT_1 / "spans", out, 4, inputs="src_tokens")
    assert sorted(path.name for path in out.iterdir()) == ["labels.bin", "manifest.json", "outputs", "src_tokens"]


@pytest.mark.parametrize("name", ["rollouts", "rollouts.parquet", "retrieval"])
def test_a_store_of_format_2(name):
    store, saved = tw.Store.open(FORMAT_2 / name), json.loads((FORMAT_2 / "expected.json").read_text())
    expected = saved[name.removesuffix(".parquet")]
    tw.verify(store)
    assert plain(store) == expected["rows"] and store.vocabulary_digest == saved["vocabulary_digest"]
    batch = next(iter(tw.Loader(store, 2, shuffle=False, layout=expected["layout"])))
    assert {key: batch[key].tolist() for key in expected["batch"]} == expected["batch"]
    assert store.fingerprint == saved["fingerprints"][name]
