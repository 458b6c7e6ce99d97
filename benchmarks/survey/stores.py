"""Parquet, looking at a store, and exports. Where we read a store, the peer maps an Arrow file of the same rows."""

import json

import numpy as np
import pyarrow.parquet as pq

import tokenway as tw
from benchmarks import inputs
from benchmarks.survey import samples, scripts
from benchmarks.survey.jobs import fresh, job, run_command, run_script

SIZES, EXPORTED = (100, 60_000), (100, 100_000)
LENGTH, BATCH_SIZE = 192, 64


def has_tokens(path, count):
    return tw.Store.open(path).lengths("input_ids").sum() == count


@job("Store.open: {:,} rollouts in Parquet", "pyarrow", *SIZES)
def open_parquet(count):
    path = samples.rollouts(count)

    def with_pyarrow():
        table = pq.read_table(path)
        (ids, offsets), (mask, _) = scripts.flat(table["input_ids"]), scripts.flat(table["completion_mask"])
        return np.where(mask, ids, -100)[offsets[-2] :]

    return lambda: tw.Store.open(path)[-1]["labels"], with_pyarrow, np.array_equal


def ids_in_parquet(count):
    pq.write_table(pq.read_table(samples.rollouts(count), columns=["input_ids"]), path := fresh("ids.parquet"))
    return path


def convert_command(source, to, name="out"):
    run_command("convert", source, "--out", out := fresh(name), "--to", to)
    return out


@job("convert: {:,} rows from Parquet to Megatron", "pyarrow", *SIZES)
def from_parquet(count):
    path = ids_in_parquet(count)
    return (
        lambda: tw.convert(path, fresh(), "megatron").path,
        lambda: scripts.parquet_to_megatron(path, fresh()),
        has_tokens,
    )


@job("tokenway convert: {:,} rows from Parquet to Megatron", "pyarrow", *SIZES)
def from_parquet_command(count):
    path = ids_in_parquet(count)
    return (
        lambda: convert_command(path, "megatron"),
        lambda: run_script(scripts.parquet_to_megatron, path, fresh()),
        has_tokens,
    )


def rollouts(count):
    store = samples.rollout_store(count)
    return store.path, samples.arrow(store)


@job("convert: {:,} rollouts to Parquet", "pyarrow", *SIZES)
def to_parquet(count):
    store, table = rollouts(count)
    return (
        lambda: tw.convert(store, fresh("out.parquet"), "parquet").path,
        lambda: scripts.arrow_to_parquet(table, fresh()),
        has_tokens,
    )


@job("tokenway convert: {:,} rollouts to Parquet", "pyarrow", *SIZES)
def to_parquet_command(count):
    store, table = rollouts(count)
    return (
        lambda: convert_command(store, "parquet", "out.parquet"),
        lambda: run_script(scripts.arrow_to_parquet, table, fresh()),
        has_tokens,
    )


def agree_on(*keys):
    return lambda own, other: all(own[key] == other[key] for key in keys)


@job("stats: {:,} rollouts", "NumPy", *SIZES)
def stats(count):
    store, table = rollouts(count)
    return lambda: tw.stats(store), lambda: scripts.stats(table), agree_on("tokens", "trained_tokens")


@job("tokenway stats: {:,} rollouts", "NumPy", *SIZES)
def stats_command(count):
    store, table = rollouts(count)
    return (
        lambda: json.loads(run_command("stats", store, "--json")),
        lambda: run_script(scripts.stats, table),
        agree_on("tokens", "trained_tokens"),
    )


@job("tokenway show: one of {:,} rollouts", "tokenizers", *SIZES)
def show_command(count):
    (store, table), folder = rollouts(count), samples.folder_of(inputs.SMOLLM)
    return (
        lambda: run_command("show", store, count - 1),
        lambda: run_script(scripts.show, table, folder, count - 1),
        lambda printed, text: text.split()[1] in printed and text.split()[-2] in printed,
    )


def labelled(count):
    store = samples.store("labelled texts", count)
    return store.path, samples.arrow(store)


@job("export: {:,} labelled texts", "NumPy", *EXPORTED)
def export(count):
    store, table = labelled(count)
    return (
        lambda: tw.export(store, fresh(), LENGTH, BATCH_SIZE, inputs=["input_ids", "attention_mask"]),
        lambda: scripts.export(table, fresh(), LENGTH, BATCH_SIZE),
        lambda own, batches: own.batches == batches,
    )


@job("tokenway export: {:,} labelled texts", "NumPy", *EXPORTED)
def export_command(count):
    store, table = labelled(count)
    flags = ("--length", LENGTH, "--batch-size", BATCH_SIZE, "--inputs", "input_ids,attention_mask")
    return (
        lambda: run_command("export", store, "--out", fresh(), *flags),
        lambda: run_script(scripts.export, table, fresh(), LENGTH, BATCH_SIZE),
        lambda printed, batches: f" {batches:,} batches" in printed,
    )


def with_outputs(count):
    """An export and a model's outputs for it, and their numbers of batches and classes."""
    store, batches, outputs = samples.store("labelled texts", count), fresh(), fresh().parent
    size, rng = tw.export(store, batches, 8, BATCH_SIZE, overflow="truncate").batches, np.random.default_rng(0)
    for number in range(size):
        rng.random((BATCH_SIZE, len(store.classes)), np.float32).tofile(outputs / f"input_ids_{number}_0.bin")
    return batches, outputs, size, len(store.classes)


@job("score: {:,} labelled texts", "NumPy", *EXPORTED)
def score(count):
    given = with_outputs(count)
    return lambda: tw.score(*given[:2]), lambda: scripts.score(*given), agree_on("correct")


@job("tokenway score: {:,} labelled texts", "NumPy", *EXPORTED)
def score_command(count):
    given = with_outputs(count)
    return (
        lambda: json.loads(run_command("score", *given[:2], "--json")),
        lambda: run_script(scripts.score, *given),
        agree_on("correct"),
    )
