"""The one interface to a planner, and the fixed length."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple

import numpy as np
import torch

from ...drafters.base import Drafter, Outlay
from ...drafters.draft import Draft
from ...drafters.guarded import Guarded
from ...runners.base import Scored
from ...runners.texts import Text
from ...stats import SpeculativeStats
from .clock import Clock
from .tally import Tally

Offers = dict[Guarded, Draft]  # the drafts of the free drafters that have one

_SURE = 0.55  # the confidence from which a free draft goes before a model's
_BUCKETS = (0, 3, 7, 15)  # draft lengths; for one batch size and cache length, a target compiles once for each


class Pricing(NamedTuple):
    """How a round's rows gain by a draft, and pay for it."""

    may_discard: bool = True  # the rules stay exact if a token is dropped for what it turned out to be
    in_step: bool = False  # all rows advance as far as the slowest
    rows_run_ahead: bool = True  # in lock-step, one that accepts more than the others keeps that for later
    by_row: bool = False  # each row can have a length of its own, and pays only for that
    waits_for_all: bool = True  # no row takes the place of one that ends, so the slowest sets the number of passes


class Planner:
    """It drafts as much as there is room for. No choice hangs on the clock, so a seed reproduces under every rule."""

    def __init__(
        self, drafters: Sequence[Guarded], clock: Clock, stats: SpeculativeStats, buckets: Sequence[int] = ()
    ) -> None:
        """A compiled target gets drafts of the lengths in `buckets` only, as each width has a graph of its own."""
        self._buckets = buckets
        self._drafters = drafters
        self._clock = clock
        self._stats = stats
        self.tallies: dict[Drafter, Tally] = defaultdict(Tally)  # of the costly drafters
        self.in_cascades: set[str] = set()  # the drafters that have worked in one
        self._running: tuple[Drafter, dict[Text, int]] | None = None  # this round's, and how long its rows were
        self._pricing = Pricing()

    def paused(self) -> AbstractContextManager[None]:
        """Around the caller's own work."""
        return self._clock.paused()

    def begin(self) -> None:
        """A pass over prompts begins."""
        self._clock.start()

    def draft(self, empty: Callable[[int], Draft], room: int, pricing: Pricing) -> Draft:
        """This round's draft, of at most `room` columns, from the drafter that suits it best. `empty` makes one."""
        self._clock.start()
        self._pricing = pricing
        room = max((length for length in self._buckets if length <= room), default=room)
        working = [drafter for drafter in self._drafters if room and not drafter.has_failed]
        if not working:
            return empty(0)
        draft = empty(room)
        self._open(draft)
        repays = functools.partial(self._repays_outlay, draft)
        costly = [drafter for drafter in working if not drafter.is_free and drafter.is_ready(repays)]
        free = [drafter for drafter in working if drafter.is_free and not (costly and drafter.is_standby)]
        offers = {drafter: draft.fork() for drafter in free}
        for drafter, offer in offers.items():
            drafter.propose(offer)
        self._clock.lap()
        offers = {drafter: offer for drafter, offer in offers.items() if offer.length}
        draft = self._choose(draft, offers, costly)
        if missing := self._bucket(draft.length) - draft.length:
            filler = draft.ids(1).expand(-1, missing)
            draft.add(filler, torch.zeros_like(filler))
        return draft

    def why_unused(self, drafter: Guarded) -> str:
        """For one that has not failed, and has no token in the output."""
        return f"{drafter.name} had no guess that was accepted"

    def _open(self, draft: Draft) -> None:
        """A round begins, with that empty `draft`."""

    def _repays_outlay(self, draft: Draft, outlay: Outlay) -> bool:
        return True

    def _bucket(self, length: int) -> int:
        return min((bucket for bucket in self._buckets if bucket >= length), default=length)

    def observe(self, draft: Draft, scored: Scored) -> None:
        """Follows every pass of the target."""
        laps, scoring = self._clock.stop()
        self._stats.draft_seconds += sum(laps)
        self._stats.target_seconds += scoring
        if self._running is not None:
            drafter, lengths = self._running
            self.tallies[drafter].drafts += 1
            gains = [max(len(text.tokens) - length - 1, 0) for text, length in lengths.items()]
            self.tallies[drafter].accepted += sum(gains) / len(gains)
            self._running = None
        self._learn(draft, scored, laps[1:], scoring)

    def _run(self, drafter: Guarded, draft: Draft) -> None:
        """Have a costly drafter fill `draft`."""
        drafter.propose(draft)
        guessing = draft.wanted[:, : draft.length].sum(1).tolist()
        if any(guessing):
            self._running = drafter, {text: len(text.tokens) for text in itertools.compress(draft.texts, guessing)}

    def _choose(self, draft: Draft, offers: Offers, costly: list[Guarded]) -> Draft:
        """One of the `offers`, or the empty `draft`, which one of the `costly` drafters may fill."""
        surest = max(offers.values(), key=_sureness, default=None)
        if surest is not None and (not costly or _sureness(surest) >= _SURE):
            return surest
        if costly:
            self._run(costly[0], draft)
            self._clock.lap()
        return draft

    def _learn(self, draft: Draft, scored: Scored, steps: list[float], scoring: float) -> None:
        """A fixed length has nothing to learn from the seconds of a round's `steps` and its `scoring`."""


def bucket_lengths(longest: int) -> list[int]:
    return [*(length for length in _BUCKETS if length < longest), longest]


def _sureness(offer: Draft) -> float:
    """The lowest confidence of any row in its first guess."""
    rows = zip(confidence_in(offer), offer.wanted, strict=True)
    return min((row[needed][0] for row, needed in rows if needed.any()), default=0.0)


def confidence_in(draft: Draft) -> np.ndarray:
    """[batch, room], with 0 past the draft's end."""
    confidence = np.zeros(draft.wanted.shape)
    confidence[:, : draft.length] = draft.confidence.tolist()
    return confidence
