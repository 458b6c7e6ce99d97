"""A digest of what a function does, which is the same in every process.

It covers the function's instructions and all that they reach: constants, defaults, closed-over and global values, and
the caller's other functions, classes and modules. Comments, line numbers and where the file lies are left out. What
comes from an installed library counts by its name.
"""

from __future__ import annotations

import contextlib
import copyreg
import dis
import functools
import importlib
import inspect
import sys
import sysconfig
from collections.abc import Collection, Iterator
from pathlib import Path
from types import CodeType, FunctionType, MappingProxyType, MethodType, ModuleType

import xxhash

from tokenway.core.ragged import on_host

_PLAIN = (type(None), bool, int, float, complex, str)
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")


class Fingerprint:
    """Walks through all that `function` reaches.

    Attributes:
        modules: the caller's own that were met, which another machine may lack.
    """

    def __init__(self, function: object) -> None:
        self.modules: set[ModuleType] = set()
        inner = function.func if isinstance(function, functools.partial) else function
        self._package = str(getattr(inner, "__module__", "")).partition(".")[0]
        self._known: dict[int, tuple[object, bytes]] = {}  # It holds each value, so that no id is used again.
        self.digest = xxhash.xxh3_128_hexdigest(self._of(function))

    def _of(self, value: object) -> bytes:
        if type(value) in _PLAIN:
            return ascii(value).encode()
        if id(value) not in self._known:
            self._known[id(value)] = value, b"itself"  # For a function that calls itself.
            checksum = xxhash.xxh3_128(type(value).__name__.encode())
            for part in self._parts(value):
                checksum.update(b"%d:%b" % (len(part), part))
            self._known[id(value)] = value, checksum.digest()
        return self._known[id(value)][1]

    def _parts(self, value: object) -> Iterator[bytes]:
        if type(value) is bytes:
            return iter([value])
        if isinstance(value, set | frozenset):  # Their order differs from process to process.
            return iter(sorted(map(self._of, value)))
        return map(self._of, self._contents(value))

    def _contents(self, value: object) -> Collection[object]:
        match value:
            case list() | tuple() if type(value) in (list, tuple):
                return value
            case dict() | MappingProxyType() if type(value) in (dict, MappingProxyType):
                return [*value, *value.values()]
            case CodeType():
                return _instructions(value)
            case FunctionType():
                return self._function(value)
            case MethodType():
                return [value.__func__, value.__self__]
            case staticmethod() | classmethod():
                return [value.__func__]
            case property():
                return [value.fget]
            case type() if self._is_own(value.__module__):
                return [value.__bases__, _members(value)]
            case type():
                return [value.__module__.partition(".")[0], value.__qualname__]
            case ModuleType():
                return [_members(value) if self._is_own(value.__name__) else value.__name__]
        if isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ())):  # Its pickle holds an address.
            return [on_host(value)]
        return _state(value)

    def _function(self, function: FunctionType) -> list[object]:
        code, closed = function.__code__, []
        for cell in function.__closure__ or ():
            with contextlib.suppress(ValueError):  # The variable has no value yet.
                closed.append(cell.cell_contents)
        if not self._is_own(function.__globals__.get("__name__", "")):
            return [function.__module__, function.__qualname__, getattr(function, "__wrapped__", closed)]
        steps = list(_all_steps(code))
        used = dict.fromkeys(step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"))
        values = [*closed, *(function.__globals__[name] for name in used if name in function.__globals__)]
        values += _imported(steps, function.__globals__.get("__package__"))
        names = dict.fromkeys(step.argval for step in steps if step.opcode in dis.hasname)
        reached = [self._used_part(value, names) for value in values]
        return [code, function.__defaults__, function.__kwdefaults__, vars(function), reached]

    def _used_part(self, value: object, names: Collection[str]) -> object:
        """Of a module of the caller's, only what the function names, so that the rest may change."""
        if not isinstance(value, ModuleType) or not self._is_own(value.__name__):
            return value
        used = [name for name in names if name in vars(value)]
        return [self._used_part(vars(value)[name], [other for other in names if other != name]) for name in used]

    def _is_own(self, name: str) -> bool:
        """Whether a module is the caller's: one that is not installed, or is of the given function's package."""
        module, package = sys.modules.get(name), name.partition(".")[0]
        file = getattr(module, "__file__", None) or getattr(sys.modules.get(package), "__file__", None) or ""
        if {"site-packages", "dist-packages"} & {*Path(file).parts}:
            return package == self._package != "tokenway"
        if (
            package == "tokenway"
            or file.startswith(_STANDARD_LIBRARY)
            or (not file and package in sys.stdlib_module_names)
        ):
            return False
        if module and name != "__main__":
            self.modules.add(module)
        return True


def _instructions(code: CodeType) -> list[object]:
    """Constants stand in place of their numbers, which a docstring would shift."""
    steps = [
        (step.opname, code.co_consts[step.arg or 0] if step.opcode in dis.hasconst else step.arg)
        for step in dis.get_instructions(code)
    ]
    arguments = inspect.getargs(code)
    keywords = arguments.args if len(arguments.args) > 1 else len(arguments.args)  # One may have any name.
    return [steps, code.co_names, code.co_exceptiontable, keywords]


def _all_steps(code: CodeType) -> Iterator[dis.Instruction]:
    """With those of the lambdas, comprehensions and functions inside it."""
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _all_steps(constant)


def _imported(steps: list[dis.Instruction], package: str | None) -> Iterator[ModuleType]:
    """What a function imports as it runs. Python loads each import's level two steps before its name."""
    steps = [step for step in steps if step.opname != "EXTENDED_ARG"]
    for level, step in zip(steps, steps[2:], strict=False):
        if step.opname == "IMPORT_NAME":
            with contextlib.suppress(ImportError):  # The function will meet that itself, if it gets there.
                yield importlib.import_module("." * level.argval + step.argval, package)


def _members(owner: type | ModuleType) -> dict[str, object]:
    """Without Python's own records of its name, file and docstring."""
    members = vars(owner).items()
    return {name: value for name, value in members if not name.startswith("__") or isinstance(value, FunctionType)}


def _state(value: object) -> list[object]:
    """What pickling would save. A lock or an open file counts by its type alone."""
    try:
        reduce = copyreg.dispatch_table.get(type(value))
        reduced = reduce(value) if reduce else value.__reduce_ex__(4)
    except Exception:
        return [type(value)]
    if isinstance(reduced, str):  # A name, as of a built-in function or one under `functools.cache`.
        return [getattr(value, "__wrapped__", reduced)]
    return [type(value), *(list(part) if isinstance(part, Iterator) else part for part in reduced)]
