import itertools
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import tokenway as tw
from tests.core.files.test_publish import is_killed
from tests.store.foreign import files
from tests.store.foreign.files import contents
from tests.stores import schema_of, write_store

ROWS = [{"input_ids": [101, *range(200, 200 + row), 102], "labels": row % 3} for row in range(10)]


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return write_store(tmp_path_factory.mktemp("store"), ROWS, schema_of("classification", special_ids=(101, 102)))


def read(out, name, batch, dtype="int64"):
    return np.fromfile(out / name / f"{name}_{batch}.bin", dtype).tolist()


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


def rows_of(out):
    return [bucket["rows"] for bucket in json.loads((out / "manifest.json").read_text())["buckets"]]


@pytest.mark.parametrize("task", ["fairseq_mmap", "fairseq_legacy", "fairseq_sharded"])
@pytest.mark.parametrize("batch_size", [1, 3])
def test_the_bytes_are_those_of_ascends_script_plus_the_rows_it_loses(
    golden, expected, tmp_path, command, task, batch_size
):
    """That script writes `<s>`, the stored ids and then 1s, cut to the length; and each label's id minus 4."""
    options = ("--split", "valid", "--overflow", "cut", "--inputs", "src_tokens", "--length", 8)
    options += ("--open-options", '{"combine": true}')
    assert "cut 2" in command("export", golden / task, "--out", tmp_path, "--batch-size", batch_size, *options)
    rows = [[0, *ids, *[1] * 8][:8] for ids in expected["fairseq_mmap/input0/valid"]["sequences"]]
    rows += [[1] * 8] * (-len(rows) % batch_size)
    batches = np.array(rows, "<i8").reshape(-1, batch_size, 8)
    assert contents(tmp_path / "src_tokens") == {f"src_tokens_{i}.bin": one.tobytes() for i, one in enumerate(batches)}
    labels = [label - 4 for label, _ in expected["fairseq_mmap/label/valid"]["sequences"]]
    assert (tmp_path / "labels.bin").read_bytes() == np.array(labels, "<i8").tobytes()


def test_the_last_batch_is_filled_and_flagged(store, tmp_path):
    done = tw.export(store, tmp_path, length=12, batch_size=4)
    assert (done.batches, done.rows, done.filler_rows) == (3, 10, 2)
    assert names_in(tmp_path) == ["attention_mask", "input_ids", "labels.bin", "manifest.json"]
    assert read(tmp_path, "input_ids", 2)[:24] == [*ROWS[8]["input_ids"], 0, 0, *ROWS[9]["input_ids"], 0]
    assert np.reshape(read(tmp_path, "attention_mask", 2), (4, 12)).sum(axis=1).tolist() == [10, 11, 1, 1]
    assert rows_of(tmp_path) == [[[0, 1, 2, 3], [4, 5, 6, 7], [8, 9, -1, -1]]]
    assert np.fromfile(tmp_path / "labels.bin", "int64").tolist() == [row["labels"] for row in ROWS]


def test_inputs_names_and_dtypes(store, tmp_path, command):
    inputs = "input_ids=ids,segment_ids,position_ids,src_lengths,labels=y,input_mask"
    options = ("--inputs", inputs, "--dtype", "int32,input_mask=float16", "--padding-side", "left", "--pad-id", 7)
    command("export", store.path, "--out", tmp_path, "--length", 4, "--batch-size", 2, "--limit", 2, *options)
    arrays = {
        name: read(tmp_path, name, 0, "int32") for name in ("ids", "segment_ids", "position_ids", "src_lengths", "y")
    }
    assert arrays == {
        "ids": [7, 7, 101, 102, 7, 101, 200, 102],
        "segment_ids": [0] * 8,
        "position_ids": [0, 0, 0, 1, 0, 0, 1, 2],
        "src_lengths": [2, 3],
        "y": [0, 1],
    }
    assert read(tmp_path, "input_mask", 0, "float16") == [0, 0, 1, 1, 0, 1, 1, 1]


def test_npy_and_npz_hold_the_same_arrays(store, tmp_path):
    for format in ("bin", "npy", "npz"):
        tw.export(store, tmp_path / format, 12, 4, format=format)
    for name in ("input_ids", "attention_mask"):
        raw = np.reshape(read(tmp_path / "bin", name, 1), (4, 12))
        assert np.array_equal(np.load(tmp_path / f"npy/{name}/{name}_1.npy"), raw)
        assert np.array_equal(np.load(tmp_path / "npz/inputs/inputs_1.npz")[name], raw)


