"""A 4-bit copy on the card, of a model that is offloaded from it. bitsandbytes rounds and multiplies."""

import functools
from collections.abc import Hashable, Sequence
from typing import Any

from torch import Tensor, nn

from .. import compat
from ..copies import Copy, up_to_date
from ..projections import Projection, projections_of
from ..replaced import Replaced, bias_of

_BYTES_A_WEIGHT = 0.5 + 4 / 64  # each 64 have a scale


def size_of(projections: Sequence[Projection]) -> int:
    return int(_BYTES_A_WEIGHT * sum(projection.module.weight.numel() for projection in projections))


def rounded_model(model: nn.Module) -> Replaced:
    """The first call rounds all matrices, and later ones those whose weights have changed."""
    import bitsandbytes as bnb

    def product(matrix: tuple[Tensor, Any], bias: Tensor | None, inputs: Tensor) -> Tensor:
        packed, state = matrix
        return bnb.matmul_4bit(inputs, packed.t(), state, bias=bias)

    def round_stale(copy: Copy, stale: dict[int, Hashable]) -> None:
        for index, mark in stale.items():
            weight = projections[index].weight().to(device, projections[index].module.weight.dtype).contiguous()
            copy.matrices[index] = bnb.functional.quantize_4bit(weight, blocksize=64, quant_type="nf4")
            copy.marks[index] = mark

    projections, device = projections_of(model, on_card=True), compat.input_device(model)
    matrices = up_to_date(model, 4, device, projections, lambda shapes: [None] * len(shapes), round_stale)
    pairs = zip(matrices, projections, strict=True)
    products = [functools.partial(product, matrix, bias_of(one.module)) for matrix, one in pairs]
    return Replaced(model, projections, products)
