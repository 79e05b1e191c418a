"""The processes that share one sharded target. They must take every decision alike, so the first takes them all.

That costs two small broadcasts a round, and one a token.
"""

from typing import TypeVar

import torch
import torch.distributed as dist
import transformers as tf
from torch import Tensor

from . import compat

Value = TypeVar("Value")


class Ranks:
    """For a model that is not sharded, as under data parallelism, every method returns what it is given."""

    def __init__(self, model: tf.PreTrainedModel | None = None) -> None:
        self._group = None if model is None else compat.sharing_group(model)
        self._device = None if model is None or self._group is None else model.device

    @property
    def sharded(self) -> bool:
        return self._group is not None

    @property
    def leads(self) -> bool:
        return self._group is None or dist.get_rank(self._group) == 0

    def agree(self, tensor: Tensor) -> Tensor:
        """The leader's `tensor`, which has the same shape on every rank."""
        if self._group is None:
            return tensor
        shared = tensor.to(self._device, torch.long, copy=True).contiguous()
        dist.broadcast(shared, dist.get_global_rank(self._group, 0), self._group)
        return shared.to(tensor)

    def agree_on(self, value: Value) -> Value:
        if self._group is None:
            return value
        box = [value]
        dist.broadcast_object_list(box, dist.get_global_rank(self._group, 0), self._group, self._device)
        return box[0]
