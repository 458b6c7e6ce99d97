"""Chats, prompts with completions and preference pairs, in all their spellings."""

from __future__ import annotations

import itertools
import operator
import os
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from tokenway.core.errors import DataError, brief
from tokenway.sources.roles import OPTIONAL_ROLES, lookup, plain_name
from tokenway.sources.shapes.cells import Reading, Values, as_text, is_prose, parsed
from tokenway.sources.shapes.labels import read_truth

Messages = list[Mapping[str, object]]  # As the record has them: the chat template's path checks that they are so.

_ANSWERS = ("chosen", "rejected", "completion", "answer", "target")
_ASKERS = ("system", "developer", "user", "human")
_ANSWERERS = ("assistant", "gpt", "chatgpt", "chatbot", "bot", "model", "ai", "function_call", "tool_call")
# Where a whole turn is one object, the role that each of its keys stands for, in the order in which they speak.
_TURN_KEYS = {
    "system": "system",
    **dict.fromkeys(("user", "human", "input", "prompt", "question", "query", "instruction"), "user"),
    **dict.fromkeys(("assistant", "gpt", "bot", "model", "ai", "output", "response", "answer"), "assistant"),
}
_SPEAKER = re.compile(r"[\w#]{1,20}: ")
_BARE_ROLES = {"prompt", "completion", "chosen", "rejected"}
_MESSAGES_AS_TEXT = re.compile(r"""\[\s*\{\s*["'](role|content|from["']: *["'](human|gpt|system))["']""")
# The end of a word, or of a character in a script that has no spaces. It is slow to compile, so that waits.
_LAST_BOUNDARY = r"(?s).*(?:\S(?=\s)|[^\w\s]|[\u2e80-\ud7af])"


class Bare(NamedTuple):
    """A prompt with one completion, two (chosen, then rejected) or none, as strings that get no template.

    Attributes:
        has_other_answers: the record accepts more answers than the one here.
    """

    prompt: str
    completions: list[str]
    is_good: bool | None = None
    has_other_answers: bool = False


class Chat(NamedTuple):
    """The same as lists of messages."""

    prompt: Messages
    completions: list[Messages]
    tools: Any = None  # Raw JSON.
    is_good: bool | None = None
    template_options: Mapping[str, object] | None = None
    has_other_answers: bool = False


Exchange = Bare | Chat


def read_chat(values: Values, reading: Reading) -> Exchange:
    if len(values) == 1 and type(messages := values["messages"]) is list:  # Nearly every chat.
        return Chat([], [_unpaired(messages)])
    if "answers" in values:  # Beside tools, they are the calls to make.
        values["answer"] = {"role": "assistant", "tool_calls": parsed(values.pop("answers"), "list of calls")}
    has_history = values.get("history", "") != ""
    may_be_several = "question" in values and type(values.get("answer")) is not str
    if may_be_several and (accepted := _accepted_answers(values.get("answer"))):
        first = read_chat(values | {"answer": accepted[0]}, reading)
        return first._replace(has_other_answers=len(set(accepted)) > 1)
    chat = read_exchange(values, reading)
    if isinstance(chat, Bare) or (chat.completions and not has_history):
        return chat
    # The earlier answers are trained too, so they are no part of the prompt.
    return chat._replace(prompt=[], completions=[[*chat.prompt, *itertools.chain(*chat.completions)]])


def _accepted_answers(answer: object) -> list[str]:
    """Of a question that lists its short answers, or has one with aliases. Longer ones could be steps of one."""
    if isinstance(answer, dict) and isinstance(answer.get("value"), str) and isinstance(answer.get("aliases"), list):
        return [answer["value"], *map(str, answer["aliases"])]
    if isinstance(answer, list) and all(isinstance(one, str) for one in answer):
        return answer if len(answer) == 1 or not any(map(is_prose, answer)) else []
    return []


def read_judged(values: Values, reading: Reading) -> Exchange:
    """A chat, and whether its last answer is a good one."""
    is_good = read_truth(values.pop("label"))
    chat = read_exchange(values, reading)
    if isinstance(chat, Bare) or chat.completions:
        return chat._replace(is_good=is_good)
    return chat._replace(prompt=chat.prompt[:-1], completions=[chat.prompt[-1:]], is_good=is_good)


