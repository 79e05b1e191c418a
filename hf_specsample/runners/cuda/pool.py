"""The stores and graphs that are kept for a model, and lent to one call at a time."""

import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from ...memory import lock, memory_of
from .. import compat
from ..changes import fingerprint
from ..store import FULL, KVStore
from .graphs import Graphs

_FEWEST_SLOTS = 512
_LONGEST_STRIDE = 2048  # slots between two sizes, which double up to there
_HEADROOM = 128  # slots that a new buffer leaves for the reply
_PATIENCE = 3  # sampling has a shape for each count of rows and width, and many are too rare to repay a capture
MOST_IDLE_BYTES = 1 << 30  # of a model's stores, between calls
_MOST_IDLE = 4  # stores


class GraphedStore(KVStore):
    """Its buffers come in a few sizes and seldom move, as its graphs know them by address."""

    def __init__(self, like: KVStore, device: torch.device) -> None:
        super().__init__(like.windows, like.height, like.look_back)
        self.borrower: Callable[[], Any] = lambda: None  # a weak reference, to the runner that has it
        self.is_tight = False  # the device had no room for those sizes
        self.sampling = Graphs(device, _PATIENCE)  # for what follows a pass
        self._device = device
        self._graphs: dict[Hashable, Graphs] = {}
        self._graphs_moves = 0

    def graphs(self, network: Hashable) -> Graphs:
        """Those of a network that reads this store."""
        if self._graphs_moves != self.moves:
            self._graphs_moves = self.moves
            for graphs in self._graphs.values():
                graphs.clear()
        if network not in self._graphs:
            self._graphs = dict([*self._graphs.items()][:1]) | {network: Graphs(self._device)}  # its own, and a guest
        return self._graphs[network]

    def reserve(self, rows: Sequence[Any], counts: Sequence[int], logits: int = 0) -> None:
        self.making_room(super().reserve, rows, counts, logits)

    def adopt(self, cache: Any, real: np.ndarray) -> None:
        self.making_room(super().adopt, cache, real)

    def making_room(self, action: Callable[..., Any], *args: Any) -> Any:
        """If the device is too full for `action`, it is repeated without the graphs and their spare slots."""
        lengths = [row.length for row in self.rows]
        try:
            return action(*args)
        except torch.OutOfMemoryError:
            # Recurrent layers cannot go back to the start of a long prompt.
            if self.is_tight or any(row.length < length for row, length in zip(self.rows, lengths, strict=True)):
                raise
        self.is_tight = True
        self._graphs.clear()
        self.sampling.clear()
        for window, layout in self.layouts.items():
            held = [row.length - first for row, first in zip(self.rows, layout.firsts.tolist(), strict=False)]
            if window != compat.RECURRENT:
                self._move(window, layout._replace(slots=max([0, *held]) + _HEADROOM))
        return action(*args)

    def _slots_for(self, needed: int, window: int) -> int:
        if self.is_tight:
            return needed + _HEADROOM
        slots = bucket(needed + _HEADROOM)
        return slots if window == FULL else min(slots, max(needed, window + self.look_back) + 2 * _HEADROOM)

    def _release(self, index: int) -> None:
        """The next call needs the buffers, unless they are too large to be kept for it."""
        if self.size > MOST_IDLE_BYTES:
            super()._release(index)


class Pool:
    """It holds nothing that refers to the model."""

    def __init__(self, state: Any) -> None:
        self.state = state
        self.stores: list[GraphedStore] = []  # the latest to be lent comes last

    def lend(self, borrower: object, like: KVStore, device: torch.device) -> GraphedStore:
        """An empty one, for as long as `borrower` lives."""
        with lock():
            shape = like.windows, like.height, like.look_back
            fitting = [one for one in self._idle() if (one.windows, one.height, one.look_back) == shape]
            store = fitting[-1] if fitting else GraphedStore(like, device)
            self.stores = [*(other for other in self.stores if other is not store), store]
            pool = weakref.ref(self)
            store.borrower = weakref.ref(borrower, lambda _: own.trim() if (own := pool()) else None)
        for row in store.rows[::-1]:
            store.drop(row)
        return store

    def trim(self) -> None:
        with lock():
            idle = [store for store in self._idle() if not store.is_tight]
            while len(idle) > _MOST_IDLE or sum(store.size for store in idle) > MOST_IDLE_BYTES:
                del idle[0]
            self.stores = [store for store in self.stores if store in idle or store.borrower() is not None]

    def _idle(self) -> list[GraphedStore]:
        return [store for store in self.stores if store.borrower() is None]


def state_of(owner: nn.Module, *borrowed: nn.Module) -> Hashable:
    """A graph knows weights by address, and skips all Python. It holds for as long as this stays the same."""
    modules = nn.ModuleList([owner, *borrowed])
    return fingerprint(owner), *(tensor.data_ptr() for tensor in (*modules.parameters(), *modules.buffers()))


def pool_of(owner: Any, state: Hashable) -> Pool:
    """A view of a model's first layers shares its memory, and has a pool of its own."""
    pools, depth = memory_of(owner).graphs, len(compat.attention_layers(owner.config) or ())
    with lock():
        if depth not in pools or pools[depth].state != state:
            pools[depth] = Pool(state)
            # `to("cpu")` tells nobody, but it does free the old weights.
            pool = weakref.ref(pools[depth])
            weakref.finalize(next(owner.parameters()).untyped_storage(), lambda: (own := pool()) and own.stores.clear())
        return pools[depth]


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def bucket(slots: int) -> int:
    """The next of a few sizes."""
    return min(power_of_two(max(slots, _FEWEST_SLOTS)), -(-slots // _LONGEST_STRIDE) * _LONGEST_STRIDE)
