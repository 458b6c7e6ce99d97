"""Conversations to ids and labels."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from datetime import datetime
from typing import Literal, get_args

import numpy as np
from numpy.typing import NDArray

from tokenway.core.errors import DataError, RowError, brief, check_choice, check_mapping, suggest
from tokenway.text.chat.dialects import RESULT_TAG
from tokenway.text.chat.dropped import check_all_rendered, check_marked, check_tools
from tokenway.text.chat.keys import KeyRules
from tokenway.text.chat.messages import (
    Message,
    Messages,
    Tools,
    clean_messages,
    clean_tools,
    plain_copy,
    split_thought,
    tool_name,
)
from tokenway.text.chat.one_pass import OnePass
from tokenway.text.chat.pieces import PieceEncoder
from tokenway.text.chat.traits import Options, Traits
from tokenway.text.chat.turns import HAS_REASONING, Pieces, split_by_prefixes
from tokenway.text.tokenizer.tokenizer import Tokenizer, TokenizerSource

TrainOn = Literal["assistant", "last", "all"]
History = Literal["as-served", "as-rendered"]
TRAINED: tuple[TrainOn, ...] = get_args(TrainOn)
HISTORIES: tuple[History, ...] = get_args(History)

_MOST_KEPT = 16
_RESERVED_VARIABLES = {"messages", "tools", "add_generation_prompt", HAS_REASONING}


def encode_chat(
    messages: Messages,
    tok: TokenizerSource,
    tools: Tools | None = None,
    *,
    train_on: TrainOn = "assistant",
    history: History = "as-served",
    template_options: Mapping[str, object] | None = None,
    system: str | None = None,
    ignore: str | Collection[str] = (),
    **variables: object,
) -> list[dict[str, NDArray[np.int64]]]:
    """Tokenize a conversation for training. It gives one row, or more where the template rewrites history.

    Each has int64 `input_ids` and `labels`, aligned and unshifted, with -100 where a token is not trained.

    Args:
        train_on: `assistant` for each answer whose `weight` is not 0, with its stop token; `last`; or `all` tokens.
        history: `as-served` trains each answer after the very prompt that serving builds; `as-rendered` gives one row.
        template_options: the template's own variables, such as `enable_thinking`. They can also be keywords.
        system: the system prompt, if the chat has none.
        ignore: keys to leave out of the messages. One that is not understood is refused otherwise.
    """
    tokenizer = Tokenizer.load(tok)
    options = check_mapping("template_options", template_options) | variables
    keys = [ignore] if isinstance(ignore, str) else list(ignore)
    splitter = ChatSplitter.kept(tokenizer, options, train_on, history, keys)
    try:
        ids, labels = splitter.pieces.encode(splitter.split(messages, tools, system=system))
    except RowError as error:
        raise error.error from None
    return [{"input_ids": ids[i].astype(np.int64), "labels": labels[i].astype(np.int64)} for i in range(len(ids))]


class ChatSplitter:
    """The one path from messages to rendered text, for training and for prompting.

    Args:
        ignore: as in `encode_chat`. With None, as for serving, no key is refused.
        is_plain: use only the definition in turns.py, to check the quicker way against.
        date: in ISO form, what a template that asks for the time is told.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        template_options: Options,
        train_on: TrainOn = "assistant",
        history: History = "as-served",
        ignore: Collection[str] | None = None,
        *,
        is_plain: bool = False,
        date: str | None = None,
    ) -> None:
        check_choice("train_on", train_on, TRAINED)
        check_choice("history", history, HISTORIES)
        self._protect, self._train_on, self._is_plain = tokenizer.exact.protect, train_on, is_plain
        self._is_as_rendered = history == "as-rendered"
        known = sorted(tokenizer.template.variables - _RESERVED_VARIABLES)
        for name in template_options:
            if name not in known:
                remedy = suggest(name, known) if known else "It takes none."
                raise DataError(f"the chat template has no option {name!r}", remedy)
        options = {
            name: value if name in tokenizer.definition.named_tokens else plain_copy(value, self._protect)
            for name, value in template_options.items()
        }
        if date is not None:
            options["strftime_now"] = datetime.fromisoformat(date).strftime
        template, sources = tokenizer.template, "".join(tokenizer.definition.templates.values())
        left_out = None if ignore is None else {str(key).strip().lower() for key in ignore}
        self._rules = KeyRules(template.keys, left_out, train_on == "all", RESULT_TAG in sources)
        self._has_tools_in_message = "tools" in template.keys and "tools" not in template.variables
        self.traits = Traits(tokenizer, options)
        self._one_pass, self.pieces = OnePass(self.traits), PieceEncoder(tokenizer)

    @classmethod
    def kept(
        cls,
        tokenizer: Tokenizer,
        template_options: Options,
        train_on: TrainOn = "assistant",
        history: History = "as-served",
        ignore: Collection[str] | None = None,
    ) -> ChatSplitter:
        """One from an earlier call with these options, if there was one: learning a template takes a while."""
        kept, key = tokenizer.chat_splitters, repr((template_options, train_on, history, ignore))
        splitter = kept.get(key)
        if not isinstance(splitter, ChatSplitter):
            if len(kept) >= _MOST_KEPT:
                kept.clear()
            splitter = kept[key] = cls(tokenizer, template_options, train_on, history, ignore)
        return splitter

    def render_prompt(
        self, messages: Messages, tools: Tools | None = None, system: str | None = None, *, may_continue: bool = True
    ) -> str:
        """The serving prompt, to be encoded with `rendered=True`. A final answer is left open, to be continued."""
        cleaned, options = self.clean(messages, tools, system)
        is_open = may_continue and cleaned[-1]["role"] == "assistant"
        prompt = self._open_answer(cleaned, options) if is_open else self.traits.render(cleaned, options, prompt=True)
        check_tools(options, prompt)
        check_all_rendered(cleaned, prompt, with_reasoning=False)
        check_marked(self.traits, cleaned, options, prompt=not is_open)
        return prompt

    def ends_in_answer(self, messages: Messages) -> bool:
        return bool(self.clean(messages, None)[0][-1]["role"] == "assistant")

    def split(
        self, messages: Messages, tools: Tools | None = None, first_trained: int = 0, system: str | None = None
    ) -> list[Pieces]:
        """A chat's rows. Answers before message number `first_trained`, from 0, are part of its prompt."""
        cleaned, options = self.clean(messages, tools, system)
        if first_trained and (system is not None or len(cleaned) != len(messages)):
            first_trained = len(self.clean(messages[:first_trained], tools, system)[0])
        if self._train_on == "all":
            return [self._everything(cleaned, options)]
        trained = [
            index
            for index, message in enumerate(cleaned)
            if message["role"] == "assistant" and index >= first_trained and message.get("weight", 1)
        ]
        if not trained:
            raise DataError("the chat has no assistant message to train on", "Add an answer, or remove the chat.")
        if self._train_on == "last":
            trained = trained[-1:]
        pieces = None if self._is_plain else self._one_pass.split(cleaned, options, trained)
        if pieces is None and self._is_as_rendered and len(trained) > 1:
            pieces = self._one_pass.as_rendered(cleaned, options, trained)
        return [pieces] if pieces else split_by_prefixes(self.traits, cleaned, options, trained)

    def _open_answer(self, messages: list[Message], options: Options) -> str:
        *earlier, answer = messages
        content, marker = answer["content"], self.traits.marker
        if "tool_calls" in answer:
            raise DataError("the conversation ends in a tool call", "Add the tool's result, or remove the call.")
        text, found, _ = self.traits.render([*earlier, answer | {"content": content + marker}], options).partition(
            marker
        )
        # Some templates write an empty thought before an answer in which they find no whole one.
        has_two_thoughts = "<think>" in content and text.removesuffix(content).rstrip().endswith("</think>")
        if not found or has_two_thoughts:
            remedy = "Remove that message, or write the prompt out and give it with rendered=True (--rendered)."
            raise DataError("the conversation ends in an answer that the chat template can't leave open", remedy)
        return text

    def _everything(self, messages: list[Message], options: Options) -> Pieces:
        text = self.traits.render(messages, options)
        check_tools(options, text)
        check_all_rendered(messages, text, with_reasoning=not self._is_as_rendered)
        check_marked(self.traits, messages, options, reasoned=() if self._is_as_rendered else range(len(messages)))
        if messages[-1]["role"] == "assistant":
            _, _, answer = split_thought(messages[-1]["content"])
            answer = answer.strip()
            start = max(text.rfind(answer), 0) if answer else 0
            text = text[:start] + "".join(self.traits.end_answer(text[start:], messages[-1]))
        return ["", text, ""]

    def clean(
        self, messages: Messages, tools: Tools | None, system: str | None = None
    ) -> tuple[list[Message], Options]:
        """The messages and the variables, as the template takes them."""
        cleaned = clean_messages(messages, self._protect, self._rules)
        if system is not None and cleaned[0]["role"] not in ("system", "developer"):
            if not isinstance(system, str):
                raise DataError(f"system is {brief(system)}", "Give a string.")
            cleaned.insert(0, {"role": "system", "content": self._protect(system)})
        schemas = self._schemas(cleaned[0], tools) if tools or "tools" in cleaned[0] else None
        return cleaned, {**self.traits.options, "tools": schemas} if schemas else self.traits.options

    def _schemas(self, first: Message, tools: Tools | None) -> list[Message] | None:
        """The tools for the template to write: the chat's, or its first message's, unless that spells them out."""
        schemas = clean_tools(tools, self._protect)
        if not self._has_tools_in_message and (own := clean_tools(first.pop("tools", None), self._protect)):
            if schemas and schemas != own:
                raise DataError("the chat's tools are not those of its first message", "Give them in one place.")
            schemas = own
        text = first["content"]
        if not schemas or first["role"] != "system" or self._protect("<tools>") not in text:
            return schemas
        if all(f'"{name}"' in text or f"'{name}'" in text for name in map(tool_name, schemas)):
            return None
        cause = "the system message lists <tools>, but not all those that the chat has"
        raise DataError(cause, "Give them in one place, or add --ignore tools.")
