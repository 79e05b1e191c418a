"""The verdict that a target may be scored in blocks holds for the model as it now is, and for the call at hand."""

import contextlib
from unittest import mock

import pytest
import torch
import transformers as tf
from torch import nn

from .. import families, toys
from ..clocks import priced
from ..oracle import CACHE, GREEDY, INEXACT, SAMPLED, assert_same, passes, plain, rewinds_every_cache, speculative

CALL = dict(seeds=[0], max_new_tokens=12, **toys.prompts(), **SAMPLED)


def mixed(states):
    """Each token gets a share of the others in its pass, so a block is not the same as single steps."""
    return states + states.mean(1, keepdim=True)


class Mixing(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, states):
        return mixed(self.inner(states))


def hook(model):
    return model.model.norm.register_forward_hook(lambda _, __, states: mixed(states))


def pre_hook(model):
    return model.model.layers[1].mlp.register_forward_pre_hook(lambda _, inputs: mixed(*inputs))


def global_hook(model):
    return nn.modules.module.register_module_forward_hook(
        lambda module, _, states: mixed(states) if module is model.model.norm else None
    )


def global_pre_hook(model):
    return nn.modules.module.register_module_forward_pre_hook(
        lambda module, inputs: mixed(*inputs) if module is model.model.norm else None
    )


def patched_forward(model):
    forward = model.model.norm.forward
    return mock.patch.object(model.model.norm, "forward", lambda states: mixed(forward(states)))


def patched_class(model):
    kind = type(model.model.layers[0].mlp)
    forward = kind.forward
    return mock.patch.object(kind, "forward", lambda self, states: mixed(forward(self, states)))


@contextlib.contextmanager
def replaced_module(model):
    model.model.norm = Mixing(model.model.norm)
    yield
    model.model.norm = model.model.norm.inner


@contextlib.contextmanager
def replaced_class(model):
    norm, kind = model.model.norm, type(model.model.norm)
    norm.__class__ = type("Other", (kind,), {"forward": lambda self, states: mixed(kind.forward(self, states))})
    yield
    norm.__class__ = kind


@pytest.mark.parametrize(
    "change",
    [hook, pre_hook, global_hook, global_pre_hook, patched_forward, patched_class, replaced_module, replaced_class],
)
def test_a_change_to_a_used_model_stops_speculation_for_as_long_as_it_lasts(change):
    target, draft = toys.pair(noise=0)
    assert_same(target, draft, **CALL)
    with change(target):
        assert not assert_same(target, draft, fallback=INEXACT, **CALL).drafted
    assert_same(target, draft, **CALL)


def test_a_hook_with_a_switch_is_judged_in_each_position():
    (target, draft), steering = toys.pair(noise=0), dict(on=False)
    target.model.norm.register_forward_hook(lambda _, __, states: mixed(states) if steering["on"] else states)
    for steering["on"] in (False, True, False):
        assert_same(target, draft, fallback=INEXACT if steering["on"] else None, **CALL)


def test_one_hook_in_place_of_another_is_judged_anew():
    target, draft = toys.pair(noise=0)
    for _ in range(2):
        with target.model.norm.register_forward_hook(lambda _, __, states: 1.1 * states):
            assert_same(target, draft, **CALL)
        with hook(target):
            assert_same(target, draft, fallback=INEXACT, **CALL)


def test_an_unchanged_model_is_checked_once():
    target, draft = toys.pair()
    with passes(target) as widths:
        first = speculative(target, draft, return_dict_in_generate=True, **toys.prompts(7)).speculative_stats
        assert len(widths) > first.rounds
        widths.clear()
        again = speculative(target, draft, return_dict_in_generate=True, **toys.prompts(9, seed=1)).speculative_stats
        assert len(widths) == again.rounds


def is_padded(arguments):
    mask = arguments.get("attention_mask")
    return isinstance(mask, torch.Tensor) and not mask.all()


def is_static(arguments):
    return isinstance(arguments.get(CACHE), tf.StaticCache)


STATIC = dict(cache_implementation="static")


