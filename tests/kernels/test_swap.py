import copy
import pickle
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from hf_specsample.kernels import faults, linear, swap

from .. import toys
from ..oracle import COUPLED, SAMPLED, assert_same

WIDE = dict(hidden_size=256, intermediate_size=300, initializer_range=0.08)


@pytest.fixture
def products(monkeypatch):
    """The kernel's calls."""
    calls, product = [], linear.product
    monkeypatch.setattr(linear, "product", lambda *operands: calls.append(operands) or product(*operands))
    return calls


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_generate_uses_the_targets_own_weights_and_leaves_no_trace(kind, products):
    target, draft = toys.pair(kind, noise=0.01, **WIDE)
    assert_same(target, draft, config=COUPLED | dict(fast_kernels=False), **toys.prompts(3, 5), **SAMPLED)
    assert not products
    assert_same(target, draft, **toys.prompts(3, 5), **SAMPLED)
    used = {weight for _, weight, _, _ in products}
    assert used & set(target.parameters()) and used <= {*target.parameters(), *draft.parameters()}
    assert not any("forward" in vars(module) for model in (target, draft) for module in model.modules())


def test_offloaded_layers_use_the_kernel(products, tmp_path):
    import accelerate

    target, draft = toys.pair(noise=0.01, **WIDE)
    accelerate.disk_offload(target, tmp_path, execution_device=torch.device("cpu"))
    before = [vars(module).get("_old_forward") for module in target.modules()]
    assert_same(target, None, config=dict(draft_length=0), gains=False, **toys.prompts(), **SAMPLED)
    assert products and [vars(module).get("_old_forward") for module in target.modules()] == before
    assert_same(target, draft, **toys.prompts(), **SAMPLED)


def test_only_offloaded_weights_are_paged_in_first(products, monkeypatch, tmp_path):
    import accelerate

    paged_in = []
    monkeypatch.setattr(linear, "page_in", paged_in.append)
    resident, offloaded = (torch.nn.Sequential(torch.nn.Linear(256, width)) for width in (256, 300))
    accelerate.disk_offload(offloaded, tmp_path, execution_device=torch.device("cpu"))
    with swap.fast_kernels([resident, offloaded]), torch.no_grad():
        offloaded(resident(torch.ones(2, 256)))
    assert len(products) == 2 and [weight.shape for weight in paged_in] == [(300, 256)]


def test_it_stands_aside_wherever_it_might_differ(products):
    layer, inputs = torch.nn.Linear(256, 256), torch.ones(2, 256)
    with swap.fast_kernels([layer]):
        assert layer(inputs).requires_grad
        with torch.no_grad():
            with torch.autocast("cpu"):
                assert layer(inputs).dtype == torch.bfloat16
            with ThreadPoolExecutor(1) as other:
                other.submit(torch.no_grad()(layer), inputs).result()
            for wrong in (inputs[:, :100], inputs.bfloat16()):
                with pytest.raises(RuntimeError):
                    layer(wrong)
            layer.weight.data = layer.weight.data.T
            layer(inputs)
            assert not products
            layer.weight.data = layer.weight.data.T
            layer(inputs)
    assert len(products) == 1


@torch.no_grad()
def test_overlapping_calls_copies_and_other_peoples_replacements(products):
    layer, patched, inputs = torch.nn.Linear(256, 256), torch.nn.Linear(256, 256), torch.ones(256)
    patched.forward = torch.neg
    with swap.fast_kernels([layer, patched]):
        with swap.fast_kernels([layer]):
            copies = copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))
        expected = layer(inputs)
        assert torch.equal(patched(inputs), -inputs)
    assert len(products) == 1 and "forward" not in vars(layer) and patched.forward is torch.neg
    layer.weight.zero_()
    for twin in copies:
        assert vars(twin).keys() == vars(layer).keys()
        torch.testing.assert_close(twin(inputs), expected)


def test_without_numba_everything_works_and_one_hint_is_given(monkeypatch, recwarn, survived):
    monkeypatch.setitem(sys.modules, "numba", None)
    monkeypatch.setattr(faults, "_warned", set())
    assert_same(*toys.pair(noise=0.01, **WIDE), **toys.prompts(), **SAMPLED)
    assert sum("`cpu` extra" in str(warning.message) for warning in recwarn) == 1
