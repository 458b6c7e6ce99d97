"""Guessing the next few tokens, for the model to check in one forward pass."""

from __future__ import annotations

import abc
from collections.abc import Sequence

import numpy as np
import torch
from transformers import Cache

from tokenway.core.ragged import Array, on_host
from tokenway.integrations.transformers.engine.forward import Forward
from tokenway.integrations.transformers.engine.held import HeldRows
from tokenway.integrations.transformers.engine.request import Request
from tokenway.sampling.functions import sample


class Drafter(abc.ABC):
    """One that keeps a state for each row is told of the rows that join and leave, as `HeldRows` is."""

    @abc.abstractmethod
    def propose(self, requests: Sequence[Request], last: list[list[int]], most: int) -> Array:
        """`[rows, n]` ids to follow each row's `last` token, with n up to `most`, and -1 after a shorter guess."""

    def add(self, sequences: Sequence[list[int]]) -> None:
        return

    def drop(self, is_dropped: Array) -> None:
        return

    def follow(self, tokens: Sequence[list[int]]) -> None:
        """After a step, with what the model has now read of each row."""
        return


class PromptLookup(Drafter):
    """Guesses that a row goes on as it did the last time that it ended in the same tokens."""

    def __init__(self, most: int) -> None:
        self._most = most

    def propose(self, requests: Sequence[Request], last: list[list[int]], most: int) -> Array:
        guesses = [self._guess(_history(request), min(most, self._most)) for request in requests]
        width = sum(map(len, guesses)) // len(guesses)  # Every row pays for the columns, so the longest can't set them.
        return np.array([(guess + [-1] * width)[:width] for guess in guesses], np.int64)

    @staticmethod
    def _guess(history: Array, most: int) -> list[int]:
        """A longer match is likelier to go on, so it earns a longer guess. One token alone earns none."""
        ends, matched = np.arange(len(history) - 1), 0
        while 2 * (matched - 1) < most:
            longer = ends[ends >= matched]
            longer = longer[history[longer - matched] == history[-1 - matched]] if len(longer) else longer
            if not len(longer):
                break
            ends, matched = longer, matched + 1
        count = min(2 * (matched - 1), most)
        return (
            np.resize(history[ends[-1] + 1 :], count).tolist() if count > 0 else []
        )  # At the end it goes round again.


class DraftForward(Forward):
    """A family's models may pad one vocabulary to different sizes, so the draft may lack an id that the model drew."""

    def after(self, cache: Cache, ids: Sequence[Sequence[int]], lengths: Sequence[int], kept: int) -> torch.Tensor:
        return super().after(cache, np.minimum(ids, self.known_ids - 1).tolist(), lengths, kept)


class DraftModel(Drafter):
    """Draws with each row's own seed and controls. The random numbers are then the ones that the model will use, so a
    guess is right nearly as often as the two distributions overlap.
    """

    def __init__(self, forward: DraftForward, budget: int, most: int, vocab_size: int) -> None:
        self._held, self._most, self._vocab_size = HeldRows(forward, budget), most, vocab_size

    def propose(self, requests: Sequence[Request], last: list[list[int]], most: int) -> Array:
        params, seeds = [request.params for request in requests], [request.seed for request in requests]
        prompts = [request.prompt_ids for request in requests]
        drafts = np.zeros((len(requests), 0), np.int64)
        for _ in range(min(most, self._most)):
            logits = self._held.step(last)[:, 0]
            logits = torch.nn.functional.pad(logits, (0, self._vocab_size - logits.shape[1]), value=-torch.inf)
            outputs = [request.token_ids + row for request, row in zip(requests, drafts.tolist(), strict=True)]
            tokens = on_host(sample(logits, params, seeds, prompt_ids=prompts, output_ids=outputs)).clip(0)
            drafts, last = np.column_stack([drafts, tokens]), tokens[:, None].tolist()
        return drafts

    def add(self, sequences: Sequence[list[int]]) -> None:
        self._held.add(sequences)

    def drop(self, is_dropped: Array) -> None:
        self._held.drop(is_dropped)

    def follow(self, tokens: Sequence[list[int]]) -> None:
        extra = np.array([len(own) - len(row) for own, row in zip(self._held.tokens, tokens, strict=True)])
        if extra.min() < 0:  # A whole guess was right, and its last token has not been read.
            self._held.step([row[-1:] for row in tokens])
            extra += 1
        self._held.rewind(extra)


def _history(request: Request) -> Array:
    return np.concatenate([request.prompt_ids, np.array(request.token_ids, np.int64)])
