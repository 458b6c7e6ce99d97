"""A query with its positive and negative passages, as sentence-transformers and FlagEmbedding keep them."""

from __future__ import annotations

import re
from typing import NamedTuple

from tokenway.core.errors import DataError, brief
from tokenway.rows.fields import Field
from tokenway.sources.hints import is_metadata
from tokenway.sources.shapes.cells import Reading, Values, as_text, parsed
from tokenway.sources.shapes.labels import clean_score

SCORE_FIELDS = {
    "positive_score": Field("float32", "one", is_extra=True),
    "negative_scores": Field("float32", "list", "negative", is_extra=True),
}

_LIST_OF_TEXTS = re.compile(r"""\s*\[\s*(["'].*["']\s*)?\]\s*""", re.DOTALL)


class Retrieval(NamedTuple):
    """A query, at least one positive and any number of negatives.

    Attributes:
        scores: a teacher's, if the record has them: one for each positive, and then one for each negative.
    """

    query: str
    positives: list[str]
    negatives: list[str]
    scores: list[float] | None


def read_retrieval(values: Values, reading: Reading) -> Retrieval:
    """A `prompt` goes straight before the query, as FlagEmbedding puts it by default."""
    role = next(iter(values))
    query = as_text(values.pop(role), "query")
    prompt = as_text(values.pop("prompt", ""), "prompt")
    score_lists = {role: values.pop(role) for role in list(values) if role.endswith("scores")}
    positives: list[str] = []
    negatives: list[str] = []
    for role, value in values.items():
        passages = negatives if role.startswith("negative") else positives
        passages += _passages(value, role, reading)
    if not query.strip() or not positives:
        raise DataError(f"the record has no {'query' if positives else 'positive'}", "Add one, or remove the record.")
    return Retrieval(prompt + query, positives, negatives, _scores(score_lists, len(positives), len(negatives)))


def _passages(value: object, role: str, reading: Reading) -> list[str]:
    if reading.are_cells and type(value) is str and _LIST_OF_TEXTS.fullmatch(value):
        value = parsed(value, f"list in {role}")
    if not isinstance(value, list):
        text = _passage(value, role)
        return [text] if text.strip() else []  # A table's way to give a row fewer passages.
    texts = [item if type(item) is str else _passage(item, role) for item in value]
    if not all(map(str.strip, texts)):
        raise DataError(f"the list in {role} holds an empty passage", "Remove it, and its score if it has one.")
    return texts


def _passage(value: object, role: str) -> str:
    """Tevatron's and DPR's are objects. A title goes before its text, with a space, as Tevatron puts it."""
    if not isinstance(value, dict) or "text" not in value:
        return as_text(value, role)
    if others := [key for key in value if key not in ("text", "docid") and value[key] and not is_metadata(key)]:
        raise DataError(f"a passage in {role} has {brief(others)}", "Give it only a text, a title and ids or scores.")
    text = as_text(value["text"], role)
    return f"{as_text(value['title'], 'title')} {text}" if value.get("title") else text


def _scores(lists: Values, positives: int, negatives: int) -> list[float] | None:
    given = {role: value for role, value in lists.items() if value not in ("", [])}
    if not given:
        return None
    if "scores" in given:
        if len(given) > 1:
            raise DataError(f"the record has both {' and '.join(given)}", "Give the scores in one way.")
        return _numbers(given["scores"], "scores", positives + negatives)
    return [
        *_numbers(given.get("positive_scores", []), "positive scores", positives),
        *_numbers(given.get("negative_scores", []), "negative scores", negatives),
    ]


def _numbers(value: object, role: str, count: int) -> list[float]:
    value = parsed(value, f"list of {role}")
    numbers = value if isinstance(value, list) else [value]
    if len(numbers) != count:
        raise DataError(f"the {role} are {brief(value)}, for {count} passages", "Give one for each passage.")
    try:
        return list(map(clean_score, numbers))
    except DataError:
        raise DataError(f"the {role} are {brief(value)}", "Give finite numbers.") from None
