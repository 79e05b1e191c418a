"""The text is plain `generate`'s, and the copy guesses it well, for every kind of model and call."""

import threading
from unittest import mock

import peft
import pytest
import torch
import transformers as tf

import hf_specsample
from hf_specsample.drafters import own_copy
from hf_specsample.engine import drafting
from hf_specsample.notices import Unfit
from hf_specsample.runners.cpu.rounded import RoundedModel
from hf_specsample.runners.cpu.rounding import rounded_model
from hf_specsample.sampling.distance import distance

from ... import families, toys
from ...clocks import priced
from ...kernels import samples
from ...oracle import CACHE, GREEDY, REWINDS_EVERY_CACHE, SAMPLED, assert_same, both_modes, plain, speculative
from .helpers import SELF, SMALL, assert_drafts, llama


def drafted_logits(target, **kwargs):
    """Of every step of a call, with its rows one after another."""
    seen, draw = [], drafting.draw

    def recording(draft, logits):
        seen.append(logits.clone())
        draw(draft, torch.eye(logits.shape[1])[[5] * len(logits)])  # the same tokens whatever the logits

    with mock.patch.object(drafting, "draw", recording):
        speculative(target, None, config=SELF, max_new_tokens=6, **GREEDY, **kwargs)
    return torch.cat(seen)


@pytest.mark.parametrize("variant", samples.VARIANTS)
def test_the_fused_step_agrees_with_the_modules(variant, module_rounds):
    target, prompts = samples.llama(variant), toys.prompts(9, 3)
    fused = drafted_logits(target, **prompts)
    assert not module_rounds
    with mock.patch.object(own_copy, "on_cpu", side_effect=Unfit):
        through_modules = drafted_logits(target, **prompts)
    assert module_rounds and distance(fused, through_modules) < 0.02  # inputs near a tie round to other bytes


@both_modes
@pytest.mark.parametrize("lengths", [(7,), (4, 9, 6)], ids=["one", "batch"])
def test_a_llama_drafts_for_itself(mode, lengths, module_rounds):
    assert_drafts(llama(), **toys.prompts(*lengths), **mode)
    assert not module_rounds


@pytest.mark.parametrize("kind", [kind for kind in families.DECODERS if kind != "llama"])
def test_other_decoders(kind):
    if kind in ("lfm2", "qwen3_5_text", "mamba") and not REWINDS_EVERY_CACHE:
        pytest.skip("this transformers cannot rewind a recurrent state")
    target = families.decoder(kind)
    assert_drafts(target, **toys.prompts(), **SAMPLED)
    with mock.patch.object(RoundedModel, "_replace"):  # so rounding is all that sets the draft apart
        assert assert_drafts(target, **toys.prompts(), **SAMPLED).acceptance_rate == 1


def test_the_largest_logits_come_from_the_output_layers_own_weight():
    target, (states,) = llama(vocab_size=500), samples.noise((3, 1, 128))
    model, expected = rounded_model(target, bits=4), target.lm_head(states).topk(4)
    rough = model.view.lm_head(states).topk(4)
    with model.with_tables():
        actual = model.view.lm_head(states).topk(4)
    torch.testing.assert_close(actual, expected)
    assert not torch.allclose(rough.values, expected.values, atol=0.01)


@pytest.mark.parametrize(
    "make, inputs",
    [
        (families.t5, toys.prompts),
        (families.bart, toys.prompts),
        (families.whisper, families.audio),
        (lambda: families.llava()[0], families.picture),
    ],
    ids=["t5", "bart", "whisper", "llava"],
)
def test_models_with_an_encoder(make, inputs):
    assert_drafts(make(), **inputs(), **GREEDY)


@pytest.mark.parametrize("kind", ["llama", "gemma2"])
def test_a_prompt_of_embeddings(kind):
    target = toys.causal_lm(kind, **SMALL, head_dim=32)
    assert_drafts(target, inputs_embeds=target.get_input_embeddings()(toys.prompts()["input_ids"]), **GREEDY)


@pytest.mark.skipif(not REWINDS_EVERY_CACHE, reason="this transformers cannot rewind a static cache")
def test_a_static_cache():
    assert_drafts(llama(), **toys.prompts(4, 7), **GREEDY, cache_implementation="static")


def test_with_eager_attention_the_copy_stays_on_the_cpu_runner(module_rounds):
    target = llama()
    target.set_attn_implementation("eager")
    assert_drafts(target, **toys.prompts(), **GREEDY)
    assert not module_rounds


def test_compiled_layers_do_not_run_for_the_copy():
    target, passes = llama(), []
    target.model.layers[1] = torch.compile(target.model.layers[1], backend="eager")
    compiled, original = target.model.layers[1], type(target.model.layers[0]).forward

    def counting(layer, *args, **kwargs):
        passes.extend([None] * (layer is compiled._orig_mod))
        return original(layer, *args, **kwargs)

    with (
        torch.compiler.set_stance("force_eager"),  # the wrapper is what matters, and compiling is slow
        mock.patch.object(type(target.model.layers[0]), "forward", counting),
    ):
        assert_drafts(target, **toys.prompts(), **GREEDY)
        passes.clear()
        speculative(target, None, config=SELF, **toys.prompts())
    assert len(passes) == hf_specsample.last_stats(target).rounds


def test_a_draft_stops_at_the_end_of_the_reply():
    target, kwargs = llama(), dict(toys.prompts(), **GREEDY)
    end = plain(target, **kwargs)[0, 7 + 2].item()
    stats = assert_same(target, None, config=SELF | dict(draft_length=12), eos_token_id=end, seeds=(0,), **kwargs)
    assert (stats.new_tokens, stats.drafted) == (3, 2)


