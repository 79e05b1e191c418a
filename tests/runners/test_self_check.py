"""The verdict that a target may be scored in blocks holds for the model as it now is, and for the call at hand."""

import contextlib
import functools
import os
from unittest import mock

import accelerate
import pytest
import torch
import transformers as tf
from torch import nn
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.llama import modeling_llama

from .. import families, toys
from ..clocks import priced
from ..oracle import (
    CACHE,
    GREEDY,
    INEXACT,
    SAMPLED,
    TRUSTING,
    assert_same,
    passes,
    plain,
    rewinds_every_cache,
    runner_of,
    speculative,
)

CALL = dict(seeds=[0], config=TRUSTING, max_new_tokens=12, **toys.prompts(), **SAMPLED)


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


def patched_call(model):
    kind = type(model.model.norm)
    return mock.patch.object(kind, "__call__", lambda self, states: mixed(self.forward(states)))


def patched_function(model):
    rotate = modeling_llama.rotate_half
    return mock.patch.object(modeling_llama, "rotate_half", lambda states: rotate(states) + states.mean(2, True))


def patched_torch(model):
    silu = nn.functional.silu
    return mock.patch.object(nn.functional, "silu", lambda states, inplace=False: mixed(silu(states)))


class function_mode(torch.overrides.TorchFunctionMode):
    def __init__(self, model):
        super().__init__()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        return mixed(result) if function is nn.functional.silu else result


@contextlib.contextmanager
def registered_attention(model):
    sdpa = ALL_ATTENTION_FUNCTIONS["sdpa"]
    tf.AttentionInterface.register("sdpa", lambda *args, **kwargs: (mixed(sdpa(*args, **kwargs)[0]), None))
    try:
        yield
    finally:
        tf.AttentionInterface.register("sdpa", sdpa)


def patched_inputs(model):
    prepare = model.prepare_inputs_for_generation

    @functools.wraps(prepare)
    def with_the_last_token_changed(*args, **kwargs):
        inputs = prepare(*args, **kwargs)
        return inputs | dict(input_ids=nn.functional.pad(inputs["input_ids"][:, :-1], (0, 1), value=5))

    return mock.patch.object(model, "prepare_inputs_for_generation", with_the_last_token_changed)


def two_way_config(model):
    return mock.patch.object(model.config, "is_causal", False, create=True)


HOOKS = [hook, pre_hook, global_hook, global_pre_hook, function_mode]
PATCHES = [patched_forward, patched_class, patched_call, patched_function, patched_torch, patched_inputs]
REPLACEMENTS = [replaced_module, replaced_class, registered_attention, two_way_config]


@pytest.mark.parametrize("change", HOOKS + PATCHES + REPLACEMENTS)
def test_a_change_to_a_used_model_stops_speculation_for_as_long_as_it_lasts(change):
    target, draft = toys.pair(noise=0)
    assert_same(target, draft, **CALL)
    with change(target):
        assert not assert_same(target, draft, fallback=INEXACT, **CALL).drafted
    assert_same(target, draft, **CALL)


class Switched(Mixing):
    is_on = False

    def forward(self, states):
        return super().forward(states) if self.is_on else self.inner(states)


def test_a_module_with_a_switch_is_judged_in_each_position():
    target, draft = toys.pair(noise=0)
    target.model.norm = Switched(target.model.norm)
    for target.model.norm.is_on in (False, True, False):
        assert_same(target, draft, fallback=INEXACT if target.model.norm.is_on else None, **CALL)


class Gated(nn.Module):
    """As an adapter that starts at zero, it does nothing until it has been trained."""

    def __init__(self, inner, holder):
        super().__init__()
        self.inner, self.gate = inner, holder(torch.zeros(toys.SIZES["hidden_size"]))

    def forward(self, states):
        return self.inner(states + self.gate * states.mean(1, keepdim=True))


NEW_WEIGHTS = {
    "in place": lambda module, value: module.gate.detach().fill_(value),
    "through data": lambda module, value: module.gate.data.fill_(value),
    "new data": lambda module, value: setattr(module.gate, "data", torch.full_like(module.gate, value)),
}


@pytest.mark.parametrize("holder", [nn.Parameter, nn.Buffer, torch.clone], ids=["weight", "buffer", "attribute"])
@pytest.mark.parametrize("way", NEW_WEIGHTS)
def test_new_weights_in_a_users_module_are_judged_anew(way, holder):
    target, draft = toys.pair(noise=0)
    target.model.norm = Gated(target.model.norm, holder)
    for value in (0.0, 1.0, 0.0):
        NEW_WEIGHTS[way](target.model.norm, value)
        assert_same(target, draft, fallback=INEXACT if value else None, **CALL)


class Counting(nn.Module):
    def __init__(self, inner, acts):
        super().__init__()
        self.inner, self.acts, self.count = inner, acts, 0

    def forward(self, states):
        self.count += 1
        return self.inner(-states if self.acts(self.count) else states)


