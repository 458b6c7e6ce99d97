"""The draw follows the distribution, and seeded tokens never change."""

import numpy as np
import pytest
import torch
from scipy import special, stats

import tokenway as tw

DRAWS = 200_000


def assert_follows(tokens, probabilities):
    counts, expected = np.bincount(tokens, minlength=len(probabilities)), probabilities * len(tokens)
    assert not counts[expected == 0].any()
    is_common = expected >= 10
    counts, expected = (np.append(values[is_common], values[~is_common].sum()) for values in (counts, expected))
    assert stats.chisquare(counts[expected > 0], expected[expected > 0], sum_check=False).pvalue > 1e-4


def distribution(logits, params, **history):
    return special.softmax(tw.process_logits(logits, params, backend="reference", **history)[0].astype(float))


@pytest.mark.parametrize("varied", ["seed", "step", "rows"])
@pytest.mark.parametrize("controls", [{}, {"temperature": 0.7, "top_p": 0.8}, {"top_k": 40, "min_p": 0.05}])
def test_chi_square(controls, varied):
    logits, params = np.random.default_rng(0).normal(size=(1, 300)).astype(np.float32), tw.SamplingParams(**controls)
    noise = {
        "seed": {"seed": range(DRAWS)},
        "step": {"seed": [5] * DRAWS, "step": np.arange(DRAWS)},
        "rows": {"seed": 5},
    }
    tokens = tw.sample(np.broadcast_to(logits, (DRAWS, 300)), params, **noise[varied])
    assert_follows(tokens, distribution(logits, params))


def test_the_far_tail_is_drawn_at_its_true_rate():
    logits = np.full((1, 50_000), np.log(0.01 / 49_999), np.float32)
    logits[0, 77] = np.log(0.99)
    tokens = tw.sample(np.broadcast_to(logits, (100_000, 50_000)), tw.SamplingParams(), seed=0)
    assert stats.binomtest(int((tokens != 77).sum()), 100_000, 0.01).pvalue > 1e-4


def test_consecutive_steps_and_seeds_are_independent():
    logits, params = np.zeros((DRAWS, 5), np.float32), tw.SamplingParams()
    first = tw.sample(logits, params, seed=0, step=0)
    for second in (tw.sample(logits, params, seed=0, step=1), tw.sample(logits, params, seed=1), np.roll(first, 1)):
        assert_follows(first * 5 + second, np.full(25, 1 / 25))


def test_no_seed_is_fresh_each_time():
    logits = np.zeros((20, 1000), np.float32)
    assert tw.sample(logits, tw.SamplingParams()).tolist() != tw.sample(logits, tw.SamplingParams()).tolist()


@pytest.mark.parametrize("backend", ["numba", "reference"])
def test_pinned_tokens(backend):
    logits = np.tile((np.arange(1000) * 37 % 101 / 25).astype(np.float32), (4, 1))
    plain, cut = tw.SamplingParams(), tw.SamplingParams(temperature=0.8, top_k=200, top_p=0.9)
    assert tw.sample(logits, plain, seed=0, backend=backend).tolist() == [341, 156, 655, 504]
    assert tw.sample(logits, cut, seed=[1, -1, 2**63, 2**40], step=[0, 1, 7, 2**32 - 1], backend=backend).tolist() == [
        767,
        925,
        363,
        19,
    ]


