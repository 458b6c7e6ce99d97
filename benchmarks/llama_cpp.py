"""llama.cpp's samplers through ctypes. Set LIBLLAMA to its library if the loader can't find it."""

import ctypes
import ctypes.util
import functools
import os
from ctypes import c_bool, c_float, c_int32, c_int64, c_size_t, c_uint32, c_void_p

import numba
import numpy as np

_CANDIDATE = np.dtype([("id", np.int32), ("logit", np.float32), ("p", np.float32)])


class _Candidates(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("size", c_size_t), ("selected", c_int64), ("sorted", c_bool))


@functools.cache
def library():
    name = os.environ.get("LIBLLAMA") or ctypes.util.find_library("llama")
    return ctypes.CDLL(name) if name else None


def _call(name, *arguments):
    function = getattr(library(), f"llama_sampler_{name}")
    function.restype = c_void_p
    return c_void_p(function(*arguments))


@numba.njit
def _fill(candidates, row):
    """What llama_sampler_sample does before it applies the chain."""
    for token in range(len(row)):
        candidates[token].id, candidates[token].logit, candidates[token].p = token, row[token], 0


def sampler(params, size):
    """A function from float32 `[B, V]` to tokens, with the cuts in llama.cpp's own order."""
    stages = [_call("init_top_k", c_int32(params.top_k))] if params.top_k else []
    stages += [_call("init_top_p", c_float(params.top_p), c_size_t(1))] if params.top_p < 1 else []
    chain = _call("chain_init", c_bool(True))
    for stage in (*stages, _call("init_temp", c_float(params.temperature)), _call("init_dist", c_uint32(0))):
        _call("chain_add", chain, stage)
    candidates, apply = np.empty(size, _CANDIDATE), library().llama_sampler_apply
    address = candidates.ctypes.data
    _fill(candidates, np.zeros(size, np.float32))  # Compiles it, outside the timing.

    def sample(logits):
        tokens = []
        for row in logits:
            _fill(candidates, row)
            array = _Candidates(address, size, -1, False)
            apply(chain, ctypes.byref(array))
            tokens.append(candidates[array.selected]["id"])
        return tokens

    return sample
