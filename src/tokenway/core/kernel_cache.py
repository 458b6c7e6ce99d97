"""Compiled kernels on disk: one file for each kernel, signature and processor.

Numba's own cache serves only the very processor that filled it, is not read in a folder that can't be written, and has
an index in which ranks that compile at once can swap their entries. So it can't be filled when an image is built.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import sys
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path

import numba

from tokenway.core.numba_internals import processor_of, read_compiled, serialized

BESIDE_PACKAGE = Path(__file__).parent.parent / "__pycache__" / "kernels"

# LLVM's names for families of processors, the best first, each with the features that a member has.
_V3 = {"avx", "avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe"}
FAMILIES = {"x86-64-v4": _V3 | {"avx512bw", "avx512cd", "avx512dq", "avx512f", "avx512vl"}, "x86-64-v3": _V3}
ANY_PROCESSOR = "generic"


def folders() -> list[Path]:
    """All are read. A new kernel goes to the first that can be written."""
    users = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))  # noqa: PTH111
    chosen = [Path(numba.config.CACHE_DIR) / "tokenway"] if numba.config.CACHE_DIR else []
    return [*chosen, BESIDE_PACKAGE, users / "tokenway" / "kernels"]


def families_with(features: str) -> list[str]:
    """Those whose code runs on a processor with these features, which are listed as LLVM lists them."""
    present = {feature[1:] for feature in features.split(",") if feature.startswith("+")}
    return [name for name, needed in FAMILIES.items() if needed <= present] or [ANY_PROCESSOR]


class KernelCache:
    """Stands in for a dispatcher's cache. A file's first line names the kernel and its signature."""

    cache_path = None  # For the dispatcher's `stats`.

    def __init__(self, function: Callable[..., object], source_digest: int, context: object) -> None:
        self._context = context
        self._name, self._source_digest = f"{function.__module__}.{function.__name__}", source_digest

    def load_overload(self, signature: tuple[object, ...], context: object) -> object:
        for path in self._candidates(signature):
            with contextlib.suppress(OSError):
                return read_compiled(path.read_bytes().partition(b"\n")[2], context)
        return None

    def save_overload(self, signature: tuple[object, ...], compiled: object) -> None:
        """Where nothing can be written, each process compiles."""
        name = self._file_name(signature, _own_name(*processor_of(self._context)))
        contents = f"{self._title(signature)}\n".encode() + serialized(compiled)
        for folder in folders():
            draft = folder / f".{os.urandom(8).hex()}"
            with contextlib.suppress(OSError):
                folder.mkdir(parents=True, exist_ok=True)
                with draft.open("wb") as file:
                    file.write(contents)
                    file.flush()
                    os.fsync(file.fileno())
                draft.replace(folder / name)
                return

    def _candidates(self, signature: tuple[object, ...]) -> Iterator[Path]:
        name, features = processor_of(self._context)
        for processor in (_own_name(name, features), *(families_with(features) if features else ())):
            yield from (folder / self._file_name(signature, processor) for folder in folders())

    def _title(self, signature: tuple[object, ...]) -> str:
        return f"{self._name} {tuple(signature)!r}"

    def _file_name(self, signature: tuple[object, ...], processor: str) -> str:
        versions = (numba.__version__, sys.implementation.cache_tag, sys.platform, os.uname().machine)
        digest = hashlib.blake2b(f"{self._title(signature)} {versions}".encode(), digest_size=8).hexdigest()
        return f"{self._name.removeprefix('tokenway.')}-{self._source_digest:08x}-{digest}.{processor}"


def _own_name(processor: str, features: str) -> str:
    return f"{processor}-{zlib.crc32(features.encode()):08x}" if features else processor
