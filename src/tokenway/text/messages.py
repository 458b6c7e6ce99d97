"""Checking an OpenAI-style conversation and putting it in the form that templates take."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import orjson

from tokenway.core.errors import DataError, brief, suggest

Message = dict[str, Any]

_ROLES = ("system", "developer", "user", "assistant", "tool", "function", "ipython")
_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
_MESSAGE_FORM = 'Write a message as {"role": "user", "content": "..."}.'
_MAX_DEPTH = 100


def clean_messages(messages: Any, protect: Callable[[str], str]) -> list[Message]:
    """A checked copy, with `protect` applied to every string."""
    if isinstance(messages, str):
        messages = _parse_json(messages, "messages")
    if not isinstance(messages, list | tuple) or not messages:
        raise DataError(f"the conversation is {brief(messages)}", f"Give a list of messages. {_MESSAGE_FORM}")
    cleaned = []
    for number, message in enumerate(messages, 1):
        try:
            cleaned.append(_clean_message(message, protect))
        except DataError as error:
            raise error.at(f"message {number}") from None
    return cleaned


def clean_tools(tools: Any, protect: Callable[[str], str]) -> list[Any] | None:
    if isinstance(tools, str):
        tools = _parse_json(tools, "tools") if tools.strip() else None
    if not tools:
        return None
    if not isinstance(tools, list | tuple) or not all(isinstance(tool, Mapping) for tool in tools):
        raise DataError(f"tools is {brief(tools)}", "Give a list of JSON schemas.")
    return plain_copy(tools, protect)


def plain_copy(value: Any, protect: Callable[[str], str], depth: int = 0) -> Any:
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


def required_texts(message: Message, *, is_answer: bool) -> Iterator[tuple[str, str]]:
    """What a rendering must hold if the template has not dropped part of this message, each with its name."""
    # Templates trim contents, and move or drop the reasoning that is written inside them.
    reasoning, _, content = message.get("content", "").rpartition("</think>")
    yield "content", content.strip()
    if is_answer:
        yield "reasoning", (message.get("reasoning_content") or reasoning.rpartition("<think>")[2]).strip()
        for call in message.get("tool_calls", ()):
            yield "tool call", tool_name(call)


def tool_name(tool: Mapping[str, Any]) -> str:
    """The name in a tool's schema or in a call."""
    function = tool.get("function")
    return str((function if isinstance(function, Mapping) else tool).get("name", ""))


def _clean_message(given: Any, protect: Callable[[str], str]) -> Message:
    if not isinstance(given, dict | Mapping):
        raise DataError(f"{brief(given)} is not a message", _MESSAGE_FORM)
    if len(given) == 2 and given.get("role") in _ROLES and type(content := given.get("content")) is str:
        return {"role": str(given["role"]), "content": protect(content)}  # Nearly every message.

    message = {str(key).strip().lower(): value for key, value in given.items() if value is not None}
    if "role" not in message:
        raise DataError(f"it has no role, only {brief(list(message))}", _MESSAGE_FORM)
    message["role"] = role = str(message["role"]).strip().lower()
    if role not in _ROLES:
        raise DataError(f"the role {brief(role)} is unknown", suggest(role, _ROLES))
    if "function_call" in message:
        raise DataError("templates don't read 'function_call'", "Move the call into a 'tool_calls' list.")
    if calls := message.pop("tool_calls", None):
        message["tool_calls"] = _clean_calls(calls)
    if "content" in message:
        message["content"] = _text_of(message["content"])
    elif calls:
        message["content"] = ""
    else:
        raise DataError(f"it has no content, only {brief(list(message))}", _MESSAGE_FORM)
    if reasoning := next((message[key] for key in _REASONING_KEYS if message.get(key)), None):
        message["reasoning_content"] = message["thinking"] = _text_of(reasoning)
    if "weight" in message:
        if message["weight"] not in (0, 1, "0", "1"):
            raise DataError(f"its weight is {brief(message['weight'])}", "Give 1 to train an answer, or 0 not to.")
        message["weight"] = int(message["weight"])
    return plain_copy(message, protect)


def _clean_calls(calls: Any) -> list[Any]:
    if not isinstance(calls, list | tuple) or not all(isinstance(call, Mapping) and tool_name(call) for call in calls):
        remedy = 'Give a list of {"type": "function", "function": {"name": ..., "arguments": ...}}.'
        raise DataError(f"tool_calls is {brief(calls)}", remedy)
    cleaned = plain_copy(calls, str)
    for call in cleaned:
        # Servers hand templates the arguments as an object; a string would be quoted a second time.
        function = call["function"] if isinstance(call.get("function"), dict) else call
        if isinstance(function.get("arguments"), str):
            function["arguments"] = _parse_json(function["arguments"] or "{}", "a tool call's arguments")
    return cleaned


def _text_of(content: Any) -> str:
    """Text parts are joined, because a text-only template would print the list."""
    if isinstance(content, str):
        return content
    if isinstance(content, list | tuple) and all(_is_text_part(part) for part in content):
        return "".join(part["text"] for part in content)
    raise DataError(f"{brief(content)} is not text", 'Give a string, or parts like {"type": "text", "text": "..."}.')


def _is_text_part(part: Any) -> bool:
    return isinstance(part, Mapping) and part.get("type") == "text" and isinstance(part.get("text"), str)


def _parse_json(text: str, name: str) -> Any:
    try:
        return orjson.loads(text)
    except orjson.JSONDecodeError as error:
        raise DataError(f"{name} is a string that is not JSON: {brief(text)}", f"Correct it: {error.msg}.") from None
