"""Why the kernels cannot run a model. Nothing here needs Numba until the model has turned out to suit them."""

from collections.abc import Callable
from typing import TypeVar

import transformers as tf
from torch import nn

from ...kernels.faults import attempt
from ...notices import Unfit
from .. import compat
from ..changes import functions_behind
from .swap import is_inference, is_large_matrix, is_swapping, own_state

_Fused = TypeVar("_Fused")
UNAVAILABLE = "the kernels are not available; install the `cpu` extra, or `pip install numba`"


def in_family(model: tf.PreTrainedModel) -> str | None:
    decoder = model.get_decoder()
    if compat.family_of(decoder) is None:
        return f"the kernels do not know the layers of {decoder.config.model_type}"
    if not compat.is_upstream(type(model).forward) or compat.attention_layers(model.config) is None:
        return "the model has a forward or layer types of its own"
    if compat.logit_cap(model) and type(model).__module__ != type(decoder).__module__:
        return "the kernels do not know whether it caps its logits"
    return None


def fusing(fuse: Callable[[], _Fused]) -> _Fused:
    """`fuse` loads the kernels and makes something for them. Whatever goes wrong with that raises `Unfit`."""
    if not is_inference():
        raise Unfit("autocast or gradients are on")
    if (fused := attempt(fuse)) is None:
        raise Unfit(UNAVAILABLE)
    return fused


def in_model(model: tf.PreTrainedModel) -> str | None:
    """Why the kernels cannot stand in for the layers of `model` itself, on its own weights."""
    if not any(map(is_large_matrix, model.modules())):
        return "the model is too small to gain"
    if compat.attention_kind(model.get_decoder().config) not in ("sdpa", "eager"):
        return "its attention is not set to sdpa or eager"
    return in_family(model) or in_code(model)


def in_code(model: nn.Module) -> str | None:
    """The kernels would skip whatever is added to the modules' own code."""
    modules = list(model.modules())
    if compat.hooks(None) or any(compat.hooks(module) or "forward" in own_state(module) for module in modules):
        return "it has hooks, or a replaced forward"
    kinds = {type(module) for module in modules if compat.is_upstream(type(module))}
    if any(map(compat.is_compiled_by_user, modules)) or not all(
        map(compat.is_upstream, functions_behind(kinds) + compat.overrides())
    ):
        return "its code has been compiled or patched"
    return None


def torch_reads_faster(model: tf.PreTrainedModel, tokens: int) -> bool:
    """Whether a prompt of that length is better left to torch's own products."""
    if not is_swapping():
        return False
    from .stand_ins import leaves_to_torch  # loaded by the swap

    return leaves_to_torch(model.dtype, tokens)
