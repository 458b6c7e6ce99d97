"""Prompts to text, with any transformers language model."""

from __future__ import annotations

import contextlib
import inspect
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Unpack

import numpy as np

from tokenway.core.errors import DataError, brief, check_options
from tokenway.core.files.locations import printable
from tokenway.integrations.transformers.engine.engine import EngineOptions
from tokenway.integrations.transformers.generation_config import with_stop_ids
from tokenway.integrations.transformers.models import Device
from tokenway.jobs.generate.grammars import JsonSchema, grammars_for
from tokenway.jobs.generate.job import Generation, Job, Model, OnText, Prompt
from tokenway.jobs.generate.prompts import Prompts, listed_prompts, prompt_rows, reader_for
from tokenway.sampling.arrays import Seed
from tokenway.sampling.logprobs import LogprobsMode
from tokenway.sampling.noise import row_seeds
from tokenway.sampling.params import Controls, RowParams
from tokenway.sources.options import FORMATS
from tokenway.store.native.manifest import MANIFEST
from tokenway.text.chat.conversation.reasoning import reasoning_after
from tokenway.text.chat.traits import say
from tokenway.text.tokenizer.tokenizer import Tokenizer

if TYPE_CHECKING:
    from tokenway.text.chat.messages import Tools
    from tokenway.text.tokenizer.tokenizer import TokenizerSource

_DATA_FILE = re.compile(rf"\S+\.({'|'.join(FORMATS)}|ndjson|txt)(\.\w{{2,4}})?", re.IGNORECASE)


def generate(
    model: Model,
    tok: TokenizerSource,
    prompts: Prompts,
    params: RowParams | Controls | None = None,
    max_new_tokens: int | None = None,
    seed: Seed = None,
    *,
    n: int | None = None,
    stop: str | Sequence[str] = (),
    chat: bool = False,
    rendered: bool = False,
    tools: Tools | None = None,
    template_options: Mapping[str, object] | None = None,
    logprobs: int | None = None,
    logprobs_mode: LogprobsMode = "raw",
    json_schema: JsonSchema | Sequence[JsonSchema | None] | None = None,
    regex: str | Sequence[str | None] | None = None,
    choices: Sequence[str] | Sequence[Sequence[str] | None] | None = None,
    skip_special_tokens: bool = False,
    on_text: OnText | None = None,
    device: Device | None = None,
    **options: Unpack[EngineOptions],
) -> list[Generation]:
    """Continue any number of prompts. The result holds each prompt's `n` samples in turn.

    Args:
        model: a causal or encoder-decoder model of transformers, or its name or folder.
        prompts, chat, rendered, tools, template_options: as in `encode_prompts`. A `Conversation` is not changed.
        params: one for all prompts, or one for each, in place of the controls in the model's generation config; or a
            dict of changes to those. The model's end tokens always stop a row, besides `stop_token_ids`.
        max_new_tokens, n: by default the generation config's, or else 256 and 1.
        seed: as in `sample`, where each result is a row.
        stop: strings that end a row, once it has its `min_new_tokens`.
        logprobs: give each token's log-probability, and those of this many best tokens.
        logprobs_mode: `raw` for the model's own distribution, `processed` for the one that was drawn from.
        json_schema, regex, choices: what the text must match: a JSON schema or a Pydantic model, a regular expression,
            or one of some strings. Each is one for all prompts, or a list with one, or None, for each. A reasoning
            model thinks first: `text` is then the answer alone, and `message` has the reasoning.
        on_text: called with a result's index and each new piece of its text.
        device: where to load a model that is given by name; by default the accelerator, if there is one.
        options: the size of a batch, beam search and speculative decoding, as in `EngineOptions`.
    """
    if not options.keys() <= EngineOptions.__annotations__.keys():
        check_options(options, {**inspect.signature(generate).parameters, **EngineOptions.__annotations__})
    if isinstance(prompts, str):
        check_not_a_file(prompts, "For the prompts in it, call generate_file. To continue the name, put it in a list.")
    tokenizer = Tokenizer.load(tok)
    listed = listed_prompts(prompts, tokenizer)
    rows = prompt_rows(listed, tokenizer, chat=chat, rendered=rendered, tools=tools, template_options=template_options)
    grammars = grammars_for(len(rows), {"json_schema": json_schema, "regex": regex, "choices": choices})
    job = Job(
        model,
        tokenizer,
        params,
        max_new_tokens,
        has_grammars=any(grammars),
        n=n,
        stop=stop,
        skip_special_tokens=skip_special_tokens,
        logprobs=logprobs,
        logprobs_mode=logprobs_mode,
        device=device,
        **options,
    )
    chats = ([say("user", one)] if chat and isinstance(one, str) else one for one in listed)
    readers = [reader_for(one, tokenizer, tools, template_options) for one in chats]
    checked = []
    for number, (ids, own, grammar) in enumerate(zip(rows, job.params_for(len(rows)), grammars, strict=True)):
        if reader := readers[number]:  # It may have another template than the tokenizer here.
            (own,) = with_stop_ids([own], reader.stop_ids)
        template = (reader.tokenizer, reader.template_options) if reader else (tokenizer, template_options or {})
        reasoning = reasoning_after(ids, *template) if grammar else None
        try:
            room = job.room(ids, own, grammar)
        except DataError as error:
            raise error.at(f"prompt {number}") from None
        checked.append(Prompt(number, ids, own, grammar, room, f"prompt {number}", reasoning))
    count = len(rows) * job.n
    seeds = np.broadcast_to(row_seeds(seed, count), count).tolist()
    results = dict(job.run(checked, seeds.__getitem__, on_text))
    for result in results.values():
        if result.token_ids and (reader := readers[result.prompt_index]):
            result.message = reader.parse(result.token_ids)
    return [results[index] for index in range(count)]


def check_not_a_file(prompt: str, remedy: str) -> None:
    """Refuse the name of a file or a store, or what looks like a data file's. A plain word may be any folder's."""
    is_there = False
    with contextlib.suppress(OSError):  # Most prompts are too long for a name.
        path = Path(prompt)
        is_there = (
            path.is_file() or (path / MANIFEST).is_file() or (bool(path.name) and "/" in prompt and path.is_dir())
        )
    if is_there or _DATA_FILE.fullmatch(prompt):
        raise DataError(f"the prompt {brief(printable(prompt))} is the name of a file", remedy)
