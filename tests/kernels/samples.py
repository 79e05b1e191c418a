"""Operands and models that are wide enough for the kernels."""

import torch
import transformers as tf

from hf_specsample.kernels import attention, int4, linear
from hf_specsample.kernels.linear import Matrix
from hf_specsample.runners import compat

from .. import toys

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
SIZES = dict(hidden_size=256, intermediate_size=320, initializer_range=0.06)
_LLAMA3 = dict(rope_type="llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, rope_theta=1e4)
_SLIDING = dict(sliding_window=5, layer_types=["sliding_attention", "full_attention"])
_EXPERTS = dict(num_experts=6, num_experts_per_tok=2, moe_intermediate_size=64)
_SHARED = dict(shared_expert_intermediate_size=128)
_DELTA_NET = dict(
    layer_types=["linear_attention", "full_attention"],
    head_dim=128,
    linear_num_key_heads=2,
    linear_num_value_heads=4,
    linear_key_head_dim=32,
    linear_value_head_dim=48,
)
_GEMMA4 = dict(head_dim=32, global_head_dim=64, final_logit_softcapping=3.0)
_GEMMA4_SMALL = dict(
    num_hidden_layers=4,
    layer_types=_SLIDING["layer_types"] * 2,
    num_kv_shared_layers=2,
    use_double_wide_mlp=True,
    hidden_size_per_layer_input=64,
    vocab_size_per_layer_input=256,
)
_GEMMA4_EXPERTS = dict(
    hidden_size_per_layer_input=0,
    attention_k_eq_v=True,
    num_global_key_value_heads=1,
    enable_moe_block=True,
    num_experts=6,
    top_k_experts=2,
    moe_intermediate_size=64,
)
VARIANTS = {
    "llama": ("llama", dict(rope_parameters=_LLAMA3 | dict(original_max_position_embeddings=32), mlp_bias=True)),
    "tied": ("llama", dict(tie_word_embeddings=True, num_key_value_heads=4)),
    "mistral": ("mistral", dict(sliding_window=5)),
    "qwen2": ("qwen2", dict(use_sliding_window=True, sliding_window=5, max_window_layers=1)),
    "qwen3": ("qwen3", dict(head_dim=32)),
    "smollm3": ("smollm3", dict(no_rope_layers=[1, 0])),
    "ministral": ("ministral", _SLIDING | dict(head_dim=64)),
    "granite": (
        "granite",
        dict(embedding_multiplier=3.0, residual_multiplier=0.4, attention_multiplier=0.2, logits_scaling=2.0),
    ),
    "phi3": ("phi3", dict(partial_rotary_factor=0.5)),
    "olmo": ("olmo", dict(clip_qkv=1.5)),
    "olmo2": ("olmo2", dict(clip_qkv=1.5)),  # which its layers ignore
    "olmo3": ("olmo3", _SLIDING),
    "olmoe": ("olmoe", dict(num_experts=40, num_experts_per_tok=3, intermediate_size=64, clip_qkv=1.5)),
    "gemma": ("gemma", dict(head_dim=64)),
    "gemma2": ("gemma2", _SLIDING | dict(head_dim=64, attn_logit_softcapping=1.0, final_logit_softcapping=3.0)),
    "gemma3": ("gemma3_text", _SLIDING | dict(head_dim=32, query_pre_attn_scalar=40)),
    "gemma4": ("gemma4_text", _SLIDING | _GEMMA4 | _GEMMA4_SMALL),
    "gemma4_moe": ("gemma4_text", _SLIDING | _GEMMA4 | _GEMMA4_EXPERTS),
    "gemma4_unified": ("gemma4_unified_text", _SLIDING | _GEMMA4),
    "qwen2_moe": ("qwen2_moe", _EXPERTS | _SHARED),
    "qwen3_moe": ("qwen3_moe", _EXPERTS | dict(norm_topk_prob=True, mlp_only_layers=[0])),
    "qwen3_next": ("qwen3_next", _DELTA_NET | _EXPERTS | _SHARED),
    "qwen3_5": ("qwen3_5_text", _DELTA_NET),
    "qwen3_5_moe": ("qwen3_5_moe_text", _DELTA_NET | _EXPERTS | _SHARED),
}
# An older transformers lacks some families, and its recurrent layers stay on the stock runner.
VARIANTS = {
    name: (kind, own)
    for name, (kind, own) in VARIANTS.items()
    if kind in tf.CONFIG_MAPPING and (compat.REWINDS_RECURRENT_STATE or kind not in compat.DELTA_NET_TYPES)
}


def llama(name="llama", **settings):
    kind, own = VARIANTS[name]
    model, generator = toys.causal_lm(kind, **SIZES | own | settings), torch.Generator().manual_seed(0)
    for name, weight in model.state_dict(keep_vars=True).items():
        if name.endswith("A_log"):
            weight.data.fill_(-3.0)  # a long memory, so that a wrong rewind shows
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
