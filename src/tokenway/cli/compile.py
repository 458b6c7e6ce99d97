"""tokenway compile"""

from __future__ import annotations

import sys


def compile() -> None:
    """Compile every CPU kernel now, as when building an image, so that no first call waits for it."""
    from tokenway.jobs.compile.compile import compile_kernels

    print("Compiling. This takes a few minutes.", file=sys.stderr)
    print(f"The kernels are compiled for {' and '.join(compile_kernels())} processors.")
