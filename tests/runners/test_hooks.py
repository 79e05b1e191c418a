"""No probe can clear a user's hook, so it gets the passes of plain `generate` and no others, unless it is trusted."""

import contextlib
import functools
import types
from unittest import mock

import pytest
import torch
from accelerate import hooks as accelerate_hooks
from torch import nn

import hf_specsample

from .. import families, toys
from ..oracle import SAMPLED, TRUSTING, assert_same, plain, runner_of, speculative

CALL = dict(seeds=[0], max_new_tokens=12, **toys.prompts(), **SAMPLED)
ADVICE = "trust_hooks=True"


def hook(module, change):
    return module.register_forward_hook(lambda _, __, states: change(states))


def pre_hook(module, change):
    return module.register_forward_pre_hook(lambda _, inputs: change(*inputs))


def global_hook(module, change):
    register = nn.modules.module.register_module_forward_hook
    return register(lambda other, _, states: change(states) if other is module else None)


def global_pre_hook(module, change):
    register = nn.modules.module.register_module_forward_pre_hook
    return register(lambda other, inputs: change(*inputs) if other is module else None)


def replaced_forward(module, change):
    forward = module.forward
    return mock.patch.object(module, "forward", lambda states: change(forward(states)))


def wrapped_forward(module, change):
    """`functools.wraps` gives it the name of transformers' module."""
    forward = module.forward
    return mock.patch.object(module, "forward", functools.wraps(forward)(lambda states: change(forward(states))))


def bound_forward(module, change):
    method = types.MethodType(lambda self, states: change(type(self).forward(self, states)), module)
    return mock.patch.object(module, "forward", method)


@contextlib.contextmanager
def accelerate_hook(module, change, append=False):
    class Own(accelerate_hooks.ModelHook):
        def post_forward(self, module, output):
            return change(output)

    accelerate_hooks.add_hook_to_module(module, Own(), append=append)
    yield
    accelerate_hooks.remove_hook_from_module(module)


def accelerate_hook_after_its_own(module, change):
    accelerate_hooks.add_hook_to_module(module, accelerate_hooks.AlignDevicesHook("cpu"))
    return accelerate_hook(module, change, append=True)


@contextlib.contextmanager
def forward_under_accelerates_hook(module, change):
    with replaced_forward(module, change):
        accelerate_hooks.add_hook_to_module(module, accelerate_hooks.AlignDevicesHook("cpu"))
        yield
        accelerate_hooks.remove_hook_from_module(module)


WAYS = [hook, pre_hook, global_hook, global_pre_hook, replaced_forward, wrapped_forward, bound_forward]
WAYS += [accelerate_hook, accelerate_hook_after_its_own, forward_under_accelerates_hook]
each_way = pytest.mark.parametrize(
    ("attach", "runner"),
    [(hook, "stock"), (hook, "modules"), (global_hook, "modules"), *((way, "cpu") for way in WAYS)],
    indirect=["runner"],
)


@each_way
def test_a_hook_that_acts_late_and_records_sees_plain_generates_passes_alone(attach, runner, sizes):
    target, draft = toys.pair(**sizes)
    speculative(target, draft, max_new_tokens=3, **toys.prompts())  # so that there is a finding to go stale
    call, records = dict(**toys.prompts(), **SAMPLED), ([], [])

    def steer(record, states):
        record.append(states)
        return -states if len(record) > 12 else states

    with attach(target.model.norm, functools.partial(steer, records[0])):
        expected = plain(target, **call)
    with attach(target.model.norm, functools.partial(steer, records[1])):
        assert torch.equal(speculative(target, draft, fallback=ADVICE, **call), expected)
    assert runner_of(target) == "stock"
    torch.testing.assert_close(records[1], records[0], atol=1e-3, rtol=1e-3)


def test_a_hook_that_acts_at_one_token_gives_plain_generates_text(runner, sizes):
    target, draft = toys.pair(noise=0, **sizes)
    unsteered = plain(target, **toys.prompts(), **SAMPLED)
    token = next(token for token in unsteered[0, 9:16] if token > 60)  # which no probe holds

    def steer(module, inputs, states):
        return -states if inputs[0][0, -1] == token else states

    target.get_input_embeddings().register_forward_hook(steer)
    assert not torch.equal(plain(target, **toys.prompts(), **SAMPLED), unsteered)
    assert not assert_same(target, draft, fallback="a hook on model.embed_tokens", **CALL).drafted


@each_way
def test_a_trusted_hook_is_speculated_through_and_never_skipped(attach, runner, sizes):
    target, draft = toys.pair(noise=0, **sizes)
    unhooked = plain(target, **toys.prompts(), **SAMPLED)
    with attach(target.model.layers[0].mlp, lambda states: 1.2 * states):
        assert not torch.equal(plain(target, **toys.prompts(), **SAMPLED), unhooked)
        assert_same(target, draft, config=TRUSTING, **CALL)
        assert runner_of(target) == ("stock" if runner == "stock" else "modules")
        assert_same(target, draft, fallback=ADVICE, **CALL)


def test_the_warning_names_the_module_and_the_way_back():
    target, draft = toys.pair()
    hook(target.model.layers[1].mlp, lambda states: states)
    with pytest.warns(UserWarning, match=rf"a hook on model\.layers\.1\.mlp.*{ADVICE}"):
        hf_specsample.generate(target, assistant_model=draft, max_new_tokens=6, **toys.prompts())


def test_a_hook_on_the_draft_runs_and_needs_no_trust(runner, sizes):
    (target, draft), seen = toys.pair(noise=0, **sizes), []
    hook(draft.model.layers[0].mlp, seen.append)
    stats = assert_same(target, draft, **CALL)
    assert len(seen) >= stats.drafted and runner_of(target) == runner


def test_accelerates_own_hooks_are_no_obstacle():
    target, draft = toys.pair(noise=0)
    for module in (target, *target.model.layers):
        for _ in range(2):
            accelerate_hooks.add_hook_to_module(module, accelerate_hooks.AlignDevicesHook("cpu"), append=True)
    assert_same(target, draft, **CALL)


def test_transformers_own_hooks_are_no_obstacle(runner, sizes):
    target, draft = toys.pair(noise=0, **sizes)
    target(**toys.prompts(), output_hidden_states=True)  # it leaves those that record them
    assert_same(target, draft, **CALL)
    assert runner_of(target) == runner


def test_the_hook_that_transformers_adds_for_training_is_no_obstacle():
    target, draft = toys.pair(noise=0)
    target.enable_input_require_grads()
    assert_same(target, draft, **CALL)


def test_torchs_own_hooks_are_no_obstacle():
    target, draft = toys.pair(noise=0)
    with pytest.warns(FutureWarning):
        nn.utils.weight_norm(target.model.layers[0].mlp.up_proj)
    assert_same(target, draft, **CALL)


def test_pefts_own_hooks_are_no_obstacle():
    target = families.adapted(toys.causal_lm())
    assert_same(target, toys.causal_lm(), adapter_names=["__base__"], **CALL)
