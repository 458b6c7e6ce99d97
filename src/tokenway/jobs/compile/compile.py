"""Compiling every kernel into the package's own folder, for an image that runs on other machines too."""

from __future__ import annotations

import compileall
import importlib
import os
import platform
import subprocess
import sys
import tempfile
from pathlib import Path

from tokenway.core.errors import DataError
from tokenway.core.kernel_cache import ANY_PROCESSOR, BESIDE_PACKAGE, FAMILIES
from tokenway.core.numba_internals import compile_for

SIGNATURES = Path(__file__).with_name("signatures.txt")  # scripts/kernel_signatures.py writes it.


def compile_kernels() -> list[str]:
    """Returns the families of processors that it compiled for. What is there already is not compiled again."""
    try:
        BESIDE_PACKAGE.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=BESIDE_PACKAGE).close()
    except OSError as error:
        remedy = "Run this as the user who installed the package."
        raise DataError(f"it can't be written ({error.strerror})", remedy, str(BESIDE_PACKAGE)) from None
    compileall.compile_dir(BESIDE_PACKAGE.parent.parent, quiet=2)

    # Numba compiles for one processor in a process.
    families = list(FAMILIES) if platform.machine() == "x86_64" else [ANY_PROCESSOR]
    command, settings = [sys.executable, "-m", __name__], {"NUMBA_CPU_FEATURES": "", "NUMBA_CACHE_DIR": ""}
    workers = [subprocess.Popen(command, env=os.environ | settings | {"NUMBA_CPU_NAME": name}) for name in families]
    codes = [worker.wait() for worker in workers]
    if any(codes):
        raise DataError("a kernel could not be compiled", "See the error above.")
    return families


def _compile_all() -> None:
    for line in SIGNATURES.read_text().splitlines():
        name, _, signature = line.partition(" ")
        module, _, function = name.rpartition(".")
        compile_for(getattr(importlib.import_module(module), function), signature)


if __name__ == "__main__":
    _compile_all()
