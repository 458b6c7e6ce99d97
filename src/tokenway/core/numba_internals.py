"""Every use of a name that Numba's manual doesn't promise. Its tests say which one has moved in a new release."""

from __future__ import annotations

import pickle
from typing import Any

from llvmlite import ir
from numba import types
from numba.core.compiler import CompileResult
from numba.core.serialize import dumps
from numba.extending import models, register_model

# Kernels allocate nothing, so reference counting (`_nrt`) is off: its atomics would dominate the short inner calls.
# A wrapper that nobody calls only takes time to compile.
KERNEL_OPTIONS = {"_nrt": False, "no_cfunc_wrapper": True}
SUBROUTINE_OPTIONS = KERNEL_OPTIONS | {"no_cpython_wrapper": True}


def use_cache(dispatcher: Any, cache: object) -> None:
    dispatcher._cache = cache
    # Before it looks in its cache, Numba imports its plug-ins. That and SciPy would triple the start-up, and a compile
    # still imports what it uses.
    dispatcher._compilation_chain_init_hook = lambda: None


def processor_of(context: Any) -> tuple[str, str]:
    """The name and the features of the processor that code is made for."""
    _, name, features = context.codegen().magic_tuple()
    return name, features


def serialized(compiled: Any) -> bytes:
    return dumps(compiled._reduce())


def read_compiled(contents: bytes, context: Any) -> Any:
    return CompileResult._rebuild(context, *pickle.loads(contents))


def parse_signature(text: str) -> tuple[types.Type, ...]:
    """From the `repr` of one of our own."""
    names = vars(types) | {"bool": types.boolean, "__builtins__": {}}
    return eval(text.replace("class(", "NumberClass("), names)


def compile_for(dispatcher: Any, signature: str) -> None:
    dispatcher.compile(parse_signature(signature))


def named_type(argument: types.Type) -> types.Type:
    """The type that an argument such as `np.int32` names."""
    return argument.instance_type


def llvm_type(context: Any, numba_type: types.Type) -> ir.Type:
    return context.get_value_type(numba_type)


def cast(context: Any, builder: ir.IRBuilder, value: ir.Value, given: types.Type, wanted: types.Type) -> ir.Value:
    return context.cast(builder, value, given, wanted)


def register_vector(vector_class: type[types.Type], width: int) -> None:
    """Make each type of this class an LLVM vector of its `dtype`."""

    @register_model(vector_class)
    class VectorModel(models.PrimitiveModel):  # type: ignore[misc]
        def __init__(self, manager: Any, vector: types.Type) -> None:
            super().__init__(manager, vector, ir.VectorType(manager.lookup(vector.dtype).get_value_type(), width))
