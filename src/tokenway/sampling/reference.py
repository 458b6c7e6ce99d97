"""The definition of sampling, in plain array code that runs on NumPy arrays and on tensors of any torch device.

It sorts the vocabulary and builds whole `[B, V]` arrays, so it is slow. It uses no float64, which some devices lack.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from tokenway.core.ragged import Array
from tokenway.core.rng import derive_key, random_bits
from tokenway.sampling import noise
from tokenway.sampling.arrays import cast, like, namespace
from tokenway.sampling.packed import CONTROLS
from tokenway.sampling.reference_edits import edits_of
from tokenway.sampling.rows import Rows

_MASS_SCALE = 2.0**40  # Masses are summed as integers, so that the order of summing doesn't matter.


@np.errstate(all="ignore")
def draw(logits: Any, rows: Rows, bitmask: Array | None) -> Any:
    batch = _Batch(logits, rows)
    xp, kept = batch.xp, batch.filter(bitmask)
    scores = batch.gaps(kept) - xp.log(batch.race_times())
    return xp.where(xp.any(kept > -math.inf, axis=1), xp.argmax(scores, axis=1), -1)


@np.errstate(all="ignore")
def process(logits: Any, rows: Rows, bitmask: Array | None) -> Any:
    batch = _Batch(logits, rows)
    return batch.filter(bitmask) / batch.control("temperature")


@np.errstate(all="ignore")
def score(logits: Any, rows: Rows, bitmask: Array | None, tokens: Any, top_n: int) -> tuple[Any, Any, Any]:
    """The log-probabilities of `tokens`, then the ids and log-probabilities of the `top_n` best."""
    batch = _Batch(logits, rows)
    xp, kept = batch.xp, batch.filter(bitmask)
    gaps = batch.gaps(kept)
    logprobs = xp.where(kept > -math.inf, gaps - xp.log(_sum(xp.exp(gaps))), -math.inf)
    top_ids = xp.argsort(-kept, axis=1, stable=True)[:, :top_n]
    chosen = xp.where(tokens >= 0, logprobs[batch.numbers[:, 0], tokens], -math.inf)
    is_kept = kept[batch.numbers, top_ids] > -math.inf
    return chosen, xp.where(is_kept, top_ids, -1), logprobs[batch.numbers, top_ids]


def uniform(key: tuple[Any, Any], counter: Any) -> Any:
    bits = random_bits(key, counter)
    return namespace(bits).clip((cast(bits, "float32") + 0.5) * 2.0**-32, None, noise.BELOW_ONE)


def subtract_counts(logits: Any, counts: Any, frequency_penalty: Any, presence_penalty: Any) -> Any:
    return namespace(logits).where(counts > 0, logits - (counts * frequency_penalty + presence_penalty), logits)


def _sum(values: Any) -> Any:
    return namespace(values).sum(values, axis=1, keepdims=True)


class _Batch:
    def __init__(self, logits: Any, rows: Rows) -> None:
        self.xp = xp = namespace(logits)
        self.logits, self.rows = cast(logits, "float32"), rows
        self.numbers = xp.arange(len(logits), device=logits.device)[:, None]
        self.ids = xp.arange(logits.shape[1], device=logits.device)[None]
        self._controls = np.array([params.packed.record for params in rows.params], CONTROLS)
        self._key = derive_key(self._column(rows.table["seed"]), self._column(rows.table["step"]))

    def control(self, name: str) -> Any:
        """`[B, 1]`."""
        return self._column(self._controls[name])

    def _column(self, values: Array) -> Any:
        return like(self.logits, values.copy())[:, None]

    def gaps(self, logits: Any) -> Any:
        """Scaled logits less the best one."""
        best = self.xp.amax(logits, axis=1, keepdims=True)
        return (logits - self.xp.where(best > -math.inf, best, 0)) * self.control("inverse_temperature")

    def race_times(self) -> Any:
        """Independent standard exponentials, `[B, V]`, built as noise.py describes."""
        xp, blocks = self.xp, self.ids // noise.BLOCK
        least = -xp.log1p(-uniform(self._key, noise.BLOCK_TIME + blocks)) / noise.BLOCK
        is_leader = random_bits(self._key, noise.BLOCK_LEADER + blocks) % noise.BLOCK == self.ids % noise.BLOCK
        return least + xp.where(is_leader, 0, -xp.log1p(-uniform(self._key, self.ids)))

    def filter(self, bitmask: Array | None) -> Any:
        """The edited, unscaled logits, with -inf for each token that is removed, and in all of an invalid row."""
        xp = self.xp
        edited = self._edit(bitmask)
        is_valid = xp.all((self.logits < math.inf) & (edited < math.inf), axis=1, keepdims=True)
        edited = xp.where(is_valid, edited, -math.inf)
        order = xp.argsort(-edited, axis=1, stable=True)
        ranked = edited[self.numbers, order]
        for cut in self._cuts():
            ranked = xp.where(cut(ranked), ranked, -math.inf)
        edited[self.numbers, order] = ranked
        return edited

    def _edit(self, bitmask: Array | None) -> Any:
        xp, logits = self.xp, self.logits
        if bitmask is None and not self.rows.has_edits and not self.rows.reads_history:
            return logits
        edits = edits_of(self.rows, logits.shape[1], bitmask)
        allowed, too_early, bias, is_seen, counts, dry = (like(logits, array) for array in edits)
        logits = xp.where(allowed, logits + bias, -math.inf)
        repetition = self.control("repetition_penalty")
        logits = xp.where(is_seen, xp.where(logits > 0, logits / repetition, logits * repetition), logits)
        logits = subtract_counts(logits, counts, self.control("frequency_penalty"), self.control("presence_penalty"))
        logits = logits - dry
        # A minimum length gives way if only stop tokens are left.
        has_other = xp.any((logits > -math.inf) & ~too_early, axis=1, keepdims=True)
        return xp.where(too_early & has_other, -math.inf, logits)

    # Each cut takes logits in rank order, -inf where an earlier cut removed them, and says which ones stay.

    def _cuts(self) -> list[Any]:
        rare = [self._top_n_sigma, self._typical, self._epsilon, self._eta, self._xtc]
        return [self._top_k, self._top_p, self._min_p, *(rare if self.rows.has_rare_cuts else [])]

    def _top_k(self, ranked: Any) -> Any:
        return (self.ids < self.control("top_k")) | (self.control("top_k") == 0)

    def _top_p(self, ranked: Any) -> Any:
        return self._within_mass(self._masses(ranked), self.control("top_p")) | self._is_protected(ranked)

    def _min_p(self, ranked: Any) -> Any:
        return (ranked >= ranked[:, :1] + self.control("min_p_gap")) | self._is_protected(ranked)

    def _top_n_sigma(self, ranked: Any) -> Any:
        xp, is_left, n = self.xp, ranked > -math.inf, self.control("top_n_sigma")
        count = cast(_sum(is_left), "float32")
        below_best = xp.where(is_left, ranked - ranked[:, :1], 0)
        deviations = xp.where(is_left, below_best - _sum(below_best) / count, 0)
        sigma = xp.sqrt(_sum(deviations * deviations) / count)
        return (ranked >= ranked[:, :1] - n * sigma) | (n == 0) | self._is_protected(ranked)

    def _typical(self, ranked: Any) -> Any:
        """Keeps the tokens whose surprise is nearest the entropy, up to a mass of `typical_p`, and their ties."""
        xp, gaps = self.xp, self.gaps(ranked)
        distances = xp.abs(gaps - self._mean_gap(ranked))
        order = xp.argsort(distances, axis=1, stable=True)
        is_inside = self._within_mass(self._masses(ranked)[self.numbers, order], self.control("typical_p"))
        is_inside = is_inside | (self.ids < self.control("min_tokens_to_keep"))
        return distances <= xp.amax(xp.where(is_inside, distances[self.numbers, order], 0), axis=1, keepdims=True)

    def _epsilon(self, ranked: Any) -> Any:
        return (self._probabilities(ranked) >= self.control("epsilon_cutoff")) | self._is_protected(ranked)

    def _eta(self, ranked: Any) -> Any:
        xp, eta = self.xp, self.control("eta_cutoff")
        entropy = xp.log(_sum(xp.exp(self.gaps(ranked)))) - self._mean_gap(ranked)
        floor = xp.minimum(eta, xp.sqrt(eta) * xp.exp(-entropy))
        return (self._probabilities(ranked) >= floor) | self._is_protected(ranked)

    def _xtc(self, ranked: Any) -> Any:
        """By chance, removes the tokens at or above the threshold, but for the least likely of them."""
        is_likely = self._probabilities(ranked) >= self.control("xtc_threshold")
        is_removed = is_likely & (self.xp.cumsum(is_likely, 1) < _sum(is_likely))
        leaves_enough = _sum(ranked > -math.inf) - _sum(is_removed) >= self.control("min_tokens_to_keep")
        return ~(is_removed & leaves_enough & (uniform(self._key, noise.XTC_COIN) < self.control("xtc_probability")))

    def _is_protected(self, ranked: Any) -> Any:
        return self.xp.cumsum(ranked > -math.inf, 1) <= self.control("min_tokens_to_keep")

    def _masses(self, ranked: Any) -> Any:
        return cast(self.xp.exp(self.gaps(ranked)) * _MASS_SCALE, "int64")

    def _within_mass(self, masses: Any, p: Any) -> Any:
        """Whether the share of the mass ahead of each token is below p."""
        ahead = self.xp.cumsum(masses, 1) - masses
        return (cast(ahead, "float32") / cast(_sum(masses), "float32") < p) | (p >= 1)

    def _probabilities(self, ranked: Any) -> Any:
        weights = self.xp.exp(self.gaps(ranked))
        return weights / _sum(weights)

    def _mean_gap(self, ranked: Any) -> Any:
        probabilities = self._probabilities(ranked)
        return _sum(self.xp.where(probabilities > 0, probabilities * self.gaps(ranked), 0))
