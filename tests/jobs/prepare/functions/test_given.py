import functools
import json
import pickle
import random
import subprocess
import sys
import threading

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import tokenway as tw
from tokenway.jobs.prepare.functions.given import GivenFunction

RECORDS = [{"body": f"Page {number}", "rank": number} for number in range(10)]


def write(path, records=RECORDS):
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(records), path)
    elif path.suffix == ".csv":
        path.write_text("body,rank\n" + "".join(f"{one['body']},{one['rank']}\n" for one in records))
    else:
        path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def texts(store, tokenizer):
    return [tokenizer.decode(row["input_ids"], skip_special_tokens=True) for row in store]


def at_least(rank):
    return lambda record: int(record["rank"]) >= rank


def shout(record):
    return {"text": record["body"].upper()}


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet", "a.csv", None])
def test_records_are_filtered_then_rewritten(name, gpt2, tmp_path, capsys):
    inputs = write(tmp_path / name) if name else RECORDS
    store = tw.prepare(inputs, tmp_path / "store", gpt2, where=at_least(7), map=shout)
    assert texts(store, gpt2) == ["PAGE 7", "PAGE 8", "PAGE 9"]
    assert store.source(0).line == (9 if name == "a.csv" else 8)
    origin = " from 1 file" if name else ""
    assert f"Read 10 records{origin}.\nFiltered out 7 records with where." in capsys.readouterr().err


def test_a_line_of_text_is_a_record_and_ready_made_ids_can_be_filtered(gpt2, tmp_path):
    (tmp_path / "a.txt").write_text("one\ntwo\n")
    assert texts(tw.prepare(tmp_path / "a.txt", tmp_path / "a", gpt2, where=lambda r: "w" in r["text"]), gpt2) == [
        "two"
    ]
    table = write(tmp_path / "b.parquet", [{"input_ids": [5, n], "site": f"s{n}"} for n in (6, 7)])
    store = tw.prepare(table, tmp_path / "b", gpt2, where=lambda r: r["site"] == "s7")
    assert [row["input_ids"].tolist() for row in store] == [[5, 7]]
    store = tw.prepare(table, tmp_path / "c", gpt2, map=lambda r: {"input_ids": np.array(r["input_ids"]) + 1})
    assert [row["input_ids"].tolist() for row in store] == [[6, 7], [6, 8]]


def test_workers_give_the_same_store_and_the_true_line(gpt2, tmp_path):
    path = write(tmp_path / "a.jsonl", [{"body": "word " * 200, "rank": number} for number in range(700)])
    options = {"where": lambda record: record["rank"] % 50 == 49, "map": shout}
    one, two = (tw.prepare(path, tmp_path / str(n), gpt2, workers=n, **options) for n in (1, 2))
    assert one.fingerprint == two.fingerprint and len(two.manifest.shards) > 1
    assert (len(two), two.manifest.recognised["filtered"]) == (14, 686)
    with pytest.raises(
        tw.DataError, match=r"a.jsonl:651: where raised ZeroDivisionError: .* \(in <lambda>, line \d+\)"
    ):
        tw.prepare(path, tmp_path / "bad", gpt2, workers=2, where=lambda r: 1 / (r["rank"] - 650), map=shout)


def test_a_record_on_which_a_function_fails_can_be_skipped(gpt2, tmp_path):
    path = write(tmp_path / "a.jsonl", [{"rank": 9}, {"body": "a"}, *RECORDS])
    store = tw.prepare(path, tmp_path / "store", gpt2, where=at_least(8), map=shout, on_error="skip")
    rejects = map(json.loads, (store.path / store.manifest.report("rejects")).read_text().splitlines())
    assert [(one["line"], one["reason"][:14]) for one in rejects] == [(1, "map raised Key"), (2, "where raised K")]
    assert (len(store), store.manifest.counts["records"], store.manifest.recognised["filtered"]) == (2, 12, 8)


