"""`convert`, `export` and `score` give in a bucket what they give on a disk."""

import json
import math

import numpy as np
import pytest

import tokenway as tw
from tests.jobs.prepare.test_prepare import files_of


@pytest.fixture(scope="module")
def stores(tmp_path_factory, toy):
    def prepare(records):
        return tw.prepare(records, tmp_path_factory.mktemp("store"), toy)

    return {
        "long": prepare([{"text": "one two three"}] * 4),
        "short": prepare([{"text": "two"}]),
        "chat": prepare([{"messages": [{"role": "user", "content": "one"}, {"role": "assistant", "content": "two"}]}]),
        "labelled": prepare([{"text": "one", "label": "a"}, {"text": "two", "label": "b"}]),
    }


def files_in(s3, prefix=""):
    return {key.removeprefix(prefix): s3.get(key) for key in s3.keys(prefix)}


@pytest.mark.parametrize(
    ("to", "names", "options"),
    [
        *((to, ["long", "short"], {}) for to in ("megatron", "fairseq", "parquet", "llmc", "tokenway")),
        ("llmc", ["long", "short"], {"shard_tokens": 5}),
        ("mindspeed", ["chat", "chat"], {}),
    ],
)
def test_convert_writes_and_replaces_the_same_files(s3, tmp_path, stores, to, names, options):
    (tmp_path / "other.bin").write_bytes(b"kept"), s3.put("out/other.bin", b"kept")
    for name in names:
        local = tw.convert(stores[name], tmp_path / "data", to, overwrite=True, **options)
        remote = tw.convert(stores[name], f"{s3.url}/out/data", to, overwrite=True, **options)
        assert files_in(s3, "out/") == files_of(tmp_path)
        assert (str(remote.path), remote[1:]) == (f"{s3.url}/out/data", local[1:])
    with pytest.raises(tw.DataError, match=f"^{s3.url}/out/data.*already"):
        tw.convert(stores[name], f"{s3.url}/out/data", to, **options)


@pytest.mark.parametrize(("to", "options"), [("megatron", {}), ("llmc", {"shard_tokens": 2})])
def test_an_upload_that_is_cut_off_leaves_nothing_that_opens(s3, tmp_path, stores, to, options):
    tw.convert(stores["long"], f"{s3.url}/data", to, **options)
    s3.inject(403, method="PUT", after=1, times=math.inf)
    with pytest.raises(tw.DataError, match="denied"):
        tw.convert([stores["short"]] * 3, f"{s3.url}/data", to, overwrite=True, **options)
    for key, data in files_in(s3).items():
        (tmp_path / key).parent.mkdir(exist_ok=True)
        (tmp_path / key).write_bytes(data)
    with pytest.raises(tw.DataError, match=r"unfinished|stopped|\.idx"):
        tw.Store.open(tmp_path / "data")
    s3.heal()
    tw.convert(stores["short"], f"{s3.url}/data", to, overwrite=True, **options)
    tw.convert(stores["short"], tmp_path / "whole/data", to, **options)
    assert files_in(s3) == files_of(tmp_path / "whole")


def test_a_store_in_a_bucket_is_converted_and_described(s3, tmp_path, stores):
    url = s3.upload(stores["chat"].path, "store")
    assert tw.stats(url) == tw.stats(stores["chat"])
    tw.convert([url, url], tmp_path / "both.parquet", "parquet")
    np.testing.assert_equal(list(tw.Store.open(tmp_path / "both.parquet")), list(stores["chat"]) * 2)
    pair = tw.convert(stores["long"], f"{s3.url}/pair", "megatron").path
    assert tw.convert([f"{pair}.bin", f"{pair}.idx"], tmp_path / "back", "tokenway").rows == len(stores["long"])


def test_export_and_score(s3, tmp_path, stores, command):
    url, out = s3.upload(stores["labelled"].path, "store"), f"{s3.url}/export"
    for options in ({"batch_size": 1, "format": "npy"}, {"batch_size": 2}):
        tw.export(stores["labelled"], tmp_path, 8, **options)
        assert str(tw.export(url, out, 8, **options).path) == out
        assert files_in(s3, "export/") == files_of(tmp_path)
        assert [seen.key for seen in s3.requests if seen.method == "PUT"][-1] == "export/manifest.json"
    with pytest.raises(tw.DataError, match=f"^{s3.url}/outputs: no such folder"):
        tw.score(out, f"{s3.url}/outputs")
    s3.put("outputs/run/input_ids_0_0.bin", np.float32([[1, 0], [1, 0]]).tobytes())
    shown = command("score", out, f"{s3.url}/outputs", "--json", "--predictions", f"{s3.url}/guesses.jsonl")
    assert json.loads(shown)["accuracy"] == 0.5
    assert [json.loads(line)["prediction"] for line in s3.get("guesses.jsonl").splitlines()] == [0, 0]
    with pytest.raises(tw.DataError, match="exists, and is not a file of predictions"):
        tw.score(out, f"{s3.url}/outputs", predictions=s3.put("mine.txt", b"mine"))
