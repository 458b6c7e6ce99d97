"""Batches as torch tensors. The peer is a `DataLoader` over arrays that are in memory already, padded with NumPy."""

import collections
import itertools
import operator

import datasets
import numpy as np
import torch
import transformers as hf
import trl
from torch.utils.data import DataLoader

import tokenway as tw
from benchmarks import inputs
from benchmarks.survey import samples
from benchmarks.survey.generating import small_model
from benchmarks.survey.jobs import fresh, job

PEER = "DataLoader"
SIZES = ((100, 4), (20_000, 64))


def padded(rows, value=0, dtype=np.int64):
    out = np.full((len(rows), max(map(len, rows))), value, dtype)
    for place, row in enumerate(rows):
        out[place, : len(row)] = row
    return torch.from_numpy(out)


def with_mask(rows, prefix=""):
    ids = padded(rows)
    mask = np.arange(ids.shape[1]) < np.array(list(map(len, rows)))[:, None]
    return {f"{prefix}input_ids": ids, f"{prefix}attention_mask": torch.from_numpy(mask.astype(np.int64))}


def column(rows, *names):
    return [row[name] for name in names for row in rows]


def pad_chats(rows):
    return with_mask(column(rows, "input_ids")) | {"labels": padded(column(rows, "labels"), -100)}


def pad_texts(rows):
    return with_mask(column(rows, "input_ids")) | {"labels": padded(column(rows, "input_ids"), -100)}


def pad_rollouts(rows):
    return pad_chats(rows) | {"advantages": padded(column(rows, "advantages"), 0, np.float32)}


def pad_pairs(rows):
    labels = padded(column(rows, "chosen_labels", "rejected_labels"), -100)
    return with_mask(column(rows, "chosen_input_ids", "rejected_input_ids")) | {"labels": labels}


def pad_retrieval(rows):
    negatives = with_mask([*itertools.chain(*column(rows, "negatives"))], "negative_")
    queries, positives = (with_mask(column(rows, f"{side}input_ids"), side) for side in ("query_", "positive_"))
    return queries | positives | negatives


def pad_choices(rows):
    batch = with_mask([*itertools.chain(*column(rows, "input_ids"))])
    batch["token_type_ids"] = padded([*itertools.chain(*column(rows, "token_type_ids"))])
    batch = {name: values.view(len(rows), 4, -1) for name, values in batch.items()}
    return batch | {"labels": torch.from_numpy(np.array(column(rows, "labels")))}


def in_memory(store):
    rows = list(store)
    if "negative_lengths" in rows[0]:
        for row in rows:
            row["negatives"] = np.split(row["negative_input_ids"], row["negative_lengths"].cumsum()[:-1])
    return rows


def consumed(batches):
    """The number of batches, and the last one."""
    return collections.deque(enumerate(batches, 1), maxlen=1)[0]


def same_batches(own, other):
    """As many batches, and ours has each of the peer's tensors."""
    (count, ours), (peer_count, theirs) = own, other
    return count == peer_count and all(ours[name].ndim == values.ndim for name, values in theirs.items())


def epochs(store, batch_size, collate, rows=None, **options):
    """An epoch of each side, from making its loader."""
    rows = rows or in_memory(store)
    return (
        lambda: consumed(tw.Loader(store, batch_size, return_tensors="pt", **options)),
        lambda: consumed(DataLoader(rows, batch_size, shuffle=True, collate_fn=collate)),
        same_batches,
    )


@job("Loader: {:,} rows of {:,} tokens, batch {}", PEER, (2000, 5, 1), (20_000, 5, 256), (8, 100_000, 1))
def texts(count, length, batch_size):
    store = tw.prepare([{"input_ids": [7] * length}] * count, fresh(), samples.folder_of(inputs.SMOLLM), quiet=True)
    return epochs(store, batch_size, pad_texts)


@job("Loader: {:,} rollouts with a per-token field, batch {}", PEER, *SIZES)
def per_token(count, batch_size):
    return epochs(samples.rollout_store(count), batch_size, pad_rollouts)


@job("Loader: {:,} preference pairs, batch {}", PEER, *SIZES)
def pairs(count, batch_size):
    return epochs(samples.store("preference pairs", count, inputs.SMOLLM), batch_size, pad_pairs)


@job("Loader: {:,} retrieval rows, batch {}", PEER, *SIZES)
def retrieval(count, batch_size):
    return epochs(samples.store("retrieval rows", count), batch_size, pad_retrieval)


