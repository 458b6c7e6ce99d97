"""What the words in a field's name suggest that it holds, where the name shows no role."""

from __future__ import annotations

import functools
import re
from collections.abc import Collection
from typing import Literal

from tokenway.sources.roles import is_row_id, plain_name

Likeness = Literal[
    "media",
    "a loss switch",
    "options",
    "tools",
    "code",
    "a passage",
    "a part of the record",
    "what the label is about",
    "a class",
    "a label",
    "a review of the label",
]

# A name's last word says what it is: `image_id` is an id, and `gold_passage` a passage. Plurals count too.
_BOOKKEEPING = (
    "id|uid|uuid|idx|index|key|hash|sha|version|date|time|timestamp|year|at|count|length|size|width|height|duration|"
    "split|keyword|title|domain|lang|language|license|licence|author|model|dataset|meta|metadata|info|header|parse|"
    "location|country|city|username|docid|qid|pid|pmid|guid|no|number|month|day|host|site|ext|extension"
)
_METADATA = f"{_BOOKKEEPING}|score|rating|prob|probability|type|category|tag|topic|subject"
# With one of these words anywhere in its name, a field measures or places a record, and is not its label.
_MEASURES = (
    "quality|edu|perplexity|ppl|loss|language|lang|num|len|token|word|char|byte|view|like|vote|page|line|chunk|"
    "turn|round|step|level|difficulty|temperature|seed|formatting|embedding|vector|created|updated|added|user|repo"
)
_PROVENANCE = "url|uri|path|filename|source|repo|dump|crawl|subset|corpus|license|licence|meta|metadata|seed"
_JUDGEMENTS = "label|class|sentiment|polarity|emotion|stance|intent|verdict|rating|star"
_FORMS_OF_LABEL = "id|index|name|text"
_VERDICTS = (
    "correct|correctness|safe|unsafe|helpful|helpfulness|harmful|accepted|thumb|rating|verdict|skip|exclude|ignore"
)
_EXPLANATIONS = "reason|rationale|explanation|exp|justification|cot"
_PLACES = "url|uri|link|path|file|filename|name"  # Metadata too, unless they are the places of media.
_MEDIA = "image|img|picture|photo|screenshot|pixel|audio|wav|video"
_SWITCHES = "loss|train|training|trainable|learn|mask|masked|weight|enable"
_LAST_WORDS: dict[Likeness, str] = {
    "options": "choice|option|opt|candidate|alternative|distractor|ending",
    "tools": "tool|toolset|function|api|plugin|call",
    "code": "code|program|sql",
    "a passage": "passage|context|ctx|paragraph|evidence|document|doc|article|story|background|support|hint|fact|"
    "knowledge|table|schema|body|persona",
    "a part of the record": "prompt|instruction|question|input|system|message|history|answer|response|reply|output|"
    "completion|solution|reasoning|rationale|explanation|thought|thinking|cot|claim|aspect|preferred|dispreferred|"
    "wrong|incorrect|role",
}
# Elsewhere these say nothing, or are metadata.
_LAST_WORDS_BESIDE_LABEL: dict[Likeness, str] = {
    "a part of the record": "title|headline|subject",
    "what the label is about": "word|span|term|phrase|entity|mention|aspect",
}
_ORIGINS = ("original", "orig", "seed")  # What a record was made from.


def is_metadata(name: str) -> bool:
    """Whether the name is that of an id, a date, a count, a place or the like."""
    return names_origin(name) or _is_one_of(_words(name)[-1], f"{_METADATA}|{_PLACES}")


def likeness_beside_label(name: str) -> Likeness | None:
    """What a field seems to hold where a label judges a text."""
    last = _words(name)[-1]
    return next((likeness for likeness, known in _LAST_WORDS_BESIDE_LABEL.items() if _is_one_of(last, known)), None)


@functools.lru_cache(maxsize=4096)
def names_label(name: str) -> bool:
    """As `coarse_label` and `class_id` do. A page's `quality_label` or `language_label` only describes it."""
    *others, last = _words(name)
    if others and _is_one_of(last, _FORMS_OF_LABEL):
        last = others.pop()
    return _is_one_of(last, _JUDGEMENTS) and not any(_is_one_of(word, f"{_MEASURES}|{_BOOKKEEPING}") for word in others)


@functools.lru_cache(maxsize=4096)
def may_be_learnt(name: str) -> bool:
    """Whether the name leaves open that the field is a label or an answer. Then its values decide."""
    first, last = _words(name)[0], _words(name)[-1]
    if _is_one_of(first, "category|topic") and _is_one_of(last, _FORMS_OF_LABEL):
        return True
    is_bookkeeping = _is_one_of(last, f"{_BOOKKEEPING}|{_PLACES}") or is_row_id(name)
    return not (is_bookkeeping or _has_word(name, f"{_MEASURES}|{_PROVENANCE}"))


def names_verdict(name: str) -> bool:
    """On an answer, as `is_correct` does."""
    return may_be_learnt(name) and _has_word(name, _VERDICTS)


def names_explanation(name: str) -> bool:
    return _has_word(name, _EXPLANATIONS)


def names_origin(name: str) -> bool:
    """What a record was made from, as `seed_data` does."""
    return _words(name)[0] in _ORIGINS


def names_prompt_or_answer(name: str) -> bool:
    """Or its length or place, as `prompt_len` and `response_start` do; but not its id."""
    parts = "prompt|prefix|context|query|question|instruction|completion|response|answer|assistant|target|output"
    return _has_word(name, parts) and not is_row_id(name)


def names_position(name: str) -> bool:
    return _has_word(name, "len|length|start|end|offset|boundary|position")


def shows_provenance(names: Collection[str]) -> bool:
    """Whether a record says where it is from, as a corpus's documents do, and many labelled sets too."""
    return any(_has_word(name, _PROVENANCE) and not _has_word(name, _MEDIA) for name in names)


def shows_pretraining(names: Collection[str]) -> bool:
    """Whether a record names the crawl or the seed that it came from, and counts its tokens."""
    return all(any(_has_word(name, known) for name in names) for known in ("crawl|dump|seed", "token"))


def names_split(name: str) -> bool:
    return _words(name)[-1] in ("split", "partition")


@functools.lru_cache(maxsize=4096)
def likeness_of(name: str) -> Likeness | None:
    """What a field seems to hold that could bear on training, however a dataset spells its name."""
    words = _words(name)
    if _has_word(name, _MEDIA) and not _is_one_of(words[-1], _METADATA):
        return "media"
    if is_metadata(name) or words == ["tool", "choice"]:
        return None
    if _has_word(name, _SWITCHES):
        return "a loss switch"
    if words[0] == "tool":
        return "tools"
    return next((likeness for likeness, known in _LAST_WORDS.items() if _is_one_of(words[-1], known)), None)


def is_lone_author(name: str, names: Collection[str]) -> bool:
    """Whether it is all that a record says of its text, ids aside."""
    return plain_name(name) == "author" and sum(not is_row_id(other) for other in names) == 2


def _words(name: str) -> list[str]:
    """Of a name in snake case or camel case, without a number or a letter that counts it."""
    words = re.findall(r"[A-Z][a-z][A-Z](?![A-Za-z])|[A-Z]{2,}(?![a-z])|[A-Za-z][a-z]+", name)  # As in CoT, SQL, word.
    return [word.lower() for word in words] or [""]


def _is_one_of(word: str, known: str) -> bool:
    return not {word, word.removesuffix("s")}.isdisjoint(known.split("|"))


def _has_word(name: str, known: str) -> bool:
    return any(_is_one_of(word, known) for word in _words(name))
