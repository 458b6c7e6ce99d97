"""Reading a chat's answers off one rendering, by the header that the template writes before each."""

from __future__ import annotations

import functools
import itertools
import os
import re
from collections.abc import Sequence

from tokenway.core.errors import DataError
from tokenway.text.chat.dropped import ANOTHER_TEMPLATE, check_marked, check_rendered, check_tools
from tokenway.text.chat.keys import REASONING_KEYS
from tokenway.text.chat.messages import Message
from tokenway.text.chat.traits import SAMPLE_TOOLS, Options, Traits, sample_call, sample_result, say, shared_start
from tokenway.text.chat.turns import Pieces, keeps_reasoning, split_by_prefixes
from tokenway.text.tokenizer.engines.exact import any_of

# A chat's form is a letter for each message, in capitals where it has reasoning.
_LETTERS = {"system": "s", "user": "u", "tool": "t", "assistant": "a"}
_ROLES = {letter: role for role, letter in _LETTERS.items()}
# An answer that calls tools, by whether it has several calls and whether it has text.
_CALL_LETTERS = {(False, False): "c", (False, True): "d", (True, False): "p", (True, True): "q"}
_CALLS = {letter: key for key, letter in _CALL_LETTERS.items()}
_CALL = f"[{''.join(_CALLS)}]"
_USUAL_FORM = re.compile(rf"s?(u({_CALL}t+)*a)*u({_CALL}t+)*(a|{_CALL})?", re.IGNORECASE)
_USUAL_KEYS = {"role", "content", "weight", "tool_calls", "tool_call_id", "name", *REASONING_KEYS}
_SHORT_FORM = 6


