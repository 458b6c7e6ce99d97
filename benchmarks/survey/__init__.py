"""Every feature on a small and a large input, beside its fastest peer, ranked from the least gain.

`SURVEY=PATTERN` runs only the rows whose area or name matches that regular expression.
"""

import importlib
import os
import re
import statistics

from benchmarks.chart import write_chart
from benchmarks.timing import table

AREAS = ("text", "preparing", "curating", "stores", "loading", "sampling", "generating")
GOAL = 2


def chosen(pattern):
    """The peers' own processes import this package too, so nothing heavy is imported before it is needed."""
    from benchmarks.survey.jobs import JOBS

    for area in AREAS:
        importlib.import_module(f"benchmarks.survey.{area}")
    return [job for area in AREAS for job in JOBS if job.area == area and re.search(pattern, f"{area} {job.label}")]


def print_ranked(title, results):
    row = table(title, "Job", "Peer", "Tokenway ms", "Peer ms", "Ratio")
    for job, own, peer in results:
        row(job.label, job.peer, 1e3 * own, 1e3 * peer, peer / own)


def print_areas(ratios):
    row = table("Each area's ratios to the fastest peer", "Area", "Jobs", f"Under {GOAL}×", "Least", "Median", "Most")
    for area, values in ratios.items():
        behind = sum(ratio < GOAL for ratio in values)
        row(area, len(values), behind, min(values), statistics.median(values), max(values))


def main():
    import datasets

    from benchmarks.inputs import BUILD

    datasets.disable_progress_bars()
    results = [job.measure() for job in chosen(os.environ.get("SURVEY", ""))]
    ratios = {}
    for job, own, peer in results:
        ratios.setdefault(job.area, []).append(peer / own)
    results.sort(key=lambda result: result.peer / result.own)
    print_ranked("Every job, from the least gain", results)
    print_ranked(f"The jobs under {GOAL}×", [result for result in results if result.peer < GOAL * result.own])
    print_areas(ratios)
    write_chart(BUILD / "ratios.svg", ratios, GOAL)
