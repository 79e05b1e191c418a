import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from hf_specsample.kernels import attention

from .samples import DTYPES, checked_attention, noise


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@settings(derandomize=True, max_examples=40, deadline=None, database=None)
@given(
    tokens=st.integers(1, 9) | st.integers(40, 60),
    past=st.integers(0, 150),
    group=st.integers(1, 4),
    sizes=st.tuples(*[st.sampled_from([32, 64, 80, 128])] * 2),
    masking=st.sampled_from(["none", "causal", "window", "holes"]),
)
def test_any_shape_and_mask_agrees_with_the_reference(dtype, tokens, past, group, sizes, masking):
    length = past + tokens
    shapes = (2, tokens, 2 * group, sizes[0]), (2, 2, length + 3, sizes[0]), (2, 2, length, sizes[1])
    queries, keys, values = noise(*shapes, dtype=dtype)
    masks = {
        "window": torch.ones(1, 1, tokens, length, dtype=torch.bool).tril(past).triu(past - 20),
        "holes": noise((2, 2 * group, tokens, length))[0] > 0,
    }
    torch.set_num_threads(1 + past % 3)
    checked_attention(queries.transpose(1, 2), keys[:, :, 3:], values, masks.get(masking), masking == "causal")


@pytest.mark.parametrize("window", [37, 200])
def test_a_query_gets_the_same_bits_alone_and_wherever_its_keys_lie(window):
    queries, keys, values = noise((1, 4, 65, 64), (1, 2, 165, 64), (1, 2, 165, 64))
    mask = torch.ones(1, 1, 65, 165, dtype=torch.bool).tril(100).triu(101 - window)
    torch.set_num_threads(3)
    together = checked_attention(queries, keys, values, mask)
    torch.set_num_threads(1)
    for token in range(65):
        seen = mask[0, 0, token]
        alone = attention.attend(queries[:, :, [token]], keys[:, :, seen], values[:, :, seen], None, False, 0.3)
        assert torch.equal(alone[:, 0], together[:, token])


def test_padding_and_empty_slots_are_not_read_and_a_nan_that_is_seen_comes_through():
    queries, keys, values = noise((3, 1, 1, 32), (3, 1, 50, 32), (3, 1, 50, 32))
    mask = torch.zeros(3, 1, 1, 50, dtype=torch.bool)
    mask[:2, ..., 11:30] = True
    for states in (keys, values):
        states[:, :, :11] = states[:, :, 30:] = torch.nan
    keys[1, :, 20] = torch.nan
    output = attention.attend(queries, keys, values, mask, False, 0.3)
    assert output[0].isfinite().all() and output[1].isnan().all() and not output[2].any()
