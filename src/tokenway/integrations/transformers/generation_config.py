"""What a transformers generation config, or the processors built from it, say in our terms."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import TYPE_CHECKING, cast

import numpy as np

from tokenway.core.errors import DataError, brief
from tokenway.core.ragged import Array, on_host
from tokenway.sampling.params import Controls, SamplingParams

if TYPE_CHECKING:
    from transformers import GenerationConfig, LogitsProcessor

# In the order in which transformers lists them: the class, its attribute, and our name for that.
_TRANSLATIONS = (
    ("RepetitionPenaltyLogitsProcessor", "penalty", "repetition_penalty"),
    ("NoRepeatNGramLogitsProcessor", "ngram_size", "no_repeat_ngram_size"),
    ("NoBadWordsLogitsProcessor", "bad_word_ids", "bad_words_ids"),
    ("MinLengthLogitsProcessor", "min_length", "min_length"),
    ("MinNewTokensLengthLogitsProcessor", "min_new_tokens", "min_new_tokens"),
    ("TemperatureLogitsWarper", "temperature", "temperature"),
    ("TopKLogitsWarper", "top_k", "top_k"),
    ("TopPLogitsWarper", "top_p", "top_p"),
    ("MinPLogitsWarper", "min_p", "min_p"),
    ("TypicalLogitsWarper", "mass", "typical_p"),
    ("EpsilonLogitsWarper", "epsilon", "epsilon_cutoff"),
    ("EtaLogitsWarper", "epsilon", "eta_cutoff"),
)
_PLACES = {name: place for place, (name, _, _) in enumerate(_TRANSLATIONS)}
_ONLY_FOR_DRAWING = {ours for name, _, ours in _TRANSLATIONS if name.endswith("Warper")} | {
    "top_n_sigma",
    "xtc_probability",
}

# Every setting of a generation config is in one of these groups, or among our controls. Any other is refused.
_BY_PROCESSORS = {  # They change the logits, and only transformers has code for them.
    *("sequence_bias", "begin_suppress_tokens", "watermarking_config", "guidance_scale", "remove_invalid_values"),
    *("forced_eos_token_id", "exponential_decay_length_penalty", "encoder_repetition_penalty"),
    "encoder_no_repeat_ngram_size",
}
_BY_BEAMS = {"num_beams", "length_penalty", "early_stopping", "renormalize_logits"}
_OTHER_WAYS_TO_CHOOSE = {
    *("top_h", "token_healing", "penalty_alpha", "dola_layers", "num_beam_groups", "diversity_penalty"),
    *("constraints", "force_words_ids", "assistant_ensemble_weight"),
}
_BY_ENGINE = {
    *("do_sample", "suppress_tokens", "max_length", "max_new_tokens", "max_time", "stop_strings"),
    *("num_return_sequences", "prompt_lookup_num_tokens"),
}
_BY_GENERATE = {
    *("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id", "forced_bos_token_id", "use_cache"),
    *("cache_implementation", "cache_config", "max_cache_len", "prefill_chunk_size", "compile_config"),
    "disable_compile",
}
_FOR_OTHER_CALLS = {  # What transformers' own functions return, and how its own drafts are tuned.
    *("return_dict_in_generate", "output_scores", "output_logits", "output_attentions", "output_hidden_states"),
    *("continuous_batching_config", "is_assistant", "num_assistant_tokens", "num_assistant_tokens_schedule"),
    *("assistant_confidence_threshold", "assistant_lookbehind", "target_lookbehind", "max_matching_ngram_size"),
}
_CONTROLS = set(Controls.__annotations__)
_ARE_OFF_AT_ONE = {"num_beams", "num_beam_groups", "guidance_scale", "encoder_repetition_penalty"}


def settings_in(config: GenerationConfig, *, follows_controls: bool) -> set[str]:
    """The names of those that are on. Without `follows_controls`, none that bears on which token is chosen.

    Raises for one that can't be followed.
    """
    values = {name: value for name, value in vars(config).items() if not name.startswith("_")}
    del values["transformers_version"]
    names = {name for name, value in values.items() if not _is_off(name, value)}
    if not follows_controls:
        names -= {*_CONTROLS, *_BY_PROCESSORS, *_BY_BEAMS, *_OTHER_WAYS_TO_CHOOSE, "do_sample", "suppress_tokens"}
    for name in sorted(names - _CONTROLS - _BY_PROCESSORS - _BY_BEAMS - _BY_ENGINE - _BY_GENERATE - _FOR_OTHER_CALLS):
        if not hasattr(type(config)(), name):
            warnings.warn(f"the model's generation config has an unknown entry, {name!r}", stacklevel=2)
            continue
        remedy = f"Set model.generation_config.{name} = None, or take it out of generation_config.json."
        if name in _OTHER_WAYS_TO_CHOOSE:
            remedy += " Or give params, which replace the config's controls."
        cause = f"the model's generation config sets {name}={brief(values[name])}, which is not supported"
        raise DataError(cause, remedy)
    return names


def needs_generate(config: GenerationConfig, names: set[str]) -> bool:
    """Whether these settings ask for processors or a cache that only transformers' `generate` sets up."""
    has_own_cache = config.use_cache is False or config.cache_implementation not in (None, "dynamic", "hybrid", "paged")
    return has_own_cache or bool(names & {*_BY_PROCESSORS, "forced_bos_token_id", "prefill_chunk_size"})


