"""Drafting for the Llama family, with all layers of a step as one call of the kernels.

The draft's keys and values go into the spare slots behind the target's. No layer of the cache ever counts those,
and the target's next pass writes over them.
"""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .. import compat
from ..kernels.growth import Growth, current_growth, growing_layer
from ..kernels.linear import Matrix
from ..kernels.stack import Stack, Unsuitable, cache_records, sliding_window
from ..kernels.tensors import NO_VIEW, is_inference, is_plain, view
from ..models.target import Target
from .module_steps import Step
from .rounded import RoundedLayer


class FusedSteps:
    """Raises `Unsuitable` for a model, or a call, that must go through the modules."""

    def __init__(self, model: Any) -> None:
        """`model` is a view with rounded layers."""
        decoder = getattr(model, "model", None)
        layers = list(getattr(decoder, "layers", ()))
        if model.config.model_type not in compat.LLAMA_FAMILY or not layers or decoder is None:
            raise Unsuitable
        if not all(compat.is_llama_layer(layer) and compat.has_stock_parts(layer) for layer in layers):
            raise Unsuitable
        if not is_inference():
            raise Unsuitable
        self._decoder, self._head = decoder, model.lm_head
        self._stack = Stack(layers, model.dtype, _matrix_of, sliding_window)
        self._windows = [sliding_window(layer.self_attn) for layer in layers]
        self._growth = current_growth.get() or Growth()

    def open(self, target: Target, room: int) -> Step | None:
        """For up to `room` steps after what the target has read. None if its cache or its inputs do not suit."""
        kwargs, length = target.kwargs, int(target.cache.get_seq_length())
        mask, first = kwargs.get("attention_mask"), kwargs.get("position_ids")
        if first is None or first.ndim != 2 or (mask is not None and mask.shape[1:] != (length + 1,)):
            return None
        slots = self._slots(target.cache, length, room)
        if slots is None or getattr(compat.adapter_config(target.model), "is_prompt_learning", False):
            return None
        records = _from_first_column(slots, length + room)
        if mask is not None:
            mask = nn.functional.pad(mask.bool(), (0, room), value=True)[:, None, None].contiguous()
        positions = first[:, -1:] + torch.arange(room, device="cpu")
        cosines, sines = self._decoder.rotary_emb(slots[0][0], positions)
        start = target.length + 1

        def step(ids: Tensor) -> Tensor:
            place = ids.shape[1] - start
            if not 0 <= place < room or len(ids) != len(slots[0][0]):
                raise IndexError("the step is outside the slots of its round")
            end, turns = length + place + 1, (cosines[:, place : place + 1], sines[:, place : place + 1])
            inputs = self._decoder.embed_tokens(ids[:, -1:]).to(self._stack.dtype).contiguous()
            sight = (end, end, 0, NO_VIEW if mask is None else view(mask))
            states = self._stack.run(inputs, turns, records, sight, is_prompt=False)
            return self._head(self._decoder.norm(states))[:, -1]

        return step

    def _slots(self, cache: Any, length: int, room: int) -> list[tuple[Tensor, Tensor]] | None:
        """Each layer's keys and values, with `room` slots more."""
        stack, slots = self._stack, []
        for index, window in enumerate(self._windows):
            layer = growing_layer(cache, index)
            if layer is None or not is_plain(layer.keys, stack.dtype) or layer.keys.ndim != 4:
                return None
            needed = min(length, window - 1) if window else length
            new = layer.keys.as_strided((len(layer.keys), stack.kv_heads, room, stack.size), (0, 0, 0, 0))  # a shape
            extended = self._growth.make_room(layer, new, new) if needed <= layer.keys.shape[2] <= length else None
            if extended is None:
                return None
            slots.append(extended)
        return slots


def _matrix_of(projection: nn.Module) -> Matrix:
    if not isinstance(projection.forward, RoundedLayer):
        raise Unsuitable
    return projection.forward.matrix


def _from_first_column(slots: list[tuple[Tensor, Tensor]], columns: int) -> np.ndarray:
    """The records of a cache of `columns`. A sliding layer's begins before its memory, where its window never looks."""
    records = cache_records(slots)
    dropped = np.array([columns - keys.shape[2] for keys, _ in slots])
    for side in ("keys", "values"):
        records[side]["address"] -= dropped * records[side]["token"]
    return records
