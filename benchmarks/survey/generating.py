"""Generating and scoring with a random model of two layers, so that the work around the model shows."""

import functools

import llguidance
import llguidance.hf
import llguidance.torch
import numpy as np
import torch
import transformers as hf
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM

import tokenway as tw
from benchmarks import inputs
from benchmarks.grammars import schema
from benchmarks.survey import samples, scripts
from benchmarks.survey.jobs import fresh, job, run_command, run_script

NEW_TOKENS = 24


def model_folder():
    def write(folder):
        torch.manual_seed(0)
        sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
        config = hf.LlamaConfig(vocab_size=49_152, initializer_range=0.2, pad_token_id=2, **sizes)
        hf.LlamaForCausalLM(config).save_pretrained(folder)
        hf.AutoTokenizer.from_pretrained(inputs.SMOLLM).save_pretrained(folder)

    return str(inputs.built("survey-model", write))


@functools.cache
def small_model():
    """With transformers' tokenizer."""
    return scripts.load_model(model_folder())


@functools.cache
def our_tokenizer():
    return tw.Tokenizer.load(model_folder())


def mostly_equal(own, other):
    """Rounding decides between tokens that nearly tie."""
    return np.mean([ours == theirs for ours, theirs in zip(own, other, strict=True)]) >= 0.9


def generating(prompts, options, peer_options):
    """`peer_options` is a function, since a logits processor serves only one call."""
    (model, peer), tok = small_model(), our_tokenizer()

    def with_transformers():
        batch = peer(prompts, padding=True, return_tensors="pt")
        ids = model.generate(**batch, max_new_tokens=NEW_TOKENS, **peer_options())
        return peer.batch_decode(ids[:, batch["input_ids"].shape[1] :])

    return (
        lambda: [result.text for result in tw.generate(model, tok, prompts, max_new_tokens=NEW_TOKENS, **options)],
        with_transformers,
        mostly_equal,
    )


@job("generate: 4 beams, batch {}", "transformers", 1, 16)
def beams(count):
    return generating(samples.sentences()[:count], {"num_beams": 4}, lambda: {"num_beams": 4})


@job("generate: drafts from a prompt of {} sentences", "transformers", 1, 40)
def drafts(count):
    prompt = " ".join(samples.sentences()[:count])
    return generating([prompt], {"draft": "prompt"}, lambda: {"prompt_lookup_num_tokens": 10})


@job("generate: a JSON schema, batch {}", "llguidance", 1, 32)
def grammar(count):
    vocabulary = llguidance.hf.from_tokenizer(small_model()[1])
    compact = llguidance.LLMatcher.grammar_from_json_schema(schema(), {"whitespace_flexible": False})

    def with_masks():
        matchers = [llguidance.LLMatcher(vocabulary, compact) for _ in range(count)]
        bitmask, is_started = llguidance.torch.allocate_token_bitmask(count, vocabulary.vocab_size), False

        def process(ids, scores):
            nonlocal is_started
            for row, (matcher, token) in enumerate(zip(matchers, ids[:, -1].tolist(), strict=True)):
                if is_started:
                    matcher.consume_token(token)
                llguidance.torch.fill_next_token_bitmask(matcher, bitmask, row)
            is_started = True
            allowed = np.unpackbits(bitmask.numpy().view(np.uint8), axis=1, bitorder="little").view(bool)
            return scores.where(torch.from_numpy(allowed), -torch.inf)

        return {"logits_processor": [process]}

    own, peer, _ = generating(samples.sentences()[:count], {"json_schema": schema()}, with_masks)
    return own, peer, lambda *sides: all(text.startswith('[{"step') for side in sides for text in side)


def same_answers(path, texts):
    return mostly_equal([record["generated_text"] for record in inputs.read_jsonl(path)], texts)


@job("generate_file: {} prompts", "transformers", 4, 200)
def generate_file(count):
    path, model, tok = samples.jsonl("prompts", count), small_model(), our_tokenizer()
    options = {"max_new_tokens": NEW_TOKENS, "chat": False, "progress": False}
    return (
        lambda: tw.generate_file(model[0], tok, path, fresh("out.jsonl"), **options).out,
        lambda: scripts.answer_file(model, path, fresh(), NEW_TOKENS),
        same_answers,
    )


@job("tokenway generate --input: {} prompts", "transformers", 200)
def generate_command(count):
    path, model = samples.jsonl("prompts", count), model_folder()

    def own():
        out = fresh("out.jsonl")
        run_command("generate", model, "--input", path, "--out", out, "--no-chat", "--max-new-tokens", NEW_TOKENS)
        return out

    return own, lambda: run_script(scripts.answer_file, model, path, fresh(), NEW_TOKENS), same_answers


@job("loglikelihood: {} questions of four choices", "lm-evaluation-harness", 2, 50)
def loglikelihood(count):
    records = inputs.read_jsonl(samples.jsonl("multiple-choice questions", count))
    pairs = [(record["question"], f" {choice}") for record in records for choice in record["choices"]]
    (model, peer), tok = small_model(), our_tokenizer()
    harness = HFLM(model, tokenizer=peer, batch_size=4)
    requests = [Instance("loglikelihood", {}, pair, 0) for pair in pairs]
    return (
        lambda: tw.loglikelihood(model, tok, *zip(*pairs, strict=True)),
        lambda: harness.loglikelihood(requests, disable_tqdm=True),
        functools.partial(np.allclose, atol=0.01),
    )


def texts(count):
    store = samples.store("texts", count, inputs.SMOLLM)
    return store, samples.arrow(store)


@job("perplexity: {} texts", "transformers", 4, 60)
def perplexity(count):
    (store, table), (model, _) = texts(count), small_model()
    return lambda: tw.perplexity(model, store)["loss"], lambda: scripts.mean_loss(model, table), np.isclose


@job("tokenway perplexity: {} texts", "transformers", 60)
def perplexity_command(count):
    (store, table), model = texts(count), model_folder()
    return (
        lambda: run_command("perplexity", model, store.path),
        lambda: run_script(scripts.mean_loss, model, table),
        lambda printed, loss: f"{loss:.4f}"[:-2] in printed,
    )
