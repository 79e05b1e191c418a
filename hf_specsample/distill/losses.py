"""Distances between a target's and a draft's next-token distributions.

Each takes finite log-probabilities, [positions, outcomes], and returns one value per position. The outcomes are the
vocabulary, or the target's likeliest tokens and one bucket for the rest.
"""

from collections.abc import Callable

import torch
from torch import Tensor

Loss = Callable[[Tensor, Tensor], Tensor]

_IMPOSSIBLE = -100.0  # a finite stand-in for log 0, so that a padded token cannot make a loss infinite


def overlap(target: Tensor, draft: Tensor) -> Tensor:
    """sum min(target, draft): the chance that a drafted token is accepted."""
    return torch.minimum(target, draft).exp().sum(-1)


def forward_kl(target: Tensor, draft: Tensor) -> Tensor:
    """sum target log(target / draft)."""
    return (target.exp() * (target - draft)).sum(-1)


def reverse_kl(target: Tensor, draft: Tensor) -> Tensor:
    """sum draft log(draft / target)."""
    return forward_kl(draft, target)


def total_variation(target: Tensor, draft: Tensor) -> Tensor:
    """sum |target - draft| / 2, which is 1 - overlap."""
    return (target.exp() - draft.exp()).abs().sum(-1) / 2


def acceptance(target: Tensor, draft: Tensor) -> Tensor:
    """w KL + (1 - w)(1 - overlap), w = exp(-3 overlap) held constant (arXiv 2602.23881).

    KL has useful gradients far from the target; close to it, the weight moves to the chance of rejection itself.
    """
    shared = overlap(target, draft)
    weight = torch.exp(-3 * shared.detach())
    return weight * forward_kl(target, draft) + (1 - weight) * (1 - shared)


LOSSES: dict[str, Loss] = {loss.__name__: loss for loss in (forward_kl, reverse_kl, total_variation, acceptance)}


def log_probs(logits: Tensor, temperature: float) -> Tensor:
    """Greedy decoding, temperature 0, is trained and measured at 1."""
    values = (logits.float() / (temperature or 1.0)).log_softmax(-1)
    return values.masked_fill(values.isneginf(), _IMPOSSIBLE)


def bucketed(values: Tensor, tokens: Tensor) -> Tensor:
    """Log-probabilities of `tokens` [positions, k], then of all the others together: [positions, k + 1]."""
    # Summed, not taken from 1: a small remainder would be lost to rounding.
    rest = values.scatter(-1, tokens, _IMPOSSIBLE).logsumexp(-1, keepdim=True)
    return torch.cat([values.gather(-1, tokens), rest], -1)


def likeliest(values: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The `count` likeliest tokens, and their `bucketed` log-probabilities."""
    tokens = values.topk(min(count, values.shape[-1])).indices
    return tokens, bucketed(values, tokens)
