"""From what the caller asked for and what the input holds, to the schema of its rows."""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Mapping

from tokenway.core.errors import DataError
from tokenway.core.files.locations import Location
from tokenway.jobs.prepare.class_names import ClassNames, classes_of_model, in_order_of_model
from tokenway.jobs.prepare.encoders.table import encoder_for
from tokenway.jobs.prepare.settings import Recipe, Request, Start
from tokenway.jobs.prepare.shard import ShardJob
from tokenway.jobs.prepare.survey import Survey
from tokenway.jobs.workers import Mapper
from tokenway.rows.fields import Field
from tokenway.rows.kinds import KINDS
from tokenway.rows.overflow import check_rule
from tokenway.rows.schema import Schema
from tokenway.sources.readers.plan import Plan
from tokenway.sources.shapes.kept import SPELLINGS, Kept, column_name
from tokenway.sources.shapes.labels import SeenLabels, may_name_signs
from tokenway.store.columns.layout import UINT16_VOCABULARY
from tokenway.store.native.manifest import ROW_FACTS, Manifest
from tokenway.text.tokenizer.tokenizer import Tokenizer

_SEVERAL_TAGS = re.compile(r"(O|[BIESLUM]-[^,|;]+)([,|;](O|[BIESLUM]-[^,|;]+))+")


class Learner:
    """Classes, dtypes and the forms of kept fields may depend on every record. Then it reads `plan` a first time."""

    def __init__(self, request: Request, start: Start, plan: Plan, mapper: Mapper, class_names: ClassNames) -> None:
        _check_options(request, start)
        self._request, self._start, self._plan, self._mapper = request, start, plan, mapper
        self._class_names = class_names
        # Beside ready-made ids, a field that has a value for each token is carried as such.
        self._keep = [name for name in request.keep if not (start.layout and name in start.layout.fields)]
        rules = KINDS[start.kind]
        self._learns_classes = rules.has_classes and request.classes is None and not class_names.names
        self._has_one_label = "labels" in rules.fields and rules.fields["labels"].is_scalar

    def learn(self, tokenizer: Tokenizer, other_splits: Plan, folder: Location) -> tuple[Schema, dict[str, Kept]]:
        request, start, layout = self._request, self._start, self._start.layout
        kind, classes = start.kind, request.classes or None
        check = (
            self._trial(tokenizer, folder).check
            if self._learns_classes and request.on_error == "skip" and not layout
            else None
        )
        survey = Survey(self._keep, layout.untyped if layout else (), check=check)
        may_lose_a_class = start.numbering == "given" and self._has_one_label and may_name_signs(classes or ())
        if survey.kept or survey.dtypes or self._learns_classes or may_lose_a_class:
            self._fill(survey, self._plan)
        if may_lose_a_class:
            self._check_negatives(survey.labels)
        if self._learns_classes:
            others = Survey((), check=check)
            self._fill(others, other_splits)
            others.labels.merge(survey.labels)
            classes = self._classes_of(others.labels)
            if classes is None and self._has_one_label and others.labels.are_scores() and not request.task:
                kind = "regression"
            elif classes is None:
                self._check_negatives(survey.labels)
            else:
                classes = in_order_of_model(classes, classes_of_model(tokenizer.files))
        if KINDS[kind].has_classes and classes is None:
            classes = layout.recorded.classes if layout and layout.recorded else self._class_names.classes
        if classes is None and start.class_count:
            classes = tuple(map(str, range(start.class_count)))
        own = {**KINDS[kind].fields, **start.fields}
        own |= {name: own[name]._replace(dtype=dtype) for name, dtype in survey.dtypes.items()}
        own = _with_small_ids(own, tokenizer.vocab_size)
        kept = {name: Kept.choose(name, seen) for name, seen in survey.kept.items()}
        return Schema(kind, own | _kept_fields(kept, own), classes=classes, **tokenizer.token_facts), kept

    def as_in(self, base: Manifest) -> tuple[Schema, dict[str, Kept]]:
        """For more rows of that store."""
        start, found = self._start, base.recognised
        is_alike = (start.task, bool(start.has_messages)) == (found["task"], found["templated"])
        if not start.layout and (found.get("tokenized") or not is_alike):  # Ids were read as the store's kind.
            cause = f"these are {start.task} records, unlike the store's"
            raise DataError(cause, "Prepare them as a store of their own.")
        forms = found.get("kept", dict.fromkeys(self._keep, (None, SPELLINGS)))
        kept = {
            name: Kept(base.schema.fields[column_name(name)], form, tuple(spellings))
            for name, (form, spellings) in forms.items()
        }
        spelt = [name for name, one in kept.items() if one.has_spellings]
        survey = Survey(spelt, as_cells=any(one.form is None for one in kept.values()))
        has_numbers = self._learns_classes and base.schema.rules.has_classes and not base.schema.classes
        if survey.kept or has_numbers:
            self._fill(survey, self._plan)
        if has_numbers:
            self._check_negatives(survey.labels)
        return base.schema, kept | {name: kept[name].narrowed(seen) for name, seen in survey.kept.items()}

    def _trial(self, tokenizer: Tokenizer, folder: Location) -> ShardJob:
        """A job that takes any label, to show which records are bad for another reason."""
        start = self._start._replace(numbering="unsettled")
        schema = Schema(
            start.kind, {**KINDS[start.kind].fields, **start.fields}, classes=("",), **tokenizer.token_facts
        )
        return ShardJob(folder, Recipe(self._request, start, schema, {}, None), tokenizer, True)

    def _classes_of(self, labels: SeenLabels) -> tuple[str, ...] | None:
        classes = labels.classes(may_be_missing=self._has_one_label)
        joined = next(filter(_SEVERAL_TAGS.fullmatch, classes or ()), None)
        if joined and not self._request.task:
            remedy = (
                f"Keep one tag for each word or, to make a class of each such list, give --task {self._start.task}."
            )
            raise DataError(f"the tag {joined!r} is a list of several", remedy)
        return classes

    def _check_negatives(self, labels: SeenLabels) -> None:
        if self._has_one_label and not self._start.layout:  # Ready-made labels are stored as they are.
            labels.check_negatives(self._request.classes)

    def _fill(self, survey: Survey, plan: Plan) -> None:
        look = functools.partial(survey.of_shard, self._request, self._start)
        with contextlib.closing(self._mapper(look, plan)) as parts:
            for part in parts:
                survey.merge(part)


