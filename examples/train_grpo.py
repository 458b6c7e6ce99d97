"""GRPO with one tool, on a tiny model that learns to look at a coin and not to guess. Usage: train_grpo.py"""

import json
import random

import numpy as np
import tokenizers
import torch
import transformers

import tokenway as tw

QUESTION = [{"role": "user", "content": "Heads or tails?"}]
TOOLS = [{"type": "function", "function": {"name": "look", "description": "Looks at the coin."}}]
CALL = {"role": "assistant", "tool_calls": [{"type": "function", "function": {"name": "look", "arguments": {}}}]}
SIDES, GROUP, TEMPERATURE, CLIP = ("heads", "tails"), 16, 0.8, 0.2


def tiny_tokenizer():
    """A few hundred tokens, so that the example runs in seconds."""
    backend = tokenizers.ByteLevelBPETokenizer()
    words = [json.dumps([QUESTION, TOOLS, CALL]), *SIDES]
    backend.train_from_iterator(
        words, min_frequency=1, special_tokens=["<|im_start|>", "<|im_end|>"], show_progress=False
    )
    return tw.Tokenizer.load(
        transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|im_end|>"), "chatml"
    )


def logprobs_of(model, batch):
    """Of each trained token, and 0 elsewhere. Column i is for token i + 1."""
    hidden = model.model(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"]).last_hidden_state
    return tw.token_logprobs(hidden[:, :-1], batch["labels"][:, 1:], TEMPERATURE, weight=model.lm_head.weight)


def warm_up(model, tok, optimizer):
    """A random model never calls a tool, so it first sees chats that look and chats that guess."""
    rows = []
    for side in SIDES:
        answer = {"role": "assistant", "content": side}
        for middle in ([], [CALL, {"role": "tool", "content": side}]):
            rows += tw.encode_chat([*QUESTION, *middle, answer], tok, TOOLS)
    batch = tw.collate(rows, tok.pad_id, return_tensors="pt")
    for _ in range(150):
        update(optimizer, -logprobs_of(model, batch).sum() / batch.num_items)


def roll_out(model, tok, coins, rng):
    """A conversation for each coin, of at most two answers."""
    start = tw.Conversation(tok, QUESTION, TOOLS)
    chats = [start.fork() for _ in coins]
    waiting = dict(zip(chats, coins, strict=True))
    options = {"params": tw.SamplingParams(temperature=TEMPERATURE), "logprobs": 0, "logprobs_mode": "processed"}
    for _ in range(2):
        results = tw.generate(model, tok, list(waiting), max_new_tokens=40, seed=rng.getrandbits(32), **options)
        for chat, result in zip(list(waiting), results, strict=True):
            calls = chat.add_sampled(result.token_ids, result.logprobs).get("tool_calls", [])
            for _ in calls:
                chat.add({"role": "tool", "content": waiting[chat]})
            if not calls:
                del waiting[chat]
        if not waiting:
            break
    return chats


def update(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def train(steps=8):
    """Each step's reward, share of rollouts that used the tool, and gap between the two log-probabilities."""
    torch.manual_seed(0)
    rng, tok = random.Random(0), tiny_tokenizer()
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=tok.vocab_size, eos_token_id=tok.eos_id, initializer_range=0.2, **sizes
    )
    model = transformers.LlamaForCausalLM(config).eval()
    warm_up(model, tok, torch.optim.Adam(model.parameters(), lr=1e-2))
    optimizer, history = torch.optim.Adam(model.parameters(), lr=1e-3), []
    for _ in range(steps):
        coins = rng.choices(SIDES, k=GROUP)
        chats = roll_out(model, tok, coins, rng)
        last = [chat.messages[-1] for chat in chats]
        rewards = np.array([one == {"role": "assistant", "content": c} for one, c in zip(last, coins, strict=True)])
        advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-6)
        rows = [
            row | {"advantages": advantage * (row["labels"] >= 0)}
            for chat, advantage in zip(chats, advantages, strict=True)
            for row in chat.rows()
        ]
        batch = tw.collate(rows, tok.pad_id, extras=["logprobs", "advantages"], return_tensors="pt")
        sampled, weights = batch["logprobs"][:, 1:], batch["advantages"][:, 1:]
        for epoch in range(2):
            log_ratio = logprobs_of(model, batch) - sampled
            if epoch == 0:  # The weights are still the sampler's, and the tokens are the very same.
                looked = np.mean([len(chat.messages) > 2 for chat in chats])
                history.append(
                    {"reward": float(rewards.mean()), "looked": float(looked), "gap": log_ratio.abs().max().item()}
                )
            ratio = log_ratio.exp()
            gains = torch.minimum(ratio * weights, ratio.clamp(1 - CLIP, 1 + CLIP) * weights)
            update(optimizer, -gains.sum() / batch.num_items)
    return history


if __name__ == "__main__":
    print(*train(), sep="\n")
