"""A wrong head only loses acceptance, so each kind's guesses are compared with those of transformers' own code."""

import copy
import json
from unittest import mock

import pytest
import safetensors.torch
import torch
import transformers as tf
from transformers.generation import candidate_generator as stock

import hf_specsample
from hf_specsample.engine import drafting
from hf_specsample.plugin.checkpoints.named import named_draft
from hf_specsample.runners import compat

from ...oracle import CACHE, plain
from ...toys import SIZES, prompts, seeded
from . import toys
from .watching import CLOSE, K, run, steered

INPUTS = prompts(9)
needs_qwen = pytest.mark.skipif(not compat.READS_DROPPED_MTP, reason="5.17 does not read Qwen's layers")


def stock_rounds(generator, target, text, **kwargs):
    """Stock's ids and logits for each round's draft. The target is shown `text`, but for every fifth column."""
    rounds, honest = [], generator.get_candidates

    def get_candidates(self, input_ids, *args, **options):
        ids, logits = honest(self, input_ids, *args, **options)
        if logits is not None:
            rounds.append((input_ids.shape[1], ids.clone(), logits))
            columns = torch.arange(input_ids.shape[1], min(ids.shape[1], text.shape[1]))
            if steers:
                ids[:, columns] = (text[:, columns] + (columns % 5 == 0)) % logits.shape[-1]
        return ids, logits

    steers = kwargs.pop("steers", True)
    with mock.patch.object(generator, "get_candidates", get_candidates):
        output = target.generate(**INPUTS, max_new_tokens=text.shape[1] - 9, **kwargs)
    assert output.tolist() == text.tolist()
    return rounds


def assert_same_guesses(pair, text, rounds, length):
    """Our rounds are steered as stock's were, and within each the head goes on from its own best tokens."""
    ours, honest = {}, drafting.draw

    def draw(draft, logits, graphs):
        ours.setdefault(start := int(draft.starts[0]), []).append(logits)
        honest(draft, logits, graphs)
        if draft.length == draft.planned:
            columns = torch.arange(start, start + draft.length)
            draft.tokens = (text[:, columns] + (columns % 5 == 0)) % logits.shape[-1]

    with mock.patch.object(drafting, "draw", draw):
        run(pair, dict(draft_length=length), **INPUTS, max_new_tokens=text.shape[1] - 9)
    compared = [(torch.stack(ours[start], 1), logits) for start, _, logits in rounds if start in ours]
    assert len(compared) >= max(len(rounds) - 1, 1)
    for actual, expected in compared:
        torch.testing.assert_close(actual, expected[:, : actual.shape[1]], **CLOSE)


@pytest.mark.parametrize(
    ("kind", "layers"),
    [
        ("glm4_moe", 1),
        ("deepseek_v3", 1),
        *(pytest.param(kind, 1, marks=needs_qwen) for kind in ("qwen3_5_text", "qwen3_5_moe_text", "qwen3_next")),
    ],
)
def test_mtp_over_many_rounds(kind, layers):
    target, made = toys.with_mtp(kind, layers)
    text = plain(target, **INPUTS, max_new_tokens=12)
    # Stock gets the layers as they were made, so our loading is checked too.
    with mock.patch.object(type(made), "from_pretrained", lambda *_, **__: made):
        rounds = stock_rounds(stock.MTPCandidateGenerator, toys.declared(target, layers), text, use_mtp=True)
    assert_same_guesses(toys.Pair(target, None), text, rounds, layers)


@needs_qwen
def test_mtp_in_a_vision_language_checkpoint(tmp_path):
    """As Qwen3.5 is published: the target's experts in one tensor, and the prediction layer's apart."""
    vision = dict(depth=1, hidden_size=16, intermediate_size=16, num_heads=2, out_hidden_size=32)
    config = tf.Qwen3_5MoeConfig(text_config=SIZES | toys.MTP_TARGETS["qwen3_5_moe_text"], vision_config=vision)
    target = seeded(lambda: tf.Qwen3_5MoeForConditionalGeneration(config))
    expected = first_guesses(target, toys.save_with_mtp(target, tmp_path))
    for kind in (tf.AutoModelForImageTextToText, tf.AutoModelForCausalLM):
        torch.testing.assert_close(first_guesses(kind.from_pretrained(tmp_path), None), expected, **CLOSE)


def test_several_mtp_layers():
    target, made = toys.with_mtp("deepseek_v3", layers=3)
    text = plain(target, **INPUTS, max_new_tokens=12)
    with mock.patch.object(type(made), "from_pretrained", lambda *_, **__: made):
        rounds = stock_rounds(stock.MTPCandidateGenerator, target, text, use_mtp=True, steers=False)
    with mock.patch.object(drafting, "draw", wraps=drafting.draw) as draw:
        run(toys.Pair(target, None), **INPUTS, max_new_tokens=12)
    ours = [call.args[1] for call in draw.call_args_list]
    torch.testing.assert_close(torch.stack(ours[:12], 1), torch.cat([logits for *_, logits in rounds[:4]], 1), **CLOSE)


