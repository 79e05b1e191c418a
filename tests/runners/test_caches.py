import gc

import pytest
import torch
import transformers as tf

import hf_specsample
from hf_specsample.memory import memory_of
from hf_specsample.runners import caches

from .. import families, toys
from ..kernels import samples
from ..oracle import CACHE, GREEDY, REWINDS_EVERY_CACHE, SAMPLED, assert_same, both_modes, passes, plain, speculative


@pytest.mark.skipif("qwen3_5" not in samples.VARIANTS, reason="its recurrent layers stay on the stock runner")
def test_a_recurrent_layer_is_counted_with_no_keys():
    target = samples.llama("qwen3_5")
    layers = target(toys.prompts(9)["input_ids"])[CACHE].layers
    held = sum(layer.keys.nbytes + layer.values.nbytes for layer in layers if hasattr(layer, "keys"))
    assert caches.bytes_for(target, 9) - caches.bytes_for(target, 0) == held


def fallback_of(kind):
    return None if REWINDS_EVERY_CACHE or kind not in ("mamba", "qwen3_5_text") else "target"


@both_modes
@pytest.mark.parametrize("kind", families.DECODERS)
def test_each_kind_of_cache_in_a_padded_batch(kind, mode):
    target = families.decoder(kind)
    assert_same(target, toys.perturbed(target, 0.02), fallback=fallback_of(kind), **toys.prompts(3, 9), **mode)


@pytest.mark.parametrize("kind", [kind for kind in families.DECODERS if not fallback_of(kind)])
def test_a_draft_cache_is_rewound_correctly(kind):
    """A perfect draft is only rejected because of a processor that it cannot see, and must be perfect again after."""

    def every_sixth(ids, scores):
        return -scores if ids.shape[1] % 6 == 0 else scores

    target = families.decoder(kind)
    kwargs = dict(max_new_tokens=25, logits_processor=[every_sixth], **toys.prompts(6), **GREEDY)
    stats = assert_same(target, toys.perturbed(target, 0), config=dict(draft_length=8), seeds=[0], **kwargs)
    assert stats.rounds == 5


@pytest.mark.parametrize(
    ("setting", "fallback"),
    [
        (dict(cache_implementation="static"), None if REWINDS_EVERY_CACHE else "cannot be rewound"),
        (dict(use_cache=False), None),
        (dict(prefill_chunk_size=3), None),
    ],
    ids=["static", "none", "chunked"],
)
def test_cache_settings(setting, fallback):
    assert_same(*toys.pair(noise=0.02), fallback=fallback, **setting, **toys.prompts(4, 8), **SAMPLED)


def test_a_static_sliding_cache_decodes_plainly():
    target = families.decoder("mistral")
    with pytest.warns(UserWarning, match="cannot be rewound"):
        assert_same(target, target, fallback="rewound", cache_implementation="static", **toys.prompts(), **SAMPLED)


@pytest.mark.parametrize("kind", ["llama", "mistral", "lfm2", "qwen3_5_text"])
def test_a_cache_serves_chat_turns_with_and_without_a_draft(kind):
    target = families.decoder(kind)
    draft, ids = toys.perturbed(target), toys.prompts()["input_ids"]
    ours, theirs = (tf.DynamicCache(config=target.config) for _ in range(2))
    for turn in range(4):
        kwargs = dict(input_ids=ids, attention_mask=torch.ones_like(ids), max_new_tokens=9, **SAMPLED)
        expected = plain(target, turn, **{CACHE: theirs}, **kwargs)
        kwargs[CACHE] = ours
        if turn == 2:
            actual = plain(target, turn, **kwargs)
        else:
            actual = speculative(target, draft, turn, fallback=fallback_of(kind), **kwargs)
        assert torch.equal(actual, expected)
        for mine, other in zip(ours.layers, theirs.layers, strict=True):
            for name in ("keys", "values", "conv_states", "recurrent_states", "record_past"):
                torch.testing.assert_close(getattr(mine, name, None), getattr(other, name, None), atol=1e-4, rtol=1e-3)
        assert ours.get_seq_length() == theirs.get_seq_length()
        ids = torch.cat([actual, toys.prompts(3, seed=turn)["input_ids"]], 1)


@pytest.mark.parametrize("kind", ["llama", "mistral"])
def test_the_draft_reads_only_what_is_new_in_each_turn(kind, runner, sizes):
    target = toys.causal_lm(kind, **families.DECODERS[kind], **sizes)
    draft, cache = toys.perturbed(target, 0), tf.DynamicCache(config=target.config)
    ids = toys.prompts(40)["input_ids"]
    with passes(draft) as widths:
        for _ in range(3):
            ids = speculative(target, draft, input_ids=ids, attention_mask=torch.ones_like(ids), **{CACHE: cache})
            ids = torch.cat([ids, toys.prompts(3)["input_ids"]], 1)
            assert hf_specsample.last_stats(target).acceptance_rate == 1
    assert [width for width in widths if width >= 10] == [40 if runner == "stock" else 41]  # with the first token
    assert memory_of(draft).conversations
    del cache
    gc.collect()
    assert not memory_of(draft).conversations


def test_the_draft_remembers_turns_that_are_only_in_the_cache():
    target, draft = toys.pair(noise=0)
    ours, theirs, ids = tf.DynamicCache(), tf.DynamicCache(), toys.prompts()["input_ids"]
    for turn in range(3):
        kwargs = dict(input_ids=ids, attention_mask=torch.ones(1, ours.get_seq_length() + ids.shape[1]), **SAMPLED)
        actual = speculative(target, draft, turn, **{CACHE: ours}, **kwargs)
        assert torch.equal(actual, plain(target, turn, **{CACHE: theirs}, **kwargs))
        assert hf_specsample.last_stats(target).acceptance_rate == 1
        ids = torch.cat([actual[:, -1:], toys.prompts(3)["input_ids"]], 1)
