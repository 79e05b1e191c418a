"""A static KV cache whose tensors never move."""

from typing import Any

import torch
import transformers as tf
from torch import Tensor


class FixedCache(tf.DynamicCache):
    """It keeps no length. Each pass says where it writes, so a rewind changes nothing on the device."""

    def __init__(self, capacity: int) -> None:
        super().__init__()
        self._capacity = capacity
        self._tensors: dict[int, tuple[Tensor, ...]] = {}  # each layer's keys and values
        self._columns = torch.zeros(0, dtype=torch.long)
        self._visible = 0

    def aim(self, columns: Tensor, visible: int) -> None:
        """The next pass writes `columns`, and attends to the first `visible`."""
        self._columns = columns
        self._visible = visible

    def update(self, keys: Tensor, values: Tensor, layer_idx: int, *_: Any, **__: Any) -> tuple[Tensor, ...]:
        if layer_idx not in self._tensors:
            self._tensors[layer_idx] = tuple(self._room_for(new) for new in (keys, values))
        for tensor, new in zip(self._tensors[layer_idx], (keys, values), strict=True):
            tensor.index_copy_(2, self._columns, new.to(tensor.dtype))
        return tuple(tensor[:, :, : self._visible] for tensor in self._tensors[layer_idx])

    def clear(self) -> None:
        """Unused columns are masked, but zero times NaN is NaN."""
        for layer in self._tensors.values():
            for tensor in layer:
                tensor.zero_()

    def _room_for(self, new: Tensor) -> Tensor:
        batch, heads, _, size = new.shape
        return new.new_zeros(batch, heads, self._capacity, size)
