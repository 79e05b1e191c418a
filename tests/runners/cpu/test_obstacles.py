"""What keeps a target off the cpu runner: the reply is still plain `generate`'s, and `stats.runner` says why."""

import contextlib
import functools
import sys

import pytest
import torch
import transformers as tf
from transformers.models.llama import modeling_llama

import hf_specsample
from hf_specsample.runners.cpu import obstacles
from hf_specsample.sampling.distance import distance

from ... import families, toys
from ...kernels.samples import SIZES, llama
from ...oracle import COUPLED, GREEDY, plain, speculative
from .reading import RECORDED

TRUSTING = COUPLED | dict(trust_hooks=True)


def halved(function):
    return functools.wraps(function)(lambda *args, **kwargs: function(*args, **kwargs) / 2)


def halve_output(module, args, output):
    return output / 2 if type(module) is modeling_llama.LlamaMLP else None


CHANGES = {
    "hook": lambda layer, _: layer.mlp.register_forward_hook(halve_output),
    "pre-hook": lambda layer, _: layer.self_attn.o_proj.register_forward_pre_hook(lambda _, args: args[0] / 2),
    "hook on the layer": lambda layer, _: layer.register_forward_hook(lambda *args: args[2].roll(1, -1)),
    "global hook": lambda *_: torch.nn.modules.module.register_module_forward_hook(halve_output),
    "forward": lambda layer, _: setattr(layer.mlp, "forward", halved(layer.mlp.forward)),
    "part": lambda layer, _: setattr(layer.mlp, "act_fn", torch.nn.Tanh()),
    "weight": lambda layer, _: setattr(layer.mlp.up_proj.weight, "data", layer.mlp.up_proj.weight / 2),
    "weight in place": lambda layer, _: setattr(layer, "unused", layer.input_layernorm.weight.neg_().sum()),
    "class": lambda layer, patch: patch.setattr(type(layer.mlp), "forward", halved(type(layer.mlp).forward)),
    "function": lambda _, patch: patch.setattr(modeling_llama, "rotate_half", halved(modeling_llama.rotate_half)),
}


def logits_after(change, generate, *, at):
    """Of a reply from a model that has been used before. `change` comes before it, or once it has `at` columns."""
    model, kwargs = llama(), dict(toys.prompts(), **GREEDY, **RECORDED, max_new_tokens=10)
    before = generate(model, **kwargs)
    with contextlib.ExitStack() as hooks, pytest.MonkeyPatch.context() as patch:

        def apply():
            hooks.enter_context(CHANGES[change](model.model.layers[1], patch) or contextlib.nullcontext())

        def processor(ids, scores):
            if ids.shape[1] == at:
                apply()
            return scores

        with torch.no_grad():
            if at is None:
                apply()
            after = generate(model, **kwargs, logits_processor=[processor])
    return torch.stack(before.logits), torch.stack(after.logits)


@pytest.mark.filterwarnings("ignore:.*changed the target")
@pytest.mark.parametrize(
    "change, at", [(name, at) for name in CHANGES for at in (None, 10) if not (at and name in ("class", "function"))]
)
def test_a_users_change_inside_a_layer_still_acts(change, at):
    """A class or a function is looked at once a call, and all else before every pass."""
    draft = llama()
    ours = functools.partial(hf_specsample.generate, assistant_model=draft, speculative_config=TRUSTING)
    (before, actual), (_, expected) = (logits_after(change, generate, at=at) for generate in (ours, plain))
    assert distance(actual, expected) < 1e-4 and distance(before, expected) > 0.02


def runner_of(target, config=COUPLED, fallback=None, **kwargs):
    kwargs = dict(toys.prompts(), **GREEDY, **RECORDED, max_new_tokens=8) | kwargs
    expected = plain(target, **kwargs)
    actual = speculative(target, toys.causal_lm(), config=config, fallback=fallback, **kwargs)
    assert distance(torch.stack(actual.logits), torch.stack(expected.logits)) < 1e-4
    return actual.speculative_stats.runner


def own_forward():
    class Own(tf.LlamaForCausalLM):
        @functools.wraps(tf.LlamaForCausalLM.forward)
        def forward(self, *args, **kwargs):
            return super().forward(*args, **kwargs)

    return toys.seeded(lambda: Own(llama().config))


def changed(change):
    model = llama()
    change(model.model.layers[1])
    return model


def transpose_storage(layer):
    layer.mlp.up_proj.weight.data = layer.mlp.up_proj.weight.T.contiguous().T


