"""Recognising a record by the names and types of its fields."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from tokenway.core.errors import DataError, brief, check_choice, suggest
from tokenway.sources.hints import likeness_of, may_be_learnt, names_label, shows_provenance
from tokenway.sources.options import ReadOptions
from tokenway.sources.records import Record, has_ids, id_fields
from tokenway.sources.roles import (
    OPTIONAL_ROLES,
    ROLES,
    lookup,
    plain_name,
    role_of,
    roles_among,
    stand_ins,
    usable_names,
)
from tokenway.sources.shapes.label_lists import FLAG, as_flag
from tokenway.sources.shapes.tasks import CHAT, CLASSIFICATION, MULTI_LABEL, TASKS, WEAK_LABELS, Match
from tokenway.sources.shapes.unused import Spare, spare_fields

_SETTLE = "Say what the task is with --task, or what a field is with --field ROLE=NAME."
_NAME_A_FIELD = "Say what a field is with --field ROLE=NAME."
_ONE_OF_ANSWERS = re.compile(r"(response|answer|output|completion)(_?\d{1,2}|_[a-j])")
_SOME_ROLES = "Usual roles are: text; text and label; question and answer; or messages, with the answers among them."
_LIST_IN_CELL = re.compile(r"""\s*\[\s*(([\d'"]|true|false).*)?\]\s*""", re.DOTALL | re.IGNORECASE)


class Shape(NamedTuple):
    """What a record was recognised as.

    Attributes:
        task: a name in `TASKS`.
        keys: the field that has each role, in the order of the task's pattern. Several of one role are numbered.
        ignored: the record's other fields.
        spare: those of them that stop the job, if they hold something that would be lost.
    """

    task: str
    keys: dict[str, str]
    ignored: tuple[str, ...]
    spare: tuple[Spare, ...]


def recognise(record: Record, options: ReadOptions, expected: str | None = None) -> Shape:
    """A null field counts as absent, since a table gives each record every column.

    An empty list of labels may be one of spans or of classes. The `expected` task says which.
    """
    names, left_out = list(record), set(map(plain_name, options.ignore))
    record = {name: value for name, value in record.items() if plain_name(name) not in left_out}
    roles = _roles(record, options, options.task or expected)
    for task in [TASKS[options.task]] if options.task else TASKS.values():
        for pattern in (*task.patterns, *task.on_request) if options.task else task.patterns:
            slots = _fit(pattern, roles, options.fields)
            if slots is None:
                continue
            keys = _keys(slots, _solution_first(roles) if task is CHAT else roles)
            match = Match(record, keys, roles.keys() - slots.keys(), options)
            if not options.task and (other := task.doubt(match)):
                cause = f"the record could be for {task.name} or for {other}; {_found(record, options)}"
                raise DataError(cause, _SETTLE)
            spare = spare_fields(record, keys, {name: role for role in roles for name in roles[role]}, options)
            return Shape(task.name, keys, unused_names(names, [*keys.values(), *options.keep]), spare)
    raise _unknown(record, roles.keys(), options)


def unused_names(names: Iterable[str], used: Collection[str]) -> tuple[str, ...]:
    """As they can be printed. A field is used too if something inside it is."""
    unused = (name for name in names if name not in used and not any(path.startswith(f"{name}.") for path in used))
    return tuple(name.encode(errors="backslashreplace").decode() for name in unused)


def _roles(record: Record, options: ReadOptions, expected: str | None) -> dict[str, list[str]]:
    """The fields that could have each role."""
    roles: dict[str, list[str]] = {}
    left_out = {*map(plain_name, options.fields.values()), *_metadata_names(record, options)}
    has_words = "tokens" in map(role_of, record)
    loose = {key: role for key, role in stand_ins(record, options).items() if isinstance(record[key], str)}
    for key, role in (roles_among(record) | loose).items():
        value = record[key]
        if (value is None and role != "choice") or role is None or plain_name(key) in left_out:  # A gap would renumber.
            continue
        if role == "label" and not has_words:
            role = _role_of_label(value, expected)
        elif role == "score" and isinstance(value, list) and "positive" in map(role_of, record):
            role = "scores"
        elif role == "question" and isinstance(value, dict) and value.keys() >= {"stem", "choices"}:
            roles["choices"], key = [f"{key}.choices"], f"{key}.stem"
        elif role == "tokens" and isinstance(value, int):  # A count.
            continue
        elif plain_name(key) == "dialogue" and isinstance(value, list):
            role = "messages"
        elif plain_name(key) == "contents" and isinstance(value, str):
            role = "text"
        elif not options.task and _is_class(key, record, expected):
            role = "label"
        roles.setdefault(role, []).append(key)
    _drop_provenance(roles)
    for key in roles.pop("translation", ()):
        roles |= _languages(key, record[key], options)
    for role, path in options.fields.items():
        check_choice("a role in fields", role, ROLES)
        if lookup(record, path) is not None:
            is_label = role == "label" and not has_words and "tokens" not in options.fields
            roles[_role_of_label(lookup(record, path), expected) if is_label else role] = [path]
        elif role not in OPTIONAL_ROLES:
            raise DataError(f"the record has no field {path!r}; {_found(record, options)}", suggest(path, list(record)))
    if roles.keys() - {"text_pair"} == {"text"} and (flags := _flag_columns(record, roles, options, expected)):
        roles[FLAG] = flags
    return roles


def _is_class(key: str, record: Record, expected: str | None) -> bool:
    """An `answer` that is true or false is one, and so is a whole number as a text's `target`."""
    name, value = plain_name(key), record[key]
    if name == "answer":
        return type(value) is bool and "label" not in map(role_of, record) and "passage" in map(plain_name, record)
    if name != "target" or {*map(role_of, record)} - {None} != {"text", "target"}:
        return False
    return expected == CLASSIFICATION.name if expected else isinstance(value, int) or value in ("0", "1")


def _flag_columns(
    record: Record, roles: Mapping[str, list[str]], options: ReadOptions, expected: str | None
) -> list[str]:
    """A column of 0 and 1 for each class. Two could be anything, so they need the task to be named."""
    taken = {*map(plain_name, options.keep), *(plain_name(name) for names in roles.values() for name in names)}
    names = [name for name in record if plain_name(name) not in taken and may_be_learnt(name) and not role_of(name)]
    if expected:
        return names if expected == MULTI_LABEL.name and len(names) > 1 else []
    are_flags = all(
        as_flag(record[name]) is not None and not (names_label(name) or likeness_of(name)) for name in names
    )
    return names if are_flags and len(names) > 2 and not shows_provenance(record) else []


def _drop_provenance(roles: dict[str, list[str]]) -> None:
    """Beside another possible input, `source` says where a record came from, unless it has a `target`."""
    others = [key for key in roles.get("source", ()) if plain_name(key) != "source"]
    has_input = roles.keys() & {"text", "input", "prompt", "question", "instruction"}
    if others:
        roles["source"] = others
    elif has_input and "target" not in map(plain_name, roles.get("target", ())):
        roles.pop("source", None)


def _languages(key: str, texts: object, options: ReadOptions) -> dict[str, list[str]]:
    """A translation goes from its first language to its second, unless the caller names either."""
    if not isinstance(texts, dict):
        return {"translation": [key]}
    named = set(map(plain_name, options.fields.values()))
    languages = [language for language, text in texts.items() if text is not None]
    paths = [f"{key}.{language}" for language in languages if plain_name(f"{key}.{language}") not in named]
    missing = [role for role in ("source", "target") if role not in options.fields]
    if options.fields.keys() - {"source", "target"} or not missing:
        return {}
    if len(paths) != len(missing):
        remedy = f"Give it two, or choose them with --field source={key}.NAME --field target={key}.NAME."
        raise DataError(f"the {key} has the languages {brief(languages)}", remedy)
    return {role: [path] for role, path in zip(missing, paths, strict=True)}


def _role_of_label(value: object, expected: str | None) -> str:
    """A list of single values is `labels`, and one of lists or objects is `spans`."""
    if isinstance(value, str):
        return "labels" if _LIST_IN_CELL.fullmatch(value) and expected != CLASSIFICATION.name else "label"
    if not isinstance(value, dict | list):
        return "label"
    if not value:
        return "labels" if expected == MULTI_LABEL.name else "spans"
    return "spans" if isinstance(value, dict) or isinstance(value[0], dict | list) else "labels"


def first_telling(records: Sequence[object]) -> int:
    """The first record whose list of labels is not empty, and so shows what they are; else 0."""
    for index, record in enumerate(records):
        if not isinstance(record, dict):
            break
        if not any(value == [] and role_of(key) == "label" for key, value in record.items()):
            return index
    return 0


def _metadata_names(record: Record, options: ReadOptions) -> set[str]:
    """A web page's or a chat's category is not its label, nor is one that the caller keeps."""
    if options.task and TASKS[options.task].trusts_labels:
        return set()
    roles = {*map(role_of, record), *stand_ins(record, options).values()}
    if roles & {"messages", "answer", "completion"}:
        return WEAK_LABELS
    kept = WEAK_LABELS & {*map(plain_name, options.keep)}
    if "url" in map(plain_name, record) and "text_pair" not in roles:
        return kept | {"score", "quality", "category", "similarity"}
    return kept | {"score", "quality"} if shows_provenance(record) and "text_pair" not in roles else kept


def _fit(pattern: str, roles: Collection[str], named: Mapping[str, str]) -> dict[str, bool] | None:
    """The roles that fill the pattern, and whether each takes several fields.

    None unless the pattern fits and uses every field that the caller named.
    """
    slots = {}
    for slot in pattern.split():
        choices = {choice.removesuffix("+"): choice.endswith("+") for choice in slot.removesuffix("?").split("|")}
        if present := [role for role in choices if role in roles]:
            role = next((role for role in present if role in named), present[0])
            slots[role] = choices[role]
        elif not slot.endswith("?"):
            return None
    return slots if all(role in slots for role in named if role in roles) else None


def _solution_first(roles: dict[str, list[str]]) -> dict[str, list[str]]:
    """A worked `solution` ends in its `answer`. That is left unused, and so stops the job where it is no repeat."""
    answers = {plain_name(name): name for name in roles.get("answer", ())}
    return roles | {"answer": [answers["solution"]]} if answers.keys() == {"answer", "solution"} else roles


def _keys(slots: Mapping[str, bool], roles: Mapping[str, list[str]]) -> dict[str, str]:
    keys: dict[str, str] = {}
    for role, takes_several in slots.items():
        names = roles[role]
        if role == FLAG:
            keys |= {f"{FLAG} {name}": name for name in sorted(names)}
            continue
        if takes_several and len(names) > 1:
            keys |= {f"{role}_{number}": name for number, name in enumerate(sorted(names, key=_number_in), 1)}
            continue
        if role != "answer":  # A role's own name wins, but `answer` is often only the last line of `solution`.
            names = [name for name in names if plain_name(name) == role] or names
        if len(names) > 1:
            raise DataError(f"any of {names} could be the {role}", f"Choose one, as in --field {role}={names[0]}.")
        keys[role] = names[0]
    return keys


def _number_in(name: str) -> int:
    """Or the place of the letter that it ends in, as `option_b` does."""
    if number := re.search(r"\d{1,9}", name):
        return int(number[0])
    return -1 if role_of(name) else ord(plain_name(name)[-1])


def _unknown(record: Record, roles: Collection[str], options: ReadOptions) -> DataError:
    found = _found(record, options)
    if has_ids(record) and options.takes_ids:
        return DataError("this record is tokenized already, but the first was not", "Prepare them as separate stores.")
    if has_ids(record):
        remedy = "To store its ids, give them a store of their own, with no fields (--field) and no options for chats."
        return DataError(f"the record is tokenized already, and has no text of a known shape; {found}", remedy)
    if names := id_fields(record):
        return DataError(f"{names[0]} is {brief(record[names[0]])}", "Give a list of whole numbers.")
    if options.task:
        task = TASKS[options.task]
        wanted = " or ".join((*task.patterns, *task.on_request))
        return DataError(f"{task.name} needs the fields: {wanted}; {found}", _NAME_A_FIELD)
    if "negative" in roles and "positive" not in roles:
        return DataError(f"the record has negatives but no positive; {found}", _NAME_A_FIELD)
    if "choices" in roles or "choice" in roles:
        remedy = f"{_NAME_A_FIELD} If there are no answers, use --task choices."
        return DataError(f"the record has choices, but lacks a question or an answer; {found}", remedy)
    if any(role in roles for role in ("prompt", "question", "instruction")):
        if len(answers := [name for name in record if _ONE_OF_ANSWERS.fullmatch(plain_name(name))]) > 1:
            remedy = (
                "For preference pairs, give map (--map) a function that returns the prompt, with the better answer as "
                f"chosen and the other as rejected. To train on one of them, give --field answer={answers[0]}."
            )
            return DataError(f"the record has several answers, and none is named chosen; {found}", remedy)
        remedy = "Name its field with --field answer=NAME (NAME.INNER for one inside), or use --task prompts."
        return DataError(f"the record has a prompt but no answer; {found}", remedy)
    return DataError(f"the record has no known shape; {found}", _how_to_settle(roles, options))


def _how_to_settle(roles: Collection[str], options: ReadOptions) -> str:
    fitting = [
        task.name for task in TASKS.values() if any(_fit(pattern, roles, options.fields) for pattern in task.on_request)
    ]
    if len(options.fields) > 1 and not fitting:
        return f"No task takes just the roles {', '.join(options.fields)}. {_SOME_ROLES}"
    if fitting:
        return f"Say what the task is with --task: {' or '.join(fitting)}."
    return f"Say what each field is with --field ROLE=NAME. {_SOME_ROLES}"


def _found(record: Record, options: ReadOptions) -> str:
    found = f"its fields are {brief(list(record), 200)}"
    nulls = [key for key in usable_names(record, options) if record[key] is None]
    return f"{found}, with no value for {nulls}" if nulls else found
