"""A function of the caller's, ready to run in any process."""

from __future__ import annotations

import copy
import functools
import io
import pickle
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle

from tokenway.core.errors import DataError, brief, check_path, suggest
from tokenway.jobs.prepare.functions.fingerprint import Fingerprint
from tokenway.sources.options import RecordFunction
from tokenway.sources.readers.rewriting import UnsteadyError

_CHECKED_CALLS = 32
_MAKE_IN_HELPER = "Make that object inside a helper with functools.cache, so that each worker makes its own."
_CACHED = type(functools.cache(len))


class GivenFunction:
    """Calls `where` or `map`. It pickles with its code, so lambdas, closures and local modules reach other machines.

    Attributes:
        fingerprint: of the function as it was given, before any call could fill a cache of its own.
    """

    def __init__(self, option: str, function: RecordFunction | str) -> None:
        if isinstance(function, str):
            function = _load(option, function)
        if not callable(function):
            raise DataError(f"{option} is {brief(function)}", "Give a function of one record, or FILE.py:NAME.")
        try:
            found = Fingerprint(function)
        except RecursionError:
            raise DataError(f"{option} uses an object that is nested too deeply to compare", _MAKE_IN_HELPER) from None
        self.fingerprint, self._modules = found.digest, found.modules
        self._option, self._function, self._calls_to_check = option, function, _CHECKED_CALLS

    def __call__(self, record: object) -> object:
        if not self._calls_to_check:
            return self._function(record)
        # A record may be read more than once. A filter that remembers what it has seen would then lose it.
        self._calls_to_check -= 1
        trial, result = repr(self._meaning(self._function(copy.deepcopy(record)))), self._function(record)
        if trial != repr(self._meaning(result)):
            remedy = "Let it depend on the record alone. To sample, compare a hash of a field; for repeats, use dedup."
            raise UnsteadyError(f"{self._option} gives different results for the same record", remedy)
        return result

    def _meaning(self, result: object) -> object:
        if self._option == "where":
            return bool(result)
        return result if isinstance(result, dict) else None  # Others may show their address.

    def __reduce__(self) -> tuple[Callable[[bytes], object], tuple[bytes]]:
        added = [one for one in self._modules if one.__name__ not in cloudpickle.list_registry_pickle_by_value()]
        for module in added:
            cloudpickle.register_pickle_by_value(module)
        try:
            _Pickler(contents := io.BytesIO()).dump(self._function)
        except (pickle.PicklingError, TypeError) as error:
            raise DataError(f"{self._option} can't be sent to the workers: {error}", _MAKE_IN_HELPER) from None
        finally:
            for module in added:
                cloudpickle.unregister_pickle_by_value(module)
        return pickle.loads, (contents.getvalue(),)


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, value: Any) -> object:
        """A function under `functools.cache` pickles as its name, which a worker knows only if it is a library's."""
        by_value = {"__main__", *cloudpickle.list_registry_pickle_by_value()}
        if type(value) is _CACHED and value.__module__ in by_value:
            return _cached, (value.__wrapped__, value.cache_parameters())
        if type(value) is functools.cached_property:  # In Python 3.11 it holds a lock.
            return functools.cached_property, (value.func,), {"attrname": value.attrname}
        return super().reducer_override(value)


def _cached(function: Callable[..., object], parameters: dict[str, Any]) -> Callable[..., object]:
    return functools.lru_cache(**parameters)(function)


def _load(option: str, reference: str) -> RecordFunction:
    """Runs the file as Python runs a script: from its source, and with its folder's modules in reach."""
    file, _, name = reference.rpartition(":")
    if not file.endswith(".py") or not name.isidentifier():
        raise DataError(f"{option} is {brief(reference)}", "Name a function in a file, as in filters.py:is_long.")
    path = check_path(option, file).absolute()
    if not path.is_file():
        raise DataError(f"{option} names a file that is not there", "Correct the path.", file)
    module = ModuleType(f"tokenway_function_{Path(file).stem}")
    module.__file__, sys.modules[module.__name__] = str(path), module
    if str(path.parent) not in sys.path:  # It stays, for imports inside the function. Last, so that it hides nothing.
        sys.path.append(str(path.parent))
    try:
        exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
    except Exception as error:
        raise DataError(f"running it raised {type(error).__name__}: {error}", "Correct it.", file) from error
    if name not in vars(module):
        functions = [known for known, value in vars(module).items() if callable(value)]
        raise DataError(f"it has no function {name!r}", suggest(name, functions) if functions else "Add it.", file)
    return vars(module)[name]
