import pickle

import numpy as np
import pytest

import tokenway as tw
from tests.made_up import Foreign, counting, made_up, numbered, plain, schema_for
from tests.stores import write_store


@pytest.mark.parametrize("kind", ["text", "preference", "retrieval", "multiple_choice"])
def test_a_concat_gives_the_batches_of_one_store_with_its_rows(kind, tmp_path):
    rows = made_up(kind, 20)
    parts = {"all": rows, "first": rows[:9], "rest": rows[9:]}
    whole, first, rest = (write_store(tmp_path / name, part, schema_for(kind)) for name, part in parts.items())
    joined = pickle.loads(pickle.dumps(tw.concat([first, tw.subset(first, []), rest])))
    assert [*map(plain, tw.Loader(joined, batch_size=6))] == [*map(plain, tw.Loader(whole, batch_size=6))]
    assert joined.sources_of([-1, 0, 8, 9, 19]).tolist() == [-1, 0, 0, 2, 2]
    with pytest.raises(tw.DataError):
        tw.Loader(tw.concat([rest, first])).load_state_dict(tw.Loader(tw.concat([first, rest])).state_dict())


def test_text_joins_chats_and_keeps_its_losses():
    text = tw.subset(Foreign(numbered(3), "uint16"), [True, False, True])
    joined = tw.concat([text, made_up("chat", 2)])
    assert (joined.schema.kind, joined[1]["labels"].tolist(), joined.losses) == ("chat", [2] * 4, (1, 0, 3))


def test_joined_windows_still_change_with_the_epoch():
    parts = [tw.windows(counting([3] * 20, first), 4) for first in (1, 100)]
    joined = tw.concat(parts)
    before = [*map(plain, joined)]
    for view in (joined, *parts):
        view.set_epoch(1)
    assert before != [*map(plain, joined)] == [plain(row) for part in parts for row in part]


def test_the_rows_of_a_record_stay_together_in_a_split():
    twice = tw.subset(numbered(50), np.arange(100) // 2)
    train, valid = tw.split(tw.concat([numbered(10), twice]), 0.5)
    assert not {*((train.indices - 10) // 2)} & {*((valid.indices[valid.indices >= 10] - 10) // 2)}


def test_what_cannot_be_joined_is_refused():
    with pytest.raises(tw.DataError, match="source 1: it is a mix"):
        tw.concat([numbered(3), tw.mix([numbered(3)])])
    with pytest.raises(tw.DataError, match="different kinds"):
        tw.concat([numbered(3), made_up("preference", 3)])
