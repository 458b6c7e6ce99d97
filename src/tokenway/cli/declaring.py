"""A function's annotated parameters as those of a click command.

Typer does the same, but loads pydantic for it, which adds a tenth of a second to every start.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from types import NoneType, UnionType
from typing import Annotated, NamedTuple, get_args, get_origin

import click


class Argument(NamedTuple):
    metavar: str
    help: str


class Option:
    """Without `flags` it is named after its parameter, and a switch gets a `--no-` form too."""

    def __init__(self, *flags: str, help: str = "", metavar: str | None = None, min: int | None = None) -> None:
        self.flags, self.help, self.metavar, self.min = flags, help, metavar, min


def command_of(function: Callable[..., None]) -> click.Command:
    parameters = inspect.signature(function, eval_str=True).parameters.values()
    declared = list(map(_declared, parameters))
    return click.Command(function.__name__, callback=function, params=declared, help=function.__doc__)


def _declared(parameter: inspect.Parameter) -> click.Parameter:
    hint, name = parameter.annotation, parameter.name
    hint, declaration = get_args(hint) if get_origin(hint) is Annotated else (hint, Option())
    if isinstance(hint, UnionType):
        (hint,) = set(get_args(hint)) - {NoneType}
    is_list = get_origin(hint) is list
    kind, callback = (get_args(hint)[0], _as_list) if is_list else (hint, None)
    is_required = parameter.default is parameter.empty

    if isinstance(declaration, Argument):
        count = -1 if is_list else 1
        return click.Argument([name], is_required, type=kind, nargs=count, callback=callback, **declaration._asdict())
    flag = name.replace("_", "-")
    flags = declaration.flags or [f"--{flag}/--no-{flag}" if kind is bool else f"--{flag}"]
    default = {} if is_required else {"default": parameter.default}
    return click.Option(
        [*flags, name],
        type=kind if declaration.min is None else click.IntRange(declaration.min),
        is_flag=kind is bool,
        multiple=is_list,
        callback=callback,
        required=is_required,
        show_default=True,
        metavar=declaration.metavar,
        help=declaration.help,
        **default,
    )


def _as_list(_: click.Context, __: click.Parameter, values: tuple[object, ...] | None) -> list[object] | None:
    return list(values) if values else None
