"""A model's loss on the trained tokens of a store."""

from __future__ import annotations

import itertools
import math
import os
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, NamedTuple, TypedDict

import numpy as np

from tokenway.core.errors import DataError, check_int, import_extra, strict_options
from tokenway.core.ragged import Array
from tokenway.integrations.transformers.models import Device, model_on
from tokenway.jobs.generate.prompts import check_same_vocabulary
from tokenway.jobs.progress import progress_bar
from tokenway.jobs.stores import as_store
from tokenway.rows.fields import IGNORE
from tokenway.store.identity import TOKENIZER
from tokenway.store.store import Store
from tokenway.text.tokenizer.tokenizer import Tokenizer

if TYPE_CHECKING:
    import torch

    from tokenway.integrations.transformers.engine.forward import Forward
    from tokenway.jobs.stores import StoreLike
    from tokenway.text.tokenizer.tokenizer import TokenizerSource

_DEFAULT_LENGTH = 4096  # Many models allow far more than fits in memory.
_WINDOWS_AT_ONCE = 1024


class Perplexity(TypedDict):
    """A model's loss on some rows, and the windows that it read them in.

    Attributes:
        tokens: how many were scored.
        loss: their mean, in nats. `perplexity` is its exponential.
        bytes: of their text, as UTF-8. Special tokens have none.
        bits_per_byte: the loss of the tokens that are text, over their bytes. None if there are no such tokens.
    """

    rows: int
    tokens: int
    loss: float
    perplexity: float
    bytes: int
    bits_per_byte: float | None
    length: int
    stride: int


class _Window(NamedTuple):
    row: int
    inputs: Array
    targets: Array


@strict_options
def perplexity(
    model: torch.nn.Module | str | os.PathLike[str],
    store: StoreLike,
    length: int | None = None,
    stride: int | None = None,
    *,
    tokenizer: TokenizerSource | None = None,
    split: str | None = None,
    max_batch_tokens: int | None = None,
    device: Device | None = None,
    progress: bool = False,
) -> Perplexity:
    """Measure how well a model predicts a store's trained tokens. Each row is read alone, and each token scored once.

    Args:
        model: a causal or encoder-decoder model of transformers', or its name or folder.
        store: a store, a view of stores, or a path.
        length: the tokens in a window of a long row; by default the model's limit, up to 4,096.
        stride: how many new tokens each later window scores, after `length - stride` of context; by default half.
        tokenizer: the model's, where it is not found under the model's name. The store's ids must be its ids.
        max_batch_tokens: the most tokens in the cache at once; by default what fits memory.
        device: for a model that is loaded by name; by default the accelerator, if there is one.
    """
    store = as_store(store, split)
    import_extra("torch", "torch", "Scoring with a model")
    from tokenway.integrations.transformers.engine.forward import Forward
    from tokenway.integrations.transformers.scoring import Example, score

    forward = Forward(model_on(model, device))
    _check_kind(store, is_seq2seq=forward.is_seq2seq)
    tok = _tokenizer_for(store, tokenizer or forward.model.config.name_or_path, is_named=tokenizer is not None)
    most = forward.positions
    length = min(most, _DEFAULT_LENGTH) if length is None else check_int("length", length, 1, most)
    stride = (length + 1) // 2 if stride is None else check_int("stride", stride, 1, length)

    special_ids = tok.token_facts["special_ids"]
    tokens, size, nats, nats_of_text = 0, 0, 0.0, 0.0
    windows = _windows(store, forward, tok, length, stride)
    with progress_bar(int(store.count_trained(np.arange(len(store))).sum()), enabled=progress) as advance:
        while some := list(itertools.islice(windows, _WINDOWS_AT_ONCE)):
            examples = [Example(window.inputs, window.targets) for window in some]
            for index, (logprobs, _) in score(forward.model, examples, max_batch_tokens):
                scored = some[index].targets[some[index].targets != IGNORE]
                is_text = ~np.isin(scored, special_ids)
                tokens += len(logprobs)
                size += _bytes_of(some[index], scored[is_text], tok, is_seq2seq=forward.is_seq2seq)
                nats -= logprobs.sum(dtype=np.float64)
                nats_of_text -= logprobs[is_text].sum(dtype=np.float64)
                advance(len(logprobs), f"loss {nats / tokens:.4f}")
    if not tokens:
        raise DataError("no token is trained", "Give rows of two tokens or more.", str(store.path))
    loss = float(nats) / tokens
    return Perplexity(
        rows=len(store),
        tokens=tokens,
        loss=loss,
        perplexity=math.exp(min(loss, 700)),
        bytes=size,
        bits_per_byte=float(nats_of_text) / math.log(2) / size if size else None,
        length=length,
        stride=stride,
    )


