"""Tokenway: everything on either side of a language model's forward pass."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tokenway import processors as processors
    from tokenway.batching.collate.collate import collate as collate
    from tokenway.batching.loader import Loader as Loader
    from tokenway.batching.order.batch_order import BatchOrder as BatchOrder
    from tokenway.core.errors import DataError as DataError
    from tokenway.integrations.isolation import check_isolation as check_isolation
    from tokenway.integrations.trainers.mixin import TrainerMixin as TrainerMixin
    from tokenway.integrations.transformers.custom_generate import custom_generate as custom_generate
    from tokenway.jobs.convert.convert import convert as convert
    from tokenway.jobs.curate.decontaminate import decontaminate as decontaminate
    from tokenway.jobs.curate.dedup import dedup as dedup
    from tokenway.jobs.evaluate.loglikelihood import Likelihood as Likelihood
    from tokenway.jobs.evaluate.loglikelihood import loglikelihood as loglikelihood
    from tokenway.jobs.evaluate.perplexity import perplexity as perplexity
    from tokenway.jobs.export.export import export as export
    from tokenway.jobs.export.score import score as score
    from tokenway.jobs.generate.from_file import generate_file as generate_file
    from tokenway.jobs.generate.generate import generate as generate
    from tokenway.jobs.generate.job import Generation as Generation
    from tokenway.jobs.generate.prompts import encode_prompts as encode_prompts
    from tokenway.jobs.inspect.stats import stats as stats
    from tokenway.jobs.inspect.verify import verify as verify
    from tokenway.jobs.prepare.prepare import prepare as prepare
    from tokenway.jobs.recipes.build import build as build
    from tokenway.rows.batch import Batch as Batch
    from tokenway.sampling.backends.sharded.shard import VocabShard as VocabShard
    from tokenway.sampling.functions import process_logits as process_logits
    from tokenway.sampling.functions import sample as sample
    from tokenway.sampling.logprobs import Sampled as Sampled
    from tokenway.sampling.params import SamplingParams as SamplingParams
    from tokenway.sampling.sampler import Sampler as Sampler
    from tokenway.sampling.speculative import verify_draft as verify_draft
    from tokenway.sampling.token_logprobs.function import token_logprobs as token_logprobs
    from tokenway.store.store import Store as Store
    from tokenway.text.chat.chat import encode_chat as encode_chat
    from tokenway.text.chat.conversation.conversation import Conversation as Conversation
    from tokenway.text.detokenizer import Detokenizer as Detokenizer
    from tokenway.text.tokenizer.tokenizer import Tokenizer as Tokenizer
    from tokenway.views.concat import concat as concat
    from tokenway.views.mix import mix as mix
    from tokenway.views.pack import pack as pack
    from tokenway.views.subset import split as split
    from tokenway.views.subset import subset as subset
    from tokenway.views.windows import windows as windows

__version__ = "0.1.0"

# Each name's module is imported on first use, so a program pays only for the parts that it calls.
_MODULES = {
    "Batch": "rows.batch",
    "BatchOrder": "batching.order.batch_order",
    "Conversation": "text.chat.conversation.conversation",
    "DataError": "core.errors",
    "Detokenizer": "text.detokenizer",
    "Generation": "jobs.generate.job",
    "Likelihood": "jobs.evaluate.loglikelihood",
    "Loader": "batching.loader",
    "Sampled": "sampling.logprobs",
    "Sampler": "sampling.sampler",
    "SamplingParams": "sampling.params",
    "Store": "store.store",
    "Tokenizer": "text.tokenizer.tokenizer",
    "TrainerMixin": "integrations.trainers.mixin",
    "VocabShard": "sampling.backends.sharded.shard",
    "build": "jobs.recipes.build",
    "check_isolation": "integrations.isolation",
    "collate": "batching.collate.collate",
    "concat": "views.concat",
    "convert": "jobs.convert.convert",
    "custom_generate": "integrations.transformers.custom_generate",
    "decontaminate": "jobs.curate.decontaminate",
    "dedup": "jobs.curate.dedup",
    "encode_chat": "text.chat.chat",
    "encode_prompts": "jobs.generate.prompts",
    "export": "jobs.export.export",
    "generate": "jobs.generate.generate",
    "generate_file": "jobs.generate.from_file",
    "loglikelihood": "jobs.evaluate.loglikelihood",
    "mix": "views.mix",
    "pack": "views.pack",
    "perplexity": "jobs.evaluate.perplexity",
    "prepare": "jobs.prepare.prepare",
    "process_logits": "sampling.functions",
    "sample": "sampling.functions",
    "score": "jobs.export.score",
    "split": "views.subset",
    "stats": "jobs.inspect.stats",
    "subset": "views.subset",
    "token_logprobs": "sampling.token_logprobs.function",
    "verify": "jobs.inspect.verify",
    "verify_draft": "sampling.speculative",
    "windows": "views.windows",
}
__all__ = list(_MODULES)

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name == "processors":
            return importlib.import_module("tokenway.processors")
        if name not in _MODULES:
            raise AttributeError(f"module 'tokenway' has no attribute {name!r}")
        value = globals()[name] = getattr(importlib.import_module(f"tokenway.{_MODULES[name]}"), name)
        return value


def __dir__() -> list[str]:
    return sorted([*__all__, "__version__", "processors"])
