"""Feed packed rows to transformers' Trainer. Usage: train_trainer.py STORE"""

import functools
import sys
import tempfile

import transformers

import tokenway as tw


def train(store):
    """Each step's loss."""
    transformers.set_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=store.schema.vocab_size, **sizes))
    if not (isolation := tw.check_isolation(model)):
        sys.exit(str(isolation))
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            per_device_train_batch_size=2,
            max_steps=20,
            learning_rate=1e-2,
            logging_steps=1,
            save_strategy="no",
            dataloader_pin_memory=False,
        )
        trainer = transformers.Trainer(
            model,
            arguments,
            train_dataset=tw.pack(store, 128, overflow="truncate"),
            data_collator=functools.partial(tw.collate, return_tensors="pt"),
        )
        trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


if __name__ == "__main__":
    train(tw.Store.open(sys.argv[1]))
