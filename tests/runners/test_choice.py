"""`stats.runner` says what ran the target and why nothing faster did. Whichever it is, the text is plain's."""

import functools
import types
from unittest import mock

import numpy as np
import peft
import pytest
import torch
import transformers as tf

import hf_specsample
from hf_specsample.notices import Unfit
from hf_specsample.runners import choice, obstacles
from hf_specsample.runners.base import NO_TAPS, Prepared, Taps

from .. import families, toys
from ..oracle import CACHE, COUPLED, SAMPLED, assert_same, rewinds_every_cache

LONG = dict(rope_type="longrope", short_factor=[1.0] * 4, long_factor=[4.0] * 4, original_max_position_embeddings=16)


def runner_for(target, **call):
    """The target is its own draft, so that every pass is a wide one."""
    call = toys.prompts() | SAMPLED | call
    return assert_same(target, target, seeds=[0], gains=False, max_new_tokens=12, **call).runner


@pytest.fixture
def wide():
    pytest.importorskip("numba")
    return toys.causal_lm(**toys.WIDE)


def test_the_fastest_runner_needs_no_reason(wide):
    assert runner_for(wide) == "cpu"
    assert runner_for(wide, **toys.prompts(3, 7)) == "cpu"


def test_the_kernels_can_be_switched_off(wide):
    assert runner_for(wide, config=COUPLED | dict(fast_kernels=False)) == "modules; not cpu: fast_kernels is False"


def test_a_toy_is_left_to_its_modules():
    assert runner_for(toys.causal_lm()) == "modules; not cpu: the model is too small to gain"


def test_the_kernels_say_what_they_cannot_run(wide):
    assert runner_for(toys.causal_lm("gpt2", **toys.WIDE)) == (
        "modules; not cpu: the kernels do not know the layers of gpt2"
    )
    assert runner_for(families.adapted(wide)) == "cpu"
    assert runner_for(families.adapted(wide, families.lora(use_dora=True))) == (
        "modules; not cpu: a part of a layer has been replaced, adapted or quantised"
    )


def test_a_back_end_that_cannot_be_opened_is_passed_over(monkeypatch, survived):
    def broken(model, store):
        raise ImportError("no such library")

    monkeypatch.setattr(choice, "BACK_ENDS", (choice.MODULES._replace(name="new", open=broken), choice.MODULES))
    assert runner_for(toys.causal_lm()) == "modules; not new: opening it failed (ImportError: no such library)"


def test_what_is_unfit_only_in_one_self_check_is_not_remembered(monkeypatch):
    def checked_as(model, store):
        if is_short:
            raise Unfit("memory is short")
        return choice.on_modules(model, store)

    monkeypatch.setattr(choice, "BACK_ENDS", (choice.MODULES._replace(checked_as=checked_as),))
    target, is_short = toys.causal_lm(), True
    assert runner_for(target) == "stock; not modules: memory is short"
    is_short = False
    assert runner_for(target) == "modules"


def test_a_call_that_stock_generate_takes_has_no_runner():
    target, draft = toys.pair()
    hf_specsample.generate(target, assistant_model=draft, num_beams=2, max_new_tokens=3, **toys.prompts())
    assert hf_specsample.last_stats(target).runner is None


def test_a_model_that_fails_the_check_over_our_store_still_speculates():
    stats = assert_same(*toys.pair("bloom", noise=0), **toys.prompts(3, 7), **SAMPLED)
    assert stats.runner.startswith("stock; not cpu: ") and "; not modules: " in stats.runner


def with_own_inputs():
    model = toys.causal_lm()
    prepare = model.prepare_inputs_for_generation
    model.prepare_inputs_for_generation = functools.wraps(prepare)(lambda *args, **kwargs: prepare(*args, **kwargs))
    return model


def with_own_attention():
    tf.AttentionInterface.register("own", tf.AttentionInterface()["sdpa"])
    tf.AttentionMaskInterface.register("own", tf.AttentionMaskInterface()["sdpa"])
    model = toys.causal_lm()
    model.set_attn_implementation("own")
    return model


def with_remote_code():
    model = toys.causal_lm()
    model.is_remote_code = lambda: True
    return model


def masked(*mask):
    return dict(attention_mask=torch.tensor([mask]))


llama, mistral = toys.causal_lm, functools.partial(families.decoder, "mistral")
STOCK_ONLY = [
    ("it has an encoder", families.t5, {}),
    ("its cache holds more than keys and values", lambda: families.decoder("lfm2"), {}),
    ("does not use a plain DynamicCache", llama, dict(use_cache=False)),
    pytest.param("not use a plain DynamicCache", llama, dict(cache_implementation="static"), marks=rewinds_every_cache),
    ("more than their mask and positions", with_remote_code, {}),
    ("prepares its inputs in a way of its own", with_own_inputs, {}),
    ("its attention takes no mask", with_own_attention, {}),
    ("its adapters differ by row", lambda: families.adapted(llama()), dict(adapter_names=["default"])),
    ("its position encoding changes", lambda: llama(max_position_embeddings=64, rope_parameters=dict(LONG)), {}),
    ("the call passes output_hidden_states", llama, dict(return_dict_in_generate=True, output_hidden_states=True)),
    ("the call passes token_type_ids", lambda: llama("gpt2"), dict(token_type_ids=torch.ones(1, 7, dtype=int))),
    ("its mask has holes", mistral, masked(1, 1, 1, 1, 0, 1, 1)),
    ("its positions are not the count", llama, dict(position_ids=torch.arange(7)[None] * 2)),
]


