"""Whole generation on the CPU, with the model's forward passes.

`python -m benchmarks.generate` tries the peers at each batch size, on fewer prompts, to find those in `BEST`.
"""

import functools
import itertools
import json

import torch
import transformers

import tokenway as tw
from benchmarks import inputs
from benchmarks.timing import in_turn, once, table

NEW_TOKENS = 48
MODES = {"greedy": {"do_sample": False}, "top-p 0.95": {"do_sample": True, "top_p": 0.95, "top_k": 0}}
SIZES = (8, 16, 32, 64)
BEST = {"chats": {"generate": 32, "generate_batch": 32}, "4-shot": {"generate": 8, "generate_batch": 8}}


def main():
    _ours([[5, 6], [7]], "top-p 0.95")  # Loads the model and the kernels.
    many_prompts()
    one_batch()
    copying()


def many_prompts(chats=256, few_shots=32):
    title = f"generate, SmolLM2-135M, each answer to its first full stop or {NEW_TOKENS} tokens: seconds"
    row = table(title, "Prompts", "Tokens", "generate", "generate_batch", "tw.generate", "Ratio", "Positions per need")
    for name, prompts in _workloads(chats, few_shots).items():
        for mode in MODES:
            seconds, answers, positions = _measured(_ours, prompts, mode)
            made, times = sum(map(len, answers)), []
            for peer, size in BEST[name].items():
                peer_seconds, peer_answers, _ = _measured(PEERS[peer], prompts, mode, size)
                same = sum(ours == theirs for ours, theirs in zip(answers, peer_answers, strict=True))
                assert mode != "greedy" or same >= 0.95 * len(prompts), f"{peer} agrees on only {same} answers"
                # Other random numbers give other lengths. If the peer's were longer, it is charged for only our share.
                times.append(peer_seconds * min(made / sum(map(len, peer_answers)), 1))
            needed = sum(map(len, prompts)) + made - len(prompts)
            row(f"{len(prompts)} {name}, {mode}", made, *times, seconds, min(times) / seconds, positions / needed)


def one_batch():
    title = f"generate, SmolLM2-135M, one prompt of 8 words, exactly {NEW_TOKENS} new tokens: seconds"
    row = table(title, "Mode", "transformers", "tw.generate", "Ratio", "custom_generate", "Ratio")
    model, prompt = inputs.smollm(), " ".join(_problems()[0]["question"].split()[:8])
    batch = tw.encode_prompts(prompt, _tokenizer(), return_tensors="pt")
    for mode, controls in MODES.items():
        params = _params(mode).replace(min_new_tokens=NEW_TOKENS)
        theirs = functools.partial(
            model.generate, **batch, **controls, min_new_tokens=NEW_TOKENS, max_new_tokens=NEW_TOKENS
        )
        ours = functools.partial(tw.generate, model, _tokenizer(), prompt, params, NEW_TOKENS)
        peer, own, inside = in_turn([theirs, ours, functools.partial(theirs, custom_generate=tw.custom_generate)])
        row(mode, peer, own, peer / own, inside, peer / inside)


def copying(count=4):
    title = f"Copying from the prompt, SmolLM2-135M, greedy, {count} prompts in turn, {NEW_TOKENS} new tokens: seconds"
    row = table(title, "Library", "Plain", "Prompt look-up", "Gain")
    model, tok, answers = inputs.smollm(), _tokenizer(), []
    texts = [f"Text: {one['question']}\nThe same text, spelt correctly:\nText:" for one in _problems()[:count]]
    prompts, greedy = [tok.encode(text).tolist() for text in texts], tw.SamplingParams(temperature=0)

    def ours(**options):
        results = [tw.generate(model, tok, ids, greedy, NEW_TOKENS, **options) for ids in prompts]
        answers.append([result.token_ids for (result,) in results])

    def theirs(**options):
        outputs = [model.generate(torch.tensor([ids]), max_new_tokens=NEW_TOKENS, **options) for ids in prompts]
        answers.append([output[0, len(ids) :].tolist() for ids, output in zip(prompts, outputs, strict=True)])

    runs = {"transformers": (theirs, {"prompt_lookup_num_tokens": 10}), "Tokenway": (ours, {"draft": "prompt"})}
    for name, (run, option) in runs.items():
        plain, drafted = in_turn([run, functools.partial(run, **option)], rounds=1)
        row(name, plain, drafted, plain / drafted)
    assert answers[0] == answers[2] == answers[3]


