"""Which drafter runs in a round, and for how many tokens.

Over many rounds, tokens per second are highest if each round maximises its expected tokens less its seconds priced
at that best rate. So a token is drafted if it is expected to yield more than its time would yield elsewhere.
"""

from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from .acceptance import Acceptance
from .costs import Average, CostCurve

Source = Literal["model", "lookup"]

LONGEST = 23
_PROBE_LENGTH = 2  # the first step also catches up on the text, so only the second shows what a step costs
_PROBE_SHARE = 0.01  # of the time, lost to drafts that are not expected to pay
_PLAIN_EVERY = 96  # rounds; a plain pass is the yardstick for all others
_SURE_COPY = 0.55  # the confidence from which, at a fixed length, a copy goes before the model


@dataclass
class Report:
    """What a round did and cost."""

    source: Source | None
    length: int
    committed: int
    steps: list[float]  # seconds for each drafted column
    scoring: float  # seconds


class FixedLength:
    """Never looks at a clock, so that a seed reproduces under every rule."""

    def __init__(self, length: int) -> None:
        self.longest = length

    def wants_prompt_read(self) -> bool:
        return True

    def choose(self, ahead: list[int], room: int, has_model: bool, copy: np.ndarray | None) -> Source | None:
        if copy is not None:
            firsts = [row[place] for row, place in zip(copy, ahead, strict=True) if place < room]
            if firsts and (min(firsts) >= _SURE_COPY if has_model else max(firsts) > 0):
                return "lookup"
        return "model" if has_model else None


@dataclass
class Experience:
    """What a pair has shown at one batch size. It outlasts the call, and holds no text."""

    scoring: CostCurve = field(default_factory=CostCurve)
    step: Average = field(default_factory=Average)
    acceptance: dict[Source, Acceptance] = field(
        default_factory=lambda: {"model": Acceptance(), "lookup": Acceptance()}
    )
    rounds: int = 0
    idle_rounds: int = 0  # since the model last drafted
    probe_budget: float = 0.0  # in plain passes
    # Decaying sums: tokens against time in plain passes, and a batch's gain against the forecast of it.
    tokens: float = 4.0
    passes: float = 4.0
    gained: float = 4.0
    forecast: float = 4.0


