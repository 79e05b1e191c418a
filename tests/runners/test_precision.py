"""Targets in 16, 8 and 4 bits, and torch's switches for the precision of float32."""

import functools

import pytest
import torch
import transformers as tf

from .. import families, toys
from ..oracle import GREEDY, SAMPLED, assert_same, plain, speculative

TARGETS = {
    "wide": lambda: toys.causal_lm(**toys.WIDE),
    "gemma3": functools.partial(families.decoder, "gemma3_text"),
    "lfm2": functools.partial(families.decoder, "lfm2"),
    "t5": families.t5,
}


def assert_same_but_for_rounding(target, draft, inputs, tolerance):
    """A near tie may go the other way, so plain `generate` is led along our text and the logits are compared."""
    recorded = dict(return_dict_in_generate=True, output_logits=True, **inputs, **GREEDY)
    actual = speculative(target, draft, **recorded)
    led = plain(target, prefix_allowed_tokens_fn=lambda row, ids: [int(actual.sequences[row, len(ids)])], **recorded)
    ours, theirs = torch.stack(actual.logits, 1), torch.stack(led.logits, 1)
    assert torch.equal(ours.argmax(-1), actual.sequences[:, -ours.shape[1] :])
    assert ((ours - theirs).norm(dim=-1) / theirs.norm(dim=-1)).max() < tolerance
    assert actual.speculative_stats.tokens_per_round > 1.3


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 0.08), (torch.float16, 0.01)], ids=["bf16", "fp16"])
@pytest.mark.parametrize("kind", TARGETS)
def test_a_16_bit_target_speculates_and_differs_only_by_rounding(kind, dtype, tolerance):
    target = TARGETS[kind]().to(dtype)
    assert_same_but_for_rounding(target, toys.perturbed(target, 0.02), toys.prompts(4, 9), tolerance)


def test_autocast_counts_as_16_bits():
    target, draft = toys.pair(noise=0.02)
    with torch.autocast("cpu", torch.bfloat16):
        assert_same_but_for_rounding(target, draft, toys.prompts(4, 9), 0.08)


@pytest.mark.parametrize("backend", ["", "cuda.matmul", "cudnn", "mkldnn.matmul"])
def test_tf32_asked_for_by_backend(backend):
    """After this, torch refuses to answer `get_float32_matmul_precision`."""
    switch = functools.reduce(getattr, filter(None, backend.split(".")), torch.backends)
    if not hasattr(switch, "fp32_precision"):
        pytest.skip("this torch has only the older switch")
    before, switch.fp32_precision = switch.fp32_precision, "tf32"
    try:
        assert_same(*toys.pair(), seeds=[0], **toys.prompts(), **SAMPLED)
    finally:
        switch.fp32_precision = before


@pytest.fixture(scope="module")
def quantised(tmp_path_factory):
    """Loads one toy through bitsandbytes. Some of its activations are large enough to count as outliers."""
    pytest.importorskip("bitsandbytes")
    folder = tmp_path_factory.mktemp("model")
    toys.causal_lm(hidden_size=64, intermediate_size=128).save_pretrained(folder)

    def load(**settings):
        config = tf.BitsAndBytesConfig(**settings) if settings else None
        return tf.AutoModelForCausalLM.from_pretrained(folder, quantization_config=config, device_map="cpu")

    return load


@pytest.mark.parametrize("inputs", [toys.prompts(7), toys.prompts(3, 7)], ids=["single", "padded"])
def test_8_bits_with_outliers_chosen_over_the_pass_decode_plainly(quantised, inputs):
    assert_same(quantised(load_in_8bit=True), quantised(), fallback="llm_int8_threshold", **inputs, **SAMPLED)


def test_8_bits_without_outliers_speculate(quantised):
    target = quantised(load_in_8bit=True, llm_int8_threshold=0.0)
    assert_same_but_for_rounding(target, quantised(), toys.prompts(3, 7), 0.08)


@pytest.mark.parametrize("kind", ["nf4", "fp4"])
def test_4_bits_speculate(quantised, kind):
    target, draft = (quantised(load_in_4bit=True, bnb_4bit_quant_type=kind) for _ in range(2))
    assert_same_but_for_rounding(target, draft, toys.prompts(3, 7), 0.08)


@pytest.mark.parametrize("bits", [8, 4])
def test_a_quantised_draft_drafts(quantised, bits):
    assert_same(quantised(), quantised(**{f"load_in_{bits}bit": True}), **toys.prompts(), **SAMPLED)


def test_speculation_follows_a_layer_of_a_used_model_into_8_bits_and_back(quantised):
    target, draft, call = quantised(), quantised(), dict(seeds=[0], **toys.prompts(), **SAMPLED)
    assert_same(target, draft, **call)
    layer = target.model.layers[1]
    whole, layer.mlp = layer.mlp, quantised(load_in_8bit=True).model.layers[1].mlp
    assert_same(target, draft, fallback="llm_int8_threshold", **call)
    layer.mlp = whole
    assert_same(target, draft, **call)
