"""From a scored draft to the columns that may be committed."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from ..drafters.base import Proposal
from ..models.ranks import Ranks
from ..models.target import Block
from ..stats import Origin
from .ledger import Ledger
from .sampler import Sampler, fail_as_plain


class Column(NamedTuple):
    place: int  # in the block
    tokens: list[int]  # [batch]
    origins: list[Origin]
    scores: Tensor  # [batch, vocab]


class Outcome(NamedTuple):
    columns: Iterator[Column]  # commit each before asking for the next
    poisoned: bool  # the block holds NaN, which attention spreads back to the columns before its cause
    draft_broken: bool


class Verifier:
    def __init__(self, sampler: Sampler, ledger: Ledger, ranks: Ranks) -> None:
        self._sampler, self._ledger, self._ranks = sampler, ledger, ranks

    def verify(self, proposal: Proposal, block: Block) -> Outcome:
        """Nothing is decided until `columns` is read, so a poisoned block can be scored again."""
        parts = [_alarms(proposal, block), proposal.tokens.T]
        if self._sampler.processors.stateful:
            alarms, fed = self._fetch(parts)
            return Outcome(self._lazily(proposal, block, fed), *map(any, alarms))
        decided = None if proposal.decided is None else proposal.decided[:, : proposal.length + 1]
        draft_probs = [guess.probs for guess in proposal.guesses]
        verdict = self._sampler.verify_block(proposal.ids, draft_probs, block.logits, decided)
        alarms, fed, tokens, (counts,), invalid = self._fetch(
            [*parts, verdict.tokens.T, verdict.counts[None], verdict.invalid.T]
        )

        def columns() -> Iterator[Column]:
            for row, count in enumerate(counts):
                for place in range(proposal.ahead[row], min(count, block.width)):
                    origin = _origin(place, accepted=place < count - 1, length=proposal.length)
                    self._ledger.decide(row, tokens[place][row], origin, place)
            for place in range(block.width):
                if not self._ledger.has_column():
                    return
                if any(invalid[place]):
                    fail_as_plain(verdict.scores[place])
                column = Column(place, *self._ledger.take_column(), verdict.scores[place])
                yield column
                if not _follows_draft(column, fed):
                    return

        return Outcome(columns(), *map(any, alarms))

    def _lazily(self, proposal: Proposal, block: Block, fed: list[list[int]]) -> Iterator[Column]:
        """One column at a time, so that no processor sees a prefix that is then rejected."""
        self._sampler.noise.give_back()  # a processor that draws random numbers must find them in their usual order
        for place in range(block.width):
            drafted = place < proposal.length
            guess = (proposal.tokens[:, place], proposal.guesses[place].probs) if drafted else ()
            ids = proposal.ids[:, : proposal.start + place]
            chosen, scores = self._sampler.verify_column(ids, block.logits[place], *guess)
            for row, token in enumerate(self._ranks.agree(chosen).tolist()):
                origin = _origin(place, accepted=drafted and token == fed[place][row], length=proposal.length)
                self._ledger.decide(row, token, origin, place)
            column = Column(place, *self._ledger.take_column(), scores)
            yield column
            if not _follows_draft(column, fed):
                return

    def _fetch(self, parts: list[Tensor]) -> list[list[list[int]]]:
        """Tensors of [n, batch] as lists, in the round's one transfer from the device."""
        lines = iter(self._ranks.agree(torch.cat([part.long() for part in parts])).tolist())
        return [[next(lines) for _ in range(len(part))] for part in parts]


def _alarms(proposal: Proposal, block: Block) -> Tensor:
    """Whether the target's block and the draft's logits held NaN, as [2, batch]."""
    broken = torch.stack([torch.zeros_like(block.poisoned), *proposal.alarms]).any()
    return torch.stack([block.poisoned, broken])[:, None].expand(-1, len(proposal.ids))


def _origin(place: int, *, accepted: bool, length: int) -> Origin:
    return "accepted" if accepted else "recovered" if place < length else "bonus"


def _follows_draft(column: Column, fed: list[list[int]]) -> bool:
    """The next column's logits hold only if every row committed the token that the target was fed."""
    return column.place < len(fed) and column.tokens == fed[column.place]
