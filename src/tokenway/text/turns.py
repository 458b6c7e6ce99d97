"""Which stretches of a rendered chat are trained.

An answer is what the model would have sampled: from the end of its serving prompt through the first stop token, as
the answer renders when it is the last message. Answers whose renderings extend one another share a row.
"""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any

from tokenway.core.errors import DataError
from tokenway.text.exact_engine import any_of
from tokenway.text.messages import Message, required_texts, tool_name
from tokenway.text.tokenizer import Tokenizer

# A row's text, cut into prompt, answer, prompt, answer, ..., and what follows the last answer.
Pieces = list[str]

_ANOTHER_TEMPLATE = "Give a chat_template (--chat-template FILE) that"


class TurnFinder:
    def __init__(self, tokenizer: Tokenizer, options: Mapping[str, Any]) -> None:
        self._template = tokenizer.template
        self._stop = any_of(_stop_spellings(tokenizer, options))

    def split(self, messages: Sequence[Message], options: Mapping[str, Any]) -> list[Pieces]:
        """The chat's rows: one, or more where the template rewrites earlier turns."""
        rows: list[Pieces] = []
        pieces: Pieces = []
        covered = closing = ""  # The open row's text through its last answer, and what the template put after that.
        checked = 0
        for index, message in enumerate(messages):
            if message["role"] != "assistant" or not message.get("weight", 1):
                continue
            try:
                prompt, answer, after = self._render_answer(messages[: index + 1], options)
            except DataError as error:
                raise error.at(f"message {index + 1}") from None
            if not prompt.startswith(covered):
                rows.append([*pieces, closing])
                pieces, covered = [], ""
            for earlier in range(checked, index):
                _check_rendered(messages[earlier], earlier, prompt, is_answer=False)
            _check_rendered(message, index, answer, is_answer=True)
            if not checked:
                _check_tools(options.get("tools") or (), prompt)
            pieces += [prompt[len(covered) :], answer]
            covered, closing, checked = prompt + answer, after, index + 1
        if not pieces:
            raise DataError("the chat has no assistant message to train on", "Add an answer, or remove the chat.")
        if checked < len(messages):
            whole = self._template.render(messages, options, prompt=False)
            if whole.startswith(covered):
                closing = whole[len(covered) :]
        return [*rows, [*pieces, closing]]

    def _render_answer(self, messages: Sequence[Message], options: Mapping[str, Any]) -> tuple[str, str, str]:
        prompt = self._template.render(messages[:-1], options, prompt=True)
        text = self._template.render(messages, options, prompt=False)
        if not text.startswith(prompt):
            cause = "the chat template's answer does not continue its own generation prompt, so its start is unknown"
            raise DataError(cause, f"{_ANOTHER_TEMPLATE} does.")
        stop = self._stop.search(text, len(prompt))
        if stop is None:
            cause = "the chat template ends this answer with no stop token that the tokenizer knows"
            raise DataError(cause, f"{_ANOTHER_TEMPLATE} ends each answer with {{{{ eos_token }}}}.")
        return prompt, text[len(prompt) : stop.end()], text[stop.end() :]


def _stop_spellings(tokenizer: Tokenizer, options: Mapping[str, Any]) -> list[str]:
    """The model's end tokens, and the added token that the template puts straight after an answer."""
    added = {token["id"]: token["content"] for token in tokenizer.definition.pipeline["added_tokens"]}
    stops = [added[number] for number in (tokenizer.eos_id, *tokenizer.definition.stop_ids) if number in added]
    marker = tokenizer.exact.secret
    probe = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": marker}]
    try:
        after = tokenizer.template.render(probe, options, prompt=False).rpartition(marker)[2]
    except DataError:  # The template wants another kind of chat; the real ones will tell.
        return stops
    closer = any_of([spelling for spelling in added.values() if spelling.strip()]).match(after.lstrip())
    return [*stops, closer[0]] if closer else stops


def _check_rendered(message: Message, index: int, text: str, *, is_answer: bool) -> None:
    for name, required in required_texts(message, is_answer=is_answer):
        if required not in text and json.dumps(required, ensure_ascii=False)[1:-1] not in text:
            cause = f"the chat template drops or changes this {message['role']} message's {name}"
            raise DataError(cause, f"{_ANOTHER_TEMPLATE} renders it, or remove it.", f"message {index + 1}")


def _check_tools(tools: Sequence[Mapping[str, Any]], prompt: str) -> None:
    if any(tool_name(tool) not in prompt for tool in tools):
        raise DataError("the chat template drops the chat's tools", f"{_ANOTHER_TEMPLATE} renders them.")
