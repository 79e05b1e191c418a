"""Getting at the kernels. Whatever goes wrong on the way costs speed, never the call.

Only a running kernel that is denied its scratch memory raises, with `MemoryError`.
"""

import contextlib
import importlib
import os
from collections.abc import Callable, Iterator
from typing import TypeVar

from .. import notices
from ..memory import lock

_Result = TypeVar("_Result")

_warned: set[str] = set()
# The process of each import or compilation under way. A forked child inherits their locks, held for ever.
_under_way: list[int] = []


def attempt(action: Callable[[], _Result]) -> _Result | None:
    """The result of `action`, or None after a warning. Nothing is remembered, as the cause may pass."""
    try:
        return action()
    except notices.Unfit:
        raise
    except Exception as error:
        reason = notices.survived("the CPU kernels", error)
        if isinstance(error, ImportError):
            warn_once(f"{reason}, and speculation may not pay. Install the `cpu` extra, or `pip install numba`.")
        else:
            warn_once(f"{reason}, so it leaves that work to PyTorch, which is slower.")
        return None


@contextlib.contextmanager
def loading() -> Iterator[None]:
    """Around the import of whatever needs the `cpu` extra, and around Numba's compiler. Both take locks."""
    process = os.getpid()
    if set(_under_way) - {process}:
        raise RuntimeError("this process was forked while they were loading")
    _under_way.append(process)
    try:
        if importlib.import_module("numba").config.DISABLE_JIT:
            raise RuntimeError("NUMBA_DISABLE_JIT is set")
        yield
    finally:
        _under_way.remove(process)


def warn_once(message: str) -> None:
    """Once a process: the cause is seldom in a model."""
    with lock():
        is_new = message not in _warned
        _warned.add(message)
    if is_new:
        notices.warn(f"hf_specsample: {message}")
