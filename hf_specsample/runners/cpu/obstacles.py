"""Why the kernels cannot run a model. Nothing here needs Numba until the model has turned out to suit them."""

from collections.abc import Sequence
from typing import Any

import torch
import transformers as tf
from torch import nn

from ...kernels.faults import attempt, loading
from .. import compat
from ..changes import functions_behind
from .projections import plain_layer
from .swap import is_inference, is_large_matrix, is_swapping, own_state

UNAVAILABLE = "the kernels are not available; install the `cpu` extra, or `pip install numba`"


def in_architecture(model: tf.PreTrainedModel) -> str | None:
    """Why not even a rounded copy of `model` can have its layers fused."""
    decoder = model.get_decoder()
    if not compat.is_llama_decoder(decoder):
        return f"the kernels do not know the layers of {decoder.config.model_type}"
    if not compat.is_upstream(type(model).forward) or compat.attention_layers(model.config) is None:
        return "the model has a forward or layer types of its own"
    if not all(compat.has_stock_parts(layer, lambda part: plain_layer(part) is not None) for layer in decoder.layers):
        return "a part of a layer has been replaced, adapted or quantised"
    attention, mlp = decoder.layers[0].self_attn, decoder.layers[0].mlp
    depths = mlp.hidden_size, mlp.intermediate_size, attention.head_dim * decoder.config.num_attention_heads
    return in_sizes(attention.head_dim, depths, model.dtype)


def in_sizes(size: int, depths: Sequence[int], dtype: torch.dtype) -> str | None:
    """`size` is that of a head, and `depths` are the numbers of values that the matrices read."""

    def look() -> list[str]:
        with loading():
            from ...kernels import stack, tensors

        if dtype not in tensors.NUMBERS:
            return [f"there is no kernel for {dtype} on this CPU"]
        if not stack.takes(size, depths):
            return ["the kernels need a head size that is a multiple of 32, and other sizes of 64"]
        stack.compile_workers(dtype)
        return []

    if not is_inference():
        return "autocast or gradients are on"
    reasons = attempt(look)
    return UNAVAILABLE if reasons is None else next(iter(reasons), None)


def in_model(model: tf.PreTrainedModel) -> str | None:
    """Why the kernels cannot stand in for the layers of `model` itself, on its own weights."""
    if not any(map(is_large_matrix, model.modules())):
        return "the model is too small to gain"
    if reason := in_architecture(model) or in_code(model):
        return reason
    layers = model.get_decoder().layers
    if any(compat.adapted_layer(module) for module in layers.modules()):
        return "its layers have adapters"
    if not all(_is_plain(weight, model.dtype) for weight in layers.parameters()):
        return "its weights are not all contiguous, of one dtype and in memory"
    if compat.attention_kind(model.get_decoder().config) != "sdpa":
        return "its attention is not set to sdpa"
    return None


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


def _is_plain(weight: Any, dtype: torch.dtype) -> bool:
    return type(weight) is nn.Parameter and weight.is_cpu and weight.dtype == dtype and weight.is_contiguous()
