import pytest
import torch
import transformers as tf

import hf_specsample

from ... import toys
from ...kernels.samples import SIZES, llama
from ...oracle import CACHE, plain, speculative


@pytest.mark.parametrize("runner", ["cpu", "modules"])
def test_the_user_gets_an_ordinary_cache_and_keeps_what_they_held(runner):
    target, cache = llama() if runner == "cpu" else toys.causal_lm("stablelm", **SIZES), tf.DynamicCache()
    draft = toys.perturbed(target, 0.02)
    ids = speculative(target, draft, **toys.prompts(), **{CACHE: cache})
    assert hf_specsample.last_stats(target).runner.startswith(runner)
    held = cache.layers[0].keys
    assert held.is_contiguous() and held.untyped_storage().nbytes() == held.nbytes
    before = held.clone()
    cache.crop(-10)
    ids = torch.cat([ids[:, :-10], ids[:, :4]], 1)
    inputs = dict(input_ids=ids, attention_mask=torch.ones_like(ids))
    assert torch.equal(speculative(target, draft, **inputs, **{CACHE: cache}), plain(target, **inputs))
    assert torch.equal(held, before)
