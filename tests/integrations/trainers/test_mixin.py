"""`TrainerMixin` before real trainers."""

import functools
import itertools
import json

import datasets
import fsspec
import numpy as np
import pytest
import transformers as hf
import trl

import tokenway as tw
from benchmarks.cold import write_documents
from tests.integrations.trainers.tiny import EOS, ids_seen, logged, model, rows_seen, spelt, tokenizer, trained, trainer
from tests.made_up import made_up, numbered, schema_for, two_sources
from tests.stores import write_store
from tokenway.core.files.urls import Url

CHATS = made_up("chat", 22)
IN_ORDER = {"train_sampling_strategy": "sequential", "gradient_accumulation_steps": 2, "num_train_epochs": 2}


def view(rows, **options):
    return tw.subset(rows, slice(None), **options)


def answered(prompt, answer, prefix=""):
    return {f"{prefix}input_ids": prompt + answer, f"{prefix}labels": [-100] * len(prompt) + answer}


def assert_alike(ours, stock, *names):
    for name in ("loss", "grad_norm", "epoch", *names):
        assert logged(ours, name) and logged(ours, name) == pytest.approx(logged(stock, name), rel=2e-4, abs=1e-5), name


@pytest.mark.parametrize("base", [hf.Trainer, trl.SFTTrainer])
def test_chats_have_the_stock_trainers_losses(base, tmp_path):
    store, data = write_store(tmp_path / "store", CHATS, schema_for("chat")), datasets.Dataset.from_list(CHATS)
    collator = {"data_collator": hf.DataCollatorForSeq2Seq(tokenizer())} if base is hf.Trainer else {}
    arguments = IN_ORDER | {"eval_strategy": "epoch"}
    stock = trained(base, tmp_path, data, mixin=False, more=collator | {"eval_dataset": {"a": data}}, **arguments)
    metrics = ["eval_a_loss", *["entropy", "mean_token_accuracy", "num_tokens"] * (base is trl.SFTTrainer)]
    for options in ({}, {"layout": "flat"}, {"layout": "flat", "mask_4d": True}):
        more = {"eval_dataset": {"a": store}, "loader_options": options}
        ours = trained(base, tmp_path, store, more=more, **arguments)
        assert_alike(ours, stock, *metrics)
    assert ours.evaluate(store)["eval_loss"] == pytest.approx(logged(stock, "eval_a_loss")[-1], rel=2e-4)
    assert_alike(trained(base, tmp_path, data, more=collator, **IN_ORDER), trained(base, tmp_path, store, **IN_ORDER))


@pytest.mark.parametrize("base", [hf.Trainer, trl.SFTTrainer])
def test_packs_have_the_losses_of_their_examples(base, tmp_path):
    whole = {"per_device_train_batch_size": 99, "num_train_epochs": 3}
    assert_alike(trained(base, tmp_path, tw.pack(CHATS, 32), **whole), trained(base, tmp_path, view(CHATS), **whole))


def test_pairs_have_the_stock_trainers_losses(tmp_path):
    triples = [[row["input_ids"] for row in made_up("text", 3, seed)] for seed in range(10)]
    data = datasets.Dataset.from_list(
        [dict(zip(("prompt", "chosen", "rejected"), map(spelt, triple), strict=True)) for triple in triples]
    )
    rows = view([answered(p, [*c, EOS], "chosen_") | answered(p, [*r, EOS], "rejected_") for p, c, r in triples])
    arguments = IN_ORDER | {"eval_strategy": "epoch"}
    stock = trained(trl.DPOTrainer, tmp_path, data, mixin=False, more={"eval_dataset": data}, **arguments)
    ours = trained(trl.DPOTrainer, tmp_path, rows, more={"eval_dataset": rows}, **arguments)
    assert_alike(ours, stock, "eval_loss", "rewards/margins")


def test_kto_rows_have_the_stock_trainers_batches_and_losses(tmp_path):
    pairs = [[spelt(row["input_ids"]) for row in made_up("text", 2, seed)] for seed in range(18)]
    data = datasets.Dataset.from_list([{"prompt": p, "completion": c, "label": len(p) % 2 == 0} for p, c in pairs])
    stock = trained(trl.KTOTrainer, tmp_path, data, mixin=False, pad_to_multiple_of=None)
    (places,) = tw.BatchOrder(18, 18, seed=42)  # Each row is put where our shuffle gives it in the stock order.
    shuffled = [stock.train_dataset[int(place)] for place in np.argsort(places)]
    rows = view([answered(row["prompt_ids"], row["completion_ids"]) | {"label": int(row["label"])} for row in shuffled])
    ours = trained(trl.KTOTrainer, tmp_path, rows)
    for own, theirs in zip(ours.seen, stock.seen, strict=True):
        assert {name: own[name].tolist() for name in own} == {name: theirs[name].tolist() for name in theirs}
    assert_alike(ours, stock, "kl")


