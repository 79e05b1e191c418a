"""Timing the real decoder with the old draft, the new one and none."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tqdm.auto import tqdm

from ..tools.bench.modes import Mode
from ..tools.bench.timing import Run, take_turns, time_call
from ..tools.bench.workload import padded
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

    def measure(way: int, job: tuple[int, dict[str, Any]]) -> Run:
        seed, arguments = job
        return time_call(target, modes[way], arguments, seed)

    speeds = [Speed() for _ in modes]
    trials = take_turns(measure, range(len(modes)), list(enumerate(calls)), warm_up=(0, warm_up))
    for trial in tqdm(trials, "Timing the decoder", total=len(calls)):
        for way, run in trial.runs.items():
            speeds[way].tokens += len(run.tokens[0])
            speeds[way].rounds += run.rounds
            speeds[way].seconds += run.seconds
    return speeds


def _mode(draft: Any, draft_length: int) -> Mode:
    config = dict(draft_length=0 if draft is None else draft_length, verification="coupled", lookup=False)
    return Mode("off" if draft is None else "fixed", arguments=dict(assistant_model=draft, speculative_config=config))
