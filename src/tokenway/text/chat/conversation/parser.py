"""A sampled turn's text to a message, by following the links that the probes found."""

from __future__ import annotations

import re
from collections import defaultdict
from typing import Any

from tokenway.core.errors import DataError, brief
from tokenway.text.chat.conversation.literals import MalformedError, read_json, read_literal, unexpected
from tokenway.text.chat.conversation.probes import CONTENT, END, NAMES, START, TAG, Link, Probes, Slot, calling, loosely
from tokenway.text.chat.conversation.schemas import ANY_TYPE, Signatures, typed
from tokenway.text.chat.messages import Message, plain_copy
from tokenway.text.chat.traits import Traits
from tokenway.text.tokenizer.engines.exact import ExactEngine, any_of

_TEXTS = ("content", "string", "untyped")  # Each runs to the first link that may follow it.
_WORDS = ("name", "name again", "id", "key")
_WORD = r"""[^\n<>"]{1,256}?"""
_PLAIN_WORD = r"""[^\n<>"'=,()]{1,256}?"""
_PROMPT_END = 100  # In characters: enough to see whether a prompt has opened a thought.

_TEST_ARGUMENTS = {"a": ' "x" it\'s \\n\n<é> & ', "b": "7", "c": -1.5, "d": [True, None, {"e": "'\"\n"}], "f": False}
_TEST_SIGNATURES = {NAMES[0]: dict.fromkeys(_TEST_ARGUMENTS, ANY_TYPE) | {"b": frozenset(["string"])}}


