"""Turning the settings of a run of processors into one call of `sample` or `process_logits`."""

from __future__ import annotations

import math
import typing
from collections.abc import Mapping

import numpy as np

from tokenway.core.errors import DataError, check_int
from tokenway.core.ragged import Array, Ragged, on_host
from tokenway.sampling.arrays import (
    Tensorlike,
    TokenRows,
    beside,
    cast,
    checked_logits,
    float32_logits,
    like,
    namespace,
)
from tokenway.sampling.backends.reference.edits import penalize_repeated, subtract_counts
from tokenway.sampling.functions import process_logits, sample
from tokenway.sampling.gradients import wants_gradient
from tokenway.sampling.params import SamplingParams
from tokenway.sampling.processors.options import CONTROL_NAMES, ProcessorOptions, are_equal, for_each_row, params_of
from tokenway.sampling.rows import Rows, check_id, checked_ids, checked_lengths

_TEMPERATURE_PLACE = 4
_MINIMUMS = {"min_length", "min_new_tokens"}
_SCALINGS = {"repetition_penalty", "temperature"}

_History = tuple["TokenRows | None", "TokenRows | None"]  # Prompts and outputs.


class FusedCall:
    def __init__(self) -> None:
        self._settings: dict[str, object] = {}
        self._place = 0

    @staticmethod
    def check(settings: Mapping[str, object]) -> None:
        """Refuse a value that is out of range before its first use."""
        for name in CONTROL_NAMES & settings.keys():
            for value in on_host(settings[name]).ravel().tolist():
                SamplingParams(**{name: value})

    def can_take(self, place: int, settings: Mapping[str, object]) -> bool:
        """Whether one call would do the same as this one followed by that processor."""
        if not self._settings:
            return True
        is_in_order = place > self._place if place else self._place < _TEMPERATURE_PLACE
        shared = self._settings.keys() & settings.keys()
        if not is_in_order or shared & _MINIMUMS or _stands_alone(self._settings) or _stands_alone(settings):
            return False
        return all(are_equal(self._settings[name], settings[name]) for name in shared)

    def take(self, place: int, settings: Mapping[str, object]) -> None:
        self._settings |= settings
        self._place = max(place, self._place)

    def run(self, input_ids: TokenRows | None, scores: Tensorlike) -> Tensorlike:
        if not self._settings:
            return scores
        settings = typing.cast(ProcessorOptions, self._settings)
        scores = float32_logits(scores) if wants_gradient(scores) else checked_logits(scores)
        params = params_of(settings, len(scores))
        if (counts := _dense_counts(settings)) is not None:
            return _subtract(scores, counts, params)
        history = _history(settings, input_ids, params)
        if "do_sample" in settings:
            return _draw(settings, scores, params, history)

        # These need no look at the other scores, which would cost a read that transformers doesn't make.
        controls = settings.keys() & CONTROL_NAMES
        if controls <= _SCALINGS and all(row.temperature for row in params):
            return _scale(scores, params, history[1])
        if controls <= _MINIMUMS and _are_long_enough(scores, params, history):
            return cast(scores, "float32") * 1  # A copy, of an array or a tensor.

        processed = process_logits(typing.cast(Array, scores), params, *history, backend=settings["backend"])
        return _filled(scores, processed, settings["filter_value"]) if _has_filter_value(settings) else processed


def _draw(
    settings: ProcessorOptions, scores: Tensorlike, params: list[SamplingParams], history: _History
) -> Tensorlike:
    seed, step = settings.get("seed"), settings.get("step")
    tokens = sample(typing.cast(Array, scores), params, seed, step, *history, settings["backend"])
    if not settings["as_scores"]:
        return tokens
    xp = namespace(scores)
    is_drawn = xp.arange(scores.shape[1], device=scores.device) == tokens[:, None]
    return cast(xp.where(is_drawn, 0, -math.inf), "float32")


def _history(settings: ProcessorOptions, input_ids: TokenRows | None, params: list[SamplingParams]) -> _History:
    counts_steps = settings.get("seed") is not None and settings.get("step") is None
    if not counts_steps and not any(row.packed.reads_history or row.packed.has_edits for row in params):
        return None, None
    if input_ids is None:
        ending = ", or step: else every draw has one noise." if counts_steps else "."
        raise DataError("input_ids is None", f"Give each row's ids so far{ending}")
    split = settings.get("prompt_length", 0)
    splits = [check_int("prompt_length", one) for one in for_each_row("prompt_length", split, len(params))]
    mask, pad_id = settings["attention_mask"], settings["pad_id"]
    if mask is None and pad_id is None and type(split) is int and getattr(input_ids, "ndim", 0) == 2:
        array = on_host(input_ids)
        return array[:, :split] if split else None, array[:, split:]
    checked_lengths(input_ids, "input_ids", len(params))
    ids = Ragged.from_ids(input_ids, "input_ids")
    rows, columns = np.repeat(np.arange(len(ids)), ids.lengths), ids.columns
    is_real, is_prompt = _real_tokens(ids, rows, columns, mask, pad_id), columns < np.array(splits)[rows]
    return ids.select(is_real & is_prompt), ids.select(is_real & ~is_prompt)


