"""What a pass of the target costs, by its number of tokens, and what a step of a drafter costs."""

import math
import statistics
from typing import Any

import numpy as np

MOST_STEPS = 23  # of a costly drafter; a longer draft that fails is too dear, and too far for a store to rewind

_KNOTS = np.log2([1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 256, 512, 1024, 2048, 4096])  # tokens
_DOUBLINGS = np.diff(_KNOTS, prepend=0)  # of the width, from each knot's predecessor
_IS_FIRST = _DOUBLINGS == 0
_SUMS = np.tril(np.ones((len(_KNOTS), len(_KNOTS))))  # from the first knot and the rises to all knots

# Hopeful, so that wider passes get tried; one measurement outweighs it.
_HOPE = _SUMS @ np.array([0.0, 0.03, 0.03, 0.04, 0.08, 0.1, 0.18, 0.16, 0.28, 0.2, *[0.3] * 4, *[0.55] * 5])
_FORGETTING = 0.0005  # the share of the way back to that hope, each round

# Variances of log seconds.
_LEVEL_DOUBT = 9.0  # at first, of all widths together
_RISE_DOUBT = 0.04  # at first, for each doubling: once apart, and once shared by all
_LEVEL_DRIFT = 0.03**2  # each round
_RISE_DRIFT = 0.005**2
_NOISE = 0.08**2  # of one measurement
_OWN_DOUBT = np.diag(_LEVEL_DOUBT * _IS_FIRST + _RISE_DOUBT * _DOUBLINGS)
_PRIOR = _SUMS @ (_OWN_DOUBT + _RISE_DOUBT * np.outer(_DOUBLINGS, _DOUBLINGS)) @ _SUMS.T
_DRIFT = _SUMS @ np.diag(_LEVEL_DRIFT * _IS_FIRST + _RISE_DRIFT * _DOUBLINGS) @ _SUMS.T

_MOST_SURPRISE = 2.5  # standard deviations
_SHORTEST = 1e-7  # seconds
_PAUSE = 2.0  # times the median step


class CostCurve:
    """A Kalman filter on log seconds at a few sizes of pass.

    Load and context length move all widths together, so a measurement at one width keeps the others current.
    With mean m, covariance P, and a measurement y at a width that the knots give as h·m:

        P += drift;   gain = P h / (h·P h + noise);   m += gain (y - h·m);   P -= gain (P h)ᵀ
    """

    def __init__(self, in_experts: float = 0.0, chosen: float = 1.0) -> None:
        """A share `in_experts` of the weights that one token reads is that of its experts: a share `chosen` of all."""
        self.measured = 0
        choosers = (1 + 2**_KNOTS) / 2  # the hope is that every second token takes the experts of the one before
        read = 1 - in_experts + in_experts * (1 - (1 - chosen) ** choosers) / chosen
        self._mean = self._hope = np.maximum(_HOPE, np.log(read))
        self._covariance = _PRIOR

    def seconds(self, tokens: Any) -> Any:
        """For passes over so many `tokens`. A larger pass never costs less."""
        return np.exp(np.interp(np.log2(tokens), _KNOTS, np.minimum.accumulate(self._mean[::-1])[::-1]))

    def observe(self, tokens: int, seconds: float) -> None:
        place = np.interp(math.log2(tokens), _KNOTS, np.arange(len(_KNOTS)))
        weights = np.maximum(1 - np.abs(np.arange(len(_KNOTS)) - place), 0)
        value = math.log(max(seconds, _SHORTEST))
        mean = self._mean if self.measured else self._mean + value - weights @ self._mean
        # Hope returns, or a width that was slow once would never be tried again.
        mean = mean + _FORGETTING * (mean[0] + self._hope - mean)
        covariance = self._covariance + _DRIFT
        spread = covariance @ weights
        variance = weights @ spread + _NOISE
        # A pause or a compilation can only make a pass slower, and says little about the next.
        surprise = min(value - weights @ mean, _MOST_SURPRISE * math.sqrt(variance))
        self._mean = mean + spread / variance * surprise
        self._covariance = covariance - np.outer(spread, spread) / variance
        self.measured += 1


def step_seconds(steps: list[float]) -> float:
    """A mean that shrugs off pauses and cold starts. 0 before the first step, so that a drafter gets tried."""
    if not steps:
        return 0.0
    longest = _PAUSE * statistics.median_low(steps)
    return statistics.fmean(min(seconds, longest) for seconds in steps)
