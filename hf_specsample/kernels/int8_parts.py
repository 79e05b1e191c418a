"""Kernels as parts for a network of our own: a `Linear` rounded to int8, and attention."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from .attention import attend, takes
from .int8_llama import rounded_matrix
from .linear import product
from .stack import compile_workers
from .tensors import LONGEST_BLOCK, NUMBERS, is_inference, is_plain
from .workers.tiles import PANEL


def suits(dtype: torch.dtype) -> bool:
    return dtype in NUMBERS and is_inference()


class Int8Linear(nn.Module):
    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self._dtype, self._depth = linear.weight.dtype, linear.in_features
        self._matrix = rounded_matrix(linear.weight.detach(), linear.bias, self._dtype)
        compile_workers(torch.int8)  # now, while a fault can still be survived

    @staticmethod
    def suits(linear: nn.Linear) -> bool:
        return linear.out_features >= PANEL and linear.weight.dtype in NUMBERS and type(linear.weight) is nn.Parameter

    def forward(self, inputs: Tensor) -> Tensor:
        if not is_plain(inputs, self._dtype) or inputs.shape[-1] != self._depth:
            raise ValueError(f"expected {self._depth} values of {self._dtype} a row, on the CPU")
        return product(inputs, self._matrix, is_prompt=inputs.numel() > LONGEST_BLOCK * self._depth)


def attention_or(plain: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """`plain`, a function of queries, keys, values and a boolean mask or None, with the worker for what that takes."""

    def attention(queries: Tensor, keys: Tensor, values: Tensor, seen: Tensor | None) -> Tensor:
        if not takes(queries, keys, values, seen):
            return plain(queries, keys, values, seen)
        return attend(queries, keys, values, seen, False, queries.shape[3] ** -0.5)

    return attention
