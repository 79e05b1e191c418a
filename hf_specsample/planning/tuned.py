"""The tuned length: each round takes the drafter and the length that are worth most, which may be none."""

from collections import Counter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..drafters.draft import Draft
from ..drafters.guarded import Guarded
from ..drafters.rows import Rows
from ..runners.base import Scored
from ..runners.devices import download
from . import worth
from .costs import latest_steps, step_seconds
from .experience import Experience
from .planner import Offers, Planner, confidence_in

LONGEST = 23
_FIRST_MEASUREMENTS = 2  # of passes, and of a drafter's steps, before their cost is believed
_PLAIN_EVERY = 96  # rounds; a plain pass is the yardstick for all others
_PROBE_LENGTH = 2  # the first step also catches up on the text, so only the second shows what a step costs
_PASSES_TO_RECORD = 2  # a compiled target warms up and then records a graph, for each width and each new cache

_USUAL_REPLY = 128  # tokens; a reply that can end at any time is expected to go on for this, and its length so far
_READING_GAMBLE = 0.05  # of the expected time, may go on the backlog of a drafter that is not expected to pay
_READING_PRIOR = 2.0  # a small model reads less efficiently than its size says, until measured
_TELLING_BACKLOG = 16  # a smaller one takes no longer than a step


class TunedPlanner(Planner):
    def __init__(self, *args: Any, experience: Experience, may_discard: bool, rows_run_ahead: bool) -> None:
        """`may_discard` says that the rule stays exact if a token is dropped for what it turned out to be."""
        super().__init__(*args)
        self._known = experience
        self._may_discard = may_discard
        self._rows_run_ahead = rows_run_ahead
        self._prompt_length: int | None = None
        self._prompt_pass = (0.0, 1)  # its seconds and columns
        self._previous: Guarded | None = None  # who drafted the previous round, and so has no backlog
        self._passes: Counter[int] = Counter()  # by width
        self._forget_round()

    def _forget_round(self) -> None:
        """These carry a round's choice over to `_learn`."""
        self._drafter: Guarded | None = None
        self._is_probe = False
        self._backlog = 0.0
        self._steps = 0  # of a costly drafter
        self._forecast = 0.0
        self._guesses: dict[Guarded, tuple[Tensor, Tensor, np.ndarray]] = {}

    def _choose(self, rows: Rows, draft: Draft, offers: Offers, costly: list[Guarded]) -> Draft:
        known = self._known
        self._guesses = {drafter: _guesses_in(offer) for drafter, offer in offers.items()}
        if known.scoring.measured < _FIRST_MEASUREMENTS or known.rounds % _PLAIN_EVERY == _PLAIN_EVERY - 1:
            return draft
        chances = {drafter: np.full(draft.open.shape, known.acceptance[drafter.name].typical()) for drafter in costly}
        chances = {drafter: odds for drafter, odds in chances.items() if self._repays(drafter, odds, rows, draft)}
        for drafter, offer in offers.items():
            chances[drafter] = known.acceptance[drafter.name].chances(confidence_in(offer))
        best = {drafter: self._worth(drafter, odds, draft).max() for drafter, odds in chances.items()}
        if not best:
            return draft
        drafter = max(best, key=best.__getitem__)
        if best[drafter] <= 0:
            drafter = next(iter(best))
            self._is_probe = known.may_probe or self._is_unmeasured(drafter)
            if not self._is_probe:
                return draft
        self._drafter = drafter
        if drafter.is_free:
            draft = offers[drafter]
            draft.cut(_PROBE_LENGTH if self._is_probe else self._best_cut(drafter, chances[drafter], draft))
        else:
            self._fill(drafter, chances[drafter], rows, draft)
        self._forecast = self._reach(chances[drafter], draft)[: draft.length].sum()
        return draft

    def _fill(self, drafter: Guarded, chances: np.ndarray, rows: Rows, draft: Draft) -> None:
        """Run a costly drafter. Each column's confidence takes the place of its forecast in `chances`."""
        least = _PROBE_LENGTH if self._is_probe or self._is_unmeasured(drafter) else 1
        judged = [0]

        def wants_more(draft: Draft) -> bool:
            if draft.length:
                self._clock.lap()
                judged.append(draft.length)
                confidence = np.array(draft.confidence[-1].tolist())
                chances[:, draft.length - 1] = self._known.acceptance[drafter.name].chances(confidence)
            if draft.length < least or self._is_probe:
                return draft.length < least
            if rows.end_in(draft):
                return False
            return bool(self._worth(drafter, chances, draft)[draft.length :].argmax() > 0)

        best = 0 if self._is_probe else int(self._worth(drafter, chances, draft).argmax())
        draft.planned = min(max(best, least), draft.room)
        draft.judge = wants_more
        self._backlog = drafter.backlog(rows)
        drafter.propose(rows, draft)
        if draft.length != judged[-1] or not draft.length:
            self._clock.lap()
        if draft.length:
            self._guesses[drafter] = _guesses_in(draft)
        else:
            self._known.acceptance[drafter.name].observe(chances[:1, 0], np.zeros(1))  # no guess is a miss
        self._steps = max(draft.length, 1)
        # A probe is scored whole, as it must also show whether a wider pass has become cheaper.
        if self._may_discard and not self._is_probe and judged[-1]:
            draft.cut(self._best_cut(drafter, chances, draft))

    def _best_cut(self, drafter: Guarded, chances: np.ndarray, draft: Draft) -> int:
        """How many of the drafted columns pay for their place in the target's pass."""
        gains = self._gains(chances, draft)
        _, width_prices = self._prices(draft)
        values = worth.by_length(gains, 0.0, width_prices)
        if drafter.is_free:
            values += worth.left_for_next(gains, self._known.pass_price, width_prices)
        return int(values[: draft.length + 1].argmax())

    def _repays(self, drafter: Guarded, chances: np.ndarray, rows: Rows, draft: Draft) -> bool:
        """Whether the tokens still to come can repay the time that `drafter` needs to catch up on the text."""
        known = self._known
        pass_seconds = self._pass_seconds(draft)
        seconds, columns = self._prompt_pass
        prior = _READING_PRIOR * (seconds - pass_seconds[0]) / columns
        reading = drafter.backlog(rows) * known.backlog_seconds.get(drafter.name, prior)
        if reading <= pass_seconds[0]:
            return True
        to_come = rows.max_length - rows.length
        if rows.may_end_early:
            to_come = min(to_come, _USUAL_REPLY + rows.length - (self._prompt_length or 0))
        saved = worth.seconds_saved(self._gains(chances, draft), step_seconds(known.steps[drafter.name]), pass_seconds)
        return reading <= to_come * max(saved, _READING_GAMBLE * pass_seconds[0])

    def _worth(self, drafter: Guarded, chances: np.ndarray, draft: Draft) -> np.ndarray:
        rate, width_prices = self._prices(draft)
        step_price = rate * step_seconds(self._known.steps[drafter.name])
        return worth.by_length(self._gains(chances, draft), step_price, width_prices)

    def _prices(self, draft: Draft) -> tuple[float, np.ndarray]:
        """In tokens: of a second, and by length, of a pass that much wider than a plain one."""
        seconds = self._pass_seconds(draft)
        rate = self._known.pass_price / seconds[0]
        return rate, rate * (seconds - seconds[0])

    def _pass_seconds(self, draft: Draft) -> np.ndarray:
        return self._known.scoring.seconds()[[self._bucket(length) for length in range(draft.room + 1)]]

    def _gains(self, chances: np.ndarray, draft: Draft) -> np.ndarray:
        """The tokens that each column is expected to add."""
        return self._reach(chances, draft) * (self._known.trust if len(chances) > 1 else 1.0)

    def _reach(self, chances: np.ndarray, draft: Draft) -> np.ndarray:
        return worth.reach(chances, draft.open, rows_run_ahead=self._rows_run_ahead)

    def _is_unmeasured(self, drafter: Guarded) -> bool:
        return not drafter.is_free and len(self._known.steps[drafter.name]) < _FIRST_MEASUREMENTS

    def _learn(self, rows: Rows, scored: Scored, steps: list[float], scoring: float) -> None:
        known = self._known
        width = scored.end - scored.start
        if self._prompt_length is None:
            self._prompt_length = scored.end
            self._prompt_pass = scoring, max(width, 1)
            return
        start = scored.start + 1  # the pass began with the last committed token
        texts = [text[start:] for text in rows.texts]
        for drafter, (tokens, confidence, is_open) in self._guesses.items():
            known.note_guesses(drafter.name, tokens.numpy(), confidence.numpy(), is_open, texts)
        drafting = self._learn_steps(self._drafter, steps, self._steps) if self._drafter and self._steps else 0.0
        self._passes[width] += 1
        if not self._buckets or self._passes[width] > _PASSES_TO_RECORD:
            known.note_round(width, rows.length - start, scoring, drafting, is_probe=self._is_probe)
        if width > 1:
            known.note_gain(rows.length - start - 1, self._forecast)
        self._previous = self._drafter
        self._forget_round()

    def _learn_steps(self, drafter: Guarded, laps: list[float], length: int) -> float:
        """Returns the seconds that count against this round, which those for a long backlog do not."""
        known = self._known
        # A drafter that fills its draft at once has one lap for all its columns.
        steps = laps if len(laps) >= length else [sum(laps) / length] * length
        if drafter is not self._previous:
            steps = laps[1:]
        has_caught_up = drafter is not self._previous and self._backlog >= _TELLING_BACKLOG
        if has_caught_up and known.steps[drafter.name]:  # its very first lap also loads kernels and copies weights
            known.backlog_seconds[drafter.name] = laps[0] / self._backlog
        known.steps[drafter.name] = latest_steps(known.steps[drafter.name], steps)
        return sum(steps if has_caught_up else laps)


def _guesses_in(draft: Draft) -> tuple[Tensor, Tensor, np.ndarray]:
    """Its tokens and confidence on their way to the host, and where they are guesses."""
    return download(draft.tokens), download(torch.stack(draft.confidence, 1)), draft.open
