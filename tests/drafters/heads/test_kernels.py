"""Heads on the CPU kernels."""

import gc
import weakref

import pytest
import torch

import hf_specsample
from hf_specsample.kernels.stack import Stack
from hf_specsample.memory import memory_of

from ...oracle import plain
from ...toys import WIDE, prompts
from . import toys
from .watching import run, steered

SIZES = dict(WIDE, vocab_size=600, head_dim=64)


def guesses(pair, inputs, text, fast):
    first = dict(suppress_tokens=[token for token in range(600) if token not in text[:, 70]])  # whatever the rounding
    with steered(text) as seen:
        run(pair, dict(fast_kernels=fast), **inputs, max_new_tokens=5, **first)
    return torch.stack([logits for *_, logits in seen[: 3 * len(text)]]).nan_to_num(neginf=0)


def assert_near(actual, expected):
    assert (actual - expected).norm() < 0.06 * expected.norm()


DEEP = dict(num_hidden_layers=2, layer_types=["sliding_attention", "full_attention"], attention_bias=True)
DEEP |= dict(sliding_window=6, use_sliding_window=True)


@pytest.mark.parametrize(
    ("dtype", "lengths", "settings"),
    [
        (torch.float32, (70, 20), dict(layer=SIZES)),
        (torch.float32, (70, 66), dict(kind="qwen3", layer=SIZES | DEEP, fc_norm=True, norm_output=True)),
        (torch.bfloat16, (70,), dict(layer=SIZES, norm_before_fc=True, norm_before_residual=True)),
    ],
)
def test_the_int8_copy_guesses_as_the_head_does_and_the_target_stays_fused(monkeypatch, dtype, lengths, settings):
    pair, inputs = toys.Pair(toys.llama(**SIZES).to(dtype), toys.eagle3(**settings).to(dtype)), prompts(*lengths)
    text, weights, run_layers = plain(pair.target, **inputs, max_new_tokens=5), set(), Stack.run

    def recording(stack, *args, **kwargs):
        weights.add(stack.layers[0].mixer.output.matrix.weight.dtype)
        return run_layers(stack, *args, **kwargs)

    monkeypatch.setattr(Stack, "run", recording)
    expected = guesses(pair, inputs, text, fast=False)
    assert not weights and not memory_of(pair.head).copies
    assert_near(guesses(pair, inputs, text, fast=True), expected)
    assert weights == {torch.int8, dtype} and hf_specsample.last_stats(pair.target).runner == "cpu"

    with torch.no_grad():
        pair.head.lm_head.weight.neg_()  # as further training would change it
    assert_near(guesses(pair, inputs, text, fast=True), -expected)
    codes = weakref.ref(memory_of(pair.head).copies[8].matrices[0].weight)
    head, pair.head = weakref.ref(pair.head), None
    gc.collect()
    assert head() is None and codes() is None


@pytest.mark.parametrize("share", [0.5, 0.25])
def test_only_a_head_that_rotates_whole_vectors_of_its_keys_gets_an_int8_copy(share):
    pair, inputs = (
        toys.Pair(toys.llama(**SIZES), toys.eagle3(layer=SIZES | dict(partial_rotary_factor=share))),
        prompts(70),
    )
    text = plain(pair.target, **inputs, max_new_tokens=5)
    assert_near(*(guesses(pair, inputs, text, fast) for fast in (True, False)))
    assert (8 in memory_of(pair.head).copies) == (share == 0.5)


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
