"""A growing chat's messages, and what each new one changes in their rendering.

Rendering the whole chat for each turn takes a time that grows with the chat. So only a window is rendered: the system
message, a made-up start that stands for the past, and the last few messages. A template gets windows only if they show
the same changes as whole renderings do, all through a sample chat.
"""

from __future__ import annotations

import bisect
import copy
import re
from typing import NamedTuple

from tokenway.core.errors import DataError
from tokenway.text.chat.dropped import check_marked, check_rendered
from tokenway.text.chat.messages import Message, reasoning_of
from tokenway.text.chat.one_pass import sample_message
from tokenway.text.chat.traits import SAMPLE_TOOLS, Options, Traits, sample_call, sample_result, say
from tokenway.text.tokenizer.engines.exact import any_of

_QUESTION, _ANSWER = say("user", "Hi"), say("assistant", "Done.")
_CALLED = [_QUESTION, sample_call(), sample_result("ok")]
# What stands for the past, by whether that has a call, and whether it has a result.
_LEADS = {
    (True, True): _CALLED,
    (True, False): _CALLED[:2],
    (False, True): [_QUESTION, _ANSWER, sample_result("ok")],
    (False, False): [],
}
# Each step is an answer and what follows it, in the letters of one_pass.py.
_SAMPLE_STEPS = ("Au", "Ct", "ct", "Dt", "Ptt", "ct", "Au", "au", "ct", "Ctu", "dt", "Ct", "au", "Au", "Au", "Ct", "At")


class Reach(NamedTuple):
    """What a template needs in a window, beside the last answer and what follows it.

    Attributes:
        earlier: the answer before it too, if that has any of these parts, because the template then changes it.
        to_final: all since the last answer without calls, where a question can come between calls.
        has_tools: the tools. Writing them out is often most of a template's work.
    """

    earlier: tuple[str, ...]
    to_final: bool
    has_tools: bool


_REACHES = [
    Reach(earlier, to_final, has_tools)
    for earlier in ((), ("content",), ("reasoning_content",), ("content", "reasoning_content"))
    for to_final in (False, True)
    for has_tools in (False, True)
]


class Transcript:
    """Cleaned messages, under one template and its options. With no `reach`, the whole chat is rendered each time."""

    def __init__(self, traits: Traits, options: Options, reach: Reach | None) -> None:
        self.messages: list[Message] = []
        self._traits, self._options, self.reach = traits, options, reach
        self._is_tested = any_of(list(traits.template.tested_strings)).search
        self._head: list[Message] = []  # The system messages that it starts with.
        self._first_call = self._first_result = 0  # Their indices, once there are any.
        self._called_prompt: str | None = None

    def copy(self) -> Transcript:
        twin = copy.copy(self)
        twin.messages = list(self.messages)
        return twin

    def append(self, message: Message) -> None:
        role = message["role"]
        is_system = role in ("system", "developer")
        if is_system and len(self._head) == len(self.messages):
            self._head = [*self._head, message]
        elif is_system or (role == "user" and self._is_tested(message["content"])):
            self.reach = None  # It may be a switch, which acts long after it has left the window.
        elif role in ("tool", "ipython"):
            self._first_result = self._first_result or len(self.messages)
        elif "tool_calls" in message:
            self._first_call = self._first_call or len(self.messages)
        self.messages.append(message)

    def prompt(self) -> str:
        return self._traits.render(self.messages, self._options, prompt=True)

    def change(self, since: int, *, with_tools: bool = False) -> tuple[str, str]:
        """A window's prompt as it was before message `since`, and as it is now. Both end as the whole chat's do."""
        past, recent = self._window(since)
        render, options = self._traits.render, self._options if with_tools else self._window_options
        after = render(past + recent, options, prompt=True)
        if with_tools or past[-1] is not _CALLED[-1]:
            return render(past, options, prompt=True), after
        if self._called_prompt is None:  # It is the same for each round of calls.
            self._called_prompt = render(past, options, prompt=True)
        return self._called_prompt, after

    def seam(self, index: int, text: str, stop: str) -> str | None:
        """What the prompt has after a sampled answer. None if the template now writes it, or the past, otherwise.

        Args:
            text, stop: what was sampled for message `index`. A turn that was cut short has no stop token.
        """
        before, after = self.change(index)
        if not after.startswith(before):
            return None
        rest = after[len(before) :]
        if rest.startswith(text + stop):
            return rest[len(text + stop) :]

        # Either the template rewrites the answer, or the model didn't write it quite as the template does.
        past, recent = self._window(index)
        as_last = self._traits.render([*past, recent[0]], self._window_options)
        own, own_stop = self._traits.split_stop(as_last[len(before) :]) if as_last.startswith(before) else (None, "")
        if own == text and own_stop in (stop, ""):
            return None
        if (seam := _after_respaced(rest, text + stop)) is not None:
            return seam
        if own is not None and rest.startswith(own + stop) and reasoning_of(recent[0]) in own:
            return rest[len(own + stop) :]
        return None

    def check_shown(self, first: int, text: str) -> None:
        """That the messages from `first` on are in `text`, the new end of the prompt."""
        for index, message in enumerate(self.messages[first:], first):
            try:
                check_rendered(message, index, text, with_reasoning=False)
            except DataError:
                if message["role"] != "tool":
                    raise
                # Some templates escape what looks like their own tags, and a tool may print anything.
                check_marked(self._traits, self.messages, self._options, first=index, prompt=True)

    @property
    def _window_options(self) -> Options:
        return self._options if self.reach is None or self.reach.has_tools else self._traits.options

    def _window(self, since: int) -> tuple[list[Message], list[Message]]:
        """What stands for the messages before `since`, and those from there on."""
        messages, head = self.messages, self._head
        start = self._window_start(since, self.reach) if self.reach else 0
        if start <= len(head):
            return messages[:since], messages[since:]
        # Some templates write the chat's first call, or its first result, otherwise than the later ones.
        had_call, had_result = (0 < first < start for first in (self._first_call, self._first_result))
        lead = _LEADS[had_call, had_result]
        if had_result and messages[start]["role"] == "user":
            lead = [*lead, _ANSWER]
        return head + lead + messages[start:since], messages[since:]

    def _window_start(self, since: int, reach: Reach) -> int:
        """An answer after a tool's result, or else a question; 0 if there is neither."""
        messages, start = self.messages, since
        if reach.earlier:
            answer = next((index for index in range(since - 1, 0, -1) if messages[index]["role"] == "assistant"), 0)
            if any(map(messages[answer].get, reach.earlier)):
                start = answer
        roles = [message["role"] for message in messages[max(start - 1, 0) :]]
        if roles[:2] == ["tool", "assistant"] and roles[-1] == "tool" and "user" not in roles:
            return start
        # A final answer or a new question can change all since the last question.
        questions = (index for index in range(start - 1, 0, -1) if messages[index]["role"] == "user")
        return next((index for index in questions if not reach.to_final or _is_final(messages[index - 1])), 0)


