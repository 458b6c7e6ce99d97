"""Epochs of shuffled batches in one process, planning at scale, and the first batch of a very large store."""

import functools
import importlib.util
import json
import logging
import os
import sys
import tempfile
import types
import warnings
from pathlib import Path

import datasets
import numpy as np
import torch
import transformers
from torch.utils.data import DataLoader

import tokenway as tw
from benchmarks import inputs
from benchmarks.cold import write_documents
from benchmarks.timing import command, in_turn, seconds, table
from tests.stores import schema_of, write_shards
from tokenway.core.ragged import Ragged
from tokenway.store.columns.writing import ColumnWriter

WINDOW = 4096
SHARDS, SHARD_ROWS = 100, 1_000_000
FIRST_BATCH = """
import json, re, sys, time
start = time.perf_counter()
import tokenway as tw
loader = tw.Loader(tw.Store.open(sys.argv[1]), 32, seed=1)
if sys.argv[2] == "resumed":
    loader.load_state_dict(loader.state_dict() | {"epoch": 3, "position": 87_654_321})
next(iter(loader))
private = int(re.search(r"RssAnon:\\s+(\\d+)", open("/proc/self/status").read())[1])
print(json.dumps([time.perf_counter() - start, private * 1024 / 1e6]))
"""


def epoch_seconds(loader, budget=1.0):
    return seconds(lambda: sum(1 for _ in loader), budget)


def chats():
    store = tw.prepare(inputs.chats(), inputs.BUILD / "chats", inputs.SMOLLM, overwrite=True, quiet=True)
    dataset = datasets.Dataset.from_list(list(store))
    millions = store.manifest.counts["tokens"] / 1e6
    title = f"Loader, batch 32, {len(store):,} real chats: million real tokens a second"
    row = table(title, "Layout", "Tokenway", "datasets + DataLoader + transformers' collator", "Ratio")
    padding = transformers.DataCollatorForSeq2Seq(transformers.AutoTokenizer.from_pretrained(inputs.SMOLLM))
    flattening = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)
    for layout, collator in {"padded": padding, "flat": flattening}.items():
        own = epoch_seconds(tw.Loader(store, 32, layout=layout, return_tensors="pt"))
        peer = epoch_seconds(DataLoader(dataset, 32, shuffle=True, collate_fn=collator))
        row(layout, millions / own, millions / peer, peer / own)
    return store


def write_texts(folder, shards):
    return write_shards(folder, ({"input_ids": ids} for ids in shards), schema_of("text"))


def megatron_windows(prefix, resets):
    """megatron-core's dataset over the pair at `prefix`, without the attention mask that it would build."""
    with warnings.catch_warnings(action="ignore"):
        from megatron.core.datasets import gpt_dataset, indexed_dataset, utils

    logging.getLogger("megatron").setLevel(logging.ERROR)
    tokenizer = types.SimpleNamespace(eod=2, vocab_size=49152, unique_identifiers={})
    switches = {"reset_position_ids": resets, "eod_mask_loss": resets, "reset_attention_mask": False}
    config = gpt_dataset.GPTDatasetConfig(
        random_seed=0, sequence_length=WINDOW, tokenizer=tokenizer, create_attention_mask=False, **switches
    )
    documents = indexed_dataset.IndexedDataset(str(prefix))
    indices = np.arange(len(documents), dtype=np.int32)
    return gpt_dataset.GPTDataset(documents, str(prefix), indices, None, utils.Split.train, config)


def windows(chat_store, folder):
    ids = Ragged.from_rows([np.append(row["input_ids"][row["input_ids"] != 2], 2) for row in chat_store] * 4, np.uint16)
    store, column = write_texts(folder / "text", [ids]), ColumnWriter(folder / "megatron", "uint16")
    column.append(ids)
    column.close()
    title = f"Windows of {WINDOW:,}, batch 8, Megatron layout: million tokens a second"
    row = table(title, "Documents", "Tokenway", "GPTDataset + DataLoader", "Ratio")
    for name, resets in {"joined": False, "positions reset, ends masked": True}.items():
        rows = tw.windows(store, WINDOW, reset_position_ids=resets, eod_mask_loss=resets)
        millions = len(rows) * WINDOW / 1e6
        own = epoch_seconds(tw.Loader(rows, 8, layout="megatron", return_tensors="pt"))
        if importlib.util.find_spec("megatron"):
            peer = epoch_seconds(DataLoader(megatron_windows(folder / "megatron", resets), 8))
            row(name, millions / own, millions / peer, peer / own)
        else:
            row(name, millions / own, "megatron-core is not installed", None)


