"""tokenway build"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Annotated

from tokenway.cli.declaring import Argument, Option
from tokenway.cli.options import Progress, StorageOptions, parse_storage
from tokenway.jobs.terminal import visible

if TYPE_CHECKING:
    from tokenway.views.mix import Mix


def build(
    recipe: Annotated[str, Argument(metavar="RECIPE", help="A YAML file, as a path or a URL.")],
    rows: Annotated[int | None, Option(min=1, help="Give the table for a run of so many rows, not one epoch.")] = None,
    prepare: Annotated[bool, Option(help="Prepare what is missing or changed, or only open what was built.")] = True,
    workers: Annotated[int | None, Option(min=1, help="Processes; by default one for each core.")] = None,
    ray: Annotated[str | None, Option(metavar="ADDRESS", help="Prepare on this Ray cluster.")] = None,
    cache: Annotated[str | None, Option(metavar="DIR", help="The local cache of stores in buckets.")] = None,
    cache_bytes: Annotated[int | None, Option(help="The most that the cache may hold.")] = None,
    storage_options: StorageOptions = None,
    progress: Progress = True,
) -> None:
    """Prepare what a recipe lists and is missing or changed, and print the table of its mix."""
    from tokenway.jobs.recipes.build import built  # Imports NumPy, which `--help` can do without.

    job = {"workers": workers, "ray": ray, "progress": progress, "quiet": False} if prepare else None
    caching = {"cache": cache, "cache_bytes": cache_bytes}
    mixed, names, left_out = built(recipe, job, caching, parse_storage(storage_options))
    blocks = [left_out, list(_aligned(_uses(mixed, names, rows)))]
    if mixed.has_phases:
        blocks.append(list(_aligned(_phases(mixed, names))))
    print(visible("\n\n".join("\n".join(lines) for lines in blocks if lines)))


def _uses(mixed: Mix, names: list[str], rows: int | None) -> list[list[str]]:
    uses = mixed.table(rows)
    totals = [sum(use[column] for use in uses) for column in range(4)]
    table = [["Source", "Rows", "Tokens", "Rows drawn", "Tokens drawn", "Of tokens", "Epochs"]]
    for name, use in zip(names, uses, strict=True):
        share = use.drawn_tokens / max(totals[3], 1)
        table.append([name, *(f"{count:,}" for count in use[:4]), f"{share:.1%}", f"{use.epochs:,.3f}"])
    return [*table, ["Total", *(f"{count:,}" for count in totals), "", ""]]


def _phases(mixed: Mix, names: list[str]) -> list[list[str]]:
    table = [["Rows drawn", *(f"Phase {number}" for number in range(len(mixed.phase_counts)))]]
    for name, *counts in zip(names, *mixed.phase_counts, strict=True):
        table.append([name, *(f"{count:,}" for count in counts)])
    return table


def _aligned(table: Sequence[Sequence[str]]) -> Iterator[str]:
    """Names on the left, and numbers on the right."""
    first, *widths = (max(map(len, column)) for column in zip(*table, strict=True))
    for name, *cells in table:
        yield "  ".join([name.ljust(first), *map(str.rjust, cells, widths)]).rstrip()
