"""The definition of the controls that single out tokens by id or by history, as dense `[B, V]` arrays."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from tokenway.core.ragged import Array
from tokenway.sampling.packed import MAX_DRY_PENALTY
from tokenway.sampling.params import SamplingParams
from tokenway.sampling.rows import Rows


class Edits(NamedTuple):
    allowed: Array
    too_early: Array  # Stop tokens before the minimum length.
    bias: Array
    is_seen: Array  # In the prompt or the output.
    counts: Array  # In the output.
    dry: Array


def edits_of(rows: Rows, size: int, bitmask: Array | None) -> Edits:
    shape = (len(rows.params), size)
    dtypes = (bool, np.float32, bool, np.float32, np.float32)
    edits = Edits(np.ones(shape, bool), *(np.zeros(shape, dtype) for dtype in dtypes))
    if bitmask is not None:
        edits.allowed[:] = np.unpackbits(bitmask.view(np.uint8), axis=1, count=size, bitorder="little")
    for row, params in enumerate(rows.params):
        if params.allowed_token_ids is not None:
            edits.allowed[row] &= np.isin(np.arange(size), params.allowed_token_ids)
        for token, amount in (params.logit_bias or {}).items():
            edits.bias[row, token] = amount
        prompt_length, output_length = rows.table["prompt_length"][row], rows.table["output_length"][row]
        if prompt_length + output_length < params.min_length or output_length < params.min_new_tokens:
            edits.too_early[row, list(params.stop_token_ids)] = True
        if params.packed.reads_history:
            prompt, output = rows.history(row)
            history = [*prompt.tolist(), *output.tolist()]
            edits.is_seen[row, history] = True
            edits.counts[row] = np.bincount(output, minlength=size)
            edits.allowed[row, _banned(history, params)] = False
            for token, length in _longest_repeats(history, params).items():
                growth = np.float64(np.float32(params.dry_base)) ** (length - params.dry_allowed_length)
                edits.dry[row, token] = min(np.float32(params.dry_multiplier) * growth, MAX_DRY_PENALTY)
    return edits


def _banned(history: list[int], params: SamplingParams) -> list[int]:
    """The tokens that would complete a bad word, or an n-gram that the history holds already."""
    n = params.no_repeat_ngram_size
    ngrams = [history[start : start + n] for start in range(len(history) - n + 1)] if n else []
    words = [*map(list, params.bad_words_ids), *ngrams]
    return [word[-1] for word in words if len(word) == 1 or history[1 - len(word) :] == word[:-1]]


def _longest_repeats(history: list[int], params: SamplingParams) -> dict[int, int]:
    """DRY: for each token, the longest end of the history, free of breakers, that it followed before."""
    longest: dict[int, int] = {}
    for position, token in enumerate(history if params.dry_multiplier else ()):
        length = 0
        while (
            length < position
            and history[position - 1 - length] == history[-1 - length]
            and history[-1 - length] not in params.dry_breaker_ids
        ):
            length += 1
        if length >= params.dry_allowed_length and token not in params.dry_breaker_ids:
            longest[token] = max(length, longest.get(token, 0))
    return longest
