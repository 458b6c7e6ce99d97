"""Tokenizing, decoding, chats and conversations."""

import functools
import importlib.util
import itertools
import operator

import numpy as np
import transformers as hf

import tokenway as tw
from benchmarks import conversation, inputs
from benchmarks.chats import TEMPLATES
from benchmarks.survey.jobs import job
from benchmarks.survey.samples import folder_of, text_of
from benchmarks.survey.scripts import load_tokenizer

NAMES = {"GPT-2": inputs.GPT2, "BERT": inputs.BERT, "T5": inputs.T5, "SmolLM2": inputs.SMOLLM}
SENTENCE = "The quick brown fox jumps over the lazy dog."
CUTS = {
    "Chinese articles": lambda _: text_of("zhwiki_00.txt").split("</doc>"),
    "paragraphs": lambda text: [line for line in text.split("\n") if line],
    "5-token rows": lambda text: list(map(" ".join, zip(*[iter(text.split())] * 4, strict=False))),
    "100,000-token rows": lambda text: [text[i : i + 450_000] for i in range(0, len(text), 450_000)],
}


def english():
    return "".join(text_of(f"enwiki_0{number}.txt") for number in range(1, 5))


def both(name):
    return tw.Tokenizer.load(folder_of(NAMES[name])), load_tokenizer(folder_of(NAMES[name]))


@job(
    "encode_batch: {}, {}",
    "tokenizers",
    ("100,000-token rows", "GPT-2"),
    ("paragraphs", "BERT"),
    ("paragraphs", "T5"),
    *itertools.product(["Chinese articles", "5-token rows"], ["GPT-2", "BERT"]),
)
def encode_batch(cut, name):
    """The fast engines remember words, so each run starts from a tokenizer that has seen none."""
    texts, peer = CUTS[cut](english()), both(name)[1]
    unused = [tw.Tokenizer.load(folder_of(NAMES[name])) for _ in range(8)]
    assert all(tok.engine for tok in unused)
    return (
        lambda: unused.pop().encode_batch(texts),
        lambda: [encoding.ids for encoding in peer.encode_batch_fast(texts)],
        lambda own, other: all(np.array_equal(own[row], other[row]) for row in range(0, len(texts), 7)),
    )


@job("encode: one {}, {}", "tokenizers", ("sentence", "GPT-2"), ("page", "GPT-2"), ("sentence", "BERT"))
def encode(size, name):
    (tok, peer), text = both(name), SENTENCE if size == "sentence" else english()[:4000]
    tok.encode_batch(english().split("\n"))  # A program that calls this often has started its fast engine.
    return lambda: tok.encode(text), lambda: peer.encode(text).ids, np.array_equal


@job("decode: one page", "tokenizers")
def decode():
    tok, peer = both("GPT-2")
    ids = tok.encode(english()[:4000]).tolist()
    return lambda: tok.decode(ids), lambda: peer.decode(ids), operator.eq


@job("Detokenizer: one page", "tokenizers")
def stream():
    from tokenizers.decoders import DecodeStream

    tok, peer = both("GPT-2")
    ids = tok.encode(english()[:4000]).tolist()
    return (
        lambda: list(map(tw.Detokenizer(tok).add, ids)),
        lambda: list(map(functools.partial(DecodeStream().step, peer), ids)),
        lambda own, other: "".join(own) == "".join(filter(None, other)),
    )


def chatting():
    chats = [record["messages"] for record in inputs.read_jsonl(inputs.chats())[1000:1064]]
    return chats, both("SmolLM2")[0], hf.AutoTokenizer.from_pretrained(folder_of(inputs.SMOLLM), padding_side="left")


def same_ids(own, other):
    return np.array_equal(own["input_ids"], other["input_ids"])


@job("encode_chat: one chat", "transformers")
def encode_chat():
    (chat, *_), tok, peer = chatting()
    masks = {"chat_template": (TEMPLATES / "smollm2_training.jinja").read_text(), "return_assistant_tokens_mask": True}
    return (
        lambda: tw.encode_chat(chat, tok),
        lambda: peer.apply_chat_template(chat, **masks),
        lambda own, other: same_ids(own[0], other),
    )


@job("encode_prompts: chats, batch {}", "transformers", 1, 64)
def encode_prompts(count):
    chats, tok, peer = chatting()
    prompts = [messages[:1] for messages in chats[:count]]
    return (
        lambda: tw.encode_prompts(prompts, tok, return_tensors="pt"),
        lambda: peer.apply_chat_template(prompts, add_generation_prompt=True, padding=True, return_tensors="pt"),
        same_ids,
    )


@job("Conversation: from its start to tool call {}", "renderers", 1, 50)
def converse(turns):
    if not importlib.util.find_spec("renderers"):
        raise inputs.MissingInputError("renderers is not installed; see benchmarks/peers.txt")
    tok, renderer = conversation.with_renderer("qwen3")
    _, ids = conversation.fitted(tok, conversation.CALL)
    result = {"role": "tool", "content": SENTENCE, "name": "run"}
    return (
        lambda: next(itertools.islice(conversation.our_turns(tok, ids, result), turns, None)),
        lambda: next(itertools.islice(conversation.their_turns(renderer, ids, result), turns, None)),
        lambda own, other: np.array_equal(own[-len(ids) :], other[-len(ids) :]),
    )
