import numpy as np
import pytest
import torch

from tests.integrations.transformers.engine.running import model_of, passes_of, positions_in, random_prompts
from tokenway.integrations.transformers.engine.reading import read_sequences

CONTEXTS = random_prompts([20, 25, 31], start=60)
SHARING = [np.append(context, ending) for ending in random_prompts([1, 3, 3], seed=1) for context in CONTEXTS]
SEQUENCES = [*SHARING, *random_prompts([1, 10, 11, 40], seed=2)]
WANTED = [1, 1, 1, 3, 3, 3, 3, 3, 94, 1, 10, 2, 5]


@pytest.mark.parametrize("kind", ["llama", "mistral", "lfm2"])
@pytest.mark.parametrize(("budget", "hidden"), [(None, False), (400, True), (1, False)])
def test_each_sequence_gets_what_it_gets_alone(kind, budget, hidden):
    model, seen = model_of(kind), []
    for indices, values in read_sequences(model, SEQUENCES, WANTED, budget, hidden=hidden):
        seen += indices
        for index, found in zip(indices, values, strict=True):
            expected = (model.base_model if hidden else model)(torch.tensor(SEQUENCES[index][None]))[0][0]
            torch.testing.assert_close(found[-WANTED[index] :], expected[-WANTED[index] :], atol=1e-4, rtol=1e-4)
    assert sorted(seen) == list(range(len(SEQUENCES)))


@pytest.mark.parametrize("budget", [None, 400])
def test_starts_within_starts_are_read_once(budget):
    model = model_of()
    list(read_sequences(model, SHARING, [1] * 9))
    with passes_of(model) as shapes:
        list(read_sequences(model, SHARING, [1] * 9, budget))
    assert positions_in(shapes) <= 1.1 * (60 + 20 + 25 + 31 + 3 * 7)
