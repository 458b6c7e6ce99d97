"""Which inputs a model's packs get, and where the knowledge of the model comes from."""

import gc
import json
import pickle
import subprocess
import sys
import weakref

import numpy as np
import pytest
import tokenizers
import torch
import transformers

import tokenway as tw
from scripts.model_table.tiny import tiny_config, tiny_model

ROWS = [{"input_ids": ids, "labels": ids} for ids in ([5, 6, 7], list(range(10, 30)), [8, 9])]
POSITIONS = [0, 1, 2, *range(20), 0, 1]
FLAT = {"input_ids", "labels", "position_ids", "use_cache", "cu_seq_lens_q", "cu_seq_lens_k"}
FLAT |= {"max_length_q", "max_length_k"}


def flat(model=None, **options):
    return tw.collate(ROWS, layout="flat", model={"model_type": model} if isinstance(model, str) else model, **options)


def gives_each_row_its_own_logits(model, batch, tolerance=1e-4):
    alone = torch.cat([model(torch.tensor([row["input_ids"]])).logits for row in ROWS], 1)
    packed = model(**{name: value for name, value in batch.to("cpu").items() if name != "labels"}).logits
    return (packed - alone).abs().max() <= tolerance * alone.abs().max()


def test_each_type_gets_what_it_needs_and_an_unknown_model_what_is_safest():
    assert flat("llama").keys() == flat({"model_type": "dory", "layer_types": ["full_attention", "mlp"]}).keys() == FLAT
    for batch in (flat(), flat("lfm2")):
        assert batch.keys() == FLAT | {"seq_idx"} and batch["seq_idx"].dtype == np.int32
        assert batch["seq_idx"].tolist() == [[0] * 3 + [1] * 20 + [2] * 2]
    assert flat(mask_4d=True).keys() == FLAT | {"seq_idx", "attention_mask"}
    assert flat("qwen2_vl")["position_ids"].tolist() == [[POSITIONS]] * 4
    assert flat(pad_to_multiple_of=4)["seq_idx"][0, -4:].tolist() == [2, 3, 3, 3]


def test_the_first_position_follows_the_models_pad_id():
    assert flat("roberta", kind="tagging")["position_ids"][0, 0] == 2
    assert flat({"model_type": "roberta", "pad_token_id": 7}, kind="tagging")["position_ids"][0, 0] == 8
    assert flat("roberta", kind="tagging", position_offset=0)["position_ids"][0, 0] == 0
    assert "position_ids" not in tw.collate(ROWS, kind="tagging", model={"model_type": "roberta"})


@pytest.mark.parametrize("name", ["mistral", "gpt_oss"])
def test_a_mask_that_is_asked_for_keeps_the_window(name):
    model = tiny_model(tiny_config(name))
    assert gives_each_row_its_own_logits(model, flat(model, mask_4d=True))
    assert not gives_each_row_its_own_logits(model, flat(mask_4d=True))
    padded = tw.collate(ROWS[1:2], model=model.config, mask_4d=True, return_tensors="pt")
    assert torch.allclose(model(**padded).logits, model(padded["input_ids"]).logits, atol=1e-4)


def test_a_config_file_may_leave_out_its_window_or_turn_it_off():
    def seen(config):
        row = [{"input_ids": [5] * 300, "labels": [1] * 300}]
        mask = tw.collate(row, layout="flat", kind="tagging", mask_4d=True, model=config)["attention_mask"]
        return int(((mask["sliding_attention"] if isinstance(mask, dict) else mask)[0, 0, 150] == 0).sum())

    assert seen({"model_type": "modernbert"}) == 129
    assert seen({"model_type": "modernbert", "local_attention": 16}) == 17
    assert seen({"model_type": "qwen2", "sliding_window": 16, "use_sliding_window": True}) == 16
    assert seen({"model_type": "qwen2", "sliding_window": 16, "use_sliding_window": False}) == 151
    assert seen({"model_type": "llama", "sliding_window": 16}) == 151


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", ["bert", "modernbert"])
def test_a_mask_has_the_models_dtype(name, dtype):
    model = tiny_model(tiny_config(name, "masked"), "masked").to(dtype)
    batch = flat(model, kind="tagging")
    masks = batch.to("cpu")["attention_mask"]
    for mask in masks.values() if isinstance(masks, dict) else [masks]:
        assert mask.dtype == dtype and mask.min() == torch.finfo(dtype).min
    assert gives_each_row_its_own_logits(model, batch, 0.1)


