"""The role that a field's name shows. By this, readers find a header and its columns, and shapes know records."""

from __future__ import annotations

import functools
import re
from collections.abc import Collection, Mapping

from tokenway.sources.options import ReadOptions

# Each role that a field can have, with the other names that show it.
ROLES = {
    "text": ("sentence", "sentence1", "text1", "text_a", "premise", "question1", "#1_string", "content", "document"),
    "text_pair": ("sentence2", "text2", "text_b", "hypothesis", "question2", "#2_string"),
    "label": ("labels", "gold_label", "kto_tag", "is_duplicate", "category", "class", "quality", "intent", "sentiment"),
    "score": ("similarity",),
    "messages": ("conversations", "conversation", "contents"),
    "tools": ("functions",),
    "system": ("system_prompt", "system_message", "system_instruction", "systeminstruction"),
    "template_options": ("chat_template_kwargs",),
    "history": (),
    "instruction": (),
    "input": ("context",),
    "prompt": (),
    "query": ("anchor",),  # A field named `query` has the wider role below, which retrieval takes too.
    "question": ("query", "problem"),
    "completion": (),
    "answer": ("output", "response", "solution"),
    "chosen": ("preferred_output",),
    "rejected": ("non_preferred_output",),
    "source": ("src", "article", "dialogue"),
    "target": ("tgt", "summary", "highlights"),
    "translation": (),
    "tokens": ("words",),
    "tags": ("ner_tags",),
    "spans": ("entities",),
    "positive": ("pos", "positives"),
    "negative": ("neg", "negatives", "hard_negative", "hard_negatives", "hard_neg"),
    "positive_scores": ("pos_scores",),
    "negative_scores": ("neg_scores",),
    "scores": (),
    "choices": ("options", "endings"),
    "answers": (),
    "answer_start": (),
    "completions": (),
}
OPTIONAL_ROLES = ("input", "system", "history", "tools", "template_options")

_ROLE_OF = {name: role for role, names in ROLES.items() for name in (role, *names)}
_PASSAGES = re.compile(r"(positive|negative|pos|neg|hard_negative)(?:_?\d+|_(?:passage|ctx|context|doc|document)s?)")
_SIDE_FORMS = "messages?|conversations?|response|answer|completion|output|text"
_SIDE = re.compile(rf"(?:(?:{_SIDE_FORMS})_)?(chosen|rejected)(?:_(?:{_SIDE_FORMS}))?")
# These are common labels too, so they are a column's name only where a query and a passage meet.
_QUERY_ROLES = {"query", "question"}
_PASSAGE_ROLES = {"positive", "negative", "positive_scores", "negative_scores", "scores"}
_CHOICE = re.compile(r"(?:choice|option|ending|answer|sol|op)_?(?:\d{1,2}|[a-j])")
_LETTERS = set("abcdefghij")
# These names mean other things elsewhere, so they have a role only beside choices, or beside answers in a passage.
_BESIDE_CHOICES = {
    **dict.fromkeys(("ctx", "goal", "sent2", "question_stem", "questions"), "question"),
    **dict.fromkeys(("sent1", "article", "passage"), "input"),
    **dict.fromkeys(("answerkey", "answer_key", "correct", "correct_option", "cop"), "answer"),
}
_BESIDE_ANSWERS = {"passage": "input", "id": "id", "is_impossible": "is_impossible"}
_WITHOUT_TEXT = {"paragraphs": "paragraphs", "qas": "qas"}
_INPUT_ROLES = {
    "text",
    "messages",
    "instruction",
    "prompt",
    "query",
    "question",
    "input",
    "chosen",
    "tokens",
    "choices",
}
_OUTPUT_ROLES = {"answer", "answers", "completion", "target", "chosen", "positive", "label"}
_WRITINGS = "review|comment|tweet|post|email|sms|message|story|claim|statement|utterance|code"
_TEXT_STAND_IN = re.compile(rf"({_WRITINGS})(_?(text|body|content))?|(raw|full|document|article)_?(text|content)")
_ID = re.compile(r"(.*_)?(id|idx|index)|unnamed:_0|")


