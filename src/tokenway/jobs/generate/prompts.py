"""Prompts, in any form, to a padded batch."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Literal, TypeAlias, TypedDict, Unpack, cast, overload

import numpy as np

from tokenway.batching.collate.collate import collate
from tokenway.core.errors import (
    DataError,
    RowError,
    brief,
    check_choice,
    check_int,
    check_mapping,
    import_extra,
    strict_options,
)
from tokenway.core.ragged import Array, Ragged, from_dlpack, on_host
from tokenway.rows.batch import Batch, positions_of, without_padding
from tokenway.rows.located import Row
from tokenway.text.chat.chat import ChatSplitter
from tokenway.text.chat.conversation.conversation import Conversation
from tokenway.text.chat.traits import say
from tokenway.text.tokenizer.tokenizer import Tokenizer

if TYPE_CHECKING:
    import torch
    from torch.distributed import ProcessGroup

    from tokenway.text.chat.messages import Messages, Tools
    from tokenway.text.tokenizer.tokenizer import TokenizerSource

Prompt: TypeAlias = "str | Messages | Conversation | Sequence[int] | Array | torch.Tensor | Mapping[str, object]"
Prompts: TypeAlias = "Prompt | Iterable[Prompt]"
Side = Literal["left", "right"]


class PromptOptions(TypedDict, total=False):
    """The keywords of `encode_prompts`."""

    chat: bool
    tools: Tools | None
    template_options: Mapping[str, object] | None
    rendered: bool
    add_special_tokens: bool
    add_bos: bool
    pad_to_multiple_of: int
    max_new_tokens: int | None
    max_length: int | None
    src: int | None
    group: ProcessGroup | None


@overload
def encode_prompts(
    prompts: Prompts | None,
    tok: TokenizerSource | None,
    padding_side: Side = "left",
    *,
    return_tensors: Literal["np"] = "np",
    **options: Unpack[PromptOptions],
) -> Batch[Array]: ...


@overload
def encode_prompts(
    prompts: Prompts | None,
    tok: TokenizerSource | None,
    padding_side: Side = "left",
    *,
    return_tensors: Literal["pt"],
    **options: Unpack[PromptOptions],
) -> Batch[torch.Tensor]: ...


@strict_options
def encode_prompts(
    prompts: Prompts | None,
    tok: TokenizerSource | None,
    padding_side: Side = "left",
    *,
    chat: bool = False,
    tools: Tools | None = None,
    template_options: Mapping[str, object] | None = None,
    rendered: bool = False,
    add_special_tokens: bool = True,
    add_bos: bool = False,
    pad_to_multiple_of: int = 1,
    max_new_tokens: int | None = None,
    max_length: int | None = None,
    return_tensors: Literal["np", "pt"] = "np",
    src: int | None = None,
    group: ProcessGroup | None = None,
) -> Batch[Array] | Batch[torch.Tensor]:
    """Tokenize prompts into one padded batch, for generating.

    The batch has int64 `[B, L]` `input_ids`, `attention_mask` and `position_ids`, with each prompt's length in
    `.lengths`.

    Args:
        prompts: a string, a conversation or a sequence of ids (a list, array, tensor or row of a prompts store); a
            list of those, or such a store; or a padded batch with its mask. A conversation goes through the chat
            template, and ends in the header of the assistant's turn, or inside its last message if that is an answer.
        chat: treat each string as a user's message.
        tools, template_options: for the chat template.
        rendered: the strings come from a template, so the special tokens spelt in them are those tokens, and no more
            are added. Without it, such a string is refused.
        add_special_tokens: give each plain string what the tokenizer puts around a text.
        add_bos: start each prompt with BOS, unless it does already.
        max_new_tokens: add this many columns of padding on the right, for the tokens to come.
        max_length: make L this (rounded down to the multiple), or with `max_new_tokens` at most this. A prompt
            that leaves no room is an error.
        pad_to_multiple_of: round L up to a multiple, with padding on `padding_side`.
        src, group: only the process of global rank `src` encodes, and every process of the torch.distributed `group`
            gets the batch, or raises its error. The others may give None for `prompts` and `tok`.
    """
    check_choice("return_tensors", return_tensors, ("np", "pt"))

    def encode() -> Batch:
        tokenizer = Tokenizer.load(cast("TokenizerSource", tok))  # Which refuses None.
        rows = prompt_rows(
            prompts,
            tokenizer,
            chat=chat,
            tools=tools,
            template_options=template_options,
            rendered=rendered,
            add_special_tokens=add_special_tokens,
            add_bos=add_bos,
        )
        return _pad(rows, tokenizer.pad_id, padding_side, pad_to_multiple_of, max_new_tokens, max_length)

    batch = encode() if src is None else _broadcast(encode, src, group)
    return batch.tensors() if return_tensors == "pt" else batch


def prompt_rows(
    prompts: Prompts | None,
    tokenizer: Tokenizer,
    *,
    chat: bool = False,
    tools: Tools | None = None,
    template_options: Mapping[str, object] | None = None,
    rendered: bool = False,
    add_special_tokens: bool = True,
    add_bos: bool = False,
) -> list[Array]:
    """Each prompt's ids, with no padding and never empty. The arguments are as in `encode_prompts`."""
    check_one_form(chat, rendered)
    listed = listed_prompts(prompts, tokenizer)
    options = check_mapping("template_options", template_options)
    rows = _encode(listed, tokenizer, tools, options, chat=chat, rendered=rendered, wraps=add_special_tokens)
    rows = _with_bos(rows, tokenizer) if add_bos else rows
    for index, row in enumerate(rows):
        if not len(row):
            raise DataError("it is empty", "Give it some text or a message, or use add_bos.", f"prompt {index}")
    return rows


