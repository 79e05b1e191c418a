"""The int8 copy of a Llama-family draft. An approximate draft costs acceptance, never exactness."""

from collections.abc import Hashable
from typing import TYPE_CHECKING

import torch
import transformers as tf
from torch import nn

from .. import compat
from ..memory import memory_of
from ..sampling.distance import distance
from .faults import attempt, kernel_module
from .swap import own_state

if TYPE_CHECKING:
    from .int8_llama import Int8Llama

SMALLEST = 8_000_000  # weights; a smaller draft is not held back by memory
_TOLERANCE = 0.2  # of the logits' relative distance from the module's own
_SAMPLES = 16  # values of each weight in a fingerprint
_ADAPTER_STATE = ("active_adapters", "disable_adapters", "merged_adapters", "scaling")


def fused_draft(draft: nn.Module) -> "Int8Llama | None":
    """The checked copy of the draft's current weights, or None if it must run through its modules. Never raises."""
    return attempt(lambda: _remembered_copy(draft))


@torch.no_grad()
def _remembered_copy(draft: nn.Module) -> "Int8Llama | None":
    """It takes no lock, as it is slow. Two threads may each make a copy, and the later one is kept."""
    model = compat.base_model(draft)
    if not _suits(draft, model):
        return None
    made, current = memory_of(model).kernels, fingerprint(model)
    known, weights = made.get("int8", (None, None))
    if known != current:
        weights = None
        made.pop("int8", None)  # so that the old copy is freed first
        weights = _checked_copy(model)
        made["int8"] = current, weights
    return weights


def _suits(draft: nn.Module, model: tf.PreTrainedModel) -> bool:
    config = model.config
    if config.model_type not in compat.LLAMA_FAMILY or config.hidden_act != "silu" or compat.learns_prompts(draft):
        return False
    weights = list(model.parameters())
    if not all(weight.is_cpu for weight in weights) or sum(weight.numel() for weight in weights) < SMALLEST:
        return False
    # The fused step would skip the user's code.
    return not compat.has_global_hooks() and not any(runs_users_code(module) for module in model.modules())


def runs_users_code(module: nn.Module) -> bool:
    return compat.has_users_hooks(module) or "forward" in own_state(module)


def fingerprint(model: nn.Module) -> Hashable:
    """Changes with the weights or adapters. Writes through `.data` leave no version, so some values are read too."""
    weights = list(model.parameters())
    versions = tuple((id(weight), compat.version_of(weight)) for weight in weights)
    plain = [weight.reshape(-1) for weight in weights if type(weight) is nn.Parameter]  # not the quantised ones
    samples = torch.cat([values[:: len(values) // _SAMPLES + 1] for values in plain]).float().numpy().tobytes()
    modules = list(model.modules())
    adapted = [module for module in modules if hasattr(type(module), "merged")]
    adapters = repr([[getattr(module, name, None) for name in _ADAPTER_STATE] for module in adapted])
    return versions, samples, adapters, tuple(map(type, modules))


def _checked_copy(model: tf.PreTrainedModel) -> "Int8Llama | None":
    """None unless the fused step agrees with the module, over a prompt and over a further step."""
    kernel = kernel_module("int8_llama")
    try:
        weights = kernel.Int8Llama(model)
    except (AttributeError, kernel.Unsuitable):  # a variant with other parts
        return None
    ids = (torch.arange(1, 7, device="cpu")[None] * 97 + 166) % weights.embedding_rows
    text = weights.text()
    actual = torch.cat([text.read(ids[:, :-1], None), text.read(ids, None)])
    with torch.device("cpu"):
        expected = model(ids, use_cache=False).logits[0, -2:].float()
    return weights if distance(actual, expected) < _TOLERANCE else None
