"""One prompt and seed generated three ways, one after the other, for the demo."""

import queue
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import torch
import transformers as tf
from torch import Tensor

from ..bench.stopwatch import Stopwatch
from ..plugin.entry import generate
from ..stats import Origin, SpeculativeStats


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
    runs = Runs()
    # The coupled rule, which a tuned length uses too, draws the very tokens that plain `generate` draws.
    ways = [
        (runs.plain, {}),
        (runs.kernels, dict(speculative_config=dict(draft_length=0, verification="coupled"))),
        (runs.speculative, dict(assistant_model=draft)),
    ]
    for run, options in ways:
        for _ in _follow(run, target, seed, dict(inputs) | settings | options):
            yield runs


def _follow(run: Run, target: Any, seed: int, arguments: dict[str, Any]) -> Iterator[None]:
    """Generates in another thread, so that the clock never waits for the page."""
    recorder = _Recorder(run)

    def work() -> None:
        torch.manual_seed(seed)
        stop = tf.StoppingCriteriaList([recorder])
        output = generate(target, **arguments, streamer=recorder, stopping_criteria=stop, return_dict_in_generate=True)
        run.stats = getattr(output, "speculative_stats", None)
        run.done = True

    with ThreadPoolExecutor(1) as pool:
        result = pool.submit(work)
        result.add_done_callback(lambda _: recorder.news.put(False))
        try:
            while recorder.news.get():
                if recorder.news.empty():
                    yield
        finally:
            recorder.abandoned.set()
    result.result()
    yield


class _Recorder(Stopwatch):
    """A streamer that fills in a run, and the criterion that ends it once nobody is watching."""

    def __init__(self, run: Run) -> None:
        self.news: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self.abandoned = threading.Event()
        self._run = run
        self._origin: Origin | None = None
        super().__init__()

    def put_origins(self, origins: list[Origin]) -> None:
        self._origin = origins[0]

    def arrived(self, tokens: list[int]) -> None:
        self._run.tokens += [(token, self._origin) for token in tokens]
        self._run.seconds = self.seconds
        self.news.put(True)

    def __call__(self, input_ids: Tensor, scores: Any, **kwargs: Any) -> Tensor:
        return torch.full((len(input_ids),), self.abandoned.is_set(), device=input_ids.device)
