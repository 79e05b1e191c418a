"""A dynamic cache that grows in place for the length of a call, where transformers copies it on every pass."""

import contextlib
import functools
import weakref
from collections.abc import Iterator, MutableMapping
from contextvars import ContextVar
from typing import Any

import torch
import transformers as tf
from torch import Tensor
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from .. import compat
from .tensors import is_inference, is_plain

_SPARE_SLOTS = 256  # at least; and an eighth of a longer text

# That of this thread's call, for a drafter that works in the spare slots of the target's cache.
current_growth: "ContextVar[Growth | None]" = ContextVar("hf_specsample_growth", default=None)


def growing_layer(cache: Any, index: int | None) -> Any:
    """That layer of `cache`, if updating it does nothing but append."""
    if type(cache) is tf.EncoderDecoderCache:
        cache = cache.self_attention_cache
    if type(cache) is not tf.DynamicCache or type(index) is not int or cache.offloading or not _is_stock(cache):
        return None
    if index == len(cache.layers) and cache.layer_class_to_replicate is DynamicLayer:
        cache.layers.append(DynamicLayer())  # as its own `update` is about to
    layer = cache.layers[index] if 0 <= index < len(cache.layers) else None
    return layer if type(layer) in (DynamicLayer, DynamicSlidingWindowLayer) and _is_stock(layer) else None


def _is_stock(holder: Any) -> bool:
    return "update" not in vars(holder) and compat.is_stock(type(holder).update)


class Growth:
    """A layer's keys and values are views of longer buffers. The tensors that the call found are never written to."""

    def __init__(self) -> None:
        self._buffers: MutableMapping[Any, list[Tensor | None]] = weakref.WeakKeyDictionary()

    def make_room(self, layer: Any, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor] | None:
        """The keys and values that a pass sees, with empty last slots for new ones that are shaped as those given.

        None if they do not match what the layer holds. Fill the slots, then call `commit`.
        """
        if not layer.is_initialized:
            layer.lazy_initialization(keys, values)
        if not (_continues(layer.keys, keys) and _continues(layer.values, values)):
            return None
        buffers = self._buffers.setdefault(layer, [None, None])
        buffers[0], all_keys = _extended(buffers[0], layer.keys, keys)
        buffers[1], all_values = _extended(buffers[1], layer.values, values)
        return all_keys, all_values

    @contextlib.contextmanager
    def in_place(self, layer: Any) -> Iterator[None]:
        """For a module that calls `update` itself."""
        try:
            layer.update = functools.partial(self._update, layer)
            yield
        finally:
            vars(layer).pop("update", None)

    def close(self) -> None:
        """Leave tensors of their own size, as plain `generate` does."""
        while self._buffers:
            layer, buffers = self._buffers.popitem()
            for name, buffer in zip(("keys", "values"), buffers, strict=True):
                held = getattr(layer, name)
                if buffer is not None and held is not None and _first_slot(buffer, held) is not None:
                    setattr(layer, name, held.clone(memory_format=torch.contiguous_format))

    def _update(self, layer: Any, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        suits = is_inference() and _are_states(keys, values)
        room = self.make_room(layer, keys, values) if suits else None
        if room is None:
            return type(layer).update(layer, keys, values, *args, **kwargs)
        count = keys.shape[2]
        room[0][:, :, -count:] = keys
        room[1][:, :, -count:] = values
        commit(layer, *room, count)
        return visible(layer, room[0], count), visible(layer, room[1], count)


def visible(layer: Any, states: Tensor, count: int) -> Tensor:
    """The slots that the mask of a pass over `count` tokens covers."""
    return states[:, :, -(layer.sliding_window - 1 + count) :] if layer.is_sliding else states


def commit(layer: Any, keys: Tensor, values: Tensor, count: int) -> None:
    """Make the `count` last slots part of the layer."""
    if layer.is_sliding:
        layer.cumulative_length += count
        if not getattr(layer, "record_past", False):
            keys, values = (states[:, :, 1 - layer.sliding_window :] for states in (keys, values))
    layer.keys, layer.values = keys, values


def _are_states(keys: Tensor, values: Tensor) -> bool:
    if not all(is_plain(new, new.dtype) and new.ndim == 4 and new.numel() for new in (keys, values)):
        return False
    return keys.shape[2] == values.shape[2]


def _continues(held: Tensor, new: Tensor) -> bool:
    if not is_plain(held, new.dtype):
        return False
    return not held.numel() or (held.ndim == 4 and held.shape[:2] == new.shape[:2] and held.shape[3] == new.shape[3])


def _extended(buffer: Tensor | None, held: Tensor, new: Tensor) -> tuple[Tensor, Tensor]:
    """A buffer with room for `new` after `held`, and the view of both in it."""
    past = held.shape[2] if held.numel() else 0
    length = past + new.shape[2]
    capacity = length + max(length // 8, _SPARE_SLOTS)
    first = None if buffer is None else _first_slot(buffer, held)
    # A sliding layer does not stay in the large buffer of its prompt.
    if buffer is None or first is None or not first + length <= buffer.shape[2] <= 2 * capacity:
        with torch.inference_mode(False):  # or it could not be written to outside that mode
            buffer = torch.empty((*new.shape[:2], capacity, new.shape[3]), dtype=new.dtype, device="cpu")
        first = 0
        if past:
            buffer[:, :, :past] = held
    return buffer, buffer.narrow(2, first, length)


def _first_slot(buffer: Tensor, held: Tensor) -> int | None:
    """Where `held` begins in `buffer`, if it is a run of its slots."""
    if held.stride() != buffer.stride() or held.shape[:2] != buffer.shape[:2] or held.shape[3] != buffer.shape[3]:
        return None
    slot, rest = divmod(held.data_ptr() - buffer.data_ptr(), buffer.shape[3] * buffer.itemsize)
    return slot if not rest and 0 <= slot < buffer.shape[2] else None
