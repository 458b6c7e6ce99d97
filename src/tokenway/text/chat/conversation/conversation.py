"""A chat that holds its messages and its ids together."""

from __future__ import annotations

import functools
import itertools
import warnings
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, NotRequired, TypeAlias, TypedDict, cast
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from tokenway.core.errors import DataError, brief, check_mapping, strict_options
from tokenway.core.ragged import Ragged, on_host
from tokenway.rows.fields import IGNORE
from tokenway.text.chat.chat import ChatSplitter
from tokenway.text.chat.conversation.parser import TurnParser
from tokenway.text.chat.conversation.schemas import signatures_of
from tokenway.text.chat.conversation.transcript import Transcript, learn_reach, shared_length
from tokenway.text.chat.dropped import ANOTHER_TEMPLATE
from tokenway.text.chat.keys import REASONING_KEYS
from tokenway.text.chat.messages import Message, Messages, Tools, clean_answer, clean_tools, plain_copy, tool_name
from tokenway.text.tokenizer.engines.exact import any_of
from tokenway.text.tokenizer.tokenizer import Ids, Tokenizer, TokenizerSource

if TYPE_CHECKING:
    from torch import Tensor

Logprobs: TypeAlias = "Sequence[float] | NDArray[np.floating] | Tensor"

_NEAR = 256  # In characters: how far before a change to look for a token at which encoding can start again.


class Function(TypedDict):
    """The tool that a call names, and the arguments for it."""

    name: str
    arguments: dict[str, Any]


class ToolCall(TypedDict):
    """A call, as OpenAI writes it, but with the arguments as a dict."""

    id: str
    type: str
    function: Function


class Answer(TypedDict):
    """A sampled turn as a message. `error` says why it can't be read; `content` then holds its text as it is."""

    role: str
    content: str
    reasoning_content: NotRequired[str]
    tool_calls: NotRequired[list[ToolCall]]
    error: NotRequired[str]


class _Turn(NamedTuple):
    """A sampled turn: where it lies in its row, and which message it is."""

    row: int
    start: int
    end: int
    logprobs: NDArray[np.float32] | None
    message: int


class _Prompt(NamedTuple):
    """`is_fresh` says that the ids are those of the whole chat rendered anew, so that they start a row."""

    ids: NDArray[np.int32]
    last_text: str
    is_fresh: bool


class _Learnt:
    """What is known of a template under one set of options."""

    def __init__(self, tokenizer: Tokenizer, splitter: ChatSplitter) -> None:
        self.parser = TurnParser(splitter.traits, tokenizer.exact)
        self.reach = functools.cache(functools.partial(learn_reach, splitter.traits))
        self.stops = {tokenizer.exact.id_of(stop): stop for stop in splitter.traits.stops}
        self.specials = {number: spelling for spelling, number in tokenizer.exact.hidden.items()}
        self.added = any_of([text for text in tokenizer.definition.added_ids if text.strip()])


_LEARNT: WeakKeyDictionary[ChatSplitter, _Learnt] = WeakKeyDictionary()


