"""Multiplying FP8 weights by the scales that are saved beside them."""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

# A scale's name has one of these in place of its weight's own ending. Publishers differ.
_SCALES = ("weight_scale_inv", "scale_inv", "weight_scale", "scale", "qscale_weight")
_EXPONENT_BIAS = 127  # of a scale that is one byte, and a power of two


def is_narrow(tensor: Tensor) -> bool:
    return tensor.dtype in (torch.float8_e4m3fn, torch.float8_e4m3fnuz, torch.float8_e5m2, torch.int8)


def widened(tensors: Mapping[str, Tensor], block: Sequence[int] | None, dtype: torch.dtype) -> dict[str, Tensor]:
    """`tensors` without scales, and with each 8-bit weight in `dtype`. `block` is the config's, if it gives one."""
    result = {
        name: tensor for name, tensor in tensors.items() if not name.endswith(("input_scale", "activation_scale"))
    }
    for name, weight in tensors.items():
        if not is_narrow(weight):
            continue
        stem = name.removesuffix("weight") if name.endswith(".weight") else name + "_"  # fused experts have no ending
        found = [stem + ending for ending in _SCALES if stem + ending in tensors]
        if not found or stem + "weight_zero_point" in tensors:
            raise ValueError(f"{name} is quantised in an unknown way")
        result[name] = _scaled(weight.float(), result.pop(found[0]), block).to(dtype)
    return result


def _scaled(weight: Tensor, scale: Tensor, block: Sequence[int] | None) -> Tensor:
    """One scale serves the whole matrix, a row, or a block. The last block of a row or column may be cut short."""
    scale = (scale.float() - _EXPONENT_BIAS).exp2() if scale.dtype == torch.uint8 else scale.float()
    scale = scale.reshape(*scale.shape, *[1] * (weight.ndim - scale.ndim))
    for axis in (-2, -1):
        length, count = weight.shape[axis], scale.shape[axis]
        size = block[axis] if block and math.ceil(length / block[axis]) == count else math.ceil(length / count)
        scale = scale.repeat_interleave(size, axis).narrow(axis, 0, length)
    return weight * scale
