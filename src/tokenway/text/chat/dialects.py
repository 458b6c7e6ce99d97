"""Anthropic's, Gemini's and Hermes' ways of writing calls, their results and tools, put in OpenAI's form."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from typing import Any

from tokenway.core.errors import DataError, brief

Raw = dict[str, Any]  # JSON that is not checked yet.

RESULT_TAG = "<tool_response>"
_TAGGED_CALL = re.compile(r"\s*<tool_call>(.*?)</tool_call>\s*", re.DOTALL)
_TAGGED_RESULT = re.compile(r"\s*<tool_response>\n?(.*?)\n?</tool_response>\s*", re.DOTALL)


def in_openai_form(message: Raw) -> list[Raw]:
    """Each result among a message's parts becomes a tool's message, before what is left of it."""
    if "parts" in message and "content" not in message:
        parts = message.pop("parts")
        message.setdefault("role", "user")
        message["content"] = list(map(_gemini_part, parts if isinstance(parts, list | tuple) else [parts]))
    content = message.get("content")
    if not isinstance(content, list | tuple):
        return [message]
    results: list[Raw] = []
    rest: list[object] = []
    for given in content:
        part = _gemini_part(given) if isinstance(given, Mapping) and not given.get("type") else given  # As Bedrock's.
        if not isinstance(part, Mapping):
            rest.append(part)
        elif part.get("type") == "tool_result":
            ids = {"tool_call_id": part.get("tool_use_id"), "name": part.get("name")}
            results.append({"role": "tool", "content": part.get("content") or "", **_without_nulls(ids)})
        elif part.get("type") == "tool_use":
            call = {"type": "function", "function": {"name": part.get("name"), "arguments": part.get("input")}}
            rest.append({"type": "tool_call", "value": call | _without_nulls({"id": part.get("id")})})
        else:
            rest.append(part)
    return [*results, message | {"content": rest}] if rest or not results else results


def untagged_results(message: Raw) -> list[Raw]:
    """A tool's message for each of the tagged results in one, for a template that writes the tags itself."""
    content = message.get("content")
    if not isinstance(content, str) or not content.lstrip().startswith(RESULT_TAG):
        return [message]
    if _TAGGED_RESULT.sub("", content):
        cause = f"it holds text outside its {RESULT_TAG} tags, which the chat template would write again"
        raise DataError(cause, "Give the result alone.")
    return [message | {"content": result} for result in _TAGGED_RESULT.findall(content)]


def untagged_calls(text: str) -> list[str]:
    """The JSON of each call, where there is nothing else but Hermes' tags around them; else the text itself."""
    return [text] if _TAGGED_CALL.sub("", text) or not text else _TAGGED_CALL.findall(text)


def as_functions(tool: Mapping[str, Any]) -> list[Mapping[str, object]]:
    """Templates look for the schema under `function`. Others have it bare, and Gemini lists several in one tool."""
    if declared := tool.get("functionDeclarations") or tool.get("function_declarations"):
        if not isinstance(declared, list | tuple):
            raise DataError(f"a tool's functions are {brief(declared)}", "Give a list of JSON schemas.")
        return [{"type": "function", "function": function} for function in declared]
    if "input_schema" in tool:
        function = {key: tool[key] for key in ("name", "description") if key in tool}
        return [{"type": "function", "function": function | {"parameters": tool["input_schema"]}}]
    return [tool if "type" in tool or "function" in tool else {"type": "function", "function": tool}]


def _gemini_part(part: object) -> object:
    """As Anthropic would write it."""
    if isinstance(part, str):
        return {"type": "text", "text": part}
    if not isinstance(part, Mapping):
        return part
    named = {str(key).replace("_", "").lower(): value for key, value in _without_nulls(part).items()}
    if isinstance(call := named.get("functioncall"), Mapping):
        return {"type": "tool_use", "id": call.get("id"), "name": call.get("name"), "input": call.get("args")}
    if isinstance(result := named.get("functionresponse"), Mapping):
        content = result_text(result.get("response", ""))
        return {"type": "tool_result", "tool_use_id": result.get("id"), "name": result.get("name"), "content": content}
    if "text" in named and named.keys() <= {"text", "thought", "thoughtsignature"}:
        return {"type": "reasoning" if named.get("thought") else "text", "text": named["text"]}
    return part


def result_text(response: object) -> str:
    """A result that is not a string is shown as its JSON."""
    try:
        return response if isinstance(response, str) else json.dumps(response, ensure_ascii=False)
    except (TypeError, ValueError, RecursionError):
        raise DataError(f"a function's response is {brief(response)}", "Give plain data.") from None


def _without_nulls(values: Mapping[str, object]) -> Raw:
    return {key: value for key, value in values.items() if value is not None}
