"""Keeping cuDNN's attention out of the rounds. It plans anew for each shape, and nearly every round has a new one."""

import contextlib
from collections.abc import Callable, Iterator

import torch

from ..memory import lock

_calls: set[object] = set()  # that have it switched off: the switch is the process's, so the last puts it back


@contextlib.contextmanager
def switch(device: torch.device, *, is_compiled: bool) -> Iterator[Callable[[], None]]:
    """Gives a function that switches it off for the rest of the block. Compiled passes have few shapes, and keep it."""
    backends, call = torch.backends.cuda, object()

    def switch_off() -> None:
        if device.type != "cuda" or is_compiled or call in _calls:
            return
        with lock():
            # A user who has narrowed the choice of backends may have left no other that takes our passes.
            has_others = backends.mem_efficient_sdp_enabled() and backends.math_sdp_enabled()
            if _calls or (has_others and backends.cudnn_sdp_enabled()):
                _calls.add(call)
                backends.enable_cudnn_sdp(False)

    try:
        yield switch_off
    finally:
        if call in _calls:
            with lock():
                _calls.remove(call)
                backends.enable_cudnn_sdp(not _calls)
