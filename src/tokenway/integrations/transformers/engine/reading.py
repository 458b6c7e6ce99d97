"""A model's outputs at the ends of many sequences, with next to no padding, and with a shared start read once."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from transformers import PreTrainedModel

from tokenway.core.errors import check_int
from tokenway.core.ragged import Array
from tokenway.integrations.transformers.engine.forward import MOST_ROWS, Forward, without_dropout
from tokenway.integrations.transformers.engine.held import HeldRows
from tokenway.integrations.transformers.engine.plan import passes, reading_order, shared_starts
from tokenway.integrations.transformers.engine.probe import can_hold_rows

Read = Iterator[tuple[list[int], torch.Tensor]]


@torch.inference_mode()
def read_sequences(
    model: PreTrainedModel,
    sequences: Sequence[Array],
    wanted: Sequence[int],
    max_batch_tokens: int | None = None,
    *,
    hidden: bool = False,
) -> Read:
    """Yields the indices of some sequences and their `[rows, n, V]` logits, a forward pass at a time.

    Args:
        model: a causal model.
        wanted: how many of each sequence's last positions are needed, from 1 to its length. They are the last of the n.
        hidden: give the last hidden states in place of the logits.
    """
    forward, lists = Forward(model, hidden=hidden), [sequence.tolist() for sequence in sequences]
    budget = (
        forward.default_budget() if max_batch_tokens is None else check_int("max_batch_tokens", max_batch_tokens, 1)
    )
    forward.pass_tokens = min(forward.pass_tokens, budget)
    with without_dropout(model):
        order = reading_order(lists, list(map(len, lists)))
        # A cache is kept only for those that share a start, since it is no help to the others.
        shared = shared_starts([lists[index] for index in order])
        sharing = {order[one] for place, (donor, count) in enumerate(shared) if count for one in (place, donor)}
        held = [index for index in order if index in sharing and len(lists[index]) <= forward.reach]
        if held and can_hold_rows(Forward(model)):
            yield from _read_held(forward, lists, wanted, held, budget)
            order = sorted(set(order) - set(held))
        yield from _read_whole(forward, lists, wanted, order)


def _read_held(forward: Forward, lists: list[list[int]], wanted: Sequence[int], order: list[int], budget: int) -> Read:
    held = HeldRows(forward, budget)
    for wave in _waves(lists, order, budget):
        for members, values in held.read([lists[index] for index in wave], [wanted[index] for index in wave]):
            assert values is not None
            yield [wave[member] for member in members], values
        donor = held.tokens.index(lists[wave[-1]])  # The next wave may start as this one ended.
        held.drop(np.arange(len(held.tokens)) != donor)


def _waves(lists: list[list[int]], order: list[int], budget: int) -> Iterator[list[int]]:
    """Each fits the budget beside the last sequence of the one before."""
    wave: list[int] = []
    longest = 0
    for index in order:
        if wave and (len(wave) == MOST_ROWS or (len(wave) + 2) * max(longest, len(lists[index])) > budget):
            yield wave
            wave, longest = [], len(lists[wave[-1]])
        wave.append(index)
        longest = max(longest, len(lists[index]))
    yield wave


def _read_whole(forward: Forward, lists: list[list[int]], wanted: Sequence[int], order: list[int]) -> Read:
    """Padded on the right, which no earlier position of a causal model can see."""
    order = sorted(order, key=lambda index: -len(lists[index]))
    beyond = sum(len(lists[index]) > forward.reach for index in order)
    for indices in (order[:beyond], order[beyond:]):
        for part in passes([len(lists[index]) for index in indices], forward.pass_tokens):
            group = indices[part]
            width, kept = len(lists[group[0]]), max(wanted[index] for index in group)
            padding = [width - len(lists[index]) for index in group]
            ids = [lists[index] + [0] * count for index, count in zip(group, padding, strict=True)]
            values = forward.whole(ids, min(kept + padding[-1], width))
            if padding[-1]:
                columns = (values.shape[1] - np.array(padding)[:, None] + np.arange(-kept, 0)).clip(0)
                values = values[np.arange(len(group))[:, None], columns]
            yield group, values
