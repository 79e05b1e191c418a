"""Keeping cuDNN's attention out of the rounds. It plans anew for each shape, and nearly every round has a new one."""

import contextlib
from collections.abc import Iterator

import torch

from ..switches import Switch


@contextlib.contextmanager
def _switched_off() -> Iterator[None]:
    backends = torch.backends.cuda
    # A user who has narrowed the choice of backends may have left no other that takes our passes.
    if not (backends.cudnn_sdp_enabled() and backends.mem_efficient_sdp_enabled() and backends.math_sdp_enabled()):
        yield
        return
    backends.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        backends.enable_cudnn_sdp(True)


without_cudnn = Switch(_switched_off).on