def read_preference(values: Values, reading: Reading) -> Exchange:
    """Both sides get one prompt, wherever the record has it. An answer beside a rejected one is the chosen."""
    if "chosen" not in values:
        if values["rejected"] == "":
            raise DataError("the rejected answer is empty", "Fill it in, or read a plain chat with --task chat.")
        role = next(role for role in ("completion", "answer", "messages") if role in values)
        value = values.pop(role)
        values["chosen"] = parsed(value, role) if role == "messages" else value
    pair = read_exchange(values, reading)
    if isinstance(pair, Bare):
        return pair
    prompt, sides = pair.prompt, list(pair.completions)
    whole = [index for index, side in enumerate(sides) if side and _role(side[0]) in _ASKERS]
    if len(whole) == 2:
        shared, sides = _split_lists(sides)
        prompt = _fuller_prompt(prompt, shared)
    elif whole:
        side = sides[whole[0]]
        start = max(index for index, message in enumerate(side, 1) if _role(message) not in _ANSWERERS)
        prompt, sides[whole[0]] = _fuller_prompt(prompt, side[:start]), side[start:]
    elif prompt and _role(prompt[-1]) in _ANSWERERS and [_content(prompt[-1])] == list(map(_content, sides[0])):
        prompt = prompt[:-1]  # It was the whole chosen chat.
    return pair._replace(prompt=prompt, completions=sides)


def read_exchange(values: Values, reading: Reading) -> Exchange:
    """Bare strings named prompt, completion, chosen and rejected are used as they are, unless `chat` says otherwise."""
    values = {role: value for role, value in values.items() if value != "" or role not in OPTIONAL_ROLES}
    _parse_messages(values)
    tools = values.pop("tools", None)
    options = _template_options(values.pop("template_options")) if "template_options" in values else None
    given = values.get("input")
    if isinstance(given, Mapping) and "messages" in given:  # OpenAI's preference files.
        del values["input"]
        values["messages"] = given["messages"]
        tools = given.get("tools", tools)
    are_strings = not (tools or options) and not any(isinstance(value, list | Mapping) for value in values.values())
    is_bare = values.keys() <= _BARE_ROLES if reading.chat is None else not reading.chat
    answers = {role: values.pop(role) for role in _ANSWERS if role in values}
    if are_strings and is_bare:
        texts = [as_text(value, role) for role, value in answers.items()]
        return Bare(_joined(values), texts) if values else _split_strings(texts)
    if are_strings and not values:
        raise DataError("two strings with no prompt can't go through a chat template", "Give the prompt a field.")
    prompt = _prompt_messages(values)
    return Chat(prompt, [_listed(value, role, "assistant") for role, value in answers.items()], tools, None, options)


def _template_options(value: object) -> Mapping[str, object]:
    """An empty one is not given: a table has every record's options in each."""
    options = parsed(value, "chat_template_kwargs")
    if not isinstance(options, Mapping):
        raise DataError(f"the template's options are {brief(value)}", 'Give an object, as {"enable_thinking": false}.')
    return {name: option for name, option in options.items() if option not in (None, "", [])}


def _parse_messages(values: Values) -> None:
    """A table's cell holds messages as JSON. An answer that is JSON stays text, unless its prompt is messages."""
    for role, value in values.items():
        if type(value) is not str:
            continue
        follows_messages = role == "completion" and isinstance(values.get("prompt"), list)
        may_be_messages = role in ("prompt", "chosen", "rejected") or follows_messages
        if role in ("messages", "history") or (may_be_messages and _MESSAGES_AS_TEXT.match(value)):
            values[role] = parsed(value, role)


def _role(message: object) -> str:
    return str(lookup(message, "role") or lookup(message, "from") or "").strip().lower()


def _unpaired(messages: Messages) -> Messages:
    """A turn such as {"human": ..., "assistant": ...} as its messages. Bare strings take turns, from the user."""
    if not messages or (type(last := messages[-1]) is dict and ("role" in last or "from" in last)):
        return messages
    if {*map(type, messages)} == {str}:
        if len(messages) % 2:
            cause = "the chat is an odd number of strings, so it is not clear who says which"
            raise DataError(cause, "Give pairs of a user's turn and its answer, or give each message its role.")
        if all(_SPEAKER.match(str(text)) for text in messages):
            raise DataError("each message starts with its speaker's name", "Give that as its role, beside its content.")
        return [{"role": role, "content": text} for role, text in zip(itertools.cycle(("user", "assistant")), messages)]
    return [message for turn in messages for message in _messages_of(turn)]


def _messages_of(turn: Mapping[str, object]) -> Messages:
    """Its other keys, such as a loss switch, go with its last message."""
    if not isinstance(turn, Mapping) or _role(turn):
        return [turn]
    rest = {plain_name(key): value for key, value in turn.items() if value is not None}
    said: dict[str, object] = {}
    for key, role in _TURN_KEYS.items():
        if key in rest and role not in said:
            said[role] = rest.pop(key)
    messages = [{"role": role, "content": text} for role, text in said.items() if text != "" or role == "assistant"]
    if not messages or rest.keys() & {"content", "value", "parts"}:
        return [turn]
    return [*messages[:-1], rest | messages[-1]]


