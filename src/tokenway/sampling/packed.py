"""`SamplingParams` as the float32 and integer numbers that every backend computes with."""

from __future__ import annotations

import math
from types import SimpleNamespace

import numpy as np

_FLOATS = (
    *("top_p", "repetition_penalty", "frequency_penalty", "presence_penalty", "top_n_sigma", "typical_p"),
    *("epsilon_cutoff", "eta_cutoff", "xtc_probability", "xtc_threshold", "dry_multiplier", "dry_base"),
)
_COUNTS = ("min_length", "min_new_tokens", "no_repeat_ngram_size", "min_tokens_to_keep", "dry_allowed_length")
_LISTS = ("stop_ids", "bias_ids", "biases", "allowed_ids", "bad_words", "breaker_ids")

# A list is its address and its length. `bad_words` holds each word's length, then its ids.
CONTROLS = np.dtype(
    [
        *((name, np.float32) for name in (*_FLOATS, "temperature", "inverse_temperature", "min_p_gap")),
        *((name, np.int64) for name in (*_COUNTS, "top_k")),
        *((f"{name}_{part}", np.int64) for name in _LISTS for part in ("at", "count")),
        *((name, np.bool_) for name in ("penalizes", "has_edits", "has_rare_cuts")),
    ],
    align=True,
)

LOWEST_TEMPERATURE = 1e-30  # Its inverse must be a float32.
MAX_DRY_PENALTY = 1e30


class PackedParams:
    """One row's checked settings, laid out for the kernels.

    Attributes:
        record: one `CONTROLS`. Greedy is top-k 1 at temperature 1. Min-p cuts `min_p_gap` below the best logit.
        address: where that record lies.
        temperature: what the logits are divided by.
        largest_id: the largest token id that the params name, or -1.
        finds_repeats: whether the order of the history matters, and not only how often each id is in it.
        reads_history: whether the ids before this step matter, and not only their number.
        has_cuts: whether tokens are removed for their rank.
        is_argmax: whether the token is just that of the largest logit, and the params name no id.
    """

    def __init__(self, params: SimpleNamespace) -> None:
        is_greedy = params.temperature == 0
        self.temperature = temperature = 1.0 if is_greedy else max(params.temperature, LOWEST_TEMPERATURE)
        values: dict[str, float] = {name: getattr(params, name) for name in (*_FLOATS, *_COUNTS)}
        values |= {
            "temperature": temperature,
            "inverse_temperature": 1 / temperature,
            "min_p_gap": temperature * math.log(params.min_p) if params.min_p else -math.inf,
            "top_k": max(params.top_k, params.min_tokens_to_keep) if params.top_k else 0,
        }
        if is_greedy:
            values |= {"top_k": 1, "min_tokens_to_keep": 1}

        bias = params.logit_bias or {}
        lists = {
            "stop_ids": params.stop_token_ids,
            "bias_ids": list(bias),
            "biases": list(bias.values()),
            "allowed_ids": params.allowed_token_ids or (),
            "bad_words": [number for word in params.bad_words_ids for number in (len(word), *word)],
            "breaker_ids": params.dry_breaker_ids,
        }
        self._arrays = {k: np.array(v, np.float32 if k == "biases" else np.int32) for k, v in lists.items() if v}
        for name, array in self._arrays.items():
            values |= {f"{name}_at": array.ctypes.data, f"{name}_count": len(array)}
        named = [*params.bad_words_ids, *(ids for name, ids in lists.items() if name.endswith("_ids"))]
        self.largest_id = int(max((max(ids) for ids in named if ids), default=-1))

        self.penalizes = params.repetition_penalty != 1 or bool(params.frequency_penalty or params.presence_penalty)
        self.finds_repeats = bool(params.bad_words_ids or params.no_repeat_ngram_size or params.dry_multiplier)
        self.reads_history = self.penalizes or self.finds_repeats
        bans_stops = bool(params.stop_token_ids and (params.min_length or params.min_new_tokens))
        self.has_edits = self.finds_repeats or bans_stops or bool(bias or params.allowed_token_ids)
        rare_cuts = (params.top_n_sigma, 1 - params.typical_p, params.epsilon_cutoff, params.eta_cutoff)
        self.has_rare_cuts = not is_greedy and any((*rare_cuts, params.xtc_probability))
        self.has_cuts = bool(self.has_rare_cuts or values["top_k"] or params.top_p < 1 or params.min_p)
        self.is_argmax = is_greedy and not (self.reads_history or self.has_edits) and self.largest_id < 0
        values |= {"penalizes": self.penalizes, "has_edits": self.has_edits, "has_rare_cuts": self.has_rare_cuts}

        self.record = np.array(tuple(values.get(name, 0) for name in CONTROLS.names or ()), CONTROLS)
        self.address: int = self.record.ctypes.data
