"""A store in a bucket gives what it gives on a disk, whatever the network does."""

import json
import math
import pickle

import numpy as np
import pytest

import tokenway as tw
from benchmarks.cold import write_documents
from tests.s3_server import KEY, SECRET
from tests.store.made_up import plain, rich_store
from tests.stores import schema_of, write_store

SMALL = 1 << 18
SHUFFLED = {"shuffle": True, "seed": 2, "overflow": "cut"}


def ids_of(store, rows):
    return [store[row]["input_ids"].tolist() for row in rows]


def test_opening_reads_the_manifest_alone_and_a_row_little_more(s3, url, texts):
    store = tw.Store.open(url, cache_bytes=1 << 20)
    assert {seen.key for seen in s3.requests} == {"texts/tokenway.json"}
    assert (len(store), store.fingerprint, str(store.path)) == (len(texts), texts.fingerprint, url)
    assert ids_of(store, [450]) == ids_of(texts, [450])
    assert s3.sent(r"\.idx") == 34 + 4 * 300
    assert 0 < s3.sent(r"\.bin") <= 2 << 14


def test_windows_and_packs_start_from_the_lengths_alone(s3, url):
    store = tw.Store.open(url)
    tw.windows(store, 512), tw.pack(store, 2048)
    assert (s3.sent(r"\.idx"), s3.sent(r"\.bin")) == (3 * (34 + 4 * 300), 0)


@pytest.mark.parametrize("kind", ["chat", "retrieval"])
def test_every_field_and_fact_is_as_on_disk(s3, tmp_path, kind):
    local, rows = rich_store(tmp_path / "store", kind, count=6)
    store = tw.Store.open(s3.upload(local.path, "store") + "/tokenway.json")
    for batch, expected in zip(tw.Loader(store, 4), tw.Loader(local, 4), strict=True):
        np.testing.assert_equal((dict(batch), batch.num_items), (dict(expected), expected.num_items))
    assert plain(store) == rows
    assert [(store.source(n), store.trained_tokens(n)) for n in range(6)] == [
        (local.source(n), local.trained_tokens(n)) for n in range(6)
    ]
    assert store.tokenizer_files == local.tokenizer_files


def test_the_pieces_checksums_stand_where_the_first_release_passes_over_them(texts):
    document = json.loads((texts.path / "tokenway.json").read_text())
    assert document["version"] == 1
    assert all(shard.keys() == {"prefix", "rows", "tokens", "files", "stretches"} for shard in document["shards"])
    size, checksum = document["shards"][0]["files"]["input_ids.bin"]
    assert len(document["recognised"]["piece_checksums"][checksum]) == 8 * math.ceil(size / 2**14)
    assert texts.manifest.recognised == {}


def test_a_store_with_no_checksums_of_pieces_is_fetched_and_checked_by_whole_files(s3, url, texts):
    document = json.loads(s3.get("texts/tokenway.json")) | {"recognised": {}}
    s3.put("texts/tokenway.json", json.dumps(document).encode())
    s3.inject("flip", key=r"\.bin")
    assert ids_of(tw.Store.open(url, cache_bytes=1 << 20), [0, 299]) == ids_of(texts, [0, 299])
    assert s3.sent(r"\.bin") == 2 * texts.manifest.shards[0].files["input_ids.bin"].size


@pytest.mark.parametrize("fault", [503, "cut", "flip", "stall"])
@pytest.mark.parametrize("key", [r"\.bin", r"\.idx"])
def test_a_passing_fault_is_tried_again(s3, url, texts, monkeypatch, fault, key):
    store = tw.Store.open(url, cache_bytes=SMALL)
    monkeypatch.setattr("tokenway.core.files.urls.PATIENCE", 0.1 if fault == "stall" else 20)
    s3.inject(fault, key=key)
    assert ids_of(store, [299]) == ids_of(texts, [299])


@pytest.mark.parametrize("suffix", ["bin", "idx"])
def test_a_changed_byte_is_refused_and_never_cached(s3, url, texts, suffix):
    key = f"texts/{texts.manifest.shards[0].prefix}.input_ids.{suffix}"
    right = s3.get(key)
    s3.put(key, right[:40] + bytes([right[40] ^ 1]) + right[41:])
    store = tw.Store.open(url)
    with pytest.raises(tw.DataError, match=rf"input_ids\.{suffix}: the store is damaged: .*checksum"):
        store[0]
    s3.put(key, right)
    assert ids_of(store, [0]) == ids_of(texts, [0])


def test_a_missing_file_is_named(s3, url, texts):
    s3.delete(f"texts/{texts.manifest.shards[0].prefix}.input_ids.bin")
    with pytest.raises(tw.DataError, match=r"input_ids\.bin: the store is damaged: this file is missing"):
        tw.Store.open(url)[0]
    with pytest.raises(tw.DataError, match=r"input_ids\.bin: .*missing"):
        tw.verify(url)


