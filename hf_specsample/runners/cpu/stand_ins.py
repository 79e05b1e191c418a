"""The kernels as stand-ins for a `Linear` or `Conv1D`, and for torch's attention. Whatever is odd is left to torch."""

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor, nn

from ...kernels import attention, linear
from ...kernels.linear import STORAGE, Matrix
from ...kernels.tensors import NUMBERS, is_dense, is_plain, torch_has_matrix_units
from ...kernels.workers import emitter
from ...kernels.workers.attention import attention_worker
from ...kernels.workers.few_rows import multiples_worker
from ...kernels.workers.tiles import PANEL
from .. import compat
from ..switches import Switch
from .swap import FastPath, is_inference, is_long_prompt, is_swapping

_IGNORED_TENSORS = ("position_ids", "cache_position")  # that reach the attention function


def fast_products(matrices: list[Any]) -> dict[nn.Module, FastPath]:
    stock = {kind for kind in compat.MATRIX_LAYERS if compat.is_upstream(kind.forward)}
    suited = [module for module in matrices if type(module) in stock and module.weight.dtype in NUMBERS]
    return {module: FastProduct(module) for module in suited}


def leaves_to_torch(dtype: torch.dtype, tokens: int) -> bool:
    return is_long_prompt(tokens) and torch_has_matrix_units(dtype)


class FastProduct:
    def __init__(self, layer: Any) -> None:
        self._dtype, self._transposed = layer.weight.dtype, type(layer) is not nn.Linear
        self._offloaded = layer.weight.is_meta  # and so, if on disk, mapped afresh for each pass
        # Compile now, while a fault can still be survived.
        if self._transposed:
            multiples_worker(STORAGE[self._dtype])
        else:
            linear.worker_for(self._dtype, is_prompt=False)
            linear.worker_for(self._dtype, is_prompt=True)

    def __call__(self, layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor | None:
        own = compat.weights_by_name(layer)
        matrix = Matrix(own.get("weight"), own.get("bias"), None, self._transposed)
        if len(args) != 1 or kwargs or not is_inference() or not self._takes(args[0], matrix):
            return None
        tokens = args[0].shape[-2] if args[0].ndim > 1 else 1
        is_prompt = is_long_prompt(tokens)
        if leaves_to_torch(self._dtype, tokens) or (is_prompt and self._transposed and self._is_native()):
            return None
        if self._offloaded:
            linear.page_in(matrix.weight)
        return linear.product(args[0], matrix, is_prompt=is_prompt)

    def _takes(self, inputs: Any, matrix: Matrix) -> bool:
        dtype, weight = self._dtype, matrix.weight
        if not is_plain(inputs, dtype) or not inputs.ndim or not inputs.numel():
            return False
        if not is_plain(weight, dtype) or weight.ndim != 2 or not weight.is_contiguous() or matrix.width < PANEL:
            return False
        if inputs.shape[-1] != weight.shape[0 if self._transposed else 1]:
            return False
        return matrix.bias is None or is_dense(matrix.bias, dtype, (matrix.width,))

    def _is_native(self) -> bool:
        """Whether the CPU multiplies this dtype itself. torch then beats the few-row worker on many rows."""
        return self._dtype == torch.float32 or (self._dtype == torch.bfloat16 and emitter.MULTIPLIES_PAIRS)


# No model's config is touched, so masks are made as ever. Other threads are passed through.
_in_place_of_sdpa = Switch(lambda: compat.sdpa_replaced(_sdpa))


def fast_attention() -> AbstractContextManager[None]:
    attention_worker()  # now, while a fault can still be survived
    return _in_place_of_sdpa.on()


def _sdpa(module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any) -> Any:
    registered = compat.registered_sdpa()
    if not torch.compiler.is_compiling() and is_swapping() and registered is compat.STOCK_SDPA:
        output = _attend_if_plain(module, query, key, value, *args, **kwargs)
        if output is not None:
            return output, None
    return registered(module, query, key, value, *args, **kwargs)


def _attend_if_plain(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    *others: Any,
    **options: Any,
) -> Tensor | None:
    if dropout or others or options.get("softcap") is not None or options.get("output_attentions"):
        return None
    if any(isinstance(option, Tensor) and name not in _IGNORED_TENSORS for name, option in options.items()):
        return None  # such as a position bias
    if not is_inference() or not attention.takes(query, key, value, attention_mask):
        return None
    if leaves_to_torch(query.dtype, query.shape[2]):
        return None
    is_causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    causal = bool(is_causal) and attention_mask is None and query.shape[2] > 1
    scale = query.shape[3] ** -0.5 if scaling is None else scaling
    return attention.attend(query, key, value, attention_mask, causal, scale)
