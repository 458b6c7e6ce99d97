"""Where each source of a run has got to, and how another mix takes over from there."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import NamedTuple

from tokenway.batching.order.order import Order
from tokenway.views.mix import Mix
from tokenway.views.plans.course import Course, Remix, SourceState
from tokenway.views.view import View


class Progress(NamedTuple):
    """What the state of a mix holds as `sources`: each as it is now, and the last remix, if there was one."""

    sources: tuple[SourceState, ...]
    remix: Remix | None = None


def progress_of_mix(given: Mix, arranged: Mix, order: Order, epoch: int, position: int) -> tuple[SourceState, ...]:
    courses = arranged.courses_at(epoch, *order.reached(epoch, position), order.shuffle_seed)
    return tuple(map(_state_of, given.sources, courses))


def progress_alone(source: View, order: Order, epoch: int, position: int) -> SourceState:
    """Of rows that were loaded by themselves: each of their epochs is a pass."""
    reached, put_off = order.reached(epoch, position)
    first = epoch * len(source)
    return _state_of(source, Course(order.shuffle_seed, order.block).after(first + reached, first + put_off))


def take_over(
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
                f"source {number} is another view of a store that this run has read from. It starts from its "
                "beginning, so it may repeat what was trained on.",
                stacklevel=1,
            )
    return tuple(courses), tuple(left)


def _state_of(source: View, course: Course) -> SourceState:
    return SourceState(source.fingerprint, tuple(store.fingerprint for store in source.stores or ()), course)
