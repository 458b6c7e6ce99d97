"""Processors, sampling and log-probabilities, on torch tensors of a real model's logits."""

import itertools
from functools import partial

import numpy as np
import torch
import transformers as hf

import tokenway as tw
from benchmarks import inputs
from benchmarks.survey.jobs import job
from tokenway import processors

SIZE, BATCH_SIZES = 151_936, (1, 32)
PROCESSORS = {
    "RepetitionPenalty": (processors.RepetitionPenalty(1.1), hf.RepetitionPenaltyLogitsProcessor(1.1)),
    "Temperature": (processors.Temperature(0.8), hf.TemperatureLogitsWarper(0.8)),
    "TopK": (processors.TopK(50), hf.TopKLogitsWarper(50)),
    "TopP": (processors.TopP(0.9), hf.TopPLogitsWarper(0.9)),
}
GREEDY = tw.SamplingParams(temperature=0)
PENALIZED = tw.SamplingParams(top_k=40, repetition_penalty=1.2)
STEPS = 8


def logits_of(rows, size=SIZE):
    return torch.from_numpy(np.resize(inputs.logits("real", rows, size), (rows, size)))


def history(rows):
    return torch.randint(50_000, (rows, 512), generator=torch.Generator().manual_seed(0))


def same_shape(own, other):
    return len(own) == len(other)


@job("processors: {}, batch {}", "transformers", *itertools.product([*PROCESSORS, "all four"], BATCH_SIZES))
def process(name, batch_size):
    own, peer = zip(*(PROCESSORS.values() if name == "all four" else [PROCESSORS[name]]), strict=True)
    arguments = history(batch_size), logits_of(batch_size)
    return (
        partial(processors.ProcessorList(own), *arguments),
        partial(hf.LogitsProcessorList(peer), *arguments),
        lambda own, other: torch.allclose(own.softmax(1), other.softmax(1), atol=1e-3),
    )


@job("sample: greedy from an array, batch {}", "NumPy's argmax", *BATCH_SIZES)
def greedy_from_array(batch_size):
    logits = logits_of(batch_size).numpy()
    return lambda: tw.sample(logits, GREEDY), lambda: logits.argmax(1), np.array_equal


@job("sample: greedy from a tensor, batch {}", "NumPy's argmax", *BATCH_SIZES)
def greedy_from_tensor(batch_size):
    """Both give a tensor. torch's own `argmax` takes ten times as long."""
    logits = logits_of(batch_size)
    return lambda: tw.sample(logits, GREEDY), lambda: torch.from_numpy(logits.numpy().argmax(1)), torch.equal


@job("sample: top 5 log-probabilities, batch {}", "torch", *BATCH_SIZES)
def top_logprobs(batch_size):
    logits = logits_of(batch_size)
    return (
        lambda: tw.sample(logits, GREEDY, logprobs=5),
        lambda: logits.log_softmax(1).topk(5),
        lambda own, other: torch.allclose(own.top_logprobs, other.values, atol=1e-3),
    )


@job("sample: typical, batch 32", "transformers")
def typical():
    logits, params, warper = logits_of(32), tw.SamplingParams(typical_p=0.9), hf.TypicalLogitsWarper(0.9)
    return lambda: tw.sample(logits, params), lambda: warper(None, logits).softmax(1).multinomial(1), same_shape


def draw_from_top(logits):
    values, ids = logits.topk(PENALIZED.top_k)
    return ids.gather(1, values.float().softmax(1).multinomial(1))


@job("sample: top-k from {} tensors, batch {}", "torch", *itertools.product(["float32", "bfloat16"], (2, 48)))
def top_k(dtype, batch_size):
    logits, params = logits_of(batch_size).to(getattr(torch, dtype)), tw.SamplingParams(top_k=PENALIZED.top_k)
    return lambda: tw.sample(logits, params), lambda: draw_from_top(logits), same_shape


def step_by_hand(logits, ids):
    """The histories, each with its next token."""
    seen, penalty = logits.gather(1, ids), PENALIZED.repetition_penalty
    scores = logits.scatter(1, ids, torch.where(seen < 0, seen * penalty, seen / penalty))
    return torch.cat([ids, draw_from_top(scores)], 1)


@job(f"Sampler: {STEPS} steps of {{}} rows, with {{}}", "torch", *itertools.product((4, 64), ("add", "keep", "rows=")))
def sampler(count, change):
    """Before each step a new row takes the oldest one's place; or the rows fork; or only every other row steps."""
    prompts, logits = history(count), logits_of(count // 2 if change == "rows=" else count, 65_536)
    forks, some = torch.arange(count) // 2, torch.arange(0, count, 2)

    def own():
        sampler = tw.Sampler(PENALIZED, prompts, seed=0)
        for _ in range(STEPS):
            if change == "add":
                sampler.remove([0])
                sampler.add(PENALIZED, prompts[0])
            elif change == "keep":
                sampler.keep(forks)
            sampler.step(logits, rows=some if change == "rows=" else None)
        return sampler

    def by_hand():
        ids = prompts
        for _ in range(STEPS):
            if change == "rows=":
                ids = torch.cat([ids, ids[:, -1:]], 1).index_copy_(0, some, step_by_hand(logits, ids[some]))
            else:
                joining = prompts[:1, -1:].expand(1, ids.shape[1])
                ids = step_by_hand(logits, torch.cat([ids[1:], joining]) if change == "add" else ids[forks])
        return ids

    return own, by_hand, same_shape


@job("token_logprobs: {:,} rows, {}", "torch", *itertools.product((4, 700), ("forwards", "with the backward pass")))
def token_logprobs(count, passes):
    logits, ids = logits_of(count, 65_536).requires_grad_(passes != "forwards"), history(count)[:, 0]

    def run(function):
        values = function(logits, ids)
        if logits.requires_grad:
            torch.autograd.grad(values.sum(), logits)
        return values

    return (
        partial(run, tw.token_logprobs),
        partial(run, partial(torch.nn.functional.cross_entropy, reduction="none")),
        lambda own, losses: torch.allclose(own, -losses, atol=1e-3),
    )
