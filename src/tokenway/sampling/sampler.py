"""Sampling with state: histories, steps and finished rows, for a batch that rows join and leave."""

from __future__ import annotations

import typing
from collections.abc import Mapping, Sequence
from typing import TypedDict, overload

import numpy as np

from tokenway.core.errors import DataError, brief, check_int, strict_options
from tokenway.core.ragged import Array, from_dlpack, on_host
from tokenway.rows.batch import without_padding
from tokenway.sampling.arrays import (
    Integers,
    SameKind,
    Seed,
    Tensorlike,
    TokenRows,
    checked_bitmask,
    checked_logits,
    like,
    namespace,
    refuse_capture,
)
from tokenway.sampling.backends.choice import Backend, BackendName, Need, backend_for, check_shard
from tokenway.sampling.backends.cpu.kernels import append_tokens
from tokenway.sampling.backends.cpu.workspace import counts_bytes
from tokenway.sampling.backends.resident import ResidentRows
from tokenway.sampling.backends.sharded.shard import VocabShard
from tokenway.sampling.logprobs import LogprobsMode, Sampled, with_logprobs
from tokenway.sampling.noise import row_seeds, single_seed
from tokenway.sampling.params import RowParams, SamplingParams, per_row
from tokenway.sampling.rows import ROW, Rows, check_id, checked_ids, checked_lengths
from tokenway.sampling.speculative import verify_draft

_FIRST_ROOM = 256


class _State(TypedDict):
    histories: tuple[RowParams, TokenRows, TokenRows, Seed]
    finished: Array
    settings: dict[str, object]


