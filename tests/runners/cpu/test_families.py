"""Every family that the kernels know, against transformers' own modules, and in the call that users make."""

import copy

import accelerate
import numpy as np
import pytest
import torch
import transformers as tf

import hf_specsample
from hf_specsample.runners import compat
from hf_specsample.sampling.distance import distance

from ... import families, toys
from ...clocks import priced
from ...kernels.samples import DTYPES, VARIANTS, llama
from ...oracle import COUPLED, GREEDY, SAMPLED, assert_same, plain, rewinds_every_cache, speculative
from .reading import RECORDED, cpu_runner, logits_of

TODAYS = ["gemma2", "gemma3", "gemma4", "gemma4_moe", "phi3", "olmo3", "qwen3_moe", "qwen3_5", "qwen3_next"]
TODAYS = [name for name in TODAYS if name in VARIANTS]
SELF = COUPLED | dict(draft="self")
VOCAB = 256  # so that the output layer is large enough for the kernels


@rewinds_every_cache
def test_every_known_family_has_a_sample():
    decoders = [type(llama(name).get_decoder()).__module__.split(".")[2] for name in VARIANTS]
    assert set(decoders) == set(compat.FAMILIES)


@pytest.mark.parametrize("dtype", DTYPES[1:], ids=str)
@pytest.mark.parametrize("name", VARIANTS)
def test_in_16_bits_it_is_no_further_from_float32_than_the_modules(name, dtype, fused_passes):
    """By the median token, as rounding sends a few to other experts, on either side."""
    model, lengths = llama(name).to(dtype), (9, 7) * 12
    ours, theirs = (logits_of(model, [5, 6, 9], fast=fast, lengths=lengths) for fast in (True, False))
    exact = logits_of(model.float(), [9], fast=False, lengths=lengths)
    assert len(fused_passes) == 3 and (ours - exact).norm(dim=1).median() < 1.1 * (theirs - exact).norm(dim=1).median()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", ["llama", "qwen2", *TODAYS])
def test_a_token_gets_the_same_bits_in_any_block_and_on_any_number_of_threads(name, dtype):
    model = llama(name, vocab_size=VOCAB).to(dtype)
    torch.set_num_threads(1)
    expected = logits_of(model, range(70, 151))
    torch.set_num_threads(3)
    assert torch.equal(logits_of(model, [70, 135, 137, 144, 150]), expected)


def reply(target, draft, config, **kwargs):
    kwargs = dict(**toys.prompts(40, 9), **GREEDY, **RECORDED, max_new_tokens=60) | kwargs
    output = speculative(target, draft, config=config, **kwargs)
    assert output.speculative_stats.runner == "cpu"
    return torch.stack(output.logits)


@pytest.mark.parametrize("name", TODAYS)
def test_the_default_call_has_the_logits_of_single_steps_with_any_draft(name):
    target = llama(name, vocab_size=VOCAB).bfloat16()
    expected = reply(target, None, dict(draft_length=0))
    for draft, config in [
        (None, dict(draft="self")),
        (toys.perturbed(target, 0.02), {}),
        (target, dict(draft_length=40)),
    ]:
        with priced():
            assert torch.equal(reply(target, draft, config), expected)
        assert hf_specsample.last_stats(target).accepted > 10


@pytest.mark.parametrize("name", TODAYS)
def test_the_4_bit_copy_is_fused_too_and_the_text_is_plain(name, fused_passes):
    stats = assert_same(llama(name), None, config=SELF, seeds=[0], **toys.prompts(3, 9), **SAMPLED)
    weights = {stack.layers[0].mixer.output.matrix.weight.dtype for stack, *_ in fused_passes}
    assert stats.runner == "cpu" and weights == {torch.float32, torch.uint8}


def test_experts_that_the_kernels_do_not_fuse_still_have_a_4_bit_copy():
    target = toys.causal_lm("mixtral", **toys.WIDE, num_local_experts=4)
    assert assert_same(target, None, config=SELF, seeds=[0], **toys.prompts(), **SAMPLED).runner.startswith("modules")


def test_layers_that_keep_nothing_read_only_the_prompts_last_token(fused_passes):
    assert_same(llama("gemma4"), None, config=SELF, seeds=[0], **toys.prompts(30), **GREEDY)
    assert [len(places) for _, _, places in fused_passes if places[-1, 1] == 29] == [30, 1]


def _multimodal(name):
    text = llama(name).config
    tower = dict(hidden_size=16, intermediate_size=16, num_attention_heads=2)
    if name == "gemma3":  # only the class for text alone caps the logits
        text.final_logit_softcapping = 3.0
        vision = tower | dict(num_hidden_layers=1, image_size=4, patch_size=2)
        config = tf.Gemma3Config(text_config=text, vision_config=vision, mm_tokens_per_image=1, image_token_index=200)
    elif name == "gemma4":
        config = tf.Gemma4Config(text_config=text, image_token_id=200, audio_token_id=7)
    else:
        vision = dict(hidden_size=16, intermediate_size=16, num_heads=2, depth=1, out_hidden_size=256)
        config = tf.Qwen3_5Config(text_config=text, vision_config=vision, image_token_id=7)
    return toys.seeded(lambda: tf.AutoModelForImageTextToText.from_config(config))


