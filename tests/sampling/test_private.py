import pytest
import torch

from hf_specsample.sampling.private import PrivateDraws


def draws():
    weights = torch.ones(50)
    values = [torch.multinomial(weights, 3), weights.multinomial(2), torch.rand_like(weights), torch.randn(2, 3)]
    values += [torch.randint(9, (4,)), torch.empty(3).exponential_(), torch.nn.Linear(3, 2).weight]
    values += [torch.rand(2, generator=torch.Generator().manual_seed(1))]
    return [value.tolist() for value in values]


def test_the_numbers_are_the_seeds_and_the_global_generator_is_left_alone():
    torch.manual_seed(4)
    expected, state = draws(), torch.get_rng_state()
    with PrivateDraws(4):
        assert draws() == expected
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_compiled_model_runs_inside_it():
    layer, inputs = torch.nn.Linear(3, 2), torch.ones(3)
    with PrivateDraws(4):
        assert torch.equal(torch.compile(layer, backend="eager", fullgraph=True)(inputs), layer(inputs))
