"""The controls one at a time, each called as `(input_ids, scores)` like a logits processor of transformers.

Every option can be given at construction or in a call, and each number can be one for all rows or one for each. Scores
are `[B, V]`, NumPy or torch; the result is new float32 scores of the same kind, except from `Greedy` and `Sample`.
"""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, ClassVar

import numpy as np

from tokenway.core.errors import DataError, check_options
from tokenway.sampling.arrays import cast, checked_logits, namespace
from tokenway.sampling.stages import FusedCall

_REQUIRED = inspect.Parameter.empty
_PADDING = {"attention_mask": None, "pad_id": None}
_OUTPUT = {**_PADDING, "prompt_length": 0}
_CUT = {"filter_value": -math.inf, "min_tokens_to_keep": 1}


def _shown_without_options(call: Callable[..., Any]) -> Any:
    """transformers refuses a processor whose signature shows more than `input_ids` and `scores`."""
    signature = inspect.signature(call)
    vars(call)["__signature__"] = signature.replace(parameters=list(signature.parameters.values())[:-1])
    return call


def _given(options: Mapping[str, Any], known: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name in known and value is not None}


class Processor:
    """Options that say which of `input_ids` are history:

    attention_mask: 0 on padding. It may be the prompt's alone: columns past its end are real.
    pad_id: in place of a mask, an id that is padding where it starts or ends a row.
    prompt_length: how many columns are the prompt, with its padding. The rest are output.
    """

    options: ClassVar[dict[str, Any]] = {}  # With their defaults, in the order of positional arguments.
    place: ClassVar[int] = 0  # In the standard order; 0 is anywhere before the temperature.

    def __init__(self, *args: Any, **options: Any) -> None:
        check_options(options, self.options)
        if len(args) > len(self.options) or options.keys() & list(self.options)[: len(args)]:
            raise DataError(f"{type(self).__name__} got too many arguments", f"It takes: {', '.join(self.options)}.")
        self._arguments = dict(zip(self.options, args, strict=False)) | options
        given = _given(self._arguments, self.options)
        self._settings = self.options | given
        self._missing = [name for name, value in self._settings.items() if value is _REQUIRED]
        FusedCall.check(given)

    @_shown_without_options
    def __call__(self, input_ids: Any, scores: Any, **options: Any) -> Any:
        return ProcessorList([self])(input_ids, scores, **options)

    def settings(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """A call's options over those of the construction, over the defaults."""
        settings = self._settings | _given(options, self.options) if options else self._settings
        for name in self._missing:
            if settings[name] is _REQUIRED:
                raise DataError(f"{type(self).__name__} has no {name}", "Give it at construction, or in the call.")
        return settings

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in self._arguments.items())})"


class MinLength(Processor):
    """Bans the stop ids (one, a list, or a list for each row) while a row's own length is below `min_length`."""

    options: ClassVar = {"min_length": _REQUIRED, "stop_token_ids": _REQUIRED, "filter_value": -math.inf, **_PADDING}


class MinNewTokens(Processor):
    """Bans the stop ids while a row's output is shorter than `min_new_tokens`."""

    options: ClassVar = {
        **dict.fromkeys(("min_new_tokens", "stop_token_ids", "prompt_length"), _REQUIRED),
        "filter_value": -math.inf,
        **_PADDING,
    }


class RepetitionPenalty(Processor):
    """Divides the positive score of each token in the history, and multiplies the negative."""

    options: ClassVar = {"repetition_penalty": _REQUIRED, **_PADDING}
    place = 1


class FrequencyPenalty(Processor):
    """Subtracts the penalty once for each time a token is in the output, or as often as `[B, V]` `token_counts` say."""

    options: ClassVar = {"frequency_penalty": _REQUIRED, "token_counts": None, **_OUTPUT}
    place = 2


class PresencePenalty(Processor):
    """Subtracts the penalty from each token that is in the output, or that a `[B, V]` `token_mask` marks."""

    options: ClassVar = {"presence_penalty": _REQUIRED, "token_mask": None, **_OUTPUT}
    place = 3


class Temperature(Processor):
    """Divides the scores; 0 keeps only the best token."""

    options: ClassVar = {"temperature": _REQUIRED}
    place = 4


class TopK(Processor):
    """Keeps exactly the k best; 0 keeps all."""

    options: ClassVar = {"top_k": _REQUIRED, **_CUT}
    place = 5


class TopP(Processor):
    """Keeps each token that has a probability below `top_p` ranked ahead of it."""

    options: ClassVar = {"top_p": _REQUIRED, **_CUT}
    place = 6


class MinP(Processor):
    """Keeps the tokens that are at least `min_p` times as likely as the best."""

    options: ClassVar = {"min_p": _REQUIRED, **_CUT}
    place = 7


class Sample(Processor):
    """int64 `[B]` ids, drawn where `do_sample` and the best elsewhere. `seed` and `step` are as in `sample`.

    With `as_scores`, the result is 0 at the chosen token and -inf elsewhere, which makes `model.generate` take it.
    """

    options: ClassVar = {"do_sample": True, "seed": None, "step": None, "as_scores": False, **_OUTPUT}
    place = 8


class Greedy(Processor):
    """int64 `[B]`, the best ids. `as_scores` is as in `Sample`."""

    options: ClassVar = {"as_scores": False}
    place = 8

    def settings(self, options: Mapping[str, Any]) -> dict[str, Any]:
        return super().settings(options) | {"do_sample": False}


class LogSoftmax:
    """Scores to log-probabilities."""

    @np.errstate(all="ignore")
    def __call__(self, input_ids: Any, scores: Any) -> Any:
        scores = cast(checked_logits(scores), "float32")
        xp = namespace(scores)
        if xp is not np:
            return scores.log_softmax(1)
        gaps = scores - scores.max(axis=1, keepdims=True)
        return gaps - np.log(np.exp(gaps).sum(axis=1, keepdims=True))


class ProcessorList(list[Callable[..., Any]]):
    """Runs processors, ours or anyone's, as written. Each run of ours in the standard order is one fused call.

    A call's options go to every processor that takes them.
    """

    def __init__(self, processors: Iterable[Callable[..., Any]] = ()) -> None:
        super().__init__(processors)

    @_shown_without_options
    def __call__(self, input_ids: Any, scores: Any, **options: Any) -> Any:
        members = list(self._flattened())
        if options:
            check_options(options, {k: None for one in members if isinstance(one, Processor) for k in one.options})
        call = FusedCall()
        for member in members:
            settings = member.settings(options) if isinstance(member, Processor) else None
            place = getattr(member, "place", 0)
            if settings is None or not call.can_take(place, settings):
                scores, call = call.run(input_ids, scores), FusedCall()
            if settings is None:
                scores = member(input_ids, scores)
            else:
                call.take(place, settings)
        return call.run(input_ids, scores)

    def _flattened(self) -> Iterable[Callable[..., Any]]:
        for member in self:
            yield from member._flattened() if isinstance(member, ProcessorList) else [member]