def overrides(config: GenerationConfig, *, follows_controls: bool) -> dict[str, object]:
    """Arguments that leave transformers' `generate` with one sequence for each prompt, and only its processors."""
    ours = {*_CONTROLS, *_OTHER_WAYS_TO_CHOOSE, *_BY_BEAMS, *_BY_ENGINE, *_FOR_OTHER_CALLS}
    ours |= set() if follows_controls else _BY_PROCESSORS
    cleared = {name: None for name in ours if getattr(config, name, None) is not None}
    return cleared | {"do_sample": False, "num_beams": 1, "num_return_sequences": 1, "max_length": None}


def _is_off(name: str, value: object) -> bool:
    if name.endswith("_token_id"):
        return value is None
    return not value or (name in _ARE_OFF_AT_ONE and value == 1)


def stop_ids(config: GenerationConfig) -> list[int]:
    return [] if config.eos_token_id is None else on_host(config.eos_token_id).ravel().tolist()


def with_stop_ids(params: list[SamplingParams], ids: Sequence[int]) -> list[SamplingParams]:
    completed = {row: row.replace(stop_token_ids=sorted({*row.stop_token_ids, *ids})) for row in set(params)}
    return [completed[row] for row in params]


def params_from_config(config: GenerationConfig, changes: Controls, *, samples: bool) -> SamplingParams:
    """The controls that a model's config sets, with `changes` over them. Greedy, unless it `samples` or they ask to."""
    settings = {ours: value for ours in _CONTROLS if (value := getattr(config, ours, None)) is not None}
    if "min_new_tokens" in settings:  # As in transformers, which also never bans an end token.
        settings.pop("min_length", None)
    settings["bad_words_ids"] = _without_stops(settings.get("bad_words_ids", ()), stop_ids(config))
    if not samples and not _ONLY_FOR_DRAWING & changes.keys():
        settings["temperature"] = 0
    params = SamplingParams(**cast(Controls, settings) | changes)
    if config.suppress_tokens:
        bans = dict.fromkeys(config.suppress_tokens, -np.inf)
        params = params.replace(logit_bias={**bans, **(params.logit_bias or {})})
    return params


def without_cuts(params: SamplingParams) -> SamplingParams:
    """With the biases, bans and penalties, but nothing that only a draw uses."""
    return params.replace(**{name: getattr(SamplingParams, name) for name in _ONLY_FOR_DRAWING})


def without_config_controls(processors: Sequence[LogitsProcessor], callers: Sequence[object]) -> list[LogitsProcessor]:
    """The caller's own, and the forced first token, which is part of the model's format."""
    names = ("ForcedBOSTokenLogitsProcessor", "PrefixConstrainedLogitsProcessor")
    return [one for one in processors if type(one).__name__ in names or any(one is own for own in callers)]


def absorb(
    processors: Sequence[LogitsProcessor], config: GenerationConfig, width: int, padding: Array
) -> tuple[list[LogitsProcessor], SamplingParams]:
    """Split into the processors that must run as written, and params that do just what the ones after them do.

    Args:
        width, padding: of the prompts; and each row's padding.
    """
    rest, place, stops = list(processors), len(_PLACES), stop_ids(config)
    settings: dict[str, object] = {}
    min_new_tokens = 0
    while rest and _PLACES.get(type(rest[-1]).__name__, place) < place and _is_plain(rest[-1], stops, padding):
        processor = rest.pop()
        place = _PLACES[type(processor).__name__]
        _, attribute, ours = _TRANSLATIONS[place]
        value = getattr(processor, attribute)
        if ours in ("min_length", "min_new_tokens"):  # transformers counts both with the padding.
            new_tokens = getattr(processor, "prompt_length_to_skip", 0) + value - width
            min_new_tokens = max(min_new_tokens, new_tokens)
        elif ours == "bad_words_ids":
            settings[ours] = _without_stops(value, stops)
        else:
            settings[ours] = value.item() if hasattr(value, "item") else value
    settings |= {"stop_token_ids": stops, "min_new_tokens": min_new_tokens}
    if not config.do_sample:
        settings["temperature"] = 0
    return rest, SamplingParams(**cast(Controls, settings))


def _without_stops(words: Sequence[Sequence[int]], stops: Sequence[int]) -> list[Sequence[int]]:
    return [word for word in words if len(word) > 1 or word[0] not in stops]


def _is_plain(processor: LogitsProcessor, stops: list[int], padding: Array) -> bool:
    """Whether it has none of the options that a caller's own processor could have."""
    options = vars(processor)
    ignored = options.get("prompt_ignore_length", padding)
    return bool(
        type(processor).__module__.startswith("transformers.")
        and options.get("filter_value", -np.inf) == -np.inf
        and options.get("min_tokens_to_keep", 1) == 1
        and set(on_host(options.get("eos_token_id", stops)).tolist()) == set(stops)
        and np.all(on_host(0 if ignored is None else ignored) == padding)
    )
