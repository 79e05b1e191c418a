"""Putting a saved PEFT adapter on a loaded model."""

from types import ModuleType

import torch
import transformers as tf
from accelerate.hooks import remove_hook_from_module

from .. import compat


def import_peft(adapter: str) -> ModuleType:
    try:
        import peft
    except ImportError as error:
        raise ImportError(f"{adapter!r} is a PEFT adapter, which needs peft: pip install peft") from error
    return peft


def with_adapter(model: tf.PreTrainedModel, adapter: str) -> torch.nn.Module:
    peft = import_peft(adapter)
    offloaded = {
        module: compat.input_device(module) for module in model.modules() if compat.has_offloaded_weights(module)
    }
    if not offloaded:
        return peft.PeftModel.from_pretrained(model, adapter, torch_device="cpu")
    # PEFT's loader would place the model afresh, whatever max_memory said.
    config = peft.PeftConfig.from_pretrained(adapter)
    if config.peft_type != "LORA" or config.use_dora or config.init_lora_weights not in (True, False, "gaussian"):
        raise ValueError(f"only plain LoRA can go on an offloaded model; merge {adapter!r} into its base first")
    adapted = peft.get_peft_model(model, config)
    _materialise(adapted, offloaded, compat.input_device(model))
    peft.set_peft_model_state_dict(adapted, peft.load_peft_weights(adapter, device="cpu"))
    return adapted.eval()


def _materialise(module: torch.nn.Module, offloaded: dict[torch.nn.Module, torch.device], device: torch.device) -> None:
    """Give memory to the adapter's weights, which PEFT leaves without any beside an offloaded module."""
    if module in offloaded:
        return
    if compat.has_offloaded_weights(
        module
    ):  # a trained copy of an offloaded module, which must not read the original's weights
        remove_hook_from_module(module)
    if any(weight.is_meta for weight in module.parameters(recurse=False)):
        module.to_empty(device=device, recurse=False)
    device = next((offloaded[child] for child in module.children() if child in offloaded), device)
    for child in module.children():
        _materialise(child, offloaded, device)
