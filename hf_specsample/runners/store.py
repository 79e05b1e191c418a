"""The KV store: keys and values in buffers with spare room, where every row has its own length."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from . import compat
from .base import Row

FULL = 0  # the window of a layer that keeps every token

_SPARE_SLOTS = 256  # at least; and an eighth of a longer text
_LOOK_BACK = 32  # tokens that a sliding layer holds beyond its window, for a rewind past the latest `keep`


@dataclass(eq=False)
class StoredRow(Row):
    index: int = 0  # in the buffers
    settled: int = 0  # its length at the latest `keep`


class Layout(NamedTuple):
    """Of all the layers with one window. A token is in the slot `position - firsts[row.index]`."""

    slots: int
    firsts: np.ndarray  # int64, with an entry for each row that the buffers have room for


class Layer(NamedTuple):
    keys: Tensor  # [rows, heads, slots, size]
    values: Tensor
    layout: Layout  # each has its own, so that an interrupt amid a move leaves every layer whole


class KVStore:
    """Rows lie side by side, with no gap. A layer's buffers are made when it is first written to."""

    def __init__(self, windows: Sequence[int] = (), rows: int = 0) -> None:
        """`windows` has each layer's sliding window, or `FULL`, as is any layer that it leaves out."""
        self.rows: list[Any] = []
        self.layers: dict[int, Layer] = {}
        self.layouts = {window: Layout(0, np.zeros(0, np.int64)) for window in sorted({FULL, *windows})}
        self.moves = 0  # whoever knows the buffers by address must look again when this goes up
        self.windows = tuple(windows)
        for _ in range(rows):
            self.add()

    def add(self, like: Row | None = None, length: int = 0) -> Row:
        """A new row, which begins with up to `length` tokens of `like`."""
        row = StoredRow(index=len(self.rows))
        self.rows.append(row)
        self.reserve([], [])
        if isinstance(like, StoredRow):
            self._copy(like, row.index)
            row.length = like.length
        self.keep(row, length)
        return row

    def keep(self, row: Any, length: int) -> None:
        """The only rewind. If a sliding layer has let go of tokens that `length` would need, all are forgotten."""
        length = min(length, row.length)
        if any(layout.firsts[row.index] > _oldest(length, window) for window, layout in self.layouts.items()):
            length = 0
        if not length:
            for layout in self.layouts.values():
                layout.firsts[row.index] = 0
        row.length = row.settled = length

    def drop(self, row: Any) -> None:
        last = self.rows.pop()
        if last is not row:
            self._copy(last, row.index)
            self.rows[row.index], last.index = last, row.index
        row.length = 0

    def scrub(self) -> None:
        for layer in self.layers.values():
            for index, first in enumerate(layer.layout.firsts):
                end = self.rows[index].length - first if index < len(self.rows) else 0
                layer.keys[index, :, end:] = layer.values[index, :, end:] = 0

    def window_of(self, layer: int) -> int:
        return self.windows[layer] if layer < len(self.windows) else FULL

    def reserve(self, rows: Sequence[Any], counts: Sequence[int]) -> None:
        """Make room for `counts` more tokens in `rows`. The last slot stays free, for padding to be written to."""
        ends = np.array([row.length for row in self.rows], np.int64)
        ends[[row.index for row in rows]] += np.asarray(counts, np.int64)
        for window, layout in self.layouts.items():
            height = max(len(layout.firsts), len(ends))
            firsts = np.zeros(height, np.int64)
            firsts[: len(layout.firsts)] = layout.firsts
            has_room = height == len(layout.firsts) and (ends - firsts[: len(ends)]).max(initial=0) < layout.slots
            if has_room and window == FULL:
                continue
            for row in self.rows:
                firsts[row.index] = max(firsts[row.index], _oldest(row.settled - _LOOK_BACK, window))
            slots = self._slots_for(int((ends - firsts[: len(ends)]).max(initial=0)) + 1, window)
            # A sliding layer does not stay in the large buffer of its prompt.
            is_wasteful = window != FULL and layout.slots > max(2 * slots, window + 2 * _SPARE_SLOTS)
            if is_wasteful or not has_room:
                self._move(window, Layout(slots if is_wasteful else max(slots, layout.slots), firsts))

    def buffers(self, index: int, keys: Tensor, values: Tensor) -> Layer:
        """Those of the layer `index`, for new `keys` and `values` like these, [any, heads, any, size]."""
        if index not in self.layers:
            layout = self.layouts[self.window_of(index)]
            self.layers[index] = _empty_layer(keys, values, layout)
            self.moves += 1
        return self.layers[index]

    def adopt(self, cache: Any, real: np.ndarray) -> None:
        """Move a dynamic `cache` into the rows, which are empty. `real`, [rows, columns], is its mask.

        It is left without its tensors, so that they are not held twice. `to_cache` gives them back.
        """
        lengths = real.sum(1).tolist()
        for window, layout in self.layouts.items():
            layout.firsts[: len(lengths)] = [_oldest(length, window) for length in lengths]
        self.reserve(self.rows, lengths)
        for row, length in zip(self.rows, lengths, strict=True):
            row.length = row.settled = length
        for index in compat.filled_layers(cache):
            keys, values = cache.layers[index].keys, cache.layers[index].values
            layer = self.buffers(index, keys, values)
            for row, columns, slots in self._spans(layer, real[:, real.shape[1] - keys.shape[2] :]):
                layer.keys[row, :, slots] = keys[row, :, columns]
                layer.values[row, :, slots] = values[row, :, columns]
            compat.fill_cached_layer(cache, index, keys[:, :, :0].clone(), values[:, :, :0].clone(), 0)

    def to_cache(
        self,
        cache: Any,
        real: np.ndarray,
    ) -> None:
        """Give `cache` the rows as transformers would hold them, with zeros where `real`, [rows, columns], is not.

        Layers that it has already are passed over, so this also mends an interrupted `adopt` or `to_cache`.
        """
        for index in sorted(self.layers.keys() - compat.filled_layers(cache)) if real.any() else ():
            layer, seen = self.layers[index], real[:, _oldest(real.shape[1], self.window_of(index)) :]
            keys, values = (
                part.new_zeros(len(seen), part.shape[1], seen.shape[1], part.shape[3]) for part in layer[:2]
            )
            for row, columns, slots in self._spans(layer, seen):
                keys[row, :, columns] = layer.keys[row, :, slots]
                values[row, :, columns] = layer.values[row, :, slots]
            compat.fill_cached_layer(cache, index, keys, values, real.shape[1])
            self._release(index)

    def _release(self, index: int) -> None:
        del self.layers[index]
        self.moves += 1

    def _spans(self, layer: Layer, real: np.ndarray) -> Iterator[tuple[int, slice, slice]]:
        """Each run of tokens in `real`, the mask of the rows' last columns: its row, its columns and its slots."""
        for row, mask in zip(self.rows, real, strict=True):
            slot = row.length - int(layer.layout.firsts[row.index] + mask.sum())
            for start, end in np.flatnonzero(np.diff(mask, prepend=False, append=False)).reshape(-1, 2).tolist():
                yield row.index, slice(start, end), slice(slot, slot + end - start)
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

    def _copy(self, row: Any, index: int) -> None:
        for window, layout in self.layouts.items():
            held = row.length - int(layout.firsts[row.index])
            layout.firsts[index] = layout.firsts[row.index]
            for layer in self._layers_with(window):
                for part in self.layers[layer][:2]:
                    part[index, :, :held] = part[row.index, :, :held]


def _oldest(position: int, window: int) -> int:
    """The position of the oldest token that one at `position` sees."""
    return 0 if window == FULL else max(position - window + 1, 0)


def _empty_layer(keys: Tensor, values: Tensor, layout: Layout) -> Layer:
    def room_for(states: Tensor) -> Tensor:
        shape = len(layout.firsts), states.shape[1], layout.slots, states.shape[3]
        return torch.zeros(shape, dtype=states.dtype, device=states.device)

    with torch.inference_mode(False):  # or they could not be written to outside that mode
        return Layer(room_for(keys), room_for(values), layout)
