"""The three exact rules. They take their randomness as arguments, so a test can enumerate it.

Shapes: tokens [batch, K], draft [batch, K, vocab], target [batch, K + 1, vocab], uniforms [batch, K].
`rejection` and `block` return how many draft tokens each row keeps, [batch], and the weights from which its next
token is drawn, [batch, vocab].
"""

import torch
from torch import Tensor


def race(weights: Tensor, noise: Tensor) -> Tensor:
    """A draw in proportion to `weights`, given Exp(1) `noise`. This is how `torch.multinomial` draws one sample."""
    return (weights / noise).argmax(-1)


def rejection(tokens: Tensor, draft: Tensor, target: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor]:
    """Chen et al. 2023, arXiv 2302.01318, Algorithm 2: keep token x with probability min(1, target(x) / draft(x))."""
    kept = leading(uniforms < _ratios(tokens, draft, target))
    return kept, _residual(draft, target, kept, 1.0)


def block(tokens: Tensor, draft: Tensor, target: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor]:
    """Sun et al. 2024, arXiv 2403.10444, Algorithm 2: a later token can make up for an unlikely earlier one."""
    weights, thresholds = block_thresholds(tokens, draft, target)
    lengths = torch.arange(1, tokens.shape[1] + 1, device=tokens.device)
    kept = torch.nn.functional.pad(lengths * (uniforms < thresholds), (1, 0)).amax(1)
    return kept, _residual(draft, target, kept, weights.gather(1, kept[:, None]))


def block_thresholds(tokens: Tensor, draft: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
    """The paper's w for prefixes of 0 to K tokens, [batch, K + 1], and its h for those of 1 to K, [batch, K]."""
    running = [target.new_ones(len(tokens))]
    for ratio in _ratios(tokens, draft, target).unbind(1):
        running.append((running[-1] * ratio).clamp(max=1))
    weights = torch.stack(running, 1)
    surplus = (weights[:, :-1, None] * target[:, :-1] - draft).clamp(min=0).sum(-1)
    inner = (surplus / (surplus + (1 - weights[:, :-1]))).nan_to_num(nan=1.0)
    return weights, torch.cat([inner, weights[:, -1:]], 1)[:, 1:]


def coupled(tokens: Tensor, choices: Tensor) -> Tensor:
    """Daliri et al. 2024, arXiv 2408.07978: keep draft tokens while they equal the target's own, [batch, K + 1].

    Both models draw with the same noise, or both decode greedily.
    """
    return leading(tokens == choices[:, :-1])


def leading(passed: Tensor) -> Tensor:
    """How many of each row pass before the first that does not."""
    return passed.long().cumprod(1).sum(1)


def _ratios(tokens: Tensor, draft: Tensor, target: Tensor) -> Tensor:
    index = tokens[..., None]
    return (target[:, :-1].gather(2, index) / draft.gather(2, index))[..., 0]


def _residual(draft: Tensor, target: Tensor, kept: Tensor, weight: Tensor | float) -> Tensor:
    """max(weight * target - draft, 0) after the kept tokens; the target's own if all are kept or that rounds to 0."""
    rows, length = torch.arange(len(kept), device=kept.device), draft.shape[1]
    following = target[rows, kept]
    if not length:
        return following
    residual = (weight * following - draft[rows, kept.clamp(max=length - 1)]).clamp(min=0)
    usable = (kept < length) & (residual.sum(-1) > 0)
    return torch.where(usable[:, None], residual, following)
