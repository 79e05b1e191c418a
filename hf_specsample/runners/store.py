"""The KV store: keys, values and recurrent states in buffers with spare room, where every row has its own length."""

import math
import mmap
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from . import compat
from .base import Row
from .compat import RECURRENT
from .recurrence import Recurrence, Sizes

FULL = 0  # the window of a layer that keeps every token

_SPARE_SLOTS = 256  # at least; and an eighth of a longer text
_LARGE = 1 << 20  # bytes
LOOK_BACK = 32
_RING_UNIT = 16  # slots; as many are spare, for the inputs that a convolution reads before the state


@dataclass(eq=False)
class StoredRow(Row):
    index: int = 0  # in the buffers
    store: Any = None
    settled: int = 0  # its length at the latest `keep`


class Layout(NamedTuple):
    """Of all the layers with one window. A token is in the slot `position - firsts[row.index]`.

    For recurrent layers, `slots` is the size of the rings, and a pass brings each row's state up to its `firsts`.
    """

    slots: int
    firsts: np.ndarray  # int64, with an entry for each row that the buffers have room for


class Layer(NamedTuple):
    keys: Tensor  # [rows, heads, slots, size]
    values: Tensor
    layout: Layout  # each has its own, so that an interrupt amid a move leaves every layer whole


class KVStore:
    """Rows lie side by side, with no gap. A layer's buffers are made when it is first written to."""

    def __init__(self, windows: Sequence[int] = (), height: int = 1, look_back: int = LOOK_BACK) -> None:
        """`windows` has each layer's sliding window, `RECURRENT`, or `FULL`, as is any layer that it leaves out.

        It has room for `height` rows before it must grow. Sliding and recurrent layers hold `look_back` tokens more
        than they need, for a rewind past the latest `keep`.
        """
        self.windows, self.height, self.look_back = tuple(windows), height, look_back
        self.rows: list[Any] = []
        self.layers: dict[int, Layer] = {}
        self.recurrences: dict[int, Recurrence] = {}
        self.layouts = {window: Layout(0, np.zeros(height, np.int64)) for window in sorted({FULL, *windows})}
        self.moves = 0  # whoever knows the buffers by address must look again when this goes up
        self._used = 0  # the rows of the buffers that have ever been written to

    @property
    def size(self) -> int:
        """In bytes."""
        held = [layer[:2] for layer in self.layers.values()] + [one.tensors for one in self.recurrences.values()]
        return sum(part.nbytes for parts in held for part in parts)

    def add(self, like: Any = None, length: int = 0) -> StoredRow:
        """A new row, which begins with up to `length` tokens of `like`: a row of this store or another."""
        row = StoredRow(index=len(self.rows), store=weakref.proxy(self))
        self.rows.append(row)
        if len(self.rows) > self.height:
            self.height = len(self.rows)
            self.reserve([], [])
        if row.index < self._used:
            self._clear(row.index)
        self._used = max(self._used, len(self.rows))
        self.keep(row, 0)
        length = min(length, like.length) if like is not None and _sliding(like.store) == _sliding(self) else 0
        if length and length >= like.store.shortest(like):
            wanted = {window: _oldest(length - self.look_back, window) for window in self.layouts}
            wanted |= {RECURRENT: 0} if RECURRENT in wanted else {}  # a state is copied as it is
            self._set_firsts(row, {window: max(first, _first_of(like, window)) for window, first in wanted.items()})
            like.settled = min(like.settled, length)  # or making room might take from it what is to be copied
            self.reserve([row], [length])
            self._copy(like, row, length)
        return row

    def copy_of(self, row: Any) -> StoredRow:
        """In a store of its own, with no spare room."""
        store = KVStore(self.windows)
        firsts = {window: _first_of(row, window) for window in self.layouts}
        store.layouts = {window: Layout(row.length - first, np.array([first])) for window, first in firsts.items()}
        if RECURRENT in firsts:
            store.layouts[RECURRENT] = store.layouts[RECURRENT]._replace(slots=self.layouts[RECURRENT].slots)
        store._copy(row, saved := StoredRow(store=store), row.length)
        return saved

    def shortest(self, row: Any) -> int:
        """The least length that it can go back to, as sliding and recurrent layers let go of old tokens."""
        firsts = {window: _first_of(row, window) for window in self.layouts}
        return max((first + abs(window) - 1 for window, first in firsts.items() if first), default=0)

    def keep(self, row: Any, length: int) -> None:
        """The only rewind. If that is less than the row's `shortest`, all is forgotten."""
        length = min(length, row.length)
        if not length or length < self.shortest(row):
            length = 0
            self._set_firsts(row, dict.fromkeys(self.layouts, 0))
            for held in self.recurrences.values():
                held.inputs[row.index] = held.states[row.index] = 0
        row.length = row.settled = length

    def drop(self, row: Any) -> None:
        last = self.rows.pop()
        if last is not row:
            self._clear(row.index)
            self._set_firsts(row, {window: _first_of(last, window) for window in self.layouts})
            self._copy(last, row, last.length)
            self.rows[row.index], last.index = last, row.index
        row.length = 0

    def scrub(self) -> None:
        for layer in self.layers.values():
            for index, first in enumerate(layer.layout.firsts):
                end = self.rows[index].length - first if index < len(self.rows) else 0
                layer.keys[index, :, end:] = layer.values[index, :, end:] = 0

    def window_of(self, layer: int) -> int:
        return self.windows[layer] if layer < len(self.windows) else FULL

    def reserve(self, rows: Sequence[Any], counts: Sequence[int], logits: int = 0) -> None:
        """Make room for `counts` more tokens in `rows`. The last slot stays free, for padding to be written to.

        `logits` are those of the pass that will follow, if one will.
        """
        ends = np.array([row.length for row in self.rows], np.int64)
        ends[[row.index for row in rows]] += np.asarray(counts, np.int64)
        for window, layout in self.layouts.items():
            firsts = np.zeros(self.height, np.int64)
            firsts[: len(layout.firsts)] = layout.firsts
            if window == RECURRENT:
                self._reserve_rings(firsts, ends, rows if logits else (), logits)
                continue
            has_room = self.height == len(layout.firsts) and (ends - firsts[: len(ends)]).max(initial=0) < layout.slots
            if has_room and window == FULL:
                continue
            for row in self.rows:
                firsts[row.index] = max(firsts[row.index], _oldest(row.settled - self.look_back, window))
            slots = self._slots_for(int((ends - firsts[: len(ends)]).max(initial=0)) + 1, window)
            # A sliding layer does not stay in the large buffer of its prompt.
            is_wasteful = window != FULL and layout.slots > max(2 * slots, window + self.look_back + 2 * _SPARE_SLOTS)
            if is_wasteful or not has_room:
                self._move(window, Layout(slots if is_wasteful else max(slots, layout.slots), firsts))

    def buffers(self, index: int, keys: Tensor, values: Tensor) -> Layer:
        """Those of the layer `index`, for new `keys` and `values` like these, [any, heads, any, size]."""
        if index not in self.layers:
            layout = self.layouts[self.window_of(index)]
            self.layers[index] = _empty_layer(keys, values, layout)
            self.moves += 1
        return self.layers[index]

    def recurrence(self, index: int, sizes: Sizes, like: Tensor) -> Recurrence:
        """That of the layer `index`, for inputs of the dtype and device of `like`."""
        if index not in self.recurrences:
            self.recurrences[index] = Recurrence.empty(self.height, self.layouts[RECURRENT].slots, sizes, like)
            self.moves += 1
        return self.recurrences[index]

    def adopt(self, cache: Any, real: np.ndarray) -> None:
        """Move a dynamic `cache` into the rows, which are empty. `real`, [rows, columns], is its mask.

        It is left without its tensors, so that they are not held twice. `to_cache` gives them back.
        """
        lengths = real.sum(1).tolist()
        for window, layout in self.layouts.items():
            layout.firsts[: len(lengths)] = [_oldest(length, window) for length in lengths]
        self.reserve(self.rows, [length - row.length for row, length in zip(self.rows, lengths, strict=True)])
        for row, length in zip(self.rows, lengths, strict=True):
            row.length = row.settled = length
        for index in compat.filled_layers(cache):
            keys, values = cache.layers[index].keys, cache.layers[index].values
            layer = self.buffers(index, keys, values)
            for row, _, columns, slots in self._spans(layer, self.rows, real[:, real.shape[1] - keys.shape[2] :]):
                layer.keys[row, :, slots] = keys[row, :, columns]
                layer.values[row, :, slots] = values[row, :, columns]
            compat.fill_cached_layer(cache, index, keys[:, :, :0].clone(), values[:, :, :0].clone(), 0)
        for index, (inputs, states) in compat.recurrent_layers(cache).items():
            held = self.recurrence(index, Sizes(*inputs.shape[1:], *states.shape[1:]), inputs)
            held.of_rows(slice(len(lengths))).begin(inputs.mT, states, lengths)
            compat.empty_recurrent_layer(cache, index)

    def to_cache(self, cache: Any, rows: Sequence[Any], real: np.ndarray) -> None:
        """Give `cache` the `rows` as transformers would hold them, with zeros where `real`, [rows, columns], is not.

        Layers that it has already are passed over, so this also mends an interrupted `adopt` or `to_cache`.
        """
        for index in sorted(self.layers.keys() - compat.filled_layers(cache)) if real.any() else ():
            layer, seen = self.layers[index], real[:, _oldest(real.shape[1], self.window_of(index)) :]
            keys, values = (
                part.new_zeros(len(seen), part.shape[1], seen.shape[1], part.shape[3]) for part in layer[:2]
            )
            for row, own, columns, slots in self._spans(layer, rows, seen):
                keys[row, :, columns] = layer.keys[own, :, slots]
                values[row, :, columns] = layer.values[own, :, slots]
            compat.fill_cached_layer(cache, index, keys, values, real.shape[1])
            self._release(index)
        for index in sorted(self.recurrences.keys() - compat.recurrent_layers(cache).keys()) if real.any() else ():
            held = self.recurrences[index].of_rows([row.index for row in rows])
            lengths = torch.tensor([[row.length] for row in rows], device=held.states.device)
            inputs = held.inputs_before(lengths, held.sizes.taps).mT
            compat.fill_recurrent_layer(cache, index, inputs, held.state_at(lengths), real.shape[1])

    def _reserve_rings(self, firsts: np.ndarray, ends: np.ndarray, rows: Sequence[Any], logits: int) -> None:
        """Say how far the pass is to bring the states of `rows`, and have the rings hold all later tokens."""
        for row in rows:
            read = ends[row.index] - logits
            is_prompt = read - row.length > self.look_back  # a long run with no logits, which is as good as kept
            firsts[row.index] = max(firsts[row.index], (read if is_prompt else row.settled) - self.look_back)
        old, tokens = self.layouts[RECURRENT], int((ends - firsts[: len(ends)]).max(initial=0))
        slots = max((max(tokens, self.look_back + _RING_UNIT) // _RING_UNIT + 2) * _RING_UNIT, old.slots)
        for index, held in self.recurrences.items():
            if (held.slots, len(held.states)) != (slots, self.height):
                new = Recurrence.empty(self.height, slots, held.sizes, held.inputs)
                for row in self.rows[: len(held.states)]:
                    new.copy_row(row.index, held, row.index, row.length)
                self.recurrences[index] = new
                self.moves += 1
        self.layouts[RECURRENT] = Layout(slots, firsts)

    def _release(self, index: int) -> None:
        del self.layers[index]
        self.moves += 1

    def _spans(self, layer: Layer, rows: Sequence[Any], real: np.ndarray) -> Iterator[tuple[int, int, slice, slice]]:
        """Each run of tokens in `real`, the mask of the last columns: its row there and here, its columns and slots."""
        for number, (row, mask) in enumerate(zip(rows, real, strict=True)):
            slot = row.length - int(layer.layout.firsts[row.index] + mask.sum())
            for start, end in np.flatnonzero(np.diff(mask, prepend=False, append=False)).reshape(-1, 2).tolist():
                yield number, row.index, slice(start, end), slice(slot, slot + end - start)
                slot += end - start

    def _slots_for(self, needed: int, window: int) -> int:
        return needed + max(needed // 8, _SPARE_SLOTS)

    def _layers_with(self, window: int) -> list[int]:
        return [index for index in self.layers if self.window_of(index) == window]

    def _move(self, window: int, layout: Layout) -> None:
        """A layer at a time, so that the store is never held twice. Buffers of the right size stay where they are."""
        for index in self._layers_with(window):
            old = self.layers[index]
            stays = (old.layout.slots, len(old.layout.firsts)) == (layout.slots, len(layout.firsts))
            new = old._replace(layout=layout) if stays else _empty_layer(old.keys, old.values, layout)
            for row in self.rows[: len(old.layout.firsts)]:
                start = int(layout.firsts[row.index] - old.layout.firsts[row.index])
                count = max(row.length - int(layout.firsts[row.index]), 0)
                for source, home in zip(old[:2], new[:2], strict=True):
                    held = source[row.index, :, start : start + count]
                    home[row.index, :, :count] = held.clone() if stays else held
            self.layers[index] = new
            self.moves += not stays
        self.layouts[window] = layout

    def _set_firsts(self, row: Any, firsts: dict[int, int]) -> None:
        for window, first in firsts.items():
            self.layouts[window].firsts[row.index] = first

    def _clear(self, index: int) -> None:
        """An earlier row may have left NaN, which no mask hides."""
        for layer in self.layers.values():
            layer.keys[index] = layer.values[index] = 0

    def _copy(self, source: Any, row: Any, length: int) -> None:
        """`row` has room, and begins no earlier than `source` does."""
        for index, layer in list(source.store.layers.items()):
            home, window = self.buffers(index, layer.keys, layer.values), self.window_of(index)
            first, offset = _first_of(row, window), _first_of(source, window)
            for part, own in zip(layer[:2], home[:2], strict=True):
                own[row.index, :, : length - first] = part[source.index, :, first - offset : length - offset]
        for index, held in list(source.store.recurrences.items()):
            self.recurrence(index, held.sizes, held.inputs).copy_row(row.index, held, source.index, length)
        row.length = row.settled = length


def _sliding(store: KVStore) -> dict[int, int]:
    return {layer: window for layer, window in enumerate(store.windows) if window != FULL}


def _first_of(row: Any, window: int) -> int:
    return int(row.store.layouts[window].firsts[row.index])


def _oldest(position: int, window: int) -> int:
    """The position of the oldest token that one at `position` sees."""
    return 0 if window == FULL else max(position - abs(window) + 1, 0)


def _empty_layer(keys: Tensor, values: Tensor, layout: Layout) -> Layer:
    def room_for(states: Tensor) -> Tensor:
        shape = len(layout.firsts), states.shape[1], layout.slots, states.shape[3]
        if not states.is_cpu or (size := math.prod(shape) * states.itemsize) < _LARGE:
            return torch.zeros(shape, dtype=states.dtype, device=states.device)
        # Fresh pages are zeros, and those of spare slots then take neither time nor memory.
        return torch.frombuffer(mmap.mmap(-1, size, access=mmap.ACCESS_COPY), dtype=states.dtype).view(shape)

    with torch.inference_mode(False):  # or they could not be written to outside that mode
        return Layer(room_for(keys), room_for(values), layout)
