"""The order of the rows: a pure function of the seed, the epoch and a position. Ranks split a step last."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator
from typing import Literal, NamedTuple, TypedDict

import numpy as np

from tokenway.batching.order.dealing import balanced, cut_by_budget, sorted_in_steps, sorted_within, spread_last_step
from tokenway.batching.order.megatron import MegatronOrder
from tokenway.core.errors import DataError, check_choice, check_int
from tokenway.core.ragged import Array, Ragged
from tokenway.views.epochs import running_ranks
from tokenway.views.plans.blocks import stripe_keys

_MOST_ROWS_AHEAD = 1 << 15


class OrderOptions(TypedDict, total=False):
    """What `Loader` and `BatchOrder` both take as keywords.

    Attributes:
        max_tokens: give each rank as many rows as fit this many tokens, padding included.
        group_by_length: sort each stretch of this many rows by length; True chooses a number from the data's size.
        balance: deal a step's rows to the ranks so that their tokens are even.
        shuffle_block: shuffle so that only about this many rows are in use at a time, for data in a bucket or on a
            slow disk. Packs and windows are then made of neighbours, and ranks read different parts of the data.
        order: `megatron-single` or `megatron-cyclic` gives that sampler's indices, whatever `shuffle` and `seed` are.
        data_sharding: Megatron's option of that name, for `megatron-cyclic`.
    """

    max_tokens: int | None
    group_by_length: bool | int
    balance: bool
    shuffle_block: int | None
    order: Literal["tokenway", "megatron-single", "megatron-cyclic"]
    data_sharding: bool


@dataclasses.dataclass(frozen=True, kw_only=True)
class OrderSettings:
    """All that decides an order, with the defaults."""

    batch_size: int | None = None
    shuffle: bool = True
    seed: int = 0
    rank: int | None = None
    world_size: int | None = None
    drop_last: bool = False
    consumed_samples: int = 0
    max_tokens: int | None = None
    group_by_length: bool | int = False
    balance: bool = False
    shuffle_block: int | None = None
    order: str = "tokenway"
    data_sharding: bool = True

    @property
    def shuffle_seed(self) -> int | None:
        """None where the seed has no say in the order."""
        return check_int("seed", self.seed) if self.shuffle and self.order == "tokenway" else None

    @property
    def block(self) -> int:
        """`shuffle_block`, or 0."""
        if self.shuffle_block is None:
            return 0
        if self.shuffle_seed is None:
            raise DataError("shuffle_block is a way to shuffle", "Leave it out, or leave out shuffle=False and order.")
        if isinstance(self.shuffle_block, bool):
            raise DataError(f"shuffle_block is {self.shuffle_block}", "Give the number of rows to have in use at once.")
        return check_int("shuffle_block", self.shuffle_block, 1)


ORDER_OPTIONS = tuple(field.name for field in dataclasses.fields(OrderSettings))


class Rows(NamedTuple):
    """What an order needs to know of the rows.

    Attributes:
        shuffled: from positions, a seed, an epoch and a block to rows.
        lengths: from rows and an epoch to their lengths. They alone decide the order.
        costs: the same, to the tokens that the rows take in a batch.
        is_padded: a batch costs its rows times its costliest row, not their sum.
        has_filler: a rank may be left with no row in the last step.
        stripe_turns: as in `View`.
        ahead: how many rows to plan at once for each rank.
    """

    size: int
    shuffled: Callable[[Array, int, int, int], Array]
    lengths: Callable[[Array, int], Array]
    costs: Callable[[Array, int], Array]
    is_padded: bool
    has_filler: bool
    stripe_turns: Callable[[Array, int], Array]
    ahead: int = 1024


class Steps(NamedTuple):
    """Consecutive steps: the rows of all ranks in each, this rank's rows in each, and the position after each."""

    rows: Ragged
    own: Ragged
    ends: list[int]


