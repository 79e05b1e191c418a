"""Targets and drafts of every kind."""

import copy

import peft
import pytest
import torch
import transformers as tf

import hf_specsample

from .. import families, toys
from ..oracle import GREEDY, SAMPLED, TRUSTING, assert_same, both_modes, plain, speculative


def narrowed(model, rows):
    model = copy.deepcopy(model)
    model.resize_token_embeddings(rows)
    return model


@both_modes
@pytest.mark.parametrize("rows", [(96, 80), (80, 96)])
def test_vocabularies_padded_either_way(rows, mode):
    target, draft = map(narrowed, toys.pair(noise=0.02), rows)
    assert_same(target, draft, max_new_tokens=40, **toys.prompts(), **mode)


@pytest.mark.parametrize("prompt", [4, 30])
def test_a_draft_with_a_shorter_context_keeps_drafting(prompt):
    target, draft = toys.causal_lm("gpt2"), toys.causal_lm("gpt2", max_position_embeddings=12)
    stats = assert_same(target, draft, gains=False, max_new_tokens=40, **toys.prompts(2, prompt), **SAMPLED)
    assert stats.drafted > 150


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_a_draft_of_another_dtype(dtype):
    target, draft = toys.pair(noise=0)
    assert_same(target, draft.to(dtype), **toys.prompts(), **SAMPLED)


def test_a_draft_in_training_mode_drafts_without_dropout_and_stays_in_it():
    target, draft = toys.pair("gpt2", noise=0)
    assert assert_same(target, draft.train(), **toys.prompts(), **SAMPLED).acceptance_rate == 1
    assert all(module.training for module in draft.modules())


@pytest.mark.parametrize("rule", ["rejection", "block", "coupled"])
@pytest.mark.parametrize("fault", [lambda logits: logits * torch.nan, lambda logits: 1 / 0], ids=["nan", "raises"])
def test_a_broken_draft_warns_and_the_call_carries_on(fault, rule, survived):
    target, draft = toys.pair()
    draft.lm_head.register_forward_hook(lambda _, __, logits: fault(logits))
    config = dict(draft_length=3, verification=rule)
    with pytest.warns(UserWarning, match="the draft"):
        assert_same(target, draft, config=config, fallback="the draft", do_sample=True, top_k=1, **toys.prompts())


def test_a_drafts_own_generation_config_is_ignored_and_untouched():
    target, draft = toys.pair(noise=0)
    draft.generation_config.update(num_beams=3, stop_strings=["x"], cache_implementation="static", use_cache=False)
    before = draft.generation_config.to_dict()
    assert assert_same(target, draft, **toys.prompts(), **SAMPLED).acceptance_rate == 1
    assert draft.generation_config.to_dict() == before


@pytest.mark.parametrize(
    ("make", "inputs"),
    [
        (families.t5, dict(toys.prompts(4, 8), num_return_sequences=2, **SAMPLED)),
        (families.bart, dict(toys.prompts(4, 8), decoder_input_ids=torch.tensor([[1, 9], [1, 8]]), **SAMPLED)),
        (families.whisper, families.audio(2)),
    ],
    ids=["t5", "bart", "whisper"],
)
def test_encoder_decoders_run_each_encoder_once(make, inputs):
    target, runs = make(), []
    draft = toys.perturbed(target, 0)
    assert assert_same(target, draft, **inputs).acceptance_rate == 1
    assert_same(target, toys.perturbed(target, 0.03), **inputs)
    for model in (target, draft):
        model.get_encoder().register_forward_hook(lambda encoder, *_: runs.append(encoder))
    speculative(target, draft, config=TRUSTING, **inputs)
    assert runs == [target.get_encoder(), draft.get_encoder()]


def test_encoder_outputs_given_by_the_caller():
    target, ids = families.t5(), toys.prompts()["input_ids"]

    def fresh():
        return dict(encoder_outputs=target.get_encoder()(ids))

    assert_same(target, toys.perturbed(target, 0), fresh=fresh, **SAMPLED)


def test_a_decoder_only_draft_shares_whispers_encoder():
    target = families.whisper()
    draft = tf.WhisperForCausalLM(copy.deepcopy(target.config)).eval()
    draft.load_state_dict(target.state_dict(), strict=False)
    assert assert_same(target, draft, **families.audio()).acceptance_rate == 1


