"""What every backend must give: the results of torch's own log-softmax in float64."""

import numpy as np
import torch

import tokenway as tw
from tests.sampling.cases import SHAPES, make_logits

TOLERANCE = {torch.float32: 2e-5, torch.bfloat16: 1e-2, torch.float16: 2e-3, torch.float64: 1e-10}


def plainly(logits, ids, temperature=1.0):
    logprobs = (logits.double() / temperature).log_softmax(-1)
    chosen = logprobs.gather(-1, ids.clamp(min=0)[..., None])[..., 0]
    entropy = -(logprobs.exp() * logprobs.clamp(min=-1e30)).sum(-1)
    return chosen.where(ids != -100, 0), entropy.where(ids != -100, 0)


def with_gradients(function, *leaves):
    """The two results, and each leaf's gradient for a random mix of them."""
    leaves = [leaf.detach().requires_grad_() for leaf in leaves]
    results = function(*leaves)
    generator = torch.Generator().manual_seed(0)
    upstream = [torch.randn(one.shape, generator=generator).to(one) for one in results]
    return [one.detach().cpu() for one in (*results, *torch.autograd.grad(results, leaves, upstream))]


def assert_close(actual, expected, tolerance):
    for own, wanted in zip(actual, expected, strict=True):
        torch.testing.assert_close(own.double(), wanted.double(), rtol=tolerance, atol=tolerance)


def check_values_and_gradients(size, dtype, device="cpu"):
    rng = np.random.default_rng(size)
    logits = torch.from_numpy(np.stack([make_logits(rng, shape, size) for shape in (*SHAPES, "gaussian")])).to(dtype)
    ids = torch.tensor([0, size - 1, *rng.integers(0, size, len(SHAPES) - 2), -100])
    logits[torch.arange(len(SHAPES)), ids[:-1]] = 1.5  # So that no chosen token is a hole.
    actual = with_gradients(lambda x: tw.token_logprobs(x, ids, 0.7, entropy=True), logits.to(device))
    expected = with_gradients(lambda x: plainly(x, ids, 0.7), logits.double())
    assert actual[0].dtype == torch.promote_types(dtype, torch.float32) and actual[2].dtype == dtype
    assert_close(actual[:2], expected[:2], min(TOLERANCE[dtype], 2e-5))
    assert_close(actual[2:], expected[2:], max(TOLERANCE[dtype], 1e-6))


def check_broken_rows(device="cpu"):
    logits = torch.zeros(6, 130)
    logits[0, 129], logits[1, 3], logits[2], logits[3, 5], logits[4] = np.nan, np.inf, -np.inf, -np.inf, np.nan
    ids = torch.tensor([5, 5, 5, 5, -100, 5])
    logprobs, entropy, gradient = with_gradients(lambda x: tw.token_logprobs(x, ids, entropy=True), logits.to(device))
    np.testing.assert_allclose(logprobs, [np.nan, np.nan, np.nan, -np.inf, 0, -np.log(130)], 1e-6)
    np.testing.assert_allclose(entropy, [np.nan, np.nan, np.nan, np.log(129), 0, np.log(130)], 1e-6)
    assert gradient.isfinite().all(1).tolist() == [False, False, False, True, True, True] and not gradient[4].any()


def check_hidden_states(dtype, device="cpu"):
    generator = torch.Generator().manual_seed(0)
    hidden, weight = (torch.randn(shape, generator=generator).to(dtype) for shape in ((2, 4, 8), (300, 8)))
    ids = torch.tensor([[-100, 0, 299, 28], [128, 255, -100, 256]])  # 28 is -100 when counted from a later column.
    actual = with_gradients(
        lambda h, w: tw.token_logprobs(h, ids, 2.0, entropy=True, weight=w), hidden.to(device), weight.to(device)
    )
    expected = with_gradients(lambda h, w: plainly(h @ w.T, ids, 2.0), hidden.double(), weight.double())
    assert actual[2].dtype == actual[3].dtype == dtype
    assert_close(actual, expected, 4 * max(TOLERANCE[dtype], 1e-6))
