"""What `prepare` says when it is done: what was recognised, not used, cut and rejected."""

from __future__ import annotations

import time
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from tokenway.core.files.locations import printable
from tokenway.jobs.terminal import plural, visible

if TYPE_CHECKING:
    from tokenway.store.store import Store

_MOST_CLASSES = 8


def summary(store: Store, out: object, start: float) -> str:
    """For a job that began at the time `start`."""
    outcome = f"written in {time.time() - start:.1f} s" if store.is_new else "already up to date"
    return visible("\n".join([*_recognised(store), *_counted(store), f"{printable(out)}: {outcome}."]))


def _recognised(store: Store) -> Iterator[str]:
    found, schema = store.manifest.recognised, store.schema
    used = ", ".join(role if role == name else f"{role} from {name!r}" for role, name in found["fields"].items())
    kind = schema.kind if schema.rules.loss != "none" else found["task"]  # Prompts have no kind of their own.
    line = f"Recognised {'tokenized ' if found.get('tokenized') else ''}{kind} records: {used}."
    yield f"{line} Not used: {', '.join(found['ignored'])}." if found["ignored"] else line
    if readings := found.get("readings"):
        yield f"Labels were read as {' or '.join(readings)}."
    if found.get("bare"):
        yield "These are bare strings, so no chat template was applied; --chat applies it."
    if kept := [f"{name} as {form}" for name, (form, _) in found.get("kept", {}).items() if form]:
        yield f"Kept {', '.join(kept)}."
    yield from _classes(store.classes or (), found.get("model_classes", ()))


def _classes(classes: Sequence[str], of_model: Sequence[str]) -> Iterator[str]:
    agree = [*map(str.casefold, classes)] == [*map(str.casefold, of_model)]
    if classes:
        yield f"{len(classes):,} classes{', in the order of the model' if agree else ''}: {_shown(classes)}"
    if of_model and not agree:
        yield f"The model's classes are, from 0: {_shown(of_model)}"
        yield "  If the labels mean the same in another order, list them in the model's with --classes."


def _shown(classes: Sequence[str]) -> str:
    return ", ".join([*classes[:_MOST_CLASSES], "..."] if len(classes) > _MOST_CLASSES else classes)


def _counted(store: Store) -> Iterator[str]:
    manifest, counts, rules = store.manifest, store.manifest.counts, store.schema.rules
    skipped = f", and skipped {plural(counts['blank_lines'], 'blank line')}" if counts["blank_lines"] else ""
    formats = [source["format"] for source in manifest.sources if source["format"] != "records"]
    files = f" from {plural(len(formats), 'file')}" if len(formats) == len(manifest.sources) else ""
    yield f"Read {plural(counts['records'], 'record')}{files}{skipped}."
    if "text" in formats and manifest.options.get("split_by") == "line" and not manifest.options.get("separator"):
        yield "Each line of a text file is a record. For longer ones, give --split-by paragraph or --split-by file."
    if "filtered" in manifest.recognised:
        yield f"Filtered out {plural(manifest.recognised['filtered'], 'record')} with where."
    for key, what in (("left_out", "Left out"), ("other_splits", "In other splits")):
        count, names = manifest.recognised.get(key, (0, []))
        if count:
            yield f"{what}: {', '.join(names)}{f' and {count - len(names):,} more' if count > len(names) else ''}."
    yield from (f"  {count:,} × {remark}" for remark, count in manifest.notes.items())
    if rejects := manifest.report("rejects"):
        yield f"Rejected {plural(counts['rejected'], 'record')}: see {store.path / rejects}"
    trains_some_tokens = rules.is_causal and rules.loss != "ids"
    share = f", {counts['trained_tokens'] / counts['tokens']:.0%} of them trained" if trains_some_tokens else ""
    yield f"Wrote {plural(counts['rows'], 'row')} of {plural(counts['tokens'], 'token')}{share}."
