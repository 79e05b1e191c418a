"""Every way to name a head, and the one error that a wrong one gets."""

import gc
import json
import weakref

import pytest
import safetensors.torch
import torch
import transformers as tf

import hf_specsample
from hf_specsample import last_stats
from hf_specsample.runners import compat
from hf_specsample.tools.cli.main import main

from ... import families
from ...oracle import plain
from ...tools.serving.running import assert_served_with_drafts
from ...toys import prompts, tokenizer
from . import toys
from .test_eagle3_layouts import publish

INPUTS = dict(prompts(7), max_new_tokens=8)
FIXED = dict(draft_length=2)


def saved(kind, folder):
    """A target's folder, and the name of its head."""
    pair = toys.pair(kind)
    if pair.head is None:
        tokenizer().save_pretrained(pair.target.config.name_or_path)
        return pair.target.config.name_or_path, "mtp"
    pair.target.save_pretrained(folder / "target")
    tokenizer().save_pretrained(folder / "target")
    if kind == "eagle3":
        toys.save_eagle3(pair.head, folder / "head")
    else:
        pair.head.save_pretrained(folder / "head")
    return str(folder / "target"), str(folder / "head")


def assert_drafts(target, **kwargs):
    output = target.generate(**INPUTS, **kwargs)
    stats = last_stats(target)
    assert stats.drafted and stats.fallback is None
    assert output.tolist() == type(target).generate(target, **INPUTS, use_mtp=False).tolist()


every_kind = pytest.mark.parametrize("kind", ["eagle3", "mtp", "gemma4", "dflash"])


@every_kind
def test_by_load_pair_and_by_name(tmp_path, kind):
    folder, name = saved(kind, tmp_path)
    target, head, _ = hf_specsample.load_pair(folder, name)
    assert type(head) is type(toys.pair(kind).head)
    assert_drafts(target, assistant_model=head, speculative_config=FIXED, **toys.pair(kind).stock)
    assert_drafts(hf_specsample.enable(target, None), speculative_config=dict(FIXED, draft=name))
    assert_drafts(hf_specsample.enable(target, head or name, **FIXED))
    freed = weakref.ref(target)
    del target
    gc.collect()
    assert freed() is None


@every_kind
def test_by_bench(tmp_path, kind):
    folder, name = saved(kind, tmp_path)
    (tmp_path / "prompts.txt").write_text("one two\n", encoding="utf-8")
    flags = ["--target", folder, "--draft", name, "--prompts", tmp_path / "prompts.txt", "--json", tmp_path / "report"]
    flags += ["--modes", "plain", "--draft-length", 2, "--max-new-tokens", 8, "--repeats", 1]
    assert main(["bench", *map(str, flags)]) == 0
    mode = json.loads((tmp_path / "report").read_bytes())["modes"][-1]
    assert mode["matches_plain"] and mode["acceptance_rate"] is not None


@every_kind
def test_by_serve(tmp_path, kind):
    folder, name = saved(kind, tmp_path)
    assert_served_with_drafts("--target", folder, "--draft", name)


def test_a_hub_repository_whose_config_claims_a_plain_llama(tmp_path, monkeypatch):
    publish(toys.eagle3(), tmp_path, architectures=["LlamaForCausalLM"], file="pytorch_model.bin")
    cached_file = tf.utils.cached_file
    monkeypatch.setattr(tf.utils, "cached_file", lambda _, file: cached_file(tmp_path, file))
    assert_drafts(hf_specsample.enable(toys.llama(), "owner/head", **FIXED))


def test_the_measuring_processor_refuses_a_head():
    with pytest.raises(ValueError, match="hidden states"):
        hf_specsample.SpeculativeLogitsProcessor(toys.eagle3())


def test_use_mtp_is_transformers_name_for_the_draft():
    target = hf_specsample.enable(toys.with_mtp()[0], **FIXED)
    assert_drafts(target, use_mtp=True)
    assert_drafts(target, generation_config=tf.GenerationConfig(use_mtp=True, pad_token_id=0))
    with pytest.raises(ValueError, match="use_mtp=True contradicts the draft 'self'"):
        target.generate(**INPUTS, use_mtp=True, speculative_config=dict(draft="self"))
    with pytest.warns(UserWarning, match="beam search"):
        beams = target.generate(**INPUTS, use_mtp=True, num_beams=2)
    assert beams.tolist() == type(target).generate(target, **INPUTS, num_beams=2).tolist()
    hf_specsample.enable(target, "mtp", **FIXED)
    with pytest.warns(UserWarning, match="there is no draft"):
        target.generate(**INPUTS, use_mtp=False)
    hf_specsample.enable(target, None).generation_config.use_mtp = True
    assert_drafts(target, num_assistant_tokens=2)


