import pytest
import torch

from hf_specsample.sampling.noise import Randomness, SharedNoise
from hf_specsample.sampling.rules import race


@pytest.mark.parametrize("shape", [(1, 3), (4, 97), (2, 50_000)])
def test_the_race_is_how_torch_samples(shape):
    """The coupled rule's equality with plain `generate` rests on this."""
    for seed in range(20):
        ours, theirs = (torch.Generator().manual_seed(seed) for _ in range(2))
        probs = torch.randn(shape, generator=torch.Generator().manual_seed(seed + 99)).softmax(-1)
        expected = torch.multinomial(probs, 1, generator=theirs)[:, 0]
        assert torch.equal(race(probs, Randomness(ours).exponential(probs.shape, probs.device)), expected)
        assert torch.equal(ours.get_state(), theirs.get_state())


@pytest.mark.parametrize("someone_else_draws", [False, True])
def test_unused_noise_is_given_back_unless_that_would_replay_another_draw(someone_else_draws):
    generator, like = torch.Generator().manual_seed(0), torch.empty(2, 5)
    noise = SharedNoise(Randomness(generator))
    noise.advance(10)
    noise.at(10, like.shape, like.device)
    expected = generator.get_state()
    noise.at(13, like.shape, like.device)
    if someone_else_draws:
        torch.rand(1, generator=generator)
        expected = generator.get_state()
    noise.advance(11)
    noise.give_back()
    assert torch.equal(generator.get_state(), expected)
