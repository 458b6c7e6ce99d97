"""Decoding in one batch, where waiting prompts take the places of finished rows."""

from __future__ import annotations

import itertools
import time
from collections.abc import Iterator

import numpy as np
import torch

from tokenway.core.ragged import Array, on_host
from tokenway.integrations.transformers.engine.drafts import Drafter
from tokenway.integrations.transformers.engine.drawing import Drawing
from tokenway.integrations.transformers.engine.forward import MOST_ROWS, Forward
from tokenway.integrations.transformers.engine.held import HeldRows
from tokenway.integrations.transformers.engine.request import Request
from tokenway.integrations.transformers.models import refuse_logits
from tokenway.sampling.sampler import Sampler

_LEAST_WAVE = 1 / 8  # Of the running rows. Reading prompts one at a time would double the forward passes.


class ContinuousBatch:
    """The cache holds all of a row but its last token, which the next step reads.

    A row is let in only if it could reach its `max_new_tokens` within the budget, so none has to be put out again.
    """

    def __init__(
        self, forward: Forward, budget: int, drawing: Drawing, seconds: float, drafter: Drafter | None
    ) -> None:
        self._budget, self._drawing, self._drafter, self._seconds = budget, drawing, drafter, seconds
        self._held, self._sampler = HeldRows(forward, budget), Sampler([], [])
        self._running: list[Request] = []
        self._waiting: list[Request] = []

    def run(self, requests: Iterator[Request]) -> Iterator[Request]:
        """Yields each request as it finishes."""
        while (wave := self._next_wave(requests)) or not all(request.finish_reason for request in self._running):
            self._replace_finished(wave)
            self._step()
            yield from [request for request in self._running if request.finish_reason]

    def _next_wave(self, requests: Iterator[Request]) -> list[Request]:
        """The requests that fit beside the unfinished rows, or none if it is better to wait for more room."""
        sizes = [request.most_tokens for request in self._running if not request.finish_reason]
        count, longest, waiting = 0, max(sizes, default=0), self._waiting
        while True:
            if count == len(waiting):
                waiting += itertools.islice(requests, 1)
            if count == len(waiting):
                break
            rows, longest = len(sizes) + count + 1, max(longest, waiting[count].most_tokens)
            if rows > 1 and (rows > MOST_ROWS or rows * longest > self._budget):
                break
            count += 1
        if count < min(len(waiting), _LEAST_WAVE * len(sizes)):
            return []
        wave, self._waiting = waiting[:count], waiting[count:]
        return wave

    def _replace_finished(self, wave: list[Request]) -> None:
        is_finished = np.array([bool(request.finish_reason) for request in self._running], bool)
        keeps_donor = bool(self._running) and is_finished.all()
        if keeps_donor:  # Or a start that all prompts share would go with the last of their rows.
            is_finished[0] = False
        self._drop(is_finished)
        if wave:
            self._admit(wave)
        if keeps_donor:
            self._drop(np.arange(len(self._running)) == 0)

    def _admit(self, wave: list[Request]) -> None:
        starts = [request.prompt_ids[:-1].tolist() for request in wave]
        order = self._held.add(starts)
        if self._drafter:
            self._drafter.add(starts)
        for request in (wave[index] for index in order):
            request.deadline = time.monotonic() + self._seconds
            self._sampler.add(request.params, request.prompt_ids, request.seed)
            self._running.append(request)

    def _drop(self, is_dropped: Array) -> None:
        if not is_dropped.any():
            return
        order = self._held.drop(is_dropped)
        self._sampler.keep(order)
        self._running = [self._running[row] for row in order]
        if self._drafter:
            self._drafter.drop(is_dropped)

    def _step(self) -> None:
        running = self._running
        last = [request.token_ids[-1:] or request.prompt_ids[-1:].tolist() for request in running]
        drafts = self._drafter.propose(running, last, self._room_for_drafts()) if self._drafter else None
        if drafts is None or not drafts.size:
            self._drawing.step(self._sampler, running, self._held.step(last)[:, 0])
        else:
            logits = self._held.step(np.column_stack([last, np.maximum(drafts, 0)]).tolist())
            gained = self._verify(logits, drafts) if self._drawing.is_plain else self._verify_in_turn(logits, drafts)
            self._held.rewind(logits.shape[1] - gained)
        if self._drafter:
            self._drafter.follow(self._held.tokens)

    def _verify(self, logits: torch.Tensor, drafts: Array) -> Array:
        """Gives how many tokens each row gained. They are the very ones that it would draw with no draft."""
        verified = on_host(self._sampler.verify_draft(logits, drafts))
        for request, tokens in zip(self._running, verified.tolist(), strict=True):
            if tokens[0] < 0:
                refuse_logits(request.place)
            for token in tokens:
                if token >= 0 and not request.finish_reason:
                    request.add_token(token)
        return np.count_nonzero(verified >= 0, axis=1)

    def _verify_in_turn(self, logits: torch.Tensor, drafts: Array) -> Array:
        """The same, a position at a time, since a mask depends on the tokens before it."""
        gained, rows = np.zeros(len(drafts), np.int64), list(range(len(drafts)))
        for column, drafted in enumerate(np.pad(drafts, ((0, 0), (0, 1)), constant_values=-1).T):
            tokens = self._drawing.step(self._sampler, self._running, logits[:, column], rows)
            gained[rows] += 1
            rows = [row for row in np.compress(tokens == drafted[rows], rows) if not self._running[row].finish_reason]
            if not rows:
                break
        return gained

    def _room_for_drafts(self) -> int:
        """No row may be given more columns than the budget has counted, which are also within the model's positions."""
        return max(request.most_tokens for request in self._running) - max(map(len, self._held.tokens)) - 2
