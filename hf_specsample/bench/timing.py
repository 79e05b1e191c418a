"""Timing one call to `generate`."""

from dataclasses import dataclass
from typing import Any

import torch

from ..plugin.dispatch import last_stats
from ..stats import SpeculativeStats
from .modes import Mode
from .stopwatch import Stopwatch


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

    @property
    def seconds(self) -> float:
        return self.first_token_seconds + self.decode_seconds


def time_call(target: Any, mode: Mode, arguments: dict[str, Any], seed: int) -> Run:
    """`arguments` are the inputs and settings for `generate`."""
    torch.manual_seed(seed)
    stopwatch = Stopwatch()
    sequences = mode.generate(target, **arguments | {"streamer": stopwatch, "return_dict_in_generate": False})
    first = stopwatch.arrivals[0]
    ends = arguments.get("eos_token_id", target.generation_config.eos_token_id)
    tokens = [up_to_end(row, ends) for row in sequences[:, stopwatch.prompt_length :].tolist()]
    stats = None if mode.stock else last_stats(target)
    return Run(
        tokens=tokens,
        first_token_seconds=first.seconds,
        decode_seconds=stopwatch.decode_seconds,
        decode_tokens=sum(len(row[first.columns :]) for row in tokens),
        rounds=stats.rounds if stats and stats.rounds else len(stopwatch.arrivals),
        stats=stats,
    )


def up_to_end(row: list[int], ends: int | list[int] | None) -> list[int]:
    """Without the padding that follows a finished row."""
    stops = ends if isinstance(ends, list) else [ends]
    for length, token in enumerate(row, 1):
        if token in stops:
            return row[:length]
    return row
