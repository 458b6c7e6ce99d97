"""Refusing a field that a record's shape has no use for, where it may bear on what is trained."""

from __future__ import annotations

import itertools
import re
import shlex
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from tokenway.core.errors import DataError, brief
from tokenway.sources.hints import (
    Likeness,
    is_lone_author,
    is_metadata,
    likeness_beside_label,
    likeness_of,
    may_be_learnt,
    names_explanation,
    names_label,
    names_origin,
    names_split,
    names_verdict,
    shows_pretraining,
    shows_provenance,
)
from tokenway.sources.options import ReadOptions
from tokenway.sources.records import Record
from tokenway.sources.roles import is_row_id, lookup, plain_name, role_of
from tokenway.sources.shapes.cells import Values, as_number, is_prose
from tokenway.sources.shapes.exchanges import ends_unanswered
from tokenway.sources.shapes.label_lists import FLAG, as_flag
from tokenway.sources.shapes.tasks import WEAK_LABELS

_ANSWERS = {"answer", "answers", "completion", "completions", "target", "chosen", "rejected", "positive", "negative"}
_LABELS = {"label", "labels", "spans"}
_CHOICES = {"choices", "choice_1"}
_QUESTIONS = {"prompt", "instruction", "question"}
_INPUTS = {*_QUESTIONS, "text", "source", "input"}
_DESCRIBING = {"score", "scores", "positive_scores", "negative_scores", "tags", "tokens", "id"}
_ROLE_FOR: dict[Likeness | None, str] = {"options": "choices", "tools": "tools"}
_MARKUP = ("role", "from", "type")
_NEVER_NEUTRAL = re.compile("mask|enable", re.IGNORECASE)  # Any other switch changes nothing when it is on.
_SPLIT = re.compile("train|test|val|dev|eval", re.IGNORECASE)
_LETTERED = re.compile(r"\(?A[).:] .*\bB[).:] ", re.DOTALL | re.IGNORECASE)
_PLACE_OR_ID = re.compile(r"\w+://\S+|\d{4}-\d\d-\d\d.*|(?=.*\d)\S{16,}|\D{0,8}\d{4,}\S*")
_FINAL_ANSWER = re.compile("(expected|final)_answer")  # The last line of a worked solution.
_REVIEWS = ("accept", "reject", "ignore")  # What a labelling tool, such as Prodigy, records of each label.
_LARGEST_LABEL = 100
_LONGEST_SENTENCE = 200
_NOT_WORDS = re.compile(r"[\W_]+")


class UnusedFieldError(DataError):
    """A question about the whole input, which skipping bad records does not answer."""


class Spare(NamedTuple):
    """An unused field whose value must be looked at, with what its name says.

    Attributes:
        may_judge: it could be a text's label or a verdict on an answer, whatever its name.
    """

    name: str
    role: str | None
    likeness: Likeness | None
    may_judge: bool


def spare_fields(
    record: Record, keys: Mapping[str, str], roles: Mapping[str, str], options: ReadOptions
) -> tuple[Spare, ...]:
    """Those that may matter, among the record's fields and those beside a used one inside it.

    Args:
        keys: the used field of each role.
        roles: the role of each field that has one.
    """
    settled = {plain_name(name) for name in (*keys.values(), *options.keep, *options.ignore)}
    settled |= {path.rsplit(".", depth)[0] for path in settled for depth in range(path.count(".") + 1)}
    setting = _Setting(record, keys, roles, options)
    fields = record | inner_fields(record, options.fields.values())
    unused = {name: value for name, value in fields.items() if value is not None and plain_name(name) not in settled}
    classes = [Spare(name, None, likeness, False) for name in unused if (likeness := setting.class_likeness(name))]
    return (*filter(None, itertools.starmap(setting.spare, unused.items())), *classes)


