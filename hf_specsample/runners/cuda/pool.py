"""The stores and graphs that are kept for a model, and lent to one call at a time."""

import weakref
from collections.abc import Callable
from typing import Any

from torch import nn

from ...memory import lock, memory_of
from ..changes import fingerprint
from ..store import FULL, KVStore

_FEWEST_SLOTS = 512
_HEADROOM = 128  # slots that a new buffer leaves for the reply
_MOST_IDLE = 3  # stores
_MOST_GRAPHS = 32  # of one store


class GraphedStore(KVStore):
    """Its buffers come in a few sizes and seldom move, as its graphs know them by address."""

    def __init__(self, windows: tuple[int, ...]) -> None:
        super().__init__(windows)
        self.borrower: Callable[[], Any] = lambda: (
            None
        )  # a weak reference: it is free once the call's objects have gone
        self._graphs: dict[Any, Any] = {}
        self._graphs_moves = 0

    def graphs(self) -> dict[Any, Any]:
        """By the shape of their pass."""
        if self._graphs_moves != self.moves:
            self._graphs, self._graphs_moves = {}, self.moves
        return self._graphs

    def add_graph(self, shape: Any, graph: Any) -> None:
        graphs = self.graphs()
        if len(graphs) >= _MOST_GRAPHS:
            del graphs[next(iter(graphs))]
        graphs[shape] = graph

    def _slots_for(self, needed: int, window: int) -> int:
        doubled = power_of_two(max(needed + _HEADROOM, _FEWEST_SLOTS))
        return doubled if window == FULL else min(doubled, max(needed, window) + 2 * _HEADROOM)

    def _release(self, index: int) -> None:
        """The next call needs the buffers."""


class Pool:
    """It holds nothing that refers to the model."""

    def __init__(self, state: Any) -> None:
        self.state = state
        self.refusal: str | None = None  # why this model gets no graph
        self._stores: list[GraphedStore] = []  # the latest to be lent comes last

    def lend(self, borrower: object, like: KVStore) -> GraphedStore:
        """`like` itself if it is one of these and free. Otherwise one with its windows and as many empty rows."""
        with lock():
            idle = [store for store in self._stores if store.borrower() is None]
            fitting = [store for store in idle if (store.windows, len(store.rows)) == (like.windows, len(like.rows))]
            store = (
                next((store for store in fitting if store is like), None)
                or (fitting or [GraphedStore(like.windows)])[-1]
            )
            spare = [other for other in idle if other is not store][:-_MOST_IDLE]
            self._stores = [*(other for other in self._stores if other is not store and other not in spare), store]
            store.borrower = weakref.ref(borrower)
        if store is not like:
            for row in store.rows[::-1]:
                store.drop(row)
            store.scrub()
            for _ in like.rows:
                store.add()
        return store


def pool_of(owner: nn.Module, *borrowed: nn.Module) -> Pool:
    """A graph knows weights by address, and skips all Python. So moved weights or other settings empty the pool."""
    modules = nn.ModuleList([owner, *borrowed])
    state = fingerprint(owner), *(tensor.data_ptr() for tensor in (*modules.parameters(), *modules.buffers()))
    with lock():
        memory = memory_of(owner)
        if memory.graphs is None or memory.graphs.state != state:
            memory.graphs = Pool(state)
        return memory.graphs


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
