"""Exact speculative sampling for Hugging Face transformers."""

import importlib
from types import ModuleType

from .config import SpeculativeConfig
from .plugin.batches import generate_batch
from .plugin.dispatch import last_stats
from .plugin.entry import SpeculativeSamplingMixin, disable, enable, generate
from .plugin.loading.pair import load_pair
from .plugin.measuring import SpeculativeLogitsProcessor
from .plugin.sampler import SpeculativeSampler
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
    "generate_batch",
    "last_stats",
    "load_pair",
]


def __getattr__(name: str) -> ModuleType:
    """`hf_specsample.distill` is imported on first use, as it brings in transformers' Trainer."""
    if name == "distill":
        return importlib.import_module(".distill", __name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
