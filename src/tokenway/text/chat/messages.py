"""Checking an OpenAI- or ShareGPT-style conversation, and putting it in the form that templates take."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tokenway.core.errors import DataError, brief, suggest
from tokenway.text.chat.dialects import Raw, as_functions, in_openai_form, result_text, untagged_calls, untagged_results
from tokenway.text.chat.keys import REASONING_KEYS, KeyRules, settle_keys

# What a caller gives: lists, or their JSON.
Messages = Sequence[Mapping[str, object]] | str
Tools = Sequence[Mapping[str, object]] | str

Message = dict[str, Any]  # Once it is cleaned: JSON's types alone.

_SPEAKERS = ("system", "developer", "user", "assistant")
_ROLES = (*_SPEAKERS, "tool", "ipython")
_CALLERS = ("function_call", "tool_call")
_OTHER_ROLES = {
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "chatbot", "bot", "model", "ai", *_CALLERS), "assistant"),
    **dict.fromkeys(("observation", "function", "tool_response", "tool_result", "function_response"), "tool"),
}
_SHAREGPT_SPEAKERS = {"system": "system", "human": "user", "gpt": "assistant"}
_OTHER_KEYS = {"from": "role", "value": "content", "functions": "tools"}
_MESSAGE_FORM = 'Write a message as {"role": "user", "content": "..."}.'
_OPENING_THOUGHT = re.compile(r"(\s*)<think>(.*?)</think>", re.DOTALL)
_MAX_DEPTH = 100


def clean_messages(messages: Messages, protect: Callable[[str], str], rules: KeyRules) -> list[Message]:
    """A checked copy, with `protect` applied to every string. A few forms give more messages, or fewer."""
    if isinstance(messages, str) and messages.lstrip().startswith("["):
        messages = _parse_json(messages, "messages")
    if not isinstance(messages, list | tuple) or not messages:
        raise DataError(f"the conversation is {brief(messages)}", f"Give a list of messages. {_MESSAGE_FORM}")
    cleaned: list[Message] = []
    has_other_calls = False
    for number, given in enumerate(messages, 1):
        try:
            if not isinstance(given, dict | Mapping):
                raise DataError(f"{brief(given)} is not a message", _MESSAGE_FORM)
            role, content = given.get("role"), given.get("content")
            if role is None and type(speaker := given.get("from")) is str:
                role, content = _SHAREGPT_SPEAKERS.get(speaker), given.get("value")
            if len(given) == 2 and role in _SPEAKERS and type(content) is str:  # Nearly every message.
                cleaned.append({"role": str(role), "content": _protected(content, str(role), protect)})
                continue
            for message in _standard(given, rules):
                _add(cleaned, message, protect, rules)
            has_other_calls |= "tool_calls" in cleaned[-1] and "tool_calls" not in given
        except DataError as error:
            raise error.at(f"message {number}") from None
    if has_other_calls:
        _link_calls(cleaned)
    return cleaned


def _standard(given: Mapping[str, object], rules: KeyRules) -> list[Raw]:
    """With OpenAI's keys, but the role as it is written."""
    named = ((str(key).strip().lower(), value) for key, value in given.items() if value is not None)
    message = {_OTHER_KEYS.get(key, key): value for key, value in named if key not in (rules.ignore or ())}
    messages = in_openai_form(message)
    for one in messages:
        if "role" not in one:
            raise DataError(f"it has no role, only {brief(list(one))}", _MESSAGE_FORM)
        one["role"] = str(one["role"]).strip().lower()
    first = messages[0]
    if rules.tags_results and _OTHER_ROLES.get(first["role"], first["role"]) == "tool":
        messages[:1] = untagged_results(first)
    return messages


def _add(cleaned: list[Message], given: Raw, protect: Callable[[str], str], rules: KeyRules) -> None:
    """Where each call has a message of its own, with the role `tool_call`, it belongs to the answer before it."""
    joins = given["role"] == "tool_call" and cleaned and cleaned[-1]["role"] == "assistant"
    message = _clean_message(given, protect, rules)
    if cleaned and message.get("tools"):
        raise DataError("it has tools, which only a chat's first message can", "Move them there.")
    if not joins:
        cleaned.append(message)
        return
    answer = cleaned[-1]
    if message["content"] or "reasoning" in message or message.get("weight", 1) != answer.get("weight", 1):
        cause = "this call is part of the answer before it, but has its own thought or weight"
        raise DataError(cause, "Give them to that answer.")
    answer["tool_calls"] = [*answer.get("tool_calls", ()), *message.get("tool_calls", ())]


