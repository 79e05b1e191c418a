"""How far apart two sets of logits are."""

import torch
from torch import Tensor

_RULED_OUT = 1e4  # a logit this large in magnitude is a mask, not a score


def distance(actual: Tensor, expected: Tensor) -> float:
    """The worst row's relative distance between centred logits. Tokens that the model rules out do not count."""
    usable = expected.abs() < _RULED_OUT
    actual, expected = (torch.where(usable, logits, 0) for logits in (actual, expected))
    actual, expected = (logits - logits.mean(-1, keepdim=True) for logits in (actual, expected))
    return float(((actual - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-12)).max())
