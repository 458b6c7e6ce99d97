"""An epoch of shuffled batches, in one process."""

import datasets
import transformers
from torch.utils.data import DataLoader

import tokenway as tw
from benchmarks import inputs
from benchmarks.timing import seconds, table


def epoch_seconds(loader, budget=1.0):
    return seconds(lambda: sum(1 for _ in loader), budget)


def main():
    store = tw.prepare(inputs.chats(), inputs.BUILD / "chats", inputs.SMOLLM, overwrite=True)
    dataset = datasets.Dataset.from_list(list(store))
    millions = store.manifest.counts["tokens"] / 1e6
    row = table(
        f"Loader, batch 32, {len(store):,} real chats: million real tokens a second",
        "Layout",
        "Tokenway",
        "Peer",
        "Ratio",
    )
    padding = transformers.DataCollatorForSeq2Seq(transformers.AutoTokenizer.from_pretrained(inputs.SMOLLM))
    for layout, collator in {"padded": padding}.items():
        own = epoch_seconds(tw.Loader(store, 32, layout=layout, return_tensors="pt"))
        peer = epoch_seconds(DataLoader(dataset, 32, shuffle=True, collate_fn=collator))
        row(layout, millions / own, millions / peer, peer / own)
