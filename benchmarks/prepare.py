"""The whole `tokenway prepare` process beside the tokenizing alone in `tokenizers`."""

import statistics
import sys
import tempfile
from pathlib import Path

import tokenizers

from benchmarks import inputs
from benchmarks.timing import command, once, table

TOKENWAY = Path(sys.executable).with_name("tokenway")


def prepare_seconds(path, tokenizer, *options):
    """The median of three runs, each into a new folder."""
    with tempfile.TemporaryDirectory(dir=inputs.BUILD) as out:
        arguments = ("prepare", path, "--tokenizer", tokenizer, *options, "--out")
        return statistics.median(once(command(TOKENWAY, *arguments, f"{out}/{run}")) for run in range(3))


def main():
    path = inputs.corpus()
    texts = [record["text"] for record in inputs.read_jsonl(path)]
    title = f"prepare, {sum(len(text.encode()) for text in texts) / 1e6:.0f} MB of distinct text"
    row = table(title, "Tokenizer", "tokenway prepare s", "tokenizers alone s", "Ratio")
    for name in (inputs.GPT2, inputs.SMOLLM, inputs.BERT, inputs.T5):
        turns = [(prepare_seconds(path, name), _tokenizing_seconds(name, texts)) for _ in range(3)]
        own, peer = map(statistics.median, zip(*turns, strict=True))
        row(name, own, peer, peer / own)


def _tokenizing_seconds(name, texts):
    backend = tokenizers.Tokenizer.from_pretrained(name)
    return once(lambda: [len(backend.encode_batch_fast(texts[i : i + 1000])) for i in range(0, len(texts), 1000)])
