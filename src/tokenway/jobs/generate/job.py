"""A model with its settings: ids go in, and results with their text come out."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple, TypeAlias, Unpack, cast

import xxhash

from tokenway.core.errors import DataError, check_int
from tokenway.core.files.checksums import digest
from tokenway.core.ragged import Array, on_host
from tokenway.integrations.transformers.engine.engine import Engine, EngineOptions
from tokenway.integrations.transformers.engine.request import Request
from tokenway.integrations.transformers.generation_config import with_stop_ids
from tokenway.integrations.transformers.models import Device, model_on
from tokenway.jobs.generate.grammars import Masks, grammar_before_answer
from tokenway.sampling.logprobs import LogprobsMode
from tokenway.sampling.params import Controls, RowParams, SamplingParams, per_row
from tokenway.text.chat.chat import ChatSplitter
from tokenway.text.chat.conversation.conversation import Answer
from tokenway.text.chat.conversation.reasoning import Reasoning
from tokenway.text.detokenizer import Detokenizer, checked_stops
from tokenway.text.tokenizer.tokenizer import Tokenizer

if TYPE_CHECKING:
    import torch
    from llguidance import LLMatcher

Model: TypeAlias = "torch.nn.Module | str | os.PathLike[str]"
OnText: TypeAlias = Callable[[int, str], object]

_OF_THE_RUN = dict.fromkeys(["transformers_version", "dtype"])  # A config has these, but they may differ by machine.


@dataclass
class Generation:
    """One result of `generate`: a continuation of a prompt.

    Attributes:
        prompt_index: which prompt this continues.
        text: what was generated, without the stop token or stop string. Under a grammar, also without the reasoning.
        token_ids: what was drawn, with the stop token if there was one.
        finish_reason: `stop` after a stop token, a stop string or a complete structured output; `length` if it was cut
            short, at `max_new_tokens` or the model's last position; `error` if its grammar could not be followed.
        prompt_ids: what the model was given.
        logprobs: the log-probability of each of `token_ids`, if they were asked for.
        top_logprobs: then also, for each of them, the best tokens' ids and log-probabilities, best first.
        message: `token_ids` parsed into content, reasoning and calls: for a `Conversation`, a chat with tools, or a
            structured output that reasoning may come before.
    """

    prompt_index: int
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    finish_reason: str = ""
    prompt_ids: list[int] = field(default_factory=list)
    logprobs: list[float] | None = None
    top_logprobs: list[dict[int, float]] | None = None
    message: Answer | None = None


class Prompt(NamedTuple):
    """A checked prompt.

    Attributes:
        room: the most tokens that it may get.
        place: what an error calls it.
        reasoning: what may come before the text that `grammar` is for.
    """

    number: int
    ids: Array
    params: SamplingParams
    grammar: str | None
    room: int
    place: str
    reasoning: Reasoning | None


class JobOptions(EngineOptions, total=False):
    """Keywords of `generate` that hold for all prompts."""

    n: int | None
    stop: str | Sequence[str]
    skip_special_tokens: bool
    logprobs: int | None
    logprobs_mode: LogprobsMode
    device: Device | None


class Job:
    """`generate` describes the arguments. With `params` of None or a dict, the model's generation config is followed.

    Attributes:
        n: the results for each prompt.
        rows_may_fail: a row whose logits allow no token ends in `error`, and the others go on.
        stops: the caller's stop strings, and the config's.
    """

    def __init__(
        self,
        model: Model,
        tokenizer: Tokenizer,
        params: RowParams | Controls | None,
        max_new_tokens: int | None,
        *,
        has_grammars: bool,
        rows_may_fail: bool = False,
        n: int | None = None,
        stop: str | Sequence[str] = (),
        skip_special_tokens: bool = False,
        logprobs: int | None = None,
        logprobs_mode: LogprobsMode = "raw",
        device: Device | None = None,
        **options: Unpack[EngineOptions],
    ) -> None:
        # Mistakes shouldn't wait for the model to load.
        self._max_new_tokens = None if max_new_tokens is None else check_int("max_new_tokens", max_new_tokens, 1)
        n, stops = None if n is None else check_int("n", n, 1), checked_stops(stop)
        changes = (params or {}) if isinstance(params, Mapping | None) else None
        SamplingParams(**changes or {})
        self._follows_config, self.rows_may_fail = changes is not None, rows_may_fail

        self.tokenizer, self.model = tokenizer, model_on(model, device)
        self.engine = engine = Engine(
            self.model,
            follows_config=self._follows_config,
            logprobs=logprobs,
            logprobs_mode=logprobs_mode,
            masks=self._bitmask if has_grammars else None,
            **options,
        )
        self.n, self.stops = n or engine.n, stops + checked_stops(engine.stop_strings)
        if self.stops and engine.num_beams > 1:
            raise DataError("beam search can't end at stop strings", "Leave them out, or give num_beams=1.")
        self._params = cast(RowParams, params) if changes is None else engine.params(**changes)
        self._skips_special_tokens = skip_special_tokens
        self._logprobs = None if logprobs is None else (logprobs, logprobs_mode)
        self._beams = engine.num_beams, options.get("length_penalty"), options.get("early_stopping")

    def params_for(self, count: int) -> list[SamplingParams]:
        """Each prompt's, with every id that ends an answer."""
        return with_stop_ids(per_row(self._params, count), [*self.engine.stop_ids, *_tokenizer_stops(self.tokenizer)])

    def room(self, ids: Array, params: SamplingParams, grammar: str | None) -> int:
        """The most tokens that a prompt may get. Raises `DataError` for one that can't be continued."""
        self.check_grammar(params, grammar)
        return self.engine.room(ids, self._max_new_tokens)

    def check_grammar(self, params: SamplingParams, grammar: str | None) -> None:
        if grammar is None:
            return
        if self.stops:
            raise DataError("a stop string could end a structured output too soon", "Leave out stop.")
        self._masks.check(grammar, params.stop_token_ids)

    def settings(self) -> dict[str, str]:
        """All that the results depend on besides the prompts and the seed, by the name that a message gives it."""
        settings = {
            "the model": _fingerprint(self.model),
            "its config": digest(repr(self.model.config.to_diff_dict() | _OF_THE_RUN)),
            "its generation config": self.model.generation_config.to_diff_dict() | _OF_THE_RUN,
            "the tokenizer": self.tokenizer.fingerprint,
            "the controls": (self.params_for(1), self._follows_config),
            "max_new_tokens": self._max_new_tokens,
            "n": self.n,
            "stop": self.stops,
            "skip_special_tokens": self._skips_special_tokens,
            "logprobs": self._logprobs,
            "beam search": self._beams,
        }
        return {name: repr(value) for name, value in settings.items()}

    def run(
        self, prompts: Iterable[Prompt], seed_of: Callable[[int], int], on_text: OnText | None = None
    ) -> Generator[tuple[int, Generation], None, None]:
        """Each result as it finishes, with its index: `n` times its prompt's number, plus that of the sample."""
        rows = (
            _Row(self, prompt, prompt.number * self.n + sample, seed_of, on_text)
            for prompt in prompts
            for sample in range(self.n)
        )
        for row in cast(Iterator[_Row], self.engine.run(rows)):
            result = row.result()
            if self._logprobs:
                result.logprobs, result.top_logprobs = row.logprobs, row.top_logprobs
            yield row.index, result

    def stream_for(self, prompt: Prompt) -> Detokenizer:
        least = max(prompt.params.min_new_tokens, prompt.params.min_length - len(prompt.ids))
        context = () if self.model.config.is_encoder_decoder else prompt.ids
        return Detokenizer(
            self.tokenizer,
            context,
            stop=self.stops,
            min_new_tokens=least,
            skip_special_tokens=self._skips_special_tokens,
        )

    def matcher_for(self, grammar: str, params: SamplingParams) -> LLMatcher:
        return self._masks.matcher(grammar, params.stop_token_ids)

    @functools.cached_property
    def _masks(self) -> Masks:
        return Masks(self.tokenizer, self.engine.vocab_size)

    def _bitmask(self, rows: Sequence[Request]) -> Array | None:
        running = cast(Sequence[_Row], rows)
        words = self._masks.bitmask([row.next_matcher for row in running])
        for index, row in enumerate(running):
            if words is not None and not row.token_ids and (token := row.opening_token) is not None:
                words.view("uint32")[index, token // 32] |= 1 << token % 32
        return words


class _Row(Request):
    """Follows its tokens with a detokenizer and matchers, which are made only once it runs."""

    def __init__(
        self, job: Job, prompt: Prompt, index: int, seed_of: Callable[[int], int], on_text: OnText | None
    ) -> None:
        super().__init__(prompt.ids, prompt.params, seed_of(index), prompt.room, index % job.n, place=prompt.place)
        self.index, self._job, self._prompt, self._on_text = index, job, prompt, on_text
        self.may_fail = job.rows_may_fail
        self._pieces: list[str] = []
        self._is_thinking = prompt.reasoning is not None and not prompt.reasoning.is_optional
        self._thought_ids: list[int] = []

    @functools.cached_property
    def matcher(self) -> LLMatcher | None:
        grammar = self._prompt.grammar
        return None if grammar is None else self._job.matcher_for(grammar, self.params)

    @functools.cached_property
    def _thinker(self) -> LLMatcher:
        """The matcher of what comes before the answer."""
        grammar = grammar_before_answer(cast(Reasoning, self._prompt.reasoning), self._job.tokenizer)
        return self._job.matcher_for(grammar, self.params)

    @functools.cached_property
    def opening_token(self) -> int | None:
        """Where the first token may start the answer, the one that opens a thought instead."""
        reasoning = self._prompt.reasoning
        if reasoning is None or not reasoning.is_optional:
            return None
        return int(self._job.tokenizer.encode(reasoning.opener, False, rendered=True)[0])

    @property
    def next_matcher(self) -> LLMatcher | None:
        return self._thinker if self._is_thinking else self.matcher

    @functools.cached_property
    def _stream(self) -> Detokenizer:
        return self._job.stream_for(self._prompt)

    def on_token(self, token: int) -> bool:
        if self._is_thinking or (len(self.token_ids) == 1 and token == self.opening_token):
            self._thought_ids.append(token)
            self._thinker.consume_token(token)
            self._is_thinking = not self._thinker.is_accepting()
            return self._thinker.is_error()
        self._give(self._stream.add(token))
        if self.matcher is None:
            return self._stream.stopped_by is not None
        self.matcher.consume_token(token)
        # The model still draws its stop token, which a training row needs. If a control bans it, the text stands.
        self.may_fail |= self.matcher.is_stopped()
        return self.matcher.is_stopped() and not self.matcher.is_accepting()

    def result(self) -> Generation:
        self._give(self._stream.finish())
        reason = "stop" if self._stream.stopped_by else self.finish_reason
        if (matcher := self.next_matcher) is not None and (reason == "stop" or matcher.is_stopped()):
            reason = "stop" if matcher.is_accepting() else "error"
        text = "".join(self._pieces)
        result = Generation(self._prompt.number, text, self.token_ids, reason, self.prompt_ids.tolist())
        if reasoning := self._prompt.reasoning:
            result.message = {"role": "assistant", "content": text}
            if thought := reasoning.thought_in(self._job.tokenizer.decode(self._thought_ids)):
                result.message["reasoning_content"] = thought
        return result

    def _give(self, piece: str) -> None:
        self._pieces.append(piece)
        if piece and self._on_text:
            self._on_text(self.index, piece)


def _fingerprint(model: torch.nn.Module) -> str:
    """Of a few values from each weight, which is enough to tell two checkpoints apart."""
    checksum = xxhash.xxh3_64()
    for weight in model.parameters():
        if not weight.is_meta:
            checksum.update(on_host(weight.detach().flatten()[:: weight.numel() // 64 + 1]).tobytes())
    return checksum.hexdigest()


def _tokenizer_stops(tokenizer: Tokenizer) -> list[int]:
    """Its end token, and the one with which its chat template closes an answer."""
    if "default" in tokenizer.definition.templates:
        return [tokenizer.exact.id_of(stop) for stop in ChatSplitter.kept(tokenizer, {}).traits.stops]
    return [] if tokenizer.eos_id is None else [tokenizer.eos_id]
