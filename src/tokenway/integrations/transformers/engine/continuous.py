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
from tokenway.integrations.transformers.engine.plan import shared_starts
from tokenway.integrations.transformers.engine.request import Request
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
        while True:
            is_finished = np.array([bool(request.finish_reason) for request in self._running], bool)
            if not is_finished.all():
                self._drop(is_finished)
                self._admit(self._next_wave(requests))
            elif self._peek(requests, 0):
                self._start_over(requests)
            else:
                return
            self._step()
            yield from [request for request in self._running if request.finish_reason]

    def _peek(self, requests: Iterator[Request], place: int) -> Request | None:
        """The waiting request at this place, which is at most one past those that were taken."""
        if place == len(self._waiting):
            self._waiting += itertools.islice(requests, 1)
        return self._waiting[place] if place < len(self._waiting) else None

    def _next_wave(self, requests: Iterator[Request]) -> list[Request]:
        """The requests that fit beside the running rows, or none if it is better to wait for more room."""
        count, longest = 0, max((request.most_tokens for request in self._running), default=0)
        while request := self._peek(requests, count):
            rows, longest = len(self._running) + count + 1, max(longest, request.most_tokens)
            if rows > 1 and (rows > MOST_ROWS or rows * longest > self._budget):
                break
            count += 1
        if count < min(len(self._waiting), _LEAST_WAVE * len(self._running)):
            return []
        wave, self._waiting = self._waiting[:count], self._waiting[count:]
        return wave

    def _start_over(self, requests: Iterator[Request]) -> None:
        """All rows have finished. One that starts as the next prompt does stays until the next wave has copied it."""
        rows = len(self._running)
        (shared,) = shared_starts([*self._held.tokens, self._waiting[0].prompt_ids[:-1].tolist()], rows)
        self._drop(np.arange(rows) != shared.donor)
        if self._running:
            self._admit(self._next_wave(requests))
            self._drop(np.arange(len(self._running)) == 0)
        if not self._running:
            self._admit(self._next_wave(requests))

    def _admit(self, wave: list[Request]) -> None:
        if not wave:
            return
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
        for row, request in enumerate(running):
            if request.finish_reason == "error":
                self._held.wipe(row)

    def _verify(self, logits: torch.Tensor, drafts: Array) -> Array:
        """Gives how many tokens each row gained. They are the very ones that it would draw with no draft."""
        verified = on_host(self._sampler.verify_draft(logits, drafts))
        gained = np.zeros(len(drafts), np.int64)
        for row, (request, tokens) in enumerate(zip(self._running, verified.tolist(), strict=True)):
            if tokens[0] < 0:
                request.fail()
            for token in tokens:
                if token >= 0 and not request.finish_reason:
                    request.add_token(token)
                    gained[row] += 1
        return gained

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
