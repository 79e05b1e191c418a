"""The tuned length: each round takes the drafter and the length that are worth most, which may be none.

An estimate is corrected only by running what it is about, so the losers are probed. Each drafter earns a small share
of the time as credit, and a probe is charged what it loses against the round that it displaced.
"""

import statistics
from collections import Counter
from typing import Any, NamedTuple

import numpy as np

from ...drafters.base import Outlay
from ...drafters.draft import Draft
from ...drafters.guarded import Guarded
from ...runners.base import Scored
from .appraisal import Appraisal
from .cascade import Cascade
from .costs import MOST_STEPS, step_seconds
from .experience import PAUSE, Experience, Guesses
from .outlay import USUAL_REPLY, repays_outlay, tokens_to_come
from .planner import Offers, Planner, confidence_in

LONGEST = 31  # with the newest token, the widest pass that gets a CUDA graph
_FIRST_MEASUREMENTS = 2  # of passes, and of a drafter's steps, before their cost is believed
# Once in so many rounds comes a plain pass, the yardstick for all others, and once a wider pass than seems to pay.
_CYCLE = 96
_PROBE_LENGTH = 2  # the first step also catches up on the text, so only the second shows what a step costs
_COSTLY_SHARE = 0.015  # of the time, for probing the costly drafters
_FREE_SHARE = 0.005  # and the free ones, whose probes only time the target's pass
_PASSES_TO_RECORD = 2  # a compiled target warms up and then records a graph, for each width and each new cache

_READING_PRIOR = 2.0  # a small model reads less efficiently than its size says, until measured
_TELLING_BACKLOG = 16  # a smaller one takes no longer than a step


class _Probe(NamedTuple):
    length: int
    forgone: float  # the worth of the round that it displaces
    passes: float  # the plain passes that it is expected to take


