"""Our sampler inside transformers' `generate`."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from tokenway.core.errors import DataError
from tokenway.integrations.transformers.generation_config import (
    absorb,
    stop_ids,
    with_stop_ids,
    without_config_controls,
)
from tokenway.integrations.transformers.private import WithheldArguments, withheld_arguments
from tokenway.sampling.arrays import Seed
from tokenway.sampling.params import RowParams, SamplingParams, per_row

if TYPE_CHECKING:
    import torch
    from transformers import GenerationConfig, LogitsProcessorList, PreTrainedModel, StoppingCriteriaList
    from transformers.utils import ModelOutput


def custom_generate(
    model: PreTrainedModel,
    input_ids: torch.Tensor,
    logits_processor: LogitsProcessorList,
    stopping_criteria: StoppingCriteriaList,
    generation_config: GenerationConfig,
    *,
    seed: Seed = None,
    params: RowParams | None = None,
    **inputs: object,
) -> torch.Tensor | ModelOutput:
    """Use Tokenway's sampler inside transformers' `generate`.

    `model.generate(..., custom_generate=tw.custom_generate)` returns what it would, but draws with our sampler.

    The generation config, logits processors, stopping criteria and streamer all apply. Two options are added:

    Args:
        seed: as in `sample`; by default drawn from torch's generator, so `set_seed` repeats a run.
        params: controls to use in place of all that the config says of how tokens are chosen.
    """
    import torch  # Here, so that the name can be listed without the extra.
    from transformers import generation

    from tokenway.integrations.transformers.decoding import Decoding, unpadded

    config = generation_config
    caller = withheld_arguments()
    streamer = caller.streamer  # One that is never ended hangs its reader.
    _refuse_unsupported(model, config, caller)
    keeps_scores = config.return_dict_in_generate and config.output_scores
    if params is not None:
        params = with_stop_ids(per_row(params, len(input_ids)), stop_ids(config))
        processors = without_config_controls(logits_processor, caller.logits_processor or ())
    elif keeps_scores:  # The scores to return are those that transformers' own processors leave.
        processors, params = list(logits_processor), SamplingParams(temperature=float(bool(config.do_sample)))
    else:
        width = input_ids.shape[1]
        padding = width - np.array([len(row) for row in unpadded(model, input_ids, inputs)])
        processors, params = absorb(logits_processor, config, width, padding)
    seed = int(torch.randint(2**62, ())) if seed is None else seed

    decoding = Decoding(model, input_ids, config, inputs, params, seed, processors)
    scores: tuple[torch.Tensor, ...] | None = () if keeps_scores else None
    logits: tuple[torch.Tensor, ...] | None = () if config.return_dict_in_generate and config.output_logits else None
    while not decoding.finished.all():
        tokens = decoding.step()
        scores = None if scores is None else (*scores, decoding.scores.to(torch.float32, copy=True))
        logits = None if logits is None else (*logits, decoding.logits.to(torch.float32, copy=True))
        if streamer is not None:
            streamer.put(torch.from_numpy(tokens))
        decoding.finish_stopped_rows()
        decoding.finished |= stopping_criteria(decoding.sequences, scores).cpu().numpy()
    if streamer is not None:
        streamer.end()
    if not config.return_dict_in_generate:
        return decoding.sequences
    is_seq2seq = model.config.is_encoder_decoder
    output = generation.GenerateEncoderDecoderOutput if is_seq2seq else generation.GenerateDecoderOnlyOutput
    return output(sequences=decoding.sequences, scores=scores, logits=logits, cache=decoding.inputs.get("cache"))


def _refuse_unsupported(model: PreTrainedModel, config: GenerationConfig, caller: WithheldArguments) -> None:
    from transformers import integrations

    is_sharded = integrations.is_deepspeed_zero3_enabled() or integrations.is_fsdp_managed_module(model)
    mode = config.get_generation_mode().value
    unsupported = {
        "beam search": config.num_beams > 1,
        "an assistant model": caller.assistant_model is not None,
        f"the config's {mode.replace('_', ' ')}": mode not in ("greedy_search", "sample"),
        "attentions or hidden states": config.output_attentions or config.output_hidden_states,
        "ranks that must step together (synced_gpus)": is_sharded or caller.synced_gpus,
    }
    for name, is_asked in unsupported.items():
        if is_asked:
            raise DataError(f"custom_generate does not support {name}", "Leave out one or the other.")
