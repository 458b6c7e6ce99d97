"""Trying a model once, on a few tokens, to learn how it may be batched and scored."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable

import numpy as np
import torch

from tokenway.batching.collate.models.probe import Verdict, ordinary_ids
from tokenway.core.errors import DataError
from tokenway.integrations.transformers.engine.forward import Forward, without_dropout
from tokenway.integrations.transformers.engine.held import HeldRows
from tokenway.integrations.transformers.generation_config import overrides

_Trial = Callable[[Forward, list[int]], tuple[torch.Tensor, torch.Tensor]]
_LENGTHS = (17, 16, 15, 2)  # The second shares the first's start, and the third is padded beside the first.


def can_hold_rows(forward: Forward) -> bool:
    """Whether rows can join and leave its cache, and share their starts."""
    is_possible = not (forward.is_seq2seq or forward.counts_padding)
    return is_possible and _holding_agrees(forward)


def can_pad(forward: Forward) -> bool:
    """Whether a prompt gets the same logits in a padded batch of transformers' `generate` as it gets alone."""
    return (forward.is_seq2seq or not forward.counts_padding) and _padding_agrees(forward)


def can_batch(forward: Forward) -> bool:
    """Whether it does at least beside prompts of its own length."""
    return can_pad(forward) or _batching_agrees(forward)


def _tried_once(test: Callable[[Forward, list[int]], bool]) -> Callable[[Forward], bool]:
    """Runs a test on 20 ordinary ids, and remembers its answer for as long as the model lives."""
    answers: weakref.WeakKeyDictionary[torch.nn.Module, bool] = weakref.WeakKeyDictionary()

    @functools.wraps(test)
    def answer(forward: Forward) -> bool:
        model = forward.model
        if model not in answers:
            usable = ordinary_ids(forward.known_ids, vars(model.config) | vars(forward.config))
            with torch.inference_mode(), without_dropout(model):
                answers[model] = test(forward, np.random.RandomState(0).choice(usable, 20).tolist())
        return answers[model]

    return answer


@_tried_once
def has_plain_head(forward: Forward, ids: list[int]) -> bool:
    """Whether the output layer alone makes the logits from the last hidden states. Some models cap or scale them.

    Raises for a model that is not causal.
    """
    rows = [ids[:4], [ids[0], *ids[5:8]]]  # They share only their first token.
    logits = forward.whole(rows)
    firsts = logits[:, 0].float().nan_to_num(neginf=0)
    if (firsts[0] - firsts[1]).abs().max() > firsts.abs().max() * torch.finfo(logits.dtype).eps ** 0.5:
        raise DataError("the model sees the tokens that it is to predict", "Give a causal or an encoder-decoder model.")
    try:
        made = forward.model.get_output_embeddings()(Forward(forward.model, hidden=True).whole(rows))
        return torch.equal(made.float(), logits.float())
    except (AttributeError, RuntimeError, TypeError):
        return False


def _verdict(trial: _Trial) -> Callable[[Forward], bool]:
    """Whether a trial's two results agree."""
    return _tried_once(functools.partial(_agrees, trial))


def _agrees(trial: _Trial, forward: Forward, ids: list[int]) -> bool:
    model, device = forward.model, forward.device.type
    try:
        found, expected = trial(forward, ids)
    except torch.OutOfMemoryError:
        raise
    except Exception:  # Models refuse inputs with errors of every class.
        return False
    # An accelerator may multiply float32 with float16's precision, and autocast shows only in the outputs.
    dtypes = [model.dtype, found.dtype, torch.float32 if device == "cpu" else torch.float16]
    found, expected = (values.float().nan_to_num(torch.nan, neginf=0) for values in (found, expected))
    drift = float((found - expected).abs().max() / expected.abs().max())
    return Verdict(0, drift, max(torch.finfo(dtype).eps for dtype in dtypes)).is_right


@_verdict
def _holding_agrees(forward: Forward, ids: list[int]) -> tuple[torch.Tensor, torch.Tensor]:
    """Starts of one sequence take three more tokens, as drafts and steps give them."""
    held = HeldRows(forward, 0)
    lengths = [_LENGTHS[index] for index in held.add([ids[:length] for length in _LENGTHS])]
    steps = [held.step([ids[length + start : length + stop] for length in lengths]) for start, stop in ((0, 2), (2, 3))]
    alone = forward.whole([ids])[0]
    return torch.cat(steps, dim=1), torch.stack([alone[length : length + 3] for length in lengths])


@_verdict
def _padding_agrees(forward: Forward, ids: list[int]) -> tuple[torch.Tensor, torch.Tensor]:
    return _two_steps(forward, ids[:4], ids[4:16]), _two_steps(forward, ids[:4])


@_verdict
def _batching_agrees(forward: Forward, ids: list[int]) -> tuple[torch.Tensor, torch.Tensor]:
    return _two_steps(forward, ids[:4], ids[4:8]), _two_steps(forward, ids[:4])


def _two_steps(forward: Forward, *prompts: list[int]) -> torch.Tensor:
    """The first prompt's logits. It is put last, so that it can't pass by being what all rows are given."""
    arguments = overrides(forward.model.generation_config, follows_controls=False)
    arguments |= {"max_new_tokens": 2, "output_logits": True, "return_dict_in_generate": True}
    inputs = forward.padded(prompts[::-1])
    output = forward.model.generate(**inputs, **arguments, prefix_allowed_tokens_fn=lambda *_: prompts[0][:1])
    return torch.stack(output.logits)[:, -1]
