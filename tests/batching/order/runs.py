"""Sources in which every row can be told from its tokens, for tests of whole runs."""

import itertools
import json

import numpy as np
from hypothesis import HealthCheck, settings

import tokenway as tw
from tests.made_up import counting

SEEDED = settings(
    derandomize=True, database=None, deadline=None, max_examples=15, suppress_health_check=list(HealthCheck)
)
SOURCE_TOKENS = 10_000  # Source `n` has the tokens from `n` times this, each once.

VIEWS = {
    "rows": lambda rows: tw.concat([rows]),
    "split": lambda rows: tw.split(rows, 0.2)[0],
    "packs": lambda rows: tw.pack(rows, 8),
    "packs of a split": lambda rows: tw.pack(tw.split(rows, 0.2)[0], 8),
    "windows": lambda rows: tw.windows(rows, 5, keep_tail=True),
    "windows and windows": lambda rows: tw.concat([tw.windows(half, 5) for half in tw.split(rows, 0.5)]),
}


def documents(number, count):
    return counting(np.random.default_rng(number).integers(2, 9, count), number * SOURCE_TOKENS + 1)


def run(rows, count, state=None, *, world_size=1, remix=False, **options):
    """`count` steps, through the epochs, each as its rows' tokens; and the state after them."""
    options |= {"layout": "padded", "pad_id": 0, "world_size": world_size}
    loaders = [tw.Loader(rows, rank=rank, **options) for rank in range(world_size)]
    for loader in loaders if state else ():
        loader.load_state_dict(state, remix=remix)
    endless = [itertools.chain.from_iterable(itertools.repeat(loader)) for loader in loaders]
    steps = [[row for batches in endless for row in rows_in(next(batches))] for _ in range(count)]
    states = [loader.state_dict() for loader in loaders]
    assert states == [json.loads(json.dumps(states[0]))] * world_size
    return steps, states[0]


def rows_in(batch):
    lines = zip(batch.rows, batch["input_ids"].tolist(), strict=True)
    return [tuple(filter(None, tokens)) for row, tokens in lines if row >= 0]


def flat(steps):
    return list(itertools.chain(*steps))
