"""All that a backend needs to know of a batch's rows, besides their logits."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tokenway.core.errors import DataError, brief
from tokenway.core.ragged import Array, Ragged, on_host
from tokenway.sampling.arrays import Integers, Seed, TokenRows
from tokenway.sampling.noise import row_seeds
from tokenway.sampling.packed import CONTROLS
from tokenway.sampling.params import RowParams, SamplingParams, per_row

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

_Histories = Sequence[Array] | Ragged
_NO_IDS = np.zeros(0, np.int64)
_UNCHANGED = SamplingParams()


class Rows:
    """A batch's params, seeds, steps and histories, on the host.

    Attributes:
        params: one for each row.
        distinct: the same, or just one if all rows share it.
        table: one `ROW` for each row.
        prompts, outputs: each row's int64 ids, to which `table` points; an output may have spare room at its end.
            They are empty if a call gave none, or if nothing reads them.
        largest_id: the largest token id that the params or the histories hold.
    """

    def __init__(
        self, params: list[SamplingParams], table: Array, prompts: _Histories, outputs: _Histories, largest_id: int
    ) -> None:
        self.params, self.table = params, table
        self._storage = table  # `table` is its start, so that rows can join without a copy of all.
        self.prompts, self.outputs = prompts, outputs
        self.largest_id = largest_id
        self.reads_history = self.has_edits = self.has_rare_cuts = False
        is_shared = len(params) == 1 or len(set(map(id, params))) == 1
        self.distinct = params[:1] if is_shared else params
        self._controls: Array | None = None
        for row in self.distinct:
            packed = row.packed
            self.largest_id = max(self.largest_id, packed.largest_id)
            self.reads_history |= packed.reads_history
            self.has_edits |= packed.has_edits
            self.has_rare_cuts |= packed.has_rare_cuts
        table["controls"] = packed.address if is_shared else [row.packed.address for row in params]

    @classmethod
    def of_call(
        cls,
        count: int,
        params: RowParams,
        seed: Seed,
        step: Integers | None,
        prompt_ids: TokenRows | None,
        output_ids: TokenRows | None,
    ) -> Rows:
        """From the arguments of `sample`."""
        rows = cls(per_row(params, count), np.zeros(count, ROW), (), (), -1)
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

    def take(self, indices: list[int]) -> Rows:
        """These rows, with a copy of their table. They point to the same histories."""
        params, prompts = [self.params[i] for i in indices], [self.prompts[i] for i in indices]
        return Rows(params, self.table[indices], prompts, [self.outputs[i] for i in indices], -1)

    def extend(self, new: Rows) -> None:
        """Add rows at the end, at a cost that doesn't grow with those here. The caller adds their histories."""
        start, end = len(self.table), len(self.table) + len(new.table)
        if end > len(self._storage):
            self._storage = np.zeros(max(end, 2 * start), ROW)
            self._storage[:start] = self.table
        self.table = self._storage[:end]
        self.table[start:] = new.table
        is_shared = len(self.distinct) < 2 and len(set(map(id, self.distinct + new.distinct))) == 1
        self.params += new.params
        self.distinct = self.params[:1] if is_shared else self.params
        self._controls = None
        self.largest_id = max(self.largest_id, new.largest_id)
        self.reads_history |= new.reads_history
        self.has_edits |= new.has_edits
        self.has_rare_cuts |= new.has_rare_cuts

    @property
    def finds_repeats(self) -> bool:
        return any(row.packed.finds_repeats for row in self.distinct)

    @property
    def has_cuts(self) -> bool:
        return any(row.packed.has_cuts for row in self.distinct)

    def controls(self) -> Array:
        """Each row's `CONTROLS`, read-only."""
        if self._controls is None:
            records = np.frombuffer(b"".join(row.packed.record.tobytes() for row in self.distinct), CONTROLS)
            self._controls = np.broadcast_to(records, len(self.table))
        return self._controls

    def stop_bans(self) -> Array:
        """For each row, how many tokens must still come before a stop token may; 0 or less if none."""
        controls, table = self.controls(), self.table
        least_output = np.maximum(controls["min_length"] - table["prompt_length"], controls["min_new_tokens"])
        return (least_output - table["output_length"]) * (controls["stop_ids_count"] > 0)

    def history(self, row: int) -> tuple[Array, Array]:
        """A row's prompt and output. Only where `reads_history`."""
        prompt = self.prompts[row] if len(self.prompts) else _NO_IDS
        output = self.outputs[row] if len(self.outputs) else _NO_IDS
        return prompt, output[: self.table["output_length"][row]]

    def _point_at(self, name: str, ids: TokenRows) -> _Histories:
        lengths = checked_lengths(ids, f"{name}_ids", len(self.table))
        self.table[f"{name}_length"] = lengths
        if not self.reads_history:  # Converting long lists would cost more than the draw.
            return ()
        ragged = checked_ids(ids, f"{name}_ids")
        self.table[name] = ragged.values.ctypes.data + 8 * ragged.offsets[:-1]
        self.largest_id = max(self.largest_id, int(ragged.values.max(initial=-1)))
        return ragged


def check_id(largest_id: int, size: int) -> None:
    if largest_id >= size:
        cause = f"token id {largest_id} is in the params or the history, but the logits have {size} columns"
        raise DataError(cause, "Use the ids of this model's tokenizer.")


def checked_lengths(ids: TokenRows, name: str, count: int | None = None) -> Sequence[int]:
    shape: tuple[int, ...] = getattr(ids, "shape", ())
    lengths: Sequence[int]
    try:
        lengths = [shape[1]] * shape[0] if len(shape) == 2 else [len(row) for row in ids]
    except TypeError:
        try:  # DLPack tells no length.
            lengths = Ragged.from_ids(ids, name).lengths.tolist()
        except DataError:
            remedy = "Give one sequence of ids for each row, such as [[1, 2]]."
            raise DataError(f"{name} is {brief(ids)}", remedy) from None
    if count is not None and len(lengths) != count:
        raise DataError(f"{name} has {len(lengths)} rows, and there are {count}", "Give one sequence for each row.")
    return lengths


def checked_ids(ids: TokenRows, name: str) -> Ragged:
    ragged = Ragged.from_ids(ids, name)
    if ragged.values.min(initial=0) < 0:
        row = ragged.rows_of(int(ragged.values.argmin()))
        raise DataError(f"{name} holds {ragged.values.min()}", "Give each row's ids without padding.", f"row {row}")
    return ragged


def checked_steps(step: Integers, count: int) -> Array | int:
    if type(step) is int and 0 <= step < 1 << 32:
        return step
    steps = on_host(step)
    if steps.dtype.kind not in "iu" or steps.shape not in ((), (count,)) or ((steps < 0) | (steps >= 1 << 32)).any():
        raise DataError(f"step is {brief(step)}", "Give a whole number from 0 to 2^32 - 1, or one for each row.")
    return steps.astype(np.int64)