def with_dora():
    return families.adapted(llama(), families.lora(use_dora=True))


OBSTACLES = {
    "too small to gain": toys.causal_lm,
    "do not know the layers of stablelm": lambda: toys.causal_lm("stablelm", **SIZES),
    "a forward or layer types of its own": own_forward,
    "has been replaced": lambda: changed(lambda layer: setattr(layer, "input_layernorm", torch.nn.LayerNorm(256))),
    "only SiLU and GELU": lambda: changed(lambda layer: setattr(layer.mlp, "act_fn", torch.nn.Tanh())),
    "another dtype than torch.float64": lambda: llama().double(),
    "a head size that is a multiple of 32": lambda: llama("phi3", head_dim=80, partial_rotary_factor=0.4),
    "32 numbers that RoPE turns": lambda: llama("phi3", partial_rotary_factor=0.25),
    "a multiple of 64 numbers": lambda: llama(intermediate_size=288),
    "replaced, adapted or quantised": with_dora,
    "weights that are contiguous": lambda: changed(transpose_storage),
}


@pytest.mark.parametrize("reason", OBSTACLES)
def test_an_obstacle_in_the_model_is_named(reason, fused_passes):
    runner = runner_of(OBSTACLES[reason]())
    assert runner.startswith("modules; not cpu: ") and reason in runner and not fused_passes


def test_adapters_static_caches_and_odd_sizes_still_get_the_products(fused_passes, products):
    static = dict(cache_implementation="static", config=dict(draft_length=0))
    for model, extra in [(with_dora(), {}), (llama(), static), (llama(intermediate_size=300), {})]:
        products.clear()
        assert "not cpu" in runner_of(model, **extra) and products
    assert not fused_passes


def test_switched_off_kernels_are_named():
    assert runner_of(llama(), COUPLED | dict(fast_kernels=False)) == "modules; not cpu: fast_kernels is False"


def test_autocast_is_named():
    target = llama()
    with torch.autocast("cpu", torch.bfloat16):
        speculative(target, llama(), **toys.prompts())
    assert "not cpu: autocast or gradients are on" in hf_specsample.last_stats(target).runner


@pytest.mark.filterwarnings("ignore:.*`cpu` extra")
def test_missing_numba_is_named(monkeypatch, survived):
    monkeypatch.setitem(sys.modules, "numba", None)
    assert runner_of(llama()) == f"modules; not cpu: {obstacles.UNAVAILABLE}"


@pytest.mark.parametrize("change", ["hook", "global hook", "forward"])
def test_a_hook_is_named_whether_or_not_it_is_trusted(change, fused_passes):
    target = llama()
    with CHANGES[change](target.model.layers[1], None) or contextlib.nullcontext():
        assert runner_of(target, TRUSTING) == "modules; not cpu: it has hooks, or a replaced forward"
        with pytest.warns(UserWarning, match="trust_hooks"):
            assert runner_of(target, fallback="trust_hooks").startswith("stock; not cpu or modules: there is a")
    assert not fused_passes


def test_the_runner_is_back_once_a_hook_is_gone():
    target = llama()
    assert runner_of(target) == "cpu"
    with target.model.layers[0].mlp.register_forward_hook(halve_output):
        assert runner_of(target, TRUSTING).startswith("modules")
    assert runner_of(target) == "cpu"


def test_the_callers_hidden_states_are_the_modules_own():
    target, kwargs = llama(), dict(toys.prompts(), **GREEDY, **RECORDED, output_hidden_states=True)
    actual = speculative(target, llama(), **kwargs)
    torch.testing.assert_close(actual.hidden_states, plain(target, **kwargs).hidden_states, atol=1e-4, rtol=1e-4)
    assert runner_of(target) == "cpu"  # transformers leaves hooks of its own behind


@pytest.mark.parametrize("change", ["class", "function"])
def test_patched_code_is_named(change, monkeypatch):
    target = llama()
    CHANGES[change](target.model.layers[1], monkeypatch)
    assert runner_of(target) == "modules; not cpu: its code has been compiled or patched"


def test_a_layer_whose_code_it_does_not_reproduce_is_found_out(monkeypatch):
    """As if a new release of transformers had changed it."""
    monkeypatch.setattr(modeling_llama.LlamaMLP, "forward", halved(modeling_llama.LlamaMLP.forward))
    monkeypatch.setattr("hf_specsample.runners.compat.is_upstream", lambda *_: True)
    assert runner_of(llama()).startswith("modules; not cpu: the target gives other logits")
