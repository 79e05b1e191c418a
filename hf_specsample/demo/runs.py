"""One prompt and seed generated three ways, one after the other, for the demo."""

import queue
import threading
from collections.abc import Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from ..stats import Origin, SpeculativeStats
from ..tools.bench.modes import Mode
from ..tools.bench.stopwatch import Stopwatch
from ..tools.bench.timing import take_turns, time_call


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
    """Yields the runs each time that they have grown. Closing the iterator stops the generation."""
    runs, news, abandoned = Runs(), queue.SimpleQueue[bool](), threading.Event()
    # The coupled rule, which a tuned length uses too, draws the very tokens that plain `generate` draws.
    ways = {
        Mode("plain"): runs.plain,
        Mode("off", arguments=dict(speculative_config=dict(draft_length=0, verification="coupled"))): runs.kernels,
        Mode("auto", arguments=dict(assistant_model=draft, speculative_config={})): runs.speculative,
    }

    def measure(mode: Mode, arguments: dict[str, Any]) -> None:
        run = ways[mode]
        run.stats = time_call(target, mode, arguments, seed, lambda: _Recorder(run, news, abandoned)).stats
        run.done = True

    with ThreadPoolExecutor(1) as pool:  # so that the clock never waits for the page
        result = pool.submit(lambda: list(take_turns(measure, list(ways), [dict(inputs) | settings])))
        result.add_done_callback(lambda _: news.put(False))
        try:
            while news.get():
                if news.empty():
                    yield runs
        finally:
            abandoned.set()
    result.result()
    yield runs


class _Recorder(Stopwatch):
    """A streamer that fills in a run, and ends it once nobody is watching."""

    def __init__(self, run: Run, news: queue.SimpleQueue[bool], abandoned: threading.Event) -> None:
        self._run = run
        self._news = news
        self._abandoned = abandoned
        self._origin: Origin | None = None
        super().__init__()

    def put_origins(self, origins: list[Origin]) -> None:
        self._origin = origins[0]

    def arrived(self, tokens: list[int]) -> None:
        if self._abandoned.is_set():
            raise CancelledError
        self._run.tokens += [(token, self._origin) for token in tokens]
        self._run.seconds = self.seconds
        self._news.put(True)