def test_each_bucket_has_its_own_folder_and_shape(store, tmp_path):
    tw.export(store, tmp_path, batch_size=4, buckets=[16, 4, 1, 64])
    assert rows_of(tmp_path) == [[[0, 1, 2, -1]], [[3, 4, 5, 6], [7, 8, 9, -1]]]
    sizes = {name: len(data) // 8 for name, data in contents(tmp_path).items() if "input_ids" in name}
    assert sizes == {f"length_{length}/input_ids/input_ids_{i}.bin": 4 * length for i, length in enumerate([4, 16, 16])}


def test_overflow_rules(store, tmp_path):
    with pytest.raises(tw.DataError, match=r"row 3: it has 5 tokens, over 4 .*7"):
        tw.export(store, tmp_path / "out", 4)
    assert not (tmp_path / "out").exists()
    assert tw.export(store, tmp_path, 4, overflow="drop")[3:8] == (3, 0, 7, 0, 56)
    for rule, last in (("cut", 202), ("truncate", 102)):
        assert tw.export(store, tmp_path, 4, overflow=rule)[3:8] == (10, 0, 0, 7, 28)
        assert read(tmp_path, "input_ids", 9) == [101, 200, 201, last]


def test_a_stream_is_split_for_calibration(tmp_path):
    tw.export(files.llmc(tmp_path / "a.bin", range(1, 100)), tmp_path / "out", 3, 2, overflow="split", limit=4)
    assert read(tmp_path / "out", "input_ids", 1) == [7, 8, 9, 10, 11, 12] and rows_of(tmp_path / "out") == [
        [[0, 0]] * 2
    ]


def test_a_seeded_sample(store, tmp_path):
    def sample(seed, length=12, **options):
        tw.export(store, tmp_path, length, 5, shuffle=True, seed=seed, limit=5, **options)
        ((rows,),) = rows_of(tmp_path)
        assert np.reshape(read(tmp_path, "attention_mask", 0), (5, -1)).sum(axis=1).tolist() == [r + 2 for r in rows]
        return rows

    assert sample(1) == sample(1) != sample(2) and len(set(sample(1))) == 5
    assert sorted(sample(1, 6, overflow="drop")) == [0, 1, 2, 3, 4]


def test_pairs_and_spans(tmp_path):
    sides = {
        f"{side}_{key}": [[row + shift] for row in range(3)]
        for side, shift in (("chosen", 10), ("rejected", 20))
        for key in ("input_ids", "labels")
    }
    tw.export(files.mindspeed(tmp_path / "a", **sides), tmp_path / "pairs", 1, 2)
    assert [read(tmp_path / "pairs", "input_ids", i) for i in (0, 1)] == [[10, 11, 20, 21], [12, 0, 22, 0]]
    assert np.fromfile(tmp_path / "pairs/labels.bin", "int64").tolist() == [10, 20, 11, 21, 12, 22]
    rows = [{"input_ids": [5, 6, 7], "spans": spans} for spans in ([], [[1, 0, 2], [0, 1, 1]], [[2, 2, 2]])]
    tw.export(write_store(tmp_path / "store", rows, schema_of("spans")), tmp_path / "spans", 4, 2)
    assert np.fromfile(tmp_path / "spans/labels.bin", "int64").tolist() == [1, 1, 0, 2, 1, 0, 1, 1, 2, 2, 2, 2]


def test_many_batches_are_collated_at_once_in_order(tmp_path):
    tw.export(files.megatron(tmp_path / "a", [[row] for row in range(700)]), tmp_path / "out", 512, 48)
    assert [token for i in range(15) for token in read(tmp_path / "out", "input_ids", i)[::512]] == [
        *range(700),
        *[0] * 20,
    ]


def test_a_rerun_leaves_no_stale_file_and_deletes_no_other(store, tmp_path):
    out, mine = tmp_path / "out", {"notes.txt": b"a", "input_ids/mine.bin": b"b", "attention_mask/README": b"c"}
    tw.export(store, out, 12, 1, inputs=["input_ids", "attention_mask", "position_ids"])
    for name, data in mine.items():
        (out / name).write_bytes(data)
    tw.export(store, out, buckets=[4, 12], format="npy")
    assert "mine.bin" in tw.export(store, out, 12, 8, inputs="input_ids").notes[0]
    tw.export(store, tmp_path / "fresh", 12, 8, inputs="input_ids")
    assert contents(out) == contents(tmp_path / "fresh") | mine
    assert names_in(out) == ["attention_mask", "input_ids", "labels.bin", "manifest.json", "notes.txt"]


@pytest.mark.parametrize("name", ["labels.bin", "manifest.json", "input_ids/input_ids_0.bin", "input_ids"])
def test_a_file_that_no_export_wrote_is_not_replaced(store, tmp_path, name):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("{}")
    with pytest.raises(tw.DataError, match=name):
        tw.export(store, tmp_path, 12)
    assert contents(tmp_path) == {name: b"{}"}


def test_a_rerun_deletes_nothing_through_a_link(store, tmp_path):
    tw.export(store, tmp_path / "out", 12)
    (tmp_path / "out/input_ids").rename(tmp_path / "elsewhere")
    (tmp_path / "out/input_ids").symlink_to(tmp_path / "elsewhere")
    with pytest.raises(tw.DataError, match="link"):
        tw.export(store, tmp_path / "out", 12, inputs="src_tokens")
    assert len(contents(tmp_path / "elsewhere")) == 10


def test_a_failed_export_leaves_the_old_one(store, tmp_path):
    tw.export(store, tmp_path, 12)
    before = contents(tmp_path)
    with pytest.raises(tw.DataError, match="input_ids: the value 200 does not fit int8"):
        tw.export(store, tmp_path, 12, dtype="int8")
    assert contents(tmp_path) == before


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_killed_export_is_whole_or_has_no_manifest_and_is_cleared(store, tmp_path):
    def export(name, batch_size):
        tw.export(store, tmp_path / name, 12, batch_size)
        return contents(tmp_path / name)

    old, new, last, unfinished = export("old", 4), export("new", 5), export("last", 10), 0
    for step in itertools.count():
        export("out", 4)
        if not is_killed(lambda: export("out", 5), step):
            break
        visible = {name: data for name, data in contents(tmp_path / "out").items() if not name.startswith(".")}
        if visible not in (old, new):
            unfinished += 1
            with pytest.raises(tw.DataError, match="not a finished export"):
                tw.score(tmp_path / "out", tmp_path)
        assert export("out", 10) == last
    assert unfinished == 7


@pytest.mark.parametrize(
    "options",
    [
        {"inputs": {"input_ids": "../x"}},
        {"inputs": "ids"},
        {"dtype": "int3"},
        {"format": "csv"},
        {"batch_size": 0},
        {"length": None},
        {"buckets": [12]},
        {"overflow": "split"},
        {"limit": 0},
        {"lenght": 3},
        {"length": 1, "overflow": "drop"},
    ],
)
def test_a_bad_option_is_a_data_error(store, tmp_path, options):
    with pytest.raises(tw.DataError):
        tw.export(store, tmp_path, **{"length": 12} | options)
    assert not contents(tmp_path)


@pytest.mark.parametrize("record", [{"text": "Hi"}, {"text": "Hi", "label": 1}])
def test_positions_start_where_the_stores_model_starts_them(record, tmp_path, command):
    tw.prepare([record], tmp_path / "store", "FacebookAI/roberta-base")
    for flags, positions in [([], [2, 3, 4]), (["--position-offset", 0], [0, 1, 2])]:
        command(
            "export", tmp_path / "store", "--out", tmp_path / "out", "--length", 3, "--inputs", "position_ids", *flags
        )
        assert np.fromfile(tmp_path / "out/position_ids/position_ids_0.bin", np.int64).tolist() == positions


def test_ktos_verdict_robertas_positions_and_empty_rows(tmp_path):
    rows = [{"input_ids": ids, "labels": ids, "label": label} for ids, label in (([5, 6], 1), ([], 0))]
    store, out = write_store(tmp_path / "store", rows, schema_of("kto")), tmp_path / "out"
    assert "Rows with no token" in tw.export(store, out, 3, 3, format="npy").notes[0]
    assert np.load(out / "label/label_0.npy").tolist() == [1, 0, 0]
    tw.export(store, out, 3, inputs="position_ids", position_offset=2, padding_side="left", format="npy")
    assert np.load(out / "position_ids/position_ids_0.npy").tolist() == [[0, 2, 3]]
    with pytest.raises(tw.DataError, match="buckets is 8"):
        tw.export(store, out, buckets=8)


def exported(folder, row, **options):
    pq.write_table(pa.Table.from_pylist([row]), folder / "row.parquet")
    done = tw.export(folder / "row.parquet", folder / "out", 3, format="npy", **options)
    return {name: np.load(done.path / name / f"{name}_0.npy").tolist() for name in done.inputs[2:]}


def test_a_pairs_fields_are_exported_as_a_batch_has_them(tmp_path):
    pair = {"chosen_input_ids": [5, 6, 7], "chosen_labels": [-100, 6, 7], "chosen_logps": [0.5, 0.25, 1]}
    pair |= {"rejected_input_ids": [5, 9], "rejected_labels": [-100, 9], "chosen_w": [0.5, 1, 1], "rejected_w": [2, 3]}
    assert exported(tmp_path, pair) == {"chosen_logps": [[0.5, 0.25, 1], [0, 0, 0]], "w": [[0.5, 1, 1], [2, 3, 0]]}


def test_the_rows_own_fields_go_before_those_that_export_would_make(tmp_path):
    row = {"input_ids": [5, 6], "position_ids": [3, 4], "lengths": [7, 8]}
    assert exported(tmp_path, row) == {"position_ids": [[3, 4, 0]], "lengths": [[7, 8, 0]]}
    with pytest.raises(tw.DataError, match="their own position_ids"):
        exported(tmp_path, row, position_offset=2)
