"""A model's log-probabilities of given tokens, with logits only where a token is scored."""

from __future__ import annotations

import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from transformers import PreTrainedModel

from tokenway.batching.collate.models.probe import ordinary_ids
from tokenway.core.errors import DataError, check_int
from tokenway.core.ragged import Array, on_host
from tokenway.integrations.transformers.engine.forward import Forward, without_dropout
from tokenway.integrations.transformers.engine.plan import passes
from tokenway.integrations.transformers.engine.reading import read_sequences
from tokenway.rows.fields import IGNORE
from tokenway.sampling.token_logprobs.function import token_logprobs
from tokenway.sampling.token_logprobs.hidden import logits_at_once
from tokenway.sampling.token_logprobs.reference import slices

_has_plain_head: weakref.WeakKeyDictionary[torch.nn.Module, bool] = weakref.WeakKeyDictionary()


class Example(NamedTuple):
    """`targets` are the tokens that follow the last few `inputs`, or a decoder's. Those that are -100 aren't scored."""

    inputs: Array
    targets: Array


class Scores(NamedTuple):
    """For each of an example's targets that is scored."""

    logprobs: Array
    is_best: Array


# Some examples' numbers, the row of `[rows, n, width]` outputs that each ends in, and those outputs.
_Outputs = Iterator[tuple[list[int], list[int], torch.Tensor]]


@torch.inference_mode()
def score(
    model: PreTrainedModel, examples: Sequence[Example], max_batch_tokens: int | None
) -> Iterator[tuple[int, Scores]]:
    """Yields each example's number and scores, in any order."""
    with without_dropout(model):
        if model.config.is_encoder_decoder:
            head, outputs = None, _decoded(model, examples, max_batch_tokens)
        else:
            head = _plain_head(model)
            outputs = _continued(model, examples, max_batch_tokens, hidden=head is not None)
        for numbers, rows, values in outputs:
            targets = [examples[number].targets for number in numbers]
            yield from zip(numbers, _scores(values, rows, targets, head), strict=True)


def _continued(model: PreTrainedModel, examples: Sequence[Example], budget: int | None, *, hidden: bool) -> _Outputs:
    sharing = defaultdict(list)  # Choices of one token have the very same inputs.
    for number, example in enumerate(examples):
        sharing[example.inputs.astype(np.int64).tobytes()].append(number)
    groups = list(sharing.values())
    inputs = [examples[group[0]].inputs for group in groups]
    wanted = [max(len(examples[number].targets) for number in group) for group in groups]
    for read, values in read_sequences(model, inputs, wanted, budget, hidden=hidden):
        rows = [row for row, index in enumerate(read) for _ in groups[index]]
        yield [number for index in read for number in groups[index]], rows, values


def _decoded(model: PreTrainedModel, examples: Sequence[Example], budget: int | None) -> _Outputs:
    forward = Forward(model)
    most = forward.pass_tokens if budget is None else check_int("max_batch_tokens", budget, 1)
    sources = [tuple(example.inputs.tolist()) for example in examples]
    order = sorted(range(len(examples)), key=lambda number: (-len(sources[number]), sources[number]))
    longest_target = max(len(example.targets) for example in examples)
    for part in passes([max(len(sources[number]), longest_target) for number in order], most):
        numbers = order[part]
        distinct = list(dict.fromkeys(sources[number] for number in numbers))
        owners = [distinct.index(sources[number]) for number in numbers]
        padded = forward.padded(distinct)
        mask = torch.as_tensor(padded["attention_mask"])
        encoded = model.get_encoder()(input_ids=padded["input_ids"], attention_mask=mask)[0]
        targets = [torch.tensor(examples[number].targets, dtype=torch.int64) for number in numbers]
        labels = torch.nn.utils.rnn.pad_sequence(targets, batch_first=True, padding_value=IGNORE).to(model.device)
        logits = model(encoder_outputs=(encoded[owners],), attention_mask=mask[owners], labels=labels).logits
        for row, number in enumerate(numbers):
            yield [number], [row], logits[:, : len(targets[row])]


def _scores(
    values: torch.Tensor, rows: list[int], targets: list[Array], head: Callable[[torch.Tensor], torch.Tensor] | None
) -> Iterator[Scores]:
    scored = [np.flatnonzero(own != IGNORE) for own in targets]
    counts = list(map(len, scored))
    columns = [places + values.shape[1] - len(own) for places, own in zip(scored, targets, strict=True)]
    ids = [own[places] for places, own in zip(scored, targets, strict=True)]
    index = torch.from_numpy(np.stack([np.repeat(rows, counts), np.concatenate(columns), np.concatenate(ids)]))
    index = index.to(values.device)
    logprobs, is_best = [], []
    for part in slices(index.shape[1], logits_at_once(values) // getattr(head, "out_features", values.shape[2])):
        part_rows, part_columns, tokens = index[:, part]
        logits = values[part_rows, part_columns] if head is None else head(values[part_rows, part_columns])
        tokens = tokens.to(logits.device)
        logprobs.append(token_logprobs(logits, tokens))
        is_best.append(logits.argmax(1) == tokens)
    ends = np.cumsum(counts)[:-1]
    return map(Scores, *(np.split(on_host(torch.cat(parts)), ends) for parts in (logprobs, is_best)))


def _plain_head(model: PreTrainedModel) -> torch.nn.Module | None:
    """The output layer, if it alone makes the logits from the last hidden states. Some models cap or scale them."""
    head: torch.nn.Module = model.get_output_embeddings()
    if model not in _has_plain_head:
        forward = Forward(model)
        usable = ordinary_ids(forward.known_ids, vars(model.config) | vars(forward.config))
        ids = np.random.RandomState(0).choice(usable, (2, 4))
        ids[1, 0] = ids[0, 0]
        logits = forward.whole(ids.tolist())
        _check_causal(logits)
        try:
            made = head(Forward(model, hidden=True).whole(ids.tolist()))
            _has_plain_head[model] = torch.equal(made.float(), logits.float())
        except (AttributeError, RuntimeError, TypeError):
            _has_plain_head[model] = False
    return head if _has_plain_head[model] else None


def _check_causal(logits: torch.Tensor) -> None:
    """Of two rows that share only their first token."""
    firsts = logits[:, 0].float().nan_to_num(neginf=0)
    if (firsts[0] - firsts[1]).abs().max() > firsts.abs().max() * torch.finfo(logits.dtype).eps ** 0.5:
        raise DataError("the model sees the tokens that it is to predict", "Give a causal or an encoder-decoder model.")