class Order:
    def __init__(self, rows: Rows, options: OrderSettings) -> None:
        self._rows, self.size = rows, rows.size
        if not rows.size:
            raise DataError("there are no rows", "Give at least one, or an overflow rule that keeps some.")
        check_choice("order", options.order, ("tokenway", "megatron-single", "megatron-cyclic"))
        self.rank, self.world_size = _ranks(options.rank, options.world_size)
        self._has_own_ranks = options.rank is not None or options.world_size is not None
        self.max_tokens = None if options.max_tokens is None else check_int("max_tokens", options.max_tokens, 1)
        batch_size = (self.max_tokens or 8) if options.batch_size is None else options.batch_size
        self.batch_size = check_int("batch_size", batch_size, 1, 2**31 - 1)
        self.step_size = self.batch_size * self.world_size
        # Enough for several steps, since under a budget each stretch's last ones are planned again.
        self._counted_at_once = max(1 << 17, 256 * self.world_size)
        check_int("seed", options.seed)
        self.shuffle_seed, self.block = options.shuffle_seed, options.block
        self._name = f"blocks of {self.block}" if self.block else options.order
        self._balance = bool(options.balance)
        self._drop_last = bool(options.drop_last) or options.order == "megatron-cyclic"
        # It must not depend on the batch size, or the order could not be resumed at another.
        group = min(4096, max(64, rows.size // 8)) if options.group_by_length is True else options.group_by_length
        self._group = check_int("group_by_length", group)
        self.megatron = None
        if options.order != "tokenway":
            if self.max_tokens or self._group or self._balance:
                raise DataError("Megatron's orders take no max_tokens, group_by_length or balance", "Leave out order.")
            self.megatron = MegatronOrder(
                rows.size,
                self.batch_size,
                self.world_size,
                is_cyclic=options.order == "megatron-cyclic",
                is_sharded=bool(options.data_sharding),
                drop_last=self._drop_last,
            )
        if self.max_tokens and self._drop_last:
            raise DataError("with max_tokens no step is short, so drop_last has no meaning", "Leave out drop_last.")
        if not self.end(0):
            cause = f"all {rows.size} rows would be dropped, since a step takes {self.step_size}"
            raise DataError(cause, "Use a smaller batch_size, or neither drop_last nor megatron-cyclic.")

    def identity(self) -> dict[str, object]:
        """The settings that decide which row lies at a position."""
        seed = self.shuffle_seed
        return {"rows": self.size, "order": self._name, "shuffle": seed is not None, "seed": seed, "group": self._group}

    def group_start(self, position: int) -> int:
        """The nearest position at or before this one that no rows are moved across by `group_by_length`."""
        return position - position % (self._group or 1)

    def reached(self, epoch: int, position: int) -> tuple[int, Array]:
        """The rows before `position` by their places before grouping: all up to an end, but for those put off."""
        if position == (start := self.group_start(position)):
            return position, np.arange(0)
        end = min(start + self._group, self.size)
        return end, np.sort(self._rows_at(epoch, position, end)[1])

    def end(self, position: int) -> int:
        """Where an epoch that goes on from `position` ends."""
        return self.size - (self.size - position) % self.step_size if self._drop_last else self.size

    def check(self, position: int) -> None:
        """Refuse an epoch from `position` that some rank could not get through."""
        rows = self.end(position) - position
        if self.megatron:
            self.megatron.check(position)
        elif not self._rows.has_filler and not self.max_tokens and rows < -(-rows // self.step_size) * self.world_size:
            raise self._too_few(rows)

    def check_ranks(self) -> None:
        """Refuse to give every rank all the rows, as an order that was made before the ranks would."""
        if not self._has_own_ranks and self.world_size < (running := running_ranks()[1]):
            cause = f"{running} ranks are running, but this was made before they were, so each would get every row"
            remedy = "Make it after they start (with Lightning, in train_dataloader), or give rank and world_size."
            raise DataError(cause, remedy)

    def count_steps(self, epoch: int, position: int = 0) -> int:
        """In the rest of an epoch."""
        if self.max_tokens:
            return sum(len(shares) for _, shares in self._plans(epoch, position, self._counted_at_once, 1))
        return -(-(self.end(position) - position) // self.step_size)

    def steps(self, epoch: int, position: int, multiple: int = 1) -> Iterator[Steps]:
        """The rest of an epoch, many steps at a time so that each costs little: a `multiple`, but for the last."""
        self.check(position)
        ahead = min(self._rows.ahead * self.world_size, _MOST_ROWS_AHEAD)
        for rows, shares in self._plans(epoch, position, ahead, multiple):
            batches, steps = Ragged.from_lengths(rows, shares.ravel()), Ragged.from_lengths(rows, shares.sum(axis=1))
            own = batches.take(np.arange(self.rank, len(batches), self.world_size))
            yield Steps(steps, own, (position + steps.offsets[1:]).tolist())
            position += len(rows)

    def batches_of(self, epoch: int, position: int, first: int, count: int) -> list[Array]:
        """Every rank's batch, in `count` steps that begin `first` steps after `position`, or to the epoch's end."""
        # Steps of a fixed size can be jumped over, except that an epoch's last may borrow from the one before.
        number = 0 if self.max_tokens else max(first - 1, 0)
        ahead = self._counted_at_once if self.max_tokens else self.step_size
        found: list[Array] = []
        for rows, shares in self._plans(epoch, position + number * self.step_size, ahead, 1):
            batches = Ragged.from_lengths(rows, shares.ravel())
            start, stop = (np.clip([first - number, first + count - number], 0, len(shares)) * self.world_size).tolist()
            found += [batches[batch] for batch in range(start, stop)]
            number += len(shares)
            if number >= first + count:
                break
        return found

    def _plans(self, epoch: int, position: int, ahead: int, multiple: int) -> Iterator[tuple[Array, Array]]:
        """Some steps' rows, and `[steps, ranks]`: how many of them each batch has."""
        end, plan = self.end(position), self._by_budget if self.max_tokens else self._by_count
        may_have_lent = position and self.max_tokens and self.world_size > 1 and not self._rows.has_filler
        if may_have_lent and (unbroken := self._unbroken_plan(epoch, position)):
            yield unbroken
            position += len(unbroken[0])
        while position < end:
            rows, shares = plan(epoch, position, end, ahead, multiple)
            yield rows, shares
            position += len(rows)

    def _unbroken_plan(self, epoch: int, position: int) -> tuple[Array, Array] | None:
        """The next steps of a run from the epoch's start, if one of its steps begins at `position`.

        An earlier step may have lent rows to the last ones, which the rows from `position` on don't show.
        """
        for rows, shares in self._plans(epoch, 0, self._counted_at_once, 1):
            if position < len(rows):
                sizes = shares.sum(axis=1)
                found = np.flatnonzero(np.cumsum(sizes) - sizes == position)
                return (rows[position:], shares[found[0] :]) if found.size else None
            position -= len(rows)
        return None

    def _by_count(self, epoch: int, start: int, end: int, ahead: int, multiple: int) -> tuple[Array, Array]:
        steps_left = -(-(end - start) // self.step_size)
        numbers = np.arange(min(max(ahead // self.step_size // multiple, 1) * multiple, steps_left) + 1)
        stops = np.minimum(numbers * self.step_size, end - start)
        if not self._rows.has_filler and not self.megatron:  # Hold back a row for each rank in each later step.
            stops = np.minimum(stops, end - start - (steps_left - numbers) * self.world_size)
        counts, ranks = np.diff(stops)[:, None], np.arange(self.world_size)
        rows, places = self._rows_at(epoch, start, start + int(stops[-1]))
        if self.megatron:
            return rows, np.clip(counts - ranks * self.batch_size, 0, self.batch_size)
        shares = counts // self.world_size + (ranks < counts % self.world_size)
        if self._balance:
            return rows[balanced(self._rows.lengths(rows, epoch), shares)], shares
        return rows[self._by_stripe(places, epoch, shares)] if self.block else rows, shares

    def _by_budget(self, epoch: int, start: int, end: int, ahead: int, multiple: int) -> tuple[Array, Array]:
        assert self.max_tokens
        while True:
            rows, places = self._rows_at(epoch, start, min(start + ahead, end))
            costs = self._rows.costs(rows, epoch)
            if costs.max() > self.max_tokens:
                cause = f"it takes {costs.max():,} tokens of a batch, over max_tokens"
                raise DataError(cause, "Raise max_tokens.", f"row {rows[costs.argmax()]}")
            counts = cut_by_budget(costs, self.max_tokens, self.batch_size, self._rows.is_padded)
            if start + ahead >= end:
                counts = spread_last_step(counts, self.world_size, may_be_empty=self._rows.has_filler)
                if not self._rows.has_filler and not counts.all():
                    raise self._too_few(len(rows))
                shares = counts.reshape(-1, self.world_size)
                break
            # The last batch may be unfinished, and the step before it may have to lend rows to the epoch's last.
            if (steps := ((len(counts) - 1) // self.world_size - 1) // multiple * multiple) > 0:
                shares = counts[: steps * self.world_size].reshape(steps, -1)
                break
            ahead *= 2
        used = np.arange(shares.sum())
        if self.block:  # A step is dealt by stripe only if its batches then stay within the budget.
            dealt = self._by_stripe(places[used], epoch, shares)
            batches = Ragged.from_lengths(costs[dealt], shares.ravel())
            totals = batches.maxima() * batches.lengths if self._rows.is_padded else batches.sums()
            fits = (totals <= self.max_tokens).reshape(shares.shape).all(axis=1)
            used = np.where(np.repeat(fits, shares.sum(axis=1)), dealt, used)
        return rows[used], shares

    def _by_stripe(self, places: Array, epoch: int, shares: Array) -> Array:
        """An order of these steps' rows in which a rank keeps to the same stripes, and so a node to its own data."""
        return sorted_in_steps(stripe_keys(self._rows.stripe_turns(places, epoch)), shares)

    def _rows_at(self, epoch: int, start: int, stop: int) -> tuple[Array, Array]:
        """The rows at these positions, and the places that they had before they were grouped by length."""
        group = self._group or 1
        positions = np.arange(start // group * group, min(-(-stop // group) * group, self.size))
        if self.megatron:
            return self.megatron.rows(positions, epoch), positions
        seed, wanted = self.shuffle_seed, slice(start % group, start % group + stop - start)
        rows = positions if seed is None else self._rows.shuffled(positions, seed, epoch, self.block)
        if self._group:
            # Down, then up, so that a batch across two groups is even too; and the first batch is the largest.
            groups = positions // group
            by_length = sorted_within(self._rows.lengths(rows, epoch) * ((groups & 1) * 2 - 1), groups)
            rows, positions = rows[by_length], positions[by_length]
        return rows[wanted], positions[wanted]

    def _too_few(self, rows: int) -> DataError:
        cause = f"{rows:,} rows can't give each of {self.world_size} ranks a row in every step"
        return DataError(cause, "Use larger batches or drop_last=True, or a Loader, which adds filler rows.")


def _ranks(rank: int | None, world_size: int | None) -> tuple[int, int]:
    if rank is None and world_size is None:
        return running_ranks()
    is_partial = bool(rank) if world_size is None else rank is None and world_size != 1
    world_size = check_int("world_size", 1 if world_size is None else world_size, 1)
    if is_partial:
        raise DataError("only one of rank and world_size is given", "Give both, or neither to use torch.distributed's.")
    return check_int("rank", rank or 0, 0, world_size - 1), world_size
