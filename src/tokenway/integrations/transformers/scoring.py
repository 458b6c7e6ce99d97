"""A model's log-probabilities of given tokens, with logits only where a token is scored."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from transformers import PreTrainedModel

from tokenway.core.errors import check_int
from tokenway.core.ragged import Array, on_host
from tokenway.integrations.transformers.engine.forward import Forward, without_dropout
from tokenway.integrations.transformers.engine.plan import passes
from tokenway.integrations.transformers.engine.probe import has_plain_head
from tokenway.integrations.transformers.engine.reading import read_sequences
from tokenway.rows.fields import IGNORE
from tokenway.sampling.token_logprobs.function import token_logprobs
from tokenway.sampling.token_logprobs.hidden import logits_at_once
from tokenway.sampling.token_logprobs.reference import slices


class Example(NamedTuple):
    """`targets` are the tokens that follow the last few `inputs`, or a decoder's. Those that are -100 aren't scored."""

    inputs: Array
    targets: Array


class Scores(NamedTuple):
    """For each of an example's targets that is scored."""

    logprobs: Array
    is_best: Array


class _Pass(NamedTuple):
    """A forward pass's `[rows, n, width]` outputs. Each example has a row of them, and its targets end that row."""

    values: torch.Tensor
    numbers: list[int]
    rows: list[int]
    targets: list[Array]


@torch.inference_mode()
def score(
    model: PreTrainedModel, examples: Sequence[Example], max_batch_tokens: int | None
) -> Iterator[tuple[int, Scores]]:
    """Yields each example's number and scores, in any order."""
    with without_dropout(model):
        if model.config.is_encoder_decoder:
            head, outputs = None, _decoded(model, examples, max_batch_tokens)
        else:
            head = model.get_output_embeddings() if has_plain_head(Forward(model)) else None
            outputs = _continued(model, examples, max_batch_tokens, hidden=head is not None)
        for output in outputs:
            yield from zip(output.numbers, _scores(output, head), strict=True)


def score_choices(model: PreTrainedModel, examples: Sequence[Example], max_batch_tokens: int | None) -> list[Scores]:
    """Each example's scores, in order. Where several have one context, the first row scores all their first tokens,
    so that the others need not read the context's last token again.
    """
    parts: list[tuple[int, Example]] = []
    firsts: dict[bytes, Example] = {}
    for number, example in enumerate(examples):
        inputs, targets = example
        context = inputs[: len(inputs) - len(targets) + 1]
        first = firsts.setdefault(context.astype(np.int64).tobytes(), example)
        if first is example or model.config.is_encoder_decoder:
            parts.append((number, example))
            continue
        parts.append((number, Example(first.inputs, np.array([targets[0], *[IGNORE] * (len(first.targets) - 1)]))))
        if len(targets) > 1:
            parts.append((number, Example(inputs, targets[1:])))
    scores = dict(score(model, [part for _, part in parts], max_batch_tokens))
    pieces: list[list[Scores]] = [[] for _ in examples]
    for index, (number, _) in enumerate(parts):
        pieces[number].append(scores[index])
    return [Scores(*map(np.concatenate, zip(*own, strict=True))) for own in pieces]


def _continued(
    model: PreTrainedModel, examples: Sequence[Example], budget: int | None, *, hidden: bool
) -> Iterator[_Pass]:
    sharing = defaultdict(list)  # Choices of one token have the very same inputs.
    for number, example in enumerate(examples):
        sharing[example.inputs.astype(np.int64).tobytes()].append(number)
    groups = list(sharing.values())
    inputs = [examples[group[0]].inputs for group in groups]
    wanted = [max(len(examples[number].targets) for number in group) for group in groups]
    for read, values in read_sequences(model, inputs, wanted, budget, hidden=hidden):
        rows = [row for row, index in enumerate(read) for _ in groups[index]]
        numbers = [number for index in read for number in groups[index]]
        yield _Pass(values, numbers, rows, [examples[number].targets for number in numbers])


def _decoded(model: PreTrainedModel, examples: Sequence[Example], budget: int | None) -> Iterator[_Pass]:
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
        labels = torch.nn.utils.rnn.pad_sequence(targets, batch_first=True, padding_value=IGNORE)
        output = model(encoder_outputs=(encoded[owners],), attention_mask=mask[owners], labels=labels.to(model.device))
        yield _Pass(output.logits, numbers, list(range(len(numbers))), list(labels.numpy()))


def _scores(output: _Pass, head: Callable[[torch.Tensor], torch.Tensor] | None) -> Iterator[Scores]:
    values, width = output.values, output.values.shape[1]
    scored = [np.flatnonzero(own != IGNORE) for own in output.targets]
    counts = list(map(len, scored))
    columns = [places + width - len(own) for places, own in zip(scored, output.targets, strict=True)]
    ids = [own[places] for places, own in zip(scored, output.targets, strict=True)]
    positions = np.repeat(output.rows, counts) * width + np.concatenate(columns)
    order = np.argsort(positions, kind="stable")
    ends, restored = np.cumsum(counts)[:-1], np.argsort(order)
    scores = _scores_at(values, positions[order], np.concatenate(ids)[order], head)
    return map(Scores, *(np.split(part[restored], ends) for part in scores))


def _scores_at(
    values: torch.Tensor, positions: Array, ids: Array, head: Callable[[torch.Tensor], torch.Tensor] | None
) -> Scores:
    """`positions` count through all rows, and are sorted. Ids at one position, such as choices, share its logits."""
    distinct, owners = np.unique(positions, return_inverse=True)
    places = torch.from_numpy(np.stack(np.divmod(distinct, values.shape[1]))).to(values.device)
    targets = torch.from_numpy(np.stack([owners, ids])).to(values.device)
    logprobs, is_best = [], []
    for part in slices(len(distinct), logits_at_once(values) // getattr(head, "out_features", values.shape[2])):
        picked = values[places[0, part], places[1, part]]
        logits = picked if head is None else head(picked)
        first, last = np.searchsorted(owners, [part.start, part.stop])
        own, tokens = targets[:, first:last].to(logits.device)
        rows = own - part.start
        top, best = logits.max(1)
        below_best = top[rows].float() - logits[rows, tokens].float()
        logprobs.append(token_logprobs(logits, best)[rows] - below_best)
        is_best.append(best[rows] == tokens)
    return Scores(on_host(torch.cat(logprobs)), on_host(torch.cat(is_best)))