class TurnParser:
    """Reads the turns of one template, under one set of options.

    Attributes:
        reads_calls: the template writes calls, and an awkward one came back as it was given.
    """

    def __init__(self, traits: Traits, exact: ExactEngine) -> None:
        self._probes, self._exact = Probes(traits), exact
        if thought := self._probes.thought:
            self._opener = re.compile(loosely(thought[0], before_text=True))
            self._open_at_end = re.compile(loosely(thought[0], after_text=True) + r"\Z")
            self._closer = re.compile(loosely(thought[1], after_text=True, before_text=True))
        self._follow(self._probes.links)
        test = self._probes.body(calling(_TEST_ARGUMENTS))
        calls = self._read_body(test, _TEST_SIGNATURES).get("tool_calls", ())
        self.reads_calls = [call["function"]["arguments"] for call in calls] == [_TEST_ARGUMENTS]
        if not self.reads_calls:
            self._follow([link for link in self._probes.links if {link.source, link.target} <= {START, CONTENT, END}])

    def parse(self, prompt: str, text: str, signatures: Signatures, *, is_finished: bool) -> Message:
        """`text` has no stop token, and is protected as a user's text is where ordinary tokens spell a special one.

        Args:
            prompt: the end of the text that was sampled from.
            signatures: empty for a chat without tools, in which any tool may be called.
        """
        for header in self._probes.headers:
            text = text.removeprefix(header)
        reasoning, body = self._split_thought(prompt, text, is_finished)
        message = {"role": "assistant", **self._read_body(body or "", signatures)}
        if "error" in message and not is_finished:
            message["error"] = f"the turn was cut short, and {message['error']}"
        if reasoning.strip():
            message["reasoning_content"] = self._restore(reasoning)
        if body is None and is_finished:
            message["error"] = "the reasoning is never closed"
        return message

    def _split_thought(self, prompt: str, text: str, is_finished: bool) -> tuple[str, str | None]:
        """The reasoning and the rest of the turn, which is None if the reasoning doesn't end."""
        if self._probes.thought is None:
            return "", text
        prefilled = self._open_at_end.search(prompt[-_PROMPT_END:])
        whole = prefilled[0] + text if prefilled else text
        if not (opener := self._opener.match(whole)):
            return "", text
        if closer := self._closer.search(whole, opener.end()):
            return whole[opener.end() : closer.start()], whole[closer.end() :]
        if prefilled and is_finished and not self._probes.always_closes_thought:
            return "", text  # That is how this template writes an answer with no reasoning.
        return whole[opener.end() :], None

    def _read_body(self, text: str, signatures: Signatures) -> Message:
        try:
            content, calls = self._walk(text, signatures)
            if not calls:
                return {"content": self._restore(content)}
            # A turn must render again, and some templates take only ids of their own form.
            if any("id" in call for call in calls) and not self._probes.body(_with_ids(calls)):
                raise MalformedError("the template refuses the call's id")
            return plain_copy({"content": content if content.strip() else "", "tool_calls": calls}, self._checked)
        except (RecursionError, DataError):
            reason = "the call's values are nested too deeply"
        except ValueError as error:  # Also a number too long to read, or an escape that is no character.
            reason = str(error)
        return {"content": self._restore(text), "error": self._restore(reason)}

    def _walk(self, text: str, signatures: Signatures) -> tuple[str, list[Message]]:
        content = key = ""
        calls: list[Message] = []
        link, position = Link(START, "", START), 0
        while (slot := link.target) != END:
            previous = link
            value, link, position = self._read_slot(slot, text, position)
            if slot.kind == "call" and not signatures and not previous.text.strip() and previous.source == START:
                return text, []  # Without tools, bare JSON is an answer.
            if slot == CONTENT:
                if stray := self._markup.search(value):
                    raise MalformedError(f"{stray[0]!r} stands outside a well-formed call")
                content += value
            elif slot.kind == "key":
                key = value
                self._check_key(key, previous, calls[-1]["function"], signatures)
            elif slot.kind in ("string", "untyped", "literal"):
                function = calls[-1]["function"]
                if slot.kind != "literal":
                    self._check_closed(key, value, signatures)
                if slot.kind == "untyped":
                    value = typed(key, value, signatures.get(function["name"], {}).get(key, ANY_TYPE))
                function["arguments"][key] = value
            elif slot != START:
                is_new = slot.kind == "name" or (slot.kind == "call" and previous.source.kind not in _WORDS)
                if is_new:
                    calls.append({"type": "function", "function": {}})
                _fill(calls[-1], self._members(slot, value), signatures)
        return content, calls

    def _read_slot(self, slot: Slot, text: str, position: int) -> tuple[Any, Link, int]:
        """What fills the slot, the link that follows it, and the end of that link."""
        pattern, links = self._next[slot]
        value: object = None
        if slot.kind in _TEXTS:
            found = pattern.search(text, position)
            if not found and slot == CONTENT:
                return text[position:], Link(CONTENT, "", END), len(text)
            if not found:
                raise MalformedError(f"the call is not closed after {brief(text[position:], 40)}")
            value = text[position : found.start()]
        else:
            if slot.kind == "literal":
                value, position = read_literal(text, position, self._probes.quote)
            elif slot.kind in ("arguments", "call"):
                value, position = read_json(text, position)
            if not (found := pattern.match(text, position)):
                raise unexpected(text, position, "in a call")
            if slot.kind in _WORDS:
                value = found["word"]
        return value, links[str(found.lastgroup)], found.end()

    def _members(self, slot: Slot, value: object) -> dict[str, object]:
        """What a slot gives of a call's `name`, `id` and `arguments`."""
        if slot.kind != "call":
            return {slot.kind.removesuffix(" again"): value}
        keys = self._probes.call_keys
        if not isinstance(value, dict) or not value.keys() <= keys.keys():
            raise MalformedError(f"a call is an object with the keys {list(keys)}, not {brief(value)}")
        return {"name": None} | {keys[key]: member for key, member in value.items()}

    def _check_key(self, key: str, link: Link, function: Message, signatures: Signatures) -> None:
        if key in function["arguments"]:
            raise MalformedError(f"{brief(key)} is given twice")
        follows_bare_quote = link.source.kind == "string" and not TAG.search(link.text)
        if follows_bare_quote and signatures and key not in signatures[function["name"]]:
            raise MalformedError(f"{brief(key)} is either an unknown argument or part of the string before it")

    def _check_closed(self, key: str, value: str, signatures: Signatures) -> None:
        """A value that holds the start of another argument may only have lost its end."""
        for found in self._key_start.finditer(value):
            if not signatures or any(found["word"] in arguments for arguments in signatures.values()):
                raise MalformedError(f"the argument {brief(key)} either is not closed or holds {brief(found[0])}")

    def _follow(self, links: list[Link]) -> None:
        """Compile, for each slot, one pattern that finds the link after it."""
        by_source = defaultdict(list)
        for link in sorted(links, key=_precedence):
            by_source[link.source].append(link)
        plain = {source: "|".join(map(_pattern_of, found)) for source, found in by_source.items()}
        self._next: dict[Slot, tuple[re.Pattern[str], dict[str, Link]]] = {}
        for source, found in by_source.items():
            named = {f"link{number}": link for number, link in enumerate(found)}
            choices = (f"(?P<{name}>{_pattern_of(link)}{self._ahead(link, plain)})" for name, link in named.items())
            word = f"(?P<word>{_WORD})" if source.kind in _WORDS else ""
            self._next[source] = re.compile(f"{word}(?:{'|'.join(choices)})"), named

        outer = [link for link in links if not link.source.opener and not link.target.opener]
        self._markup = any_of([tag for link in outer for tag in TAG.findall(link.text)])
        key = Slot("key")
        openers = [tags[-1] for link in outer if link.target == key and (tags := TAG.findall(link.text))]
        self._key_start = re.compile(f"(?:{any_of(openers).pattern})(?P<word>{_WORD})(?:{plain.get(key, '')})")

    def _ahead(self, link: Link, patterns: dict[Slot, str]) -> str:
        """A link with no tag could be anyone's text, so it counts only if the right thing follows."""
        if TAG.search(link.text):
            return ""
        if link.target.kind in _WORDS and (link.source.kind in _TEXTS or not link.text.strip()):
            return f"(?={_PLAIN_WORD}(?:{patterns[link.target]}))"
        if link.target.kind == "call" and not link.text.strip():
            keys = any_of([f'"{key}"' for key, holds in self._probes.call_keys.items() if holds == "arguments"])
            return rf"(?=\{{(?s:.*?)(?:{keys.pattern})\s*:)"
        return ""

    def _restore(self, text: str) -> str:
        return self._exact.restore(text) if self._exact.secret in text else text

    def _checked(self, text: str) -> str:
        text.encode()  # Raises on half of a surrogate pair, which an escape can spell.
        return self._restore(text)