@pytest.mark.parametrize("name", ["gemma3", "gemma4", pytest.param("qwen3_5", marks=rewinds_every_cache)])
def test_the_text_half_of_a_multimodal_model_with_a_placeholder_in_the_text(name):
    target, inputs = _multimodal(name), toys.prompts(12, 9)
    inputs["input_ids"][0, 5], inputs["input_ids"][1, 7] = target.config.image_token_id, 7
    expected = torch.stack(plain(target, **inputs, **GREEDY, **RECORDED).logits)
    assert distance(reply(target, None, SELF, **inputs, max_new_tokens=20), expected) < 1e-4


@pytest.mark.parametrize("rank", [2, 24])
@pytest.mark.parametrize("name", ["llama", "phi3", "gemma4", pytest.param("qwen3_5", marks=rewinds_every_cache)])
def test_a_lora_stays_fused_and_unmerged_as_it_is_switched_and_trained(name, rank):
    target = families.adapted(llama(name), families.lora(rank), name="first")
    toys.seeded(lambda: (target.add_adapter("second", families.lora(3)), target)[1])
    weights, inputs, seen = copy.deepcopy(target.state_dict()), dict(toys.prompts(9), max_new_tokens=8), []

    def check():
        seen.append(torch.stack(plain(target, **inputs, **GREEDY, **RECORDED).logits))
        assert distance(reply(target, None, SELF, **inputs), seen[-1]) < 1e-4
        assert all(distance(earlier, seen[-1]) > 0.01 for earlier in seen[:-1])

    check()
    with target.disable_adapter():
        check()
    target.base_model.set_adapter(["first", "second"])
    check()
    torch.testing.assert_close(target.state_dict(), weights, rtol=0, atol=0)
    for key, weight in target.named_parameters():
        weight.data *= -1 if "lora_B" in key else 1
    check()


@pytest.mark.parametrize("dtype", DTYPES[:2], ids=str)
def test_a_lora_of_either_dtype_on_16_bit_weights_rounds_as_peft_does(dtype):
    model = families.adapted(llama().bfloat16(), families.lora(16))
    for key, weight in model.named_parameters():
        weight.data = weight.data.to(dtype) if "lora_" in key else weight.data
    model = compat.base_model(model)
    ours, theirs = (logits_of(model, [40, 45, 80], fast=fast, lengths=(80,)) for fast in (True, False))
    assert torch.equal(logits_of(model, range(40, 81), lengths=(80,))[40:], ours[40:])
    exact = logits_of(model.float(), [80], fast=False, lengths=(80,))
    assert (ours - exact).norm() < 1.05 * (theirs - exact).norm()


@pytest.mark.parametrize("name", ["gemma4_moe", pytest.param("qwen3_next", marks=rewinds_every_cache)])
def test_offloaded_to_disk_it_runs_on_the_modules_with_a_4_bit_copy(name, tmp_path):
    expected = plain(llama(name), **toys.prompts(9, 4), **SAMPLED)
    target = accelerate.disk_offload(llama(name), tmp_path, execution_device="cpu")
    assert torch.equal(speculative(target, None, config=SELF, **toys.prompts(9, 4), **SAMPLED), expected)
    stats = hf_specsample.last_stats(target)
    assert stats.runner.startswith("modules") and stats.drafters["the 4-bit copy"]


@pytest.mark.parametrize("name", TODAYS)
def test_no_buffer_has_two_strides_which_would_let_threads_write_over_each_other(name):
    model = llama(name) if compat.routes_to_experts(llama(name)) else compat.base_model(families.adapted(llama(name)))
    steps = cpu_runner(model, 1)._stack._steps
    operands = np.concatenate([steps[part] for part in ("result", "source", "other", "extra")])
    used = np.unique(operands[operands["stride"] > 0][["buffer", "stride"]])
    assert len(used) == len(set(used["buffer"])) > 5


def test_a_merged_lora_that_is_switched_off_leaves_the_weights():
    target, inputs = families.adapted(llama()), dict(toys.prompts(9), **GREEDY)
    expected = plain(llama(), **inputs)
    for _ in range(2):  # the first call's self-check unmerges it too
        target.merge_adapter()
        with target.disable_adapter():
            assert torch.equal(speculative(target, llama(), **inputs), expected)


def test_a_cap_on_the_logits_is_not_guessed_for_another_familys_class():
    vision = tf.CLIPVisionConfig(hidden_size=16, intermediate_size=16, num_hidden_layers=2, num_attention_heads=2)
    config = tf.LlavaConfig(vision_config=vision, text_config=llama("gemma2", final_logit_softcapping=300.0).config)
    target = toys.seeded(lambda: tf.LlavaForConditionalGeneration(config))
    assert "whether it caps" in assert_same(target, target, seeds=[0], **toys.prompts(), **GREEDY).runner


def test_layers_past_the_configs_count_are_left_out():
    target = llama(num_hidden_layers=3)
    target.config.num_hidden_layers = 2
    assert assert_same(target, target, seeds=[0], **toys.prompts(), **GREEDY).runner == "cpu"


def test_an_early_exit_from_layers_that_share_keys_is_refused_by_name():
    with pytest.warns(UserWarning, match="cannot cut layers"):
        assert_same(
            llama("gemma4"), None, only_ours=dict(assistant_early_exit=2), fallback="cannot cut", **toys.prompts()
        )