class TunedPlanner(Planner):
    def __init__(self, *args: Any, experience: Experience) -> None:
        super().__init__(*args)
        self._known = experience
        self._prompt_pass = (0.0, 1)  # the seconds and tokens of the latest
        self._rows = 1  # in this round
        self._previous: Guarded | None = None  # who drafted the previous round, and so has no backlog
        self._passes: Counter[int] = Counter()  # by width
        self._ready: set[Guarded] = set()  # of the costly drafters, in this call
        self._busy: set[Guarded] = set()  # in the latest round's cascade, which spares them a probe
        self._tried: set[Guarded] = set()
        self._forget_round()

    def _forget_round(self) -> None:
        """These carry a round's choice over to `_learn`."""
        self._drafter: Guarded | None = None
        self._probe: _Probe | None = None
        self._backlog = 0.0
        self._steps = 0  # of a costly drafter
        self._forecast = 0.0
        self._guesses: list[Guesses] = []
        self._cascade: Cascade | None = None

    def why_unused(self, drafter: Guarded) -> str:
        if drafter in self._tried:
            return super().why_unused(drafter)
        if drafter.is_free or drafter in self._ready:
            return f"{drafter.name} was not expected to save time"
        return f"{drafter.name} is made only once enough has been written to repay that"

    def _open(self, draft: Draft) -> None:
        self._rows, lengths = len(draft.texts), [self._bucket(length) for length in range(draft.room + 1)]
        self._appraisal = Appraisal(self._known, self._pricing, draft, lengths)

    def _repays_outlay(self, draft: Draft, outlay: Outlay) -> bool:
        is_measured = self._known.scoring.measured >= _FIRST_MEASUREMENTS
        return is_measured and repays_outlay(outlay, draft, self._appraisal)

    def _choose(self, draft: Draft, offers: Offers, costly: list[Guarded]) -> Draft:
        known = self._known
        self._ready.update(costly)
        self._guesses = [Guesses.of(drafter.name, offer) for drafter, offer in offers.items()]
        if known.scoring.measured < _FIRST_MEASUREMENTS or known.scoring.measured % _CYCLE == _CYCLE - 1:
            return draft
        is_near = np.broadcast_to(np.arange(draft.room) < MOST_STEPS, draft.wanted.shape)
        chances = {drafter: is_near * known.acceptance[drafter.name].typical() for drafter in costly}
        for drafter, offer in offers.items():
            chances[drafter] = known.acceptance[drafter.name].chances(confidence_in(offer))
        chosen, self._probe = self._pick(chances, draft)
        self._drafter = chosen
        if chosen is None:
            return draft
        self._tried.add(chosen)
        if cascade := self._cascade_for(chosen, chances, draft):
            self._cascade = cascade
            cascade.fill(draft, offers, self._run)
            chances[chosen] = cascade.chances
            self.in_cascades.update(stretch.drafter.name for stretch in cascade.stretches)
        elif chosen.is_free:
            draft = offers[chosen]
            self._cut(chosen, chances[chosen], draft)
        else:
            self._fill(chosen, chances[chosen], draft)
        self._forecast = self._appraisal.reach(chances[chosen])[: draft.length].sum()
        return draft

    def _cascade_for(self, chosen: Guarded, chances: dict[Guarded, np.ndarray], draft: Draft) -> Cascade | None:
        """It can do all that `chosen` can alone, once each drafter's steps have been timed."""
        copy = next((drafter for drafter in chances if drafter.checks_guesses()), None)
        if copy is None or self._probe or self._is_unmeasured(copy) or self._is_unmeasured(chosen):
            return None
        if not (self._pricing.may_discard or chosen.is_free or chosen is copy):
            return None  # alone, its tokens count as drawn, and so are accepted more often
        if not self._known.checking.measured:
            self._known.checking.observe(self._rows, step_seconds(self._known.steps[copy.name]))
        costly = [
            drafter for drafter in chances if not (drafter.is_free or drafter is copy or self._is_unmeasured(drafter))
        ]
        guessers = [drafter for drafter in self._drafters if drafter.is_free and not drafter.is_standby]
        guessers += [drafter for drafter in costly if self._repays(drafter, chances[drafter], draft)]
        return Cascade(copy, guessers, self._appraisal, self._known, self._clock)

    def _pick(self, chances: dict[Guarded, np.ndarray], draft: Draft) -> tuple[Guarded | None, _Probe | None]:
        """The drafter that is worth most, or a loser whose probe is due, or None."""
        repaying = [drafter for drafter in chances if self._repays(drafter, chances[drafter], draft)]
        worths = {drafter: self._appraisal.values(drafter.name, chances[drafter]) for drafter in repaying}
        best = max((by_length.max() for by_length in worths.values()), default=0.0)
        winner = next((drafter for drafter, by_length in worths.items() if 0 < by_length.max() == best), None)
        for loser in (drafter for drafter in chances if drafter is not winner):
            if winner and (loser.is_free or loser in self._busy):
                continue  # its guesses are judged as it is, and the winner's passes are timed
            is_owed = (not winner or winner.checks_guesses()) and loser in repaying and self._is_unmeasured(loser)
            if is_owed or self._affords_probe(loser, best, draft):
                del self._known.steps[loser.name][:-_FIRST_MEASUREMENTS]  # or stale ones would outvote the probe
                return loser, self._probe_of(loser, _PROBE_LENGTH, best, draft)
        if winner and not self._busy and self._known.scoring.measured % _CYCLE == _CYCLE // 2:
            return winner, self._probe_of(winner, 2 * int(worths[winner].argmax()) + 1, best, draft)
        return winner, None

    def _affords_probe(self, drafter: Guarded, forgone: float, draft: Draft) -> bool:
        """If so, credit beyond the price lapses, so that probes do not come in bursts."""
        known = self._known
        # The stored cost of reading may be the very estimate that is wrong.
        rate = min(self._reading_rate(drafter), self._reading_prior())
        price = drafter.backlog(draft.texts) * rate / self._plain + forgone / known.pass_price
        # It may borrow what the reply will earn, as a probe is of most use at the start.
        loan = self._share(drafter) * min(tokens_to_come(draft), USUAL_REPLY) / known.pass_price
        if known.credit[drafter.name] + loan < price:
            return False
        known.credit[drafter.name] = min(known.credit[drafter.name], price)
        return True

    def _probe_of(self, drafter: Guarded, length: int, forgone: float, draft: Draft) -> _Probe:
        length = min(length, draft.room)
        reading = drafter.backlog(draft.texts) * self._reading_rate(drafter)
        scoring = self._known.scoring.seconds(self._appraisal.tokens[length])
        seconds = reading + length * step_seconds(self._known.steps[drafter.name]) + scoring
        return _Probe(length, forgone, seconds / self._plain)

    def _share(self, drafter: Guarded) -> float:
        if drafter.is_free:
            return _FREE_SHARE / sum(other.is_free for other in self._drafters)
        return _COSTLY_SHARE / len(self._ready) if drafter in self._ready else 0.0

    def _fill(self, drafter: Guarded, chances: np.ndarray, draft: Draft) -> None:
        """Run a costly drafter. Each column's confidence replaces its forecast in `chances`."""
        probe = self._probe
        least = _PROBE_LENGTH if probe or self._is_unmeasured(drafter) else 1
        judged = [0]

        def wants_more(draft: Draft) -> bool:
            if draft.length:
                self._clock.lap()
                judged.append(draft.length)
                confidence = np.array(draft.confidence[:, -1].tolist())
                chances[:, draft.length - 1] = self._known.acceptance[drafter.name].chances(confidence)
            if draft.length < least:
                return True
            if draft.has_ended():
                return False
            if probe:
                return draft.length < probe.length
            return bool(self._appraisal.values(drafter.name, chances)[draft.length :].argmax() > 0)

        best = probe.length if probe else int(self._appraisal.values(drafter.name, chances).argmax())
        draft.planned = min(max(best, least), draft.room)
        draft.judge = wants_more
        self._backlog = drafter.backlog(draft.texts)
        self._run(drafter, draft)
        if draft.length != judged[-1] or not draft.length:
            self._clock.lap()
        if draft.length:
            self._guesses.append(Guesses.of(drafter.name, draft))
        else:
            self._known.acceptance[drafter.name].observe(chances[:1, 0], np.zeros(1))  # no guess is a miss
        self._steps = max(draft.length, 1)
        if self._pricing.may_discard and judged[-1] and draft.length:
            self._cut(drafter, chances, draft)

    def _cut(self, drafter: Guarded, chances: np.ndarray, draft: Draft) -> None:
        probe = self._probe.length if self._probe else 0
        draft.cut(self._appraisal.best_cut(chances, draft.length, is_free=drafter.is_free, probe=probe))

    def _repays(self, drafter: Guarded, chances: np.ndarray, draft: Draft) -> bool:
        """Whether the tokens still to come can repay the time that `drafter` needs to catch up on the text."""
        # Where rows join, each brings a backlog, and must repay its own.
        backlog = drafter.backlog(draft.texts) if self._pricing.waits_for_all else self._for_all_rows(drafter, draft)
        reading = backlog * self._reading_rate(drafter)
        if reading <= self._plain:
            return True
        step = step_seconds(self._known.steps[drafter.name])
        return reading <= tokens_to_come(draft) * self._appraisal.seconds_saved(chances, step)

    def _for_all_rows(self, drafter: Guarded, draft: Draft) -> float:
        """The backlog, if every row were like those that have one."""
        backlogs = np.array([drafter.backlog([text]) for text in draft.texts])
        return self._rows * float(backlogs[backlogs >= backlogs.mean() / 2].mean())

    def _reading_rate(self, drafter: Guarded) -> float:
        """Seconds for each token of backlog."""
        return self._known.backlog_seconds.get(drafter.name, self._reading_prior())

    def _reading_prior(self) -> float:
        seconds, columns = self._prompt_pass
        return _READING_PRIOR * max(seconds - self._plain, 0.0) / columns

    @property
    def _plain(self) -> float:
        """The seconds of a pass with no draft."""
        return float(self._known.scoring.seconds(self._rows))

    def _is_unmeasured(self, drafter: Guarded) -> bool:
        return not drafter.is_free and len(self._known.steps[drafter.name]) < _FIRST_MEASUREMENTS

    def _learn(self, draft: Draft, scored: Scored, steps: list[float], scoring: float) -> None:
        known, self._rows = self._known, len(draft.texts)
        if draft.starts[0] <= draft.texts[0].prompt:
            self._prompt_pass = scoring, max(scored.size, 1)
            return
        texts = [text.tokens[start:] for text, start in zip(draft.texts, draft.starts, strict=True)]
        for guesses in self._guesses + (self._cascade.guesses if self._cascade else []):
            known.note_guesses(guesses, texts)
        self._busy = {stretch.drafter for stretch in self._cascade.stretches} if self._cascade else set()
        width = 1 + draft.length
        committed = statistics.fmean(text.settled + 1 for text in draft.texts) - float(draft.starts.mean())
        self._passes[width] += 1
        if self._clock.is_telling and (not self._buckets or self._passes[width] > _PASSES_TO_RECORD):
            drafting = self._learn_steps(self._drafter, steps, self._steps) if self._drafter and self._steps else 0.0
            drafting += self._learn_cascade(self._cascade, steps) if self._cascade else 0.0
            known.scoring.observe(self._rows + int(draft.lengths.sum()), scoring)
            self._settle(width, committed, (scoring + drafting) / self._plain)
        if width > 1 and self._pricing.in_step:
            known.note_gain(committed - 1, self._forecast)
        self._previous = None if self._cascade else self._drafter
        self._forget_round()

    def _settle(self, width: int, committed: float, passes: float) -> None:
        """A round took as long as that many plain `passes`. A probe is charged its loss, and other rounds earn."""
        known = self._known
        if self._drafter and self._probe:
            passes = min(passes, PAUSE * self._probe.passes)  # one stall must not put off the next probe for good
            known.credit[self._drafter.name] -= passes - 1 + (1 + self._probe.forgone - committed) / known.pass_price
            return
        known.note_speed(width, committed, passes)
        for drafter in set(self._drafters) - self._busy:
            known.credit[drafter.name] += self._share(drafter) * min(passes, PAUSE * width)

    def _learn_steps(self, drafter: Guarded, laps: list[float], length: int) -> float:
        """Returns the seconds that count against this round. Catching up counts only against a probe."""
        known = self._known
        is_first = not known.steps[drafter.name]  # its very first lap also loads kernels and copies weights
        if drafter is self._previous:
            # A drafter that fills its draft at once has one lap for all its columns.
            steps = laps if len(laps) >= length else [sum(laps) / length] * length
        else:
            steps = laps[1:]
            self._learn_reading(drafter, laps[0], is_first=is_first)
        known.note_steps(drafter.name, steps)
        has_read_much = drafter is not self._previous and self._backlog >= _TELLING_BACKLOG
        return sum(steps if is_first or (has_read_much and not self._probe) else laps)

    def _learn_cascade(self, cascade: Cascade, laps: list[float]) -> float:
        """Like `_learn_steps`."""
        known, drafting = self._known, 0.0
        for (drafter, size, backlog), seconds in zip(cascade.stretches, laps, strict=True):
            steps = [seconds / size] * size
            if drafter.checks_guesses():
                known.checking.observe(size, seconds)
                steps = [float(known.checking.seconds(self._rows))]
            elif backlog * self._reading_rate(drafter) > step_seconds(known.steps[drafter.name]):
                self._backlog, steps = backlog, []
                self._learn_reading(drafter, seconds, is_first=False)
            known.note_steps(drafter.name, steps)
            drafting += seconds if backlog < _TELLING_BACKLOG else 0.0
        return drafting

    def _learn_reading(self, drafter: Guarded, seconds: float, *, is_first: bool) -> None:
        """A first lap, or one with little to read, holds other costs too. So it can only lower the estimate."""
        if not self._backlog:
            return
        rate = seconds / self._backlog
        if rate < self._reading_rate(drafter) or (self._backlog >= _TELLING_BACKLOG and not is_first):
            self._known.backlog_seconds[drafter.name] = rate