def _real_tokens(ids: Ragged, rows: Array, columns: Array, attention_mask: object, pad_id: object) -> Array:
    is_real = np.ones(len(rows), bool)
    if attention_mask is not None:
        mask = on_host(attention_mask) != 0
        if mask.ndim != 2 or len(mask) != len(ids):
            remedy = f"Give [{len(ids)}, L]: a row for each of input_ids."
            raise DataError(f"attention_mask has shape {mask.shape}", remedy)
        covered = columns < mask.shape[1]
        is_real[covered] = mask[rows[covered], columns[covered]]
    elif pad_id is not None:
        is_other = ids.values != np.array(for_each_row("pad_id", pad_id, len(ids)))[rows]
        others = np.concatenate([[0], np.cumsum(is_other)])
        is_real = (others[1:] > others[ids.offsets[rows]]) & (others[:-1] < others[ids.offsets[rows + 1]])
    return is_real


def _are_long_enough(scores: Tensorlike, params: list[SamplingParams], history: _History) -> bool:
    rows = Rows.of_call(len(scores), params, 0, None, *history)
    check_id(rows.largest_id, scores.shape[1])
    return bool((rows.stop_bans() <= 0).all())


def _scale(scores: Tensorlike, params: list[SamplingParams], history: TokenRows | None) -> Tensorlike:
    """A repetition penalty, a temperature or both, with one pass for each."""
    temperatures = [row.packed.temperature for row in params]
    scores = cast(scores, "float32")
    if history is not None:
        scores = penalized(scores, [row.repetition_penalty for row in params], history)
        if set(temperatures) == {1}:
            return scores
    return scores / _column(scores, temperatures)


def penalized(scores: Tensorlike, penalties: list[float], history: TokenRows) -> Tensorlike:
    checked_lengths(history, "input_ids", len(scores))
    ids = checked_ids(history, "input_ids")
    check_id(int(ids.values.max(initial=-1)), scores.shape[1])
    lengths = ids.lengths
    width = lengths.max(initial=0)
    if (lengths == width).all():
        columns = ids.values.reshape(len(ids), width)
    else:  # A shorter row repeats its last id. An empty one borrows an id, and leaves its score as it is.
        columns = ids.values[ids.offsets[:-1, None] + np.minimum(np.arange(width), lengths[:, None] - 1)]
        penalties = np.where(lengths > 0, penalties, 1).tolist()
    if isinstance(scores, np.ndarray) or (scores.is_cpu and not scores.requires_grad):  # NumPy's calls cost less.
        result = scores.copy() if isinstance(scores, np.ndarray) else scores.clone()
        array, at = np.asarray(result), (np.arange(len(scores))[:, None], columns)
        array[at] = penalize_repeated(array[at], _column(array, penalties))
        return result
    xp, index = namespace(scores), like(scores, columns)
    return xp.scatter(scores, 1, index, penalize_repeated(xp.gather(scores, 1, index), _column(scores, penalties)))


def _column(scores: Tensorlike, values: list[float]) -> Tensorlike | float:
    """A number for each row, to go with the scores."""
    return values[0] if len(set(values)) == 1 else like(scores, np.array(values, np.float32)[:, None])


def _subtract(scores: Tensorlike, given: object, params: list[SamplingParams]) -> Tensorlike:
    counts = beside(scores, given)
    if counts.shape != scores.shape:
        raise DataError(f"the token counts or mask have shape {tuple(counts.shape)}", "Give the shape of the scores.")
    penalties = np.array([(row.frequency_penalty, row.presence_penalty) for row in params], np.float32)
    frequency, presence = (like(scores, column[:, None]) for column in penalties.T)
    return subtract_counts(cast(scores, "float32"), cast(counts, "float32"), frequency, presence)


def _filled(scores: Tensorlike, processed: Tensorlike, filter_value: object) -> Tensorlike:
    """With the value in place of each token that was removed here. One that was banned before stays so."""
    fill = np.array(for_each_row("filter_value", filter_value, len(scores)), np.float32)[:, None]
    xp, is_removed = namespace(scores), processed == -math.inf
    is_valid = ~xp.all(is_removed, axis=1, keepdims=True)
    return xp.where(is_removed & is_valid & (scores > -math.inf), like(scores, fill), processed)


def _dense_counts(settings: Mapping[str, object]) -> object:
    return settings.get("token_counts") if settings.get("token_mask") is None else settings["token_mask"]


def _stands_alone(settings: Mapping[str, object]) -> bool:
    return _dense_counts(settings) is not None or _has_filter_value(settings)


def _has_filter_value(settings: Mapping[str, object]) -> bool:
    fill = settings.get("filter_value", -math.inf)
    return fill != -math.inf if type(fill) is float else bool((on_host(fill) != -math.inf).any())
