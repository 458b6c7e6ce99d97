"""Calls of the whole public API, for mypy to read. Nothing runs them.

A wrong call has the `type: ignore` of the error that it must give, and mypy reports an ignore that is not needed.
"""

from pathlib import Path
from typing import assert_type

import numpy as np
import torch
from numpy.typing import NDArray

import tokenway as tw
from tokenway.core.ragged import Array

MESSAGES = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
ROWS = [{"input_ids": [1, 2, 3]}]


def text(tok: tw.Tokenizer, ids: NDArray[np.int64], tensor: torch.Tensor) -> None:
    assert_type(tw.Tokenizer.load("gpt2", "chatml", eos_token="</s>"), tw.Tokenizer)
    tw.Tokenizer.load(Path("folder"), chat_template=Path("template.jinja"))
    tw.Tokenizer.load("gpt2", revision="v2", subfolder="tokenizer")
    tw.Tokenizer.load("gpt2", revision=2)  # type: ignore[arg-type]
    tw.Tokenizer.load(5)  # type: ignore[arg-type]
    tw.Tokenizer.load("gpt2", eos="</s>")  # type: ignore[call-arg]
    assert_type(tok.encode("a", add_special_tokens=False), NDArray[np.int32])
    assert_type(tok.eos_id, int | None)
    assert_type(tok.pad_id, int)
    assert_type(tok.vocab_size, int)
    tok.encode(["a"])  # type: ignore[arg-type]
    assert_type(tok.encode_batch(["a"], rendered=True).tolist(), list[list[int]])
    assert_type([tok.decode([1]), tok.decode(ids), tok.decode(tensor), tok.decode(tok.encode("a"))], list[str])
    tok.decode("a")  # type: ignore[arg-type]

    assert_type(tw.encode_chat(MESSAGES, tok, train_on="last")[0]["labels"], NDArray[np.int64])
    tw.encode_chat([{"role": "user", "content": [{"type": "text"}]}], "gpt2", [{"name": "find"}], enable_thinking=False)
    tw.encode_chat(MESSAGES, tok, train_on="first")  # type: ignore[arg-type]
    tw.encode_chat(MESSAGES, tok, history="as_served")  # type: ignore[arg-type]
    tw.encode_chat(MESSAGES[0], tok)  # type: ignore[arg-type]

    chat = tw.Conversation(tok, MESSAGES[:1], [{"name": "find"}], template_options={"enable_thinking": False}).fork()
    assert_type(chat.prompt_ids, NDArray[np.int32])
    assert_type(chat.add_sampled(tensor, [-0.5])["tool_calls"][0]["function"]["name"], str)
    chat.add({"role": "tool", "content": "4"})
    tw.collate(chat.rows())
    tw.generate("gpt2", tok, [chat])
    chat.add("4")  # type: ignore[arg-type]
    chat.add_sampled("four")  # type: ignore[arg-type]

    stream = tw.Detokenizer(tok, tensor, stop=["\n"])
    assert_type(stream.add(5) + stream.add(ids[0]) + stream.add(tensor[0]) + stream.finish(), str)
    assert_type(stream.stopped_by, str | None)
    stream.add([5])  # type: ignore[arg-type]
    tw.Detokenizer(tok, stops=["\n"])  # type: ignore[call-arg]


