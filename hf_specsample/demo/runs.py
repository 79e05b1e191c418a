"""One prompt and seed generated three ways, one after the other, for the demo."""

import threading
from collections.abc import Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from typing import Any

from ..config import SpeculativeConfig
from ..stats import Origin, SpeculativeStats
from ..tools.bench import comparison
from ..tools.bench.modes import Mode
from ..tools.bench.timing import Arrival, one_answer, time_call
from ..tools.text.pieces import Pieces

CONFIG = SpeculativeConfig()  # its rule draws the very tokens that plain `generate` draws
_REDRAW_SECONDS = 0.1


@dataclass
class Run:
    """One generation so far. `seconds` covers the whole call, reading the prompt included."""

    tokens: list[tuple[int, str, Origin | None]] = field(default_factory=list)  # each with its text
    seconds: float = 0.0
    done: bool = False
    stats: SpeculativeStats | None = None


def compare(target: Any, draft: Any, tokenizer: Any, seed: int, **arguments: Any) -> Iterator[dict[str, Run]]:
    """Yields the runs as they grow, by way. Closing the iterator stops the generation."""
    runs, abandoned = {way: Run() for way in comparison.WAYS}, threading.Event()

    def measure(mode: Mode) -> None:
        run, pieces = runs[mode.name], Pieces(tokenizer)

        def record(arrival: Arrival) -> None:
            if abandoned.is_set():
                raise CancelledError
            run.seconds = arrival.seconds
            run.tokens += [(token, pieces.add(token), arrival.origin) for token in arrival.tokens]

        run.stats = time_call(target, mode, arguments | one_answer(tokenizer), seed, record).stats
        run.done = True

    modes = comparison.modes(dict(assistant_model=draft, speculative_config=CONFIG))
    with ThreadPoolExecutor(1) as pool:  # so that the clock never waits for the page
        result = pool.submit(list, map(measure, modes))
        try:
            yield runs
            while wait([result], _REDRAW_SECONDS).not_done:
                yield runs
        finally:
            abandoned.set()
    result.result()
    yield runs
