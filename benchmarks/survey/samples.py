"""Records of each task, made from real text, and the files and stores that hold them."""

import functools
import itertools
import json
import random
import re

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import tokenway as tw
from benchmarks import inputs
from tokenway.text.tokenizer import hub

TEXTS = ("enwiki_01.txt", "enwiki_02.txt", "enwiki_03.txt", "enwiki_04.txt", "wikitext2_valid.txt")
TOPICS = [f"topic_{number}" for number in range(28)]


@functools.cache
def folder_of(name):
    """Both sides load a tokenizer from its folder, so that neither waits for the hub."""
    tw.Tokenizer.load(name)
    return str(hub.snapshot(name, None, ["tokenizer.json"]))


def text_of(name):
    return inputs.data_file(f"text/{name}").read_text()


@functools.cache
def sentences():
    found = re.split(r"(?<=\.) |\n", "\n".join(map(text_of, TEXTS)))
    return [sentence.strip() for sentence in found if 30 < len(sentence) < 300 and "<" not in sentence]


@functools.cache
def real(name):
    path = inputs.data_file(name)
    return inputs.read_jsonl(path) if path.suffix == ".jsonl" else json.loads(path.read_text())


def _passage(rng, count):
    return " ".join(rng.sample(sentences(), count))


def _questions(rng):
    """As in SQuAD, about five share a context."""
    while True:
        context = _passage(rng, rng.randint(2, 12))
        yield from (_question(rng, context) for _ in range(rng.randint(3, 7)))


def _question(rng, context):
    word = rng.choice(list(re.finditer(r"[A-Za-z]+", context)))
    answers = {"text": [word[0]], "answer_start": [word.start()]}
    return {"id": f"{rng.getrandbits(64):x}", "question": _passage(rng, 1)[:60], "context": context, "answers": answers}


def _steps(rng):
    problem = rng.choice(real("chat/gsm8k_test.jsonl"))
    steps = [step for step in problem["answer"].split("\n") if step]
    return {"prompt": problem["question"], "completions": steps, "labels": [rng.random() < 0.8 for _ in steps]}


def _pair(rng):
    record = rng.choice(real("preference/instruction_preference_strings.json"))
    prompt = {"role": "user", "content": f"{record['instruction']} {_passage(rng, 1)}"}
    return {side: [prompt, {"role": "assistant", "content": record[side]}] for side in ("chosen", "rejected")}


def _tool_chat(rng):
    record = rng.choice(real("chat/openai_stock_toolcall.jsonl"))
    messages = json.loads(json.dumps(record["messages"]))
    messages[0]["content"] += _passage(rng, 1)
    for call in (call for message in messages for call in message.get("tool_calls", ())):
        call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    return {"messages": messages, "tools": record["tools"]}


RECORDS = {
    "texts": lambda rng: {"text": _passage(rng, 3)},
    "rated pages": lambda rng: {"body": f" {_passage(rng, 3)} ", "stars": rng.randint(1, 5)},
    "labelled texts": lambda rng: {"text": _passage(rng, 1), "label": rng.choice(TOPICS)},
    "multi-label texts": lambda rng: {"text": _passage(rng, 1), "labels": rng.sample(TOPICS, rng.randint(1, 3))},
    "retrieval rows": lambda rng: {
        "query": _passage(rng, 1),
        "pos": [_passage(rng, 2)],
        "neg": [_passage(rng, 2) for _ in range(rng.randint(1, 3))],
    },
    "multiple-choice questions": lambda rng: {
        "question": _passage(rng, 1),
        "choices": [_passage(rng, 1)[:40] for _ in range(4)],
        "answer": rng.randrange(4),
    },
    "stepwise solutions": _steps,
    "preference pairs": _pair,
    "tool-calling chats": _tool_chat,
    "prompts": lambda rng: {"prompt": _passage(rng, rng.randint(1, 3))},
}


def jsonl(kind, count):
    rng = random.Random(0)
    records = _questions(rng) if kind == "SQuAD questions" else map(RECORDS[kind], itertools.repeat(rng))
    return inputs.jsonl(f"survey-{kind}-{count}.jsonl", lambda: itertools.islice(records, count))


def store(kind, count, tokenizer=inputs.BERT):
    def write(out):
        tw.prepare(jsonl(kind, count), out, folder_of(tokenizer), quiet=True)

    return tw.Store.open(inputs.built(f"survey-{kind}-{count}-{tokenizer.partition('/')[2]}", write))


def rollouts(count):
    """A Parquet file of ids, with trl's mask and a number for each token. Every tenth row repeats the one before."""

    def write(path):
        rng = np.random.default_rng(0)
        text = tw.Tokenizer.load(inputs.SMOLLM).encode("\n".join(sentences())).astype(np.int32)
        starts, lengths = rng.integers(len(text) - 400, size=count), rng.integers(20, 400, count)
        starts[1::10], lengths[1::10] = starts[:-1:10], lengths[:-1:10]
        offsets = np.append(0, lengths.cumsum())
        places = np.arange(offsets[-1]) - offsets[:-1].repeat(lengths)
        columns = {
            "input_ids": text[starts.repeat(lengths) + places],
            "completion_mask": (places >= lengths.repeat(lengths) // 3).astype(np.int8),
            "advantages": rng.standard_normal(count, np.float32).repeat(lengths),
        }
        pq.write_table(pa.table({name: pa.ListArray.from_arrays(offsets, one) for name, one in columns.items()}), path)

    return inputs.built(f"survey-rollouts-{count}.parquet", write)


def rollout_store(count, *columns):
    """With only these columns, if any are named."""

    def write(out):
        table = pq.read_table(rollouts(count), columns=list(columns) or None)
        pq.write_table(table, source := out.with_name(f"{out.name}.parquet"))
        tw.prepare(source, out, folder_of(inputs.SMOLLM), quiet=True)
        source.unlink()

    return tw.Store.open(inputs.built("-".join(["survey-rollouts", str(count), *columns]), write))


def arrow(rows):
    """A store's rows as the Arrow file that a user of `datasets` or pyarrow would have."""

    def write(path):
        tw.convert(rows, source := path.with_suffix(".parquet"), "parquet")
        table = pq.read_table(source).combine_chunks()
        with pa.ipc.new_file(path, table.schema) as file:
            file.write(table)
        source.unlink()

    return inputs.built(f"{rows.path.name}.arrow", write)


def batched(items, size):
    items = iter(items)
    while batch := list(itertools.islice(items, size)):
        yield batch
