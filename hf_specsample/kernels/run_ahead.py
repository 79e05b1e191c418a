"""Running fused layers back to back, before the model asks for them.

A layer's weights push Python's own code and data out of the CPU's caches, so Python is several times slower between
two layers than it is in one stretch. Nothing is kept of a layer that ran ahead unless it is then called as foreseen.
"""

from collections import deque
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .growth import commit
from .stack import Pass


class Step(NamedTuple):
    """A layer's pass, which writes only to its own result and to spare slots of the cache."""

    layer: nn.Module
    kwargs: dict[str, Any]
    work: Pass
    cached: Any  # the layer's part of the cache
    held: tuple[Tensor, Tensor]  # its keys and values before the pass
    room: tuple[Tensor, Tensor]  # and after it

    def is_for(self, layer: nn.Module, inputs: Tensor, kwargs: dict[str, Any]) -> bool:
        if layer is not self.layer or kwargs.keys() != self.kwargs.keys():
            return False
        if self.cached.keys is not self.held[0] or self.cached.values is not self.held[1]:
            return False
        if any(value is not self.kwargs[name] for name, value in kwargs.items()):
            return False
        return torch.equal(inputs, self.work.inputs)


class RunAhead:
    """The steps that one model's layers have taken, and that the model has yet to ask for."""

    def __init__(self) -> None:
        self.pays = True  # until the model first does something else
        self._steps: deque[Step] = deque()

    def run(self, steps: list[Step]) -> Tensor:
        """The states after the first of `steps`."""
        for step in steps:
            step.work.run()
        self._steps = deque(steps)
        return self._take()

    def result(self, layer: nn.Module, inputs: Tensor, kwargs: dict[str, Any]) -> Tensor | None:
        """The states after `layer`, if it has run on just these arguments."""
        if self._steps and self._steps[0].is_for(layer, inputs, kwargs):
            return self._take()
        self.drop()
        return None

    def drop(self) -> None:
        self.pays = self.pays and not self._steps
        self._steps.clear()

    def _take(self) -> Tensor:
        step = self._steps.popleft()
        states = step.work.states
        commit(step.cached, *step.room, states.shape[1])
        return states.clone() if self._steps else states  # the next step's inputs must stay as they were
