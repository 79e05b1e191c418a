"""One round's prices: what a draft of each length is expected to gain, less what it costs. All are in tokens."""

from typing import Any

import numpy as np

from ...drafters.draft import Draft
from . import worth
from .costs import step_seconds
from .experience import Experience
from .planner import Pricing


class Appraisal:
    """`chances`, [rows, room], is always each token's chance of being accepted once those before it are."""

    def __init__(self, known: Experience, pricing: Pricing, draft: Draft, lengths: list[int]) -> None:
        """`draft` is the round's empty one. `lengths` has, for each length, that to which it would be filled up."""
        self.pricing, self.rows = pricing, len(draft.texts)
        self.tokens = self.rows * (1 + np.array(lengths))  # by length, those in the pass
        self.plain = float(known.scoring.seconds(self.rows))  # the seconds of a pass with no draft
        self.rate = known.pass_price / self.plain  # the price of a second
        self._known, self._wanted, self._starts = known, draft.wanted, draft.starts
        self._is_by_row = pricing.by_row and self.rows > 1

    def values(self, drafter: str, chances: np.ndarray) -> np.ndarray:
        """By length: the tokens that the columns are expected to add, less the price of drafting and scoring them."""
        options, step_price = self.options(chances), self.rate * step_seconds(self._known.steps[drafter])
        return (options.gains - self.prices(options.tokens)).max(1) - step_price * np.arange(len(self.tokens))

    def best_cut(self, chances: np.ndarray, length: int, *, is_free: bool = False, probe: int = 0) -> np.ndarray | int:
        """How many of `length` drafted columns, or of each row's, pay for enlarging the target's pass.

        The tokens of a `probe` are scored in any case, as it must also show whether a larger pass has become cheaper.
        """
        if self._is_by_row:
            options, rows = self._surest_first(np.where(np.arange(chances.shape[1]) < length, chances, 0.0))
            count = int((options.gains - self.prices(options.tokens))[-1].argmax())
            return np.bincount(rows[: max(count, probe)], minlength=self.rows)
        if probe:
            return probe
        gains, prices = self.options(chances).gains[:, 0], self.prices(self.tokens)
        values = gains - prices
        if is_free:
            values += worth.left_for_next(np.diff(gains), self._known.pass_price, prices)
        return int(values[: length + 1].argmax())

    def prices(self, tokens: Any) -> np.ndarray:
        """Of passes over so many `tokens`, beyond a plain one."""
        return self.rate * (self._known.scoring.seconds(tokens) - self.plain)

    def seconds_saved(self, chances: np.ndarray, step: float) -> float:
        """For each token written, against plain passes, where a drafted one takes `step` seconds."""
        gains, tokens = self.options(chances)
        return worth.seconds_saved(gains, step, self._known.scoring.seconds(tokens))

    def options(self, chances: np.ndarray) -> worth.Options:
        if self._is_by_row:
            return self._surest_first(chances)[0]
        return worth.whole_columns(self.gains(chances), self.tokens)

    def gains(self, chances: np.ndarray) -> np.ndarray:
        """For each column, what a row is expected to gain by it."""
        if self.pricing.in_step and self.rows > 1:
            return self.reach(chances) * self._known.trust
        return self._reaches(chances).mean(0)

    def reach(self, chances: np.ndarray) -> np.ndarray:
        return worth.reach(chances, self._wanted, rows_run_ahead=self.pricing.rows_run_ahead)

    def _surest_first(self, chances: np.ndarray) -> tuple[worth.Options, np.ndarray]:
        reaches = self._reaches(chances)
        return worth.surest_first(reaches * worth.urgency(self._starts) if self.pricing.waits_for_all else reaches)

    def _reaches(self, chances: np.ndarray) -> np.ndarray:
        return (chances * self._wanted).cumprod(1)
