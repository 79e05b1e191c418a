"""Which tensors the workers may read, and how they are described to them. Nothing is taken on trust."""

from typing import Any

import torch
from torch import Tensor, nn

from .workers import emitter

_KNOWN = {torch.float32: emitter.FLOAT32, torch.bfloat16: emitter.BFLOAT16, torch.float16: emitter.FLOAT16}
NUMBERS = {dtype: storage for dtype, storage in _KNOWN.items() if storage in emitter.NUMBERS}

View = tuple[int, int, int, int]
NO_VIEW = (0, 0, 0, 0)


def is_plain(tensor: Any, dtype: torch.dtype) -> bool:
    """Quantised and sharded weights are subclasses."""
    if type(tensor) not in (Tensor, nn.Parameter):
        return False
    return tensor.is_cpu and tensor.dtype == dtype and tensor.layout == torch.strided and not tensor.is_nested


def is_dense(tensor: Any, dtype: torch.dtype, shape: tuple[int, ...]) -> bool:
    return is_plain(tensor, dtype) and tensor.shape == shape and tensor.is_contiguous()


def fits_view(tensor: Any, dtype: torch.dtype, shape: tuple[int, ...]) -> bool:
    """Whether it is of `shape`, or broadcasts to it, with a contiguous last axis."""
    if not is_plain(tensor, dtype) or tensor.ndim != len(shape) or tensor.shape[-1] != shape[-1]:
        return False
    return tensor.stride(-1) == 1 and all(size in (1, full) for size, full in zip(tensor.shape, shape, strict=True))


def view(tensor: Tensor) -> View:
    """As `jobs.VIEW`. An axis of size 1 is broadcast."""
    (rows, heads, tokens, _), (row, head, token, _), item = tensor.shape, tensor.stride(), tensor.itemsize
    return tensor.data_ptr(), row * item * (rows > 1), head * item * (heads > 1), token * item * (tokens > 1)


def address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def torch_has_matrix_units(dtype: torch.dtype) -> bool:
    """Whether torch may have instructions for many rows that the workers do not use."""
    return emitter.HAS_BFLOAT16_MATRICES if dtype == torch.bfloat16 else dtype == torch.float32 and emitter.ARM
