"""Other tools' data, opened in place."""

import json
import pickle
import shutil

import numpy as np
import pytest

import tokenway as tw
from tests.conftest import GPT2
from tests.store.foreign import files
from tests.store.foreign.files import column
from tokenway.store.foreign.dictionary import Dictionary

ROWS = [[4, 5, 6, 2], [], [7, 2], [5, 5, 4, 6, 7, 2]]


def test_every_golden_pair_has_the_rows_that_its_own_tool_reads(golden, expected):
    pairs = {name: facts for name, facts in expected.items() if "sequences" in facts}
    assert len(pairs) == 20
    for name, facts in pairs.items():
        store = tw.Store.open(golden / name, combine=False)
        assert column(store) == facts["sequences"], name
        assert (store.format, store.schema.fields["input_ids"].dtype) == (facts["format"], facts["dtype"])


def test_documents_and_modes_are_extra_fields(golden):
    assert column(tw.Store.open(golden / "megatron/int32"), "document_index") == [0, 0, 1, 3, 3, 4]
    assert column(tw.Store.open(golden / "megatron/multimodal.idx"), "sequence_mode") == [0, 1, 0]
    assert list(tw.Store.open(golden / "megatron/gpt.bin")[0]) == ["input_ids"]


@pytest.mark.parametrize("name", ["fairseq_mmap", "fairseq_legacy", "fairseq_sharded"])
def test_a_sentence_task_gives_the_rows_that_roberta_takes(golden, expected, name):
    store = tw.Store.open(golden / name, split="valid", combine=True)
    assert column(store) == [[0, *row] for row in expected["fairseq_mmap/input0/valid"]["sequences"]]
    assert [store.classes[label] for label in column(store, "labels")] == (
        (golden / "fairseq_source/valid.label").read_text().split()
    )
    assert (store.classes, store.pad_id, store.schema.mask_id) == (("1", "0"), 1, 16)


def test_raw_text_gives_the_binarized_rows(golden, tmp_path):
    for part in ("input0", "label"):
        (tmp_path / part).mkdir()
        shutil.copyfile(golden / f"fairseq_source/valid.{part}", tmp_path / part / "valid")
        shutil.copyfile(golden / f"fairseq_mmap/{part}/dict.txt", tmp_path / part / "dict.txt")
    raw, binarized = tw.Store.open(tmp_path), tw.Store.open(golden / "fairseq_mmap")
    assert (column(raw), column(raw, "labels")) == (column(binarized), column(binarized, "labels"))


def test_raw_text_is_split_and_looked_up_as_in_fairseq(tmp_path):
    (tmp_path / "dict.txt").write_text("a 1\nb 1\n")
    (tmp_path / "train").write_bytes("\ufeffa  b\r\n\r\nb\u2028what\ta".encode())
    with pytest.warns(UserWarning, match=r"train:3: .*<unk> \(1 in all"):
        assert column(tw.Store.open(tmp_path)) == [[4, 5, 2], [2], [5, 3, 4, 2]]


@pytest.mark.parametrize(
    ("write", "dtype"),
    [(files.megatron, dtype) for dtype in ("u1", "i1", "i2", "i4", "i8", "f8", "f4", "u2")]
    + [(files.fairseq, dtype) for dtype in ("u1", "i2", "f8", "u4", "u8")]
    + [(files.legacy, dtype) for dtype in ("u1", "i4", "i8")],
)
def test_every_dtype_is_read_and_batched(tmp_path, write, dtype):
    store = tw.Store.open(write(tmp_path / "a", ROWS, dtype))
    assert column(store) == ROWS
    (batch,) = tw.Loader(store, 4, shuffle=False, pad_id=9)
    assert batch["input_ids"].tolist() == [row + [9] * (6 - len(row)) for row in ROWS]
    assert batch.num_items == 9


@pytest.mark.parametrize(("dtype", "code"), [("f4", 6), ("f8", 7)])
def test_a_float_is_as_wide_as_the_data_shows_and_is_never_rounded_to_an_id(tmp_path, dtype, code):
    store = tw.Store.open(files.megatron(tmp_path / "a", [[0.5, 2.0], [3.25]], dtype, code=code))
    assert column(store) == [[0.5, 2.0], [3.25]]
    with pytest.raises(tw.DataError, match="not whole numbers"):
        list(tw.Loader(store, 2))


def test_old_megatron_is_not_taken_for_legacy_fairseq(tmp_path):
    store = tw.Store.open(files.legacy(tmp_path / "a", ROWS, documents=[0, 3, 4]))
    assert (store.format, column(store), column(store, "document_index")) == ("megatron", ROWS, [0, 0, 0, 1])


