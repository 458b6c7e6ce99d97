"""Resumable, distributed batches."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Generator, Iterator
from typing import TYPE_CHECKING, Generic, Literal, NamedTuple, Unpack, cast, overload

import numpy as np

from tokenway.batching.collate.collator import Collator
from tokenway.batching.collate.options import SETTINGS, BatchOptions, LayoutName
from tokenway.batching.order.ahead import fetch, is_remote, read_ahead, small_at_first
from tokenway.batching.order.cursor import Cursor
from tokenway.batching.order.order import ORDER_OPTIONS, OrderOptions, OrderSettings, Rows, Steps
from tokenway.batching.prefetch import prefetched
from tokenway.core.errors import DataError, check_int, check_options, import_extra
from tokenway.core.ragged import Array, Ragged
from tokenway.rows.batch import ArrayT, Batch
from tokenway.rows.located import MappedRows
from tokenway.rows.pieces import Pieces, sum_by
from tokenway.rows.reading.dicts import extra_names
from tokenway.rows.reading.settle import redeclared
from tokenway.rows.schema import Schema
from tokenway.views.epochs import is_called_from
from tokenway.views.inputs import RowsLike, as_view
from tokenway.views.view import View

if TYPE_CHECKING:
    from torch import Tensor

    _Batches = Generator[tuple[int, Batch[Array] | Batch[Tensor]], None, None]  # Each with the position after it.

# Rows are located this far ahead, so that a batch costs little but its gather.
_ROWS_AHEAD = 1024
_TOKENS_AHEAD, _REMOTE_TOKENS_AHEAD = 1 << 21, 1 << 23


class _Located(NamedTuple):
    """Some steps, ready to be gathered.

    Attributes:
        ends: the position after each.
        items: each optimizer step's `num_items`.
        edges: where each of this rank's batches starts among `pieces` and `rows`, and where the last one ends.
    """

    ends: list[int]
    items: list[int]
    edges: list[int]
    pieces: Pieces
    rows: Array


class LoaderOptions(BatchOptions, OrderOptions, total=False):
    """`BatchOptions`, `OrderOptions` and a loader's own.

    Attributes:
        layout: `padded`, `flat` or `megatron`. By default `flat` for packs, and otherwise `padded`.
        pad_id: by default the store's, or 0.
        fill: add filler rows to a short batch, so that every batch has `batch_size` rows.
        prefetch: make this many batches ahead, in a thread.
        accumulation: the batches in an optimizer step, all of which `num_items` then covers. An epoch's last step may
            have fewer, so `ends_step` marks the last batch of each.
    """

    layout: LayoutName | None
    pad_id: int | None
    fill: bool
    prefetch: int
    accumulation: int


class Loader(Cursor, Generic[ArrayT]):
    """Gives shuffled batches of a store, a view or a list, sharded over ranks and resumable at any world size.

    Each batch is a pure function of the data, the settings and one position in a global order.

    Iterating gives the rest of the current epoch, and iterating again gives the next. Every row comes once an epoch and
    every rank gets the same number of batches: the last step is spread over the ranks, and a rank left with nothing
    gets one filler row. That is padding with no trained token or, where no label is ignored, a copy of a real row.

    Args:
        rows: a store, a view, or a list of dicts as `collate` takes, with one sequence of ids each.
        batch_size: rows for each rank: by default 8, or with `max_tokens` any number.
        rank, world_size: by default torch.distributed's, where it is running; else 0 and 1.
        drop_last: leave out an epoch's last step if it is not full.
        consumed_samples: start as if this many rows had been delivered, over all ranks and epochs.
        return_tensors: `np` for NumPy arrays, the default, or `pt` for torch tensors.
        pin_memory: give tensors, in page-locked memory if there is an accelerator.
        **options: see `LoaderOptions`.

    Attributes:
        losses: what was dropped or cut to make `rows`.
    """

    batch_sampler = None  # Lightning reads this from whatever has a `sampler`.

    @overload
    def __init__(
        self: Loader[Array],
        rows: RowsLike,
        batch_size: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
        drop_last: bool = False,
        consumed_samples: int = 0,
        *,
        return_tensors: Literal["np"] | None = None,
        pin_memory: Literal[False] = False,
        **options: Unpack[LoaderOptions],
    ) -> None: ...

    @overload
    def __init__(
        self: Loader[Tensor],
        rows: RowsLike,
        batch_size: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
        drop_last: bool = False,
        consumed_samples: int = 0,
        *,
        return_tensors: Literal["np", "pt"] | None = None,
        pin_memory: bool = False,
        **options: Unpack[LoaderOptions],
    ) -> None: ...

    def __init__(
        self,
        rows: RowsLike,
        batch_size: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
        drop_last: bool = False,
        consumed_samples: int = 0,
        *,
        return_tensors: Literal["np", "pt"] | None = None,
        pin_memory: bool = False,
        **options: Unpack[LoaderOptions],
    ) -> None:
        check_options(options, [*LoaderOptions.__annotations__, *ORDER_OPTIONS, "return_tensors", "pin_memory"])
        self._fills = bool(options.get("fill"))
        self._prefetch = check_int("prefetch", options.get("prefetch", 0), 0, 1 << 16)
        self._accumulation = check_int("accumulation", options.get("accumulation", 1), 1, 1 << 20)
        self._pins = pin_memory and import_extra("torch", "torch", "pin_memory").accelerator.is_available()
        given, schema = _declared(rows, options)
        shaping = {name: value for name, value in options.items() if name in SETTINGS}
        shaping |= {"seed": seed, "return_tensors": "pt" if pin_memory else return_tensors}
        collator = self._collator = Collator(schema, given.form, shaping)
        max_tokens = collator.limits.budget(given, batch_size, options.get("max_tokens"))
        if self._fills and max_tokens:
            raise DataError("fill needs a fixed batch size", "Leave out fill, or max_tokens and total_length.")
        ordering = cast("OrderOptions", {name: value for name, value in options.items() if name in ORDER_OPTIONS})
        ordering["max_tokens"] = max_tokens
        settings = OrderSettings(
            batch_size=collator.limits.most_rows(given, batch_size) if max_tokens else batch_size,
            shuffle=shuffle,
            seed=seed,
            rank=rank,
            world_size=world_size,
            drop_last=drop_last,
            consumed_samples=consumed_samples,
            **ordering,
        )
        super().__init__(collator.limits.fit(given.regrouped() if settings.block else given, max_tokens), settings)
        self.losses = self.rows.losses

    def _describe(self, view: View | None) -> Rows:
        assert view is not None
        collator, tokens_ahead = self._collator, _REMOTE_TOKENS_AHEAD if is_remote(view) else _TOKENS_AHEAD
        return Rows(
            len(view),
            view.shuffled,
            lengths=lambda indices, epoch: view.sizes(indices, epoch).sum(axis=0),
            costs=lambda indices, epoch: collator.limits.costs(view, indices, epoch),
            is_padded=collator.layout.pads_rows,
            has_filler=True,
            stripe_turns=view.stripe_turns,
            ahead=max(min(_ROWS_AHEAD, tokens_ahead // (view.length or 1)), 1),
        )

    @property
    def rows(self) -> View:
        """The view that is loaded: after the overflow rule, `shuffle_block` and any remix."""
        assert self._view is not None
        return self._view

    @property
    def dataset(self) -> View:
        """The loader's `rows`, under the name that trainers look for."""
        if is_called_from(["accelerate.data_loader"]):  # It is about to build a DataLoader that skips batches.
            raise DataError("a Loader can't be resumed by skipping", "Use tw.TrainerMixin, or its load_state_dict.")
        return self.rows

    def __iter__(self) -> Iterator[Batch[ArrayT]]:
        self._order.check_ranks()
        produce = self._accumulated_batches if self._accumulation > 1 else self._prefetched
        return cast("Iterator[Batch[ArrayT]]", self._deliver(produce))

    def _accumulated_batches(self, epoch: int, position: int) -> _Batches:
        """Made from the start of the optimizer step, since its earlier batches count in `num_items`."""
        start = reached = position - self._accumulated
        with contextlib.closing(self._prefetched(epoch, start)) as batches:
            for end, batch in batches:
                if reached < position < end:
                    cause = "the state was saved within an optimizer step, whose batches had another size"
                    raise DataError(cause, "Resume at the saved sizes, or from a state saved where ends_step is true.")
                reached, start = end, end if batch.ends_step else start
                if end > position:
                    self._accumulated = end - start
                    yield end, batch

    def _prefetched(self, epoch: int, position: int) -> _Batches:
        batches = self._batches(epoch, position)
        return prefetched(batches, self._prefetch) if self._prefetch else batches

    def _batches(self, epoch: int, position: int) -> _Batches:
        collator, view, accumulation = self._collator, self.rows, self._accumulation
        planned = self._order.steps(epoch, position, accumulation)
        locate = functools.partial(self._locate, view, epoch)
        if is_remote(view):
            located: Iterator[_Located] = read_ahead(locate, view, self._order, planned, accumulation)
        else:
            located = map(locate, planned if self._has_delivered else small_at_first(planned, accumulation))
        for ends, items, edges, pieces, rows in located:
            for number, (end, start, stop) in enumerate(zip(ends, edges, edges[1:], strict=False)):
                num_items = items[number // accumulation]
                batch = collator.gather(pieces.between(start, stop), rows[start:stop].copy(), num_items)
                if accumulation > 1:
                    batch.ends_step = (number + 1) % accumulation == 0 or number + 1 == len(ends)
                if self._pins:
                    yield end, batch.pin_memory()
                else:
                    yield end, batch.tensors() if collator.gives_tensors else batch

    def _locate(self, view: View, epoch: int, steps: Steps) -> _Located:
        optimizer_steps = np.append(steps.rows.offsets[: -1 : self._accumulation], steps.rows.offsets[-1])
        items = sum_by(self._collator.count(view, steps.rows.values, epoch), optimizer_steps).tolist()
        own = self._own_rows(steps)
        spares = None if self._collator.can_ignore_row else np.roll(steps.rows[len(steps.ends) - 1], -self.rank)
        pieces, rows = self._collator.locate(view, own.values, epoch, spares)
        fetch(pieces)
        return _Located(steps.ends, items, own.offsets.tolist(), pieces, rows)

    def _own_rows(self, steps: Steps) -> Ragged:
        """This rank's rows in each step, with -1 for filler."""
        own, least = steps.own, self._order.batch_size if self._fills else 1
        missing = np.maximum(least - own.lengths, 0)
        values = np.insert(own.values, np.repeat(own.offsets[1:], missing), -1)
        return Ragged.from_lengths(values, own.lengths + missing)


def _declared(rows: RowsLike, options: BatchOptions) -> tuple[View, Schema]:
    """The rows as a view, and their fields as the batches are to treat them."""
    kind, extras, align = options.get("kind"), extra_names(options.get("extras")), options.get("align")
    if not isinstance(rows, View | MappedRows):
        is_masked = bool(options.get("mlm_probability"))
        view = as_view(rows, kind, extras, align, special_ids=options.get("special_ids"), is_masked=is_masked)
        return view, view.schema
    view = as_view(rows, kind)
    schema = redeclared(view.schema, extras, align)
    for name, field in schema.fields.items():
        if view.form.is_joined and field.align == "target" and view.schema.fields[name].align != "target":
            cause = f"these windows were cut with {name} as an input, so it has no value for the token after each"
            raise DataError(cause, "Give align where the rows are first read: to prepare, or with the list.")
    return view, schema