def check_one_form(chat: bool | None, rendered: bool) -> None:
    if chat and rendered:
        raise DataError("both chat and rendered are given", "Give one: a rendered string has its template already.")


def check_same_vocabulary(prompts: object, tokenizer: Tokenizer) -> None:
    """For a store, or a view of stores. Another tokenizer's ids would be in range, and mean other text."""
    for store in getattr(prompts, "stores", None) or [prompts]:
        if (theirs := getattr(store, "vocabulary_digest", None)) is None:
            continue
        from tokenway.store.identity import vocabulary_digest  # Other prompts need none of the code for stores.

        if theirs != vocabulary_digest(tokenizer.files, Path(tokenizer.name)):
            cause = f"its ids are not those of the tokenizer {tokenizer.name}"
            raise DataError(cause, "Prepare the prompts again with the model's tokenizer.", brief(store, 200))


def check_not_rendered(text: str, tokenizer: Tokenizer, *, chat: bool) -> None:
    """A special token's spelling stays text, which makes nonsense of a template's output.

    That starts with a special token, or holds the header of an answer. A user's message may quote either, so under
    `chat` it takes both.
    """
    spelling = tokenizer.exact.spelling
    if not spelling.search(text):
        return
    first = spelling.match(text.lstrip())
    first_id = first and tokenizer.exact.special_ids[first[0]]
    starts_so = bool(first) and (first_id != tokenizer.unknown_id or first_id == tokenizer.eos_id)
    header = ""
    if "default" in tokenizer.definition.templates:
        traits = ChatSplitter.kept(tokenizer, {}).traits
        header = (traits.after_marker([say("user", traits.marker)], prompt=True) or "").partition("<think>")[0].strip()
    has_header = header != "" and header in text
    if (starts_so and has_header) if chat else (starts_so or has_header):
        remedy = (
            "Give rendered=True (--rendered) to make them tokens; to keep them as text, give a list of messages or ids."
        )
        raise DataError(f"it spells special tokens as a template's output does: {brief(text)}", remedy)


