"""Direct preference optimisation on a store of pairs. Usage: train_dpo.py STORE"""

import copy
import itertools
import sys

import torch
import transformers

import tokenway as tw

BETA = 0.1


def margins(model, batch):
    """For each pair, how much more likely the chosen answer is than the rejected one, in nats."""
    logits = model(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"]).logits[:, :-1]
    log_probs = logits.log_softmax(-1).gather(-1, batch["input_ids"][:, 1:, None])[..., 0]
    chosen, rejected = (log_probs * batch["completion_mask"][:, 1:]).sum(-1).chunk(2)
    return chosen - rejected


def train(store, steps=20):
    """Each step's loss."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=store.schema.vocab_size, **sizes))
    reference = copy.deepcopy(model).requires_grad_(False)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    loader = tw.Loader(store, 4, completion_mask=True, buckets=[64, 256], overflow="truncate", return_tensors="pt")
    losses = []
    for batch in itertools.islice(itertools.chain.from_iterable(itertools.repeat(loader)), steps):
        loss = -torch.nn.functional.logsigmoid(BETA * (margins(model, batch) - margins(reference, batch))).mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


if __name__ == "__main__":
    print(*(f"{loss:.3f}" for loss in train(tw.Store.open(sys.argv[1]))))
