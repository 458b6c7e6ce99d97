"""Seeded logits and params that cover the awkward cases."""

import numpy as np
import torch

import tokenway as tw

SHAPES = ("peaked", "gaussian", "ties", "flat", "holes", "rising")
DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def make_logits(rng, shape, size):
    row = rng.normal(size=size)
    if shape == "peaked":
        row = row * 0.3 - 1.3 * np.log(1 + rng.permutation(size)) + 12
    elif shape == "ties":
        row = np.round(row * 2)
    elif shape == "flat":
        row = np.full(size, rng.choice([0.0, -3.0, 7.0]))
    elif shape == "holes":
        row = np.where(rng.random(size) < rng.choice([0.3, 0.999]), -np.inf, row * 3)
    elif shape == "rising":
        row = np.linspace(-20, 4, size)
    return row.astype(np.float32)


def make_params(rng, size, *, rare=True, edits=True):
    def ids(count):  # Small ids too, so that they meet the history's.
        return rng.integers(0, min(size, rng.choice([6, size])), count).tolist()

    options = {
        "temperature": [0, 0.3, 0.8, 1.7],
        "top_k": [1, 2, 50, 700, size + 5],
        "top_p": [1e-8, 0.33, 0.9, 0.95],
        "min_p": [0.001, 0.05, 1.0],
        "repetition_penalty": [0.7, 1.3],
        "frequency_penalty": [-0.4, 0.5],
        "presence_penalty": [-2.0, 0.6],
        "min_tokens_to_keep": [2, 9],
    }
    if edits:
        options |= {
            "min_length": [5, 60],
            "min_new_tokens": [3, 40],
            "stop_token_ids": [ids(3)],
            "logit_bias": [dict(zip(ids(4), [25.0, -5.0, 3.0, -np.inf], strict=True))],
            "allowed_token_ids": [None, None, ids(40)],
            "bad_words_ids": [[ids(1), ids(2), ids(2), ids(3)]],
            "no_repeat_ngram_size": [1, 2, 3],
            "dry_multiplier": [0.8],
            "dry_allowed_length": [1, 3],
            "dry_breaker_ids": [ids(1)],
        }
    if rare:
        options |= {
            "top_n_sigma": [0.0, 1.1, 3.3],
            "typical_p": [1.0, 0.22, 0.91],
            "epsilon_cutoff": [0.0, 3e-4],
            "eta_cutoff": [0.0, 2e-3],
            "xtc_probability": [0.5, 1.0],
            "xtc_threshold": [0.013],
        }
    return tw.SamplingParams(**{k: v[rng.integers(len(v))] for k, v in options.items() if rng.random() < 0.3})


def make_batch(seed, rows, size, **which):
    """Logits, and the other arguments of `sample`."""
    rng = np.random.default_rng(seed)
    logits = np.stack([make_logits(rng, SHAPES[(seed + row) % len(SHAPES)], size) for row in range(rows)])

    def history(row):
        likely = np.append(np.argsort(-logits[row])[:3], np.arange(min(size, 3)))
        return rng.choice(likely, rng.choice([0, 1, 30])).tolist() + rng.integers(0, size, rng.integers(2)).tolist()

    arguments = {
        "params": [make_params(rng, size, **which) for _ in range(rows)],
        "prompt_ids": [history(row) for row in range(rows)],
        "output_ids": [history(row) for row in range(rows)],
        "seed": seed,
    }
    return logits, arguments


def assert_same_values(actual, expected, tolerance=1e-5):
    """NaN equals nothing here, and -inf only -inf."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert not np.isnan(actual).any()
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance, equal_nan=False)
