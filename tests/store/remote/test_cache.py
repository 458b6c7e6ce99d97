"""The cache that a node's processes share, and the reads that go through it."""

import gc
import multiprocessing
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tokenway as tw
from tokenway.store.remote.cache import Cache, _default_folder, open_cache
from tokenway.store.remote.downloads import Downloads, RemoteFile

FORK = multiprocessing.get_context("fork")
DATA = np.random.default_rng(0).bytes(1 << 20)
pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork")


def file_in(cache, download=lambda start, stop: DATA[start:stop]):
    downloads = Downloads(cache, "store")
    return RemoteFile(downloads, "data", len(DATA), downloads.chunk_bytes, download)


def in_processes(work, count=1):
    """Their exit codes."""
    processes = [FORK.Process(target=work, args=(number,)) for number in range(count)]
    for process in processes:
        process.start()
    for process in processes:
        process.join(60)
    return [process.exitcode for process in processes]


def test_the_oldest_entries_make_room_and_the_folder_never_outgrows_its_size(tmp_path):
    cache = open_cache(tmp_path, 1 << 16)
    for key in range(1, 30):
        cache.put(key, DATA[key : key + 10_000])
    assert [key for key in range(1, 30) if cache.get(key)] == [24, 25, 26, 27, 28, 29]
    assert cache.get(24).data == DATA[24:10_024]
    assert sum(path.stat().st_size for path in tmp_path.iterdir()) == 1 << 16


def test_bytes_that_are_overwritten_while_they_are_copied_are_fetched_again(tmp_path, monkeypatch):
    cache = open_cache(tmp_path, 1 << 16)
    file = file_in(cache)
    file[:100]

    def get_and_overwrite(key):
        monkeypatch.undo()
        entry = cache.get(key)
        cache.put(1, bytes(64_000))
        return entry

    monkeypatch.setattr(cache, "get", get_and_overwrite)
    assert file[:100].tobytes() == DATA[:100]


def test_a_read_may_be_larger_than_the_cache(tmp_path):
    assert file_in(open_cache(tmp_path, 1 << 16))[5:].tobytes() == DATA[5:]


@pytest.mark.parametrize("place", [0, 7, 40, 5000])
def test_a_damaged_cache_gives_no_wrong_byte(tmp_path, place):
    cache = open_cache(tmp_path, 1 << 16)
    file_in(cache)[:30_000]
    with cache.path.open("r+b") as file:
        file.seek(place)
        file.write(b"\xff" * (1 if place < 8 else 900))
    assert file_in(Cache(cache.path, 1 << 16))[:30_000].tobytes() == DATA[:30_000]


def test_of_many_processes_and_threads_one_downloads_each_chunk(tmp_path):
    sent, start = FORK.Value("q"), FORK.Barrier(3)

    def download(start, stop):
        with sent.get_lock():
            sent.value += stop - start
        return DATA[start:stop]

    file = file_in(open_cache(tmp_path, 4 << 20), download)
    file[:1]  # The children inherit a pool whose threads they lack.

    def read_all(_):
        start.wait()
        with ThreadPoolExecutor(4) as pool:
            assert all(data.tobytes() == DATA for data in pool.map(lambda _: file[:], range(4)))

    assert in_processes(read_all, 3) == [0, 0, 0]
    assert sent.value == len(DATA)


def test_processes_that_overwrite_one_anothers_chunks_read_the_right_bytes(tmp_path):
    file = file_in(open_cache(tmp_path, 1 << 16))

    def read_at_random(seed):
        for start in np.random.default_rng(seed).integers(0, 100_000, 150):
            assert file[start : start + 3000].tobytes() == DATA[start : start + 3000]

    assert in_processes(read_at_random, 3) == [0, 0, 0]


