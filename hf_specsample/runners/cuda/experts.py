"""A mixture of experts in a graph, where the host may not look at which experts were chosen."""

import sys
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from .. import compat
from ..cpu.swap import FastPath

# Of one layer's experts, copied for a pass. Past this the copying takes longer than the eager layer does.
_MOST_GATHERED_BYTES = 640 << 20


def stand_ins(model: nn.Module) -> dict[nn.Module, FastPath]:
    """Left to itself, transformers would take one way in a graph, and another in the eager pass that checks it."""
    return dict.fromkeys(filter(compat.is_stack_of_experts, model.modules()), _forward)


def most_tokens(stacks: Iterable[nn.Module]) -> int:
    """In a pass that is worth a graph."""
    sizes = [compat.bytes_a_token(module) for module in stacks if not _groups_on_the_card(module)]
    return _MOST_GATHERED_BYTES // max(sizes) if sizes else sys.maxsize


def _forward(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return compat.experts_forward(grouped=_groups_on_the_card(module))(module, *args, **kwargs)


def _groups_on_the_card(module: Any) -> bool:
    """Hopper and Blackwell data-centre cards read each chosen expert once. Others must copy it for each token."""
    weight = module.down_proj
    is_nvidia = weight.is_cuda and torch.version.hip is None
    return (
        is_nvidia and weight.dtype == torch.bfloat16 and torch.cuda.get_device_capability(weight.device)[0] in (9, 10)
    )
