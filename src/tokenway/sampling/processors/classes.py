"""The controls one at a time, each called as `(input_ids, scores)` like a logits processor of transformers.

Every option can be given at construction or in a call, and each number can be one for all rows or one for each. Scores
are `[B, V]`, NumPy or torch; the result is new float32 scores of the same kind, except from `Greedy` and `Sample`.
It keeps the gradient of the scores.
"""

from __future__ import annotations

import dataclasses
import functools
import inspect
import math
import sys
import typing
from collections.abc import Callable, Iterable, Mapping
from typing import ClassVar, ParamSpec, TypeVar, Unpack, dataclass_transform

import numpy as np

from tokenway.core.errors import DataError, check_options, strict_options
from tokenway.sampling.arrays import (
    Integers,
    SameKind,
    Seed,
    Tensorlike,
    TokenRows,
    float32_logits,
    is_tensor,
    namespace,
)
from tokenway.sampling.backends.choice import BackendName
from tokenway.sampling.packed import LOWEST_TEMPERATURE
from tokenway.sampling.processors.fused import FusedCall, penalized
from tokenway.sampling.processors.options import Flags, Numbers, ProcessorOptions, StopIds

P = ParamSpec("P")
T = TypeVar("T")


@dataclass_transform(frozen_default=True, eq_default=False)
def _with_options(cls: type[T]) -> type[T]:
    """Make the class's fields its options, and a misspelt one a `DataError`."""
    cls = dataclasses.dataclass(cls, frozen=True, eq=False, repr=False)
    cls.__init__ = strict_options(cls.__init__)  # type: ignore[method-assign]
    return cls


def _shown_without_options(call: Callable[P, T]) -> Callable[P, T]:
    """transformers refuses a processor whose signature shows more than `input_ids` and `scores`."""
    signature = inspect.signature(call)
    vars(call)["__signature__"] = signature.replace(parameters=list(signature.parameters.values())[:-1])
    return call


def _given(options: Mapping[str, object], known: Mapping[str, object]) -> dict[str, object]:
    return {name: value for name, value in options.items() if name in known and value is not None}


@_with_options
class Processor:
    """One control. `backend` is as in `sample`."""

    required: ClassVar[tuple[str, ...]] = ()  # Options that the construction or the call must give.
    place: ClassVar[int] = 0  # In the standard order; 0 is anywhere before the temperature.

    _: dataclasses.KW_ONLY
    backend: BackendName | None = None

    def __post_init__(self) -> None:
        FusedCall.check(_given(vars(self), self.defaults))

    @_shown_without_options
    def __call__(self, input_ids: TokenRows | None, scores: SameKind, **options: Unpack[ProcessorOptions]) -> SameKind:
        result = None if options else self.at_once(input_ids, scores)
        return ProcessorList([self])(input_ids, scores, **options) if result is None else result

    def at_once(self, input_ids: TokenRows | None, scores: SameKind) -> SameKind | None:
        """The result, where it takes less time than settling a fused call would."""
        return None

    @functools.cached_property
    def defaults(self) -> dict[str, object]:
        """Each option's default value, by name."""
        return {field.name: field.default for field in dataclasses.fields(self)}

    @functools.cached_property
    def _constructed(self) -> dict[str, object]:
        return self.defaults | _given(vars(self), self.defaults)

    def settings(self, options: Mapping[str, object]) -> dict[str, object]:
        """A call's options over those of the construction, over the defaults."""
        settings = self._constructed | _given(options, self.defaults) if options else self._constructed
        for name in self.required:
            if settings[name] is None:
                raise DataError(f"{type(self).__name__} has no {name}", "Give it at construction, or in the call.")
        return settings

    def __repr__(self) -> str:
        changed = (f"{k}={value!r}" for k, value in self._constructed.items() if value is not self.defaults[k])
        return f"{type(self).__name__}({', '.join(changed)})"


@_with_options
class _ReadsHistory(Processor):
    """A control that must know which of `input_ids` are padding.

    Attributes:
        attention_mask: 0 on padding. It may be the prompt's alone: columns past its end are real.
        pad_id: in place of a mask, an id that is padding where it starts or ends a row.
    """

    _: dataclasses.KW_ONLY
    attention_mask: TokenRows | None = None
    pad_id: Integers | None = None


@_with_options
class _ReadsOutput(_ReadsHistory):
    """One that must also know how many columns are the prompt, with its padding. The rest are output."""

    _: dataclasses.KW_ONLY
    prompt_length: Integers = 0


@_with_options
class MinLength(_ReadsHistory):
    """Bans the stop ids (one, a list, or a list for each row) while a row's own length is below `min_length`."""

    required = ("min_length", "stop_token_ids")

    min_length: Integers | None = None
    stop_token_ids: StopIds | None = None
    filter_value: Numbers = -math.inf


@_with_options
class MinNewTokens(_ReadsHistory):
    """Bans the stop ids while a row's output, which follows `prompt_length` columns, is under `min_new_tokens`."""

    required = ("min_new_tokens", "stop_token_ids", "prompt_length")

    min_new_tokens: Integers | None = None
    stop_token_ids: StopIds | None = None
    prompt_length: Integers | None = None
    filter_value: Numbers = -math.inf


