"""Files or records to a store."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from tokenway.core.errors import DataError, brief, check_int, strict_options
from tokenway.jobs.progress import progress_bar
from tokenway.jobs.shard import ShardJob, ShardResult
from tokenway.jobs.workers import available_cores, map_in_order
from tokenway.sources.inputs import Input, find_inputs
from tokenway.sources.plan import Segment, plan_files, plan_records
from tokenway.sources.reader import SegmentReader
from tokenway.sources.shapes import FieldNames, Kind
from tokenway.store.manifest import Manifest, Shard, Stretch, digest
from tokenway.store.store import Store
from tokenway.store.writer import Staging, staging
from tokenway.text.tokenizer import Tokenizer

_COUNTS = ("records", "blank_lines", "rows", "tokens", "trained_tokens")

Plan = Iterator[list[Segment]]


@strict_options
def prepare(
    inputs: Any,
    out: str | os.PathLike[str],
    tokenizer: Any,
    *,
    chat_template: str | None = None,
    template_options: Mapping[str, Any] | None = None,
    eos_token: str | None = None,
    text_field: str | None = None,
    messages_field: str | None = None,
    workers: int | None = None,
    fast: bool = True,
    overwrite: bool = False,
    progress: bool = True,
) -> Store:
    """Tokenize texts or OpenAI-style chats into a store in the folder `out`, and open it.

    The first bad record raises a `DataError` with its file and line, and leaves `out` as it was. The store's bytes
    don't depend on `workers`.

    Args:
        inputs: a path, a glob or a folder; a list of those; or an iterable of dicts.
        tokenizer: a `Tokenizer`, or anything that `Tokenizer.load` takes.
        chat_template, eos_token: as in `Tokenizer.load`.
        template_options: variables for the chat template, such as `{"enable_thinking": False}`.
        text_field, messages_field: the field to use, where it is not `text` or `messages`.
        workers: processes; by default one for each core.
        fast: False sends every text to the `tokenizers` library.
        overwrite: replace a store in `out`, once the new one is complete.
        progress: show a bar, if stderr is a terminal.
    """
    workers = available_cores() if workers is None else check_int("workers", workers, 1)
    names = FieldNames(text_field, messages_field)
    template_options = dict(template_options or {})
    sources, plan = _plan(inputs, names)
    kind, plan = _first_kind(plan, names, sources)
    tokenizer = Tokenizer.load(tokenizer, chat_template, eos_token=eos_token)
    if chat_template is not None and kind == "text":
        raise DataError("chat_template is given, but the input is plain text", "Leave it out.")

    folder = Path(out).expanduser()
    with staging(folder, overwrite=overwrite) as stage:
        job = ShardJob(
            stage.folder, kind, tokenizer if fast else tokenizer.without_fast_engine(), names, template_options
        )
        with contextlib.closing(map_in_order(job, enumerate(plan), workers)) as results:
            shards, counts = _collect(results, sources, stage, progress)
        tokenizer_folder, tokenizer_files = stage.write_tokenizer(tokenizer.files)
        manifest = Manifest(
            schema=job.encoder.schema,
            counts={name: counts[name] for name in _COUNTS},
            options={"text_field": text_field, "messages_field": messages_field, "template_options": template_options},
            tokenizer={
                "name": tokenizer.name,
                "fingerprint": tokenizer.fingerprint,
                "template_fingerprint": digest(tokenizer.definition.templates) if kind == "chat" else None,
                "folder": tokenizer_folder,
            },
            tokenizer_files=tokenizer_files,
            sources=[dataclasses.asdict(source) for source in sources],
            shards=shards,
        )
        stage.publish(manifest)
    return Store.open(folder)


def _plan(inputs: Any, names: FieldNames) -> tuple[list[Input], Plan]:
    if isinstance(inputs, str | os.PathLike):
        inputs = [inputs]
    if isinstance(inputs, Mapping) or not isinstance(inputs, Iterable):
        raise DataError(f"inputs is {brief(inputs)}", "Give paths, or an iterable of dicts (of a dataset, one split).")
    rest = iter(inputs)
    first = list(itertools.islice(rest, 1))
    if first and isinstance(first[0], str | os.PathLike):
        files = find_inputs(itertools.chain(first, rest))
        return files, plan_files(files, names)
    source = Input("inputs", "records", 0)
    return [source], plan_records(source, itertools.chain(first, rest), names)


def _first_kind(plan: Plan, names: FieldNames, sources: list[Input]) -> tuple[Kind, Plan]:
    """The kind of the first record, and the plan from its start again."""
    seen = []
    for segments in plan:
        seen.append(segments)
        for segment in segments:
            for records in SegmentReader(segment, names):
                return records.kind, itertools.chain(seen, plan)
    raise DataError(
        "there is no record", "Give input that holds texts or chats.", ", ".join(s.name for s in sources[:3])
    )


def _collect(
    results: Iterable[ShardResult], sources: list[Input], stage: Staging, progress: bool
) -> tuple[list[Shard], Counter[str]]:
    """Results come in order, so here each range of bytes learns the line at which it began."""
    shards: list[Shard] = []
    counts: Counter[str] = Counter()
    numbers = {source: number for number, source in enumerate(sources)}
    lines_read = 0
    with progress_bar(sum(source.size for source in sources) or None, enabled=progress) as advance:
        for shard, segments, shard_counts in results:
            counts.update(shard_counts)
            for segment, rows, lines in segments:
                line_base = lines_read if segment.is_bytes and segment.start else segment.start
                lines_read = line_base + lines
                if shard and rows:
                    shard.stretches.append(Stretch(numbers[segment.source], rows, line_base))
            if shard:
                stage.keep(shard)
                shards.append(shard)
            advance(
                sum(part.segment.size for part in segments), f"{counts['rows']:,} rows, {counts['tokens']:,} tokens"
            )
    return shards, counts
