"""Keeping a rounded copy of a model's matrices up to date, on any device. It costs acceptance, never exactness."""

import math
import os
import threading
import time
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from .. import notices
from ..memory import memory_of
from .projections import Projection


class Copy(NamedTuple):
    device: torch.device
    shapes: list[tuple[int, ...]]
    matrices: list[Any]
    marks: list[Hashable]  # of the weight that each matrix was rounded from; None until it has been

    @property
    def weights(self) -> int:
        return sum(map(math.prod, self.shapes))

    def stale(self, projections: Sequence[Projection]) -> dict[int, Hashable]:
        """The marks of the weights that have changed, by their index."""
        marks = enumerate(projection.mark() for projection in projections)
        return {index: mark for index, mark in marks if self.marks[index : index + 1] != [mark]}


def up_to_date(
    model: nn.Module,
    bits: int,
    device: torch.device,
    projections: Sequence[Projection],
    empty: Callable[[list[Any]], list[Any]],
    round_stale: Callable[[Copy, dict[int, Hashable]], None],
) -> list[Any]:
    """The matrices of the copy. `empty` makes them from their shapes, and `round_stale` fills some and marks them."""
    memory, shapes = memory_of(model), [projection.shape for projection in projections]
    # A lock of its own, as this is slow; and one for each process, as a forked child's would be held for ever.
    with memory.rounding.setdefault(os.getpid(), threading.Lock()), torch.inference_mode(False), torch.no_grad():
        if bits not in memory.copies or memory.copies[bits][:2] != (device, shapes):
            memory.copies.pop(bits, None)  # so that the old one is freed first
            memory.copies[bits] = Copy(device, shapes, empty(shapes), [None] * len(shapes))
        copy, began = memory.copies[bits], time.perf_counter()
        if stale := copy.stale(projections):
            round_stale(copy, dict(stale))
            notices.log.info("rounded %d matrices to %d bits in %.1f s", len(stale), bits, time.perf_counter() - began)
    return copy.matrices
