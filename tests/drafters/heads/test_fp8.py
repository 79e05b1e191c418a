"""Prediction layers in an FP8 checkpoint are loaded with their scales."""

import itertools
import json
from pathlib import Path

import pytest
import safetensors.torch
import torch
import transformers as tf

from hf_specsample.drafters.heads import mtp_weights
from hf_specsample.location import Location
from hf_specsample.runners import compat

from . import toys

CPU = torch.device("cpu")
KINDS = ["deepseek_v3", "glm4_moe", *(["qwen3_5_moe_text"] if compat.READS_DROPPED_MTP else [])]


def quantise(target, block, ending="_scale_inv", only=""):
    """Rewrite the matrices of the target's checkpoint that have `only` in their names."""
    folder = Path(target.config.name_or_path)
    tensors = safetensors.torch.load_file(folder / "model.safetensors")
    for name, weight in list(tensors.items()):
        if name.endswith("_proj.weight") and only in name and "eh_proj" not in name and "in_proj" not in name:
            starts = [range(0, length, size) for length, size in zip(weight.shape, block, strict=True)]
            scales = []
            for row, column in itertools.product(*starts):
                part = weight[row : row + block[0], column : column + block[1]]
                scales.append(part.abs().max() / 448)
                part /= scales[-1]
            tensors[name] = weight.to(torch.float8_e4m3fn)
            tensors[name + ending] = torch.stack(scales).view(len(starts[0]), -1)
    safetensors.torch.save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = dict(quant_method="fp8", weight_block_size=block)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def assert_rounded(target, made):
    loaded = mtp_weights.load(target, Location(target.config.name_or_path), CPU).layers.state_dict()
    for name, expected in made.layers.state_dict().items():
        assert (loaded[name] - expected).norm() <= 0.04 * expected.norm(), name


@pytest.mark.parametrize("kind", KINDS)
def test_the_layers_of_a_target_loaded_from_fp8_have_their_weights(kind):
    target, made = toys.with_mtp(kind)
    folder = quantise(target, [4, 4])
    config = tf.FineGrainedFP8Config(dequantize=True, weight_block_size=(4, 4))
    assert_rounded(tf.AutoModelForCausalLM.from_pretrained(folder, quantization_config=config), made)


@pytest.mark.parametrize(
    ("block", "ending"),
    [([20, 12], "_scale_inv"), ([1, 999], "_scale"), ([999, 999], "_scale")],
    ids=["cut blocks", "rows", "matrices"],
)
def test_a_scale_may_serve_any_block(block, ending):
    target, made = toys.with_mtp()
    quantise(target, block, ending, only="layers.2.")
    assert_rounded(target, made)


def test_weights_without_a_known_scale_are_refused():
    target, _ = toys.with_mtp()
    quantise(target, [4, 4], "_factor")
    with pytest.raises(ValueError, match=r"layers\.2\..* is quantised in an unknown way"):
        mtp_weights.load(target, Location(target.config.name_or_path), CPU)
