import pickle

import numpy as np
import pytest

import tokenway as tw
from tests.made_up import Foreign, counting, made_up, numbered, schema_for
from tests.stores import schema_of, write_shards, write_store
from tokenway.core.ragged import Ragged
from tokenway.jobs.curate import dedup, scanning
from tokenway.rows.kinds import KINDS


@pytest.mark.parametrize("kind", KINDS)
def test_the_first_of_equal_rows_is_kept(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(scanning, "TOKENS_AT_ONCE", 100)
    rows, picks = made_up(kind, 12), np.random.default_rng(0).integers(12, size=40)
    store = write_store(tmp_path / "store", [rows[pick] for pick in picks], schema_for(kind), 20)
    kept = tw.dedup(store)
    assert kept.indices.tolist() == sorted(np.unique(picks, return_index=True)[1])
    lost = sum(store.lengths(sequence.ids)[kept.left_out].sum() for sequence in KINDS[kind].sequences)
    assert kept.losses == (40 - len(kept), 0, lost)


def test_a_collision_drops_no_row_and_hides_no_repeat(monkeypatch):
    monkeypatch.setattr(dedup, "hashes_of", lambda fields: np.zeros(len(fields[0].lengths), np.uint64))
    rows = [{"input_ids": ids} for ids in ([1, 2], [1, 3], [1, 2, 3], [1, 3], [1], [1, 2], [1, 2, 3])]
    assert tw.dedup(rows).indices.tolist() == [0, 1, 2, 4]


def test_every_sequence_and_its_borders_count():
    row = {"query_input_ids": [1], "positive_input_ids": [2, 3], "negative_input_ids": [4, 5], "negative_lengths": [2]}
    moved = row | {"query_input_ids": [1, 2], "positive_input_ids": [3]}
    rows = [row, moved, row | {"negative_lengths": [1, 1]}, row | {"negative_input_ids": [4, 6]}, row]
    assert tw.dedup(rows).left_out.tolist() == [4]


def test_ids_are_compared_across_dtypes(monkeypatch):
    monkeypatch.setattr(scanning, "TOKENS_AT_ONCE", 60)
    joined = tw.concat([Foreign(numbered(9), "uint16"), Foreign(numbered(12), "int32")])
    assert tw.dedup(joined).left_out.tolist() == list(range(9, 18))


def test_reading_is_bounded_and_goes_forward_twice(monkeypatch):
    monkeypatch.setattr(scanning, "TOKENS_AT_ONCE", 1000)
    store, asked = Foreign(counting([100] * 50) * 4, "uint16"), []
    locate = store.locate
    store.locate = lambda rows: asked.append(rows) or locate(rows)
    assert len(tw.dedup(store)) == 50
    assert max(map(len, asked)) < 12 and np.concatenate(asked).tolist() == list(range(200)) * 2


def test_a_state_belongs_to_the_rows_that_were_kept():
    rows = numbered(6) * 2
    state = tw.Loader(tw.dedup(rows)).state_dict()
    tw.Loader(pickle.loads(pickle.dumps(tw.dedup(rows)))).load_state_dict(state)
    with pytest.raises(tw.DataError):
        tw.Loader(tw.subset(rows, [False] * 6 + [True] * 6)).load_state_dict(state)


def test_packs_and_mixes_are_refused_and_no_rows_are_not():
    for view, word in ((tw.pack(numbered(9), 8), "packs"), (tw.mix([numbered(9)]), "a mix")):
        with pytest.raises(tw.DataError, match=f"dedup can't take {word}"):
            tw.dedup(view)
    assert len(tw.dedup(tw.subset(numbered(3), []))) == 0


def test_a_store_in_a_bucket_is_curated_through_a_cache_that_it_does_not_fit(s3, tmp_path):
    random = np.random.default_rng(0)
    ids = random.integers(60_000, size=(1500, 1000), dtype=np.uint16)[random.integers(1500, size=2000)]
    shards = ({"input_ids": Ragged.from_rows(list(part), np.uint16)} for part in np.split(ids, [400, 900, 1550]))
    local = write_shards(tmp_path / "store", shards, schema_of("text"))
    remote = tw.Store.open(s3.upload(tmp_path / "store", "store"), cache=tmp_path / "cache", cache_bytes=2 << 20)
    found = [tw.decontaminate(tw.dedup(store), tw.subset(store, [5, 900])) for store in (local, remote)]
    assert found[0].fingerprint == found[1].fingerprint and len(found[1]) == len(np.unique(ids, axis=0)) - 2


def test_shuffled_rows_are_read_as_they_lie_and_their_own_first_is_kept(monkeypatch):
    monkeypatch.setattr(scanning, "TOKENS_AT_ONCE", 1000)
    store, asked = Foreign(counting([100] * 50) * 4, "uint16"), []
    part, held_out = tw.subset(store, slice(200), seed=1), counting([100])
    locate = store.locate
    store.locate = lambda rows: asked.append(rows) or locate(rows)
    assert tw.dedup(part).indices.tolist() == sorted(np.unique(part.indices % 50, return_index=True)[1])
    assert np.concatenate(asked).tolist() == list(range(200)) * 2
    asked.clear()
    clean = tw.decontaminate(part, held_out)
    assert np.concatenate(asked).tolist() == list(range(200))
    assert clean.left_out.tolist() == tw.decontaminate(list(part), held_out).left_out.tolist() != []
