"""Timing one call to `generate`."""

import time
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..plugin.dispatch import last_stats
from ..stats import SpeculativeStats
from .modes import Mode


@dataclass
class Run:
    """The first round also reads the prompt, so neither its time nor its tokens count as decoding."""

    tokens: list[list[int]]  # each row's new tokens, up to its end-of-text token
    first_token_seconds: float
    decode_seconds: float
    decode_tokens: int  # summed over the rows
    rounds: int
    stats: SpeculativeStats | None  # None in the stock modes

    @property
    def tokens_per_second(self) -> float:
        return self.decode_tokens / self.decode_seconds


class _Stopwatch:
    """A streamer. Tokens reach it on the host, so on a GPU too its times are those of finished work."""

    def __init__(self) -> None:
        self.arrivals: list[tuple[float, int]] = []  # when, and how many columns; the prompt comes first

    def put(self, tokens: Tensor) -> None:
        self.arrivals.append((time.perf_counter(), tokens.shape[1] if tokens.ndim == 2 else 1))

    def end(self) -> None:
        pass


def time_call(target: Any, mode: Mode, arguments: dict[str, Any], seed: int) -> Run:
    """`arguments` are the inputs and settings for `generate`."""
    stopwatch = _Stopwatch()
    torch.manual_seed(seed)
    began = time.perf_counter()
    sequences = mode.generate(target, **arguments | {"streamer": stopwatch, "return_dict_in_generate": False})
    (_, prompt_width), (first, first_width), *later = stopwatch.arrivals
    ends = arguments.get("eos_token_id", target.generation_config.eos_token_id)
    tokens = [up_to_end(row, ends) for row in sequences[:, prompt_width:].tolist()]
    stats = None if mode.stock else last_stats(target)
    return Run(
        tokens=tokens,
        first_token_seconds=first - began,
        decode_seconds=stopwatch.arrivals[-1][0] - first,
        decode_tokens=sum(len(row[first_width:]) for row in tokens),
        # We stream a column at a time, and stock `generate` a round at a time.
        rounds=stats.rounds if stats and stats.rounds else 1 + len(later),
        stats=stats,
    )


def up_to_end(row: list[int], ends: int | list[int] | None) -> list[int]:
    """Without the padding that follows a finished row."""
    stops = ends if isinstance(ends, list) else [ends]
    return row[: next((place + 1 for place, token in enumerate(row) if token in stops), len(row))]
