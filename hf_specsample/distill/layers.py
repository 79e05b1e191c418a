"""A smaller draft, cut from a larger model."""

import contextlib
import copy
from typing import Any

import torch
import transformers as tf
from accelerate.utils import align_module_device
from torch import Tensor

from ..drafters.early_exit import first_layers, layer_count
from ..runners import compat


def copy_layers(model: Any, count: int | None = None) -> tf.PreTrainedModel:
    """A new float32 model with the first `count` decoder layers of `model` (None: all), and its adapters merged."""
    base = compat.base_model(model)
    total = layer_count(base)
    if count is not None and not 0 < count <= total:
        raise ValueError(f"--layers must be from 1 to {total}, the layers of {type(base).__name__}, not {count}")
    if getattr(base, "is_quantized", False):
        raise ValueError("layers cannot be copied from a quantised model: give an unquantised one as --draft")
    config = copy.deepcopy(first_layers(base, count).config)
    text = config.get_text_config(decoder=True) if not config.is_encoder_decoder else config
    for name, value in list(vars(text).items()):
        if isinstance(value, list) and len(value) == total and "layer" in name:
            setattr(text, name, value[:count])
    with torch.random.fork_rng(devices=[]):
        result = type(base)(config).float().eval()
    result.generation_config = copy.deepcopy(base.generation_config)
    # A loaded model may hold an output layer of its own, whatever its config says.
    head, embeddings = (_plain(part).weight for part in (base.get_output_embeddings(), base.get_input_embeddings()))
    if head is not embeddings and not head.is_meta:
        untied = result.get_output_embeddings()
        untied.weight = torch.nn.Parameter(untied.weight.detach().clone())
    with torch.no_grad():
        for name, weight in result.state_dict().items():
            path, _, leaf = name.rpartition(".")
            weight.copy_(merged_weight(base.get_submodule(path), leaf))
    return result


def _plain(module: Any) -> Any:
    return module.get_base_layer() if hasattr(type(module), "get_base_layer") else module


def merged_weight(module: Any, name: str = "weight") -> Tensor:
    """In float32 on the CPU, with the module's adapters. It may be the module's own tensor."""
    plain = _plain(module)
    with contextlib.ExitStack() as loaded:
        for part in [module] if plain is module else module.modules():
            loaded.enter_context(align_module_device(part))
        weight = getattr(plain, name).detach().to("cpu", torch.float32)
        if plain is not module and name == "weight" and not (module.merged or module.disable_adapters):
            for adapter in set(module.active_adapters) & set(getattr(module, "scaling", ())):
                weight = weight + module.get_delta_weight(adapter).to("cpu", torch.float32)
        return weight
