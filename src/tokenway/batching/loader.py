"""Resumable, distributed batches."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from tokenway.batching.collate import Collator
from tokenway.batching.listed import ListedRows
from tokenway.batching.order import Order
from tokenway.core.batch import Batch
from tokenway.core.errors import DataError, brief, check_int
from tokenway.core.rows import MappedRows

_STATE_VERSION = 1
_OWN_OPTIONS = ("batch_size", "shuffle", "seed", "rank", "world_size", "drop_last", "consumed_samples")
_ROWS_AHEAD = 8192  # Rows are ordered and located this many at a time, so a batch costs little but its gather.


class Loader:
    """Batches of `rows`, each a pure function of the data, the settings and one position in a global order.

    Iterating gives the rest of the current epoch, and iterating again gives the next. Every row comes once an epoch and
    every rank gets the same number of batches: the last step is spread over the ranks, and a rank left with nothing
    gets one filler row with no trained token.

    Args:
        rows: a store, or a list of dicts as `collate` takes.
        batch_size: rows for each rank.
        rank, world_size: by default torch.distributed's, where it is running; else 0 and 1.
        drop_last: leave out an epoch's last step if it is not full.
        consumed_samples: start as if this many rows had been delivered, over all ranks and epochs.
        **collate_options: see `Collator`. `pad_id` is by default the store's.

    Attributes:
        epoch: the epoch of the next batch, from 0.
    """

    def __init__(
        self,
        rows: Any,
        batch_size: int = 8,
        *,
        shuffle: bool = True,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
        drop_last: bool = False,
        consumed_samples: int = 0,
        **collate_options: Any,
    ) -> None:
        if isinstance(rows, str) or not hasattr(rows, "__len__"):
            raise DataError(f"rows is {brief(rows)}", "Give a store, such as Store.open(path), or a list of dicts.")
        self._rows: MappedRows = rows if isinstance(rows, MappedRows) else ListedRows(rows)
        if collate_options.get("pad_id") is None:
            collate_options["pad_id"] = self._rows.schema.pad_id or 0
        self._collator = Collator.from_options(collate_options, _OWN_OPTIONS)
        self.rank, self.world_size = _ranks(rank, world_size)
        self._order = Order(
            size=len(self._rows),
            batch_size=check_int("batch_size", batch_size, 1),
            world_size=self.world_size,
            shuffle=bool(shuffle),
            seed=check_int("seed", seed),
            drop_last=bool(drop_last),
        )
        if not self._order.end(0):
            cause = f"drop_last would drop all {len(self._rows)} rows, since a step takes {self._order.step_size}"
            raise DataError(cause, "Use a smaller batch_size, or drop_last=False.")
        self._move_to(*divmod(check_int("consumed_samples", consumed_samples), self._order.end(0)))

    def __len__(self) -> int:
        """The batches in a whole epoch."""
        return -(-self._order.end(0) // self._order.step_size)

    def __iter__(self) -> Iterator[Batch]:
        epoch = self.epoch
        while self.epoch == epoch:
            for end, batch in self._batches_ahead(epoch, self._position):
                self._move_to(epoch, end)
                moved_to = (self.epoch, self._position)
                yield batch
                if (self.epoch, self._position) != moved_to:  # A state was loaded meanwhile.
                    break

    def state_dict(self) -> dict[str, Any]:
        """JSON that is the same on every rank, and counts only the batches that were delivered."""
        return {"version": _STATE_VERSION, "epoch": self.epoch, "position": self._position, **self._identity()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from `state`, at any batch size and world size. Refused if the data or the order has changed."""
        identity = self._identity()
        if isinstance(state, Mapping) and state.get("version", _STATE_VERSION) != _STATE_VERSION:
            cause = f"the state has version {state['version']!r}, and this release reads version {_STATE_VERSION}"
            raise DataError(cause, "Upgrade Tokenway.")
        if not isinstance(state, Mapping) or not state.keys() >= {"version", "epoch", "position", *identity}:
            raise DataError(f"{brief(state)} is not a loader's state", "Give what Loader.state_dict() returned.")
        for name, value in identity.items():
            if state[name] != value:
                cause = f"the state was saved with {name} {state[name]!r}, and this loader has {value!r}"
                raise DataError(cause, "Use the same data, shuffle and seed, or start afresh without the state.")
        position = check_int("the state's position", state["position"], 0, len(self._rows))
        self._move_to(check_int("the state's epoch", state["epoch"]), position)

    def _identity(self) -> dict[str, Any]:
        order = self._order
        seed = order.seed if order.shuffle else None
        return {"rows": order.size, "data": self._rows.fingerprint, "shuffle": order.shuffle, "seed": seed}

    def _move_to(self, epoch: int, position: int) -> None:
        self.epoch, self._position = (epoch + 1, 0) if position >= self._order.end(position) else (epoch, position)

    def _batches_ahead(self, epoch: int, start: int) -> Iterator[tuple[int, Batch]]:
        """This rank's next few batches, each with the position after its step."""
        order = self._order
        stop = min(start + max(_ROWS_AHEAD // order.step_size, 1) * order.step_size, order.end(start))
        rows = order.rows(epoch, start, stop)
        step_starts = np.arange(0, len(rows), order.step_size)
        step_rows = np.minimum(len(rows) - step_starts, order.step_size)
        num_items = np.add.reduceat(self._rows.count_trained(rows), step_starts)

        first, last = order.share(step_rows, self.rank)
        counts = last - first
        ends = np.cumsum(counts)
        own = rows[np.repeat(step_starts + last - ends, counts) + np.arange(ends[-1])]
        located = self._rows.locate(own)
        self._collator.check(located, own)
        steps = np.column_stack([start + step_starts + step_rows, ends - counts, ends, num_items]).tolist()
        for position, begin, end, items in steps:
            if begin == end:
                yield position, self._collator.filler(items)
            else:
                part = {name: spans[begin:end] for name, spans in located.items()}
                yield position, self._collator.gather(part, own[begin:end].copy(), items)


def _ranks(rank: int | None, world_size: int | None) -> tuple[int, int]:
    distributed = sys.modules.get("torch.distributed")  # If it was never imported, it is not running.
    if rank is None and world_size is None and distributed and distributed.is_available():
        return (distributed.get_rank(), distributed.get_world_size()) if distributed.is_initialized() else (0, 1)
    world_size = check_int("world_size", 1 if world_size is None and not rank else world_size, 1)
    if rank is None and world_size > 1:
        raise DataError("world_size is given without rank", "Give both, or neither to use torch.distributed's.")
    return check_int("rank", rank or 0, 0, world_size - 1), world_size
