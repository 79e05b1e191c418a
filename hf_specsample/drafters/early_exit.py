"""Drafting with the target's own first layers."""

import copy

import torch
import transformers as tf

from ..memory import share_memory
from ..runners import compat
from ..runners.views import view_of


def layer_count(model: tf.PreTrainedModel) -> int:
    return len(model.get_submodule(_stack_path(model)))


def first_layers(model: tf.PreTrainedModel, count: int | None) -> tf.PreTrainedModel:
    """A view of `model` that stops after `count` decoder layers.

    Only the containers above the layers and the config are copied. Every module that holds a weight is shared.
    """
    path = _stack_path(model)
    total = len(model.get_submodule(path))
    memo: dict[int, object] = {}
    copy.deepcopy(model.config, memo)

    def view(module: torch.nn.Module, names: list[str]) -> torch.nn.Module:
        if not names:
            return torch.nn.ModuleList(list(module.children())[:count])
        inner = view(module.get_submodule(names[0]), names[1:])
        shorter = view_of(module, compat.children(module) | {names[0]: inner})
        if "config" in vars(module):
            shorter.config = _shortened(memo.get(id(module.config)) or copy.deepcopy(module.config), total, count)
        return shorter

    shortened = view(model, path.split("."))
    share_memory(model, shortened)  # for the self-check's findings
    return shortened


def _shortened(config: tf.PreTrainedConfig, total: int, count: int | None) -> tf.PreTrainedConfig:
    text = config if config.is_encoder_decoder else config.get_text_config(decoder=True)
    own_names = [name for name in ("decoder_layers", "num_decoder_layers") if hasattr(text, name)]
    for name in own_names or ["num_hidden_layers"]:
        setattr(text, name, min(count or total, total))
    if isinstance(vars(text).get("layer_types"), list):
        text.layer_types = text.layer_types[:count]
    return config


def _stack_path(model: tf.PreTrainedModel) -> str:
    """The decoder's layers are its list of modules with the most weights."""
    decoder = model.get_decoder()
    inside = set(decoder.modules())
    stacks = [
        (sum(weight.numel() for weight in module.parameters()), name)
        for name, module in model.named_modules()
        if isinstance(module, torch.nn.ModuleList) and module in inside
    ]
    if not stacks:
        raise ValueError(f"assistant_early_exit needs a stack of layers, and {type(model).__name__} has none")
    return max(stacks, key=lambda stack: stack[0])[1]
