"""Multiple-choice items with SmolLM2-135M, beside lm-evaluation-harness at its best batch size."""

import csv
import random

import numpy as np
import transformers
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM

import tokenway as tw
from benchmarks import inputs
from benchmarks.timing import in_turn, once, table

BATCH_SIZES = (4, 16, 64)


def rows_of(name, **dialect):
    with inputs.data_file(name).open(newline="") as file:
        return list(csv.DictReader(file, **dialect))


def intents(count, shots):
    """Banking77, with the right intent among four."""
    rng, rows = random.Random(0), rows_of("classify/banking77_train.csv")
    rows = [(row["text"], " " + row["category"].replace("_", " ")) for row in rng.sample(rows, 1000)]
    names = sorted({name for _, name in rows})
    question = "Customer: {}\nQuestion: What does the customer need help with?\nAnswer:"
    start = "".join(question.format(text) + name + "\n\n" for text, name in rows[:shots])
    return [
        (start + question.format(text), choice)
        for text, name in rows[shots : shots + count]
        for choice in [name, *rng.sample([other for other in names if other != name], 3)]
    ]


def sentiments(count):
    """SST-2 as the harness asks it. Each choice is one token, so it too reads the context once."""
    question = "{}\nQuestion: Is this sentence positive or negative?\nAnswer:"
    rows = rows_of("classify/sst2_dev.tsv", delimiter="\t", quoting=csv.QUOTE_NONE)[:count]
    return [(question.format(row["sentence"]), choice) for row in rows for choice in (" negative", " positive")]


def compare(row, name, pairs, model, tok):
    peer_tok, results = transformers.AutoTokenizer.from_pretrained(inputs.SMOLLM), {}
    requests = [Instance("loglikelihood", {}, pair, 0) for pair in pairs]

    def ours():
        results["ours"] = tw.loglikelihood(model, tok, *zip(*pairs, strict=True))

    def theirs(batch_size, count=None):
        harness = HFLM(model, tokenizer=peer_tok, batch_size=batch_size)
        return lambda: results.update(theirs=harness.loglikelihood(requests[:count], disable_tqdm=True))

    best = min(BATCH_SIZES, key=lambda size: once(theirs(size, 128)))
    own, other = in_turn([ours, theirs(best)], rounds=1)
    gaps = np.abs(np.array(results["ours"], float) - np.array(results["theirs"], float))
    assert not gaps[:, 1].any()
    row(name, len(pairs), own, other, best, other / own, f"{gaps[:, 0].max():.0e}")


def main():
    model, tok = inputs.smollm(), tw.Tokenizer.load(inputs.SMOLLM)
    headers = ("Items", "Pairs", "Tokenway", "lm-evaluation-harness", "Its batch", "×", "Largest difference")
    row = table("Log-likelihoods of multiple-choice items: seconds", *headers)
    compare(row, "Banking77, four choices", intents(100, 0), model, tok)
    compare(row, "the same after five examples", intents(32, 5), model, tok)
    compare(row, "SST-2, two choices of one token", sentiments(200), model, tok)
