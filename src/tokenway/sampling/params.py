"""The settings of one row."""

from __future__ import annotations

import dataclasses
import functools
import math
import numbers
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import NoReturn, TypedDict, Unpack, cast

from tokenway.core.errors import DataError, brief, check_int, strict_options
from tokenway.sampling.packed import PackedParams

_MAX_ID = 2**31 - 1
_LARGE = 1e6

# Each number's lowest and highest value, and the value that switches its control off.
_RANGES = {
    "temperature": (0, _LARGE, "0 is greedy"),
    "top_p": (0, 1, "1 is off"),
    "min_p": (0, 1, "0 is off"),
    "repetition_penalty": (1 / _LARGE, _LARGE, "1 is off"),
    "frequency_penalty": (-_LARGE, _LARGE, "0 is off"),
    "presence_penalty": (-_LARGE, _LARGE, "0 is off"),
    "typical_p": (0, 1, "1 is off"),
    "epsilon_cutoff": (0, 1, "0 is off"),
    "eta_cutoff": (0, 1, "0 is off"),
    "top_n_sigma": (0, _LARGE, "0 is off"),
    "xtc_probability": (0, 1, "0 is off"),
    "xtc_threshold": (0, 1, "0.1 is usual"),
    "dry_multiplier": (0, _LARGE, "0 is off"),
    "dry_base": (1, _LARGE, "1.75 is usual"),
}
_ABOVE_ZERO = {"top_p", "typical_p", "xtc_threshold"}
_LOWEST_COUNTS = {
    "top_k": 0,
    "min_length": 0,
    "min_new_tokens": 0,
    "no_repeat_ngram_size": 0,
    "min_tokens_to_keep": 1,
    "dry_allowed_length": 1,
}


class Controls(TypedDict, total=False):
    """The fields of `SamplingParams`, as keywords."""

    temperature: float
    top_k: int | None
    top_p: float
    min_p: float
    repetition_penalty: float
    frequency_penalty: float
    presence_penalty: float
    min_length: int
    min_new_tokens: int
    stop_token_ids: Sequence[int]
    logit_bias: Mapping[int, float] | None
    allowed_token_ids: Sequence[int] | None
    bad_words_ids: Sequence[Sequence[int]]
    no_repeat_ngram_size: int
    min_tokens_to_keep: int
    top_n_sigma: float
    typical_p: float
    epsilon_cutoff: float
    eta_cutoff: float
    xtc_probability: float
    xtc_threshold: float
    dry_multiplier: float
    dry_base: float
    dry_allowed_length: int
    dry_breaker_ids: Sequence[int]


@dataclass(frozen=True)
class SamplingParams:
    """How one row's next token is chosen. Every control is off by default; docs/sampling.md defines each.

    They apply in this order: allowed ids, grammar mask and bias; minimum lengths and bans; repetition, frequency,
    presence and DRY; temperature; top-k; top-p; min-p; top-n-sigma; typical; epsilon; eta; XTC; the draw.

    A `top_k` of -1 or None is off too, as in other libraries, and becomes 0.
    """

    temperature: float = 1.0
    top_k: int | None = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    min_length: int = 0
    min_new_tokens: int = 0
    stop_token_ids: Sequence[int] = ()
    logit_bias: Mapping[int, float] | None = dataclasses.field(default=None, hash=False)
    _: dataclasses.KW_ONLY
    allowed_token_ids: Sequence[int] | None = None
    bad_words_ids: Sequence[Sequence[int]] = ()
    no_repeat_ngram_size: int = 0
    min_tokens_to_keep: int = 1
    top_n_sigma: float = 0.0
    typical_p: float = 1.0
    epsilon_cutoff: float = 0.0
    eta_cutoff: float = 0.0
    xtc_probability: float = 0.0
    xtc_threshold: float = 0.1
    dry_multiplier: float = 0.0
    dry_base: float = 1.75
    dry_allowed_length: int = 2
    dry_breaker_ids: Sequence[int] = ()

    def __post_init__(self) -> None:
        values = vars(self)  # Frozen for callers; here values are replaced by checked copies.
        for name, value in values.items():
            if value is not _DEFAULTS[name]:
                values[name] = _checked(name, value)

    def replace(self, **changes: Unpack[Controls]) -> SamplingParams:
        """A copy with these controls changed."""
        return SamplingParams(**self._settings() | changes)

    @functools.cached_property
    def packed(self) -> PackedParams:
        # Rows hold only its address, so threads that race here must all get the one that stays.
        """These settings in the form that the kernels read."""
        return vars(self).setdefault("packed", PackedParams(SimpleNamespace(**self._settings())))

    def _settings(self) -> Controls:
        return cast(Controls, {name: getattr(self, name) for name in _DEFAULTS})

    def __getstate__(self) -> Controls:
        return self._settings()  # `packed` holds addresses, which a copy must not share.

    def __repr__(self) -> str:
        changed = (f"{name}={value!r}" for name, value in self._settings().items() if value != _DEFAULTS[name])
        return f"SamplingParams({', '.join(changed)})"


