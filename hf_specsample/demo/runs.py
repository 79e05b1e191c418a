"""One prompt and seed generated three ways, one after the other, for the demo."""

import functools
import threading
from collections.abc import Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from typing import Any

from ..stats import Origin, SpeculativeStats
from ..tools.bench.modes import PLAIN, Mode, tuned
from ..tools.bench.timing import Arrival, take_turns, time_call

_REDRAW_SECONDS = 0.1


@dataclass
class Run:
    """One generation so far. `seconds` covers the whole call, reading the prompt included."""

    tokens: list[tuple[int, Origin | None]] = field(default_factory=list)
    seconds: float = 0.0
    done: bool = False
    stats: SpeculativeStats | None = None

    @property
    def ids(self) -> list[int]:
        return [token for token, _ in self.tokens]

    @property
    def speed(self) -> float:
        return len(self.tokens) / self.seconds if self.seconds else 0.0


@dataclass
class Runs:
    plain: Run = field(default_factory=Run)
    kernels: Run = field(default_factory=Run)  # our loop and kernels, drafting nothing
    speculative: Run = field(default_factory=Run)


def compare(target: Any, draft: Any, inputs: Any, *, seed: int, **settings: Any) -> Iterator[Runs]:
    """Yields the runs as they grow. Closing the iterator stops the generation."""
    runs, abandoned = Runs(), threading.Event()
    # The coupled rule, which a tuned length uses too, draws the very tokens that plain `generate` draws.
    ways = {
        PLAIN: runs.plain,
        Mode("off", arguments=dict(speculative_config=dict(draft_length=0, verification="coupled"))): runs.kernels,
        tuned("draft", dict(assistant_model=draft)): runs.speculative,
    }

    def record(run: Run, arrival: Arrival) -> None:
        if abandoned.is_set():
            raise CancelledError
        run.tokens += [(token, arrival.origin) for token in arrival.tokens]
        run.seconds = arrival.seconds

    def measure(mode: Mode, arguments: dict[str, Any]) -> None:
        run = ways[mode]
        run.stats = time_call(target, mode, arguments, seed, functools.partial(record, run)).stats
        run.done = True

    with ThreadPoolExecutor(1) as pool:  # so that the clock never waits for the page
        result = pool.submit(lambda: list(take_turns(measure, list(ways), [dict(inputs) | settings])))
        try:
            while wait([result], _REDRAW_SECONDS).not_done:
                yield runs
        finally:
            abandoned.set()
    result.result()
    yield runs