class OnePass:
    """The quick way to a chat's row, for one template under one set of options."""

    def __init__(self, traits: Traits) -> None:
        self._traits = traits
        tested = list(traits.template.tested_strings)
        self._is_tested = any_of(tested).search if tested else None
        self._headers = functools.lru_cache(maxsize=1024)(self._header_for)
        self._proven_header = functools.lru_cache(maxsize=1024)(self._prove)

    def split(self, messages: Sequence[Message], options: Options, trained: list[int]) -> Pieces | None:
        """The one row that `split_by_prefixes` gives, in linear time; None unless that is known to be so.

        It is taken as known if the two agree on a sample chat of this form, no message holds anything that the template
        looks for, and this rendering has one header for each answer, with every message in its place.
        """
        if self._is_tested and any(self._is_tested(message["content"]) for message in messages):
            return None
        form = "".join(map(self._letter, messages))
        header = self._proven_header(_sample_form(form), "tools" in options)
        if header is None:
            return None
        try:
            return self._read_off(messages, options, trained, header, "", is_strict=True)
        except DataError:  # The definition will say what is wrong.
            return None

    def as_rendered(self, messages: Sequence[Message], options: Options, trained: list[int]) -> Pieces:
        """One row, with earlier answers as the template writes them in the history."""
        before_answers = {
            one["role"] for one, following in itertools.pairwise(messages) if following["role"] == "assistant"
        }
        header, rest = self._headers(frozenset(before_answers))
        check_marked(self._traits, messages, options)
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
        ends_in_header = len(parts) == len(answers) + 2 and parts[-1] in ("", rest)
        if len(parts) != len(answers) + 1 and not ends_in_header:
            cause = "the answers can't be found by their headers in the rendered chat"
            raise DataError(cause, f"Leave out history='as-rendered'. Or: {ANOTHER_TEMPLATE} heads each alike.")
        if "tools" in options:
            check_tools(options, parts[0] if is_strict else text)
        pieces: Pieces = []
        is_trained = set(trained)
        start = checked = 0  # How much of the text is in `pieces`, and how many messages were looked for.
        position = len(parts[0])  # Of the next header.
        for number, index in enumerate(answers, 1):
            for earlier in range(checked, index):
                try:
                    check_rendered(messages[earlier], earlier, parts[number - 1], with_reasoning=False)
                except DataError:
                    if is_strict:
                        raise
                    check_rendered(messages[earlier], earlier, text, with_reasoning=False)  # It may have been moved.
            checked = index + 1
            begin = position + len(header)
            position = begin + len(parts[number])
            if parts[number].startswith(rest):
                begin += len(rest)
            answer, _ = traits.end_answer(text[begin : position + len(header)], messages[index])
            with_reasoning = index in is_trained and (is_strict or index == answers[-1]) and keeps_reasoning(traits)
            check_rendered(messages[index], index, answer, with_reasoning=with_reasoning)
            if index != len(messages) - 1 and not text.startswith(answer, begin):
                raise DataError("the history has no stop token after an answer", "Leave out history='as-rendered'.")
            if index in is_trained:
                pieces += [text[start:begin], answer]
                start = begin + len(answer)
        return [*pieces, text[start:]]

    def _header_for(self, roles: frozenset[str]) -> tuple[str, str]:
        """What is written between a message of any of these roles and an answer, and what a prompt adds to that."""
        traits, marker = self._traits, self._traits.marker
        headers, rest = [], ""
        for role in sorted(roles):  # The user's comes last, and so gives `rest`. A set's order changes between runs.
            start = [say("user", "Hi"), sample_call(), sample_result(marker)] if role == "tool" else [say(role, marker)]
            prompt = traits.after_marker(start, prompt=True) or ""
            inner = traits.after_marker([*start, say("assistant", "\0"), say("user", "Bye")]) or ""
            headers.append(shared_start(prompt, inner))
            rest = prompt[len(headers[-1]) :]
        shared_end = os.path.commonprefix([header[::-1] for header in headers])[::-1]
        return shared_end, rest

    def _prove(self, form: str, has_tools: bool) -> str | None:
        """The header by which chats of this form can be read off."""
        if not _USUAL_FORM.fullmatch(form):
            return None
        traits = self._traits
        header, rest = self._headers(frozenset(("user", "tool") if "t" in form else ("user",)))
        options = {**traits.options, "tools": SAMPLE_TOOLS} if has_tools else traits.options
        sample = [sample_message(letter, f"text {index}.") for index, letter in enumerate(form)]
        answers = [index for index, message in enumerate(sample) if message["role"] == "assistant"]
        try:
            expected = split_by_prefixes(traits, sample, options, answers)
            found = self._read_off(sample, options, answers, header + rest, "", is_strict=True)
        except DataError:
            return None
        return header + rest if [found] == expected else None

    def _letter(self, message: Message) -> str:
        """`?` where no sample stands for the message."""
        letter = _LETTERS.get(message["role"], "?")
        has_text = bool(message["content"]) and not message["content"].isspace()
        if len(message) == 2:
            return letter if has_text else "?"
        if (message.keys() - _USUAL_KEYS) & self._traits.template.keys:
            return "?"
        if letter != "a":
            return letter if has_text and not message.keys() & {"tool_calls", "reasoning_content"} else "?"
        if calls := len(message.get("tool_calls", ())):
            letter = _CALL_LETTERS[calls > 1, has_text]
        elif not has_text:
            return "?"
        return letter.upper() if "reasoning_content" in message else letter


@functools.lru_cache(maxsize=4096)
def _sample_form(form: str) -> str:
    """A long form as a short one with the same kinds of exchange, each before and after another."""
    if len(form) <= _SHORT_FORM or not _USUAL_FORM.fullmatch(form):
        return form
    *earlier, last = map(_short_exchange, re.findall("u[^u]*", form))
    return form[: form.index("u")] + "".join(sorted(set(earlier))) * 2 + last


def _short_exchange(exchange: str) -> str:
    """With each kind of call, and its results, once."""
    rounds = re.findall(rf"{_CALL}tt?", exchange, re.IGNORECASE)
    return "u" + "".join(sorted(set(rounds))) + exchange[-1].strip("ut")


def sample_message(letter: str, text: str) -> Message:
    if letter == "t":
        return sample_result(text)
    if letter.lower() in _CALLS:
        has_several, has_text = _CALLS[letter.lower()]
        message = sample_call(text if has_text else "", 2 if has_several else 1)
    else:
        message = say(_ROLES[letter.lower()], text)
    return message | dict.fromkeys(REASONING_KEYS, f"why {text}") if letter.isupper() else message