def _precedence(link: Link) -> tuple[int, bool, bool]:
    """The longest first; of those alike, the turn's end first and free text last."""
    return -len("".join(link.text.split())), link.target != END, link.target == CONTENT


def _pattern_of(link: Link) -> str:
    pattern = loosely(link.text, after_text=link.source.kind in _TEXTS, before_text=link.target.kind in _TEXTS)
    if link.source.kind == "name" and re.match(r" \w", link.text):
        pattern = rf"(?=\s){pattern}"  # Or it would take the end of the name.
    return pattern + r"\Z" if link.target == END else pattern


def _fill(call: Message, members: dict[str, object], signatures: Signatures) -> None:
    function = call["function"]
    if "name" in members:
        name = members["name"]
        if not isinstance(name, str) or not name:
            raise MalformedError("the call has no name")
        if function.setdefault("name", name) != name:
            raise MalformedError(f"the call names both {brief(function['name'])} and {brief(name)}")
        if signatures and name not in signatures:
            raise MalformedError(f"there is no tool {brief(name)}")
    function["arguments"] = members.get("arguments", {})
    if not isinstance(function["arguments"], dict):
        raise MalformedError(f"the arguments are {brief(function['arguments'])}, and not an object")
    if "id" in members:
        call["id"] = str(members["id"])


def _with_ids(calls: list[Message]) -> Message:
    answer = calling({})
    return answer | {"tool_calls": [answer["tool_calls"][0] | {"id": call["id"]} for call in calls if "id" in call]}
