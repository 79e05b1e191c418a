"""The chance that a draft token is accepted, learnt from the drafter's confidence in it."""

import numpy as np

# Bins of confidence.
_EDGES = np.array([0.1, 0.2, 0.3, 0.42, 0.55, 0.68, 0.8, 0.9, 0.97])
_CENTRES = np.array([0.07, 0.15, 0.25, 0.36, 0.48, 0.61, 0.74, 0.85, 0.93, 0.99])
_PRIOR = 0.15 + 0.8 * _CENTRES
_HIGHEST_PRIOR = 0.98
_HIGHEST_RATE = 0.995
_MOST_TILT = 1.3  # a long run of sure tokens says little about doubtful ones

# How many tokens each prior is worth.
_OVERALL_PRIOR_WEIGHT = 2.0
_BIN_PRIOR_WEIGHT = 8.0
_RECENT_PRIOR_WEIGHT = 10.0

# What is left of the counts after each token.
_BIN_MEMORY = 0.995
_RECENT_MEMORY = 0.97
_MOST_AGEING = 8  # tokens a round, or a large batch would forget everything at once


class Acceptance:
    """Rates by bin of confidence, learnt slowly, and one factor on their odds that follows the text quickly."""

    def __init__(self, doubt: float = 1.0) -> None:
        """Until measured, it is expected to be wrong `doubt` times as often as a small model."""
        self._prior = 1 - doubt * (1 - _PRIOR)
        self._tried = np.zeros(len(_PRIOR))
        self._kept = np.zeros(len(_PRIOR))
        self._recent = np.zeros(3)  # the tokens that were tried, that were kept, and that were expected to be
        self._rates = self._slow_rates()

    def chances(self, confidence: np.ndarray) -> np.ndarray:
        return np.where(confidence > 0, self._rates[_EDGES.searchsorted(confidence)], 0.0)

    def typical(self) -> float:
        """The chance of a token that has yet to be drafted."""
        weights = self._tried + _CENTRES**2
        return float(self._rates @ weights / weights.sum())

    def observe(self, confidence: np.ndarray, kept: np.ndarray) -> None:
        """Tokens whose predecessors were all accepted, and whether each was too."""
        bins = _EDGES.searchsorted(confidence)
        age = min(len(bins), _MOST_AGEING)
        self._recent = _RECENT_MEMORY**age * self._recent + [len(bins), kept.sum(), self._slow_rates()[bins].sum()]
        self._tried = _BIN_MEMORY**age * self._tried + np.bincount(bins, minlength=len(_PRIOR))
        self._kept = _BIN_MEMORY**age * self._kept + np.bincount(bins, kept, minlength=len(_PRIOR))
        self._rates = self._tilted(self._slow_rates())

    def _slow_rates(self) -> np.ndarray:
        # A draft that fails in the bins seen so far is expected to fail in the others.
        overall = (self._kept.sum() + _OVERALL_PRIOR_WEIGHT) / (self._tried @ self._prior + _OVERALL_PRIOR_WEIGHT)
        prior = np.minimum(self._prior * overall, _HIGHEST_PRIOR)
        return (self._kept + _BIN_PRIOR_WEIGHT * prior) / (self._tried + _BIN_PRIOR_WEIGHT)

    def _tilted(self, rates: np.ndarray) -> np.ndarray:
        """A factor on the rates themselves would let a few doubtful misses cut short a run of sure tokens."""
        hits = self._recent[1:] + _RECENT_PRIOR_WEIGHT
        real, expected = hits / (self._recent[0] - self._recent[1:] + _RECENT_PRIOR_WEIGHT)
        tilted = rates * min(real / expected, _MOST_TILT)
        return np.minimum(tilted / (tilted + 1 - rates), _HIGHEST_RATE)