def test_a_rerun_and_an_append_notice_a_change(gpt2, tmp_path):
    first, second, out = write(tmp_path / "a.jsonl"), write(tmp_path / "b.jsonl", RECORDS[::-1]), tmp_path / "store"
    for _ in range(2):
        tw.prepare(first, out, gpt2, where=at_least(7), map=shout)
    for inputs, append in ((first, False), (second, True)):
        for name, where, map in (("where", at_least(8), shout), ("where", None, shout), ("map", at_least(7), dict)):
            with pytest.raises(tw.DataError, match=f"{name}, or something that it uses, has changed"):
                tw.prepare(inputs, out, gpt2, where=where, map=map, append=append)
    store = tw.prepare(second, out, gpt2, where=at_least(7), map=shout, append=True)
    assert (len(store), store.manifest.recognised["filtered"]) == (6, 14)


def test_a_datasets_class_names_do_not_outlive_a_map(gpt2, tmp_path):
    features = {"info": {"features": {"label": {"_type": "ClassLabel", "names": ["bad", "good"]}}}}
    table = pa.table({"text": ["a", "b"], "label": [0, 1]}, metadata={"huggingface": json.dumps(features)})
    pq.write_table(table, path := tmp_path / "a.parquet")
    assert tw.prepare(path, tmp_path / "a", gpt2, where=bool).classes == ("bad", "good")
    assert tw.prepare(path, tmp_path / "b", gpt2, map=lambda r: r | {"label": 1 - r["label"]}).classes is None


def first_time():
    seen = set()
    return lambda record: record["rank"] not in seen and not seen.add(record["rank"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"where": lambda record: None}, "no record that where keeps"),
        ({"map": lambda record: record.update(text="a")}, "record 1: map gave None"),
        ({"where": first_time(), "map": shout, "on_error": "skip"}, "where gives different results"),
        ({"map": lambda record, rng=random.Random(0): {"text": str(rng.random())}}, "map gives different"),  # noqa: B008
        ({"where": "lambda record: True"}, "Name a function in a file"),
        ({"where": "absent.py:keep"}, "not there"),
        ({"map": 3}, "Give a function"),
    ],
)
def test_mistakes(options, message, gpt2, tmp_path):
    with pytest.raises(tw.DataError, match=message):
        tw.prepare(RECORDS, tmp_path / "store", gpt2, **options)


def test_a_file_and_its_neighbours_reach_a_process_that_has_neither(tmp_path, command, gpt2):
    (tmp_path / "rank_limits.py").write_text(
        "import functools\n@functools.cache\ndef is_high(rank):\n    return rank > 7\n"
    )
    (tmp_path / "f.py").write_text("import rank_limits\nkeep = lambda record: rank_limits.is_high(record['rank'])\n")
    sent = pickle.dumps(GivenFunction("where", f"{tmp_path}/f.py:keep"))
    script = "import pickle, sys; keep = pickle.load(sys.stdin.buffer); print(keep({'rank': 7}), keep({'rank': 8}))"
    assert subprocess.check_output([sys.executable, "-c", script], input=sent) == b"False True\n"
    flags = [
        "--out",
        tmp_path / "store",
        "--tokenizer",
        gpt2.name,
        "--field",
        "text=body",
        "--ignore",
        "rank",
        "--where",
    ]
    assert "Filtered out 8 records" in command("prepare", write(tmp_path / "a.jsonl"), *flags, f"{tmp_path}/f.py:keep")
    with pytest.raises(tw.DataError, match="Did you mean 'keep'"):
        GivenFunction("where", f"{tmp_path}/f.py:keeps")


def test_what_cannot_be_pickled_must_be_made_by_each_worker():
    class Guarded:
        @functools.cached_property
        def lock(self):
            return threading.Lock()

        def __call__(self, record):
            return not self.lock.locked()

    keep = GivenFunction("where", Guarded())
    assert pickle.loads(pickle.dumps(keep))({})
    lock = threading.Lock()
    with pytest.raises(tw.DataError, match="can't be sent to the workers"):
        pickle.dumps(GivenFunction("where", lambda record: lock))