class Sampler:
    """Draws tokens in a decoding loop, and keeps each row's history.

    It gives the tokens that `sample` would, given each row's history so far. Use it from one thread at a time.

    Token counts are kept up to date, so the penalties cost the same at any length. A row finishes when it draws one of
    its `stop_token_ids`.

    With the `triton` and `reference` backends the rows stay on the device, and `step` never waits for it, except under
    `bad_words_ids`, `no_repeat_ngram_size` or DRY. All else that reads or changes the rows does wait.

    Args:
        params, prompt_ids, seed, backend, shard: as in `sample`. `prompt_ids` may be empty, for rows to join later.
        pad_id: what a finished row gives; by default, its stop token again.
    """

    @strict_options
    def __init__(
        self,
        params: RowParams,
        prompt_ids: TokenRows | Mapping[str, object],
        seed: Seed = None,
        *,
        pad_id: int | None = None,
        backend: BackendName | None = None,
        shard: VocabShard | None = None,
    ) -> None:
        if shard is not None:
            check_shard(shard, backend)
        self._backend, self._shard = backend, shard
        self._resident: ResidentRows | None = None  # If there is one, `_rows` may lag behind it.
        self._pad_id = -1 if pad_id is None else check_int("pad_id", pad_id)
        self._seed = single_seed(seed)
        self._prompts: list[Array] = []
        self._outputs: list[Array] = []
        self._rows = Rows([], np.zeros(0, ROW), self._prompts, self._outputs, -1)
        self._counts: list[Array | None] = []
        self._size = self._joined = self._room = 0
        self._join(params, typing.cast(TokenRows, without_padding(prompt_ids)), None, seed)

    def __len__(self) -> int:
        return len(self._rows.table)

    @property
    def finished(self) -> Array:
        """Which rows have drawn a stop token, as bool `[B]`."""
        self._catch_up()
        return self._rows.table["is_finished"] != 0

    @property
    def output_ids(self) -> list[list[int]]:
        """Each row's tokens so far, with the stop token if it has finished."""
        self._catch_up()
        return [self._rows.history(row)[1].tolist() for row in range(len(self))]

    @overload
    def step(
        self,
        logits: SameKind,
        *,
        rows: Integers | None = None,
        bitmask: Tensorlike | None = None,
        logprobs: None = None,
        logprobs_mode: LogprobsMode = "raw",
    ) -> SameKind: ...

    @overload
    def step(
        self,
        logits: SameKind,
        *,
        rows: Integers | None = None,
        bitmask: Tensorlike | None = None,
        logprobs: int,
        logprobs_mode: LogprobsMode = "raw",
    ) -> Sampled[SameKind]: ...

    def step(
        self,
        logits: Tensorlike,
        *,
        rows: Integers | None = None,
        bitmask: Tensorlike | None = None,
        logprobs: int | None = None,
        logprobs_mode: LogprobsMode = "raw",
    ) -> Tensorlike | Sampled[Tensorlike]:
        """Draw each row's next token, as `sample` does, and add it to the row. A row that gives -1 stays as it was.

        With `rows` (indices, or a bool for each row) only those step: the logits, the bitmask and the result have a
        row for each of them, in that order.
        """
        if rows is not None:
            return self._step_some(self._indices(rows), logits, bitmask, logprobs, logprobs_mode)
        given = logits
        logits, bitmask = self._checked(logits, bitmask, logprobs, len(self))
        need: Need = "draw" if logprobs is None else "score"
        if self._resident is not None and self._resident.is_reserved and self._resident.is_beside(logits):
            need = "capture"
        backend = backend_for(logits, self._rows, self._backend, need, self._shard)
        if backend.IS_ON_DEVICE:
            return self._step_on_device(backend, logits, bitmask, logprobs, logprobs_mode, given)
        if self._resident is not None:
            self._leave_device()
        drawn = backend.choose(logits, self._rows, bitmask)
        if logprobs is None:
            return backend.deliver(logits, self._append(drawn))
        drawn[self.finished] = -1
        scored = with_logprobs(backend, given, self._rows, bitmask, drawn, logprobs, logprobs_mode)
        return scored._replace(tokens=backend.deliver(logits, self._append(drawn)))

    @strict_options
    def reserve(
        self,
        logits: Tensorlike,
        steps: int,
        *,
        bitmask: Tensorlike | None = None,
        logprobs: int | None = None,
        logprobs_mode: LogprobsMode = "raw",
    ) -> None:
        """Get ready for a CUDA graph to capture a `step` with these arguments. No row changes.

        The rows get fixed addresses on the logits' device, with room for `steps` more tokens; past that they give -1.
        `add`, `keep`, `remove`, `append`, `verify_draft`, `reserve` and a step of some rows move them, which makes the
        graph void.
        """
        steps = check_int("steps", steps, 1)
        logits, bitmask = self._checked(logits, bitmask, logprobs, len(self))
        backend = backend_for(logits, self._rows, self._backend, "capture", self._shard)
        if not backend.IS_ON_DEVICE:
            cause = f"the {self._backend or 'numba'} backend keeps its rows on the host"
            raise DataError(cause, "Give logits that are on the GPU, and leave the backend out.")
        if self._rows.finds_repeats:
            cause = "bad_words_ids, no_repeat_ngram_size and DRY read the history on the host"
            raise DataError(cause, "Leave them out, or call step without a graph.")
        self._place(logits, steps)
        try:
            # Compiles the kernels; its tokens are dropped with these rows.
            self._step_on_device(backend, logits, bitmask, logprobs, logprobs_mode, logits)
        finally:
            self._resident = None
        _ = self._place(logits, steps).unchanged

    def verify_draft(
        self,
        logits: SameKind,
        draft_ids: TokenRows,
        *,
        draft_probs: Tensorlike | None = None,
        bitmask: Tensorlike | None = None,
    ) -> SameKind:
        """Check draft tokens as `tw.verify_draft` does, and add the result to these rows.

        A finished row gives only -1.
        """
        if self._shard is not None:
            raise DataError("a shard can't verify a draft", "Gather the logits, and use a sampler without the shard.")
        self._leave_device()
        logits = from_dlpack(logits)
        if getattr(logits, "ndim", 0) == 3 and logits.shape[2] != self._size:
            self._fit(logits.shape[2])
        rows = self._rows
        outputs = [rows.history(row)[1] for row in range(len(self))]
        state = (rows.params, rows.table["seed"], None, rows.prompts, outputs)
        tokens = verify_draft(
            logits, draft_ids, *state, draft_probs=draft_probs, bitmask=bitmask, backend=self._backend
        )
        tokens = namespace(tokens).where(like(tokens, self.finished[:, None]), -1, tokens)
        self.append(tokens)
        return tokens

    def append(self, tokens: Sequence[int] | TokenRows) -> None:
        """Add tokens that were chosen elsewhere: `[B]` or `[B, n]`, with -1 for none."""
        ids = on_host(tokens)
        if ids.dtype.kind not in "iu" or ids.ndim not in (1, 2) or len(ids) != len(self) or (ids < -1).any():
            raise DataError(
                f"tokens is {brief(tokens)}", f"Give ids, or -1, of shape [{len(self)}] or [{len(self)}, n]."
            )
        self._check_ids(int(ids.max()) if ids.size else -1)
        self._leave_device()
        for column in np.atleast_2d(ids.T):
            self._append(column.astype(np.int64))

    def add(
        self,
        params: SamplingParams,
        prompt_ids: Sequence[int] | Tensorlike,
        seed: int | None = None,
        *,
        output_ids: Sequence[int] | Tensorlike = (),
    ) -> int:
        """Add a row at the end, and return its index. With `output_ids` it goes on from where it was.

        Without a `seed` of its own, the n-th row ever to join gets the n-th seed that the sampler's is spread into.
        """
        self._join(params, [prompt_ids], [output_ids], self._seed if seed is None else [seed])
        return len(self) - 1

    def keep(self, rows: Integers, *, seed: Seed = None) -> None:
        """Keep only these rows, in this order, as `cache.reorder_cache(rows)` does for the model, or a mask's.

        A row that is named twice forks. Its copies have its seed, and so draw alike from the same logits, unless
        `seed` gives the kept rows new ones.
        """
        indices = self._indices(rows)
        self._leave_device()
        params, table = [self._rows.params[i] for i in indices], self._rows.table[indices]
        if seed is not None:
            table["seed"] = row_seeds(seed, len(indices))
        self._prompts, self._outputs = [self._prompts[i] for i in indices], [self._outputs[i] for i in indices]
        self._counts = [self._counts[i] for i in indices]
        self._rows = Rows(params, table, self._prompts, self._outputs, -1)
        seen = set()
        for row, index in enumerate(indices):
            if index in seen:
                self._detach(row)
            seen.add(index)
        if not self._size:  # Until the first step, the ids have not been checked.
            for row in range(len(self)):
                self._check_ids(int(np.concatenate(self._rows.history(row)).max(initial=-1)))

    def remove(self, rows: Integers) -> None:
        """Remove these rows; the others keep their order."""
        self.keep(np.setdiff1d(np.arange(len(self)), self._indices(rows)))

    def _checked(
        self, logits: Tensorlike, bitmask: Tensorlike | None, logprobs: int | None, stepping: int
    ) -> tuple[Tensorlike, Tensorlike | None]:
        """A step's logits and bitmask."""
        logits = checked_logits(logits)
        count, size = logits.shape
        if count != stepping:
            remedy = "Give one for each row, or say which they are for with rows=."
            raise DataError(f"the logits have {count} rows, and the sampler steps {stepping}", remedy)
        if self._shard is not None:
            check_shard(self._shard, self._backend, logprobs)
            size = self._shard.checked_size(logits)
        if size != self._size:
            self._fit(size)
        return logits, None if bitmask is None else checked_bitmask(bitmask, count, size)

    def _step_some(
        self,
        indices: list[int],
        logits: Tensorlike,
        bitmask: Tensorlike | None,
        logprobs: int | None,
        mode: LogprobsMode,
    ) -> Tensorlike | Sampled[Tensorlike]:
        """The rows are on the host for this, whatever the backend."""
        if len(set(indices)) != len(indices):
            raise DataError(f"rows is {brief(indices)}", "Name each row once. To fork one, use keep.")
        given = logits
        logits, bitmask = self._checked(logits, bitmask, logprobs, len(indices))
        self._leave_device()
        some = self._rows.take(indices)
        backend = backend_for(logits, some, self._backend, "draw" if logprobs is None else "score", self._shard)
        drawn = np.where(some.table["is_finished"], -1, on_host(backend.draw(logits, some, bitmask)))
        scored = None
        if logprobs is not None:
            scored = with_logprobs(backend, given, some, bitmask, like(logits, drawn), logprobs, mode)
        self._rows.table["counted"][indices] = some.table["counted"]
        tokens = np.full(len(self), -1)
        tokens[indices] = drawn
        stepped = like(logits, self._append(tokens)[indices])
        return stepped if scored is None else scored._replace(tokens=stepped)

    def _step_on_device(
        self,
        backend: Backend,
        logits: Tensorlike,
        bitmask: Tensorlike | None,
        logprobs: int | None,
        mode: LogprobsMode,
        given: Tensorlike,
    ) -> Tensorlike | Sampled[Tensorlike]:
        rows = self._resident
        if rows is None or rows.repeats is not None or not rows.is_beside(logits):
            rows = self._place(logits, None)
        rows.make_room()
        drawn = backend.draw(logits, rows, bitmask)
        if logprobs is None:
            return backend.append(rows, drawn, self._pad_id)
        is_idle = (rows.column("is_finished") != 0) | (rows.column("added") >= rows.new_tokens.shape[1])
        drawn = namespace(drawn).where(is_idle[:, 0], -1, drawn)
        scored = with_logprobs(backend, given, rows, bitmask, drawn, logprobs, mode)
        return scored._replace(tokens=backend.append(rows, drawn, self._pad_id))

    def _place(self, logits: Tensorlike, reserved_room: int | None) -> ResidentRows:
        refuse_capture(logits)
        self._leave_device()
        self._resident = ResidentRows(self._rows, logits, self._shard.start if self._shard else 0, reserved_room)
        return self._resident

    def _catch_up(self) -> None:
        """Add to the host's rows the tokens that were drawn on the device."""
        if self._resident is not None:
            for column in self._resident.fetch().T:
                self._append(column.copy())

    def _leave_device(self) -> None:
        self._catch_up()
        self._resident = None

    def _indices(self, rows: Integers) -> list[int]:
        given = np.atleast_1d(on_host(rows))
        indices = np.flatnonzero(given).tolist() if given.dtype == bool and len(given) == len(self) else given.tolist()
        if not all(type(i) is int and 0 <= i < len(self) for i in indices):
            raise DataError(f"rows is {brief(rows)}", f"Give indices under {len(self)}, or a bool for each row.")
        return indices

    def _detach(self, row: int) -> None:
        """Give a fork its own copy of what a step writes to."""
        table, counts = self._rows.table, self._counts[row]
        self._outputs[row] = output = self._outputs[row].copy()
        table["output"][row] = output.ctypes.data
        if counts is not None:
            self._counts[row] = counts = counts.copy()
            table["counts"][row] = counts.ctypes.data

    def _join(self, params: RowParams, prompt_ids: TokenRows, output_ids: TokenRows | None, seed: Seed) -> None:
        count = len(checked_lengths(prompt_ids, "prompt_ids"))
        prompts = checked_ids(prompt_ids, "prompt_ids")
        outputs = checked_ids([()] * count if output_ids is None else output_ids, "output_ids")
        largest_id = int(max(prompts.values.max(initial=-1), outputs.values.max(initial=-1)))
        new = Rows(per_row(params, count), np.zeros(count, ROW), prompts, outputs, largest_id)
        new.table["seed"] = row_seeds(seed, count, self._joined)
        new.table["prompt"] = prompts.values.ctypes.data + 8 * prompts.offsets[:-1]
        new.table["prompt_length"] = prompts.lengths
        new.table["output_length"] = new.table["step"] = outputs.lengths
        self._check_ids(new.largest_id)

        self._leave_device()
        first_row = len(self)
        self._rows.extend(new)
        self._prompts += prompts
        self._outputs += outputs
        self._counts += [None] * count
        self._joined += count
        self._make_room(first_row)
        if self._size:
            self._allocate_counts(first_row)

    def _check_ids(self, largest_id: int) -> None:
        """Kernels index by id, so none may be past the vocabulary. Before the first step, that is not known yet."""
        if self._size:
            check_id(largest_id, self._size)
        self._rows.largest_id = max(self._rows.largest_id, largest_id)

    def _fit(self, size: int) -> None:
        if self._size:
            raise DataError(f"the logits have {size} columns, and had {self._size}", "Use one sampler for each model.")
        check_id(self._rows.largest_id, size)
        self._size = size
        self._allocate_counts(0)

    def _allocate_counts(self, first_row: int) -> None:
        """In one piece, since a large array gets large pages, and the counts are read here and there."""
        rows = [row for row in range(first_row, len(self)) if self._rows.params[row].packed.penalizes]
        for row, counts in zip(rows, np.empty((len(rows), counts_bytes(self._size)), np.uint8), strict=True):
            self._counts[row], self._rows.table["counts"][row] = counts, counts.ctypes.data

    def _append(self, tokens: Array) -> Array:
        if not self._room:
            self._make_room(0)
            self._room = _FIRST_ROOM
        self._room -= 1
        append_tokens(self._rows.table, tokens, self._pad_id)
        return tokens

    def _make_room(self, first_row: int) -> None:
        """Grow the outputs from this row on, so that each can take `_FIRST_ROOM` more tokens."""
        table, outputs = self._rows.table, self._outputs
        for row, length in enumerate(table["output_length"][first_row:].tolist(), first_row):
            if len(outputs[row]) < length + _FIRST_ROOM:
                grown = np.empty(2 * (length + _FIRST_ROOM), np.int64)
                grown[:length] = outputs[row][:length]
                outputs[row], table["output"][row] = grown, grown.ctypes.data

    def __getstate__(self) -> _State:
        """A copy must not share addresses, so it is rebuilt from the histories."""
        rows = self._rows
        histories = (rows.params, rows.prompts, self.output_ids, rows.table["seed"])
        settings = {name: vars(self)[name] for name in ("_backend", "_shard", "_pad_id", "_seed", "_joined")}
        return {"histories": histories, "finished": self.finished, "settings": settings}

    def __setstate__(self, state: _State) -> None:
        Sampler.__init__(self, [], [])
        self._join(*state["histories"])
        self._rows.table["is_finished"] = state["finished"]
        vars(self).update(state["settings"])