@functools.lru_cache(maxsize=4096)
def plain_name(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().lower())


def role_of(name: str) -> str | None:
    name = plain_name(name)
    derived = _PASSAGES.fullmatch(name) or _SIDE.fullmatch(name)
    return _ROLE_OF.get(derived[1] if derived else name)


def roles_among(names: Collection[str]) -> dict[str, str | None]:
    """The role of each of a record's fields, which for some depends on the others."""
    plain = {name: plain_name(name) for name in names}
    roles = set(map(role_of, names))
    choices = [name for name in plain.values() if _CHOICE.fullmatch(name)]
    if {"a", "b"} <= {*plain.values()} and "question" in roles:
        choices = choices or [name for name in plain.values() if name in _LETTERS]
    special = {} if "text" in roles else dict(_WITHOUT_TEXT)
    if len(choices) > 1:
        special |= dict.fromkeys(choices, "choice")
    if len(choices) > 1 or "choices" in roles or "answerkey" in plain.values():
        special |= _BESIDE_CHOICES
    elif roles & {"answers", "answer_start"}:
        special |= _BESIDE_ANSWERS
    return {name: special.get(plain[name]) or role_of(name) for name in names}


def stand_ins(names: Collection[str], options: ReadOptions) -> dict[str, str]:
    """The fields whose names are too loose to have a role, but for a record that has no other field for it."""
    own = {name: role for name, role in roles_among(names).items() if role and plain_name(name) != "source"}
    roles = {*own.values(), *options.fields}
    given = {*given_names(names, options), *own}
    free = {name: plain_name(name) for name in names if name not in given}
    wanted: dict[str, str] = {}
    if roles.isdisjoint({*_INPUT_ROLES, "source"}):
        wanted |= {plain: "text" for plain in free.values() if _TEXT_STAND_IN.fullmatch(plain)}
        wanted |= {"inputs": "input", "input_text": "input", "source_text": "source"}
    elif "question" in roles and roles.isdisjoint({"text", "input"}):
        wanted["passage"] = "input"
    if roles.isdisjoint(_OUTPUT_ROLES):
        wanted |= dict.fromkeys(("targets", "outputs", "output_text", "generated_solution"), "answer")
        wanted["target_text"] = "target"
        if "source" in roles:
            wanted["abstract"] = "target"
    return {name: wanted[plain] for name, plain in free.items() if plain in wanted}


def is_row_id(name: str) -> bool:
    return bool(_ID.fullmatch(plain_name(name)))


def given_names(names: Collection[str], options: ReadOptions) -> list[str]:
    """Those of a record's fields that the caller named, or named something inside."""
    paths = (*options.fields.values(), *options.keep)
    given = {plain_name(part) for path in paths for part in (path, path.partition(".")[0])}
    return [name for name in names if plain_name(name) in given]


def usable_names(names: Collection[str], options: ReadOptions) -> list[str]:
    """Those of a record's fields that have a role, or that the caller named."""
    role_by_name = roles_among(names) | stand_ins(names, options)
    roles = {*role_by_name.values(), *options.fields}
    unusable: set[str | None] = {None}
    if not (roles & _QUERY_ROLES or (options.task and "text" in roles)):
        unusable |= _PASSAGE_ROLES
    if not (roles & _PASSAGE_ROLES or options.task):
        unusable.add("query")
    given = given_names(names, options)
    return [name for name in names if role_by_name[name] not in unusable or name in given]


def lookup(record: object, path: str) -> object:
    """A field, whatever its case, or with dots a field or a list's item inside one; None where there is none."""
    if isinstance(record, list):
        index, _, inner = path.partition(".")
        if not re.fullmatch(r"-?\d{1,9}", index) or not -len(record) <= int(index) < len(record):
            return None
        return lookup(record[int(index)], inner) if inner else record[int(index)]
    if not isinstance(record, dict | Mapping):
        return None
    if path in record:
        return record[path]
    by_name = {plain_name(key): value for key, value in record.items()}
    if plain_name(path) in by_name or "." not in path:
        return by_name.get(plain_name(path))
    outer, inner = path.split(".", 1)
    return lookup(by_name.get(plain_name(outer)), inner)
