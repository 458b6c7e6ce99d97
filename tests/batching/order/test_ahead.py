"""Loaders on stores in a bucket: the same batches, read ahead, with each byte downloaded about once."""

import itertools
import math
import re
import threading

import fsspec
import numpy as np
import pytest
from torch.utils.data import DataLoader

import tokenway as tw
from benchmarks.cold import write_documents
from tokenway.core.files.urls import Url

VIEWS = {
    "rows": lambda first, second: first,
    "packs": lambda first, second: tw.pack(first, 1024),
    "windows": lambda first, second: tw.windows(first, 1024),
    "mix": lambda *stores: tw.mix([tw.windows(store, 1024) for store in stores]),
}


@pytest.fixture(scope="module")
def stores(tmp_path_factory):
    """Of 7 MB and 4 MB."""
    folder = tmp_path_factory.mktemp("ahead")
    return [write_documents(folder / "first", 6, 1000), write_documents(folder / "second", 3, 1100)]


@pytest.fixture(scope="module")
def in_memory(stores):
    """Their URLs in fsspec's memory, which is quick enough for whole epochs."""
    memory = fsspec.filesystem("memory")
    urls = [f"memory://ahead/{store.path.name}" for store in stores]
    for store, url in zip(stores, urls, strict=True):
        memory.put(str(store.path), url, recursive=True)
    yield urls
    memory.rm("memory://ahead", recursive=True)


@pytest.fixture
def small(s3, tmp_path):
    """A local store of 720 KB, and its URL."""
    local = write_documents(tmp_path / "small", 2, 300)
    return local, s3.upload(local.path, "small")


def size_of(view):
    return 2 * sum(store.tokens for store in getattr(view, "stores", [view]))


def batches_of(loader, count=None):
    return [(batch["input_ids"].tobytes(), batch.num_items) for batch in itertools.islice(loader, count)]