def stores(store: tw.Store, tok: tw.Tokenizer) -> None:
    assert_type(tw.prepare("data.jsonl", "out", "gpt2", max_length=512, overflow="truncate"), tw.Store)
    tw.prepare([{"text": "a"}], Path("out"), tok, keep=["id"], train_on="all", on_error="skip")
    tw.prepare("data.jsonl", "out", tok, ignore=["images"], system="Be brief.", quiet=True)
    tw.prepare("data.jsonl", "out", "gpt2", revision="v2", subfolder="inner", special_tokens=["<s>"])
    tw.prepare("data.jsonl", "out", tok, special_tokens=True)  # type: ignore[arg-type]
    tw.prepare("data.jsonl", "out", tok, where=lambda record: record["score"] > 3, map="filters.py:clean")
    tw.prepare("data.jsonl", "out", tok, map=len)  # type: ignore[arg-type]
    tw.prepare("data", "out", tok, split="train", format="xlsx")
    tw.prepare("hf://datasets/a/b", "s3://bucket/out", store.tokenizer_path, storage_options={"s3": {"anon": True}})
    tw.prepare("data", "s3://bucket/out", tok, storage_options="anon")  # type: ignore[arg-type]
    tw.prepare("data.jsonl", "out", tok, max_len=512)  # type: ignore[call-arg]
    tw.prepare("data.jsonl", "out", tok, labels_as="1-based", stride=128, step_separator=" ")
    tw.prepare("data.jsonl", "out", tok, labels_as="first")  # type: ignore[arg-type]
    tw.prepare("data.jsonl", "out", tok, overflow="trim")  # type: ignore[arg-type]
    tw.prepare("data.jsonl", "out", tok, task="chats")  # type: ignore[arg-type]

    assert_type(tw.Store.open("folder", split="valid", dtype="uint16"), tw.Store)
    assert_type(store[0]["input_ids"], Array)
    assert_type(tw.Store.open("s3://bucket/store", cache="folder", cache_bytes=10**9, storage_options={}), tw.Store)
    tw.Store.open("s3://bucket/store", cache_bytes="1GB")  # type: ignore[arg-type]
    tw.Store.open("folder", seperator=0)  # type: ignore[call-arg]
    tw.Store.open("folder", dtype="float32")  # type: ignore[arg-type]

    assert_type(tw.stats(store, 512)["tokens"], int)
    tw.stats(store)["token"]  # type: ignore[misc]
    tw.verify("folder", tokenizer=tok)
    tw.verify(store, tokenizer=5)  # type: ignore[arg-type]
    assert_type(tw.convert([store, "other"], "out", "megatron", tokenizer="gpt2").rows, int)
    tw.convert(store, "out", "megatorn")  # type: ignore[arg-type]
    tw.convert(store, "out", "megatron", tokenizer=5)  # type: ignore[arg-type]
    assert_type(tw.export(store, "out", 128, format="npy", overflow="truncate").batches, int)
    tw.export(store, "out", 128, padding_side="both")  # type: ignore[arg-type]
    assert_type(tw.score("out", "logits", dtype="float16")["accuracy"], float)
    assert_type(tw.score("out", "logits", max_answer_length=15)["exact_match"], float)
    tw.score("out", "logits", dtype="text")  # type: ignore[arg-type]


def views(store: tw.Store) -> None:
    train, valid = tw.split(store, 0.1, seed=1, by="url")
    mixed = tw.mix([tw.pack(train, 4096, overflow="split"), tw.pack(ROWS, 4096)], [0.9, 0.1], size=1000)
    assert_type(len(mixed) + len(tw.windows(store, 1024, keep_tail=True)) + len(tw.subset(valid, slice(9))), int)
    tw.pack(store, lenght=4096)  # type: ignore[call-arg]
    tw.pack(store, overflow="wrap")  # type: ignore[arg-type]
    tw.pack(ROWS, align={"weights": "output"})  # type: ignore[dict-item]
    tw.mix([store], weights="even")  # type: ignore[arg-type]
    assert_type(tw.mix([train, valid], by="tokens", phases=[(90, [1, 1]), (10, [0, 1])]).table(500)[0].epochs, float)
    tw.mix([store], by="bytes")  # type: ignore[arg-type]
    tw.windows(store, "1024")  # type: ignore[arg-type]
    tw.split(store, share=0.1)  # type: ignore[call-arg]
    tw.subset(store, 5)  # type: ignore[arg-type]