class Conversation:
    """A chat for rollouts: it keeps the very ids that the model sampled, and gives them back as training rows.

    Give the model `prompt_ids`, pass what it sampled to `add_sampled`, `add` a tool's result or the user's turn, and
    go round again. How turns are joined and calls are written is learnt from the chat template.

    Args:
        messages: the start of the chat. Answers among them are not trained.
        tools: JSON schemas. They go into the prompt, and give the arguments of calls their types.
        template_options: the template's own variables, such as `enable_thinking`.
    """

    @strict_options
    def __init__(
        self,
        tok: TokenizerSource,
        messages: Messages,
        tools: Tools | None = None,
        *,
        template_options: Mapping[str, object] | None = None,
    ) -> None:
        self._start(Tokenizer.load(tok), messages, tools, check_mapping("template_options", template_options))
        if self._signatures and not self._learnt.parser.reads_calls:
            cause = "the chat template writes no tool calls, or writes them so that they can't be read back"
            raise DataError(cause, f"{ANOTHER_TEMPLATE} has calls, or leave out tools.")
        template = self.tokenizer.template
        shows_tools = "tools" in template.variables or "tools" in template.keys
        text = self._splitter.render_prompt(messages, tools if shows_tools else None, may_continue=False)
        if not shows_tools and any(name not in text for name in self._signatures):
            warnings.warn("This chat template doesn't show the tools. Describe them in a message.", stacklevel=3)
        self._prompt: _Prompt | None = _Prompt(_frozen(self._encode(text)), text[-_NEAR:], True)
        self._rows: list[NDArray[np.int32]] = []  # Each through its last sampled token.
        self._turns: list[_Turn] = []
        self._sampled = "", ""  # The last turn's text and stop token.
        self._fresh = len(self._transcript.messages), self._prompt.ids  # The last fresh prompt, and its messages.
        self._call_count = sum(len(message.get("tool_calls", ())) for message in self._transcript.messages)

    def _start(self, tok: Tokenizer, messages: Messages, tools: Tools | None, options: dict[str, object]) -> None:
        """Set all that comes from the tokenizer, which a pickle leaves out."""
        self.tokenizer, self._splitter = tok, ChatSplitter.kept(tok, options)
        if self._splitter not in _LEARNT:
            _LEARNT[self._splitter] = _Learnt(tok, self._splitter)
        self._learnt = _LEARNT[self._splitter]
        self._tools, self.template_options = clean_tools(tools, str), options
        cleaned, variables = self._splitter.clean(messages, tools)
        self._tools = self._tools or plain_copy(variables.get("tools"), tok.exact.restore)
        self._signatures = signatures_of(self._tools or ())
        reach = self._learnt.reach(has_system=cleaned[0]["role"] == "system", has_tools="tools" in variables)
        self._transcript = Transcript(self._splitter.traits, variables, reach)
        for message in cleaned:
            self._transcript.append(message)

    @property
    def prompt_ids(self) -> NDArray[np.int32]:
        """What to give the model now, as a read-only array. It ends in the header of the assistant's turn."""
        return self._current_prompt().ids

    @property
    def stop_ids(self) -> list[int]:
        """The tokens that end a turn, for whatever samples it."""
        return list(self._learnt.stops)

    @property
    def messages(self) -> list[dict[str, Any]]:
        """A copy of the chat so far, in OpenAI's form."""
        kept = ({k: v for k, v in one.items() if k not in REASONING_KEYS[1:]} for one in self._transcript.messages)
        return [plain_copy(message, self.tokenizer.exact.restore) for message in kept]

    def add_sampled(self, ids: Ids, logprobs: Logprobs | None = None) -> Answer:
        """Add the turn that the model sampled from `prompt_ids`, and give it as a message.

        Args:
            ids: the new tokens, with their stop token. Without one, the next prompt closes the turn.
            logprobs: one for each of the ids. Give them for every turn, or for none.
        """
        sampled = self._checked_ids(ids)
        checked_logprobs = self._checked_logprobs(logprobs, len(sampled))
        prompt = self._current_prompt()
        answer, text, stop = self._read(prompt, sampled)

        index, row = len(self._transcript.messages), np.concatenate([prompt.ids, sampled], dtype=np.int32)
        if prompt.is_fresh:
            self._fresh = index, prompt.ids
            self._rows.append(row)
        else:
            self._rows[-1] = row
        self._turns.append(_Turn(len(self._rows) - 1, len(prompt.ids), len(row), checked_logprobs, index))
        self._transcript.append(clean_answer(dict(answer), self.tokenizer.exact.protect))
        self._sampled, self._prompt = (text, stop), None
        self._call_count += len(answer.get("tool_calls", ()))
        return answer

    def parse(self, ids: Ids) -> Answer:
        """The message that `add_sampled` would give, without adding it."""
        return self._read(self._current_prompt(), self._checked_ids(ids))[0]

    def add(self, message: Mapping[str, object]) -> None:
        """Add a message that the model didn't write, such as a tool's result or the user's next turn.

        Results with no `tool_call_id` answer the last turn's calls in order.
        """
        try:
            cleaned, _ = self._splitter.clean([message], None)
            if message.get("tools"):
                raise DataError("it has tools", "Give them when you make the conversation.")
        except DataError as error:
            raise DataError(error.cause, error.remedy, f"message {len(self._transcript.messages) + 1}") from None
        for one in cleaned:
            self._transcript.append(self._linked(one) if one["role"] == "tool" else one)
        self._prompt = None

    def rows(self) -> list[dict[str, NDArray[Any]]]:
        """The training rows: one, and another wherever the template rewrote history. Each ends with a sampled turn.

        A row has int64 `input_ids` and `labels`, aligned and unshifted, with -100 for all but the sampled tokens. If
        they were given, it also has float32 `logprobs`: at each sampled token its own, and 0 elsewhere.
        """
        rows: list[dict[str, NDArray[Any]]] = [
            {"input_ids": ids.astype(np.int64), "labels": np.full(len(ids), IGNORE, np.int64)} for ids in self._rows
        ]
        for turn in self._turns:
            row, span = rows[turn.row], slice(turn.start, turn.end)
            row["labels"][span] = row["input_ids"][span]
            if turn.logprobs is not None:
                row.setdefault("logprobs", np.zeros(len(row["labels"]), np.float32))[span] = turn.logprobs
        return rows

    def fork(self) -> Conversation:
        """A copy that goes its own way from here, as for each rollout of a group. It shares the ids so far."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), _transcript=self._transcript.copy(), _rows=[*self._rows], _turns=[*self._turns])
        return twin

    __copy__ = fork

    def __deepcopy__(self, memo: object) -> Conversation:
        return self.fork()

    def __getstate__(self) -> dict[str, object]:
        """Protected text is restored, because another process hides special tokens under another secret."""
        tok = self.tokenizer
        start = (tuple(tok.files.items()), tok.name, tok.commit), self.messages, self._tools, self.template_options
        kept = {name: vars(self)[name] for name in ("_prompt", "_rows", "_turns", "_fresh", "_call_count")}
        return {"start": start, "secret": tok.exact.secret, "sampled": self._sampled, **kept}

    def __setstate__(self, saved: Mapping[str, object]) -> None:
        state: dict[str, Any] = dict(saved)
        definition, *rest = state.pop("start")
        self._start(_shared_tokenizer(*definition), *rest)
        text, stop = state.pop("sampled")
        self._sampled = text.replace(state.pop("secret"), self.tokenizer.exact.secret), stop
        vars(self).update(state)
        if self._prompt:
            _frozen(self._prompt.ids)

    def __repr__(self) -> str:
        return f"Conversation({len(self._transcript.messages)} messages, {len(self._turns)} of them sampled)"

    def _current_prompt(self) -> _Prompt:
        """It is built when it is asked for, because templates group the results of parallel calls."""
        if self._prompt is not None:
            return self._prompt
        if self._transcript.messages[-1].get("tool_calls"):
            remedy = 'Add each with add({"role": "tool", "content": ...}).'
            warnings.warn(f"The last turn's tool calls have no results. {remedy}", stacklevel=3)
        first_new = self._turns[-1].message + 1 if self._turns else self._fresh[0]
        text = self._transcript.seam(first_new - 1, *self._sampled) if self._turns else None
        is_fresh = text is None
        if text is None:
            ids, text = self._rendered_anew()
        else:
            seam = self._splitter.pieces.encode_after("".join(self._sampled)[-_NEAR:], text)
            ids = np.concatenate([self._rows[-1], seam])
        self._transcript.check_shown(first_new, text)
        self._prompt = _Prompt(_frozen(ids), text[-_NEAR:], is_fresh)
        return self._prompt

    def _rendered_anew(self) -> tuple[NDArray[np.int32], str]:
        """The ids of the whole chat's rendering, made by replacing the end of the last such ids; and the new text."""
        since, ids = self._fresh
        before, after = self._transcript.change(since, with_tools=True)
        shared = shared_length(before, after)
        # No token spans an added one, so the text from there on is encoded alone as it is in the whole.
        added = [found.start() for found in self._learnt.added.finditer(before, max(shared - _NEAR, 0), shared)]
        if added:
            old, new = self._encode(before[added[-1] :]), self._encode(after[added[-1] :])
            if np.array_equal(ids[-len(old) :], old):
                return np.concatenate([ids[: -len(old)], new]), after[added[-1] :]
        text = self._transcript.prompt()
        return self._encode(text), text

    def _encode(self, text: str) -> NDArray[np.int32]:
        return self.tokenizer.encode(text, False, rendered=True)

    def _read(self, prompt: _Prompt, sampled: NDArray[np.int64]) -> tuple[Answer, str, str]:
        """A turn's message, its text, and its stop token if it has one."""
        ids = sampled[sampled < self.tokenizer.vocab_size].tolist()  # A model may have more ids, which spell nothing.
        stop = self._learnt.stops.get(int(sampled[-1]), "")
        text = self._decode(ids[:-1] if stop else ids)
        answer = self._learnt.parser.parse(prompt.last_text, text, self._signatures, is_finished=bool(stop))
        for number, call in enumerate(answer.get("tool_calls", ()), self._call_count + 1):
            call.setdefault("id", f"call{number:05d}")
        return cast(Answer, answer), text, stop

    def _decode(self, ids: list[int]) -> str:
        """Where ordinary tokens spell a special one, that stays text, and so is never taken for a call's markup."""
        tok, specials = self.tokenizer, self._learnt.specials
        text = tok.decode(ids)
        spelt = len(tok.exact.spelling.findall(text))
        if not spelt or spelt == sum(map(specials.__contains__, ids)):
            return text
        runs = ((is_special, list(run)) for is_special, run in itertools.groupby(ids, specials.__contains__))
        return "".join(
            tok.decode(run) if is_special else tok.exact.protect(tok.decode(run)) for is_special, run in runs
        )

    def _linked(self, result: Message) -> Message:
        """A tool's result with the id and name of its call, which many templates write."""
        answered = set()
        for message in reversed(self._transcript.messages):
            if message["role"] != "tool":
                break
            answered.add(message.get("tool_call_id"))
        for call in message.get("tool_calls", ()):
            link = {"tool_call_id": call.get("id"), "name": tool_name(call)}
            if (
                "id" in call
                and call["id"] not in answered
                and all(result.get(key, link[key]) == link[key] for key in link)
            ):
                return result | link
        return result

    def _checked_ids(self, ids: Ids) -> NDArray[np.int64]:
        try:
            sampled = Ragged.from_ids([ids], "ids").values
        except DataError:
            sampled = None
        if sampled is None or not len(sampled) or not 0 <= sampled.min() <= sampled.max() < 2**31:
            remedy = "Give a flat list of the ids that the model sampled, at least one, such as a result's token_ids."
            raise DataError(f"ids is {brief(ids)}", remedy)
        if len(sampled) > 1 and sampled[-1] == self.tokenizer.pad_id:
            unpadded = np.trim_zeros(sampled[:-1] - self.tokenizer.pad_id, "b")
            ends_twice = self.tokenizer.pad_id in self._learnt.stops and len(unpadded) < len(sampled) - 1
            if ends_twice or sampled[len(unpadded) - 1] in self._learnt.stops:
                raise DataError("the ids have padding after their stop token", "Give them only up to that token.")
        return sampled

    def _checked_logprobs(self, logprobs: Logprobs | None, count: int) -> NDArray[np.float32] | None:
        if self._turns and (logprobs is None) != (self._turns[0].logprobs is None):
            raise DataError("logprobs are given for only some of the turns", "Give them for every turn, or for none.")
        if logprobs is None:
            return None
        try:
            values = np.array(on_host(logprobs), np.float32)
        except (TypeError, ValueError):
            values = None
        if values is None or values.shape != (count,) or np.isnan(values).any():
            raise DataError(f"logprobs is {brief(logprobs)}", f"Give one number for each of the {count} ids.")
        return values


def _frozen(ids: NDArray[np.int32]) -> NDArray[np.int32]:
    ids.flags.writeable = False
    return ids


@functools.lru_cache(maxsize=2)
def _shared_tokenizer(files: tuple[tuple[str, bytes], ...], name: str, commit: str | None) -> Tokenizer:
    """A worker unpickles many conversations, and loading a tokenizer for each would take longer than their turns."""
    return Tokenizer(dict(files), name, commit)
