"""The first step of a round: running the drafters as the controller directs."""

import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..drafters.base import Drafter, Guess, Proposal
from ..drafters.controller import FixedLength, Report, Source, TunedLength
from ..drafters.lookup import LookupDrafter
from ..models.clock import Clock
from ..models.ranks import Ranks


class Proposer:
    def __init__(
        self,
        controller: FixedLength | TunedLength,
        drafter: Drafter | None,
        lookup: LookupDrafter | None,
        *,
        may_discard: bool,
        clock: Clock,
        ranks: Ranks,
        fall_back: Callable[[str], None],
    ) -> None:
        """`may_discard` says that the rule stays exact if a token is dropped for what it turned out to be."""
        self._controller, self._drafter, self._lookup = controller, drafter, lookup
        self._may_discard, self._clock, self._ranks, self._fall_back = may_discard, clock, ranks, fall_back
        self._source: Source | None = None
        self._marks: list[Any] = []
        self._guesses: list[np.ndarray] = []  # a tuned round's tokens and confidences, each [2, batch]
        self._copy: tuple[np.ndarray, np.ndarray] | None = None

    @property
    def longest(self) -> int:
        return self._controller.longest

    def start(self, ids: Tensor) -> float:
        """Let the drafters read the prompt; returns the seconds that took."""
        began = time.perf_counter()
        if self._lookup:
            self._lookup.start(ids)
        if self._drafter and self._controller.wants_prompt_read():
            self._guarded(self._drafter.start, ids)
        return time.perf_counter() - began

    def propose(self, proposal: Proposal, room: int) -> None:
        """Grow `proposal` by at most `room` columns."""
        self._source, self._copy, self._marks, self._guesses = None, None, [], []
        if room and (self._drafter or self._lookup):
            self._draft(proposal, room)
        if self._ranks.sharded and room:
            self._follow_leader(proposal, room)

    def settle(self, proposal: Proposal, length: int, seconds: float) -> float:
        """After a round of `seconds` that left `length` tokens committed. Returns how many went on drafting."""
        if self._drafter:
            self._guarded(self._drafter.rewind, length - 1)
        steps = [self._clock.seconds(*pair) for pair in zip(self._marks, self._marks[1:], strict=False)]
        if (self._drafter or self._lookup) and isinstance(self._controller, TunedLength):
            self._teach(self._controller, proposal)
            scoring = seconds - sum(steps)
            self._controller.finish(Report(self._source, proposal.length, length - proposal.start, steps, scoring))
        return sum(steps)

    def drop_drafter(self, reason: str) -> None:
        self._drafter = None
        self._fall_back(reason)

    def give_up(self, reason: str) -> None:
        self._lookup = None
        self.drop_drafter(reason)

    def _draft(self, proposal: Proposal, room: int) -> None:
        self._copy = self._lookup.preview(proposal, room) if self._lookup else None
        copy_confidence = None if self._copy is None else self._copy[1]
        self._source = self._controller.choose(proposal.ahead, room, self._drafter is not None, copy_confidence)
        drafter = {"model": self._drafter, "lookup": self._lookup, None: None}[self._source]
        if drafter is None:
            return
        tuner = self._controller if isinstance(self._controller, TunedLength) else None
        self._marks.append(self._clock.mark())
        more = True
        while more and proposal.length < room and (guess := self._guarded(drafter.propose, proposal)):
            proposal.add(guess)
            if tuner:
                self._guesses.append(np.array(torch.stack([guess.token.float(), guess.confidence.float()]).tolist()))
                more = tuner.wants_more(self._guesses[-1][1])
            self._marks.append(self._clock.mark())
        if tuner and self._may_discard:
            proposal.cut(tuner.worth_scoring())

    def _follow_leader(self, proposal: Proposal, room: int) -> None:
        """Only the leader drafts. The others need its tokens, to feed their shards; their verdicts are not used."""
        tokens = torch.nn.functional.pad(proposal.tokens, (0, room - proposal.length), value=-1)
        tokens = self._ranks.agree(tokens)
        if not self._ranks.leads:
            for column in tokens[:, tokens[0] >= 0].unbind(1):
                proposal.add(Guess(column, torch.ones_like(column)))

    def _teach(self, tuner: TunedLength, proposal: Proposal) -> None:
        """Compare guesses with what was decided. Those that were never scored show as much as those that were."""
        lessons: dict[Source, tuple[np.ndarray, np.ndarray]] = {} if self._copy is None else {"lookup": self._copy}
        if self._source == "model" and self._guesses:
            tokens, confidence = np.stack(self._guesses, 2)
            lessons["model"] = tokens, confidence
        for source, (tokens, confidence) in lessons.items():
            seen: list[tuple[float, bool]] = []
            for index, (row, ahead) in enumerate(zip(proposal.rows, proposal.ahead, strict=True)):
                for place in range(ahead, min(len(row) - proposal.start, tokens.shape[1])):
                    if not confidence[index, place]:
                        break
                    seen.append((confidence[index, place], row[proposal.start + place] == tokens[index, place]))
                    if not seen[-1][1]:
                        break
            if seen:
                tuner.learn(source, *np.array(seen).T)

    def _guarded(self, method: Callable[[Any], Any], argument: Any) -> Any:
        """A draft must never be the reason that a call fails."""
        try:
            return method(argument)
        except Exception as error:
            self.drop_drafter(f"the draft failed ({type(error).__name__}: {error})")
            return None
