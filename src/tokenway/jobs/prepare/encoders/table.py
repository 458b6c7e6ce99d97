"""Which encoder takes which records."""

from __future__ import annotations

from typing import TYPE_CHECKING

from tokenway.core.errors import DataError, RowError
from tokenway.jobs.prepare.encoders import chats, questions, retrieval, sentences
from tokenway.jobs.prepare.encoders.base import Encoder
from tokenway.jobs.prepare.settings import Request, Start
from tokenway.sources.records import Records, TableRows, has_ids
from tokenway.sources.shapes.converter import as_record
from tokenway.sources.shapes.recognition import first_telling, recognise

if TYPE_CHECKING:
    from tokenway.jobs.prepare.encoders.tokenized import ReadyMade

_ENCODERS = (
    sentences.Documents,
    sentences.Sentences,
    sentences.Classified,
    sentences.Scored,
    sentences.SourceAndTarget,
    sentences.PrefixAndTarget,
    chats.Chats,
    chats.Judged,
    chats.Preferences,
    chats.Prompts,
    sentences.Tags,
    sentences.Spans,
    retrieval.Queries,
    questions.Choices,
    questions.AnsweredChoices,
    questions.Windows,
    sentences.Flags,
    sentences.Steps,
)
_BY_TASK = {str(encoder.task.name): encoder for encoder in _ENCODERS}


def encoder_for(start: Start) -> type[Encoder]:
    return _ready_made() if start.layout else _BY_TASK[start.task]


def start_of(records: Records, request: Request, kind: str | None) -> Start:
    """What the first of these records shows. `kind` is that of a store which is being added to."""
    if isinstance(records.values, TableRows) or (request.takes_ids and has_ids(records.values[0])):
        return _ready_made().start(records, request, kind)
    first = first_telling(records.values)
    try:
        shape = recognise(as_record(records.values[first], is_text=records.is_text), request)
        return _BY_TASK[shape.task].start(records.part(first, first + 1), shape.keys, request)
    except DataError as error:
        raise RowError(first, error.error if isinstance(error, RowError) else error) from None


def _ready_made() -> type[ReadyMade]:
    from tokenway.jobs.prepare.encoders.tokenized import ReadyMade  # Text need not load all that it does.

    return ReadyMade
