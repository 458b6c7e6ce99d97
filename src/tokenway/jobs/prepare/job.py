"""The steps of one `prepare`: see what the folder holds, learn the input, write the shards, publish."""

from __future__ import annotations

import dataclasses
import datetime
import itertools
from collections.abc import Mapping, Sequence

from tokenway.core.errors import DataError
from tokenway.jobs.prepare import rerun
from tokenway.jobs.prepare.class_names import ClassNames, classes_of_model, find_class_names
from tokenway.jobs.prepare.collect import ChangedError, Collector
from tokenway.jobs.prepare.encoders.table import encoder_for
from tokenway.jobs.prepare.learning import Learner
from tokenway.jobs.prepare.readings import likely_readings, with_readings
from tokenway.jobs.prepare.settings import Recipe, Request
from tokenway.jobs.prepare.shard import ShardJob
from tokenway.jobs.prepare.stored import StoredFiles, checksums_of, entries_of
from tokenway.jobs.prepare.survey import find_start
from tokenway.jobs.progress import progress_bar
from tokenway.jobs.workers import Mapper, available_cores
from tokenway.rows.kinds import KINDS
from tokenway.rows.schema import Schema
from tokenway.sources.options import TABLES
from tokenway.sources.readers.inputs import Input
from tokenway.sources.readers.objects import Given
from tokenway.sources.readers.plan import Plan, Planner, shard_bytes
from tokenway.sources.shapes.converter import languages_of
from tokenway.sources.shapes.labels import Numbering
from tokenway.store.identity import TEMPLATE_DIGEST
from tokenway.store.native.manifest import Manifest, TokenizerEntry
from tokenway.store.native.staging import Staging
from tokenway.text.tokenizer.tokenizer import Tokenizer, build_backend

_MOST_NAMED = 20


