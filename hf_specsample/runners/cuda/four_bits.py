"""A 4-bit copy on the card, of a model that is offloaded from it. bitsandbytes rounds and multiplies."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ...memory import memory_of
from .. import compat
from ..cpu.projections import Projection, projections_of
from ..replaced import Replaced, bias_of

_BYTES_A_WEIGHT = 0.5 + 4 / 64  # each 64 have a scale


def size_of(projections: Sequence[Projection]) -> int:
    return int(_BYTES_A_WEIGHT * sum(projection.module.weight.numel() for projection in projections))


def rounded_model(model: nn.Module) -> Replaced:
    """The first call rounds all matrices, and later ones those whose weights have changed."""
    import bitsandbytes as bnb

    def product(packed: Tensor, state: Any, bias: Tensor | None, inputs: Tensor) -> Tensor:
        return bnb.matmul_4bit(inputs, packed.t(), state, bias=bias)

    copy, projections, products = memory_of(model).card_copy, projections_of(model, on_card=True), []
    for projection in projections:
        device = compat.compute_device(projection.module)
        if copy.get(projection.path, [None])[0] != (mark := (projection.mark(), device)):
            with torch.inference_mode(False):
                weight = projection.weight().to(device, projection.module.weight.dtype).contiguous()
                copy[projection.path] = mark, *bnb.functional.quantize_4bit(weight, blocksize=64, quant_type="nf4")
        _, packed, state = copy[projection.path]
        products.append(functools.partial(product, packed, state, bias_of(projection.module)))
    return Replaced(model, projections, products)
