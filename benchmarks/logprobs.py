"""Log-probabilities of given tokens with their entropy, beside trl's, forwards and with the backward pass."""

import functools

import numpy as np
import torch
from trl.trainer.utils import entropy_from_logits, selective_log_softmax

import tokenway as tw
from benchmarks import inputs
from benchmarks.timing import seconds, table

SIZE, HIDDEN = 151_936, 896  # Qwen2.5-0.5B's.
CASES = [
    ("real", 512, torch.float32),
    ("flat", 512, torch.float32),
    ("real", 512, torch.bfloat16),
    ("real", 8, torch.float32),
]


def with_trl(logits, ids):
    with torch.no_grad():  # Its trainers only log the entropy.
        entropy = entropy_from_logits(logits)
    return selective_log_softmax(logits, ids), entropy


def with_tokenway(logits, ids, weight=None):
    return tw.token_logprobs(logits, ids, entropy=True, weight=weight)


def milliseconds(function, leaves, backward):
    def run():
        with torch.set_grad_enabled(backward):
            logprobs, _ = function()
        if backward:
            torch.autograd.grad(logprobs.sum(), leaves)

    return 1000 * seconds(run, budget=1)


def compare(row, name, leaves, ours, theirs):
    with torch.no_grad():
        for own, other in zip(ours(), theirs(), strict=True):
            torch.testing.assert_close(own, other.float(), rtol=0.05, atol=0.05)  # trl keeps bfloat16.
    cells = []
    for backward in (False, True):
        own, other = (milliseconds(function, leaves, backward) for function in (ours, theirs))
        cells += [own, other, other / own]
    row(name, *cells)


def main():
    headers = ("Tokenway", "trl", "×", "with backward: Tokenway", "trl", "×")
    row = table(f"Log-probabilities and entropy of given tokens, V = {SIZE:,}: milliseconds", "Input", *headers)
    torch.manual_seed(0)
    for kind, count, dtype in CASES:
        values = np.resize(inputs.logits(kind, count, SIZE), (count, SIZE))
        logits, ids = torch.from_numpy(values).to(dtype)[None].requires_grad_(), torch.randint(SIZE, (1, count))
        ours, theirs = (functools.partial(function, logits, ids) for function in (with_tokenway, with_trl))
        compare(row, f"{count} {kind} rows, {str(dtype).removeprefix('torch.')}", [logits], ours, theirs)

    hidden, weight = torch.randn(1, 512, HIDDEN).requires_grad_(), (torch.randn(SIZE, HIDDEN) / 10).requires_grad_()
    ids = torch.randint(SIZE, (1, 512))
    ours, theirs = lambda: with_tokenway(hidden, ids, weight), lambda: with_trl(hidden @ weight.T, ids)
    compare(row, f"512 hidden states of {HIDDEN}, float32", [hidden, weight], ours, theirs)
