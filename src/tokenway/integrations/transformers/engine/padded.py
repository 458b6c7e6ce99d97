"""Batches of prompts of like lengths, set up by transformers' `generate`: for beams, and for models whose rows can't
join a running batch.
"""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from transformers import GenerationConfig, LogitsProcessorList, PreTrainedModel

from tokenway.integrations.transformers.decoding import Decoding
from tokenway.integrations.transformers.engine.beams import search_beams
from tokenway.integrations.transformers.engine.drawing import Drawing
from tokenway.integrations.transformers.engine.forward import MOST_ROWS, Forward
from tokenway.integrations.transformers.engine.plan import MOST_PADDING
from tokenway.integrations.transformers.engine.probe import can_batch, can_pad
from tokenway.integrations.transformers.engine.request import Request
from tokenway.sampling.params import SamplingParams

_PASSES_READ_AT_ONCE = 8
_STEPS_IN_A_PASS = 128  # About as long as a full pass takes, however few rows the steps have.
_SEE_PADDING = {"encoder_repetition_penalty", "encoder_no_repeat_ngram_size"}


@dataclass
class PaddedBatches:
    """Runs requests that come longest first.

    Attributes:
        settings: the names of the config's settings that are on.
        arguments: for transformers' `generate`.
    """

    forward: Forward
    budget: int
    drawing: Drawing
    seconds: float
    settings: set[str]
    arguments: Mapping[str, object]
    num_beams: int

    def run(self, requests: Iterator[Request]) -> Iterator[Request]:
        """Yields each batch's requests when all of them have finished."""
        batch: list[Request] = []
        for request in requests:
            if batch and not self._fits([*batch, request]):
                yield from self._run(batch)
                batch = []
            batch.append(request)
        yield from self._run(batch)

    def _fits(self, batch: list[Request]) -> bool:
        """Whether the last request belongs with the others."""
        first, last, forward = batch[0], batch[-1], self.forward
        width, steps = len(first.prompt_ids), max(request.max_new_tokens for request in batch)
        rows, read = len(batch) * self.num_beams, len(batch) * width
        most_rows = min(MOST_ROWS, self.budget // (width + steps))
        if rows > most_rows or read > _PASSES_READ_AT_ONCE * forward.pass_tokens:
            return False
        has_one_end = self.num_beams > 1 or "forced_eos_token_id" in self.settings
        if has_one_end and last.max_new_tokens != first.max_new_tokens:
            return False
        if self.num_beams > 1 and last.params.stop_token_ids != first.params.stop_token_ids:
            return False
        padding = read - sum(len(request.prompt_ids) for request in batch)
        if len(last.prompt_ids) >= width:
            return len(last.prompt_ids) == width and not padding and can_batch(forward)
        # Padding is fine while it costs less than the steps of one more batch would.
        is_cheap = padding <= max(MOST_PADDING * read, steps * forward.pass_tokens / _STEPS_IN_A_PASS)
        counts_columns = width + steps > forward.reach or "forced_bos_token_id" in self.settings
        sees_padding = (counts_columns and not forward.is_seq2seq) or self.settings & _SEE_PADDING
        return is_cheap and not sees_padding and can_pad(forward)

    def _run(self, batch: list[Request]) -> list[Request]:
        arguments = {**self.arguments, "max_new_tokens": max(request.max_new_tokens for request in batch)}
        if self.num_beams > 1:
            search_beams(self.forward, batch, self.num_beams, arguments | {"max_time": self.seconds})
            return batch

        def decode(
            model: PreTrainedModel,
            input_ids: torch.Tensor,
            logits_processor: LogitsProcessorList,
            generation_config: GenerationConfig,
            **inputs: object,
        ) -> None:
            del inputs["stopping_criteria"]
            params, seeds = [self._params(request) for request in batch], [request.seed for request in batch]
            self._decode(Decoding(model, input_ids, generation_config, inputs, params, seeds, logits_processor), batch)

        prompts = self.forward.padded([request.prompt_ids for request in batch])
        self.forward.model.generate(**prompts, **arguments, custom_generate=decode)
        return batch

    def _decode(self, decoding: Decoding, batch: Sequence[Request]) -> None:
        for request in batch:
            request.deadline = time.monotonic() + self.seconds
        while not decoding.finished.all():
            decoding.score()
            rows = np.flatnonzero(~decoding.finished[decoding.rows])
            logits = None if decoding.logits is decoding.scores else decoding.logits
            requests = [batch[row] for row in decoding.rows.tolist()]
            tokens = self.drawing.step(decoding.sampler, requests, decoding.scores, rows.tolist(), logits)
            decoding.extend(decoding.rows[rows], tokens.clip(0))  # A row that failed has -1.
            decoding.finished[:] = [bool(request.finish_reason) for request in batch]

    def _params(self, request: Request) -> SamplingParams:
        """An end that the config forces on the last token wins over a minimum length, as it does in transformers."""
        params, before_last = request.params, request.max_new_tokens - 1
        if "forced_eos_token_id" not in self.settings:
            return params
        start = 1 if self.forward.is_seq2seq else len(request.prompt_ids)
        return params.replace(
            min_new_tokens=min(params.min_new_tokens, before_last),
            min_length=min(params.min_length, start + before_last),
        )
