"""The int8 copy of an EAGLE-3 head, for a CPU. An approximate head costs acceptance, never exactness."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from .. import compat
from ..kernels.draft import fingerprint, runs_users_code
from ..kernels.faults import attempt, kernel_module
from ..kernels.swap import is_large_matrix
from ..memory import memory_of
from ..models.views import view_of
from .eagle3_network import Eagle3Head, attention

Rounded = tuple[Eagle3Head, Callable[..., Tensor]]  # the copy, and its attention function


def rounded_head(head: Eagle3Head) -> Rounded | None:
    """The copy of the head's current weights, or None if it must run as it is. Never raises."""
    if head.device.type != "cpu" or not any(map(is_large_matrix, head.modules())):
        return None
    if compat.has_global_hooks() or any(map(runs_users_code, head.modules())):
        return None
    return attempt(lambda: _remembered_copy(head))


def _remembered_copy(head: Eagle3Head) -> Rounded | None:
    kernels = kernel_module("int8_parts")
    if not kernels.suits(head.dtype):
        return None
    made, current = memory_of(head).kernels, fingerprint(head)
    if made.get("int8", (None,))[0] != current:
        made.pop("int8", None)  # so that the old copy is freed first
        made["int8"] = current, _copy(head, kernels)
    return made["int8"][1], kernels.attention_or(attention)


def _copy(module: nn.Module, kernels: Any) -> Any:
    if is_large_matrix(module) and kernels.Int8Linear.suits(module):
        return kernels.Int8Linear(module)
    return view_of(module, {name: _copy(child, kernels) for name, child in module.named_children()})
