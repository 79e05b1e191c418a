"""transformers' mixtures of experts."""

from collections.abc import Callable
from typing import Any

import torch
import transformers as tf
from torch import Tensor
from transformers.integrations import moe

from .modules import own_weights

EXPERTS_WEIGHTS = ("gate_up_proj", "down_proj")  # of plain experts
_CHOSEN_NAMES = ("num_experts_per_tok", "top_k_experts", "moe_topk", "moe_k")
_MOSTLY_CHOSEN = 8


def routes_to_experts(model: tf.PreTrainedModel) -> bool:
    return any("expert" in name for name, _ in model.named_parameters())


def is_stack_of_experts(module: Any) -> bool:
    """Whether it holds all of a layer's experts, unquantised, for transformers' shared implementations."""
    if "has_gate" not in vars(module) or vars(module).get("_is_expert_parallel"):
        return False
    return all(type(weight) is torch.nn.Parameter and weight.itemsize > 1 for weight in own_weights(module))


def is_plain_experts(module: Any) -> bool:
    """Whether it is a stack of gated MLPs with nothing else to them."""
    is_odd = any(vars(module).get(name) for name in ("has_bias", "is_transposed", "has_post_expert_norm"))
    return is_stack_of_experts(module) and module.has_gate and not is_odd


def bytes_a_token(module: Any) -> int:
    """Of the experts that one token chooses in a stack."""
    return round(_share_chosen(module) * sum(weight.nbytes for weight in own_weights(module)))


def routing(model: tf.PreTrainedModel) -> tuple[float, ...]:
    """The share of the weights that one token reads which is in experts, and that of the experts which it chooses."""
    if not (stacks := [module for module in model.modules() if "has_gate" in vars(module)]):
        return ()
    others = [module for module in model.get_decoder().modules() if not isinstance(module, torch.nn.Embedding)]
    dense = sum(weight.nbytes for module in others if module not in stacks for weight in own_weights(module))
    routed = sum(map(bytes_a_token, stacks))
    return routed / max(routed + dense, 1), _share_chosen(stacks[0])


def _share_chosen(module: Any) -> float:
    counts = (getattr(module.config, name, None) for name in _CHOSEN_NAMES)
    chosen = next((count for count in counts if isinstance(count, int)), _MOSTLY_CHOSEN)
    return min(chosen / getattr(module, "num_experts", chosen), 1)


def gate_of_experts(module: Any) -> Callable[[Tensor], Tensor]:
    """From what their first matrices give, to what the second read."""
    return module._apply_gate


def experts_forward(*, grouped: bool) -> Callable[..., Tensor]:
    return moe.grouped_mm_experts_forward if grouped else moe.batched_mm_experts_forward
