"""One result in the making."""

from __future__ import annotations

import math
import time
from dataclasses import dataclass, field

from tokenway.core.ragged import Array
from tokenway.integrations.transformers.models import refuse_logits
from tokenway.sampling.params import SamplingParams


@dataclass(eq=False)
class Request:
    """A prompt to continue, and what has been drawn for it. A subclass can follow the tokens with `on_token`.

    Attributes:
        params: with every id that ends the row among its `stop_token_ids`.
        sample: which of its prompt's results this is. Beam search gives it the beam of that rank.
        place: what an error calls it.
        may_fail: logits that allow no token end only this request, and don't raise.
        finish_reason: `stop`, `length` or after such logits `error`; and empty until then.
        logprobs, top_logprobs: an item for each token, if the engine was asked for them.
        deadline: the `time.monotonic()` after which its next token is its last.
    """

    prompt_ids: Array
    params: SamplingParams
    seed: int
    max_new_tokens: int
    sample: int = 0
    place: str = field(default="", kw_only=True)
    may_fail: bool = field(default=False, kw_only=True)
    token_ids: list[int] = field(default_factory=list, init=False)
    finish_reason: str = field(default="", init=False)
    logprobs: list[float] = field(default_factory=list, init=False)
    top_logprobs: list[dict[int, float]] = field(default_factory=list, init=False)
    deadline: float = field(default=math.inf, init=False)

    @property
    def most_tokens(self) -> int:
        """The length that it can reach, with its prompt."""
        return len(self.prompt_ids) + self.max_new_tokens

    def on_token(self, token: int) -> bool:
        """Called with each new token that is not a stop id. True ends the row."""
        return False

    def fail(self) -> None:
        """Its logits hold NaN, or allow no token."""
        if not self.may_fail:
            refuse_logits(self.place)
        self.finish_reason = "error"

    def add_token(self, token: int) -> None:
        self.token_ids.append(token)
        if token in self.params.stop_token_ids or self.on_token(token):
            self.finish_reason = "stop"
        elif len(self.token_ids) == self.max_new_tokens or time.monotonic() > self.deadline:
            self.finish_reason = "length"
