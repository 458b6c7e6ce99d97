"""Giving an argument its type, where a template writes the number 3 and the string "3" alike."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tokenway.core.errors import brief
from tokenway.text.chat.conversation.literals import MalformedError, read_literal
from tokenway.text.chat.messages import Message, function_of, tool_name

Types = frozenset[str]
Signatures = dict[str, dict[str, Types]]  # By tool, and then by argument.

_NAMES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}
ANY_TYPE = frozenset(_NAMES.values())
_PYTHON_NAMES = {kind.__name__: name for kind, name in _NAMES.items()}  # Many datasets write "int" or "dict".
_MAX_DEPTH = 16  # A schema may refer to itself.


def signatures_of(tools: Sequence[Message]) -> Signatures:
    signatures: Signatures = {}
    for tool in tools:
        root = _as_dict(function_of(tool).get("parameters"))
        properties = _as_dict(root.get("properties"))
        signatures[tool_name(tool)] = {key: _types_of(schema, root) for key, schema in properties.items()}
    return signatures


def typed(key: str, text: str, types: Types) -> object:
    """The value that `text` spells, if that is of one of these types; or else the text, if a string is."""
    if types == {"string"}:
        return text
    try:
        value, end = read_literal(text, 0)
    except MalformedError:
        value, end = text, 0
    name = "integer" if isinstance(value, float) and value.is_integer() else _NAMES[type(value)]
    is_whole = name != "string" and not text[end:].strip()
    if is_whole and (name in types or (name == "integer" and "number" in types)):
        return value
    if "string" in types:
        return text
    if is_whole and value is None:  # Models write this for an argument that they leave out.
        return None
    raise MalformedError(f"the argument {brief(key)} is {brief(text)}, which is no {' or '.join(sorted(types))}")


def _types_of(given: object, root: dict[str, Any], depth: int = 0) -> Types:
    schema = _as_dict(given) if depth < _MAX_DEPTH else {}
    if "type" in schema:
        names = schema["type"] if isinstance(schema["type"], list) else [schema["type"]]
        types = frozenset(_PYTHON_NAMES.get(name, name) for name in map(str, names))
    elif "const" in schema or isinstance(schema.get("enum"), list):
        types = frozenset(_NAMES[type(value)] for value in schema.get("enum") or [schema.get("const")])
    elif "$ref" in schema:
        target = root
        for part in str(schema["$ref"]).split("/")[1:]:
            target = _as_dict(target.get(part))
        types = _types_of(target, root, depth + 1)
    else:
        lists = [schema[key] for key in ("anyOf", "oneOf", "allOf") if isinstance(schema.get(key), list)]
        types = frozenset().union(*(_types_of(choice, root, depth + 1) for choices in lists for choice in choices))
    if not types or not types <= ANY_TYPE:
        return ANY_TYPE
    return types | {"null"} if schema.get("nullable") else types


def _as_dict(value: object) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}
