"""The one timing loop, and timing one call to `generate`."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import torch

from ...engine.planning.tally import drafts_so_far
from ...plugin.dispatch import last_stats
from ...runners import compat
from ...stats import SpeculativeStats
from .modes import Mode
from .stopwatch import Stopwatch

Way = TypeVar("Way")
Job = TypeVar("Job")


@dataclass
class Run:
    """The first round also reads the prompt, so neither its time nor its tokens count as decoding."""

    tokens: list[list[int]]  # each row's new tokens, up to its end-of-text token
    first_token_seconds: float
    decode_seconds: float
    decode_tokens: int  # summed over the rows
    rounds: int
    stats: SpeculativeStats | None  # None in the stock modes
    drafts: int = 0  # rounds that a drafter other than lookup drafted

    @property
    def tokens_per_second(self) -> float:
        return self.decode_tokens / self.decode_seconds

    @property
    def seconds(self) -> float:
        return self.first_token_seconds + self.decode_seconds


class Trial(NamedTuple):
    """One job, run once in every way."""

    repeat: int
    job: int  # its index
    runs: dict[Any, Any]  # by way


def take_turns(
    measure: Callable[[Way, Job], Any],
    ways: Sequence[Way],
    jobs: Sequence[Job],
    *,
    repeats: int = 1,
    warm_up: Job | None = None,
) -> Iterator[Trial]:
    """Each trial starts with another way, so that a drifting machine slows all of them alike.

    The `warm_up` job pays for one-off costs, such as compiling, and is not reported. `measure` may drop a way.
    """
    if warm_up is not None:
        for way in list(ways):
            measure(way, warm_up)
    for turn, (repeat, index) in enumerate(itertools.product(range(repeats), range(len(jobs)))):
        first = turn % len(ways)
        yield Trial(repeat, index, {way: measure(way, jobs[index]) for way in [*ways[first:], *ways[:first]]})


def time_call(
    target: Any, mode: Mode, arguments: dict[str, Any], seed: int, streamer: Callable[[], Stopwatch] = Stopwatch
) -> Run:
    """`arguments` are the inputs and settings for `generate`."""
    torch.manual_seed(seed)
    drafts_before = drafts_so_far(compat.base_model(target))
    stopwatch = streamer()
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
        drafts=drafts_so_far(compat.base_model(target)) - drafts_before,
    )


def up_to_end(row: list[int], ends: int | list[int] | None) -> list[int]:
    """Without the padding that follows a finished row."""
    stops = ends if isinstance(ends, list) else [ends]
    for length, token in enumerate(row, 1):
        if token in stops:
            return row[:length]
    return row
