"""The chance that a draft token is accepted, learnt from the drafter's confidence in it."""

import numpy as np

# Bins of confidence.
_EDGES = np.array([0.1, 0.2, 0.3, 0.42, 0.55, 0.68, 0.8, 0.9, 0.97])
_CENTRES = np.array([0.07, 0.15, 0.25, 0.36, 0.48, 0.61, 0.74, 0.85, 0.93, 0.99])
_PRIOR = 0.15 + 0.8 * _CENTRES
_HIGHEST_PRIOR = 0.98
_HIGHEST_RATE = 0.995

# How many tokens each prior is worth.
_OVERALL_PRIOR_WEIGHT = 2.0
_BIN_PRIOR_WEIGHT = 8.0
_RECENT_PRIOR_WEIGHT = 4.0

# What is left of the counts after each token.
_BIN_MEMORY = 0.995
_RECENT_MEMORY = 0.97
_MOST_AGEING = 8  # tokens a round, or a large batch would forget everything at once


class Acceptance:
    """Rates by bin of confidence, learnt slowly, times one factor that follows the text at hand quickly."""

    def __init__(self) -> None:
        self._tried = np.zeros(len(_PRIOR))
        self._kept = np.zeros(len(_PRIOR))
        self._recent_kept = 0.0
        self._recent_expected = 0.0

    def chances(self, confidence: np.ndarray) -> np.ndarray:
        return np.where(confidence > 0, self._rates()[_EDGES.searchsorted(confidence)], 0.0)

    def typical(self) -> float:
        """The chance of a token that has yet to be drafted."""
        return float(np.average(self._rates(), weights=self._tried + _CENTRES**2))

    def observe(self, confidence: np.ndarray, kept: np.ndarray) -> None:
        """Tokens whose predecessors were all accepted, and whether each was too."""
        bins = _EDGES.searchsorted(confidence)
        age = min(len(bins), _MOST_AGEING)
        self._recent_expected = _RECENT_MEMORY**age * self._recent_expected + self._slow_rates()[bins].sum()
        self._recent_kept = _RECENT_MEMORY**age * self._recent_kept + kept.sum()
        self._tried = _BIN_MEMORY**age * self._tried + np.bincount(bins, minlength=len(_PRIOR))
        self._kept = _BIN_MEMORY**age * self._kept + np.bincount(bins, kept, minlength=len(_PRIOR))

    def _slow_rates(self) -> np.ndarray:
        # A draft that fails in the bins seen so far is expected to fail in the others.
        overall = (self._kept.sum() + _OVERALL_PRIOR_WEIGHT) / (self._tried @ _PRIOR + _OVERALL_PRIOR_WEIGHT)
        prior = np.minimum(_PRIOR * overall, _HIGHEST_PRIOR)
        return (self._kept + _BIN_PRIOR_WEIGHT * prior) / (self._tried + _BIN_PRIOR_WEIGHT)

    def _rates(self) -> np.ndarray:
        factor = (self._recent_kept + _RECENT_PRIOR_WEIGHT) / (self._recent_expected + _RECENT_PRIOR_WEIGHT)
        return np.minimum(self._slow_rates() * factor, _HIGHEST_RATE)