def batches(store: tw.Store, model: torch.nn.Module) -> None:
    batch = tw.collate(ROWS, pad_id=0, layout="flat")
    assert_type(batch, tw.Batch[Array])
    assert_type(batch.to("cuda")["input_ids"], torch.Tensor)
    assert_type(batch.num_items, int)
    assert_type(tw.collate(ROWS, return_tensors="pt")["input_ids"], torch.Tensor)
    tw.collate(ROWS, layout="ragged")  # type: ignore[call-overload]
    tw.collate(ROWS, return_tensors="tf")  # type: ignore[call-overload]
    tw.collate(ROWS, model="gpt2", packing="seq_idx")
    tw.collate(ROWS, packing="masks")  # type: ignore[call-overload]
    tw.collate(ROWS, num_choices=4)
    tw.collate(ROWS, num_choices="all")  # type: ignore[call-overload]
    tw.collate(ROWS, pad_to_multiple=8)  # type: ignore[call-overload]

    loader = tw.Loader(tw.pack(store), 8, layout="flat")
    assert_type(next(iter(loader))["input_ids"], Array)
    assert_type(next(iter(tw.Loader(store, 8, return_tensors="pt")))["input_ids"], torch.Tensor)
    assert_type(next(iter(tw.Loader(store, 8, pin_memory=True)))["input_ids"], torch.Tensor)
    loader.load_state_dict(loader.state_dict())
    loader.load_state_dict(loader.state_dict(), remix=True)
    assert_type(tw.Loader(store, shuffle_block=100_000).trace(1200)[0].origins[0].line, int | None)
    tw.Loader(store, shuffle_block="1GB")  # type: ignore[call-overload]
    loader.trace("1200")  # type: ignore[arg-type]
    assert_type(next(iter(tw.Loader(store, accumulation=4))).ends_step, bool)
    tw.TrainerMixin(model, train_dataset=store, loader_options={"max_tokens": 4096})
    tw.TrainerMixin(model, loader_options={"max_tokens": "many"})  # type: ignore[arg-type]
    tw.Loader(store, layuot="flat")  # type: ignore[call-overload]
    tw.Loader(store, padding_side="top")  # type: ignore[call-overload]
    tw.Loader(store, batch_size="8")  # type: ignore[call-overload]

    assert_type(next(iter(tw.BatchOrder(100, 8, seed=1))), list[int])
    tw.BatchOrder(100, 8, sede=1)  # type: ignore[call-arg]
    assert_type(tw.check_isolation(model, layout="flat").is_isolated, bool)
    tw.check_isolation(model, mask4d=True)  # type: ignore[call-arg]


def sampling(params: tw.SamplingParams, array: NDArray[np.float32], tensor: torch.Tensor) -> None:
    assert_type(tw.SamplingParams(temperature=0.8, logit_bias={5: -1.0}).replace(top_k=5), tw.SamplingParams)
    tw.SamplingParams(topk=5)  # type: ignore[call-arg]
    tw.SamplingParams(top_k=0.5)  # type: ignore[arg-type]
    params.replace(topk=5)  # type: ignore[call-arg]

    assert_type(tw.sample(array, params, seed=0), Array)
    assert_type(tw.sample(tensor, [params], seed=[0], backend="triton"), torch.Tensor)
    assert_type(tw.sample(array, params, logprobs=5).top_ids, Array)
    assert_type(tw.sample(tensor, params, logprobs=5, logprobs_mode="processed"), tw.Sampled[torch.Tensor])
    tw.sample(tensor, params, shard=tw.VocabShard(100, vocab_size=199))
    tw.sample(tensor, params, backend="cuda")  # type: ignore[call-overload]
    tw.sample(tensor, params, logprobs=5, logprobs_mode="scaled")  # type: ignore[call-overload]
    tw.sample(tensor, {"top_k": 5})  # type: ignore[call-overload]
    tw.VocabShard(100, vocab=199)  # type: ignore[call-arg]

    assert_type(tw.process_logits(array, params, [[1]], [[2]]), Array)
    assert_type(tw.process_logits(tensor, params, bitmask=tensor), torch.Tensor)
    tw.process_logits(tensor, params, logprobs=5)  # type: ignore[call-arg]
    assert_type(tw.verify_draft(array, [[1]], params), Array)
    assert_type(tw.verify_draft(tensor, tensor, params, draft_probs=tensor), torch.Tensor)
    tw.verify_draft(tensor, tensor, params, backend="cuda")  # type: ignore[arg-type]

    sampler = tw.Sampler(params, [[1, 2], [3]], seed=0)
    assert_type(sampler.step(array), Array)
    assert_type(sampler.step(tensor), torch.Tensor)
    assert_type(sampler.step(tensor, logprobs=1).logprobs, torch.Tensor)
    assert_type(sampler.output_ids, list[list[int]])
    sampler.reserve(tensor, 256, logprobs=1)
    sampler.reserve(tensor, 256, logprob=1)  # type: ignore[call-arg]
    sampler.add(params, "text")  # type: ignore[arg-type]
    tw.Sampler(params, [[1]], backend="gpu")  # type: ignore[arg-type]

    assert_type(tw.processors.TopK(5)(None, array), Array)
    assert_type(tw.processors.RepetitionPenalty(1.2, pad_id=0)(tensor, tensor), torch.Tensor)
    tw.processors.TopP("0.9")  # type: ignore[arg-type]
    tw.processors.Temperature(0.8, backend="gpu")  # type: ignore[arg-type]


