"""The whole `tokenway prepare` process beside the tokenizing alone in `tokenizers`, and a bare gigatoken script.

The job gets its tokenizer as a folder. A name adds a look-up on the hub, which is timed apart.
"""

import statistics
import sys
import tempfile
from pathlib import Path

import numpy as np
import tokenizers

import tokenway as tw
from benchmarks import inputs
from benchmarks.timing import command, into_empty, once, table

TOKENWAY = Path(sys.executable).with_name("tokenway")

LOOK_UP = """
import sys, time
import tokenway.jobs.prepare.prepare
from tokenway.text.tokenizer import hub
start = time.perf_counter()
folder = hub.snapshot(sys.argv[1], None, ["tokenizer.json"])
print(time.perf_counter() - start, folder)
"""

BARE = """
import sys, gigatoken
ids = gigatoken.Tokenizer(sys.argv[1]).encode_files(gigatoken.JsonlFileSource([sys.argv[2]], field="text"))
ids.layout.content.data.astype("uint16").tofile(sys.argv[3])
"""
FLUSH = "import os; os.fsync(os.open(sys.argv[3], os.O_RDONLY))"


def look_up(name):
    """The seconds that it adds to a new process, with the client's imports; and the folder that it finds."""
    tw.Tokenizer.load(name)  # Fills the cache.
    runs = [command(sys.executable, "-c", LOOK_UP, name, text=True)().stdout.strip().split(" ", 1) for _ in range(3)]
    return statistics.median(float(seconds) for seconds, _ in runs), runs[0][1]


def prepare_seconds(path, tokenizer, *options):
    """The median of three runs, each into a new folder."""
    with tempfile.TemporaryDirectory(dir=inputs.BUILD) as out:
        arguments = ("prepare", path, "--tokenizer", tokenizer, *options, "--out")
        return statistics.median(once(command(TOKENWAY, *arguments, f"{out}/{run}")) for run in range(3))


def main():
    path = inputs.corpus()
    texts = [record["text"] for record in inputs.read_jsonl(path)]
    title = f"prepare, {sum(len(text.encode()) for text in texts) / 1e6:.0f} MB of distinct text"
    row = table(title, "Tokenizer", "tokenway prepare s", "tokenizers alone s", "Ratio", "Look-up s")
    for name in (inputs.GPT2, inputs.SMOLLM, inputs.BERT, inputs.T5):
        lookup, folder = look_up(name)
        turns = [(prepare_seconds(path, folder), _tokenizing_seconds(name, texts)) for _ in range(3)]
        own, peer = map(statistics.median, zip(*turns, strict=True))
        row(name, own, peer, peer / own, lookup)
    beside_gigatoken(path)


def beside_gigatoken(corpus, rounds=9):
    """The script holds all ids in memory, writes no index or checksum, and doesn't wait for the disk.

    It is also timed with that wait, which `prepare` makes so that a finished store survives a power cut.
    """
    tokenizer = look_up(inputs.GPT2)[1]
    columns = "MB", "tokenway prepare s", "bare gigatoken script s", "Ratio", "with fsync s", "Ratio"
    row = table("prepare, GPT-2, whole processes", *columns)
    for repeats in (1, 4):
        with tempfile.TemporaryDirectory(dir=inputs.BUILD) as scratch:
            path, out = Path(scratch, "texts.jsonl"), Path(scratch, "out")
            path.write_bytes(corpus.read_bytes() * repeats)
            arguments = f"{tokenizer}/tokenizer.json", path, out / "ids"
            jobs = [
                command(TOKENWAY, "prepare", path, "--tokenizer", tokenizer, "--out", out / "store"),
                command(sys.executable, "-c", BARE, *arguments),
                command(sys.executable, "-c", BARE + FLUSH, *arguments),
            ]
            own, peer, flushed = into_empty(out, jobs, rounds)
            row(round(path.stat().st_size / 1e6), own, peer, peer / own, flushed, flushed / own)
            out.mkdir()
            for job in jobs:
                job()
            store = tw.Store.open(out / "store")
            ids = store.readers["input_ids"].read(0, len(store))
            assert np.array_equal(np.delete(ids.values, ids.offsets[1:] - 1), np.fromfile(out / "ids", np.uint16))


def _tokenizing_seconds(name, texts):
    backend = tokenizers.Tokenizer.from_pretrained(name)
    return once(lambda: [len(backend.encode_batch_fast(texts[i : i + 1000])) for i in range(0, len(texts), 1000)])
