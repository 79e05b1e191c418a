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
from ..attention import attention_as
from .swap import FastPath, is_inference, is_long_prompt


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


def fast_attention() -> AbstractContextManager[None]:
    attention_worker()  # now, while a fault can still be survived
    return attention_as(_attend)


def _attend(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, causal: bool, scale: float
) -> Tensor | None:
    if (
        not is_inference()
        or not attention.takes(query, key, value, mask)
        or leaves_to_torch(query.dtype, query.shape[2])
    ):
        return None
    return attention.attend(query, key, value, mask, causal, scale)
