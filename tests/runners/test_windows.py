"""transformers' cache follows a window in any config, and only some families' masks do."""

import pytest
import torch
import transformers as tf

import hf_specsample

from .. import families, toys
from ..oracle import CACHE, COUPLED, GREEDY, assert_same, plain, runner_of

CACHES = {
    "default": lambda config: {},
    "with the config": lambda config: {CACHE: tf.DynamicCache(config=config)},
    "without it": lambda config: {CACHE: tf.DynamicCache()},
}
# The reply begins within the window and leaves it, or begins past it.
WINDOWS = [(12, 5), (12, 20), (512, 505), (512, 530)]
CASES = [(4, 3, "default"), *((*window, cache) for window in WINDOWS for cache in ("with the config", "without it"))]


def assert_plain_logits(kind, prompt, cache="default", **settings):
    target, draft = toys.pair(kind, noise=0, max_position_embeddings=1024, **settings)
    call = dict(max_new_tokens=16, return_dict_in_generate=True, output_logits=True, **toys.prompts(prompt), **GREEDY)
    expected = plain(target, **call, **CACHES[cache](target.config))
    call |= CACHES[cache](target.config)
    actual = hf_specsample.generate(target, assistant_model=draft, speculative_config=COUPLED, **call)
    assert torch.equal(actual.sequences, expected.sequences)
    torch.testing.assert_close(actual.logits, expected.logits, atol=3e-4, rtol=0)
    return actual.speculative_stats, runner_of(target)


@pytest.mark.parametrize(
    ("name", "window", "prompt", "cache"),
    [("sliding_window", *case) for case in CASES]
    + [("attention_chunk_size", *case) for case in CASES[::3] + CASES[7:8]],
)
def test_a_window_that_the_mask_ignores(name, window, prompt, cache, runner, sizes):
    assert_plain_logits("llama", prompt, cache, **{name: window}, **sizes)


@pytest.mark.parametrize(("name", "window", "prompt"), [("sliding_window", 512, 530), ("attention_chunk_size", 12, 5)])
@pytest.mark.parametrize("kind", ["gemma", "phi", "olmo2", "granite", "gpt2"])
def test_other_families_that_ignore_it(kind, name, window, prompt):
    assert_plain_logits(kind, prompt, **{name: window})


def test_a_reply_speculates_up_to_an_ignored_window_and_then_says_why_not(runner, sizes):
    stats, _ = assert_plain_logits("llama", 5, sliding_window=16, **sizes)
    assert stats.accepted and "window of 16 tokens" in stats.fallback


def test_an_ignored_window_that_the_reply_never_reaches_costs_nothing(runner, sizes):
    stats, name = assert_plain_logits("llama", 5, sliding_window=512, **sizes)
    assert (stats.fallback, stats.acceptance_rate, name) == (None, 1, runner)


@pytest.mark.parametrize(("window", "prompt", "cache"), CASES)
def test_a_window_that_the_mask_follows_is_speculated_past(window, prompt, cache, runner, sizes):
    stats, name = assert_plain_logits("mistral", prompt, cache, sliding_window=window, **sizes)
    assert (stats.fallback, stats.acceptance_rate, name) == (None, 1, runner)


@pytest.mark.parametrize("runner", ["stock", "modules"], indirect=True)
@pytest.mark.parametrize(("window", "prompt"), WINDOWS[::3])
@pytest.mark.parametrize(
    ("kind", "name", "settings"),
    [
        ("gemma3_text", "sliding_window", dict(layer_types=["sliding_attention", "full_attention"])),
        ("llama4_text", "attention_chunk_size", dict(intermediate_size_mlp=48, num_local_experts=2)),
    ],
    ids=["sliding and full", "chunked"],
)
def test_other_families_that_follow_it(kind, name, settings, window, prompt, runner):
    stats, _ = assert_plain_logits(kind, prompt, head_dim=8, **{name: window}, **settings)
    assert (stats.fallback, stats.acceptance_rate) == (None, 1)


def test_adapters_by_row_are_speculated_past_a_window():
    base = toys.causal_lm("mistral", sliding_window=12)
    call = dict(adapter_names=["__base__", "default", "__base__"], **toys.prompts(3, 7, 5))
    assert assert_same(families.adapted(base), base, gains=False, seeds=[0], **call).accepted
