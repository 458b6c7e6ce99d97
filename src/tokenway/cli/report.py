"""The parts of `tokenway stats` in words, and as one self-contained HTML page."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tokenway.jobs.terminal import visible

if TYPE_CHECKING:
    from tokenway.core.files.locations import Location
    from tokenway.jobs.inspect.stats import Stats
    from tokenway.store.store import Store
    from tokenway.text.tokenizer.tokenizer import Tokenizer

_MOST_CLASSES = 100
_SAMPLES = 6
_MOST_TOKENS_SHOWN = 2000


def headline(report: Stats) -> list[tuple[str, str]]:
    from tokenway.rows.kinds import KINDS  # Imports NumPy, which `--help` can do without.

    lines = [] if report["format"] == "tokenway" else [("Format", report["format"])]
    lines += [("Kind", report["kind"]), ("Rows", f"{report['rows']:,}"), ("Tokens", f"{report['tokens']:,}")]
    if KINDS[report["kind"]].has_token_loss:
        lines.append(("Trained", f"{report['trained_tokens']:,} ({report['trained_share']:.1%})"))
    if report["per_token_fields"]:
        lines.append(("For each token", ", ".join(report["per_token_fields"])))
    lines.append(("Records", f"{report['records']:,} read, {report['rejected']:,} rejected"))
    lines.append(("Row length", ", ".join(f"{name} {value:,.0f}" for name, value in report["lengths"].items())))
    if at := report.get("at_length"):
        lines.append((f"Over {at['length']:,}", f"{at['rows_too_long']:,} rows, by {at['tokens_over']:,} tokens"))
        wastes = (("Waste if padded", at["padding_waste"]), ("Waste if packed", at["packing_waste"]))
        lines += [(name, f"{waste:.1%}") for name, waste in wastes if waste is not None]
    return lines


def bars(report: Stats) -> dict[str, dict[str, int]]:
    """Each chart's counts, by its title."""
    charts = {"Rows by length": {f"{one['from']:,} to {one['to']:,}": one["rows"] for one in report["histogram"]}}
    if classes := report["classes"]:
        title = "Classes"
        if len(classes) > _MOST_CLASSES:
            title = f"The {_MOST_CLASSES} largest of {len(classes):,} classes"
        charts[title] = dict(sorted(classes.items(), key=lambda item: -item[1])[:_MOST_CLASSES])
    return charts


def remarks(report: Stats) -> list[tuple[str, str]]:
    """Each thing that was done to records, and the first places where."""
    groups = [(one["note"], one["count"], one["places"]) for one in report["notes"]]
    groups += [(f"rejected: {one['reason']}", one["count"], one["places"]) for one in report["rejects"]]
    return [
        (f"{count:,} × {text}", ", ".join(places if count == len(places) else [*places, "..."]))
        for text, count, places in groups
    ]


def write_page(path: Location, name: str, store: Store, report: Stats, tokenizer: Tokenizer | None) -> None:
    from importlib import resources

    import jinja2

    from tokenway.core.files.publish import publish_report
    from tokenway.jobs.inspect.display import shown_row, speller_of

    spell = speller_of(store, tokenizer)
    rows = sorted({len(store) * sample // _SAMPLES for sample in range(_SAMPLES)})
    environment = jinja2.Environment(autoescape=True, finalize=lambda value: visible(str(value)))
    page = environment.from_string((resources.files("tokenway.cli") / "report.html").read_text("utf-8")).render(
        name=name,
        headline=headline(report),
        charts=bars(report),
        remarks=remarks(report),
        views=[shown_row(store, row, spell) for row in rows],
        most_tokens=_MOST_TOKENS_SHOWN,
    )
    publish_report(path, [page.encode()], mark=b'content="Tokenway"', what="a page of stats")