def test_each_dialect_is_read_rightly_in_the_others_place(tmp_path):
    task = files.sentence_task(tmp_path / "task", ROWS, write=files.megatron)
    assert column(tw.Store.open(task)) == [[0, *row] for row in ROWS]
    assert column(tw.Store.open(files.fairseq(tmp_path / "corpus_text_document", ROWS))) == ROWS


def test_an_empty_bin_opens(tmp_path):
    assert column(tw.Store.open(files.megatron(tmp_path / "a", [[], []]))) == [[], []]
    assert len(tw.Store.open(files.fairseq(tmp_path / "b", []))) == 0


def test_numbered_shards_are_all_joined_whatever_their_form(tmp_path):
    forms = [(files.fairseq, "u2"), (files.legacy, "i4"), (files.fairseq, "u4")]
    rows = [[[number + 4, 2]] * (number != 5) for number in range(13)]
    for number, part in enumerate(rows):
        write, dtype = forms[number % 3]
        write(tmp_path / f"train{number or ''}", part, dtype)
    joined = [row for part in rows for row in part]
    assert column(tw.Store.open(tmp_path)) == column(tw.Store.open(tmp_path / "train")) == joined
    (batch,) = tw.Loader(tw.Store.open(tmp_path), 12, seed=1)
    assert batch["input_ids"].tolist() == [joined[row] for row in batch.rows]
    assert column(tw.Store.open(tmp_path, "train1")) == rows[1]
    assert column(tw.Store.open(tmp_path / "train.bin")) == column(tw.Store.open(tmp_path, combine=False)) == rows[0]
    for path in tmp_path.glob("train2.*"):
        path.unlink()
    with pytest.raises(tw.DataError, match="shard 2 is missing"):
        tw.Store.open(tmp_path)


@pytest.mark.parametrize("split", ["valid", "test", "dev.de-en.de"])
def test_a_second_held_out_set_is_neither_joined_nor_left_out_unasked(tmp_path, split):
    second = split.replace(".", "1.", 1) if "." in split else f"{split}1"
    files.fairseq(tmp_path / split, [[4, 2]])
    files.fairseq(tmp_path / second, [[5, 2]])
    with pytest.raises(tw.DataError, match=f"{second} lies beside this split.*combine=False.*combine=True"):
        tw.Store.open(tmp_path, split)
    assert column(tw.Store.open(tmp_path, split, combine=False)) == [[4, 2]]
    assert column(tw.Store.open(tmp_path, split, combine=True)) == [[4, 2], [5, 2]]
    assert column(tw.Store.open(tmp_path, second)) == [[5, 2]]


def test_mnlis_mismatched_set_stays_apart(tmp_path):
    files.sentence_task(tmp_path, [[4, 2]], [[7, 2]], [4])
    files.sentence_task(tmp_path, [[5, 2]], [[6, 2]], [5], split="valid1")
    with pytest.raises(tw.DataError, match="valid1 lies beside"):
        tw.Store.open(tmp_path, "valid")
    sets = [tw.Store.open(tmp_path, "valid", combine=False), tw.Store.open(tmp_path, "valid1")]
    assert [column(one, "labels") for one in sets] == [[0], [1]]


def test_one_language_of_a_translation_has_its_own_dictionary(tmp_path):
    files.fairseq(tmp_path / "train.de-en.de", [[4, 2]])
    files.fairseq(tmp_path / "train1.de-en.de", [[5, 2]])
    (tmp_path / "dict.de.txt").write_text("ja 1\nnein 1\n")
    store = tw.Store.open(tmp_path, "train.de-en.de")
    assert (column(store), store.dictionary.symbols[4:]) == ([[4, 2], [5, 2]], ["ja", "nein"])


def test_a_pair_of_sentences_and_a_split_with_no_labels(tmp_path):
    files.sentence_task(tmp_path, [[4, 2], [5, 6, 2]], [[7, 7, 2], [4, 2]], [5, 4])
    files.sentence_task(tmp_path, [[4, 2]], [[5, 2]], split="test")
    store = tw.Store.open(tmp_path, "valid")
    (batch,) = tw.Loader(store, 2, shuffle=False)
    assert batch["input_ids"].tolist() == column(store) == [[0, 4, 2, 2, 7, 7, 2], [0, 5, 6, 2, 2, 4, 2]]
    assert (batch["labels"].tolist(), store.classes) == ([1, 0], ("yes", "no"))
    assert tw.Store.open(tmp_path, "test").schema.kind == "sentences"
    with pytest.raises(tw.DataError, match=r"several sets.*test, valid"):
        tw.Store.open(tmp_path)
    with pytest.raises(tw.DataError, match="Did you mean 'valid'"):
        tw.Store.open(tmp_path, "vaild")