@pytest.mark.filterwarnings("error")
def test_auto_takes_the_prediction_layers_with_no_download(monkeypatch):
    target, cached_file = toys.with_mtp()[0], tf.utils.cached_file
    monkeypatch.setattr(
        tf.utils, "cached_file", lambda *names, local_files_only: cached_file(*names, local_files_only=local_files_only)
    )
    assert_drafts(hf_specsample.enable(target, **FIXED))
    assert "the 4-bit copy" not in last_stats(target).drafters | last_stats(target).unused
    assert_drafts(target, use_mtp=False)
    assert "multi-token prediction" not in last_stats(target).drafters | last_stats(target).unused


@pytest.mark.filterwarnings("error")
def test_auto_does_without_layers_that_were_not_saved(tmp_path):
    toys.with_mtp()[0].save_pretrained(tmp_path)
    target = hf_specsample.enable(tf.AutoModelForCausalLM.from_pretrained(tmp_path))
    assert target.generate(**INPUTS).tolist() == type(target).generate(target, **INPUTS).tolist()
    assert last_stats(target).fallback is None and "lacks weights" in str(last_stats(target))


def test_mtp_leaves_the_target_as_it_was():
    rope = dict(rope_type="dynamic", factor=2.0, rope_theta=100.0)
    target, _ = toys.with_mtp(rope_parameters=rope, max_position_embeddings=14)
    before, frequencies = target.config.to_dict(), target.model.rotary_emb.inv_freq.clone()
    hf_specsample.generate(
        target, **prompts(7), max_new_tokens=7, use_mtp=True, speculative_config=dict(draft_length=5)
    )
    assert last_stats(target).drafted
    assert target.config.to_dict() == before
    assert torch.equal(target.model.rotary_emb.inv_freq, frequencies)


@pytest.mark.parametrize(
    ("head", "target", "cause"),
    [
        (toys.eagle3, lambda: toys.llama(hidden_size=64), "hidden states of size 32, and this target's are of size 64"),
        (toys.eagle3, lambda: toys.llama(vocab_size=128), "vocabulary of 96 tokens, and this target has 128"),
        (toys.eagle3, lambda: toys.llama(num_hidden_layers=2), r"states \[1, 2, 3\], and this target has 2 layers"),
        (toys.eagle3, families.t5, "decoder-only"),
        (toys.dflash, lambda: toys.llama(hidden_size=64), "hidden states of size 32"),
        (lambda: toys.dflash(mask_token_id=500), toys.llama, "its mask token is 500"),
        (lambda: toys.pair("gemma4").head, toys.llama, "this target is a llama"),
    ],
)
def test_a_head_for_another_target_is_refused(head, target, cause):
    with pytest.raises(ValueError, match=f"made for another target: .*{cause}"):
        hf_specsample.generate(target(), assistant_model=head(), **INPUTS)


def test_load_pair_refuses_it_before_reading_the_target(tmp_path):
    folder, _ = saved("eagle3", tmp_path)
    (tmp_path / "target" / "model.safetensors").unlink()
    with pytest.raises(ValueError, match="made for another target"):
        hf_specsample.load_pair(folder, toys.save_eagle3(toys.eagle3(taps=(1, 2, 9)), tmp_path / "other"))
    with pytest.raises(ValueError, match="has no multi-token prediction layers"):
        hf_specsample.load_pair(folder, "mtp")


def without(*names):
    return lambda tensors, _: [tensors.pop(name) for name in names]


