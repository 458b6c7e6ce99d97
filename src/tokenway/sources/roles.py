"""What a field's name says of it. Readers find a header and choose columns by this, and shapes recognise records."""

from __future__ import annotations

import functools
import re
from collections.abc import Collection, Mapping
from typing import Literal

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
]

# A name's last word says what it is: `image_id` is an id, and `gold_passage` a passage. Plurals count too.
_BOOKKEEPING = (
    "id|uid|uuid|idx|index|key|hash|sha|version|date|time|timestamp|year|at|count|length|size|width|height|duration|"
    "split|keyword|title|domain|lang|language|license|licence|author|model|dataset|meta|metadata|info|header|parse|"
    "location|country|city|username|docid|qid|pid|pmid|guid|no|number"
)
_METADATA = f"{_BOOKKEEPING}|score|rating|prob|probability|type|category|tag|topic|subject"
# With one of these words anywhere in its name, a field measures or places a record, and is not its label.
_MEASURES = (
    "quality|edu|perplexity|ppl|loss|language|lang|num|len|token|word|char|byte|view|like|vote|page|line|chunk|"
    "turn|round|step|level|difficulty|temperature|seed|formatting|embedding|vector|created|updated|added|user|repo"
)
_PROVENANCE = "url|uri|path|filename|repo|dump|crawl|source|subset|corpus|license|licence|meta|metadata|seed"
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


@functools.lru_cache(maxsize=4096)
def plain_name(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().lower())


def role_of(name: str) -> str | None:
    name = plain_name(name)
    derived = _PASSAGES.fullmatch(name) or _SIDE.fullmatch(name)
    return _ROLE_OF.get(derived[1] if derived else name)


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
    """Whether a record says where it is from, as a corpus's documents do. Its other fields then only describe it."""
    return any(_has_word(name, _PROVENANCE) and not _has_word(name, _MEDIA) for name in names)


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


def has_only_source(names: Collection[str]) -> bool:
    """To show its provenance. Labelled sets that were gathered from several places have that much too."""
    return not shows_provenance([name for name in names if plain_name(name) != "source"])


def _words(name: str) -> list[str]:
    """Of a name in snake case or camel case, without a number or a letter that counts it."""
    words = re.findall(r"[A-Z][a-z][A-Z](?![A-Za-z])|[A-Z]{2,}(?![a-z])|[A-Za-z][a-z]+", name)  # As in CoT, SQL, word.
    return [word.lower() for word in words] or [""]


def _is_one_of(word: str, known: str) -> bool:
    return not {word, word.removesuffix("s")}.isdisjoint(known.split("|"))


def _has_word(name: str, known: str) -> bool:
    return any(_is_one_of(word, known) for word in _words(name))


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
        wanted |= dict.fromkeys(("targets", "outputs", "output_text"), "answer")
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
