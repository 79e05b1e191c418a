"""Heads on the CPU kernels."""

import pytest
import torch

from hf_specsample.kernels.fused_layer import FusedLayer
from hf_specsample.kernels.int8_parts import Int8Linear

from ..oracle import plain
from ..toys import WIDE, prompts
from . import toys
from .watching import run, steered

SIZES = dict(WIDE, vocab_size=600, head_dim=64)


def guesses(pair, inputs, text, fast):
    first = dict(suppress_tokens=[token for token in range(600) if token not in text[:, 70]])  # whatever the rounding
    with steered(text) as seen:
        run(pair, dict(fast_kernels=fast), **inputs, max_new_tokens=5, **first)
    return torch.stack([logits for *_, logits in seen[:3]]).nan_to_num(neginf=0)


def assert_near(actual, expected):
    assert (actual - expected).norm() < 0.1 * expected.norm()


@pytest.mark.parametrize(("dtype", "lengths"), [(torch.float32, (70, 66)), (torch.bfloat16, (70,))])
def test_the_int8_copy_guesses_as_the_head_does_and_the_target_stays_fused(monkeypatch, dtype, lengths):
    pair, inputs = toys.Pair(toys.llama(**SIZES).to(dtype), toys.eagle3(layer=SIZES).to(dtype)), prompts(*lengths)
    text, products, fused = plain(pair.target, **inputs, max_new_tokens=5), [], []
    product, layer = Int8Linear.forward, FusedLayer.__call__
    monkeypatch.setattr(Int8Linear, "forward", lambda *args: products.append(1) or product(*args))
    monkeypatch.setattr(FusedLayer, "__call__", lambda *args: fused.append(layer(*args)) or fused[-1])
    expected = guesses(pair, inputs, text, fast=False)
    assert not products
    assert_near(guesses(pair, inputs, text, fast=True), expected)
    assert products
    assert all(states is not None for states in fused[-toys.LAYERS :]) and fused

    with torch.no_grad():
        pair.head.lm_head.weight.neg_()  # as further training would change it
    assert_near(guesses(pair, inputs, text, fast=True), -expected)


@pytest.mark.parametrize("kind", ["mtp", "gemma4", "dflash"])
def test_the_other_kinds_guess_the_same_on_the_kernels(kind):
    if kind == "mtp":
        pair = toys.Pair(toys.with_mtp(**SIZES)[0], None)
    elif kind == "gemma4":
        pair = toys.Pair(*toys.gemma4(**SIZES, global_head_dim=64))
    else:
        pair = toys.Pair(toys.llama(**SIZES), toys.dflash(**SIZES))
    inputs = prompts(70, 66)
    text = plain(pair.target, **inputs, max_new_tokens=5)
    torch.testing.assert_close(*(guesses(pair, inputs, text, fast) for fast in (True, False)), atol=0.02, rtol=0.02)
