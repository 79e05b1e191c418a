import gc
import weakref

import pytest
import torch
import transformers as tf

from hf_specsample.kernels.draft import fused_draft
from hf_specsample.memory import memory_of
from hf_specsample.models import fused
from hf_specsample.models.draft import DraftInputs, ModuleRunner
from hf_specsample.sampling.distance import distance

from .. import families, toys
from ..oracle import CACHE, SAMPLED, assert_same, speculative

SIZES = dict(hidden_size=64, intermediate_size=80, initializer_range=0.1)
LLAMA3 = dict(rope_type="llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, rope_theta=1e4)
VARIANTS = {
    "llama": ("llama", dict(rope_parameters=LLAMA3 | dict(original_max_position_embeddings=32), mlp_bias=True)),
    "tied": ("llama", dict(tie_word_embeddings=True, num_key_value_heads=4)),
    "mistral": ("mistral", dict(sliding_window=5)),
    "qwen2": ("qwen2", dict(use_sliding_window=True, sliding_window=5, max_window_layers=1)),
    "qwen3": ("qwen3", dict(head_dim=24)),
    "smollm3": ("smollm3", dict(no_rope_layers=[1, 0])),
}


@pytest.fixture(autouse=True)
def any_size(monkeypatch):
    monkeypatch.setattr("hf_specsample.kernels.draft.SMALLEST", 0)


def model_of(name="llama"):
    kind, settings = VARIANTS[name]
    model, generator = toys.causal_lm(kind, **SIZES | settings), torch.Generator().manual_seed(0)
    for weight in model.parameters():
        if weight.ndim == 1:  # biases start at 0 and norms at 1, which would hide a mistake
            weight.data += 0.2 * torch.randn(weight.shape, generator=generator)
    return model


@torch.no_grad()
def gap(draft):
    """Between the fused step and the modules, over a padded prompt, steps, a rewind and a growing cache."""
    prompt = toys.prompts(300, 7)
    ids = torch.cat([prompt["input_ids"], toys.prompts(220, 220, seed=1)["input_ids"]], 1)
    results = []
    for runner in (fused.fused_runner(draft, None), ModuleRunner(draft)):
        logits = [runner.open(ids[:, :300], DraftInputs(mask=prompt["attention_mask"]), 0)]
        logits += [runner.logits(ids[:, :301]), runner.logits(torch.cat([ids[:, :301], ids[:, -3:]], 1))]
        assert runner.rewind(301)
        results.append(torch.cat([*logits, runner.logits(ids[:, :303]), runner.logits(ids)]))
    return distance(*results)


@pytest.mark.parametrize("name", VARIANTS)
def test_the_fused_step_agrees_with_the_modules(name):
    assert gap(model_of(name)) < 0.04


def test_it_is_rebuilt_when_weights_or_adapters_change():
    draft = families.adapted(model_of())

    def weights():
        assert gap(draft) < 0.05
        return fused.fused_runner(draft, None).weights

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
    draft = model_of()
    speculative(model_of(), draft, **toys.prompts())
    copy = weakref.ref(fused_draft(draft))
    del draft
    gc.collect()
    assert copy() is None


def test_a_draft_that_it_does_not_reproduce_takes_the_general_path():
    altered, hooked = model_of(), model_of()
    altered.model.layers[0].mlp.act_fn = torch.nn.Sigmoid()
    hooked.lm_head.register_forward_hook(lambda *_: None)
    assert [fused.fused_runner(draft, None) for draft in (altered, hooked, toys.causal_lm("gpt2"))] == [None] * 3
    assert_same(altered, toys.perturbed(altered, 0), **toys.prompts(), **SAMPLED)


def test_it_drafts_for_batches_and_across_chat_turns():
    target, draft = model_of(), model_of().bfloat16()
    assert assert_same(target, draft, **toys.prompts(3, 8), **SAMPLED).acceptance_rate > 0.8
    assert memory_of(draft).kernels["int8"][1] is not None
    ids, cache = toys.prompts()["input_ids"], tf.DynamicCache()
    for _ in range(3):
        kwargs = dict(input_ids=ids, attention_mask=torch.ones_like(ids), return_dict_in_generate=True)
        output = speculative(target, draft, **{CACHE: cache}, **kwargs, **SAMPLED)
        assert output.speculative_stats.acceptance_rate > 0.7
        ids = torch.cat([output.sequences, ids[:, :3]], 1)
