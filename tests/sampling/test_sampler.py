import copy
import sys

import numpy as np
import pytest
import torch

import tokenway as tw
from tests.sampling.cases import make_params
from tests.sampling.devices import CAN_RUN_KERNELS, COMMON_CONTROLS, DEVICE


@pytest.mark.parametrize("backend", ["numba", "reference"])
def test_rows_that_join_and_leave_get_the_tokens_of_sample(backend):
    rng, size = np.random.default_rng(0), 150
    sampler, rows = tw.Sampler([], [], backend=backend), []
    for step in range(400):
        if len(rows) < 5 and rng.random() < 0.3:
            row = {"params": make_params(rng, size), "prompt_ids": rng.integers(0, size, 5), "seed": step}
            row["output_ids"] = rng.integers(0, size, rng.integers(3)).tolist()
            assert sampler.add(**row) == len(rows)
            rows.append(row)
        logits = rng.normal(size=(len(rows), size)).astype(np.float32) * 2
        columns = {name: [row[name] for row in rows] for name in ("params", "prompt_ids", "output_ids", "seed")}
        tokens = sampler.step(logits).tolist()
        assert tokens == tw.sample(logits, **columns, backend="reference").tolist()
        for row, token in zip(rows, tokens, strict=True):
            row["output_ids"] += [token] * (token >= 0)
        assert sampler.output_ids == [row["output_ids"] for row in rows]
        kept = rng.permutation(np.flatnonzero(~sampler.finished & (rng.random(len(rows)) > 0.02)))
        sampler.keep(kept)
        rows = [rows[index] for index in kept]


def test_a_long_output_keeps_its_history():
    params, logits = tw.SamplingParams(temperature=0, presence_penalty=1), np.zeros((1, 2000), np.float32)
    sampler = tw.Sampler(params, [[]])
    assert [sampler.step(logits)[0] for _ in range(1500)] == list(range(1500)) == sampler.output_ids[0]


@pytest.mark.parametrize(("pad_id", "filler"), [(None, 1), (9, 9)])
def test_a_finished_row_stays_finished(pad_id, filler):
    sampler = tw.Sampler(tw.SamplingParams(temperature=0, stop_token_ids=[1]), [[0], [0]], pad_id=pad_id)
    assert sampler.step([[0, 1, 0], [0, 0, 1]]).tolist() == [1, 2]
    assert sampler.step([[1, 0, 0], [1, 0, 0]]).tolist() == [filler, 0]
    assert sampler.finished.tolist() == [True, False]
    sampler.remove(sampler.finished)
    assert sampler.output_ids == [[2, 0]]


def test_a_copy_goes_on_alike_and_apart():
    logits = np.random.default_rng(0).normal(size=(3, 50)).astype(np.float32)
    sampler = tw.Sampler(tw.SamplingParams(frequency_penalty=1), [[1], [2], [3]], seed=0)
    sampler.step(logits)
    twin = copy.deepcopy(sampler)
    assert [sampler.step(logits).tolist() for _ in range(9)] == [twin.step(logits).tolist() for _ in range(9)]


def test_ids_past_the_vocabulary_never_reach_a_kernel():
    params, logits = tw.SamplingParams(repetition_penalty=2), np.zeros((1, 4), np.float32)
    with pytest.raises(tw.DataError, match="token id 9"):
        tw.Sampler(params, [[9]]).step(logits)
    sampler = tw.Sampler(params, [[0]])
    sampler.step(logits)
    for call in (lambda: sampler.add(params, [9]), lambda: sampler.append([9])):
        with pytest.raises(tw.DataError, match="token id 9"):
            call()
    with pytest.raises(tw.DataError, match="had 4"):
        sampler.step(logits[:, :2])
    assert len(sampler.step(logits)) == 1


@pytest.mark.parametrize("backend", ["numba", "torch", "reference", "triton"])
def test_forks_and_steps_of_some_rows_get_the_tokens_of_sample(backend):
    if backend == "triton" and not CAN_RUN_KERNELS:
        pytest.skip("needs a GPU, or Triton's interpreter")
    rng, size = np.random.default_rng(0), 70
    rows = [
        {"params": params, "prompt_ids": [1, 2], "output_ids": [], "seed": seed}
        for seed, params in enumerate(COMMON_CONTROLS[:2])
    ]
    sampler = tw.Sampler([], [], backend=backend)
    for row in rows:
        sampler.add(**row)
    for step in range(6 if backend == "triton" else 30):
        some = rng.permutation(len(rows))[:2].tolist() if step % 3 else None
        stepping = rows if some is None else [rows[index] for index in some]
        logits = torch.from_numpy(rng.normal(size=(len(stepping), size)).astype(np.float32))
        logits[:, :6] += 3
        columns = {name: [row[name] for row in stepping] for name in rows[0]}
        options = {"logprobs": 2, "logprobs_mode": "processed"}
        drawn = sampler.step(logits.to(DEVICE), rows=some, **options)
        for actual, expected in zip(drawn, tw.sample(logits, **columns, **options), strict=True):
            torch.testing.assert_close(actual.cpu(), expected, rtol=1e-4, atol=1e-4)
        for row, token in zip(stepping, drawn.tokens.tolist(), strict=True):
            row["output_ids"] = [*row["output_ids"], token]
        kept = [0, *rng.integers(len(rows), size=3).tolist()]
        sampler.keep(kept)
        rows = [dict(rows[index]) for index in kept]
        assert sampler.output_ids == [row["output_ids"] for row in rows]


def test_forks_draw_alike_unless_they_get_seeds():
    logits, params = np.zeros((2, 1000), np.float32), tw.SamplingParams()
    sampler = tw.Sampler(params, [[1]], seed=0)
    sampler.keep([0, 0])
    assert len(set(sampler.step(logits).tolist())) == 1
    sampler.keep([0, 1], seed=[4, 5])
    assert sampler.step(logits).tolist() == tw.sample(logits, params, [4, 5], step=1).tolist()


def test_a_step_of_some_rows_leaves_the_others_and_pads_the_finished():
    sampler = tw.Sampler(tw.SamplingParams(temperature=0, stop_token_ids=[1]), [[0]] * 3, pad_id=9)
    assert sampler.step([[0, 1, 0]], rows=2).tolist() == [1]
    assert sampler.step([[0, 0, 1], [1, 0, 0]], rows=[True, False, True]).tolist() == [2, 9]
    assert sampler.output_ids == [[2], [], [1]]
    with pytest.raises(tw.DataError, match="each row once"):
        sampler.step([[0, 1, 0]] * 2, rows=[0, 0])


def test_adding_a_row_looks_at_no_other():
    def lines_run_by_add(count):
        sampler, lines = tw.Sampler([tw.SamplingParams(top_k=k) for k in range(count)], [[1]] * count), []
        sys.settrace(trace := lambda *event: lines.append(event[1]) or trace)
        sampler.add(tw.SamplingParams(), [1])
        sys.settrace(None)
        return len(lines)

    assert lines_run_by_add(300) <= lines_run_by_add(3)
