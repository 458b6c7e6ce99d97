"""Megatron's pair in a bucket."""

import pickle

import numpy as np
import pytest

import tokenway as tw
from tests.store.foreign import files

ROWS = np.random.default_rng(0).integers(0, 50_000, (400, 1000)).tolist()


@pytest.fixture
def local(s3, tmp_path):
    prefix = files.megatron(tmp_path / "data" / "text.v1_document", ROWS, documents=[0, 150, 400])
    s3.upload(prefix.parent, "data")
    return tw.Store.open(prefix)


@pytest.mark.parametrize("name", ["/text.v1_document", "/text.v1_document.bin", "/text.v1_document.idx", ""])
def test_it_opens_by_its_prefix_its_files_or_its_folder(s3, local, name):
    store = tw.Store.open(f"{s3.url}/data{name}", cache_bytes=1 << 20)
    assert (store.format, store.schema, s3.sent(r"\.bin")) == ("megatron", local.schema, 0)
    assert str(store.path) == f"{s3.url}/data{name}"
    np.testing.assert_equal(store[200], local[200])
    assert s3.sent(r"\.bin") == 1 << 14


@pytest.mark.parametrize("samples", [256, 2])
def test_states_are_those_of_the_local_files_and_their_samples_come_once(s3, local, monkeypatch, samples):
    monkeypatch.setattr("tokenway.store.foreign.contents._SAMPLES", samples)
    store = tw.Store.open(f"{s3.url}/data", cache_bytes=1 << 19)
    assert store.fingerprint == local.fingerprint
    s3.requests.clear()
    assert pickle.loads(pickle.dumps(store)).fingerprint == local.fingerprint
    assert not s3.sent(r"\.bin")
    batch, expected = (next(iter(tw.Loader(rows, 4, shuffle=False))) for rows in (store, local))
    np.testing.assert_equal(dict(batch), dict(expected))


def test_a_replaced_file_is_noticed_and_the_cache_gives_nothing_of_the_old_one(s3, local):
    store = tw.Store.open(f"{s3.url}/data", cache_bytes=1 << 20)
    store[0]
    s3.put("data/text.v1_document.bin", bytes(800_000))
    with pytest.raises(tw.DataError, match="replaced"):
        store[399]
    assert not tw.Store.open(f"{s3.url}/data", cache_bytes=1 << 20)[0]["input_ids"].any()


def test_a_short_file_a_missing_one_and_other_formats_are_refused(s3, local, tmp_path):
    s3.put("data/text.v1_document.bin", bytes(10))
    with pytest.raises(tw.DataError, match="this file has 10 bytes"):
        tw.Store.open(f"{s3.url}/data")
    s3.delete("data/text.v1_document.bin")
    with pytest.raises(tw.DataError, match=r"\.bin: this file is missing"):
        tw.Store.open(f"{s3.url}/data")
    url = s3.upload(files.fairseq(tmp_path / "fairseq" / "train", ROWS[:2]).parent, "fairseq")
    with pytest.raises(tw.DataError, match="fairseq's data can't be read from a URL"):
        tw.Store.open(url)
