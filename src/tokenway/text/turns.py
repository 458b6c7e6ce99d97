"""The definition of which stretches of a rendered chat are trained.

An answer is what the model would have sampled: from the end of its serving prompt through the first stop token, as
the answer renders when it is the last message. Answers whose renderings extend one another share a row.
"""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from typing import Any

from tokenway.core.errors import DataError
from tokenway.text.messages import Message, reasoning_of, required_texts, tool_name
from tokenway.text.traits import Options, Traits, shared_start

# A row's text, cut into prompt, answer, prompt, answer, ..., and what follows the last answer.
Pieces = list[str]

# Only a template that comes from MindSpeed-LLM reads this: there, a prompt depends on its answer.
HAS_REASONING = "answer_has_reasoning"
ANOTHER_TEMPLATE = "Give a chat_template (--chat-template) that"


def split_by_prefixes(
    traits: Traits, messages: Sequence[Message], options: Options, trained: list[int]
) -> list[Pieces]:
    """The rows that train the messages at the ascending indices `trained`. Renders the chat twice for each of them."""
    rows: list[Pieces] = []
    pieces: Pieces = []
    covered = closing = ""  # The open row's text through its last answer, and what the template put after that.
    checked = 0
    for index in trained:
        try:
            prompt, answer, after = _render_answer(traits, messages[: index + 1], options)
        except DataError as error:
            raise error.at(f"message {index + 1}") from None
        if not prompt.startswith(covered):
            rows.append([*pieces, closing])
            pieces, covered = [], ""
        for earlier in range(checked, index):
            check_rendered(messages[earlier], earlier, prompt, with_reasoning=False)
        check_rendered(messages[index], index, answer, with_reasoning=keeps_reasoning(traits))
        if not checked:
            check_tools(options, prompt)
        pieces += [prompt[len(covered) :], answer]
        covered, closing, checked = prompt + answer, after, index + 1
    if checked < len(messages) and (whole := traits.render(messages, options)).startswith(covered):
        closing = whole[len(covered) :]
    return [*rows, [*pieces, closing]]


def keeps_reasoning(traits: Traits) -> bool:
    """False where the caller asked for it to be removed."""
    return not (HAS_REASONING in traits.template.variables and traits.options.get("enable_thinking") is False)


def _render_answer(traits: Traits, messages: Sequence[Message], options: Options) -> tuple[str, str, str]:
    *history, message = messages
    options = {**options, HAS_REASONING: bool(reasoning_of(message))}
    prompt, text = traits.render(history, options, prompt=True), traits.render(messages, options)
    rest = text[len(prompt) :] if text.startswith(prompt) else _after_header(traits, messages, options, text)
    return prompt, *traits.end_answer(rest, message)


def _after_header(traits: Traits, messages: Sequence[Message], options: Options, text: str) -> str:
    """Where a rendering does not start with its prompt, the answer starts where the two part after the last question.

    Some prompts open a thought that the finished answer does not show, and some move the system message.
    """
    *history, message = messages
    history[-1:] = [last | {"content": last["content"] + traits.marker} for last in history[-1:]]
    header, rest = (
        traits.render(chat, options, prompt=chat is history).partition(traits.marker)[2]
        for chat in (history, [*history, message])
    )
    shared = shared_start(header, rest)
    if not shared.strip() or not text.endswith(rest[len(shared) :]):
        cause = "the chat template's answer does not continue its own generation prompt, so its start is unknown"
        raise DataError(cause, f"{ANOTHER_TEMPLATE} does.")
    if header[len(shared) :].strip() and reasoning_of(message) and reasoning_of(message) in rest:
        cause = "this answer has reasoning, but the generation prompt leaves no place for it"
        raise DataError(cause, "Turn thinking on in template_options (--template-options), or remove the reasoning.")
    return rest[len(shared) :]


def check_rendered(message: Message, index: int, text: str, *, with_reasoning: bool) -> None:
    if len(message) == 2 and message["content"] in text:
        return
    for name, required in required_texts(message, with_reasoning=with_reasoning):
        if required not in text and not any(json.dumps(required, ensure_ascii=a)[1:-1] in text for a in (False, True)):
            cause = f"the chat template drops or changes this {message['role']} message's {name}"
            raise DataError(cause, f"{ANOTHER_TEMPLATE} renders it, or remove it.", f"message {index + 1}")


def check_tools(options: Mapping[str, Any], prompt: str) -> None:
    if any(tool_name(tool) not in prompt for tool in options.get("tools") or ()):
        raise DataError("the chat template drops the chat's tools", f"{ANOTHER_TEMPLATE} renders them.")