def _link_calls(messages: list[Message]) -> None:
    """Give calls and their results the ids and names that ShareGPT lacks and some templates need."""
    waiting: list[Message] = []
    count = 0
    for message in messages:
        for call in message.get("tool_calls", ()):
            count += 1
            call.setdefault("id", f"call{count:05d}")
        if message["role"] == "tool" and waiting and "tool_call_id" not in message:
            call = waiting.pop(0)
            message |= {"tool_call_id": call["id"], "name": message.get("name", tool_name(call))}
        elif message["role"] != "tool":
            waiting = list(message.get("tool_calls", ()))


def clean_tools(tools: Tools | None, protect: Callable[[str], str]) -> list[dict[str, Any]] | None:
    if isinstance(tools, str):
        tools = _parse_json(tools, "tools") if tools.strip() else None
    if not tools:
        return None
    if not isinstance(tools, list | tuple) or not all(isinstance(tool, Mapping) for tool in tools):
        remedy = "Give a list of JSON schemas. transformers.utils.get_json_schema makes one from a Python function."
        raise DataError(f"tools is {brief(tools)}", remedy)
    return plain_copy([function for tool in tools for function in as_functions(tool)], protect)


def plain_copy(value: object, protect: Callable[[str], str], depth: int = 0) -> Any:
    """A copy made of JSON's types alone: a template could call any other object's methods."""
    if isinstance(value, str):
        return protect(str.__str__(value))
    if value is None or type(value) in (bool, int, float):
        return value
    if depth > _MAX_DEPTH:
        raise DataError(f"values are nested more than {_MAX_DEPTH} deep", "Flatten them.")
    if isinstance(value, Mapping):
        return {plain_copy(key, protect): plain_copy(item, protect, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain_copy(item, protect, depth + 1) for item in value]
    raise DataError(f"a template can't be given {brief(value)}", "Use strings, numbers, lists and dicts.")


def clean_answer(answer: Message, protect: Callable[[str], str]) -> Message:
    """`clean_messages` for an answer that was parsed here, and so needs no checks."""
    cleaned = {"role": "assistant", "content": _protected(answer["content"], "assistant", protect)}
    if "tool_calls" in answer:
        cleaned["tool_calls"] = plain_copy(answer["tool_calls"], protect)
    if "reasoning_content" in answer:
        cleaned |= dict.fromkeys(REASONING_KEYS, protect(answer["reasoning_content"]))
    return cleaned


def split_thought(content: str) -> tuple[str, str, str]:
    """What stands before an inline thought, the thought, and what follows it."""
    start, _, answer = content.rpartition("</think>")
    before, _, thought = start.rpartition("<think>")
    return before, thought, answer


def reasoning_of(message: Message) -> str:
    return (message.get("reasoning_content") or split_thought(message["content"])[1]).strip()


def function_of(tool: dict[str, Any]) -> dict[str, Any]:
    """The part of a tool's schema, or of a call, that holds its name."""
    return tool["function"] if isinstance(tool.get("function"), Mapping) else tool


def tool_name(tool: dict[str, Any]) -> str:
    return str(function_of(tool).get("name", ""))


def _clean_message(message: Raw, protect: Callable[[str], str], rules: KeyRules) -> Message:
    role = message["role"]
    message["role"] = _OTHER_ROLES.get(role, role)
    if message["role"] not in _ROLES:
        raise DataError(f"the role {brief(role)} is unknown", suggest(role, _ROLES))
    calls = message.pop("tool_calls", None) or _as_calls(message.pop("function_call", []))
    if "content" not in message and not calls:
        raise DataError(f"it has no content, only {brief(list(message))}", _MESSAGE_FORM)
    settle_keys(message, rules)
    content = message.get("content", "")
    if message["role"] == "tool" and isinstance(content, dict | int | float):
        content = result_text(content)
    parts = _parts_of(_thought_and_call(content) if role in _CALLERS else content, message["role"])
    message["content"] = "".join(parts["text"])
    if calls and parts["tool_call"]:
        raise DataError("it has calls both in its content and under a key", "Give them in one place.")
    calls = calls or [call for value in parts["tool_call"] for call in _as_calls(value)]
    if role in _CALLERS and not calls:
        raise DataError("it is a call, but holds none", 'Write one as {"name": ..., "arguments": ...}.')
    if calls:
        message["tool_calls"] = _clean_calls(calls)
    under_a_key = next((message[key] for key in REASONING_KEYS if message.get(key)), "")
    reasoning = "".join([*_parts_of(under_a_key)["text"], *parts["reasoning"]])
    if reasoning:
        message |= dict.fromkeys(REASONING_KEYS, reasoning)
    return plain_copy(message, protect) | {"content": _protected(message["content"], message["role"], protect)}


def _protected(content: str, role: str, protect: Callable[[str], str]) -> str:
    """The tags around an answer's opening thought are markup, even for a tokenizer to which they are special."""
    if role == "assistant" and (thought := _OPENING_THOUGHT.match(content)):
        return f"{thought[1]}<think>{protect(thought[2])}</think>{protect(content[thought.end() :])}"
    return protect(content)


def _thought_and_call(content: object) -> list[Raw]:
    """The parts of a message whose role says that it is a call."""
    if not isinstance(content, str):
        return [{"type": "tool_call", "value": content}]
    thought = found[0] if (found := _OPENING_THOUGHT.match(content)) else ""
    calls = untagged_calls(content[len(thought) :])
    return [{"type": "text", "text": thought}, *({"type": "tool_call", "value": call} for call in calls)]


def _as_calls(value: object) -> list[dict[str, object]]:
    """From one `{"name": ..., "arguments": ...}` or a list of them, perhaps as JSON."""
    if isinstance(value, str):
        value = _parse_json(value, "a tool call")
    functions = value if isinstance(value, list) else [value]
    return list(map(_as_call, functions))


def _as_call(value: object) -> Raw:
    if isinstance(value, dict) and isinstance(value.get("function"), Mapping):
        return value
    return {"type": "function", "function": value}


def _clean_calls(calls: object) -> list[dict[str, Any]]:
    if isinstance(calls, str):
        calls = _parse_json(calls, "tool_calls")
    if not isinstance(calls, list | tuple) or not all(
        isinstance(call, Mapping) and tool_name(dict(call)) for call in calls
    ):
        remedy = 'Give a list of {"type": "function", "function": {"name": ..., "arguments": ...}}.'
        raise DataError(f"tool_calls is {brief(calls)}", remedy)
    cleaned = plain_copy(calls, str)
    for call in cleaned:
        # Servers hand templates the arguments as an object; a string would be quoted a second time.
        function = function_of(call)
        if function.get("arguments") is None:
            other = next((key for key in ("parameters", "args", "input") if function.get(key) is not None), None)
            function["arguments"] = function.pop(other) if other else {}
        if isinstance(function["arguments"], str):
            function["arguments"] = _parse_json(function["arguments"] or "{}", "a tool call's arguments")
    return cleaned


def _parts_of(content: object, role: str = "") -> dict[str, list[Any]]:
    """By type. Text parts are joined later, because a text-only template would print the list."""
    parts: dict[str, list[Any]] = {"text": [], "reasoning": [], "tool_call": []}
    listed = content if isinstance(content, list | tuple) else [{"type": "text", "text": content}]
    for part in listed:
        name = str(part.get("type")) if isinstance(part, Mapping) else ""
        kind = "reasoning" if name == "thinking" else name
        value = None
        if kind in parts:
            value = next((part[key] for key in (name, "text", "value") if part.get(key) is not None), None)
        if value is None or not (isinstance(value, str) or kind == "tool_call"):
            remedy = 'Give a string, or parts like {"type": "text", "text": "..."}.'
            if role == "tool":
                remedy += " For a result that is a list of values, give json.dumps(result)."
            raise DataError(f"{brief(content)} is not text", remedy)
        parts[kind].append(value)
    return parts


def _parse_json(text: str, name: str) -> Any:
    try:
        return json.loads(text)  # orjson would round a number of over 64 bits.
    except (ValueError, RecursionError) as error:
        raise DataError(f"{name} is a string that is not JSON: {brief(text)}", f"Correct it: {error}.") from None