SamplingParams.__init__ = strict_options(SamplingParams.__init__)  # type: ignore[method-assign]
_DEFAULTS = {field.name: field.default for field in dataclasses.fields(SamplingParams)}
RowParams = SamplingParams | Sequence[SamplingParams]  # One for all rows, or one for each.


def per_row(params: RowParams, rows: int) -> list[SamplingParams]:
    """One `SamplingParams` for each row, from one for all or from a sequence."""
    if isinstance(params, SamplingParams):
        return [params] * rows
    if not isinstance(params, Sequence) or not all(type(row) is SamplingParams for row in params):
        raise DataError(f"params is {brief(params)}", "Give one SamplingParams, or a list with one for each row.")
    if len(params) != rows:
        raise DataError(f"there are {len(params)} params for {rows} rows", "Give one for all, or one for each row.")
    return list(params)


def _checked(name: str, value: object) -> object:
    if value is None or (name == "top_k" and isinstance(value, numbers.Integral) and value == -1):
        return _DEFAULTS[name]
    if name in _RANGES:
        low, high, hint = _RANGES[name]
        is_open = name in _ABOVE_ZERO
        if not isinstance(value, numbers.Real) or not low <= float(value) <= high or (is_open and not value):
            span = f"above 0 and up to {high:g}" if is_open else f"from {low:g} to {high:g}"
            raise DataError(f"{name} is {brief(value)}", f"Give a number {span}; {hint}.")
        return float(value)
    if name in _LOWEST_COUNTS:
        return check_int(name, value, _LOWEST_COUNTS[name], _MAX_ID)
    if name == "logit_bias":
        return _checked_bias(value)
    if name == "bad_words_ids":
        return tuple(_checked_ids("a bad word", word, can_be_empty=False) for word in _listed(name, value))
    return _checked_ids(name, value, can_be_empty=name != "allowed_token_ids")


def _listed(name: str, value: object) -> list[object]:
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, str) or not isinstance(value, Iterable):
        raise DataError(f"{name} is {brief(value)}", "Give a list of token ids.")
    return list(value)


def _checked_ids(name: str, value: object, *, can_be_empty: bool) -> tuple[int, ...]:
    ids = tuple(check_int(f"an id in {name}", number, 0, _MAX_ID) for number in _listed(name, value))
    if not ids and not can_be_empty:
        raise DataError(f"{name} is empty", "Give at least one token id, or leave it out.")
    return ids


def _checked_bias(bias: object) -> dict[int, float]:
    if not isinstance(bias, Mapping):
        raise DataError(f"logit_bias is {brief(bias)}", "Give a dict from token id to bias.")
    checked = {}
    for key, amount in bias.items():
        # JSON's keys are strings.
        token = check_int("an id in logit_bias", int(key) if str(key).isdecimal() else key, 0, _MAX_ID)
        if not isinstance(amount, numbers.Real) or not (abs(float(amount)) <= 1e30 or amount == -math.inf):
            raise DataError(f"the bias of token {token} is {brief(amount)}", "Give a finite number, or -inf to ban it.")
        checked[token] = float(amount)
    return _FixedBias(checked)


class _FixedBias(dict[int, float]):
    """The kernels keep a copy, which a change would not reach."""

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise DataError("logit_bias can't be changed", "Use params.replace(logit_bias=...).")

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse

    def __reduce__(self) -> tuple[object, ...]:
        return _FixedBias, (dict(self),)
