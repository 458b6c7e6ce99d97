"""python -m benchmarks [NAME...]"""

import compileall
import importlib
import importlib.metadata
import multiprocessing
import os
import platform
import sys

from benchmarks.inputs import ROOT, MissingInputError

NAMES = (
    "prepare",
    "chats",
    "conversation",
    "scale",
    "loader",
    "cold",
    "bucket",
    "collate",
    "pack",
    "curate",
    "shuffling",
    "finetune",
    "formats",
    "sample",
    "sample_grid",
    "logprobs",
    "evaluate",
    "device_cost",
    "gpu",
    "generate",
    "generate_file",
    "grammars",
    "startup",
    "survey",
)
PACKAGES = ("tokenway", "numpy", "numba", "tokenizers", "gigatoken", "torch", "transformers", "datasets")


def run(name):
    try:
        importlib.import_module(f"benchmarks.{name}").main()
    except MissingInputError as error:
        print(f"\nSkipped {name}: {error}.")


if unknown := set(sys.argv[1:]) - set(NAMES):
    sys.exit(f"There is no benchmark {unknown.pop()!r}. Use any of: {', '.join(NAMES)}.")
compileall.compile_dir(ROOT / "src", quiet=1)  # As installing does, even where Python is told to write no bytecode.
versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in PACKAGES)
print(f"{os.cpu_count()} {platform.machine()} cores, Python {platform.python_version()}, {versions}", flush=True)
for name in sys.argv[1:] or NAMES:
    # Each gets a process of its own: after `prepare` and `chats`, the same one ran `tokenizers` at half its speed.
    process = multiprocessing.get_context("fork").Process(target=run, args=(name,))
    process.start()
    process.join()
    if process.exitcode:
        sys.exit(f"The benchmark {name} failed.")