@job("Loader: {:,} multiple-choice questions, batch {}", PEER, *SIZES)
def choices(count, batch_size):
    return epochs(samples.store("multiple-choice questions", count), batch_size, pad_choices)


def chats(count):
    store = samples.rollout_store(count, "input_ids", "completion_mask")
    return store, list(store)


@job("Loader: {:,} chats, batch {}, accumulation 4", PEER, *SIZES)
def accumulation(count, batch_size):
    store, rows = chats(count)

    def by_hand():
        steps = samples.batched(DataLoader(rows, batch_size, shuffle=True, collate_fn=pad_chats), 4)
        return sum(sum(np.count_nonzero(batch["labels"].numpy()[:, 1:] != -100) for batch in step) for step in steps)

    def own():
        loader = tw.Loader(store, batch_size, accumulation=4, return_tensors="pt")
        return sum(batch.num_items for batch in loader if batch.ends_step)

    return own, by_hand, operator.eq


@job("Loader: {:,} chats, batch {}, shuffled in blocks", PEER, *SIZES)
def blocks(count, batch_size):
    (store, rows), block = chats(count), count // 4

    def by_hand():
        rng = np.random.default_rng(0)
        order = rng.permuted(rng.permutation(np.arange(count).reshape(20, -1)).reshape(-1, block), axis=1)
        return consumed(DataLoader(rows, batch_size, sampler=order.ravel().tolist(), collate_fn=pad_chats))

    return epochs(store, batch_size, pad_chats, rows, shuffle_block=block)[0], by_hand, same_batches


@job("mix: {:,} chats by tokens in two phases, batch {}", PEER, *SIZES)
def mix(count, batch_size):
    parts = [chats(size) for size in (count, count // 2, count // 4)]
    phases = [(count * 4 // 5, [0.6, 0.3, 0.1]), (count // 5, [0.2, 0.3, 0.5])]
    stores, rows = [store for store, _ in parts], [row for _, part in parts for row in part]
    sizes, means = list(map(len, stores)), np.array([store.lengths("input_ids").mean() for store in stores])

    def by_hand():
        rng = np.random.default_rng(0)
        order = np.concatenate([rng.choice(3, size, p=(p := weights / means) / p.sum()) for size, weights in phases])
        for source, places in enumerate([order == source for source in range(3)]):
            order[places] = sum(sizes[:source]) + np.resize(rng.permutation(sizes[source]), places.sum())
        return consumed(DataLoader(rows, batch_size, sampler=order.tolist(), collate_fn=pad_chats))

    return (
        lambda: consumed(tw.Loader(tw.mix(stores, by="tokens", phases=phases), batch_size, return_tensors="pt")),
        by_hand,
        same_batches,
    )


@job("trace: a step of {1} among {0:,} rows", "torch.randperm", (100, 4), (100_000, 64))
def trace(count, batch_size):
    """The peer shuffles again with the epoch's seed, and has kept each row's line."""
    store, lines = samples.store("labelled texts", count), np.arange(count) + 1
    loader, step = tw.Loader(store, batch_size), 20

    def by_hand():
        order = torch.randperm(count, generator=torch.Generator().manual_seed(0))
        return lines[order[step * batch_size :][:batch_size].numpy()].tolist()

    return lambda: [row.origins[0].line for row in loader.trace(step)], by_hand, lambda a, b: len(a) == len(b)


@job("TrainerMixin: a new SFTTrainer's batches of {:,} chats, batch {}", "trl", (100, 4), (5000, 16))
def trainer(count, batch_size):
    class Trainer(tw.TrainerMixin, trl.SFTTrainer):
        pass

    (store, rows), (model, _) = chats(count), small_model()
    tok, rows = hf.AutoTokenizer.from_pretrained(samples.folder_of(inputs.SMOLLM)), datasets.Dataset.from_list(rows)
    settings = {"per_device_train_batch_size": batch_size, "use_cpu": True, "dataloader_pin_memory": False}

    def batches(kind, data, **options):
        arguments = trl.SFTConfig(str(fresh()), loss_type="nll", **settings, **options)
        return consumed(kind(model, arguments, train_dataset=data, processing_class=tok).get_train_dataloader())

    return (
        lambda: batches(Trainer, store),
        lambda: batches(trl.SFTTrainer, rows, dataset_kwargs={"skip_prepare_dataset": True}),
        same_batches,
    )
