"""Operands and models that are wide enough for the kernels."""

import torch

from hf_specsample.kernels import attention, int4, linear
from hf_specsample.kernels.linear import Matrix

from .. import toys

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
SIZES = dict(hidden_size=256, intermediate_size=320, initializer_range=0.06)
_LLAMA3 = dict(rope_type="llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, rope_theta=1e4)
VARIANTS = {
    "llama": ("llama", dict(rope_parameters=_LLAMA3 | dict(original_max_position_embeddings=32), mlp_bias=True)),
    "tied": ("llama", dict(tie_word_embeddings=True, num_key_value_heads=4)),
    "mistral": ("mistral", dict(sliding_window=5)),
    "qwen2": ("qwen2", dict(use_sliding_window=True, sliding_window=5, max_window_layers=1)),
    "qwen3": ("qwen3", dict(head_dim=32)),
    "smollm3": ("smollm3", dict(no_rope_layers=[1, 0])),
}


def llama(name="llama", **settings):
    kind, own = VARIANTS[name]
    model, generator = toys.causal_lm(kind, **SIZES | own | settings), torch.Generator().manual_seed(0)
    for weight in model.parameters():
        if weight.ndim == 1:  # biases start at 0 and norms at 1, which would hide a mistake
            weight.data += 0.2 * torch.randn(weight.shape, generator=generator)
    return model


def noise(*shapes, dtype=torch.float32):
    generator = torch.Generator().manual_seed(sum(shapes[0]))
    return [torch.randn(shape, generator=generator).to(dtype) for shape in shapes]


def operands(rows, width, depth, dtype=torch.float32, form="Linear", biased=True):
    transposed = form == "Conv1D"
    shape = (depth, width) if transposed else (width, depth)
    inputs, weight, bias = noise((rows, 2 * depth), shape, (width,), dtype=dtype)
    scale = None
    if form == "int8":
        weight, scale = (weight * 50).clamp(-127, 127).to(torch.int8), torch.linspace(0.01, 0.02, width)
    return inputs[:, ::2], Matrix(weight, bias if biased else None, scale, transposed)


def checked_product(inputs, matrix, is_prompt=False):
    actual = linear.product(inputs, matrix, is_prompt=is_prompt)
    assert actual.dtype == inputs.dtype
    expected = linear.reference(inputs, matrix)
    torch.testing.assert_close(actual.double(), expected, rtol=torch.finfo(inputs.dtype).eps, atol=5e-4)
    return actual


def rounded(weight, inputs=None):
    (matrix,) = int4.empty_matrices([weight.shape])
    int4.round_into(matrix, weight, inputs)
    return matrix


def checked_four_bits(rows, width, depth, dtype):
    inputs, exact = operands(rows, width, depth, dtype)
    matrix = rounded(exact.weight)._replace(bias=exact.bias)
    actual, expected = linear.product(int4.padded(inputs), matrix), int4.reference(inputs, matrix)
    assert actual.dtype == dtype
    # An input that lies half way between two bytes may go to either.
    torch.testing.assert_close(actual.double(), expected, rtol=torch.finfo(dtype).eps, atol=0.1)
    assert (actual - expected).norm() < max(torch.finfo(dtype).eps, 1e-3) * expected.norm()
    # Even steps on bell-shaped weights lose 0.095 of a product. Nothing finer than 0.063 is possible in 4 bits.
    inputs = torch.eye(depth, dtype=dtype)
    assert (int4.reference(inputs, matrix) - linear.reference(inputs, exact)).norm() < 0.105 * exact.weight.norm()


def checked_attention(queries, keys, values, mask=None, causal=False):
    assert attention.takes(queries, keys, values, mask)
    actual = attention.attend(queries, keys, values, mask, causal, 0.3)
    expected = attention.reference(queries, keys, values, mask, causal, 0.3)
    torch.testing.assert_close(actual.double(), expected, rtol=torch.finfo(queries.dtype).eps, atol=2e-5)
    return actual