@_with_options
class RepetitionPenalty(_ReadsHistory):
    """Divides the positive score of each token in the history, and multiplies the negative."""

    required = ("repetition_penalty",)
    place = 1

    repetition_penalty: Numbers | None = None

    def at_once(self, input_ids: TokenRows | None, scores: SameKind) -> SameKind | None:
        has_padding = self.attention_mask is not None or self.pad_id is not None
        if type(self.repetition_penalty) is not float or input_ids is None or has_padding:
            return None
        checked = float32_logits(scores)
        return typing.cast(SameKind, penalized(checked, [self.repetition_penalty] * len(checked), input_ids))


@_with_options
class FrequencyPenalty(_ReadsOutput):
    """Subtracts the penalty once for each time a token is in the output, or as often as `[B, V]` `token_counts` say."""

    required = ("frequency_penalty",)
    place = 2

    frequency_penalty: Numbers | None = None
    token_counts: Tensorlike | None = None


@_with_options
class PresencePenalty(_ReadsOutput):
    """Subtracts the penalty from each token that is in the output, or that a `[B, V]` `token_mask` marks."""

    required = ("presence_penalty",)
    place = 3

    presence_penalty: Numbers | None = None
    token_mask: Tensorlike | None = None


@_with_options
class Temperature(Processor):
    """Divides the scores; 0 keeps only the best token."""

    required = ("temperature",)
    place = 4

    temperature: Numbers | None = None

    def at_once(self, input_ids: TokenRows | None, scores: SameKind) -> SameKind | None:
        if type(self.temperature) is not float or self.temperature < LOWEST_TEMPERATURE:
            return None
        logits = float32_logits(scores)
        is_plain_tensor = is_tensor(logits) and logits.is_cpu and not logits.requires_grad
        return typing.cast(SameKind, logits / (_as_tensor(self.temperature) if is_plain_tensor else self.temperature))


@functools.lru_cache(64)
def _as_tensor(number: float) -> Tensorlike:
    """torch would make this in every call, which adds a tenth to the time for one row."""
    return sys.modules["torch"].from_numpy(np.array(number, np.float32))


@_with_options
class TopK(Processor):
    """Keeps exactly the k best; 0 keeps all."""

    required = ("top_k",)
    place = 5

    top_k: Integers | None = None
    filter_value: Numbers = -math.inf
    min_tokens_to_keep: Integers = 1


@_with_options
class TopP(Processor):
    """Keeps the smallest set of top tokens whose probabilities add up to `top_p`."""

    required = ("top_p",)
    place = 6

    top_p: Numbers | None = None
    filter_value: Numbers = -math.inf
    min_tokens_to_keep: Integers = 1


@_with_options
class MinP(Processor):
    """Keeps the tokens that are at least `min_p` times as likely as the best."""

    required = ("min_p",)
    place = 7

    min_p: Numbers | None = None
    filter_value: Numbers = -math.inf
    min_tokens_to_keep: Integers = 1


@_with_options
class Sample(_ReadsOutput):
    """Draws each row's token, or takes the best where `do_sample` is false. It gives int64 `[B]` ids.

    `seed` and `step` are as in `sample`.

    With `as_scores`, the result is 0 at the chosen token and -inf elsewhere, which makes `model.generate` take it.
    """

    place = 8

    do_sample: Flags = True
    seed: Seed = None
    step: Integers | None = None
    as_scores: bool = False


@_with_options
class Greedy(Processor):
    """Chooses each row's best token, and gives int64 `[B]` ids. `as_scores` is as in `Sample`."""

    place = 8

    as_scores: bool = False

    def settings(self, options: Mapping[str, object]) -> dict[str, object]:
        return super().settings(options) | {"do_sample": False}


class LogSoftmax:
    """Turns scores into log-probabilities."""

    @np.errstate(all="ignore")
    def __call__(self, input_ids: TokenRows | None, scores: SameKind) -> SameKind:
        checked = float32_logits(scores)
        if not isinstance(checked, np.ndarray):
            return namespace(checked).log_softmax(checked, 1)
        gaps = checked - checked.max(axis=1, keepdims=True)
        return gaps - np.log(np.exp(gaps).sum(axis=1, keepdims=True))


class ProcessorList(list[Callable[..., "Tensorlike"]]):
    """Runs processors, ours or anyone's, as written. Each run of ours in the standard order is one fused call.

    A call's options go to every processor that takes them.
    """

    def __init__(self, processors: Iterable[Callable[..., Tensorlike]] = ()) -> None:
        super().__init__(processors)

    @_shown_without_options
    def __call__(self, input_ids: TokenRows | None, scores: SameKind, **options: Unpack[ProcessorOptions]) -> SameKind:
        members = list(self._flattened())
        only = members[0] if len(members) == 1 and not options else None
        if isinstance(only, Processor) and (alone := only.at_once(input_ids, scores)) is not None:
            return alone
        if options:
            check_options(options, {k: None for one in members if isinstance(one, Processor) for k in one.defaults})
        result: Tensorlike = scores
        call = FusedCall()
        for member in members:
            if isinstance(member, Processor):
                settings = member.settings(options)
                if not call.can_take(member.place, settings):
                    result, call = call.run(input_ids, result), FusedCall()
                call.take(member.place, settings)
            else:
                result, call = member(input_ids, call.run(input_ids, result)), FusedCall()
        return typing.cast(SameKind, call.run(input_ids, result))

    def _flattened(self) -> Iterable[Callable[..., Tensorlike]]:
        for member in self:
            yield from member._flattened() if isinstance(member, ProcessorList) else [member]
