"""How a template writes an answer, learnt by rendering answers whose every part is a marker.

Cut at its markers, a rendering is a chain of slots (the content, a tool's name, a key, a value) with the template's own
text between them. Each such text is a link. All the probes' links together say what may follow what in a turn.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from typing import Literal, NamedTuple

from tokenway.text.chat.conversation.literals import MalformedError, read_json
from tokenway.text.chat.keys import REASONING_KEYS
from tokenway.text.chat.messages import Message
from tokenway.text.chat.traits import Traits, say, shared_start

Kind = Literal[
    "start",
    "content",
    "name",
    "name again",
    "id",
    "key",
    "string",  # It has no escapes, and runs to the next link.
    "untyped",  # The same, but a value of any type is written so.
    "literal",  # It shows its own type and end.
    "arguments",  # All of them, as a JSON object.
    "call",  # A JSON object with the name and the arguments.
    "end",
]


class Slot(NamedTuple):
    """A place for a part of the message. Strings that open differently close differently, and so are kept apart."""

    kind: Kind
    opener: str = ""


class Link(NamedTuple):
    source: Slot
    text: str
    target: Slot


START, CONTENT, END = Slot("start"), Slot("content"), Slot("end")
TAG = re.compile(r"<[^<>]+>?|\[/?\w+\]")

_QUESTION, _THOUGHT, _CONTENT = "qzquestion", "qzthought", "qzcontent"
NAMES, _KEYS, _IDS = ("qznamea", "qznameb"), ("qzkeya", "qzkeyb"), ("qzid0000a", "qzid0000b")
_NUMBER, _WORD, _AWKWARD = 48271, "qzword", "qzawkward <&\"'\\\n qzawkward"
_KINDS: dict[str, Kind] = {
    _CONTENT: "content",
    **dict.fromkeys(NAMES, "name"),
    **dict.fromkeys(_KEYS, "key"),
    **dict.fromkeys(_IDS, "id"),
    str(_NUMBER): "literal",
    **dict.fromkeys((_WORD, _AWKWARD), "string"),
}
_MARKER = re.compile("|".join(map(re.escape, [*_KINDS, "{"])))
_PARAMETERS = {"type": "object", "properties": {key: {"type": "string", "description": "A key."} for key in _KEYS}}
_TOOLS = [
    {"type": "function", "function": {"name": name, "description": "Finds.", "parameters": _PARAMETERS}}
    for name in NAMES
]
_LAST_TAG = re.compile(rf"(?:{TAG.pattern})\s*\Z")
_CALL_HEADER = re.compile(r"(?P<channel><[^<>]+>\w+) (?P<type>\w+)(?P<end><[^<>]+>)")  # What follows the recipient.
_ATOM = re.compile(r"<[^<>\s]+>|\w+|\S")


def loosely(text: str, *, after_text: bool = False, before_text: bool = False) -> str:
    """A pattern for a template's text with any spacing. Beside free text, it takes only its own white space."""

    def optional(spaces: str) -> str:
        return "".join(f"{re.escape(space)}?" for space in spaces)

    if not text.strip():
        return optional(text) if after_text or before_text else r"\s*"
    leading, _, trailing = text.partition(text.strip())
    core = r"\s*".join(map(re.escape, _ATOM.findall(text)))
    return (optional(leading) if after_text else r"\s*") + core + (optional(trailing) if before_text else r"\s*")


def calling(*arguments: Mapping[str, object], content: str | None = "") -> Message:
    """An answer with a call for each of `arguments`."""
    calls = [
        {"id": call_id, "type": "function", "function": {"name": name, "arguments": given}}
        for call_id, name, given in zip(_IDS, NAMES, arguments, strict=False)
    ]
    return {"role": "assistant", "content": content, "tool_calls": calls}