def learn_reach(traits: Traits, *, has_system: bool, has_tools: bool) -> Reach | None:
    """The least that shows each change in a sample chat as its whole rendering does, if any window does."""
    tools = SAMPLE_TOOLS if has_tools else None
    messages = [sample_message(letter, f"Start {letter}.") for letter in ("su" if has_system else "u")]
    changes = []
    before = traits.attempt(messages, prompt=True, tools=tools)
    for step in _SAMPLE_STEPS:
        added = [sample_message(letter, f"Text {number}.") for number, letter in enumerate(step, len(messages))]
        if after := traits.attempt(messages + added, prompt=True, tools=tools):
            changes.append((len(messages), len(messages) + len(added), _ends(before, after)))
            messages, before = messages + added, after

    def shows_changes(reach: Reach) -> bool:
        transcript = Transcript(traits, {**traits.options, "tools": tools}, reach)
        for since, end, change in changes:
            for message in messages[len(transcript.messages) : end]:
                transcript.append(message)
            try:
                if _ends(*transcript.change(since)) != change:
                    return False
            except DataError:
                return False
        return True

    return next(filter(shows_changes, _REACHES), None)


def shared_length(a: str, b: str) -> int:
    """Of what both start with. Bisecting compares in C, where a loop over the characters would run in Python."""
    return bisect.bisect(range(len(a)), False, key=lambda index: not b.startswith(a[: index + 1]))


def _ends(before: str, after: str) -> tuple[str, str]:
    shared = shared_length(before, after)
    return before[shared:], after[shared:]


def _is_final(message: Message) -> bool:
    return message["role"] == "assistant" and "tool_calls" not in message


def _after_respaced(text: str, start: str) -> str | None:
    """What follows `start` in a text that begins with it, but for white space."""
    visible = "".join(start.split())
    found = re.match(rf"(?:\s*+\S){{{len(visible)}}}", text)
    if not found or "".join(found[0].split()) != visible:
        return None
    # The white space that `start` ends with is there already.
    rest, spaces = text[found.end() :], start[len(start.rstrip()) :]
    return rest[next(size for size in range(len(spaces), -1, -1) if spaces.endswith(rest[:size])) :]
