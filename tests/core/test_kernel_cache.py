import os
import re
import subprocess
import sys

import numba
import numpy as np
import pytest

from tests.conftest import ROOT
from tokenway.core import jit, kernel_cache, numba_internals
from tokenway.jobs.compile.compile import SIGNATURES

PROGRAM = """
import sys
from numba.core import entrypoints
from tokenway.core import jit, kernel_cache, numba_internals

kernel_cache.BESIDE_PACKAGE = kernel_cache.Path(sys.argv[1])

def double(value):
    return 2 * value

double.__module__ = "tokenway.core.jit"
double = jit.kernel(double)
if len(sys.argv) > 2:
    numba_internals.compile_for(double, sys.argv[2])
else:
    assert double(2) == 4
    print(len(double.stats.cache_hits), entrypoints._already_initialized, "scipy.linalg" in sys.modules)
"""


def made_up_kernel():
    def double(value):
        return 2 * value

    double.__module__ = "tokenway.core.jit"
    return jit.kernel(double)


def test_what_was_compiled_for_a_family_loads_on_its_members_without_the_compiler(tmp_path):
    family = kernel_cache.families_with(numba_internals.processor_of(made_up_kernel().targetctx)[1])[-1]
    command = [sys.executable, "-c", PROGRAM, tmp_path / "package"]
    building = {"NUMBA_CPU_NAME": family, "NUMBA_CPU_FEATURES": "", "NUMBA_CACHE_DIR": ""}
    subprocess.run([*command, "(int64,)"], env=os.environ | building, check=True)
    (file,) = (tmp_path / "package").iterdir()
    assert file.suffix == f".{family}" and file.stat().st_mode & 0o044  # Another user runs the image.

    running = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "elsewhere")}
    assert subprocess.check_output(command, env=running, text=True).split() == ["1", "False", "False"]
    assert not (tmp_path / "elsewhere").exists()


def test_a_processor_gets_only_code_that_it_can_run():
    v3 = "+avx,+avx2,+bmi,+bmi2,+f16c,+fma,+lzcnt,+movbe,+sse4a"
    v4 = v3 + ",+avx512bw,+avx512cd,+avx512dq,+avx512f,+avx512vl"
    assert kernel_cache.families_with(v4) == ["x86-64-v4", "x86-64-v3"]
    assert kernel_cache.families_with(v4.replace("+avx512bw", "-avx512bw")) == ["x86-64-v3"]
    assert kernel_cache.families_with(v3.replace("+fma", "-fma")) == kernel_cache.families_with("+neon") == ["generic"]


@pytest.mark.parametrize("has_second", [True, False])
def test_a_folder_that_cannot_be_written_is_passed_over(has_second, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setattr(kernel_cache, "folders", lambda: [tmp_path / "file/a", tmp_path / "b"][: 1 + has_second])
    first, second = made_up_kernel(), made_up_kernel()
    assert (first(2), first(2.5), second(2), second(2.5)) == (4, 5.0, 4, 5.0)
    assert len(second.stats.cache_hits) == 2 * has_second


def test_every_listed_signature_is_read_back_as_it_was_written():
    lines = SIGNATURES.read_text().splitlines()
    own = tuple(map(numba.typeof, (np.zeros((1, 2), "i8,f4")[:, 0], np.uint16, None, True, (1, 2), (1, 2.0))))
    for text in [repr(own), *(line.partition(" ")[2] for line in lines)]:
        assert repr(numba_internals.parse_signature(text)) == text
    assert numba_internals.parse_signature(repr(own)) == own


def test_every_kernel_is_listed_and_no_other():
    listed = {line.partition(" ")[0] for line in SIGNATURES.read_text().splitlines()}
    defined = {
        ".".join([*path.relative_to(ROOT / "src").with_suffix("").parts, name])
        for path in (ROOT / "src").rglob("*.py")
        for name in re.findall(r"^@kernel\ndef (\w+)", path.read_text(), re.MULTILINE)
    }
    assert listed == defined, "Run the tests, and then: python -m scripts.kernel_signatures"
