"""A stand-in for CUDA graphs on the CPU, so that all but the capture call can run without a GPU.

Like a graph, a tape replays the operations that it recorded, on the same tensors, and runs none of the step's Python.
"""

import contextlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from hf_specsample.runners.cuda import capture


class Tape(TorchDispatchMode):
    def __init__(self, step: capture.Step, device: torch.device, pool: capture.MemoryPool) -> None:
        super().__init__()
        self._operations: list[tuple[Any, Any, Any, Any]] = []
        with self:
            self._outputs = step()

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operation(*args, **kwargs or {})
        if not operation.is_view:
            self._operations.append((operation, args, kwargs or {}, result))
        return result

    def __call__(self) -> tuple[Tensor, ...]:
        with torch._C.DisableTorchFunction(), torch.no_grad():
            for operation, args, kwargs, result in self._operations:
                for kept, new in zip(tree_leaves(result), tree_leaves(operation(*args, **kwargs)), strict=True):
                    if isinstance(kept, Tensor) and kept is not new:
                        kept.copy_(new)
        return self._outputs


@contextlib.contextmanager
def taped() -> Iterator[None]:
    with mock.patch.multiple(capture, DEVICE_TYPES={"cpu", "cuda"}, record=Tape):
        yield
