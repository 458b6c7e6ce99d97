import json
import math

import numpy as np
import pytest
import torch
import transformers as hf

import tokenway as tw
from tests.conftest import GPT2, ROOT, load_tokenizer
from tests.jobs.evaluate.test_loglikelihood import STORY, T5
from tests.language_models import tiny_model

TEXTS = [" ".join([STORY] * 5), "Zürich 東京 😀 is far", "Hi there"]


@pytest.fixture(scope="module")
def texts(tmp_path_factory, gpt2):
    return tw.prepare([{"text": text} for text in TEXTS], tmp_path_factory.mktemp("text") / "store", tokenizer=gpt2)


def nats_of(model, ids, count):
    """Of the last `count` tokens."""
    logprobs = model(torch.tensor([ids[:-1]])).logits[0].log_softmax(-1)
    return -logprobs[torch.arange(len(ids) - 1), ids[1:]][-count:].detach().numpy()


def test_rows_that_fit_have_the_models_own_loss_and_their_texts_bytes(texts, gpt2):
    model, rows = tiny_model(), [row["input_ids"].tolist() for row in texts]
    report = tw.perplexity(model, texts)
    nats = [nats_of(model, ids, len(ids) - 1) for ids in rows]
    assert report["tokens"] == tw.stats(texts)["trained_tokens"] and report["rows"] == 3
    assert report["loss"] == pytest.approx(np.concatenate(nats).mean(), rel=1e-5)
    assert report["perplexity"] == pytest.approx(math.exp(report["loss"]))
    assert report["bytes"] == len("".join(TEXTS).encode()) - len(gpt2.decode([ids[0] for ids in rows]))
    without_ends = sum(own[:-1].sum() for own in nats)
    assert report["bits_per_byte"] == pytest.approx(without_ends / math.log(2) / report["bytes"], rel=1e-5)


@pytest.mark.parametrize(("length", "stride"), [(None, None), (16, 16), (16, 5), (1, 1)])
def test_windows_are_those_of_the_harness(length, stride, texts):
    rolling_windows = pytest.importorskip("lm_eval.utils").get_rolling_token_windows
    model, ids = tiny_model("gpt2"), texts[0]["input_ids"].tolist()
    report = tw.perplexity(model, tw.subset(texts, [0]), length, stride)
    assert (report["length"], report["stride"], report["tokens"]) == (length or 64, stride or 32, len(ids) - 1)
    windows = rolling_windows(ids[1:], ids[0], report["length"], report["length"] - report["stride"] + 1)
    nats = [nats_of(model, [*inputs, targets[-1]], len(targets)) for inputs, targets in windows]
    assert report["loss"] == pytest.approx(np.concatenate(nats).mean(), rel=1e-5)


def test_each_window_starts_with_bos_if_its_row_does(tmp_path):
    hf.AutoTokenizer.from_pretrained(GPT2, add_bos_token=True).save_pretrained(tmp_path / "tokenizer")
    store, model = tw.prepare([{"text": STORY}], tmp_path / "store", tokenizer=tmp_path / "tokenizer"), tiny_model()
    ids = store[0]["input_ids"].tolist()
    nats = [nats_of(model, [ids[0], *ids[max(end - 3, 1) : end + 1]], 1) for end in range(1, len(ids))]
    report = tw.perplexity(model, store, 4, 1)
    assert report["loss"] == pytest.approx(np.concatenate(nats).mean(), rel=1e-5) and report["bytes"] == len(STORY)


def test_the_command_scores_only_the_answers_of_chats(tmp_path, smollm, command):
    store, model = tw.prepare(ROOT / "examples/chats.jsonl", tmp_path / "store", tokenizer=smollm), tiny_model()
    model.save_pretrained(tmp_path / "model")
    printed = command("perplexity", tmp_path / "model", store.path, "--json")
    report = json.loads(printed[printed.index("{") :])  # After the bar that transformers shows as it loads.
    batch = tw.collate(list(store), return_tensors="pt", layout="padded")
    own = model(batch["input_ids"], batch["attention_mask"], labels=batch["labels"]).loss.item()
    assert report["loss"] == pytest.approx(own, rel=1e-5) and report["tokens"] == (batch["labels"] != -100).sum()
    assert f"bits per byte   {report['bits_per_byte']:.4f}" in command("perplexity", tmp_path / "model", store.path)
    with pytest.raises(tw.DataError, match="--storage-options is not a JSON object"):
        command("perplexity", tmp_path / "model", store.path, "--storage-options", "[]")
    assert tw.perplexity(model, store, 8)["bytes"] == report["bytes"]


def test_an_encoder_decoder_scores_targets(tmp_path, texts):
    pairs = [{"source": "Say hello", "target": "Hello to you"}, {"source": STORY, "target": "He paints"}]
    store = tw.prepare(pairs, tmp_path / "store", tokenizer=load_tokenizer(T5), task="seq2seq")
    config = hf.T5Config(d_model=16, d_kv=8, d_ff=16, num_layers=1, num_heads=2, decoder_start_token_id=0)
    model, batch = hf.T5ForConditionalGeneration(config).eval(), tw.collate(list(store), return_tensors="pt")
    report = tw.perplexity(model, store)
    assert report["loss"] == pytest.approx(model(**batch).loss.item(), rel=1e-5)
    assert report["bytes"] == len("Hello to youHe paints")
    with pytest.raises(tw.DataError, match="an encoder-decoder model can't score text rows"):
        tw.perplexity(model, texts)
    with pytest.raises(tw.DataError, match="a causal model can't score seq2seq rows"):
        tw.perplexity(tiny_model(), store)


def test_bytes_keep_the_spaces_that_a_decoder_drops_at_the_start_of_a_window(tmp_path):
    store = tw.prepare([{"text": STORY}], tmp_path / "store", tokenizer=load_tokenizer(T5), task="text")
    assert tw.perplexity(tiny_model(), store, 4)["bytes"] == len(STORY) - len("A")


def test_another_tokenizers_store_is_refused(texts, smollm_model):
    with pytest.raises(tw.DataError, match="its ids are not those of the tokenizer HuggingFaceTB"):
        tw.perplexity(smollm_model, texts)
