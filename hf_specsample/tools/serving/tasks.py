"""What the worker is given to do, and how its results reach the event loop."""

import abc
import time
from collections.abc import Callable
from typing import Any

Generate = Callable[..., Any]  # the model's, with the server's draft


class Task(abc.ABC):
    def __init__(self) -> None:
        self.send: Callable[[Any], None] = lambda _: None  # a result, an error, or None for the end
        self.is_cancelled = False
        self.began = time.perf_counter()

    @abc.abstractmethod
    def run_alone(self, generate: Generate) -> None:
        """On the worker's thread, while all other tasks wait."""

    def finish(self) -> None:  # noqa: B027
        """On the worker's thread, unless it has failed."""