def generating(model: torch.nn.Module, tok: tw.Tokenizer, tensor: torch.Tensor) -> None:
    assert_type(tw.encode_prompts(["Hi"], tok, chat=True)["input_ids"], Array)
    assert_type(tw.encode_prompts([MESSAGES], "gpt2", return_tensors="pt")["input_ids"], torch.Tensor)
    tw.encode_prompts(["Hi"], tok, padding_side="top")  # type: ignore[call-overload]
    tw.encode_prompts(["Hi"], tok, max_tokens=5)  # type: ignore[call-overload]

    assert_type(tw.generate(model, tok, ["Hi"], max_new_tokens=5, stop="\n"), list[tw.Generation])
    assert_type(tw.generate("gpt2", "gpt2", MESSAGES, device="cuda")[0].text, str)
    assert_type(tw.generate(model, tok, "Hi", {"top_k": None}, logprobs=0, regex="a")[0].logprobs, list[float] | None)
    tw.generate(model, tok, "Hi", logprobs_mode="scaled")  # type: ignore[arg-type]
    assert_type(tw.generate_file(model, tok, "in.csv", "out.jsonl", encoding="cp1252", num_beams=2).skipped, int)
    tw.generate_file(model, tok, "in.csv", "out.jsonl", last_answer="drop")  # type: ignore[arg-type]
    tw.generate(model, tok, "Hi", max_tokens=5)  # type: ignore[call-arg]
    tw.generate(model, tok, "Hi", on_text=str.strip)  # type: ignore[arg-type]
    tw.custom_generate(model, tensor, [], [], None, seed=0)
    tw.custom_generate(model, tensor, [], [], None, params={"top_k": 5})  # type: ignore[arg-type]


def scoring(model: torch.nn.Module, store: tw.Store, array: Array, tensor: torch.Tensor) -> None:
    assert_type(tw.token_logprobs(array, [1]), Array)
    assert_type(tw.token_logprobs(tensor, tensor, entropy=True, weight=tensor), tuple[torch.Tensor, torch.Tensor])
    tw.token_logprobs(tensor, tensor, temperature="1")  # type: ignore[call-overload]
    assert_type(tw.loglikelihood(model, "gpt2", [MESSAGES, MESSAGES], [" b", [1]]), list[tw.Likelihood])
    tw.loglikelihood(model, "gpt2", "a", " b", overflow="drop")  # type: ignore[arg-type]
    assert_type(tw.perplexity("gpt2", store, length=512)["loss"], float)
    tw.perplexity(model, store, window=512)  # type: ignore[call-arg]


def curating(store: tw.Store) -> None:
    assert_type(tw.concat([store, ROWS], any_template=True).offsets, Array)
    tw.concat(store)  # type: ignore[arg-type]
    tw.subset(store, [True, False])
    assert_type(tw.dedup(store).left_out, Array)
    tw.dedup(store, n=13)  # type: ignore[call-arg]
    assert_type(tw.decontaminate(store, [store, tw.dedup(ROWS)], n=8).too_short, int)
    tw.decontaminate(store, ["a question"])  # type: ignore[list-item]
    assert_type(tw.build("recipe.yaml", prepare=False).table()[0].epochs, float)
    tw.build("recipe.yaml", overwrite=True)  # type: ignore[call-arg]


def errors(error: tw.DataError) -> None:
    assert_type(error.place + error.cause + error.remedy, str)
    tw.colate(ROWS)  # type: ignore[attr-defined]
