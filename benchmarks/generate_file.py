"""The peak memory of `tokenway generate --input`, for few prompts and for many. A small model hides none of it."""

import itertools
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks import inputs
from benchmarks.timing import table

COUNTS = (100, 10_000)
FLAGS = ("--max-batch-tokens", "4096", "--max-new-tokens", "16", "--top-p", "0.95", "--seed", "0")


def main():
    model = inputs.built("small-llama", _write_model)
    records = inputs.read_jsonl(inputs.data_file("chat/gsm8k_test.jsonl"))
    row = table(f"tokenway generate --input, GSM8K, a random 2-layer model, {' '.join(FLAGS)}", "Prompts", "Peak MB")
    _peak(model, inputs.jsonl("prompts-2.jsonl", lambda: records[:2]), 2)  # Compiles the kernels.
    for count in COUNTS:
        path = inputs.jsonl(f"prompts-{count}.jsonl", lambda n=count: itertools.islice(itertools.cycle(records), n))
        row(count, _peak(model, path, count) / 1e6)


def _write_model(folder):
    """In a process of its own, since a child's peak starts at its parent's size."""
    script = f"""
import transformers as hf
sizes = dict(hidden_size=32, intermediate_size=32, num_hidden_layers=2, num_attention_heads=2, vocab_size=49152)
hf.LlamaForCausalLM(hf.LlamaConfig(**sizes)).save_pretrained({str(folder)!r})
hf.AutoTokenizer.from_pretrained({inputs.SMOLLM!r}).save_pretrained({str(folder)!r})
"""
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)


def _peak(model, path, count):
    """In bytes."""
    with tempfile.TemporaryDirectory() as folder:
        out = Path(folder, "out.jsonl")
        command = [sys.executable, "-m", "tokenway", "generate", model, "--input", path, "--out", out, *FLAGS]
        process = subprocess.Popen([*command, "--no-progress"], stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        assert status == 0 and out.read_bytes().count(b"\n") == count
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
