"""The table of shapes: for each task, the fields that its records have, and how they are read."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Generic, Literal, NamedTuple, TypeVar

from tokenway.rows.kinds import KindName
from tokenway.sources.hints import shows_provenance
from tokenway.sources.options import ReadOptions
from tokenway.sources.records import Record
from tokenway.sources.roles import OPTIONAL_ROLES, is_row_id, lookup, plain_name
from tokenway.sources.shapes.annotations import read_spanned, read_tagged
from tokenway.sources.shapes.cells import Reading, Values, read_text, read_texts
from tokenway.sources.shapes.choices import read_choices
from tokenway.sources.shapes.exchanges import read_chat, read_exchange, read_judged, read_preference
from tokenway.sources.shapes.label_lists import FLAG, read_flagged, read_solution
from tokenway.sources.shapes.labels import read_classified, read_scored
from tokenway.sources.shapes.passages import read_passages
from tokenway.sources.shapes.retrieval import read_retrieval

TaskName = KindName | Literal["prompts"]
Canonical_co = TypeVar("Canonical_co", covariant=True)

# Corpora carry these as metadata, so they are surely labels only where the record holds little else.
WEAK_LABELS = {"category", "class", "quality", "intent", "sentiment", "score", "similarity"}


class Match(NamedTuple):
    """A record that fits a pattern: the field that has each role of the pattern, and the roles left over."""

    record: Record
    keys: Mapping[str, str]
    unused: set[str]
    options: ReadOptions


class Task(NamedTuple, Generic[Canonical_co]):
    """One shape of record.

    A pattern lists roles. `a|b` takes the first that is there, `a?` may be missing, and `a+` takes several fields.

    Attributes:
        read: makes the canonical record, which the task's encoder takes.
        patterns: those that need no flag.
        on_request: those that fit only where the caller names the task.
        doubt: gives another reading, where this one would leave out a field that the model probably should see.
        trusts_labels: if the caller names this task, even one of `WEAK_LABELS` is surely the label.
    """

    name: TaskName
    read: Callable[[Values, Reading], Canonical_co]
    patterns: Iterable[str] = ()
    on_request: Iterable[str] = ()
    doubt: Callable[[Match], str | None] = lambda match: None
    trusts_labels: bool = False


def _doubt_text(match: Match) -> str | None:
    has_answer = match.unused & {"target", "answer", "completion", "chosen", "rejected"}
    return "a task with a second field" if has_answer else None


def _doubt_label(match: Match) -> str | None:
    record, keys, _, options = match
    if len(keys) != 2 or options.fields.keys() & {"label", "score"}:
        return None
    _, label = keys.values()
    if plain_name(label) in ("sentiment", "intent", "class") and not shows_provenance(record):
        return None
    others = [key for key in record if not is_row_id(key) and key not in options.keep]
    return "text" if len(others) > 2 and plain_name(label) in WEAK_LABELS else None


def _doubt_judgement(match: Match) -> str | None:
    is_truth = type(lookup(match.record, match.keys["label"])) is bool
    return "classification" if "question" in match.keys and not is_truth else None


def _doubt_chat(match: Match) -> str | None:
    if "messages" in match.keys and match.unused & {"completion", "chosen", "rejected"}:
        return "a prompt with its completion"
    if "question" in match.keys and "text" in match.unused:
        return "a question about its text (--field input=NAME)"
    if match.keys.keys() == {"input", "answer"} and isinstance(lookup(match.record, match.keys["answer"]), int | float):
        return "classification"
    return "retrieval" if "negative" in match.unused else None


def _doubt_summary(match: Match) -> str | None:
    """Beside `text`, a `target` is as often a class."""
    return "classification" if "text" in match.keys and plain_name(match.keys["target"]) == "target" else None


def _doubt_retrieval(match: Match) -> str | None:
    """In sentence-transformers' labelled pairs and lists, the column `positive` holds negatives too."""
    has_negatives = any(role.startswith("negative") for role in match.keys)
    is_graded = match.unused & {"label", "labels", "score", "spans"} or "scores" in match.keys
    return "passages that its label or score judges" if is_graded and not has_negatives else None


