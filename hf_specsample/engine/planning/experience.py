"""What a target and its drafters have shown in one kind of call. It outlasts the call, and holds no text."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from ...drafters.copy_obstacles import NAME as COPY
from ...drafters.draft import Draft
from ...runners.devices import download
from .acceptance import Acceptance
from .costs import CostCurve

_PRIOR_ROUNDS = 4.0
_MEMORY = 0.97  # what is left of a decaying sum after each round
PAUSE = 4.0  # times the most that a round should take; a slower one was held up by something else
_MOST_TRUST = 1.2
_STEPS_KEPT = 16
_COPYS_DOUBT = 0.5  # or a fair draft would keep it from ever showing that it is better


class Guesses(NamedTuple):
    """A drafter's, on their way to the host."""

    drafter: str
    first: int  # the draft's columns before this one were another drafter's
    tokens: Tensor  # [rows, length]
    confidence: Tensor
    wanted: np.ndarray

    @classmethod
    def of(cls, drafter: str, draft: Draft, first: int = 0) -> "Guesses":
        return cls(drafter, first, download(draft.tokens), download(draft.confidence), draft.wanted)


class Experience:
    def __init__(self, *routing: float) -> None:
        """`routing` is that of a mixture of experts, as for a `CostCurve`."""
        self.scoring = CostCurve(*routing)
        self.checking = CostCurve(*routing)  # of the 4-bit copy's passes in a cascade
        # By the drafter's name.
        self.acceptance: dict[str, Acceptance] = defaultdict(Acceptance, {COPY: Acceptance(_COPYS_DOUBT)})
        self.steps: dict[str, list[float]] = defaultdict(list)  # the seconds of the latest
        self.backlog_seconds: dict[str, float] = {}  # for each token of backlog
        self.credit: dict[str, float] = defaultdict(float)  # the plain passes that probes may lose; a debt if negative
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

    def note_speed(self, width: int, committed: float, passes: float) -> None:
        """A round of `width` columns took as long as that many plain `passes`."""
        self._tokens = _MEMORY * self._tokens + committed
        self._passes = _MEMORY * self._passes + min(passes, PAUSE * width)

    def note_steps(self, drafter: str, seconds: list[float]) -> None:
        self.steps[drafter] = (self.steps[drafter] + seconds)[-_STEPS_KEPT:]

    def note_gain(self, gained: float, forecast: float) -> None:
        self._gained = _MEMORY * self._gained + gained
        self._forecast = _MEMORY * self._forecast + forecast

    def note_guesses(self, guesses: Guesses, texts: Sequence[Sequence[int]]) -> None:
        """Compare them with the `texts` that were decided instead.

        Guesses that were never scored show as much as those that were.
        """
        tokens, confidence = guesses.tokens.numpy(), guesses.confidence.numpy()
        seen: list[tuple[float, bool]] = []
        for row, text in enumerate(texts):
            for column in np.flatnonzero(guesses.wanted[row, : min(len(text), tokens.shape[1])]).tolist():
                if not confidence[row, column]:
                    break
                is_kept = text[column] == tokens[row, column]
                if column >= guesses.first:
                    seen.append((confidence[row, column], is_kept))
                if not is_kept:
                    break
        if seen:
            self.acceptance[guesses.drafter].observe(*np.array(seen).T)