class TestDrafts:
    SIZE, PARAMS = 4, tw.SamplingParams(temperature=0.9, top_k=3, presence_penalty=0.7)

    def models(self):
        """Logits that depend on the last token, for a target and a draft."""
        return np.random.default_rng(0).normal(size=(2, self.SIZE, self.SIZE)).astype(np.float32)

    @pytest.mark.parametrize("draft_seed", [3, 4])
    @pytest.mark.parametrize("with_probabilities", [False, True])
    def test_two_tokens_keep_the_targets_joint_distribution(self, with_probabilities, draft_seed):
        (target, small), count = self.models(), 30_000
        drafts = np.zeros((count, 3), np.int64)
        for position in (1, 2):  # With the verifier's own seed too, which must not bias the result.
            drafts[:, position] = tw.sample(
                small[drafts[:, position - 1]], tw.SamplingParams(), draft_seed, position - 1
            )
        probabilities = special.softmax(small, axis=1)[drafts[:, :2]] if with_probabilities else None
        tokens = tw.verify_draft(target[drafts], drafts[:, 1:], self.PARAMS, seed=3, draft_probs=probabilities)
        assert 0.2 < (tokens[:, 1] >= 0).mean() < 0.95
        following = tw.sample(target[tokens[:, 0]], self.PARAMS, seed=3, output_ids=tokens[:, :1])
        second = np.where(tokens[:, 1] >= 0, tokens[:, 1], following)
        joint = [
            chance * distribution(target[[token]], self.PARAMS, output_ids=[[token]])
            for token, chance in enumerate(distribution(target[:1], self.PARAMS))
        ]
        assert_follows(tokens[:, 0] * self.SIZE + second, np.ravel(joint))

    def test_without_probabilities_the_tokens_are_those_of_plain_decoding(self):
        target, rng = torch.from_numpy(self.models()[0]), np.random.default_rng(0)
        plain, drafted = (tw.Sampler(self.PARAMS, [[0]] * 8, seed=1) for _ in range(2))
        tokens = torch.zeros(8, dtype=torch.long)
        for _ in range(80):
            tokens = plain.step(target[tokens])
        for _ in range(20):
            drafts = np.column_stack([[[0, *row][-1] for row in drafted.output_ids], rng.integers(0, 4, (8, 3))])
            drafted.verify_draft(target[drafts], drafts[:, 1:])
        assert all(len(a) > 20 and a == b[: len(a)] for a, b in zip(drafted.output_ids, plain.output_ids, strict=True))

    @pytest.mark.parametrize("wrap", [np.asarray, torch.from_numpy])
    @pytest.mark.parametrize("with_probabilities", [False, True])
    def test_short_drafts_stop_tokens_and_invalid_rows(self, wrap, with_probabilities):
        logits = np.tile(np.eye(4, dtype=np.float32)[[1, 2, 3]], (5, 1, 1))
        logits[4, 1] = np.nan
        drafts = np.array([[1, 2], [1, -1], [0, 2], [1, 2], [1, 2]])
        params = [tw.SamplingParams(temperature=0, stop_token_ids=[1] * (row == 3)) for row in range(5)]
        probabilities = wrap(np.eye(4, dtype=np.float32)[drafts]) if with_probabilities else None
        tokens = tw.verify_draft(wrap(logits), wrap(drafts), params, draft_probs=probabilities)
        assert tokens.tolist() == [[1, 2, 3], [1, 2, -1], [1, -1, -1], [1, -1, -1], [1, -1, -1]]

    def test_logits_given_as_probabilities_are_refused(self):
        with pytest.raises(tw.DataError, match="don't sum to 1"):
            tw.verify_draft(np.zeros((1, 2, 4)), [[0]], self.PARAMS, draft_probs=np.zeros((1, 1, 4)))


@pytest.mark.parametrize("row", [[1, 3, 3], [-0.0, 0.0], [0.0, -0.0], [1, np.nan, 2], [1, np.inf], [-np.inf, -np.inf]])
def test_the_short_way_for_one_greedy_row_gives_the_references_token(row):
    greedy, logits = tw.SamplingParams(temperature=0), np.array([row], np.float32)
    for given in (logits, logits[:, ::-1], torch.from_numpy(logits)):
        token, expected = tw.sample(given, greedy), tw.sample(given, greedy, backend="reference")
        assert (type(token), token.dtype, token.tolist()) == (type(expected), expected.dtype, expected.tolist())
