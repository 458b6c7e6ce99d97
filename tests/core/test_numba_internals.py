"""Each test fails if Numba has moved a name that core/numba_internals.py uses. Mend that module, and no other."""

import ast

import numba
import numpy as np
import pytest
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from tests.conftest import ROOT
from tokenway.core import numba_internals

MOVED = f"Numba {numba.__version__} has moved or changed {{}}: mend core/numba_internals.py"
PUBLIC = {
    "numba": {"njit", "types", "config", "__version__"},
    "numba.extending": {"intrinsic", "lower_builtin", "register_jitable", "type_callable"},
}


def new_array():
    return np.zeros(3)


def one():
    return 1


def test_reference_counting_is_off():
    assert numba.njit(new_array)().shape == (3,)
    with pytest.raises(numba.TypingError):  # Without `_nrt`, nothing can be allocated.
        numba.njit(new_array, **numba_internals.KERNEL_OPTIONS)()


def test_a_subroutine_has_no_wrappers():
    def wrappers(**options):
        compiled = numba.njit("int64()", **options)(one)
        code = compiled.inspect_llvm(())
        return {name for name in ("cpython", "cfunc") if name in code}

    assert wrappers() == {"cpython", "cfunc"}
    assert wrappers(**numba_internals.KERNEL_OPTIONS) == {"cpython"}, MOVED.format("no_cfunc_wrapper")
    assert not wrappers(**numba_internals.SUBROUTINE_OPTIONS), MOVED.format("no_cpython_wrapper")


@pytest.mark.parametrize("name", ["_cache", "_compilation_chain_init_hook"])
def test_what_our_cache_replaces_is_there(name):
    assert hasattr(numba.njit(one), name), MOVED.format(f"a dispatcher's {name}")


def test_types_casts_and_vectors():
    class Pair(types.Type):
        dtype = types.float32

    numba_internals.register_vector(Pair, 2)
    pair, seen = Pair("Pair"), []

    @intrinsic
    def as_type(_, value, dtype):
        result = numba_internals.named_type(dtype)

        def generate(context, builder, _, args):
            seen.append(numba_internals.llvm_type(context, pair))
            return numba_internals.cast(context, builder, args[0], value, result)

        return result(value, dtype), generate

    assert numba.njit(lambda value: as_type(value, np.int32))(2.75) == 2, MOVED.format("instance_type or cast")
    assert seen == [ir.VectorType(ir.FloatType(), 2)], MOVED.format("its data models")


def test_no_other_module_uses_a_private_name():
    private = {"_nrt", "no_cfunc_wrapper", "no_cpython_wrapper", "instance_type", "get_value_type", "enable_caching"}
    found = []
    for path in (ROOT / "src").rglob("*.py"):
        source = path.read_text()
        if path.name == "numba_internals.py" or not ("numba" in source or "core.jit" in source):
            continue
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] == "numba":
                names = {alias.name for alias in node.names} - PUBLIC.get(node.module, set())
            elif isinstance(node, ast.Import):
                names = {alias.name for alias in node.names if alias.name.startswith("numba.")}
            elif isinstance(node, ast.Attribute) and ast.unparse(node.value) == "numba":
                names = {node.attr} - PUBLIC["numba"]
            else:
                names = {getattr(node, "attr", None), getattr(node, "arg", None)} & private
            found += [f"{path.name}: {name}" for name in names]
    assert not found
