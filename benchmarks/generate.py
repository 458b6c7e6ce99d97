"""Whole generation on the CPU, with the model's forward passes."""

import tokenway as tw
from benchmarks import inputs
from benchmarks.timing import in_turn, table

NEW_TOKENS = 64


def main():
    model, tok = inputs.smollm(), tw.Tokenizer.load(inputs.SMOLLM)
    questions = [record["question"] for record in inputs.read_jsonl(inputs.data_file("chat/gsm8k_test.jsonl"))]
    title = f"generate, SmolLM2-135M, top-p 0.95, prompts of 8 words, exactly {NEW_TOKENS} new tokens: seconds"
    row = table(title, "Batch", "transformers", "tw.generate", "Ratio", "custom_generate", "Ratio")
    for batch_size in (1, 32):
        peer, own, inside = _times(model, tok, [" ".join(question.split()[:8]) for question in questions[:batch_size]])
        row(batch_size, peer, own, peer / own, inside, peer / inside)


def _times(model, tok, prompts):
    controls = {"top_p": 0.95, "top_k": 0, "min_new_tokens": NEW_TOKENS}
    batch = tw.encode_prompts(prompts, tok, return_tensors="pt")
    options = {**batch, **controls, "do_sample": True, "max_new_tokens": NEW_TOKENS}
    runs = (
        lambda: model.generate(**options),
        lambda: tw.generate(model, tok, prompts, tw.SamplingParams(**controls), NEW_TOKENS),
        lambda: model.generate(**options, custom_generate=tw.custom_generate),
    )
    return in_turn(runs)
