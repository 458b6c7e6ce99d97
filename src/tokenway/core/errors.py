"""The error that a user's mistake raises, and the checks that several packages make."""

from __future__ import annotations

import difflib
import functools
import importlib
import inspect
import operator
import os
import re
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from types import ModuleType
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+:/")  # A `Path` keeps only one of the two slashes.


class DataError(ValueError):
    """Bad input or a bad option. The message names the place, the cause and the remedy."""

    def __init__(self, cause: str, remedy: str = "", place: str = "") -> None:
        super().__init__(cause, remedy, place)
        self.cause, self.remedy, self.place = cause, remedy, place

    def __str__(self) -> str:
        place = f"{self.place}: " if self.place else ""
        return f"{place}{self.cause.rstrip('.')}. {self.remedy}".rstrip()

    def at(self, place: object) -> DataError:
        """The same error, placed inside `place`."""
        return DataError(self.cause, self.remedy, f"{place}, {self.place}" if self.place else str(place))


class RowError(DataError):
    """A `DataError` in item `index` of a batch, for the caller that knows where that item came from."""

    def __init__(self, index: int, error: DataError) -> None:
        super().__init__(error.cause, error.remedy, error.place)
        self.args = (index, error)
        self.index, self.error = index, error

    def __str__(self) -> str:
        return str(self.error.at(f"item {self.index}"))


def brief(value: object, width: int = 60) -> str:
    """A value as it is quoted in a message: escaped and short."""
    text = repr(value)
    return text if len(text) <= width else text[: width - 3] + "..."


def suggest(name: object, known: Collection[str]) -> str:
    """The remedy for a name that is not one of `known`."""
    close = difflib.get_close_matches(str(name), known, n=1, cutoff=0.75)
    return f"Did you mean {close[0]!r}?" if close else f"Use one of: {', '.join(known)}."


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise DataError(f"{name} can't be {brief(value)}", suggest(value, choices))


def check_int(name: str, value: object, low: int = 0, high: int = 2**63 - 1) -> int:
    try:
        number = operator.index(value)  # type: ignore[arg-type]
    except TypeError:
        number = None
    if number is not None and low <= number <= high:
        return number
    # A limit that only an integer type sets is noise, unless it was passed.
    names_high = high < 2**31 - 1 or (number is not None and number > high)
    span = f"from {low} to {high}" if names_high else f"of at least {low}"
    raise DataError(f"{name} is {brief(value)}", f"Give a whole number {span}.")


def check_path(name: str, value: object, remedy: str = "Give a path.") -> Path:
    """For what must be on this machine. `files.locations.locate` also takes a URL."""
    if not isinstance(value, str | os.PathLike):
        raise DataError(f"{name} is {brief(value)}", remedy)
    if _URL.match(os.fspath(value)):  # It is not shown, since it may hold a credential.
        raise DataError(f"{name} is a URL", "Give a local path.")
    return Path(os.path.expanduser(value))  # noqa: PTH111  Path's own raises on an unknown user.


def check_mapping(name: str, value: Mapping[str, T] | None) -> dict[str, T]:
    if not isinstance(value, Mapping | None):
        raise DataError(f"{name} is {brief(value)}", "Give a dict.")
    return dict(value or {})


def check_options(given: Collection[str], known: Collection[str]) -> None:
    for name in given:
        if name not in known:
            remedy = suggest(name, known)
            if name in ("temperature", "top_k", "top_p") and "params" in known:
                remedy = f"Give params=SamplingParams({name}=...)."
            elif name in ("stop", "seed", "max_tokens", "max_new_tokens") and "top_k" in known:
                remedy = "stop, seed and max_new_tokens are arguments of generate."
            raise DataError(f"there is no option {name!r}", remedy) from None


def strict_options(function: Callable[P, T]) -> Callable[P, T]:
    """Make a misspelt keyword a `DataError` that suggests the right one."""
    known = dict.fromkeys(name for name in inspect.signature(function).parameters if name not in ("self", "cls"))

    @functools.wraps(function)
    def checked(*args: P.args, **options: P.kwargs) -> T:
        try:
            return function(*args, **options)
        except TypeError:
            check_options(options, known)
            raise

    return checked


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """Import a module that only an extra installs."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        if error.name != module:
            raise
        raise DataError(f"{purpose} needs {module}", f'Run: pip install "tokenway[{extra}]"') from None