def _content(message: object) -> str:
    content = lookup(message, "content") or lookup(message, "value") or lookup(message, "parts") or ""
    if isinstance(content, list):
        return "".join(str(lookup(part, "text") or part) for part in content).strip()
    return str(content).strip()


def ends_unanswered(messages: Messages) -> bool:
    last = messages[-1]
    if type(last) is dict and last.get("role") == "assistant":  # Nearly every chat.
        return False
    return _role(last) in ("user", "human", "tool", "observation", "tool_response", "system")


def _listed(value: object, field: str, role: str) -> Messages:
    """Messages, from messages, from one, or from what `role` says."""
    if isinstance(value, Mapping):
        is_gemini_system = role == "system" and "parts" in value  # Whose own role means nothing.
        return [{**value, "role": role}] if is_gemini_system else [value]
    if isinstance(value, list):
        if value and isinstance(value[0], str):
            raise DataError(f"the {field} is several texts: {brief(value)}", "Join them, or choose one as in NAME.0.")
        are_parts = value and (lookup(value[0], "type") or lookup(value[0], "text")) and not _role(value[0])
        return [{"role": role, "content": value}] if are_parts else _unpaired(value)
    return [{"role": role, "content": as_text(value, field)}]


def _joined(values: Values) -> str:
    roles = sorted(values, key=lambda role: role != "system")
    return "\n".join(filter(None, (as_text(values[role], role) for role in roles)))


def _prompt_messages(values: Values) -> Messages:
    """From the system prompt, Alpaca's history, and the messages or else the question with its input."""
    system = values.pop("system", None)
    messages = _history_messages(values.pop("history", []))
    if lists := [value for value in values.values() if isinstance(value, list)]:
        if sum(map(bool, values.values())) > 1:
            raise DataError(f"the prompt is in several fields, {list(values)}", "Put all of it in the messages.")
        listed = next(filter(None, lists), [])
        if "messages" not in values and listed and isinstance(listed[0], str):
            raise DataError(f"the prompt is several texts: {brief(listed)}", "Join them, or give each its role.")
        messages += _unpaired(listed)
    elif "messages" in values:
        raise DataError(f"the conversation is {brief(values['messages'])}", "Give a list of messages.")
    elif values:
        messages.append({"role": "user", "content": _joined(values)})
    if not system:
        return messages
    opening = _listed(system, "system", "system")
    if not messages or _role(messages[0]) not in ("system", "developer"):
        return opening + messages
    if list(map(_content, opening)) != [_content(messages[0])]:
        remedy = "Remove one, or leave the field out, as with --ignore system."
        raise DataError("the record has a system prompt in a field, and another among its messages", remedy)
    return messages


def _history_messages(history: object) -> Messages:
    messages: Messages = []
    for turn in history if isinstance(history, list) else [None]:
        if isinstance(turn, Mapping):
            messages += _messages_of(turn)
        elif isinstance(turn, list) and len(turn) == 2:
            messages += _listed(turn[0], "history", "user") + _listed(turn[1], "history", "assistant")
        else:
            raise DataError(f"the history is {brief(history)}", "Give a list of [question, answer] pairs.")
    return messages


def _fuller_prompt(given: Messages, shared: Messages) -> Messages:
    """Where a record gives its prompt, and both sides repeat all or the end of it."""
    given_texts, shared_texts = list(map(_content, given)), list(map(_content, shared))
    if given_texts[-len(shared) :] == shared_texts:
        return given
    system = given[:1] if given and _role(given[0]) == "system" and _role(shared[0]) != "system" else []
    if not set(given_texts[len(system) :]) <= set(shared_texts):
        raise DataError("the prompt is not the one that both sides start with", "Make them agree, or leave one out.")
    return system + shared


def _split_lists(sides: list[Messages]) -> tuple[Messages, list[Messages]]:
    """Where both sides repeat the prompt. Two equal sides part before their last message."""
    chosen, rejected = sides
    count = sum(itertools.takewhile(bool, map(operator.eq, chosen, rejected)))
    if chosen == rejected:
        count -= 1
    if count < 1 or any(_role(side[count]) in ("user", "human") for side in sides if side[count:]):
        raise DataError("the chosen and the rejected chat differ before their answers", "Give both the same prompt.")
    return chosen[:count], [side[count:] for side in sides]


def _split_strings(sides: list[str]) -> Bare:
    shared = os.path.commonprefix(sides)
    if sides[0] == sides[1]:
        shared = shared[:-1]
    if all(side[len(shared) :][:1].isspace() or side == shared for side in sides):
        shared += " "
    if not (prompt := re.match(_LAST_BOUNDARY, shared)):
        raise DataError("the chosen and the rejected text start differently", "Give their prompt a field, 'prompt'.")
    return Bare(prompt[0], [side[prompt.end() :] for side in sides])
