"""The one timing loop, and timing one call to `generate`."""

import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from ...engine.planning.tally import drafts_so_far
from ...plugin.dispatch import last_stats
from ...runners import compat
from ...stats import Origin, SpeculativeStats
from ..lists import as_list
from .modes import Mode

Way = TypeVar("Way")
Job = TypeVar("Job")


class Arrival(NamedTuple):
    """New tokens of the first row. We stream one at a time, and stock assisted generation a round's."""

    seconds: float  # since the call began
    tokens: list[int]
    origin: Origin | None  # None where stock `generate` wrote them


Listener = Callable[[Arrival], None]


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


def one_answer(tokenizer: Any) -> dict[str, Any]:
    """A model's saved settings may ask for beams, which cannot stream, for several answers, or for stop strings."""
    return {"num_beams": 1, "num_return_sequences": 1, "tokenizer": tokenizer}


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


def time_call(target: Any, mode: Mode, arguments: dict[str, Any], seed: int, listener: Listener | None = None) -> Run:
    """`arguments` are the inputs and settings for `generate`."""
    torch.manual_seed(seed)
    drafts_before = drafts_so_far(compat.base_model(target))
    stopwatch = _Stopwatch(listener)
    sequences = mode.generate(target, **arguments | {"streamer": stopwatch, "return_dict_in_generate": False})
    first, last = stopwatch.arrivals[0], stopwatch.arrivals[-1]
    ends = arguments.get("eos_token_id", target.generation_config.eos_token_id)
    tokens = [up_to_end(row, ends) for row in sequences[:, stopwatch.prompt_length :].tolist()]
    stats = None if mode.stock else last_stats(target)
    return Run(
        tokens=tokens,
        first_token_seconds=first.seconds,
        decode_seconds=last.seconds - first.seconds,
        decode_tokens=sum(len(row[len(first.tokens) :]) for row in tokens),
        rounds=stats.rounds if stats and stats.rounds else len(stopwatch.arrivals),
        stats=stats,
        drafts=drafts_so_far(compat.base_model(target)) - drafts_before,
    )


def up_to_end(row: list[int], ends: int | list[int] | None) -> list[int]:
    """Without the padding that follows a finished row."""
    stops = as_list(ends)
    for length, token in enumerate(row, 1):
        if token in stops:
            return row[:length]
    return row


class _Stopwatch:
    """A streamer. Tokens reach it on the host, so on a GPU too its times are those of finished work."""

    def __init__(self, listener: Listener | None) -> None:
        self.prompt_length: int | None = None
        self.arrivals: list[Arrival] = []
        self._listener = listener
        self._origin: Origin | None = None
        self._began = time.perf_counter()

    def put_origins(self, origins: list[Origin]) -> None:
        self._origin = origins[0]

    def put(self, tokens: Tensor) -> None:
        arrival = Arrival(time.perf_counter() - self._began, tokens[0].reshape(-1).tolist(), self._origin)
        if self.prompt_length is None:
            self.prompt_length = len(arrival.tokens)
            return
        self.arrivals.append(arrival)
        if self._listener is not None:
            self._listener(arrival)

    def end(self) -> None:
        """The last arrival has stopped the clock."""