class Job:
    """Makes the store in `stage`, or adds to the one that is there, `base`, or finds that nothing is left to do."""

    def __init__(
        self, request: Request, tokenizer: Tokenizer, stage: Staging, mapper: Mapper, base: Manifest | None
    ) -> None:
        if base and not base.recognised:
            raise ChangedError("prepare did not make it", stage.out)
        if base and not base.recognised.get("tokenized"):  # More rows are made as the store's were.
            request = dataclasses.replace(request, takes_ids=False)
        self._tokenizer, self._stage, self._mapper, self._base = tokenizer, stage, mapper, base
        self._request = request
        # A store that may hold many spellings as text, by choice or since it is old, goes on doing so.
        self._checks_spellings = request.special_tokens is None and (not base or "rare_spellings" in base.recognised)
        self._planner = Planner(request, stage.scratch)
        self._options = request.by_name(tokenizer)
        if base and request.classes == base.schema.classes:  # Naming the store's own changes nothing.
            self._options["classes"] = base.options.get("classes")

    def run(self, given: Given, *, append: bool, overwrite: bool, is_fast: bool, shows_progress: bool) -> None:
        base, stage, request = self._base, self._stage, self._request
        if base:
            # These only find the inputs, which are compared themselves.
            options = {name: value for name, value in self._options.items() if name not in ("format", "split")}
            rerun.check_same(rerun.options_of(base, request.ignore, append), options, stage.out)
            if base.schema.rules.has_classes:
                self._check_order(self._class_names(given, base.recognised["fields"]), base.schema)
        sources, plan = self._new_files(given.sources, append) if given.has_files else self._new_records(given, append)
        if base and not sources:
            rerun.check_sound(base, self._mapper, stage.out)
            return
        plan, first_look, evidence, survey = itertools.tee(plan, 4)
        start = find_start(first_look, request, base.schema.kind if base else None)
        if start is None:
            names = ", ".join(source.name for source in sources[:3])
            if request.where:
                raise DataError("there is no record that where keeps", "Let it return True for those to keep.", names)
            raise DataError("there is no record", "Give input that holds some.", names)
        if start.layout is None:  # Ready-made ids need no tokenizing.
            build_backend(self._tokenizer)
        if base and languages_of(start.keys):
            start = start._replace(keys={**start.keys, **languages_of(base.recognised["fields"])})
        has_classes = KINDS[start.kind].has_classes
        has_labels = has_classes or encoder_for(start).readings
        class_names = self._class_names(given, start.keys) if has_labels else ClassNames()
        others = given.other_splits if has_classes else ()  # All splits share one numbering.
        evidence = itertools.chain(evidence, self._plan(others))
        start = with_readings(start, request, evidence, self._mapper, likely_readings(class_names.names, base))
        start = start._replace(numbering=self._numbering(class_names))
        learner = Learner(request, start, survey, self._mapper, class_names)
        schema, kept = (
            learner.as_in(base) if base else learner.learn(self._tokenizer, self._plan(others), stage.shard_folder)
        )
        self._check_order(class_names, schema)
        if start.layout and base and (template := base.options.get(TEMPLATE_DIGEST)):
            start = start._replace(layout=start.layout._replace(template=template))
        recipe = Recipe(request, start, schema, kept, self._date())
        # A shard alone may be too little to start a fast engine for, when a worker's share of them is not.
        self._tokenizer.expect(total_bytes([one for one in sources if one.format not in TABLES]) // available_cores())
        job = ShardJob(stage.shard_folder, recipe, self._tokenizer, is_fast)
        identity = {"inputs": _listed(sources), **self._recorded_options(recipe), "schema": schema, "fast": is_fast}
        may_redo = rerun.claim(stage, identity, base, overwrite)
        stage.carry_reports(base)
        collected = Collector(stage, sources, base, checks_spellings=self._checks_spellings)
        bar = progress_bar(total_bytes(sources) or None, enabled=shows_progress)
        with stage.noting_failure(ChangedError), bar as advance:
            collected.run(job, plan, self._mapper, may_redo, advance)
            if not collected.shards:
                raise DataError(f"no record gave a row; the first was refused thus: {stage.first_reject()}", "")
        stage.publish(self._manifest(recipe, sources, collected, given))

    def _plan(self, sources: Sequence[Input]) -> Plan:
        return self._planner.files(sources, shard_bytes(total_bytes(sources)))

    def _class_names(self, given: Given, keys: Mapping[str, str]) -> ClassNames:
        """The inputs must agree on them in any case, but after `map` a number may stand for another class."""
        found = find_class_names(given, keys, self._base)
        return ClassNames() if self._request.map else found

    def _numbering(self, class_names: ClassNames) -> Numbering:
        if class_names.names and class_names.cover_all:
            return "recorded"
        return "learnt" if self._request.classes is None else "given"

    def _check_order(self, class_names: ClassNames, schema: Schema) -> None:
        class_names.check_order(schema.classes, may_rename=self._request.classes is not None)

    def _new_files(self, sources: list[Input], append: bool) -> tuple[list[Input], Plan]:
        """Those that the store lacks. Without `append` there must be none."""
        base, out = self._base, self._stage.out
        if base and not append:
            stored = [[source["name"], source["size"]] for source in base.sources]
            rerun.check_same({"inputs": stored}, {"inputs": _listed(sources)}, out)
        if base:
            sources = StoredFiles(base, self._planner, self._mapper, self._stage).lacking(sources)
        return sources, self._plan(sources)

    def _new_records(self, given: Given, append: bool) -> tuple[list[Input], Plan]:
        """The caller's records can be read only once, so their plan is kept while its checksum is taken."""
        plan = self._planner.records(given)
        if self._base is None:
            return given.sources, plan
        shards = list(plan)
        checksum = checksums_of([itertools.chain(*shards)], self._request, self._mapper, keeps_spools=append)[0]
        stored = [source.get("checksum") for source in self._base.sources]
        if not append and stored != [checksum]:
            raise ChangedError("the input records have changed", self._stage.out)
        return [] if checksum in stored else given.sources, iter(shards)

    def _date(self) -> str | None:
        """For a template that asks. A job that is carried on or added to keeps its first day's."""
        if "strftime_now" not in "".join(self._tokenizer.definition.templates.values()):
            return None
        earlier = self._base.options if self._base else self._stage.stopped_job()[0] or {}
        return earlier.get("date") or datetime.date.today().isoformat()

    def _recorded_options(self, recipe: Recipe) -> dict[str, object]:
        layout = recipe.start.layout
        learnt = {"date": recipe.date, TEMPLATE_DIGEST: layout and layout.template}
        return self._options | {name: value for name, value in learnt.items() if value}

    def _manifest(self, recipe: Recipe, sources: list[Input], collected: Collector, given: Given) -> Manifest:
        target = shard_bytes(total_bytes(sources))
        entries = entries_of(sources, target, collected.checksums)
        folder, files = self._stage.write_tokenizer(self._tokenizer.files)
        tokenizer = TokenizerEntry(name=self._tokenizer.name, folder=folder)
        if self._base:  # Its ids are the same, whatever it was called this time.
            tokenizer = self._base.tokenizer | {"folder": folder}
        elif self._tokenizer.commit:
            tokenizer["commit"] = self._tokenizer.commit
        recognised = _recognised(recipe, list(collected.ignored))
        if self._checks_spellings:
            recognised["rare_spellings"] = True
        if recipe.schema.rules.has_classes and (of_model := classes_of_model(self._tokenizer.files)):
            recognised["model_classes"] = of_model
        if self._request.where:
            recognised["filtered"] = collected.filtered
        return Manifest(
            schema=recipe.schema,
            counts=dict(collected.counts),
            options=self._recorded_options(recipe),
            tokenizer=tokenizer,
            tokenizer_files=files,
            sources=[*(self._base.sources if self._base else ()), *entries],
            shards=collected.shards,
            recognised=recognised | _left_out(given),
            notes=dict(collected.notes),
            reports=self._stage.close_reports(),
        )


def total_bytes(sources: Sequence[Input]) -> int:
    """0 for the caller's records."""
    return sum(source.size for source in sources)


def _left_out(given: Given) -> dict[str, object]:
    """How many files were not read, and the first of them."""
    groups = {"left_out": given.left_out, "other_splits": [source.name for source in given.other_splits]}
    return {key: [len(names), names[:_MOST_NAMED]] for key, names in groups.items() if names}


def _listed(sources: list[Input]) -> list[tuple[str, int]]:
    return [(source.name, source.size) for source in sources]


def _recognised(recipe: Recipe, ignored: list[str]) -> dict[str, object]:
    start = recipe.start
    return {
        "task": start.task,
        "fields": start.keys,
        "ignored": ignored,
        "templated": bool(start.has_messages),
        "bare": start.has_messages is False,
        "tokenized": start.layout is not None,
        **({"readings": start.readings} if start.readings else {}),
        "kept": {name: [kept.form, kept.spellings if kept.has_spellings else []] for name, kept in recipe.kept.items()},
    }
