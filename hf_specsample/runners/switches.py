"""Settings of the whole process that calls in several threads may need at once."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from ..memory import lock


class Switch:
    """The first call that needs `setting` enters it, and the last leaves it. No lock is held in between."""

    def __init__(self, setting: Callable[[], contextlib.AbstractContextManager[Any]]) -> None:
        self._setting = setting
        self._undo = contextlib.ExitStack()
        self._users = 0

    @contextlib.contextmanager
    def on(self) -> Iterator[None]:
        with lock():
            if not self._users:
                self._undo.enter_context(self._setting())
            self._users += 1
        try:
            yield
        finally:
            with lock():
                self._users -= 1
                if not self._users:
                    self._undo.close()
