"""The modules runner: a network's unmodified modules over a `KVStore`, with our positions and masks."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers as tf
from torch import Tensor

from .base import Feed, Row, Runner, Scored
from .compat import RECURRENT
from .devices import upload
from .recurrence import Recurrence, Sizes
from .store import KVStore

_COLUMNS_AT_ONCE = 1024  # a mask grows with the square of a pass


class Window(NamedTuple):
    """Which earlier tokens a layer's queries see."""

    size: int = 0  # 0 for all
    is_chunked: bool = False  # those in the same chunk of that size, and not the latest


class PassCache(tf.Cache):
    """A network's cache for one pass. It reads nothing back from the device, so a graph can hold it."""

    def __init__(self, store: KVStore, span: slice, table: Tensor, visible: dict[int, int]) -> None:
        """`span` are the rows of the store, and `visible` the slots that attention reads, for each of its windows.

        `table` is from `_table`.
        """
        super().__init__(layers=[])
        self.claimed_length = 0  # the answer to a model that asks, as there is no true one
        self._store, self._span, self._visible = store, span, visible
        width = (table.shape[1] - len(visible)) // 2
        self.positions, self._real, *firsts = table.split([width, width] + [1] * len(visible), 1)  # [rows, width]
        self._firsts = dict(zip(visible, firsts, strict=True))
        self._rows = torch.arange(len(table), device=table.device)[:, None]
        self._slots = {
            window: (self.positions - first).masked_fill(self._real == 0, store.layouts[window].slots - 1)
            for window, first in self._firsts.items()
            if window != RECURRENT
        }

    def update(self, keys: Tensor, values: Tensor, layer_idx: int, *_: Any, **__: Any) -> tuple[Tensor, ...]:
        window = self._store.window_of(layer_idx)
        rows, slots = self._rows.to(keys.device), self._slots[window].to(keys.device)
        for buffer, new in zip(self._store.buffers(layer_idx, keys, values)[:2], (keys, values), strict=True):
            buffer[self._span][rows, :, slots] = new.transpose(1, 2).to(buffer.dtype)
        return self.held(layer_idx)

    def held(self, layer: int) -> tuple[Tensor, ...]:
        """Its keys and values, as far as attention reads them."""
        visible = self._visible[self._store.window_of(layer)]
        return tuple(buffer[self._span, :, :visible] for buffer in self._store.layers[layer][:2])

    def recurrence(self, layer: int, sizes: Sizes, like: Tensor) -> tuple[Recurrence, tuple[Tensor, ...]]:
        """A recurrent layer's rows; then the positions, which of them are tokens, and where each state is to be."""
        held = self._store.recurrence(layer, sizes, like).of_rows(self._span)
        return held, (self.positions, self._real != 0, self._firsts[RECURRENT])

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self.claimed_length

    def ages(self, layer: int) -> Tensor:
        """[rows, 1, width, keys], how many tokens each key of `layer` lies before each query."""
        window = self._store.window_of(layer)
        keys = self._firsts[window] + torch.arange(self._visible[window], device=self.positions.device)
        return self.positions[:, None, :, None] - keys[:, None, None]

    def seen(self, layer: int, window: Window) -> Tensor:
        """The causal mask of `layer`, as booleans."""
        ages = self.ages(layer)
        if window.is_chunked:
            return (ages >= 0) & (ages <= self.positions[:, None, :, None] % window.size)
        return (ages >= 0) & (ages < window.size) if window.size else ages >= 0


Result = tuple[Tensor, dict[int, Tensor]]  # the logits, and the tapped states
Network = Callable[[Feed, PassCache], Result]


class ModulesRunner(Runner):
    def __init__(self, network: Network, store: KVStore, device: torch.device) -> None:
        self.store = store
        self._network = network
        self._device = device

    @property
    def name(self) -> str:
        return "modules"

    def run(self, feed: Feed) -> Scored:
        feed = feed._replace(ids=feed.ids.to(self._device))
        lengths = [row.length for row in feed.rows]
        ends = range(feed.width, 0, -_COLUMNS_AT_ONCE)[::-1]
        try:
            pieces = [self._in_order(_piece(feed, max(end - _COLUMNS_AT_ONCE, 0), end)) for end in ends]
        except BaseException:
            self.keep(dict(zip(feed.rows, lengths, strict=True)))
            raise
        logits, states, _ = pieces[-1]
        if len(pieces) > 1:
            states = {tap: torch.cat([piece[tap] for _, piece, _ in pieces], 1) for tap in states}
        return Scored(logits, states, feed.real, sum(size for *_, size in pieces), graphs=self.graphs)

    def _span(self, feed: Feed) -> slice:
        """A pass is over a run of the store's rows."""
        indices = [row.index for row in feed.rows]  # type: ignore[attr-defined]
        return slice(min(indices), max(indices) + 1)

    def _in_order(self, feed: Feed) -> tuple[Tensor, dict[int, Tensor], int]:
        """Rows of the span that are not the feed's get padding alone."""
        span = self._span(feed)
        places = np.array([row.index for row in feed.rows]) - span.start  # type: ignore[attr-defined]
        sources = np.zeros(span.stop - span.start, np.int64)
        if np.array_equal(places, np.arange(len(sources))):
            return *self._advance(feed, span), feed.real.size
        sources[places] = np.arange(len(places))
        rows, real = [Row() for _ in sources], np.zeros((len(sources), feed.width), bool)
        for place, row, mask in zip(places, feed.rows, feed.real, strict=True):
            rows[place], real[place] = row, mask
        there, back = (upload(torch.from_numpy(order), self._device) for order in (sources, places))
        states = None if feed.states is None else feed.states[there]
        logits, tapped = self._advance(feed._replace(rows=rows, ids=feed.ids[there], real=real, states=states), span)
        return logits[back], {tap: part[back] for tap, part in tapped.items()}, real.size

    def _advance(self, feed: Feed, span: slice) -> Result:
        counts = {row: count for row, count in zip(feed.rows, feed.real.sum(1).tolist(), strict=True) if count}
        self.store.reserve(list(counts), list(counts.values()), feed.logits)
        ends = np.array([row.length + counts.get(row, 0) for row in feed.rows])
        layouts = self.store.layouts
        result = self._pass(
            feed, span, {window: int((ends - layouts[window].firsts[span]).max(initial=1)) for window in layouts}
        )
        for row, count in counts.items():
            row.length += count
        return result

    def _pass(self, feed: Feed, span: slice, visible: dict[int, int]) -> Result:
        table = upload(self._table(feed, span), self._device)
        return self._network(feed, PassCache(self.store, span, table, visible))

    def _table(self, feed: Feed, span: slice) -> Tensor:
        """All that a pass knows of its rows, for one transfer: positions, the mask, and each layout's `firsts`."""
        lengths = np.array([[row.length] for row in feed.rows])
        firsts = {window: layout.firsts[span, None] for window, layout in self.store.layouts.items()}
        # Padding repeats the position before it, and must see at least one slot.
        earliest = np.max([first for window, first in firsts.items() if window != RECURRENT], 0)
        positions = np.maximum(lengths + feed.real.cumsum(1) - 1, earliest)
        return torch.from_numpy(np.concatenate([positions, feed.real, *firsts.values()], 1, dtype=np.int64))


def _piece(feed: Feed, start: int, end: int) -> Feed:
    if end - start == feed.width:
        return feed
    states = None if feed.states is None else feed.states[:, start:end]
    logits = feed.logits if end == feed.width else 1
    return feed._replace(ids=feed.ids[:, start:end], real=feed.real[:, start:end], logits=logits, states=states)
