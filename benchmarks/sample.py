"""`sample` in reads of the logits, and what the penalties and a long history add to `Sampler.step`."""

import itertools
import statistics

import numpy as np
import torch
import transformers

import tokenway as tw
from benchmarks import inputs, llama_cpp
from benchmarks.timing import seconds, table

SIZE = 151_936
FILTERS = {
    "k=50 p=.9": tw.SamplingParams(temperature=0.8, top_k=50, top_p=0.9),
    "p=.95": tw.SamplingParams(temperature=0.8, top_p=0.95),
    "none": tw.SamplingParams(temperature=0.8),
}


def over_batches(function, batches, budget=0.3, least=3):
    """Milliseconds: the mean over different batches, since the work depends on the row."""
    return 1e3 * statistics.mean(seconds(lambda b=b: function(b), budget / len(batches), least) for b in batches)


def batches_of(logits, batch_size):
    return [logits[start : start + batch_size] for start in range(0, max(batch_size, 16), batch_size)]


def ours(params):
    steps = itertools.count()
    return lambda logits: tw.sample(logits, params, seed=1, step=next(steps))


def in_transformers(params):
    stages = [transformers.TemperatureLogitsWarper(params.temperature)]
    stages += [transformers.TopKLogitsWarper(params.top_k)] if params.top_k else []
    stages += [transformers.TopPLogitsWarper(params.top_p)] if params.top_p < 1 else []
    processors = transformers.LogitsProcessorList(stages)
    return lambda logits: torch.multinomial(processors(None, torch.as_tensor(logits).float()).softmax(-1), 1)


def peers(params, batches):
    """Milliseconds in transformers and, where it is installed, in llama.cpp."""
    functions = [in_transformers(params), llama_cpp.library() and llama_cpp.sampler(params, batches[0].shape[1])]
    return [function and over_batches(function, batches, least=0) for function in functions]


def main():
    logits = inputs.logits("real", 64, SIZE)
    heads = ("Batch", "Filter", "Tokenway ms", "Reads", "transformers ms", "llama.cpp ms")
    row = table(f"sample, V = {SIZE:,}, real float32 logits", *heads)
    for batch_size, (name, params) in itertools.product((1, 64), FILTERS.items()):
        batches = batches_of(logits, batch_size)
        read, own = over_batches(lambda batch: batch.max(1), batches), over_batches(ours(params), batches)
        row(batch_size, name, own, own / read, *peers(params, batches))

    heads = ("Batch", "Plain ms", "Three penalties, 4,096 tokens", "Added", "The same, 65,536 tokens")
    row = table("Sampler.step with top-p 0.95", *heads)
    text = tw.Tokenizer.load(inputs.SMOLLM).encode(inputs.data_file("text/wiki_demo.txt").read_text())
    plain = FILTERS["p=.95"]
    penalized = plain.replace(repetition_penalty=1.1, frequency_penalty=0.1, presence_penalty=0.1)
    for batch_size in (1, 64):
        cases = ((plain, 4096), (penalized, 4096), (penalized, 65_536))
        batches = batches_of(logits, batch_size)
        turns = [[_step_time(params, text[:length], batches, seed) for params, length in cases] for seed in range(30)]
        before, after, long = map(statistics.median, zip(*turns, strict=True))
        row(batch_size, before, after, f"{after / before - 1:.0%}", long)


def _step_time(params, history, batches, seed):
    """Each row gets other logits at each step, as in decoding: the same ones would soon be penalized flat."""
    rolled = [np.roll(batches[0], shift, axis=0) for shift in range(4)] if len(batches) == 1 else batches
    sampler = tw.Sampler(params, [])
    for row in range(len(rolled[0])):
        sampler.add(params, history[:100], seed=1000 * seed + row, output_ids=history[100:])
    return 1e3 * seconds(lambda: [sampler.step(batch) for batch in rolled], 0) / len(rolled)
