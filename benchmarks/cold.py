"""Shuffled batches from a store that is not in memory: the bytes read from disk, and the speed."""

import itertools
import multiprocessing
import os
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

import tokenway as tw
from benchmarks import inputs
from benchmarks.timing import table

SHARDS, SHARD_ROWS, ROW_TOKENS = 91, 4400, 600
BATCH = 8
BATCHES = (256, 1024)  # A reader that takes much more than it needs soon has the whole store in memory.


def write_documents(folder, shards=SHARDS, rows=SHARD_ROWS):
    """A store of random ids, in documents of about `ROW_TOKENS`."""
    from tests.stores import schema_of, write_shards
    from tokenway.core.ragged import Ragged

    generator = np.random.default_rng(0)
    each = generator.integers(ROW_TOKENS // 2, ROW_TOKENS * 3 // 2, (shards, rows))
    ids = (Ragged.from_lengths(generator.integers(0, 50_000, lengths.sum(), np.uint16), lengths) for lengths in each)
    return write_shards(folder, ({"input_ids": shard} for shard in ids), schema_of("text"))


def forget(folder):
    """Drop a folder's files from the page cache."""
    for path in folder.glob("*.*.*"):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def bytes_read():
    return 512 * resource.getrusage(resource.RUSAGE_SELF).ru_inblock


def through_memmap(folder):
    """What most training scripts do: a map of each shard, and a slice of it for each row."""
    pairs = []
    for index in sorted(folder.glob("*.input_ids.idx")):
        rows = int(np.fromfile(index, "<u8", 1, offset=18)[0])
        lengths, starts = np.memmap(index, "<i4", "r", 34, rows), np.memmap(index, "<i8", "r", 34 + 4 * rows, rows)
        pairs.append((np.memmap(index.with_suffix(".bin"), np.uint16, "r"), lengths, starts))
    for chosen in np.random.default_rng(0).integers(0, [len(pairs), rows], (max(BATCHES), BATCH, 2)):
        batch = [(pairs[shard], row) for shard, row in chosen]
        yield sum(
            len(ids[starts[row] // 2 :][: lengths[row]].astype(np.int64)) for (ids, lengths, starts), row in batch
        )


def through_loader(folder, shape=lambda store: store):
    return (int(batch.lengths.sum()) for batch in tw.Loader(shape(tw.Store.open(folder)), BATCH))


def through_windows(folder):
    return through_loader(folder, tw.windows)


def measure(read, folder, small, count):
    """The first batch's MB; then, of all batches, the bytes read for each delivered, and million tokens a second."""
    next(read(small))  # Imports and kernels come from the disk too.
    forget(folder)
    before, start, batches = bytes_read(), time.perf_counter(), read(folder)
    tokens, first = next(batches), bytes_read() - before
    tokens += sum(itertools.islice(batches, count - 1))
    return first / 1e6, (bytes_read() - before) / (2 * tokens), tokens / (time.perf_counter() - start) / 1e6


def main(shards=SHARDS):
    inputs.BUILD.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=inputs.BUILD) as scratch:
        folder, small = Path(scratch) / "store", Path(scratch) / "small"
        tokens = write_documents(folder, shards).tokens
        write_documents(small, 1, 100)
        title = f"A cold disk: shuffled batches of {BATCH} from {2 * tokens / 1e6:.0f} MB in {shards} shards"
        columns = "First batch, MB read", "Bytes read for each delivered", "Million tokens a second"
        row = table(title, "Batches", "Reader", *columns)
        readers = {
            "np.memmap, rows": through_memmap,
            "Tokenway, rows": through_loader,
            "Tokenway, windows of 4,096": through_windows,
        }
        for count, (name, read) in itertools.product(BATCHES, readers.items()):
            # A page that a process has mapped can't be dropped.
            with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
                row(count, name, *pool.submit(measure, read, folder, small, count).result())
