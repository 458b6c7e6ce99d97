"""Tokenway: everything on either side of a language model's forward pass."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tokenway import processors as processors
    from tokenway.batching.batch_order import BatchOrder as BatchOrder
    from tokenway.batching.collate import collate as collate
    from tokenway.batching.isolation import check_isolation as check_isolation
    from tokenway.batching.loader import Loader as Loader
    from tokenway.batching.mix import mix as mix
    from tokenway.batching.pack import pack as pack
    from tokenway.batching.subset import split as split
    from tokenway.batching.subset import subset as subset
    from tokenway.batching.windows import windows as windows
    from tokenway.core.batch import Batch as Batch
    from tokenway.core.errors import DataError as DataError
    from tokenway.jobs.convert import convert as convert
    from tokenway.jobs.custom_generate import custom_generate as custom_generate
    from tokenway.jobs.export import export as export
    from tokenway.jobs.generate import Generation as Generation
    from tokenway.jobs.generate import generate as generate
    from tokenway.jobs.prepare import prepare as prepare
    from tokenway.jobs.prompts import encode_prompts as encode_prompts
    from tokenway.jobs.score import score as score
    from tokenway.jobs.stats import stats as stats
    from tokenway.jobs.verify import verify as verify
    from tokenway.sampling.backends import Sampled as Sampled
    from tokenway.sampling.draft import verify_draft as verify_draft
    from tokenway.sampling.functions import process_logits as process_logits
    from tokenway.sampling.functions import sample as sample
    from tokenway.sampling.params import SamplingParams as SamplingParams
    from tokenway.sampling.sampler import Sampler as Sampler
    from tokenway.sampling.sharded.shard import VocabShard as VocabShard
    from tokenway.store.store import Store as Store
    from tokenway.text.chat import encode_chat as encode_chat
    from tokenway.text.detokenizer import Detokenizer as Detokenizer
    from tokenway.text.tokenizer import Tokenizer as Tokenizer

__version__ = "0.1.0"

# Each name's module is imported on first use, so a program pays only for the parts that it calls.
_MODULES = {
    "Batch": "core.batch",
    "BatchOrder": "batching.batch_order",
    "DataError": "core.errors",
    "Detokenizer": "text.detokenizer",
    "Generation": "jobs.generate",
    "Loader": "batching.loader",
    "Sampled": "sampling.backends",
    "Sampler": "sampling.sampler",
    "SamplingParams": "sampling.params",
    "Store": "store.store",
    "Tokenizer": "text.tokenizer",
    "VocabShard": "sampling.sharded.shard",
    "check_isolation": "batching.isolation",
    "collate": "batching.collate",
    "convert": "jobs.convert",
    "custom_generate": "jobs.custom_generate",
    "encode_chat": "text.chat",
    "encode_prompts": "jobs.prompts",
    "export": "jobs.export",
    "generate": "jobs.generate",
    "mix": "batching.mix",
    "pack": "batching.pack",
    "prepare": "jobs.prepare",
    "process_logits": "sampling.functions",
    "sample": "sampling.functions",
    "score": "jobs.score",
    "split": "batching.subset",
    "stats": "jobs.stats",
    "subset": "batching.subset",
    "verify": "jobs.verify",
    "verify_draft": "sampling.draft",
    "windows": "batching.windows",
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
