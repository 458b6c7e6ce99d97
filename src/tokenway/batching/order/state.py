"""A saved state, checked. Every later release must read every earlier version; the tests hold a state of each."""

from __future__ import annotations

import operator
from collections.abc import Mapping
from typing import Annotated

import msgspec

from tokenway.core.errors import DataError, brief
from tokenway.views.plans.course import Progress

_Count = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]


class State(msgspec.Struct):
    """Where a loader is, and all that decides which row lies there."""

    version: int
    epoch: _Count
    position: _Count
    rows: _Count
    order: str
    shuffle: bool
    seed: _Count | None
    group: _Count
    data: str | None
    megatron: dict[str, int] | None
    accumulated: _Count = 0
    sources: str | None = None  # A mix's `Progress`, as JSON: one value, however a checkpoint flattens dicts and lists.


def read_state(state: Mapping[str, object], version: int) -> State:
    if isinstance(state, Mapping) and state.get("version", version) != version:
        cause = f"the state has version {state['version']!r}, and this release reads version {version}"
        raise DataError(cause, "Upgrade Tokenway.")
    try:
        # A checkpoint may have turned the numbers into NumPy's or torch's.
        plain = msgspec.to_builtins(dict(state), enc_hook=operator.index) if isinstance(state, Mapping) else state
        return msgspec.convert(plain, State)
    except (msgspec.ValidationError, TypeError) as error:
        cause = f"{brief(state)} is not a loader's state ({error})"
        raise DataError(cause, "Give what state_dict() returned.") from None


def read_progress(state: State) -> Progress | None:
    try:
        return None if state.sources is None else msgspec.json.decode(state.sources, type=Progress)
    except msgspec.DecodeError as error:
        raise DataError(f"the state's sources can't be read ({error})", "Give what state_dict() returned.") from None