def ids_of(prompt: object, tokenizer: Tokenizer) -> Array:
    """From ready-made ids, or from a row that has them."""
    if isinstance(prompt, Mapping) and "input_ids" in prompt:
        if prompt.get("labels") is not None or (isinstance(prompt, Row) and prompt.schema.rules.has_token_loss):
            remedy = "Give prompts alone, as prepare makes them with task='prompts' (--task prompts)."
            raise DataError("it is a training row, and has nothing left to continue", remedy)
        mask, prompt = prompt.get("attention_mask"), prompt["input_ids"]
        if mask is not None:
            (prompt,) = without_padding({"input_ids": [prompt], "attention_mask": [mask]})
    try:
        ids = Ragged.from_ids([prompt], "it").values
    except DataError as error:
        raise DataError(error.cause, "Give a string, a list of messages or a flat list of ids.") from None
    if ids.size and not 0 <= ids.min() <= ids.max() < tokenizer.vocab_size:
        raise DataError(f"it holds an id outside the vocabulary of {tokenizer.vocab_size}", "Use this tokenizer's ids.")
    return ids


def reader_for(
    prompt: object, tokenizer: Tokenizer, tools: Tools | None, template_options: Mapping[str, object] | None
) -> Conversation | None:
    """What parses the answers to a checked prompt: a `Conversation` itself, or one made of a chat with tools."""
    if isinstance(prompt, Conversation):
        return prompt
    if not tools or not _is_chat(prompt):
        return None
    messages = cast("Messages", prompt)
    if ChatSplitter.kept(tokenizer, template_options or {}).ends_in_answer(messages):
        return None  # What is sampled is only the rest of a turn.
    try:
        return Conversation(tokenizer, messages, tools, template_options=template_options)
    except DataError:  # The template shows the tools, but not how to call them.
        return None


def _is_chat(prompt: object) -> bool:
    return isinstance(prompt, list | tuple) and bool(prompt) and isinstance(prompt[0], Mapping)


def listed_prompts(prompts: object, tokenizer: Tokenizer) -> list[Prompt]:
    """One prompt or many, in any form, as a list."""
    check_same_vocabulary(prompts, tokenizer)
    return cast("list[Prompt]", _listed(prompts, tokenizer.pad_id))


def _listed(prompts: object, pad_id: int) -> list[object]:
    if isinstance(prompts, Mapping) and "input_ids" in prompts:
        ids = from_dlpack(prompts["input_ids"])
        if isinstance(ids, Iterable) and on_host(next(iter(ids), 0)).ndim == 0:  # One row, and not a batch.
            return [prompts]
        prompts = without_padding(prompts) if "attention_mask" in prompts else ids
    prompts = from_dlpack(prompts)
    if isinstance(prompts, str | Conversation):
        return [prompts]
    if isinstance(prompts, Mapping | bytes) or not isinstance(prompts, Iterable) or getattr(prompts, "ndim", 1) == 0:
        raise DataError(
            f"prompts is {brief(prompts)}", "Give a string, a list of messages or of ids, or a list of those."
        )
    array = cast(Array, prompts)  # Or a tensor, where it has an `ndim`.
    if getattr(array, "ndim", 0) == 2 and array.shape[1] > 2:
        for edge in (array[:, :2], array[:, -2:]):
            if (is_padded := (edge == pad_id).all(1)).any() and not is_padded.all():
                raise DataError(
                    "these ids look padded", "Give the whole batch, with its attention_mask; or lists of ids."
                )
    listed = array.tolist() if getattr(prompts, "ndim", 0) == 1 else list(prompts)
    if not listed:
        raise DataError("there is no prompt", "Give at least one.")
    is_message = isinstance(listed[0], Mapping) and "input_ids" not in listed[0]
    return [listed] if is_message or isinstance(listed[0], numbers.Number) else listed


