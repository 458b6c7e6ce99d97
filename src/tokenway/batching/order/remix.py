"""Where each source of a run has got to, and how another mix takes over from there."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from tokenway.batching.order.order import Order, OrderSettings, Rows
from tokenway.core.errors import DataError
from tokenway.views.mix import Mix
from tokenway.views.plans.course import Course, Progress, Remix, SourceState, rows_consumed
from tokenway.views.view import View

if TYPE_CHECKING:
    from tokenway.batching.order.state import State

_AS_ONE_SOURCE = (
    "If the run was on packs, windows or a slice of a mix, keep those rows unchanged as one source, "
    "and add others beside them: mix([pack(old_mix), pack(new)])."
)


def sources_now(given: Mix, arranged: Mix, order: Order, epoch: int, position: int) -> tuple[SourceState, ...]:
    """Each source of a mix, at a position of the order that loads it as `arranged`."""
    courses = arranged.courses_at(epoch, *order.reached(epoch, position), order.shuffle_seed)
    return tuple(map(_state_of, given.sources, courses))


def remix_from(
    saved: State, progress: Progress | None, mix: View | None, settings: OrderSettings, describe: Callable[[View], Rows]
) -> Remix:
    """How `mix` goes on from a state that was saved with other rows."""
    if not isinstance(mix, Mix):
        remedy = f"Give a mix, even of one source, and pack inside it: mix([pack(a), pack(b)]). {_AS_ONE_SOURCE}"
        raise DataError("remix=True needs rows that come straight from mix", remedy)
    if saved.megatron:
        raise DataError("megatron-cyclic leaves no place in each source to go on from", "Start afresh.")
    if saved.accumulated:
        cause = "the state was saved within an optimizer step, so the mix can't change there"
        raise DataError(cause, "Use a state saved where ends_step is true.")
    sources, last_remix = progress or Progress((_source_alone(saved, mix, settings, describe),))
    order = Order(describe(mix), settings)
    # The saved epochs' length is known only as far as this loader drops the same rows.
    epoch_rows = saved.rows - (saved.rows % order.step_size if settings.drop_last else 0)
    consumed = rows_consumed(last_remix, saved.epoch, saved.position, epoch_rows)
    epoch, position = saved.epoch, order.group_start(saved.position)
    if saved.position >= order.size or position >= order.end(position):
        epoch, position = epoch + 1, 0
    return Remix(epoch, position, consumed, *_take_over(mix, sources, order))


def _source_alone(saved: State, mix: Mix, settings: OrderSettings, describe: Callable[[View], Rows]) -> SourceState:
    """The source of `mix` that was loaded by itself when the state was saved. Each of those epochs was a pass."""
    source = next((one for one in mix.sources if one.fingerprint == saved.data and not isinstance(one, Mix)), None)
    if source is None:
        remedy = (
            f"{_AS_ONE_SOURCE} If release 0.1.0 saved the state from a mix, load it with that mix and save it again."
        )
        raise DataError("the state lists no sources, and its rows are not a source of this mix", remedy)
    order = Order(describe(source), dataclasses.replace(settings, group_by_length=saved.group, drop_last=False))
    reached, put_off = order.reached(saved.epoch, saved.position)
    first = saved.epoch * len(source)
    return _state_of(source, Course(order.shuffle_seed, order.block).after(first + reached, first + put_off))


def _take_over(
    mix: Mix, saved: Sequence[SourceState], order: Order
) -> tuple[tuple[Course, ...], tuple[SourceState, ...]]:
    """The courses of this mix's sources, and the saved sources that it lacks. Equal sources are paired in order."""
    left, courses, new = list(saved), [], []
    for number, source in enumerate(mix.sources):
        if known := next((one for one in left if one.fingerprint == source.fingerprint), None):
            left.remove(known)
            courses.append(known.course)
        else:
            courses.append(mix.new_course(number, order.block, order.shuffle_seed))
            new.append(number)
    used = {store for one in left if one.course.delivered for store in one.stores}
    for number in new:
        if used.intersection(_state_of(mix.sources[number], courses[number]).stores):
            warnings.warn(
                f"source {number} is another view of a store that this run has read from, or that store has grown. "
                "It starts from its beginning, so it may repeat what was trained on.",
                stacklevel=1,
            )
    return tuple(courses), tuple(left)


def _state_of(source: View, course: Course) -> SourceState:
    stores = (getattr(store, "start_fingerprint", None) or store.fingerprint for store in source.stores or ())
    return SourceState(source.fingerprint, tuple(stores), course)
