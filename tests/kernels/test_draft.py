import gc
import weakref

import pytest
import torch
import transformers as tf
from hf_specsample.kernels.draft import fused_draft

from hf_specsample.memory import memory_of
from hf_specsample.sampling.distance import distance

from .. import families, toys
from ..oracle import CACHE, SAMPLED, assert_same, speculative
from .samples import DTYPES, VARIANTS, llama


@pytest.fixture(autouse=True)
def any_size(monkeypatch):
    monkeypatch.setattr("hf_specsample.kernels.draft.SMALLEST", 0)
    monkeypatch.setattr("hf_specsample.kernels.int8_llama._ROWS_AT_ONCE", 64)


@torch.no_grad()
def gap(draft):
    """Between the fused step and the modules, over a padded prompt, steps, a rewind and a growing cache."""
    prompt = toys.prompts(50, 7)
    ids = torch.cat([prompt["input_ids"], toys.prompts(100, 100, seed=1)["input_ids"]], 1)
    text, mask = fused_draft(draft).text(), prompt["attention_mask"]
    logits = [text.read(ids[:, :50], mask), text.read(ids[:, :51], mask)]
    text.read(torch.cat([ids[:, :51], ids[:, -3:]], 1), mask)
    text.keep(51)
    logits += [text.read(ids[:, :53], mask), text.read(ids, mask)]
    assert text.length == 150
    mask = torch.nn.functional.pad(mask, (0, 100), value=1)
    expected = draft(input_ids=ids, attention_mask=mask, position_ids=(mask.cumsum(1) - 1).clamp(min=0)).logits
    return distance(torch.stack(logits, 1), expected[:, [49, 50, 52, 149]].float())


@pytest.mark.parametrize("name", VARIANTS)
def test_the_fused_step_agrees_with_the_modules(name):
    assert gap(llama(name)) < 0.05


@pytest.mark.parametrize("dtype", [*DTYPES[1:], torch.float64], ids=str)
def test_in_any_dtype(dtype):
    assert gap(llama().to(dtype)) < 0.07


def test_it_is_rebuilt_when_weights_or_adapters_change():
    draft = families.adapted(llama())

    def weights():
        assert gap(draft) < 0.08
        return fused_draft(draft)

    seen = [weights()]
    assert weights() is seen[0]
    draft.get_base_model().model.norm.weight.data.neg_()
    seen.append(weights())
    with draft.disable_adapter():
        seen.append(weights())
    draft.merge_adapter()
    seen.append(weights())
    assert len(set(seen)) == 4


def test_it_is_freed_with_the_model():
    draft = llama()
    speculative(llama(), draft, **toys.prompts())
    copy = weakref.ref(fused_draft(draft))
    del draft
    gc.collect()
    assert copy() is None


def test_a_draft_that_it_does_not_reproduce_takes_the_general_path():
    altered, hooked, patched = llama(), llama(), llama()
    altered.model.layers[0].mlp.act_fn = torch.nn.Sigmoid()
    hooked.lm_head.register_forward_hook(lambda *_: None)
    patched.model.norm.forward = patched.model.norm.forward
    for draft in (altered, hooked, patched, llama(intermediate_size=300), toys.causal_lm("gpt2")):
        assert fused_draft(draft) is None
    with torch.nn.modules.module.register_module_forward_hook(lambda *_: None):
        assert fused_draft(llama()) is None
    assert_same(altered, toys.perturbed(altered, 0), **toys.prompts(), **SAMPLED)


def test_it_drafts_for_batches_and_across_chat_turns():
    target, draft = llama(), llama().bfloat16()
    assert assert_same(target, draft, **toys.prompts(3, 8), **SAMPLED).acceptance_rate > 0.8
    assert memory_of(draft).kernels["int8"][1] is not None
    ids, cache = toys.prompts()["input_ids"], tf.DynamicCache()
    for _ in range(3):
        kwargs = dict(input_ids=ids, attention_mask=torch.ones_like(ids), return_dict_in_generate=True)
        output = speculative(target, draft, **{CACHE: cache}, **kwargs, **SAMPLED)
        assert output.speculative_stats.acceptance_rate > 0.7
        ids = torch.cat([output.sequences, ids[:, :3]], 1)
