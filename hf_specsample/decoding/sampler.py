"""From logits to tokens: the draft's draw and the target's verdict."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..config import Rule
from ..drafters.base import UNDECIDED, Guess, overrule
from ..sampling import rules
from ..sampling.noise import Randomness, SharedNoise
from .processors import Processor, Processors


class Verdict(NamedTuple):
    tokens: Tensor  # [batch, K + 1]; a row's first `counts` stand
    counts: Tensor  # [batch], from 1 to K + 1
    scores: list[Tensor]  # K + 1 of [batch, vocab], after the processors
    invalid: Tensor  # [batch, K + 1]: where the scores are no distribution, so that plain sampling would raise


class Sampler:
    def __init__(
        self, processors: Iterable[Processor], do_sample: bool, rule: Rule, generator: torch.Generator | None
    ) -> None:
        self.processors = Processors(processors)
        self.do_sample = do_sample
        # The block rule needs every column's scores before it settles the first.
        self.rule: Rule = "rejection" if rule == "block" and self.processors.stateful else rule
        self._randomness = Randomness(generator)
        self.noise = SharedNoise(self._randomness)

    @property
    def ignores_draft(self) -> bool:
        """Whether each token is the target's own choice, which no way of drafting can then bias."""
        return not self.do_sample or self.rule == "coupled"

    def draw(self, ids: Tensor, logits: Tensor) -> Guess:
        """The draft's token after `ids`, from `logits`, [batch, vocab], which are left as they are."""
        broken = ~logits.amax(-1).isfinite().all()
        logits = logits.float().nan_to_num(nan=0.0, posinf=0.0, neginf=-torch.inf)
        probs, _ = _distribution(self.processors.for_draft(ids, logits))
        if not self.ignores_draft:
            token = rules.race(probs, self._randomness.exponential(probs))
            return Guess(token, probs.gather(1, token[:, None])[:, 0], probs, broken)
        # The wider the winner's lead in the race, the likelier that it wins the target's too.
        weights = probs / self.noise.at(ids.shape[1], probs) if self.do_sample else probs
        best, token = weights.max(-1)
        return Guess(token, (best / weights.sum(-1)).nan_to_num(), probs, broken)

    def verify_block(
        self, ids: Tensor, draft_probs: Sequence[Tensor | None], logits: Sequence[Tensor], decided: Tensor | None = None
    ) -> Verdict:
        """Judge the last K columns of `ids`, given K `draft_probs` and K + 1 float32 `logits`, each [batch, vocab].

        `decided`, [batch, K + 1], holds tokens that stand whatever the logits say. For stateless processors only.
        """
        start = ids.shape[1] - len(draft_probs)
        tokens = ids[:, start:]
        scores = [self.processors.for_target(ids[:, : start + place], column) for place, column in enumerate(logits)]
        if self.ignores_draft:
            picks = [self._choose(start + place, column) for place, column in enumerate(scores)]
            choices, invalid = (torch.stack(part, 1) for part in zip(*picks, strict=True))
            choices = choices if decided is None else overrule(choices, decided)
            return Verdict(choices, rules.coupled(tokens, choices) + 1, scores, invalid)

        target, invalid = _distribution(torch.stack(scores, 1))
        draft = _stacked(draft_probs, tokens, target)
        if decided is not None:
            target, draft = _certain(target, decided), _certain(draft, decided[:, :-1])
        rule = rules.block if self.rule == "block" else rules.rejection
        kept, weights = rule(tokens, draft, target, self._randomness.uniform(tokens))
        last = rules.race(weights, self._randomness.exponential(weights))
        chosen = torch.nn.functional.pad(tokens.long(), (0, 1)).scatter(1, kept[:, None], last[:, None])
        return Verdict(chosen, kept + 1, scores, invalid)

    def verify_column(
        self, ids: Tensor, logits: Tensor, token: Tensor | None = None, draft_probs: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """The token after `ids` and its scores: the drafted `token`, if there is one and it passes, or another."""
        scores = self.processors.for_target(ids, logits)
        if self.ignores_draft:
            choice, invalid = self._choose(ids.shape[1], scores)
        else:
            weights, invalid = _distribution(scores)
            if token is not None:
                tokens, target = token[:, None], weights[:, None].expand(-1, 2, -1)
                draft = _stacked([draft_probs], tokens, target)
                kept, weights = rules.rejection(tokens, draft, target, self._randomness.uniform(tokens))
            choice = rules.race(weights, self._randomness.exponential(weights))
            choice = choice if token is None else torch.where(kept == 1, token, choice)
        if invalid.any():
            fail_as_plain(scores)
        return choice, scores

    def _choose(self, column: int, scores: Tensor) -> tuple[Tensor, Tensor]:
        if not self.do_sample:
            return scores.argmax(-1), scores.new_zeros(len(scores), dtype=torch.bool)
        probs, invalid = _distribution(scores)
        return rules.race(probs, self.noise.at(column, probs)), invalid


def fail_as_plain(scores: Tensor) -> None:
    """Raise the error that plain `generate` raises for `scores` that are no distribution."""
    torch.multinomial(scores.softmax(-1).cpu(), 1)


def _distribution(scores: Tensor) -> tuple[Tensor, Tensor]:
    """Probabilities, and where there are none. A uniform stands in there, as the column may never be reached."""
    probs = scores.softmax(-1)
    invalid = probs[..., 0].isnan()  # one NaN spreads to the whole row
    return probs.nan_to_num_(nan=1 / probs.shape[-1]), invalid


def _stacked(draft_probs: Sequence[Tensor | None], tokens: Tensor, target: Tensor) -> Tensor:
    """The draft's distributions as [batch, K, vocab]."""
    draft = torch.zeros_like(target[:, 1:])
    for place, probs in enumerate(draft_probs):
        if probs is None:
            draft[:, place].scatter_(1, tokens[:, place, None].long(), 1.0)
        else:
            draft[:, place] = probs
    return draft


def _certain(probs: Tensor, decided: Tensor) -> Tensor:
    """`probs`, but one-hot at the decided tokens: every rule keeps a token that both models are sure of."""
    one_hot = torch.zeros_like(probs).scatter_(2, decided.clamp(min=0)[..., None], 1.0)
    return torch.where((decided == UNDECIDED)[..., None], probs, one_hot)