def test_one_mtp_layer_goes_on_from_its_own_states():
    """Stock stops after one token. Its layer gives the next ones if its own states are put after the target's."""
    target, made = toys.with_mtp()
    text = plain(target, **INPUTS, max_new_tokens=6)
    with steered(text) as guesses:
        run(toys.Pair(target, None), **INPUTS, max_new_tokens=6)
    states, outputs = target(text[:, :9], output_hidden_states=True).hidden_states[-1], []
    made.layers[0].register_forward_hook(lambda _, __, output: outputs.append(output))
    for *_, actual in guesses[:K]:
        ids = text[:, 1 : states.shape[1] + 1]
        positions = torch.arange(1, ids.shape[1] + 1)[None]
        _, expected, _ = made(ids, states, torch.ones_like(ids), positions, compat.mtp_cache(made))
        torch.testing.assert_close(actual, expected[:, 0], **CLOSE)
        states = torch.cat([states, outputs[-1][:, -1:]], 1)


@pytest.mark.skipif(CACHE != "cache", reason="5.17 starts from the state of the prompt's first token")
@pytest.mark.parametrize(("family", "shared"), [("gemma4", 2), ("gemma4", 0), ("gemma4_unified", 0)])
def test_a_gemma4_assistant_in_the_first_round(family, shared):
    """After a rejection stock also shows it the rejected token's keys. test_rounds.py covers our later rounds."""
    target, head = toys.gemma4(family, shared)
    head.generation_config.num_assistant_tokens = K
    text = plain(target, **INPUTS, max_new_tokens=6)
    rounds = stock_rounds(stock.SinglePositionMultiTokenCandidateGenerator, target, text, assistant_model=head)
    assert_same_guesses(toys.Pair(target, head), text, rounds[:1], K)


def test_dflash_over_many_rounds():
    pair = toys.pair("dflash")
    text = plain(pair.target, **INPUTS, max_new_tokens=16)
    rounds = stock_rounds(stock.DFlashTokenCandidateGenerator, pair.target, text, **pair.arguments, **pair.stock)
    assert_same_guesses(pair, text, rounds, K)


def save_as_z_lab(head, folder, own=None, **settings):
    names = {"encoder.fc.weight": "fc.weight", "encoder.output_norm_enc.weight": "hidden_norm.weight"}
    tensors = {names.get(name, name): tensor for name, tensor in head.state_dict().items()}
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    config = head.config.to_dict() | dict(model_type="qwen3", architectures=["DFlashDraftModel"])
    config |= dict(auto_map={"AutoModel": "dflash.DFlashDraftModel"}, num_target_layers=toys.LAYERS)
    config["rope_theta"] = config.pop("rope_parameters")["rope_theta"]
    config["dflash_config"] = {name: config.pop(name) for name in ("mask_token_id", "target_layer_ids")} | (own or {})
    (folder / "config.json").write_text(json.dumps(config | settings))
    return str(folder)


def first_guesses(target, head):
    with steered(plain(target, **INPUTS, max_new_tokens=6)) as guesses:
        run(toys.Pair(target, head), **INPUTS, max_new_tokens=6)
    return torch.cat([logits for *_, logits in guesses[:K]])


def test_z_labs_layout_is_the_same_head(tmp_path):
    target, head = toys.llama(), toys.dflash()
    head.layers[0].self_attn.v_proj.bias = torch.nn.Parameter(torch.ones(16))
    own = dict(output_multiplier=2.0, final_logit_softcapping=3.0)
    loaded = named_draft(save_as_z_lab(head, tmp_path, own, is_causal=False), target)
    assert type(loaded) is tf.MuseGlimmerAssistantModel
    torch.testing.assert_close(first_guesses(target, loaded), (first_guesses(target, head) * 2 / 3).tanh() * 3)


@pytest.mark.parametrize(("kind", "is_causal"), [("sliding_attention", True), ("full_attention", False)])
def test_only_z_labs_sliding_layers_hide_later_guesses(tmp_path, kind, is_causal):
    target, head = toys.llama(), toys.dflash(layer_types=[kind] * 2)
    loaded = named_draft(save_as_z_lab(head, tmp_path), target)
    longer = copy.deepcopy(loaded)
    longer.config.block_size += 2
    assert torch.allclose(first_guesses(target, loaded), first_guesses(target, longer), **CLOSE) == is_causal
    assert hf_specsample.last_stats(target).accepted
