import json
import pickle

import numpy as np
import pytest

import tokenway as tw
from tests.made_up import counting, numbered, plain


def test_splits_share_no_row_and_are_pinned():
    parts = tw.split(numbered(100), [7, 2, 1], seed=4)
    assert [len(part) for part in parts] == [70, 20, 10]
    assert sorted(row["input_ids"][0] for part in parts for row in part) == list(range(100))
    assert parts[2].indices.tolist() == [89, 10, 61, 68, 84, 12, 99, 90, 91, 81]
    assert [len(part) for part in tw.split(numbered(100), 7)] == [93, 7]
    assert tw.split(numbered(10), 0.2, shuffle=False)[1].indices.tolist() == [8, 9]
    assert [row["input_ids"][0] for row in tw.subset(numbered(10), slice(None, None, -4))] == [9, 5, 1]
    assert parts[2][1:3].indices.tolist() == [1, 2] and plain(parts[2][1:3][0]) == plain(parts[2][1])


def test_no_view_of_a_mix_can_be_split():
    mixed = tw.mix([counting([2] * 9), counting([2])], [1, 1])
    for view in (tw.pack(mixed, 4), tw.windows(mixed, 4), mixed[:]):
        with pytest.raises(tw.DataError, match="would overlap"):
            tw.split(view, 0.5)


def records_in(parts, name="id"):
    return [{value for row in part for value in np.ravel(row[name]).tolist()} for part in parts]


def are_apart(sets):
    return sum(map(len, sets)) == len(set().union(*sets))


@pytest.fixture(scope="module")
def records():
    """Every third is too long for one row of 8 tokens."""
    return [{"text": "one two " * (2 if n % 3 else 12), "id": n, "site": f"s{n % 20}"} for n in range(120)]


@pytest.mark.parametrize("form", ["records", "lines", "one line", "two files"])
def test_the_rows_of_a_record_stay_together(form, records, gpt2, tmp_path):
    texts = {"one line": [json.dumps(records)], "lines": ["\n".join(map(json.dumps, records))]}
    texts["two files"] = [json.dumps(records[:1]), "\n".join(map(json.dumps, records[1:]))]
    files = [tmp_path / f"{number}.json" for number in range(len(texts.get(form, ())))]
    for file, text in zip(files, texts.get(form, ()), strict=True):
        file.write_text(text)
    store = tw.prepare(files or records, tmp_path / "store", gpt2, keep=["id", "site"], max_length=8, overflow="split")
    assert (len(store), store.record_starts().sum()) == (240, 120)
    assert store.source(len(store) - 1).line == {"one line": 1, "two files": 119}.get(form, 120)
    for options in ({}, {"seed": 1}, {"shuffle": False}):
        parts = tw.split(store, [8, 1, 0, 1], **options)
        assert are_apart(records_in(parts)) and sorted(np.concatenate([p.indices for p in parts])) == list(range(240))
        assert [len(part) for part in parts] == pytest.approx([192, 24, 0, 24], abs=3) and not len(parts[2])
    assert parts[0].indices.tolist() == list(range(len(parts[0])))
    assert are_apart(records_in(tw.split(tw.subset(store, slice(200), seed=1))))
    assert not are_apart(records_in(tw.split(store, by="row")))


def test_records_are_followed_through_views(records, gpt2, tmp_path):
    store = tw.prepare(records, tmp_path / "store", gpt2, keep=["id", "site"])
    assert store.record_starts() is None
    for view in (
        tw.pack(store, 8),
        tw.Loader(store, length=8, overflow="split").rows,
        tw.subset(store, [*range(9)] * 2),
    ):
        assert are_apart(records_in(tw.split(view, 0.3))) and not are_apart(records_in(tw.split(view, 0.3, by="row")))
    for view in (store, tw.pack(store, 64)):  # No record is in two rows, so nothing changes.
        assert tw.split(view)[1].fingerprint == tw.split(view, by="row")[1].fingerprint
    for rows in (store, [plain(row) for row in store]):
        assert sorted(map(len, sites := records_in(tw.split(rows, 0.2, by="site"), "site"))) == [4, 16]
        assert are_apart(sites)
    with pytest.raises(tw.DataError, match="Did you mean 'site'"):
        tw.split(store, by="sites")
    with pytest.raises(tw.DataError, match="Split before making packs or windows"):
        tw.split(tw.windows(counting([100] * 9), 7))


def test_a_state_from_a_split_by_rows_names_the_remedy(records, gpt2, tmp_path):
    store = tw.prepare(records, tmp_path / "store", gpt2, ignore="site", max_length=8, overflow="split")
    state = tw.Loader(tw.subset(store, slice(216), seed=0)).state_dict()  # What the first release's split gave.
    with pytest.raises(tw.DataError, match='by="row"'):
        tw.Loader(tw.split(store)[0]).load_state_dict(state)
    tw.Loader(tw.split(store, by="row")[0]).load_state_dict(state)


def test_the_answers_of_a_chat_whose_history_is_rewritten_stay_together(smollm, tmp_path):
    template = (
        "{% for m in messages %}{{ m.role + ':' + ('~' if loop.last and m.role == 'assistant' else '') }}"
        "{{ m.content + eos_token }}{% endfor %}{{ 'assistant:~' if add_generation_prompt }}"
    )
    turns = [{"role": role, "content": "Hi"} for role in ("user", "assistant") * 4]
    chats = [{"id": number, "messages": turns} for number in range(100)]
    parts = tw.split(tw.prepare(chats, tmp_path / "store", smollm, chat_template=template, keep=["id"]))
    assert [len(part) for part in parts] == [360, 40] and are_apart(records_in(parts))


def test_a_mask_counts_what_it_leaves_out():
    rows = numbered(5)
    kept = pickle.loads(pickle.dumps(tw.subset(rows, np.array([True, False, True, True, False]))))
    assert (kept.indices.tolist(), kept.left_out.tolist(), kept.losses) == ([0, 2, 3], [1, 4], (2, 0, 9))
    assert kept.fingerprint == tw.subset(rows, [0, 2, 3]).fingerprint
    assert tw.Loader(tw.subset(kept, [False, True, True])).losses == (3, 0, 11)
    with pytest.raises(tw.DataError, match="2 values for 5 rows"):
        tw.subset(rows, [True, False])
    with pytest.raises(tw.DataError, match="Leave out seed"):
        tw.subset(rows, [True] * 5, seed=1)
