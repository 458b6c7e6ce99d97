"""How rows that change with the epoch learn it in a torch `DataLoader`, or find that nobody tells them."""

from __future__ import annotations

import os
import sys
import traceback
from collections.abc import Collection

from tokenway.core.errors import DataError
from tokenway.views.plans.course import Arrangement

_TRAINERS = ("accelerate.data_loader", "transformers.trainer", "lightning", "pytorch_lightning")
_UNSET = -1
_SPARE_BATCHES = 16  # A look at the first batch, or what workers read ahead of a `break`, is not a second pass.
_REMEDY = (
    "Use tw.TrainerMixin, tw.Loader or tw.BatchOrder, or call rows.set_epoch(n) before each pass. "
    "To read the same rows in every epoch, give rows[:]."
)


class RowInEpoch(int):
    """A row's number that carries its epoch, and any arrangement of its view, to whichever process reads it."""

    epoch: int
    arrangement: Arrangement | None

    @classmethod
    def of(cls, row: int, epoch: int, arrangement: Arrangement | None = None) -> RowInEpoch:
        number = cls(row)
        number.epoch, number.arrangement = epoch, arrangement
        return number


def is_called_from(packages: Collection[str] = _TRAINERS) -> bool:
    """Whether one of these packages or modules, by default any trainer's, is on the stack."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None))
    return any(module in packages or module.partition(".")[0] in packages for module in modules)


def running_ranks() -> tuple[int, int]:
    """torch.distributed's rank and world size; 0 and 1 if it is not running."""
    distributed = sys.modules.get("torch.distributed")  # If it was never imported, it is not running.
    if distributed and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    return 0, 1


class SharedEpoch:
    """An epoch, and the rows read since it was set, in memory that a `DataLoader`'s workers share."""

    def __init__(self, epoch: int = _UNSET) -> None:
        self._start(epoch)
        self._was_sent_by_trainer = False

    def _start(self, epoch: int) -> None:
        from multiprocessing.sharedctypes import RawArray  # Only mixes and windows pay for this import.

        self._shared, self._owner = RawArray("q", [epoch, 0]), os.getpid()

    def get(self) -> int:
        return max(self._shared[0], 0)

    def set(self, epoch: int) -> None:
        if self._owner == os.getpid():
            self._shared[:] = [epoch, 0]
        else:  # A forked rank must not move the others on.
            self._start(epoch)

    def count_batch(self, rows: int, size: int) -> None:
        """Refuses a batch of `rows` that may belong to a later epoch of these `size` rows."""
        epoch, read = self._shared
        if epoch == _UNSET and self._has_trainer():
            raise DataError("these rows change with the epoch, and this trainer doesn't say which it is", _REMEDY)
        if read >= size and read + rows > size + min(size // 2, _SPARE_BATCHES * rows):
            raise DataError(f"these rows change with the epoch, and epoch {self.get()} is being read again", _REMEDY)
        self._shared[1] = read + rows

    def _has_trainer(self) -> bool:
        """Counting is then not enough: a resumed run starts in a later epoch, and a rank reads only part of each."""
        return self._was_sent_by_trainer or running_ranks()[1] > 1 or is_called_from()

    def __reduce__(self) -> tuple[object, ...]:
        from multiprocessing.context import get_spawning_popen

        if get_spawning_popen() is None:  # A copy has an epoch of its own.
            return SharedEpoch, (self._shared[0],)
        return SharedEpoch, (), vars(self) | {"_was_sent_by_trainer": self._has_trainer()}
