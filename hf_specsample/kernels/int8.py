"""Matrices at 8 bits, with one scale for each line."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .linear import Matrix

_LARGEST_CODE = 127
_WEIGHTS_AT_ONCE = 1 << 18  # so that their float32 copy stays in the CPU's cache


def empty_matrices(shapes: Sequence[tuple[int, ...]]) -> list[Matrix]:
    """Each shape is a width and a depth, after the number of experts if it is a stack."""
    with torch.device("cpu"):
        return [Matrix(torch.empty(size, dtype=torch.int8), None, torch.empty(size[:-1]).float()) for size in shapes]


def round_into(matrix: Matrix, weight: Tensor) -> None:
    """Fill `matrix` from `weight`, [..., width, depth]."""
    assert matrix.scale is not None
    lines = max(_WEIGHTS_AT_ONCE // weight.shape[-1], 1)
    wholes = weight.flatten(0, -2), matrix.weight.flatten(0, -2), matrix.scale.flatten()
    for part, codes, scales in zip(*(whole.split(lines) for whole in wholes), strict=True):
        part = part.to(torch.float32, copy=True)
        scales.copy_(torch.maximum(part.amax(1), -part.amin(1)).clamp(min=1e-20) / _LARGEST_CODE)
        codes.copy_(part.div_(scales[:, None]).round_())