@pytest.mark.parametrize("writes", range(4))
def test_a_process_may_be_killed_between_any_two_writes(tmp_path, writes):
    """It holds the lock and a claim then, and it is overwriting chunks that were cached."""
    cache = open_cache(tmp_path, 1 << 16)
    file = file_in(cache)
    file[:100_000]

    def die_writing(_):
        write, left = cache._write, iter(range(writes))

        def write_or_die(offset, data):
            if next(left, None) is None:
                os.kill(os.getpid(), signal.SIGKILL)
            write(offset, data)

        cache._write = write_or_die
        file[200_000:210_000]

    assert in_processes(die_writing) == [-signal.SIGKILL]
    assert file_in(Cache(cache.path, 1 << 16))[:210_000].tobytes() == DATA[:210_000]


def test_a_process_that_is_stuck_does_not_hold_up_the_others(tmp_path, monkeypatch):
    cache, has_claimed = open_cache(tmp_path, 1 << 16), FORK.Event()
    stuck = FORK.Process(target=lambda: file_in(cache, lambda *_: (has_claimed.set(), threading.Event().wait()))[:9])
    stuck.start()
    has_claimed.wait()
    monkeypatch.setattr("tokenway.store.remote.downloads._CLAIM_SECONDS", 0.02)
    try:
        assert file_in(cache)[:9].tobytes() == DATA[:9]
    finally:
        stuck.kill()


def test_a_cache_of_another_size_is_deleted_once_no_one_uses_it(tmp_path):
    old = open_cache(tmp_path, 1 << 17)
    path = old.path
    open_cache(tmp_path, 1 << 16)
    assert path.exists()
    del old
    gc.collect()
    new = open_cache(tmp_path, 1 << 18)
    assert [*tmp_path.glob("*cache")] == [new.path]


def test_a_full_disk_is_named(tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(28, "No space left on device")

    file = file_in(open_cache(tmp_path, 1 << 16))
    monkeypatch.setattr(os, "pwrite", refuse)
    with pytest.raises(tw.DataError, match=r"can't be written \(No space.*cache_bytes"):
        file[:1]


def test_random_reads_that_keep_fetching_the_same_chunks_are_stopped(tmp_path, monkeypatch):
    monkeypatch.setattr("tokenway.store.remote.downloads._THRASH_BYTES", 20_000)
    file = file_in(open_cache(tmp_path, 1 << 16))
    for start in range(0, 200_000, 2000):  # Few bytes of each chunk, but each comes once.
        file[start : start + 1]
    with pytest.raises(tw.DataError, match="Give shuffle_block"):
        for start in range(0, 200_000, 2000):
            file[start : start + 1]
    assert file[:100_000].tobytes() == DATA[:100_000]


def test_a_file_that_is_read_forward_comes_in_few_requests(tmp_path):
    requests = []
    file = file_in(open_cache(tmp_path, 1 << 26), lambda start, stop: (requests.append(start), DATA[start:stop])[1])
    file.chunk_bytes = 1 << 14
    assert b"".join(file[start : start + 1000].tobytes() for start in range(0, len(DATA), 1000)) == DATA
    assert requests == [0, 1 << 14, 1 << 18, 2 << 18, 3 << 18]


@pytest.mark.parametrize("system", ["ext4", "tmpfs"])
def test_the_default_cache_keeps_out_of_memory_or_else_stays_small(system, tmp_path, monkeypatch):
    device, large = tmp_path.stat().st_dev, tmp_path / "large"
    large.mkdir()
    (tmp_path / "mounts").write_text(
        f"7 1 999:9 / /run rw - tmpfs tmpfs rw\n8 1 {os.major(device)}:{os.minor(device)} / /tmp rw - {system} x rw\n"
    )
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setattr("tokenway.core.files.folders._MOUNTS", tmp_path / "mounts")
    monkeypatch.setattr("tokenway.core.files.folders._LARGE_TEMPORARY_FILES", large)
    monkeypatch.setattr("tokenway.store.remote.cache._MOST_DEFAULT_BYTES_IN_MEMORY", 1 << 20)
    assert _default_folder().parent == (large if system == "tmpfs" else tmp_path)
    assert (open_cache(None, None).size == 1 << 20) == (system == "tmpfs")
