"""The sequences that a model has read, as rows of one cache."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

import numpy as np
import torch

from tokenway.core.ragged import Array
from tokenway.integrations.transformers.engine.cache import RowCache, Runs
from tokenway.integrations.transformers.engine.forward import Forward
from tokenway.integrations.transformers.engine.plan import passes, shared_starts
from tokenway.integrations.transformers.growing import columns_with_slack


class HeldRows:
    """Rows that all end in the same column, so that each pass writes one block. The cache stays within `budget` tokens,
    if rows times the longest row does.

    Attributes:
        tokens: what each row has read.
    """

    def __init__(self, forward: Forward, budget: int) -> None:
        self._forward, self._budget, self._cache = forward, budget, RowCache(forward.config)
        self.tokens: list[list[int]] = []
        self._end = 0

    def add(self, sequences: Sequence[list[int]]) -> list[int]:
        """Read the sequences into new last rows. Gives the index of the sequence that each new row holds."""
        return [index for indices, _ in self.read(sequences, [0] * len(sequences)) for index in indices]

    def read(
        self, sequences: Sequence[list[int]], wanted: Sequence[int]
    ) -> Iterator[tuple[list[int], torch.Tensor | None]]:
        """`add`, a pass at a time: the indices of its sequences, and their outputs at the `wanted` last positions.

        A start that an earlier row has is copied from it, so that row is read in an earlier round.
        """
        first = len(self.tokens)
        self._make_room(first + len(sequences), max(map(len, sequences)), 0)
        shared = shared_starts([*self.tokens, *sequences], first)
        rounds, unread = [-1] * first, []
        for sequence, most, (donor, count) in zip(sequences, wanted, shared, strict=True):
            rounds.append(rounds[donor] + 1 if count else 0)
            unread.append(max(len(sequence) - count, most))
        order = sorted(range(len(sequences)), key=lambda index: (rounds[first + index], -unread[index]))
        row_of = np.concatenate([np.arange(first), first + np.argsort(order)])
        for _, members in itertools.groupby(order, lambda index: rounds[first + index]):
            indices, start = list(members), len(self.tokens)
            self.tokens += [list(sequences[index]) for index in indices]
            donors, counts = zip(*(shared[index] for index in indices), strict=True)
            self._copy_starts(row_of[list(donors)], np.arange(start, len(self.tokens)), counts)
            for part in passes([unread[index] for index in indices], self._forward.pass_tokens):
                group, rows = indices[part], slice(start + part.start, start + part.stop)
                count, kept = unread[group[0]], max(wanted[index] for index in group)
                yield group, self._pass(rows, count, max(kept, 1)) if count else None

    def step(self, tokens: Sequence[Sequence[int]]) -> torch.Tensor:
        """Read `[rows, n]` more tokens, and give the `[rows, n, V]` logits after each."""
        count = len(tokens[0])
        self._make_room(len(self.tokens), 0, count)
        for row, new in zip(self.tokens, tokens, strict=True):
            row += new
        self._end += count
        return self._pass(slice(0, len(self.tokens)), count, count)

    def rewind(self, counts: Array) -> None:
        """Forget each row's last tokens. Rows that lose more than others move right, so that none has a gap."""
        starts = self._end - self._lengths()
        for row, count in zip(self.tokens, counts.tolist(), strict=True):
            del row[len(row) - count :]
        self._end -= int(counts.min())
        moved = np.flatnonzero(counts > counts.min())
        lengths = self._lengths()[moved]
        self._cache.copy(Runs(moved, starts[moved]), Runs(moved, self._end - lengths), lengths)

    def drop(self, is_dropped: Array) -> list[int]:
        """The last rows fill the gaps, and the others stay where they are. Gives the old row of each that is left."""
        order = np.arange(np.count_nonzero(~is_dropped))
        gaps = np.flatnonzero(is_dropped[: len(order)])
        order[gaps] = len(order) + np.flatnonzero(~is_dropped[len(order) :])
        self.tokens = [self.tokens[row] for row in order]
        lengths = self._lengths()[gaps]
        self._cache.copy(Runs(order[gaps], self._end - lengths), Runs(gaps, self._end - lengths), lengths)
        return order.tolist()

    def wipe(self, row: int) -> None:
        """Empty a row that may hold NaN, which would get through the mask of the next to take its place."""
        self.tokens[row] = []
        self._cache.zero(row)

    def _lengths(self) -> Array:
        return np.fromiter(map(len, self.tokens), np.int64, len(self.tokens))

    def _copy_starts(self, donors: Array, rows: Array, counts: Sequence[int]) -> None:
        has_donor = np.flatnonzero(counts)
        donors, rows, starts = donors[has_donor], rows[has_donor], self._end - self._lengths()
        self._cache.copy(Runs(donors, starts[donors]), Runs(rows, starts[rows]), np.take(counts, has_donor))

    def _make_room(self, rows: int, longest_new: int, more_columns: int) -> None:
        most_rows, columns = self._cache.shape
        if rows <= most_rows and longest_new <= self._end <= columns - more_columns:
            return
        held = int(self._lengths().max(initial=0))
        end = max(held, longest_new)
        columns = columns_with_slack(end + more_columns)
        if (end + more_columns) * rows <= self._budget:
            columns = min(columns, self._budget // rows)
        spare_rows = rows // 4 if self.tokens else 0
        shape = max(rows, min(rows + spare_rows, self._budget // max(columns, 1))), columns
        self._cache.resize(shape, len(self.tokens), slice(self._end - held, self._end), slice(end - held, end))
        self._end = end

    def _pass(self, rows: slice, count: int, kept: int) -> torch.Tensor:
        """Read these rows' last `count` columns. A row that lacked fewer reads some again, or padding."""
        sequences = self.tokens[rows]
        lengths = [len(sequence) for sequence in sequences]
        self._cache.show(rows, self._end - max(lengths), self._end - count)
        ids = [[0] * (count - len(sequence)) + sequence[-count:] for sequence in sequences]
        return self._forward.after(self._cache, ids, lengths, kept)
