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


def merged_weight(module: Any, name: str = "weight") -> Tensor:
    """In float32 on the CPU, with the module's adapters. It may be the module's own tensor."""
    if compat.adapted_layer(module) is not None and not (module.merged or module.disable_adapters):
        return getattr(_merged_copy(module), name).detach().cpu()
    with align_module_device(plain := _plain(module)):
        return getattr(plain, name).detach().to("cpu", torch.float32)


def _merged_copy(layer: Any) -> Any:
    """PEFT merges in place, and the user's model must stay as it is."""
    offloaded = list(filter(compat.has_offloaded_weights, layer.modules()))
    # A store holds the whole model's weights, so the copy shares it.
    shared = {id(store): store for store in map(compat.weight_store, offloaded)}
    with contextlib.ExitStack() as loaded:
        for part in offloaded:
            loaded.enter_context(align_module_device(part))
        merged = copy.deepcopy(layer, shared).float()
    merged.merge()
    return merged.get_base_layer()


def _plain(module: Any) -> Any:
    return module if compat.adapted_layer(module) is None else module.get_base_layer()