def test_a_regression_task_reads_its_scores(tmp_path):
    files.sentence_task(tmp_path, [[4, 2], [5, 2]])
    (tmp_path / "label").mkdir()
    (tmp_path / "label/valid.label").write_text("0.5\r\n-2e0\r\n\r\n")
    assert column(tw.Store.open(tmp_path), "labels") == [0.5, -2]
    (tmp_path / "label/valid.label").write_text("0.5\n1,5\n")
    with pytest.raises(tw.DataError, match=r"valid\.label:2: the score is '1,5'"):
        tw.Store.open(tmp_path)


def test_golden_dictionaries(golden, expected):
    for name in ("fairseq_dict/overwrite.txt", "fairseq_mmap/label/dict.txt"):
        dictionary = Dictionary((golden / name).read_bytes(), name)
        assert (dictionary.symbols, dictionary.ids) == (expected[name]["symbols"], expected[name]["indices"])


@pytest.mark.parametrize("form", ["{}\n{}\n", "\ufeff{}\r\n{}", "{} \r{}\n\n"])
def test_an_overwritten_symbol_takes_a_new_id(form):
    dictionary = Dictionary(form.format("<unk> 0 #fairseq:overwrite", "cat 7").encode(), "dict.txt")
    assert (dictionary.ids["cat"], dictionary.ids["<unk>"], len(dictionary)) == (5, 4, 6)


def test_mindspeed_sets(golden, expected):
    folder = golden / "mindspeed_layout"
    for name, kind in (("sft", "chat"), ("pair", "preference")):
        for store in (tw.Store.open(folder / name), tw.Store.open(folder, name)):
            assert (store.format, store.schema.kind) == ("mindspeed", kind)
            for key in store[0]:
                assert column(store, key) == expected[f"mindspeed_layout/{name}_packed_{key}_document"]["sequences"]
    assert next(iter(tw.Loader(tw.Store.open(folder / "sft"), 3))).num_items == 10


def test_a_neat_pack_gives_its_examples(tmp_path):
    ids, mask = [[1, 2, 3, 4, 0], [5, 6, 7, 8, 9], [3, 4]], [[1, 1, 2, 2, 0], [1] * 5, [1, 1]]
    store = tw.Store.open(files.mindspeed(tmp_path / "a", input_ids=ids, labels=ids, attention_mask=mask))
    assert column(store) == column(store, "labels") == [[1, 2], [3, 4], [5, 6, 7, 8, 9], [3, 4]]


def test_golden_llmc_shards(golden, expected):
    for name in ("llmc/gpt-2.bin", "llmc/llama-3.bin"):
        assert column(tw.Store.open(golden / name)) == [expected[name]["tokens"]]
    assert column(tw.Store.open(golden / "llmc/gpt-2.bin", separator=50256)) == [[50256, 9, 8], [50256, 50000, 7, 6]]
    with pytest.raises(tw.DataError, match="one tokenizer"):
        tw.Store.open(golden / "llmc/*.bin")


def test_flat_shards_are_chosen_by_split_or_glob_in_natural_order(tmp_path):
    for name, token in (("web_train_10", 10), ("web_train_9", 9), ("web_val_0", 1)):
        files.llmc(tmp_path / f"{name}.bin", [token])
    assert column(tw.Store.open(tmp_path, "train")) == column(tw.Store.open(tmp_path / "*train*")) == [[9], [10]]
    with pytest.raises(tw.DataError, match=r"web_train_\*.bin, web_val_\*.bin"):
        tw.Store.open(tmp_path)


def test_nanogpt(tmp_path):
    np.array([7, 8, 50256, 9, 50256], "u2").tofile(tmp_path / "train.bin")
    np.arange(100, 120, dtype="u4").tofile(tmp_path / "val.bin")
    assert column(tw.Store.open(tmp_path, "train", separator=50256)) == [[7, 8, 50256], [9, 50256]]
    assert column(tw.Store.open(tmp_path / "val.bin", dtype="uint32")) == [list(range(100, 120))]
    with pytest.raises(tw.DataError, match="32-bit ids"):
        tw.Store.open(tmp_path / "val.bin")


