"""Counting the bytes in tensors, which unlike a process's size does not depend on the allocator."""

import gc
import weakref
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class PeakBytes(TorchDispatchMode):
    """The most bytes held at once by tensors that were made inside the `with` block."""

    def __init__(self) -> None:
        super().__init__()
        self.peak = 0
        self._live: weakref.WeakKeyDictionary[torch.UntypedStorage, int] = weakref.WeakKeyDictionary()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        given = _storages((args, kwargs))  # a view of a weight takes no memory
        if made := [storage for key, storage in _storages(result).items() if key not in given]:
            self._live.update((storage, storage.nbytes()) for storage in made)
            self.peak = max(self.peak, sum(self._live.values()))
        return result


def live_tensor_bytes() -> int:
    gc.collect()
    tensors = [value for value in gc.get_objects() if type(value) in (torch.Tensor, torch.nn.Parameter)]
    return sum(storage.nbytes() for storage in _storages(tensors).values())


def _storages(values: Any) -> dict[int, torch.UntypedStorage]:
    tensors = (leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor) and leaf.layout == torch.strided)
    return {id(storage): storage for storage in (tensor.untyped_storage() for tensor in tensors)}