def test_the_attention_implementation_counts_where_it_is_known():
    def keys(name, attention, **options):
        return flat(transformers.AutoConfig.for_model(name, attn_implementation=attention), **options).keys()

    assert "attention_mask" not in keys("modernbert", "flash_attention_3", kind="tagging")
    assert "attention_mask" in keys("falcon", None) and "attention_mask" not in keys("falcon", "sdpa")
    with pytest.raises(tw.DataError, match="attn_implementation='eager'"):
        keys("falcon", "flash_attention_2")
    with pytest.raises(tw.DataError, match="Leave out mask_4d"):
        keys("llama", "flash_attention_2", mask_4d=True)


def test_a_refusal_names_the_remedy_and_spares_padded_batches():
    with pytest.raises(tw.DataError, match=r"bloom.*group_by_length.*model="):
        tw.Loader(tw.pack(ROWS, 32), model={"model_type": "bloom"})
    with pytest.raises(tw.DataError, match="batch_size=1"):
        flat("fnet", kind="tagging")
    assert len(tw.Loader(ROWS, model={"model_type": "bloom"}, group_by_length=True)) == 1
    assert flat("bloom", packing="positions").keys() == FLAT
    assert tw.collate(ROWS, packing="mask", padding_side="left")["attention_mask"].ndim == 2


@pytest.mark.parametrize(
    "config",
    [
        {"model_type": "next_years"},
        {"model_type": "llama", "layer_types": ["full_attention", "mamba"]},
        {"model_type": "llama", "is_causal": False},
        {"model_type": "llava", "text_config": {"model_type": "next_years"}},
        {"model_type": "llava", "text_config": {"model_type": "lfm2"}},
    ],
)
def test_what_the_table_has_not_tried_is_refused_until_the_caller_says_how(config):
    with pytest.raises(tw.DataError, match=r"model=.*packing="):
        flat(config)
    assert "seq_idx" in flat(config, packing="seq_idx")


def test_a_model_outside_the_table_is_tried_once_and_not_kept():
    model, calls = tiny_model(tiny_config("roberta", "masked"), "masked"), []
    model.config.model_type = "next_years"
    model.register_forward_hook(lambda *_: calls.append(1))
    assert gives_each_row_its_own_logits(model, flat(model, kind="tagging"))
    calls.clear()
    loader = tw.Loader(tw.pack(ROWS, 32, kind="tagging"), model=model)
    assert not calls
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None and next(iter(loader))["position_ids"].min() == 4

    leaking = tiny_model(tiny_config("bloom"))
    leaking.config.model_type = "next_years"
    with pytest.raises(tw.DataError, match="group_by_length"):
        flat(leaking)


def test_rows_with_their_own_positions_get_a_mask_or_are_refused():
    rows = [{"input_ids": [7, 8], "position_ids": [2, 3]}, {"input_ids": [7, 8], "position_ids": [4, 5]}]
    assert tw.collate(rows, layout="flat", model={"model_type": "llama"})["attention_mask"][0, 0, 2, 1] < 0
    with pytest.raises(tw.DataError, match="need one"):
        tw.collate(rows, layout="flat", packing="positions")
    assert "attention_mask" not in tw.collate(rows, layout="flat", packing="positions", mask_4d=False)


def test_an_encoders_packs_are_not_guessed():
    model = tiny_model(tiny_config("roberta", "masked"), "masked")
    with pytest.raises(tw.DataError, match=r"no model is known.*Give model="):
        flat(kind="tagging")
    assert not gives_each_row_its_own_logits(model, flat(kind="tagging", packing="mask"))
    assert gives_each_row_its_own_logits(model, flat(model.config, kind="tagging"))


