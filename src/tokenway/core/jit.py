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


@functools.cache
def _source_digest(package: Path) -> int:
    files = sorted([*package.glob("*.py"), *Path(__file__).parent.glob("*.py")])
    return zlib.crc32(b"".join(file.read_bytes() for file in files))


def kernel(function: Callable[..., Any]) -> Any:
    """Compile a function that Python calls. It runs without the GIL and is cached on disk."""
    # Numba checks only the kernel's own file, so the cache entry is named after all the files that it may call into.
    function.__qualname__ += f"_{_source_digest(Path(function.__code__.co_filename).parent):08x}"
    compiled = numba.njit(function, nogil=True, **_OPTIONS)
    with contextlib.suppress(RuntimeError):  # No folder is writable: compile in each process.
        compiled.enable_caching()
    return compiled


def subroutine(function: Callable[..., Any] | None = None, **options: Any) -> Any:
    """Compile a function that only kernels call."""
    compile_it = numba.njit(no_cpython_wrapper=True, **_OPTIONS, **options)
    return compile_it(function) if function else compile_it


def _define(definition: Callable[..., Any]) -> Any:
    return intrinsic(definition)


@_define
def pointer(_: Any, address: Any, dtype: Any) -> Any:
    """`pointer(address, np.int32)[i]` reads or writes memory that the caller keeps alive and in bounds."""
    result = types.CPointer(dtype.instance_type)

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], context.get_value_type(result))

    return result(types.int64, dtype), generate


for _function in (rng.mix, rng.derive_key, rng.random_bits):
    register_jitable(**_OPTIONS)(_function)