def sweep(chats=64, few_shots=16):
    row = table("The peers at each batch size, greedy: seconds", "Prompts", "Peer", "Size", "Seconds")
    for (name, prompts), peer in itertools.product(_workloads(chats, few_shots).items(), PEERS):
        for size in SIZES:
            row(name, peer, size, _measured(PEERS[peer], prompts, "greedy", size)[0])


def _workloads(chats, few_shots):
    tok, problems = _tokenizer(), _problems()
    tasks = json.loads(inputs.data_file("chat/alpaca_en_demo.json").read_text())
    pairs = zip(tasks, problems, strict=False)
    questions = [
        text for task, one in pairs for text in (f"{task['instruction']}\n{task['input']}".strip(), one["question"])
    ]
    shots = "".join(f"Question: {one['question']}\nAnswer: {one['answer']}\n\n" for one in problems[-4:])
    return {
        "chats": [tw.encode_prompts(text, tok, chat=True)["input_ids"][0].tolist() for text in questions[:chats]],
        "4-shot": [tok.encode(f"{shots}Question: {one['question']}\nAnswer:").tolist() for one in problems[:few_shots]],
    }


def _measured(run, *arguments):
    """Seconds, the answers, and the positions that the model was given."""
    answers, sizes = [], []
    with inputs.smollm().get_input_embeddings().register_forward_hook(lambda _, ids, __: sizes.append(ids[0].numel())):
        return once(lambda: answers.extend(run(*arguments))), answers, sum(sizes)


def _ours(prompts, mode):
    results = tw.generate(inputs.smollm(), _tokenizer(), prompts, _params(mode), NEW_TOKENS, seed=0)
    return [result.token_ids for result in results]


def _generate(prompts, mode, size):
    """In batches sorted by length, which is the best that it can do."""
    torch.manual_seed(0)
    order, answers = sorted(range(len(prompts)), key=lambda index: len(prompts[index])), {}
    for start in range(0, len(order), size):
        indices = order[start : start + size]
        batch = tw.encode_prompts([prompts[index] for index in indices], _tokenizer(), return_tensors="pt")
        ids = inputs.smollm().generate(batch["input_ids"], _config(mode), attention_mask=batch["attention_mask"])
        answers |= zip(indices, map(_to_its_end, ids[:, batch["input_ids"].shape[1] :].tolist()), strict=True)
    return [answers[index] for index in range(len(prompts))]


def _generate_batch(prompts, mode, size):
    """With pages small enough to share the chat template's start."""
    batching = transformers.ContinuousBatchingConfig(
        max_requests_per_batch=size, max_batch_tokens=128, page_size=16, num_blocks=1024, seed=0
    )
    results = inputs.smollm().generate_batch(prompts, _config(mode), batching)
    return [result.generated_tokens for result in results.values()]


PEERS = {"generate": _generate, "generate_batch": _generate_batch}


def _config(mode):
    ends = {"eos_token_id": _ends(), "pad_token_id": _tokenizer().pad_id}
    return transformers.GenerationConfig(**MODES[mode], **ends, max_new_tokens=NEW_TOKENS)


def _params(mode):
    return tw.SamplingParams(MODES[mode]["do_sample"], top_p=MODES[mode].get("top_p", 1), stop_token_ids=_ends())


def _to_its_end(ids):
    return next((ids[: place + 1] for place, token in enumerate(ids) if token in _ends()), ids)


@functools.cache
def _ends():
    return [_tokenizer().eos_id, *_tokenizer().encode(".").tolist()]


@functools.cache
def _tokenizer():
    return tw.Tokenizer.load(inputs.SMOLLM)


@functools.cache
def _problems():
    return inputs.read_jsonl(inputs.data_file("chat/gsm8k_test.jsonl"))


if __name__ == "__main__":
    sweep()
