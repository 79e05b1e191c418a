"""A target that is offloaded from a GPU drafts with a 4-bit copy on it. bitsandbytes' CPU kernels stand in."""

import copy
from unittest import mock

import accelerate
import pytest
import torch

import hf_specsample
from hf_specsample.drafters import copy_obstacles
from hf_specsample.memory import memory_of
from hf_specsample.plugin.loading.budget import Budget, Footprint
from hf_specsample.runners.cuda import four_bits
from hf_specsample.runners.projections import projections_of

from ... import toys
from ...oracle import COUPLED, SAMPLED, assert_same

bnb = pytest.importorskip("bitsandbytes")
CALL = dict(config=COUPLED | dict(draft="self"), **toys.prompts(7, 4), **SAMPLED)
SIZES = dict(hidden_size=64, intermediate_size=128, initializer_range=0.1, attention_bias=True)


def offloaded():
    return accelerate.cpu_offload(toys.causal_lm(**SIZES), torch.device("cpu"))


def test_it_is_rounded_once_and_freed_by_disable(tapes):
    target = offloaded()
    with mock.patch.object(bnb.functional, "quantize_4bit", wraps=bnb.functional.quantize_4bit) as rounding:
        assert_same(target, None, **CALL)
    layers, held = projections_of(target), memory_of(target).copies
    assert rounding.call_count == len(layers)
    assert sum(packed.nbytes + state.absmax.nbytes for packed, state in held[4].matrices) == four_bits.size_of(layers)
    hf_specsample.disable(target)
    assert not held


def test_its_logits_are_those_of_the_rounded_weights():
    target, ids = toys.causal_lm(**SIZES), toys.prompts()["input_ids"]
    reference = copy.deepcopy(target)
    for projection in projections_of(reference):
        weight = projection.module.weight
        weight.data = bnb.functional.dequantize_4bit(*bnb.functional.quantize_4bit(weight.data, quant_type="nf4"))
    with torch.no_grad():
        torch.testing.assert_close(four_bits.rounded_model(target).view(ids).logits, reference(ids).logits)


@pytest.mark.filterwarnings("ignore:hf_specsample")
def test_a_resident_target_or_a_full_card_gets_none(tapes, monkeypatch):
    assert_same(toys.causal_lm(**SIZES), None, fallback="only for a target that is offloaded", **CALL)
    monkeypatch.setattr(copy_obstacles, "free_bytes", lambda _: 1000)
    assert_same(offloaded(), None, fallback="more than the memory that is free", **CALL)


@pytest.mark.parametrize(("cards", "device"), [({0: 60}, 0), ({0: 200}, None), ({0: 30, 1: 30}, None), ({}, "cpu")])
def test_a_memory_plan_keeps_room_for_it(monkeypatch, cards, device):
    monkeypatch.setattr("hf_specsample.plugin.loading.budget.get_max_memory", dict)
    budget, target = Budget(cards | {"cpu": 500}), Footprint(weights=100, largest_layer=10, cache=5)
    assert budget.for_a_copy(target) == device
    if device == 0:
        assert budget.place_copy(device, 28, target) is None
        assert budget.for_target("it", target) == {0: 60 - 28 - 5, "cpu": 500}