def test_a_replaced_store_is_noticed_and_the_cache_gives_nothing_of_the_old_one(s3, url, tmp_path):
    store = tw.Store.open(url)
    pickled, _ = pickle.dumps(store), store[0]
    for key in s3.keys("texts/"):
        s3.delete(key)
    new = write_documents(tmp_path / "new", shards=3, rows=20)
    s3.upload(new.path, "texts")
    with pytest.raises(tw.DataError, match="replaced or deleted after it was opened"):
        store[899]
    with pytest.raises(tw.DataError, match="replaced after it was pickled"):
        pickle.loads(pickled)
    assert ids_of(tw.Store.open(url), [0]) == ids_of(new, [0])


def test_verify_reads_the_bucket_and_not_the_cache(s3, url, texts):
    tw.verify(store := tw.Store.open(url))
    key = f"texts/{texts.manifest.shards[1].prefix}.input_ids.bin"
    s3.put(key, s3.get(key)[:-2] + b"\1\2")
    with pytest.raises(tw.DataError, match="checksum"):
        tw.verify(store)


def test_no_credential_reaches_a_state_the_cache_or_an_error(s3, url, tmp_path):
    store = tw.Store.open(url, cache=tmp_path, cache_bytes=SMALL, storage_options={"key": KEY, "secret": SECRET})
    loader = tw.Loader(store, 2, shuffle=False)
    store[0]
    s3.inject(403, times=math.inf)
    with pytest.raises(tw.DataError, match="denied") as caught:
        store[899]
    shown = [loader.state_dict(), store, store.options, caught.value, [*tmp_path.iterdir()]]
    seen = repr(shown).encode() + b"".join(path.read_bytes() for path in tmp_path.iterdir())
    assert SECRET.encode() not in seen and KEY.encode() not in seen


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cache_bytes": 100}, "cache_bytes is 100"),
        ({"cache_bytes": "1GB"}, "whole number"),
        ({"cache": "s3://bucket/cache"}, "cache is .*URL"),
        ({"cache": __file__}, "the cache can't be written"),
        ({"split": "train"}, "has no split 'train'"),
        ({"separator": 0}, "can't be read from a URL"),
    ],
)
def test_bad_options_are_refused(url, options, message):
    with pytest.raises(tw.DataError, match=message):
        tw.Store.open(url, **options)


def test_shards_without_their_manifest_are_not_taken_for_megatrons(s3, url):
    s3.delete("texts/tokenway.json")
    with pytest.raises(tw.DataError, match=r"there is no tokenway\.json here"):
        tw.Store.open(url)


def test_a_local_store_takes_the_same_options_and_makes_no_cache(texts, tmp_path):
    assert len(tw.Store.open(texts.path, cache=tmp_path / "cache", cache_bytes=SMALL, storage_options={})) == 900
    assert not (tmp_path / "cache").exists()


def test_shards_with_equal_files_share_their_download(s3, tmp_path):
    local = write_store(tmp_path / "store", [{"input_ids": [5, 6]}] * 6, schema_of("text"), rows_per_shard=2)
    store = tw.Store.open(s3.upload(local.path, "store"))
    assert store.locate(np.arange(6))["input_ids"].read().tolist() == [[5, 6]] * 6
    assert s3.sent(r"\.bin") == 8


@pytest.mark.parametrize("job", ["convert", "export", "export a store", "export a slice"])
def test_shuffled_rows_that_overflow_the_cache_are_downloaded_once(s3, url, texts, tmp_path, monkeypatch, job):
    monkeypatch.setattr("tokenway.jobs.convert.merged.Merged.chunks.__defaults__", (1 << 15,))

    def written(store, out):
        rows = tw.subset(store, slice(800), seed=1)
        if job == "convert":
            tw.convert(rows, out / "rows", "megatron")
        elif job == "export":
            tw.export(rows, out, 1024, 8, overflow="cut")
        else:
            tw.export(store if job == "export a store" else tw.subset(store, slice(800)), out, 1024, 8, **SHUFFLED)
        return {path.relative_to(out): path.read_bytes() for path in out.rglob("*.bin")}

    remote = tw.Store.open(url, cache=tmp_path / "cache", cache_bytes=1 << 17)
    assert written(remote, tmp_path / "remote") == written(texts, tmp_path / "local") != {}
    assert s3.sent(r"input_ids\.bin") < 1.1 * 2 * texts.tokens


def test_shuffled_windows_that_overflow_the_cache_are_refused(url, tmp_path):
    store = tw.Store.open(url, cache=tmp_path / "cache", cache_bytes=1 << 17)
    with pytest.raises(tw.DataError, match=r"shuffled windows would download.*Raise cache_bytes"):
        tw.convert(tw.windows(store, 512), tmp_path / "shuffled", "megatron")
    for name, rows in (("few", tw.windows(store, 512)[:4]), ("in order", tw.windows(store, 512, shuffle=False))):
        assert tw.convert(rows, tmp_path / name, "megatron").rows == len(rows)
