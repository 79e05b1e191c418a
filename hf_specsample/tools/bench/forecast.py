"""How long a benchmark will take."""

from collections.abc import Mapping, Sequence
from typing import Any

from .modes import OFF, Mode
from .timing import Run, time_call
from .workload import Batch

_PROBE_TOKENS = 6
_MINUTE = 60
_MOST_UNITS = 100  # of seconds or minutes, before the next unit reads better


def seconds_a_repeat(
    target: Any, warm_ups: Mapping[Mode, Run], batches: Sequence[Batch], settings: dict[str, Any]
) -> float:
    """As if no draft paid and no answer ended early.

    Our modes' warm-ups hold one-off costs, so one more short call, on the longest prompt, times the target for them.
    """
    longest = max(batches, key=lambda batch: batch.length)
    tokens = min(_PROBE_TOKENS, settings["max_new_tokens"])
    probe = time_call(target, OFF, longest.inputs | settings | dict(max_new_tokens=tokens, min_new_tokens=tokens), 0)
    reading = sum(probe.first_token_seconds * batch.length / longest.length for batch in batches)
    steps = [_step_seconds(run if mode.stock else probe) for mode, run in warm_ups.items()]
    return sum(reading + len(batches) * settings["max_new_tokens"] * step for step in steps)


def in_words(seconds: float) -> str:
    if seconds < _MOST_UNITS:
        return f"{max(seconds, 1):.0f} s"
    minutes = seconds / _MINUTE
    return f"{minutes:.0f} min" if minutes < _MOST_UNITS else f"{minutes / _MINUTE:.1f} h"


def _step_seconds(run: Run) -> float:
    return run.decode_seconds * len(run.tokens) / max(run.decode_tokens, 1)
