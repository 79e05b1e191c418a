"""The 4-bit copy where nobody asked for it. It is made once that repays, and only in memory that is spare."""

from collections.abc import Callable
from typing import Any

import psutil
import torch

from ..config import SpeculativeConfig
from ..lazy import lazy
from ..memory import memory_of
from ..notices import Unfit
from ..runners import compat
from ..runners.base import Prepared
from ..runners.caches import bytes_for
from ..runners.devices import free_bytes
from ..runners.projections import Projection
from ..runners.reader import Reader
from ..runners.texts import Text
from . import copy_obstacles, own_copy
from .base import Draw, Outlay
from .copy_obstacles import NAME, is_made
from .draft_model import SMALLEST

_PASSES_TO_MAKE = {False: 50, True: 15}  # by whether the target is offloaded, which makes its passes slow
_SECONDS_TO_LOAD = 0.5  # its kernels
_SHARE_OF_SPARE = 0.5  # the rest is for the call's caches, and for the user
_PROMPT_CACHES = 3  # reading a prompt may take so many times the memory of its keys and values
_TIGHT = f"{NAME} was freed, as memory ran short"


class OfferedCopy(own_copy.SelfDrafter):
    def __init__(
        self, call: Prepared, target: Callable[[], Reader], draw: Draw, config: SpeculativeConfig, height: int
    ) -> None:
        """It comes before the prompt is read, so that a long one can have the memory of an earlier call's copy."""
        self._memory, self._device = memory_of(call.model), compat.input_device(call.model)
        super().__init__(call, target, draw, config)
        self._height = height
        self._is_ready = False
        self._was_freed = self._frees_for(_PROMPT_CACHES * compat.mask_length(*call))

    def is_ready(self, repays: Callable[[Outlay], bool]) -> bool:
        if self._was_freed or self._frees_for(0):
            raise Unfit(_TIGHT)
        if not self._is_ready and self._is_worth_making(repays):
            if reason := self._stale_share and _why_not_made(self._model):
                raise Unfit(reason)
            self._rounded = own_copy.made_copy(self._model)  # now, so that no step's time includes it
            self._is_ready, self._memory.written_without_copy = True, 0.0
        return self._is_ready

    def checks_guesses(self) -> bool:
        return not self._target().runner.is_lock_step  # transformers' caches take only one rewind a round

    def leave(self, text: Text) -> None:
        if not self._is_ready:
            self._memory.written_without_copy += (len(text.tokens) - text.prompt) / self._height

    def _is_worth_making(self, repays: Callable[[Outlay], bool]) -> bool:
        if not (stale := self._stale_share):
            return True
        passes = stale * _PASSES_TO_MAKE[self._is_offloaded]
        return repays(Outlay(passes, _SECONDS_TO_LOAD, self._memory.written_without_copy))

    def _obstacle(self) -> str | None:
        """One that is quick to see. To look for the others walks the whole model, which a short call would feel."""
        if (self._is_on_card or self._device.type != "cpu") and not self._is_offloaded:
            return f"{NAME} pays on a GPU only for a target that is offloaded from it"
        return None

    @lazy
    def _stale_share(self) -> float:
        """Of its matrices. What was written with other weights says nothing for a copy of these, as in training."""
        memory = self._memory
        if (copy := memory.copies.get(4)) is None:
            return 1.0
        stale = copy.stale(self._layers)
        if stale != memory.stale_marks:
            memory.stale_marks, memory.written_without_copy = stale, 0.0
        return len(stale) / max(len(self._layers), 1)

    @lazy
    def _layers(self) -> list[Projection]:
        return copy_obstacles.layers_of(self._model)

    @lazy
    def _is_offloaded(self) -> bool:
        return any(map(compat.has_offloaded_weights, self._model.modules()))

    @lazy
    def _reserve(self) -> int:
        return self._memory.copies[4].weights // 8  # a quarter of its bytes

    def _frees_for(self, tokens: int) -> bool:
        """Free the copy unless there is room for the cache of so many `tokens` a row, and some besides."""
        memory = self._memory
        if memory.has_room_for_copy or not is_made(self._model):
            return False
        needed = self._height * bytes_for(self._model, tokens) if tokens else 0
        if free_bytes(self._device) >= needed + self._reserve:
            return False
        memory.copies.pop(4, None)
        vars(self).pop("_rounded", None)
        self._on_store = None
        return True


def make_now(model: Any) -> None:
    """If it can be offered at all, and the target is large enough to be held back by memory."""
    if sum(weight.numel() for weight in model.parameters()) >= SMALLEST and not _why_not_made(model):
        own_copy.made_copy(model)


def spare_bytes(device: torch.device) -> int:
    """What is free, less the files that this process has mapped: weights that were loaded so count as free."""
    mapped = getattr(psutil.Process().memory_info(), "shared", 0) if device.type == "cpu" else 0
    return int(_SHARE_OF_SPARE * (free_bytes(device) - mapped))


def _why_not_made(model: Any) -> str | None:
    if reason := copy_obstacles.in_target(model):
        return reason
    memory, device = memory_of(model), compat.input_device(model)
    if memory.has_room_for_copy or is_made(model, device):
        return None
    if memory.has_room_for_copy is False:
        return f"{NAME} has no room in max_memory"
    size = copy_obstacles.size_of(copy_obstacles.layers_of(model), on_card=copy_obstacles.is_on_card(model))
    if size > spare_bytes(device):
        return f"{NAME} needs {size / 1e6:,.0f} MB, which is more than half of the memory that is free"
    return None
