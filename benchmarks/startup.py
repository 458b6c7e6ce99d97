"""Whole new processes: on a fresh install, on its second run, and after `tokenway compile`."""

import compileall
import os
import shutil
import sys
import tempfile
from pathlib import Path

from benchmarks.inputs import BERT, ROOT
from benchmarks.prepare import TOKENWAY, look_up
from benchmarks.timing import command, once, seconds, table

_SAMPLE = "import numpy; tw.sample(numpy.zeros((1, 151936), 'f'), tw.SamplingParams({}))"
PROGRAMS = {
    "import tokenway": "",
    "first sample": _SAMPLE.format("top_k=50, top_p=0.9, repetition_penalty=1.1"),
    "first sample, with DRY and typical": _SAMPLE.format("dry_multiplier=1, typical_p=0.9"),
    "first log-probabilities": "import numpy; tw.token_logprobs(numpy.zeros((1, 151936), 'f'), [0])",
    "first 2 MB through BERT's tokenizer": "import sys; tw.Tokenizer.load(sys.argv[1]).encode('word ' * 400_000)",
    "first collate": "tw.collate([{'input_ids': [1]}])",
    "first shuffled batch of packs": "next(iter(tw.Loader(tw.pack([{'input_ids': [1, 2]}] * 99, 8), 2)))",
}


def install(folder):
    """A copy of the package with its bytecode and no kernels. Gives the environment that uses it."""
    shutil.copytree(ROOT / "src", folder, ignore=shutil.ignore_patterns("__pycache__"))
    compileall.compile_dir(folder, quiet=1)
    return os.environ | {"PYTHONPATH": str(folder), "XDG_CACHE_HOME": str(folder), "NUMBA_CACHE_DIR": ""}


def main():
    row = table("Start-up: seconds for the whole process", "Program", "Fresh install", "After tokenway compile")
    tokenizer = look_up(BERT)[1]  # The hub's look-up is timed with `prepare`.
    with tempfile.TemporaryDirectory() as scratch:
        compiled = install(Path(scratch, "compiled"))
        row("tokenway compile", once(command(TOKENWAY, "compile", env=compiled)), None)
        row("tokenway --help", None, seconds(command(TOKENWAY, "--help", env=compiled)))
        for number, (name, code) in enumerate(PROGRAMS.items()):
            program = (sys.executable, "-c", f"import tokenway as tw; {code}", tokenizer)
            fresh = once(command(*program, env=install(Path(scratch, str(number)))))
            row(name, fresh, once(command(*program, env=compiled)))
