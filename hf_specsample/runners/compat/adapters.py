"""PEFT's wrappers and layers, `torch.compile`'s wrapper, and bitsandbytes."""

import functools
from typing import Any

import torch
import transformers as tf
from torch import Tensor

from .modules import hooks

LowRank = tuple[Tensor, Tensor, float]  # an update of a weight: the first times the second times the number


def base_model(model: Any) -> tf.PreTrainedModel:
    """The transformers model inside PEFT's and `torch.compile`'s wrappers."""
    model = original(model)
    return model.get_base_model() if hasattr(type(model), "get_base_model") else model


def original(model: Any) -> Any:
    """The model inside `torch.compile`'s wrapper."""
    return getattr(model, "_orig_mod", model)


def learns_prompts(model: torch.nn.Module) -> bool:
    """Whether this is a PEFT wrapper that adds virtual tokens, without which its base is another model."""
    return bool(getattr(getattr(model, "active_peft_config", None), "is_prompt_learning", False))


def adapter_config(model: tf.PreTrainedModel) -> Any:
    """That of the PEFT wrapper which is calling `model.generate`, if one is."""
    return getattr(getattr(model.prepare_inputs_for_generation, "__self__", None), "active_peft_config", None)


def is_peft_hook(hook: Any) -> bool:
    """PEFT hands a call's `adapter_names` and the like to its layers through these."""
    return isinstance(hook, functools.partial) and getattr(hook.func, "__module__", "").startswith("peft.")


def activates_lora(module: torch.nn.Module) -> bool:
    return any(any(hook.keywords.get("alora_offsets") or ()) for hook in hooks(module) if is_peft_hook(hook))


def outlier_threshold(module: torch.nn.Module) -> float:
    """Of a bitsandbytes 8-bit layer; 0 for any other."""
    return getattr(vars(module).get("state"), "threshold", 0.0)


def adapted_layer(module: torch.nn.Module) -> Any:
    """The layer inside one of PEFT's adapter layers; None for any other module."""
    return module._modules.get("base_layer")


def lora_updates(module: Any) -> list[LowRank] | None:
    """What a plain LoRA layer now adds to its base layer's weight. None for any other module."""
    if (type(module).__module__, type(module).__name__) != ("peft.tuners.lora.layer", "Linear"):
        return None
    if module.disable_adapters and module.merged:  # its next pass takes the update out of the weight
        return None
    is_idle = module.disable_adapters or module.merged
    names = [name for name in module.active_adapters if name in module.lora_A and not is_idle]
    if any(name in module.lora_variant or module.lora_B[name].bias is not None for name in names):
        return None
    updates = [(module.lora_B[name].weight, module.lora_A[name].weight, module.scaling[name]) for name in names]
    return updates if all(up.is_cpu and down.is_cpu for up, down, _ in updates) else None