@pytest.mark.parametrize(
    ("options", "arguments"),
    [
        ({}, {"num_train_epochs": 2.5}),
        ({"max_tokens": 14}, {"num_train_epochs": 3}),
        ({"max_tokens": 14}, {"max_steps": 9}),
    ],
)
def test_a_resume_gives_the_unbroken_batches_from_every_checkpoint(options, arguments, tmp_path):
    arguments = arguments | {"gradient_accumulation_steps": 2, "data_seed": 5, "more": {"loader_options": options}}
    run = lambda **more: trained(  # noqa: E731
        hf.Trainer, tmp_path, two_sources(), net=model(attention_dropout=0.5), **arguments, **more
    )
    unbroken = run(save_strategy="steps", save_steps=1)
    loader = tw.Loader(two_sources(), 4, seed=5, accumulation=2, **options)
    epochs = [list(loader) for _ in range(3)]
    batches = list(itertools.chain(*epochs))
    step_ends = [number for number, batch in enumerate(batches, 1) if batch.ends_step]
    steps = arguments.get("max_steps", len(step_ends) if options else 8)
    assert not options or len(set(map(len, epochs))) > 1
    assert ids_seen(unbroken) == [batch["input_ids"].tolist() for batch in batches[: step_ends[steps - 1]]]
    for step in range(1, steps):
        resumed = run(resume=tmp_path / f"checkpoint-{step}")
        assert ids_seen(resumed) == ids_seen(unbroken)[step_ends[step - 1] :]
        assert logged(resumed) == pytest.approx(logged(unbroken), rel=1e-5)
    assert not hasattr(run(resume=tmp_path / f"checkpoint-{steps}"), "seen")


@pytest.mark.parametrize("size", [1, 7, 64])
def test_a_resume_at_another_batch_size_gives_the_same_rows(size, tmp_path):
    unbroken = trained(trl.SFTTrainer, tmp_path, view(CHATS), num_train_epochs=2, save_strategy="steps", save_steps=4)
    arguments = {"per_device_train_batch_size": size, "gradient_accumulation_steps": 2, "num_train_epochs": 2}
    resumed = trained(trl.SFTTrainer, tmp_path, view(CHATS), resume=tmp_path / "checkpoint-4", **arguments)
    assert sum(rows_seen(resumed), []) == sum(rows_seen(unbroken), [])[16:]  # noqa: RUF017
    assert resumed.state.global_step == resumed.state.max_steps and resumed.state.epoch == 2


def test_a_checkpoint_of_other_data_is_refused(tmp_path):
    trained(hf.Trainer, tmp_path, view(CHATS), max_steps=7, save_strategy="steps", save_steps=7)
    other, checkpoint = view(CHATS[1:]), tmp_path / "checkpoint-7"
    with pytest.raises(tw.DataError, match=r"saved with 22 rows, and this data has 21.*ignore_data_skip"):
        trained(hf.Trainer, tmp_path, other, resume=checkpoint)
    (checkpoint / "tokenway_loader.json").unlink()
    with pytest.raises(tw.DataError, match="no loader's state"):
        trained(hf.Trainer, tmp_path, view(CHATS), resume=checkpoint)
    afresh = trained(hf.Trainer, tmp_path, other, resume=checkpoint, ignore_data_skip=True, max_steps=9)
    assert rows_seen(afresh) == list(tw.BatchOrder(21, 4, seed=42, consumed_samples=21))[:2]


def test_a_checkpoint_within_a_step_and_an_epoch_that_is_ended_early(tmp_path):
    class Interrupting(hf.TrainerCallback):
        def on_step_begin(self, args, state, control, **kwargs):
            if state.global_step == 1:
                made._save_checkpoint(made.model, None)  # As `enable_jit_checkpoint` does on a signal.
                control.should_epoch_stop = True

    made = trainer(hf.Trainer, tmp_path, view(CHATS), num_train_epochs=2, more={"callbacks": [Interrupting]})
    made.train()
    assert json.loads((tmp_path / "checkpoint-1/tokenway_loader.json").read_text())["position"] == 4
    assert rows_seen(made)[2:] == list(tw.BatchOrder(22, 4, seed=42, consumed_samples=22))