class Probes:
    """What one template's answers look like, under one set of options.

    Attributes:
        thought: the texts that open and close reasoning; None if there is no place for it.
        always_closes_thought: an answer with no reasoning has an empty thought, or at least its end.
        headers: what an answer may start with after a tool's result, where the prompt leaves its header out.
        links: what may follow each slot.
        quote: the mark around strings, where that is none of JSON's or Python's.
        call_keys: where a call is one JSON object, its keys, each with what it holds: `name`, `arguments`, `id` or "".
    """

    def __init__(self, traits: Traits) -> None:
        self._traits = traits
        self._prompt = self._render(prompt=True)
        self.thought = self._learn_thought()
        self.headers = self._learn_headers()
        self.always_closes_thought = self.thought is not None and self.thought[1].strip() in self._render(
            say("assistant", _CONTENT)
        )
        self.call_keys: dict[str, str] = {}
        self._is_json = bool(re.search(rf'"{_KEYS[0]}"\s*:', self.body(calling({_KEYS[0]: _NUMBER}))))
        listed = re.search(rf"\[\s*([^\s\[]{{2,}}){_WORD}\1", self.body(calling({_KEYS[0]: [_WORD]})))
        self.quote = listed[1] if listed else ""
        self.links = self._learn_links()

    def body(self, answer: Message) -> str:
        """What the model would write for an answer, without its stop token or an empty thought. Empty if refused."""
        text = self._render(answer)
        if not text:
            return ""
        text, _ = self._traits.split_stop(text[len(shared_start(self._prompt, text)) :])
        if self.thought is None:
            return text
        opener, closer = self.thought
        return re.sub(rf"\A(?:{loosely(opener)})?{loosely(closer, before_text=True)}", "", text)

    def _render(self, *answer: Message, prompt: bool = False) -> str:
        """From the end of the question on."""
        text = self._traits.attempt([say("user", _QUESTION), *answer], prompt=prompt, tools=_TOOLS)
        return text.rpartition(_QUESTION)[2]

    def _learn_thought(self) -> tuple[str, str] | None:
        # Some templates show reasoning only before a call.
        for answer, marker in ((say("assistant", _CONTENT), _CONTENT), (calling({}), NAMES[0])):
            plain = self._render(answer).partition(marker)[0]
            reasoned = self._render(answer | dict.fromkeys(REASONING_KEYS, _THOUGHT))
            before, found, after = reasoned.partition(_THOUGHT)
            if not found or marker not in after:
                continue
            header = shared_start(shared_start(self._prompt, plain), before)
            opener, closer = before[len(header) :], after.partition(marker)[0]
            if not opener.strip() and (tag := _LAST_TAG.search(before)):  # Every answer has it, and the prompt too.
                opener = tag[0]
            # What leads to the marker without a thought, such as a channel's name, is no part of the closer.
            lead = plain[len(header) :]
            if lead.strip() and closer.strip() != lead.strip():
                closer = closer.removesuffix(lead)
            if opener.strip() and closer.strip():
                return opener, closer
        # Others take reasoning inside the content, in the tags that every part of this library knows.
        inline = self._render(say("assistant", f"<think>{_THOUGHT}</think>{_CONTENT}"))
        if self._prompt.rstrip().endswith("<think>") or (_CONTENT in inline and _THOUGHT not in inline):
            return "<think>\n", "\n</think>\n\n"
        return None

    def _learn_headers(self) -> list[str]:
        called = [calling({}), say("tool", "ok") | {"tool_call_id": _IDS[0], "name": NAMES[0]}]
        prompt, headers = self._render(*called, prompt=True), []
        for answer in (say("assistant", _CONTENT), calling({})):
            usual = self._render(answer).removeprefix(self._prompt)
            rest = self._render(*called, answer).removeprefix(prompt)
            header = rest.removesuffix(usual)
            if header.strip() and header in self._prompt:
                headers.append(header)
        return headers

    def _learn_links(self) -> list[Link]:
        # A template that escapes strings writes them as literals, like its numbers.
        values: list[object] = [_NUMBER]
        if _AWKWARD in self.body(calling({_KEYS[0]: _AWKWARD})):
            values += [_WORD, _AWKWARD]
        answers = [say("assistant", _CONTENT), calling({}, content=None)]
        for arguments in ({}, *(dict.fromkeys(_KEYS, value) for value in values)):
            answers += [calling(arguments), calling(arguments, arguments), calling(arguments, content=_CONTENT)]
        # One template writes the text before a call as reasoning, and that is how it is read.
        thought_opener = self.thought[0] if self.thought else "\0"
        bodies = [body for body in map(self.body, answers) if _MARKER.search(body)]
        links = [link for body in bodies if not body.startswith(thought_opener) for link in self._chain(body)]
        links = _with_free_content(_with_optional_end(_with_untyped(links)))
        return list(dict.fromkeys([*links, *_other_headers(links, thought_opener)]))

    def _chain(self, body: str) -> Iterator[Link]:
        source, position = START, 0
        seen = set()
        for marker in _MARKER.finditer(body):
            if marker.start() < position:
                continue
            kind, end = self._json_at(body, marker.start()) if marker[0] == "{" else (_KINDS[marker[0]], marker.end())
            if kind is None:
                continue
            if kind == "name" and marker[0] in seen:
                kind = "name again"
            seen.add(marker[0])
            text = body[position : marker.start()]
            target = Slot(kind, text if kind in ("string", "literal") else "")
            yield Link(source, text, target)
            source, position = target, end
        yield Link(source, body[position:], END)

    def _json_at(self, body: str, position: int) -> tuple[Kind | None, int]:
        """The slot that the object which opens here fills, if any, and its end."""
        try:
            members, end = read_json(body, position) if self._is_json else (None, position)
        except MalformedError:
            return None, position
        if members is None:
            return None, position
        if members.keys() <= set(_KEYS):
            return "arguments", end
        if not any(value in NAMES for value in members.values()):
            return None, position
        for key, value in members.items():
            self.call_keys[key] = "arguments" if isinstance(value, dict) else _KINDS.get(str(value), "")
        return "call", end


