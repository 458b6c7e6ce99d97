"""A store that is not in memory is read only where its rows lie."""

import itertools
import os
from types import SimpleNamespace

import numpy as np
import pytest

import tokenway as tw
from benchmarks.cold import bytes_read, forget, write_documents
from tests.made_up import counting
from tests.stores import schema_of, write_store

pytestmark = pytest.mark.skipif(not hasattr(os, "posix_fadvise"), reason="the page cache can't be dropped")


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cold") / "store"
    write_documents(folder, shards=8, rows=4000)
    return folder


@pytest.fixture
def cold(written, tmp_path):
    """38 MB, of which nothing is in memory. The code that reads it is."""
    small = write_documents(tmp_path / "small", shards=1, rows=100)
    for rows in (small, tw.windows(small, 512)):
        next(iter(tw.Loader(rows, 8, max_tokens=8000)))
    forget(written)
    before = bytes_read()
    next(written.glob("*.row_facts.bin")).read_bytes()
    if bytes_read() == before:
        pytest.skip("this file system does not count its reads")
    return written


def test_opening_and_the_first_batch_read_a_few_pages_for_each_row(cold):
    before = bytes_read()
    next(iter(tw.Loader(tw.Store.open(cold), 8)))
    assert bytes_read() - before <= 8 * 5 * 4096


def test_windows_start_from_the_indexes_alone(cold):
    before = bytes_read()
    tw.windows(tw.Store.open(cold))
    assert bytes_read() - before <= sum(path.stat().st_size + 4096 for path in cold.glob("*.input_ids.idx"))


@pytest.mark.parametrize("ranks", [{}, {"rank": 1, "world_size": 8}])
def test_shuffled_batches_read_at_most_six_times_what_they_deliver(cold, ranks):
    before = bytes_read()
    batches = itertools.islice(tw.Loader(tw.Store.open(cold), 8, **ranks), 256)
    delivered = 2 * sum(int(batch.lengths.sum()) for batch in batches)
    assert delivered < bytes_read() - before <= 6 * delivered


def test_a_warm_index_is_not_announced_for_other_ranks_rows(tmp_path, monkeypatch):
    store, calls = write_store(tmp_path / "store", counting([3] * 4000), schema_of("text"), 4000), []
    monkeypatch.setattr("resource.getrusage", lambda _: SimpleNamespace(ru_inblock=0, ru_majflt=0))
    monkeypatch.setattr("tokenway.store.columns.readers.announce", lambda *arguments: calls.append(arguments))
    for _ in range(5):
        assert store.readers["input_ids"].locate(np.arange(1000)).lengths.sum() == 3000
    assert len(calls) == 2  # The lengths and the starts, once.