def default_windows(folder, shards=20):
    """The peers get windows that are cut already, and give one int64 tensor where we give three."""
    if not importlib.util.find_spec("litdata"):
        raise inputs.MissingInputError("LitData is missing; see benchmarks/peers.txt")
    os.environ["LITDATA_DISABLE_VERSION_CHECK"] = "1"
    import litdata

    store = write_documents(folder / "store", shards, 4400)
    rows, ids = tw.windows(store, WINDOW), store.readers["input_ids"].read(0, len(store)).values
    cut = ids[: len(rows) * WINDOW].reshape(-1, WINDOW)
    (folder / "litdata").mkdir()
    chunks = litdata.streaming.Cache(str(folder / "litdata"), chunk_size=1 << 25, item_loader=litdata.TokensLoader())
    for number, window in enumerate(cut):
        chunks[number] = torch.tensor(window)
    chunks.done()
    chunks.merge()
    streamed = litdata.StreamingDataset(str(folder / "litdata"), item_loader=litdata.TokensLoader(WINDOW), shuffle=True)
    own, peer = tw.Loader(rows, 8, return_tensors="pt"), litdata.StreamingDataLoader(streamed, batch_size=8)
    picks = np.split(np.random.default_rng(0).permutation(len(cut)), range(8, len(cut), 8))

    def three_tensors(pick):
        block = np.empty((3, len(pick), WINDOW), np.int64)
        block[:2], block[2] = cut[pick], 1
        return [*map(torch.from_numpy, block)]

    epochs = {
        "Tokenway": lambda: (batch["input_ids"] for batch in own),
        "LitData's TokensLoader": lambda: (batch.long() for batch in peer),
        "one NumPy gather": lambda: (torch.from_numpy(cut[pick].astype(np.int64)) for pick in picks),
        "the same, with labels and a mask": lambda: (three_tensors(pick)[0] for pick in picks),
    }

    def run(epoch):
        assert sum(map(torch.numel, epoch())) == cut.size

    times = in_turn([functools.partial(run, epoch) for epoch in epochs.values()], 5)
    row = table(f"Default windows of {WINDOW:,}, batch 8, to torch", "Loader", "Million tokens a second", "Ratio")
    for name, taken in zip(epochs, times, strict=True):
        row(name, cut.size / 1e6 / taken, taken / times[0])


def first_batch(folder):
    lengths = np.random.default_rng(0).integers(2, 7, SHARD_ROWS)
    write_texts(folder, (Ragged.from_lengths(np.full(lengths.sum(), n, np.uint16), lengths) for n in range(SHARDS)))
    title = f"From a new process to the first shuffled batch of {SHARDS * SHARD_ROWS:,} rows, imports included"
    row = table(title, "Start", "Seconds", "Private memory, MB")
    for start in ("fresh", "resumed"):
        run = command(sys.executable, "-c", FIRST_BATCH, folder, start)
        row(start, *np.median([json.loads(run().stdout) for _ in range(5)], axis=0).tolist())


def planning(folder):
    lengths = np.random.default_rng(0).integers(2, 40, SHARD_ROWS)
    store = write_texts(folder, (Ragged.from_lengths(np.full(lengths.sum(), n, np.uint16), lengths) for n in range(10)))
    row = table(f"Planning, on {len(store):,} rows", "Work", "Milliseconds")
    batches = iter(tw.Loader(store, 8, balance=True, rank=0, world_size=4096))
    row("a balanced step of 8 rows for each of 4,096 ranks", 1e3 * seconds(lambda: next(batches)))
    options = {"max_tokens": 400, "group_by_length": True}
    row(
        "a new loader's len(), with max_tokens and group_by_length",
        1e3 * seconds(lambda: len(tw.Loader(store, **options))),
    )


def main():
    store = chats()
    with tempfile.TemporaryDirectory(dir=inputs.BUILD) as folder:  # The large store takes 3.6 GB.
        windows(store, Path(folder))
        planning(Path(folder) / "planned")
        first_batch(Path(folder) / "large")
        default_windows(Path(folder) / "default")
