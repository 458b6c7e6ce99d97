"""Compiles what real calls launch, with no GPU, and prints JSON. Run it as a module, with a capability such as 90.

Only Triton's driver is replaced, so arguments are specialised just as they are in a launch.
"""

import json
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

import tokenway as tw
from tokenway.sampling.backends.triton import backend
from tokenway.sampling.token_logprobs import gpu


def make_calls():
    every_edit = tw.SamplingParams(
        top_p=0.9, logit_bias={0: 1}, presence_penalty=1, no_repeat_ngram_size=2, min_length=9, stop_token_ids=[0]
    )
    usual, plain = torch.zeros(2, 131_072), tw.SamplingParams(top_k=50, top_p=0.9)
    tw.Sampler(plain, [[0], [0]], backend="triton").step(usual, logprobs=2)
    tw.process_logits(usual, plain, backend="triton")
    many = tw.SamplingParams(top_k=5000, top_p=0.9, min_tokens_to_keep=500)
    tw.sample(usual, many, backend="triton", logprobs=500, logprobs_mode="processed")
    bitmask = np.ones((2, 4096), np.int32)
    tw.Sampler(every_edit, [[0], [0]], backend="triton").step(usual, bitmask=bitmask)
    tw.sample(torch.zeros(2, 50_257, dtype=torch.bfloat16), plain, backend="triton")
    logits, ids, summary = usual.bfloat16(), torch.zeros(2, dtype=torch.long), torch.zeros(2, 4)
    gpu.summarize(logits, ids, 1.0, summary)
    gpu.differentiate(logits, ids, 1.0, summary, torch.zeros(2, 2), logits)


def make_calls_on_one_token():
    """Triton turns an argument of 1 into a constant. These need only compile."""
    tw.sample(torch.zeros(1, 1, dtype=torch.float16), tw.SamplingParams(top_k=50, top_p=0.9), backend="triton")
    tw.process_logits(torch.zeros(1, 1, dtype=torch.float16), tw.SamplingParams(top_p=0.9), backend="triton")


def describe(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    registers, stack = (int(re.search(rf"{name}:(\d+)", usage)[1]) for name in ("REG", "STACK"))
    return {
        "name": kernel.name,
        "target": re.search(r"\.target (sm_\d+)", kernel.asm["ptx"])[1],
        "registers": registers,
        "spilled_bytes": stack,
        "shared_bytes": kernel.metadata.shared,
        "has_float64": ".f64" in kernel.asm["ptx"],
        "has_wide_loads": bool(re.search(r"ld\.global\.v4", kernel.asm["ptx"])),
    }


def main(capability):
    target, compiled, run = GPUTarget("cuda", capability, 32), {}, triton.JITFunction.run

    def compile_only(self, *arguments, **options):
        kernel = run(self, *arguments, **options | {"warmup": True})
        compiled[kernel.hash] = kernel

    triton.runtime.driver.set_active(
        SimpleNamespace(get_current_device=lambda: 0, get_current_stream=lambda _: 0, get_current_target=lambda: target)
    )
    triton.JITFunction.run = compile_only
    backend._can_run_on = lambda logits: True
    make_calls()
    print(json.dumps([describe(kernel) for kernel in compiled.values()]))
    make_calls_on_one_token()


if __name__ == "__main__":
    main(int(sys.argv[1]))