def test_a_classifier_predicts_each_row_in_order(tmp_path):
    rows = made_up("classification", 10)
    net = model("bert", hf.AutoModelForSequenceClassification, num_labels=3)
    more = {"compute_metrics": lambda found: {"rows": len(found.label_ids)}}
    made = trained(hf.Trainer, tmp_path, view(rows), net=net, more=more, train_sampling_strategy="group_by_length")
    lengths = [length for batch in made.seen for length in batch.lengths]
    assert lengths == sorted(lengths, reverse=True)
    found = made.predict(view(rows))
    assert found.label_ids.tolist() == [row["labels"] for row in rows] and found.metrics["test_rows"] == 10
    assert found.predictions == pytest.approx(net(**tw.collate(rows, return_tensors="pt")).logits.detach(), abs=1e-5)


def test_ones_own_loss_gets_the_extras(tmp_path):
    class Weighted(tw.TrainerMixin, hf.Trainer):
        def compute_loss(self, model, inputs, **kwargs):
            rewards.extend(inputs["reward"].tolist())
            return super().compute_loss(model, inputs, **kwargs)

    rewards, rows = [], view([row | {"reward": n} for n, row in enumerate(made_up("preference", 6))])
    Weighted(model(), trainer(hf.Trainer, tmp_path, rows).args, train_dataset=rows).train()
    assert sorted(rewards) == list(range(6))


def test_a_model_that_leaks_takes_no_packed_step(tmp_path):
    net = model()  # Its type keeps packs apart, so only trying it shows that this one doesn't.
    net.model.register_forward_pre_hook(lambda _, args, inputs: (args, inputs | {"use_cache": True}), with_kwargs=True)
    made = trainer(hf.Trainer, tmp_path, tw.pack(CHATS, 32), net=net)
    for attempt in (made.train, made.train, lambda: made.evaluate(tw.pack(CHATS, 32))):
        with pytest.raises(tw.DataError, match="see one another"):
            attempt()
    assert made.state.global_step == 0
    assert made.evaluate(view(CHATS))["eval_loss"] > 0


@pytest.mark.parametrize(
    ("base", "rows", "arguments", "message"),
    [
        (trl.SFTTrainer, view(made_up("preference", 4)), {}, "SFTTrainer can't train on preference rows"),
        (trl.DPOTrainer, view(CHATS), {}, "Give it preference rows"),
        (trl.KTOTrainer, view(CHATS), {}, "Give it kto rows"),
        (hf.Trainer, view(made_up("kto", 4)), {}, "would teach the bad answers"),
        (trl.DPOTrainer, tw.pack(made_up("preference", 4), 64), {}, "not packed"),
        (
            trl.DPOTrainer,
            view(made_up("preference", 4)),
            {"more": {"loader_options": {"layout": "flat"}}},
            "needs layout",
        ),
        (trl.DPOTrainer, view(made_up("preference", 4)), {"more": {"loader_options": {"fill": True}}}, "no filler"),
        (trl.DPOTrainer, view(made_up("preference", 4)), {"precompute_ref_log_probs": True}, "precompute_ref"),
        (trl.SFTTrainer, view(CHATS), {"packing": True}, "tw.pack"),
        (trl.SFTTrainer, view(CHATS), {"max_length": 5}, "never cut"),
        (trl.SFTTrainer, view(CHATS), {"assistant_only_loss": True}, "train_on"),
        (hf.Trainer, view(CHATS), {"more": {"data_collator": tw.collate}}, "would not be used"),
        (hf.Trainer, view(CHATS), {"more": {"loader_options": {"max_token": 9}}}, "max_tokens"),
        (hf.Trainer, view(CHATS), {"accelerator_config": {"split_batches": True}}, "split_batches"),
    ],
)
def test_what_would_go_wrong_is_refused(base, rows, arguments, message, tmp_path):
    with pytest.raises(tw.DataError, match=message):
        trained(base, tmp_path, rows, **arguments)


