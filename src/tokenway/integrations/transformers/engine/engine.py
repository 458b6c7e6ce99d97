"""Settling the options against a model's generation config, and giving each request to the loop that suits it."""

from __future__ import annotations

import functools
import itertools
import math
import numbers
import os
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Literal, TypedDict, Unpack

from tokenway.core.errors import DataError, brief, check_choice, check_int, check_options, import_extra
from tokenway.core.ragged import Array
from tokenway.integrations.transformers import generation_config
from tokenway.integrations.transformers.engine.drawing import Drawing, Masks
from tokenway.integrations.transformers.engine.plan import reading_order
from tokenway.integrations.transformers.engine.request import Request
from tokenway.integrations.transformers.models import model_on
from tokenway.sampling.logprobs import LogprobsMode
from tokenway.sampling.params import Controls, SamplingParams

if TYPE_CHECKING:
    import torch
    from transformers import PreTrainedModel

    from tokenway.integrations.transformers.engine.drafts import Drafter, DraftForward

_BATCHES_IN_A_WINDOW, _MOST_IN_A_WINDOW = 4, 2048  # More would sort better, but delay the first results.
_LOOKUP_TOKENS, _DRAFT_MODEL_TOKENS = 10, 4
_NEW_TOKENS = 256


class EngineOptions(TypedDict, total=False):
    """Keywords of `generate`. None leaves one to the model's generation config.

    Attributes:
        max_batch_tokens: the most tokens in the cache at once; by default what fits memory.
        num_beams, length_penalty, early_stopping: beam search, as in transformers.
        draft: a small model with the same tokenizer (or its name), or "prompt" to look guesses up in the text so far.
        draft_tokens: the longest guess.
    """

    max_batch_tokens: int | None
    num_beams: int | None
    length_penalty: float | None
    early_stopping: bool | Literal["never"] | None
    draft: torch.nn.Module | str | os.PathLike[str] | None
    draft_tokens: int | None


