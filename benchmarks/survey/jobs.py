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
_BUDGET, _LONG = 0.4, 2  # Seconds. One long call is measure enough.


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
        own_result, start = own(), time.perf_counter()  # The first calls warm up.
        peer_result, peer_time = peer(), time.perf_counter() - start
        assert agree(own_result, peer_result), f"{self.label}: the two sides did different work"
        times = (once(own), peer_time) if peer_time > _LONG else _median_times(own, peer)
        shutil.rmtree(SCRATCH)
        return Result(self, *times)


def _median_times(own, peer):
    """The two take turns, so that the state of the machine and of the allocator falls on both alike."""
    start, turns = time.perf_counter(), []
    while (spent := time.perf_counter() - start) < _BUDGET or (len(turns) < 3 and spent < _LONG):
        turns.append((once(own), once(peer)))
    return [statistics.median(times) for times in zip(*turns, strict=True)]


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
