import tracemalloc

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import tokenway as tw
from tests.language_models import tiny_model
from tests.sampling.cases import DTYPES
from tests.sampling.devices import pretend_device_type
from tests.sampling.token_logprobs import cases
from tests.sampling.token_logprobs.cases import assert_close, plainly, with_gradients
from tokenway.sampling.token_logprobs import autograd, cpu, hidden, reference


@pytest.fixture(params=["cpu", "another device"])
def backend(request, monkeypatch):
    """With small chunks, so that small cases take several."""
    pretend_device_type(monkeypatch, request.param)
    monkeypatch.setattr(reference, "_LOGITS_AT_ONCE", 1000)
    monkeypatch.setattr(cpu, "_LOGITS_TO_ROUND_AT_ONCE", 1000)
    for module in (hidden, autograd):
        monkeypatch.setattr(module, "logits_at_once", lambda _: 1200)


@pytest.mark.parametrize("dtype", [*DTYPES, torch.float64])
@pytest.mark.parametrize("size", [1, 63, 64, 300, 4097, 200_000])
def test_values_and_gradients_are_those_of_a_log_softmax(backend, size, dtype):
    cases.check_values_and_gradients(size, dtype)


def test_a_broken_row_is_nan_unless_it_is_ignored(backend):
    cases.check_broken_rows()


@pytest.mark.parametrize("dtype", [*DTYPES, torch.float64])
def test_hidden_states_give_what_their_logits_would(backend, dtype):
    cases.check_hidden_states(dtype)


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_numpy_in_gives_numpy_out(dtype):
    rng = np.random.default_rng(0)
    states, weight, ids = rng.normal(size=(3, 4)).astype(dtype), rng.normal(size=(99, 4)).astype(dtype), [98, -100, 0]
    expected = plainly(torch.from_numpy(states @ weight.T), torch.tensor(ids))
    for actual in (tw.token_logprobs(states @ weight.T, ids, 1, True), tw.token_logprobs(states, ids, 1, True, weight)):
        assert_close(map(torch.from_numpy, actual), expected, 1e-5)
    assert tw.token_logprobs(np.zeros(4, dtype), 2) == pytest.approx(-np.log(4))


@pytest.mark.parametrize(
    "view",
    [lambda x: x[:, :-1], lambda x: x[:, -1], lambda x: x.transpose(0, 1), lambda x: x[..., ::2], lambda x: x[:0]],
)
def test_any_view_of_the_logits(view):
    logits = torch.randn(3, 4, 200, generator=torch.Generator().manual_seed(0))
    ids = view(logits).argmin(-1)
    actual = with_gradients(lambda x: tw.token_logprobs(view(x), ids, entropy=True), logits)
    assert_close(actual, with_gradients(lambda x: plainly(view(x), ids), logits), 1e-5)


class Allocations(TorchDispatchMode):
    largest = 0

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        results = operation(*arguments, **options or {})
        old = {one.untyped_storage().data_ptr() for one in tree_leaves((arguments, options)) if torch.is_tensor(one)}
        new = [one for one in tree_leaves(results) if torch.is_tensor(one)]
        self.largest = max([self.largest, *(one.numel() for one in new if one.untyped_storage().data_ptr() not in old)])
        return results


def test_nothing_of_the_size_of_the_logits_is_allocated(backend):
    logits, ids = torch.zeros(4, 51, 1000, requires_grad=True), torch.zeros(4, 50, dtype=torch.long)
    states, weight = torch.zeros(4, 50, 2, requires_grad=True), torch.zeros(1000, 2, requires_grad=True)
    with Allocations() as seen:
        tw.token_logprobs(logits[:, :-1], ids, 0.5, entropy=True)
        sum(tw.token_logprobs(states, ids, entropy=True, weight=weight)).sum().backward()
    assert seen.largest < logits.numel() / 7

    tracemalloc.start()
    tw.token_logprobs(logits.detach().numpy()[:, :-1], ids, entropy=True)
    assert tracemalloc.get_traced_memory()[1] < logits.nbytes / 10
    tracemalloc.stop()


def test_a_frozen_layer_and_a_batch_with_nothing_to_score():
    states, weight = torch.ones(2, 3, requires_grad=True), torch.ones(70, 3)
    tw.token_logprobs(states, [-100, -100], weight=weight).sum().backward()
    assert not states.grad.any()
    tw.token_logprobs(states.detach(), [-100, -100], weight=weight.requires_grad_()).sum().backward()
    assert not weight.grad.any()


@pytest.mark.parametrize("autocast", [False, True])
def test_a_model_gets_the_gradients_of_its_own_loss(autocast):
    model, ids = tiny_model(), torch.randint(50257, (2, 9), generator=torch.Generator().manual_seed(0))
    with torch.autocast("cpu", enabled=autocast):
        own = model(ids, labels=ids).loss
        states = model.base_model(ids).last_hidden_state
        ours = -tw.token_logprobs(states[:, :-1], ids[:, 1:], weight=model.lm_head.weight).mean()
    actual, expected = ([loss, *torch.autograd.grad(loss, list(model.parameters()))] for loss in (ours, own))
    assert_close(actual, expected, 2e-2 if autocast else 1e-5)


def test_trl_gives_the_same():
    from trl.trainer.utils import entropy_from_logits, selective_log_softmax

    logits = torch.randn(2, 3, 1000, generator=torch.Generator().manual_seed(0)) * 3
    ids = logits.argmax(-1)
    expected = selective_log_softmax(logits, ids), entropy_from_logits(logits)
    assert_close(tw.token_logprobs(logits, ids, entropy=True), expected, 1e-5)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"ids": [0, 5]}, "ids holds 5. Give ids from 0 to 4"),
        ({"ids": [0, -1]}, "ids holds -1"),
        ({"ids": [0.0, 1.0]}, "ids is float64"),
        ({"ids": [0]}, r"ids has shape \(1,\), and logits \(2, 5\)"),
        ({"temperature": 0}, "temperature is 0"),
        ({"logits": [[0.0], [0.0]]}, "Give a NumPy array or a torch tensor"),
        ({"logits": torch.zeros(2, 5, dtype=torch.long)}, "logits is torch.int64"),
        ({"weight": torch.zeros(5, 4)}, "Give hidden states"),
        (
            {"weight": torch.zeros(9, 5).half()},
            "weight is torch.float16 on cpu, and the hidden states are torch.float32",
        ),
        ({"entropies": True}, "there is no option 'entropies'"),
    ],
)
def test_wrong_arguments_are_named(arguments, message):
    with pytest.raises(tw.DataError, match=message):
        tw.token_logprobs(**{"logits": torch.zeros(2, 5), "ids": [0, 1]} | arguments)
