"""What a chat template wants and how it closes an answer, learnt by rendering small chats."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

from tokenway.core.errors import DataError
from tokenway.text.chat.messages import Message, function_of
from tokenway.text.templates.budget import RunawayError
from tokenway.text.tokenizer.engines.exact import any_of
from tokenway.text.tokenizer.tokenizer import Tokenizer

Options = Mapping[str, Any]  # A template's variables, which are JSON.

_OPEN_TAG = re.compile(r"[<\[][^<>\[\]\s]*\Z")
SAMPLE_TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "find",
            "description": "Finds.",
            "parameters": {"type": "object", "properties": {"key": {"type": "string", "description": "A key."}}},
        },
    }
]


def say(role: str, content: str) -> Message:
    return {"role": role, "content": content}


def sample_call(content: str = "", count: int = 1) -> Message:
    call = {"type": "function", "function": {"name": "find", "arguments": {"key": "value"}}}
    return say("assistant", content) | {"tool_calls": [{"id": f"call{n + 1:05d}", **call} for n in range(count)]}


def sample_result(content: str) -> Message:
    return say("tool", content) | {"tool_call_id": "call00001", "name": "find"}


def shared_start(a: str, b: str) -> str:
    """What both start with, but never half of a tag."""
    shared = os.path.commonprefix([a, b])
    return shared if shared in (a, b) else _OPEN_TAG.sub("", shared)


class Traits:
    """A template under one set of options.

    Attributes:
        stops: the spellings that end an answer: the model's end tokens, and else the one that this template uses.
    """

    def __init__(self, tokenizer: Tokenizer, options: Options) -> None:
        self.template, self.options, self.marker = tokenizer.template, options, tokenizer.exact.secret + "m"
        self._wants_parts = self._wants_strings = False
        self._learn_forms()

        added = {token["id"]: token["content"] for token in tokenizer.definition.pipeline["added_tokens"]}
        self._eos = added.get(tokenizer.eos_id)
        self.stops = [added[number] for number in (tokenizer.eos_id, *tokenizer.definition.stop_ids) if number in added]
        answered = [say("user", "Hi"), say("assistant", self.marker)]
        after_last = self.after_marker(answered) or ""
        after_earlier = self.after_marker([*answered, say("user", "Bye")]) or ""
        self._learn_stops(after_last, after_earlier, any_of([text for text in added.values() if text.strip()]))
        self._stop = any_of(self.stops)

        # The stop tokens, if any, that open the user's turn and a tool's.
        opening = self._stop.match(after_earlier.removeprefix(after_last))
        self._user_opener = opening[0] if opening else None
        before_result, _ = self._around_marker([say("user", "Hi"), sample_call(), sample_result(self.marker)]) or (
            "",
            "",
        )
        stops = self._stop.findall(before_result)
        self._tool_opener = stops[-1] if stops else self._user_opener

    def _learn_forms(self) -> None:
        """Whether contents must be lists of parts, and arguments JSON strings. Each stays on only if it helps."""
        asked = [say("user", self.marker)]
        if self.after_marker(asked, prompt=True) is None:
            self._wants_parts = True
            self._wants_parts = self.after_marker(asked, prompt=True) is not None
        called = [say("user", "Hi"), sample_call(), sample_result("ok")]
        text = self.attempt(called, tools=SAMPLE_TOOLS)
        if not text or "{'key'" in text:
            self._wants_strings = True
            self._wants_strings = '"key"' in self.attempt(called, tools=SAMPLE_TOOLS)

    def _learn_stops(self, after_last: str, after_earlier: str, added: re.Pattern[str]) -> None:
        """Add the tokens that close an answer and a call, where no known stop does. `after_*` follow an answer."""
        # gpt-oss closes the last answer otherwise than the earlier ones.
        closing = shared_start(after_last, after_earlier) or after_last
        closers = added.findall(closing)
        # A few templates write the next answer's header after every chat, and its first token closes nothing.
        if after_last != closing and self._ends_in_header(after_last):
            closers = closers[:1]
        if not closers:
            return
        if not any_of(self.stops).search(closing):
            self.stops.append(closers[-1])
        after_call = (
            self.attempt([say("user", "Hi"), sample_call()], tools=SAMPLE_TOOLS).rpartition("value")[2].rstrip()
        )
        call_closers = added.findall(after_call)
        if call_closers and after_call.endswith(call_closers[-1]) and not any_of(self.stops).search(after_call):
            self.stops.append(call_closers[-1])

    def render(self, messages: Sequence[Message], options: Options, *, prompt: bool = False) -> str:
        if self._wants_parts or self._wants_strings:
            messages = list(map(self._adapted, messages))
        return self.template.render(messages, options, prompt=prompt)

    def end_answer(self, text: str, message: Message) -> tuple[str, str]:
        """From the text after a prompt: the answer through its stop token, and what follows.

        Where the template writes no stop token, the model ends its turn by opening the next (GLM), or else with EOS.
        """
        if stop := self._stop.search(text):
            return text[: stop.end()], text[stop.end() :]
        if self._user_opener is None:
            stop_token = self._eos
        else:
            stop_token = self._tool_opener if "tool_calls" in message else self._user_opener
        if stop_token is None:
            cause = "the chat template ends this answer with no stop token, and the tokenizer names no end token"
            raise DataError(cause, "Name one with eos_token (--eos-token).")
        return text + stop_token, ""

    def split_stop(self, text: str) -> tuple[str, str]:
        """From the text after a prompt: the answer, and the stop token that the template writes after it, if any."""
        stop = self._stop.search(text)
        return (text[: stop.start()], stop[0]) if stop else (text, "")

    def after_marker(self, messages: Sequence[Message], *, prompt: bool = False) -> str | None:
        """The text that is rendered after the marker; None if that is not rendered."""
        around = self._around_marker(messages, prompt=prompt)
        return around[1] if around else None

    def _around_marker(self, messages: Sequence[Message], *, prompt: bool = False) -> tuple[str, str] | None:
        tools = SAMPLE_TOOLS if any("tool_calls" in message for message in messages) else None
        before, found, after = self.attempt(messages, prompt=prompt, tools=tools).rpartition(self.marker)
        return (before, after) if found else None

    def _ends_in_header(self, text: str) -> bool:
        header = self.after_marker([say("user", self.marker)], prompt=True)
        return text.endswith(header) if header else False

    def attempt(self, messages: Sequence[Message], *, prompt: bool = False, tools: object = None) -> str:
        """A sample chat's rendering, which is empty if the template refuses it."""
        options = {**self.options, "tools": tools} if tools else self.options
        try:
            return self.render(messages, options, prompt=prompt)
        except RunawayError:
            raise
        except DataError:  # The template wants another kind of chat; the real ones will tell.
            return ""

    def _adapted(self, message: Message) -> Message:
        message = dict(message)
        if self._wants_parts:
            message["content"] = [{"type": "text", "text": message["content"]}]
        if self._wants_strings and "tool_calls" in message:
            message["tool_calls"] = json.loads(json.dumps(message["tool_calls"]))
            for function in map(function_of, message["tool_calls"]):
                function["arguments"] = json.dumps(function.get("arguments", {}), ensure_ascii=False)
        return message