class Engine:
    """Continues any number of prompts. Every setting of the model's generation config is followed or refused.

    Args:
        follows_config: False if the caller's params replace all that the config says of how tokens are chosen.
        masks: gives the running rows' grammar bitmask before each draw.

    Attributes:
        stop_ids, stop_strings, n: the config's, for the caller to put into its requests.
        vocab_size: the width of the logits.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        *,
        follows_config: bool = True,
        logprobs: int | None = None,
        logprobs_mode: LogprobsMode = "raw",
        masks: Masks | None = None,
        **options: Unpack[EngineOptions],
    ) -> None:
        from tokenway.integrations.transformers.engine.forward import Forward

        check_options(options, EngineOptions.__annotations__)
        self._forward, self._config = Forward(model), model.generation_config
        self._settings = generation_config.settings_in(self._config, follows_controls=follows_config)
        self._arguments = generation_config.overrides(self._config, follows_controls=follows_config)
        self.stop_ids, self.stop_strings = generation_config.stop_ids(self._config), self._config.stop_strings
        self.n: int = self._config.num_return_sequences or 1
        head = model.get_output_embeddings()
        self.vocab_size: int = getattr(head, "out_features", None) or self._forward.config.vocab_size

        check_choice("logprobs_mode", logprobs_mode, ("raw", "processed"))
        logprobs = None if logprobs is None else check_int("logprobs", logprobs, 0, self.vocab_size)
        self._drawing = Drawing(masks, logprobs, logprobs_mode)
        budget = options.get("max_batch_tokens")
        self.max_batch_tokens = (
            self._forward.default_budget() if budget is None else check_int("max_batch_tokens", budget, 1)
        )
        self._forward.pass_tokens = min(self._forward.pass_tokens, self.max_batch_tokens)
        self.num_beams = self._settle_beams(options)
        self._draft: DraftForward | None = None
        self._draft_tokens = self._settle_draft(options)

    def params(self, **changes: Unpack[Controls]) -> SamplingParams:
        """The config's controls, with `changes` over them."""
        samples = bool(self._config.do_sample) and self.num_beams == 1
        return generation_config.params_from_config(self._config, changes, samples=samples)

    def room(self, prompt_ids: Array, max_new_tokens: int | None) -> int:
        """The most tokens that a prompt can get: by the argument or else the config, within the model's positions."""
        forward, config, length = self._forward, self._config, len(prompt_ids)
        forward.check_ids(prompt_ids)
        if length >= forward.positions + forward.is_seq2seq:
            cause = f"it has {length:,} tokens, which leaves no room in the model's {forward.positions:,} positions"
            raise DataError(cause, "Shorten it.")
        used = 1 if forward.is_seq2seq else length
        if max_new_tokens is None:
            max_new_tokens = config.max_new_tokens or (config.max_length - used if config.max_length else _NEW_TOKENS)
            if max_new_tokens < 1:
                cause = f"it has {length:,} tokens, and the generation config has max_length={config.max_length}"
                raise DataError(cause, "Give max_new_tokens.")
        room = min(check_int("max_new_tokens", max_new_tokens, 1), forward.positions - used)
        if self._draft_tokens and length + room > (reach := min(forward.reach, (self._draft or forward).reach)):
            cause = f"it can grow to {length + room:,} tokens, and with these models drafts work up to {reach:,}"
            raise DataError(cause, "Lower max_new_tokens, or leave out draft.")
        return room

    def run(self, requests: Iterable[Request]) -> Iterator[Request]:
        """Yields each request as it finishes. It holds only the running ones, and a few batches' worth that wait."""
        # As a decorator it is off while the caller has the turn.
        runner = import_extra("torch", "torch", "Generating").inference_mode()(self._run)
        finished: Iterator[Request] = runner(iter(requests))
        return finished

    def _run(self, requests: Iterator[Request]) -> Iterator[Request]:
        from tokenway.integrations.transformers.engine.continuous import ContinuousBatch
        from tokenway.integrations.transformers.engine.forward import without_dropout
        from tokenway.integrations.transformers.engine.padded import PaddedBatches

        forward, seconds = self._forward, self._config.max_time or math.inf
        shared = forward, self.max_batch_tokens, self._drawing, seconds
        with without_dropout(forward.model, (self._draft or forward).model):
            for is_continuous, pairs in itertools.groupby(self._arranged(requests), lambda pair: pair[0]):
                some = (request for _, request in pairs)
                if is_continuous:
                    yield from ContinuousBatch(*shared, self._drafter()).run(some)
                else:
                    yield from PaddedBatches(*shared, self._settings, self._arguments, self.num_beams).run(some)

    def _arranged(self, requests: Iterator[Request]) -> Iterator[tuple[bool, Request]]:
        """Each window in the order that its loop wants, and whether that is the continuous one."""
        for number, window in enumerate(self._windows(requests)):
            # One prompt has nothing to gain, and would have to wait for the model to be tried.
            is_alone = number == 0 and len(window) == 1 and not self._draft_tokens
            reach = self._forward.reach if not is_alone and self._can_be_continuous else 0
            beyond = [request for request in window if request.most_tokens > reach]
            yield from ((False, request) for request in sorted(beyond, key=lambda request: -len(request.prompt_ids)))
            within = [request for request in window if request.most_tokens <= reach]
            order = reading_order([one.prompt_ids.tolist() for one in within], [one.most_tokens for one in within])
            yield from ((True, within[index]) for index in order)

    def _windows(self, requests: Iterator[Request]) -> Iterator[list[Request]]:
        window, tokens = [], 0
        for request in requests:
            window.append(request)
            tokens += request.most_tokens
            is_full = len(window) > 1 and tokens >= _BATCHES_IN_A_WINDOW * self.max_batch_tokens
            if is_full or len(window) == _MOST_IN_A_WINDOW:
                yield window
                window, tokens = [], 0
        if window:
            yield window

    @functools.cached_property
    def _can_be_continuous(self) -> bool:
        from tokenway.integrations.transformers.engine.probe import can_hold_rows

        needs_generate = self.num_beams > 1 or generation_config.needs_generate(self._config, self._settings)
        return not needs_generate and can_hold_rows(self._forward)

    def _settle_beams(self, options: EngineOptions) -> int:
        config, count = self._config, options.get("num_beams")
        if count is None:
            count = config.num_beams if "num_beams" in self._settings else 1
            if count > 1 and config.do_sample:
                cause = "the model's generation config asks to sample among beams, which is not supported"
                raise DataError(cause, "Give num_beams: 1 to sample, or more to search.")
        penalty, stopping = options.get("length_penalty"), options.get("early_stopping")
        if check_int("num_beams", count, 1) == 1:
            if penalty is not None or stopping is not None:
                raise DataError("length_penalty or early_stopping is given, and there are no beams", "Give num_beams.")
            return 1
        if not self._drawing.is_plain:
            raise DataError("beam search has no logprobs or grammars", "Leave them out, or give num_beams=1.")
        if not (penalty is None or (isinstance(penalty, numbers.Real) and math.isfinite(penalty))):
            raise DataError(f"length_penalty is {brief(penalty)}", "Give a number, such as 1.")
        if stopping not in (None, True, False, "never"):
            raise DataError(f"early_stopping is {brief(stopping)}", "Give True, False or 'never'.")
        for name, given, default in (("length_penalty", penalty, 1.0), ("early_stopping", stopping, False)):
            self._arguments[name] = next(one for one in (given, getattr(config, name), default) if one is not None)
        self._arguments["renormalize_logits"] = "renormalize_logits" in self._settings
        return int(count)

    def _settle_draft(self, options: EngineOptions) -> int:
        """The longest guess; 0 without speculation."""
        draft, most = options.get("draft"), options.get("draft_tokens")
        from_config = self._config.prompt_lookup_num_tokens
        if draft is None and not from_config:
            if most is not None:
                raise DataError("draft_tokens is given, and there is no draft", "Give draft='prompt' or a model.")
            return 0
        from tokenway.integrations.transformers.engine.drafts import DraftForward
        from tokenway.integrations.transformers.engine.probe import can_hold_rows

        remedy = "Leave out draft." if draft else "Set model.generation_config.prompt_lookup_num_tokens = None."
        if not self._can_be_continuous:
            cause = "drafts need a decoder with a plain cache, no beams, and no logits processor in its config"
            raise DataError(cause, remedy)
        default = from_config or _LOOKUP_TOKENS
        if draft is not None and draft != "prompt":
            is_named = isinstance(draft, str | os.PathLike)
            if not is_named and not hasattr(draft, "generation_config"):
                raise DataError(f"draft is {brief(draft)}", "Give 'prompt', a language model, or its name.")
            self._draft = DraftForward(model_on(draft, self._forward.device if is_named else None))
            if not can_hold_rows(self._draft):
                raise DataError("the draft model's cache can't take tokens back", "Give another, or draft='prompt'.")
            default = self._draft.model.generation_config.num_assistant_tokens or _DRAFT_MODEL_TOKENS
        return check_int("draft_tokens", default if most is None else most, 1)

    def _drafter(self) -> Drafter | None:
        from tokenway.integrations.transformers.engine.drafts import DraftModel, PromptLookup

        if self._draft:
            return DraftModel(self._draft, self.max_batch_tokens, self._draft_tokens, self.vocab_size)
        return PromptLookup(self._draft_tokens) if self._draft_tokens else None
