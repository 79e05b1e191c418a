"""The draft's choice of one token, as a pure function that a CUDA graph can hold."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor


class Choice(NamedTuple):
    token: Tensor  # [batch, 1]
    confidence: Tensor  # [batch, 1]
    probs: Tensor  # [batch, vocab], which it was drawn from
    broken: Tensor  # [], whether the logits were not numbers


def choose(process: Callable[[Tensor], Tensor], is_shared: bool, logits: Tensor, noise: Tensor | None) -> Choice:
    """`process` applies the logits processors. `noise` is Exp(1), or None for the likeliest token.

    `is_shared` says that the target will draw with the same noise.
    """
    broken = ~logits.amax(-1).isfinite().all()
    logits = logits.float().nan_to_num(nan=0.0, posinf=0.0, neginf=-torch.inf)
    probs, _ = distribution(process(logits))
    weights = probs if noise is None else probs / noise
    best, token = weights.max(-1, keepdim=True)
    # The wider the winner's lead in the race, the likelier that it wins the target's too.
    confidence = (best / weights.sum(-1, keepdim=True)).nan_to_num() if is_shared else probs.gather(1, token)
    return Choice(token, confidence, probs, broken)


def distribution(scores: Tensor) -> tuple[Tensor, Tensor]:
    """Probabilities, and where there are none. A uniform stands in there, as the column may never be reached."""
    probs = scores.softmax(-1)
    invalid = probs[..., 0].isnan()  # one NaN spreads to the whole row
    return probs.nan_to_num_(nan=1 / probs.shape[-1]), invalid