class TunedLength:
    def __init__(self, experience: Experience, *, rows_keep_tokens: bool, longest: int = LONGEST) -> None:
        self.longest = longest
        self._known = experience
        self._rows_keep_tokens = rows_keep_tokens
        self._source: Source | None = None
        self._probing = False
        self._ahead = np.zeros(0)
        self._chances = np.zeros((0, 0))  # [batch, room]: forecasts, replaced as columns are drafted
        self._drafted = 0
        self._scoring_price = np.zeros(0)  # in tokens, by draft length
        self._step_price = 0.0
        self._left_for_next = np.zeros(0)  # in tokens, by draft length

    def wants_prompt_read(self) -> bool:
        return self._known.idle_rounds < 2 * _PLAIN_EVERY

    def choose(self, ahead: list[int], room: int, has_model: bool, copy: np.ndarray | None) -> Source | None:
        """Start a round. `copy` is the lookup's confidence, [batch, room]."""
        known = self._known
        self._source, self._probing, self._drafted = None, False, 0
        if known.scoring.measured < 2 or known.rounds % _PLAIN_EVERY == _PLAIN_EVERY - 1:
            return None
        seconds = known.scoring.seconds()[: room + 1]
        pass_price = max(known.tokens / known.passes, 1.0)
        rate = pass_price / seconds[0]
        self._ahead, self._scoring_price = np.array(ahead)[:, None], rate * (seconds - seconds[0])
        options: dict[Source, tuple[np.ndarray, float]] = {}
        if has_model:
            options["model"] = np.full((len(ahead), room), known.acceptance["model"].typical()), rate * known.step.value
        if copy is not None and copy.any():
            options["lookup"] = known.acceptance["lookup"].chances(copy), 0.0
        values = {source: self._values(*option).max() for source, option in options.items()}
        best = max(values, key=values.__getitem__, default=None)
        if best is not None and values[best] > 0:
            self._source = best
        elif options and (known.probe_budget > 0 or (has_model and known.step.measured < 2)):
            self._source, self._probing = next(iter(options)), True
        if self._source is not None:
            self._chances, self._step_price = options[self._source]
            self._left_for_next = self._rest_of_copy(pass_price) if self._source == "lookup" else np.zeros(room + 1)
        return self._source

    def wants_more(self, confidence: np.ndarray) -> bool:
        """Told of each drafted column in turn."""
        assert self._source is not None
        self._chances[:, self._drafted] = self._known.acceptance[self._source].chances(confidence)
        self._drafted += 1
        if self._drafted < _PROBE_LENGTH and (self._probing or self._unmeasured()):
            return True
        values = self._values(self._chances, self._step_price) + self._left_for_next
        return not self._probing and bool(values[self._drafted :].argmax() > 0)

    def worth_scoring(self) -> int:
        """How many of the drafted columns pay for their place in the target's pass."""
        if self._probing:  # it must also show whether a wider pass has become cheaper
            return self._drafted
        values = self._values(self._chances, 0.0) + self._left_for_next
        return int(values[: self._drafted + 1].argmax())

    def learn(self, source: Source, confidence: np.ndarray, kept: np.ndarray) -> None:
        self._known.acceptance[source].observe(confidence, kept)

    def finish(self, report: Report) -> None:
        known = self._known
        known.rounds += 1
        known.scoring.observe(report.length + 1, report.scoring)
        if report.source == "model":
            for seconds in report.steps if known.idle_rounds == 0 else report.steps[1:]:
                known.step.observe(seconds)
        known.idle_rounds = 0 if report.source == "model" and not self._probing else known.idle_rounds + 1
        passes = (report.scoring + sum(report.steps)) / known.scoring.seconds()[0]
        if self._probing:
            known.probe_budget += min(report.committed - passes, 0.0)
        else:
            known.probe_budget = min(known.probe_budget + _PROBE_SHARE * passes, 0.01)
            known.tokens = 0.97 * known.tokens + report.committed
            known.passes = 0.97 * known.passes + min(passes, 4.0 * (report.length + 1))
        if report.length and self._drafted:
            known.gained = 0.97 * known.gained + report.committed - 1
            known.forecast = 0.97 * known.forecast + self._reach(self._chances)[: report.length].sum()
        self._probing = False  # a round with no room to draft skips `choose`

    def _unmeasured(self) -> bool:
        return self._source == "model" and self._known.step.measured < 2

    def _reach(self, chances: np.ndarray) -> np.ndarray:
        """For each column, the chance that the whole batch gets past it."""
        if len(chances) == 1 and not self._ahead[0, 0]:
            return chances[0].cumprod()
        by_row = np.where(np.arange(chances.shape[1]) < self._ahead, 1.0, chances).cumprod(1)
        return by_row.min(0) if self._rows_keep_tokens else by_row.prod(0)

    def _gains(self, chances: np.ndarray) -> np.ndarray:
        """The tokens that each column is expected to add."""
        # The slowest row is not known in advance, so a batch gains less than its least likely row promises.
        trust = min(self._known.gained / self._known.forecast, 1.2) if len(chances) > 1 else 1.0
        return trust * self._reach(chances)

    def _values(self, chances: np.ndarray, step_price: float) -> np.ndarray:
        """Expected extra tokens less the price of their time, for each draft length from 0."""
        return np.concatenate([[0.0], (self._gains(chances) - step_price).cumsum()]) - self._scoring_price

    def _rest_of_copy(self, pass_price: float) -> np.ndarray:
        """For each draft length from 0, the value to the next round of what it leaves of the copy.

        That round pays for its wide pass only if the copy has held, so a doubtful copy is tried in part first.
        """
        gains = self._gains(self._chances)
        totals, lengths = gains.cumsum(), np.arange(len(gains))
        # Axis 0 is this round's length, and so the column of its bonus token; axis 1 is the next round's length.
        copied = totals[np.minimum(lengths[:, None] + lengths, lengths[-1])] - totals[:, None]
        values = copied + gains[:, None] * (1 - pass_price - self._scoring_price[lengths])
        return np.append(values.max(1).clip(0), 0.0)
