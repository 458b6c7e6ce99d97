"""How well `shuffle_block` shuffles, beside the algorithms of Mosaic's Streaming, with caches of the same size.

The data is sorted by topic, which is the worst case. Each algorithm gets the largest setting that fits the cache.
Nothing is timed, and no token is read.
"""

import functools
import importlib.util
import warnings

import numpy as np

import tokenway as tw
from benchmarks import inputs
from benchmarks.bucket import import_streaming
from benchmarks.timing import table
from tokenway.rows.fields import Field
from tokenway.rows.schema import Schema

ROWS, ROW_TOKENS, STEP = 1 << 20, 8192, 512  # 16 GiB, in steps of 4M tokens.
ROW_BYTES = 2 * ROW_TOKENS
TOPICS = 2000
STRETCH = 64  # Steps.
PIECE_BYTES = 512 << 10  # What Tokenway's cache fetches.
SHARD_BYTES = (64 << 20, 4 << 20, PIECE_BYTES)  # Streaming's default, and sizes that suit it better here.
NODES = 4


class EqualRows:
    """A store with nothing but its size, which is all that an order reads."""

    schema, fingerprint, tokens = Schema("text", {"input_ids": Field("uint16")}), "equal", ROWS * ROW_TOKENS
    lengths = locate = count_trained = NotImplemented

    def __len__(self):
        return ROWS


def ours(rows_in_use):
    return np.concatenate(list(tw.BatchOrder(EqualRows(), STEP, shuffle_block=rows_in_use)))


def streamings(algorithm, shard_rows, rows_in_use):
    """py1s and py2s have a shard open for each canonical node, and the others a block. There are at least `NODES`."""
    from streaming.base.partition import get_partitions
    from streaming.base.shuffle import get_shuffle

    nodes = max(rows_in_use // shard_rows // NODES, 1) * NODES if algorithm.endswith("s") else NODES
    with warnings.catch_warnings(action="ignore"):  # Of blocks that are smaller than a shard.
        ids = get_shuffle(algorithm, np.full(ROWS // shard_rows, shard_rows), nodes, 0, 0, rows_in_use // nodes)
    places = get_partitions("relaxed", ROWS, nodes, 1, 1, 1, STEP).ravel()
    places = places[places >= 0]
    _, firsts = np.unique(places, return_index=True)  # It repeats a few to even out the nodes.
    return ids[places[np.sort(firsts)]]


def demand(order, unit_rows, cache_rows):
    """The most rows held at once, and the rows fetched. A unit is kept for its next use, if that is near."""
    times = np.argsort(order // unit_rows, kind="stable")
    is_fetched = (np.arange(ROWS) % unit_rows == 0) | (np.diff(times, prepend=0) > cache_rows)
    changes = np.zeros(ROWS + 1, np.int64)
    changes[times[is_fetched]] += 1
    changes[times[np.roll(is_fetched, -1)] + 1] -= 1
    return np.cumsum(changes).max() * unit_rows, is_fetched.sum() * unit_rows


def best_fitting(make, unit_rows, cache_rows):
    for tenths in range(12, 0, -1):
        order = make(cache_rows * tenths // 10)
        held, fetched = demand(order, unit_rows, cache_rows)
        if held <= cache_rows:
            assert (np.sort(order) == np.arange(ROWS)).all()
            return order, 100 * held / ROWS, fetched / ROWS
    return None


def quality(topics):
    """The topics in a step, and the percentage of rows by which a stretch of steps is off the data's mix of topics."""
    in_a_step = (np.diff(np.sort(topics.reshape(-1, STEP)), axis=1) > 0).sum(axis=1).mean() + 1
    shares = np.bincount(topics) / ROWS
    stretches = [np.bincount(part, minlength=TOPICS) / len(part) for part in topics.reshape(-1, STRETCH * STEP)]
    return round(in_a_step), 100 * np.abs(stretches - shares).sum(axis=1).mean() / 2


def main():
    if not importlib.util.find_spec("streaming"):
        raise inputs.MissingInputError("mosaicml-streaming is not installed")
    import_streaming()
    rng = np.random.default_rng(0)
    sizes = rng.lognormal(0, 1, TOPICS)
    topics = np.sort(rng.choice(TOPICS, ROWS, p=sizes / sizes.sum()))
    orders = [("Tokenway", PIECE_BYTES, ours)] + [
        (f"Streaming {algorithm}", size, functools.partial(streamings, algorithm, size // ROW_BYTES))
        for size in SHARD_BYTES
        for algorithm in ("py1e", "py1br", "py1s", "py2s")
    ]
    headers = "Cache, %", "Order", "Fetches, MiB", "Held, %", "Downloads", "Topics in a step", "64 steps off, %"
    row = table(f"Shuffling 16 GiB that is sorted into {TOPICS:,} topics", *headers)
    row(100, "a full shuffle", None, 100, 1, *quality(topics[ours(None)]))
    for percent in (10, 2):
        for name, size, make in orders:
            if found := best_fitting(make, size // ROW_BYTES, ROWS * percent // 100):
                row(percent, name, size / 2**20, *found[1:], *quality(topics[found[0]]))
            else:
                row(percent, name, size / 2**20, "doesn't fit", None, None, None)
