"""How every CPU kernel is compiled, and the few machine operations that Numba lacks."""

from __future__ import annotations

import functools
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, ParamSpec, TypeVar, overload

import numba
from llvmlite import ir
from numba import types
from numba.extending import intrinsic, register_jitable

from tokenway.core import rng
from tokenway.core.kernel_cache import KernelCache
from tokenway.core.numba_internals import KERNEL_OPTIONS, SUBROUTINE_OPTIONS, llvm_type, named_type, use_cache

P = ParamSpec("P")
T = TypeVar("T")

_ROOT = Path(__file__).parent.parent


@functools.cache
def source_digest(package: str) -> int:
    """Of all the files that a kernel of this package may call into."""
    files = sorted([*(_ROOT / package).rglob("*.py"), *(_ROOT / "core").glob("*.py")])
    return zlib.crc32(b"".join(file.read_bytes() for file in files))


def kernel(function: Callable[P, T]) -> Callable[P, T]:
    """Compile a function that Python calls. It runs without the GIL and is cached on disk."""
    compiled = numba.njit(function, nogil=True, error_model="numpy", **KERNEL_OPTIONS)
    use_cache(compiled, KernelCache(function, source_digest(function.__module__.split(".")[1]), compiled.targetctx))
    return compiled


@overload
def subroutine(function: Callable[..., T], /) -> Callable[..., T]: ...
@overload
def subroutine(
    *, forceinline: bool = ..., inline: Literal["always", "never"] = ...
) -> Callable[[Callable[..., T]], Callable[..., T]]: ...
def subroutine(function: object = None, /, **inlining: object) -> object:
    """Compile a function that only kernels call. Numba checks its arguments, whose types are not Python's.

    LLVM does `forceinline`. Numba itself does `inline`, before it finds the types.
    """
    compile_it = numba.njit(error_model="numpy", **SUBROUTINE_OPTIONS, **inlining)
    return compile_it(function) if function else compile_it


def machine_operation(definition: Callable[..., object]) -> Callable[..., Any]:
    """Numba's `intrinsic`: `definition` takes the arguments' types, and returns a signature and a code generator."""
    return intrinsic(definition)


def _address_as(result: types.Type) -> Callable[..., ir.Value]:
    return lambda context, builder, _, args: builder.inttoptr(args[0], llvm_type(context, result))


@machine_operation
def pointer(_: object, address: types.Type, dtype: types.Type) -> object:
    """`pointer(address, np.int32)[i]` reads or writes memory that the caller keeps alive and in bounds."""
    result = types.CPointer(named_type(dtype))
    return result(types.int64, dtype), _address_as(result)


@machine_operation
def record_at(_: object, address: types.Type, dtype: types.Type) -> object:
    """The record of a structured NumPy dtype that lies at `address`."""
    return dtype.dtype(types.int64, dtype), _address_as(dtype.dtype)


@machine_operation
def take_ticket(_: object, counter: types.Type) -> object:
    """Atomically add one to the int64 at a pointer, and return what it was."""

    def generate(context: object, builder: ir.IRBuilder, _: object, args: list[ir.Value]) -> ir.Value:
        return builder.atomic_rmw("add", args[0], ir.IntType(64)(1), "monotonic")

    return types.int64(counter), generate


for _function in (rng.mix, rng.derive_key, rng.random_bits):
    register_jitable(error_model="numpy", **KERNEL_OPTIONS)(_function)
