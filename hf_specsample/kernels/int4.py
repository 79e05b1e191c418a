"""Matrices at 4 bits: rounding a weight, and the plain reference of its product. nibbles.py has the format."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from . import threads
from .linear import PACKED, Matrix
from .tensors import NUMBERS
from .workers import jobs
from .workers.emitter import LANES, LINE
from .workers.four_bits import rounding_worker
from .workers.intrinsics import parts
from .workers.nibbles import GROUP, LARGEST_INPUT, LEVELS, MIDDLE, WORDS, sections

Shape = tuple[int, ...]  # the number of experts if it is a stack; the width, which is at least `LANES`; and the depth

# Shares of the mean that are added to each channel's mean square, as a few samples are all that is known of it.
_INPUT_FLOOR, _WEIGHT_FLOOR = 0.5, 0.1
_SAMPLED_LINES = 128


def size_of(shapes: Sequence[Shape]) -> int:
    """The bytes that `empty_matrices` takes."""
    return LINE + sum(math.prod(shape[:-2]) * sum(map(_in_whole_lines, _part_sizes(shape))) for shape in shapes)


def empty_matrices(shapes: Sequence[Shape]) -> list[Matrix]:
    """In one allocation, for which NumPy asks for huge pages. They are quicker to fill and to read."""
    memory = torch.from_numpy(np.empty(size_of(shapes), np.uint8))
    start, matrices = -memory.data_ptr() % LINE, []
    for shape in shapes:
        (weight_bytes, scale_bytes), size = _part_sizes(shape), size_of([shape]) - LINE
        own, middle = memory[start : start + size].view(*shape[:-2], -1), _in_whole_lines(weight_bytes)
        weight, scale = own[..., :weight_bytes], own[..., middle : middle + scale_bytes]
        matrices.append(Matrix(weight, None, scale.view(torch.float32)))
        start += size
    return matrices


def padded(values: Tensor) -> Tensor:
    """With zeros up to whole groups, as a product needs its inputs."""
    missing = -values.shape[-1] % GROUP
    return nn.functional.pad(values, (0, missing)) if missing else values


def round_into(matrix: Matrix, weight: Tensor, inputs: Tensor | None = None) -> None:
    """Fill `matrix` from `weight`, [width, depth]. Sample `inputs`, [..., depth], show which channels matter most."""
    if weight.ndim > 2:
        for index, own in enumerate(weight):
            round_into(matrix.of_expert(index), own, inputs)
        return
    width, depth = weight.shape
    if matrix.weight.dtype != PACKED or (matrix.width, len(matrix.weight)) != (width, _part_sizes((width, depth))[0]):
        raise ValueError(f"the matrix was not made for a weight of {width} by {depth}")
    weight = padded(weight if weight.dtype in NUMBERS else weight.float()).contiguous()
    factors = _factors(weight, inputs)
    _balance(matrix, len(factors)).copy_(1 / factors)
    job = jobs.record(
        jobs.ROUNDING,
        source=weight.data_ptr(),
        numbers=NUMBERS[weight.dtype],
        depth=len(factors),
        factors=factors.data_ptr(),
        matrix=matrix.fields(),
    )
    threads.run(rounding_worker(), job)


def _factors(weight: Tensor, inputs: Tensor | None) -> Tensor:
    """What each channel's weights are multiplied by, and its inputs divided by.

    Mixing spreads a group's rounding error evenly, so a product's error goes as sum(w² f²) * sum(x² / f²).
    That is least for f⁴ = x² / w². Random signs keep a common offset from landing on one mixed weight.
    """
    powers = 1 / _powers(weight[:: len(weight) // _SAMPLED_LINES + 1], _WEIGHT_FLOOR)
    if inputs is not None:
        powers *= _powers(padded(inputs).flatten(0, -2), _INPUT_FLOOR)
    coins = torch.randint(2, powers.shape, generator=torch.Generator().manual_seed(0), device="cpu")
    return powers**0.25 * (2 * coins - 1)


def _powers(rows: Tensor, floor: float) -> Tensor:
    """Each channel's mean square, about 1 on average. Every row counts alike."""
    squares = rows.float().square()
    return (squares / squares.mean(1, keepdim=True)).nan_to_num(nan=1.0).mean(0).nan_to_num(nan=1.0) + floor


def reference(inputs: Tensor, matrix: Matrix) -> Tensor:
    """`linear.product` in float64, with the inputs rounded to bytes as there."""
    inputs = padded(inputs)
    depth = inputs.shape[-1]
    groups = _mixed(inputs.double() * _balance(matrix, depth))
    steps = groups.abs().amax(-1, keepdim=True).clamp(min=1e-30) / LARGEST_INPUT
    output = ((groups / steps).round() * steps).flatten(-2) @ _unpacked(matrix, depth).T
    return output if matrix.bias is None else output + matrix.bias


def _unpacked(matrix: Matrix, depth: int) -> Tensor:
    """The mixed weights, [width, depth]."""
    groups, (scales_start, scales_end, _) = depth // GROUP, sections(matrix.width, depth)
    words = matrix.weight[:scales_start].view(-1, groups, WORDS, LANES, 4).permute(0, 3, 1, 2, 4).flatten(3).long()
    levels = torch.tensor(LEVELS, dtype=torch.float64)[torch.cat([words % 16, words // 16], -1)] - MIDDLE
    scales = matrix.weight[scales_start:scales_end].view(-1, groups, LANES).transpose(1, 2)
    tiles = (levels * scales[..., None]).flatten(2)  # [tiles, LANES, depth]
    lines = torch.cat([tiles[:-1].flatten(0, 1)[: matrix.width - LANES], tiles[-1]])
    return lines if matrix.scale is None else lines * matrix.scale[:, None]


def _mixed(values: Tensor) -> Tensor:
    """[..., groups, GROUP]"""
    hadamard = values.new_ones(1, 1)
    while len(hadamard) < GROUP:
        hadamard = torch.kron(values.new_tensor([[1, 1], [1, -1]]), hadamard)
    return values.unflatten(-1, (-1, GROUP)) @ hadamard


def _balance(matrix: Matrix, depth: int) -> Tensor:
    return matrix.weight[sections(matrix.width, depth)[1] :].view(torch.float32)


def _part_sizes(shape: Shape) -> tuple[int, int]:
    """The bytes of a matrix's weight, and of its lines' scales."""
    width, depth = shape[-2:]
    return sections(width, parts(depth, GROUP) * GROUP)[-1], 4 * width


def _in_whole_lines(size: int) -> int:
    return parts(size, LINE) * LINE
