"""How likely each continuation is after its context."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Literal, NamedTuple, TypeAlias, cast

import numpy as np

from tokenway.core.errors import DataError, brief, check_choice, check_int, import_extra, strict_options
from tokenway.core.ragged import Array
from tokenway.integrations.transformers.models import Device, model_on
from tokenway.jobs.generate.prompts import check_not_rendered, ids_of, listed_prompts, prompt_rows
from tokenway.text.tokenizer.tokenizer import Tokenizer

if TYPE_CHECKING:
    import torch

    from tokenway.jobs.generate.prompts import Prompt, Prompts
    from tokenway.text.tokenizer.tokenizer import Ids, TokenizerSource

Continuation: TypeAlias = "str | Ids"


class Likelihood(NamedTuple):
    """The result of `loglikelihood` for one continuation.

    Attributes:
        logprob: the sum of its tokens' log-probabilities.
        is_greedy: whether each of its tokens is the model's first choice.
    """

    logprob: float
    is_greedy: bool


@strict_options
def loglikelihood(
    model: torch.nn.Module | str | os.PathLike[str],
    tok: TokenizerSource,
    contexts: Prompts,
    continuations: str | Iterable[Continuation],
    *,
    rendered: bool = False,
    max_length: int | None = None,
    overflow: Literal["error", "truncate"] = "error",
    max_batch_tokens: int | None = None,
    device: Device | None = None,
) -> list[Likelihood]:
    """Score each continuation after its context, as for a multiple-choice test. A shared context is read once.

    Two strings are joined as lm-evaluation-harness joins them, so its values are these.

    Args:
        model: a causal or encoder-decoder model of transformers', or its name or folder.
        contexts: one for each continuation, or one for all. Each is a prompt, in any form that `generate` takes.
        continuations: strings or lists of ids.
        rendered: the contexts come from a template, so the special tokens spelt in the strings are those tokens.
        max_length: the most tokens that the model reads at once; by default its own limit.
        overflow: `truncate` cuts the start of a context that is too long.
        max_batch_tokens: the most tokens in the cache at once; by default what fits memory.
        device: for a model that is loaded by name; by default the accelerator, if there is one.
    """
    check_choice("overflow", overflow, ("error", "truncate"))
    tokenizer = Tokenizer.load(tok)
    pairs = _paired(contexts, continuations, tokenizer)
    import_extra("torch", "torch", "Scoring with a model")
    from tokenway.integrations.transformers.engine.forward import Forward
    from tokenway.integrations.transformers.scoring import Example, score_choices

    forward = Forward(model_on(model, device))
    most = forward.positions if max_length is None else check_int("max_length", max_length, 1, forward.positions)
    encoder, examples = _PairEncoder(tokenizer, rendered=rendered, is_seq2seq=forward.is_seq2seq), []
    for index, pair in enumerate(pairs):
        try:
            context, continuation = encoder.encode(*pair)
            forward.check_ids(np.concatenate([context, continuation]))
            inputs = context if forward.is_seq2seq else np.concatenate([context, continuation[:-1]])
            _check_length(len(inputs), len(continuation), most, may_cut=overflow == "truncate")
        except DataError as error:
            raise error.at(f"pair {index}") from None
        examples.append(Example(inputs[-most:], continuation))
    scores = score_choices(forward.model, examples, max_batch_tokens) if examples else []
    return [Likelihood(float(own.logprobs.sum(dtype=np.float64)), bool(own.is_best.all())) for own in scores]


def _paired(contexts: object, continuations: object, tokenizer: Tokenizer) -> list[tuple[object, object]]:
    if not isinstance(continuations, Iterable):
        raise DataError(f"continuations is {brief(continuations)}", "Give a string or a list.")
    ends = [continuations] if isinstance(continuations, str) else list(continuations)
    starts = [] if isinstance(contexts, list | tuple) and not contexts else listed_prompts(contexts, tokenizer)
    if len(starts) == 1:
        starts *= len(ends)
    if len(starts) != len(ends):
        cause = f"there are {len(starts):,} contexts and {len(ends):,} continuations"
        raise DataError(cause, "Give a context for each continuation: repeating one costs nothing.")
    return list(zip(starts, ends, strict=True))


def _check_length(inputs: int, targets: int, most: int, *, may_cut: bool) -> None:
    if targets > most:
        raise DataError(f"the continuation has {targets:,} tokens, and the limit is {most:,}", "Use tw.perplexity.")
    if inputs > most and not may_cut:
        remedy = "Shorten the context, or give overflow='truncate' to cut its start."
        raise DataError(f"the model would read {inputs:,} tokens, and the limit is {most:,}", remedy)


class _PairEncoder:
    def __init__(self, tokenizer: Tokenizer, *, rendered: bool, is_seq2seq: bool) -> None:
        self._tokenizer, self._is_rendered, self._is_seq2seq = tokenizer, rendered, is_seq2seq
        self._last_context: tuple[object, Array] | None = None

    def encode(self, context: object, continuation: object) -> tuple[Array, Array]:
        is_joined = isinstance(context, str) and isinstance(continuation, str)
        if is_joined:
            start, end = self._joined(str(context), str(continuation))
        else:
            start = self._context_ids(context)
            is_text = isinstance(continuation, str)
            end = self._ids(str(continuation)) if is_text else ids_of(continuation, self._tokenizer)
        if not len(end):
            remedy = "Give it some text. If it has, start it with the space or the word that the context ends in."
            raise DataError(f"the continuation {brief(continuation)} adds no token", remedy)
        return start, end

    def _joined(self, context: str, continuation: str) -> tuple[Array, Array]:
        """The context's last spaces start the continuation, whose tokens are those that it adds to the whole."""
        stripped = context.rstrip()
        start = self._context_ids(stripped)
        if self._is_seq2seq or not stripped:
            end = self._ids(context[len(stripped) :] + continuation)
            return start, end[1:] if not context and end[:1].tolist() == start.tolist() else end
        return start, self._ids(context + continuation)[len(start) - len(self._before) :]

    def _context_ids(self, context: object) -> Array:
        if self._last_context is None or not _is_same(self._last_context[0], context):
            self._last_context = context, self._new_context_ids(context)
        return self._last_context[1]

    def _new_context_ids(self, context: object) -> Array:
        tokenizer = self._tokenizer
        if not isinstance(context, str):
            try:
                return prompt_rows([cast("Prompt", context)], tokenizer)[0]
            except DataError as error:
                raise DataError(error.cause, error.remedy, "the context") from None
        if not context:
            return np.array(tokenizer.closing([] if tokenizer.bos_id is None else [tokenizer.bos_id]))
        if not self._is_rendered:
            check_not_rendered(context, tokenizer, chat=False)
        after = tokenizer.wrapping[1] if self._is_seq2seq else []
        return np.array([*self._before, *self._ids(context).tolist(), *after], np.int64)

    @property
    def _before(self) -> Sequence[int]:
        return [] if self._is_rendered else self._tokenizer.wrapping[0]

    def _ids(self, text: str) -> Array:
        return self._tokenizer.encode(text, add_special_tokens=False, rendered=self._is_rendered)


def _is_same(one: object, other: object) -> bool:
    return one is other or (isinstance(one, str) and isinstance(other, str) and one == other)