def test_tags_for_a_causal_model_are_packed_causally():
    model = tiny_model(tiny_config("llama"))
    assert gives_each_row_its_own_logits(model, flat(model, kind="tagging"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": 3}, "Give a model"),
        ({"model": "./no/such/folder"}, "no such"),
        ({"packing": "masks"}, "packing"),
        ({"packing": "mask", "mask_4d": False}, "contradicts"),
        ({"packing": "axes", "layout": "megatron"}, "megatron layout has no packing"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(tw.DataError, match=message):
        tw.collate(ROWS, **{"layout": "flat"} | options)


@pytest.fixture
def folder_of(tmp_path):
    """A tokenizer's folder, with the given model's config."""

    def make(**config):
        folder = tmp_path / config["model_type"]
        folder.mkdir()
        vocabulary = {word: number for number, word in enumerate(["<unk>", "</s>", "<mask>", "a", "b"])}
        special = {"unk_token": "<unk>", "eos_token": "</s>", "mask_token": "<mask>"}
        words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
        words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
        transformers.PreTrainedTokenizerFast(tokenizer_object=words, **special).save_pretrained(folder)
        (folder / "config.json").write_text(json.dumps(config))
        return folder

    return make


TEXTS = [{"text": "a b a"}, {"text": "b b"}]


def test_a_store_records_its_tokenizers_model_as_a_default(folder_of, tmp_path):
    folder = folder_of(model_type="bloom", torch_dtype="float16", time_step_limit=[0, float("inf")], pad_token_id=2)
    loaded = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    for number, tokenizer in enumerate((folder, loaded)):
        tw.prepare(TEXTS, tmp_path / str(number), tokenizer)
        packs = pickle.loads(pickle.dumps(tw.pack(tw.Store.open(tmp_path / str(number)), 16)))
        for make in (tw.Loader, tw.collate, lambda rows: tw.Loader(tw.mix([tw.pack(ROWS, 32), rows]))):
            with pytest.raises(tw.DataError, match=r"bloom.*tokenizer.*model="):
                make(list(packs) if make is tw.collate else packs)
    assert packs.schema.pad_id == 1  # The object has no pad token, whatever the config says.
    llama = folder_of(model_type="llama")
    for model in (llama, str(llama / "config.json"), transformers.LlamaConfig()):
        assert next(iter(tw.Loader(packs, model=model))).keys() == FLAT
    states = [tw.Loader(packs, **options).state_dict() for options in ({"model": llama}, {"packing": "mask"})]
    assert states[0] == states[1]


def test_a_store_that_records_no_model_takes_it_from_its_copy_of_the_config(folder_of, tmp_path, s3):
    new = tw.prepare(TEXTS, tmp_path / "store", folder_of(model_type="roberta", pad_token_id=1))
    manifest = json.loads((new.path / "tokenway.json").read_bytes())
    del manifest["tokenizer"]["model"]
    (new.path / "tokenway.json").write_text(json.dumps(manifest))
    remote = tw.Store.open(s3.upload(new.path, "store"))
    assert {seen.key for seen in s3.requests} == {"store/tokenway.json"}
    for old in (tw.Store.open(new.path), remote):
        assert (old.manifest.schema.model, old.schema, old.fingerprint) == (None, new.schema, new.fingerprint)
        (batch,) = tw.Loader(tw.pack(old, 16), mlm_probability=0.2)
        assert batch["position_ids"][0, 0] == 2
    assert not s3.sent(r"tokenizer\.json")

    config = new.path / manifest["tokenizer"]["folder"] / "config.json"
    config.write_bytes(b"\xff" * config.stat().st_size)
    assert tw.Store.open(new.path).schema.model is None


def test_a_causal_record_does_not_decide_for_an_encoders_rows(folder_of, tmp_path):
    folder = folder_of(model_type="llama")
    packs = tw.pack(tw.prepare(TEXTS, tmp_path / "text", folder), 16)
    with pytest.raises(tw.DataError, match="no model is known"):
        tw.Loader(packs, mlm_probability=0.2)
    (batch,) = tw.Loader(packs, mlm_probability=0.2, packing="mask")
    assert batch["attention_mask"][0, 0, 0, 1] == 0
    tags = tw.prepare([{"tokens": ["a", "b"], "ner_tags": ["O", "B-X"]}], tmp_path / "tags", folder)
    with pytest.raises(tw.DataError, match="Give model="):
        tw.Loader(tw.pack(tags, 16))
    assert next(iter(tw.Loader(tw.pack(tags, 16), packing="mask")))["attention_mask"][0, 0, 0, 1] == 0


def test_a_mix_whose_records_disagree_knows_no_model(folder_of, tmp_path):
    stores = [tw.prepare(TEXTS, tmp_path / f"{name}-store", folder_of(model_type=name)) for name in ("llama", "lfm2")]
    assert tw.mix(stores).schema.model is None and tw.mix(stores[:1] * 2).schema.model.type == "llama"


def test_the_table_is_read_without_torch(folder_of):
    code = f"""
import sys, tokenway as tw
batch = tw.collate({ROWS}, layout="flat", model={str(folder_of(model_type="lfm2"))!r})
assert "seq_idx" in batch and not {{"torch", "transformers"}} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", code], check=True, timeout=120)
