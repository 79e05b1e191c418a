"""What a pass of the target costs, by the number of tokens scored."""

import math

import numpy as np

WIDEST = 32
_KNOTS = np.log2([1, 2, 3, 4, 6, 8, 12, 16, 24, WIDEST])
# Row n - 1 interpolates the knots at width n.
_WEIGHTS = np.stack([np.interp(np.log2(np.arange(1, WIDEST + 1)), _KNOTS, unit) for unit in np.eye(len(_KNOTS))], 1)
# Hopeful, so that wider passes get tried; one measurement outweighs it.
_PRIOR_RISES = np.array([0.0, 0.03, 0.03, 0.04, 0.08, 0.1, 0.18, 0.16, 0.28, 0.2])
_SUMS = np.tril(np.ones((len(_KNOTS), len(_KNOTS))))  # from the first knot and the rises to all knots
_RISES = np.diff(_KNOTS, prepend=0)  # in doublings of the width
_FIRST = _RISES == 0
_PRIOR = _SUMS @ (np.diag(9 * _FIRST + 0.04 * _RISES) + 0.04 * np.outer(_RISES, _RISES)) @ _SUMS.T
_DRIFT = _SUMS @ np.diag(0.03**2 * _FIRST + 0.005**2 * _RISES) @ _SUMS.T
_NOISE = 0.08**2
_FORGETTING = 0.0005


class CostCurve:
    """A Kalman filter on log seconds at a few widths.

    Load and context length move all widths together, so a measurement at one width keeps the others current.
    """

    def __init__(self) -> None:
        self.measured = 0
        self._mean = _SUMS @ _PRIOR_RISES
        self._covariance = _PRIOR

    def seconds(self) -> np.ndarray:
        """Entry k is for a pass with k draft tokens. A wider pass never costs less."""
        return np.minimum.accumulate(np.exp(_WEIGHTS @ self._mean)[::-1])[::-1]

    def observe(self, width: int, seconds: float) -> None:
        weights, value = _WEIGHTS[width - 1], math.log(max(seconds, 1e-7))
        if not self.measured:
            self._mean = self._mean + value - weights @ self._mean
        # Hope returns, or a width that was slow once would never be tried again.
        self._mean = self._mean + _FORGETTING * (self._mean[0] + _SUMS @ _PRIOR_RISES - self._mean)
        covariance = self._covariance + _DRIFT
        spread = covariance @ weights
        variance = weights @ spread + _NOISE
        # A pause or a compilation can only make a pass slower, and says little about the next.
        surprise = min(value - weights @ self._mean, 2.5 * math.sqrt(variance))
        self._mean = self._mean + spread / variance * surprise
        self._covariance = covariance - np.outer(spread, spread) / variance
        self.measured += 1


class Average:
    """A running mean of durations that follows drift and shrugs off pauses."""

    def __init__(self) -> None:
        self.value = 0.0
        self.measured = 0

    def observe(self, seconds: float) -> None:
        self.measured += 1
        if self.measured <= 3:  # the first steps are cold
            self.value = min(self.value, seconds) if self.value else seconds
        else:
            self.value += 0.1 * (min(seconds, 2 * self.value) - self.value)
