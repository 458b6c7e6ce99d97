"""Tiny models in which a wrong position or a leak can't hide, and ways to run them."""

import contextlib
import functools

import numpy as np

from scripts.model_table.tiny import VOCABULARY, tiny_config, tiny_model
from tests.language_models import GREEDY, alone_in_transformers
from tokenway.integrations.transformers.engine.engine import Engine
from tokenway.integrations.transformers.engine.request import Request


def fresh_model(kind="llama", attention="sdpa", **changes):
    model = tiny_model(tiny_config(kind, **changes), attention=attention)
    model.generation_config.update(eos_token_id=None, forced_eos_token_id=None, use_cache=True)
    return model


model_of = functools.cache(fresh_model)


def random_prompts(lengths, start=0, seed=0):
    """Each has its length after a start that all share."""
    random = np.random.default_rng(seed)
    shared = random.integers(8, VOCABULARY - 8, start)
    return [np.concatenate([shared, random.integers(8, VOCABULARY - 8, length)]) for length in lengths]


def run(model, prompts, new_tokens, params=GREEDY, **options):
    """The finished requests, in the prompts' order. Without params, the config's are used."""
    engine = Engine(model, follows_config=params is None, **options)
    params = params or engine.params(stop_token_ids=engine.stop_ids)
    counts = new_tokens if isinstance(new_tokens, list) else [new_tokens] * len(prompts)
    requests = [
        Request(ids, params, seed, engine.room(ids, count))
        for seed, (ids, count) in enumerate(zip(prompts, counts, strict=True))
    ]
    assert sorted(map(id, engine.run(requests))) == sorted(map(id, requests))
    return requests


def tokens(*arguments, **options):
    return [request.token_ids for request in run(*arguments, **options)]


def in_transformers(model, prompts, new_tokens, **options):
    counts = new_tokens if isinstance(new_tokens, list) else [new_tokens] * len(prompts)
    return [
        alone_in_transformers(model, ids.tolist(), **options, **({"max_new_tokens": count} if count else {}))
        for ids, count in zip(prompts, counts, strict=True)
    ]


@contextlib.contextmanager
def passes_of(model):
    """The rows and columns of each forward pass."""
    shapes = []
    with model.get_input_embeddings().register_forward_hook(lambda _, ids, __: shapes.append(ids[0].shape)):
        yield shapes


def positions_in(shapes):
    return sum(rows * columns for rows, columns in shapes)