@pytest.mark.parametrize(("reason", "make", "call"), STOCK_ONLY)
def test_what_only_the_stock_runner_can_take(reason, make, call):
    target, call = make(), toys.prompts() | dict(max_new_tokens=12) | call
    expected = target.generate(**call)
    draft = target.get_base_model() if isinstance(target, peft.PeftModel) else target
    actual = hf_specsample.generate(target, assistant_model=draft, speculative_config=COUPLED, **call)
    assert torch.equal(getattr(actual, "sequences", actual), getattr(expected, "sequences", expected))
    stats = hf_specsample.last_stats(target)
    assert stats.runner.startswith("stock; not cpu or modules: ") and reason in stats.runner
    assert stats.accepted and stats.fallback is None


def test_holes_need_no_stock_runner_without_a_window(runner, sizes):
    assert runner_for(llama(**sizes), **masked(0, 1, 0, 1, 0, 1, 1)).startswith(runner)


def test_padding_on_the_right_gives_plain_generates_text(runner, sizes):
    assert runner_for(llama(**sizes), **masked(1, 1, 1, 1, 1, 0, 0))


def test_virtual_tokens_need_the_stock_runner():
    target = families.adapted(llama(), peft.PromptTuningConfig(num_virtual_tokens=3))
    assert "its adapter adds virtual tokens" in runner_for(target)


def call_of(model, **kwargs):
    return Prepared(model, tf.GenerationConfig(), {CACHE: tf.DynamicCache(config=model.config)} | kwargs)


def test_obstacles_to_a_store_that_need_no_whole_call():
    model = llama()
    assert obstacles.to_a_store(call_of(model), NO_TAPS, 20) is None
    foreign = call_of(model, **{CACHE: tf.DynamicCache(config=mistral().config)})
    assert "other sliding windows" in obstacles.to_a_store(foreign, NO_TAPS, 20)
    assert obstacles.to_a_store(call_of(model), Taps((1,), dict(return_shared_kv_states=True)), 20) is None
    assert "arguments of its own" in obstacles.to_a_store(call_of(model), Taps((1,), dict(unknown=True)), 20)
    model.model.layers[0].compile(backend="eager")
    assert "sharded or compiled" in obstacles.to_a_store(call_of(model), NO_TAPS, 20)


@pytest.mark.parametrize("mask", [[1, 1, 0], [1, 1, 1, 1]], ids=["padded on the right", "too long"])
def test_a_mask_that_a_store_cannot_follow(mask):
    assert "its mask does not fit" in obstacles.in_inputs(llama(), masked(*mask), np.array([mask[:3]], bool))


def filled(model, cache):
    model(**toys.prompts(), **{CACHE: cache})
    return cache


@pytest.mark.parametrize(
    ("reason", "settings", "kwargs", "has_cache"),
    [
        ("names fixed positions", {}, dict(logits_to_keep=torch.tensor([-1])), True),
        ("need a pass for each token", dict(output_hidden_states=True), dict(use_cache=False), False),
        ("only speculated on for text ids", {}, dict(use_cache=False, pixel_values=torch.zeros(1)), False),
        ("together with use_cache=False", {}, dict(use_cache=False), True),
        ("keeps no cache", {}, {}, False),
        ("attentions are only cut out", dict(output_attentions=True), {}, True),
    ],
)
def test_calls_that_allow_no_draft(reason, settings, kwargs, has_cache):
    model = mistral()
    cache = filled(model, tf.DynamicCache(config=model.config))
    assert obstacles.in_call(call_of(model), cache) is None
    call = Prepared(model, tf.GenerationConfig(return_dict_in_generate=True, **settings), kwargs)
    assert reason in obstacles.in_call(call, cache if has_cache else None)


def test_caches_that_allow_no_draft():
    model = llama("gpt_neo", attention_types=[[["global", "local"], 1]], num_layers=2)
    assert "by the size of the pass" in obstacles.in_call(call_of(model), tf.StaticCache(model.config, 16))
    cache = filled(model, tf.DynamicCache())
    with mock.patch.object(cache, "offloading", True):
        assert "offloaded cache" in obstacles.in_call(call_of(model), cache)


def activate_lora(model):
    pre_hook = peft.tuners.lora.model._alora_offsets_pre_forward_hook
    model.lm_head.register_forward_pre_hook(functools.partial(pre_hook, alora_offsets=[2]), with_kwargs=True)


@pytest.mark.parametrize(
    ("reason", "change"),
    [
        ("experts drop tokens", lambda model: setattr(model.config, "expert_capacity", 4)),
        ("training mode", lambda model: model.train()),
        ("picks outliers", lambda model: setattr(model.lm_head, "state", types.SimpleNamespace(threshold=6.0))),
        ("activated LoRA", activate_lora),
    ],
)
def test_models_that_allow_no_draft(reason, change):
    model = llama(attention_dropout=0.1)
    assert obstacles.in_model(model) is None
    change(model)
    assert reason in obstacles.in_model(model)
