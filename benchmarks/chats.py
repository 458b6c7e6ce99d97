"""Preparing chats, beside `datasets.map` with `apply_chat_template` and assistant masks."""

import itertools
import os
import tempfile
from pathlib import Path

import datasets
import transformers
import trl

import tokenway as tw
from benchmarks import inputs
from benchmarks.timing import in_turn, seconds, table

COUNT = 100_000
TEMPLATES = Path(trl.__file__).parent / "chat_templates"


def many_chats(count=COUNT):
    """The real chats, repeated, each with its number before the question."""

    def records():
        for number, record in zip(range(count), itertools.cycle(inputs.read_jsonl(inputs.chats()))):
            first, *rest = record["messages"]
            yield {"messages": [first | {"content": f"{number}. {first['content']}"}, *rest]}

    return inputs.jsonl(f"chats-{count}.jsonl", records)


def prepare(path, tokenizer, **options):
    with tempfile.TemporaryDirectory(dir=inputs.BUILD) as out:
        tw.prepare(path, out, tokenizer, **options, quiet=True)


def with_datasets(dataset, tokenizer):
    """The dataset is loaded already. The peer needs trl's copy of the template, which has generation marks."""
    template = (TEMPLATES / "smollm2_training.jinja").read_text()
    options = {"chat_template": template, "return_assistant_tokens_mask": True, "return_dict": True}
    return dataset.map(
        lambda batch: dict(tokenizer.apply_chat_template(batch["messages"], **options)),
        batched=True,
        remove_columns="messages",
        num_proc=os.cpu_count(),
        load_from_cache_file=False,
    )


def main():
    datasets.disable_progress_bars()
    path = many_chats()
    dataset = datasets.Dataset.from_list(inputs.read_jsonl(path))
    row = table(
        f"prepare, {COUNT:,} chats, SmolLM2's template: seconds", "Tokenizer", "Tokenway", "datasets.map", "Ratio"
    )
    for label, name in (
        ("SmolLM2 (gigatoken)", inputs.SMOLLM),
        ("XLM-RoBERTa (Unigram)", "FacebookAI/xlm-roberta-base"),
    ):
        peer = transformers.AutoTokenizer.from_pretrained(name)
        peer.add_special_tokens({"additional_special_tokens": ["<|im_start|>", "<|im_end|>"]})
        own = name if name == inputs.SMOLLM else tw.Tokenizer.load(peer, TEMPLATES / "smollm2.jinja")
        ours, theirs = in_turn(
            [lambda t=own: prepare(path, t), lambda t=peer: with_datasets(dataset, t)],
            3 if name == inputs.SMOLLM else 1,
        )
        row(label, ours, theirs, theirs / ours)

    row = table("encode_chat, by the number of turns", "Turns", "ms", "µs a turn")
    messages = [m for record in inputs.read_jsonl(inputs.chats())[1000:1100] for m in record["messages"]]
    tok = tw.Tokenizer.load(inputs.SMOLLM)
    for turns in (10, 100):
        time = seconds(lambda n=turns: tw.encode_chat(messages[: 2 * n], tok))
        row(turns, 1e3 * time, 1e6 * time / turns)
