"""Whether a mode wrote what plain `generate` wrote, and how close the call was where it did not."""

import itertools
import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...differences import shared_length
from .timing import Run

# A near tie is a gap of at most this many epsilons of the weights' type, times the winning score.
_ROUNDINGS = 2
_LEAST_EPSILON = 1e-5  # in float32 it is the order of a pass's many sums that shows, not the last rounding
_LEAST_SCORE = 16  # a small logit is a sum of terms as large as any other's


@dataclass(frozen=True)
class Difference:
    row: int
    position: int  # among the new tokens
    expected: int | None  # None where the text had ended
    actual: int | None


def promises_same_text(run: Run, *, do_sample: bool) -> bool:
    """The other rules sample from the same distribution, but spend the seed's random numbers differently."""
    return not do_sample or (run.stats is not None and run.stats.verification == "coupled")


def first_difference(expected: list[list[int]], actual: list[list[int]]) -> Difference | None:
    """The earliest in any row."""
    rows = [row for row in range(len(expected)) if expected[row] != actual[row]]
    if not rows:
        return None
    position, row = min((shared_length(expected[row], actual[row]), row) for row in rows)
    tokens = [text[position] if position < len(text) else None for text in (expected[row], actual[row])]
    return Difference(row, position, *tokens)


def deciding_scores(target: Any, arguments: dict[str, Any], seed: int, count: int) -> list[Tensor]:
    """For each of plain `generate`'s first `count` steps, the [batch, vocab] scores whose argmax it chose.

    It runs again, as a single pass over its text would round differently from its steps.
    """
    torch.manual_seed(seed)
    steps = itertools.count(1)
    criteria = [lambda *_, **__: next(steps) >= count]  # a smaller `max_new_tokens` would move a forced end of text
    recording = dict(output_scores=True, return_dict_in_generate=True, stopping_criteria=criteria)
    scores = list(target.generate(**arguments | recording).scores)
    if not arguments.get("do_sample"):
        return scores
    torch.manual_seed(seed)  # multinomial(probs) is argmax(probs / noise), with exponential noise
    return [step - torch.empty_like(step).exponential_().log() for step in scores]


def logit_gap(scores: list[Tensor], difference: Difference) -> float | None:
    """How far the other token was behind plain `generate`'s; None if it was not a candidate at all."""
    if difference.expected is None or difference.actual is None or difference.position >= len(scores):
        return None
    step = scores[difference.position][difference.row]
    gap = float(step[difference.expected] - step[difference.actual])
    return gap if math.isfinite(gap) else None


def is_near_tie(scores: list[Tensor], difference: Difference, dtype: torch.dtype) -> bool:
    """Whether rounding in `dtype` is enough to put the other token ahead."""
    if (gap := logit_gap(scores, difference)) is None:
        return False
    winning = float(scores[difference.position][difference.row, difference.expected])
    epsilon = max(torch.finfo(dtype).eps, _LEAST_EPSILON)
    return abs(gap) <= _ROUNDINGS * epsilon * max(abs(winning), _LEAST_SCORE)
