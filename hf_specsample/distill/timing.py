"""Timing the real decoder with the old draft, the new one and none."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tqdm.auto import tqdm

from ..bench.modes import Mode
from ..bench.timing import time_call
from ..bench.workload import padded
from .samples import Sample

_WARM_UP_TOKENS = 8


@dataclass
class Speed:
    tokens: int = 0
    rounds: int = 0
    seconds: float = 0.0

    @property
    def tokens_per_round(self) -> float:
        return self.tokens / self.rounds

    @property
    def tokens_per_second(self) -> float:
        return self.tokens / self.seconds


def race(
    target: Any, drafts: Sequence[Any], samples: Sequence[Sample], settings: dict[str, Any], draft_length: int
) -> list[Speed]:
    """The speed with each of `drafts` (None: no draft), prompt reading included.

    The drafts take turns on each prompt, and coupled sampling gives them all the same text to produce.
    """
    modes = [_mode(draft, draft_length) for draft in drafts]
    calls = [padded([list(sample.prompt)], target, padding=0) | settings for sample in samples]
    warm_up = calls[0] | {"max_new_tokens": min(settings["max_new_tokens"], _WARM_UP_TOKENS)}
    for mode in modes:  # a first call checks the models and compiles kernels
        time_call(target, mode, warm_up, seed=0)
    speeds = [Speed() for _ in modes]
    for seed, arguments in enumerate(tqdm(calls, "Timing the decoder")):
        for mode, speed in zip(modes, speeds, strict=True):
            run = time_call(target, mode, arguments, seed)
            speed.tokens += len(run.tokens[0])
            speed.rounds += run.rounds
            speed.seconds += run.seconds
    return speeds


def _mode(draft: Any, draft_length: int) -> Mode:
    config = dict(draft_length=0 if draft is None else draft_length, verification="coupled", lookup=False)
    return Mode("off" if draft is None else "fixed", arguments=dict(assistant_model=draft, speculative_config=config))