def _other_headers(links: list[Link], thought_opener: str) -> Iterator[Link]:
    """Where a call's header is a recipient, a channel and a type, as in the Harmony format, its other spellings.

    The recipient may follow the channel, which may be that of the reasoning. The type may have a tag, or be left out.
    """
    name = Slot("name")
    recipients = [link.text for link in links if (link.source, link.target) == (START, name)]
    for source, text, target in links:
        if source != name or not (header := _CALL_HEADER.fullmatch(text)):
            continue
        endings = [form + header["end"] for form in ("", f" {header['type']}", f"<|constrain|>{header['type']}")]
        for channel in (header["channel"], thought_opener.removesuffix(header["end"])):
            yield from (Link(START, channel + recipient, name) for recipient in recipients)
            yield from (Link(name, channel + ending, target) for ending in endings)
        yield from (Link(name, ending, target) for ending in endings)


def _with_untyped(links: list[Link]) -> list[Link]:
    """Where a string and a number open alike, they share one slot."""
    slots = {link.target for link in links}
    alike = {slot.opener for slot in slots if slot.kind == "string" and Slot("literal", slot.opener) in slots}
    merged = {Slot(kind, opener): Slot("untyped", opener) for opener in alike for kind in ("string", "literal")}
    return [Link(merged.get(source, source), text, merged.get(target, target)) for source, text, target in links]


def _with_optional_end(links: list[Link]) -> list[Link]:
    """What every answer ends with before its stop token is no part of a call, which is whole without it."""
    ending = next((link.text for link in links if (link.source, link.target) == (CONTENT, END)), "")
    return [*links, *(link._replace(text=link.text.removesuffix(ending)) for link in links if link.target == END)]


def _with_free_content(links: list[Link]) -> list[Link]:
    """Models put text on either side of their calls, wherever the template does. Tags keep the two apart."""
    tagged = [link for link in links if TAG.search(link.text) and CONTENT not in (link.source, link.target)]
    before = [Link(CONTENT, text, target) for source, text, target in tagged if source == START]
    after = [Link(source, text, CONTENT) for source, text, target in tagged if target == END]
    return [*links, *before, *after, Link(START, "", CONTENT)]