@pytest.fixture(params=["megatron", "legacy", "llmc", "mindspeed"])
def foreign(request, tmp_path):
    """Data that holds the tokens 4 to 43, in order."""
    rows = [part.tolist() for part in np.split(np.arange(4, 44), [3, 10, 18, 20, 27, 33])]
    if request.param == "llmc":
        return files.llmc(tmp_path / "a.bin", range(4, 44))
    if request.param == "mindspeed":
        return files.mindspeed(tmp_path / "a", input_ids=rows, labels=rows)
    if request.param == "legacy":
        return files.legacy(tmp_path / "a", rows)
    return files.megatron(tmp_path / "a", rows, documents=[0, 2, 7], modes=[1] * 7)


def test_packs_and_windows_hold_every_token(foreign):
    store = pickle.loads(pickle.dumps(tw.Store.open(foreign)))
    packed = [batch["input_ids"].ravel() for batch in tw.Loader(tw.pack(store, 8), 1)]
    assert sorted(np.concatenate(packed)) == list(range(4, 44))
    if store.schema.kind == "text":
        windows = np.concatenate([batch["input_ids"] for batch in tw.Loader(tw.windows(store, 13), 1)])
        assert windows.shape == (3, 13) and len(set(windows.ravel()) & set(range(4, 44))) == 39


def test_other_tools_data_is_mixed_and_resumed(tmp_path):
    documents = tw.Store.open(files.megatron(tmp_path / "a", [[1, 2], [3, 4]], documents=[0, 2]))
    rows = tw.mix([documents, tw.Store.open(files.legacy(tmp_path / "b", [[5, 6], [7, 8]]))], weights=[1, 1])
    loader, resumed = tw.Loader(rows, 2), tw.Loader(rows, 2)
    first = next(iter(loader))
    resumed.load_state_dict(loader.state_dict())
    assert sorted(np.ravel([batch["input_ids"] for batch in (first, *resumed)])) == list(range(1, 9))


def test_show_stats_and_verify(foreign, command, tmp_path):
    assert "⟦4 5 6" in command("show", foreign, 0)
    assert "⟦%&'" in command("show", foreign, 0, "--tokenizer", GPT2)
    report = json.loads(command("stats", foreign, "--json", "--length", 8, "--html", tmp_path / "page.html"))
    assert report["tokens"] == 40 and report["trained_tokens"] == 40 - report["rows"]
    assert report["at_length"]["packing_waste"] == 1 - tw.pack(tw.Store.open(foreign), 8).fill
    assert "4 5 6" in (tmp_path / "page.html").read_text()
    assert "no checksums" in command("verify", foreign)


def test_the_commands_use_the_dictionary(tmp_path, command):
    files.sentence_task(tmp_path, [[4, 7, 2]], labels=[5])
    files.sentence_task(tmp_path, [[4] * 70_000 + [9, 2]], labels=[4], split="train")
    shown = command("show", tmp_path, "--split", "valid")
    assert "<s> a d </s>" in shown and "labels: no (class 1)" in shown
    report = tw.stats(tmp_path, 8, split="valid")
    assert (report["classes"], report["at_length"]["packing_waste"]) == ({"yes": 0, "no": 1}, None)
    assert "is sound" in command("verify", tmp_path, "--split", "valid")
    with pytest.raises(tw.DataError, match=r"train\.bin.*outside the vocabulary of 9"):
        command("verify", tmp_path, "--split", "train")


def test_a_whole_shard_is_not_shown_or_taken_for_a_vocabulary_that_lacks_its_ids(tmp_path, command):
    path = files.llmc(tmp_path / "a.bin", [60_000] * 40_000)
    assert "not shown: all after the first 32,768" in command("show", path)
    assert "row 2 " in command("show", path, "--open-options", '{"separator": 60000}')
    with pytest.raises(tw.DataError, match="vocabulary of 50257"):
        tw.verify(path, tokenizer=GPT2)


def test_a_state_is_refused_after_a_rewrite_but_not_after_a_move(tmp_path):
    store = tw.Store.open(files.megatron(tmp_path / "a", [[1, 2], [3]]))
    state, pickled = tw.Loader(store, 1).state_dict(), pickle.dumps(store)
    tw.Loader(tw.Store.open(files.megatron(tmp_path / "b", [[1, 2], [3]])), 1).load_state_dict(state)
    rewritten = tw.Store.open(files.megatron(tmp_path / "a", [[1, 2], [4]]))
    with pytest.raises(tw.DataError):
        tw.Loader(rewritten, 1).load_state_dict(state)
    with pytest.raises(tw.DataError, match="replaced"):
        pickle.loads(pickled)
