"""Every way in, with default settings, on a device that is neither the CPU nor CUDA. test_devices.py runs this."""

import pytest
import torch
from click.testing import CliRunner

import tokenway as tw
from tests import pretend_device
from tests.conftest import GPT2, load_tokenizer
from tests.language_models import PROMPTS, inputs_of, tiny_model
from tests.sampling.cases import assert_same_values
from tokenway import processors
from tokenway.cli.main import app

pretend_device.install()
DEVICE = pretend_device.NAME
PARAMS = tw.SamplingParams(temperature=0.8, top_p=0.9, repetition_penalty=1.2)


@pytest.fixture(autouse=True)
def runs_there_without_sorting():
    pretend_device.operations.clear()
    yield
    assert {"max", "amax"} & {*pretend_device.operations} and "sort" not in pretend_device.operations


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("model")
    for name, contents in load_tokenizer(GPT2).files.items():
        (path / name).write_bytes(contents)
    tiny_model().save_pretrained(path)
    return path


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("scale", [1, 5])
def test_functions_and_processors(scale, dtype):
    generator = torch.Generator().manual_seed(0)
    logits = (torch.randn(48, 50_257, generator=generator) * scale).to(dtype)
    ids, bitmask = torch.randint(9999, (48, 5), generator=generator), torch.full((48, 1500), -2, dtype=torch.int32)
    calls = [
        lambda x, ids, bitmask: tw.sample(x, PARAMS, 0, prompt_ids=ids, logprobs=2),
        lambda x, ids, bitmask: tw.sample(x, tw.SamplingParams(temperature=0)),
        lambda x, ids, bitmask: tw.Sampler(PARAMS, ids, 0).step(x, bitmask=bitmask, logprobs=1),
        lambda x, ids, bitmask: tw.process_logits(x, PARAMS.replace(top_k=20), ids),
        lambda x, ids, bitmask: tw.process_logits(x, PARAMS.replace(top_p=1), ids),
        lambda x, ids, bitmask: tw.verify_draft(x.view(12, 4, -1), ids[:12, :3], PARAMS.replace(top_k=9), 0),
        lambda x, ids, bitmask: tw.Sampler(PARAMS.replace(top_p=1), ids[:12], 0).verify_draft(
            x.view(12, 4, -1), ids[:12, :3], draft_probs=x[:36].view(12, 3, -1).float().softmax(-1)
        ),
        lambda x, ids, bitmask: processors.RepetitionPenalty(1.2)(ids, x),
        lambda x, ids, bitmask: processors.MinLength(9, 0)(ids, x),
        lambda x, ids, bitmask: processors.MinLength(2, 0)(ids, x),
        lambda x, ids, bitmask: processors.TopK(5, -9.0)(ids, x),
        lambda x, ids, bitmask: processors.Sample(seed=0, as_scores=True)(ids, x),
    ]
    for call in calls:
        results = call(*(value.to(DEVICE) for value in (logits, ids, bitmask))), call(logits, ids, bitmask)
        for actual, expected in zip(*(r if isinstance(r, tuple) else [r] for r in results), strict=True):
            assert actual.device.type == DEVICE
            assert_same_values(actual.cpu(), expected, 1e-4)


def test_generate_loads_a_model_there_and_gives_the_tokens_of_the_cpu(folder):
    expected = tw.generate(folder, folder, PROMPTS, PARAMS, 4, seed=0, n=8, device="cpu")
    assert not pretend_device.operations
    assert tw.generate(folder, folder, PROMPTS, PARAMS, 4, seed=0, n=8) == expected


@pytest.mark.parametrize(
    "options", [{"draft": "prompt"}, {"num_beams": 2}, {"logprobs": 1, "regex": "[a-z]+"}], ids=str
)
def test_rows_that_take_turns_and_share_a_start(folder, options):
    prompts = [[7, 8, 9] * 6 + [token] * (token % 3) for token in range(5)]
    params = PARAMS.replace(temperature=0) if "num_beams" in options else PARAMS
    results = [
        tw.generate(folder, folder, prompts, params, 4, seed=0, max_batch_tokens=75, device=device, **options)
        for device in ("cpu", None)
    ]
    assert [one.token_ids for one in results[0]] == [one.token_ids for one in results[1]]


def test_scoring(folder, tmp_path):
    text = "one two three four five six seven eight nine ten " * 2
    store = tw.prepare([{"text": text}, {"text": "Hi there"}], tmp_path, folder)

    def scores(device):
        pairs = tw.loglikelihood(folder, folder, [text, text, "Hi"], ["and so on", "or not", " you"], device=device)
        return [*(pair.logprob for pair in pairs), tw.perplexity(folder, store, 8, device=device)["loss"]]

    assert scores(None) == pytest.approx(scores("cpu"), abs=1e-4)


@pytest.mark.parametrize("has_weight", [False, True])
def test_token_logprobs_and_their_gradients(has_weight):
    generator = torch.Generator().manual_seed(0)
    values, weight = torch.randn(2, 3, 200, generator=generator), torch.randn(300, 200, generator=generator) / 9

    def results(device):
        given, ids = values.clone().to(device).requires_grad_(), torch.tensor([[1, -100], [199, 0]]).to(device)
        pair = tw.token_logprobs(given[:, :-1], ids, entropy=True, weight=weight.to(device) if has_weight else None)
        return [one.detach().cpu() for one in (*pair, *torch.autograd.grad(sum(pair).sum(), given))]

    torch.testing.assert_close(results(DEVICE), results("cpu"), atol=1e-4, rtol=0)


def test_custom_generate():
    model, inputs = tiny_model(), inputs_of(PROMPTS * 8, load_tokenizer(GPT2))
    options = {"do_sample": True, "max_new_tokens": 3, "seed": 0, "custom_generate": tw.custom_generate}
    expected = model.generate(**inputs, **options)
    inputs |= {name: inputs[name].to(DEVICE) for name in ("input_ids", "attention_mask")}
    assert model.to(DEVICE).generate(**inputs, **options).tolist() == expected.tolist()


def test_the_command(folder):
    arguments = ["generate", str(folder), "Hi", "--max-new-tokens", "3"]
    expected = CliRunner().invoke(app, [*arguments, "--device", "cpu"], catch_exceptions=False)
    assert expected.stdout.strip() and not pretend_device.operations
    assert CliRunner().invoke(app, arguments, catch_exceptions=False).stdout == expected.stdout