def _check_options(request: Request, start: Start) -> None:
    if request.classes and not KINDS[start.kind].has_classes:
        raise DataError(f"classes are given, but these are {start.task} records", "Leave them out.")
    is_plain_text = KINDS[start.kind].loss == "ids"
    wants_template = request.template_options or request.system is not None or (request.chat and is_plain_text)
    if wants_template and not start.has_messages:
        cause = f"a chat template or its options are given, but these {start.task} records use none"
        raise DataError(cause, "Leave them out.")
    if request.align and not start.layout:
        raise DataError("align is given, but these records hold no ready-made ids", "Leave it out.")
    own = encoder_for(start).options
    for name in ("stride", "step_separator"):
        if getattr(request, name) is not None and name not in own:
            raise DataError(f"{name} is given, but these {start.task} records have no use for it", "Leave it out.")
    if "stride" not in own:  # Such an encoder splits its records itself.
        check_rule(request.overflow, start.kind)


def _with_small_ids(fields: Mapping[str, Field], vocab_size: int) -> dict[str, Field]:
    """Labels stay signed, for -100."""
    dtype = "uint16" if vocab_size < UINT16_VOCABULARY else "int32"
    return {
        name: field._replace(dtype=dtype) if field.holds == "ids" and field.pad >= 0 else field
        for name, field in fields.items()
    }


def _kept_fields(kept: Mapping[str, Kept], own: Mapping[str, Field]) -> dict[str, Field]:
    fields = {column_name(name): one.field for name, one in kept.items()}
    if len(fields) < len(kept):
        raise DataError(f"two of the kept fields {tuple(kept)} would have one name", "Rename one.")
    if taken := {*own, ROW_FACTS, "attention_mask"} & fields.keys():
        raise DataError(f"the kept field {taken.pop()!r} has the name of one that the rows need", "Rename it.")
    if odd := [name for name in own if name == ROW_FACTS or column_name(name) != name]:
        remedy = "Rename it with letters, digits and _ alone."
        raise DataError(f"the field {odd[0]!r} has a value for each token, but a store can't use its name", remedy)
    return fields
