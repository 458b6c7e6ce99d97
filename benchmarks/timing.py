"""Timing and printing."""

import os
import shutil
import statistics
import subprocess
import time


def seconds(function, budget=0.2, least=3):
    """The median time of a call, after one to warm up. Calls go on for `budget` seconds, and at least `least` times.

    With `least=0`, a first call that takes over half a second stands as the result.
    """
    if (first := once(function)) > 0.5 and not least:
        return first
    times, end = [], time.perf_counter() + budget
    while len(times) < max(least, 1) or time.perf_counter() < end:
        times.append(once(function))
    return statistics.median(times)


def in_turn(functions, rounds=3):
    """Each function's median time. Slow ones take turns, so that a busy minute on the machine falls on all alike."""
    return [statistics.median(times) for times in zip(*([*map(once, functions)] for _ in range(rounds)), strict=True)]


def into_empty(out, jobs, rounds=5):
    """Each job's median time. They take turns, and none pays for flushing or deleting another's files."""

    def timed(job):
        out.mkdir()
        os.sync()
        taken = once(job)
        shutil.rmtree(out)
        return taken

    turns = [[*map(timed, jobs)] for _ in range(rounds)]
    return [statistics.median(times) for times in zip(*turns, strict=True)]


def once(function):
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def command(*arguments, **options):
    """A function that runs a whole process."""
    return lambda: subprocess.run(list(map(str, arguments)), check=True, capture_output=True, **options)


def table(title, *headers):
    """Prints a table's head, and returns the function that prints a row."""

    def row(*cells):
        print("|", " | ".join(map(_format, cells)), "|", flush=True)

    print(f"\n### {title}\n")
    row(*headers)
    row(*["---"] * len(headers))
    return row


def _format(cell):
    if isinstance(cell, float):
        return f"{cell:,.0f}" if cell >= 100 else f"{cell:.3g}"
    return f"{cell:,}" if isinstance(cell, int) else "-" if cell is None else str(cell)