def _encode(
    prompts: Sequence[object],
    tokenizer: Tokenizer,
    tools: Tools | None,
    options: Mapping[str, object],
    *,
    chat: bool,
    rendered: bool,
    wraps: bool,
) -> list[Array]:
    chats = None
    rows: dict[int, Array] = {}
    texts: dict[bool, dict[int, str]] = {False: {}, True: {}}  # By whether they are rendered.
    for index, prompt in enumerate(prompts):
        try:
            if isinstance(prompt, str) and not rendered:
                check_not_rendered(prompt, tokenizer, chat=chat)
                prompt = [say("user", prompt)] if chat else prompt
            if isinstance(prompt, str):
                texts[rendered][index] = prompt
            elif isinstance(prompt, Conversation):
                rows[index] = _ids_of_conversation(prompt, tokenizer, has_options=bool(tools or options))
            elif _is_chat(prompt):
                chats = chats or ChatSplitter.kept(tokenizer, options)
                texts[True][index] = chats.render_prompt(cast("Messages", prompt), tools)
            else:
                rows[index] = ids_of(prompt, tokenizer)
        except DataError as error:
            raise error.at(f"prompt {index}") from None
    if chats is None and (tools or options):
        raise DataError("tools or template_options are given, but no prompt is a conversation", "Give chat=True.")
    for is_rendered, by_index in texts.items():
        if not by_index:
            continue
        try:
            encoded = tokenizer.encode_batch(by_index.values(), wraps and not is_rendered, rendered=is_rendered)
        except RowError as error:
            raise error.error.at(f"prompt {list(by_index)[error.index]}") from None
        for index, ids in zip(by_index, encoded, strict=True):
            rows[index] = ids
    return [rows[index] for index in range(len(prompts))]


def _ids_of_conversation(conversation: Conversation, tokenizer: Tokenizer, *, has_options: bool) -> Array:
    if has_options:
        raise DataError("a Conversation has its own tools and template_options", "Give them when you make it.")
    if conversation.tokenizer is not tokenizer and conversation.tokenizer.fingerprint != tokenizer.fingerprint:
        raise DataError(f"its ids are not those of the tokenizer {tokenizer.name}", "Give its own tokenizer.")
    return conversation.prompt_ids.astype(np.int64)


def _with_bos(rows: list[Array], tokenizer: Tokenizer) -> list[Array]:
    if (bos := tokenizer.bos_id) is None:
        raise DataError(f"the tokenizer {tokenizer.name} has no BOS token", "Leave out add_bos.")
    return [row if row[:1].tolist() == [bos] else np.insert(row, 0, bos) for row in rows]


def _pad(rows: list[Array], pad_id: int, side: Side, multiple: int, new_tokens: int | None, most: int | None) -> Batch:
    lengths = np.array([len(row) for row in rows])
    longest = int(lengths.max())
    room = 0 if new_tokens is None else check_int("max_new_tokens", new_tokens, 1)
    multiple = check_int("pad_to_multiple_of", multiple, 1, 1 << 24)
    if most is not None:
        if longest >= (usable := check_int("max_length", most, 1) // multiple * multiple):
            cause = f"it has {longest:,} tokens, which leaves no room in {usable:,} columns"
            raise DataError(cause, "Shorten it, or raise max_length.", f"prompt {lengths.argmax()}")
        room = min(room or usable, usable - longest)
    extra = -(longest + room) % multiple
    batch = collate([{"input_ids": row} for row in rows], pad_id, kind="sentences", padding_side=side)
    if "position_ids" not in batch:
        batch["position_ids"] = positions_of(batch["attention_mask"])
    columns = (extra, room) if side == "left" else (0, extra + room)
    if any(columns):
        for name, values in batch.items():
            batch[name] = np.pad(values, ((0, 0), columns), constant_values=pad_id if name == "input_ids" else 0)
    return batch


def _broadcast(encode: Callable[[], Batch], src: int, group: ProcessGroup | None) -> Batch:
    distributed = import_extra("torch", "torch", "Sharing prompts between ranks").distributed
    if not distributed.is_initialized():
        raise DataError("src is given, but torch.distributed is not running", "Call init_process_group first.")
    message: list[Batch | DataError] = [Batch()]
    if distributed.get_rank() == src:
        try:
            message = [encode()]
        except DataError as error:
            message = [error]
        except Exception as error:  # Whatever went wrong, the other ranks must not wait for ever.
            message = [DataError(f"the prompts could not be encoded: {error!r}", "Correct them.", f"rank {src}")]
    distributed.broadcast_object_list(message, src, group)
    if isinstance(message[0], DataError):
        raise message[0]
    return message[0]
