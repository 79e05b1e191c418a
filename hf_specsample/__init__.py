"""Exact speculative sampling for Hugging Face transformers."""

from .config import SpeculativeConfig
from .plugin.dispatch import last_stats
from .plugin.entry import SpeculativeSamplingMixin, disable, enable, generate
from .plugin.sampler import SpeculativeLogitsProcessor, SpeculativeSampler
from .stats import SpeculativeStats

__all__ = [
    "SpeculativeConfig",
    "SpeculativeLogitsProcessor",
    "SpeculativeSampler",
    "SpeculativeSamplingMixin",
    "SpeculativeStats",
    "disable",
    "enable",
    "generate",
    "last_stats",
]
