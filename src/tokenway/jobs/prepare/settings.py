"""All that decides what rows an input gives: what the caller asked for, and what was then learnt from the input."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, NamedTuple

from tokenway.core.files.checksums import digest
from tokenway.rows.fields import Field
from tokenway.rows.overflow import Rule
from tokenway.rows.schema import Schema
from tokenway.sources.options import ReadOptions
from tokenway.sources.shapes.kept import Kept
from tokenway.sources.shapes.labels import Numbering
from tokenway.text.chat.chat import History, TrainOn
from tokenway.text.tokenizer.tokenizer import Tokenizer

if TYPE_CHECKING:
    from tokenway.sources.tokenized.layout import Layout

LabelsAs = Literal["0-based", "1-based", "letter", "text", "classes", "multi-hot"]


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Request(ReadOptions):
    """The options on which the rows depend. `classes` is empty where labels must be numbers."""

    template_options: Mapping[str, object]
    system: str | None
    train_on: TrainOn
    history: History
    classes: tuple[str, ...] | None
    max_length: int | None
    overflow: Rule
    on_error: str
    labels_as: LabelsAs | None
    stride: int | None
    step_separator: str | None
    special_tokens: tuple[str, ...] | None

    def by_name(self, tokenizer: Tokenizer) -> dict[str, object]:
        """As a manifest records them."""
        options = {name: value for name, value in vars(self).items() if name != "takes_ids"}
        options |= {name: options[name] and options[name].fingerprint for name in ("where", "map")}
        return fingerprints(tokenizer) | options | {"special_tokens": sorted({*(self.special_tokens or ())})}


def fingerprints(tokenizer: Tokenizer) -> dict[str, object]:
    template = digest([tokenizer.definition.templates, tokenizer.definition.stop_ids])
    return {"tokenizer": tokenizer.fingerprint, "chat_template": template}


class Start(NamedTuple):
    """What the start of the input shows.

    Attributes:
        task: a name in `TASKS`.
        keys: the field that has each role.
        fields: those that the rows have beside their kind's own.
        has_messages: the records go through the chat template. None if no record of this task could.
        layout: where the records hold ready-made ids, what they hold.
        readings: the ways to read its labels that the whole input allows, where one record has several.
        class_count: where a row has a flag for each class, how many the input's numbers need.
        numbering: where its classes come from.
    """

    task: str
    kind: str
    keys: Mapping[str, str]
    fields: Mapping[str, Field]
    has_messages: bool | None = None
    layout: Layout | None = None
    readings: tuple[str, ...] = ()
    class_count: int = 0
    numbering: Numbering = "given"


class Recipe(NamedTuple):
    """What a worker needs to make rows of any part of the input."""

    request: Request
    start: Start
    schema: Schema
    kept: Mapping[str, Kept]  # By the name in `keep`.
    date: str | None  # For a template that asks; one for the whole job.
