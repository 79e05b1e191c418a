"""Timing a round without making the host wait for the device."""

import contextlib
import itertools
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ...runners.cuda import capture


class Clock:
    """It runs from the moment that it is made. `now` gives the host's time in seconds; tests put in their own."""

    def __init__(self, device: torch.device, now: Callable[[], float] | None = None) -> None:
        self._device = device
        self._now = now or time.perf_counter
        self._events = torch.get_device_module(device) if device.type in ("cuda", "xpu") else None
        self.start()

    def start(self) -> None:
        self._began = self._now()
        self._marks = [self._mark()]
        self._captures = capture.count

    @property
    def is_telling(self) -> bool:
        """Whether this round's times are like those to come, as they are not if a graph was captured in it."""
        return self._captures == capture.count

    def lap(self) -> None:
        """A piece of drafting ends here. On a GPU, it ends when the work queued so far does."""
        self._marks.append(self._mark())

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """For the caller's own work, such as streaming, which no way of drafting changes."""
        began = self._now()
        yield
        self._began += self._now() - began

    def stop(self) -> tuple[list[float], float]:
        """The seconds of each lap, and of the rest of the round. Ask after the verdict has been fetched."""
        laps = [self._seconds(*pair) for pair in itertools.pairwise(self._marks)]
        return laps, max(self._now() - self._began - sum(laps), 0.0)

    def _mark(self) -> Any:
        if self._events is None:
            return self._now()
        event = self._events.Event(enable_timing=True)
        event.record(self._events.current_stream(self._device))
        return event

    def _seconds(self, start: Any, end: Any) -> float:
        if self._events is None:
            return end - start
        if not end.query():
            end.synchronize()
        return start.elapsed_time(end) / 1000
