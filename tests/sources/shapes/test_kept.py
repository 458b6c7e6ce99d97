"""A kept field gives back the values that it was given, and no two of them become one."""

import csv
import decimal
import json
import math
import re

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tokenway as tw
from tokenway.sources.shapes.kept import Kept, SeenValues

HUGE = 10**29


def plain(value):
    return value.tolist() if isinstance(value, np.ndarray) else value


def kept_in(store):
    return [plain(row["x"]) for row in store]


def write(path, values):
    records = [{"text": "a", "x": value} for value in values]
    if path.suffix == ".csv":
        with path.open("w", newline="") as file:
            csv.writer(file).writerows([("text", "x"), *(("a", value) for value in values)])
    elif path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(records), path)
    else:
        path.write_text(json.dumps(records) if path.suffix == ".json" else "\n".join(map(json.dumps, records)))
    return path


@pytest.fixture
def prepare(tmp_path, gpt2):
    def prepare(name, values, **options):
        inputs = write(tmp_path / name, values) if name else [{"text": "a", "x": value} for value in values]
        return tw.prepare(inputs, tmp_path / "store", gpt2, keep="x", **options)

    return prepare


@pytest.mark.parametrize("name", [None, "a.jsonl", "a.json"])
@pytest.mark.parametrize(
    "values",
    [
        ["1.10", "1.1"],
        ["18", "19"],
        [18, 2**62],
        [18, "18"],
        [1, True, "1"],
        [0.1, math.inf, -math.inf],
        [[0.1, 0.2], []],
        [[1, 2**62], [3]],
        [[0.5, -math.inf]],
        [[1], "[1]", None],
        [["a", "b"], []],
        [[HUGE], [HUGE + 1]],
        [[[1, 2], [3]], [{"a": None}]],
        ["\ud800", "\\ud800"],
    ],
    ids=ascii,
)
def test_json_values_come_back_as_they_were(prepare, name, values):
    assert repr(kept_in(prepare(name, values))) == repr(values)


@pytest.mark.parametrize("name", [None, "a.jsonl", "a.json", "a.csv"])
@pytest.mark.parametrize("values", [[HUGE, HUGE + 1], [2**53 + 1, 0.5], [2**64, 1]], ids=str)
def test_numbers_that_no_dtype_holds_become_their_digits(prepare, name, values):
    assert kept_in(prepare(name, values)) == list(map(str, values))


@pytest.mark.parametrize("values", [["1.10", "1.1"], ["18"], [[0.1, 0.2], []], [["a"], ["b", "c"]]], ids=str)
def test_a_table_with_types_keeps_them(prepare, values):
    assert kept_in(prepare("a.parquet", values)) == values


@pytest.mark.parametrize(
    ("cells", "numbers"),
    [
        (["18", " -3"], [18, -3]),
        (["1", "0.5", "1E-05"], [1.0, 0.5, 1e-5]),
        (["1.0", "0.25"], [1.0, 0.25]),
        (["1.00", "0.50", "0.25"], [1.0, 0.5, 0.25]),
        (["5E-01", "1.25E+00"], [0.5, 1.25]),
        (["0.00001", "2"], [1e-5, 2.0]),
        (["1.000000000000000056e-01"], [0.1]),
        (["1.5", "2", "1e-3", "0.10", "1.5"], [1.5, 2.0, 0.001, 0.1, 1.5]),
        (["01.02", "11.3"], None),
        (["1.10", "1.1"], None),
        (["1", "1.0"], None),
        (["7", "007"], None),
        (["0", "-0"], None),
        (["1000", "1e3"], None),
        (["0.10000000000000000001", "0.10000000000000000002"], None),
        (["1e999", "2e999"], None),
    ],
    ids=str,
)
def test_cells_are_numbers_unless_two_would_become_one(prepare, cells, numbers):
    assert repr(kept_in(prepare("a.csv", cells))) == repr(numbers or cells)


def test_cells_in_mixed_spellings_take_more_of_any(prepare):
    prepare("a.csv", ["1.5", "2", "0.10"])
    assert kept_in(prepare("b.csv", ["1e-3", "3.0"], append=True)) == [1.5, 2, 0.1, 0.001, 3]


def test_cells_are_judged_across_shards_and_spools(prepare):
    cells = ["1.1", *(["2.5"] * 100_000), "1.10"]
    store = prepare("a.csv", cells, workers=1)
    assert len(store.manifest.shards) > 1 and (store[0]["x"], store[-1]["x"]) == ("1.1", "1.10")


@pytest.mark.parametrize(
    ("name", "first", "fits", "merges"),
    [("csv", ["0.5"], ["1.0", "1.1"], "1.10"), ("jsonl", [18], [19], "18"), ("jsonl", ["18"], ["19"], 18)],
)
def test_an_append_merges_nothing_either(prepare, name, first, fits, merges):
    prepare(f"a.{name}", first)
    assert list(map(str, kept_in(prepare(f"b.{name}", fits, append=True)))) == list(map(str, first + fits))
    with pytest.raises(tw.DataError, match=rf"c\.{name}:\d: .*'x'.*{re.escape(repr(merges))}"):
        prepare(f"c.{name}", [merges], append=True)


@pytest.mark.parametrize(
    ("first", "more", "expected"),
    [([18], ["19"], [18, 19]), ([0.5], ["1.5", 2], [0.5, 1.5, 2]), (["a"], [[1], 2], ["a", "[1]", "2"])],
)
def test_a_store_that_recorded_no_forms_takes_what_it_took_before(prepare, first, more, expected):
    path = prepare("a.jsonl", first).path / "tokenway.json"
    manifest = json.loads(path.read_text())
    del manifest["recognised"]["kept"]
    path.write_text(json.dumps(manifest))
    assert kept_in(prepare("b.jsonl", more, append=True)) == expected


def test_a_value_that_is_not_plain_data_is_refused(prepare):
    with pytest.raises(tw.DataError, match=r"record 2: the kept field 'x'.*Decimal"):
        prepare(None, [1, decimal.Decimal(2)])


NUMBERS = st.integers(-(2**70), 2**70) | st.integers(0, 2) | st.floats(allow_nan=False) | st.sampled_from([0.5, 1.0])
VALUES = st.recursive(st.booleans() | NUMBERS, lambda inner: st.lists(inner, max_size=2), max_leaves=3)
CELLS = st.from_regex(r"[-+]?[01]{1,2}(\.[01]{0,2})?(e-?0?1)?", fullmatch=True)


def stored(values, are_cells):
    seen = SeenValues()
    seen.add(values, are_cells=are_cells)
    kept = Kept.choose("x", seen)
    return [row.tobytes() for row in kept.column("x", values, are_cells=are_cells)]


@settings(derandomize=True, database=None, deadline=None, max_examples=300)
@given(VALUES, VALUES, st.booleans(), st.lists(CELLS, min_size=2, max_size=4, unique=True))
def test_different_values_are_stored_differently(first, second, as_text, cells):
    second = json.dumps(first) if as_text else second
    assert first == second or len(set(stored([first, second], False))) == 2
    assert len(set(stored(cells, True))) == len(cells)
