"""Matrices at 8 bits, with one scale for each line."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .linear import Matrix

_LARGEST_CODE = 127
_WEIGHTS_AT_ONCE = 1 << 18  # so that their float32 copy stays in the CPU's cache


def empty_matrices(shapes: Sequence[tuple[int, int]]) -> list[Matrix]:
    """Each shape is a width and a depth."""
    with torch.device("cpu"):
        return [Matrix(torch.empty(shape, dtype=torch.int8), None, torch.empty(shape[0]).float()) for shape in shapes]


def round_into(matrix: Matrix, weight: Tensor) -> None:
    """Fill `matrix` from `weight`, [width, depth]."""
    assert matrix.scale is not None
    lines = max(_WEIGHTS_AT_ONCE // weight.shape[1], 1)
    for part, codes, scales in zip(
        *(whole.split(lines) for whole in (weight, matrix.weight, matrix.scale)), strict=True
    ):
        part = part.to(torch.float32, copy=True)
        scales.copy_(torch.maximum(part.amax(1), -part.amin(1)).clamp(min=1e-20) / _LARGEST_CODE)
        codes.copy_(part.div_(scales[:, None]).round_())