_ASKED = "prompt|instruction|question"
_CONTEXT = " ".join(f"{role}?" for role in OPTIONAL_ROLES)
_SOURCE_AND_TARGET = "source|text|input|question|prompt target|answer|completion"
_NEGATIVES = "negative+? prompt? scores? positive_scores? negative_scores?"
_WITH_CHOICES = [f"input|text? {_ASKED} choices|choice+", "text|input choices|choice+"]
_CHAT = "messages system? tools? template_options?"

PREFERENCE = Task(
    "preference",
    read_preference,
    [
        f"chosen rejected {_ASKED}|messages? {_CONTEXT}",
        f"completion|answer rejected {_ASKED}|messages {_CONTEXT}",
        f"rejected {_CHAT}",
    ],
)
KTO = Task(
    "kto",
    read_judged,
    [f"label {_CHAT}", f"{_ASKED} completion|answer label {_CONTEXT}"],
    doubt=_doubt_judgement,
)
CHAT = Task(
    "chat",
    read_chat,
    [_CHAT, f"{_ASKED} completion|answer {_CONTEXT}", "input answer system?", f"{_ASKED} answers tools system?"],
    on_request=["input|source|text answer|target|completion system?"],
    doubt=_doubt_chat,
)
TAGGING = Task("tagging", read_tagged, ["tokens tags|label"])
SPANS = Task("spans", read_spanned, ["text spans"])
CLASSIFICATION = Task(
    "classification",
    read_classified,
    ["question text|input label", "text text_pair? label"],
    on_request=["question answer label", "text text_pair? target|score"],
    doubt=_doubt_label,
    trusts_labels=True,
)
REGRESSION = Task(
    "regression",
    read_scored,
    ["text text_pair? score"],
    on_request=["text text_pair? label|target"],
    doubt=_doubt_label,
    trusts_labels=True,
)
SEQ2SEQ = Task("seq2seq", read_texts, ["source|text target"], on_request=[_SOURCE_AND_TARGET], doubt=_doubt_summary)
SENTENCES = Task("sentences", read_texts, ["text text_pair"], on_request=["text"])
TEXT = Task("text", read_text, ["text"], doubt=_doubt_text)
RETRIEVAL = Task(
    "retrieval",
    read_retrieval,
    [f"query|question positive+ {_NEGATIVES}"],
    on_request=[f"query|question answer|text|input {_NEGATIVES}", f"text positive+|text_pair {_NEGATIVES}"],
    doubt=_doubt_retrieval,
)
MULTIPLE_CHOICE = Task(
    "multiple_choice",
    read_choices,
    [*(f"{pattern} answer|answers|label|target" for pattern in _WITH_CHOICES), "input? question answers label"],
)
CHOICES = Task("choices", read_choices, on_request=_WITH_CHOICES)
QUESTION_ANSWERING = Task(
    "question_answering",
    read_passages,
    [
        "question input|text answer|answers answer_start id? is_impossible?",
        "question input|text answers id? is_impossible?",
        "paragraphs",
        "input qas",
    ],
)
MULTI_LABEL = Task(
    "multi_label",
    read_flagged,
    ["question text labels", "text text_pair? labels", f"text text_pair? {FLAG}+"],
    on_request=["text text_pair? label|tags|target"],
    doubt=_doubt_label,
    trusts_labels=True,
)
STEPWISE = Task("stepwise", read_solution, [f"{_ASKED} completions labels"])
PREFIX_LM = Task("prefix_lm", read_texts, on_request=[_SOURCE_AND_TARGET])
PROMPTS = Task("prompts", read_exchange, on_request=[f"{_ASKED}|messages {_CONTEXT}"])

# A record is tried on them in this order.
_IN_ORDER: tuple[Task[object], ...] = (
    *(PREFERENCE, MULTIPLE_CHOICE, QUESTION_ANSWERING, STEPWISE, KTO, CHAT, TAGGING, SPANS),
    *(MULTI_LABEL, CLASSIFICATION, REGRESSION),
    *(SEQ2SEQ, SENTENCES, TEXT, RETRIEVAL, PREFIX_LM, PROMPTS, CHOICES),
)
TASKS: dict[str, Task[object]] = {task.name: task for task in _IN_ORDER}
