"""Drawing the next token of each request, under its mask and with its log-probabilities."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeAlias

from tokenway.core.ragged import Array, on_host
from tokenway.integrations.transformers.engine.request import Request
from tokenway.sampling.logprobs import LogprobsMode, Sampled
from tokenway.sampling.sampler import Sampler

if TYPE_CHECKING:
    import torch

Masks: TypeAlias = Callable[[Sequence[Request]], "Array | None"]


@dataclass(frozen=True)
class Drawing:
    """What is asked for besides the tokens."""

    masks: Masks | None = None
    logprobs: int | None = None
    logprobs_mode: LogprobsMode = "raw"

    @property
    def is_plain(self) -> bool:
        return self.masks is None and self.logprobs is None

    def step(
        self,
        sampler: Sampler,
        requests: Sequence[Request],
        scores: torch.Tensor,
        rows: list[int] | None = None,
        logits: torch.Tensor | None = None,
    ) -> Array:
        """Give each request its next token. The requests and the scores are the sampler's rows.

        Args:
            rows: only these step, and the result has a token for each of them.
            logits: the model's own, if processors have made `scores` of them.
        """
        if rows is not None and len(rows) == len(requests):
            rows = None
        if rows is not None:
            requests, scores = [requests[row] for row in rows], scores[rows]
        bitmask = self.masks(requests) if self.masks else None
        if self.logprobs is None:
            tokens = on_host(sampler.step(scores, rows=rows, bitmask=bitmask))
        else:
            mode = self.logprobs_mode
            drawn = sampler.step(scores, rows=rows, bitmask=bitmask, logprobs=self.logprobs, logprobs_mode=mode)
            if logits is not None and mode == "raw":
                drawn = _scored(logits if rows is None else logits[rows], drawn.tokens, self.logprobs)
            tokens, *scored = map(on_host, drawn)
            columns = (part.tolist() for part in (tokens >= 0, *scored))
            for request, is_drawn, logprob, ids, values in zip(requests, *columns, strict=True):
                if not is_drawn:
                    continue
                request.logprobs.append(logprob)
                request.top_logprobs.append(
                    {token: value for token, value in zip(ids, values, strict=True) if token >= 0}
                )
        for request, token in zip(requests, tokens.tolist(), strict=True):
            if token < 0:
                request.fail()
            else:
                request.add_token(token)
        return tokens


def _scored(logits: torch.Tensor, tokens: torch.Tensor, count: int) -> Sampled[torch.Tensor]:
    logprobs = logits.to(tokens.device).float().log_softmax(1)
    best = logprobs.topk(count)
    return Sampled(tokens, logprobs.gather(1, tokens.clamp(min=0)[:, None])[:, 0], best.indices, best.values)
