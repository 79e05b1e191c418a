import copy

import pytest
import torch
import transformers as tf
from hf_specsample.kernels.growth import Growth
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from .. import toys
from ..oracle import CACHE, plain, speculative
from .samples import SIZES, llama, noise


@pytest.mark.parametrize("kind", ["full", "sliding", "recording"])
@torch.no_grad()
def test_a_layer_behaves_as_transformers_own(kind):
    ours = DynamicLayer() if kind == "full" else DynamicSlidingWindowLayer(sliding_window=6)
    if kind == "recording":
        ours.activate_past_recording()
    stock, growth = copy.deepcopy(ours), Growth()
    for count in [3, 1, 700, *[5, 1, 65] * 6]:
        new = noise((2, 3, count, 8), (2, 3, count, 4))
        with growth.in_place(ours):
            torch.testing.assert_close(ours.update(*new), stock.update(*new), atol=0, rtol=0)
        for layer in (ours, stock) if kind != "sliding" else ():
            layer.crop(-(count // 2))
        assert ours.get_seq_length() == stock.get_seq_length()
    growth.close()
    assert vars(ours).keys() == vars(stock).keys()
    assert torch.equal(ours.keys, stock.keys) and torch.equal(ours.values, stock.values)


@torch.no_grad()
def test_steps_do_not_move_the_cache_and_reordering_it_is_noticed():
    layer, growth, new = DynamicLayer(), Growth(), noise((2, 3, 1, 8), (2, 3, 1, 8))
    with growth.in_place(layer):
        assert len({layer.update(*new)[0].data_ptr() for _ in range(50)}) == 1
        layer.reorder_cache(torch.tensor([1, 0]))
        keys, _ = layer.update(*new)
    assert torch.equal(keys[:, :, :1], new[0].flip(0)) and torch.equal(keys[:, :, -1:], new[0])


@pytest.mark.parametrize("make", [llama, lambda: toys.causal_lm("olmo2", **SIZES)], ids=["fused", "modules"])
def test_the_user_gets_an_ordinary_cache_and_keeps_what_they_held(make):
    target, cache = make(), tf.DynamicCache()
    draft = toys.perturbed(target, 0.02)
    ids = speculative(target, draft, **toys.prompts(), **{CACHE: cache})
    held = cache.layers[0].keys
    assert held.is_contiguous() and held.untyped_storage().nbytes() == held.nbytes
    before = held.clone()
    cache.crop(-10)
    ids = torch.cat([ids[:, :-10], ids[:, :4]], 1)
    inputs = dict(input_ids=ids, attention_mask=torch.ones_like(ids))
    assert torch.equal(speculative(target, draft, **inputs, **{CACHE: cache}), plain(target, **inputs))
    assert torch.equal(held, before)
