import gc
import weakref

import numpy as np
import pytest
import torch
import transformers as tf

from hf_specsample.drafters.draft_model import DraftModel, DraftOptions
from hf_specsample.kernels import int8
from hf_specsample.memory import memory_of
from hf_specsample.runners import compat
from hf_specsample.runners.texts import Excerpt, Text
from hf_specsample.sampling.distance import distance

from ... import families, toys
from ...kernels.samples import DTYPES, VARIANTS, llama
from ...oracle import CACHE, SAMPLED, assert_same, speculative


@pytest.fixture(autouse=True)
def any_size(monkeypatch):
    monkeypatch.setattr("hf_specsample.drafters.draft_model.SMALLEST", 0)
    monkeypatch.setattr("hf_specsample.kernels.stack._TOKENS_AT_ONCE", 64)
    monkeypatch.setattr("hf_specsample.runners.store._SPARE_SLOTS", 8)


def copy_of(draft):
    return memory_of(compat.base_model(draft)).copies.get(8)


def opened(draft):
    return DraftModel(draft, DraftOptions(depth=5, height=2, kernels=True, may_round=True))


@torch.no_grad()
def runner_of(model):
    return model.runner.partition(";")[0]


@torch.no_grad()
def gap(draft, runner="cpu"):
    """Between the draft's runner and its modules, over a padded prompt, steps, a rewind and a growing store."""
    prompt, model = toys.prompts(50, 7), opened(draft)
    assert runner_of(model) == runner and (copy_of(draft) is not None) == (runner == "cpu")
    texts = [Text(ids.tolist(), real.bool().numpy()) for ids, real in zip(*prompt.values(), strict=True)]
    ids = torch.cat([prompt["input_ids"], toys.prompts(100, 100, seed=1)["input_ids"]], 1)
    for text, row in zip(texts, ids, strict=True):
        text.tokens.extend(row[50:].tolist())

    def run(end, drafted=ids[:, :0]):
        return model.run(Excerpt(texts, np.array([end, end]), drafted)).logits

    logits = [run(50), run(51)]
    run(51, ids[:, -3:])
    model.keep(dict.fromkeys(texts, 51))
    logits += [run(53), run(150)]
    assert list(map(model.read, texts)) == [150, 150]
    mask = torch.nn.functional.pad(prompt["attention_mask"], (0, 100), value=1)
    expected = draft(input_ids=ids, attention_mask=mask, position_ids=(mask.cumsum(1) - 1).clamp(min=0)).logits
    return distance(torch.cat(logits, 1).float(), expected[:, [49, 50, 52, 149]].float())


@pytest.mark.parametrize("name", VARIANTS)
def test_the_copy_agrees_with_the_modules(name):
    # With all experts chosen, rounding cannot pick another. Gemma 4's scores have no scale, which shows it more.
    own = VARIANTS[name][1]
    chosen = dict.fromkeys(own.keys() & {"num_experts_per_tok", "top_k_experts"}, own.get("num_experts"))
    assert 1e-3 < gap(llama(name, **chosen)) < (0.15 if "gemma4" in name else 0.05)


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
def test_in_16_bits(dtype):
    assert gap(llama().to(dtype)) < 0.07


def test_a_dtype_without_kernels_runs_on_its_modules():
    assert gap(llama().double(), "modules") < 1e-4


def test_it_follows_weights_and_adapters_and_rounds_only_what_has_changed(monkeypatch):
    draft, done, round_into = families.adapted(llama()), [], int8.round_into
    monkeypatch.setattr(int8, "round_into", lambda *args: done.append(None) or round_into(*args))

    def roundings():
        done.clear()
        assert gap(draft) < 0.08
        return len(done)

    assert [roundings(), roundings()] == [15, 0]
    draft.get_base_model().model.norm.weight.data.neg_()
    assert roundings() == 0
    draft.get_base_model().lm_head.weight.data.neg_()
    assert roundings() == 1
    with draft.disable_adapter():
        assert roundings() == 14
    draft.merge_adapter()
    assert roundings() == 14


def test_it_is_freed_with_the_model():
    draft = llama()
    speculative(llama(), draft, **toys.prompts())
    codes = weakref.ref(copy_of(draft).matrices[0].weight)
    del draft
    gc.collect()
    assert codes() is None


def test_a_draft_that_it_does_not_reproduce_gets_no_copy():
    altered, hooked, patched, watched = llama(), llama(), llama(), llama()
    altered.model.layers[0].mlp.act_fn = torch.nn.Sigmoid()
    hooked.lm_head.register_forward_hook(lambda *_: None)
    patched.model.norm.forward = patched.model.norm.forward
    for draft in (altered, hooked, patched, llama(intermediate_size=300), toys.causal_lm("gpt2")):
        assert runner_of(opened(draft)) != "cpu" and copy_of(draft) is None
    assert runner_of(opened(hooked)) == "stock"
    with torch.nn.modules.module.register_module_forward_hook(lambda *_: None):
        assert runner_of(opened(watched)) == "stock" and copy_of(watched) is None
    assert_same(altered, toys.perturbed(altered, 0), **toys.prompts(), **SAMPLED)


def test_it_drafts_for_batches_and_across_chat_turns():
    target, draft = llama(), llama().bfloat16()
    assert assert_same(target, draft, **toys.prompts(3, 8), **SAMPLED).acceptance_rate > 0.8
    assert copy_of(draft) is not None
    ids, cache = toys.prompts()["input_ids"], tf.DynamicCache()
    for _ in range(3):
        kwargs = dict(input_ids=ids, attention_mask=torch.ones_like(ids), return_dict_in_generate=True)
        output = speculative(target, draft, **{CACHE: cache}, **kwargs, **SAMPLED)
        assert output.speculative_stats.acceptance_rate > 0.7
        ids = torch.cat([output.sequences, ids[:, :3]], 1)