class _Setting:
    """What a record's used fields say of its others."""

    def __init__(self, record: Record, keys: Mapping[str, str], roles: Mapping[str, str], options: ReadOptions) -> None:
        self._record, self._keys, self._roles, self._options = record, keys, roles, options
        self._is_plain_text = keys.keys() == {"text"}
        # A corpus says where its documents are from. Without that, a text's other fields may be what is to be learnt.
        self._is_corpus = self._is_plain_text and bool(options.task or shows_provenance(record))
        self._is_surely_text = self._is_corpus and bool(role_of(keys["text"]) or "text" in options.fields)
        self._is_labelled = {"text", "label"} <= keys.keys()
        self._used_stems = set(map(_unnumbered, keys.values()))
        self._other_stems = Counter(map(_unnumbered, record.keys() - keys.values()))

    def class_likeness(self, name: str) -> Likeness | None:
        """What it is if its value fits: one more column of 0 and 1, or the label of what seems to be plain text."""
        if any(role.startswith(FLAG) for role in self._keys):
            return None if is_row_id(name) else "a class"
        if not self._is_plain_text or self._options.task or shows_pretraining(self._record):
            return None
        is_unknown = self._is_corpus and may_be_learnt(name) and not (role_of(name) or names_label(name))
        return "a label" if is_unknown or is_lone_author(name, self._record) else None

    def spare(self, name: str, value: object) -> Spare | None:
        is_inner = name not in self._record
        own_name = name.rpartition(".")[2] if is_inner else name
        if plain_name(name) == "score" and self._keys.keys() & {"answer", "completion"}:
            return None if self._options.task or shows_provenance(self._record) else Spare(name, None, None, True)
        role = self._role(name, own_name)
        if role == "answer" and value in _REVIEWS and self._keys.keys() & {*_LABELS, "tags"}:
            return Spare(name, None, "a review of the label", False)
        is_settled = role and _is_settled(role, name, self._record, self._keys, self._options)
        if is_settled or self._only_describes(own_name, value):
            return None
        likeness = self._likeness(name, own_name, value)
        is_a_note = self._is_surely_text or is_metadata(name) or (self._is_corpus and not may_be_learnt(name))
        may_be_prose = isinstance(value, str | list | dict) and not (is_inner or is_a_note)
        may_judge = not (self._is_corpus or is_inner or self._options.task) and _may_judge(name, self._keys)
        if role or likeness or may_be_prose or may_judge or names_split(name):
            return Spare(name, role, likeness, may_judge)
        return None

    def _role(self, name: str, own_name: str) -> str | None:
        if plain_name(own_name) in ("source", "src"):  # Mostly where the record came from.
            return None
        if self._is_plain_text and names_label(own_name):
            return "label"
        return self._roles.get(name) if name in self._record else role_of(own_name)

    def _only_describes(self, name: str, value: object) -> bool:
        if plain_name(name) in WEAK_LABELS:
            return True
        if plain_name(self._keys.get("answer", "")).endswith("solution") and _FINAL_ANSWER.fullmatch(plain_name(name)):
            return True
        if self._is_plain_text:
            return _describes_page(name, value) or (self._is_surely_text and likeness_of(name) == "a passage")
        learns_class = self._is_labelled or not _CHOICES.isdisjoint(self._keys)
        return learns_class and names_explanation(name)  # It gives the class away, so it is no input.

    def _likeness(self, name: str, own_name: str, value: object) -> Likeness | None:
        if self._is_labelled and (likeness := likeness_beside_label(own_name)):
            return likeness
        if likeness := likeness_of(own_name):
            return likeness
        if _unnumbered(name) in self._used_stems:  # As `sentence3` is, beside `sentence1`.
            return "a part of the record"
        has_siblings = self._other_stems[_unnumbered(name)] > 1 and isinstance(value, str)  # As `alt1` and `alt2`.
        return "options" if has_siblings and may_be_learnt(name) and not self._is_corpus else None


