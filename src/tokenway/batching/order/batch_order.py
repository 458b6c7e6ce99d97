"""The order alone, for data that Tokenway does not hold."""

from __future__ import annotations

import functools
import itertools
import sys
from collections.abc import Generator, Iterator, Sequence, Sized
from typing import Any, Unpack

import numpy as np
import xxhash

from tokenway.batching.order.ahead import fetch, is_remote, read_ahead
from tokenway.batching.order.cursor import Cursor
from tokenway.batching.order.order import ORDER_OPTIONS, OrderOptions, OrderSettings, Rows, Steps
from tokenway.core.errors import DataError, brief, check_int, check_options
from tokenway.core.ragged import Array
from tokenway.core.shuffle import shuffled
from tokenway.rows.located import MappedRows
from tokenway.views.epochs import RowInEpoch, is_called_from
from tokenway.views.inputs import as_view
from tokenway.views.plans.blocks import shuffled_in_blocks
from tokenway.views.view import View

_TYPICAL_ROW_TOKENS = 1024  # For `shuffle_block`, where the rows are not ours.


class BatchOrder(Cursor):
    """Gives a torch `DataLoader` this rank's batches of row numbers: a `batch_sampler` that resumes as `Loader` does.

    A dataset has no filler row to give, so where the last step has fewer rows than ranks it takes some from the step
    before. Otherwise the batches are a `Loader`'s.

    Args:
        dataset: anything with `len()`, or the number of rows.
        lengths: each row's tokens, for `max_tokens`, `group_by_length` and `balance`. Stores and views have their own.
        padded: `max_tokens` bounds a batch's rows times its longest row; if False, the sum of its lengths.
        batch_size, shuffle, seed, rank, world_size, drop_last, consumed_samples: as for `Loader`.
        **options: see `OrderOptions`.
    """

    def __init__(
        self,
        dataset: Sized | int,
        batch_size: int | None = None,
        *,
        lengths: Sequence[int] | Array | None = None,
        padded: bool = True,
        shuffle: bool = True,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
        drop_last: bool = False,
        consumed_samples: int = 0,
        **options: Unpack[OrderOptions],
    ) -> None:
        check_options(options, [*ORDER_OPTIONS, "lengths", "padded"])
        settings = OrderSettings(
            batch_size=batch_size,
            shuffle=shuffle,
            seed=seed,
            rank=rank,
            world_size=world_size,
            drop_last=drop_last,
            consumed_samples=consumed_samples,
            **options,
        )
        view = as_view(dataset) if isinstance(dataset, View | MappedRows) else None
        size = len(dataset) if isinstance(dataset, Sized) else check_int("dataset", dataset)
        given = None if lengths is None else np.asarray(lengths)
        if given is not None and (given.shape != (size,) or given.dtype.kind not in "iu" or (given < 0).any()):
            raise DataError(f"lengths is {brief(lengths)}", f"Give a whole number for each of the {size:,} rows.")
        if given is None and view is None and (settings.max_tokens or settings.group_by_length or settings.balance):
            raise DataError("max_tokens, group_by_length and balance need the rows' lengths", "Give lengths.")

        self._dataset, self._size, self._lengths, self._is_padded = view, size, given, bool(padded)
        super().__init__(view.regrouped() if view is not None and settings.block else view, settings)
        self._start = (self.epoch, self.position)

    def _describe(self, view: View | None) -> Rows:
        given, is_padded, size = self._lengths, self._is_padded, self._size if view is None else len(view)
        if given is not None and view is not self._dataset:
            raise DataError("shuffle_block or a remix changes these rows, and so their lengths", "Leave out lengths.")

        def measure(rows: Array, epoch: int) -> Array:
            if given is not None:
                return given[rows].astype(np.int64)
            assert view is not None
            return view.sizes(rows, epoch).sum(axis=0)

        def cost(rows: Array, epoch: int) -> Array:
            if given is not None or view is None or not is_padded:
                return measure(rows, epoch)
            sizes = view.sizes(rows, epoch)
            return view.longest(sizes, rows, epoch) * view.most_lines  # A pair's sides are padded alike.

        def permute(positions: Array, seed: int, epoch: int, block: int) -> Array:
            if view is not None:
                return view.shuffled(positions, seed, epoch, block)
            if block:
                return shuffled_in_blocks(positions, size, size * _TYPICAL_ROW_TOKENS, block, seed, epoch)
            return shuffled(positions, size, seed, epoch)

        def turns(positions: Array, epoch: int) -> Array:
            return positions if view is None else view.stripe_turns(positions, epoch)

        return Rows(size, permute, measure, cost, is_padded, has_filler=False, stripe_turns=turns)

    def _fingerprint(self) -> str | None:
        if self._lengths is not None and self._settings.group_by_length:
            return xxhash.xxh3_64_hexdigest(self._lengths.astype(np.int64).data)
        return super()._fingerprint()

    @property
    def _changes_by_epoch(self) -> bool:
        return self._view is not None and self._view.form.changes_by_epoch

    def __iter__(self) -> Iterator[list[int]]:
        # accelerate wraps a batch sampler in one that deals its batches out to the ranks.
        is_dealt_out = getattr(sys._getframe(1).f_locals.get("self"), "num_processes", 1) > 1
        if is_dealt_out and self.world_size > 1:
            cause = "these batches are this rank's already, and accelerate would share them out again"
            raise DataError(
                cause, "Don't give this DataLoader to accelerator.prepare: use batch.to(accelerator.device)."
            )
        if not is_dealt_out:
            self._order.check_ranks()
        if (
            self._changes_by_epoch
            and not (self._was_set or self._is_resumed)
            and is_called_from(["transformers.trainer"])
        ):
            cause = "these rows change with the epoch, and Trainer doesn't tell this DataLoader which it is"
            raise DataError(cause, "Use tw.TrainerMixin.")
        self._start = (self.epoch, self.position)
        yield from self._deliver(self._batches)

    def state_dict(self, batches_done: int | None = None) -> dict[str, Any]:
        """The state after the batches handed out so far, or after the first `batches_done` of the latest iteration.

        Give `batches_done` with a `DataLoader` that has workers, since it asks for batches before they are used.
        """
        if batches_done is None:
            return super().state_dict()
        epoch, position = self._start
        ends = itertools.chain([position], (end for steps in self._order.steps(epoch, position) for end in steps.ends))
        for end in itertools.islice(ends, check_int("batches_done", batches_done), None):
            return self._state_at(*self._settled(epoch, end))
        cause = f"the latest iteration has no {batches_done} batches"
        raise DataError(cause, "Count from the start of each iteration.")

    def _batches(self, epoch: int, position: int) -> Generator[tuple[int, list[int]], None, None]:
        # The dataset must read these numbers as rows of the view that the order made of it.
        arrangement = None if self._view is self._dataset else self._arrangement
        view, planned = self._view, self._order.steps(epoch, position)
        if view is not None and is_remote(view):
            planned = read_ahead(functools.partial(_cached, view, epoch), view, self._order, planned)
        for steps in planned:
            batches = steps.own.tolist()
            if self._changes_by_epoch or arrangement:
                batches = [[RowInEpoch.of(row, epoch, arrangement) for row in batch] for batch in batches]
            yield from zip(steps.ends, batches, strict=True)


def _cached(view: View, epoch: int, steps: Steps) -> Steps:
    """The steps, once this rank's rows are in the node's cache, where a `DataLoader`'s workers find them."""
    fetch(view.pieces(steps.own.values, epoch))
    return steps
