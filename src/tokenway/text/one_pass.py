"""Reading a chat's answers off one rendering, by the header that the template writes before each."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Sequence

from tokenway.core.errors import DataError
from tokenway.text.exact_engine import any_of
from tokenway.text.messages import Message
from tokenway.text.traits import SAMPLE_TOOLS, Options, Traits, sample_call, sample_result, say, shared_start
from tokenway.text.turns import (
    ANOTHER_TEMPLATE,
    Pieces,
    check_rendered,
    check_tools,
    keeps_reasoning,
    split_by_prefixes,
)

# A chat's form is a letter for each message: system, user, tool; answer, or call; in capitals with reasoning.
_LETTERS = {"system": "s", "user": "u", "tool": "t", "assistant": "a"}
_USUAL_FORM = re.compile(r"s?(u(ct+)*a)*u(ct+)*[ac]", re.IGNORECASE)
_USUAL_KEYS = {
    "role",
    "content",
    "weight",
    "tool_calls",
    "tool_call_id",
    "name",
    "reasoning_content",
    "thinking",
    "reasoning",
}
_SHORT_FORM = 6


class OnePass:
    def __init__(self, traits: Traits) -> None:
        self._traits = traits
        self._is_tested = (
            any_of(list(traits.template.tested_strings)).search if traits.template.tested_strings else None
        )
        self._headers = functools.lru_cache(maxsize=1024)(self._header_for)
        self._proven_header = functools.lru_cache(maxsize=1024)(self._prove)

    def split(self, messages: Sequence[Message], options: Options, trained: list[int]) -> Pieces | None:
        """The one row that `split_by_prefixes` gives, in linear time; None unless that is known to be so.

        It is taken as known if the two agree on a sample chat of this form, no message holds anything that the template
        looks for, and this rendering has one header for each answer, with every message in its place.
        """
        if self._is_tested and any(self._is_tested(message["content"]) for message in messages):
            return None
        header = self._proven_header(_sample_form("".join(map(_letter, messages))), "tools" in options)
        if header is None or trained[-1] != len(messages) - 1:
            return None
        try:
            return self._read_off(messages, options, trained, header, "", is_strict=True)
        except DataError:  # The definition will say what is wrong.
            return None

    def as_rendered(self, messages: Sequence[Message], options: Options, trained: list[int]) -> Pieces:
        """One row, with earlier answers as the template writes them in the history."""
        before_answers = {messages[i - 1]["role"] for i, m in enumerate(messages) if i and m["role"] == "assistant"}
        header, rest = self._headers(frozenset(before_answers))
        return self._read_off(messages, options, trained, header, rest, is_strict=False)

    def _read_off(
        self,
        messages: Sequence[Message],
        options: Options,
        trained: list[int],
        header: str,
        rest: str,
        *,
        is_strict: bool,
    ) -> Pieces:
        """`rest` is what a generation prompt has after `header`, and belongs to the prompt where an answer has it."""
        traits = self._traits
        answers = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
        text = traits.render(messages, options)
        parts = text.split(header) if header.strip() else [text]
        if len(parts) != len(answers) + 1 and (len(parts) != len(answers) + 2 or parts[-1] not in ("", rest)):
            cause = "the answers can't be found by their headers in the rendered chat"
            raise DataError(cause, f"Leave out history='as-rendered'. Or: {ANOTHER_TEMPLATE} heads each alike.")
        if "tools" in options:
            check_tools(options, parts[0] if is_strict else text)
        pieces, start, checked, is_trained = [], 0, 0, set(trained)
        position = len(parts[0])
        for number, index in enumerate(answers, 1):
            for earlier in range(checked, index):
                check_rendered(
                    messages[earlier], earlier, parts[number - 1] if is_strict else text, with_reasoning=False
                )
            begin = position + len(header) + len(rest) * parts[number].startswith(rest)
            position, checked = position + len(header) + len(parts[number]), index + 1
            answer, _ = traits.end_answer(text[begin : position + len(header)], messages[index])
            with_reasoning = index in is_trained and (is_strict or index == answers[-1]) and keeps_reasoning(traits)
            check_rendered(messages[index], index, answer, with_reasoning=with_reasoning)
            if index != answers[-1] and not text.startswith(answer, begin):
                raise DataError("the history has no stop token after an answer", "Leave out history='as-rendered'.")
            if index in is_trained:
                pieces += [text[start:begin], answer]
                start = begin + len(answer)
        return [*pieces, text[start:]]

    def _header_for(self, roles: frozenset[str]) -> tuple[str, str]:
        """What is written between a message of any of these roles and an answer, and what a prompt adds to that."""
        traits, marker = self._traits, self._traits.marker
        headers, rest = [], ""
        for role in roles:
            start = [say("user", "Hi"), sample_call(), sample_result(marker)] if role == "tool" else [say(role, marker)]
            prompt = traits.after_marker(start, prompt=True) or ""
            inner = traits.after_marker([*start, say("assistant", "\0"), say("user", "Bye")]) or ""
            headers.append(shared_start(prompt, inner))
            rest = prompt[len(headers[-1]) :]
        return os.path.commonprefix([header[::-1] for header in headers])[::-1], rest

    def _prove(self, form: str, has_tools: bool) -> str | None:
        """The header by which chats of this form can be read off."""
        if not _USUAL_FORM.fullmatch(form):
            return None
        traits = self._traits
        header, rest = self._headers(frozenset(("user", "tool") if "t" in form else ("user",)))
        options = {**traits.options, "tools": SAMPLE_TOOLS} if has_tools else traits.options
        sample = [_sample_message(letter, f"text {index}.") for index, letter in enumerate(form)]
        answers = [index for index, message in enumerate(sample) if message["role"] == "assistant"]
        try:
            expected = split_by_prefixes(traits, sample, options, answers)
            found = self._read_off(sample, options, answers, header + rest, "", is_strict=True)
        except DataError:
            return None
        return header + rest if [found] == expected else None


def _letter(message: Message) -> str:
    letter = _LETTERS.get(message["role"], "?")
    if len(message) > 2:
        letter = "c" if "tool_calls" in message and letter == "a" else letter
        letter = letter.upper() if "reasoning_content" in message else letter
        if not message.keys() <= _USUAL_KEYS or letter in "SUT":
            return "?"
    is_blank = not message["content"] or message["content"].isspace()
    return letter if is_blank == (letter in "cC") else "?"


@functools.lru_cache(maxsize=4096)
def _sample_form(form: str) -> str:
    """A long form as a short one with the same kinds of exchange, each before and after another."""
    if len(form) <= _SHORT_FORM or not _USUAL_FORM.fullmatch(form):
        return form
    *earlier, last = (re.sub(r"([cC]t+)\1+", r"\1\1", part) for part in re.findall("u[^u]*", form))
    return form[: form.index("u")] + "".join(sorted(set(earlier))) * 2 + last


def _sample_message(letter: str, text: str) -> Message:
    if letter == "t":
        return sample_result(text)
    role = next(role for role, own in _LETTERS.items() if own == letter.lower().replace("c", "a"))
    message = sample_call() if letter in "cC" else say(role, text)
    return message | dict.fromkeys(("reasoning_content", "thinking", "reasoning") * letter.isupper(), f"why {text}")