def _may_judge(name: str, keys: Collection[str]) -> bool:
    """Where nothing else is the label. Whole chats carry many flags of no account, so there the name must say so."""
    roles = set(keys)
    if roles & {"label", "rejected", "answer_start", *_CHOICES}:
        return False
    if "messages" in roles:
        return names_verdict(name)
    if roles & {"answer", "completion"}:
        return names_verdict(name) or (may_be_learnt(name) and not is_metadata(name))
    return roles <= {"text", "text_pair"} and may_be_learnt(name)


def inner_fields(record: Record, paths: Collection[str]) -> Record:
    """By their paths, all the fields of the objects that these paths reach into."""
    parents = {path.rpartition(".")[0]: None for path in paths if "." in path and path not in record}
    objects = {parent: lookup(record, parent) for parent in parents}
    return {
        f"{parent}.{key}": value
        for parent, inner in objects.items()
        if isinstance(inner, dict)
        for key, value in inner.items()
    }


def check_spare(record: Record, spares: Collection[Spare], values: Values) -> None:
    """`values` are the used ones. An empty field is no loss, nor is one that only repeats those."""
    found = {}
    for spare in spares:
        value = record[spare.name] if spare.name in record else lookup(record, spare.name)
        if why := _why_it_matters(spare, value, values):
            found[spare] = why
    if found and _is_assembled(record, spares, values):
        found = {spare: why for spare, why in found.items() if not _is_working_material(spare, record)}
    if not found:
        return
    names = [spare.name for spare in found]
    listed = shlex.quote(",".join(names))
    remedy = f"To do without it, add --ignore {listed} (ignore={names}); to carry it along, --keep {listed}"
    first = next(iter(found))
    if first.likeness == "a review of the label":
        accepted = f"where=lambda record: record[{first.name!r}] == 'accept'"
        remedy = f"Keep only the accepted records, with {accepted} (--where FILE.py:NAME). {remedy}"
    elif role := _free_role(first, lookup(record, first.name), values):
        remedy += f"; to use it, --field {shlex.quote(f'{role}={first.name}')}"
    elif first.likeness == "a part of the record":
        remedy += "; to use it, give it a role with --field ROLE=NAME"
    if first.likeness == "a label":
        remedy += ". If these are plain texts, give --task text"
    by_reason: dict[str, list[str]] = {}
    for spare, why in found.items():
        by_reason.setdefault(why, []).append(brief(spare.name))
    unused = " and ".join(f"{', '.join(group)} ({why})" for why, group in by_reason.items())
    cause = f"these records have no use for {unused}, which may bear on what is trained"
    raise UnusedFieldError(cause, f"{remedy}.")


def _is_assembled(record: Record, spares: Collection[Spare], values: Values) -> bool:
    """Whether the record's messages are a finished chat that was made from its own question."""
    messages = values.get("messages")
    if not isinstance(messages, list) or not messages or ends_unanswered(messages):
        return False
    questions = [(spare, lookup(record, spare.name)) for spare in spares if spare.role in _QUESTIONS]
    return any(question and _is_repeat(spare, question, values) for spare, question in questions)


def _is_working_material(spare: Spare, record: Record) -> bool:
    """A reference answer, or the samples that a chat's answer was picked from."""
    is_plain_list = isinstance(record.get(spare.name), list) and not (spare.role or spare.likeness)
    return is_plain_list or plain_name(spare.name) in ("answer", "solution")


def check_split(record: Record, spares: Collection[Spare], first_splits: dict[str, str]) -> None:
    """Rows of several splits must not be joined unasked. `first_splits` remembers each field's first."""
    for name, *_ in spares:
        split = record.get(name)
        if isinstance(split, str) and _SPLIT.match(split) and names_split(name):
            first = first_splits.setdefault(name, split)
            if split != first:
                flag = shlex.quote(name)
                remedy = f"To join them, add --ignore {flag}; to tell them apart in the store, --keep {flag}."
                raise UnusedFieldError(f"{brief(name)} names several splits: {brief(first)} and {brief(split)}", remedy)


