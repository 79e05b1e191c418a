"""What a target and its drafters have shown in one kind of call. It outlasts the call, and holds no text."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from .acceptance import Acceptance
from .costs import CostCurve

_PRIOR_ROUNDS = 4.0
_MEMORY = 0.97  # what is left of a decaying sum after each round
_PAUSE = 4.0  # plain passes for each column scored; a slower round was held up by something else
_MOST_TRUST = 1.2
_PROBE_SHARE = 0.01  # of the time, lost to drafts that are not expected to pay
_MOST_SAVED_UP = 0.01  # plain passes, so that probes do not come in bursts


class Experience:
    def __init__(self) -> None:
        self.rounds = 0
        self.scoring = CostCurve()
        # By the drafter's name.
        self.acceptance: dict[str, Acceptance] = defaultdict(Acceptance)
        self.steps: dict[str, list[float]] = defaultdict(list)  # the seconds of the latest
        self.backlog_seconds: dict[str, float] = {}  # for each token of backlog
        self._probe_budget = 0.0  # in plain passes
        # Decaying sums: tokens against time in plain passes, and a batch's gain against the forecast of it.
        self._tokens = self._passes = _PRIOR_ROUNDS
        self._gained = self._forecast = _PRIOR_ROUNDS

    @property
    def pass_price(self) -> float:
        """The tokens that the time of one plain pass has lately yielded."""
        return max(self._tokens / self._passes, 1.0)

    @property
    def trust(self) -> float:
        """The slowest row is not known in advance, so a batch gains only this share of what its forecast says."""
        return min(self._gained / self._forecast, _MOST_TRUST)

    @property
    def may_probe(self) -> bool:
        return self._probe_budget > 0

    def note_round(self, width: int, committed: int, scoring: float, drafting: float, *, is_probe: bool) -> None:
        """A pass of `width` columns took `scoring` seconds."""
        self.rounds += 1
        self.scoring.observe(width, scoring)
        passes = (scoring + drafting) / self.scoring.seconds()[0]
        if is_probe:
            self._probe_budget += min(committed - passes, 0.0)
            return
        self._probe_budget = min(self._probe_budget + _PROBE_SHARE * passes, _MOST_SAVED_UP)
        self._tokens = _MEMORY * self._tokens + committed
        self._passes = _MEMORY * self._passes + min(passes, _PAUSE * width)

    def note_gain(self, gained: int, forecast: float) -> None:
        self._gained = _MEMORY * self._gained + gained
        self._forecast = _MEMORY * self._forecast + forecast

    def note_guesses(
        self, name: str, tokens: np.ndarray, confidence: np.ndarray, is_open: np.ndarray, texts: Sequence[list[int]]
    ) -> None:
        """Compare a draft's `tokens`, [batch, n], with the `texts` that were decided in their place.

        Guesses that were never scored show as much as those that were.
        """
        seen: list[tuple[float, bool]] = []
        for row, text in enumerate(texts):
            for place in np.flatnonzero(is_open[row, : min(len(text), tokens.shape[1])]):
                if not confidence[row, place]:
                    break
                is_kept = text[place] == tokens[row, place]
                seen.append((confidence[row, place], is_kept))
                if not is_kept:
                    break
        if seen:
            self.acceptance[name].observe(*np.array(seen).T)
