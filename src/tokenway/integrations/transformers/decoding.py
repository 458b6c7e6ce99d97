"""Decoding a padded batch. transformers' `generate` sets up the cache and the inputs, and then hands over to this."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch

from tokenway.core.ragged import Array
from tokenway.integrations.transformers import private
from tokenway.integrations.transformers.growing import grow_in_place
from tokenway.integrations.transformers.models import refuse_logits
from tokenway.sampling.arrays import Seed
from tokenway.sampling.params import RowParams
from tokenway.sampling.sampler import Sampler

if TYPE_CHECKING:
    from transformers import Cache, GenerationConfig, LogitsProcessor, PreTrainedModel
    from transformers.utils import ModelOutput

_PER_ROW = ("attention_mask", "position_ids", "token_type_ids", "decoder_attention_mask")
_KNOWN = {*_PER_ROW, "cache", "encoder_outputs", "use_cache", "logits_to_keep"}


class Decoding:
    """A batch in the middle of decoding. Where the model's inputs allow it, equal prompts are read once, and finished
    rows leave the forward pass.

    Attributes:
        sequences: `[B, L]`, the prompts and what was drawn, padded after a row has finished.
        finished: bool `[B]`. The caller sets it.
        rows: those in the forward pass, which are also the sampler's.
        logits, scores: the last step's, before and after `processors`.
        inputs: the model's other inputs, with its cache.
    """

    def __init__(
        self,
        model: PreTrainedModel,
        input_ids: torch.Tensor,
        config: GenerationConfig,
        inputs: dict[str, object],
        params: RowParams,
        seed: Seed,
        processors: Sequence[LogitsProcessor],
    ) -> None:
        self._model, self._config, self.inputs, self._processors = model, config, inputs, processors
        self.sequences, self.finished = input_ids, np.zeros(len(input_ids), bool)
        self.logits = self.scores = torch.empty(0)
        self._has_started = False
        self.rows = np.arange(len(input_ids))
        self._pad_id = private.pad_id_of(config)
        self.sampler = Sampler(params, unpadded(model, input_ids, inputs), seed)
        cache = self._cache
        is_cache_seen = config.return_dict_in_generate or private.is_callers_cache(cache)
        if not is_cache_seen:
            grow_in_place(cache)
        # Other people's processors may hold a state for each row, and a cache that the caller sees must stay whole.
        self._can_select = (
            not (processors or is_cache_seen)
            and hasattr(cache, "reorder_cache")
            and not cache.is_compileable
            and all(name in _KNOWN for name, value in inputs.items() if value is not None)
            and all(value.ndim == 2 for value in self._per_row().values())
        )
        is_compiled = private.wants_compiling(model, inputs, config)
        self._forward = model.get_compiled_call(config.compile_config) if is_compiled else model

    def step(self) -> Array:
        """Each row's next token, which is added to `sequences`; padding for a row that had finished."""
        self.score()
        return self.extend(self.rows, self.sampler.step(self.scores).cpu().numpy())

    def score(self) -> None:
        """The first half of `step`: set `logits` and `scores`."""
        self.scores = self.logits = self._next_logits() if self._has_started else self._prefill()
        self._has_started = True
        if self._processors:
            self.scores = self.logits.to(self.sequences.device, torch.float32, copy=True)
            for processor in self._processors:
                self.scores = processor(self.sequences, self.scores)

    def extend(self, rows: Array, drawn: Array) -> Array:
        """The second half, given the tokens that the sampler drew for these rows of the batch."""
        tokens = np.full(len(self.finished), self._pad_id)
        tokens[rows] = drawn
        tokens[self.finished] = self._pad_id
        if (tokens < 0).any():
            refuse_logits(f"row {tokens.argmin()}")
        self.sequences = torch.cat([self.sequences, self._tensor(tokens)[:, None]], dim=1)
        return tokens

    def finish_stopped_rows(self) -> None:
        """Those that drew one of their `stop_token_ids`."""
        self.finished[self.rows] |= self.sampler.finished

    @property
    def _cache(self) -> Cache:
        return self.inputs.get("cache")

    def _per_row(self) -> dict[str, torch.Tensor]:
        return {name: value for name in _PER_ROW if isinstance(value := self.inputs.get(name), torch.Tensor)}

    def _prefill(self) -> torch.Tensor:
        ids, copies = self.sequences, None
        if self._can_select and not self._model.config.is_encoder_decoder:
            given = [ids, *(value.expand(len(ids), -1) for value in self._per_row().values())]
            keys = torch.cat(given, dim=1).cpu().numpy()
            is_new = np.append(True, (keys[1:] != keys[:-1]).any(axis=1))
            if not is_new.all():
                first, copies = self._tensor(np.flatnonzero(is_new)), self._tensor(np.cumsum(is_new) - 1)
                ids = ids[first]
                self._select_inputs(first)
        logits = self._take(private.prefill(self._model, ids, self._config, self.inputs))
        if copies is None:
            return logits
        self._select_inputs(copies)
        self._cache.reorder_cache(copies)
        return logits[copies]

    def _next_logits(self) -> torch.Tensor:
        if self._can_select and (is_done := self.finished[self.rows]).any():
            kept = np.flatnonzero(~is_done)
            self.rows = self.rows[kept]
            self.sampler.keep(kept)
            self._select_inputs(self._tensor(kept))
            self._cache.reorder_cache(self._tensor(kept))
        elif (positions := self._per_row().get("position_ids")) is not None and positions.shape[:-1] == self.rows.shape:
            # A finished row that has to stay must not run past the model's last position.
            last = (getattr(self._model.config, "max_position_embeddings", None) or 2**62) - 1
            is_finished = self._tensor(self.finished[self.rows])[:, None].to(positions.device)
            self.inputs["position_ids"] = torch.where(is_finished, positions.clamp(max=last), positions)
        ids, length = self.sequences[self._tensor(self.rows)], 1 if self.inputs["use_cache"] else None
        prepared = self._model.prepare_inputs_for_generation(ids, next_sequence_length=length, **self.inputs)
        return self._take(self._forward(**prepared, return_dict=True))

    def _take(self, outputs: ModelOutput) -> torch.Tensor:
        self.inputs = private.next_inputs(self._model, outputs, self.inputs)
        return outputs.logits[:, -1]

    def _select_inputs(self, rows: torch.Tensor) -> None:
        for name, value in self._per_row().items():  # One row of positions may stand for all.
            self.inputs[name] = value[rows.to(value.device)] if len(value) > 1 else value.expand(len(rows), -1)
        encoded: ModelOutput = self.inputs.get("encoder_outputs")
        if encoded is not None:
            self.inputs["encoder_outputs"] = type(encoded)(last_hidden_state=encoded[0][rows.to(encoded[0].device)])

    def _tensor(self, values: Array) -> torch.Tensor:
        return torch.from_numpy(values).to(self.sequences.device)


def unpadded(model: PreTrainedModel, input_ids: torch.Tensor, inputs: Mapping[str, object]) -> list[Array]:
    """The decoder's prompts. The mask may also cover a cache or embeddings that come before the ids."""
    mask = inputs.get("decoder_attention_mask" if model.config.is_encoder_decoder else "attention_mask")
    ids = input_ids.cpu().numpy()
    if not isinstance(mask, torch.Tensor):
        return list(ids)
    is_real = mask[:, mask.shape[1] - ids.shape[1] :].cpu().numpy() != 0
    return [row[real] for row, real in zip(ids, is_real, strict=True)]