def _unnumbered(name: str) -> str:
    return re.sub(r"(_[a-j]|[_\d]+)$", "", plain_name(name))


def _describes_page(name: str, value: object) -> bool:
    """Beside plain text: a link to its picture, or a model's loss on it."""
    name = plain_name(name)
    return name.endswith(("url", "urls")) or (name.endswith("loss") and isinstance(value, float))


def _is_settled(role: str, name: str, record: Record, keys: Mapping[str, str], options: ReadOptions) -> bool:
    """Whether a field that has a role is surely not wanted."""
    if role == "tags" and keys.keys() == {"text"}:
        return bool(options.task) or shows_provenance(record)
    if role in _DESCRIBING or role in options.fields:
        return True
    if role == "answer" and role in keys:  # Beside a solution, which must hold it.
        return False
    if options.task and role in _ANSWERS | _LABELS:  # The task says what is learnt.
        return True
    if "messages" in keys and role == "prompt":  # With an id of its own, it is what the chat was grown from.
        return f"{name}_id" in record
    if keys.keys() == {"text"} and role == "prompt":  # Beside its seed, it is what the text was generated from.
        return any(map(names_origin, record))
    is_reference = role == "answer" and {"chosen", "rejected"} <= keys.keys()
    is_of_words = role in ("positive", "spans") and "tokens" in keys  # Parts of speech, or the tags spelt out.
    return is_reference or is_of_words


def _why_it_matters(spare: Spare, value: object, values: Values) -> str | None:
    _, role, likeness, may_judge = spare
    if type(value) is str and not (role or likeness or may_judge) and value.isascii() and value.isalnum():
        return None  # One word, as most such fields are.
    if value in ("", [], {}, "[]"):
        return None
    if likeness == "code" and " " not in str(value):  # Such as a language's or a country's.
        return None
    if likeness == "a class":
        return None if as_flag(value) is None else f"it looks like {likeness}"
    if likeness == "a review of the label":
        return None if value == "accept" else f"it looks like {likeness}"
    if likeness == "a label":
        return f"it looks like {likeness}" if _is_label(spare.name, value, values) else None
    if likeness == "a loss switch":
        is_on = as_number(value) == 1 and not _NEVER_NEUTRAL.search(spare.name)
        return None if is_on else "it looks like a loss switch"
    why = f"it could be the {role}" if role else likeness and f"it looks like {likeness}"
    if role in _LABELS:
        return None if value in values.values() else why
    if may_judge and not why and _is_judgement(value, values):
        return "it looks like a label" if "text" in values else "it looks like a verdict on the answer"
    why = why or _form_of(spare.name, value, values)
    if not why or (role not in _ANSWERS and isinstance(as_number(value), int | float)):  # A count, or a flag.
        return None
    can_repeat = likeness not in ("media", "what the label is about")  # The text holds those, but they add to it.
    return None if can_repeat and _is_repeat(spare, value, values) else why


def _is_judgement(value: object, values: Values) -> bool:
    """True, false or a small number. Of a text, also any list or short string that is no id, date or place."""
    number = as_number(value)
    if isinstance(number, int | float):
        return abs(number) <= _LARGEST_LABEL
    if "text" not in values:
        return isinstance(value, str) and value.lower() in ("true", "false")
    if isinstance(value, str) and _PLACE_OR_ID.fullmatch(value):
        return False
    return not any(map(is_prose, _strings(value)))


def _is_label(name: str, value: object, values: Values) -> bool:
    """Stricter than `_is_judgement`, since documents have scores, lists, types and authors that only describe them."""
    if plain_name(name) == "author":
        return len(str(values["text"])) <= _LONGEST_SENTENCE
    if is_metadata(name):
        return as_flag(value) is not None and not isinstance(as_number(value), float)
    is_single = isinstance(as_number(value), int | str) and _is_judgement(value, values)
    return is_single or as_flag(value) is not None


