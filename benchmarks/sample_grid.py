"""`sample` beside the faster peer, over batch sizes, vocabularies, kinds of logits, filters and array types."""

import itertools

import torch

from benchmarks import inputs
from benchmarks.sample import FILTERS, batches_of, ours, over_batches, peers
from benchmarks.timing import table

BATCH_SIZES = (1, 8, 64, 256)


def main():
    title = "Times faster than the faster peer, as NumPy float32 / torch float32 / torch bfloat16"
    row = table(title, "V", "Logits", "Filter", *(f"Batch {size}" for size in BATCH_SIZES))
    ratios = []
    for size, kind in itertools.product((50_257, 151_936, 262_144), ("real", "zipf", "flat")):
        logits = inputs.logits(kind, max(BATCH_SIZES), size)
        for name, params in FILTERS.items():
            cells = [_ratios(params, batches_of(logits, batch_size)) for batch_size in BATCH_SIZES]
            ratios += itertools.chain(*cells)
            row(size, kind, name, *(" / ".join(f"{ratio:.1f}" for ratio in cell) for cell in cells))
    print(f"\nLowest: {min(ratios):.1f}. Median: {sorted(ratios)[len(ratios) // 2]:.0f}.")


def _ratios(params, batches):
    """The peers compute in float32, and are not charged for converting to it."""
    peer = min(filter(None, peers(params, batches)))
    tensors = [torch.from_numpy(batch) for batch in batches]
    forms = (batches, tensors, [tensor.bfloat16() for tensor in tensors])
    return [peer / over_batches(ours(params), form, budget=0.1) for form in forms]
