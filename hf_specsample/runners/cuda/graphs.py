"""Functions of tensors, each captured once as a graph and then replayed."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence

import torch
from torch import Tensor, nn

from ...notices import Unfit, is_out_of_memory, survived
from ...sampling.distance import distance
from ..devices import upload
from . import capture

Function = Callable[..., tuple[Tensor, ...]]

_MOST_GRAPHS = 32
_MOST_BYTES = 512 << 20  # of their inputs and results
_SAME = 0.01  # the distance between a graph's numbers and the eager function's, whose kernels are the same


class _Graph:
    def __init__(self, replay: capture.Step, buffers: Sequence[Tensor]) -> None:
        self._replay, self._buffers = replay, buffers
        self.size = 0  # in bytes, of its inputs and results
        self._latest: list[Tensor | None] = [None] * len(buffers)

    def __call__(self, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        for buffer, value, latest in zip(self._buffers, inputs, self._latest, strict=True):
            if value is not latest:
                buffer.copy_(value, non_blocking=True)
        self._latest = [value if isinstance(value, nn.Parameter) else None for value in inputs]
        return self._replay()


class Graphs:
    """They share one memory pool, and serve one call at a time. After any failure, functions run eagerly."""

    def __init__(self, device: torch.device, patience: int = 0) -> None:
        """A shape runs eagerly `patience` times before it is captured, or again after its graph has had to go."""
        self._patience = patience
        self.refusal: str | None = None  # why there are no graphs
        self._may_pass = False  # whether that was for a lack of memory
        self._device = device
        self.clear()

    def clear(self) -> None:
        self._graphs: dict[Hashable, _Graph] = {}  # the latest to be used comes last
        self._sightings: Counter[Hashable] = Counter()  # of the shapes with no graph
        self._pool = capture.MemoryPool()

    def try_again(self) -> None:
        """At the start of a call."""
        if self._may_pass:
            self.refusal, self._may_pass = None, False

    def run(self, key: Hashable, function: Function, *inputs: Tensor) -> tuple[Tensor, ...]:
        """`function(*inputs)`, whose results hold only until the next run. `inputs` may be on the host.

        One that is a `Parameter` never changes, and so is not sent again.
        Functions with one `key` do the same. It must be harmless to run one twice, or on zeros.
        """
        key = key, *((value.shape, value.dtype) for value in inputs)
        if (graph := self._graphs.pop(key, None)) is not None:
            try:
                self._graphs[key] = graph
                return graph(inputs)
            except RuntimeError as error:
                self._refuse(survived("replaying a graph", error))
        inputs = tuple(upload(value, self._device) for value in inputs)
        self._sightings[key] += 1
        if self.refusal is None and self._sightings[key] > self._patience:
            del self._sightings[key]
            try:
                return self._capture(key, function, inputs)
            except Unfit as error:
                self._refuse(str(error))
            except Exception as error:
                results = function(*inputs)  # if this raises too, the fault was not the capture's
                self._refuse(survived("capturing a graph", error), may_pass=is_out_of_memory(error))
                return results
        return function(*inputs)

    def _capture(self, key: Hashable, function: Function, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        """It is captured on zeros, and checked on the true `inputs`."""
        with torch.inference_mode(False), torch.no_grad():  # it outlasts the call
            buffers = [torch.zeros_like(value) for value in inputs]
            if not self._graphs:
                capture.require_no_host(lambda: function(*buffers))
            graph = _Graph(capture.captured(lambda: function(*buffers), self._device, self._pool), buffers)
        actual = [result.clone() for result in graph(inputs)]
        expected = function(*inputs)
        if not all(map(_agree, actual, expected)):
            raise Unfit("a graph gave other numbers than the eager pass")
        graph.size = sum(tensor.nbytes for tensor in (*buffers, *actual))
        room = max(_MOST_BYTES - graph.size, 0)
        while len(self._graphs) >= _MOST_GRAPHS or sum(other.size for other in self._graphs.values()) > room:
            del self._graphs[next(iter(self._graphs))]
        self._graphs[key] = graph
        return expected

    def _refuse(self, reason: str, *, may_pass: bool = False) -> None:
        self.refusal, self._may_pass = reason, may_pass
        self.clear()


def _agree(actual: Tensor, expected: Tensor) -> bool:
    if not expected.is_floating_point():
        return torch.equal(actual, expected)
    return torch.equal(actual.isnan(), expected.isnan()) and not distance(actual.float(), expected.float()) > _SAME
