"""How every CPU kernel is compiled, and the few machine operations that Numba lacks."""

from __future__ import annotations

import contextlib
import functools
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from numba import types
from numba.extending import intrinsic, register_jitable

from tokenway.core import rng

# Kernels allocate nothing, so reference counting (`_nrt`) is off: its atomics would dominate the short inner calls.
_OPTIONS: dict[str, Any] = {"error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}
_ROOT = Path(__file__).parent.parent


@functools.cache
def _source_digest(package: str) -> int:
    files = sorted([*(_ROOT / package).rglob("*.py"), *(_ROOT / "core").glob("*.py")])
    return zlib.crc32(b"".join(file.read_bytes() for file in files))


def kernel(function: Callable[..., Any]) -> Any:
    """Compile a function that Python calls. It runs without the GIL and is cached on disk."""
    # Numba checks only the kernel's own file, so the cache entry is named after all the files that it may call into.
    function.__qualname__ += f"_{_source_digest(function.__module__.split('.')[1]):08x}"
    compiled = numba.njit(function, nogil=True, **_OPTIONS)
    with contextlib.suppress(RuntimeError):  # No folder is writable: compile in each process.
        compiled.enable_caching()
    # Before loading a cached kernel, Numba imports its plug-ins and all that a compile could need, SciPy included.
    # That takes twice as long as the rest of the start-up, and a compile still imports what it uses.
    with contextlib.suppress(AttributeError):
        compiled._cache.load_overload = compiled._cache._load_overload
        compiled._compilation_chain_init_hook = lambda: None
    return compiled


def subroutine(function: Callable[..., Any] | None = None, **options: Any) -> Any:
    """Compile a function that only kernels call."""
    compile_it = numba.njit(no_cpython_wrapper=True, **_OPTIONS, **options)
    return compile_it(function) if function else compile_it


def machine_operation(definition: Callable[..., Any]) -> Any:
    """Numba's `intrinsic`: `definition` takes the arguments' types, and returns a signature and a code generator."""
    return intrinsic(definition)


@machine_operation
def pointer(_: Any, address: Any, dtype: Any) -> Any:
    """`pointer(address, np.int32)[i]` reads or writes memory that the caller keeps alive and in bounds."""
    result = types.CPointer(dtype.instance_type)

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], context.get_value_type(result))

    return result(types.int64, dtype), generate


@machine_operation
def record_at(_: Any, address: Any, dtype: Any) -> Any:
    """The record of a structured NumPy dtype that lies at `address`."""

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], context.get_value_type(dtype.dtype))

    return dtype.dtype(types.int64, dtype), generate


@machine_operation
def take_ticket(_: Any, counter: Any) -> Any:
    """Atomically add one to the int64 at a pointer, and return what it was."""

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return builder.atomic_rmw("add", args[0], context.get_constant(types.int64, 1), "monotonic")

    return types.int64(counter), generate


for _function in (rng.mix, rng.derive_key, rng.random_bits):
    register_jitable(**_OPTIONS)(_function)
