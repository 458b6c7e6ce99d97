"""A place in an order, and the state that saves it."""

from __future__ import annotations

import abc
import contextlib
import copy
import json
from collections.abc import Callable, Generator, Iterator, Mapping
from typing import TYPE_CHECKING, Any, Self, TypeVar

from tokenway.batching.order.ahead import check_cache
from tokenway.batching.order.order import Order, OrderSettings, Rows
from tokenway.batching.order.remix import remix_from, sources_now
from tokenway.core.errors import DataError, check_int
from tokenway.views.epochs import is_called_from
from tokenway.views.mix import Mix
from tokenway.views.plans.course import Arrangement, Progress, Remix, rows_consumed
from tokenway.views.view import View

if TYPE_CHECKING:
    from tokenway.batching.order.trace import TracedRow

T = TypeVar("T")

_STATE_VERSION = 1
# They take every epoch to be as long as the first.
_COUNT_ONCE = ("transformers.trainer", "lightning", "pytorch_lightning")
_SPLIT_BY_ROW = ' If the rows come from split, and release 0.1.0 saved the state, give split by="row".'
_REMIX = " To go on with other weights or sources, give remix=True."
_SINCE = "Give since: the state that was loaded with remix=True, or a later one."


class Cursor(abc.ABC):
    """Goes through an order, epoch after epoch, and can be saved and resumed.

    Attributes:
        epoch: the epoch of the next batch, from 0.
        position: the rows of that epoch that have been delivered, over all ranks.
    """

    _accumulation = 1

    def __init__(self, given: View | None, settings: OrderSettings) -> None:
        self._given, self._settings = given, settings
        self._arrange(None)
        order = self._order
        self.rank, self.world_size = order.rank, order.world_size
        consumed = check_int("consumed_samples", settings.consumed_samples)
        epoch, position = divmod(consumed, order.end(0))
        if order.megatron and not order.megatron.is_cyclic:
            epoch, position = 0, consumed
            if consumed >= order.end(consumed):
                cause = f"megatron-single makes one pass over {order.size:,} rows, and has no step after {consumed:,}"
                raise DataError(cause, "Give more rows, or use megatron-cyclic.")
        self._jump_to(epoch, position)
        self._is_resumed = bool(consumed)
        self._has_delivered = False  # Since the last resume.
        self._was_set = False  # By `set_epoch`, since the last batch.

    @abc.abstractmethod
    def _describe(self, view: View | None) -> Rows:
        """What an order needs to know of the rows."""

    def _fingerprint(self) -> str | None:
        return None if self._given is None else self._given.fingerprint

    def _arrange(self, remix: Remix | None) -> None:
        self._arrangement = Arrangement(self._settings.block, self._settings.shuffle_seed, remix)
        self._view = None if self._given is None else self._given.arranged(self._arrangement)
        self._order = Order(self._describe(self._view), self._settings)
        self._steps_in: dict[int, int] = {}
        if self._view is not None:
            check_cache(self._view, self._order)

    def __len__(self) -> int:
        """The batches in a whole epoch. With `max_tokens` that is the current epoch, and it is planned to find out."""
        if self.epoch not in self._steps_in:
            self._steps_in = {self.epoch: self._order.count_steps(self.epoch)}
        return self._steps_in[self.epoch]

    @property
    def consumed_samples(self) -> int:
        """The rows delivered over all ranks and epochs."""
        return rows_consumed(self._arrangement.remix, self.epoch, self.position, self._order.end(0))

    @property
    def dropped_rows(self) -> int:
        """The rows that `drop_last`, or Megatron's cyclic order, leaves out of the current epoch."""
        return self._order.size - self._order.end(self.position)

    @property
    def sampler(self) -> Self:
        """Itself, since Lightning looks here for `set_epoch`."""
        return self

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of `epoch`. Trainers call this; a plain loop need not.

        After a resume it never goes back, since some trainers then count from 0 again.
        """
        epoch, counted = check_int("epoch", epoch), next(iter(self._steps_in.values()), None)
        if not self._is_resumed:
            self._jump_to(epoch, 0)
        elif epoch > self.epoch or self._has_delivered:
            self._jump_to(max(epoch, self.epoch), 0)
        self._was_set = True
        if counted is not None and len(self) > counted and is_called_from(_COUNT_ONCE):
            cause = f"with max_tokens this epoch has {len(self):,} batches, and the trainer counted {counted:,}"
            remedy = "Use tw.TrainerMixin, or Lightning's reload_dataloaders_every_n_epochs=1, or a fixed batch_size."
            raise DataError(cause, remedy)

    def state_dict(self) -> dict[str, Any]:
        """JSON that is the same on every rank, and counts only the batches that were delivered."""
        state = self._state_at(self.epoch, self.position)
        if self._accumulated:
            state["accumulated"] = self._accumulated
        return state

    def load_state_dict(self, state: Mapping[str, object], *, remix: bool = False) -> None:
        """Go on from `state`, at any batch size and world size. Refused if the data or the order has changed.

        Args:
            remix: let these rows be a mix with other weights, phases or sources than the saved ones. Each source goes
                on where it was, with no row repeated or skipped. The epoch and the position stay as they were.
        """
        # Only a run that resumes pays for importing msgspec.
        from tokenway.batching.order.state import read_progress, read_state

        saved, own = read_state(state, _STATE_VERSION), read_state(self.state_dict(), _STATE_VERSION)
        progress = read_progress(saved)
        last_remix = progress.remix if progress else None
        own.data = self._data(last_remix)
        is_new_mix = remix and (saved.rows, saved.data) != (own.rows, own.data)
        for name in ("order", "shuffle", "seed") if is_new_mix else (*self._order.identity(), "data"):
            if (theirs := getattr(saved, name)) != (ours := getattr(own, name)):
                cause = f"the state was saved with {name} {theirs!r}, and here it is {ours!r}"
                if name == "rows":
                    cause = f"the state was saved with {theirs:,} rows, and this data has {ours:,}"
                remedy = "Use the same data and order, or start afresh without the state."
                if name in ("rows", "data"):
                    remedy += _REMIX if isinstance(self._given, Mix) else ""
                    remedy += _SPLIT_BY_ROW
                raise DataError(cause, remedy)
        position = check_int("the state's position", saved.position, 0, saved.rows)
        if is_new_mix:
            new_remix = remix_from(saved, progress, self._given, self._settings, self._describe)
            self._resume_at(new_remix, new_remix.epoch, new_remix.position, 0)
            return
        if position and saved.megatron != own.megatron:
            cause = "Megatron would repeat some rows and skip others, since its order depends on how a step is shared"
            raise DataError(cause, "Finish the epoch with the saved world size, batch size and data_sharding.")
        accumulated = check_int("the state's accumulated", saved.accumulated, 0, position)
        self._resume_at(last_remix, saved.epoch, position, accumulated if self._accumulation > 1 else 0)

    def trace(
        self, step: int, *, since: Mapping[str, object] | None = None, accumulation: int | None = None
    ) -> list[TracedRow]:
        """The rows of all ranks in an optimizer step, each with its source, file and line. No batch is made.

        Args:
            step: counts from 0, through the epochs of a run that has had these settings from its start.
            since: count from this state instead, for a run that was resumed from it with other sizes or another mix.
            accumulation: the batches in an optimizer step, if your loop accumulates and this was not told so.
        """
        from tokenway.batching.order.trace import trace_step  # Loading a list needs no store.

        accumulation = self._accumulation if accumulation is None else check_int("accumulation", accumulation, 1)
        cursor, epoch, position = self, 0, 0
        if since is not None:
            cursor, remix = copy.copy(self), self._arrangement.remix
            cursor.load_state_dict(since, remix=remix is not None)
            if cursor._arrangement.remix != remix and cursor._data(cursor._arrangement.remix) != since["data"]:
                raise DataError("since is of another mix, and this run did not go on from it", _SINCE)
            epoch, position = cursor.epoch, cursor.position - cursor._accumulated
        elif self._arrangement.remix:
            raise DataError("this run began with another mix", _SINCE)
        if cursor._view is None:
            raise DataError("these rows are not Tokenway's, so it can't tell where they came from", "Give a store.")
        return trace_step(cursor._view, cursor._order, epoch, position, check_int("step", step), accumulation)

    def _resume_at(self, remix: Remix | None, epoch: int, position: int, accumulated: int) -> None:
        self._jump_to(epoch, position, accumulated)
        if remix != self._arrangement.remix:
            self._arrange(remix)
        self._is_resumed, self._has_delivered, self._was_set = True, False, False

    def _data(self, remix: Remix | None) -> str | None:
        """A remix shows here too, so that nothing can go on from such a state without its `sources`."""
        return f"{self._fingerprint()}, remixed" if remix else self._fingerprint()

    def _state_at(self, epoch: int, position: int) -> dict[str, Any]:
        megatron, shape = self._order.megatron, None
        if megatron and megatron.is_cyclic:
            shape = {"permuted": megatron.permuted, "shards": megatron.world_size if megatron.is_sharded else 1}
        place = {"version": _STATE_VERSION, "epoch": epoch, "position": position}
        remix = self._arrangement.remix
        state = {**place, **self._order.identity(), "data": self._data(remix), "megatron": shape}
        if isinstance(self._given, Mix) and isinstance(self._view, Mix):
            sources = sources_now(self._given, self._view, self._order, epoch, position)
            state["sources"] = json.dumps(Progress(sources + (remix.removed if remix else ()), remix))
        return state

    def _settled(self, epoch: int, position: int) -> tuple[int, int]:
        return (epoch + 1, 0) if position >= self._order.end(position) else (epoch, position)

    def _jump_to(self, epoch: int, position: int, accumulated: int = 0) -> None:
        """`accumulated` counts the rows before `position` whose optimizer step is not over."""
        epoch, position = self._settled(epoch, position)
        self._order.check(position)
        self.epoch, self.position, self._accumulated = epoch, position, min(accumulated, position)

    def _deliver(self, produce: Callable[[int, int], Generator[tuple[int, T], None, None]]) -> Iterator[T]:
        """The rest of the epoch. `produce` gives the items from an epoch and position, each with the position after."""
        epoch, self._was_set = self.epoch, False
        while self.epoch == epoch:
            order = self._order
            with contextlib.closing(produce(epoch, self.position)) as items:
                for end, item in items:
                    self.epoch, self.position = moved_to = self._settled(epoch, end)
                    self._has_delivered = True
                    yield item
                    if self._was_set:  # Lightning starts a DataLoader's workers, and only then says which epoch it is.
                        self._go_on_in(epoch, *moved_to)
                    if (self.epoch, self.position) != moved_to or self._order is not order:  # A state was loaded.
                        break

    def _go_on_in(self, epoch: int, next_epoch: int, position: int) -> None:
        if self.epoch not in (epoch, next_epoch):
            cause = f"set_epoch({self.epoch}) came after the first batches had been read from epoch {epoch}"
            raise DataError(cause, "Call it before iterating. With Lightning, use tw.Loader, or no workers.")
        self.epoch, self.position, self._was_set = next_epoch, position, False
