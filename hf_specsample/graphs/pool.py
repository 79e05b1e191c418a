"""The static caches and graphs that are kept for a draft, and lent to one call at a time."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import nn

from .. import compat
from ..memory import lock, memory_of
from ..notices import survived
from . import capture
from .steps import Steps

_SMALLEST = 512  # columns; attention reads the whole cache, so the sizes double from here
_HEADROOM = 128  # columns that a new cache leaves for the reply
_MOST_IDLE = 3


@dataclass(eq=False)
class _Slot:
    steps: Steps
    batch: int
    borrower: Callable[[], Any]  # a weak reference: the slot is free once the call's objects have gone
    text: object = None  # stands for what the latest borrower left in the cache


class Pool:
    """It holds nothing that refers to the draft."""

    def __init__(self, state: Any) -> None:
        self.state = state
        self.refusal: str | None = None  # why this draft gets no graph
        self._slots: list[_Slot] = []  # the latest to be lent comes last

    def resume(self, borrower: object, length: int, text: object) -> Steps | None:
        """The steps that `label` gave `text` for, if they still hold it and have room for `length` columns."""
        if text is None:
            return None
        return self._lend(borrower, lambda slot: slot.text is text and slot.steps.capacity > length)

    def _lend(self, borrower: object, fits: Callable[[_Slot], bool]) -> Any:
        with lock():
            slot = next((slot for slot in self._slots if slot.borrower() is None and fits(slot)), None)
            if slot is not None:
                self._slots.remove(slot)
                self._add(borrower, slot.batch, slot.steps)
            return slot and slot.steps

    def _add(self, borrower: object, batch: int, steps: Steps) -> None:
        """A borrower has one slot, so any that it has outgrown is dropped."""
        with lock():
            kept = [slot for slot in self._slots if slot.borrower() is not borrower]
            spare = [slot for slot in kept if slot.borrower() is None][:-_MOST_IDLE]
            self._slots = [slot for slot in kept if slot not in spare]
            self._slots.append(_Slot(steps, batch, weakref.ref(borrower)))

    def label(self, steps: Steps) -> object:
        """A token with which a later call can ask for what `steps` hold."""
        with lock():
            slot = next((slot for slot in self._slots if slot.steps is steps), None)
            if slot is not None:
                slot.text = object()
            return slot and slot.text

    def borrow(
        self, draft: nn.Module, borrower: object, batch: int, length: int, make: Callable[[int], Steps]
    ) -> Steps | None:
        """Free steps, or new ones from `make`, which takes a capacity. None, with a warning, if that fails."""
        capacity = _capacity_for(length)
        if steps := self._lend(borrower, lambda slot: (slot.batch, slot.steps.capacity) == (batch, capacity)):
            return steps
        reason = self.refusal
        try:
            if reason is None:
                steps = make(capacity)
                self._add(borrower, batch, steps)
                return steps
        except capture.Unfit as error:
            reason = self.refusal = str(error)
        except Exception as error:
            reason = survived("its capture", error)
            self.refusal = None if reason.endswith("out of memory") else reason
        capture.warn_eager(draft, reason)
        return None


def pool_of(draft: nn.Module, *others: nn.Module, settings: Any = None) -> Pool:
    """A graph knows weights by address, and skips all Python. So other weights or `settings` empty the pool."""
    modules = nn.ModuleList([draft, *others])
    addresses = tuple(tensor.data_ptr() for tensor in (*modules.parameters(), *modules.buffers()))
    state = addresses, settings
    with lock():
        kept = memory_of(draft).kernels
        if "graphs" not in kept or kept["graphs"].state != state:
            kept["graphs"] = Pool(state)
        return kept["graphs"]


def why_not_captured(*parts: nn.Module) -> str | None:
    modules = nn.ModuleList(parts)
    if compat.has_global_hooks() or any(map(compat.has_users_hooks, modules.modules())):
        return "a graph would skip its hooks"
    if any(map(compat.is_compiled_by_user, modules.modules())):
        return "it is compiled already"
    if len({weight.device for weight in modules.parameters()}) > 1:
        return "its weights are not all on one GPU"
    return None


def _capacity_for(length: int) -> int:
    return max(_SMALLEST, 1 << (length + _HEADROOM - 1).bit_length())
