"""Views that leave rows out or join them. The peers get the same ids, in memory."""

import operator

import datasets
import numpy as np

import tokenway as tw
from benchmarks.survey import samples, scripts
from benchmarks.survey.jobs import job

SIZES = (100, 60_000)
N = 13


def both(count):
    store = samples.rollout_store(count, "input_ids")
    return store, scripts.read_arrow(samples.arrow(store))


@job("dedup: {:,} rows", "a dict of bytes", *SIZES)
def dedup(count):
    store, table = both(count)
    ids, offsets = scripts.flat(table["input_ids"])
    return lambda: tw.dedup(store).indices, lambda: scripts.first_of_each(ids, offsets), np.array_equal


def ngram_hashes(ids, offsets):
    """Each n-gram's hash, and whether it lies within one row."""
    ids = ids.astype(np.uint64)
    hashes, is_whole = np.zeros(len(ids) - N + 1, np.uint64), np.ones(len(ids), bool)
    for place in range(N):
        hashes *= np.uint64(0x9E3779B97F4A7C15)
        hashes += ids[place : place + len(hashes)]
    is_whole[offsets[1:, None] - np.arange(1, N)] = False
    return hashes, is_whole[: len(hashes)]


@job("decontaminate: {:,} rows", "NumPy", *SIZES)
def decontaminate(count):
    store, table = both(count)
    ids, offsets = scripts.flat(table["input_ids"])
    held = max(count // 200, 2)

    def with_numpy():
        hashes, is_whole = ngram_hashes(ids[: offsets[held]], offsets[: held + 1])
        known, seen = hashes[is_whole], np.zeros(1 << 22, bool)
        seen[known % len(seen)] = True
        hashes, is_whole = ngram_hashes(ids, offsets)
        places = np.flatnonzero(seen[hashes & np.uint64(len(seen) - 1)] & is_whole)
        return np.unique(offsets.searchsorted(places[np.isin(hashes[places], known)], "right") - 1)

    return lambda: tw.decontaminate(store, tw.subset(store, slice(held)), N).left_out, with_numpy, np.array_equal


@job("concat: four times {:,} rows, and reading one", "datasets", *SIZES)
def concat(count):
    store, table = both(count)
    rows = datasets.Dataset(table, fingerprint="none")
    return (
        lambda: tw.concat([store] * 4)[3 * count]["input_ids"].tolist(),
        lambda: datasets.concatenate_datasets([rows] * 4)[3 * count]["input_ids"],
        operator.eq,
    )


@job("subset: {:,} rows by a mask, and reading one", "datasets", *SIZES)
def subset(count):
    store, table = both(count)
    rows, mask = datasets.Dataset(table, fingerprint="none"), store.lengths("input_ids") > 200
    return (
        lambda: tw.subset(store, mask)[-1]["input_ids"].tolist(),
        lambda: rows.select(np.flatnonzero(mask), new_fingerprint="masked")[-1]["input_ids"],
        operator.eq,
    )
