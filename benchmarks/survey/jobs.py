"""What a row of the survey is, and how it is timed."""

import json
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

from benchmarks import inputs
from benchmarks.prepare import TOKENWAY
from benchmarks.timing import command, once

JOBS = []
SCRATCH = inputs.BUILD / "scratch"
_BUDGET, _LONG = 0.2, 0.5  # Seconds. One long call is measure enough.


class Result(NamedTuple):
    job: "Job"
    own: float
    peer: float


class Job(NamedTuple):
    """`make` gives our call, the peer's, and a function of their results that says whether they did the same work."""

    area: str
    label: str
    peer: str
    make: Callable

    def measure(self):
        print(self.label, file=sys.stderr)
        SCRATCH.mkdir(parents=True, exist_ok=True)
        own, peer, agree = self.make()
        own()  # May compile kernels.
        (own_result, own_time), (peer_result, peer_time) = _timed(own), _timed(peer)
        assert agree(own_result, peer_result), f"{self.label}: the two sides did different work"
        shutil.rmtree(SCRATCH)
        return Result(self, own_time, peer_time)


def _timed(function):
    """Its result, and its median time."""
    start = time.perf_counter()
    result = function()
    times = [time.perf_counter() - start]
    while times[0] < _LONG and (len(times) < 3 or time.perf_counter() < start + _BUDGET):
        times.append(once(function))
    return result, statistics.median(times)


def job(label, peer, *cases):
    """Adds a row for each case. A case is the function's argument, or a tuple of them, and also fills in the label."""

    def add(make):
        area = make.__module__.rpartition(".")[2]
        for case in cases or [()]:
            arguments = case if isinstance(case, tuple) else (case,)
            JOBS.append(Job(area, label.format(*arguments), peer, partial(make, *arguments)))
        return make

    return add


def fresh(name="out"):
    """A new path, which lasts until the row is measured."""
    return Path(tempfile.mkdtemp(dir=SCRATCH), name)


def run_command(*arguments, **options):
    """What the `tokenway` command prints."""
    return command(TOKENWAY, *arguments, **options)().stdout.decode()


def run_script(function, *arguments, **options):
    """What a function of `scripts` returns, in a process of its own."""
    script = (sys.executable, "-m", function.__module__, function.__name__, json.dumps(arguments, default=str))
    return json.loads(command(*script, cwd=inputs.ROOT, **options)().stdout.splitlines()[-1])