@pytest.mark.parametrize(("nodes", "most"), [(1, 1.2), (4, 1.5)])
@pytest.mark.parametrize("name", VIEWS)
def test_with_a_cache_of_a_tenth_an_epoch_downloads_the_data_about_once(
    stores, in_memory, tmp_path, monkeypatch, name, nodes, most
):
    local, sizes, read_range = VIEWS[name](*stores), [], Url.read_range
    monkeypatch.setattr(Url, "read_range", lambda url, a, b: (sizes.append(b - a), read_range(url, a, b))[1])
    for rank in range(nodes):
        cache = {"cache": tmp_path / str(rank), "cache_bytes": size_of(local) // 10}
        rows = VIEWS[name](*(tw.Store.open(url, **cache) for url in in_memory))
        options = {"rank": rank, "world_size": nodes, "shuffle_block": len(rows) // 40}
        assert batches_of(tw.Loader(rows, 8, **options)) == batches_of(tw.Loader(local, 8, **options))
    assert 0.99 * size_of(local) < sum(sizes) <= most * size_of(local)


def test_the_ranks_of_a_node_download_each_byte_once_between_them(s3, small):
    local, url = small
    for rank in range(2):
        list(tw.Loader(tw.Store.open(url), 8, rank=rank, world_size=2))
    assert s3.sent(r"\.bin") == size_of(local)


@pytest.mark.parametrize("name", VIEWS)
def test_a_full_shuffle_that_would_thrash_is_refused_and_the_block_that_it_names_is_not(in_memory, tmp_path, name):
    rows = VIEWS[name](*(tw.Store.open(url, cache=tmp_path, cache_bytes=1 << 20) for url in in_memory))
    for make in (tw.Loader, tw.BatchOrder):
        with pytest.raises(tw.DataError, match=r"a full shuffle .* Give shuffle_block, such as \d+") as caught:
            make(rows, 8)
    tw.Loader(rows, 8, shuffle_block=int(re.search(r"such as (\d+)", str(caught.value))[1]))
    with pytest.raises(tw.DataError, match="Give a smaller shuffle_block"):
        tw.Loader(rows, 8, shuffle_block=len(rows) // 2)


@pytest.mark.parametrize("make", [tw.pack, tw.windows])
def test_each_source_of_a_mix_keeps_its_own_packs_in_the_cache(in_memory, tmp_path, make):
    def mixed(cache_bytes):
        store = tw.Store.open(in_memory[0], cache=tmp_path / str(cache_bytes), cache_bytes=cache_bytes)
        return tw.mix([make(tw.subset(store, slice(start, start + 1000)), 2048) for start in range(0, 6000, 1000)])

    with pytest.raises(tw.DataError, match=r"each source's packs or windows.*Raise cache_bytes"):
        tw.Loader(mixed(1 << 20), 8, shuffle_block=60)
    tw.Loader(mixed(1 << 23), 8, shuffle_block=60)


def test_orders_that_need_little_at_a_time_are_not_refused(in_memory, tmp_path):
    store = tw.Store.open(in_memory[0], cache=tmp_path, cache_bytes=1 << 20)
    tw.Loader(store, 8, shuffle=False)
    tw.Loader(tw.windows(store, 512, shuffle=False), 8, shuffle=False)
    tw.Loader(tw.subset(store, slice(500)), 8)
    with pytest.raises(tw.DataError, match="full shuffle"):
        tw.Loader(tw.windows(store, 512), 8, shuffle=False)


def test_whole_files_that_crowd_the_cache_are_named(in_memory, tmp_path):
    store = tw.Store.open(in_memory[0], cache=tmp_path, cache_bytes=1 << 21)
    for shard in store.manifest.shards:
        shard.pieces.clear()
    with pytest.raises(tw.DataError, match=r"fetched 1,2\d\d,\d+ bytes at a time.*convert"):
        tw.Loader(store, 8, shuffle_block=100)


@pytest.mark.parametrize("options", [{"accumulation": 3, "prefetch": 2}, {"max_tokens": 4000, "batch_size": None}])
def test_a_state_moves_between_a_disk_and_a_bucket(stores, in_memory, tmp_path, options):
    options = {"batch_size": 4, "shuffle_block": 200} | options
    local = tw.Loader(stores[0], **options)
    remote = tw.Loader(tw.Store.open(in_memory[0], cache=tmp_path, cache_bytes=1 << 20), **options)
    batches_of(local, 7)
    remote.load_state_dict(local.state_dict())
    assert batches_of(remote, 20) == batches_of(local, 20)
    assert remote.state_dict() == local.state_dict()


@pytest.mark.parametrize("make", [tw.Loader, tw.BatchOrder])
def test_later_rows_are_fetched_side_by_side_while_the_first_batch_is_used(s3, small, make):
    _, url = small
    store = tw.Store.open(url, cache_bytes=1 << 21)
    store.lengths("input_ids")
    both, have_met = threading.Barrier(2), threading.Event()
    batches = iter(make(store, 4, shuffle=False))
    s3.inject(lambda: (both.wait(10), have_met.set()), key=r"\.bin", after=1, times=2)
    next(batches)
    assert have_met.wait(10)


def test_an_error_comes_in_its_turn_and_the_loader_can_go_on(s3, small):
    local, url = small
    loader, got = tw.Loader(tw.Store.open(url, cache_bytes=1 << 22), 10, shuffle=False), []
    s3.inject(403, key=r"00001-.*\.bin", times=math.inf)
    with pytest.raises(tw.DataError, match="denied"):
        got.extend((batch["input_ids"].tobytes(), batch.num_items) for batch in loader)
    assert 20 <= len(got) <= 30  # The first shard has 30 batches, and about ten are read at once.
    for thread in threading.enumerate():  # A read that was denied may still be under way, and a new one would join it.
        if thread.name.startswith("tokenway-read-ahead"):
            thread.join(10)
    s3.heal()
    assert got + batches_of(loader) == batches_of(tw.Loader(local, 10, shuffle=False))


@pytest.mark.filterwarnings("ignore:.*use of fork")
def test_forked_workers_read_what_the_order_fetched(s3, small):
    local, url = small

    def epoch(store):
        rows = tw.windows(store, 4096)
        order = tw.BatchOrder(rows, 8, shuffle_block=40)
        options = {"batch_sampler": order, "num_workers": 1, "multiprocessing_context": "fork", "timeout": 60}
        return [batch["input_ids"] for batch in DataLoader(rows, collate_fn=tw.collate, **options)]

    np.testing.assert_equal(epoch(tw.Store.open(url)), epoch(local))
    assert s3.sent(r"\.bin") == size_of(local)
