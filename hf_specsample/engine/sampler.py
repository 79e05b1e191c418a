"""From logits to tokens: the draft's draw, and the walk that verifies a draft."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..config import Rule
from ..drafters.draft import UNDECIDED, Draft, overrule
from ..drafters.rows import Rows
from ..runners.base import Scored
from ..runners.ranks import Ranks
from ..sampling import rules
from ..sampling.choice import Choose, choose, distribution
from ..sampling.noise import Randomness, SharedNoise
from ..sampling.vocabulary import align
from ..stats import Origin
from .graphed_draw import replayed
from .processors import Processor, apply, is_stateless


class Column(NamedTuple):
    """One committed token for each row, and what plain `generate` would have recorded beside it."""

    tokens: list[int]
    origins: list[Origin]
    logits: Tensor  # [batch, vocab], float32
    scores: Tensor  # the same, after the processors
    scored: Scored
    place: int  # among the logits of `scored`


class Sampler:
    def __init__(
        self,
        processors: Iterable[Processor],
        do_sample: bool,
        rule: Rule,
        generator: torch.Generator | None,
        ranks: Ranks | None = None,
        graphs: dict[Any, Any] | None = None,
    ) -> None:
        """With `graphs`, where they are kept, the draft's draw is replayed."""
        self._for_target = list(processors)
        self._for_draft = list(filter(is_stateless, self._for_target))
        self.is_stateful = len(self._for_draft) < len(self._for_target)
        self.do_sample = do_sample
        # The block rule needs every column's scores before it settles the first.
        self.rule: Rule = "rejection" if rule == "block" and self.is_stateful else rule
        self._randomness = Randomness(generator)
        self.noise = SharedNoise(self._randomness)
        self._ranks = ranks or Ranks()
        eager = functools.partial(choose, functools.partial(apply, self._for_draft), self.ignores_draft)
        self._choose: Choose = eager if graphs is None else replayed(eager, graphs, self._for_draft, self.rule)

    @property
    def ignores_draft(self) -> bool:
        """Whether each token is the target's own choice, which no way of drafting can then bias."""
        return not self.do_sample or self.rule == "coupled"

    def draw(self, draft: Draft, logits: Tensor) -> None:
        """Add a column to `draft`, drawn from `logits`, [batch, vocab], which are left as they are."""
        logits = align(logits.to(draft.ids.device), draft.vocab)
        noise = None
        if self.do_sample:
            column = draft.ids.shape[1]
            noise = self.noise.at(column, logits) if self.ignores_draft else self._randomness.exponential(logits)
        token, confidence, probs, broken = self._choose(draft.ids, logits, noise)
        draft.broken = broken if draft.broken is None else draft.broken | broken
        draft.add(token, confidence, probs)

    def verify(self, rows: Rows, draft: Draft, scored: Scored) -> Iterator[Column]:
        """Walk along `draft`, committing columns to `rows` until one departs from it. None, if `scored` is spoilt.

        Columns are judged a span at a time, with one transfer from the device for each. The span is the whole pass,
        unless a processor keeps state: it must never see a prefix that is then rejected.
        """
        width = scored.logits.shape[1]
        span = 1 if self.is_stateful else width
        spoilt = draft.ids.new_zeros(()) if scored.spoilt is None else scored.spoilt.to(draft.ids.device)
        spoilt = spoilt.expand(len(draft.ids), 1)
        if self.is_stateful:
            self.noise.give_back()  # a processor that draws random numbers must find them in their usual order
            if scored.spoilt is not None and self._ranks.agree(spoilt).any():
                return
        for first in range(0, width, span):
            places = range(first, first + span)
            logits = [scored.logits[:, place].to(draft.ids.device, torch.float32, copy=True) for place in places]
            prefixes = [draft.ids[:, : draft.start + place] for place in places]
            scores = [apply(self._for_target, *pair) for pair in zip(prefixes, logits, strict=True)]
            verdict = self._judge(draft, first, scores)
            is_spoilt, drafted, tokens, counts, invalid = self._fetch(spoilt, draft.tokens, *verdict)
            if any(is_spoilt[0]):
                return
            for row, (count,) in enumerate(counts):
                rows.decide(row, tokens[row][:count], drafted[row], first)

            for index, place in enumerate(places):
                if any(row[index] for row in invalid):
                    fail_as_plain(scores[index])
                if not rows.has_column():
                    return
                column, origins = rows.commit()
                self.noise.advance(draft.start + place + 1)
                yield Column(column, origins, logits[index], scores[index], scored, place)
                # The next logits hold only if every row committed the token that the target was fed.
                if rows.done or place == draft.length or column != [row[place] for row in drafted]:
                    return

    def _judge(self, draft: Draft, first: int, scores: list[Tensor]) -> tuple[Tensor, Tensor, Tensor]:
        """Each row's tokens for n columns of `scores` from the place `first`, of which its first `counts` stand.

        Returns tokens, counts and where the scores are no distribution: [batch, n or more], [batch, 1], [batch, n].
        """
        end = first + len(scores)
        tokens = draft.tokens[:, first:end]
        if self.ignores_draft:
            chosen, invalid = self._own_choices(draft.start + first, scores)
            chosen = chosen if draft.decided is None else overrule(chosen, draft.decided[:, first:end])
            kept = rules.coupled(tokens[:, : len(scores) - 1], chosen)
        else:
            target, invalid = distribution(torch.stack(scores, 1))
            if tokens.shape[1] == len(scores):  # the bonus token's scores are missing, and what stands in is not used
                target = torch.cat([target, target[:, -1:]], 1)
            probs = _stacked(draft.probs[first:end], tokens, target)
            if draft.decided is not None:
                decided = draft.decided[:, first : first + target.shape[1]]
                target = _certain(target, decided)
                probs = _certain(probs, decided[:, :-1])
            rule = rules.block if self.rule == "block" else rules.rejection
            kept, weights = rule(tokens, probs, target, self._randomness.uniform(tokens))
            last = rules.race(weights, self._randomness.exponential(weights))
            chosen = torch.nn.functional.pad(tokens.long(), (0, 1)).scatter(1, kept[:, None], last[:, None])
        return chosen, torch.minimum(kept + 1, rules.leading(~invalid))[:, None], invalid

    def _own_choices(self, column: int, scores: list[Tensor]) -> tuple[Tensor, Tensor]:
        """What plain `generate` would pick from `column` on, and where it would raise."""
        if not self.do_sample:
            chosen = torch.stack([part.argmax(-1) for part in scores], 1)
            return chosen, torch.zeros_like(chosen, dtype=torch.bool)
        probs, invalid = distribution(torch.stack(scores, 1))
        noise = [self.noise.at(column + index, part) for index, part in enumerate(scores)]
        return rules.race(probs, torch.stack(noise, 1)), invalid

    def _fetch(self, *parts: Tensor) -> list[list[list[int]]]:
        """Tensors of [batch, n] as lists, in one transfer from the device."""
        table = self._ranks.agree(torch.cat([part.long() for part in parts], 1)).cpu()
        return [part.tolist() for part in table.split([part.shape[1] for part in parts], 1)]


def fail_as_plain(scores: Tensor) -> None:
    """Raise the error that plain `generate` raises for `scores` that are no distribution."""
    torch.multinomial(scores.softmax(-1).cpu(), 1)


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
