"""The int8 copy of an EAGLE-3 head, for a CPU. An approximate head costs acceptance, never exactness."""

from typing import TYPE_CHECKING

from .. import compat
from ..introspection.views import view_of
from ..kernels.draft import fingerprint, runs_users_code
from ..kernels.faults import attempt, kernel_module
from ..kernels.swap import is_large_matrix
from ..memory import memory_of
from .eagle3_network import Eagle3Head

if TYPE_CHECKING:
    from ..kernels.int8_eagle3 import Int8Eagle3


def rounded_head(head: Eagle3Head) -> "Int8Eagle3 | None":
    """The copy of the head's current weights, or None if it must run through its modules. Never raises."""
    if head.device.type != "cpu" or not any(map(is_large_matrix, head.modules())):
        return None
    if compat.has_global_hooks() or any(map(runs_users_code, head.modules())):
        return None
    return attempt(lambda: _remembered_copy(head))


def _remembered_copy(head: Eagle3Head) -> "Int8Eagle3 | None":
    made, current = memory_of(head).kernels, fingerprint(head)
    known, copy = made.get("int8", (None, None))
    if known != current:
        copy = None
        made.pop("int8", None)  # so that the old copy is freed first
        copy = _copy(head)
        made["int8"] = current, copy
    return copy


def _copy(head: Eagle3Head) -> "Int8Eagle3 | None":
    kernel = kernel_module("int8_eagle3")
    try:
        return kernel.Int8Eagle3(head, view_of(head, {"norm": head.norm}).turns)  # the head's own would keep it alive
    except kernel.Unsuitable:
        return None
