"""A head is the same head in every publisher's layout."""

import json

import pytest
import safetensors.torch
import torch
import transformers as tf

from hf_specsample.drafters.heads import eagle3_layouts
from hf_specsample.drafters.heads.eagle3_network import Eagle3Head, Eagle3Settings, default_taps
from hf_specsample.drafters.heads.files import Saved

from . import toys

VARIANTS = {
    "plain": {},
    "qwen3": dict(kind="qwen3", taps=(1, 2, 4, 5), fc_norm=True, norm_output=True, own_embedding=True),
    "deep": dict(layer=dict(num_hidden_layers=2, attention_bias=True), norm_before_fc=True, norm_before_residual=True),
}


def outputs(head):
    generator = torch.Generator().manual_seed(0)
    embeddings, tapped = (torch.randn(2, 5, size, generator=generator) for size in (32, head.fc.in_features))
    normed, carried = head(embeddings, head.fuse(tapped), torch.arange(5)[None], None, tf.DynamicCache())
    return head.lm_head(normed), carried, head.target_ids()


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_saved_head_loads_as_it_was(tmp_path, variant):
    head = toys.eagle3(**VARIANTS[variant])
    loaded = eagle3_layouts.load(Saved(toys.save_eagle3(head, tmp_path)))
    assert loaded.settings == head.settings
    torch.testing.assert_close(outputs(loaded), outputs(head), atol=0, rtol=0)


def publish(head, folder, prefix="midlayer.", file="model.safetensors", outer="", **settings):
    """With the layer's settings at the top level, and the older names for RoPE, as all but speculators write them."""
    tensors = {outer + name.replace("layers.0.", prefix): tensor for name, tensor in head.state_dict().items()}
    tensors[outer + "t2d"] = torch.zeros(head.config.vocab_size, dtype=torch.bool).index_fill(
        0, head.target_ids(), True
    )
    if file.endswith(".bin"):
        torch.save(tensors, folder / file)
    elif file.endswith(".json"):
        shards = {name: f"part-{index % 2}.safetensors" for index, name in enumerate(tensors)}
        for shard in set(shards.values()):
            safetensors.torch.save_file(
                {name: tensors[name] for name in shards if shards[name] == shard}, folder / shard
            )
        (folder / file).write_text(json.dumps(dict(weight_map=shards)))
    else:
        safetensors.torch.save_file(tensors, folder / file)
    config = head.config.to_dict()
    config |= dict(rope_theta=config.pop("rope_parameters")["rope_theta"], rope_scaling=None)
    (folder / "config.json").write_text(json.dumps(config | settings))
    return str(folder)


def listing(*ids):
    return dict(eagle_config=dict(eagle_aux_hidden_state_layer_ids=ids))


REMOTE = dict(auto_map={"AutoModelForCausalLM": "own.Model"})
PUBLISHERS = {
    "original": (dict(architectures=["LlamaForCausalLM"], file="pytorch_model.bin", num_hidden_layers=40), None),
    "specforge": (dict(architectures=["LlamaForCausalLMEagle3"], outer="model.", **listing(1, 2, 3)), (2, 3, 4)),
    "specforge-late": (listing(2, 3, 4), (3, 4, 5)),
    "specforge-nested": (dict(spec_config=dict(target_layer_ids=[2, 3, 4])), (3, 4, 5)),
    "nvidia-outputs": (dict(prefix="layers.0.", **listing(0, 2, 3)), (1, 3, 4)),
    "angelslim": (dict(architectures=["Eagle3LlamaForCausalLM"], tie_word_embeddings=True, **REMOTE), None),
    "nvidia": (dict(prefix="layers.0.", file="model.safetensors.index.json", **listing(2, 3, 4)), (2, 3, 4)),
    "deepspec": (dict(prefix="layers.0.", architectures=["Qwen3Eagle3Model"], target_layer_ids=[0, 1, 3]), (1, 2, 4)),
}


@pytest.mark.parametrize("publisher", PUBLISHERS)
def test_each_publishers_layout_is_recognised_by_its_tensors(tmp_path, publisher):
    settings, taps = PUBLISHERS[publisher]
    head = toys.eagle3("qwen3" if publisher == "deepspec" else "llama", dict(rope_theta=50.0))
    saved = Saved(publish(head, tmp_path, **settings))
    assert eagle3_layouts.is_eagle3(saved)
    loaded = eagle3_layouts.load(saved)
    assert loaded.settings.taps == taps
    torch.testing.assert_close(outputs(loaded), outputs(head), atol=0, rtol=0)


def test_the_default_taps_are_those_of_the_publishers():
    assert default_taps(32) == (2, 16, 29)


def test_a_cast_leaves_the_vocabulary_and_the_rotary_frequencies_alone(tmp_path):
    head, positions = toys.eagle3(), torch.tensor([[5000]])
    coarse = eagle3_layouts.load(Saved(toys.save_eagle3(head, tmp_path)), torch.float16).bfloat16()
    assert torch.equal(coarse.target_ids(), head.target_ids())
    assert torch.equal(coarse.turns(positions)[0], head.turns(positions)[0].bfloat16())


SECTIONS = dict(mrope_section=[2, 1, 1])


@pytest.mark.parametrize(
    "rope", [dict(type="mrope"), dict(rope_type="mrope"), dict(rope_type="default", mrope_interleaved=True)]
)
def test_multimodal_rope_is_plain_rope_on_text(tmp_path, rope):
    head = toys.eagle3(layer=dict(rope_theta=50.0))
    loaded = eagle3_layouts.load(Saved(publish(head, tmp_path, rope_scaling=rope | SECTIONS)))
    torch.testing.assert_close(outputs(loaded), outputs(head), atol=0, rtol=0)


@pytest.mark.parametrize(
    ("settings", "slower"),
    [
        (dict(partial_rotary_factor=0.5), 1),
        (dict(rope_parameters=dict(rope_type="default", partial_rotary_factor=0.5)), 1),
        (dict(partial_rotary_factor=0.5, rope_scaling=dict(rope_type="linear", factor=2.0)), 2),
    ],
)
def test_a_partial_rotation_turns_only_the_first_values(tmp_path, settings, slower):
    head = eagle3_layouts.load(Saved(publish(toys.eagle3(layer=dict(rope_theta=100.0)), tmp_path, **settings)))
    head = eagle3_layouts.load(Saved(toys.save_eagle3(head, tmp_path / "again")))
    states = torch.randn(1, 1, 32, generator=torch.Generator().manual_seed(0))
    still, turned = (head.layers[0].open(states, states, head.turns(torch.tensor([[at]])))[1] for at in (0, 7))
    angles = 7 / slower * torch.tensor([1, 0.1])
    pairs = torch.complex(still[..., :2], still[..., 2:4]) * torch.polar(torch.ones(2), angles)
    torch.testing.assert_close(turned, torch.cat([pairs.real, pairs.imag, still[..., 4:]], -1))


@pytest.mark.parametrize("kind", ["llama", "qwen3"])
def test_the_attention_heads_need_not_divide_the_hidden_size(tmp_path, kind):
    config = tf.AutoConfig.for_model(kind, **toys.LAYER | dict(hidden_size=48, num_attention_heads=6))
    config.hidden_size = 32
    head = toys.randomised(Eagle3Head(config, Eagle3Settings(config.vocab_size, 32, toys.TAPS)))
    loaded = eagle3_layouts.load(Saved(toys.save_eagle3(head, tmp_path)))
    torch.testing.assert_close(outputs(loaded), outputs(head), atol=0, rtol=0)