def test_vision_language_targets():
    target, text = families.llava()
    stats = assert_same(target, toys.perturbed(target, 0), num_return_sequences=2, **families.picture(), **SAMPLED)
    assert stats.acceptance_rate == 1
    stats = assert_same(target, narrowed(text, 90), gains=False, **families.picture(), **SAMPLED)
    assert stats.accepted


@pytest.mark.parametrize("with_ids", [False, True])
def test_inputs_embeds(with_ids):
    (target, draft), inputs = toys.pair(noise=0), toys.prompts(3, 5)
    inputs["inputs_embeds"] = target.get_input_embeddings()(inputs["input_ids"]).detach()
    if not with_ids:
        del inputs["input_ids"]
    assert assert_same(target, draft, **inputs, **SAMPLED).acceptance_rate == 1


def test_an_encoders_inputs_embeds():
    target, inputs = families.bart(), toys.prompts(3, 5)
    inputs["inputs_embeds"] = target.get_input_embeddings()(inputs.pop("input_ids")).detach()
    assert assert_same(target, toys.perturbed(target, 0), **inputs, **SAMPLED).acceptance_rate == 1


def test_blip_2_drafts_with_its_language_model():
    small = dict(hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2)
    parts = dict(vision_config=dict(image_size=4, patch_size=2, **small), qformer_config=small)
    text = toys.causal_lm("opt", ffn_dim=16, word_embed_proj_dim=32).config.to_dict()
    config = tf.Blip2Config(text_config=text, num_query_tokens=4, image_token_index=families.IMAGE, **parts)
    target = toys.seeded(lambda: tf.Blip2ForConditionalGeneration(config))
    assert_same(target, toys.perturbed(target, 0), **families.picture(), **SAMPLED)


def test_a_vision_draft_says_when_its_context_runs_out(survived):
    target, _ = families.llava()
    draft = toys.perturbed(target, 0)
    draft.config.text_config.max_position_embeddings = 16
    assert_same(target, draft, fallback="outgrown", **families.picture(), **SAMPLED)


@pytest.mark.parametrize("make", [toys.causal_lm, families.t5])
@pytest.mark.parametrize("kind", [peft.PromptTuningConfig, peft.PrefixTuningConfig, None])
def test_peft_on_both(kind, make):
    target, draft = (families.adapted(make(), kind and kind(num_virtual_tokens=3)) for _ in range(2))
    stats = assert_same(target, draft, **toys.prompts(4, 6), **SAMPLED)
    assert stats.acceptance_rate == 1 or (target.config.is_encoder_decoder and kind)


def test_switched_adapters():
    base = toys.causal_lm()
    target, texts = families.adapted(base), []
    toys.seeded(lambda: (target.add_adapter("other", families.lora(3)), target)[1])
    for name in ("default", "other"):
        target.set_adapter(name)
        assert assert_same(target, base, gains=False, **toys.prompts(), **GREEDY).drafted
        texts.append(plain(target, **toys.prompts()))
    assert not torch.equal(*texts)


def test_one_model_in_both_roles():
    tuned = families.adapted(toys.causal_lm())
    base = tuned.get_base_model()
    for target, draft in ((tuned, base), (base, tuned), (tuned, tuned)):
        assert_same(target, draft, **toys.prompts(3, 6), **SAMPLED)
    with tuned.disable_adapter():
        assert_same(base, tuned, **toys.prompts(), **SAMPLED)


class Int8Linear(torch.nn.Linear):
    def __init__(self, layer):
        torch.nn.Module.__init__(self)
        self.scale = layer.weight.detach().abs().max() / 127
        self.weight = torch.nn.Parameter((layer.weight / self.scale).round().to(torch.int8), requires_grad=False)

    def forward(self, inputs):
        return inputs @ (self.weight * self.scale).T


@pytest.mark.parametrize("role", [0, 1], ids=["target", "draft"])
def test_quantised_weights(role):
    pair = toys.pair(noise=0, intermediate_size=2048)
    for layer in pair[role].model.layers:
        layer.mlp.up_proj = Int8Linear(layer.mlp.up_proj)
    assert_same(*pair, **toys.prompts(), **SAMPLED)
    assert hf_specsample.last_stats(pair[0]).acceptance_rate > 0.7