@pytest.mark.parametrize(
    ("kind", "spoil", "cause"),
    [
        ("eagle3", without("norm.weight"), "lacks weights: norm.weight"),
        ("eagle3", without("d2t"), "lacks weights: d2t"),
        ("eagle3", without("layers.0.hidden_norm.weight"), "unknown layout.*EAGLE-1"),
        ("eagle3", lambda tensors, _: tensors.update(mask_hidden=torch.ones(2)), "unknown layout.*mask_hidden"),
        ("eagle3", lambda tensors, _: tensors["d2t"].add_(90), "d2t .* does not hold offsets"),
        ("eagle3", lambda _, config: config["transformer_layer_config"].update(head_dim=4), "do not fit its config"),
        ("eagle3", lambda _, config: config["transformer_layer_config"].pop("hidden_size"), "gives no hidden_size"),
        ("eagle3", lambda _, config: config.update(eagle_aux_hidden_state_layer_ids=[1]), "reads 3 .* names 1"),
        ("eagle3", lambda _, config: config.update(eagle_aux_hidden_state_layer_ids="all"), "must be a list of"),
        ("dflash", without("norm.weight"), "lacks weights: norm.weight"),
        ("dflash", lambda _, config: config.update(model_type="qwen3", mask_token_id=None), "gives no mask_token_id"),
        ("gemma4", without("pre_projection.weight"), "lacks weights: pre_projection.weight"),
    ],
)
def test_a_head_that_is_not_whole_is_refused(tmp_path, kind, spoil, cause):
    _, name = saved(kind, tmp_path)
    weights, settings = tmp_path / "head" / "model.safetensors", tmp_path / "head" / "config.json"
    tensors, config = safetensors.torch.load(weights.read_bytes()), json.loads(settings.read_text())
    spoil(tensors, config)
    safetensors.torch.save_file(tensors, weights, metadata={"format": "pt"})
    settings.write_text(json.dumps(config))
    with pytest.raises(ValueError, match=cause):
        hf_specsample.enable(toys.pair(kind).target, name)


def test_a_missing_or_cut_file_is_named(tmp_path):
    name, weights = toys.save_eagle3(toys.eagle3(), tmp_path), tmp_path / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(OSError, match=r"could not read the weights in .*model\.safetensors"):
        hf_specsample.enable(toys.llama(), name)
    weights.unlink()
    with pytest.raises(OSError, match=r"lacks weights: it has no model\.safetensors"):
        hf_specsample.enable(toys.llama(), name)


def test_mtp_without_its_weights_is_refused(tmp_path):
    target = toys.pair("mtp").target
    target.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="lacks weights for the multi-token prediction layers"):
        hf_specsample.enable(tf.AutoModelForCausalLM.from_pretrained(tmp_path), "mtp")
    with pytest.raises(ValueError, match="was not loaded from one"):
        hf_specsample.enable(type(target)(type(target.config)(**toys.LAYER | toys.MTP_TARGETS["glm4_moe"])), "mtp")
    with pytest.raises(ValueError, match="has no multi-token prediction layers"):
        hf_specsample.generate(toys.llama(), use_mtp=True, **INPUTS)


@pytest.mark.parametrize(
    ("kind", "missing"), [("dflash", compat.DFLASH_CLASS), ("gemma4", "Gemma4AssistantForCausalLM")]
)
def test_a_class_that_transformers_lacks_names_the_release(tmp_path, monkeypatch, kind, missing):
    _, name = saved(kind, tmp_path)
    monkeypatch.setattr(compat.heads.tf, missing, None)
    with pytest.raises(ImportError, match=rf"{missing}.*transformers>=5\.17"):
        hf_specsample.enable(toys.pair(kind).target, name)


def test_what_the_oldest_transformers_cannot_run_names_the_release(monkeypatch):
    monkeypatch.setattr(compat, "READS_DROPPED_MTP", False)
    monkeypatch.setattr(compat, "SELECTS_HIDDEN_STATES", False)
    with pytest.raises(ImportError, match=r"Qwen's layout.*transformers>=5\.27"):
        hf_specsample.enable(families.decoder("qwen3_5_text"), "mtp")
    with pytest.raises(ImportError, match=r"before the target's last norm.*transformers>=5\.27"):
        hf_specsample.enable(toys.llama(), toys.eagle3(taps=(1, 2, toys.LAYERS)))


@pytest.mark.skipif(not compat.SELECTS_HIDDEN_STATES, reason="5.17 always norms the last state")
def test_the_last_tap_is_read_before_the_norm(survived):
    target, head, read, expected = toys.llama(), toys.eagle3(taps=(1, 2, toys.LAYERS)), [], []
    with target.model.norm.register_forward_pre_hook(lambda _, inputs: expected.append(inputs[0])):
        text = plain(target, **INPUTS)
    head.fc.register_forward_pre_hook(lambda _, inputs: read.append(inputs[0][..., -32:]))
    assert_drafts(hf_specsample.enable(target, head, **FIXED))
    torch.testing.assert_close(read[0], expected[0])
    assert not survived
    with pytest.warns(UserWarning, match="would change this call's own hidden states"):
        assert target.generate(**INPUTS, output_hidden_states=True).tolist() == text.tolist()
