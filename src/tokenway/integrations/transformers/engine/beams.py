"""transformers' own beam search, under our controls."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch

from tokenway.core.errors import DataError
from tokenway.core.ragged import Array, on_host
from tokenway.integrations.transformers.engine.forward import Forward
from tokenway.integrations.transformers.engine.request import Request
from tokenway.integrations.transformers.generation_config import without_cuts
from tokenway.sampling.functions import process_logits


def search_beams(forward: Forward, batch: Sequence[Request], num_beams: int, arguments: Mapping[str, object]) -> None:
    """Give each request the beam of its rank. A prompt's requests share one search."""
    for request in batch:
        if request.params.temperature:
            raise DataError("beam search can't sample", "Give temperature=0, or num_beams=1.")
        if request.sample >= num_beams:
            raise DataError(f"n is more than the {num_beams} beams", "Raise num_beams to n or more.")
    keys = [(tuple(request.prompt_ids.tolist()), request.params) for request in batch]
    searches = dict(zip(keys, batch, strict=True))
    controls = _Controls(list(searches.values()), num_beams, forward.is_seq2seq)
    ends = list(batch[0].params.stop_token_ids) or None
    searched = {"num_beams": num_beams, "num_return_sequences": num_beams, "eos_token_id": ends}
    inputs = forward.padded([request.prompt_ids for request in searches.values()])
    sequences = forward.model.generate(**inputs, **{**arguments, **searched}, logits_processor=[controls])
    found = on_host(sequences[:, controls.width :]).reshape(len(searches), num_beams, -1)
    beams = dict(zip(searches, found.tolist(), strict=True))
    for request, key in zip(batch, keys, strict=True):
        if searches[key].finish_reason == "error":
            request.fail()
        for token in beams[key][request.sample]:
            if not request.finish_reason:
                request.add_token(token)
        request.finish_reason = request.finish_reason or "length"  # The time ran out.


class _Controls:
    """A logits processor with each request's own controls, in whose history there is no padding.

    Attributes:
        width: of the decoder's prompts.
    """

    def __init__(self, requests: Sequence[Request], num_beams: int, is_seq2seq: bool) -> None:
        self._requests = [request for request in requests for _ in range(num_beams)]
        uncut = {params: without_cuts(params) for params in {request.params for request in requests}}
        self._params = [uncut[request.params] for request in self._requests]
        self._changes_scores = any(one.packed.has_edits or one.packed.penalizes for one in uncut.values())
        self._is_seq2seq, self.width = is_seq2seq, 0

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        ids = on_host(input_ids)
        self.width = self.width or ids.shape[1]
        if (is_broken := on_host(scores.amax(dim=1).isnan())).any():
            for row in is_broken.nonzero()[0]:
                self._requests[row].fail()
            scores = scores.nan_to_num(0, neginf=-torch.inf)
        if not self._changes_scores:
            return scores
        own: list[Array] = [request.prompt_ids for request in self._requests]
        prompts = list(ids[:, : self.width]) if self._is_seq2seq else own
        processed = process_logits(scores, self._params, prompts, ids[:, self.width :])
        # A token that the config forces wins over a ban, as it does in transformers.
        is_empty = processed.amax(dim=1, keepdim=True).isneginf()
        return torch.where(is_empty, scores, processed) if is_empty.any() else processed
