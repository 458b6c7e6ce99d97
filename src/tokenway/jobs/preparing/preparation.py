"""The steps of one `prepare`: see what the folder holds, learn the input, write the shards, publish."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenway.core.errors import DataError, brief
from tokenway.core.overflow import check_rule
from tokenway.core.schema import Schema
from tokenway.jobs.preparing import rerun
from tokenway.jobs.preparing.collect import ChangedError, Collector
from tokenway.jobs.preparing.encoders import ChatOptions, schema_for
from tokenway.jobs.preparing.recipe import First, Plan, Recipe, Surveyor, first_record
from tokenway.jobs.preparing.shard import ShardJob, column_name
from tokenway.jobs.progress import progress_bar
from tokenway.jobs.workers import Mapper
from tokenway.sources.inputs import Input, find_inputs
from tokenway.sources.labels import Survey
from tokenway.sources.options import ReadOptions
from tokenway.sources.plan import Planner, shard_bytes
from tokenway.store.manifest import MANIFEST, Manifest, digest
from tokenway.store.store import Store
from tokenway.store.writer import Staging
from tokenway.text.tokenizer import Tokenizer

_WITH_CLASSES = ("classification", "tagging", "spans")


@dataclass(frozen=True, kw_only=True)
class Request:
    """The options on which the rows depend. `classes` is empty where labels must be numbers."""

    reading: ReadOptions
    chats: ChatOptions
    classes: tuple[str, ...] | None
    max_length: int | None
    overflow: str
    on_error: str

    def settings(self, tokenizer: Tokenizer) -> dict[str, Any]:
        """By the names that the caller knows them by."""
        own = {name: value for name, value in vars(self).items() if name not in ("reading", "chats")}
        template = digest([tokenizer.definition.templates, tokenizer.definition.stop_ids])
        chats = {name: value for name, value in vars(self.chats).items() if name != "has_messages"}
        return {"tokenizer": tokenizer.fingerprint, "chat_template": template, **vars(self.reading), **chats, **own}


class Preparation:
    def __init__(self, inputs: Any, out: Path, request: Request, *, is_fast: bool, shows_progress: bool) -> None:
        self._request, self._is_fast, self._shows_progress = request, is_fast, shows_progress
        self._sources, self._records = _find(inputs, request.reading, out)

    def run(self, tokenizer: Tokenizer, stage: Staging, mapper: Mapper, *, append: bool, overwrite: bool) -> None:
        request, planner = self._request, Planner(self._request.reading, stage.scratch)
        settings = request.settings(tokenizer)
        base = Store.open(stage.out).manifest if (stage.out / MANIFEST).exists() and not overwrite else None
        if base:
            rerun.check_same(base.options, settings, stage.out)
            self._sources = self._not_stored(base, planner, mapper, stage.out, append)
            if not self._sources:
                return

        total = sum(source.size for source in self._sources)
        target = shard_bytes(total)
        plan = (
            planner.files(self._sources, target)
            if self._records is None
            else planner.records(self._sources[0], self._records)
        )
        first, plan = first_record(plan, request.reading, request.on_error == "skip")
        if first is None:
            raise DataError(
                "there is no record", "Give input that holds some.", ", ".join(s.name for s in self._sources[:3])
            )
        schema, plan = self._schema(first, plan, tokenizer, mapper, base)
        chats = dataclasses.replace(request.chats, has_messages=first.has_messages)
        recipe = Recipe(
            first.shape.task,
            schema,
            request.reading,
            chats,
            request.max_length,
            request.overflow,
            request.on_error == "skip",
        )
        job = ShardJob(stage.scratch, recipe, tokenizer, self._is_fast)

        identity = {"inputs": [(source.name, source.size) for source in self._sources], **settings, "schema": schema}
        may_redo = rerun.claim(stage, identity | {"the store": base and base.fingerprint()}, overwrite)
        stage.carry_reports(base)
        collected = Collector(stage, self._sources, base)
        with stage.noting_failure(ChangedError), progress_bar(total or None, enabled=self._shows_progress) as advance:
            collected.run(job, plan, mapper, may_redo, advance)
            if not collected.shards:
                raise DataError(f"no record gave a row; the first was refused thus: {stage.first_reject()}", "")

        sources = [
            {"name": s.name, "format": s.format, "size": s.size, "shard_bytes": target, "checksum": digest(checksums)}
            for s, checksums in zip(self._sources, collected.checksums, strict=True)
        ]
        folder, files = stage.write_tokenizer(tokenizer.files)
        manifest = Manifest(
            schema=schema,
            counts=dict(collected.counts),
            options=settings,
            tokenizer={"name": tokenizer.name, "folder": folder},
            tokenizer_files=files,
            sources=[*(base.sources if base else ()), *sources],
            shards=collected.shards,
            recognised={
                "task": first.shape.task,
                "fields": first.shape.keys,
                "ignored": first.shape.ignored,
                "templated": first.has_messages,
            },
            notes=dict(collected.notes),
            reports=stage.close_reports(),
        )
        stage.publish(manifest)

    def _not_stored(self, base: Manifest, planner: Planner, mapper: Mapper, out: Path, append: bool) -> list[Input]:
        """The inputs to add. Without `append` there must be none."""
        if self._records is not None:
            segments = itertools.chain.from_iterable(planner.records(self._sources[0], self._records))
            if not append and [s["checksum"] for s in base.sources] != [
                rerun.checksum_of(segments, planner.options, mapper)
            ]:
                raise ChangedError("the input records have changed", out)
            return self._sources if append else []
        if not append:
            stored = [[source["name"], source["size"]] for source in base.sources]
            rerun.check_same({"inputs": stored}, {"inputs": [(s.name, s.size) for s in self._sources]}, out)
        new = []
        for source in self._sources:
            namesakes = [one for one in base.sources if one["name"] == source.name]
            if not rerun.is_stored(source, namesakes or base.sources, planner, mapper):
                if namesakes:
                    raise ChangedError(f"the input {source.name} has changed", out)
                new.append(source)
        return new

    def _schema(
        self, first: First, plan: Plan, tokenizer: Tokenizer, mapper: Mapper, base: Manifest | None
    ) -> tuple[Schema, Plan]:
        """Classes and the types of carried fields depend on every record, so for those the input is read twice."""
        request, task = self._request, first.shape.task
        if request.classes and task not in _WITH_CLASSES:
            raise DataError(f"classes are given, but these are {task} records", "Leave them out.")
        if not first.has_messages and (request.chats.template_options or (request.reading.chat and task == "text")):
            raise DataError(
                f"a chat template or its options are given, but these {task} records use none", "Leave them out."
            )
        kind = "sentences" if task == "prompts" else task
        check_rule(request.overflow, kind)
        if base:
            if (task, first.has_messages) != (base.recognised["task"], base.recognised["templated"]):
                raise DataError(
                    f"these are {task} records, unlike the store's", "Prepare them as a store of their own."
                )
            return base.schema, plan
        survey = Survey(request.reading.keep)
        if request.reading.keep or (task in _WITH_CLASSES and request.classes is None):
            shards = list(plan)
            with contextlib.closing(mapper(Surveyor(task, request.reading), shards)) as surveys:
                for part in surveys:
                    survey.merge(part)
            plan = iter(shards)
        classes = survey.classes() if request.classes is None else request.classes or None
        if task == "classification" and survey.has_fractions and classes is None and not request.reading.task:
            kind = "regression"
        extras = {column_name(name): survey.extra_field(name) for name in request.reading.keep}
        return schema_for(kind, tokenizer, is_pair=first.is_pair, classes=classes, extras=extras), plan


def _find(inputs: Any, options: ReadOptions, out: Path) -> tuple[list[Input], Iterator[Any] | None]:
    """The files; or one input that stands for the caller's records, and those."""
    if isinstance(inputs, str | os.PathLike):
        inputs = [inputs]
    if isinstance(inputs, Mapping) or not isinstance(inputs, Iterable):
        raise DataError(f"inputs is {brief(inputs)}", "Give paths, or an iterable of dicts (of a dataset, one split).")
    dataset: Any = inputs
    if isinstance(inputs, getattr(sys.modules.get("datasets"), "Dataset", ())) and dataset.format["type"] != "custom":
        tables = dataset.with_format("arrow").iter(1024)  # Several times as quick as row by row.
        inputs = itertools.chain.from_iterable(table.to_pylist() for table in tables)
    rest = iter(inputs)
    first = list(itertools.islice(rest, 1))
    if first and isinstance(first[0], str | os.PathLike):
        return find_inputs(itertools.chain(first, rest), options, out), None
    return [Input("inputs", "records")], itertools.chain(first, rest)
