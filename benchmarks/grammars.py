"""What grammar masks add to a batch's time. No grammar here can end early, so each run makes the same tokens."""

import tokenway as tw
from benchmarks import inputs
from benchmarks.timing import in_turn, once, table

NEW_TOKENS = 48


def schema(name="step"):
    """A long list of objects, with free text, numbers and an enum."""
    fields = {
        name: {"type": "string"},
        "value": {"type": "number"},
        "unit": {"enum": ["dollars", "hours", "items"]},
        "note": {"type": "string", "maxLength": 40},
    }
    item = {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}
    return {"type": "array", "items": item, "minItems": 20}


def main(batch_sizes=(1, 32), rounds=3):
    model, tok = inputs.smollm(), tw.Tokenizer.load(inputs.SMOLLM)
    questions = [record["question"] for record in inputs.read_jsonl(inputs.data_file("chat/gsm8k_test.jsonl"))]
    tw.generate(model, tok, ["Warm", "up"], tw.SamplingParams(top_p=0.95), 2)
    first_use = once(lambda: tw.generate(model, tok, "Hi", max_new_tokens=1, regex="a"))
    title = f"Grammar masks, SmolLM2-135M, top-p 0.95, prompts of 8 words, exactly {NEW_TOKENS} new tokens: seconds"
    row = table(title, "Batch", "Grammar", "Without", "With", "Added")
    for size in batch_sizes:
        prompts = [" ".join(question.split()[:8]) for question in questions[:size]]
        grammars = {
            "one JSON schema": {"json_schema": schema()},
            "a schema for each prompt": {"json_schema": [schema(f"step_{index}") for index in range(size)]},
            "regex": {"regex": r"([A-Z][a-z]+( [a-z]+){2,9}: \d{1,4}\n){30}"},
        }
        plain, *masked = in_turn([_run(model, tok, prompts, options) for options in ({}, *grammars.values())], rounds)
        for name, time in zip(grammars, masked, strict=True):
            row(size, name, plain, time, f"{time / plain - 1:+.1%}")
    print(f"\nThe first grammar with a tokenizer takes {first_use:.2f} s more, to index its vocabulary.")


def _run(model, tok, prompts, options):
    def run():
        params = tw.SamplingParams(top_p=0.95, min_new_tokens=NEW_TOKENS)
        results = tw.generate(model, tok, prompts, params, NEW_TOKENS, seed=0, **options)
        assert all(len(result.token_ids) == NEW_TOKENS for result in results)
        assert "json_schema" not in options or all(result.text.startswith('[{"step') for result in results)

    return run
