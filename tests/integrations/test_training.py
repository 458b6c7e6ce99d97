"""Real models, at a tiny size."""

import json
import runpy
import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers

import tokenway as tw
from tests.conftest import ROOT
from tests.made_up import VOCABULARY, made_up, schema_for
from tests.stores import write_store


def tiny(name, attention="sdpa", task=transformers.AutoModelForCausalLM, **more):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": VOCABULARY}
    sizes |= {"intermediate_size": 32, "num_key_value_heads": 2, "ffn_dim": 32, "num_labels": 3, **more}
    config = transformers.AutoConfig.for_model(name, initializer_range=0.3, bos_token_id=0, eos_token_id=2, **sizes)
    return task.from_config(config, attn_implementation=attention).eval()


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("name", ["llama", "qwen3", "gpt2", "gpt_neox", "opt", "falcon"])
def test_a_packed_batch_has_the_loss_of_its_rows_unpacked(name, attention):
    model, rows = tiny(name, attention), made_up("chat", 9)
    expected = model(**tw.collate(rows, return_tensors="pt")).loss.item()
    assert tw.check_isolation(model)
    for options in ({}, {"length": 32, "max_sequences": 20}, {"mask_4d": True}, {"layout": "padded"}):
        (batch,) = tw.Loader(tw.pack(rows, 32), 99, **options)
        assert model(**batch.to("cpu")).loss.item() == pytest.approx(expected, rel=1e-5), options
    left = tw.collate(rows, padding_side="left", return_tensors="pt")
    assert model(**left).loss.item() == pytest.approx(expected, rel=1e-5)


def test_packed_tags_have_the_loss_of_their_rows_unpacked():
    model, rows = tiny("roberta", task=transformers.AutoModelForTokenClassification), made_up("tagging", 9)
    expected = model(**tw.collate(rows, 1, kind="tagging", return_tensors="pt")).loss.item()
    (batch,) = tw.Loader(tw.pack(rows, 32, kind="tagging"), 99, position_offset=2, return_tensors="pt")
    assert model(**batch).loss.item() == pytest.approx(expected, rel=1e-5)


def test_a_run_resumed_on_three_ranks_has_the_losses_of_an_unbroken_one(tmp_path):
    write_store(tmp_path, made_up("chat", 80, longest=60), schema_for("chat"))
    output = subprocess.check_output([sys.executable, ROOT / "examples/train_resume.py", tmp_path], timeout=120)
    losses = json.loads(output.splitlines()[-1])
    assert len(losses["resumed"]) == 12 and losses["resumed"] == pytest.approx(losses["unbroken"], rel=1e-4)
    assert losses["resumed"][-1] < losses["resumed"][0]


@pytest.mark.parametrize(("example", "kind"), [("dpo", "preference"), ("entities", "tagging"), ("entities", "spans")])
def test_the_loss_of_an_example_falls(example, kind, tmp_path):
    store = write_store(tmp_path, made_up(kind, 24), schema_for(kind))
    losses = runpy.run_path(str(ROOT / f"examples/train_{example}.py"))["train"](store)
    assert np.mean(losses[-3:]) < 0.8 * np.mean(losses[:3])


def test_grpo_starts_from_the_samplers_log_probabilities_and_learns_to_use_its_tool():
    history = runpy.run_path(str(ROOT / "examples/train_grpo.py"))["train"]()
    assert max(step["gap"] for step in history) < 1e-4
    assert 0 < history[0]["looked"] < history[-1]["looked"]
