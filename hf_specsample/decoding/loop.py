"""The rounds: propose, score, verify, commit."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from ..drafters.base import Proposal
from ..models.target import Block, Target
from ..stats import SpeculativeStats
from .ledger import Ledger
from .proposer import Proposer
from .sampler import Sampler
from .transcript import Transcript
from .verifier import Outcome, Verifier


@dataclass
class Loop:
    target: Target
    sampler: Sampler
    verifier: Verifier
    ledger: Ledger
    transcript: Transcript
    stats: SpeculativeStats

    def run(self, make_proposer: Callable[[int], Proposer]) -> None:
        """`make_proposer` takes the width of the target's logits, which only its first pass reveals."""
        self.sampler.noise.advance(self.transcript.length)
        try:
            proposer = self._first_round(make_proposer)
            while not self.transcript.done:
                self._round(proposer)
        finally:
            self.sampler.noise.give_back()
            self.target.close(self.transcript.length - 1)

    def _first_round(self, make_proposer: Callable[[int], Proposer]) -> Proposer:
        """Both models read the prompt."""
        began = time.perf_counter()
        proposal = self.ledger.blank_proposal(self.transcript.ids, 0)
        block = self.target.prefill(proposal.ids)
        outcome = self.verifier.verify(proposal, block)
        self.stats.target_seconds += time.perf_counter() - began
        proposer = make_proposer(block.logits[0].shape[1])
        self.stats.draft_seconds += proposer.start(proposal.ids)
        self._commit(proposal, block, outcome)
        return proposer

    def _round(self, proposer: Proposer) -> None:
        began = time.perf_counter()
        if obstacle := self.target.obstacle(self.transcript.length):
            proposer.give_up(obstacle)
        room = min(proposer.longest, self.target.room(self.transcript.length))
        proposal = self.ledger.blank_proposal(self.transcript.ids, room)
        proposer.propose(proposal, room)

        block = self.target.score(proposal.ids)
        outcome = self.verifier.verify(proposal, block)
        if outcome.poisoned and proposal.length:
            proposer.give_up("the target's logits held NaN")
            block = self.target.score_up_to_nan(proposal.ids)
            outcome = self.verifier.verify(proposal, block)
        elif outcome.draft_broken:
            proposer.drop_drafter("the draft's logits held NaN or infinity")
        seconds = time.perf_counter() - began

        self._commit(proposal, block, outcome)
        self.target.rewind(self.transcript.length - 1)
        drafting = proposer.settle(proposal, self.transcript.length, seconds)
        self.stats.draft_seconds += drafting
        self.stats.target_seconds += seconds - drafting

    def _commit(self, proposal: Proposal, block: Block, outcome: Outcome) -> None:
        self.ledger.count_draft(proposal)
        for column in outcome.columns:
            self.sampler.noise.advance(self.transcript.length + 1)
            self.transcript.commit(column, block)
            if self.transcript.done:
                return
            self.ledger.finish(self.transcript.finished)