def _form_of(name: str, value: object, values: Values) -> str | None:
    """For a field whose name says nothing."""
    if isinstance(value, list) and isinstance(value[0], dict) and value[0].keys() & {"role", "from"}:
        return "it looks like messages"
    if isinstance(value, str) and _LETTERED.match(value):
        return "it looks like options"
    if any(map(is_prose, _strings(value))):
        return "it looks like a passage"
    if isinstance(value, str) and _is_phrase(value) and may_be_learnt(name) and not names_label(name):
        return "it looks like another text"
    if isinstance(value, list) and "messages" in values and _marks_turns(value, values["messages"]):
        return "it looks like a loss switch or a label for each turn"
    is_lettered = isinstance(value, dict) and all(len(key) == 1 for key in value)
    is_asked = values.keys() & _QUESTIONS or "label" in values
    if (is_lettered or isinstance(value, list)) and is_asked and len(list(_strings(value))) > 1:
        return "it looks like options"
    return None


def _marks_turns(marks: list[object], messages: object) -> bool:
    has_one_each = isinstance(messages, list) and len(marks) == len(messages)
    return all(as_flag(mark) is not None or (has_one_each and isinstance(mark, int | float)) for mark in marks)


def _is_phrase(text: str) -> bool:
    """A title or a name has capitals, and a category few words."""
    words = text.split()
    return text.endswith(("?", "\uff1f")) or (len(words) > 2 and sum(word[0].islower() for word in words) > 1)


def _is_repeat(spare: Spare, value: object, values: Values) -> bool:
    """Whether the used text holds all of the field's, or the field is the whole record once more, rendered."""
    is_input = spare.likeness in ("a passage", "options") or spare.role in (*_INPUTS, "choices")
    kept = [used for role, used in values.items() if not (is_input and role in _ANSWERS)]
    if value in kept:
        return True
    texts = list(_strings(value)) or [str(value)]
    if spare.role != "negative" and _holds("".join(_strings(kept)), texts):
        return True
    if spare.role not in ("text", None) or spare.likeness or not isinstance(value, str):
        return False
    parts = [text for role, used in values.items() if role != "tools" for text in _strings(used)]
    return len(parts) > 1 and _holds(value, parts)


def _holds(whole: str, parts: list[str]) -> bool:
    """Whatever the case, the spaces and the punctuation. A short part could match by chance, so it must be exact."""
    missing = [part for part in parts if part.strip() not in whole]
    if not missing:
        return True
    whole = _NOT_WORDS.sub("", whole.casefold())
    bare = (_NOT_WORDS.sub("", part.casefold()) for part in missing)
    return all(len(part) > 8 and part in whole for part in bare)


def _strings(value: object) -> Iterator[str]:
    pending = [value]
    while pending:
        item = pending.pop()
        if isinstance(item, str):
            yield item
        elif isinstance(item, list):
            pending += reversed(item)
        elif isinstance(item, dict):
            pending += (item[key] for key in reversed(item) if key not in _MARKUP)


def _free_role(spare: Spare, value: object, values: Values) -> str | None:
    """One that the field could be given."""
    may_be_label = (spare.may_judge and not spare.likeness) or spare.likeness == "a label" or spare.role == "label"
    if values.keys() <= {"text", "text_pair"} and may_be_label:
        return "target" if isinstance(value, str) and is_prose(value) else "label"
    if spare.may_judge and _is_judgement(value, values):
        return None
    if spare.role == "answer" and "answer" in values:
        return "answer"
    if values.keys() == {"text", "label"} and spare.likeness != "media":
        return "text_pair"
    is_input = spare.role in _INPUTS if spare.role else spare.likeness in (None, "a passage", *_ROLE_FOR)
    if not is_input:
        return None
    if "source" in values:
        return "source"
    role = _ROLE_FOR.get(spare.likeness, "input")
    is_exchange = values.keys() & _QUESTIONS or (role == "tools" and "messages" in values)
    return role if is_exchange and role not in values else None