@pytest.mark.parametrize("rule", ["rejection", "block"])
def test_the_other_rules(rule):
    target = llama()
    speculative(target, None, config=SELF | dict(verification=rule), **toys.prompts(4, 7), **SAMPLED)
    stats = hf_specsample.last_stats(target)
    assert stats.verification == rule and stats.tokens_per_round > 1.5


def test_the_default_options_in_bfloat16_give_the_undrafted_logits():
    target = hf_specsample.enable(llama().bfloat16(), "self")
    kwargs = dict(input_ids=toys.prompts()["input_ids"], max_new_tokens=40, output_logits=True)
    expected = target.generate(**kwargs, return_dict_in_generate=True, speculative_config=dict(draft_length=0))
    with priced():
        actual = target.generate(**kwargs, return_dict_in_generate=True)
    assert torch.equal(torch.stack(actual.logits), torch.stack(expected.logits))
    assert actual.speculative_stats.fallback is None and actual.speculative_stats.tokens_per_round > 1.5


def test_autocast_leaves_the_caches_dtypes_as_they_were():
    target, kwargs = llama(), dict(toys.prompts(), **GREEDY, return_dict_in_generate=True)
    with torch.autocast("cpu", torch.bfloat16):
        expected, actual = plain(target, **kwargs), speculative(target, None, config=SELF, **kwargs)
    assert actual.speculative_stats.accepted
    for ours, theirs in zip(actual[CACHE].layers, expected[CACHE].layers, strict=True):
        assert (ours.keys.dtype, ours.values.dtype) == (theirs.keys.dtype, theirs.values.dtype)


@pytest.mark.parametrize(
    "config, is_fused",
    [
        (families.lora(rank=8), True),
        (families.lora(rank=8, use_dora=True), False),
        (peft.IA3Config(init_ia3_weights=False), False),
        (peft.PromptTuningConfig(num_virtual_tokens=3), False),
        (peft.PrefixTuningConfig(num_virtual_tokens=3), False),
    ],
    ids=["lora", "dora", "ia3", "prompt", "prefix"],
)
def test_adapters_are_part_of_the_draft(config, is_fused, module_rounds):
    base, prompts = llama(initializer_range=0.05), toys.prompts()
    if isinstance(config, peft.LoraConfig):
        config.lora_alpha = 16
    target = families.adapted(base, config)
    assert plain(target, **prompts).tolist() != plain(base, **prompts).tolist()
    assert assert_drafts(target, **prompts, **GREEDY).tokens_per_round > 2
    assert bool(module_rounds) != is_fused


def test_the_users_hooks_see_only_the_targets_passes():
    target, passes = llama(), []
    for module in (target, target.model.layers[0].mlp, target.lm_head):
        module.register_forward_hook(lambda *_: passes.append(None))
    for _ in range(2):  # the first call has the self-check's passes too
        passes.clear()
        speculative(target, None, config=SELF | dict(trust_hooks=True), **toys.prompts())
    stats = hf_specsample.last_stats(target)
    assert stats.accepted and len(passes) == 3 * stats.rounds


def test_threads_share_one_copy(roundings):
    target, texts = llama(), {}

    def call(seed):
        texts[seed] = speculative(target, None, config=SELF, **toys.prompts(seed=seed), **GREEDY).tolist()

    threads = [threading.Thread(target=call, args=(seed,)) for seed in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert texts == {seed: plain(target, **toys.prompts(seed=seed), **GREEDY).tolist() for seed in range(3)}
    assert len(roundings) == sum(isinstance(module, torch.nn.Linear) for module in target.modules())


def empty_cache(kind, config):
    return tf.StaticCache(config, max_cache_len=40) if kind == "static" else tf.DynamicCache(config=config)


def states_in(cache):
    names = ("keys", "values")
    return [getattr(layer, name).clone() for layer in cache.layers for name in names]


@pytest.mark.parametrize(
    "kind, settings, cache_kind",
    [
        ("llama", {}, "dynamic"),
        ("mistral", dict(sliding_window=5), "dynamic"),
        ("gemma2", dict(head_dim=32, sliding_window=5), "dynamic"),
        ("llama", {}, "static"),
    ],
)
def test_an_interrupted_draft_leaves_nothing_in_the_cache(kind, settings, cache_kind):
    if cache_kind == "static" and not REWINDS_EVERY_CACHE:
        pytest.skip("this transformers cannot rewind a static cache")
    target = toys.causal_lm(kind, **SMALL | settings)
    expected, actual = (empty_cache(cache_kind, target.config) for _ in range(2))
    speculative(target, None, config=SELF, **toys.prompts(), max_new_tokens=1, **{CACHE: expected})
    draw = drafting.draw

    def interrupted(draft, logits):
        draw(draft, logits)
        if draft.length == 3:
            raise KeyboardInterrupt

    with mock.patch.object(drafting, "draw", interrupted), pytest.raises(KeyboardInterrupt):
        speculative(target, None, config=SELF, **toys.prompts(), **{CACHE: actual})
    assert actual.get_seq_length() == expected.get_seq_length()
    assert all(torch.equal(*pair) for pair in zip(states_in(actual), states_in(expected), strict=True))


def test_a_second_turn_on_the_same_cache():
    target = llama()
    first = speculative(target, None, config=SELF, **toys.prompts(), **GREEDY, return_dict_in_generate=True)
    ids = torch.cat([first.sequences, toys.prompts(4)["input_ids"]], 1)
    actual = speculative(target, None, config=SELF, input_ids=ids, **GREEDY, **{CACHE: first[CACHE]})
    assert actual.tolist() == plain(target, input_ids=ids, **GREEDY).tolist()
    assert hf_specsample.last_stats(target).tokens_per_round > 1.5
