"""The whole `tokenway prepare` process beside the tokenizing alone in `tokenizers`."""

import sys
import tempfile
from pathlib import Path

import tokenizers

from benchmarks import inputs
from benchmarks.timing import command, once, seconds, table

TOKENWAY = Path(sys.executable).with_name("tokenway")


def prepare_seconds(path, tokenizer, *options, runs=5):
    with tempfile.TemporaryDirectory(dir=inputs.BUILD) as out:
        arguments = ("prepare", path, "--out", out, "--tokenizer", tokenizer, "--overwrite", *options)
        return seconds(command(TOKENWAY, *arguments), 0, runs)


def main():
    path = inputs.corpus()
    texts = [record["text"] for record in inputs.read_jsonl(path)]
    title = f"prepare, {sum(len(text.encode()) for text in texts) / 1e6:.0f} MB of distinct text"
    row = table(title, "Tokenizer", "tokenway prepare s", "tokenizers alone s", "Ratio")
    for name in (inputs.GPT2, inputs.SMOLLM):
        own, peer = prepare_seconds(path, name), _tokenizing_seconds(name, texts)
        row(name, own, peer, peer / own)


def _tokenizing_seconds(name, texts):
    """In batches of 1,000, which is quicker than all at once."""
    backend = tokenizers.Tokenizer.from_pretrained(name)
    return once(lambda: [len(backend.encode_batch_fast(texts[i : i + 1000])) for i in range(0, len(texts), 1000)])
