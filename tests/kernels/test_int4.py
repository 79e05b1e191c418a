import pytest
import torch

from hf_specsample.kernels import int4, linear
from hf_specsample.sampling.distance import distance

from .samples import DTYPES, checked_four_bits, noise, rounded


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("width, depth", [(16, 64), (50, 100), (600, 256)])
def test_the_product_agrees_with_its_reference_and_is_near_the_weights(width, depth, dtype):
    torch.set_num_threads(2)
    for rows in (1, 2, 3, 4, 11):
        checked_four_bits(rows, width, depth, dtype)


def test_the_largest_codes_and_inputs_do_not_overflow():
    (matrix,) = int4.empty_matrices([(16, 64)])
    int4.round_into(matrix, torch.ones(16, 64))
    inputs = torch.eye(1, 64)  # mixing makes every byte the largest
    matrix.weight[: 16 * 32] = 0xFF
    for sign in (1, -1):
        torch.testing.assert_close(linear.product(sign * inputs, matrix), int4.reference(sign * inputs, matrix).float())


def test_sample_inputs_protect_the_channels_that_carry_large_values():
    weight, samples, inputs = noise((256, 512), (48, 512), (32, 512))
    sizes = torch.ones(512).index_fill(0, torch.arange(0, 512, 50), 30.0)
    expected = (inputs * sizes) @ weight.T
    blind, informed = (rounded(weight, shown) for shown in (None, samples * sizes))
    errors = [distance(linear.product(inputs * sizes, matrix), expected) for matrix in (blind, informed)]
    assert errors[1] < 0.6 * errors[0]


def test_zeros_and_nan_stay_in_their_own_lines_and_rows():
    weight, inputs = noise((32, 128), (3, 128))
    weight[0], weight[1, 5], inputs[0], inputs[1, 9] = 0, torch.nan, 0, torch.nan
    output = linear.product(inputs, rounded(weight, inputs))
    assert not output[0, 2:].any() and output[2, 0] == 0
    assert distance(output[2, 2:], inputs[2] @ weight[2:].T) < 0.15


def test_a_weight_of_another_shape_is_refused():
    with pytest.raises(ValueError, match="32 by 128"):
        int4.round_into(*int4.empty_matrices([(32, 64)]), torch.ones(32, 128))


def test_a_weight_takes_little_more_than_four_bits():
    assert 4 < 8 * int4.size_of([(2048, 2048)]) / 2048**2 < 4.2
