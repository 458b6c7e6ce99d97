"""Train on packs with 2 ranks, stop, go on with 3, and get an unbroken run's losses. Usage: train_resume.py STORE"""

import itertools
import json
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from transformers import LlamaForCausalLM

import tokenway as tw

ROWS_A_STEP = 6  # Over all ranks.


def train(rank, world_size, store, folder, steps):
    """Train for `steps` more steps, from the checkpoint in `folder` if there is one."""
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{folder}/ranks{world_size}", rank=rank, world_size=world_size)
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = LlamaForCausalLM(transformers.LlamaConfig(vocab_size=store.schema.vocab_size, **sizes))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    loader = tw.Loader(tw.pack(store, 128, overflow="truncate"), ROWS_A_STEP // world_size, seed=0, prefetch=2)
    parts, losses = {"model": model, "optimizer": optimizer, "loader": loader}, []
    if (checkpoint := folder / "checkpoint.pt").exists():
        saved = torch.load(checkpoint)
        losses = saved["losses"]
        for name, part in parts.items():
            part.load_state_dict(saved[name])

    parallel = torch.nn.parallel.DistributedDataParallel(model)
    epochs = itertools.chain.from_iterable(itertools.repeat(loader))
    for batch in itertools.islice(epochs, steps):
        # `num_items` covers all ranks, so this is the rank's share of the step's mean loss.
        loss = parallel(**batch.to("cpu"), num_items_in_batch=batch.num_items).loss
        (loss * world_size).backward()  # DistributedDataParallel averages the gradients.
        optimizer.step()
        optimizer.zero_grad()
        dist.all_reduce(total := loss.detach().clone())  # Only to report it.
        losses.append(total.item())

    if rank == 0:
        torch.save({"losses": losses} | {name: part.state_dict() for name, part in parts.items()}, checkpoint)
    # If the wrapper outlives the group, torch can deadlock while it frees both.
    del parallel
    dist.barrier()
    dist.destroy_process_group()


def run(store, stages):
    """The losses of a run that has, for each stage, that many ranks for that many steps."""
    with tempfile.TemporaryDirectory() as name:
        for world_size, steps in stages:
            arguments = (world_size, store, Path(name), steps)
            torch.multiprocessing.start_processes(train, arguments, world_size, start_method="fork")
        return torch.load(Path(name) / "checkpoint.pt")["losses"]


if __name__ == "__main__":
    store = tw.Store.open(sys.argv[1])
    print(json.dumps({"unbroken": run(store, [(2, 12)]), "resumed": run(store, [(2, 5), (3, 7)])}))
