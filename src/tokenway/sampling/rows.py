"""All that a backend needs to know of a batch's rows, besides their logits."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tokenway.core.errors import DataError, brief
from tokenway.core.ragged import Array, Ragged, on_host
from tokenway.sampling.noise import row_seeds
from tokenway.sampling.params import SamplingParams, per_row

# `controls`, `prompt`, `output` and `counts` are addresses. `counts` is 0, or a cache of how often each token occurs
# in the first `counted` tokens of the prompt and the output.
ROW = np.dtype(
    [
        (name, np.int64)
        for name in (
            *("controls", "seed", "step", "prompt", "prompt_length", "output", "output_length"),
            *("counts", "counted", "is_finished"),
        )
    ]
)

_NO_IDS = np.zeros(0, np.int64)
_UNCHANGED = SamplingParams()


class Rows:
    """Attributes:
    params: one for each row.
    table: one `ROW` for each row.
    prompts, outputs: each row's int64 ids, to which `table` points; an output may have spare room at its end.
    largest_id: the largest token id that the params or the histories hold.
    """

    def __init__(self, params: list[SamplingParams], table: Array, prompts: Any, outputs: Any, largest_id: int) -> None:
        self.params, self.table = params, table
        self.prompts, self.outputs = prompts, outputs
        self.largest_id = largest_id
        self.reads_history = self.has_edits = self.has_rare_cuts = False
        is_shared = len(params) == 1 or len(set(map(id, params))) == 1
        for row in params[:1] if is_shared else params:
            packed = row.packed
            self.largest_id = max(self.largest_id, packed.largest_id)
            self.reads_history |= packed.reads_history
            self.has_edits |= packed.has_edits
            self.has_rare_cuts |= packed.has_rare_cuts
        table["controls"] = packed.address if is_shared else [row.packed.address for row in params]

    @classmethod
    def of_call(cls, count: int, params: Any, seed: Any, step: Any, prompt_ids: Any, output_ids: Any) -> Rows:
        """From the arguments of `sample`."""
        rows = cls(per_row(params, count), np.zeros(count, ROW), None, None, -1)
        table = rows.table
        table["seed"] = row_seeds(seed, count)
        if prompt_ids is not None:
            rows.prompts = rows._point_at("prompt", prompt_ids)
        if output_ids is not None:
            rows.outputs = rows._point_at("output", output_ids)
        if step is not None:
            table["step"] = checked_steps(step, count)
        elif output_ids is not None:
            table["step"] = table["output_length"]
        return rows

    @classmethod
    def unchanged(cls, count: int) -> Rows:
        """With every control off."""
        return cls.of_call(count, _UNCHANGED, 0, None, None, None)

    def history(self, row: int) -> tuple[Array, Array]:
        """A row's prompt and output. Only where `reads_history`."""
        prompt = _NO_IDS if self.prompts is None else self.prompts[row]
        return prompt, _NO_IDS if self.outputs is None else self.outputs[row][: self.table["output_length"][row]]

    def _point_at(self, name: str, ids: Any) -> Ragged | None:
        lengths = checked_lengths(ids, f"{name}_ids", len(self.table))
        self.table[f"{name}_length"] = lengths
        if not self.reads_history:  # Converting long lists would cost more than the draw.
            return None
        ragged = checked_ids(ids, f"{name}_ids")
        self.table[name] = ragged.values.ctypes.data + 8 * ragged.offsets[:-1]
        self.largest_id = max(self.largest_id, int(ragged.values.max(initial=-1)))
        return ragged


def check_id(largest_id: int, size: int) -> None:
    if largest_id >= size:
        cause = f"token id {largest_id} is in the params or the history, but the logits have {size} columns"
        raise DataError(cause, "Use the ids of this model's tokenizer.")


def checked_lengths(ids: Any, name: str, count: int | None = None) -> Sequence[int]:
    try:
        lengths = [ids.shape[1]] * len(ids) if getattr(ids, "ndim", 0) == 2 else [len(row) for row in ids]
    except TypeError:
        raise DataError(f"{name} is {brief(ids)}", "Give one sequence of ids for each row, such as [[1, 2]].") from None
    if count is not None and len(lengths) != count:
        raise DataError(f"{name} has {len(lengths)} rows, and there are {count}", "Give one sequence for each row.")
    return lengths


def checked_ids(ids: Any, name: str) -> Ragged:
    ragged = Ragged.from_ids(ids, name)
    if ragged.values.min(initial=0) < 0:
        row = ragged.rows_of(ragged.values.argmin())
        raise DataError(f"{name} holds {ragged.values.min()}", "Give each row's ids without padding.", f"row {row}")
    return ragged


def checked_steps(step: Any, count: int) -> Any:
    if type(step) is int and 0 <= step < 1 << 32:
        return step
    steps = on_host(step)
    if steps.dtype.kind not in "iu" or steps.shape not in ((), (count,)) or ((steps < 0) | (steps >= 1 << 32)).any():
        raise DataError(f"step is {brief(step)}", "Give a whole number from 0 to 2^32 - 1, or one for each row.")
    return steps.astype(np.int64)