@pytest.mark.parametrize(
    ("goes_wrong", "sound", "unsound"),
    [
        (is_padded, toys.prompts(7, 7), toys.prompts(4, 7)),
        (lambda arguments: not is_padded(arguments), toys.prompts(4, 7), toys.prompts(7, 7)),
        (lambda arguments: not arguments["use_cache"], {}, dict(use_cache=False)),
        pytest.param(is_static, {}, STATIC, marks=rewinds_every_cache),
        pytest.param(lambda arguments: not is_static(arguments), STATIC, {}, marks=rewinds_every_cache),
    ],
    ids=["padded", "unpadded", "no cache", "static", "dynamic"],
)
def test_the_check_is_of_the_kind_of_call_that_is_made(goes_wrong, sound, unsound):
    def spoil(module, args, kwargs, output):
        if goes_wrong(kwargs):
            output.last_hidden_state = mixed(output.last_hidden_state)

    target, draft = toys.pair(noise=0)
    target.model.register_forward_hook(spoil, with_kwargs=True)
    assert_same(target, draft, **CALL | sound)
    assert_same(target, draft, fallback=INEXACT, **CALL | unsound)
    assert_same(target, draft, **CALL | sound)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_a_leak_from_later_tokens_is_found_even_where_rounding_could_hide_it(dtype):
    target, draft = (model.to(dtype) for model in toys.pair(noise=0))
    leak = 2e-3 if dtype is torch.float32 else 4 * torch.finfo(dtype).eps
    target.model.norm.register_forward_hook(lambda _, __, states: states + leak * (states[:, -1:] - states))
    assert_same(target, draft, fallback=INEXACT, **CALL)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_routed_experts_are_not_taken_for_a_leak(dtype):
    """Other tokens in a pass change the sizes of the experts' products, and so the rounding."""
    target, draft = (model.to(dtype) for model in toys.pair("mixtral", noise=0, num_local_experts=4))
    output = speculative(target, draft, return_dict_in_generate=True, **toys.prompts(3, 7))
    assert output.speculative_stats.accepted


@rewinds_every_cache
@pytest.mark.parametrize("way", ["passed", "named", "used before"])
def test_the_check_makes_no_second_cache_of_the_calls_length(way, monkeypatch):
    (target, draft), length, caches = toys.pair(), 400, {}
    arguments = dict(STATIC, max_cache_len=length)
    if way == "passed":
        arguments = {CACHE: tf.StaticCache(target.config, length)}
    elif way == "used before":
        target.generation_config.update(**arguments)
        plain(target, **toys.prompts())
        arguments = {}

    def note(module, args, kwargs):
        caches[id(kwargs[CACHE])] = kwargs[CACHE]

    target.register_forward_pre_hook(note, with_kwargs=True)
    speculative(target, draft, **arguments, **toys.prompts())
    *others, longest = sorted(cache.layers[0].keys.shape[2] for cache in caches.values())
    assert longest == length and others and max(others) < 40


@rewinds_every_cache
@pytest.mark.parametrize("lengths", [(7,), (7, 7), (3, 7)], ids=["single", "unpadded", "padded"])
@pytest.mark.parametrize("kind", ["llama", "lfm2", "qwen3_5_text", "mamba"])
def test_rounds_that_draft_nothing_do_not_attend_to_a_static_caches_empty_slots(kind, lengths):
    target = families.decoder(kind)
    call = dict(max_new_tokens=10, return_dict_in_generate=True, output_logits=True, **toys.prompts(*lengths), **GREEDY)
    expected = plain(target, **{CACHE: tf.StaticCache(target.config, 64)}, **call)
    for draft, config in ((toys.perturbed(target), None), (None, dict(draft_length=3, lookup=True))):
        with priced(step=2.0):
            actual = speculative(target, draft, 0, config, **{CACHE: tf.StaticCache(target.config, 64)}, **call)
        assert actual.speculative_stats.rounds > 5
        torch.testing.assert_close(actual.logits, expected.logits, atol=1e-3, rtol=1e-3)