def _check_kind(store: Store, *, is_seq2seq: bool) -> None:
    rules = store.schema.rules
    if is_seq2seq and not rules.sequences[-1].is_decoded:
        cause = f"an encoder-decoder model can't score {store.schema.kind} rows"
        raise DataError(cause, "Give rows with a source and a target, or a causal model.", str(store.path))
    if not is_seq2seq and not (rules.is_causal and rules.loss in ("ids", "labels")):
        cause = f"a causal model can't score {store.schema.kind} rows"
        raise DataError(cause, "Give text, chats or pairs of chats.", str(store.path))


def _tokenizer_for(store: Store, source: TokenizerSource, *, is_named: bool) -> Tokenizer:
    """The model's, which must be the store's. A model that was saved without one is taken to have the store's."""
    try:
        tokenizer = Tokenizer.load(source)
    except DataError as error:
        if is_named:
            raise
        if TOKENIZER not in store.tokenizer_files:
            raise DataError(
                "neither the model nor the store has a tokenizer", "Give tokenizer (--tokenizer)."
            ) from error
        return Tokenizer(store.tokenizer_files, str(store.path))
    try:
        check_same_vocabulary(store, tokenizer)
    except DataError as error:
        remedy = "Prepare it with the model's tokenizer; or if it was, name that with tokenizer (--tokenizer)."
        raise DataError(error.cause, remedy, str(store.path)) from None
    return tokenizer


def _windows(store: Store, forward: Forward, tok: Tokenizer, length: int, stride: int) -> Iterator[_Window]:
    for row in range(len(store)):
        stored = store.stored(row)
        windows: Iterable[_Window]
        if forward.is_seq2seq:
            windows = [_whole_pair(row, stored["input_ids"], stored["labels"], length)]
        else:
            pairs = [(stored[own.ids], stored[own.labels or own.ids]) for own in store.schema.rules.sequences]
            windows = itertools.chain(*(_slide(row, *pair, tok.wrapping[0], length, stride) for pair in pairs))
        for window in windows:
            try:
                forward.check_ids(np.concatenate([window.inputs, window.targets]))
            except DataError as error:
                raise error.at(f"{store.path}, row {row}") from None
            yield window


def _whole_pair(row: int, source: Array, target: Array, length: int) -> _Window:
    if (longest := max(len(source), len(target))) > length:
        remedy = "Raise length, or prepare with max_length: an encoder-decoder reads a row whole."
        raise DataError(f"it has {longest:,} tokens, and length is {length:,}", remedy, f"row {row}")
    return _Window(row, source.astype(np.int64), target.astype(np.int64))


def _slide(row: int, ids: Array, labels: Array, start: list[int], length: int, stride: int) -> Iterator[_Window]:
    """Every window is full. Each starts with BOS if the row does, since some models are lost without it."""
    keeps_start = length > 1 and len(start) == 1 and ids[:1].tolist() == start
    done = 0  # The tokens after the first that have had their turn.
    while done < len(ids) - 1:
        end = min(done + stride if done else length, len(ids) - 1)
        inputs, targets = ids[max(end - length, 0) : end].astype(np.int64), labels[done + 1 : end + 1].astype(np.int64)
        if keeps_start:
            inputs[0] = start[0]
        if len(scored := np.flatnonzero(targets != IGNORE)):
            unused = len(targets) - 1 - scored[-1]
            yield _Window(row, inputs[: len(inputs) - unused], targets[scored[0] : scored[-1] + 1])
        done = end


def _bytes_of(window: _Window, text_ids: Array, tok: Tokenizer, *, is_seq2seq: bool) -> int:
    if tok.token_bytes is not None:
        return sum(len(tok.token_bytes[token]) for token in text_ids.tolist())
    # Other decoders drop the space before a text's first word, so each run is spelt after some of what precedes it.
    before = window.inputs[:0] if is_seq2seq else window.inputs
    targets, total = window.targets, 0
    for first, last in np.flatnonzero(np.diff(targets != IGNORE, prepend=False, append=False)).reshape(-1, 2):
        lead = before[: len(before) - len(targets) + first + 1][-4:].tolist()
        total += _text_bytes([*lead, *targets[first:last].tolist()], tok) - _text_bytes(lead, tok)
    return total


def _text_bytes(ids: list[int], tok: Tokenizer) -> int:
    return len(tok.decode(ids, skip_special_tokens=True).encode())
