"""Find entities, from a store of token tags or of spans. Usage: train_entities.py STORE"""

import itertools
import sys

import torch
import transformers

import tokenway as tw


class SpanScorer(torch.nn.Module):
    """Scores every (type, first token, last token) as a dot product, as GlobalPointer does."""

    def __init__(self, config):
        super().__init__()
        self.encoder = transformers.BertModel(config, add_pooling_layer=False)
        self.ends = torch.nn.Linear(config.hidden_size, 2 * config.num_labels * 8)

    def forward(self, input_ids, attention_mask, labels):
        states = self.encoder(input_ids, attention_mask).last_hidden_state
        firsts, lasts = self.ends(states).unflatten(-1, (2, -1, 8)).unbind(2)
        scores = torch.einsum("bitd,bjtd->btij", firsts, lasts)
        is_span = (attention_mask[:, None, :, None] * attention_mask[:, None, None, :]).triu().bool().expand_as(scores)
        return {"loss": torch.nn.functional.binary_cross_entropy_with_logits(scores[is_span], labels[is_span])}


def train(store, steps=30):
    """Each step's loss."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.BertConfig(vocab_size=store.schema.vocab_size, num_labels=len(store.schema.classes), **sizes)
    has_spans = store.schema.kind == "spans"
    model = SpanScorer(config) if has_spans else transformers.BertForTokenClassification(config)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    loader = tw.Loader(store, 8, dense_spans=has_spans, return_tensors="pt")
    losses = []
    for batch in itertools.islice(itertools.chain.from_iterable(itertools.repeat(loader)), steps):
        loss = model(**batch)["loss"]
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


if __name__ == "__main__":
    print(*(f"{loss:.3f}" for loss in train(tw.Store.open(sys.argv[1]))))
