"""The one timer for a generation."""

import time
from typing import NamedTuple

from torch import Tensor


class Arrival(NamedTuple):
    seconds: float  # since the stopwatch was made
    columns: int  # we stream one at a time, and stock assisted generation a round's


class Stopwatch:
    """A streamer. Tokens reach it on the host, so on a GPU too its times are those of finished work.

    The first arrival waited for the prompt to be read, so neither its time nor its tokens count as decoding.
    """

    def __init__(self) -> None:
        self.prompt_length: int | None = None
        self.arrivals: list[Arrival] = []
        self.tokens: list[int] = []  # the new ones of the first row
        self._began = time.perf_counter()

    def put(self, tokens: Tensor) -> None:
        now = time.perf_counter()
        row = tokens[0].reshape(-1).tolist()
        if self.prompt_length is None:
            self.prompt_length = len(row)
            return
        self.arrivals.append(Arrival(now - self._began, len(row)))
        self.tokens += row
        self.arrived(row)

    def arrived(self, tokens: list[int]) -> None:
        """For a subclass that also shows the first row's new tokens."""

    def end(self) -> None:
        """The last arrival has stopped the clock."""

    @property
    def seconds(self) -> float:
        """Up to the latest token, reading the prompt included."""
        return self.arrivals[-1].seconds if self.arrivals else 0.0

    @property
    def decode_seconds(self) -> float:
        return self.seconds - self.arrivals[0].seconds if self.arrivals else 0.0

    @property
    def decode_speed(self) -> float | None:
        """Tokens a second in one row. None if all came at once."""
        if not self.decode_seconds:
            return None
        return sum(arrival.columns for arrival in self.arrivals[1:]) / self.decode_seconds
