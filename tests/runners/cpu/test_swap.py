import copy
import inspect
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from hf_specsample.kernels import linear
from hf_specsample.runners.cpu import swap

from ... import toys
from ...kernels.samples import llama
from ...oracle import COUPLED, SAMPLED, assert_same

WIDE = dict(hidden_size=256, intermediate_size=300, initializer_range=0.08)


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_generate_uses_the_targets_own_weights_and_leaves_no_trace(kind, products):
    target, draft = toys.pair(kind, noise=0.01, **WIDE)
    assert_same(target, draft, config=COUPLED | dict(fast_kernels=False), **toys.prompts(3, 5), **SAMPLED)
    assert not products
    assert_same(target, draft, **toys.prompts(3, 5), **SAMPLED)
    used = {matrix.weight for _, matrix in products}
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


def test_own_state_and_signatures_are_as_without_the_swaps():
    model = llama()
    before = [(dict(vars(module)), inspect.signature(module.forward)) for module in model.modules()]
    with swap.fast_kernels([model]):
        assert "forward" in vars(model.model.layers[0].mlp.up_proj)
        assert [(swap.own_state(module), inspect.signature(module.forward)) for module in model.modules()] == before
    assert [vars(module) for module in model.modules()] == [state for state, _ in before]


@pytest.mark.parametrize("how", ["forward", "in place", "a layer"])
@torch.no_grad()
def test_a_compiled_model_is_not_compiled_again(how):
    torch.compiler.reset()
    model, inputs, graphs = llama(num_hidden_layers=1), toys.prompts() | dict(use_cache=False), []
    options = dict(backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
    if how == "forward":
        model.forward = torch.compile(model.forward, **options)
    else:
        (model if how == "in place" else model.model.layers[0]).compile(**options)
    expected = model(**inputs).logits
    with swap.fast_kernels([model]):
        assert torch.equal(model(**inputs).logits, expected)
    assert len(graphs) == 1
