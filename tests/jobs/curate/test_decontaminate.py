import pickle

import numpy as np
import pytest

import tokenway as tw
from tests.made_up import Foreign, counting, made_up, schema_for
from tests.stores import write_store
from tokenway.jobs.curate import scanning
from tokenway.rows.kinds import KINDS

QUESTION = "A baker sells 17 loaves on Monday and twice as many on Tuesday. How many are sold in all?"
SYSTEM = "You are a patient tutor who explains each step in plain words and never gives away the answer too early."


def ngrams(row, kind, n):
    """The definition."""
    found = set()
    for sequence in KINDS[kind].sequences:
        ids = row[sequence.ids]
        for part in np.split(ids, np.cumsum(row[sequence.lengths])) if sequence.lengths and ids else [ids]:
            found |= {tuple(part[start : start + n]) for start in range(len(part) - n + 1)}
    return found


@pytest.mark.parametrize("kind", KINDS)
def test_a_row_goes_if_any_of_its_sequences_shares_an_ngram(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(scanning, "TOKENS_AT_ONCE", 200)
    rows, held_out = made_up(kind, 60), made_up("retrieval", 8, seed=1)
    known = set().union(*(ngrams(row, "retrieval", 2) for row in held_out))
    clean = tw.decontaminate(write_store(tmp_path / "store", rows, schema_for(kind), 30), held_out, 2)
    expected = [number for number, row in enumerate(rows) if ngrams(row, kind, 2) & known]
    assert clean.left_out.tolist() == expected and 0 < clean.losses.dropped_rows == len(expected) < 60


def test_an_ngram_is_found_at_every_place_and_not_across_rows():
    held_out = counting([20, 20, 5], first=100)
    rows = [range(100, 113), [1, *range(107, 120)], [*range(100, 112), 1], range(110, 130), range(120, 126)]
    rows += [range(126, 133), range(140, 145)]
    clean = tw.decontaminate(Foreign([{"input_ids": list(ids)} for ids in rows], "uint16"), held_out)
    clean = pickle.loads(pickle.dumps(clean))
    assert (clean.left_out.tolist(), clean.losses, clean.too_short, clean.common) == ([0, 1, 6], (3, 0, 32), 1, [])


def test_a_short_held_out_row_drops_only_its_copies(smollm, tmp_path):
    pairs = [("Is it?", "Yes."), ("Is it not?", "Yes."), ("Is it?", "Yes. No."), (QUESTION, "Yes.")]
    records = [{"source": source, "target": target} for source, target in pairs]
    store = tw.prepare(records, tmp_path / "store", smollm)
    clean = tw.decontaminate(store, tw.subset(store, [0, 3]))
    assert (clean.left_out.tolist(), clean.too_short) == ([0, 3], 1)


def chat(question, answer, system=None):
    turns = {"system": system, "user": question, "assistant": answer}
    return {"messages": [{"role": role, "content": text} for role, text in turns.items() if text]}


@pytest.mark.parametrize("options", [{}, {"system": SYSTEM}, {"chat_template": "alpaca"}])
def test_a_template_is_not_contamination(options, smollm, tmp_path):
    tests = [chat(QUESTION, "The answer is 51."), chat("What is 2+2?", "Four.")]
    rows = [chat("A baker sells what?", "The answer is bread."), chat("What is 2+2?", "It is 4."), tests[1]]
    rows += [chat(f"Solve this. {QUESTION}", "No."), chat("Ask me something.", f"Here: {QUESTION}")]
    train, test = (tw.prepare(part, tmp_path / str(len(part)), smollm, **options) for part in (rows, tests))
    assert tw.decontaminate(train, test).left_out.tolist() == [2, 3, 4]
    pages = tw.prepare([{"text": "A baker sells bread."}, {"text": f"Quiz: {QUESTION}"}], tmp_path / "pages", smollm)
    assert tw.decontaminate(pages, test).left_out.tolist() == [1]
    assert tw.decontaminate(train, [tw.subset(test, [1]), pages]).left_out.tolist() == [2, 3, 4]


@pytest.mark.parametrize(("held_out", "others"), [(1, 0), (10, 100)])
def test_text_that_many_rows_have_is_boilerplate(held_out, others):
    prompt = list(range(1, 21))
    own = [row["input_ids"] for row in counting([15] * 200, first=100)]
    tests = [{"input_ids": prompt + ids} for ids in own[:held_out]]
    rows = [prompt + ids for ids in own[20:40]] + own[40 : 40 + others]
    rows += [prompt + own[0][:12], own[0][1:14]]
    clean = tw.decontaminate([{"input_ids": ids} for ids in rows], tests)
    assert (clean.left_out.tolist(), clean.common) == ([len(rows) - 1], [prompt])


def test_a_leak_is_not_excused_by_being_repeated():
    (test,), others = counting([30]), counting([30] * 20, first=100)
    quoted = [{"input_ids": row["input_ids"] + test["input_ids"][:15]} for row in others[:12]]
    assert len(tw.decontaminate(quoted + others, [test])) == 20
    assert len(tw.decontaminate([test] * 50 + others, [test] * 10)) == 20


def test_what_could_find_nothing_is_refused(gpt2, smollm, tmp_path):
    one, other = (tw.prepare([{"text": QUESTION}], tmp_path / str(n), tok) for n, tok in enumerate((gpt2, smollm)))
    with pytest.raises(tw.DataError, match="same tokenizer"):
        tw.decontaminate(one, other)
    for against in (one, tw.subset(one, [])):
        with pytest.raises(tw.DataError, match="no held-out row has 50 tokens"):
            tw.decontaminate(one, against, n=50)
    with pytest.raises(tw.DataError, match=r"^against"):
        tw.decontaminate(one, [QUESTION])


@pytest.mark.parametrize("dtype", ["uint16", "int32"])
def test_ids_are_compared_whatever_their_width(dtype, tmp_path):
    schema, rows = schema_for("text"), counting([20, 20, 20])
    schema.fields["input_ids"] = schema.fields["input_ids"]._replace(dtype=dtype)
    store = write_store(tmp_path / "store", rows, schema)
    assert tw.decontaminate(store, rows[1:2]).indices.tolist() == [0, 2]