def test_a_row_over_trls_default_limit_is_not_cut(tmp_path):
    made = trained(trl.SFTTrainer, tmp_path, view([*numbered(2), {"input_ids": [5] * 1030}]))
    assert made.seen[0]["input_ids"].shape == (3, 1030)


def test_the_mixin_must_come_first():
    with pytest.raises(tw.DataError, match="List it first"):
        type("Wrong", (trl.SFTTrainer, tw.TrainerMixin), {})


def test_a_model_with_windows_gets_its_masks_past_sft_trainer(tmp_path):
    windowed = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"], "sliding_window": 3}
    run = functools.partial(trained, trl.SFTTrainer, tmp_path, per_device_train_batch_size=99, num_train_epochs=2)
    masked = {"loader_options": {"packing": "layer_masks"}}
    packed = run(tw.pack(CHATS, 32), net=model("gemma2", head_dim=8, **windowed), more=masked)
    assert isinstance(packed.seen[0]["attention_mask"], dict)
    assert_alike(packed, run(view(CHATS), net=model("gemma2", head_dim=8, **windowed)), "num_tokens")


def test_packs_for_a_masked_language_model(tmp_path):
    options = {"mlm_probability": 0.3, "mask_id": 3, "vocab_size": 60, "special_ids": [0]}
    packs, net = tw.pack(made_up("text", 22), 32), model("bert", hf.AutoModelForMaskedLM)
    made = trained(hf.Trainer, tmp_path, packs, net=net, more={"loader_options": options})
    assert made.seen[0]["attention_mask"].ndim == 4 and np.isfinite(logged(made)).all()
    assert made.predict(packs).label_ids.shape[0] == len(packs)


def test_a_resume_under_another_mix_in_blocks_and_the_rows_of_a_logged_step(tmp_path):
    rows, options = numbered(100), {"shuffle_block": 16}
    old, new = tw.mix([rows[:30], rows[30:60]]), tw.mix([rows[60:], rows[:30]], [1, 1], size=60)
    arguments = {"gradient_accumulation_steps": 2, "save_strategy": "steps", "save_steps": 3, "data_seed": 5}
    first = trained(hf.Trainer, tmp_path, old, max_steps=3, more={"loader_options": options}, **arguments)
    arguments |= {"resume": tmp_path / "checkpoint-3", "max_steps": 7}
    with pytest.raises(tw.DataError, match="remix=True"):
        trained(hf.Trainer, tmp_path, new, more={"loader_options": options}, **arguments)
    second = trained(hf.Trainer, tmp_path, new, more={"loader_options": options, "remix": True}, **arguments)
    seen = [ids[0] for made in (first, second) for batch in ids_seen(made) for ids in batch]
    assert len(set(seen)) == len(seen) == 56 and sum(row >= 60 for row in seen) == 16
    untrained = trainer(
        hf.Trainer, tmp_path, old, more={"loader_options": options}, gradient_accumulation_steps=2, data_seed=5
    )
    for made, step in [(first, 1), (untrained, 3), (second, 4), (second, 7)]:
        assert [row.read()["input_ids"][0] for row in made.trace(step)] == seen[8 * step - 8 : 8 * step]
    with pytest.raises(tw.DataError, match="step"):
        second.trace(3)


@pytest.mark.parametrize(
    "make", [lambda rows, _: rows, tw.pack, tw.windows, lambda *given: tw.mix([tw.windows(*given)])]
)
def test_an_evaluation_set_may_be_larger_than_its_cache(tmp_path, monkeypatch, make):
    local, memory = write_documents(tmp_path / "store", 3, 1000), fsspec.filesystem("memory")
    memory.put(str(local.path), url := f"memory://{tmp_path.name}", recursive=True)
    rows = make(tw.Store.open(url, cache=tmp_path / "cache", cache_bytes=local.tokens // 2), 1024)
    made, sizes, read_range = trainer(hf.Trainer, tmp_path, None), [], Url.read_range
    monkeypatch.setattr(Url, "read_range", lambda url, a, b: (sizes.append(b - a), read_range(url, a, b))[1])
    assert sum(batch.lengths.sum() for batch in made.get_eval_dataloader(rows)) == make(local, 1024).tokens
    assert sum(sizes) < 4 * local.tokens  # Twice the store's bytes.
    if not isinstance(rows, tw.Store):
        with pytest.raises(tw.DataError, match="Predict on the store itself"):
            made.predict(rows)
    memory.rm(url, recursive=True)
