"""Timing and printing."""

import statistics
import subprocess
import time


def seconds(function, budget=0.2, least=3):
    """The median time of a call, after one to warm up. Calls go on for `budget` seconds, and at least `least` times."""
    function()
    times, end = [], time.perf_counter() + budget
    while len(times) < least or time.perf_counter() < end:
        times.append(once(function))
    return statistics.median(times)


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