class Recording(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner, self.widths = inner, []

    def forward(self, states):
        self.widths.append(states.shape[1])
        return self.inner(states)


@pytest.mark.parametrize("acts", [lambda count: count <= 15, lambda count: count > 15], ids=["at first", "later"])
def test_a_module_that_counts_its_passes_decodes_plainly(acts, runner, sizes):
    (ours, draft), theirs = toys.pair(noise=0, **sizes), toys.causal_lm(**sizes)
    for model in (ours, theirs):
        model.model.norm = Counting(model.model.norm, acts)
    call = dict(max_new_tokens=24, **toys.prompts(), **SAMPLED)
    assert torch.equal(speculative(ours, draft, fallback="keeps state", **call), plain(theirs, **call))
    assert ours.model.norm.count == theirs.model.norm.count == 24


def test_a_module_that_records_its_passes_keeps_no_trace_of_the_check(runner, sizes):
    target, draft = toys.pair(noise=0, **sizes)
    target.model.norm = Recording(target.model.norm)
    speculative(target, draft, fallback="keeps state", max_new_tokens=9, **toys.prompts(7))
    assert target.model.norm.widths == [7] + [1] * 8


def test_one_hook_in_place_of_another_is_judged_anew():
    target, draft = toys.pair(noise=0)
    for _ in range(2):
        with target.model.norm.register_forward_hook(lambda _, __, states: 1.1 * states):
            assert_same(target, draft, **CALL)
        with hook(target):
            assert_same(target, draft, fallback=INEXACT, **CALL)


def test_an_unchanged_model_is_checked_once(runner, sizes):
    target, draft = toys.pair(**sizes)
    with passes(target) as widths:
        first = speculative(target, draft, return_dict_in_generate=True, **toys.prompts(7)).speculative_stats
        assert len(widths) > first.rounds
        widths.clear()
        again = speculative(target, draft, return_dict_in_generate=True, **toys.prompts(9, seed=1)).speculative_stats
        assert len(widths) == again.rounds
    assert runner_of(target) == runner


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
@pytest.mark.parametrize("runner", ["stock"], indirect=True)  # only there does a pass show the kind of its call
def test_the_check_is_of_the_kind_of_call_that_is_made(goes_wrong, sound, unsound, runner):
    def spoil(module, args, kwargs, output):
        if goes_wrong(kwargs):
            output.last_hidden_state = mixed(output.last_hidden_state)

    target, draft = toys.pair(noise=0)
    target.model.register_forward_hook(spoil, with_kwargs=True)
    assert_same(target, draft, **CALL | sound)
    assert_same(target, draft, fallback=INEXACT, **CALL | unsound)
    assert_same(target, draft, **CALL | sound)


def test_a_cache_of_the_callers_own_class_decodes_plainly():
    class Own(tf.DynamicCache):
        pass

    assert_same(*toys.pair(), fallback="Own cannot be checked", fresh=lambda: {CACHE: Own()}, **CALL)


@pytest.mark.parametrize("sizes", [{}, toys.WIDE], ids=["modules", "kernels"])
def test_the_check_gets_the_calls_own_options(sizes):
    target, draft = toys.pair(noise=0, **sizes)
    assert_same(target, draft, **CALL)
    assert_same(target, draft, fallback=INEXACT, is_causal=False, **CALL)
    assert_same(target, draft, **CALL)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_a_leak_from_later_tokens_is_found_even_where_rounding_could_hide_it(dtype):
    target, draft = (model.to(dtype) for model in toys.pair(noise=0))
    leak = 2e-3 if dtype is torch.float32 else 4 * torch.finfo(dtype).eps
    target.model.norm.register_forward_hook(lambda _, __, states: states + leak * (states[:, -1:] - states))
    assert_same(target, draft, fallback=INEXACT, **CALL)


class OffInWidePasses(nn.Module):
    """No token sees a later one, so only the size of the difference gives it away."""

    def __init__(self, inner, error):
        super().__init__()
        self.inner, self.error = inner, error

    def forward(self, states):
        return self.inner(states) * (1 + self.error * (states.shape[1] > 1))


@pytest.mark.parametrize("error", [0.05, 0.1])
def test_a_difference_beyond_the_rounding_of_bfloat16_is_refused(error, runner, sizes):
    target, draft = (model.bfloat16() for model in toys.pair(noise=0, **sizes | dict(initializer_range=0.05)))
    target.model.norm = OffInWidePasses(target.model.norm, error)
    speculative(target, draft, fallback=INEXACT, **toys.prompts())


@pytest.mark.parametrize(
    ("kind", "depth", "dtype"),
    [("llama", 8, torch.bfloat16), ("qwen3", 2, torch.bfloat16), ("gpt2", 4, torch.bfloat16), ("llama", 2, torch.half)],
    ids=str,
)
def test_honest_rounding_passes(kind, depth, dtype, runner, sizes):
    target = toys.causal_lm(kind, num_hidden_layers=depth, **sizes).to(dtype)
    output = speculative(
        target, toys.perturbed(target, 0), return_dict_in_generate=True, max_new_tokens=8, **toys.prompts(3, 7)
    )
    assert output.speculative_stats.accepted
    if runner != "cpu" or (kind != "gpt2" and dtype is torch.bfloat16):
        assert runner_of(target) == runner, output.speculative_stats.runner


@pytest.fixture
def accelerator():
    with mock.patch.dict(os.environ):
        yield accelerate.Accelerator(mixed_precision="bf16", cpu=True)
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)


def test_a_model_prepared_for_mixed_precision_speculates(accelerator, runner, sizes):
    target, draft = toys.pair(noise=0, **sizes)
    target = accelerator.prepare_model(target)
    assert "forward" in vars(target)
    assert speculative(target, draft, return_dict_in_generate=True, **toys.prompts()).speculative_stats.accepted


def test_a_call_under_autocast_speculates(runner, sizes):
    with torch.autocast("cpu", torch.bfloat16):
        output = speculative(*toys.pair(noise=0, **sizes), return_dict_in_generate=True, **toys.prompts())
    assert output.speculative_stats.accepted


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
    speculative(target, draft, config=TRUSTING, **arguments, **toys.prompts())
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


def test_a_model_that_takes_no_cache_is_checked_and_speculates():
    config = tf.OpenAIGPTConfig(vocab_size=toys.VOCAB, n_embd=32, n_layer=2, n_head=4)
    target = toys.seeded(lambda: tf.OpenAIGPTLMHeadModel(config))
    assert_same(target, toys.perturbed(target), **CALL)
